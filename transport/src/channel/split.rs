//! A channel as two halves, for two threads.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::lock::Mutex;

use super::state::State;
use super::wait::{Access, Goal, Limit, Waiter};
use super::{Channel, Message};
use crate::Result;
use crate::buffer::Buffer;
use crate::fork::ForgetOnFork;

/// The channel, locked for one attempt at a time and never while its user sleeps.
struct Shared {
    channel: ForgetOnFork<Arc<Mutex<Channel>>>,
    name: Arc<str>,
}

impl Shared {
    /// A child must not even take the lock: a thread that it lacks may hold it.
    fn check_origin(&self) -> Result<()> {
        self.channel.origin().check(&self.name)
    }
}

impl Access for Shared {
    fn with<R>(&mut self, work: impl FnOnce(&mut State) -> R) -> R {
        work(self.channel.lock().state())
    }
}

/// The sending half of a [split](Channel::split) channel.
pub struct Sender {
    shared: Shared,
    waiter: Waiter,
}

/// The receiving half of a [split](Channel::split) channel.
pub struct Receiver {
    shared: Shared,
    waiter: Waiter,
    copy: Buffer,
}

impl Channel {
    /// Splits the channel, so that one thread can send while another receives. It closes when both
    /// halves are dropped, or at [`Sender::close`]. The halves share a lock, and a received message
    /// is copied out from under it, so a whole channel is faster.
    ///
    /// ```
    /// # use sparsewire_transport::*;
    /// # let listener = Listener::bind("127.0.0.1:0", &Config::default())?;
    /// # let channel = connect(listener.local_addr(), &Config::default())?;
    /// # listener.accept(std::time::Duration::from_secs(30))?.send(b"hello")?;
    /// let (sender, mut receiver) = channel.split()?;
    /// let reader = std::thread::spawn(move || receiver.recv().map(|message| message.len()));
    /// assert_eq!(reader.join().unwrap()?, 5);
    /// sender.close()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn split(mut self) -> Result<(Sender, Receiver)> {
        let inner = &mut **self.0;
        inner.state.check_origin()?;
        let [sending, receiving] = inner.waiter.split(&inner.state)?;
        let name = inner.state.name.clone();
        let channel = Arc::new(Mutex::new(self));
        let shared = || Shared {
            channel: ForgetOnFork::new(channel.clone()),
            name: name.clone(),
        };
        let sender = Sender {
            shared: shared(),
            waiter: sending,
        };
        Ok((
            sender,
            Receiver {
                shared: shared(),
                waiter: receiving,
                copy: Buffer::default(),
            },
        ))
    }
}

impl Sender {
    /// As [`Channel::send`], except that incoming messages are left to the [`Receiver`].
    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.shared.check_origin()?;
        self.waiter.send(&mut self.shared, bytes)
    }

    /// As [`Channel::post`]. Only this half's later calls move the backlog.
    pub fn post(&mut self, parts: &[&[u8]]) -> Result<()> {
        self.shared.check_origin()?;
        self.shared
            .with(|state| state.post(parts, state.max_record_bytes))
    }

    /// As [`Channel::flush`].
    pub fn flush(&mut self) -> Result<()> {
        self.shared.check_origin()?;
        self.waiter
            .flush(&mut self.shared, &mut self.waiter.limit())
    }

    /// As [`Channel::close`]. It closes both directions, and wakes the [`Receiver`].
    pub fn close(mut self) -> Result<()> {
        self.shared.check_origin()?;
        self.waiter.close(&mut self.shared)
    }
}

impl Receiver {
    /// As [`Channel::recv`].
    pub fn recv(&mut self) -> Result<Message<'_>> {
        self.recv_timeout(Some(self.waiter.timeout))
    }

    /// As [`Channel::recv_timeout`].
    pub fn recv_timeout(&mut self, timeout: Option<Duration>) -> Result<Message<'_>> {
        self.shared.check_origin()?;
        let take = |state: &mut State| state.take_with(State::next, &mut self.copy);
        let limit = &mut Limit::new(timeout);
        let range = self
            .waiter
            .block_on(&mut self.shared, Goal::Message, limit, take)?;
        Ok(Message::private(&self.copy.bytes()[range]))
    }

    /// As [`Channel::try_recv`].
    pub fn try_recv(&mut self) -> Result<Option<Message<'_>>> {
        self.shared.check_origin()?;
        let range = self
            .shared
            .with(|state| state.take_with(State::next_or_check, &mut self.copy))?;
        Ok(range.map(|range| Message::private(&self.copy.bytes()[range])))
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sender({})", self.shared.name)
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Receiver({})", self.shared.name)
    }
}
