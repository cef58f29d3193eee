//! What makes an engine one of several equal copies.
//!
//! The copy that leads makes every change of state under one lock, its *turn*, and records it as an entry.
//! The others [replay](crate::Replayer) the entries in order. The kernels are deterministic, so all that
//! an entry needs beside its input is what depended on the leader's own memory: its *tape*.
//!
//! An engine that is alone has no journal, and its turn is no lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sparsewire_checkpoint::RowSet;
use sparsewire_protocol::{
    Change, ChangeId, ClientId, Decision, Error, ErrorKind, Frame, OperationId, Rank, Result,
    TableId, from_json, take_array, to_json,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::copy::Range;
use crate::state::State;
use crate::task::Progress;

/// The term of an engine that does not lead.
pub(crate) const FOLLOWING: u64 = 0;

/// One change of a leader's state.
#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    /// This copy leads from here on.
    Term,
    Hello(ClientId),
    /// Followed by its frame.
    Request(ClientId),
    Died(ClientId),
    /// A worker has arrived at the barrier, or its arrival is void.
    Arrive(Rank, bool),
    Claim(TableId, ClientId, Option<Rank>),
    /// A change is being prepared.
    Begin(ChangeId, Box<Change>),
    /// A load has taken these tables' memory.
    Vacate(Vec<TableId>),
    /// It is prepared, and holds these tables. A load has read the save of this id.
    Hold(ChangeId, Vec<TableId>, Option<String>),
    CatchUp(Vec<(TableId, u64)>),
    /// A save lets its tables apply rounds again.
    Resume,
    Commit(ChangeId, Box<Decision>, OperationId),
    /// It is given up, and may be known to abort.
    GiveUp(ChangeId, bool),
    /// Followed by the keys that a shrink has dropped, or without one that have expired.
    Shrunk(TableId, RowSet, Option<OperationId>),
    /// For a new copy. Followed by all of the state but the rows.
    Snapshot,
    /// For a new copy. Followed by the range's rows.
    Rows(TableId, Range),
    /// For a new copy, which is now whole.
    Copied,
    /// The digest of all but the rows.
    CheckState(u64),
    CheckRows(TableId, Range, u64),
}

/// What did not go as it would anywhere, by its number among the things that might not.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Tape {
    outcomes: Vec<(u32, Result<u64>)>,
    lists: Vec<(u32, Vec<u64>)>,
    #[serde(skip)]
    position: u32,
    /// What the leader could do, and this copy could not.
    #[serde(skip)]
    failure: Option<Error>,
}

#[derive(Default)]
pub(crate) struct Journal {
    order: Mutex<()>,
    /// It changes in a turn. Each spell of leading has another.
    term: AtomicU64,
    terms: AtomicU64,
    tape: Mutex<Tape>,
    /// Of all the changes that it has prepared as a follower.
    pub progress: Arc<Progress>,
}

/// The right to change an engine's state, which comes before all its other locks.
pub(crate) type Turn<'a> = Option<MutexGuard<'a, ()>>;

impl Journal {
    pub fn turn(&self) -> MutexGuard<'_, ()> {
        let turn = self.order.lock();
        *self.tape.lock() = Tape::default();
        turn
    }

    pub fn is_busy(&self) -> bool {
        self.order.is_locked()
    }

    /// The caller has the turn.
    pub fn set_leading(&self, is_leading: bool) {
        let term = if is_leading {
            self.terms.fetch_add(1, SeqCst) + 1
        } else {
            FOLLOWING
        };
        self.term.store(term, SeqCst);
    }

    /// Runs `replay` with the leader's tape. Fails if this copy could not do as the leader did.
    pub fn play<T>(&self, tape: Tape, replay: impl FnOnce() -> Result<T>) -> Result<T> {
        let _turn = self.turn();
        *self.tape.lock() = tape;
        let result = replay();
        self.tape.lock().failure.take().map_or(result, Err)
    }
}

impl Tape {
    fn next(&mut self) -> (u32, Option<Result<u64>>) {
        self.position += 1;
        let known = self.outcomes.iter().find(|(at, _)| *at == self.position);
        (self.position, known.map(|(_, outcome)| outcome.clone()))
    }
}

impl State {
    #[inline]
    pub fn is_replica(&self) -> bool {
        self.journal.is_some()
    }

    /// That of an engine that is alone never changes.
    #[inline]
    pub fn term(&self) -> u64 {
        (self.journal.as_ref()).map_or(FOLLOWING + 1, |journal| journal.term.load(SeqCst))
    }

    pub fn turn(&self) -> Turn<'_> {
        self.journal.as_deref().map(Journal::turn)
    }

    /// The turn, for work that began in `term` and must end with it.
    pub fn turn_in(&self, term: u64) -> Result<Turn<'_>> {
        let turn = self.turn();
        if term == FOLLOWING || self.term() != term {
            return Err(Error::new(ErrorKind::Moved, "it no longer leads the shard"));
        }
        Ok(turn)
    }

    /// Records what the caller has done in its turn.
    #[inline]
    pub fn record(&self, event: impl FnOnce() -> Event, payload: &[u8]) {
        if self.is_replica() {
            self.record_for(None, &event(), payload);
        }
    }

    /// The same, for all copies or only for a new one.
    pub fn record_for(&self, learner: Option<u64>, event: &Event, payload: &[u8]) {
        let journal = self.journal.as_ref().expect("it is a replica");
        debug_assert!(journal.is_busy() && self.term() != FOLLOWING);
        let mut entry = Blocks::default();
        entry.put_json(&(event, std::mem::take(&mut *journal.tape.lock())));
        entry.put(payload);
        self.host.record(entry.0, learner);
    }

    /// Does what can fail for lack of memory, so that it fails on every copy if it did on the leader.
    #[inline]
    pub fn fallible(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(journal) = &self.journal else {
            return work();
        };
        let (position, known) = journal.tape.lock().next();
        if let Some(outcome) = known {
            return outcome.map(drop);
        }
        work().inspect_err(|error| {
            let tape = &mut *journal.tape.lock();
            tape.outcomes.push((position, Err(error.clone())));
            tape.failure.get_or_insert_with(|| error.clone());
        })
    }

    /// The leader's value of a count, which a copy that still lacks rows cannot work out.
    pub fn agreed(&self, count: u64) -> u64 {
        let Some(journal) = &self.journal else {
            return count;
        };
        let tape = &mut *journal.tape.lock();
        match tape.next() {
            (_, Some(Ok(known))) => known,
            (position, _) => {
                tape.outcomes.push((position, Ok(count)));
                count
            }
        }
    }

    /// Has a leader `choose`, and a copy that follows do as it has chosen, unless that was nothing.
    pub fn agreed_list(&self, choose: impl FnOnce() -> Vec<u64>, follow: impl FnOnce(&[u64])) {
        let Some(journal) = &self.journal else {
            return drop(choose());
        };
        let tape = &mut *journal.tape.lock();
        let position = tape.next().0;
        if self.term() != FOLLOWING {
            (tape.lists).extend(Some((position, choose())).filter(|it| !it.1.is_empty()));
        } else if let Some((_, list)) = tape.lists.iter().find(|it| it.0 == position) {
            follow(list);
        }
    }
}

/// Arrays, each after its length.
#[derive(Default)]
pub(crate) struct Blocks(pub Frame);

impl Blocks {
    pub fn put<T: FromBytes + IntoBytes + Immutable + Copy>(&mut self, array: &[T]) {
        self.0.append_copy(&[array.len() as u64]);
        self.0.append_copy(array);
    }

    pub fn put_json(&mut self, value: &impl Serialize) {
        self.put(&to_json(value));
    }
}

pub(crate) fn take_block<'a, T: FromBytes + Immutable>(bytes: &mut &'a [u8]) -> Result<&'a [T]> {
    let len = take_array::<u64>(bytes, 1)?[0];
    take_array(bytes, len as usize)
}

pub(crate) fn take_json<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T> {
    from_json(take_block(bytes)?)
}
