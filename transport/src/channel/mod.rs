//! A reliable, ordered stream of messages to one peer, over any backend.

mod direct;
mod incoming;
mod loan;
mod outgoing;
mod queue;
mod split;
mod state;
mod wait;

use std::any::Any;
use std::fmt;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

pub use loan::{Message, Reservation};
pub use split::{Receiver, Sender};
pub(crate) use state::{Mode, State};
pub(crate) use wait::NAP;
use wait::{Goal, Limit, Waiter};

use crate::backend::Link;
use crate::buffer::Buffer;
use crate::fork::ForgetOnFork;
use crate::handshake::{Established, Skipped};
use crate::{Config, Result};

/// One end of a connection: messages arrive whole, once, and in order.
///
/// [`send`](Self::send), [`reserve`](Self::reserve), [`recv`](Self::recv), [`flush`](Self::flush)
/// and [`close`](Self::close) wait, for at most the [configured time](Config::timeout).
/// [`post`](Self::post) and [`try_recv`](Self::try_recv) never do, and suit a
/// [`Poller`](crate::Poller). A time-out leaves the channel usable.
///
/// Dropping never blocks. The peer sees a clean close if nothing was left to send, and otherwise a
/// death.
///
/// ```
/// use sparsewire_transport::{Config, ErrorKind, Listener, connect};
///
/// let config = Config::default();
/// let listener = Listener::bind("127.0.0.1:0", &config)?;
/// let mut client = connect(listener.local_addr(), &config)?;
/// let mut server = listener.accept(config.get_timeout())?;
///
/// let mut room = client.reserve(4)?;
/// room.copy_from_slice(b"ping");
/// room.commit()?;
/// client.close()?;
///
/// assert_eq!(&*server.recv()?, b"ping");
/// assert_eq!(server.recv().unwrap_err().kind(), ErrorKind::Closed);
/// # Ok::<(), sparsewire_transport::Error>(())
/// ```
pub struct Channel(ForgetOnFork<Box<Inner>>);

struct Inner {
    state: State,
    waiter: Waiter,
    transport: &'static str,
    peer: String,
    skipped: Vec<Skipped>,
    is_guest: bool,
}

impl Channel {
    pub(crate) fn new(
        made: Established,
        transport: &'static str,
        peer: String,
        skipped: Vec<Skipped>,
        config: &Config,
    ) -> Self {
        let is_guest = made.is_guest;
        let state = State::new(made, format!("{transport} channel to {peer}").into());
        let waiter = Waiter::new(config);
        Self(ForgetOnFork::new(Box::new(Inner {
            state,
            waiter,
            transport,
            peer,
            skipped,
            is_guest,
        })))
    }

    /// Sends a message, after any backlog, and waits until the transport has taken all of it.
    ///
    /// While it waits it takes incoming messages into private memory, up to
    /// [`max_message_bytes`](Config::max_message_bytes) of them, so two peers that both send do not
    /// deadlock. A message whose send timed out arrives whole or not at all.
    #[inline]
    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let inner = &mut **self.0;
        inner.waiter.send(&mut inner.state, bytes)
    }

    /// Waits for room to write a message of `len` bytes in place. One too large for the ring is
    /// written in private memory instead.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<Reservation<'_>> {
        let inner = &mut **self.0;
        Reservation::wait(&mut inner.state, &mut inner.waiter, len)
    }

    /// Sends `parts` as one message without waiting. What does not fit now is copied to the backlog,
    /// which a poller or later calls move on. Bounding [that](Self::backlog_bytes) is up to you.
    #[inline]
    pub fn post(&mut self, parts: &[&[u8]]) -> Result<()> {
        let state = self.state();
        state.post(parts, state.max_record_bytes)
    }

    /// Like [`post`](Self::post), for a peer that will copy the message anyway, as
    /// [`try_serve`](Self::try_serve) does. Over shared memory a long one then goes in fragments, so
    /// that the two sides' copies overlap.
    #[inline]
    pub fn post_pipelined(&mut self, parts: &[&[u8]]) -> Result<()> {
        let state = self.state();
        state.post(parts, state.fragment_bytes)
    }

    /// Like [`post`](Self::post), but `fill` writes the message, in the ring if it fits there. Its
    /// buffer is 8-byte aligned and holds old bytes.
    #[inline]
    pub fn post_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        self.state().post_with(len, fill)
    }

    /// The longest message that needs no copy in private memory, on its way out or in.
    pub fn in_place_bytes(&self) -> usize {
        self.0.state.max_record_bytes
    }

    /// About how many posted bytes are still waiting. It is zero only if none are.
    #[inline]
    pub fn backlog_bytes(&self) -> usize {
        self.0.state.backlog_bytes()
    }

    /// Waits until the backlog is empty.
    pub fn flush(&mut self) -> Result<()> {
        let inner = &mut **self.0;
        inner
            .waiter
            .flush(&mut inner.state, &mut inner.waiter.limit())
    }

    /// Waits for the next message. Those that arrived before a close or a death come before the error.
    #[inline]
    pub fn recv(&mut self) -> Result<Message<'_>> {
        self.recv_timeout(Some(self.0.waiter.timeout))
    }

    /// Like [`recv`](Self::recv), with its own time-out. With `None` only a message or the
    /// connection's end stops the wait.
    #[inline]
    pub fn recv_timeout(&mut self, timeout: Option<Duration>) -> Result<Message<'_>> {
        let inner = &mut **self.0;
        Message::wait(&mut inner.state, &mut inner.waiter, Limit::new(timeout))
    }

    /// The next message, if it is all here. It also moves the backlog and joins fragments. In a
    /// poller, it sees what the last [`poll`](crate::Poller::poll) found, and perhaps more.
    #[inline]
    pub fn try_recv(&mut self) -> Result<Option<Message<'_>>> {
        Message::try_next(self.state())
    }

    /// Like [`try_recv`](Self::try_recv), but calls `serve` with the message in private memory, where
    /// the peer cannot change it, and with the channel, to reply on. The message is 8-byte aligned,
    /// and is copied once, whether or not it came in fragments.
    #[inline]
    pub fn try_serve<R>(&mut self, serve: impl FnOnce(&[u8], &mut Self) -> R) -> Result<Option<R>> {
        let (state, mut copy) = (self.state(), Buffer::default());
        state.check_origin()?;
        // A failure to send shows as the end of the messages.
        let _ = state.push();
        let Some(range) = state.take_with(State::next_or_check, &mut copy)? else {
            return Ok(None);
        };
        let result = serve(&copy.bytes()[range], self);
        self.state().inbox.adopt_memory(copy);
        Ok(Some(result))
    }

    /// Waits until everything sent is sure to reach the peer, and says goodbye. Unread messages are
    /// discarded. It fails if messages were left in the backlog.
    pub fn close(mut self) -> Result<()> {
        let inner = &mut **self.0;
        inner.waiter.close(&mut inner.state)
    }

    /// Ends the channel without a goodbye, so that the peer sees a broken connection.
    pub fn abort(mut self) {
        self.state().is_aborted = true;
    }

    /// The private memory that it holds for messages, in use or kept for later ones.
    #[inline]
    pub fn private_bytes(&self) -> usize {
        self.0.state.inbox.capacity() + self.0.state.backlog.capacity()
    }

    /// Whether it has received a part of a message, and not the rest.
    #[inline]
    pub fn is_mid_message(&self) -> bool {
        self.0.state.inbox.unfinished().is_some()
    }

    /// Frees the private memory that earlier messages took, which is otherwise kept for later ones.
    pub fn trim(&mut self) {
        let state = self.state();
        state.inbox.trim();
        state.backlog.trim();
    }

    /// Changes the time-out of this channel's blocking calls.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.0.waiter.timeout = timeout;
    }

    /// The transport that was chosen, such as `"shm"`.
    pub fn transport(&self) -> &str {
        self.0.transport
    }

    /// The peer's address.
    pub fn peer(&self) -> &str {
        &self.0.peer
    }

    /// Whether the client has proved only the listener's [second token](Config::guest_token).
    #[inline]
    pub fn is_guest(&self) -> bool {
        self.0.is_guest
    }

    /// The transports that were tried first, each with the reason it was passed over.
    pub fn skipped(&self) -> &[Skipped] {
        &self.0.skipped
    }

    /// The size of the largest message: the smaller of the two sides' limits.
    pub fn max_message_bytes(&self) -> usize {
        self.0.state.max_message_bytes
    }

    /// The size of the largest message that travels in one piece, and so can be written and read in
    /// place.
    pub fn max_in_place_bytes(&self) -> usize {
        self.0.state.max_record_bytes.min(self.max_message_bytes())
    }

    /// Whether this transport passes descriptors.
    pub fn can_pass_fds(&self) -> bool {
        !self.0.origin().is_inherited() && self.0.state.link.can_pass_fds()
    }

    /// Passes up to 200 descriptors, which the peer can take before it sees any later message. It
    /// fails, and leaves the channel usable, if too many are still untaken.
    pub fn post_fds(&mut self, fds: &[BorrowedFd<'_>]) -> Result<()> {
        let state = self.state();
        state.admit(0)?;
        state
            .link
            .send_fds(fds)
            .map_err(|error| state.named(&error))
    }

    /// Takes the next `count` descriptors, or fails if the peer has not passed so many. Until they
    /// are asked for they stay in the kernel, and count against the sender's limit.
    pub fn take_fds(&mut self, count: usize) -> Result<Vec<OwnedFd>> {
        let state = self.state();
        state.check_origin()?;
        state
            .link
            .take_fds(count)
            .map_err(|error| state.named(&error))
    }

    /// The link, if it is an `L`: the way to abilities that only its backend has. Records must be
    /// left to the channel.
    pub fn link_mut<L: Link>(&mut self) -> Option<&mut L> {
        self.check_origin().ok()?;
        (&mut *self.state().link as &mut dyn Any).downcast_mut()
    }

    /// Waits, as for room, until `attempt` gives a value. Its error ends the connection.
    pub(crate) fn wait_for_link<T>(
        &mut self,
        mut attempt: impl FnMut(&mut dyn Link) -> Result<Option<T>>,
    ) -> Result<T> {
        self.check_origin()?;
        let Inner { state, waiter, .. } = &mut **self.0;
        waiter.block_on(state, Goal::Room, &mut waiter.limit(), |state| {
            state.push()?;
            match attempt(&mut *state.link).map_err(|error| state.send_failed(error))? {
                None if state.is_ending() => Err(state.send_error()),
                value => Ok(value),
            }
        })
    }

    pub(crate) fn check_origin(&self) -> Result<()> {
        self.0.state.check_origin()
    }

    #[inline]
    pub(crate) fn state(&mut self) -> &mut State {
        &mut self.0.state
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Channel({})", self.0.state.name)
    }
}
