//! A call: the requests that one operation makes, and what became of them.

use std::cell::RefCell;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::LocalKey;
use std::time::{Duration, Instant};

use sparsewire_transport::RegisteredBuffer;

use crate::pull::Loads;
use crate::recycle::{Recycle, Recycled, Shelf};
use crate::state::TableState;
use crate::{Error, ErrorKind, Result};
use sparsewire_protocol::{
    ChangeId, Control, Decision, Frame, Header, Op, Sections, ServerId, Waiting, from_json, to_json,
};

/// Takes the body of the reply to a call's request, given by its number.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(usize, &[u8]) -> Result<()>;

/// What a call does to its tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Access {
    #[default]
    None,
    Read,
    Write,
}

/// The requests that follow once a call's first ones have all succeeded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum FollowUp {
    #[default]
    None,
    /// A synchronous push to several servers counts only once each is told that all have it.
    Confirm,
    /// A push goes to the servers that it left out, if the rule turns out to need it there.
    Visit,
    /// No request follows a synchronous push to one server, whose reply may say that it is applied.
    Applied,
    /// The first server's word on this change goes to the others.
    Settle(ChangeId),
}

#[derive(Default)]
pub(crate) enum Answer {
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
pub(crate) struct Request {
    pub server: ServerId,
    /// Kept until it is answered, to be sent again after a reconnection.
    pub frame: Frame,
    /// Bytes that follow the frame, and are sent from where they are.
    pub attached: Option<(Arc<RegisteredBuffer>, Range<usize>)>,
    /// 0 until it is first sent.
    pub id: u64,
    /// Its share of the window for bulk transfers.
    pub bulk_bytes: usize,
    /// Why it is parked, and since when the server has said just that.
    pub waiting: Option<(Waiting, Instant)>,
    /// Its time spent waiting for workers before that. A change that holds its table does not count.
    pub waited: Duration,
    pub answer: Answer,
    pub reply: Frame,
}

impl Request {
    #[inline]
    pub fn is(&self, op: Op) -> bool {
        self.frame.bytes()[0] == op as u8
    }

    /// Records why it is parked. Returns for how long the server has said just that.
    pub fn note_waiting(&mut self, reason: &Waiting, now: Instant) -> Duration {
        match &self.waiting {
            Some((earlier, since)) if earlier == reason => return now - *since,
            Some((Waiting::Workers { .. } | Waiting::Barrier { .. }, since)) => {
                self.waited += now - *since
            }
            _ => {}
        }
        self.waiting = Some((reason.clone(), now));
        Duration::ZERO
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
pub(crate) struct Call {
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
    /// What its replies have said, if it is a pull.
    pub loads: Loads,
    /// Its caller has gone on, and it cannot finish unless someone drives.
    pub needs_driver: bool,
    pub follow_up: FollowUp,
    /// What the servers have answered that the follow-up depends on.
    answered: Vec<u8>,
    /// Its place among the pushes that may have a follow-up, from 1.
    pub push_number: u64,
    /// Its caller is blocked until it is answered.
    pub is_awaited: bool,
    /// When that caller first heard of a deadlock.
    pub warned_at: Option<Instant>,
    /// No one will collect it.
    pub is_abandoned: bool,
    /// It is a push whose failure the client's next call reports.
    pub is_streamed: bool,
    pub descriptors: Vec<OwnedFd>,
    /// Set when the last request is answered.
    pub error: Option<Error>,
}

impl Call {
    /// A control message to each of `servers`.
    pub fn control(
        servers: impl IntoIterator<Item = ServerId>,
        message: &Control,
    ) -> Recycled<Self> {
        let mut call = Recycled::<Self>::new();
        call.add_control(servers, message);
        call
    }

    pub fn add_control(&mut self, servers: impl IntoIterator<Item = ServerId>, message: &Control) {
        let body = to_json(message);
        for server in servers {
            let at = self.add(server, Op::Control);
            self.requests[at]
                .frame
                .append(body.len())
                .copy_from_slice(&body);
        }
    }

    /// Starts a request, and returns its number.
    pub fn add(&mut self, server: ServerId, op: Op) -> usize {
        if self.len == self.requests.len() {
            self.requests.push(Request::default());
        }
        let request = &mut self.requests[self.len];
        (request.server, request.id, request.bulk_bytes) = (server, 0, 0);
        (request.waiting, request.waited, request.answer) = (None, Duration::ZERO, Answer::Awaited);
        request.frame.start(op);
        self.len += 1;
        self.len - 1
    }

    /// Marks a call that ends a push, and whose tables and requests are in place.
    pub fn end_push(&mut self) {
        if let Some(table) = self.tables.iter().find(|table| table.spec.is_sync()) {
            let is_alone = table.placement.servers() == 1;
            self.follow_up = if is_alone {
                FollowUp::Applied
            } else {
                FollowUp::Confirm
            };
        }
    }

    /// Notes which of its tables' synchronous pushes it is, while its thread has the turn to push.
    pub fn note_turn(&mut self) {
        if self.follow_up == FollowUp::Applied {
            self.pushed
                .extend(self.tables.iter().map(|table| table.pushed.load(SeqCst)));
        }
    }

    /// The pushes that it has [noted](Self::pushed) are applied.
    pub fn note_applied(&self) {
        for (table, &pushed) in self.tables.iter().zip(&self.pushed) {
            table.applied.fetch_max(pushed, SeqCst);
        }
    }

    /// Holds back the requests of an asynchronous push that are for no server in `visited`. At least
    /// one goes.
    pub fn visit_only(&mut self, visited: &[bool]) {
        let mut kept = 0;
        for number in (0..self.len).filter(|&number| visited[number]) {
            self.requests.swap(kept, number);
            kept += 1;
        }
        if kept.max(1) < self.len {
            (self.len, self.follow_up) = (kept.max(1), FollowUp::Visit);
            self.requests_mut()
                .iter_mut()
                .for_each(|request| request.frame.header_mut().flags = Header::PARTIAL);
            self.requests[0].frame.header_mut().flags |= Header::COUNTED;
        }
    }

    /// Takes the body of a reply that the follow-up depends on.
    pub fn keep_for_follow_up(&mut self, body: &[u8]) -> Answer {
        self.answered.extend_from_slice(body);
        Answer::Delivered
    }

    /// Adds the requests that follow, now that all are answered. Returns whether there are any.
    #[inline]
    pub fn add_follow_up(&mut self, servers: usize) -> bool {
        let (follow_up, first) = (std::mem::take(&mut self.follow_up), self.len);
        match follow_up {
            FollowUp::None => {}
            _ if self
                .requests()
                .iter()
                .any(|request| request.error().is_some()) => {}
            FollowUp::Confirm => self.add_confirmations(servers),
            FollowUp::Visit | FollowUp::Applied if self.answered.is_empty() => {}
            FollowUp::Applied => self.note_applied(),
            FollowUp::Visit => {
                self.tables.iter().for_each(|table| table.forget_rule());
                self.len = servers;
            }
            FollowUp::Settle(id) => {
                let others = ServerId::all(servers).skip(1);
                match from_json::<Option<Decision>>(&self.answered) {
                    Ok(Some(decision)) => {
                        self.add_control(others, &Control::Commit { id, decision })
                    }
                    Ok(None) => self.add_control(others, &Control::Release { id, abort: true }),
                    Err(error) => tracing::debug!("cannot finish another client's change: {error}"),
                }
            }
        }
        self.len > first
    }

    /// Confirms the push to each server, by the id of its last request there.
    fn add_confirmations(&mut self, servers: usize) {
        // Each server's last request is among the last `servers`, which are in order.
        for number in self.len - servers..self.len {
            let (server, id) = (self.requests[number].server, self.requests[number].id);
            let at = self.add(server, Op::Confirm);
            let frame = &mut self.requests[at].frame;
            frame.append_copy(&[id]);
            let tables = self.tables.iter().filter(|table| table.spec.is_sync());
            for (table, generation) in tables.zip(self.answered.as_chunks().0) {
                frame.append_copy(&[table.id().0, u64::from_le_bytes(*generation)]);
            }
        }
    }

    /// The error that makes it useless to wait on for `reason`. A refused operation is seen to its end
    /// on the other servers, so that it is over when the caller hears of it.
    pub fn failed_elsewhere(&self, reason: &Waiting) -> Option<Error> {
        self.requests()
            .iter()
            .find_map(|request| match &request.answer {
                Answer::Refused(_) if matches!(reason, Waiting::Work { .. }) => None,
                _ => request.error().cloned(),
            })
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

    /// If a synchronous push has reached only some servers, the notices that tell them all.
    #[inline]
    pub fn round_failures(&self, servers: usize) -> Vec<Recycled<Self>> {
        let may_be_staged = |request: &Request| {
            request.is(Op::Push) && !matches!(request.answer, Answer::Refused(_))
        };
        let Some(cause) = self
            .error
            .as_ref()
            .filter(|_| self.requests().iter().any(may_be_staged))
        else {
            return Vec::new();
        };
        let notice = |table: &Arc<TableState>| {
            let cause = cause.clone().with_keys(Vec::new());
            Self::control(
                ServerId::all(servers),
                &Control::FailRound {
                    table: table.id(),
                    cause,
                },
            )
        };
        self.tables
            .iter()
            .filter(|table| table.spec.is_sync())
            .map(notice)
            .collect()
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
        self.answered.clear();
        self.loads = Loads::Unknown;
        (self.is_awaited, self.follow_up, self.push_number) = (false, FollowUp::None, 0);
        (self.len, self.priority, self.reply_bytes, self.is_streamed) = (0, 0, 0, false);
        (
            self.access,
            self.needs_driver,
            self.is_abandoned,
            self.error,
        ) = (Access::None, false, false, None);
        self.requests
            .iter()
            .map(|request| request.frame.capacity_bytes() + request.reply.capacity_bytes())
            .sum()
    }
}
