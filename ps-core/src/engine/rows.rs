//! Allocates a table's rows, gives them their initial values, and drops the idle ones.

use std::sync::Arc;
use std::time::Duration;

use super::table::Contents;
use super::{Engine, Progress};
use crate::optim::{Optimizer, UpdateRule};
use crate::placement::Placement;
use crate::store::{Counters, Layout, Rows};
use crate::wire::Place;
use crate::{Error, Result, TableSpec};

impl Engine {
    pub(super) fn rule_for(
        &self,
        spec: &TableSpec,
        optimizer: Option<&Optimizer>,
    ) -> Result<Arc<dyn UpdateRule>> {
        let rule = match optimizer {
            None => Ok(self.config.registry.rule(&Optimizer::replace())?),
            Some(optimizer) if optimizer.is_row_wise() && spec.kind.is_dense() => {
                Err(Error::invalid(format!(
                    "{} needs rows: use a bounded table",
                    optimizer.name()
                )))
            }
            Some(optimizer) => self.config.registry.rule(optimizer).map_err(Error::from),
        };
        rule.map_err(|error| error.context(format_args!("table {:?}", spec.name)))
    }

    /// Allocates a table's rows. An array's are zero, and still have to be filled.
    pub(super) fn allocate(
        &self,
        spec: &TableSpec,
        optimizer: Option<Optimizer>,
    ) -> Result<Contents> {
        let (place, dim) = (self.place()?, spec.kind.row_len());
        let rule = self.rule_for(spec, optimizer.as_ref())?;
        let rows = |layout| match Rows::new(&self.pool, layout, crate::random_id()?) {
            Ok(rows) => Ok(Arc::new(rows)),
            Err(error) => {
                Err(Error::from(error).context(format_args!("no room for table {:?}", spec.name)))
            }
        };
        let array_rows = Placement::new(spec, place.count).rows_on(place.index);
        let counts = Layout {
            dim: 1,
            state_len: 0,
            array_rows: None,
        };
        let state_len = rule.state_len(dim);
        let weights = rows(Layout {
            dim,
            state_len,
            array_rows,
        })?;
        let admits = spec.options.admit_at.is_some_and(|nth| nth > 1);
        let candidates = admits.then(|| rows(counts)).transpose()?;
        Ok(Contents::new(weights, candidates, optimizer, rule))
    }

    /// Drops rows that are idle or rare, and returns how many.
    pub(super) fn shrink(
        &self,
        id: u32,
        idle_steps: Option<u32>,
        min_pushes: Option<u32>,
        progress: &Progress,
    ) -> Result<u64> {
        let mut catalog = self.catalog.read();
        // A copy for another optimizer follows only the removal of named keys.
        while catalog.get(id)?.successor.is_some() {
            drop(catalog);
            std::thread::sleep(Duration::from_millis(1));
            progress.advance(1);
            catalog = self.catalog.read();
        }
        let table = catalog.get(id)?;
        let _shrinking = table.shrinking.clone();
        table.require_sparse("shrink")?;
        let (rows, candidates) = (
            table.contents.rows.clone(),
            table.contents.candidates.clone(),
        );
        let (start, advanced) = self.step.read_with_total();
        let start = table.stamp(start);
        if idle_steps.is_some_and(|steps| steps > 0) && (start, advanced) == (0, 0) {
            return Err(Error::invalid(format!(
                "no row of table {:?} can be idle, because the global step has never been advanced. Call `advance_step` after each batch",
                table.spec.name
            )));
        }
        drop(catalog);
        let keep = |_, counters: Counters| {
            progress.advance(1);
            // The clock is read afresh, so that a row pushed meanwhile is not taken for ancient.
            let now = start.wrapping_add(self.step.total().wrapping_sub(advanced) as u32);
            let idle = now.wrapping_sub(counters.last_step);
            idle_steps.is_none_or(|steps| idle < steps)
                && min_pushes.is_none_or(|pushes| counters.pushes >= pushes)
        };
        candidates.map(|candidates| candidates.retain(keep));
        Ok(rows.retain(keep))
    }
}

/// Empties a sparse table, or gives every row of an array its initial value.
pub(super) fn reset_rows(spec: &TableSpec, place: Place, contents: &Contents, progress: &Progress) {
    if spec.kind.fixed_rows().is_none() {
        for rows in contents.candidates.iter().chain([&contents.rows]) {
            rows.retain(|_, _| false);
        }
        return;
    }
    let (placement, init) = (Placement::new(spec, place.count), &spec.options.init);
    contents.rows.for_each_mut(|stored, row| {
        let key = placement.key_of(place.index, stored);
        if spec.kind.is_dense() {
            init.fill_from(0, key * row.weights.len() as u64, row.weights);
        } else {
            init.fill(key, row.weights);
        }
        contents.rule.init_state(row.state);
        *row.counters = Counters::default();
        progress.advance(1);
    });
}
