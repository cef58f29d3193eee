//! The job's workers: who has joined, who takes part in rounds, the barrier and the global step.

use std::collections::BTreeSet;
use std::task::Waker;

use serde::{Deserialize, Serialize};
use sparsewire_protocol::limits::{MAX_AWAITED_RANKS, MAX_WORKERS};
use sparsewire_protocol::{ClientId, Error, ErrorKind, Place, Rank, Ranks, Result};

use crate::task::Waiters;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Presence {
    /// Rounds and barriers wait for it to join.
    #[default]
    Absent,
    Present,
    Left,
    Dead,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Worker {
    presence: Presence,
    /// What it has added to the global step.
    steps: u64,
    batch: u64,
    /// It has advanced the step or passed a barrier since its last push.
    is_batch_over: bool,
    /// While it is out of rounds, its `steps` when it went out.
    out: Option<u64>,
    /// Its connection has broken, and its grace period is running.
    #[serde(skip)]
    is_cut_off: bool,
    at_barrier: bool,
    /// It has arrived at the barrier, and has done nothing since but wait.
    #[serde(skip)]
    is_waiting: bool,
    /// What its wait at the barrier is to fail with.
    #[serde(skip)]
    deadlock: Option<Error>,
    /// Its connection, while that has a barrier parked.
    #[serde(skip)]
    waker: Option<Waker>,
}

/// What is not serialised concerns connections, which only a leader has.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// By rank. Empty until the job's size is known.
    workers: Vec<Worker>,
    /// How many are present, are cut off, are at the barrier, and have left.
    present: usize,
    #[serde(skip)]
    cut_off: usize,
    arrived: usize,
    left: usize,
    dead: BTreeSet<Rank>,
    /// The part of the global step that no worker added.
    other_steps: u64,
    has_advanced: bool,
    /// Barriers released so far.
    generation: u64,
    /// The name of the current run, unless it is the first.
    run: Option<u64>,
    /// Rises whenever a worker comes, goes, or enters or leaves a barrier or rounds.
    #[serde(skip)]
    version: u64,
    /// The first ranks that the barrier lacks, and the version that they are of.
    #[serde(skip)]
    awaited: Option<(u64, Vec<Rank>)>,
    /// The clients whose joining waits for other workers' fate.
    #[serde(skip)]
    joiners: Waiters,
    #[serde(skip)]
    visits: u64,
}

/// A client that asks for a rank.
#[derive(Clone, Copy)]
pub(crate) struct Joiner {
    pub place: Place,
    pub rank: Rank,
    /// As in [`Control::Join`](sparsewire_protocol::Control::Join).
    pub run: Option<u64>,
}

impl Roster {
    pub fn len(&self) -> usize {
        self.workers.len()
    }

    pub fn size(&self) -> Option<u32> {
        (self.len() > 0).then_some(self.len() as u32)
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    /// How often it has looked at a worker for the barrier.
    pub fn visits(&self) -> u64 {
        self.visits
    }

    /// The generation of the next barrier, and the name of the run.
    pub fn position(&self) -> (u64, Option<u64>) {
        (self.generation, self.run)
    }

    /// Sets the job's size, or checks it.
    pub fn expect(&mut self, workers: u32) -> Result<()> {
        match self.size() {
            _ if workers == 0 => Err(Error::invalid("the number of workers cannot be 0")),
            _ if workers > MAX_WORKERS => Err(Error::limit("workers", workers, MAX_WORKERS)),
            Some(size) if size != workers => Err(Error::new(
                ErrorKind::Conflict,
                format!("the job has {size} workers, not {workers}"),
            )),
            _ => {
                self.workers.resize(workers as usize, Worker::default());
                Ok(())
            }
        }
    }

    pub fn require_size(&self, what: &str) -> Result<u32> {
        self.size().ok_or_else(|| {
            Error::invalid(format!(
                "{what} needs the number of workers: start the server with --workers"
            ))
        })
    }

    /// Changes a worker, and keeps the counts.
    fn edit(&mut self, rank: Rank, change: impl FnOnce(&mut Worker)) {
        let counts = |worker: &Worker| {
            [
                worker.is_present(),
                worker.is_cut_off,
                worker.at_barrier,
                worker.presence == Presence::Left,
            ]
        };
        let worker = &mut self.workers[rank];
        let before = counts(worker);
        change(worker);
        let totals = [
            &mut self.present,
            &mut self.cut_off,
            &mut self.arrived,
            &mut self.left,
        ];
        for ((total, before), after) in totals.into_iter().zip(before).zip(counts(worker)) {
            *total = *total + usize::from(after) - usize::from(before);
        }
        if worker.is_dead() {
            self.dead.insert(rank);
        } else {
            self.dead.remove(&rank);
        }
        self.version += 1;
    }

    /// Whether a worker that joins ends the run, and starts one that waits for every rank as the
    /// first did. Goodbyes reach the servers at different moments, so server 0 decides for all.
    fn starts_a_run(&self, joiner: Joiner) -> bool {
        match joiner.run {
            None => false,
            Some(_) if joiner.place.is_first() => {
                self.workers
                    .get(joiner.rank.index())
                    .is_some_and(Worker::is_gone)
                    && self.present == 0
            }
            run => run != self.run,
        }
    }

    /// The workers whose fate must be known before this one can join. If there are any, `waker` is
    /// woken when it may be.
    pub fn undecided_for(&mut self, joiner: Joiner, client: ClientId, waker: &Waker) -> Vec<Rank> {
        let undecided: Vec<Rank> = match self.workers.get(joiner.rank.index()) {
            Some(_) if self.starts_a_run(joiner) => self
                .ranks(Worker::is_present)
                .take(self.present.min(MAX_AWAITED_RANKS))
                .collect(),
            Some(worker) if worker.is_gone() || worker.is_cut_off => self
                .ranks(|worker| worker.is_cut_off)
                .take(self.cut_off.min(MAX_AWAITED_RANKS))
                .collect(),
            _ => Vec::new(),
        };
        if !undecided.is_empty() {
            self.joiners.add(client, waker);
        }
        undecided
    }

    /// Gives a rank to a client. The rank of a worker that left or died can be taken again.
    pub fn join(&mut self, joiner: Joiner) -> Result<()> {
        let (rank, size) = (joiner.rank, self.require_size("a rank")?);
        let Some(worker) = self.workers.get(rank.index()) else {
            return Err(Error::invalid(format!(
                "rank {rank} is outside a job of {size} workers"
            )));
        };
        if worker.is_present() {
            let message = format!("rank {rank} is taken by another client");
            return Err(Error::new(ErrorKind::Conflict, message).with_ranks(&[rank]));
        }
        if self.starts_a_run(joiner) {
            self.run = joiner.run;
            for rank in Vec::from_iter(self.ranks(Worker::is_gone)) {
                self.edit(rank, |worker| worker.reset(Presence::Absent));
            }
            self.joiners.wake();
        }
        self.edit(rank, |worker| worker.reset(Presence::Present));
        Ok(())
    }

    pub fn set_cut_off(&mut self, rank: Rank, is_cut_off: bool) {
        self.edit(rank, |worker| worker.is_cut_off = is_cut_off);
        if !is_cut_off {
            self.joiners.wake();
        }
    }

    pub fn depart(&mut self, rank: Rank, presence: Presence) {
        let was_cut_off = self.workers[rank].is_cut_off;
        self.edit(rank, |worker| {
            (worker.presence, worker.at_barrier, worker.is_cut_off) = (presence, false, false);
            worker.stop_waiting();
            // Another thread may have released its barrier since it went out of rounds.
            if presence == Presence::Left {
                worker.out.get_or_insert(worker.steps);
            }
        });
        if self.present == 0 || (was_cut_off && self.cut_off == 0) {
            self.joiners.wake();
        }
        if presence == Presence::Dead && self.arrived > 0 {
            self.workers.iter_mut().for_each(Worker::wake);
        }
        self.release_if_complete();
    }

    pub fn dead(&self) -> impl Iterator<Item = Rank> {
        self.dead.iter().copied()
    }

    pub fn is_in_rounds(&self, rank: Rank) -> bool {
        self.workers[rank].out.is_none()
    }

    /// The number of the worker's batch. The next one begins when it pushes to the same synchronous table again,
    /// or to any once this one is over.
    pub fn batch(&self, rank: Rank) -> u64 {
        self.workers[rank].batch
    }

    pub fn is_batch_over(&self, rank: Rank) -> bool {
        self.workers[rank].is_batch_over
    }

    pub fn next_batch(&mut self, rank: Rank) -> u64 {
        self.workers[rank].is_batch_over = false;
        self.workers[rank].batch += 1;
        self.batch(rank)
    }

    /// The first worker in rounds, and its batch unless that is over.
    pub fn first_pusher(&self) -> Option<(Rank, Option<u64>)> {
        let mut workers = Rank::all(self.len()).zip(&self.workers);
        let (rank, worker) = workers.find(|(_, it)| it.is_present() && it.out.is_none())?;
        let is_open = !worker.at_barrier && !worker.is_batch_over;
        Some((rank, is_open.then_some(worker.batch)))
    }

    pub fn finish_rounds(&mut self, rank: Rank) {
        self.edit(rank, |worker| _ = worker.out.get_or_insert(worker.steps));
    }

    /// What a worker has added to the global step.
    pub fn steps(&self, rank: Rank) -> u64 {
        self.workers[rank].steps
    }

    /// The same, but not since it went out of rounds.
    pub fn steps_in_rounds(&self, rank: Rank) -> u64 {
        self.workers[rank].out.unwrap_or(self.steps(rank))
    }

    pub fn other_steps(&self) -> u64 {
        self.other_steps
    }

    /// Whether anyone has added to the global step.
    pub fn has_advanced(&self) -> bool {
        self.has_advanced
    }

    /// Adds to the global step, which is at `step`, and returns it.
    pub fn add_steps(&mut self, rank: Option<Rank>, step: u64, by: u64) -> Result<u64> {
        let step = step
            .checked_add(by)
            .ok_or_else(|| Error::invalid("the global step would overflow"))?;
        match rank {
            Some(rank) => {
                self.workers[rank].steps += by;
                self.workers[rank].is_batch_over |= by > 0;
            }
            None => self.other_steps += by,
        }
        self.has_advanced |= by > 0;
        Ok(step)
    }

    /// A load has set the global step.
    pub fn restart_steps(&mut self, step: u64) {
        for worker in &mut self.workers {
            (worker.steps, worker.out) = (0, worker.out.map(|_| 0));
        }
        self.other_steps = step;
    }

    /// Those of `ranks` that wait at the barrier for `rank`.
    pub fn blocked_by(&self, rank: Rank, ranks: &[Rank]) -> Vec<Rank> {
        if !self.workers[rank].holds_up_barrier() {
            return Vec::new();
        }
        let is_waiting = |rank: &Rank| {
            self.workers
                .get(rank.index())
                .is_some_and(|it| it.is_waiting)
        };
        ranks.iter().copied().filter(is_waiting).collect()
    }

    /// Fails the waits of those of `ranks` that `rank` waits for in a round of `table`, while they
    /// wait for it at the barrier.
    pub fn break_deadlock(&mut self, table: &str, rank: Rank, ranks: &[Rank]) {
        let blocked = self.blocked_by(rank, ranks);
        let error = Error::deadlock(table, rank, &blocked);
        for rank in blocked {
            self.workers[rank].deadlock = Some(error.clone());
            self.workers[rank].wake();
        }
    }

    pub fn stop_waiting(&mut self, rank: Rank) {
        self.workers[rank].stop_waiting();
    }

    /// Records an arrival, which may be repeated. Returns whether `generation` is released. If not,
    /// `waker` is woken when the wait is over.
    pub fn arrive(
        &mut self,
        rank: Rank,
        generation: u64,
        is_waiting: bool,
        waker: &Waker,
    ) -> Result<bool> {
        if generation > self.generation {
            return Err(Error::protocol(format!(
                "barrier {generation} comes after barrier {}",
                self.generation
            )));
        }
        if generation == self.generation {
            if let Some(deadlock) = self.workers[rank].deadlock.take() {
                self.stop_waiting(rank);
                return Err(deadlock);
            }
            // A wait that fails is no arrival.
            let alive = self.check_alive();
            if self.workers[rank].at_barrier != alive.is_ok() {
                self.edit(rank, |worker| worker.at_barrier = alive.is_ok());
            }
            self.workers[rank].is_waiting = alive.is_ok() && is_waiting;
            alive.map_err(|error| error.context("the barrier cannot complete"))?;
            self.workers[rank].waker = Some(waker.clone());
            self.release_if_complete();
        }
        Ok(generation < self.generation)
    }

    /// Does what an [arrival](Self::arrive) has done on the leader.
    pub fn set_arrival(&mut self, rank: Rank, is_there: bool) {
        self.edit(rank, |worker| worker.at_barrier = is_there);
        self.release_if_complete();
    }

    /// Forgets who was waiting on connections that have all ended.
    pub fn forget_waits(&mut self) {
        self.workers.iter_mut().for_each(Worker::stop_waiting);
    }

    fn release_if_complete(&mut self) {
        if self.arrived == 0 || self.arrived + self.left < self.len() {
            return;
        }
        for worker in self.workers.iter_mut().filter(|worker| worker.at_barrier) {
            (worker.at_barrier, worker.out, worker.is_batch_over) = (false, None, true);
            worker.stop_waiting();
            worker.wake();
        }
        self.visits += self.len() as u64;
        (self.arrived, self.generation, self.version) = (0, self.generation + 1, self.version + 1);
    }

    /// The ranks that the barrier lacks, if any worker is at it.
    pub fn barrier_lacks(&self) -> impl Iterator<Item = Rank> {
        self.ranks(|worker| self.arrived > 0 && worker.holds_up_barrier())
    }

    /// The first of those. All the workers that wait share one search.
    pub fn barrier_awaits(&mut self) -> Vec<Rank> {
        match &self.awaited {
            Some((version, ranks)) if *version == self.version => ranks.clone(),
            _ => {
                let ranks = Vec::from_iter(self.barrier_lacks().take(MAX_AWAITED_RANKS));
                self.visits += self.len() as u64;
                self.awaited.insert((self.version, ranks)).1.clone()
            }
        }
    }

    /// Once every worker is gone, whether they all left cleanly.
    pub fn outcome(&self) -> Option<Result<()>> {
        (self.len() > 0 && self.left + self.dead.len() == self.len()).then(|| self.check_alive())
    }

    fn check_alive(&self) -> Result<()> {
        if !self.dead.is_empty() {
            return Err(died(&Vec::from_iter(self.dead())));
        }
        Ok(())
    }

    fn ranks(&self, is_wanted: impl Fn(&Worker) -> bool) -> impl Iterator<Item = Rank> {
        Rank::all(self.len()).filter(move |&rank| is_wanted(&self.workers[rank]))
    }
}

impl Worker {
    fn wake(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    fn stop_waiting(&mut self) {
        (self.is_waiting, self.deadlock) = (false, None);
    }

    fn reset(&mut self, presence: Presence) {
        *self = Self {
            presence,
            steps: self.steps,
            ..Self::default()
        };
    }

    fn is_present(&self) -> bool {
        self.presence == Presence::Present
    }

    fn is_dead(&self) -> bool {
        self.presence == Presence::Dead
    }

    fn is_gone(&self) -> bool {
        matches!(self.presence, Presence::Left | Presence::Dead)
    }

    fn holds_up_barrier(&self) -> bool {
        !self.at_barrier && self.presence != Presence::Left
    }
}

pub(crate) fn died(ranks: &[Rank]) -> Error {
    Error::new(ErrorKind::WorkerDied, format!("{} died", Ranks(ranks))).with_ranks(ranks)
}

#[cfg(test)]
mod tests {
    use sparsewire_protocol::{ServerId, ShardMap};

    use super::*;

    /// A goodbye takes the roster twice, and another thread can come between.
    #[test]
    fn a_worker_that_leaves_as_its_barrier_is_released_stays_out_of_rounds() {
        let (mut roster, place) = (
            Roster::default(),
            Place {
                server: ServerId::FIRST,
                map: ShardMap::fixed(0, 1),
            },
        );
        roster.expect(2).unwrap();
        Rank::all(2).for_each(|rank| {
            roster
                .join(Joiner {
                    place,
                    rank,
                    run: None,
                })
                .unwrap()
        });
        assert!(!roster.arrive(Rank(0), 0, false, Waker::noop()).unwrap());
        roster.finish_rounds(Rank(0));
        assert!(roster.arrive(Rank(1), 0, true, Waker::noop()).unwrap());
        roster.depart(Rank(0), Presence::Left);
        assert!(!roster.is_in_rounds(Rank(0)));
    }
}
