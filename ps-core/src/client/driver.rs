//! Moves requests out and replies in, for whichever thread holds the client's lock.

use std::collections::VecDeque;
use std::sync::Weak;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use slab::Slab;
use sparsewire_transport::{self as transport, ChannelId, Event, Poller};

use super::ClientConfig;
use super::call::{Access, Answer, Call, Confirmation, Sink};
use super::exchange::Exchange;
use super::link::{Link, LinkState, Probe, RequestId};
use super::recycle::Recycled;
use crate::error::Ranks;
use crate::limits::{MAX_FRAME_BYTES, MAX_IN_FLIGHT};
use crate::wire::{Control, Header, Op, Waiting, from_json};
use crate::{Error, ErrorKind, Result};

/// Bulk bytes in flight to one server: enough to fill the pipe, and all that an urgent request
/// has to wait for.
const BULK_WINDOW_BYTES: usize = 2 << 20;
/// Bytes of unanswered requests, above which a new call waits.
const MAX_HELD_BYTES: usize = 512 << 20;
/// Replies this large do not fit the transport's buffers, so someone has to take them.
const LARGE_REPLY_BYTES: usize = 1 << 20;
/// Replies taken from one server before the others get a turn.
const BURST: usize = 64;
/// How long a deadlock must last to count. The news of it may be old, and another thread of either
/// worker may be about to end it.
const DEADLOCK_PATIENCE: Duration = Duration::from_millis(500);
const DEADLINE_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// The call whose caller is driving, and where its replies go.
pub(super) type Own<'a, 'b> = Option<(usize, &'a mut Sink<'b>)>;

pub(super) struct Driver {
    pub poller: Poller,
    events: Vec<Event>,
    pub links: Vec<Link>,
    /// The server of each channel, by the channel's index.
    servers: Vec<usize>,
    pub calls: Slab<Recycled<Call>>,
    unanswered_calls: usize,
    held_bytes: usize,
    /// The numbers of the unanswered calls that confirm a push, in rising order.
    pub unconfirmed: VecDeque<u64>,
    confirmations: u64,
    /// Calls that cannot finish unless someone drives.
    needy_calls: usize,
    /// Something has happened that another thread may be waiting for.
    pub news: bool,
    /// The first failure of a push whose handle was dropped.
    pub deferred: Option<Error>,
    pub closed: bool,
    /// The thread that is joining the servers again, and alone may make calls until it has.
    pub reconnecting: Option<ThreadId>,
    pub timeout: Duration,
    round_timeout: Duration,
    rank: Option<u32>,
    checked_at: Instant,
    pub exchange: Weak<Exchange>,
}

impl Driver {
    pub fn new(config: &ClientConfig, poller: Poller, exchange: Weak<Exchange>) -> Self {
        Self {
            poller,
            events: Vec::new(),
            links: config
                .servers
                .iter()
                .map(|address| Link::new(address))
                .collect(),
            servers: Vec::new(),
            calls: Slab::new(),
            unanswered_calls: 0,
            held_bytes: 0,
            unconfirmed: VecDeque::new(),
            confirmations: 0,
            needy_calls: 0,
            news: false,
            deferred: None,
            closed: false,
            reconnecting: None,
            timeout: config.transport.get_timeout(),
            round_timeout: config.round_timeout,
            rank: config.rank,
            checked_at: Instant::now(),
            exchange,
        }
    }

    pub fn adopt(&mut self, server: usize, channel: ChannelId) {
        self.servers
            .resize(self.servers.len().max(channel.index() + 1), 0);
        self.servers[channel.index()] = server;
        self.links[server].channel = Some(channel);
    }

    pub fn has_room(&self) -> bool {
        self.unanswered_calls < MAX_IN_FLIGHT && self.held_bytes < MAX_HELD_BYTES
    }

    pub fn needs_driver(&self) -> bool {
        self.needy_calls > 0
    }

    /// Queues the call's requests, sends what it can, and returns the call's key.
    pub fn submit(&mut self, mut call: Recycled<Call>) -> usize {
        let requests = call.requests().len();
        call.unanswered = requests;
        if call.confirmation == Confirmation::Due {
            self.confirmations += 1;
            call.confirmation_number = self.confirmations;
            self.unconfirmed.push_back(self.confirmations);
        }
        call.counters()
            .for_each(|counter| _ = counter.fetch_add(1, SeqCst));
        self.unanswered_calls += 1;
        self.held_bytes += call.frame_bytes();
        let key = self.calls.insert(call);
        if requests == 0 {
            self.complete(key);
        }
        self.enqueue(key, 0..requests);
        key
    }

    fn enqueue(&mut self, key: usize, requests: std::ops::Range<usize>) {
        let servers = self.links.len();
        for number in requests {
            let call = &self.calls[key];
            let server = call.requests()[number].server;
            // A confirmation goes ahead of the pulls that wait for it.
            let is_confirmation = call.is_confirmation(number, servers);
            let link = &mut self.links[server];
            link.heard |= link.is_idle();
            let overtaken = link.queue.iter().rev().take_while(|earlier| {
                let other = &self.calls[earlier.call];
                other.requests()[earlier.number].seq == 0
                    && !other.is_confirmation(earlier.number, servers)
                    && (is_confirmation || call.may_overtake(other))
            });
            let at = link.queue.len() - overtaken.count();
            link.queue.insert(at, RequestId { call: key, number });
            self.send(server);
        }
    }

    /// The caller goes on without waiting. Notes whether the call can finish by itself.
    pub fn leave(&mut self, key: usize) {
        let call = &mut self.calls[key];
        let unsent = call.requests().iter().any(|request| {
            let link = &self.links[request.server];
            let channel = link
                .channel
                .and_then(|channel| self.poller.channel(channel));
            !link.queue.is_empty() || channel.is_some_and(|channel| channel.backlog_bytes() > 0)
        });
        if call.unanswered > 0
            && !call.needs_driver
            && (unsent
                || call.reply_bytes > LARGE_REPLY_BYTES
                || call.confirmation == Confirmation::Due)
        {
            call.needs_driver = true;
            self.needy_calls += 1;
        }
    }

    /// No one will collect the call. A write is still delivered.
    pub fn abandon(&mut self, key: usize) {
        self.calls[key].abandoned = true;
        if self.calls[key].unanswered == 0 {
            self.discard(key);
        } else {
            self.leave(key);
        }
    }

    /// Sends control messages whose answers no one needs.
    pub fn notify(&mut self, notice: Recycled<Call>) {
        let key = self.submit(notice);
        self.abandon(key);
    }

    fn discard(&mut self, key: usize) {
        let mut call = self.calls.remove(key);
        if let Some(error) = call.error.take().filter(|_| call.access == Access::Write) {
            if self.deferred.is_none() {
                tracing::warn!("a push that no one waits for has failed: {error}");
            }
            self.deferred.get_or_insert(error);
        }
    }

    /// Sends queued requests while the channel takes them at once. The rest stay here, where an
    /// urgent one can overtake them.
    pub fn send(&mut self, server: usize) {
        let servers = self.links.len();
        loop {
            let link = &mut self.links[server];
            let Some(&id) = link.queue.front() else {
                return;
            };
            let channel = match &link.state {
                LinkState::Up => link
                    .channel
                    .and_then(|channel| self.poller.channel(channel)),
                LinkState::Connecting => return,
                LinkState::Lost => return self.heal(server, None),
                LinkState::Gone(error) => {
                    let error = error.clone();
                    return self.fail_all(server, &error);
                }
            };
            let channel = channel.expect("a link that is up has a channel");
            // The last place is kept for a confirmation, which all the others may be waiting for.
            let call = &mut self.calls[id.call];
            let most = MAX_IN_FLIGHT - usize::from(!call.is_confirmation(id.number, servers));
            let request = &mut call.requests_mut()[id.number];
            let window_full = request.bulk_bytes > 0 && link.bulk_bytes >= BULK_WINDOW_BYTES;
            if channel.backlog_bytes() > 0 || window_full || link.sent.len() >= most {
                return;
            }
            if request.seq == 0 {
                link.last_seq += 1;
                request.seq = link.last_seq;
            }
            link.queue.pop_front();
            link.sent.push_back((request.seq, id));
            link.bulk_bytes += request.bulk_bytes;
            let header = request.frame.header_mut();
            header.seq = request.seq;
            header.behind = (request.seq - link.sent[0].0)
                .try_into()
                .unwrap_or(u32::MAX);
            header.flags = if request.bulk_bytes > 0 {
                Header::BULK
            } else {
                0
            };
            let posted = match &request.attached {
                None => channel.post_pipelined(&[request.frame.bytes()]),
                Some((memory, range)) => {
                    channel.post_from(request.frame.bytes(), memory, range.clone())
                }
            };
            match posted {
                Ok(()) => {}
                Err(error) if error.kind() == transport::ErrorKind::TooLarge => {
                    let (bytes, limit) = (request.frame.bytes().len(), link.max_request_bytes);
                    let error = if bytes > limit && limit < MAX_FRAME_BYTES {
                        Error::beyond_memory(bytes, limit)
                    } else {
                        error.into()
                    };
                    let (at, error) = (link.sent.len() - 1, link.blame(error));
                    self.answer_sent(server, at, Answer::Refused(error));
                }
                Err(error) => self.connection_failed(server, error),
            }
        }
    }

    /// Waits up to `timeout` for replies, and handles them. Returns whether anything happened,
    /// and the time.
    pub fn drive(&mut self, timeout: Duration, mut own: Own<'_, '_>) -> (bool, Instant) {
        let mut events = std::mem::take(&mut self.events);
        if let Err(error) = self.poller.poll(&mut events, timeout) {
            (0..self.links.len())
                .for_each(|server| self.give_up(server, error.clone().into(), true));
        }
        for event in &events {
            let (Event::Readable(channel) | Event::Drained(channel)) = *event else {
                continue;
            };
            let server = self.servers[channel.index()];
            if matches!(event, Event::Readable(_)) {
                for _ in 0..BURST {
                    let finished = own
                        .as_ref()
                        .is_some_and(|(key, _)| self.calls[*key].unanswered == 0);
                    if finished || !self.receive(server, channel, &mut own) {
                        break;
                    }
                }
            }
            self.send(server);
        }
        let busy = !events.is_empty();
        self.events = events;
        let now = Instant::now();
        if now - self.checked_at >= DEADLINE_CHECK_INTERVAL {
            self.check_deadlines(now);
        }
        (busy, now)
    }

    /// Handles one message. Returns whether there may be more.
    fn receive(&mut self, server: usize, id: ChannelId, own: &mut Own<'_, '_>) -> bool {
        let Some(channel) = self.poller.channel(id) else {
            return false;
        };
        let link = &mut self.links[server];
        let received = channel
            .try_recv()
            .map(|message| message.map(|message| read(link, &mut self.calls, &message, own)));
        let (header, at, reply) = match received {
            Ok(None) => return false,
            Ok(Some(Ok(parts))) => parts,
            Ok(Some(Err(error))) => {
                self.give_up(server, error, true);
                return false;
            }
            Err(error) => {
                self.connection_failed(server, error);
                return false;
            }
        };
        let descriptors = (header.sections > 0)
            .then(|| channel.take_fds(header.sections.into()).unwrap_or_default());
        match (reply, at) {
            (Reply::Welcome, _) => self.news = true,
            (Reply::Answer(answer), Some(at)) => {
                self.calls[link.sent[at].1.call]
                    .descriptors
                    .extend(descriptors.into_iter().flatten());
                self.answer_sent(server, at, answer);
            }
            (Reply::Waiting(Waiting::Outcome { id }), _) => self.settle_change(id),
            (Reply::Waiting(reason), Some(at)) => self.note_waiting(server, at, reason),
            (_, None) => {}
        }
        true
    }

    /// A request is parked. Its deadline depends on what it waits for.
    fn note_waiting(&mut self, server: usize, at: usize, reason: Waiting) {
        let (link, now) = (&mut self.links[server], Instant::now());
        let id = link.sent[at].1;
        // There is no use in waiting on for a call that has failed elsewhere. A refused operation
        // is seen to its end on the other servers, so that it is over when the caller hears of it.
        let is_work = matches!(reason, Waiting::Work { .. });
        let mut siblings = self.calls[id.call].requests().iter();
        let failed = siblings.find_map(|sibling| {
            sibling
                .error()
                .filter(|_| !is_work || matches!(sibling.answer, Answer::Lost(_)))
        });
        if let Some(error) = failed.cloned() {
            return self.answer_sent(server, at, Answer::Lost(error));
        }
        let call = &mut self.calls[id.call];
        let is_stuck = call.is_awaited
            && matches!(reason, Waiting::Barrier { .. })
            && now - *call.warned_at.get_or_insert(now) >= DEADLOCK_PATIENCE;
        let request = &mut call.requests_mut()[id.number];
        link.bulk_bytes -= std::mem::take(&mut request.bulk_bytes);
        let since = match request.waiting.take() {
            Some((earlier, since)) if earlier == reason => since,
            Some((Waiting::Workers { .. } | Waiting::Barrier { .. }, since)) => {
                request.waited += now - since;
                now
            }
            _ => now,
        };
        let is_overdue = request.waited + (now - since) >= self.round_timeout;
        let error = match reason {
            Waiting::Barrier { table, name, ranks }
                if is_stuck && now - since >= DEADLOCK_PATIENCE =>
            {
                let error = Error::deadlock(&name, self.rank.unwrap_or(0), ranks.clone());
                self.answer_sent(server, at, Answer::Lost(error));
                let ranks = || ranks.clone();
                return self.notify(Call::control([server], |_| Control::Deadlock {
                    table,
                    ranks: ranks(),
                }));
            }
            Waiting::Barrier { name, ranks, .. } if is_overdue => late(
                &format!("a round of table {name:?}"),
                ranks,
                self.round_timeout,
            ),
            Waiting::Workers { what, ranks } if is_overdue => {
                late(&what, ranks, self.round_timeout)
            }
            Waiting::Work { .. } if now - since >= self.timeout => Error::new(
                ErrorKind::TimedOut,
                format!("the operation made no progress for {:?}", self.timeout),
            ),
            reason => return request.waiting = Some((reason, since)),
        };
        let error = link.blame(error);
        self.answer_sent(server, at, Answer::Lost(error));
    }

    /// A server answers in order and speaks up for parked requests, so it is never silent for
    /// long while it owes a reply.
    fn check_deadlines(&mut self, now: Instant) {
        self.checked_at = now;
        for server in 0..self.links.len() {
            let link = &mut self.links[server];
            let channel = link
                .channel
                .and_then(|channel| self.poller.channel(channel));
            // Shared memory cannot fail in silence.
            let (backlog_bytes, is_on_network) =
                channel.map_or((0, false), |it| (it.backlog_bytes(), !it.can_pass_fds()));
            let drained = backlog_bytes < std::mem::replace(&mut link.backlog_bytes, backlog_bytes);
            let is_heard = std::mem::take(&mut link.heard) || (drained && backlog_bytes > 0);
            link.heard_at = if is_heard { now } else { link.heard_at };
            if is_heard || link.is_idle() {
                link.quiet_since = now;
                link.probe = match link.probe {
                    Probe::Dialing { .. } => link.probe,
                    Probe::Due(_) | Probe::Done => Probe::Due(0),
                };
            } else if now - link.quiet_since >= self.timeout {
                let error = link.blame(Error::new(
                    ErrorKind::TimedOut,
                    format!("no answer within {:?}", self.timeout),
                ));
                self.exchange
                    .upgrade()
                    .inspect(|exchange| _ = exchange.counters.timeouts.fetch_add(1, Relaxed));
                self.fail_all(server, &error);
            } else if let (LinkState::Up, Probe::Due(failed)) = (&link.state, link.probe)
                && is_on_network
                && (now - link.quiet_since) / (failed + 1) >= link.patience(self.timeout)
            {
                self.probe(server, failed);
            }
        }
    }

    /// Fails every request queued for the server or in flight.
    pub fn fail_all(&mut self, server: usize, error: &Error) {
        self.links[server].requeue();
        for id in std::mem::take(&mut self.links[server].queue) {
            self.answer(id, Answer::Lost(error.clone()));
        }
    }

    fn answer_sent(&mut self, server: usize, at: usize, answer: Answer) {
        let link = &mut self.links[server];
        let (_, id) = link.sent.remove(at).expect("the request is in flight");
        link.bulk_bytes -= self.calls[id.call].requests()[id.number].bulk_bytes;
        self.answer(id, answer);
    }

    pub fn answer(&mut self, id: RequestId, answer: Answer) {
        let call = &mut self.calls[id.call];
        call.requests_mut()[id.number].answer = answer;
        call.unanswered -= 1;
        if call.unanswered == 0 {
            self.complete(id.call);
        }
    }

    fn complete(&mut self, key: usize) {
        let call = &mut self.calls[key];
        if call.confirmation == Confirmation::Due
            && call.requests().iter().all(|it| it.error().is_none())
        {
            let (first, bytes) = (call.requests().len(), call.frame_bytes());
            call.add_confirmations(self.links.len());
            call.unanswered = self.links.len();
            self.held_bytes += call.frame_bytes() - bytes;
            return self.enqueue(key, first..first + self.links.len());
        }
        if call.confirmation != Confirmation::Needless {
            self.unconfirmed
                .retain(|&number| number != call.confirmation_number);
        }
        call.counters()
            .for_each(|counter| _ = counter.fetch_sub(1, SeqCst));
        call.error = call.verdict();
        self.unanswered_calls -= 1;
        self.held_bytes -= call.frame_bytes();
        self.needy_calls -= usize::from(call.needs_driver);
        self.news = true;
        if call.splits_a_round() && !self.closed {
            self.fail_rounds(key);
        }
        if self.calls[key].abandoned {
            self.discard(key);
        }
    }

    /// Tells every server that a synchronous push did not reach them all.
    #[cold]
    fn fail_rounds(&mut self, key: usize) {
        let call = &self.calls[key];
        let Some(cause) = call.error.clone().map(|error| error.with_keys(Vec::new())) else {
            return;
        };
        for table in call
            .tables
            .clone()
            .iter()
            .filter(|table| table.spec.is_sync())
        {
            let message = |server| Control::FailRound {
                table: table.id(server),
                cause: cause.clone(),
            };
            self.notify(Call::control(0..self.links.len(), message));
        }
    }
}

fn late(what: &str, ranks: Vec<u32>, timeout: Duration) -> Error {
    let who = if ranks.is_empty() {
        "another client".to_owned()
    } else {
        Ranks(&ranks).to_string()
    };
    let message = format!("{what} timed out after {timeout:?}, waiting for {who}");
    Error::new(ErrorKind::TimedOut, message).with_ranks(ranks)
}

enum Reply {
    Welcome,
    Answer(Answer),
    Waiting(Waiting),
}

/// Decodes a message while it is still borrowed from the channel. Returns its header, where its
/// request is among those in flight, and what it says.
fn read(
    link: &mut Link,
    calls: &mut Slab<Recycled<Call>>,
    message: &[u8],
    own: &mut Own<'_, '_>,
) -> Result<(Header, Option<usize>, Reply)> {
    let (header, body) = Header::split(message)?;
    let op = header.op()?;
    if matches!(link.state, LinkState::Connecting) {
        link.welcome = Some(if op == Op::Done {
            from_json(body)
        } else {
            Err(from_json(body)?)
        });
        return Ok((header, None, Reply::Welcome));
    }
    link.heard = true;
    if let Probe::Dialing { is_needed } = &mut link.probe {
        *is_needed = false;
    }
    let at = link.find(header.seq);
    let answer = match (op, at.map(|at| link.sent[at].1)) {
        (Op::Waiting, _) => return Ok((header, at, Reply::Waiting(from_json(body)?))),
        (Op::Failed, _) => Answer::Refused(link.blame(from_json(body)?)),
        (Op::Done, Some(id)) if calls[id.call].confirmation == Confirmation::Due => {
            let generations = body
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| u64::from_le_bytes(bytes));
            calls[id.call].generations.extend(generations);
            Answer::Delivered
        }
        (Op::Done, Some(id)) => match own {
            Some((key, sink)) if *key == id.call => match sink(id.number, body) {
                Ok(()) => Answer::Delivered,
                Err(error) => Answer::Lost(link.blame(error)),
            },
            _ if calls[id.call].abandoned => Answer::Delivered,
            _ => {
                calls[id.call].requests_mut()[id.number].reply.set(body);
                Answer::Kept
            }
        },
        // Its caller has timed out and gone.
        (Op::Done, None) => Answer::Delivered,
        _ => return Err(Error::protocol("it sent a request in place of a reply")),
    };
    Ok((header, at, Reply::Answer(answer)))
}
