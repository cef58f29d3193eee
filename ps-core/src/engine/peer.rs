//! One connection: executes its requests in order, answers repeats, and parks those that must wait.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use zerocopy::IntoBytes;

use super::Engine;
use super::read::Reader;
use super::session::{Attachment, Session};
use super::write::Writer;
use crate::limits::{MAX_CONTROL_BYTES, MAX_IN_FLIGHT};
use crate::wire::{
    Buffer, Control, HEADER_BYTES, Header, Op, Sections, Waiting, Welcome, from_json, to_json,
};
use crate::{Error, Result};

/// Scratch that an idle thread keeps. More is given back to the system.
const IDLE_SCRATCH_BYTES: usize = 16 << 20;
/// Buffers of parked requests that a thread keeps for reuse, and their size.
const SPARE_BUFFERS: usize = 256;
const SPARE_BUFFER_BYTES: usize = 64 << 10;
const SMALL_REQUEST_BYTES: usize = 1 << 10;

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
    /// The next frame is an error of this kind.
    fn failing(&mut self, _kind: crate::ErrorKind) {}
}

/// Whether a connection goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Flow {
    /// It does.
    Continue,
    /// It is to be closed, once its replies have been sent.
    Close,
}

/// One connection's state.
#[derive(Default)]
pub struct Peer {
    attachment: Option<Attachment>,
    parked: VecDeque<Parked>,
}

/// A request that has to wait. It counts in its engine's parked bytes until it is dropped.
struct Parked {
    frame: Buffer,
    bytes: usize,
    total: Arc<AtomicUsize>,
}

impl Drop for Parked {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}

impl Peer {
    /// Whether the client has said who it is.
    pub fn is_greeted(&self) -> bool {
        self.attachment.is_some()
    }

    /// Whether it has requests to [retry](Engine::retry).
    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }
}

/// One thread's private memory.
#[derive(Default)]
pub struct Workspace {
    scratch: Scratch,
    spare: Vec<Buffer>,
}

#[derive(Default)]
struct Scratch {
    reader: Reader,
    writer: Writer,
}

impl Workspace {
    /// Gives back the memory that an unusually large request took.
    pub fn trim(&mut self) {
        if self.scratch.writer.capacity_bytes() > IDLE_SCRATCH_BYTES {
            *self = Self::default();
        }
    }
}

/// What became of a request that did not fail.
pub(super) enum Outcome {
    /// The reply has been sent.
    Sent,
    /// The reply's body.
    Done(Vec<u8>),
    /// It has to wait. The reason is given if it was asked for.
    Parked(Option<Waiting>),
}

impl Outcome {
    pub const EMPTY: Self = Self::Done(Vec::new());
}

/// A request being executed.
pub(super) struct Request<'a, O> {
    pub seq: u64,
    pub session: &'a mut Session,
    pub outbox: &'a mut O,
    /// Whether to say why, if it has to wait.
    pub explain: bool,
}

pub(super) fn send_frame(outbox: &mut impl Outbox, header: Header, body: &[u8]) {
    outbox.send_with(HEADER_BYTES + body.len(), |frame| {
        frame[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        frame[HEADER_BYTES..].copy_from_slice(body);
    });
}

fn send(outbox: &mut impl Outbox, op: Op, seq: u64, body: &[u8]) {
    send_frame(outbox, Header::new(op, seq), body);
}

fn send_error(outbox: &mut impl Outbox, seq: u64, error: &Error) {
    tracing::debug!(?error, "refused a request");
    outbox.failing(error.kind());
    send(outbox, Op::Failed, seq, &to_json(error));
}

fn decode_control(body: &[u8]) -> Result<Control> {
    if body.len() > MAX_CONTROL_BYTES {
        return Err(Error::limit(
            "bytes in a control message",
            body.len(),
            MAX_CONTROL_BYTES,
        ));
    }
    from_json(body)
}

impl Engine {
    /// Executes a request. `frame` is aligned to 8 bytes, and its sender can no longer change it.
    pub fn execute(
        self: &Arc<Self>,
        frame: &[u8],
        peer: &mut Peer,
        workspace: &mut Workspace,
        outbox: &mut impl Outbox,
    ) -> Flow {
        let Workspace { scratch, spare } = workspace;
        let (header, body) = match Header::split(frame) {
            Ok(parts) => parts,
            Err(error) => {
                send_error(outbox, 0, &error);
                return Flow::Close;
            }
        };
        let Some(attachment) = &peer.attachment else {
            return self.greet(peer, &header, body, outbox);
        };
        let Some(mut session) = attachment.lock() else {
            return Flow::Close;
        };
        let awaited = header.seq.saturating_sub(header.behind.into());
        session.forget_before(awaited);
        while let Some(parked) = peer.parked.front_mut()
            && parked.frame.header_mut().seq < awaited
        {
            peer.parked.pop_front();
        }
        let explain = header.flags & Header::BULK != 0;
        if self.attempt(
            &header,
            body,
            scratch,
            Request {
                seq: header.seq,
                session: &mut session,
                outbox,
                explain,
            },
        ) {
            return Flow::Continue;
        }
        match self.park(frame, peer.parked.len(), spare.pop().unwrap_or_default()) {
            Ok(parked) => peer.parked.push_back(parked),
            Err(error) => send_error(outbox, header.seq, &error),
        }
        Flow::Continue
    }

    /// Keeps a copy of a request in `buffer`, for a connection that has `waiting` others parked.
    fn park(&self, frame: &[u8], waiting: usize, buffer: Buffer) -> Result<Parked> {
        if waiting >= MAX_IN_FLIGHT {
            return Err(Error::limit("waiting requests", waiting + 1, MAX_IN_FLIGHT));
        }
        let bytes = frame.len().max(buffer.capacity_bytes());
        let total = self.parked_bytes.fetch_add(bytes, Relaxed) + bytes;
        let mut parked = Parked {
            frame: buffer,
            bytes,
            total: self.parked_bytes.clone(),
        };
        let limit = self.config.max_parked_bytes();
        // A barrier, or the wait for a round, is small and always has room.
        if total > limit && frame.len() > SMALL_REQUEST_BYTES {
            return Err(Error::limit("bytes of waiting requests", total, limit));
        }
        parked.frame.try_set(frame).map(|()| parked)
    }

    /// Tries the parked requests again, for as long as the outbox has room. With `explain`, tells
    /// the client why the rest still wait.
    pub fn retry(
        self: &Arc<Self>,
        peer: &mut Peer,
        workspace: &mut Workspace,
        outbox: &mut impl Outbox,
        explain: bool,
    ) -> Flow {
        let Some(mut session) = peer.attachment.as_ref().and_then(Attachment::lock) else {
            return Flow::Close;
        };
        peer.parked.retain_mut(|Parked { frame, .. }| {
            let (header, body) =
                Header::split(frame.bytes()).expect("a parked request has a header");
            let full = outbox.is_full();
            let request = Request {
                seq: header.seq,
                session: &mut session,
                outbox: &mut *outbox,
                explain,
            };
            if full || !self.attempt(&header, body, &mut workspace.scratch, request) {
                return true;
            }
            if workspace.spare.len() < SPARE_BUFFERS && frame.capacity_bytes() <= SPARE_BUFFER_BYTES
            {
                workspace.spare.push(std::mem::take(frame));
            }
            false
        });
        Flow::Continue
    }

    /// Asks the client to find out the outcome of the [change](Self::change_in_doubt) `id`.
    pub fn ask_for_outcome(&self, id: u64, peer: &Peer, outbox: &mut impl Outbox) {
        let session = peer.attachment.as_ref().and_then(Attachment::lock);
        if session.is_some_and(|session| session.joined) && !outbox.is_full() {
            send(outbox, Op::Waiting, 0, &to_json(&Waiting::Outcome { id }));
        }
    }

    /// The connection has ended. Unless its client said goodbye, its grace period starts `now`.
    pub fn disconnect(&self, peer: Peer, now: Instant) {
        if let Some(attachment) = peer.attachment {
            self.detach(attachment, now);
        }
    }

    fn greet(
        &self,
        peer: &mut Peer,
        header: &Header,
        body: &[u8],
        outbox: &mut impl Outbox,
    ) -> Flow {
        let attachment = match header.op().and_then(|op| {
            (op == Op::Control)
                .then(|| decode_control(body))
                .transpose()
        }) {
            Ok(Some(Control::Hello {
                version,
                client,
                job,
                resume,
            })) => self.attach(version, client, job.as_deref(), resume),
            Ok(_) => Err(Error::protocol("the first request must be a hello")),
            Err(error) => Err(error),
        };
        match attachment {
            Ok(attachment) => {
                peer.attachment = Some(attachment);
                let welcome = Welcome {
                    incarnation: self.incarnation,
                    place: *self.place.lock(),
                    max_request_bytes: self.config.max_request_bytes(),
                    timeout_ms: (self.config.timeout.as_millis().try_into()).unwrap_or(u64::MAX),
                };
                send(outbox, Op::Done, header.seq, &to_json(&welcome));
                Flow::Continue
            }
            Err(error) => {
                send_error(outbox, header.seq, &error);
                Flow::Close
            }
        }
    }

    /// Returns whether the request has been answered.
    fn attempt<O: Outbox>(
        self: &Arc<Self>,
        header: &Header,
        body: &[u8],
        scratch: &mut Scratch,
        mut request: Request<'_, O>,
    ) -> bool {
        // An embedder's update rule or schedule may panic, and must not take the thread with it.
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.dispatch(header, body, scratch, &mut request)
        }));
        match outcome.unwrap_or_else(|_| {
            *scratch = Scratch::default();
            let failure = Err(super::task::panicked());
            request.session.remember(header.seq, &failure);
            failure.map(Outcome::Done)
        }) {
            Ok(Outcome::Sent) => {}
            Ok(Outcome::Done(body)) => send(request.outbox, Op::Done, header.seq, &body),
            Ok(Outcome::Parked(reason)) => {
                reason.inspect(|reason| {
                    send(request.outbox, Op::Waiting, header.seq, &to_json(reason))
                });
                return false;
            }
            Err(error) => send_error(request.outbox, header.seq, &error),
        }
        true
    }

    fn dispatch<O: Outbox>(
        self: &Arc<Self>,
        header: &Header,
        body: &[u8],
        scratch: &mut Scratch,
        request: &mut Request<'_, O>,
    ) -> Result<Outcome> {
        match header.op()? {
            Op::Control => {
                let control = decode_control(body)?;
                if let Some(reason) = self.delay(&control, request.session) {
                    Ok(Outcome::Parked(request.explain.then_some(reason)))
                } else if control.is_once_only() {
                    request.once(|request| self.control(control, request))
                } else {
                    self.control(control, request)
                }
            }
            Op::Done | Op::Failed | Op::Waiting => {
                Err(Error::protocol("a reply was sent as a request"))
            }
            _ if !request.session.joined => {
                Err(Error::protocol("a client must join before it uses tables"))
            }
            Op::Pull => self.pull(Sections::parse(header, body)?, &mut scratch.reader, request),
            Op::PullInto => self.pull_into(header, body, &mut scratch.reader, request),
            Op::Push => request.once(|request| {
                self.push(
                    Sections::parse(header, body)?,
                    &mut scratch.writer,
                    request.session.rank,
                    header.seq,
                )
            }),
            Op::Assign => {
                request.once(|_| self.assign(Sections::parse(header, body)?, &mut scratch.writer))
            }
            Op::Remove => request.once(|_| self.remove(Sections::parse(header, body)?)),
        }
    }
}

impl<O> Request<'_, O> {
    /// Executes the request if this is its first time, and else answers as it did then.
    fn once(&mut self, execute: impl FnOnce(&mut Self) -> Result<Outcome>) -> Result<Outcome> {
        let result = if self.seq > self.session.last_seq {
            self.session.last_seq = self.seq;
            match execute(self) {
                Ok(Outcome::Done(body)) => Ok(body),
                Err(error) => Err(error),
                // It has started a task.
                parked => return parked,
            }
        } else if let Some(at) = self
            .session
            .tasks
            .iter()
            .position(|(seq, _)| *seq == self.seq)
        {
            let task = &self.session.tasks[at].1;
            let Some(result) = task.result.get().cloned() else {
                return Ok(Outcome::Parked(self.explain.then(|| task.explain())));
            };
            self.session.tasks.swap_remove(at);
            result
        } else {
            return self.session.recall(self.seq).map(Outcome::Done);
        };
        self.session.remember(self.seq, &result);
        result.map(Outcome::Done)
    }
}
