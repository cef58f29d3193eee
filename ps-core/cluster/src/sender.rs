//! A primary's end of a stream: it sends entries to one other copy, and takes that one's acknowledgements.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use sparsewire_engine::{Flow, Outbox};
use sparsewire_protocol::{Error, ErrorKind, MemberId, Result};

use crate::SILENCE;
use crate::leader::{Link, Other};
use crate::log::Entry;
use crate::message::{Ack, Message, Note, Piece, out_of_turn};
use crate::replica::{Replica, Role};

/// A piece fits one of a transport's records, and a long entry keeps no beat waiting.
const PIECE_BYTES: usize = 60 << 10;
/// Bytes in flight. A driver goes on reading a connection that has so many to send.
const WINDOW_BYTES: u64 = 768 << 10;
/// Each tick finds a beat due.
const BEAT: Duration = Duration::from_millis(80);

/// A leader's claim on the link to another copy, from the dial on. Dropping it frees the link.
pub(crate) struct Stream {
    replica: Arc<Replica>,
    term: u64,
    pub to: MemberId,
    learner: Option<u64>,
    number: u64,
}

impl Stream {
    pub fn new(replica: &Arc<Replica>, term: u64, other: &Other, number: u64) -> Self {
        Self {
            replica: replica.clone(),
            term,
            to: other.id,
            learner: other.move_id(),
            number,
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let mut state = self.replica.state.lock();
        let leader = state.leader_in(self.term);
        let Some(other) = leader.and_then(|leader| leader.linked(self.number)) else {
            return;
        };
        let was_up = matches!(std::mem::replace(&mut other.link, Link::Down), Link::Up(..));
        // The other end may take a broken connection for a sign of this server's death.
        other.granted_at = None;
        self.replica.settle(&mut state, self.replica.context.now());
        drop(state);
        if was_up {
            self.replica.dial();
        }
    }
}

pub(crate) struct Sender {
    stream: Stream,
    waker: Waker,
    has_greeted: bool,
    is_accepted: bool,
    /// The last entry that is sent whole, and the bytes that are sent of the next.
    sent: u64,
    offset: usize,
    sent_bytes: u64,
    acked_bytes: u64,
    sent_at: Instant,
    sent_commit: u64,
    heard_at: Instant,
}

impl Sender {
    pub fn new(stream: Stream, waker: Waker) -> Self {
        let now = stream.replica.context.now();
        Self {
            stream,
            waker,
            has_greeted: false,
            is_accepted: false,
            sent: 0,
            offset: 0,
            sent_bytes: 0,
            acked_bytes: 0,
            sent_at: now,
            sent_commit: 0,
            heard_at: now,
        }
    }

    pub fn receive(&mut self, message: Message<'_>, outbox: &mut impl Outbox) -> Result<Flow> {
        let context = &self.stream.replica.context;
        self.heard_at = context.now();
        context.note_heard(self.heard_at);
        match message {
            Message::Ack(ack) if self.is_accepted => self.take_ack(ack),
            Message::Note(Note::Following { index, term }) if !self.is_accepted => {
                self.start_at(index, term)
            }
            Message::Note(Note::Failed(error)) => self.give_up(error),
            Message::Note(Note::End(map)) => {
                context.node().inspect(|node| node.observe(map));
                return Ok(Flow::Close);
            }
            Message::Note(Note::Stranger) => {
                (context.node()).inspect(|node| node.note_dead(self.stream.to));
                return Ok(Flow::Close);
            }
            _ => return Err(out_of_turn()),
        }
        Ok(self.send(outbox))
    }

    fn give_up(&self, error: Error) {
        let Stream { replica, term, .. } = &self.stream;
        let mut state = replica.state.lock();
        if let Some(leader) = state.leader_in(*term)
            && let Some(other) = leader.linked(self.stream.number)
        {
            let address = replica
                .context
                .map()
                .map(|map| map.address(other.id).to_owned());
            let (shard, address) = (replica.shard, address.unwrap_or_default());
            let error = error.context(format_args!(
                "the copy of shard {shard} on server {address}"
            ));
            tracing::warn!("giving up {error}");
            if !std::mem::replace(&mut other.has_failed, true)
                && error.kind() == ErrorKind::Conflict
            {
                replica.context.counts.failed_copies.fetch_add(1, Relaxed);
            }
            if other.learner.is_none() {
                leader.end_check(Err(error));
            }
        }
        replica.settle(&mut state, self.heard_at);
        replica.context.host.wake_keeper();
    }

    fn start_at(&mut self, index: u64, term: u64) {
        let mut state = self.stream.replica.state.lock();
        let is_ours = state.log.term_at(index) == Some(term);
        let leader = state.leader_in(self.stream.term);
        let Some(other) = leader.and_then(|leader| leader.linked(self.stream.number)) else {
            return;
        };
        if index > other.received && !is_ours {
            drop(state);
            let message =
                "as an earlier primary, it has applied writes that were never acknowledged";
            return self.give_up(Error::invalid(message));
        }
        other.link = Link::Up(self.stream.number, self.waker.clone());
        (other.received, other.heard_at) = (other.received.max(index), self.heard_at);
        (self.sent, self.is_accepted) = (other.received, true);
        state.wake_worker();
    }

    fn take_ack(&mut self, ack: Ack) {
        let (replica, now) = (&self.stream.replica, self.heard_at);
        self.acked_bytes = ack.stream_bytes.min(self.sent_bytes);
        let mut state = replica.state.lock();
        let Some(leader) = state.leader_in(self.stream.term) else {
            return;
        };
        let is_checking = leader.check.as_ref().is_some_and(|it| it.outcome.is_none());
        let Some(other) = leader.linked(self.stream.number) else {
            return;
        };
        let (received, was_ready) = (ack.received.min(self.sent), other.is_ready());
        if received > other.received {
            (other.received, other.progress_at) = (received, now);
        }
        if std::mem::replace(&mut other.work, ack.work) != ack.work {
            other.progress_at = now;
        }
        (other.applied, other.heard_at) = (ack.applied, now);
        other.granted_at = replica.context.instant(ack.granted_us, now);
        if other.is_ready() && !was_ready {
            replica.context.host.wake_keeper();
        }
        if is_checking || other.learner.as_ref().is_some_and(|it| it.copied.is_none()) {
            state.wake_worker();
        }
        replica.settle(&mut state, now);
    }

    /// Sends what is due.
    pub fn send(&mut self, outbox: &mut impl Outbox) -> Flow {
        let Stream { replica, term, .. } = &self.stream;
        let (replica, term) = (replica.clone(), *term);
        let now = replica.context.now();
        let map = || {
            replica
                .context
                .map()
                .map(Arc::unwrap_or_clone)
                .expect("a replica has one")
        };
        if now - self.heard_at >= SILENCE {
            return Flow::Close;
        } else if !std::mem::replace(&mut self.has_greeted, true) {
            let follow = Note::Follow {
                to: self.stream.to,
                shard: replica.shard,
                term,
                learner: self.stream.learner,
                map: map(),
            };
            follow.send(outbox);
        }
        loop {
            let mut state = replica.state.lock();
            let mut piece = Piece {
                commit: state.commit,
                sent_us: replica.context.micros(now),
                ..Piece::default()
            };
            let (mut is_deposed, mut is_waiting) = (true, false);
            if let Role::Leader(leader) = &mut state.role
                && leader.term == term
            {
                let number = self.stream.number;
                let other = leader.others.iter().find(|other| other.link.is(number));
                let Some(other) = other.filter(|other| !other.has_failed) else {
                    return Flow::Close;
                };
                (is_deposed, is_waiting) = (false, !other.takes_entries());
                piece.is_eager = leader.is_eager(other).into();
                // A new copy starts at its snapshot.
                self.sent = self.sent.max(other.received);
            }
            if !self.is_accepted {
                return if is_deposed {
                    Flow::Close
                } else {
                    Flow::Continue
                };
            }
            let is_ours = |entry: &&Entry| entry.term <= term && !is_waiting;
            let entry = state.log.get(self.sent + 1).filter(is_ours).cloned();
            drop(state);
            match entry {
                Some(entry) if self.sent_bytes - self.acked_bytes < WINDOW_BYTES => {
                    self.send_piece(piece, &entry, outbox)
                }
                // With all its entries, its successor need not wait, and this copy can be that one's backup.
                None if is_deposed => {
                    Note::End(map()).send(outbox);
                    return Flow::Close;
                }
                _ if now - self.sent_at >= BEAT
                    || self.sent_bytes == 0
                    || (piece.is_eager != 0 && piece.commit > self.sent_commit) =>
                {
                    piece.index = self.sent;
                    piece.send(outbox, &[]);
                    self.sent_bytes += Piece::cost(&[]);
                }
                _ => return Flow::Continue,
            }
            (self.sent_at, self.sent_commit) = (now, piece.commit);
        }
    }

    fn send_piece(&mut self, mut piece: Piece, entry: &Entry, outbox: &mut impl Outbox) {
        let is_needed = entry.learner.is_none() || entry.learner == self.stream.learner;
        let whole = if is_needed { entry.frame.bytes() } else { &[] };
        let bytes = &whole[self.offset..whole.len().min(self.offset + PIECE_BYTES)];
        (piece.index, piece.term, piece.len) = (self.sent + 1, entry.term, whole.len() as u64);
        piece.send(outbox, bytes);
        self.sent_bytes += Piece::cost(bytes);
        self.offset += bytes.len();
        if self.offset == whole.len() {
            (self.sent, self.offset) = (self.sent + 1, 0);
        }
    }
}
