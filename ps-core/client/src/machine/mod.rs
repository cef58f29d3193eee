//! The client's state machine: calls, replies and the time in, requests out.
//!
//! It has no socket and no clock, and starts no thread. After any input, its driver does its
//! [actions](Machine::next_action) and [sends](Machine::transmit) its requests.
//!
//! A request is kept until it is answered, and keeps its id when it is sent again.

mod cluster;
mod links;
mod replies;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use slab::Slab;
use sparsewire_protocol::limits::MAX_IN_FLIGHT;
use sparsewire_protocol::{ChangeId, ClientId, ClusterMap, Control, Op, Rank, ServerId};

use crate::call::{Access, Answer, Call, FollowUp, Sink};
use crate::connection::{Actions, Connection};
use crate::counters::Counters;
use crate::link::{Link, RequestKey};
use crate::recycle::Recycled;
use crate::{ClientConfig, Error, ErrorKind};

/// Bytes of unanswered requests, above which a new call waits.
const MAX_HELD_BYTES: usize = 512 << 20;
/// Replies this large do not fit the transport's buffers, so someone has to take them.
const LARGE_REPLY_BYTES: usize = 1 << 20;

/// A longer time-out stands for none, and cannot be added to the time.
const MAX_PERSISTENCE: Duration = Duration::from_secs(1 << 32);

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
    /// The servers of a list, or the shards of a cluster.
    servers: usize,
    /// One for each of those, and a cluster's watch.
    links: Vec<Link>,
    /// The addresses that it was given.
    seeds: Vec<String>,
    map: Option<ClusterMap>,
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
    /// Those of them that may yet have to visit the servers that they left out.
    visiting: VecDeque<u64>,
    follow_ups: u64,
    streams_begun: u64,
    /// The changes that this client leads, and when each one's lease was last renewed.
    leases: Vec<(ChangeId, Instant)>,
    /// It is finishing a change that another client has left open.
    is_settling: bool,
    /// The first failure of a push whose handle was dropped.
    deferred: Option<Error>,
    /// And that of a streamed one.
    late: Option<Error>,
    /// Something has happened that another thread may be waiting for.
    has_news: bool,
    is_closed: bool,
    check_at: Instant,
    /// When a connection's pause ends.
    dial_at: Option<Instant>,
}

impl Machine {
    /// One that has no connection until it is told to [`connect`](Self::connect). With a map it uses that
    /// cluster's shards, and else the list in `config`.
    pub fn new(
        config: &ClientConfig,
        map: Option<ClusterMap>,
        client: ClientId,
        counters: Arc<Counters>,
        now: Instant,
    ) -> Self {
        let addresses = match &map {
            None => Vec::from_iter(config.servers.iter().map(String::as_str)),
            Some(map) => Vec::from_iter(map.shards.iter().map(|it| map.address(it.primary))),
        };
        let (servers, timeout) = (addresses.len(), config.transport.get_timeout());
        let link = |server: ServerId| {
            let address = addresses.get(server.index());
            let persistence = address
                .and(map.as_ref())
                .map(|_| timeout.min(MAX_PERSISTENCE));
            let connection = Connection::new(server, persistence, closed(), now);
            // The machine that has found the cluster has had the same network.
            let connection = connection.after(u64::from(map.is_some()) << 32);
            Link::new(address.unwrap_or(&""), connection)
        };
        Self {
            client,
            job: config.job.clone(),
            rank: config.rank.map(Rank),
            timeout,
            round_timeout: config.round_timeout,
            counters,
            servers,
            links: ServerId::all(servers + usize::from(map.is_some()))
                .map(link)
                .collect(),
            seeds: config.servers.clone(),
            map,
            ready: VecDeque::new(),
            actions: Actions::new(),
            calls: Slab::new(),
            last_id: 0,
            unanswered_calls: 0,
            held_bytes: 0,
            needy_calls: 0,
            is_connecting: false,
            unconfirmed: VecDeque::new(),
            visiting: VecDeque::new(),
            follow_ups: 0,
            streams_begun: 0,
            leases: Vec::new(),
            is_settling: false,
            deferred: None,
            late: None,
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

    pub fn call(&self, key: usize) -> &Call {
        &self.calls[key]
    }

    pub fn has_room(&self) -> bool {
        self.unanswered_calls < MAX_IN_FLIGHT && self.held_bytes < MAX_HELD_BYTES
    }

    pub fn needs_driver(&self) -> bool {
        self.needy_calls > 0 || self.is_connecting
    }

    /// Whether all that waits for a driver is the rest of a streamed step.
    pub fn needs_driver_only_to_stream(&self) -> bool {
        let streaming = self.counters.streaming.load(SeqCst) as usize;
        streaming == self.unanswered_calls
            && self.unconfirmed.is_empty()
            && !self.is_connecting
            && !self.is_closed
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    pub fn take_deferred(&mut self) -> Option<Error> {
        self.take_late().or_else(|| self.deferred.take())
    }

    pub fn take_late(&mut self) -> Option<Error> {
        self.counters.has_late_failure.store(false, SeqCst);
        self.late.take()
    }

    /// Waits no longer than this for a silent server from now on.
    pub fn shorten_timeout(&mut self, timeout: Duration) {
        self.timeout = self.timeout.min(timeout);
    }

    /// Stands for the pushes so far, for [`has_confirmed`](Self::has_confirmed).
    pub fn pushes(&self) -> u64 {
        self.follow_ups
    }

    /// The streamed calls so far.
    pub fn streams_begun(&self) -> u64 {
        self.streams_begun
    }

    /// Whether those pushes count on every server, or have failed.
    pub fn has_confirmed(&self, pushes: u64) -> bool {
        self.unconfirmed.front().is_none_or(|&first| first > pushes)
    }

    /// Whether those pushes have been to every server that needs them.
    #[inline]
    pub fn has_visited(&self, pushes: u64) -> bool {
        self.visiting.front().is_none_or(|&first| first > pushes)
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
            self.visiting
                .extend((call.follow_up == FollowUp::Visit).then_some(self.follow_ups));
        }
        call.counters()
            .for_each(|counter| _ = counter.fetch_add(1, SeqCst));
        if call.access == Access::Write {
            call.tables
                .iter()
                .for_each(|table| _ = table.writes_begun.fetch_add(1, SeqCst));
        }
        if call.is_streamed {
            self.counters.streaming.fetch_add(1, SeqCst);
            self.streams_begun += 1;
        }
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
            match overtaken.count() {
                0 => link.queue.push_back(RequestKey { call: key, number }),
                count => link
                    .queue
                    .insert(link.queue.len() - count, RequestKey { call: key, number }),
            }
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
        match call.error.take().filter(|_| call.access == Access::Write) {
            Some(error) if call.is_streamed => {
                _ = self
                    .late
                    .get_or_insert(error.context("an earlier step's push failed"))
            }
            Some(error) if self.deferred.is_none() => {
                tracing::warn!("a push that no one waits for has failed: {error}");
                self.deferred = Some(error);
            }
            _ => {}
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
        if call.add_follow_up(self.servers) {
            return self.enqueue(key, first);
        }
        if call.push_number > 0 {
            for pushes in [&mut self.unconfirmed, &mut self.visiting] {
                if let Ok(at) = pushes.binary_search(&call.push_number) {
                    pushes.remove(at);
                }
            }
        }
        call.error = call.verdict();
        if call.is_streamed {
            // Before its tables look settled to a thread that reads them without the lock.
            self.counters
                .has_late_failure
                .fetch_or(call.error.is_some(), SeqCst);
            self.counters.streaming.fetch_sub(1, SeqCst);
        }
        call.counters()
            .for_each(|counter| _ = counter.fetch_sub(1, SeqCst));
        self.unanswered_calls -= 1;
        self.held_bytes -= call.frame_bytes();
        self.needy_calls -= usize::from(call.needs_driver);
        self.has_news = true;
        if call.error.is_some() && !self.is_closed {
            call.round_failures(self.servers)
                .into_iter()
                .for_each(|notice| self.notify(notice));
        }
        if self.calls[key].is_abandoned {
            self.discard(key);
        }
    }
}
