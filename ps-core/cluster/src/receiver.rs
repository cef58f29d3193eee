//! A follower's end of a stream: it keeps its primary's entries, and grants the lease.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use sparsewire_engine::{Flow, Outbox};
use sparsewire_protocol::limits::MAX_FRAME_BYTES;
use sparsewire_protocol::{Error, Frame, MemberId, Result};

use crate::log::{Entry, Log};
use crate::message::{Ack, Message, Note, Piece, out_of_turn};
use crate::replica::{Follower, Replica, Role, State};
use crate::{GRANT, SILENCE};

/// With more than this to apply, a copy acknowledges no further entry. So a takeover is quick.
const MAX_UNAPPLIED_BYTES: u64 = 8 << 20;
/// Less than this waits for the next tick, since waking a thread costs more than applying a small push.
const BATCH_BYTES: u64 = 256 << 10;

pub(crate) struct Receiver {
    replica: Arc<Replica>,
    number: u64,
    from: MemberId,
    term: u64,
    /// The log is known to equal the primary's up to here.
    matched: u64,
    partial: Frame,
    is_eager: bool,
    ack: Ack,
    sent: Ack,
    heard_at: Instant,
}

impl Receiver {
    /// Takes the stream of the primary in `term`, or says why not.
    pub fn accept(
        replica: Option<Arc<Replica>>,
        term: u64,
        learner: Option<u64>,
        waker: &Waker,
        outbox: &mut impl Outbox,
    ) -> Result<Self, Option<Error>> {
        let replica = replica.filter(|it| learner.is_none() || it.move_id == learner);
        let replica = replica.ok_or(None)?;
        let (number, now) = (replica.context.number(), replica.context.now());
        let mut guard = replica.state.lock();
        let state = &mut *guard;
        match &mut state.role {
            Role::Follower(it)
                if state.copies.term == term && !(it.is_blank && learner.is_none()) =>
            {
                let earlier = it.stream.replace((number, waker.clone()));
                earlier.into_iter().for_each(|(_, waker)| waker.wake());
                it.heard_at = now;
            }
            Role::Gone(failure) => return Err(failure.clone()),
            _ => return Err(None),
        }
        let (index, from) = (state.commit.max(state.taken), state.copies.primary);
        let following = Note::Following {
            index,
            term: state.log.term_at(index).unwrap_or(0),
        };
        drop(guard);
        following.send(outbox);
        Ok(Self {
            replica,
            number,
            from,
            term,
            matched: 0,
            partial: Frame::default(),
            is_eager: false,
            ack: Ack::default(),
            sent: Ack::default(),
            heard_at: now,
        })
    }

    fn follower<'a>(&self, role: &'a mut Role) -> Option<&'a mut Follower> {
        match role {
            Role::Follower(it) if it.stream.as_ref().is_some_and(|it| it.0 == self.number) => {
                Some(it)
            }
            _ => None,
        }
    }

    pub fn receive(&mut self, message: Message<'_>, outbox: &mut impl Outbox) -> Result<Flow> {
        let replica = self.replica.clone();
        self.heard_at = replica.context.now();
        replica.context.note_heard(self.heard_at);
        match message {
            Message::Piece(piece, bytes) => {
                let entry = self.assemble(piece, bytes)?;
                let taken = self.take(&mut replica.state.lock(), piece, entry);
                taken.unwrap_or_else(|error| replica.end(Some(error)));
                Ok(self.send(outbox))
            }
            Message::Note(Note::End(map)) => {
                // From the new map on, it grants this primary nothing.
                replica.context.node().inspect(|node| node.observe(map));
                let state = &mut *replica.state.lock();
                if let Some(follower) = self.follower(&mut state.role) {
                    follower.grant.take_if(|(to, _)| *to == self.from);
                }
                state.wake_worker();
                Ok(Flow::Close)
            }
            _ => Err(out_of_turn()),
        }
    }

    /// Returns the entry that the piece completes.
    fn assemble(&mut self, piece: Piece, bytes: &[u8]) -> Result<Option<Entry>> {
        self.ack.stream_bytes += Piece::cost(bytes);
        self.is_eager = piece.is_eager != 0;
        if piece.term == 0 {
            return Ok(None);
        }
        let most =
            (self.replica.context.pool.limit_bytes()).saturating_add(2 * MAX_FRAME_BYTES as u64);
        let len = (self.partial.bytes().len() + bytes.len()) as u64;
        if len > piece.len || piece.len > most || !(1..u64::MAX / 2).contains(&piece.index) {
            return Err(out_of_turn());
        }
        self.partial.append(bytes.len()).copy_from_slice(bytes);
        Ok((len == piece.len).then(|| Entry {
            term: piece.term,
            learner: None,
            frame: Arc::new(std::mem::take(&mut self.partial)),
        }))
    }

    fn take(&mut self, state: &mut State, piece: Piece, entry: Option<Entry>) -> Result<()> {
        let Some(follower) = self.follower(&mut state.role) else {
            return Ok(());
        };
        // Entries of a primary that is being replaced still help its successor.
        if state.copies.term == self.term {
            follower.heard_at = self.heard_at;
            follower.grant = Some((self.from, self.heard_at + GRANT));
            self.ack.granted_us = piece.sent_us;
        }
        if follower.is_blank {
            if entry.is_none() {
                return Ok(());
            }
            let start = piece.index - 1;
            (follower.is_blank, state.log) = (false, Log::after(start));
            (state.commit, state.taken, state.applied) = (start, start, start);
        }
        let astray = || Error::protocol("its log differs from the primary's");
        let (index, settled) = (piece.index, state.commit.max(state.taken));
        match entry {
            None if piece.term != 0 => return Ok(()),
            None if index > state.log.last() => return Err(astray()),
            None => {}
            Some(entry) if state.log.term_at(index) == Some(entry.term) => {}
            Some(_) if index <= state.commit => {}
            Some(_) if index <= settled || index > state.log.last() + 1 => return Err(astray()),
            Some(entry) => {
                state.log.truncate(index - 1);
                state.log.push(entry);
            }
        }
        self.matched = index;
        state.commit = state.commit.max(piece.commit.min(index));
        state.log.trim(state.applied.min(state.commit));
        if self.is_eager || state.unapplied_bytes() >= BATCH_BYTES {
            state.wake_worker();
        }
        Ok(())
    }

    /// Tells the primary what is new.
    pub fn send(&mut self, outbox: &mut impl Outbox) -> Flow {
        let mut state = self.replica.state.lock();
        let is_behind = state.unapplied_bytes() > MAX_UNAPPLIED_BYTES;
        let Some(follower) = self.follower(&mut state.role) else {
            if let Role::Gone(Some(error)) = &state.role {
                Note::Failed(error.clone()).send(outbox);
            }
            return Flow::Close;
        };
        follower.reports = is_behind || self.is_eager;
        (self.ack.applied, self.ack.work) = (state.applied, self.replica.engine.work_done());
        drop(state);
        if !is_behind {
            self.ack.received = self.matched;
        }
        if std::mem::replace(&mut self.sent, self.ack) != self.ack {
            self.ack.send(outbox);
        }
        if self.replica.context.now() - self.heard_at >= 2 * SILENCE {
            return Flow::Close;
        }
        Flow::Continue
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let mut state = self.replica.state.lock();
        let is_primary = state.copies.term == self.term;
        let Some(follower) = self.follower(&mut state.role) else {
            return;
        };
        follower.stream = None;
        drop(state);
        if let Some(node) = self.replica.context.node().filter(|_| is_primary) {
            node.probe(self.from);
        }
    }
}
