//! One connection: executes its requests in order, and parks those that must wait.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Waker;
use std::time::Instant;

use sparsewire_protocol::limits::{MAX_CONTROL_BYTES, MAX_IN_FLIGHT};
use sparsewire_protocol::{
    ChangeId, Control, Error, ErrorKind, Frame, HEADER_BYTES, Header, Op, Result, Sections,
    Waiting, Welcome, from_json, to_json,
};

use crate::journal::{Event, FOLLOWING, Journal};
use crate::read::Reader;
use crate::request::{Outbox, Outcome, Request, Run, send, send_error};
use crate::sessions::{Attachment, Session};
use crate::state::State;
use crate::task::unless_it_panics;
use crate::warm::Warmer;
use crate::write::{self, Origin, Writer};
use crate::{Engine, control};

/// Scratch that an idle thread keeps. More is given back to the system.
const IDLE_SCRATCH_BYTES: usize = 16 << 20;
/// Buffers of parked requests that a thread keeps for reuse, and their size.
const SPARE_BUFFERS: usize = 256;
const SPARE_BUFFER_BYTES: usize = 64 << 10;
const SMALL_REQUEST_BYTES: usize = 1 << 10;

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
pub struct Peer {
    state: Arc<State>,
    /// It ends when the engine stops leading.
    term: u64,
    waker: Waker,
    attachment: Option<Attachment>,
    parked: VecDeque<Parked>,
    warmer: Warmer,
}

/// A request that has to wait. It counts in its engine's parked bytes until it is dropped.
struct Parked {
    frame: Frame,
    /// The read from disk that it waits for, if it has not been tried yet.
    after_read: Option<u64>,
    /// Whether later requests may go ahead of that.
    is_pull: bool,
    bytes: usize,
    total: Arc<AtomicUsize>,
}

impl Drop for Parked {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}

/// One thread's private memory.
#[derive(Default)]
pub struct Workspace {
    reader: Reader,
    writer: Writer,
    spare: Vec<Frame>,
    attempts: u64,
    rounds_seen: u64,
}

impl Workspace {
    /// Gives back the memory that an unusually large request took, and that of the engines' rounds unless
    /// one has come since the last call.
    pub fn trim(&mut self, engines: &[Engine]) {
        let helpers = || engines.iter().map(|engine| &engine.0.helpers);
        let rounds = helpers().map(|helpers| helpers.rounds()).sum();
        if std::mem::replace(&mut self.rounds_seen, rounds) == rounds {
            helpers().for_each(|helpers| helpers.trim());
        }
        if self.writer.capacity_bytes() > IDLE_SCRATCH_BYTES {
            (self.writer, self.spare) = Default::default();
        }
    }

    /// How often the thread has executed a request, or tried a parked one again.
    pub fn attempts(&self) -> u64 {
        self.attempts
    }
}

/// Decodes a request that has no rows.
pub fn decode_control(body: &[u8]) -> Result<Control> {
    if body.len() > MAX_CONTROL_BYTES {
        return Err(Error::limit(
            "bytes in a control message",
            body.len(),
            MAX_CONTROL_BYTES,
        ));
    }
    from_json(body)
}

impl Peer {
    /// A new connection to `engine`. `waker` is woken when it has requests to [retry](Self::retry).
    pub fn new(engine: &Engine, waker: Waker) -> Self {
        Self {
            state: engine.0.clone(),
            term: engine.0.term(),
            waker,
            attachment: None,
            parked: VecDeque::new(),
            warmer: Warmer::default(),
        }
    }

    /// Whether the client has said who it is.
    pub fn is_greeted(&self) -> bool {
        self.attachment.is_some()
    }

    /// Whether any of its requests waits.
    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }

    /// Whether it is to be given no more requests until a retry has changed that, because a write waits for the disk.
    #[inline]
    pub fn is_congested(&self) -> bool {
        (self.parked.back()).is_some_and(|last| last.after_read.is_some() && !last.is_pull)
    }

    /// Parks a request that needs rows from disk, or that would overtake one which does. Only pulls pass each other.
    #[cold]
    fn defer(&self, header: &Header, frame: &[u8]) -> Option<Result<Parked>> {
        let is_pull = header.op().is_ok_and(|op| op == Op::Pull);
        let is_behind =
            (self.parked.iter()).any(|it| it.after_read.is_some() && !(is_pull && it.is_pull));
        if !self
            .warmer
            .start(&self.state, header, &frame[HEADER_BYTES..], &self.waker)
            && !is_behind
        {
            return None;
        }
        let mut parked = match self.park(frame, Frame::default()) {
            Ok(parked) => parked,
            Err(error) => return is_behind.then_some(Err(error)),
        };
        (parked.after_read, parked.is_pull) = (Some(self.warmer.progress().0), is_pull);
        Some(Ok(parked))
    }

    #[inline]
    fn is_deposed(&self) -> bool {
        self.term == FOLLOWING || self.state.term() != self.term
    }

    /// Executes a request. `frame` is aligned to 8 bytes, and its sender can no longer change it.
    pub fn execute(
        &mut self,
        frame: &[u8],
        workspace: &mut Workspace,
        outbox: &mut impl Outbox,
    ) -> Flow {
        let journal = self.state.journal.clone();
        let _turn = journal.as_deref().map(Journal::turn);
        if self.is_deposed() {
            return Flow::Close;
        }
        let (header, body) = match Header::split(frame) {
            Ok(parts) => parts,
            Err(error) => {
                send_error(outbox, 0, &error);
                return Flow::Close;
            }
        };
        let Some(attachment) = &self.attachment else {
            return self.greet(&header, body, outbox);
        };
        let Some(mut session) = attachment.lock() else {
            return Flow::Close;
        };
        if let Some(awaited) = first_awaited(&header) {
            session.forget_before(awaited);
            while self
                .parked
                .front_mut()
                .is_some_and(|parked| parked.frame.header_mut().id < awaited)
            {
                self.parked.pop_front();
            }
        }
        let explain = header.flags & Header::BULK != 0;
        if self.state.pool.is_spilling()
            && session.joined
            && let Some(parked) = self.defer(&header, frame)
        {
            match parked {
                Ok(parked) => self.parked.push_back(parked),
                Err(error) => send_error(outbox, header.id, &error),
            }
            return Flow::Continue;
        }
        let request = Request {
            id: header.id,
            session: &mut session,
            outbox,
            waker: &self.waker,
            explain,
            run: Run::Idle,
        };
        if !attempt(&self.state, &header, frame, workspace, request) {
            match self.park(frame, workspace.spare.pop().unwrap_or_default()) {
                Ok(parked) => self.parked.push_back(parked),
                Err(error) => send_error(outbox, header.id, &error),
            }
        }
        Flow::Continue
    }

    /// Keeps a copy of a request in `buffer`.
    fn park(&self, frame: &[u8], buffer: Frame) -> Result<Parked> {
        let (state, waiting) = (&self.state, self.parked.len());
        if waiting >= MAX_IN_FLIGHT {
            return Err(Error::limit("waiting requests", waiting + 1, MAX_IN_FLIGHT));
        }
        let bytes = frame.len().max(buffer.capacity_bytes());
        let total = state.parked_bytes.fetch_add(bytes, Relaxed) + bytes;
        let mut parked = Parked {
            frame: buffer,
            after_read: None,
            is_pull: false,
            bytes,
            total: state.parked_bytes.clone(),
        };
        let share = usize::try_from(state.pool.limit_bytes() / 8).unwrap_or(usize::MAX);
        let limit = share.max(state.max_request_bytes());
        // A barrier, or the wait for a round, is small and always has room.
        if total > limit && frame.len() > SMALL_REQUEST_BYTES {
            return Err(Error::limit("bytes of waiting requests", total, limit));
        }
        parked.frame.try_set(frame).map(|()| parked)
    }

    /// Tries the parked requests again, for as long as the outbox has room. With `explain`, tells
    /// the client why the rest still wait.
    pub fn retry(
        &mut self,
        workspace: &mut Workspace,
        outbox: &mut impl Outbox,
        explain: bool,
    ) -> Flow {
        let _turn = self.state.turn();
        let attachment = self.attachment.as_ref().filter(|_| !self.is_deposed());
        let Some(mut session) = attachment.and_then(Attachment::lock) else {
            return Flow::Close;
        };
        let (mut is_full, (total, done)) = (false, self.warmer.progress());
        self.parked.retain_mut(
            |Parked {
                 frame, after_read, ..
             }| {
                let (header, _) =
                    Header::split(frame.bytes()).expect("a parked request has a header");
                is_full = is_full || outbox.is_full();
                after_read.take_if(|read| *read <= done && !is_full);
                if after_read.is_some() {
                    if explain && !is_full {
                        send(
                            outbox,
                            Op::Waiting,
                            header.id,
                            &to_json(&Waiting::Work { done, total }),
                        );
                    }
                    return true;
                }
                let request = Request {
                    id: header.id,
                    session: &mut session,
                    outbox: &mut *outbox,
                    waker: &self.waker,
                    explain,
                    run: Run::Idle,
                };
                if is_full || !attempt(&self.state, &header, frame.bytes(), workspace, request) {
                    return true;
                }
                if workspace.spare.len() < SPARE_BUFFERS
                    && frame.capacity_bytes() <= SPARE_BUFFER_BYTES
                {
                    workspace.spare.push(std::mem::take(frame));
                }
                false
            },
        );
        Flow::Continue
    }

    /// Asks the client to find out the outcome of the [change](Engine::change_in_doubt) `id`.
    pub fn ask_for_outcome(&self, id: ChangeId, outbox: &mut impl Outbox) {
        let session = self.attachment.as_ref().and_then(Attachment::lock);
        if session.is_some_and(|session| session.joined)
            && !outbox.is_full()
            && !outbox.is_read_only()
        {
            send(outbox, Op::Waiting, 0, &to_json(&Waiting::Outcome { id }));
        }
    }

    /// The connection has ended. Unless its client said goodbye, its grace period starts `now`.
    pub fn disconnect(self, now: Instant) {
        let (Ok(_turn), Some(attachment)) = (self.state.turn_in(self.term), self.attachment) else {
            return;
        };
        let Some(session) = attachment.lock() else {
            return;
        };
        if let Some(rank) = session.rank {
            self.state.roster.write().set_cut_off(rank, true);
        }
        drop(session);
        self.state
            .sessions
            .detach(attachment, now + self.state.config.grace);
    }

    fn greet(&mut self, header: &Header, body: &[u8], outbox: &mut impl Outbox) -> Flow {
        let state = &self.state;
        let hello = header.op().and_then(|op| match op {
            Op::Control => decode_control(body),
            Op::Replicate => Err(control::no_cluster().with_kind(ErrorKind::WrongServerList)),
            _ => Err(control::no_hello()),
        });
        match hello.and_then(|hello| control::greet(state, hello)) {
            Ok(attachment) => {
                self.attachment = Some(attachment);
                let welcome = Welcome {
                    place: state.place.get().copied(),
                    ..(state.config).welcome(state.incarnation, state.pool.limit_bytes())
                };
                send(outbox, Op::Done, header.id, &to_json(&welcome));
                Flow::Continue
            }
            Err(error) => {
                send_error(outbox, header.id, &error);
                Flow::Close
            }
        }
    }
}

#[inline]
fn first_awaited(header: &Header) -> Option<u64> {
    (header.behind < u32::MAX).then(|| header.id.saturating_sub(header.behind.into()))
}

/// Where a follower's replies go.
struct Nowhere;

impl Outbox for Nowhere {
    fn send_with(&mut self, _: usize, _: impl FnOnce(&mut [u8])) {}

    fn pass(&mut self, _: &[BorrowedFd<'_>]) -> bool {
        false
    }

    fn is_full(&self) -> bool {
        false
    }
}

/// Executes a request as the leader did.
pub(crate) fn replay(
    state: &Arc<State>,
    frame: &[u8],
    session: &mut Session,
    workspace: &mut Workspace,
) -> Result<()> {
    let (header, _) = Header::split(frame)?;
    first_awaited(&header).inspect(|&awaited| session.forget_before(awaited));
    let request = Request {
        id: header.id,
        session,
        outbox: &mut Nowhere,
        waker: Waker::noop(),
        explain: false,
        run: Run::Replay,
    };
    attempt(state, &header, frame, workspace, request);
    Ok(())
}

/// Returns whether the request has been answered.
fn attempt<O: Outbox>(
    state: &Arc<State>,
    header: &Header,
    frame: &[u8],
    workspace: &mut Workspace,
    mut request: Request<'_, O>,
) -> bool {
    let body = &frame[HEADER_BYTES..];
    workspace.attempts += 1;
    let outcome = unless_it_panics(|| Ok(dispatch(state, header, body, workspace, &mut request)));
    let outcome = outcome.unwrap_or_else(|panicked| {
        (workspace.reader, workspace.writer) = Default::default();
        request.session.remember(header.id, &Err(panicked.clone()));
        Err(panicked)
    });
    if request.run == Run::First {
        state.record(|| Event::Request(request.session.client), frame);
    }
    match outcome {
        Ok(Outcome::Sent) => {}
        Ok(Outcome::Done(body)) => send(request.outbox, Op::Done, header.id, &body),
        Ok(Outcome::Parked(reason)) => {
            if let Some(reason) = reason {
                send(request.outbox, Op::Waiting, header.id, &to_json(&reason));
            }
            return false;
        }
        Err(error) => send_error(request.outbox, header.id, &error),
    }
    true
}

fn dispatch<O: Outbox>(
    state: &Arc<State>,
    header: &Header,
    body: &[u8],
    workspace: &mut Workspace,
    request: &mut Request<'_, O>,
) -> Result<Outcome> {
    let Workspace { reader, writer, .. } = workspace;
    let origin = Origin {
        operation: request.operation(),
        rank: request.session.rank,
    };
    let sections = || Sections::parse(header, body);
    // The shards know which writes they have applied.
    let is_applied = || state.shards.has_applied(origin.operation);
    match header.op()? {
        Op::Control => control::execute(state, decode_control(body)?, request),
        Op::Done | Op::Failed | Op::Waiting => {
            Err(Error::protocol("a reply was sent as a request"))
        }
        Op::Replicate => Err(control::no_cluster()),
        _ if !request.session.joined => Err(control::not_joined()),
        Op::Pull => reader.pull(state, sections()?, request),
        Op::PullInto => reader.pull_into(state, header, body, request),
        _ if control::only_reads(state, request) => Err(control::no_writes(state)),
        Op::Push => request.once(is_applied, |_| {
            writer
                .push(state, header.flags, sections()?, origin)
                .map(Outcome::Done)
        }),
        Op::Assign => request.once(is_applied, |_| {
            writer.assign(state, sections()?, origin).map(Outcome::Done)
        }),
        Op::Remove => request.once(is_applied, |_| {
            writer.remove(state, sections()?, origin).map(Outcome::Done)
        }),
        Op::Confirm => request.once(
            || true,
            |request| {
                write::confirm(state, body, request.session.require_rank("confirm a push")?)
                    .map(Outcome::Done)
            },
        ),
    }
}
