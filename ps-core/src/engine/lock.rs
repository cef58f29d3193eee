//! The lock that lets a server work on one [change](crate::wire::Change) at a time, and what
//! becomes of a change whose client is lost.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::change::Prepared;
use super::{Engine, Progress};
use crate::wire::{Busy, Change, Decision, HeldTable};
use crate::{Error, ErrorKind, Result};

/// How often a wait for the lock reports progress.
const PATIENCE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct ChangeLock {
    state: Mutex<State>,
    freed: Condvar,
}

#[derive(Default)]
struct State {
    holder: Option<Holder>,
    /// The last change that was committed here.
    last: Option<(u64, Decision)>,
    activity: u64,
}

struct Holder {
    id: u64,
    /// Absent where one request does it all.
    lease: Option<Lease>,
    phase: Phase,
}

struct Lease {
    client: u64,
    length: Duration,
    /// Set by the first tick after a renewal.
    end: Option<Instant>,
}

enum Phase {
    Locked,
    /// A thread is at work, and frees the lock when it is done, unless it has prepared the change.
    Working {
        is_aborted: bool,
    },
    Prepared(Box<Prepared>),
    /// Its client is lost, and the first server may have committed it.
    InDoubt(Box<Prepared>),
}

impl State {
    fn holder(&mut self, id: u64) -> Option<&mut Holder> {
        self.holder.as_mut().filter(|holder| holder.id == id)
    }

    fn renew(&mut self, id: u64) {
        if let Some(lease) = self.holder(id).and_then(|holder| holder.lease.as_mut()) {
            lease.end = None;
            self.activity += 1;
        }
    }
}

fn given_up() -> Error {
    Error::new(
        ErrorKind::TimedOut,
        "it gave the change up, because its client was gone or silent for too long; nothing was changed",
    )
}

impl Engine {
    fn is_first(&self) -> bool {
        self.known_place().is_some_and(|place| place.index == 0)
    }

    /// Takes the lock for a client, or says who has it.
    pub(super) fn lock_change(&self, id: u64, client: u64, length: Duration) -> Option<Busy> {
        let state = &mut *self.change.state.lock();
        let holder = state.holder.get_or_insert(Holder {
            id,
            lease: Some(Lease {
                client,
                length,
                end: None,
            }),
            phase: Phase::Locked,
        });
        if holder.id == id {
            state.renew(id);
            return None;
        }
        state.activity += u64::from(matches!(holder.phase, Phase::Working { .. }));
        Some(Busy {
            id: holder.id,
            activity: state.activity,
        })
    }

    pub(super) fn renew_change(&self, id: u64) {
        self.change.state.lock().renew(id);
    }

    /// Waits for the lock, prepares the change and makes it.
    pub(super) fn change_alone(&self, change: Change, progress: &Progress) -> Result<()> {
        if self.place()?.count != 1 {
            return Err(Error::protocol(
                "a change of several servers must be prepared on all",
            ));
        }
        let (id, mut state) = (crate::random_id()?, self.change.state.lock());
        while let Some(holder) = &state.holder {
            if holder.lease.is_some() {
                return Err(Error::protocol(
                    "a server that is alone is changed in one step",
                ));
            }
            self.change.freed.wait_for(&mut state, PATIENCE);
            progress.advance(1);
        }
        state.holder = Some(Holder {
            id,
            lease: None,
            phase: Phase::Locked,
        });
        drop(state);
        let held = self.prepare_locked(id, change.clone(), progress)?;
        let decision =
            Decision::new(&change, &[&held]).inspect_err(|_| self.release_change(id, true))?;
        self.commit_change(id, decision, progress)
    }

    pub(super) fn prepare_locked(
        &self,
        id: u64,
        change: Change,
        progress: &Progress,
    ) -> Result<Vec<HeldTable>> {
        match self.change.state.lock().holder(id) {
            Some(Holder {
                phase: phase @ Phase::Locked,
                ..
            }) => *phase = Phase::Working { is_aborted: false },
            _ => return Err(given_up()),
        }
        let prepared = unless_it_panics(|| self.prepare_change(change, progress));
        let mut state = self.change.state.lock();
        let holder = state
            .holder(id)
            .expect("only this thread can free the lock");
        let failure = match (prepared, &holder.phase) {
            (Ok((prepared, held)), Phase::Working { is_aborted: false }) => {
                holder.phase = Phase::Prepared(Box::new(prepared));
                return Ok(held);
            }
            (failed, _) => failed,
        };
        drop(state);
        let error = failure.err().unwrap_or_else(given_up);
        self.abort_change();
        self.free_lock();
        Err(error)
    }

    /// Returns once the change is made, whoever asked first.
    pub(super) fn commit_change(
        &self,
        id: u64,
        decision: Decision,
        progress: &Progress,
    ) -> Result<()> {
        let mut state = self.change.state.lock();
        let prepared = loop {
            let is_committed = state.last.as_ref().is_some_and(|(last, _)| *last == id);
            let Some(holder) = state.holder(id) else {
                drop(state);
                // Another server lets go of a prepared change only once it is told the outcome.
                return if is_committed || !self.is_first() {
                    Ok(())
                } else {
                    Err(given_up())
                };
            };
            if is_committed {
                self.change.freed.wait_for(&mut state, PATIENCE);
                progress.advance(1);
                continue;
            }
            match std::mem::replace(&mut holder.phase, Phase::Working { is_aborted: false }) {
                Phase::Prepared(prepared) | Phase::InDoubt(prepared) => break prepared,
                phase => {
                    holder.phase = phase;
                    return Err(given_up());
                }
            }
        };
        state.last = Some((id, decision.clone()));
        drop(state);
        let made = unless_it_panics(|| self.make_change(*prepared, &decision, progress));
        if made.is_err() {
            self.abort_change();
        }
        self.free_lock();
        made
    }

    /// The first server's word on a change. One that it has not committed, it now never will.
    pub(super) fn outcome_of_change(&self, id: u64) -> Result<Option<Decision>> {
        if !self.is_first() {
            return Err(Error::protocol(
                "only the first server knows a change's outcome",
            ));
        }
        let state = self.change.state.lock();
        if let Some((_, decision)) = state.last.as_ref().filter(|(last, _)| *last == id) {
            return Ok(Some(decision.clone()));
        }
        self.give_up(state, id, true);
        Ok(None)
    }

    /// See [`Control::Release`](crate::wire::Control::Release).
    pub(super) fn release_change(&self, id: u64, abort: bool) {
        let abort = abort || self.is_first();
        self.give_up(self.change.state.lock(), id, abort);
    }

    fn give_up(&self, mut state: MutexGuard<'_, State>, id: u64, abort: bool) {
        let Some(holder) = state.holder(id) else {
            return;
        };
        holder.lease = None;
        match std::mem::replace(&mut holder.phase, Phase::Working { is_aborted: true }) {
            // A commit that is under way does not look.
            Phase::Working { .. } => {}
            Phase::Locked => {
                drop(state);
                self.free_lock();
            }
            Phase::Prepared(prepared) | Phase::InDoubt(prepared) if !abort => {
                holder.phase = Phase::InDoubt(prepared);
            }
            Phase::Prepared(prepared) | Phase::InDoubt(prepared) => {
                drop(state);
                self.abort_change();
                drop(prepared);
                self.free_lock();
            }
        }
    }

    fn free_lock(&self) {
        let mut state = self.change.state.lock();
        state.holder = None;
        state.activity += 1;
        self.change.freed.notify_all();
    }

    /// The change that has the lock, if its lease is as `is_over` says.
    fn change_whose_lease(&self, is_over: impl FnOnce(&mut Lease) -> bool) -> Option<u64> {
        let mut state = self.change.state.lock();
        let holder = state.holder.as_mut()?;
        is_over(holder.lease.as_mut()?).then_some(holder.id)
    }

    pub(super) fn abandon_changes_of(&self, client: u64) {
        if let Some(id) = self.change_whose_lease(|lease| lease.client == client) {
            self.release_change(id, false);
        }
    }

    /// Gives up a change whose lease has run out. Returns whether one has the lock.
    pub(super) fn expire_change(&self, now: Instant) -> bool {
        let is_over = |lease: &mut Lease| {
            lease.end = lease.end.or(now.checked_add(lease.length));
            lease.end.is_some_and(|end| end <= now)
        };
        if let Some(id) = self.change_whose_lease(is_over) {
            tracing::warn!("giving up a change whose client is silent");
            self.release_change(id, false);
        }
        self.change.state.lock().holder.is_some()
    }

    /// A change whose outcome this server needs [a client](Self::ask_for_outcome) to find out.
    pub fn change_in_doubt(&self) -> Option<u64> {
        let state = self.change.state.lock();
        let holder = state.holder.as_ref()?;
        matches!(holder.phase, Phase::InDoubt(_)).then_some(holder.id)
    }
}

/// An embedder's update rule may panic, and must not keep the lock for ever.
fn unless_it_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(super::task::panicked()))
}
