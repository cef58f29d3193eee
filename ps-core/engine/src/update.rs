//! How a write changes one shard's rows of one table.
//!
//! Reserving takes all the memory that the write can need, and holds no shard. Applying holds the
//! shard, and cannot fail. So a write to several shards is taken whole or refused whole.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use sparsewire_checkpoint::RowSet;
use sparsewire_protocol::{Error, ErrorKind, Result};
use sparsewire_store::optim::{Step, UpdateRule};
use sparsewire_store::{
    Distinct, Gradients, Reservation, Rounding, RowMut, Rows, Stamp, make_room,
};

use crate::contents::Contents;
use crate::shard::{ShardKeys, Writing};
use crate::state::State;
use crate::table::Table;
use crate::{evict, successor};

/// With fewer keys than this in each shard, their cache misses overlap only if all are fetched together.
const FEW_KEYS: usize = 32;

/// What a push or a round is applied with.
#[derive(Clone)]
pub(crate) struct Settings {
    /// For the rows that it writes.
    pub stamp: Stamp,
    /// The learning rate's multiplier.
    pub rate: f64,
    /// The table's rule at another learning rate, if the push has brought one.
    pub rule: Option<Arc<dyn UpdateRule>>,
}

impl Settings {
    fn rule<'a>(&'a self, table: &'a Table) -> &'a dyn UpdateRule {
        &**self.rule.as_ref().unwrap_or(&table.contents.rule)
    }
}

/// Which of a table's counts a push adds to.
#[derive(Clone, Copy)]
pub(crate) enum Count {
    /// Every server gets it.
    Whole,
    /// This server counts it for all.
    Partial,
    /// Another does.
    Elsewhere,
}

/// One optimizer step, which all shards take alike.
#[derive(Clone)]
pub(crate) struct Update {
    settings: Settings,
    step: Step,
}

impl Update {
    /// Counts a step that nothing can refuse any more.
    pub fn begin(state: &State, table: &Table, mut settings: Settings, count: Count) -> Self {
        settings.stamp.written_us = table.tick(state);
        table.note_use();
        let before = match count {
            Count::Whole => table.updates.fetch_add(1, Relaxed),
            Count::Partial => {
                table.updates.load(Relaxed) + table.partial_updates.fetch_add(1, Relaxed)
            }
            Count::Elsewhere => table.updates.load(Relaxed),
        };
        let rule = settings.rule(table);
        Self {
            step: rule.begin(before + 1, settings.rate),
            settings,
        }
    }

    /// Stamps the rows that it writes from now on with this.
    pub fn restamp(&mut self, stamp: u32) {
        self.settings.stamp.step = stamp;
    }

    /// Ends it, once all shards have taken it and none is held.
    #[inline]
    pub fn end(&self, state: &State, table: &Table) -> Result<()> {
        evict::after_write(state, table, self.settings.stamp.written_us);
        table.check_disk()
    }

    pub fn sweeps(&self, table: &Table) -> bool {
        sweeps(table, &self.settings)
    }
}

/// Whether a step moves the rows that have no gradient too, and so needs every shard.
pub(crate) fn sweeps(table: &Table, settings: &Settings) -> bool {
    let rule = settings.rule(table);
    !table.spec.kind.is_dense() && rule.steps_untouched_rows()
}

/// Carries a write to one shard from reserving its rows to applying it.
#[derive(Default)]
pub(crate) struct ShardWrite {
    stored: Vec<u64>,
    reserved: Reserved,
    /// The second is used if the shard's counts may have changed since the first was made.
    admissions: Option<Box<[Admission; 2]>>,
    touched: Option<Box<Distinct>>,
}

/// Rows in a table, and in its successor if it has one.
#[derive(Default)]
struct Reserved {
    rows: Reservation,
    successor: Reservation,
}

fn no_room(table: &Table, error: impl Into<Error>) -> Error {
    match error.into() {
        error if error.kind() != ErrorKind::OutOfMemory => table.blame(error),
        error => error.context(format_args!(
            "no room for new rows of table {:?}",
            table.spec.name
        )),
    }
}

/// Does what is better done for a whole batch than shard by shard, before its rows are reserved.
pub(crate) fn look_ahead(table: &Table, keys: &[u64]) -> Result<()> {
    let Contents {
        rows, candidates, ..
    } = &table.contents;
    if rows.shards() == 1 {
        return Ok(());
    }
    if (2..rows.shards() * FEW_KEYS).contains(&keys.len()) {
        rows.prefetch(keys);
    }
    if candidates.is_some() {
        return Ok(());
    }
    // Otherwise the first shards of a batch that cannot fit would take what is left.
    rows.check_room(keys).map_err(|error| no_room(table, error))
}

impl Reserved {
    fn reserve(&mut self, table: &Table, stored: &[u64]) -> Result<()> {
        if table.spec.kind.fixed_rows().is_none() {
            self.rows.make_room(stored.len())?;
        }
        let mut reserved = table.contents.rows.reserve(stored, &mut self.rows);
        if let (Ok(()), Some(successor)) = (&reserved, &table.successor) {
            reserved = successor.rows.reserve(stored, &mut self.successor);
        }
        reserved.map_err(|error| no_room(table, error))
    }

    #[inline]
    fn update(&mut self, table: &Table, stored: &[u64], f: impl FnMut(usize, RowMut<'_>)) {
        table.contents.rows.update(stored, &mut self.rows, f);
        successor::follow(table, stored, &mut self.successor);
    }

    /// Takes an optimizer step. `create` fills the rows that are new.
    fn step(
        &mut self,
        table: &Table,
        (stored, keys): (&[u64], &[u64]),
        gradients: Gradients<'_>,
        Update { settings, step }: &Update,
        create: &mut dyn FnMut(usize, RowMut<'_>),
    ) {
        let (rule, rows) = (settings.rule(table), &table.contents.rows);
        if !table.spec.kind.is_dense() {
            rule.update_rows(
                step,
                rows.steps(
                    (stored, keys),
                    &mut self.rows,
                    gradients,
                    settings.stamp,
                    create,
                ),
            );
            return successor::follow(table, stored, &mut self.successor);
        }
        // A large tensor's push arrives in pieces, so each piece counts its own steps.
        self.update(table, stored, |i, row| {
            row.counters.pushes = row.counters.pushes.saturating_add(1);
            settings.stamp.put(row.counters);
            let step = rule.begin(row.counters.pushes.into(), settings.rate);
            rule.update(&step, row.weights, row.state, gradients.row(i, table.dim));
        });
    }

    fn cancel(&mut self) {
        self.rows.cancel();
        self.successor.cancel();
    }
}

/// A push's keys, split into those that have or get a row and those that are only counted.
#[derive(Default)]
struct Admission {
    /// The table's count of writes to the shard before the keys' counts were read.
    writes: u64,
    counts: Vec<f32>,
    admitted: Vec<u64>,
    /// For each admitted key, its position among the shard's and its pushes before it had a row.
    origins: Vec<(usize, u32)>,
    /// And its position in the whole batch.
    positions: Vec<u32>,
    waiting: Vec<u64>,
    reserved: Reserved,
    counted: Reservation,
}

impl Admission {
    /// `admits` is given the position of a key without a row, and its pushes so far.
    fn reserve(
        &mut self,
        table: &Table,
        candidates: &Rows,
        keys: &[u64],
        admits: impl Fn(usize, u32) -> bool,
    ) -> Result<()> {
        let Self {
            counts,
            admitted,
            origins,
            waiting,
            ..
        } = self;
        make_room(counts, keys.len())?;
        make_room(admitted, keys.len())?;
        make_room(origins, keys.len())?;
        make_room(waiting, keys.len())?;
        make_room(&mut self.positions, keys.len())?;
        self.counted.make_room(keys.len())?;
        counts.resize(keys.len(), 0.0);
        let refusal = |error| no_room(table, error);
        candidates
            .read(keys, counts, |_, count| count[0] = 0.0)
            .map_err(refusal)?;
        admitted.clear();
        origins.clear();
        waiting.clear();
        for (i, (&key, &count)) in keys.iter().zip(&*counts).enumerate() {
            if admits(i, count as u32) || table.contents.rows.contains(key).map_err(refusal)? {
                admitted.push(key);
                origins.push((i, count as u32));
            } else {
                waiting.push(key);
            }
        }
        candidates
            .reserve(waiting, &mut self.counted)
            .map_err(refusal)?;
        self.reserved.reserve(table, admitted)
    }

    fn cancel(&mut self) {
        self.reserved.cancel();
        self.counted.cancel();
    }
}

fn is_due(table: &Table, pushes: u32) -> bool {
    Some(pushes + 1) >= table.spec.options.admit_at
}

impl ShardWrite {
    /// Gives back a reservation that will not be used.
    pub fn cancel(&mut self) {
        self.reserved.cancel();
        self.admissions
            .iter_mut()
            .for_each(|both| both.iter_mut().for_each(Admission::cancel));
    }

    /// After this, [`assign`](Self::assign) cannot fail.
    pub fn reserve_rows(&mut self, table: &Table, keys: &[u64]) -> Result<()> {
        if table.spec.kind.fixed_rows().is_some() {
            make_room(&mut self.stored, keys.len())?;
        }
        self.reserved
            .reserve(table, table.placement.stored(keys, &mut self.stored))
    }

    /// After this, [`push`](Self::push) cannot fail. The keys are distinct.
    pub fn reserve_push(
        &mut self,
        table: &Table,
        settings: &Settings,
        keys: &[u64],
        shard: usize,
    ) -> Result<()> {
        if sweeps(table, settings) {
            self.touched.get_or_insert_default().make_room(keys.len())?;
            (table.contents.rows.check_disk_room()).map_err(|error| table.blame(error))?;
        }
        let Some(candidates) = &table.contents.candidates else {
            return self.reserve_rows(table, keys);
        };
        let admission = &mut self.admissions.get_or_insert_default()[0];
        admission.writes = table.writes(shard);
        admission.reserve(table, candidates, keys, |_, pushes| is_due(table, pushes))
    }

    /// Overwrites weights. Unless `state` is given, rows that exist keep theirs.
    pub fn assign(
        &mut self,
        table: &Table,
        batch: ShardKeys<'_>,
        values: &[f32],
        state: Option<&[f32]>,
        stamp: Stamp,
        writing: &Writing<'_>,
    ) {
        table
            .freezer
            .as_ref()
            .inspect(|it| it.count_excess(batch.keys.len()));
        table.keep_for_save(batch.keys);
        let stored = table.placement.stored(batch.keys, &mut self.stored);
        self.reserved.update(table, stored, |i, row| {
            if let Some(state) = state {
                row.state
                    .copy_from_slice(batch.row(i, state, row.state.len()));
            } else if row.is_new {
                table.contents.rule.init_state(row.state);
            }
            row.weights.copy_from_slice(batch.row(i, values, table.dim));
            stamp.put(row.counters);
        });
        table
            .watch
            .note_written(writing.shard, RowSet::Rows, stored);
        if table.contents.candidates.is_some() {
            table.remove(RowSet::Candidates, batch.keys, writing);
        }
        table.note_write(writing.shard);
        self.cancel();
    }

    /// Takes the shard's part of an optimizer step.
    pub fn push(
        &mut self,
        table: &Table,
        batch: ShardKeys<'_>,
        grads: &[f32],
        update: &Update,
        writing: &Writing<'_>,
    ) {
        let Update { settings, step } = update;
        let rule = settings.rule(table);
        let create = |key: u64, earlier_pushes: u32, row: RowMut<'_>| {
            table.spec.options.init.fill(key, row.weights);
            rule.init_state(row.state);
            row.counters.pushes = earlier_pushes;
        };
        let touched = match (&table.contents.candidates, &mut self.admissions) {
            (Some(candidates), Some(admissions)) => {
                let Admission {
                    admitted,
                    origins,
                    positions,
                    waiting,
                    reserved,
                    counted,
                    ..
                } = current(admissions, table, candidates, batch.keys, writing);
                positions.clear();
                positions.extend(origins.iter().map(|origin| batch.position(origin.0)));
                let gradients = Gradients {
                    values: grads,
                    positions: Some(positions),
                };
                reserved.step(
                    table,
                    (admitted, admitted),
                    gradients,
                    update,
                    &mut |i, row| create(admitted[i], origins[i].1, row),
                );
                candidates.update(waiting, counted, |_, row| {
                    row.counters.pushes += 1;
                    settings.stamp.put(row.counters);
                    row.weights[0] = row.counters.pushes as f32;
                });
                table
                    .watch
                    .note_written(writing.shard, RowSet::Candidates, waiting);
                let counted = admitted
                    .iter()
                    .zip(&*origins)
                    .filter(|(_, origin)| origin.1 > 0);
                table.remove(
                    RowSet::Candidates,
                    &Vec::from_iter(counted.map(|(&key, _)| key)),
                    writing,
                );
                &admitted[..]
            }
            _ => {
                let stored = table.placement.stored(batch.keys, &mut self.stored);
                let gradients = Gradients {
                    values: grads,
                    positions: batch.positions,
                };
                self.reserved.step(
                    table,
                    (stored, batch.keys),
                    gradients,
                    update,
                    &mut |i, row| create(batch.keys[i], 0, row),
                );
                stored
            }
        };
        table
            .watch
            .note_written(writing.shard, RowSet::Rows, touched);
        if sweeps(table, settings) {
            let (stepped, zeros) = (self.touched.get_or_insert_default(), vec![0.0; table.dim]);
            stepped.reset(touched.len());
            touched.iter().for_each(|&key| _ = stepped.insert(key));
            table.contents.rows.for_each_mut(writing.shard, |key, row| {
                if !stepped.contains(key) {
                    rule.update(step, row.weights, row.state, &zeros);
                }
                // The row's own count stands still, and the table's is the same on every server.
                Rounding::stochastic(
                    table.placement.key_of(table.place.server, key),
                    !step.count(),
                )
            });
            successor::follow_all(table, writing);
            table.watch.note_swept(writing.shard);
        }
        table.note_write(writing.shard);
        self.cancel();
    }
}

/// The admission that is right for the shard's counts, which cannot change while it is held.
fn current<'a>(
    admissions: &'a mut [Admission; 2],
    table: &Table,
    candidates: &Rows,
    keys: &[u64],
    writing: &Writing<'_>,
) -> &'a mut Admission {
    let [first, second] = admissions;
    if first.writes == table.writes(writing.shard) {
        return first;
    }
    // At the memory limit, a key that has only now become due waits for its next push. The rows of the
    // others are reserved already.
    let was_admitted = |i, _| {
        first
            .origins
            .binary_search_by_key(&i, |origin| origin.0)
            .is_ok()
    };
    let reserved = second.reserve(table, candidates, keys, |_, pushes| is_due(table, pushes));
    match reserved.or_else(|_| second.reserve(table, candidates, keys, was_admitted)) {
        Ok(()) => second,
        Err(_) => first,
    }
}

/// Removes rows, and returns how many there were.
pub(crate) fn remove(table: &Table, keys: &[u64], writing: &Writing<'_>) -> u64 {
    table
        .freezer
        .as_ref()
        .inspect(|it| it.count_excess(keys.len()));
    table.remove(RowSet::Candidates, keys, writing);
    table.remove(RowSet::Rows, keys, writing)
}
