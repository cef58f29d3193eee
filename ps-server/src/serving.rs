//! One serving thread: it joins a poller's channels to the engine.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Release, SeqCst},
};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use crossbeam::utils::CachePadded;
use parking_lot::Mutex;
use sparsewire::ErrorKind;
use sparsewire_cluster::{Dial, Service, TICK};
use sparsewire_engine::{Flow, Outbox, Workspace};
use sparsewire_protocol::Header;
use sparsewire_transport::{Channel, ChannelId, Config, Event, Poller, PollerHandle};

use crate::budget::{Account, Budget};
use crate::metrics::Meter;

/// Requests, and bytes of them, that are taken from one client before the others get a turn.
const BURST: usize = 16;
const BURST_BYTES: usize = 256 << 10;
/// Replies that may wait for a client. Above this its requests are not read, so a client that
/// never reads costs bounded memory and no time.
const MAX_BACKLOG_BYTES: usize = 1 << 20;
/// How often it ticks while nothing is parked and nothing has a deadline.
const IDLE_TICK: Duration = Duration::from_secs(1);
/// A thread's scratch and a connection's buffers are kept for this long after their last request.
const TRIM_AFTER: Duration = Duration::from_secs(5);
/// How long a connection may stop in the middle of a request, while others wait in line behind it.
const LONGEST_STALL: Duration = Duration::from_secs(3);
/// How long a connection that is over stays open, so that its last reply arrives.
const LINGER: Duration = Duration::from_secs(1);

/// Wakes a serving thread from outside, and shows what it has done.
pub(crate) struct ThreadHandle {
    poller: PollerHandle,
    /// The thread sets this before it looks at what it may be woken for, and whoever has news for it
    /// looks at this afterwards, so one of the two sees the other.
    is_polling: AtomicBool,
    has_news: AtomicBool,
    /// The connections whose parked requests are to be tried again.
    woken: Mutex<Vec<Arc<ConnectionWaker>>>,
    /// Connections to other servers that it has yet to take up, unless it has ended.
    dialed: Mutex<Option<Vec<(Channel, Dial)>>>,
    has_line: AtomicBool,
    is_stopped: AtomicBool,
    pub meter: CachePadded<Meter>,
}

impl ThreadHandle {
    pub fn new(poller: PollerHandle) -> Arc<Self> {
        Arc::new(Self {
            poller,
            is_polling: false.into(),
            has_news: false.into(),
            woken: Mutex::default(),
            dialed: Mutex::new(Some(Vec::new())),
            has_line: false.into(),
            is_stopped: false.into(),
            meter: Meter::new().into(),
        })
    }

    /// Has the thread go round its loop once more.
    pub fn wake(&self) {
        self.has_news.store(true, SeqCst);
        if self.is_polling.swap(false, SeqCst) {
            self.poller.wake();
        }
    }

    /// A connection that is in line for memory may have its turn.
    pub fn move_line(&self) {
        if self.has_line.load(SeqCst) {
            self.wake();
        }
    }

    /// Connects to another server, for the thread to serve.
    pub fn dial(&self, dial: Dial, transport: &Config) {
        match self.poller.connect(dial.address(), transport) {
            Ok(channel) => {
                let mut unwanted = Some((channel, dial));
                if let Some(dialed) = &mut *self.dialed.lock() {
                    dialed.extend(unwanted.take());
                }
                self.wake();
            }
            Err(error) if error.is_vacant() => dial.vacant(),
            Err(error) if error.kind() == sparsewire_transport::ErrorKind::Refused => {
                tracing::warn!("{error}");
                // The next attempt would fare no better.
                std::thread::sleep(sparsewire_cluster::SILENCE);
            }
            Err(error) => tracing::debug!("{error}"),
        }
    }

    pub fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        self.wake();
    }
}

struct ConnectionWaker {
    id: ChannelId,
    thread: Weak<ThreadHandle>,
    is_woken: AtomicBool,
}

impl Wake for ConnectionWaker {
    fn wake(self: Arc<Self>) {
        if let Some(thread) = self.thread.upgrade()
            && !self.is_woken.swap(true, SeqCst)
        {
            thread.woken.lock().push(self);
            thread.wake();
        }
    }
}

struct Connection {
    id: ChannelId,
    peer: sparsewire_cluster::Connection,
    /// When it is dropped: if it has not said hello by then, or because it is over.
    deadline: Option<Instant>,
    is_over: bool,
    is_listed: bool,
    usage: Usage,
    account: Account,
    /// It is paused until it may receive the rest of a long request.
    is_in_line: bool,
    /// It is paused until the backups have its writes, or the disk has given the rows for one.
    is_congested: bool,
}

/// What a connection has done since the ticks last looked.
#[derive(Clone, Copy)]
enum Usage {
    Busy,
    IdleSince(Instant),
    Trimmed,
}

struct Replies<'a>(&'a mut Channel, &'a Meter, &'a Budget);

impl Outbox for Replies<'_> {
    #[inline]
    fn send_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) {
        if let Err(error) = self.0.post_with(len, fill) {
            tracing::debug!("cannot reply: {error}");
        }
        self.1.replied(len);
    }

    fn pass(&mut self, descriptors: &[BorrowedFd<'_>]) -> bool {
        self.0.can_pass_fds() && self.0.post_fds(descriptors).is_ok()
    }

    fn write(&mut self, token: &[u8], offset: usize, bytes: &[u8]) -> sparsewire::Result<()> {
        Ok(self.0.post_write(token, offset, bytes)?)
    }

    fn is_full(&self) -> bool {
        let bytes = self.0.backlog_bytes();
        bytes > MAX_BACKLOG_BYTES || (bytes > 0 && self.2.is_exceeded())
    }

    #[inline]
    fn is_read_only(&self) -> bool {
        self.0.is_guest()
    }

    fn failing(&mut self, kind: ErrorKind) {
        self.1.refused(kind);
    }
}

struct Thread<'a> {
    handle: &'a Arc<ThreadHandle>,
    meter: &'a Meter,
    service: Service,
    budget: Arc<Budget>,
    poller: Poller,
    workspace: Workspace,
    /// By channel index.
    connections: Vec<Option<Connection>>,
    /// The connections that have parked requests.
    parked: Vec<ChannelId>,
    /// The connections that are in line.
    in_line: Vec<ChannelId>,
    hello_timeout: Duration,
}

/// Serves until the handle stops it.
pub(crate) fn run(
    service: Service,
    budget: Arc<Budget>,
    poller: Poller,
    handle: Arc<ThreadHandle>,
    hello_timeout: Duration,
) {
    let _alive = handle.meter.alive();
    let mut thread = Thread {
        handle: &handle,
        meter: &handle.meter,
        service,
        budget,
        poller,
        workspace: Workspace::default(),
        connections: Vec::new(),
        parked: Vec::new(),
        in_line: Vec::new(),
        hello_timeout,
    };
    let (mut events, mut woken) = (Vec::new(), Vec::new());
    let mut now = Instant::now();
    let (mut ticked_at, mut busy_at, mut has_deadlines) = (now, now, true);
    let mut attempts = 0;
    while !handle.is_stopped.load(SeqCst) {
        let tick = if has_deadlines || thread.has_waiters() {
            TICK
        } else {
            IDLE_TICK
        };
        handle.is_polling.store(true, SeqCst);
        let timeout = if handle.has_news.load(SeqCst) {
            Duration::ZERO
        } else {
            tick.saturating_sub(now - ticked_at)
        };
        let polled = thread.poller.poll(&mut events, timeout);
        handle.is_polling.store(false, Release);
        if let Err(error) = polled {
            tracing::error!("a serving thread has stopped: {error}");
            break;
        }
        for &event in &events {
            thread.service.help();
            match event {
                Event::Accepted(id) => thread.accept(id),
                Event::Readable(id) => has_deadlines |= !thread.serve(id),
                Event::Drained(id) => {
                    thread.resume(id);
                    thread.retry(id, false);
                }
                _ => {}
            }
        }
        if handle.has_news.load(SeqCst) {
            handle.has_news.store(false, SeqCst);
            thread.service.help();
            let dialed = handle.dialed.lock().replace(Vec::new());
            for (channel, dial) in dialed.into_iter().flatten() {
                thread.adopt(channel, dial);
            }
            std::mem::swap(&mut woken, &mut *handle.woken.lock());
            for connection in woken.drain(..) {
                connection.is_woken.store(false, SeqCst);
                thread.retry(connection.id, false);
            }
        }
        now = Instant::now();
        if now - ticked_at >= tick {
            has_deadlines = thread.check_deadlines(now);
            ticked_at = now;
            thread.ask_for_outcome();
            thread.explain_parked();
            thread.meter.tick(now);
            thread.trim_connections(now);
            if std::mem::replace(&mut attempts, thread.workspace.attempts()) != attempts {
                busy_at = now;
            } else if now - busy_at >= TRIM_AFTER {
                thread.workspace.trim(&thread.service.engines());
            }
        }
        thread.move_line();
    }
    // They hold the node, which holds this handle.
    let dialed = handle.dialed.lock().take();
    drop(dialed);
}

fn find(connections: &mut [Option<Connection>], id: ChannelId) -> Option<&mut Connection> {
    connections
        .get_mut(id.index())?
        .as_mut()
        .filter(|connection| connection.id == id)
}

impl Connection {
    /// Records what its channel holds. Beyond the budget, the channel keeps no spare memory.
    #[inline]
    fn settle(&mut self, channel: &mut Channel, budget: &Budget) {
        self.account.hold(channel.private_bytes());
        if budget.is_exceeded() {
            channel.trim();
            self.account.hold(channel.private_bytes());
        }
    }

    fn is_overdue(&self, now: Instant) -> bool {
        let has_deadline = self.is_over || !self.peer.is_greeted();
        if has_deadline && self.deadline.is_some_and(|deadline| deadline <= now) {
            return true;
        }
        let is_stalled =
            matches!(self.usage, Usage::IdleSince(since) if now - since >= LONGEST_STALL);
        is_stalled && !self.is_in_line && self.account.holds_others_up()
    }

    fn follow(&mut self, flow: Flow) {
        if flow == Flow::Close && !self.is_over {
            (self.is_over, self.deadline) = (true, Some(Instant::now() + LINGER));
        }
    }
}

impl Thread<'_> {
    fn accept(&mut self, id: ChannelId) {
        let service = self.service.clone();
        self.add(id, |waker| service.accept(waker));
    }

    fn adopt(&mut self, channel: Channel, dial: Dial) {
        match self.poller.insert(channel) {
            Ok(id) => {
                self.add(id, |waker| dial.connected(waker));
                self.retry(id, false);
                self.list(id);
            }
            Err(error) => tracing::warn!("cannot connect to server {}: {error}", dial.address()),
        }
    }

    fn add(&mut self, id: ChannelId, peer: impl FnOnce(Waker) -> sparsewire_cluster::Connection) {
        if let Some(channel) = self.poller.channel(id) {
            self.meter.connected(channel.transport(), 1);
        }
        if self.connections.len() <= id.index() {
            self.connections.resize_with(id.index() + 1, || None);
        }
        let deadline = Instant::now().checked_add(self.hello_timeout);
        self.connections[id.index()] = Some(Connection {
            id,
            peer: peer(
                Arc::new(ConnectionWaker {
                    id,
                    thread: Arc::downgrade(self.handle),
                    is_woken: false.into(),
                })
                .into(),
            ),
            deadline,
            is_over: false,
            is_listed: false,
            usage: Usage::Trimmed,
            account: self.budget.open_account(),
            is_in_line: false,
            is_congested: false,
        });
    }

    /// Executes a client's next requests. Returns false if its connection has ended.
    fn serve(&mut self, id: ChannelId) -> bool {
        let (Some(connection), Some(channel)) =
            (find(&mut self.connections, id), self.poller.channel(id))
        else {
            return true;
        };
        connection.usage = Usage::Busy;
        let (mut is_full, mut bytes) = (false, 0);
        for _ in 0..BURST {
            let execute = |frame: &[u8], channel: &mut Channel| {
                if connection.is_over {
                    return Flow::Close;
                }
                bytes += frame.len();
                let op = Header::split(frame).and_then(|(header, _)| header.op());
                let (peer, replies) = (
                    &mut connection.peer,
                    &mut Replies(channel, self.meter, &self.budget),
                );
                self.meter.requests(op.ok()).measure(frame.len(), || {
                    peer.execute(frame, &mut self.workspace, replies)
                })
            };
            match channel.try_serve(execute) {
                Ok(Some(flow)) => {
                    connection.account.leave_line();
                    connection.follow(flow);
                    if self.budget.is_exceeded() {
                        // Once the next request has begun to arrive, its buffer cannot go.
                        connection.settle(channel, &self.budget);
                    }
                }
                Ok(None) => break,
                Err(error) => {
                    tracing::debug!("a connection has ended: {error}");
                    self.disconnect(id);
                    return false;
                }
            }
            is_full = Replies(channel, self.meter, &self.budget).is_full();
            connection.is_congested = connection.peer.is_congested() && !connection.is_over;
            if is_full || connection.is_congested || bytes >= BURST_BYTES {
                break;
            }
        }
        connection.settle(channel, &self.budget);
        let must_wait = channel.is_mid_message() && !connection.account.may_receive();
        if must_wait && !std::mem::replace(&mut connection.is_in_line, true) {
            self.in_line.push(id);
        }
        if is_full || must_wait || connection.is_congested {
            self.poller.pause(id);
        }
        self.list(id);
        true
    }

    #[inline]
    fn list(&mut self, id: ChannelId) {
        if let Some(connection) = find(&mut self.connections, id)
            && !connection.is_listed
            && connection.peer.has_parked()
        {
            connection.is_listed = true;
            self.parked.push(id);
        }
    }

    /// Reads a connection again, unless it has another reason to be paused.
    fn resume(&mut self, id: ChannelId) {
        if find(&mut self.connections, id).is_some_and(|it| !it.is_in_line && !it.is_congested) {
            self.poller.resume(id);
        }
    }

    /// Shards do not talk to each other, so clients settle a change whose own client is lost.
    fn ask_for_outcome(&mut self) {
        if !self.service.is_in_doubt() {
            return;
        }
        for connection in self.connections.iter().flatten() {
            if let Some(channel) = self.poller.channel(connection.id) {
                let replies = &mut Replies(channel, self.meter, &self.budget);
                connection.peer.ask_for_outcome(replies);
            }
        }
    }

    fn has_waiters(&self) -> bool {
        !self.parked.is_empty() || !self.in_line.is_empty()
    }

    /// Resumes the connections whose turn has come.
    fn move_line(&mut self) {
        if self.handle.has_line.load(SeqCst) == self.in_line.is_empty() {
            self.handle.has_line.store(!self.in_line.is_empty(), SeqCst);
        }
        self.in_line.retain(|&id| {
            let Some(connection) = find(&mut self.connections, id) else {
                return false;
            };
            connection.is_in_line = !connection.account.may_receive();
            if !connection.is_in_line {
                connection.usage = Usage::Busy;
                if !connection.is_congested {
                    self.poller.resume(id);
                }
            }
            connection.is_in_line
        });
    }

    /// Returns whether the connection still has parked requests.
    fn retry(&mut self, id: ChannelId, explain: bool) -> bool {
        let (Some(connection), Some(channel)) =
            (find(&mut self.connections, id), self.poller.channel(id))
        else {
            return false;
        };
        if connection.peer.has_parked() && !connection.is_over {
            let flow = connection.peer.retry(
                &mut self.workspace,
                &mut Replies(channel, self.meter, &self.budget),
                explain,
            );
            connection.follow(flow);
            connection.settle(channel, &self.budget);
        }
        let has_parked = connection.peer.has_parked();
        if connection.is_congested && !connection.peer.is_congested() {
            connection.is_congested = false;
            if !Replies(channel, self.meter, &self.budget).is_full() {
                self.resume(id);
            }
        }
        has_parked
    }

    fn explain_parked(&mut self) {
        let mut parked = std::mem::take(&mut self.parked);
        parked.retain(|&id| {
            let still = self.retry(id, true);
            find(&mut self.connections, id)
                .into_iter()
                .for_each(|connection| connection.is_listed = still);
            still
        });
        self.parked = parked;
    }

    fn disconnect(&mut self, id: ChannelId) {
        let mut is_over = true;
        if let Some(connection) = self.connections[id.index()].take() {
            is_over = connection.is_over;
            connection.peer.disconnect(Instant::now());
        }
        if let Some(channel) = self.poller.remove(id) {
            self.meter.connected(channel.transport(), -1);
            if !is_over {
                // Its client would take a goodbye for the server's end, and not resume.
                channel.abort();
            }
        }
    }

    fn trim_connections(&mut self, now: Instant) {
        for connection in self.connections.iter_mut().flatten() {
            match connection.usage {
                Usage::Busy => connection.usage = Usage::IdleSince(now),
                Usage::IdleSince(since)
                    if now - since >= TRIM_AFTER || self.budget.is_exceeded() =>
                {
                    let channel = self.poller.channel(connection.id);
                    if let Some(channel) = channel.filter(|channel| channel.backlog_bytes() == 0) {
                        channel.trim();
                        connection.settle(channel, &self.budget);
                        if !channel.is_mid_message() {
                            connection.usage = Usage::Trimmed;
                        }
                    }
                }
                Usage::IdleSince(_) | Usage::Trimmed => {}
            }
        }
    }

    /// Drops what is overdue. Returns whether the engine has a deadline.
    fn check_deadlines(&mut self, now: Instant) -> bool {
        let overdue: Vec<_> = self
            .connections
            .iter()
            .flatten()
            .filter(|connection| connection.is_overdue(now))
            .map(|connection| connection.id)
            .collect();
        overdue.into_iter().for_each(|id| self.disconnect(id));
        self.service.expire(now).is_some()
    }
}
