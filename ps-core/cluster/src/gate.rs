//! A client's connection to a shard's primary. No reply leaves before all backups have what it depends on, or
//! without the lease.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use sparsewire_engine::{Flow, Outbox, Peer, Workspace};
use sparsewire_protocol::{ErrorKind, Frame, Lease, Result};

use crate::replica::Replica;
use crate::visitor::send_map;

/// Bytes of requests and replies that wait for the backups, above which a client is not read.
const MAX_HELD_BYTES: usize = 1 << 20;

pub(crate) struct Client {
    peer: Peer,
    queue: Queue,
    /// Its engine is done with it, and its last replies may still be held.
    is_closing: bool,
}

/// The replies that are held.
struct Queue {
    replica: Arc<Replica>,
    term: u64,
    number: u64,
    /// Each with the entry that it waits for, and what it counts for.
    replies: VecDeque<(u64, Frame, usize)>,
    bytes: usize,
}

struct Gate<'a, O> {
    outbox: &'a mut O,
    queue: &'a mut Queue,
    /// No earlier than the request came, so that a lease which runs then vouches for what it reads.
    now: Instant,
    request_bytes: usize,
}

impl<O: Outbox> Outbox for Gate<'_, O> {
    fn send_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) {
        let mut state = self.queue.replica.state.lock();
        let (last, commit) = (state.log.last(), state.commit);
        let has_lease = (state.leader_in(self.queue.term)).is_some_and(|it| it.has_lease(self.now));
        drop(state);
        if has_lease && commit >= last && self.queue.replies.is_empty() {
            return self.outbox.send_with(len, fill);
        }
        let (mut frame, cost) = (Frame::default(), len + self.request_bytes);
        fill(frame.append(len));
        self.queue.bytes += cost;
        self.queue.replies.push_back((last, frame, cost));
    }

    fn pass(&mut self, descriptors: &[BorrowedFd<'_>]) -> bool {
        self.outbox.pass(descriptors)
    }

    fn write(&mut self, token: &[u8], offset: usize, bytes: &[u8]) -> Result<()> {
        self.outbox.write(token, offset, bytes)
    }

    fn is_full(&self) -> bool {
        self.outbox.is_full() || self.queue.bytes > MAX_HELD_BYTES
    }

    fn is_read_only(&self) -> bool {
        self.outbox.is_read_only()
    }

    fn failing(&mut self, kind: ErrorKind) {
        self.outbox.failing(kind);
    }

    fn lease(&self) -> Option<Lease> {
        Some(self.queue.replica.lease(self.now))
    }
}

impl Queue {
    /// Sends the replies that may go, and has the connection woken for the next. Returns whether the replica
    /// still leads.
    fn release(&mut self, outbox: &mut impl Outbox, now: Instant) -> bool {
        let mut state = self.replica.state.lock();
        let commit = state.commit;
        let Some(leader) = state.leader_in(self.term) else {
            return false;
        };
        let has_lease = leader.has_lease(now);
        let due = (self.replies).partition_point(|reply| has_lease && reply.0 <= commit);
        if let Some((index, ..)) = self.replies.get(due) {
            leader.waiting.insert((*index, self.number));
        }
        drop(state);
        for (_, frame, cost) in self.replies.drain(..due) {
            self.bytes -= cost;
            outbox.send_with(frame.bytes().len(), |to| to.copy_from_slice(frame.bytes()));
        }
        true
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Some(leader) = self.replica.state.lock().leader_in(self.term) {
            leader.clients.remove(&self.number);
        }
    }
}

impl Client {
    /// A connection to the replica, if that leads.
    pub fn new(replica: Arc<Replica>, waker: &Waker) -> Option<Self> {
        let (number, mut state) = (replica.context.number(), replica.state.lock());
        let leader = state.leader().filter(|leader| leader.is_open)?;
        leader.clients.insert(number, waker.clone());
        let (term, peer) = (leader.term, Peer::new(&replica.engine, waker.clone()));
        drop(state);
        Some(Self {
            peer,
            queue: Queue {
                replica,
                term,
                number,
                replies: VecDeque::new(),
                bytes: 0,
            },
            is_closing: false,
        })
    }

    pub fn has_parked(&self) -> bool {
        let Queue { replica, term, .. } = &self.queue;
        !self.queue.replies.is_empty()
            || self.peer.has_parked()
            || replica.state.lock().leader_in(*term).is_none()
    }

    pub fn is_congested(&self) -> bool {
        self.queue.bytes > MAX_HELD_BYTES || self.peer.is_congested()
    }

    fn through_gate<O: Outbox>(
        &mut self,
        outbox: &mut O,
        request_bytes: usize,
        act: impl FnOnce(&mut Peer, &mut Gate<'_, O>) -> Flow,
    ) -> Flow {
        let now = self.queue.replica.context.now();
        if !self.queue.replies.is_empty() {
            self.queue.release(outbox, now);
        }
        if !self.is_closing {
            let mut gate = Gate {
                outbox,
                queue: &mut self.queue,
                now,
                request_bytes,
            };
            self.is_closing = act(&mut self.peer, &mut gate) == Flow::Close;
        }
        if !self.queue.release(outbox, now) {
            // The client asks the next primary for what it has not been told.
            send_map(outbox, self.queue.replica.context.map().as_deref());
            return Flow::Close;
        }
        if self.is_closing && self.queue.replies.is_empty() {
            return Flow::Close;
        }
        Flow::Continue
    }

    pub fn execute(
        &mut self,
        frame: &[u8],
        workspace: &mut Workspace,
        outbox: &mut impl Outbox,
    ) -> Flow {
        self.through_gate(outbox, frame.len(), |peer, gate| {
            peer.execute(frame, workspace, gate)
        })
    }

    pub fn retry(
        &mut self,
        workspace: &mut Workspace,
        outbox: &mut impl Outbox,
        explain: bool,
    ) -> Flow {
        self.through_gate(outbox, 0, |peer, gate| match peer.has_parked() {
            true => peer.retry(workspace, gate, explain),
            false => Flow::Continue,
        })
    }

    /// It is only a hint, which the client takes to the first shard, and so need not wait.
    pub fn ask_for_outcome(&self, outbox: &mut impl Outbox) {
        if let Some(id) = self.queue.replica.engine.change_in_doubt() {
            self.peer.ask_for_outcome(id, outbox);
        }
    }

    pub fn disconnect(self, now: Instant) {
        self.peer.disconnect(now);
    }
}
