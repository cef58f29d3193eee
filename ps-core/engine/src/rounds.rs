//! Decides which pushes make up each round of a synchronous table. It knows nothing of rows.
//!
//! Each worker has a lane of staged pushes. A round closes when every worker has a push that is
//! in no round yet, or is out of rounds. What a round holds thus depends only on each worker's
//! own order of calls, which every server sees alike, and never on the order of arrival. A worker
//! that joins a running job is seen at different rounds, so its pushes name the latest of those.
//!
//! With several servers, a push counts only once its worker has confirmed that all of them have it.
//! So a round that one server has applied is staged on every other, whoever dies meanwhile, and
//! [`Rounds::catch_up`] can always bring them level.
//!
//! A clear starts a new generation. A push belongs to the one in which the first server staged it,
//! so all servers discard the same pushes.

use std::collections::VecDeque;
use std::task::Waker;

use serde::{Deserialize, Serialize};
use sparsewire_protocol::limits::{MAX_AWAITED_RANKS, MAX_STAGED};
use sparsewire_protocol::{ClientId, Error, ErrorKind, Rank, Result, Round, TableId, Waiting};

use crate::lane::{Lane, Push};
use crate::roster::{Roster, died};
use crate::task::Waiters;

/// A round that is to be applied.
pub(crate) struct ClosedRound {
    pub round: Round,
    /// The global step.
    pub step: u64,
    /// In order of rank.
    pub pushes: Vec<(Rank, Push)>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Rounds {
    name: String,
    /// Whether this is the table's only server.
    is_alone: bool,
    lanes: Vec<Lane>,
    /// Confirmed pushes that are in no round yet.
    ready: usize,
    /// The ranks before this one were last seen not to hold the open round up.
    #[serde(skip)]
    checked: usize,
    /// The rounds that wait to be applied, with their global steps.
    closed: VecDeque<(u64, u64)>,
    generation: u64,
    last_closed: u64,
    last_applied: u64,
    /// While a change holds the table, the last round that may be applied.
    hold: Option<u64>,
    is_applying: bool,
    failure: Option<Error>,
    /// The first ranks that the open round lacks, and the roster's version that they are of.
    #[serde(skip)]
    awaited: Option<(u64, Vec<Rank>)>,
    /// The workers whose barrier waits for the closed rounds to be applied.
    #[serde(skip)]
    at_barrier: Waiters,
    #[serde(skip)]
    spare: Vec<Push>,
    #[serde(skip)]
    spare_list: Vec<(Rank, Push)>,
    #[serde(skip)]
    visits: u64,
}

impl Rounds {
    pub fn new(name: &str, is_alone: bool, generation: u64) -> Self {
        Self {
            name: name.to_owned(),
            is_alone,
            generation,
            ..Self::default()
        }
    }

    /// The first round that has not closed.
    pub fn open(&self) -> Round {
        Round {
            generation: self.generation,
            number: self.last_closed + 1,
        }
    }

    /// How often it has looked at a worker.
    pub fn visits(&self) -> u64 {
        self.visits
    }

    /// All pushes that it holds, whole or not.
    pub fn pushes(&mut self) -> impl Iterator<Item = &mut Push> {
        let lanes = self.lanes.iter_mut();
        lanes.flat_map(|lane| lane.staged.iter_mut().chain(&mut lane.partial))
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Fails the table. The first cause stands. Staged pushes stay only if another server may have
    /// applied them.
    pub fn fail(&mut self, cause: Error) {
        if self.failure.is_some() {
            return;
        }
        let context = format_args!(
            "table {:?} has failed, until it is loaded or cleared",
            self.name
        );
        let failure = match cause.kind() {
            // Another server has said it all.
            ErrorKind::RoundFailed => cause,
            ErrorKind::WorkerDied => cause.context(context),
            _ => cause.with_kind(ErrorKind::RoundFailed).context(context),
        };
        tracing::warn!("{failure}");
        if self.is_alone {
            self.discard_pushes();
        }
        (self.failure, self.spare) = (Some(failure), Vec::new());
        self.lanes.iter_mut().for_each(Lane::wake);
        self.at_barrier.wake();
    }

    fn discard_pushes(&mut self) {
        self.lanes.clear();
        self.closed.clear();
        (self.ready, self.awaited) = (0, None);
    }

    /// Forgets the rounds so far and any failure. A push that is still on its way to some server is
    /// kept or discarded when it is confirmed, unless the table `has_failed` on any of them.
    pub fn restart(&mut self, generation: u64, has_failed: bool) {
        // Once a push has entered the generation, a failure belongs to that one.
        if generation > self.generation && (self.failure.take().is_some() || has_failed) {
            self.discard_pushes();
        }
        self.enter(generation);
    }

    fn enter(&mut self, generation: u64) {
        if generation <= self.generation {
            return;
        }
        for lane in &mut self.lanes {
            lane.staged.retain(|push| push.unconfirmed.is_some());
            lane.wake();
        }
        self.closed.clear();
        self.at_barrier.wake();
        self.hold = self.hold.map(|_| 0);
        (self.generation, self.last_closed, self.last_applied) = (generation, 0, 0);
        (self.ready, self.awaited) = (0, None);
    }

    /// Applies no further round until it is [released](Self::release). Returns the last one applied.
    pub fn hold(&mut self) -> u64 {
        *self.hold.insert(self.last_applied)
    }

    pub fn release(&mut self) {
        self.hold = None;
    }

    /// A load has set the global step, and every worker's part of it to 0.
    pub fn restart_steps(&mut self, step: u64) {
        self.closed.iter_mut().for_each(|closed| closed.1 = step);
        for lane in &mut self.lanes {
            lane.staged.iter_mut().for_each(|push| push.steps = 0);
        }
    }

    /// The worker's pushes that are staged and not yet applied.
    pub fn unapplied(&self, rank: Rank) -> usize {
        self.lanes.get(rank.index()).map_or(0, Lane::unapplied)
    }

    /// The batch of the worker's last push.
    pub fn batch(&self, rank: Rank) -> u64 {
        self.lanes.get(rank.index()).map_or(0, |lane| lane.batch)
    }

    pub fn applied_batch(&self, rank: Rank) -> u64 {
        self.lanes
            .get(rank.index())
            .map_or(0, |lane| lane.applied_batch)
    }

    /// The last closed round of the worker's `batch` or an earlier one, and whether another is to come. While the
    /// batch `is_open`, a table that was in the one before is expected in it.
    pub fn end_of_batch(&self, rank: Rank, batch: u64, is_open: bool) -> (u64, bool) {
        let staged = self
            .lanes
            .get(rank.index())
            .into_iter()
            .flat_map(|lane| &lane.staged);
        let rounds = staged
            .filter(|push| push.batch <= batch)
            .map(|push| push.round);
        let is_lacking = rounds.clone().any(|round| round.is_none())
            || (is_open && self.batch(rank) + 1 == batch);
        match self.failure {
            Some(_) => (self.last_applied, false),
            None => (
                rounds.flatten().fold(self.last_applied, u64::max),
                is_lacking,
            ),
        }
    }

    /// Whether fewer than `limit` of the worker's pushes are unapplied. If not, `waker` is woken when
    /// that may have changed.
    pub fn admit_pull(&mut self, rank: Rank, limit: usize, waker: &Waker) -> bool {
        let is_admitted = self.unapplied(rank) < limit;
        if !is_admitted {
            self.lanes[rank].waker = Some(waker.clone());
        }
        is_admitted
    }

    /// Whether a round has closed and is yet to be applied, as while a change holds the table. If so,
    /// `waker` is woken when that may have changed.
    pub fn is_behind(&mut self, client: ClientId, waker: &Waker) -> bool {
        let is_behind = self.failure.is_none() && (self.is_applying || !self.closed.is_empty());
        if is_behind {
            self.at_barrier.add(client, waker);
        }
        is_behind
    }

    /// Whether the worker may stage a push. A refusal here is the same on every server.
    pub fn admit_push(&self, rank: Rank) -> Result<()> {
        self.check()?;
        match self.unapplied(rank) {
            MAX_STAGED.. => Err(Error::limit("staged pushes", MAX_STAGED + 1, MAX_STAGED)),
            _ => Ok(()),
        }
    }

    fn lane(&mut self, rank: Rank) -> &mut Lane {
        if self.lanes.len() <= rank.index() {
            self.lanes.resize_with(rank.index() + 1, Lane::default);
        }
        &mut self.lanes[rank]
    }

    /// Lends out the push that the worker's next piece goes into: an empty one, unless it `is_continued`.
    pub fn lend(&mut self, rank: Rank, is_continued: bool) -> Result<Push> {
        match (self.lane(rank).partial.take(), is_continued) {
            (Some(partial), true) => Ok(partial),
            (None, true) => Err(cut_short(rank)),
            (abandoned, false) => {
                let mut push = abandoned.or_else(|| self.spare.pop()).unwrap_or_default();
                push.clear();
                Ok(push)
            }
        }
    }

    /// Frees the buffers that it keeps for the next pushes.
    pub fn free_spares(&mut self) {
        self.spare = Vec::new();
    }

    /// Takes a push back from request `id`. It is staged unless `more` pieces follow.
    pub fn stage(&mut self, rank: Rank, mut push: Push, id: u64, more: bool) -> Result<()> {
        self.check()?;
        if more {
            self.lane(rank).partial = Some(push);
            return Ok(());
        }
        push.unconfirmed = Some(id);
        if self.is_alone {
            (push.unconfirmed, self.awaited) = (None, None);
            self.ready += 1;
        }
        self.lane(rank).batch = push.batch;
        self.lane(rank).staged.push_back(push);
        Ok(())
    }

    /// Every server has the worker's push of request `id`, and the first has it in `generation`.
    pub fn confirm(&mut self, rank: Rank, id: u64, generation: u64) {
        // Only a change that this server has prepared can have started a later one.
        if self.hold.is_some() {
            self.enter(generation);
        }
        let is_discarded = generation < self.generation;
        let lane = self.lane(rank);
        if let Some(at) = lane.taken_early.iter().position(|&taken| taken == id) {
            lane.taken_early.swap_remove(at);
            return;
        }
        match lane
            .staged
            .iter()
            .position(|push| push.unconfirmed == Some(id))
        {
            Some(at) if is_discarded => {
                lane.staged.remove(at);
                lane.wake();
            }
            Some(at) => {
                lane.staged[at].unconfirmed = None;
                self.ready += 1;
            }
            None if is_discarded => {}
            None => self.fail(cut_short(rank)),
        }
        self.awaited = None;
    }

    /// A worker is gone. If its last push may have reached only some servers, the table fails.
    pub fn note_gone(&mut self, rank: Rank) {
        let Some(lane) = self.lanes.get_mut(rank.index()) else {
            return;
        };
        // Its successor numbers its requests anew.
        lane.taken_early.clear();
        if lane.is_in_doubt() {
            self.fail(died(&[rank]));
        }
    }

    fn is_lacking(&self, rank: Rank, roster: &Roster) -> bool {
        roster.is_in_rounds(rank) && !self.lanes.get(rank.index()).is_some_and(Lane::is_ready)
    }

    /// The ranks that the open round lacks, if any push waits for it.
    pub fn lacks<'a>(&'a self, roster: &'a Roster) -> impl Iterator<Item = Rank> + 'a {
        let is_open = self.ready > 0 && self.failure.is_none();
        Rank::all(if is_open { roster.len() } else { 0 })
            .filter(|&rank| self.is_lacking(rank, roster))
    }

    /// Why `rank`'s pull of the table of this id is parked.
    pub fn explain(&mut self, table: TableId, rank: Rank, roster: &Roster) -> Waiting {
        if self.hold.is_some() {
            return Waiting::Change;
        }
        // All the pulls that wait share one search.
        let ranks = match self.awaited.take() {
            Some((version, ranks)) if version == roster.version() => ranks,
            _ => {
                self.visits += roster.len() as u64;
                self.lacks(roster).take(MAX_AWAITED_RANKS).collect()
            }
        };
        self.awaited = Some((roster.version(), ranks.clone()));
        match roster.blocked_by(rank, &ranks) {
            blocked if blocked.is_empty() => Waiting::Workers {
                what: format!("a round of table {:?}", self.name),
                ranks,
            },
            ranks => Waiting::Barrier {
                table,
                name: self.name.clone(),
                ranks,
            },
        }
    }

    /// Closes the rounds that lack no one.
    fn close_complete(&mut self, roster: &Roster) {
        while self.ready > 0 && self.failure.is_none() {
            // The search goes on where it stopped, so a round costs each worker a constant. A barrier
            // may have brought an earlier rank back since, so the last look is at all.
            let mut ranks = (self.checked..roster.len())
                .chain(0..self.checked)
                .map(|rank| Rank(rank as u32));
            let mut visits = 0;
            let lacking = ranks.find(|&rank| {
                visits += 1;
                self.is_lacking(rank, roster)
            });
            self.visits += visits;
            match lacking {
                Some(rank) => return self.checked = rank.index(),
                None if self.close(roster) => {}
                None => self.fail(Error::protocol(
                    "all its pushes name later rounds than the next",
                )),
            }
        }
    }

    /// Makes a round of each worker's next push. Returns whether there was any.
    fn close(&mut self, roster: &Roster) -> bool {
        let (open, mut step, mut is_empty) = (self.open(), roster.other_steps(), true);
        for rank in Rank::all(roster.len()) {
            let mut steps = roster.steps_in_rounds(rank);
            if let Some(lane) = self.lanes.get_mut(rank.index())
                && let Some(push) = lane.next()
                && push.earliest <= open
            {
                (push.round, steps, is_empty) = (Some(open.number), push.steps, false);
                match push.unconfirmed.take() {
                    Some(id) => lane.taken_early.push(id),
                    None => self.ready -= 1,
                }
            }
            step = step.saturating_add(steps);
        }
        self.visits += roster.len() as u64;
        if !is_empty {
            self.closed.push_back((open.number, step));
            (self.last_closed, self.checked, self.awaited) = (open.number, 0, None);
        }
        !is_empty
    }

    /// Lets a held table apply rounds up to `number`, which another server has applied, even if it has
    /// failed.
    pub fn catch_up(&mut self, number: u64, roster: &Roster) {
        self.hold = self.hold.map(|held| held.max(number));
        while self.last_closed < number && self.close(roster) {}
    }

    /// Whether it has applied that round.
    pub fn has_applied(&self, number: u64) -> bool {
        self.last_applied >= number
    }

    /// Hands out the next round to apply, unless another thread is applying one: that takes the next
    /// too. With none left, it fails if the open round lacks a dead worker.
    pub fn take(&mut self, roster: &Roster) -> Option<ClosedRound> {
        self.close_complete(roster);
        if self.is_applying {
            return None;
        }
        let is_allowed = |&(number, _): &(u64, u64)| {
            self.hold
                .map_or(self.failure.is_none(), |last| number <= last)
        };
        let Some((number, step)) = self.closed.front().copied().filter(is_allowed) else {
            if self.ready > 0 {
                let dead =
                    Vec::from_iter(roster.dead().filter(|&rank| self.is_lacking(rank, roster)));
                if !dead.is_empty() {
                    self.fail(died(&dead));
                }
            }
            return None;
        };
        self.closed.pop_front();
        let mut pushes = std::mem::take(&mut self.spare_list);
        for (rank, lane) in Rank::all(self.lanes.len()).zip(&mut self.lanes) {
            if lane
                .staged
                .front()
                .is_some_and(|push| push.round == Some(number))
            {
                (lane.is_applying, lane.applied_batch) = (true, lane.staged[0].batch);
                pushes.extend(lane.staged.pop_front().map(|push| (rank, push)));
            }
        }
        self.visits += self.lanes.len() as u64;
        self.is_applying = true;
        Some(ClosedRound {
            round: Round {
                generation: self.generation,
                number,
            },
            step,
            pushes,
        })
    }

    /// Takes a round back, and wakes the workers that were in it. If it has failed, no later one can be
    /// applied either.
    pub fn finish(&mut self, mut closed: ClosedRound, result: Result<()>) {
        self.is_applying = false;
        for (rank, push) in closed.pushes.drain(..) {
            if let Some(lane) = self.lanes.get_mut(rank.index()) {
                lane.is_applying = false;
                lane.wake();
            }
            self.spare.push(push);
        }
        self.spare_list = closed.pushes;
        self.at_barrier.wake();
        match result {
            Ok(()) if closed.round.generation == self.generation => {
                self.last_applied = closed.round.number
            }
            Ok(()) => {}
            Err(cause) => {
                self.discard_pushes();
                self.fail(cause);
            }
        }
    }
}

fn cut_short(rank: Rank) -> Error {
    Error::invalid(format!(
        "it was cleared or loaded in the middle of rank {rank}'s push"
    ))
}
