//! A synchronous table's rounds.
//!
//! Each worker has a lane of staged pushes. A round closes when every worker has a push that is
//! in no round yet, or is out of rounds. What a round holds thus depends only on each worker's
//! own order of calls, which every server sees alike, and never on the order of arrival.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::catalog::Catalog;
use super::roster::{Presence, Roster, died};
use super::sum::Sum;
use super::table::{Table, Work};
use crate::finite::check_finite;
use crate::limits::MAX_STAGED;
use crate::optim::vector;
use crate::store::{Charge, Pool};
use crate::wire::{Waiting, flag};
use crate::{Error, ErrorKind, Reduce, Result};

/// One worker's push, with distinct keys.
#[derive(Default)]
struct Contribution {
    keys: Vec<u64>,
    grads: Vec<f32>,
    /// The worker's part of the global step when it pushed.
    steps: u64,
    lr: Option<f64>,
    has_gradient: bool,
    /// Its round, once that has closed.
    round: Option<u64>,
    /// Its largest size so far, which counts against the memory limit.
    charge: Option<Charge>,
}

impl Contribution {
    fn extend(&mut self, keys: &[u64], grads: &[f32], pool: &Arc<Pool>) -> Result<()> {
        let bytes =
            ((self.keys.len() + keys.len()) * 8 + (self.grads.len() + grads.len()) * 4) as u64;
        if bytes > self.charge.as_ref().map_or(0, Charge::bytes) {
            self.charge = None;
            self.charge = Some(pool.charge(bytes)?);
        }
        self.keys.try_reserve(keys.len())?;
        self.grads.try_reserve(grads.len())?;
        self.keys.extend_from_slice(keys);
        self.grads.extend_from_slice(grads);
        Ok(())
    }
}

/// A push as it arrives, or a piece of one.
pub(super) struct Piece<'a> {
    pub rank: u32,
    /// The worker's part of the global step.
    pub steps: u64,
    pub flags: u32,
    pub lr: Option<f64>,
    pub keys: &'a [u64],
    pub grads: &'a [f32],
}

#[derive(Default)]
struct Lane {
    staged: VecDeque<Contribution>,
    /// The pieces so far of a push that comes in several.
    partial: Option<Contribution>,
    /// The worker has not asked for a result since its last push, so that push may not have
    /// reached every server.
    unsettled: bool,
}

impl Lane {
    fn next(&self) -> Option<&Contribution> {
        self.staged.iter().find(|push| push.round.is_none())
    }
}

#[derive(Default)]
pub(super) struct Rounds {
    lanes: Vec<Lane>,
    /// The global steps of the rounds that have closed and wait to be applied.
    closed: VecDeque<u64>,
    /// Rounds applied.
    pub applied: u64,
    /// A save holds the table once this many rounds are applied.
    pub hold_at: Option<u64>,
    failure: Option<Error>,
    spare: Vec<Contribution>,
    sum: Sum,
    work: Work,
}

impl Rounds {
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Fails the table, and with it every staged push. The first cause stands.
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
            *self = Self {
                failure: Some(failure),
                applied: self.applied,
                hold_at: self.hold_at,
                ..Self::default()
            };
            table.contents.rows.set_mark(Table::FAILED);
        }
    }

    /// The worker's pushes that are staged and not yet applied.
    pub fn unapplied(&self, rank: u32) -> usize {
        self.lanes
            .get(rank as usize)
            .map_or(0, |lane| lane.staged.len())
    }

    /// Whether the worker's pull may go ahead.
    pub fn admit_pull(&mut self, rank: u32, flags: u32) -> bool {
        let Some(lane) = self.lanes.get_mut(rank as usize) else {
            return true;
        };
        lane.unsettled &= !lane.staged.is_empty();
        lane.staged.len()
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
        let &Piece {
            rank,
            steps,
            flags,
            lr,
            keys,
            grads,
        } = piece;
        if self.lanes.len() <= rank as usize {
            self.lanes.resize_with(rank as usize + 1, Lane::default);
        }
        let lane = &mut self.lanes[rank as usize];
        let mut push = match (lane.partial.take(), flags & flag::CONTINUED != 0) {
            (Some(partial), true) => partial,
            (None, true) => {
                return Err(Error::invalid(format!(
                    "it was cleared or loaded in the middle of rank {rank}'s push"
                )));
            }
            (abandoned, false) => {
                let mut push = abandoned.or_else(|| self.spare.pop()).unwrap_or_default();
                push.keys.clear();
                push.grads.clear();
                push
            }
        };
        // Only a tensor's push comes in pieces, and they rise, which bounds them and keeps keys distinct.
        let in_pieces = flags & (flag::MORE | flag::CONTINUED) != 0;
        let rises = || {
            push.keys
                .last()
                .into_iter()
                .chain(keys)
                .is_sorted_by(|a, b| a < b)
        };
        if in_pieces && !(table.spec.kind.is_dense() && rises()) {
            return Err(Error::protocol(format!(
                "rank {rank} sent pieces that are not a dense tensor's in order"
            )));
        }
        push.extend(keys, grads, pool)
            .map_err(|error| error.context("no room to stage a push"))?;
        (push.steps, push.lr, push.round) = (steps, lr, None);
        push.has_gradient = flags & flag::NO_GRADIENT == 0;
        if flags & flag::MORE != 0 {
            lane.partial = Some(push);
        } else {
            lane.staged.push_back(push);
            lane.unsettled = true;
        }
        Ok(())
    }

    /// A load has set the global step, and every worker's part of it to 0.
    pub fn restart_steps(&mut self, step: u64) {
        self.closed.iter_mut().for_each(|closed| *closed = step);
        for lane in &mut self.lanes {
            lane.staged.iter_mut().for_each(|push| push.steps = 0);
        }
    }

    /// A worker died. If its last push may have reached only some servers, the table fails.
    pub fn bury(&mut self, table: &Table, rank: u32) {
        let Some(lane) = self.lanes.get_mut(rank as usize) else {
            return;
        };
        if lane.unsettled || lane.partial.is_some() {
            self.fail(table, died(vec![rank]));
        }
    }

    /// Closes and applies what it can. Returns whether any waiter has news.
    pub fn advance(&mut self, table: &Table, catalog: &Catalog, roster: &Mutex<Roster>) -> bool {
        let before = self.applied;
        // An embedder's update rule or schedule may panic, which fails the round for everyone.
        let advanced = catch_unwind(AssertUnwindSafe(|| {
            let closed = self.close(&roster.lock());
            self.apply(table, catalog).and(closed)
        }));
        if let Err(cause) = advanced.unwrap_or_else(|_| Err(super::task::panicked())) {
            self.fail(table, cause);
        }
        self.applied != before || self.failure.is_some()
    }

    fn is_open(&self) -> bool {
        self.lanes.iter().any(|lane| lane.next().is_some())
    }

    fn next_of(&self, rank: usize) -> Option<&Contribution> {
        self.lanes.get(rank).and_then(Lane::next)
    }

    /// The ranks that the open round lacks.
    fn missing<'a>(&'a self, roster: &'a Roster) -> impl Iterator<Item = u32> + 'a {
        let ranks = 0..if self.is_open() {
            roster.workers.len()
        } else {
            0
        };
        ranks
            .filter(|&rank| self.next_of(rank).is_none() && roster.workers[rank].out.is_none())
            .map(|rank| rank as u32)
    }

    pub fn waiting_for(&self, roster: &Roster) -> Vec<u32> {
        self.missing(roster).collect()
    }

    /// Why `rank`'s pull of the table of this id is parked.
    pub fn explain(&self, id: u32, table: &Table, rank: u32, roster: &Roster) -> Waiting {
        if self.hold_at.is_some() {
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

    fn close(&mut self, roster: &Roster) -> Result<()> {
        while self.is_open() && self.missing(roster).next().is_none() {
            let steps = roster.workers.iter().enumerate();
            let steps = steps.filter_map(|(rank, worker)| {
                self.next_of(rank).map(|push| push.steps).or(worker.out)
            });
            let step = roster.other_steps + steps.sum::<u64>();
            let round = self.applied + self.closed.len() as u64;
            for lane in &mut self.lanes {
                if let Some(push) = lane.staged.iter_mut().find(|push| push.round.is_none()) {
                    push.round = Some(round);
                }
            }
            self.closed.push_back(step);
        }
        let dead: Vec<u32> = self
            .missing(roster)
            .filter(|&rank| roster.workers[rank as usize].presence == Presence::Dead)
            .collect();
        if dead.is_empty() {
            Ok(())
        } else {
            Err(died(dead))
        }
    }

    fn apply(&mut self, table: &Table, catalog: &Catalog) -> Result<()> {
        while self.hold_at.is_none_or(|hold_at| self.applied < hold_at)
            && let Some(step) = self.closed.pop_front()
        {
            // The round's pushes go to the end of `spare`, in rank order.
            let start = self.spare.len();
            for lane in &mut self.lanes {
                if lane
                    .staged
                    .front()
                    .is_some_and(|push| push.round == Some(self.applied))
                {
                    self.spare.extend(lane.staged.pop_front());
                }
            }
            let pushes = &mut self.spare[start..];
            if !pushes.iter().any(|push| push.has_gradient) {
                self.applied += 1;
                continue;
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
            self.applied += 1;
        }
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
