//! The link's part in moving users' buffers: sending from them, and writing to a peer's.
//!
//! A grant is a region of its own over the granted range, in the domain of one link. So its key
//! opens nothing else, works for that peer only, and dies with the region.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::lock::Mutex;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::buffer::{Lease, RegisteredBuffer};
use super::flow::Immediate;
use super::link::{RdmaLink, Remote};
use super::memlock;
use super::verbs::{Access, Region, Source};
use crate::fork::ForgetOnFork;
use crate::{Error, ErrorKind, Result};

/// The longest write from a user's buffer. Every card allows it, and credit queues behind it only
/// briefly.
const MAX_WRITE_BYTES: usize = 1 << 20;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Token {
    address: U64,
    len: U64,
    key: U32,
    /// The granting queue pair, by which a token of another connection is recognised.
    queue_pair: U32,
}

/// The region is dropped first: the owner may look at the buffer as soon as the lease has ended.
type Opening = (Region, Lease);

/// A peer's right to write to one range of a [`RegisteredBuffer`]. Dropping it revokes the right.
///
/// A write that comes after the revocation changes nothing, and fails the channel on both sides.
///
/// ```
/// # use sparsewire_transport::*;
/// fn fetch(channel: &mut Channel, tensor: &mut RegisteredBuffer) -> Result<()> {
///     let timeout = std::time::Duration::from_secs(30);
///     let grant = channel.grant(tensor, 0..tensor.len(), timeout)?;
///     channel.send(grant.token())?;
///     // The peer calls `post_write` with the token, and then replies.
///     channel.recv()?;
///     grant.revoke()
/// }
/// ```
pub struct Grant {
    token: [u8; Grant::TOKEN_BYTES],
    /// The janitor takes it at the deadline.
    open: ForgetOnFork<Arc<Mutex<Option<Opening>>>>,
}

impl Grant {
    /// The length of a [`token`](Self::token).
    pub const TOKEN_BYTES: usize = 24;

    /// Opaque bytes, to send to the peer for its [`post_write`](crate::Channel::post_write).
    pub fn token(&self) -> &[u8; Self::TOKEN_BYTES] {
        &self.token
    }

    /// Revokes the right. It fails with [`ErrorKind::TimedOut`] if the time-out had done so before.
    pub fn revoke(self) -> Result<()> {
        self.open.origin().check("this grant")?;
        let was_open = self.open.lock().is_some();
        was_open
            .then_some(())
            .ok_or_else(|| Error::new(ErrorKind::TimedOut, "the grant had expired"))
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if !self.open.origin().is_inherited() {
            // Under the lock, so that it is over on return even if the janitor is at it too.
            *self.open.lock() = None;
        }
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Grant")
    }
}

/// A place in a peer's grant that has been checked to hold a write.
#[derive(Clone, Copy)]
pub(crate) struct Target(Remote);

impl Target {
    pub fn at(self, offset: usize) -> Self {
        Self(self.0.at(offset))
    }
}

impl RdmaLink {
    fn pin(&self, lease: &Lease, range: Range<usize>, access: Access) -> Result<Region> {
        let len = range.len();
        Region::new(&self.rings.domain, lease.pages(), range, access).map_err(|cause| {
            if memlock::may_have_caused(&cause) {
                Error::new(
                    ErrorKind::Io,
                    memlock::explain(
                        &cause,
                        len,
                        self.host.locked_bytes(),
                        "a buffer",
                        "use a smaller buffer",
                    ),
                )
            } else {
                Error::new(
                    ErrorKind::Io,
                    format!("cannot pin a buffer of {len} bytes: {cause}"),
                )
            }
        })
    }

    fn region(&self, lease: &Lease) -> Result<Arc<Region>> {
        lease.region(&self.registry, || {
            self.pin(lease, 0..lease.pages().len(), Access::Send)
        })
    }

    /// Pins the whole buffer for sending, unless it is already. A failure leaves the link usable.
    pub fn register(&self, lease: &Lease) -> Result<()> {
        self.region(lease).map(drop)
    }

    /// Whether the card may still be reading `buffer` for this link.
    pub fn is_reading(&self, buffer: &RegisteredBuffer) -> Result<bool> {
        let is_reading = self.member.inbox.holds(|lease| lease.is_of(buffer));
        if is_reading {
            self.member.inbox.check().map(|()| true)
        } else {
            Ok(false)
        }
    }

    pub fn grant(
        &self,
        buffer: &mut RegisteredBuffer,
        range: Range<usize>,
        timeout: Duration,
    ) -> Result<Grant> {
        let lease = buffer.surrender(range.clone())?;
        if range.is_empty() {
            return Err(Error::new(
                ErrorKind::Config,
                "a grant needs at least one byte",
            ));
        }
        let region = self.pin(&lease, range, Access::Receive)?;
        let token = Token {
            address: region.address().into(),
            len: (region.len() as u64).into(),
            key: region.remote_key.into(),
            queue_pair: self.queue_pair.number.into(),
        };
        let open = Arc::new(Mutex::new(Some((region, lease))));
        let (watched, deadline) = (Arc::downgrade(&open), crate::sys::deadline_after(timeout));
        let expire = move || {
            let open = watched.upgrade()?;
            if Instant::now() < deadline {
                return Some(deadline);
            }
            *open.lock() = None;
            None
        };
        self.host
            .janitor
            .add(deadline, expire)
            .map_err(|cause| Error::io("cannot time a grant", cause))?;
        Ok(Grant {
            token: zerocopy::transmute!(token),
            open: ForgetOnFork::new(open),
        })
    }

    /// Checks that `token` is from this link's peer, and allows `len` bytes at `offset`.
    pub fn target(&self, token: &[u8], offset: usize, len: usize) -> Result<Target> {
        let token = Token::read_from_bytes(token)
            .ok()
            .filter(|token| token.queue_pair == self.peer_queue_pair);
        let token = token.ok_or_else(|| {
            Error::new(
                ErrorKind::Config,
                "the token is not of a grant by this peer",
            )
        })?;
        if offset
            .checked_add(len)
            .is_none_or(|end| end as u64 > token.len.get())
        {
            let message = format!(
                "{len} bytes at {offset} do not fit a grant of {} bytes",
                token.len
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(Target(Remote {
            address: token.address.get(),
            key: token.key.get(),
        })
        .at(offset))
    }

    /// Posts `part` of the leased range. The last part is signalled, to end the lease promptly.
    fn post_leased(
        &mut self,
        lease: &Lease,
        part: Range<usize>,
        to: Remote,
        immediate: Option<Immediate>,
    ) -> Result<()> {
        let region = self.region(lease)?;
        let source = Source {
            region: &region,
            offset: lease.range.start + part.start,
            len: part.len(),
        };
        let (number, signalled) = self.queue.post(0, part.end == lease.range.len());
        self.member.inbox.hold(number, lease.clone());
        self.last_data = self.post(number, signalled, source, to, immediate)?;
        Ok(())
    }

    /// Sends `part` of the leased range as a record, or returns `false` while there is no room.
    pub fn write_record(&mut self, lease: &Lease, part: Range<usize>, tag: u8) -> Result<bool> {
        let has_room =
            self.find_room(|link| link.credit.covers(part.len()) && link.queue.has_room(0))?;
        if has_room {
            let (to, immediate) = self.address_record(part.len(), tag);
            self.post_leased(lease, part, to, Some(immediate))?;
        }
        Ok(has_room)
    }

    /// Writes the leased range from `done` on, as far as there is room, and returns how far that is.
    pub fn write_leased(
        &mut self,
        lease: &Lease,
        mut done: usize,
        target: Target,
    ) -> Result<usize> {
        while done < lease.range.len() && self.find_room(|link| link.queue.has_room(0))? {
            let end = lease.range.len().min(done + MAX_WRITE_BYTES);
            self.post_leased(lease, done..end, target.at(done).0, None)?;
            done = end;
        }
        Ok(done)
    }

    /// Like [`Self::write_leased`], through the staging ring.
    pub fn write_copied(&mut self, bytes: &[u8], mut done: usize, target: Target) -> Result<usize> {
        for piece in bytes[done..].chunks(self.shape.max_record_bytes()) {
            if !self.find_room(|link| link.queue.has_room(piece.len()))? {
                break;
            }
            self.rings
                .staging
                .bytes_mut(self.queue.offset(piece.len()), piece.len())
                .copy_from_slice(piece);
            self.last_data = self.post_staged(piece.len(), target.at(done).0, None, false)?;
            done += piece.len();
        }
        Ok(done)
    }
}
