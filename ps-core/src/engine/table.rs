//! One server's share of a table: its rows, and how pushes change them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::catalog::Moment;
use super::roster::Roster;
use super::rounds::{Holder, Rounds};
use super::successor::Successor;
use crate::distinct::Distinct;
use crate::finite::check_within;
use crate::optim::{Optimizer, UpdateRule};
use crate::placement::Placement;
use crate::store::{Plan, RowMut, Rows, make_room};
use crate::wire::{HeldTable, Opened, Place};
use crate::{Error, Result, TableSpec, TableStats};

/// What clearing, loading or a new kind of optimizer replaces.
#[derive(Clone)]
pub(super) struct Contents {
    pub rows: Arc<Rows>,
    /// With admission, the keys that have no row yet. Their one value counts their pushes.
    pub candidates: Option<Arc<Rows>>,
    /// The table's own optimizer, or the default one.
    pub optimizer: Option<Optimizer>,
    pub rule: Arc<dyn UpdateRule>,
    /// The largest gradient that the rule takes.
    pub max_gradient: f32,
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
        }
    }
}

/// Who sets a dense tensor's first value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Claim {
    #[default]
    Free,
    Held {
        client: u64,
        rank: Option<u32>,
    },
    Done,
}

pub(super) struct Table {
    /// The definition, with its own optimizer as it is now.
    pub spec: TableSpec,
    /// Its own optimizer at creation. A worker that joins late opens the table with this one.
    pub created_with: Option<Optimizer>,
    pub placement: Placement,
    pub server: usize,
    pub dim: usize,
    pub contents: Contents,
    /// The copy that another kind of optimizer will take over. Every write goes there too.
    pub successor: Option<Arc<Successor>>,
    /// Each shrink that is running has a clone.
    pub shrinking: Arc<()>,
    /// How often it has been cleared.
    pub clears: u64,
    /// Pushes or rounds applied under the current optimizer state.
    pub updates: AtomicU64,
    /// Added to the global step, this gives the clock that rows are stamped by. A load moves the
    /// global step, and must make no row look more or less idle than it is.
    pub step_offset: u32,
    /// Whether it has been written to.
    pub used: AtomicBool,
    pub rounds: Option<Mutex<Rounds>>,
    pub claim: Mutex<Claim>,
    /// Makes pushes take turns where each steps every row.
    sweep: Mutex<()>,
}

/// Scratch that carries a write from reserving its rows to applying it.
#[derive(Default)]
pub(super) struct Work {
    stored: Vec<u64>,
    plan: Plan,
    successor_plan: Plan,
    admission: Admission,
    touched: Distinct,
    zeros: Vec<f32>,
}

/// A push's keys, split into those that have or get a row and those that are only counted.
#[derive(Default)]
struct Admission {
    counts: Vec<f32>,
    admitted: Vec<u64>,
    /// For each admitted key, its position in the push and its pushes before it had a row.
    origins: Vec<(usize, u32)>,
    waiting: Vec<u64>,
    plan: Plan,
}

impl Work {
    /// Gives back a reservation that will not be used.
    pub fn cancel(&mut self) {
        self.plan.cancel();
        self.successor_plan.cancel();
        self.admission.plan.cancel();
    }
}

impl Table {
    /// The mark that sends mapped readers of a failed table to the server, which says why.
    pub const FAILED: u64 = 1;

    pub fn new(spec: TableSpec, place: Place, contents: Contents) -> Self {
        Self {
            created_with: spec.options.optimizer.clone(),
            placement: Placement::new(&spec, place.count),
            server: place.index,
            dim: spec.kind.row_len(),
            contents,
            successor: None,
            shrinking: Arc::default(),
            clears: 0,
            updates: AtomicU64::new(0),
            step_offset: 0,
            used: AtomicBool::new(false),
            rounds: spec.is_sync().then(Mutex::default),
            claim: Mutex::default(),
            sweep: Mutex::default(),
            spec,
        }
    }

    /// What a client is told of the table, which has this id.
    pub fn describe(&self, id: u32) -> Opened {
        Opened {
            table: id,
            spec: self.spec.clone(),
            used: self.used.load(Ordering::Relaxed),
            max_gradient: self.contents.max_gradient,
        }
    }

    /// Keeps it from applying rounds, and says where it stands. It has this id.
    pub fn hold(&self, id: u32, holder: Holder) -> HeldTable {
        let mut rounds = self.rounds.as_ref().map(Mutex::lock);
        if let Some(rounds) = &mut rounds {
            rounds.set_held(holder, true);
        }
        HeldTable {
            name: self.spec.name.clone(),
            id,
            used: self.used.load(Ordering::Relaxed),
            round: rounds.as_ref().map(|rounds| rounds.applied()),
            generation: rounds.as_ref().map_or(0, |rounds| rounds.generation()),
            failed: rounds.is_some_and(|rounds| rounds.failure().is_some()),
        }
    }

    /// Swaps in other rows, which sends mapped readers back to the server for the new address.
    pub fn replace_contents(&mut self, contents: Contents) -> Contents {
        let old = std::mem::replace(&mut self.contents, contents);
        self.mark();
        if !Arc::ptr_eq(&old.rows, &self.contents.rows) {
            old.rows.retire();
        }
        old
    }

    /// See [`Rounds::restart`].
    pub fn restart(&mut self, generation: u64, has_failed: bool) {
        if let Some(rounds) = &mut self.rounds {
            rounds.get_mut().restart(generation, has_failed);
        }
        self.mark();
    }

    /// Shows mapped readers whether it has failed.
    pub fn mark(&mut self) {
        let has_failed = self
            .rounds
            .as_mut()
            .is_some_and(|it| it.get_mut().failure().is_some());
        self.contents
            .rows
            .set_mark(if has_failed { Self::FAILED } else { 0 });
    }

    /// Its definition, with the optimizer that it was created with.
    pub fn as_created(&self) -> TableSpec {
        let mut spec = self.spec.clone();
        spec.options.optimizer = self.created_with.clone();
        spec
    }

    /// What a row that is written at this global step is stamped with.
    pub fn stamp(&self, step: u64) -> u32 {
        (step as u32).wrapping_add(self.step_offset)
    }

    /// Refuses gradients that are not finite, or that the rule would overflow on.
    pub fn check_gradients(&self, keys: &[u64], grads: &[f32]) -> Result<()> {
        check_within(&self.spec.name, keys, grads, self.contents.max_gradient)
    }

    /// Refuses a row length or keys that do not belong here.
    pub fn check(&self, dim: usize, keys: &[u64]) -> Result<()> {
        let name = &self.spec.name;
        if dim != self.dim {
            return Err(Error::invalid(format!(
                "table {name:?} has rows of {} values, not {dim}",
                self.dim
            )));
        }
        self.placement.check_range(name, keys)?;
        if self.placement.servers() > 1
            && let Some(key) = keys
                .iter()
                .find(|&&key| self.placement.server_of(key) != self.server)
        {
            return Err(Error::protocol(format!(
                "key {key} of table {name:?} belongs on another server"
            )));
        }
        Ok(())
    }

    pub fn read(&self, keys: &[u64], zeros: bool, out: &mut [f32], work: &mut Work) {
        let stored = self.placement.stored(keys, &mut work.stored);
        let init = &self.spec.options.init;
        self.contents.rows.read(stored, out, |i, row| {
            if zeros {
                row.fill(0.0)
            } else {
                init.fill(keys[i], row)
            }
        });
    }

    /// After this, [`apply_assign`](Self::apply_assign) cannot fail.
    pub fn reserve_assign(&self, keys: &[u64], work: &mut Work) -> Result<()> {
        if self.spec.kind.fixed_rows().is_none() {
            work.plan.make_room(keys.len())?;
        } else {
            make_room(&mut work.stored, keys.len())?;
        }
        let stored = self.placement.stored(keys, &mut work.stored);
        self.reserve(stored, &mut work.plan, &mut work.successor_plan)
    }

    fn reserve(&self, stored: &[u64], plan: &mut Plan, successor_plan: &mut Plan) -> Result<()> {
        let mut reserved = self.contents.rows.reserve(stored, plan);
        if let (Ok(()), Some(successor)) = (&reserved, &self.successor) {
            reserved = successor
                .contents
                .rows
                .reserve(stored, successor_plan)
                .inspect_err(|_| plan.cancel());
        }
        reserved.map_err(|error| self.no_room(error.into()))
    }

    /// Overwrites weights. Unless `state` is given, rows that exist keep theirs.
    pub fn apply_assign(
        &self,
        keys: &[u64],
        values: &[f32],
        state: Option<&[f32]>,
        step: u64,
        work: &mut Work,
    ) {
        self.used.store(true, Ordering::Relaxed);
        let stored = self.placement.stored(keys, &mut work.stored);
        self.contents.rows.update(stored, &mut work.plan, |i, row| {
            if let Some(state) = state {
                let len = row.state.len();
                row.state.copy_from_slice(&state[i * len..][..len]);
            } else if row.is_new {
                self.contents.rule.init_state(row.state);
            }
            row.weights
                .copy_from_slice(&values[i * self.dim..][..self.dim]);
            row.counters.last_step = self.stamp(step);
        });
        if let Some(successor) = &self.successor {
            successor.follow(stored, &mut work.successor_plan);
        }
        self.contents
            .candidates
            .as_ref()
            .map(|candidates| candidates.remove(keys));
    }

    /// After this, [`apply_push`](Self::apply_push) cannot fail. The keys are distinct.
    pub fn reserve_push(&self, keys: &[u64], work: &mut Work) -> Result<()> {
        if self.contents.rule.steps_untouched_rows() {
            work.touched.make_room(keys.len())?;
        }
        let Contents {
            rows,
            candidates: Some(candidates),
            ..
        } = &self.contents
        else {
            return self.reserve_assign(keys, work);
        };
        let Admission {
            counts,
            admitted,
            origins,
            waiting,
            plan,
        } = &mut work.admission;
        make_room(counts, keys.len())?;
        make_room(admitted, keys.len())?;
        make_room(origins, keys.len())?;
        make_room(waiting, keys.len())?;
        plan.make_room(keys.len())?;
        work.plan.make_room(keys.len())?;
        counts.resize(keys.len(), 0.0);
        candidates.read(keys, counts, |_, count| count[0] = 0.0);
        admitted.clear();
        origins.clear();
        waiting.clear();
        for (i, (&key, &count)) in keys.iter().zip(&*counts).enumerate() {
            if Some(count as u32 + 1) >= self.spec.options.admit_at || rows.contains(key) {
                admitted.push(key);
                origins.push((i, count as u32));
            } else {
                waiting.push(key);
            }
        }
        let counted = candidates.reserve(waiting, plan);
        counted.map_err(|error| self.no_room(error.into()))?;
        self.reserve(admitted, &mut work.plan, &mut work.successor_plan)
            .inspect_err(|_| plan.cancel())
    }

    fn no_room(&self, error: Error) -> Error {
        error.context(format_args!(
            "no room for new rows of table {:?}",
            self.spec.name
        ))
    }

    /// Takes one optimizer step.
    pub fn apply_push(&self, keys: &[u64], grads: &[f32], moment: &Moment, work: &mut Work) {
        self.used.store(true, Ordering::Relaxed);
        let Contents {
            rows, candidates, ..
        } = &self.contents;
        let rule = moment.rule.as_ref().unwrap_or(&self.contents.rule);
        let stamp = self.stamp(moment.step);
        let (dim, dense) = (self.dim, self.spec.kind.is_dense());
        let sweep = (!dense && rule.steps_untouched_rows()).then(|| self.sweep.lock());
        let step = rule.begin(
            self.updates.fetch_add(1, Ordering::Relaxed) + 1,
            moment.rate,
        );
        let update = |i: usize, earlier_pushes: u32, row: RowMut<'_>| {
            if row.is_new {
                self.spec.options.init.fill(keys[i], row.weights);
                rule.init_state(row.state);
                row.counters.pushes = earlier_pushes;
            }
            row.counters.pushes = row.counters.pushes.saturating_add(1);
            row.counters.last_step = stamp;
            let grad = &grads[i * dim..][..dim];
            if dense {
                // A large tensor's push arrives in pieces, so each piece counts its own steps.
                rule.update(
                    &rule.begin(row.counters.pushes.into(), moment.rate),
                    row.weights,
                    row.state,
                    grad,
                );
            } else {
                rule.update(&step, row.weights, row.state, grad);
            }
        };
        let touched = match candidates {
            None => {
                let stored = self.placement.stored(keys, &mut work.stored);
                rows.update(stored, &mut work.plan, |i, row| update(i, 0, row));
                stored
            }
            Some(candidates) => {
                let Admission {
                    admitted,
                    origins,
                    waiting,
                    plan,
                    ..
                } = &mut work.admission;
                rows.update(admitted, &mut work.plan, |i, row| {
                    update(origins[i].0, origins[i].1, row)
                });
                candidates.update(waiting, plan, |_, row| {
                    row.counters.pushes += 1;
                    row.counters.last_step = stamp;
                    row.weights[0] = row.counters.pushes as f32;
                });
                candidates.remove(admitted);
                admitted
            }
        };
        if let Some(successor) = &self.successor {
            successor.follow(touched, &mut work.successor_plan);
        }
        if sweep.is_some() {
            work.touched.reset(touched.len());
            touched.iter().for_each(|&key| _ = work.touched.insert(key));
            work.zeros.resize(dim, 0.0);
            rows.for_each_mut(|key, row| {
                if !work.touched.contains(key) {
                    rule.update(&step, row.weights, row.state, &work.zeros);
                }
            });
            if let Some(successor) = &self.successor {
                successor.follow_all();
            }
        }
    }

    /// Refuses an operation that makes sense only where rows come and go.
    pub fn require_sparse(&self, verb: &str) -> Result<()> {
        match self.spec.kind.fixed_rows() {
            None => Ok(()),
            Some(_) => Err(Error::invalid(format!(
                "cannot {verb} table {:?}, whose rows are fixed",
                self.spec.name
            ))),
        }
    }

    /// Returns how many of the keys had a row.
    pub fn remove(&self, keys: &[u64]) -> u64 {
        self.contents
            .candidates
            .as_ref()
            .map(|candidates| candidates.remove(keys));
        match &self.successor {
            None => self.contents.rows.remove(keys),
            Some(successor) => successor.remove(keys),
        }
    }

    pub fn stats(&self, roster: &Mutex<Roster>) -> TableStats {
        let Contents {
            rows, candidates, ..
        } = &self.contents;
        let rounds = self.rounds.as_ref().map(Mutex::lock);
        TableStats {
            name: self.spec.name.clone(),
            rows: rows.len(),
            candidates: candidates.as_ref().map_or(0, |candidates| candidates.len()),
            bytes: rows.bytes()
                + candidates
                    .as_ref()
                    .map_or(0, |candidates| candidates.bytes()),
            state_len: rows.layout().state_len,
            updates: self.updates.load(Ordering::Relaxed),
            waiting_for: rounds
                .as_ref()
                .map(|rounds| rounds.waiting_for(&roster.lock()))
                .unwrap_or_default(),
            failure: rounds
                .as_ref()
                .and_then(|rounds| rounds.failure())
                .map(Error::to_string),
        }
    }
}
