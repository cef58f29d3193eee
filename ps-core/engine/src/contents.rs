//! A table's rows and the rule that they belong to: what a clear, a load or a new optimizer replaces.

use std::sync::Arc;

use sparsewire_checkpoint::RowSet;
use sparsewire_protocol::{Error, Place, Placement, Result, TableSpec};
use sparsewire_store::optim::{Optimizer, UpdateRule};
use sparsewire_store::{Counters, Layout, Reservation, Rows, Sharding};

use crate::state::State;

/// Values that one step of filling an array writes.
const FILL_VALUES: usize = 1 << 18;

#[derive(Clone)]
pub(crate) struct Contents {
    pub rows: Arc<Rows>,
    /// With admission, the keys that have no row yet. Their one value counts their pushes.
    pub candidates: Option<Arc<Rows>>,
    /// The table's own optimizer, or the default one.
    pub optimizer: Option<Optimizer>,
    pub rule: Arc<dyn UpdateRule>,
    /// The largest gradient that the rule takes.
    pub max_gradient: f32,
    /// Its rows are a stand-in, because a load has taken their memory.
    pub is_vacant: bool,
}

pub(crate) fn rule_for(
    state: &State,
    spec: &TableSpec,
    optimizer: Option<&Optimizer>,
) -> Result<Arc<dyn UpdateRule>> {
    let registry = &state.config.registry;
    let rule = match optimizer {
        None => Ok(registry.rule(&Optimizer::replace())?),
        Some(optimizer) if optimizer.is_row_wise() && spec.kind.is_dense() => Err(Error::invalid(
            format!("{} needs rows: use a bounded table", optimizer.name()),
        )),
        Some(optimizer) => registry.rule(optimizer).map_err(Error::from),
    };
    rule.map_err(|error| error.context(format_args!("table {:?}", spec.name)))
}

/// What takes the place of [vacated](Contents::vacated) rows.
pub(crate) fn stand_in(state: &State) -> Result<Arc<Rows>> {
    let rows = Rows::new(&state.pool, Layout::array(0, 1, 0), 0)?;
    rows.retire();
    Ok(rows.into())
}

impl Contents {
    pub fn new(
        rows: Arc<Rows>,
        candidates: Option<Arc<Rows>>,
        optimizer: Option<Optimizer>,
        rule: Arc<dyn UpdateRule>,
    ) -> Self {
        let max_gradient = match &optimizer {
            Some(optimizer) => optimizer.max_gradient(rows.layout().dim),
            None => f32::MAX,
        };
        Self {
            rows,
            candidates,
            optimizer,
            rule,
            max_gradient,
            is_vacant: false,
        }
    }

    /// Allocates a table's rows. An array's are zero, and still have to be [reset](Self::reset).
    pub fn allocate(state: &State, spec: &TableSpec, optimizer: Option<Optimizer>) -> Result<Self> {
        let (place, dim) = (state.place()?, spec.kind.row_len());
        let rule = rule_for(state, spec, optimizer.as_ref())?;
        let sharding = Sharding::new(place.map.servers, state.shards.count());
        let rows =
            |layout| match Rows::sharded(&state.pool, layout, state.next_seed(spec), sharding) {
                Ok(rows) => Ok(Arc::new(rows)),
                Err(error) => {
                    Err(Error::from(error)
                        .context(format_args!("no room for table {:?}", spec.name)))
                }
            };
        let array_rows = Placement::new(spec, place.map.servers).rows_on(place.server);
        let counts = Layout {
            is_dated: spec.options.evicts(),
            ..Layout::sparse(1, 0)
        };
        let weights = rows(Layout {
            dim,
            state_len: rule.state_len(dim),
            array_rows,
            dtype: spec.options.dtype,
            ..counts
        })?;
        let admits = spec.options.admit_at.is_some_and(|nth| nth > 1);
        let candidates = admits.then(|| rows(counts)).transpose()?;
        Ok(Self::new(weights, candidates, optimizer, rule))
    }

    /// Its candidates, if it has admission, and then its rows.
    pub fn sets(&self) -> impl Iterator<Item = &Arc<Rows>> {
        self.candidates.iter().chain([&self.rows])
    }

    pub fn set(&self, set: RowSet) -> Option<&Arc<Rows>> {
        match set {
            RowSet::Candidates => self.candidates.as_ref(),
            RowSet::Rows => Some(&self.rows),
        }
    }

    /// The same, with no rows. `stand_in` is an empty array.
    pub fn vacated(&self, stand_in: &Arc<Rows>) -> Self {
        Self {
            rows: stand_in.clone(),
            is_vacant: true,
            ..self.clone()
        }
    }

    /// Empties a sparse table, or gives every row of an array its initial value. Each item is one step.
    pub fn reset<'a>(
        &'a self,
        spec: &'a TableSpec,
        place: Place,
    ) -> Box<dyn Iterator<Item = ()> + Send + 'a> {
        let Layout {
            dim, array_rows, ..
        } = self.rows.layout();
        let Some(len) = array_rows else {
            let empty = |rows: &'a Arc<Rows>| {
                rows.clear_disk();
                let pages =
                    std::iter::successors(Some(0), |&at| rows.retain(at, |_, _| false).ok()?);
                pages
                    .map(drop)
                    .chain(std::iter::from_fn(|| rows.compact().then_some(())))
            };
            return Box::new(self.sets().flat_map(empty));
        };
        let (placement, init) = (Placement::new(spec, place.map.servers), &spec.options.init);
        let at_once = FILL_VALUES.div_ceil(dim).min(4096);
        Box::new((0..len).step_by(at_once).map(move |first| {
            let ids = Vec::from_iter((first..len).take(at_once));
            self.rows
                .update(&ids, &mut Reservation::default(), |i, row| {
                    let key = placement.key_of(place.server, ids[i]);
                    if spec.kind.is_dense() {
                        init.fill_from(0, key * dim as u64, row.weights);
                    } else {
                        init.fill(key, row.weights);
                    }
                    self.rule.init_state(row.state);
                    *row.counters = Counters::default();
                });
        }))
    }
}
