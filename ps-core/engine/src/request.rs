//! One request as it is executed: where its reply goes, and how it waits or is answered again.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Waker;

use serde::Serialize;
use sparsewire_protocol::limits::MAX_TASKS;
use sparsewire_protocol::{
    Error, ErrorKind, HEADER_BYTES, Header, Lease, Op, OperationId, Result, Waiting, to_json,
};
use zerocopy::IntoBytes;

use crate::sessions::Session;
use crate::state::State;
use crate::task::{Operation, Progress};

/// Where a connection's replies go. A failure to send shows up as the connection's end.
pub trait Outbox {
    /// Sends a frame that `fill` writes into `len` bytes aligned to 8. Never blocks.
    fn send_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8]));
    /// Passes descriptors ahead of the next frame. Returns false if it cannot.
    fn pass(&mut self, descriptors: &[BorrowedFd<'_>]) -> bool;
    /// Writes into the client's grant, ahead of the next frame. Never blocks.
    fn write(&mut self, _token: &[u8], _offset: usize, _bytes: &[u8]) -> Result<()> {
        Err(Error::protocol("this connection has no grants"))
    }
    /// Whether the client is behind in reading, so that nothing more should be sent yet.
    fn is_full(&self) -> bool;
    /// Whether the client has proved only the right to read.
    fn is_read_only(&self) -> bool {
        false
    }
    /// The next frame is an error of this kind.
    fn failing(&mut self, _kind: ErrorKind) {}
    /// What limits mapped reads, if the engine is a replica.
    fn lease(&self) -> Option<Lease> {
        None
    }
}

pub(crate) fn send_frame(outbox: &mut impl Outbox, header: Header, body: &[u8]) {
    outbox.send_with(HEADER_BYTES + body.len(), |frame| {
        frame[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        frame[HEADER_BYTES..].copy_from_slice(body);
    });
}

/// Sends a frame that concerns request `id`.
pub fn send(outbox: &mut impl Outbox, op: Op, id: u64, body: &[u8]) {
    send_frame(outbox, Header::new(op, id), body);
}

/// Refuses request `id`.
pub fn send_error(outbox: &mut impl Outbox, id: u64, error: &Error) {
    tracing::debug!(?error, "refused a request");
    outbox.failing(error.kind());
    send(outbox, Op::Failed, id, &to_json(error));
}

/// What became of a request that did not fail.
pub(crate) enum Outcome {
    /// The reply has been sent.
    Sent,
    /// The reply's body.
    Done(Vec<u8>),
    /// It has to wait, and has left its waker with what it waits for. The reason is given if it was
    /// asked for.
    Parked(Option<Waiting>),
}

impl Outcome {
    pub const EMPTY: Self = Self::Done(Vec::new());

    pub fn json(value: &impl Serialize) -> Result<Self> {
        Ok(Self::Done(to_json(value)))
    }
}

pub(crate) struct Request<'a, O> {
    pub id: u64,
    pub session: &'a mut Session,
    pub outbox: &'a mut O,
    /// Has the connection's parked requests tried again.
    pub waker: &'a Waker,
    /// Whether to say why, if it has to wait.
    pub explain: bool,
    pub run: Run,
}

/// Which execution of a request this is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Run {
    /// It has changed nothing that other copies need to know.
    Idle,
    /// It is a once-only request's first.
    First,
    /// That, again on a copy that follows.
    Replay,
}

impl<O> Request<'_, O> {
    pub fn operation(&self) -> OperationId {
        OperationId {
            client: self.session.client,
            number: self.id,
        }
    }

    pub fn park(&self, reason: impl FnOnce() -> Waiting) -> Outcome {
        Outcome::Parked(self.explain.then(reason))
    }

    /// Runs `work` as a task, and parks the request until it ends.
    pub fn start<T: Serialize, F: Future<Output = Result<T>> + Send + 'static>(
        &mut self,
        state: &Arc<State>,
        work: impl FnOnce(Arc<State>, Arc<Progress>) -> F,
    ) -> Result<Outcome> {
        if self.run == Run::Replay {
            // The leader's task records what it does.
            return Ok(Outcome::Parked(None));
        }
        let running = self.session.operations.len();
        if running >= MAX_TASKS {
            return Err(Error::limit(
                "long operations at once",
                running + 1,
                MAX_TASKS,
            ));
        }
        let progress = Progress::new(self.operation(), state.term());
        let operation = Operation::start(&*state.host, self.waker, progress, |progress| {
            work(state.clone(), progress)
        })?;
        self.session.operations.push((self.id, operation));
        Ok(Outcome::Parked(None))
    }

    /// Executes the request if this is its first time, and else answers as it did then. An empty reply
    /// is not kept, so `has_succeeded` says whether a request with an old id had one.
    pub fn once(
        &mut self,
        has_succeeded: impl FnOnce() -> bool,
        execute: impl FnOnce(&mut Self) -> Result<Outcome>,
    ) -> Result<Outcome> {
        if self.id <= self.session.last_id && self.run != Run::Replay {
            if let Some(reply) = self.session.recall(self.id) {
                self.session.operations.retain(|(id, _)| *id != self.id);
                return reply.map(Outcome::Done);
            } else if let Some(at) = self
                .session
                .operations
                .iter()
                .position(|(id, _)| *id == self.id)
            {
                let operation = &self.session.operations[at].1;
                let Some(reply) = operation.reply(self.waker) else {
                    return Ok(self.park(|| operation.explain()));
                };
                self.session.operations.swap_remove(at);
                self.session.remember(self.id, &reply);
                return reply.map(Outcome::Done);
            } else if has_succeeded() {
                return Ok(Outcome::EMPTY);
            }
        }
        self.session.last_id = self.session.last_id.max(self.id);
        if self.run == Run::Idle {
            self.run = Run::First;
        }
        let reply = match execute(self) {
            Ok(Outcome::Done(body)) => Ok(body),
            Err(error) => Err(error),
            // It has started a task.
            parked => return parked,
        };
        self.session.remember(self.id, &reply);
        reply.map(Outcome::Done)
    }
}
