//! Registered buffers: sending from them, and granting and using write access.
//!
//! A transfer that cannot finish at once leaves a marked message in the backlog, which keeps its
//! place among the others, and its description in a queue beside it.

use std::any::Any;
use std::ops::Range;
use std::time::Duration;

use super::Channel;
use super::outgoing::Fragment;
use super::state::State;
use crate::backend::Link;
use crate::rdma::buffer::{Lease, RegisteredBuffer};
use crate::rdma::direct::{Grant, Target};
use crate::rdma::{Lingering, RdmaLink};
use crate::{Error, ErrorKind, Result};

/// What a marked message in the backlog stands for.
pub(super) enum Transfer {
    /// A message: the marked bytes, and then the leased ones.
    Message(Lease),
    /// A write of the marked bytes.
    CopiedWrite(Target),
    /// A write of the leased bytes.
    LeasedWrite(Lease, Target),
}

impl Transfer {
    fn lease(&self) -> Option<&Lease> {
        match self {
            Self::Message(lease) | Self::LeasedWrite(lease, _) => Some(lease),
            Self::CopiedWrite(_) => None,
        }
    }

    pub fn leased_bytes(&self) -> usize {
        self.lease().map_or(0, |lease| lease.range.len())
    }
}

fn rdma(link: &mut dyn Link) -> Result<&mut RdmaLink> {
    let link = (link as &mut dyn Any)
        .downcast_mut::<Lingering>()
        .map(Lingering::link);
    link.ok_or_else(|| {
        Error::new(
            ErrorKind::Unsupported,
            "this transport has no grants: send a message",
        )
    })
}

impl State {
    /// Runs `work` on the link, if it is RDMA. An error leaves the channel usable.
    fn with_rdma<T>(&mut self, work: impl FnOnce(&mut RdmaLink) -> Result<T>) -> Result<T> {
        self.admit(0)?;
        rdma(&mut *self.link)
            .and_then(work)
            .map_err(|error| self.named(&error))
    }

    /// Moves the transfer at the front of the backlog, and returns whether that finished it.
    pub(super) fn push_transfer(&mut self) -> Result<bool> {
        let (link, transfer) = (&mut *self.link, &self.transfers[0]);
        let marked = self.backlog.front().unwrap_or_default();
        let total = marked.len() + transfer.leased_bytes();
        loop {
            let done = self.front_sent.unwrap_or(0);
            let end = match transfer {
                Transfer::CopiedWrite(target) => rdma(link)?.write_copied(marked, done, *target)?,
                Transfer::LeasedWrite(lease, target) => {
                    rdma(link)?.write_leased(lease, done, *target)?
                }
                Transfer::Message(lease) => {
                    // No fragment spans the two parts.
                    let part_end = if done < marked.len() {
                        marked.len()
                    } else {
                        total
                    };
                    let limit = self.max_record_bytes.min(part_end - done);
                    let Fragment { len, tag, .. } = Fragment::after(self.front_sent, total, limit);
                    let is_written = match done.checked_sub(marked.len()) {
                        None => link.write(&[&marked[done..][..len]], len, tag)?,
                        Some(start) => rdma(link)?.write_record(lease, start..start + len, tag)?,
                    };
                    self.sent_records += u64::from(is_written);
                    if is_written { done + len } else { done }
                }
            };
            if end == done {
                return Ok(false);
            }
            self.writes += 1;
            self.front_sent = (end < total).then_some(end);
            if end == total {
                self.backlog.pop();
                self.transfers.pop_front();
                return Ok(true);
            }
        }
    }

    fn post_transfer(&mut self, marked: &[u8], transfer: Transfer) -> Result<()> {
        self.queue(marked.len())?.copy_from_slice(marked);
        self.backlog.finish_marked()?;
        self.transfers.push_back(transfer);
        self.make_way()?;
        self.was_backlogged |= self.has_output();
        Ok(())
    }
}

impl Channel {
    /// Whether this transport uses a [`RegisteredBuffer`] in place. If not, [`post_from`] copies,
    /// and [`grant`] and the writes fail with [`ErrorKind::Unsupported`].
    ///
    /// [`post_from`]: Self::post_from
    /// [`grant`]: Self::grant
    pub fn can_grant(&self) -> bool {
        (&*self.0.state.link as &dyn Any).is::<Lingering>()
    }

    /// Pins `buffer` for this channel now, and so spares its first send the time and the risk. It
    /// does nothing on other transports than RDMA. A failure leaves the channel usable.
    pub fn register(&mut self, buffer: &RegisteredBuffer) -> Result<()> {
        let lease = buffer.lend(0..0)?;
        if !self.can_grant() || buffer.is_empty() {
            return self.check_origin();
        }
        self.state().with_rdma(|link| link.register(&lease))
    }

    /// Like [`post`](Self::post) of `header` and then `range` of `buffer`. Over RDMA only the header
    /// is copied, and the buffer cannot be changed until the card has read it.
    pub fn post_from(
        &mut self,
        header: &[u8],
        buffer: &RegisteredBuffer,
        range: Range<usize>,
    ) -> Result<()> {
        let lease = buffer.lend(range.clone())?;
        if !self.can_grant() || range.is_empty() {
            return self.post(&[header, &buffer.bytes()?[range]]);
        }
        let state = self.state();
        state.admit(header.len().saturating_add(range.len()))?;
        state.with_rdma(|link| link.register(&lease))?;
        state.post_transfer(header, Transfer::Message(lease))
    }

    /// Waits until this channel has finished sending from `buffer`. If the channel has failed, the
    /// buffer comes free when the channel is dropped.
    pub fn reclaim(&mut self, buffer: &RegisteredBuffer) -> Result<()> {
        self.check_origin()?;
        if !self.can_grant() {
            return Ok(());
        }
        let is_queued =
            |transfer: &Transfer| transfer.lease().is_some_and(|lease| lease.is_of(buffer));
        if self.state().transfers.iter().any(is_queued) {
            self.flush()?;
        }
        self.state().poll_group();
        if matches!(rdma(&mut *self.state().link)?.is_reading(buffer), Ok(false)) {
            return Ok(());
        }
        self.wait_for_link(|link| Ok((!rdma(link)?.is_reading(buffer)?).then_some(())))
    }

    /// Lets the peer write to `range` of `buffer`, until the grant is dropped or `timeout` has
    /// passed. The buffer cannot be read meanwhile, but other ranges can be granted, on other
    /// channels too. The range is pinned for as long. A failure leaves the channel usable.
    pub fn grant(
        &mut self,
        buffer: &mut RegisteredBuffer,
        range: Range<usize>,
        timeout: Duration,
    ) -> Result<Grant> {
        self.state()
            .with_rdma(|link| link.grant(buffer, range, timeout))
    }

    /// Writes `bytes` at `offset` in the range that the peer's [`Grant::token`] stands for. It does
    /// not wait: what does not fit the staging ring is copied to the backlog.
    ///
    /// The peer is not told. The bytes are in place when it receives any later message.
    pub fn post_write(&mut self, token: &[u8], offset: usize, bytes: &[u8]) -> Result<()> {
        let state = self.state();
        let target = state.with_rdma(|link| link.target(token, offset, bytes.len()))?;
        let mut done = 0;
        if state.backlog.is_empty() {
            done = rdma(&mut *state.link)?
                .write_copied(bytes, 0, target)
                .map_err(|error| state.send_failed(error))?;
        }
        if done == bytes.len() {
            return Ok(());
        }
        state.post_transfer(&bytes[done..], Transfer::CopiedWrite(target.at(done)))
    }

    /// Like [`post_write`](Self::post_write), from `range` of `buffer` and with no copy at all.
    pub fn post_write_from(
        &mut self,
        token: &[u8],
        offset: usize,
        buffer: &RegisteredBuffer,
        range: Range<usize>,
    ) -> Result<()> {
        let (lease, state) = (buffer.lend(range)?, self.state());
        let target = state.with_rdma(|link| link.target(token, offset, lease.range.len()))?;
        if lease.range.is_empty() {
            return Ok(());
        }
        state.with_rdma(|link| link.register(&lease))?;
        state.post_transfer(&[], Transfer::LeasedWrite(lease, target))
    }
}
