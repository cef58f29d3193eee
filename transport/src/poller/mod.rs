//! One thread's wait for many channels.

mod handle;
mod turn;

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Token};
use slab::Slab;

pub use handle::PollerHandle;
use handle::Shared;

use crate::backend::Group;
use crate::channel::Mode;
use crate::fork::{CloseOnFork, ForgetOnFork};
use crate::spin::Spinner;
use crate::{Channel, Config, Error, Result};

/// Names a channel within its poller. It never matches a later channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChannelId {
    index: usize,
    serial: u64,
}

impl ChannelId {
    /// A small number for indexing your own tables. It is reused once the channel is removed.
    #[inline]
    pub fn index(self) -> usize {
        self.index
    }
}

/// What [`Poller::poll`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// An [`Acceptor`](crate::Acceptor) added this channel.
    Accepted(ChannelId),
    /// [`Channel::try_recv`] has something to do: a message, part of one, or an error. It is
    /// reported for as long as that is so; after an error, until the channel is removed.
    Readable(ChannelId),
    /// The channel's backlog has become empty.
    Drained(ChannelId),
}

/// Owns many channels, moves their backlogs, and waits for any of them.
///
/// ```
/// use sparsewire_transport::{Config, Event, Listener, Poller, connect};
///
/// let config = Config::default();
/// let mut poller = Poller::new(&config)?;
/// let acceptor = Listener::bind("127.0.0.1:0", &config)?.serve(vec![poller.handle()])?;
/// connect(acceptor.local_addr(), &config)?.send(b"hello")?;
///
/// let mut events = Vec::new();
/// loop {
///     poller.poll(&mut events, config.get_timeout())?;
///     if let Some(&Event::Readable(id)) = events.last() {
///         let channel = poller.channel(id).unwrap();
///         assert_eq!(&*channel.try_recv()?.unwrap(), b"hello");
///         break;
///     }
/// }
/// # Ok::<(), sparsewire_transport::Error>(())
/// ```
pub struct Poller {
    inner: ForgetOnFork<Inner>,
    handle: PollerHandle,
}

struct Inner {
    entries: Slab<Entry>,
    /// The channels that each turn looks at. The rest are parked: armed, and left to `epoll`.
    hot: Vec<usize>,
    /// How many of the hot ones are sockets.
    hot_sockets: usize,
    /// How many parked channels only `epoll` can report, because they have no notifier.
    parked_descriptors: usize,
    /// Each group, with the number of channels here that are in it.
    groups: Vec<(Arc<dyn Group>, usize)>,
    epoll: CloseOnFork<mio::Poll>,
    ready: mio::Events,
    shared: Arc<Shared>,
    /// Traded with the mailbox's list, so that neither is allocated again.
    notified: Vec<ChannelId>,
    spinner: Spinner,
    next_serial: u64,
    /// The hot channels' count of records, when last added up.
    progress: u64,
    looked_at: Instant,
    swept_at: Instant,
    maintained_at: Instant,
    /// Whether a parked channel's link may need to be checked.
    needs_check: bool,
    checked_at: Instant,
}

struct Entry {
    channel: Channel,
    id: ChannelId,
    is_hot: bool,
    is_paused: bool,
    /// Whether it has been used since the last sweep.
    is_active: bool,
    /// When it was armed, if that was only provisional and it must stay hot a little longer.
    armed_at: Option<Instant>,
}

/// What an `epoll` token stands for, in its low two bits. The rest is a channel's index.
const LINK: usize = 0;
const CONTROL: usize = 1;
const OTHER: usize = 2;

impl Poller {
    /// A poller with no channels, which waits as [`Config::spin`] says.
    pub fn new(config: &Config) -> Result<Self> {
        let epoll = CloseOnFork::create(mio::Poll::new)
            .map_err(|cause| Error::io("cannot create a poller", cause))?;
        let shared = Arc::new(Shared::new()?);
        let handle = PollerHandle(Arc::new(ForgetOnFork::new(shared.clone())));
        let now = Instant::now();
        let inner = Inner {
            entries: Slab::new(),
            hot: Vec::new(),
            hot_sockets: 0,
            parked_descriptors: 0,
            groups: Vec::new(),
            epoll,
            ready: mio::Events::with_capacity(1024),
            shared,
            notified: Vec::new(),
            spinner: Spinner::new(config.get_spin()),
            next_serial: 0,
            progress: 0,
            looked_at: now,
            swept_at: now,
            maintained_at: now,
            needs_check: false,
            checked_at: now,
        };
        inner.watch(Some(inner.shared.bell.as_fd()), OTHER, Interest::READABLE)?;
        Ok(Self {
            inner: ForgetOnFork::new(inner),
            handle,
        })
    }

    /// A handle for other threads.
    pub fn handle(&self) -> PollerHandle {
        self.handle.clone()
    }

    /// Takes over a channel.
    pub fn insert(&mut self, channel: Channel) -> Result<ChannelId> {
        self.handle.check_origin()?;
        channel.check_origin()?;
        self.inner.insert(channel)
    }

    /// Gives a channel back, to be used alone, put in another poller, or dropped.
    pub fn remove(&mut self, id: ChannelId) -> Option<Channel> {
        self.channel(id)?;
        Some(self.inner.remove(id.index))
    }

    /// Lends a channel, unless it has been removed. Do not swap it for another.
    #[inline]
    pub fn channel(&mut self, id: ChannelId) -> Option<&mut Channel> {
        self.entry(id).map(|entry| &mut entry.channel)
    }

    /// Stops reporting the channel's messages, so that its peer feels back-pressure. Its backlog
    /// still moves, and it is still [`Event::Readable`] once the peer has closed or died.
    pub fn pause(&mut self, id: ChannelId) {
        self.entry(id)
            .into_iter()
            .for_each(|entry| entry.is_paused = true);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self, id: ChannelId) {
        self.entry(id)
            .into_iter()
            .for_each(|entry| entry.is_paused = false);
    }

    /// The number of channels.
    pub fn len(&self) -> usize {
        self.inner.entries.len()
    }

    /// Whether there are no channels.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Replaces the contents of `events` with what has happened, waiting up to `timeout` for an
    /// event or a [wake](PollerHandle::wake). A zero time-out makes one cheap pass.
    #[inline]
    pub fn poll(&mut self, events: &mut Vec<Event>, timeout: Duration) -> Result<()> {
        events.clear();
        self.inner.origin().check("this poller")?;
        self.inner.poll(events, timeout)
    }

    /// Whatever the caller does to the channel, the next turn sees it.
    #[inline]
    fn entry(&mut self, id: ChannelId) -> Option<&mut Entry> {
        if self.inner.entries.get(id.index)?.id != id {
            return None;
        }
        // An inherited channel is still lent, so that using it gives a clear error.
        if !self.inner.origin().is_inherited() {
            self.inner.heat(id.index);
        }
        self.inner.entries.get_mut(id.index)
    }
}

impl fmt::Debug for Poller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Poller({} channels)", self.len())
    }
}

impl Inner {
    fn watch(&self, fd: Option<BorrowedFd<'_>>, token: usize, interest: Interest) -> Result<()> {
        let Some(fd) = fd else { return Ok(()) };
        let watched =
            self.epoll
                .registry()
                .register(&mut SourceFd(&fd.as_raw_fd()), Token(token), interest);
        watched.map_err(|cause| Error::io("cannot watch a descriptor", cause))
    }

    fn unwatch(&self, fd: Option<BorrowedFd<'_>>) {
        if let Some(fd) = fd {
            // It fails only for a descriptor that `watch` had failed on.
            let _ = self
                .epoll
                .registry()
                .deregister(&mut SourceFd(&fd.as_raw_fd()));
        }
    }

    fn insert(&mut self, mut channel: Channel) -> Result<ChannelId> {
        let id = ChannelId {
            index: self.entries.vacant_key(),
            serial: self.next_serial,
        };
        self.next_serial += 1;
        let state = channel.state();
        let interest = match state.mode {
            Mode::Socket => Interest::READABLE | Interest::WRITABLE,
            Mode::Doorbell | Mode::Notified => Interest::READABLE,
        };
        let watched = self
            .watch(state.link_descriptor(), id.index << 2 | LINK, interest)
            .and_then(|()| {
                self.watch(
                    state.control_descriptor(),
                    id.index << 2 | CONTROL,
                    Interest::READABLE,
                )
            })
            .and_then(|()| {
                state
                    .group
                    .as_ref()
                    .map_or(Ok(()), |group| self.join(group))
            });
        if let Err(error) = watched {
            self.unwatch(state.link_descriptor());
            self.unwatch(state.control_descriptor());
            return Err(error.context(format_args!(
                "cannot poll the channel to {}",
                channel.peer()
            )));
        }
        state.notifier.set_waker(0, Some(self.shared.waker(id)));
        (state.is_polled, state.maybe_readable) = (true, true);
        self.parked_descriptors += usize::from(state.mode != Mode::Notified);
        self.entries.insert(Entry {
            channel,
            id,
            is_hot: false,
            is_paused: false,
            is_active: false,
            armed_at: None,
        });
        self.shared.load.fetch_add(1, Ordering::Relaxed);
        self.heat(id.index);
        Ok(id)
    }

    fn join(&mut self, group: &Arc<dyn Group>) -> Result<()> {
        match self
            .groups
            .iter_mut()
            .find(|(known, _)| Arc::ptr_eq(known, group))
        {
            Some((_, members)) => *members += 1,
            None => {
                self.watch(Some(group.descriptor()), OTHER, Interest::READABLE)?;
                self.groups.push((group.clone(), 1));
            }
        }
        Ok(())
    }

    fn leave(&mut self, group: &Arc<dyn Group>) {
        if let Some(at) = self
            .groups
            .iter()
            .position(|(known, _)| Arc::ptr_eq(known, group))
        {
            self.groups[at].1 -= 1;
            if self.groups[at].1 == 0 {
                self.unwatch(Some(group.descriptor()));
                self.groups.swap_remove(at);
            }
        }
    }

    fn remove(&mut self, index: usize) -> Channel {
        if let Some(at) = self.hot.iter().position(|&hot| hot == index) {
            self.cool(at);
        }
        let mut channel = self.entries.remove(index).channel;
        self.parked_descriptors -= usize::from(channel.state().mode != Mode::Notified);
        if channel.check_origin().is_ok() {
            let state = channel.state();
            self.unwatch(state.link_descriptor());
            self.unwatch(state.control_descriptor());
            state.group.iter().for_each(|group| self.leave(group));
            state.notifier.set_waker(0, None);
            state.is_polled = false;
            self.shared.load.fetch_sub(1, Ordering::Relaxed);
        }
        channel
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let mut mailbox = self.shared.mailbox.lock();
        mailbox.is_closed = true;
        let undelivered = std::mem::take(&mut mailbox.accepted);
        // Dropping a link may notify another, which takes this lock.
        drop(mailbox);
        drop(undelivered);
    }
}
