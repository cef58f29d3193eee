//! A call: the requests that one operation makes, and what became of them.

use std::cell::RefCell;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::LocalKey;
use std::time::{Duration, Instant};

use sparsewire_transport::RegisteredBuffer;

use super::recycle::{Recycle, Recycled, Shelf};
use super::state::TableState;
use crate::wire::{Buffer, Control, Header, Op, Sections, Waiting};
use crate::{Error, ErrorKind, Result};

/// Takes the body of the reply to a call's request, given by its number.
pub(super) type Sink<'a> = &'a mut dyn FnMut(usize, &[u8]) -> Result<()>;

/// What a call does to its tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Access {
    #[default]
    None,
    Read,
    Write,
}

/// A synchronous push to several servers counts only once each is told that all have it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Confirmation {
    #[default]
    Needless,
    /// It is to be sent when every server has answered the push.
    Due,
    Sent,
}

#[derive(Default)]
pub(super) enum Answer {
    #[default]
    Awaited,
    /// The reply went straight to the caller.
    Delivered,
    /// The reply came while the caller was away, and is in [`Request::reply`].
    Kept,
    /// The server refused the request.
    Refused(Error),
    /// No usable reply came, and the request may or may not have been executed.
    Lost(Error),
}

#[derive(Default)]
pub(super) struct Request {
    pub server: usize,
    /// Kept until it is answered, to be sent again after a reconnection.
    pub frame: Buffer,
    /// Bytes that follow the frame, and are sent from where they are.
    pub attached: Option<(Arc<RegisteredBuffer>, Range<usize>)>,
    /// 0 until it is first sent.
    pub seq: u64,
    /// Its share of the window for bulk transfers.
    pub bulk_bytes: usize,
    /// Why it is parked, and since when the server has said just that.
    pub waiting: Option<(Waiting, Instant)>,
    /// Its time spent waiting for workers before that. A save does not count.
    pub waited: Duration,
    pub answer: Answer,
    pub reply: Buffer,
}

impl Request {
    pub fn is(&self, op: Op) -> bool {
        Header::split(self.frame.bytes())
            .is_ok_and(|(header, _)| header.op().is_ok_and(|found| found == op))
    }

    pub fn error(&self) -> Option<&Error> {
        match &self.answer {
            Answer::Refused(error) | Answer::Lost(error) => Some(error),
            _ => None,
        }
    }

    fn keys(&self) -> impl Iterator<Item = u64> {
        let sections = Header::split(self.frame.bytes())
            .and_then(|(header, body)| Sections::parse(&header, body));
        sections
            .into_iter()
            .flatten()
            .flat_map(|section| section.keys)
            .copied()
    }
}

#[derive(Default)]
pub(super) struct Call {
    /// The first `len` are in use. The rest keep their buffers for later calls.
    requests: Vec<Request>,
    len: usize,
    pub unanswered: usize,
    pub access: Access,
    pub tables: Vec<Arc<TableState>>,
    /// For each table, the synchronous pushes that the call shows to be applied.
    pub pushed: Vec<u64>,
    /// It overtakes queued requests of lower priority for other tables.
    pub priority: i32,
    /// The size of the replies, where that is known.
    pub reply_bytes: usize,
    /// Its caller has gone on, and it cannot finish unless someone drives.
    pub needs_driver: bool,
    pub confirmation: Confirmation,
    /// The synchronous tables' generations, as the first server has answered a push.
    pub generations: Vec<u64>,
    /// Its place among the calls that confirm a push.
    pub confirmation_number: u64,
    /// Its caller is blocked until it is answered.
    pub is_awaited: bool,
    /// When that caller first heard of a deadlock.
    pub warned_at: Option<Instant>,
    /// No one will collect it.
    pub abandoned: bool,
    pub descriptors: Vec<OwnedFd>,
    /// Set when the last request is answered.
    pub error: Option<Error>,
}

impl Call {
    /// One control message for each of `servers`.
    pub fn control(
        servers: impl IntoIterator<Item = usize>,
        mut message: impl FnMut(usize) -> Control,
    ) -> Recycled<Self> {
        let mut call = Recycled::<Self>::new();
        for server in servers {
            let at = call.add(server, Op::Control);
            call.requests[at]
                .frame
                .set_json(Op::Control, &message(server));
        }
        call
    }

    /// Starts a request, and returns its number.
    pub fn add(&mut self, server: usize, op: Op) -> usize {
        if self.len == self.requests.len() {
            self.requests.push(Request::default());
        }
        let request = &mut self.requests[self.len];
        (request.server, request.seq, request.bulk_bytes) = (server, 0, 0);
        (request.waiting, request.waited, request.answer) = (None, Duration::ZERO, Answer::Awaited);
        request.frame.start(op);
        self.len += 1;
        self.len - 1
    }

    /// Marks a call that ends a push, and whose tables and requests are in place.
    pub fn end_push(&mut self) {
        if self
            .tables
            .iter()
            .any(|table| table.spec.is_sync() && table.placement.servers() > 1)
        {
            self.confirmation = Confirmation::Due;
        }
    }

    /// Whether the request of this number confirms a push to so many servers.
    pub fn is_confirmation(&self, number: usize, servers: usize) -> bool {
        self.confirmation == Confirmation::Sent && number + servers >= self.requests().len()
    }

    /// Adds a request for each server that confirms the push, which is its last so far.
    pub fn add_confirmations(&mut self, servers: usize) {
        let mut last = vec![0; servers];
        self.requests()
            .iter()
            .for_each(|request| last[request.server] = request.seq);
        for (server, seq) in last.into_iter().enumerate() {
            let ids = self
                .tables
                .iter()
                .filter(|table| table.spec.is_sync())
                .map(|table| table.id(server));
            let tables = ids.zip(self.generations.iter().copied()).collect();
            let at = self.add(server, Op::Control);
            self.requests[at]
                .frame
                .set_json(Op::Control, &Control::Confirm { seq, tables });
        }
        self.confirmation = Confirmation::Sent;
    }

    pub fn requests(&self) -> &[Request] {
        &self.requests[..self.len]
    }

    pub fn requests_mut(&mut self) -> &mut [Request] {
        &mut self.requests[..self.len]
    }

    pub fn frame_bytes(&self) -> usize {
        self.requests()
            .iter()
            .map(|request| request.frame.bytes().len())
            .sum()
    }

    /// The counts of calls in flight that this one is part of.
    pub fn counters(&self) -> impl Iterator<Item = &AtomicUsize> {
        self.tables.iter().filter_map(|table| match self.access {
            Access::None => None,
            Access::Read => Some(&table.reads),
            Access::Write => Some(&table.writes),
        })
    }

    /// A read lets another thread finish its synchronous push first, to see all of it or none.
    pub fn may_start(&self) -> bool {
        self.access != Access::Read || !self.tables.iter().any(|table| table.pushing.load(SeqCst))
    }

    /// Requests without tables, such as a barrier, keep their place in the order.
    pub fn may_overtake(&self, earlier: &Self) -> bool {
        self.priority > earlier.priority
            && !self.tables.is_empty()
            && !earlier.tables.is_empty()
            && !self.tables.iter().any(|ours| {
                earlier
                    .tables
                    .iter()
                    .any(|theirs| Arc::ptr_eq(ours, theirs))
            })
    }

    /// Whether the servers may now disagree on a synchronous table's round.
    pub fn splits_a_round(&self) -> bool {
        self.error.is_some()
            && self.tables.iter().any(|table| table.spec.is_sync())
            && self.requests().iter().any(|request| {
                request.is(Op::Push) && !matches!(request.answer, Answer::Refused(_))
            })
    }

    /// The call's error, once every request is answered. A write's says which keys it concerns.
    pub fn verdict(&self) -> Option<Error> {
        let failed = || {
            self.requests()
                .iter()
                .filter(|request| request.error().is_some())
        };
        let first = failed().next()?;
        let error = first.error()?.clone();
        if self.access != Access::Write {
            return Some(error);
        }
        let keys: Vec<u64> = failed().flat_map(Request::keys).collect();
        let applied = self.tables.iter().any(|table| !table.spec.is_sync())
            && self
                .requests()
                .iter()
                .any(|request| request.error().is_none() && request.keys().next().is_some());
        if !applied {
            return Some(if error.kind() == ErrorKind::OutOfMemory {
                error.with_keys(keys)
            } else {
                error
            });
        }
        // A lost server keeps its own kind of error, which is the one that the caller must act on.
        let kind = if matches!(first.answer, Answer::Refused(_)) {
            ErrorKind::PartlyApplied
        } else {
            error.kind()
        };
        let context = format!("partly applied, with {} keys not acknowledged", keys.len());
        Some(error.with_kind(kind).with_keys(keys).context(context))
    }

    /// Hands over the replies that were kept, and returns the call's result.
    pub fn conclude(&mut self, sink: Sink<'_>) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)?;
        let mut kept = self
            .requests()
            .iter()
            .enumerate()
            .filter(|(_, request)| matches!(request.answer, Answer::Kept));
        kept.try_for_each(|(number, request)| sink(number, request.reply.bytes()))
    }
}

impl Recycle for Call {
    fn shelf() -> &'static LocalKey<RefCell<Shelf<Self>>> {
        thread_local!(static SHELF: RefCell<Shelf<Call>> = const { Shelf::new() });
        &SHELF
    }

    fn reset(&mut self) -> usize {
        self.requests_mut()
            .iter_mut()
            .for_each(|request| request.attached = None);
        self.tables.clear();
        self.pushed.clear();
        self.descriptors.clear();
        self.generations.clear();
        (self.is_awaited, self.confirmation) = (false, Confirmation::Needless);
        (self.len, self.priority, self.reply_bytes) = (0, 0, 0);
        (self.access, self.needs_driver, self.abandoned, self.error) =
            (Access::None, false, false, None);
        self.requests
            .iter()
            .map(|request| request.frame.capacity_bytes() + request.reply.capacity_bytes())
            .sum()
    }
}
