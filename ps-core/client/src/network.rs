//! What a client needs of the world: connections, the time, and random numbers.
//!
//! [`Client::connect`](crate::Client::connect) takes these from the transport and the system.
//! [`Client::connect_over`](crate::Client::connect_over) takes them from any [`Network`], such as a
//! simulated one.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::task::Waker;
use std::time::{Duration, Instant};

use sparsewire_protocol::ServerId;
use sparsewire_transport::{Channel, RegisteredBuffer};

use crate::Result;

/// Names one connection to a server, from its dial to its end. A client never uses a name again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionId {
    /// Whom it is for: a server of a list, a shard of a cluster, or the one after the last shard, which stands
    /// for any server that tells of the map.
    pub server: ServerId,
    /// Rises with each of the client's dials for it.
    pub number: u64,
}

/// What a connection can do.
#[derive(Clone, Debug, Default)]
pub struct Abilities {
    /// The name of its transport.
    pub transport: String,
    /// Whether both ends share memory. It then passes descriptors, and cannot fail in silence.
    pub shares_memory: bool,
    /// The longest message that it passes with no extra copy, if longer ones take one.
    pub in_place_bytes: Option<usize>,
}

/// What [`Network::poll`] found.
#[derive(Debug)]
pub enum Event {
    /// A dial has ended.
    Dialed(ConnectionId, Result<Abilities>),
    /// There is a message or an error to [receive](Network::receive), for as long as that is so.
    Readable(ConnectionId),
    /// The connection's backlog has become empty.
    Drained(ConnectionId),
}

/// One client's connections. Only [`poll`](Self::poll) waits.
///
/// An error of the kind [`Closed`](crate::ErrorKind::Closed) says that the server has shut down, and
/// one of the kind [`LimitExceeded`](crate::ErrorKind::LimitExceeded) that a message is too large. After
/// any other, the connection is broken.
pub trait Network: Send {
    /// The time.
    fn now(&self) -> Instant;

    /// A number that no other client draws.
    fn random(&mut self) -> Result<u64>;

    /// Ends a [`poll`](Self::poll) from another thread.
    fn waker(&self) -> Waker;

    /// Starts to connect. Unless it is closed first, that ends in [`Event::Dialed`].
    fn dial(&mut self, id: ConnectionId, address: &str);

    /// Ends a connection or a dial, of which no event tells from now on.
    fn close(&mut self, id: ConnectionId);

    /// Sends a frame, and after it any `attached` bytes from where they are. What does not go at once
    /// is the connection's backlog.
    fn send(
        &mut self,
        id: ConnectionId,
        frame: &[u8],
        attached: Option<(&RegisteredBuffer, Range<usize>)>,
    ) -> Result<()>;

    /// The bytes that wait to be sent.
    fn backlog_bytes(&mut self, id: ConnectionId) -> usize;

    /// Adds what has happened to `events`, waiting up to `timeout` for the first.
    fn poll(&mut self, events: &mut Vec<Event>, timeout: Duration) -> Result<()>;

    /// Shows `read` the next message, aligned to 8 bytes. Returns whether there was one.
    fn receive(&mut self, id: ConnectionId, read: &mut dyn FnMut(&[u8])) -> Result<bool>;

    /// Takes the descriptors that came with the last message.
    fn take_descriptors(&mut self, id: ConnectionId, count: usize) -> Vec<OwnedFd>;

    /// The connection's channel, if it has one, for the use of registered memory.
    fn channel(&mut self, _id: ConnectionId) -> Option<&mut Channel> {
        None
    }
}
