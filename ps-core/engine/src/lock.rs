//! Takes one [change](sparsewire_protocol::Change) at a time through its phases, and decides what
//! becomes of one whose client is lost.
//!
//! ```text
//! Locked -> Working -> Prepared -> Committing -> free
//!              ^----------+           ^
//!           a save's write +-> InDoubt
//! ```
//!
//! A change that is given up frees the lock at once, even if its task is stuck on the disk. The task
//! finds out at its next step, and touches no table after that.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sparsewire_protocol::{
    Busy, Change, ChangeId, ClientId, Decision, Error, ErrorKind, Held, Result,
};

use crate::change::{self, Prepared};
use crate::state::State;
use crate::task::{self, Progress, Task, unless_a_step_panics, unless_it_panics};

#[derive(Default)]
pub(crate) struct ChangeLock(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    open: Option<Open>,
    /// The last change that was committed here.
    last: Option<(ChangeId, Decision)>,
    activity: u64,
    /// The tasks that wait for the open change to end.
    waiters: Vec<Waker>,
}

struct Open {
    id: ChangeId,
    client: ClientId,
    lease: Duration,
    /// Set by the first look at the time after a renewal.
    lease_end: Option<Instant>,
    kind: Kind,
    phase: Phase,
    is_over: Arc<AtomicBool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Any other, or one that is not yet prepared.
    Plain,
    Load,
    Save {
        is_last: bool,
    },
}

enum Phase {
    Locked,
    Working,
    Prepared(Box<Prepared>),
    /// Its client is lost, and the first server may have committed it.
    InDoubt(Box<Prepared>),
    Committing,
    /// A thread is letting go of its tables.
    Ending,
}

/// A task's hold on the open change.
pub(crate) struct Work {
    pub state: Arc<State>,
    pub id: ChangeId,
    pub progress: Arc<Progress>,
    is_over: Arc<AtomicBool>,
}

fn given_up() -> Error {
    let message = "it gave the change up, because its client was gone or silent for too long; nothing was changed";
    Error::new(ErrorKind::TimedOut, message)
}

impl Work {
    /// Work that no lock covers, for an engine with one caller.
    pub fn alone(state: &Arc<State>, id: ChangeId) -> Self {
        Self {
            state: state.clone(),
            id,
            progress: Arc::default(),
            is_over: Arc::default(),
        }
    }

    /// Fails if the change was given up. Under the catalog's lock, its tables cannot be let go meanwhile.
    pub fn check(&self) -> Result<()> {
        if self.is_over.load(SeqCst) {
            Err(given_up())
        } else {
            Ok(())
        }
    }

    /// Records progress, and fails if the change was given up.
    pub fn tick(&self, units: u64) -> Result<()> {
        self.progress.advance(units);
        self.check()
    }

    /// The same, and ends the step.
    pub async fn pause(&self, units: u64) -> Result<()> {
        task::pause().await;
        self.tick(units)
    }
}

impl Inner {
    fn open(&mut self, id: ChangeId) -> Option<&mut Open> {
        self.open.as_mut().filter(|open| open.id == id)
    }

    fn decision_on(&self, id: ChangeId) -> Option<&Decision> {
        self.last
            .as_ref()
            .filter(|(last, _)| *last == id)
            .map(|(_, decision)| decision)
    }
}

impl Open {
    fn work(&self, state: &Arc<State>, progress: Arc<Progress>) -> Work {
        Work {
            state: state.clone(),
            id: self.id,
            progress,
            is_over: self.is_over.clone(),
        }
    }

    /// Takes what was prepared, if it is.
    fn take_prepared(&mut self, next: Phase) -> Option<Box<Prepared>> {
        match std::mem::replace(&mut self.phase, next) {
            Phase::Prepared(prepared) | Phase::InDoubt(prepared) => Some(prepared),
            phase => {
                self.phase = phase;
                None
            }
        }
    }
}

impl ChangeLock {
    /// Takes the lock for a client, or says who has it.
    pub fn lock(&self, id: ChangeId, client: ClientId, lease: Duration) -> Option<Busy> {
        let inner = &mut *self.0.lock();
        let open = inner.open.get_or_insert_with(|| Open {
            id,
            client,
            lease,
            lease_end: None,
            kind: Kind::Plain,
            phase: Phase::Locked,
            is_over: Arc::default(),
        });
        if open.id != id {
            inner.activity += u64::from(matches!(open.phase, Phase::Working | Phase::Committing));
            return Some(Busy {
                id: open.id,
                activity: inner.activity,
            });
        }
        (open.lease_end, inner.activity) = (None, inner.activity + 1);
        None
    }

    pub fn renew(&self, id: ChangeId) {
        let inner = &mut *self.0.lock();
        if let Some(open) = inner.open(id) {
            open.lease_end = None;
            inner.activity += 1;
        }
    }

    pub fn in_doubt(&self) -> Option<ChangeId> {
        let inner = self.0.lock();
        inner
            .open
            .as_ref()
            .filter(|open| matches!(open.phase, Phase::InDoubt(_)))
            .map(|open| open.id)
    }

    /// The client that is leading a save or a load.
    pub fn checkpoint_leader(&self) -> Option<ClientId> {
        let inner = self.0.lock();
        let open = inner.open.as_ref()?;
        (open.kind != Kind::Plain && !matches!(open.phase, Phase::InDoubt(_)))
            .then_some(open.client)
    }
}

pub(crate) async fn prepare(
    state: Arc<State>,
    id: ChangeId,
    change: Change,
    progress: Arc<Progress>,
) -> Result<Held> {
    let work = match state.changes.0.lock().open(id) {
        Some(open) if matches!(open.phase, Phase::Locked) => {
            open.phase = Phase::Working;
            open.kind = match change {
                Change::Save { is_last, .. } => Kind::Save { is_last },
                Change::Load { .. } => Kind::Load,
                _ => Kind::Plain,
            };
            if open.kind != Kind::Plain {
                state.checkpoints.note_start(open.client);
            }
            open.work(&state, progress)
        }
        _ => return Err(given_up()),
    };
    keep(
        &work,
        unless_a_step_panics(change::prepare(&work, change)).await,
    )
}

pub(crate) async fn write(
    state: Arc<State>,
    id: ChangeId,
    decision: Decision,
    progress: Arc<Progress>,
) -> Result<u64> {
    let (work, mut prepared) = {
        let mut inner = state.changes.0.lock();
        let open = inner.open(id).ok_or_else(given_up)?;
        (
            open.work(&state, progress),
            open.take_prepared(Phase::Working).ok_or_else(given_up)?,
        )
    };
    let written = unless_a_step_panics(prepared.write(&work, &decision)).await;
    keep(&work, written.map(|bytes| (prepared, bytes)))
}

/// Ends a phase of work: keeps what it has prepared, or ends the change.
fn keep<T>(work: &Work, result: Result<(Box<Prepared>, T)>) -> Result<T> {
    let (prepared, reply) = result.inspect_err(|_| drop(give_up(&work.state, work.id, true)))?;
    let mut inner = work.state.changes.0.lock();
    match inner.open(work.id) {
        Some(open)
            if matches!(open.phase, Phase::Working)
                && Arc::ptr_eq(&open.is_over, &work.is_over) =>
        {
            open.phase = Phase::Prepared(prepared);
            Ok(reply)
        }
        _ => {
            drop(inner);
            Err(given_up())
        }
    }
}

/// Returns once the change is made, whoever asked first.
pub(crate) async fn commit(
    state: Arc<State>,
    id: ChangeId,
    decision: Decision,
    progress: Arc<Progress>,
) -> Result<()> {
    let is_first = state.place()?.is_first();
    let taken = poll_fn(|context| {
        let inner = &mut *state.changes.0.lock();
        let is_committed = inner.decision_on(id).is_some();
        let Some(open) = inner.open(id) else {
            // Another server lets go of a prepared change only once it is told the outcome.
            return Poll::Ready(if is_committed || !is_first {
                Ok(None)
            } else {
                Err(given_up())
            });
        };
        if is_committed {
            inner.waiters.push(context.waker().clone());
            return Poll::Pending;
        }
        let Some(prepared) = open.take_prepared(Phase::Committing) else {
            return Poll::Ready(Err(given_up()));
        };
        let work = open.work(&state, progress.clone());
        inner.last = Some((id, decision.clone()));
        Poll::Ready(Ok(Some((work, prepared))))
    });
    let Some((work, prepared)) = taken.await? else {
        return Ok(());
    };
    let made = unless_it_panics(|| prepared.commit(&work, &decision));
    let kind = match state.changes.0.lock().open(id) {
        Some(open) if matches!(open.phase, Phase::Committing) => {
            open.phase = Phase::Ending;
            Some(open.kind)
        }
        _ => None,
    };
    if let Some(kind) = kind {
        end(&state, kind, made.is_ok());
    }
    // What it has replaced is freed once training can go on.
    made.map(drop)
}

/// The first server's word on a change. One that it has not committed, it now never will.
pub(crate) fn outcome(state: &Arc<State>, id: ChangeId) -> Result<Option<Decision>> {
    if !state.place()?.is_first() {
        return Err(Error::protocol(
            "only the first server knows a change's outcome",
        ));
    }
    if state.changes.0.lock().decision_on(id).is_none() {
        dispose(state, give_up(state, id, true));
    }
    Ok(state.changes.0.lock().decision_on(id).cloned())
}

/// See [`Control::Release`](sparsewire_protocol::Control::Release). Returns what the change had
/// prepared, which can take long to drop.
pub(crate) fn give_up(state: &State, id: ChangeId, abort: bool) -> Option<Box<Prepared>> {
    let mut inner = state.changes.0.lock();
    let open = inner.open(id)?;
    // A save changes no table, so no server needs to know how it ended.
    let is_save = matches!(open.kind, Kind::Save { .. });
    let is_decided = abort || is_save || state.place.get().is_some_and(|place| place.is_first());
    let mut prepared = match std::mem::replace(&mut open.phase, Phase::Ending) {
        Phase::Ending => return None,
        Phase::Locked => {
            (inner.open, inner.activity) = (None, inner.activity + 1);
            return None;
        }
        Phase::Committing if !is_save => {
            open.phase = Phase::Committing;
            return None;
        }
        Phase::Prepared(prepared) | Phase::InDoubt(prepared) if !is_decided => {
            open.phase = Phase::InDoubt(prepared);
            return None;
        }
        Phase::Prepared(prepared) | Phase::InDoubt(prepared) => Some(prepared),
        Phase::Working | Phase::Committing => None,
    };
    open.is_over.store(true, SeqCst);
    let kind = open.kind;
    drop(inner);
    if let Some(prepared) = prepared.as_mut().filter(|_| abort) {
        prepared.abort();
    }
    end(state, kind, false);
    prepared
}

/// Lets go of the tables of the open change, which is ending, and frees the lock.
fn end(state: &State, kind: Kind, is_made: bool) {
    change::release(state);
    if kind == (Kind::Save { is_last: true }) {
        state.checkpoints.note_last_save(is_made);
    }
    let inner = &mut *state.changes.0.lock();
    (inner.open, inner.activity) = (None, inner.activity + 1);
    inner.waiters.drain(..).for_each(Waker::wake);
}

/// Drops what a change had prepared, where that holds up no request.
fn dispose(state: &State, prepared: Option<Box<Prepared>>) {
    if let Some(prepared) = prepared {
        // If no task can be started, it is dropped here.
        _ = state.host.spawn(Task::new(async move { drop(prepared) }));
    }
}

pub(crate) fn abandon_changes_of(state: &State, client: ClientId) {
    let id = state
        .changes
        .0
        .lock()
        .open
        .as_ref()
        .filter(|open| open.client == client)
        .map(|open| open.id);
    dispose(state, id.and_then(|id| give_up(state, id, false)));
}

/// Gives up a change whose lease has run out. Returns when that of the open one will.
pub(crate) fn expire(state: &State, now: Instant) -> Option<Instant> {
    let mut inner = state.changes.0.lock();
    let open = inner.open.as_mut()?;
    open.lease_end = open.lease_end.or(now.checked_add(open.lease));
    match open.phase {
        // Its driver goes on asking for the outcome.
        Phase::InDoubt(_) => return Some(now),
        _ if open.lease_end.is_none_or(|end| end > now) => return open.lease_end,
        _ => open.lease_end = None,
    }
    let id = open.id;
    drop(inner);
    tracing::warn!("giving up a change whose client is silent");
    dispose(state, give_up(state, id, false));
    Some(now)
}
