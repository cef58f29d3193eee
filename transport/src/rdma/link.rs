//! The data path: one queue pair, a ring that the peer writes to, and a ring to stage writes in.

use std::io;
use std::sync::Arc;

use super::buffer::Registry;
use super::flow::{Credit, Debt, Immediate, SendQueue, Shape};
use super::group::Member;
use super::host::Host;
use super::verbs::{Access, Domain, QueuePair, Ring, Source, Write};
use crate::backend::{Group, Record};
use crate::{Error, ErrorKind, Result};

/// Memory of the peer's that we may write to.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Remote {
    pub address: u64,
    pub key: u32,
}

impl Remote {
    #[inline]
    pub fn at(self, offset: usize) -> Self {
        Self {
            address: self.address.wrapping_add(offset as u64),
            ..self
        }
    }
}

/// A link's pinned memory. It is made first, since it is what a memlock limit most likely refuses.
pub(super) struct Rings {
    incoming: Ring,
    pub staging: Ring,
    pub domain: Arc<Domain>,
}

impl Rings {
    pub fn new(domain: Arc<Domain>, ring_bytes: usize) -> io::Result<Self> {
        let incoming = Ring::new(&domain, ring_bytes, Access::Receive)?;
        let staging = Ring::new(&domain, ring_bytes, Access::Send)?;
        Ok(Self {
            incoming,
            staging,
            domain,
        })
    }
}

pub(crate) struct RdmaLink {
    // Dropped in this order: the card must be done with the memory and the completion queue.
    pub(super) queue_pair: QueuePair,
    pub(super) rings: Rings,
    pub(super) registry: Arc<Registry>,
    pub(super) member: Member,
    pub(super) host: Arc<Host>,
    pub(super) shape: Shape,
    pub(super) peer_ring: Remote,
    pub(super) peer_queue_pair: u32,
    pub(super) credit: Credit,
    debt: Debt,
    pub(super) queue: SendQueue,
    /// Lone credits whose receives have been posted again.
    lone_credits: u32,
    /// The latest request that carried data.
    pub(super) last_data: u32,
    /// Credit is due, but the send queue had no slot for it.
    is_in_arrears: bool,
}

impl RdmaLink {
    /// A link with all its receives posted, ready to be told of its peer.
    pub(super) fn new(
        host: &Arc<Host>,
        rings: Rings,
        member: Member,
        shape: Shape,
        port: u8,
        pkey_index: u16,
    ) -> io::Result<Self> {
        let queue_pair = QueuePair::new(&rings.domain, &member.group.queue, shape.depth)?;
        member.adopt(queue_pair.number);
        let link = Self {
            queue_pair,
            rings,
            registry: Arc::default(),
            member,
            host: host.clone(),
            peer_queue_pair: 0,
            shape,
            peer_ring: Remote::default(),
            credit: Credit::new(shape),
            debt: Debt::new(shape),
            queue: SendQueue::new(shape),
            lone_credits: 0,
            last_data: 0,
            is_in_arrears: false,
        };
        link.queue_pair.bind(port, pkey_index)?;
        link.queue_pair
            .post_receives(link.member.receive_id(), shape.depth as usize)?;
        Ok(link)
    }

    /// What the peer needs to write to our ring.
    pub(super) fn own_ring(&self) -> Remote {
        let region = self.rings.incoming.region();
        Remote {
            address: region.address(),
            key: region.remote_key,
        }
    }

    /// Makes a failed call the link's failure, unless a completion has a better explanation.
    #[cold]
    fn fail(&self, cause: io::Error) -> Error {
        let error = Error::new(
            ErrorKind::Io,
            format!("RDMA failed on {}: {cause}", self.rings.domain.device.name),
        );
        self.member.group.poll();
        self.member.inbox.fail(error.clone(), true);
        self.member.inbox.check().err().unwrap_or(error)
    }

    fn post_receives(&self, count: u32) -> Result<()> {
        let posted = self
            .queue_pair
            .post_receives(self.member.receive_id(), count as usize);
        posted.map_err(|cause| self.fail(cause))
    }

    /// Takes in the credit and the send completions that the group has delivered.
    fn catch_up(&mut self) -> Result<()> {
        let inbox = &self.member.inbox;
        self.queue.complete(inbox.completed());
        let (bytes, records, lone_credits) = inbox.credit();
        let unposted =
            lone_credits.wrapping_sub(std::mem::replace(&mut self.lone_credits, lone_credits));
        if unposted > self.shape.depth || !self.credit.update(bytes, records) {
            inbox.fail(
                Error::new(
                    ErrorKind::Protocol,
                    "the peer returned credit that it never had",
                ),
                false,
            );
            return inbox.check();
        }
        if unposted > 0 {
            self.post_receives(unposted)?;
        }
        Ok(())
    }

    /// Whether `has_room` holds, if need be after catching up.
    #[inline]
    pub(super) fn find_room(&mut self, has_room: impl Fn(&Self) -> bool) -> Result<bool> {
        self.member.inbox.check()?;
        if has_room(self) {
            return Ok(true);
        }
        self.catch_up()?;
        if self.is_in_arrears {
            self.send_credit()?;
        }
        Ok(has_room(self))
    }

    /// Spends credit on a record, and returns where it goes and what rides with it.
    #[inline]
    pub(super) fn address_record(&mut self, len: usize, tag: u8) -> (Remote, Immediate) {
        (
            self.peer_ring.at(self.credit.spend(len)),
            self.debt.repay(Some(tag)),
        )
    }

    /// Posts the `len` bytes at the head of the staging ring.
    #[inline]
    pub(super) fn post_staged(
        &mut self,
        len: usize,
        to: Remote,
        immediate: Option<Immediate>,
        must_signal: bool,
    ) -> Result<u32> {
        let source = Source {
            region: self.rings.staging.region(),
            offset: self.queue.offset(len),
            len,
        };
        // Inline bytes are copied at once, so the next record reuses their cache lines.
        let staged_len = if len <= self.queue_pair.inline_bytes {
            0
        } else {
            len
        };
        let (number, signalled) = self.queue.post(staged_len, must_signal);
        self.post(number, signalled, source, to, immediate)
    }

    #[inline]
    pub(super) fn post(
        &self,
        number: u32,
        signalled: bool,
        source: Source<'_>,
        to: Remote,
        immediate: Option<Immediate>,
    ) -> Result<u32> {
        let write = Write {
            id: self.member.send_id(number),
            source,
            remote_address: to.address,
            remote_key: to.key,
            immediate: immediate.map(|immediate| immediate.0),
            signalled,
        };
        self.queue_pair
            .post(&write)
            .map(|()| number)
            .map_err(|cause| self.fail(cause))
    }

    /// Returns what is owed in a write of its own, or leaves that for when a slot is free.
    #[inline(never)]
    fn send_credit(&mut self) -> Result<()> {
        self.member.inbox.check()?;
        self.queue.complete(self.member.inbox.completed());
        self.is_in_arrears = self.debt.is_due();
        if self.is_in_arrears && self.queue.has_spare_slot() {
            self.is_in_arrears = false;
            if self.debt.are_records_due() {
                let unposted = self.debt.take_unposted();
                self.post_receives(unposted)?;
            }
            let immediate = self.debt.repay(None);
            self.post_staged(0, self.peer_ring, Some(immediate), false)?;
        }
        Ok(())
    }
}

/// The record operations, as [`Link`](crate::backend::Link) describes them.
impl RdmaLink {
    #[inline]
    pub(super) fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        let has_room =
            self.find_room(|link| link.credit.covers(len) && link.queue.has_room(len))?;
        Ok(has_room.then(|| self.rings.staging.bytes_mut(self.queue.offset(len), len)))
    }

    #[inline]
    pub(super) fn commit(&mut self, len: usize, tag: u8) -> Result<()> {
        let (to, immediate) = self.address_record(len, tag);
        self.last_data = self.post_staged(len, to, Some(immediate), false)?;
        // After the write, so that it does not delay a reply.
        if self.debt.has_batch() {
            let unposted = self.debt.take_unposted();
            self.post_receives(unposted)?;
        }
        Ok(())
    }

    pub(super) fn is_delivered(&mut self) -> Result<bool> {
        self.member.group.poll();
        self.queue.complete(self.member.inbox.completed());
        if self.queue.is_done(self.last_data) {
            return Ok(true);
        }
        self.member.inbox.check()?;
        if !self.queue.will_report(self.last_data) && self.queue.has_spare_slot() {
            self.post_staged(0, self.peer_ring, None, true)?;
        }
        Ok(false)
    }

    #[inline]
    pub(super) fn peek(&mut self) -> Result<Option<Record<'_>>> {
        if self.is_in_arrears {
            // A failure is kept in the inbox, and comes after the records.
            let _ = self.send_credit();
        }
        let inbox = &self.member.inbox;
        // Read first, so that no record that came before the failure is missed.
        let health = inbox.check();
        let Some((tag, len)) = inbox.front() else {
            return health.map(|()| None);
        };
        Ok(Some(Record {
            tag,
            bytes: self.rings.incoming.bytes(self.debt.offset(len), len),
        }))
    }

    #[inline]
    pub(super) fn release(&mut self) {
        let Some((_, len)) = self.member.inbox.front() else {
            return;
        };
        self.member.inbox.pop();
        self.debt.release(len);
        if self.debt.is_due() {
            // A failure is kept in the inbox, for the next call.
            let _ = self.send_credit();
        }
    }
}
