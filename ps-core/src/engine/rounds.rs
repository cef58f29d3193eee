//! A synchronous table's rounds.
//!
//! Each worker has a lane of staged pushes. A round closes when every worker has a push that is
//! in no round yet, or is out of rounds. What a round holds thus depends only on each worker's
//! own order of calls, which every server sees alike, and never on the order of arrival.
//!
//! With several servers, a push counts only once its worker has confirmed that all of them have it.
//! So a round that one server has applied is staged on every other, whoever dies meanwhile, and
//! [`Rounds::catch_up`] can always bring them level.
//!
//! A clear starts a new generation. A push belongs to the one in which the first server staged it,
//! so all servers discard the same pushes.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::catalog::Catalog;
use super::lane::{Contribution, Lane, Piece};
use super::roster::{Presence, Roster, died};
use super::sum::Sum;
use super::table::{Table, Work};
use crate::finite::check_finite;
use crate::limits::MAX_STAGED;
use crate::optim::vector;
use crate::store::Pool;
use crate::wire::{Waiting, flag};
use crate::{Error, ErrorKind, Reduce, Result};

/// Who keeps a table from applying rounds.
#[derive(Clone, Copy)]
pub(super) enum Holder {
    Save,
    Change,
}

#[derive(Default)]
pub(super) struct Rounds {
    lanes: Vec<Lane>,
    /// Confirmed pushes that are in no round yet.
    ready: usize,
    /// The ranks before this one were last seen not to hold the open round up.
    checked: usize,
    /// The rounds that wait to be applied: the number that marks their pushes, and their global step.
    closed: VecDeque<(u64, u64)>,
    last_closed: u64,
    applied: u64,
    generation: u64,
    /// By holder, whether it holds the table.
    holds: [bool; 2],
    failure: Option<Error>,
    spare: Vec<Contribution>,
    sum: Sum,
    work: Work,
}

impl Rounds {
    pub fn applied(&self) -> u64 {
        self.applied
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn is_held_by(&self, holder: Holder) -> bool {
        self.holds[holder as usize]
    }

    pub fn set_held(&mut self, holder: Holder, is_held: bool) {
        self.holds[holder as usize] = is_held;
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Fails the table. The first cause stands. Staged pushes stay only if another server may have
    /// applied them.
    pub fn fail(&mut self, table: &Table, cause: Error) {
        if self.failure.is_none() {
            let name = &table.spec.name;
            let kind = if cause.kind() == ErrorKind::WorkerDied {
                cause.kind()
            } else {
                ErrorKind::RoundFailed
            };
            let failure = match cause.kind() {
                // Another server has said it all.
                ErrorKind::RoundFailed => cause,
                _ => cause.with_kind(kind).context(format_args!(
                    "table {name:?} has failed, until it is loaded or cleared"
                )),
            };
            tracing::warn!("{failure}");
            if table.placement.servers() == 1 {
                self.discard_pushes();
            }
            (self.failure, self.spare, self.sum) = (Some(failure), Vec::new(), Sum::default());
            table.contents.rows.set_mark(Table::FAILED);
        }
    }

    fn discard_pushes(&mut self) {
        self.lanes.clear();
        self.closed.clear();
        self.ready = 0;
    }

    /// Forgets the rounds so far and any failure. A push that is still on its way to some server is
    /// kept or discarded when it is confirmed, unless the table `has_failed` on any of them.
    pub fn restart(&mut self, generation: u64, has_failed: bool) {
        // Once a push has entered the generation, a failure belongs to that one.
        if generation > self.generation && (self.failure.take().is_some() || has_failed) {
            self.discard_pushes();
        }
        self.enter(generation);
        self.applied = 0;
    }

    fn enter(&mut self, generation: u64) {
        if generation > self.generation {
            for lane in &mut self.lanes {
                lane.staged.retain(|push| push.unconfirmed.is_some());
            }
            self.closed.clear();
            (self.ready, self.generation) = (0, generation);
        }
    }

    /// The worker's pushes that are staged and not yet applied.
    pub fn unapplied(&self, rank: u32) -> usize {
        self.lanes
            .get(rank as usize)
            .map_or(0, |lane| lane.staged.len())
    }

    /// Whether the worker's pull may go ahead.
    pub fn admit_pull(&self, rank: u32, flags: u32) -> bool {
        self.unapplied(rank)
            < if flags & flag::ROOM == 0 {
                1
            } else {
                MAX_STAGED
            }
    }

    /// Whether the worker may stage a push. A refusal here is the same on every server.
    pub fn admit_push(&self, rank: u32, roster: &Mutex<Roster>) -> Result<()> {
        self.check()?;
        if roster.lock().workers[rank as usize].out.is_some() {
            return Err(Error::invalid(format!(
                "rank {rank} called finish_rounds, and cannot push before the next barrier"
            )));
        }
        match self.unapplied(rank) {
            MAX_STAGED.. => Err(Error::limit("staged pushes", MAX_STAGED + 1, MAX_STAGED)),
            _ => Ok(()),
        }
    }

    /// Stages a push, or a piece of one. After an error the round cannot be completed.
    pub fn stage(&mut self, table: &Table, piece: &Piece<'_>, pool: &Arc<Pool>) -> Result<()> {
        self.check()?;
        let rank = piece.rank as usize;
        if self.lanes.len() <= rank {
            self.lanes.resize_with(rank + 1, Lane::default);
        }
        let push = self.lanes[rank].stage(table, piece, &mut self.spare, pool)?;
        if let Some(push) = push.filter(|_| table.placement.servers() == 1) {
            push.unconfirmed = None;
            self.ready += 1;
        }
        Ok(())
    }

    /// Every server has the worker's push of request `seq`, and the first has it in `generation`.
    pub fn confirm(&mut self, table: &Table, rank: u32, seq: u64, generation: u64) {
        // Only a change that this server has prepared can have started a later one.
        if self.is_held_by(Holder::Change) {
            self.enter(generation);
        }
        let is_discarded = generation < self.generation;
        if let Some(lane) = self.lanes.get_mut(rank as usize) {
            if let Some(at) = lane.taken_early.iter().position(|&taken| taken == seq) {
                lane.taken_early.swap_remove(at);
                return;
            }
            if let Some(at) = lane
                .staged
                .iter()
                .position(|it| it.unconfirmed == Some(seq))
            {
                if is_discarded {
                    lane.staged.remove(at);
                } else {
                    lane.staged[at].unconfirmed = None;
                    self.ready += 1;
                }
                return;
            }
        }
        if !is_discarded {
            let message = format!("it was cleared or loaded in the middle of rank {rank}'s push");
            self.fail(table, Error::invalid(message));
        }
    }

    /// A load has set the global step, and every worker's part of it to 0.
    pub fn restart_steps(&mut self, step: u64) {
        self.closed.iter_mut().for_each(|closed| closed.1 = step);
        for lane in &mut self.lanes {
            lane.staged.iter_mut().for_each(|push| push.steps = 0);
        }
    }

    /// A worker is gone. If its last push may have reached only some servers, the table fails.
    pub fn note_gone(&mut self, table: &Table, rank: u32) {
        let Some(lane) = self.lanes.get_mut(rank as usize) else {
            return;
        };
        // Its successor numbers its requests anew.
        lane.taken_early.clear();
        if lane.is_in_doubt() {
            self.fail(table, died(vec![rank]));
        }
    }

    /// Closes and applies what it can. Returns whether any waiter has news.
    pub fn advance(&mut self, table: &Table, catalog: &Catalog, roster: &Mutex<Roster>) -> bool {
        if self.failure.is_some() {
            return true;
        }
        let (before, complete) = (self.applied, self.close_complete(&roster.lock()));
        while self.holds == [false; 2] && !self.closed.is_empty() {
            self.apply_or_fail(table, catalog);
        }
        if let Err(cause) = complete {
            self.fail(table, cause);
        }
        self.applied != before || self.failure.is_some()
    }

    /// Applies rounds up to `round`, which another server has applied, even if the table has failed.
    /// Returns whether it got there.
    pub fn catch_up(
        &mut self,
        round: u64,
        table: &Table,
        catalog: &Catalog,
        roster: &Mutex<Roster>,
    ) -> bool {
        while self.applied < round {
            if self.closed.is_empty() && !self.close(&roster.lock()) {
                return false;
            }
            self.apply_or_fail(table, catalog);
        }
        true
    }

    fn is_lacking(&self, rank: usize, roster: &Roster) -> bool {
        roster.workers[rank].out.is_none() && self.lanes.get(rank).and_then(Lane::next).is_none()
    }

    /// The ranks that the open round lacks.
    fn missing<'a>(&'a self, roster: &'a Roster) -> impl Iterator<Item = u32> + 'a {
        let is_open = self.ready > 0 && self.failure.is_none();
        let ranks = 0..if is_open { roster.workers.len() } else { 0 };
        ranks
            .filter(|&rank| self.is_lacking(rank, roster))
            .map(|rank| rank as u32)
    }

    pub fn waiting_for(&self, roster: &Roster) -> Vec<u32> {
        self.missing(roster).collect()
    }

    /// Why `rank`'s pull of the table of this id is parked.
    pub fn explain(&self, id: u32, table: &Table, rank: u32, roster: &Roster) -> Waiting {
        if self.holds != [false; 2] {
            return Waiting::Save;
        }
        let (name, ranks) = (&table.spec.name, self.waiting_for(roster));
        let blocked = roster.blocked_by(rank, &ranks);
        if blocked.is_empty() {
            let what = format!("a round of table {name:?}");
            return Waiting::Workers { what, ranks };
        }
        Waiting::Barrier {
            table: id,
            name: name.clone(),
            ranks: blocked,
        }
    }

    /// Closes the rounds that lack no one. It fails if the next one lacks a dead worker.
    fn close_complete(&mut self, roster: &Roster) -> Result<()> {
        while self.ready > 0 {
            // The search goes on where it stopped, so a round costs each worker a constant. A barrier
            // may have brought an earlier rank back since, so the last look is at all.
            let mut ranks = (self.checked..roster.workers.len()).chain(0..self.checked);
            match ranks.find(|&rank| self.is_lacking(rank, roster)) {
                Some(rank) => {
                    self.checked = rank;
                    break;
                }
                None if self.close(roster) => {}
                None => break,
            }
        }
        if !roster.has_dead() {
            return Ok(());
        }
        let is_dead = |&rank: &u32| roster.workers[rank as usize].presence == Presence::Dead;
        let dead: Vec<u32> = self.missing(roster).filter(is_dead).collect();
        if dead.is_empty() {
            Ok(())
        } else {
            Err(died(dead))
        }
    }

    /// Makes a round of each worker's next push. Returns whether there was any.
    fn close(&mut self, roster: &Roster) -> bool {
        let (round, mut step, mut is_empty) = (self.last_closed + 1, roster.other_steps, true);
        for (rank, worker) in roster.workers.iter().enumerate() {
            let mut steps = worker.out.unwrap_or(worker.steps);
            if let Some(lane) = self.lanes.get_mut(rank)
                && let Some(push) = lane.staged.iter_mut().find(|push| push.round.is_none())
            {
                match push.unconfirmed.take() {
                    Some(seq) => lane.taken_early.push(seq),
                    None => self.ready -= 1,
                }
                (push.round, steps, is_empty) = (Some(round), push.steps, false);
            }
            step = step.saturating_add(steps);
        }
        if !is_empty {
            self.closed.push_back((round, step));
            (self.last_closed, self.checked) = (round, 0);
        }
        !is_empty
    }

    /// Applies the next closed round. If that fails, no later one can be applied either.
    fn apply_or_fail(&mut self, table: &Table, catalog: &Catalog) {
        // An embedder's update rule or schedule may panic, which fails the round for everyone.
        let applied = catch_unwind(AssertUnwindSafe(|| self.apply(table, catalog)));
        match applied.unwrap_or_else(|_| Err(super::task::panicked())) {
            Ok(()) => self.applied += 1,
            Err(cause) => {
                self.discard_pushes();
                self.work = Work::default();
                self.fail(table, cause);
            }
        }
    }

    fn apply(&mut self, table: &Table, catalog: &Catalog) -> Result<()> {
        let (round, step) = self.closed.pop_front().expect("a round has closed");
        // The round's pushes go to the end of `spare`, in rank order.
        let start = self.spare.len();
        for lane in &mut self.lanes {
            if lane
                .staged
                .front()
                .is_some_and(|push| push.round == Some(round))
            {
                self.spare.extend(lane.staged.pop_front());
            }
        }
        let pushes = &mut self.spare[start..];
        if !pushes.iter().any(|push| push.has_gradient) {
            return Ok(());
        }
        let moment = catalog.moment(table, step, pushes.iter().find_map(|push| push.lr))?;
        let contributors = pushes.len();
        let (keys, grads) = combine(pushes, table.dim, &mut self.sum)?;
        if contributors > 1 {
            check_finite(&table.spec.name, keys, grads)
                .map_err(|error| error.context("the round's sum overflowed"))?;
            if table.spec.options.reduce == Reduce::Mean {
                vector::divide(grads, contributors as f32);
            }
        }
        table.reserve_push(keys, &mut self.work)?;
        table.apply_push(keys, grads, &moment, &mut self.work);
        Ok(())
    }
}

/// Sums a round's pushes in their order.
fn combine<'a>(
    pushes: &'a mut [Contribution],
    dim: usize,
    sum: &'a mut Sum,
) -> Result<(&'a [u64], &'a mut [f32])> {
    // A dense tensor's pushes all list the same keys, and are summed in place.
    if pushes.iter().all(|push| push.keys == pushes[0].keys) {
        let (first, rest) = pushes.split_first_mut().expect("a round has a push");
        rest.iter()
            .for_each(|push| vector::add(&mut first.grads, &push.grads));
        return Ok((&first.keys, &mut first.grads));
    }
    sum.reset(pushes.iter().map(|push| push.keys.len()).sum(), dim)?;
    pushes
        .iter()
        .for_each(|push| sum.add_rows(&push.keys, &push.grads));
    Ok(sum.get_mut())
}
