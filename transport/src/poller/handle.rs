//! The side of a poller that other threads use.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};
use std::task::{Wake, Waker};

use crate::lock::Mutex;

use super::ChannelId;
use crate::backend::Groups;
use crate::fork::{ForgetOnFork, Origin};
use crate::sys::Bell;
use crate::{Channel, Config, Result};

/// Someone called [`PollerHandle::wake`].
pub(super) const WOKEN: u8 = 1;
/// The mailbox has something in it.
pub(super) const MAIL: u8 = 2;
const ASLEEP: u8 = 4;

pub(super) struct Shared {
    /// One word, so that a signal and the decision to sleep cannot pass each other.
    signals: AtomicU8,
    pub bell: Bell,
    pub mailbox: Mutex<Mailbox>,
    /// Channels held, and channels on their way.
    pub load: AtomicUsize,
    groups: Groups,
}

#[derive(Default)]
pub(super) struct Mailbox {
    pub accepted: Vec<Channel>,
    pub notified: Vec<ChannelId>,
    pub is_closed: bool,
}

impl Shared {
    pub fn new() -> Result<Self> {
        Ok(Self {
            signals: AtomicU8::new(0),
            bell: Bell::new()?,
            mailbox: Mutex::default(),
            load: AtomicUsize::new(0),
            groups: Groups::default(),
        })
    }

    fn signal(&self, signal: u8) {
        if self.signals.fetch_or(signal, Ordering::AcqRel) == ASLEEP {
            self.bell.ring();
        }
    }

    #[inline]
    pub fn take_signals(&self) -> u8 {
        match self.signals.load(Ordering::Relaxed) {
            0 => 0,
            _ => self.signals.swap(0, Ordering::AcqRel),
        }
    }

    /// Fails if there is a signal to take.
    pub fn try_fall_asleep(&self) -> bool {
        self.signals
            .compare_exchange(0, ASLEEP, Ordering::AcqRel, Ordering::Relaxed)
            .is_ok()
    }

    pub fn wake_up(&self) {
        self.signals.fetch_and(!ASLEEP, Ordering::Relaxed);
    }

    /// What a link's notifier calls to have its channel looked at.
    pub fn waker(self: &Arc<Self>, id: ChannelId) -> Waker {
        struct Notify(Arc<Shared>, ChannelId);

        impl Wake for Notify {
            fn wake(self: Arc<Self>) {
                self.wake_by_ref();
            }

            fn wake_by_ref(self: &Arc<Self>) {
                self.0.mailbox.lock().notified.push(self.1);
                self.0.signal(MAIL);
            }
        }

        Arc::new(Notify(self.clone(), id)).into()
    }
}

/// Reaches a [`Poller`](super::Poller) from any thread.
#[derive(Clone)]
pub struct PollerHandle(pub(super) Arc<ForgetOnFork<Arc<Shared>>>);

impl PollerHandle {
    /// Makes the current or the next [`poll`](super::Poller::poll) return promptly. It makes a system
    /// call only if the poller is asleep.
    pub fn wake(&self) {
        if !self.origin().is_inherited() {
            self.0.signal(WOKEN);
        }
    }

    /// Like [`connect`](crate::connect), for a channel that is to be
    /// [inserted](super::Poller::insert) in this poller and share its completion queues.
    pub fn connect(&self, addr: &str, config: &Config) -> Result<Channel> {
        self.check_origin()?;
        crate::socket::connect_in(addr, config, &self.0.groups)
    }

    fn origin(&self) -> Origin {
        self.0.origin()
    }

    #[inline]
    pub(crate) fn check_origin(&self) -> Result<()> {
        self.origin().check("this poller")
    }

    /// Orders pollers by how well they could take one more channel.
    pub(crate) fn load(&self) -> (bool, usize) {
        (
            self.0.mailbox.lock().is_closed,
            self.0.load.load(Ordering::Relaxed),
        )
    }

    pub(crate) fn claim(&self) -> Claim {
        self.0.load.fetch_add(1, Ordering::Relaxed);
        Claim(Arc::clone(&**self.0))
    }
}

impl fmt::Debug for PollerHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PollerHandle").finish_non_exhaustive()
    }
}

/// Counts a channel that is still being made towards its poller's load.
pub(crate) struct Claim(Arc<Shared>);

impl Claim {
    pub fn groups(&self) -> &Groups {
        &self.0.groups
    }

    pub fn deliver(self, channel: Channel) {
        let mut mailbox = self.0.mailbox.lock();
        if !mailbox.is_closed {
            self.0.load.fetch_add(1, Ordering::Relaxed);
            mailbox.accepted.push(channel);
            self.0.signal(MAIL);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.load.fetch_sub(1, Ordering::Relaxed);
    }
}
