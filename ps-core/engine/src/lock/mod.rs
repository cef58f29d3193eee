//! Takes one [change](sparsewire_protocol::Change) at a time through its phases, and decides what
//! becomes of one whose client is lost.
//!
//! ```text
//! Locked -> Working -> Prepared -> Committing -> free
//!              ^----------+           ^
//!           a save's steps +-> InDoubt
//! ```
//!
//! A change that is given up frees the lock at once, even if its task is stuck on the disk. The task
//! finds out at its next step, and touches no table after that.

mod steps;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sparsewire_protocol::{
    Busy, Change, ChangeId, ClientId, Decision, Error, ErrorKind, Held, Result,
};

pub(crate) use self::steps::{commit, follow_commit, hold, prepare, save};
use crate::change::{self, Prepared};
use crate::journal::{Event, Turn};
use crate::state::State;
use crate::task::{self, Progress, Task};

#[derive(Default)]
pub(crate) struct ChangeLock(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    open: Option<Open>,
    /// The last change that was committed here.
    last: Option<(ChangeId, Decision)>,
    activity: u64,
    /// Another copy may still be reading the checkpoint of the last load.
    is_load_unconfirmed: bool,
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
    /// The reply to its `Prepare`, which a new leader may have to give again.
    held: Option<Held>,
    is_over: Arc<AtomicBool>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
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

/// The lock's state, while no change but a save is past it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Summary {
    open: Option<(ChangeId, ClientId, Duration, Kind)>,
    last: Option<(ChangeId, Decision)>,
}

/// A task's hold on the open change.
#[derive(Clone)]
pub(crate) struct Work {
    pub state: Arc<State>,
    pub id: ChangeId,
    pub progress: Arc<Progress>,
    is_over: Arc<AtomicBool>,
}

fn given_up(state: &State) -> Error {
    if state.is_replica() {
        let message = "the change was interrupted, and nothing was changed";
        return Error::new(ErrorKind::Moved, message);
    }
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
            Err(given_up(&self.state))
        } else {
            Ok(())
        }
    }

    pub fn turn(&self) -> Result<Turn<'_>> {
        self.state.turn_in(self.progress.term)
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
    fn new(id: ChangeId, client: ClientId, lease: Duration) -> Self {
        Self {
            id,
            client,
            lease,
            lease_end: None,
            kind: Kind::Plain,
            phase: Phase::Locked,
            held: None,
            is_over: Arc::default(),
        }
    }

    fn is_save(&self) -> bool {
        matches!(self.kind, Kind::Save { .. })
    }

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
        let open = inner
            .open
            .get_or_insert_with(|| Open::new(id, client, lease));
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

    fn is_open(&self, is_so: impl FnOnce(&Open) -> bool) -> bool {
        self.0.lock().open.as_ref().is_some_and(is_so)
    }

    /// Whether a change is past its lock.
    pub fn is_begun(&self) -> bool {
        self.is_open(|open| !matches!(open.phase, Phase::Locked))
    }

    /// Whether that is one that may replace a table's rows.
    pub fn is_replacing(&self) -> bool {
        self.is_open(|open| !matches!(open.phase, Phase::Locked) && !open.is_save())
    }

    pub fn summary(&self) -> Summary {
        let Inner { open, last, .. } = &*self.0.lock();
        Summary {
            open: open
                .as_ref()
                .map(|it| (it.id, it.client, it.lease, it.kind)),
            last: last.clone(),
        }
    }

    pub fn restore(&self, summary: Summary) {
        let inner = &mut *self.0.lock();
        inner.last = summary.last;
        inner.open = summary.open.map(|(id, client, lease, kind)| Open {
            kind,
            // A follower's save has no later phase.
            phase: match kind {
                Kind::Plain => Phase::Locked,
                _ => Phase::Working,
            },
            ..Open::new(id, client, lease)
        });
    }

    /// The client that is leading a save or a load.
    pub fn checkpoint_leader(&self) -> Option<ClientId> {
        let inner = self.0.lock();
        let open = inner.open.as_ref()?;
        (open.kind != Kind::Plain && !matches!(open.phase, Phase::InDoubt(_)))
            .then_some(open.client)
    }
}

/// Takes a change that is locked to its first phase of work.
pub(crate) fn begin(
    state: &Arc<State>,
    id: ChangeId,
    change: &Change,
    progress: Arc<Progress>,
) -> Result<Work> {
    let mut inner = state.changes.0.lock();
    let open = inner
        .open(id)
        .filter(|it| matches!(it.phase, Phase::Locked));
    let open = open.ok_or_else(|| given_up(state))?;
    open.phase = Phase::Working;
    open.kind = match *change {
        Change::Save { is_last, .. } => Kind::Save { is_last },
        Change::Load { .. } => Kind::Load,
        _ => Kind::Plain,
    };
    if open.kind != Kind::Plain {
        state.checkpoints.note_start(open.client);
    }
    let work = open.work(state, progress);
    inner.is_load_unconfirmed |= matches!(change, Change::Load { .. });
    Ok(work)
}

/// A follower's hold on the open change.
pub(crate) fn work_on(state: &Arc<State>, id: ChangeId) -> Result<Work> {
    let mut inner = state.changes.0.lock();
    let open = inner.open(id).ok_or_else(|| given_up(state))?;
    Ok(open.work(state, Arc::default()))
}

/// The open change, if only the leader that began it can finish it.
fn leaders_own(state: &State) -> Option<(ChangeId, Arc<AtomicBool>)> {
    let inner = state.changes.0.lock();
    let open = inner.open.as_ref()?;
    (open.is_save() || matches!(open.phase, Phase::Working))
        .then(|| (open.id, open.is_over.clone()))
}

/// Stops the work of a leader that has stepped down. The next one's first entry gives its change up.
pub(crate) fn stop_work(state: &State) {
    leaders_own(state).inspect(|(_, is_over)| is_over.store(true, SeqCst));
}

/// Gives up what the last leader has left unfinished, and gives any other change's client its full lease.
pub(crate) fn interrupt(state: &State) {
    dispose(
        state,
        leaders_own(state).and_then(|(id, _)| give_up(state, id, false)),
    );
    state
        .changes
        .0
        .lock()
        .open
        .iter_mut()
        .for_each(|open| open.lease_end = None);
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

/// See [`Control::Release`](sparsewire_protocol::Control::Release). Only its own client knows that a save
/// aborts: the first server may have committed it to the disk, and not lived to say so.
pub(crate) fn release(
    state: &State,
    id: ChangeId,
    abort: bool,
    client: ClientId,
) -> Option<Box<Prepared>> {
    let is_unsure = state
        .changes
        .is_open(|it| it.is_save() && it.client != client);
    give_up(state, id, abort && !is_unsure)
}

/// Returns what the change had prepared, which can take long to drop.
pub(crate) fn give_up(state: &State, id: ChangeId, abort: bool) -> Option<Box<Prepared>> {
    let mut inner = state.changes.0.lock();
    let open = inner.open(id)?;
    // A save changes no table, so no server needs to know how it ended.
    let is_save = open.is_save();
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
    state.record(|| Event::GiveUp(id, false), &[]);
    Some(now)
}
