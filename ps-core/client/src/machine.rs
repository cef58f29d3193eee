//! The client's state machine: calls, replies and the time in, requests out.
//!
//! It has no socket and no clock, and starts no thread. After any input, its driver does its
//! [actions](Machine::next_action) and [sends](Machine::transmit) its requests.
//!
//! A request is kept until it is answered, and keeps its id when it is sent again.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use slab::Slab;
use sparsewire_protocol::limits::{MAX_FRAME_BYTES, MAX_IN_FLIGHT};
use sparsewire_protocol::{
    ChangeId, ClientId, Control, Frame, Header, Op, Rank, ServerId, VERSION, Waiting, from_json,
};

use crate::call::{Access, Answer, Call, FollowUp, Request, Sink};
use crate::connection::{Action, Actions, Connection, Transition};
use crate::counters::Counters;
use crate::link::{Link, RequestKey};
use crate::network::{Abilities, ConnectionId};
use crate::recycle::Recycled;
use crate::{ClientConfig, Error, ErrorKind, Result};

/// Bulk bytes in flight to one server: enough to fill the pipe, and all that an urgent request
/// has to wait for.
const BULK_WINDOW_BYTES: usize = 2 << 20;
/// Bytes of unanswered requests, above which a new call waits.
const MAX_HELD_BYTES: usize = 512 << 20;
/// Replies this large do not fit the transport's buffers, so someone has to take them.
const LARGE_REPLY_BYTES: usize = 1 << 20;
/// How long a deadlock must last to count. The news of it may be old, and another thread of either
/// worker may be about to end it.
const DEADLOCK_PATIENCE: Duration = Duration::from_millis(500);
const CHECK_INTERVAL: Duration = Duration::from_millis(10);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(250);

/// The call whose caller is driving, and where its replies go.
pub(crate) type Own<'a, 'b> = Option<(usize, &'a mut Sink<'b>)>;

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the client is closed")
}

pub(crate) struct Machine {
    client: ClientId,
    job: Option<String>,
    rank: Option<Rank>,
    timeout: Duration,
    round_timeout: Duration,
    counters: Arc<Counters>,
    links: Vec<Link>,
    /// The links that may have a request to send.
    ready: VecDeque<ServerId>,
    actions: Actions,
    calls: Slab<Recycled<Call>>,
    last_id: u64,
    unanswered_calls: usize,
    held_bytes: usize,
    /// Calls that cannot finish unless someone drives.
    needy_calls: usize,
    /// Whether a link was connecting at the last check, or may have begun to since.
    is_connecting: bool,
    /// The numbers of the unanswered pushes that may have a follow-up, in rising order.
    unconfirmed: VecDeque<u64>,
    follow_ups: u64,
    /// The changes that this client leads, and when each one's lease was last renewed.
    leases: Vec<(ChangeId, Instant)>,
    /// It is finishing a change that another client has left open.
    is_settling: bool,
    /// The first failure of a push whose handle was dropped.
    deferred: Option<Error>,
    /// Something has happened that another thread may be waiting for.
    has_news: bool,
    is_closed: bool,
    check_at: Instant,
    /// When a connection's pause ends.
    dial_at: Option<Instant>,
}

impl Machine {
    /// One that has no connection until it is told to [`connect`](Self::connect).
    pub fn new(
        config: &ClientConfig,
        client: ClientId,
        counters: Arc<Counters>,
        now: Instant,
    ) -> Self {
        let servers = ServerId::all(config.servers.len()).zip(&config.servers);
        Self {
            client,
            job: config.job.clone(),
            rank: config.rank.map(Rank),
            timeout: config.transport.get_timeout(),
            round_timeout: config.round_timeout,
            counters,
            links: servers
                .map(|(server, address)| Link::new(address, Connection::new(server, closed(), now)))
                .collect(),
            ready: VecDeque::new(),
            actions: Actions::new(),
            calls: Slab::new(),
            last_id: 0,
            unanswered_calls: 0,
            held_bytes: 0,
            needy_calls: 0,
            is_connecting: false,
            unconfirmed: VecDeque::new(),
            follow_ups: 0,
            leases: Vec::new(),
            is_settling: false,
            deferred: None,
            has_news: false,
            is_closed: false,
            check_at: now,
            dial_at: None,
        }
    }

    pub fn client(&self) -> ClientId {
        self.client
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn connection(&self, server: ServerId) -> &Connection {
        &self.links[server].connection
    }

    pub fn address(&self, server: ServerId) -> &str {
        &self.links[server].address
    }

    pub fn call(&self, key: usize) -> &Call {
        &self.calls[key]
    }

    pub fn has_room(&self) -> bool {
        self.unanswered_calls < MAX_IN_FLIGHT && self.held_bytes < MAX_HELD_BYTES
    }

    pub fn needs_driver(&self) -> bool {
        self.needy_calls > 0 || self.is_connecting
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    pub fn take_deferred(&mut self) -> Option<Error> {
        self.deferred.take()
    }

    /// Waits no longer than this for a silent server from now on.
    pub fn shorten_timeout(&mut self, timeout: Duration) {
        self.timeout = self.timeout.min(timeout);
    }

    /// Stands for the pushes so far, for [`has_confirmed`](Self::has_confirmed).
    pub fn pushes(&self) -> u64 {
        self.follow_ups
    }

    /// Whether those pushes count on every server, or have failed.
    pub fn has_confirmed(&self, pushes: u64) -> bool {
        self.unconfirmed.front().is_none_or(|&first| first > pushes)
    }

    /// Opens a session on a server.
    pub fn connect(&mut self, server: ServerId) {
        self.links[server].connection.open(&mut self.actions);
        self.is_connecting = true;
    }

    /// Ends the session on a server, and fails its requests.
    pub fn disconnect(&mut self, server: ServerId, reason: Error) {
        let transition = self.links[server].connection.end(reason, &mut self.actions);
        self.follow(server, Some(transition));
    }

    /// Fails what is pending, and drops the connections.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.leases.clear();
        ServerId::all(self.links.len()).for_each(|server| self.disconnect(server, closed()));
    }

    /// Makes a machine that is closed a new client.
    pub fn reopen(&mut self, client: ClientId) {
        (self.client, self.is_closed) = (client, false);
    }

    /// Keeps a change's lease alive until it is [dropped](Self::drop_lease).
    pub fn hold_lease(&mut self, id: ChangeId, now: Instant) {
        self.drop_lease(id);
        self.leases.push((id, now));
    }

    pub fn drop_lease(&mut self, id: ChangeId) {
        self.leases.retain(|(other, _)| *other != id);
    }

    /// Asks the first server what became of another client's change, and tells the others.
    pub fn settle_change(&mut self, id: ChangeId) {
        if !std::mem::replace(&mut self.is_settling, true) {
            let mut call = Call::control([ServerId::FIRST], &Control::Outcome { id });
            call.follow_up = FollowUp::Settle(id);
            self.notify(call);
        }
    }

    /// Queues the call's requests, and returns the call's key.
    pub fn submit(&mut self, mut call: Recycled<Call>) -> usize {
        if matches!(call.follow_up, FollowUp::Confirm | FollowUp::Visit) {
            self.follow_ups += 1;
            call.push_number = self.follow_ups;
            self.unconfirmed.push_back(self.follow_ups);
        }
        call.counters()
            .for_each(|counter| _ = counter.fetch_add(1, SeqCst));
        self.unanswered_calls += 1;
        let key = self.calls.insert(call);
        self.enqueue(key, 0);
        key
    }

    /// Queues a call's requests from number `first` on, which are all that it has unanswered.
    fn enqueue(&mut self, key: usize, first: usize) {
        let count = self.calls[key].requests().len();
        self.calls[key].unanswered = count - first;
        for number in first..count {
            let call = &self.calls[key];
            let request = &call.requests()[number];
            let (server, is_confirmation) = (request.server, request.is(Op::Confirm));
            self.held_bytes += request.frame.bytes().len();
            let link = &mut self.links[server];
            if link.is_idle() {
                link.connection.expect_reply();
            }
            // A confirmation goes ahead of the pulls that wait for it.
            let overtaken = link.queue.iter().rev().take_while(|earlier| {
                let other = &self.calls[earlier.call];
                let request = &other.requests()[earlier.number];
                request.id == 0
                    && !request.is(Op::Confirm)
                    && (is_confirmation || call.may_overtake(other))
            });
            let at = link.queue.len() - overtaken.count();
            link.queue.insert(at, RequestKey { call: key, number });
            self.note_ready(server);
        }
        if first == count {
            self.complete(key);
        }
    }

    /// Sends control messages whose answers no one needs.
    pub fn notify(&mut self, notice: Recycled<Call>) {
        let key = self.submit(notice);
        self.abandon(key, true);
    }

    /// The caller is blocked until the call is answered, or no longer is.
    pub fn set_awaited(&mut self, key: usize, is_awaited: bool) {
        (self.calls[key].is_awaited, self.calls[key].warned_at) = (is_awaited, None);
    }

    /// The caller goes on without waiting. Notes whether the call can finish by itself.
    pub fn leave(&mut self, key: usize, has_backlog: bool) {
        let call = &mut self.calls[key];
        let is_unsent = has_backlog
            || call
                .requests()
                .iter()
                .any(|request| !self.links[request.server].queue.is_empty());
        let is_needy = is_unsent
            || call.reply_bytes > LARGE_REPLY_BYTES
            || call.follow_up == FollowUp::Confirm;
        if is_needy && call.unanswered > 0 && !std::mem::replace(&mut call.needs_driver, true) {
            self.needy_calls += 1;
        }
    }

    /// No one will collect the call. A write is still delivered.
    pub fn abandon(&mut self, key: usize, has_backlog: bool) {
        self.calls[key].is_abandoned = true;
        if self.calls[key].unanswered == 0 {
            self.discard(key);
        } else {
            self.leave(key, has_backlog);
        }
    }

    /// Takes a call that is answered.
    pub fn collect(&mut self, key: usize) -> Recycled<Call> {
        self.calls.remove(key)
    }

    fn discard(&mut self, key: usize) {
        let mut call = self.collect(key);
        if let Some(error) = call.error.take().filter(|_| call.access == Access::Write)
            && self.deferred.is_none()
        {
            tracing::warn!("a push that no one waits for has failed: {error}");
            self.deferred = Some(error);
        }
    }

    #[inline]
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The frame for [`Action::Greet`].
    pub fn hello(&self, resume: Option<u64>) -> Frame {
        let mut frame = Frame::default();
        frame.set_json(
            Op::Control,
            &Control::Hello {
                version: VERSION,
                client: self.client,
                job: self.job.clone(),
                resume,
            },
        );
        frame
    }

    /// The link may be able to send a request that it could not before.
    #[inline]
    pub fn note_ready(&mut self, server: ServerId) {
        let link = &mut self.links[server];
        if !link.queue.is_empty() && !std::mem::replace(&mut link.is_ready, true) {
            self.ready.push_back(server);
        }
    }

    /// A connection that may have requests to [`transmit`](Self::transmit). Those of a link that is down
    /// stay, unless they can never be sent.
    #[inline]
    pub fn next_ready(&mut self) -> Option<ConnectionId> {
        loop {
            let server = self.ready.pop_front()?;
            let link = &mut self.links[server];
            link.is_ready = false;
            match link.connection.up() {
                Some(id) => return Some(id),
                None if link.queue.is_empty() => {}
                None => match link.connection.demand(&mut self.actions) {
                    Ok(()) => self.is_connecting = true,
                    Err(error) => self.fail_all(server, error),
                },
            }
        }
    }

    /// Whether [`transmit`](Self::transmit) has a request. The others stay queued, where an urgent one
    /// can overtake them.
    #[inline]
    pub fn can_transmit(&self, id: ConnectionId) -> bool {
        let link = &self.links[id.server];
        let Some(key) = link
            .queue
            .front()
            .filter(|_| link.connection.up() == Some(id))
        else {
            return false;
        };
        let request = &self.calls[key.call].requests()[key.number];
        // The last place is kept for a confirmation, which all the others may be waiting for.
        let has_place = link.sent.len() + 1 < MAX_IN_FLIGHT
            || (link.sent.len() < MAX_IN_FLIGHT && request.is(Op::Confirm));
        has_place && (request.bulk_bytes == 0 || link.bulk_bytes < BULK_WINDOW_BYTES)
    }

    /// The next request for a server, which counts as sent from now on.
    #[inline]
    pub fn transmit(&mut self, server: ServerId) -> &Request {
        let link = &mut self.links[server];
        let key = link.queue.pop_front().expect("it can transmit");
        let request = &mut self.calls[key.call].requests_mut()[key.number];
        if request.id == 0 {
            self.last_id += 1;
            request.id = self.last_id;
        }
        link.sent.push_back((request.id, key));
        link.bulk_bytes += request.bulk_bytes;
        let header = request.frame.header_mut();
        (header.id, header.behind) = (
            request.id,
            (request.id - link.sent[0].0).try_into().unwrap_or(u32::MAX),
        );
        header.flags = header.flags & !Header::BULK
            | if request.bulk_bytes > 0 {
                Header::BULK
            } else {
                0
            };
        request
    }

    /// The transport has refused the last request for a server as too large.
    #[cold]
    pub fn refuse_last(&mut self, server: ServerId, error: Error) {
        let link = &self.links[server];
        let (at, limit) = (link.sent.len() - 1, link.connection.max_request_bytes());
        let key = link.sent[at].1;
        let bytes = self.calls[key.call].requests()[key.number]
            .frame
            .bytes()
            .len();
        let error = if bytes > limit && limit < MAX_FRAME_BYTES {
            Error::beyond_memory(bytes, limit)
        } else {
            error
        };
        self.answer_sent(server, at, Answer::Refused(link.blame(error)));
    }

    pub fn dialed(&mut self, id: ConnectionId, result: Result<Abilities>, now: Instant) {
        let transition = self.links[id.server].connection.dialed(
            id,
            result,
            now,
            self.timeout,
            &mut self.actions,
        );
        self.follow(id.server, transition);
    }

    pub fn broke(&mut self, id: ConnectionId, error: Error, now: Instant) {
        let transition = self.links[id.server]
            .connection
            .broke(id, error, now, &mut self.actions);
        self.follow(id.server, transition);
    }

    fn follow(&mut self, server: ServerId, transition: Option<Transition>) {
        let Some(transition) = transition else { return };
        let link = &self.links[server];
        self.counters.reachable[server].store(link.connection.up().is_some(), SeqCst);
        self.is_connecting = self
            .links
            .iter()
            .any(|link| link.connection.is_connecting());
        self.dial_at = self
            .dial_at
            .into_iter()
            .chain(link.connection.next_dial())
            .min();
        self.has_news = true;
        match transition {
            Transition::Up { is_resumed } => {
                if is_resumed {
                    tracing::info!(
                        server = link.address,
                        "resumed the session on a new connection"
                    );
                    self.counters.reconnects.fetch_add(1, Relaxed);
                }
                for key in Vec::from_iter(link.queue.iter().map(|key| key.call)) {
                    self.leave(key, true);
                }
                self.note_ready(server);
            }
            Transition::Down => {
                // A grant ends with its connection, so a request that names one cannot be sent again.
                let link = &mut self.links[server];
                link.requeue();
                let is_void =
                    |key: &RequestKey| self.calls[key.call].requests()[key.number].is(Op::PullInto);
                let void: VecDeque<_>;
                (void, link.queue) = link.queue.drain(..).partition(is_void);
                let error = link.blame(Error::new(ErrorKind::Disconnected, "the connection broke"));
                void.into_iter()
                    .for_each(|key| self.answer(key, Answer::Lost(error.clone())));
            }
            Transition::Lost(error) => self.fail_all(server, error),
            Transition::Silent(error) => {
                self.counters.timeouts.fetch_add(1, Relaxed);
                self.fail_all(server, error);
            }
        }
    }

    /// Handles a message. Returns how many descriptors came with it, and the call that they are for.
    #[inline]
    pub fn receive(
        &mut self,
        id: ConnectionId,
        message: &[u8],
        own: &mut Own<'_, '_>,
        now: Instant,
    ) -> (usize, Option<usize>) {
        self.read(id, message, own, now).unwrap_or_else(|error| {
            self.disconnect(id.server, error);
            (0, None)
        })
    }

    pub fn give_descriptors(&mut self, key: usize, descriptors: Vec<OwnedFd>) {
        self.calls[key].descriptors.extend(descriptors);
    }

    #[inline]
    fn read(
        &mut self,
        id: ConnectionId,
        message: &[u8],
        own: &mut Own<'_, '_>,
        now: Instant,
    ) -> Result<(usize, Option<usize>)> {
        let link = &mut self.links[id.server];
        let Some(is_greeting) = link.connection.is_greeting_on(id) else {
            return Ok((0, None));
        };
        let (header, body) = Header::split(message)?;
        let op = header.op()?;
        if is_greeting {
            let welcome = if op == Op::Done {
                from_json(body)
            } else {
                Err(from_json(body)?)
            };
            let transition = link.connection.welcomed(welcome, now, &mut self.actions);
            self.follow(id.server, Some(transition));
            return Ok((0, None));
        }
        link.connection.hear(&mut self.actions);
        let (at, descriptors) = (link.find(header.id), header.sections.into());
        match (op, at) {
            (Op::Waiting, _) => match (from_json(body)?, at) {
                (Waiting::Outcome { id }, _) => self.settle_change(id),
                (reason, Some(at)) => self.note_waiting(id.server, at, reason, now),
                (_, None) => {}
            },
            (Op::Failed, Some(at)) => {
                let error = link.blame(from_json(body)?);
                self.answer_sent(id.server, at, Answer::Refused(error));
            }
            (Op::Done, Some(at)) => {
                let key = link.sent[at].1;
                let call = &mut self.calls[key.call];
                let answer = match own {
                    _ if call.follow_up != FollowUp::None => call.keep_for_follow_up(body),
                    Some((own, sink)) if *own == key.call => match sink(key.number, body) {
                        Ok(()) => Answer::Delivered,
                        Err(error) => Answer::Lost(link.blame(error)),
                    },
                    _ if call.is_abandoned => Answer::Delivered,
                    _ => {
                        call.requests_mut()[key.number].reply.set(body);
                        Answer::Kept
                    }
                };
                let collected = (!call.is_abandoned).then_some(key.call);
                self.answer_sent(id.server, at, answer);
                return Ok((descriptors, collected));
            }
            // Its caller has timed out and gone.
            (Op::Done | Op::Failed, None) => {}
            _ => return Err(Error::protocol("it sent a request in place of a reply")),
        }
        Ok((descriptors, None))
    }

    /// A request is parked. Its deadline depends on what it waits for.
    fn note_waiting(&mut self, server: ServerId, at: usize, reason: Waiting, now: Instant) {
        let link = &mut self.links[server];
        let key = link.sent[at].1;
        let call = &mut self.calls[key.call];
        if let Some(error) = call.failed_elsewhere(&reason) {
            return self.answer_sent(server, at, Answer::Lost(error));
        }
        let is_stuck = call.is_awaited
            && matches!(reason, Waiting::Barrier { .. })
            && now - *call.warned_at.get_or_insert(now) >= DEADLOCK_PATIENCE;
        let request = &mut call.requests_mut()[key.number];
        link.bulk_bytes -= std::mem::take(&mut request.bulk_bytes);
        let for_this = request.note_waiting(&reason, now);
        let is_overdue = request.waited + for_this >= self.round_timeout;
        let error = match reason {
            Waiting::Barrier { table, name, ranks }
                if is_stuck && for_this >= DEADLOCK_PATIENCE =>
            {
                let error = Error::deadlock(&name, self.rank.unwrap_or_default(), &ranks);
                self.answer_sent(server, at, Answer::Lost(error));
                return self.notify(Call::control([server], &Control::Deadlock { table, ranks }));
            }
            Waiting::Barrier { name, ranks, .. } if is_overdue => Error::late(
                &format!("a round of table {name:?}"),
                &ranks,
                self.round_timeout,
            ),
            Waiting::Workers { what, ranks } if is_overdue => {
                Error::late(&what, &ranks, self.round_timeout)
            }
            Waiting::Work { .. } if for_this >= self.timeout => Error::new(
                ErrorKind::TimedOut,
                format!("the operation made no progress for {:?}", self.timeout),
            ),
            _ => return self.note_ready(server),
        };
        let error = link.blame(error);
        self.answer_sent(server, at, Answer::Lost(error));
    }

    /// When it next has to be given the time, if that is sooner than a driver's usual slice.
    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        self.dial_at
    }

    /// Acts on the deadlines that have passed. `backlog_bytes` gives a connection's.
    #[inline]
    pub fn tick(&mut self, now: Instant, backlog_bytes: impl FnMut(ConnectionId) -> usize) {
        if now >= self.check_at || self.dial_at.is_some_and(|at| now >= at) {
            self.check(now, backlog_bytes);
        }
    }

    fn check(&mut self, now: Instant, mut backlog_bytes: impl FnMut(ConnectionId) -> usize) {
        self.check_at = now + CHECK_INTERVAL;
        for server in ServerId::all(self.links.len()) {
            let link = &mut self.links[server];
            let (is_owed, up) = (!link.is_idle(), link.connection.up());
            let backlog_bytes = up.filter(|_| is_owed).map_or(0, &mut backlog_bytes);
            let transition =
                link.connection
                    .check(now, self.timeout, is_owed, backlog_bytes, &mut self.actions);
            self.follow(server, transition);
        }
        self.is_connecting = self
            .links
            .iter()
            .any(|link| link.connection.is_connecting());
        self.dial_at = self
            .links
            .iter()
            .filter_map(|link| link.connection.next_dial())
            .min();
        while let Some(lease) = self
            .leases
            .iter_mut()
            .find(|(_, renewed_at)| now - *renewed_at >= RENEWAL_INTERVAL)
        {
            let renewal = Control::Renew { id: lease.0 };
            lease.1 = now;
            self.notify(Call::control(ServerId::all(self.links.len()), &renewal));
        }
    }

    /// Fails every request queued for the server or in flight.
    fn fail_all(&mut self, server: ServerId, error: Error) {
        let link = &mut self.links[server];
        let error = if error.kind() == ErrorKind::Closed {
            error
        } else {
            link.blame(error)
        };
        link.requeue();
        for key in std::mem::take(&mut link.queue) {
            self.answer(key, Answer::Lost(error.clone()));
        }
    }

    #[inline]
    fn answer_sent(&mut self, server: ServerId, at: usize, answer: Answer) {
        let link = &mut self.links[server];
        let (_, key) = link.sent.remove(at).expect("the request is in flight");
        link.bulk_bytes -= self.calls[key.call].requests()[key.number].bulk_bytes;
        self.note_ready(server);
        self.answer(key, answer);
    }

    #[inline]
    fn answer(&mut self, key: RequestKey, answer: Answer) {
        let call = &mut self.calls[key.call];
        call.requests_mut()[key.number].answer = answer;
        call.unanswered -= 1;
        if call.unanswered == 0 {
            self.complete(key.call);
        }
    }

    fn complete(&mut self, key: usize) {
        let call = &mut self.calls[key];
        let first = call.requests().len();
        self.is_settling &= !matches!(call.follow_up, FollowUp::Settle(_));
        if call.add_follow_up(self.links.len()) {
            return self.enqueue(key, first);
        }
        if let Ok(at) = self.unconfirmed.binary_search(&call.push_number) {
            self.unconfirmed.remove(at);
        }
        call.counters()
            .for_each(|counter| _ = counter.fetch_sub(1, SeqCst));
        call.error = call.verdict();
        self.unanswered_calls -= 1;
        self.held_bytes -= call.frame_bytes();
        self.needy_calls -= usize::from(call.needs_driver);
        self.has_news = true;
        if !self.is_closed {
            call.round_failures(self.links.len())
                .into_iter()
                .for_each(|notice| self.notify(notice));
        }
        if self.calls[key].is_abandoned {
            self.discard(key);
        }
    }
}
