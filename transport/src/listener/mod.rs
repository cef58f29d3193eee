//! Accepting connections. One thread accepts, and each handshake runs on a thread of its own, so a
//! stalled one holds up no other.

mod bind;

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::Shutdown;
use slab::Slab;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::backend::{Groups, Role};
use crate::fork::ForgetOnFork;
use crate::handshake::{self, Control, Frame};
use crate::sys::{self, Bell, Fd};
use crate::{Channel, Config, Error, ErrorKind, PollerHandle, Result};
use bind::Bound;

/// While every place is taken, newcomers wait in the kernel's queue. After this long an
/// unauthenticated handshake loses its place to one of them, or else the newcomer is told to
/// try again.
const PATIENCE: Duration = Duration::from_millis(500);

/// How soon to try again after running out of descriptors or memory.
const RETRY: Duration = Duration::from_millis(50);

const NO_DESCRIPTORS: &str = "the server has too many open files: raise its `ulimit -n`";

/// Listens for connections, and runs their handshakes in the background.
///
/// ```
/// use sparsewire_transport::{Config, Listener, connect};
///
/// let config = Config::default();
/// let listener = Listener::bind("127.0.0.1:0", &config)?;
/// connect(listener.local_addr(), &config)?.send(b"hello")?;
/// assert_eq!(&*listener.accept(config.get_timeout())?.recv()?, b"hello");
/// # Ok::<(), sparsewire_transport::Error>(())
/// ```
pub struct Listener(ForgetOnFork<Running>);

/// Hands new channels to pollers until it is dropped. See [`Listener::serve`].
#[derive(Debug)]
#[must_use = "dropping it stops accepting"]
pub struct Acceptor(Listener);

struct Running {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    addr: String,
    config: Config,
    lobby: Mutex<Lobby>,
    arrived: Condvar,
    /// Wakes the accepting thread.
    bell: Bell,
}

#[derive(Default)]
struct Lobby {
    pending: Slab<Pending>,
    /// Channels that wait for `accept`. They count as pending.
    ready: VecDeque<Channel>,
    pollers: Vec<PollerHandle>,
    is_closed: bool,
}

struct Pending {
    socket: Arc<Fd>,
    since: Instant,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unproven,
    Authenticated,
    Evicted,
}

impl Listener {
    /// Listens at `host:port`, where port 0 picks a free one, or at `unix:PATH`.
    ///
    /// Other users, and an address beyond loopback, need a [token](Config::token) or
    /// [`Config::insecure`]. A socket file that nobody listens on is replaced, and the file is
    /// removed on drop.
    pub fn bind(addr: &str, config: &Config) -> Result<Self> {
        let start = || {
            let bound = Bound::new(addr, config)?;
            let shared = Arc::new(Shared {
                addr: bound.addr.clone(),
                config: config.clone(),
                lobby: Mutex::default(),
                arrived: Condvar::new(),
                bell: Bell::new()?,
            });
            let theirs = shared.clone();
            let thread = spawn("sw-accept", move || theirs.run(&bound))?;
            Ok(Self(ForgetOnFork::new(Running {
                shared,
                thread: Some(thread),
            })))
        };
        start().map_err(|error: Error| error.context(format_args!("cannot listen on {addr}")))
    }

    /// The address to connect to, with the port that was picked.
    pub fn local_addr(&self) -> &str {
        &self.0.shared.addr
    }

    /// Waits for the next channel. Failed handshakes are logged and never show here.
    pub fn accept(&self, timeout: Duration) -> Result<Channel> {
        let shared = self.shared()?;
        let waited = shared
            .arrived
            .wait_timeout_while(shared.lock(), timeout, |lobby| lobby.ready.is_empty());
        let channel = waited
            .unwrap_or_else(PoisonError::into_inner)
            .0
            .ready
            .pop_front();
        channel.inspect(|_| shared.bell.ring()).ok_or_else(|| {
            let message = format!("nobody connected to {} within {timeout:?}", shared.addr);
            Error::new(ErrorKind::TimedOut, message)
        })
    }

    /// Gives each new channel to the poller that has the fewest, where it shows as
    /// [`Event::Accepted`](crate::Event::Accepted).
    pub fn serve(self, pollers: Vec<PollerHandle>) -> Result<Acceptor> {
        if pollers.is_empty() {
            let message = format!("cannot serve {} without a poller", self.local_addr());
            return Err(Error::new(ErrorKind::Config, message));
        }
        pollers.iter().try_for_each(PollerHandle::check_origin)?;
        let mut lobby = self.shared()?.lock();
        lobby.pollers = pollers;
        while let Some(channel) = lobby.ready.pop_front() {
            lobby.place(channel);
        }
        drop(lobby);
        self.0.shared.bell.ring();
        Ok(Acceptor(self))
    }

    fn shared(&self) -> Result<&Shared> {
        self.0
            .origin()
            .check(format_args!("the listener on {}", self.local_addr()))?;
        Ok(&self.0.shared)
    }
}

impl Acceptor {
    /// The address to connect to.
    pub fn local_addr(&self) -> &str {
        self.0.local_addr()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.local_addr())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut lobby = self.shared.lock();
        lobby.is_closed = true;
        lobby.ready.clear();
        for (_, pending) in &lobby.pending {
            let _ = rustix::net::shutdown(&pending.socket, Shutdown::Both);
        }
        drop(lobby);
        self.shared.bell.ring();
        // It never blocks elsewhere than on the bell, and the address is free once it has ended.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Lobby {
    fn least_loaded(&self) -> Option<&PollerHandle> {
        self.pollers.iter().min_by_key(|poller| poller.load())
    }

    fn place(&mut self, channel: Channel) {
        match self.least_loaded() {
            Some(poller) => poller.claim().deliver(channel),
            None => self.ready.push_back(channel),
        }
    }

    /// Frees a place if that is due. Returns how long to wait, or `None` to refuse the newcomer.
    fn make_room(&mut self) -> Option<Duration> {
        if self
            .pending
            .iter()
            .any(|(_, pending)| pending.stage == Stage::Evicted)
        {
            return Some(RETRY);
        }
        let pending = self.pending.iter_mut().map(|(_, pending)| pending);
        let oldest = pending.min_by_key(|p| (p.stage == Stage::Authenticated, p.since))?;
        match (PATIENCE.checked_sub(oldest.since.elapsed()), oldest.stage) {
            (None, Stage::Unproven) => {
                oldest.stage = Stage::Evicted;
                send_away(&oldest.socket);
                Some(RETRY)
            }
            (left, _) => left,
        }
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Lobby> {
        self.lobby.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(self: Arc<Self>, bound: &Bound) {
        let mut pause = None;
        loop {
            let mut fds = [
                PollFd::new(&self.bell, PollFlags::IN),
                PollFd::new(&bound.socket, PollFlags::IN),
            ];
            let watched = if pause.is_some() { 1 } else { 2 };
            if sys::poll(&mut fds[..watched], pause.take()).is_err() {
                thread::sleep(RETRY);
            }
            self.bell.silence();
            let mut lobby = self.lock();
            if lobby.is_closed {
                return;
            }
            if !fds[1].revents().is_empty() {
                pause = self.admit(&mut lobby, bound);
            }
        }
    }

    /// Deals with one newcomer, or returns how long to leave it waiting.
    fn admit(self: &Arc<Self>, lobby: &mut Lobby, bound: &Bound) -> Option<Duration> {
        let is_full = lobby.pending.len() + lobby.ready.len() >= self.config.max_pending_handshakes;
        if is_full && let Some(pause) = lobby.make_room() {
            return Some(pause);
        }
        let deadline = sys::deadline_after(self.config.get_timeout());
        let refuse = |socket, peer| {
            let mut control = Control::new(Arc::new(socket), peer, deadline);
            let error = handshake::refuse(&mut control, NO_DESCRIPTORS);
            tracing::warn!(peer = control.peer(), %error, "handshake failed");
        };
        bound.restock();
        let accepted = match bound.accept() {
            Ok((socket, peer)) if is_full => {
                send_away(&socket);
                tracing::info!(peer, "too many pending handshakes");
                return None;
            }
            Err(Errno::MFILE | Errno::NFILE) => {
                // Without an error, the newcomer has had its answer.
                Err(bound.turn_away(refuse).err()?)
            }
            accepted => accepted,
        };
        let (socket, peer) = match accepted {
            Ok((socket, peer)) => (Arc::new(socket), peer),
            Err(Errno::AGAIN | Errno::CONNABORTED | Errno::NOTCONN) => return None,
            Err(cause) => {
                tracing::warn!(addr = self.addr, %cause, "cannot accept a connection");
                return Some(RETRY);
            }
        };
        let mut control = Control::new(socket.clone(), peer, deadline);
        let key = lobby.pending.insert(Pending {
            socket,
            since: Instant::now(),
            stage: Stage::Unproven,
        });
        let shared = self.clone();
        let started = spawn("sw-handshake", move || {
            let place = Place {
                shared: &shared,
                key,
            };
            if let Err(error) = place.shake_hands(&mut control) {
                tracing::warn!(peer = control.peer(), %error, "handshake failed");
            }
        });
        started.err().map(|error| {
            tracing::warn!(addr = self.addr, %error, "cannot accept a connection");
            send_away(&lobby.pending.remove(key).socket);
            RETRY
        })
    }
}

/// A pending handshake's place in the lobby, given up even if a backend panics.
struct Place<'a> {
    shared: &'a Shared,
    key: usize,
}

impl Place<'_> {
    fn shake_hands(self, control: &mut Control) -> Result<()> {
        let shared = self.shared;
        let proven = handshake::authenticate(control, &shared.config, Role::Server)?;
        let mut lobby = shared.lock();
        lobby.pending[self.key].stage = Stage::Authenticated;
        let claim = lobby.least_loaded().map(PollerHandle::claim);
        drop(lobby);
        let channel = proven.choose(
            claim
                .as_ref()
                .map_or(&Groups::default(), |claim| claim.groups()),
        )?;
        // Under one lock, so that the connection is always counted exactly once, and dropping the
        // listener cannot cut a channel that has been handed out.
        let mut lobby = shared.lock();
        lobby.pending.remove(self.key);
        std::mem::forget(self);
        shared.bell.ring();
        match claim {
            _ if lobby.is_closed => {}
            Some(claim) => claim.deliver(channel),
            None => lobby.place(channel),
        }
        shared.arrived.notify_one();
        Ok(())
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.shared.lock().pending.remove(self.key);
        self.shared.bell.ring();
    }
}

/// Ends a handshake for which there is no room, and has the client try again.
fn send_away(socket: &Fd) {
    let _ = sys::send(socket.as_fd(), &Frame::Overloaded.encode());
    let _ = rustix::net::shutdown(socket, Shutdown::Both);
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    thread.map_err(|cause| Error::io("cannot start a thread", cause))
}
