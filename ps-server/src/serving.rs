//! One serving thread: it joins a poller's channels to the engine.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crossbeam::utils::CachePadded;
use rustix::process::{Resource, getrlimit, setrlimit};
use sparsewire::ErrorKind;
use sparsewire::engine::{Engine, Flow, Outbox, Peer, Workspace};
use sparsewire::wire::Header;
use sparsewire_transport::{Channel, ChannelId, Event, Poller, PollerHandle};

use crate::budget::{Account, Budget};
use crate::metrics::Meter;

/// Requests taken from one client before the others get a turn.
const BURST: usize = 16;
/// Replies that may wait for a client. Above this its requests are not read, so a client that
/// never reads costs bounded memory and no time.
const MAX_BACKLOG_BYTES: usize = 1 << 20;
/// How often parked requests are explained to their clients, and deadlines are checked.
const TICK: Duration = Duration::from_millis(100);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// A thread's scratch and a connection's buffers are kept for this long after their last request.
const TRIM_AFTER: Duration = Duration::from_secs(5);
/// How long a connection may stop in the middle of a request, while others wait in line behind it.
const LONGEST_STALL: Duration = Duration::from_secs(3);
/// How long a connection that is over stays open, so that its last reply arrives.
const LINGER: Duration = Duration::from_secs(1);

/// Raises the soft limit on descriptors to the hard one. The usual 1,024 would end at some 340
/// clients, because a connection over shared memory holds three.
pub(crate) fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}

/// Wakes a serving thread from outside, and shows what it has done.
pub(crate) struct Bell {
    poller: PollerHandle,
    has_parked: AtomicBool,
    stopped: AtomicBool,
    pub meter: CachePadded<Meter>,
}

impl Bell {
    pub fn new(poller: PollerHandle) -> Arc<Self> {
        Arc::new(Self {
            poller,
            has_parked: false.into(),
            stopped: false.into(),
            meter: Meter::new().into(),
        })
    }

    /// The engine has counted a change before this, and the thread sets `has_parked` before it
    /// reads that count, so one of the two sees the other.
    pub fn ring_if_parked(&self) {
        if self.has_parked.load(SeqCst) {
            self.poller.wake();
        }
    }

    pub fn stop(&self) {
        self.stopped.store(true, SeqCst);
        self.poller.wake();
    }
}

struct Connection {
    id: ChannelId,
    peer: Peer,
    /// When it is dropped: if it has not said hello by then, or because it is over.
    deadline: Option<Instant>,
    is_over: bool,
    is_listed: bool,
    usage: Usage,
    account: Account,
    /// It is paused until it may receive the rest of a long request.
    is_in_line: bool,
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

    fn failing(&mut self, kind: ErrorKind) {
        self.1.refused(kind);
    }
}

struct Thread<'a> {
    meter: &'a Meter,
    engine: Arc<Engine>,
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

/// Serves until the bell stops it.
pub(crate) fn run(
    engine: Arc<Engine>,
    budget: Arc<Budget>,
    poller: Poller,
    bell: Arc<Bell>,
    hello_timeout: Duration,
) {
    let _alive = bell.meter.alive();
    let mut thread = Thread {
        meter: &bell.meter,
        engine,
        budget,
        poller,
        workspace: Workspace::default(),
        connections: Vec::new(),
        parked: Vec::new(),
        in_line: Vec::new(),
        hello_timeout,
    };
    let mut events = Vec::new();
    let mut now = Instant::now();
    let (mut ticked_at, mut busy_at, mut has_deadlines) = (now, now, false);
    let mut seen_changes = thread.engine.changes();
    while !bell.stopped.load(SeqCst) {
        let tick = if has_deadlines || thread.has_waiters() {
            TICK
        } else {
            IDLE_TICK
        };
        if let Err(error) = thread
            .poller
            .poll(&mut events, tick.saturating_sub(now - ticked_at))
        {
            tracing::error!("a serving thread has stopped: {error}");
            break;
        }
        for &event in &events {
            match event {
                Event::Accepted(id) => thread.accept(id),
                Event::Readable(id) => has_deadlines |= !thread.serve(id),
                Event::Drained(id) => {
                    if !thread.in_line.contains(&id) {
                        thread.poller.resume(id);
                    }
                    thread.retry(id, false);
                }
                _ => {}
            }
        }
        now = Instant::now();
        busy_at = if events.is_empty() { busy_at } else { now };
        let is_tick = now - ticked_at >= tick;
        if is_tick {
            has_deadlines = thread.check_deadlines(now);
            ticked_at = now;
            thread.ask_for_outcome();
            thread.meter.tick(now);
            thread.trim_connections(now);
            if now - busy_at >= TRIM_AFTER {
                thread.workspace.trim();
            }
        }
        if bell.has_parked.load(SeqCst) != thread.has_waiters() {
            bell.has_parked.store(thread.has_waiters(), SeqCst);
        }
        thread.move_line();
        let changes = thread.engine.changes();
        if std::mem::replace(&mut seen_changes, changes) != changes || is_tick {
            thread.retry_all(is_tick);
        }
    }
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
        if let Some(channel) = self.poller.channel(id) {
            self.meter.connected(channel.transport(), 1);
        }
        if self.connections.len() <= id.index() {
            self.connections.resize_with(id.index() + 1, || None);
        }
        let deadline = Instant::now().checked_add(self.hello_timeout);
        self.connections[id.index()] = Some(Connection {
            id,
            peer: Peer::default(),
            deadline,
            is_over: false,
            is_listed: false,
            usage: Usage::Trimmed,
            account: self.budget.open_account(),
            is_in_line: false,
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
        let mut is_full = false;
        for _ in 0..BURST {
            let execute = |frame: &[u8], channel: &mut Channel| {
                if connection.is_over {
                    return Flow::Close;
                }
                let op = Header::split(frame).and_then(|(header, _)| header.op());
                let (peer, replies) = (
                    &mut connection.peer,
                    &mut Replies(channel, self.meter, &self.budget),
                );
                self.meter.requests(op.ok()).measure(frame.len(), || {
                    self.engine
                        .execute(frame, peer, &mut self.workspace, replies)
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
            if Replies(channel, self.meter, &self.budget).is_full() {
                is_full = true;
                break;
            }
        }
        connection.settle(channel, &self.budget);
        let must_wait = channel.is_mid_message() && !connection.account.may_receive();
        if must_wait && !std::mem::replace(&mut connection.is_in_line, true) {
            self.in_line.push(id);
        }
        if is_full || must_wait {
            self.poller.pause(id);
        }
        if connection.peer.has_parked() && !std::mem::replace(&mut connection.is_listed, true) {
            self.parked.push(id);
        }
        true
    }

    /// Servers do not talk to each other, so clients settle a change whose own client is lost.
    fn ask_for_outcome(&mut self) {
        let Some(change) = self.engine.change_in_doubt() else {
            return;
        };
        for connection in self.connections.iter().flatten() {
            if let Some(channel) = self.poller.channel(connection.id) {
                let replies = &mut Replies(channel, self.meter, &self.budget);
                self.engine
                    .ask_for_outcome(change, &connection.peer, replies);
            }
        }
    }

    fn has_waiters(&self) -> bool {
        !self.parked.is_empty() || !self.in_line.is_empty()
    }

    /// Resumes the connections whose turn has come.
    fn move_line(&mut self) {
        self.in_line.retain(|&id| {
            let Some(connection) = find(&mut self.connections, id) else {
                return false;
            };
            connection.is_in_line = !connection.account.may_receive();
            if !connection.is_in_line {
                connection.usage = Usage::Busy;
                self.poller.resume(id);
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
            let flow = self.engine.retry(
                &mut connection.peer,
                &mut self.workspace,
                &mut Replies(channel, self.meter, &self.budget),
                explain,
            );
            connection.follow(flow);
            connection.settle(channel, &self.budget);
        }
        connection.peer.has_parked()
    }

    fn retry_all(&mut self, explain: bool) {
        let mut parked = std::mem::take(&mut self.parked);
        parked.retain(|&id| {
            let still = self.retry(id, explain);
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
            self.engine.disconnect(connection.peer, Instant::now());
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

    /// Drops what is overdue. Returns whether a client's grace period is running.
    fn check_deadlines(&mut self, now: Instant) -> bool {
        let overdue: Vec<_> = self
            .connections
            .iter()
            .flatten()
            .filter(|connection| connection.is_overdue(now))
            .map(|connection| connection.id)
            .collect();
        overdue.into_iter().for_each(|id| self.disconnect(id));
        self.engine.expire(now)
    }
}
