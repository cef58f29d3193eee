//! The job's workers: who has joined, who takes part in rounds, the barrier and the global step.

use crate::error::Ranks;
use crate::limits::MAX_WORKERS;
use crate::wire::Place;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Presence {
    /// Rounds and barriers wait for it to join.
    #[default]
    Absent,
    Present,
    Left,
    Dead,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Worker {
    pub presence: Presence,
    /// What it has added to the global step.
    pub steps: u64,
    /// While it is out of rounds, its `steps` when it went out.
    pub out: Option<u64>,
    /// Its connection has broken, and its grace period is running.
    pub is_cut_off: bool,
    at_barrier: bool,
    /// It has arrived at the barrier, and has done nothing since but wait.
    is_waiting: bool,
    /// What its wait at the barrier is to fail with.
    deadlock: Option<Error>,
}

#[derive(Debug, Default)]
pub(super) struct Roster {
    /// By rank. Empty until the job's size is known.
    pub workers: Vec<Worker>,
    /// The part of the global step that no worker added.
    pub other_steps: u64,
    /// Barriers released so far.
    pub generation: u64,
    /// The name of the current run, unless it is the first.
    pub run: Option<u64>,
    /// Whether a worker has died, of those that have not been replaced since.
    has_dead: bool,
}

/// A client that asks for a rank.
#[derive(Clone, Copy)]
pub(super) struct Joiner {
    rank: u32,
    /// As in [`Control::Join`](crate::wire::Control::Join).
    run: Option<u64>,
    is_at_first_server: bool,
}

impl Joiner {
    pub fn new(place: Place, rank: u32, run: Option<u64>) -> Self {
        Self {
            rank,
            run,
            is_at_first_server: place.index == 0,
        }
    }
}

impl Roster {
    pub fn size(&self) -> Option<u32> {
        Some(self.workers.len() as u32).filter(|&size| size > 0)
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

    /// Whether a worker that joins ends the run, and starts one that waits for every rank as the
    /// first did. Goodbyes reach the servers at different moments, so server 0 decides for all.
    fn starts_a_run(&self, joiner: Joiner) -> bool {
        match joiner.run {
            None => false,
            Some(_) if joiner.is_at_first_server => {
                self.workers
                    .get(joiner.rank as usize)
                    .is_some_and(Worker::is_gone)
                    && !self.workers.iter().any(Worker::is_present)
            }
            run => run != self.run,
        }
    }

    /// The workers whose fate must be known before this one can join.
    pub fn undecided_for(&self, joiner: Joiner) -> Vec<u32> {
        match self.workers.get(joiner.rank as usize) {
            Some(_) if self.starts_a_run(joiner) => self.ranks(Worker::is_present),
            Some(worker) if worker.is_gone() || worker.is_cut_off => {
                self.ranks(|worker| worker.is_cut_off)
            }
            _ => Vec::new(),
        }
    }

    /// Gives a rank to a client. The rank of a worker that left or died can be taken again.
    pub fn join(&mut self, joiner: Joiner) -> Result<()> {
        let (rank, size) = (joiner.rank, self.require_size("a rank")?);
        let worker = self.workers.get(rank as usize).ok_or_else(|| {
            Error::invalid(format!("rank {rank} is outside a job of {size} workers"))
        })?;
        if worker.is_present() {
            let message = format!("rank {rank} is taken by another client");
            return Err(Error::new(ErrorKind::Conflict, message).with_ranks(vec![rank]));
        }
        if self.starts_a_run(joiner) {
            self.run = joiner.run;
            let gone = self.workers.iter_mut().filter(|worker| worker.is_gone());
            gone.for_each(|worker| worker.reset(Presence::Absent));
        }
        self.workers[rank as usize].reset(Presence::Present);
        self.has_dead = self.has_dead && self.workers.iter().any(Worker::is_dead);
        Ok(())
    }

    pub fn depart(&mut self, rank: u32, presence: Presence) {
        let worker = &mut self.workers[rank as usize];
        (worker.presence, worker.at_barrier, worker.is_cut_off) = (presence, false, false);
        worker.stop_waiting();
        self.has_dead |= presence == Presence::Dead;
        self.release_if_complete();
    }

    pub fn has_dead(&self) -> bool {
        self.has_dead
    }

    pub fn finish_rounds(&mut self, rank: u32) {
        let worker = &mut self.workers[rank as usize];
        worker.out.get_or_insert(worker.steps);
    }

    /// Adds to the global step, which is at `step`, and returns it.
    pub fn add_steps(&mut self, rank: Option<u32>, step: u64, by: u64) -> Result<u64> {
        let step = step
            .checked_add(by)
            .ok_or_else(|| Error::invalid("the global step would overflow"))?;
        *rank.map_or(&mut self.other_steps, |rank| {
            &mut self.workers[rank as usize].steps
        }) += by;
        Ok(step)
    }

    /// Those of `ranks` that wait at the barrier for `rank`.
    pub fn blocked_by(&self, rank: u32, ranks: &[u32]) -> Vec<u32> {
        let holds_up = self.workers[rank as usize].holds_up_barrier();
        let is_waiting = |rank: u32| {
            self.workers
                .get(rank as usize)
                .is_some_and(|it| it.is_waiting)
        };
        let ranks = ranks.iter().copied();
        ranks.filter(|&rank| holds_up && is_waiting(rank)).collect()
    }

    /// Fails the waits of those of `ranks` that `rank` waits for in a round of `table`, while they
    /// wait for it at the barrier.
    pub fn break_deadlock(&mut self, table: &str, rank: u32, ranks: &[u32]) {
        let blocked = self.blocked_by(rank, ranks);
        let error = Error::deadlock(table, rank, blocked.clone());
        for rank in blocked {
            self.workers[rank as usize].deadlock = Some(error.clone());
        }
    }

    /// Records an arrival, which may be repeated. Returns whether `generation` is released.
    pub fn arrive(&mut self, rank: u32, generation: u64, is_waiting: bool) -> Result<bool> {
        if generation > self.generation {
            return Err(Error::protocol(format!(
                "barrier {generation} comes after barrier {}",
                self.generation
            )));
        }
        if generation == self.generation {
            // A wait that fails is no arrival.
            let alive = self.check_alive();
            let worker = &mut self.workers[rank as usize];
            if let Some(deadlock) = worker.deadlock.take() {
                worker.stop_waiting();
                return Err(deadlock);
            }
            (worker.at_barrier, worker.is_waiting) = (alive.is_ok(), alive.is_ok() && is_waiting);
            alive.map_err(|error| error.context("the barrier cannot complete"))?;
            self.release_if_complete();
        }
        Ok(generation < self.generation)
    }

    fn release_if_complete(&mut self) {
        if self.barrier_is_open() && !self.workers.iter().any(Worker::holds_up_barrier) {
            self.generation += 1;
            for worker in self.workers.iter_mut().filter(|worker| worker.at_barrier) {
                (worker.at_barrier, worker.out) = (false, None);
                worker.stop_waiting();
            }
        }
    }

    fn barrier_is_open(&self) -> bool {
        self.workers.iter().any(|worker| worker.at_barrier)
    }

    pub fn barrier_waiting_for(&self) -> Vec<u32> {
        if self.barrier_is_open() {
            self.ranks(Worker::holds_up_barrier)
        } else {
            Vec::new()
        }
    }

    /// Once every worker is gone, whether they all left cleanly.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.size()?;
        let gone = self.workers.iter().all(Worker::is_gone);
        gone.then(|| self.check_alive())
    }

    fn check_alive(&self) -> Result<()> {
        let dead = self.ranks(Worker::is_dead);
        if dead.is_empty() {
            Ok(())
        } else {
            Err(died(dead))
        }
    }

    fn ranks(&self, wanted: impl Fn(&Worker) -> bool) -> Vec<u32> {
        (0..)
            .zip(&self.workers)
            .filter(|(_, worker)| wanted(worker))
            .map(|(rank, _)| rank)
            .collect()
    }
}

impl Worker {
    pub fn stop_waiting(&mut self) {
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

pub(super) fn died(ranks: Vec<u32>) -> Error {
    Error::new(ErrorKind::WorkerDied, format!("{} died", Ranks(&ranks))).with_ranks(ranks)
}
