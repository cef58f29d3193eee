//! What a transport implements.
//!
//! A [`Backend`] sets up a [`Link`] over the authenticated control socket. A link moves *records*:
//! at most [`max_record_bytes`](Link::max_record_bytes) bytes and a tag, reliably and in order,
//! without ever blocking. Everything else is the [`Channel`](crate::Channel)'s work: fragments and
//! joining, the backlog, deadlines, spinning and sleeping, watching the control socket, telling a
//! close from a death, and naming the peer in errors. In a forked child a link is neither called
//! nor dropped.
//!
//! Links that share a completion queue keep it in a [`Group`].

mod notifier;
mod setup;

use std::any::Any;
use std::os::fd::{BorrowedFd, OwnedFd};

pub use notifier::Notifier;
pub(crate) use setup::Groups;
pub use setup::{Role, Setup, SetupError};

use crate::{Error, ErrorKind, Result};

/// Tags are below this, so they fit in three bits.
pub const TAG_LIMIT: u8 = 8;

/// A way to move bytes between two processes. Add one with
/// [`Config::register`](crate::Config::register).
pub trait Backend: Send + Sync + 'static {
    /// The name in transport lists: up to 32 lower-case ASCII letters, digits and hyphens.
    fn name(&self) -> &'static str;

    /// Sets up one link. Both sides run this at the same time, off the poller's thread, and talk
    /// through `setup`. It may block until [`Setup::deadline`].
    ///
    /// The link is used only if both sides return one. Either may decline at any step: the other's
    /// [`Setup::recv`] then fails, and the handshake goes on to the next transport.
    fn establish(&self, setup: &mut Setup<'_>) -> Result<Box<dyn Link>, SetupError>;
}

/// A received record, borrowed where it landed.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// The tag that the sender committed it with.
    pub tag: u8,
    /// The payload, 8-byte aligned even when empty.
    pub bytes: &'a [u8],
}

/// How a link's owner learns that it has something to do.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Readiness<'a> {
    /// The link's [`Group`], or a thread of the backend, calls its [`Notifier`].
    Notified,
    /// [`Link::peek`] looks at memory, so it can be spun on. After [`Link::arm`] the peer makes
    /// this descriptor readable.
    Doorbell(BorrowedFd<'a>),
    /// The data passes through this descriptor: it is readable when there is some, and writable
    /// when there is room.
    Socket(BorrowedFd<'a>),
}

/// What a link's owner is about to sleep for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interest {
    /// A record to receive.
    pub data: bool,
    /// Room to send, or the end of a [`Link::flush`].
    pub room: bool,
}

/// How far [`Link::arm`] can be relied on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Armed {
    /// Whatever the next look misses will wake the sleeper.
    Surely,
    /// A record that is in flight right now may arrive silently, so the sleeper looks once more
    /// after a millisecond. Later ones will wake it.
    Provisionally,
}

/// One side of a connection, as a backend provides it. No method blocks, and neither does dropping.
///
/// An error from sending or receiving is final for that direction. A failure that arrives by itself,
/// such as a failed completion, is kept, announced like data, and returned by the next call;
/// [`peek`](Self::peek) first yields the records that came before it.
pub trait Link: Any + Send {
    /// The size of the largest record: constant, at least 64, and one that the peer accepts.
    fn max_record_bytes(&self) -> usize;

    /// The size of the fragments that a message is cut into: constant, and from 64 to
    /// [`max_record_bytes`](Self::max_record_bytes). The smaller they are, the sooner the peer can
    /// copy one out while the next is written.
    fn fragment_bytes(&self) -> usize {
        self.max_record_bytes()
    }

    /// How to wait for this link. The answer never changes.
    fn readiness(&self) -> Readiness<'_>;

    /// Lends exactly `len` bytes, 8-byte aligned, for the next record, or `None` while there is no
    /// room. After `None`, room is announced like data. A reservation that is not committed is
    /// forgotten by the next one.
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>>;

    /// Sends the `len` bytes just reserved, with a tag below [`TAG_LIMIT`]. The link may hold the
    /// record back until [`flush`](Self::flush).
    fn commit(&mut self, len: usize, tag: u8) -> Result<()>;

    /// Sends `parts`, `len` bytes in all, as one record, or returns `false` while there is no room.
    /// Override it to gather without a copy.
    #[inline]
    fn write(&mut self, parts: &[&[u8]], len: usize, tag: u8) -> Result<bool> {
        let Some(buffer) = self.reserve(len)? else {
            return Ok(false);
        };
        crate::buffer::gather(buffer, parts);
        self.commit(len, tag)?;
        Ok(true)
    }

    /// Starts every committed record on its way. It is called after each batch of commits. `false`
    /// means that some need a further call, and that the time for it is announced like room.
    fn flush(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Whether everything flushed would reach the peer even if the link were dropped now.
    /// [`Channel::close`](crate::Channel::close) asks every millisecond until it is so.
    fn is_delivered(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Says that the link is about to be dropped after a clean goodbye, so that what is not yet
    /// [delivered](Self::is_delivered) is still wanted.
    fn linger(&mut self) {}

    /// Whether the link could now fail without waking its owner, who then calls
    /// [`check`](Self::check) about twice a second. Only a call on the link can make it so.
    fn needs_check(&self) -> bool {
        false
    }

    /// Looks for a failure that nothing announces.
    fn check(&mut self) -> Result<()> {
        Ok(())
    }

    /// The oldest record not yet released, the same one until then. This is what waiting spins on,
    /// so it makes no system call and does not poll the [`Group`].
    fn peek(&mut self) -> Result<Option<Record<'_>>>;

    /// Frees the record that [`peek`](Self::peek) returned.
    fn release(&mut self);

    /// Reads the descriptor, which may have become readable, and returns whether it may still be.
    /// For a [`Readiness::Socket`] it is called only when `peek` has nothing. The end of the stream
    /// is [`ErrorKind::PeerDied`]: the channel finds out whether it was a clean close.
    fn read_descriptor(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// Asks to be woken once. The caller looks at the link again before it sleeps.
    fn arm(&mut self, _interest: Interest) -> Armed {
        Armed::Surely
    }

    /// Withdraws [`arm`](Self::arm), to spare the peer a needless wake-up.
    fn disarm(&mut self, _interest: Interest) {}

    /// Whether [`send_fds`](Self::send_fds) and [`take_fds`](Self::take_fds) work.
    fn can_pass_fds(&self) -> bool {
        false
    }

    /// Passes descriptors, which the peer can take before it sees any later record. An error leaves
    /// the link usable.
    fn send_fds(&mut self, _fds: &[BorrowedFd<'_>]) -> Result<()> {
        Err(cannot_pass_fds())
    }

    /// Takes the next `count` descriptors that the peer has passed. An error leaves the link usable.
    fn take_fds(&mut self, _count: usize) -> Result<Vec<OwnedFd>> {
        Err(cannot_pass_fds())
    }
}

fn cannot_pass_fds() -> Error {
    let message = "this transport cannot pass descriptors";
    Error::new(ErrorKind::Unsupported, message)
}

/// State that the links of one poller share, such as a completion queue. See [`Setup::group`].
///
/// Usually only the poller's thread calls it, but a set-up or a blocking call on another thread
/// may do so at the same time. To sleep, a thread calls [`arm`](Self::arm), then
/// [`poll`](Self::poll), then waits for the descriptor or for a [`Notifier`].
pub trait Group: Any + Send + Sync {
    /// Hands what has completed to the links it belongs to, and calls their [`Notifier`]s. It runs
    /// once a turn. When it returns, all that had completed before the call has been handed over.
    fn poll(&self);

    /// Becomes readable at the first completion after [`arm`](Self::arm). It never changes.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Consumes whatever makes the descriptor readable, without blocking, and then asks for the next
    /// event. Nothing else may consume a completion event, since another thread may be asleep.
    fn arm(&self);

    /// Looks for rare events, such as a device's failure. A thread that does not sleep calls it a
    /// few times a second; before sleeping, `arm` must do the same.
    fn maintain(&self) {}
}
