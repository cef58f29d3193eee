//! A link over two rings, with one socket as a doorbell and one for descriptors.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::cache::prefetch;
use super::copier::{Copier, LONG_BYTES};
use super::mapping::Mapping;
use super::ring::{CONTROL_BYTES, Layout, Reader, Writer};
use crate::backend::{Armed, Interest, Link, Readiness, Record, Role};
use crate::buffer::gather;
use crate::sys::{self, Fd};
use crate::{Error, ErrorKind, Result};

/// Both rings' control words come first, in a page of their own.
const CONTROL_PAGE_BYTES: usize = 4096;

/// A few microseconds of copying, beside which a record's own cost is nothing.
const FRAGMENT_BYTES: usize = 16 << 10;

pub(super) fn file_bytes(ring_bytes: usize) -> usize {
    CONTROL_PAGE_BYTES + 2 * ring_bytes
}

pub(super) struct ShmLink {
    mapping: Mapping,
    writer: Writer,
    copier: Option<Copier>,
    reader: Reader,
    /// A socket, not an eventfd: the peer could make a shared eventfd block.
    doorbell: Fd,
    /// Read only on demand, so that descriptors nobody asked for never enter this process.
    courier: Fd,
    /// What is left of the last batch of descriptors.
    untaken: Vec<Fd>,
}

impl ShmLink {
    pub fn new([file, doorbell, courier]: [Fd; 3], ring_bytes: usize, role: Role) -> Result<Self> {
        let ring = |index| Layout {
            control: index * CONTROL_BYTES,
            data: CONTROL_PAGE_BYTES + index * ring_bytes,
            capacity: ring_bytes as u64,
        };
        let outgoing = usize::from(role == Role::Server);
        Ok(Self {
            mapping: Mapping::new(&file, file_bytes(ring_bytes))?,
            writer: Writer::new(ring(outgoing)),
            copier: Copier::new(ring_bytes),
            reader: Reader::new(ring(1 - outgoing)),
            doorbell,
            courier,
            untaken: Vec::new(),
        })
    }

    #[cold]
    fn ring_doorbell(&self) {
        // A full socket is ringing already, and a dead peer shows on the control socket.
        let _ = sys::send(self.doorbell.as_fd(), &[1]);
    }
}

impl Link for ShmLink {
    fn max_record_bytes(&self) -> usize {
        self.writer.max_record_bytes()
    }

    fn fragment_bytes(&self) -> usize {
        self.max_record_bytes().min(FRAGMENT_BYTES)
    }

    fn readiness(&self) -> Readiness<'_> {
        Readiness::Doorbell(self.doorbell.as_fd())
    }

    #[inline]
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        let offset = self.writer.reserve(&self.mapping, len)?;
        Ok(offset.map(|offset| self.mapping.bytes_mut(offset, len)))
    }

    #[inline]
    fn commit(&mut self, len: usize, tag: u8) -> Result<()> {
        self.writer.commit(&self.mapping, len, tag);
        if self.writer.must_wake_reader(&self.mapping) {
            self.ring_doorbell();
        }
        Ok(())
    }

    #[inline]
    fn write(&mut self, parts: &[&[u8]], len: usize, tag: u8) -> Result<bool> {
        let Some(offset) = self.writer.reserve(&self.mapping, len)? else {
            return Ok(false);
        };
        let room = self.mapping.bytes_mut(offset, len);
        match &mut self.copier {
            Some(copier) if len >= LONG_BYTES => {
                let was_streaming = copier.is_streaming();
                copier.gather(room, offset - self.writer.data_offset(), parts);
                if copier.is_streaming() != was_streaming {
                    self.writer.set_streaming(&self.mapping, !was_streaming);
                }
            }
            _ => gather(room, parts),
        }
        self.commit(len, tag).map(|()| true)
    }

    fn peek(&mut self) -> Result<Option<Record<'_>>> {
        let is_new = !self.reader.has_peeked();
        let Some(slot) = self.reader.peek(&self.mapping)? else {
            return Ok(None);
        };
        let is_in_memory = slot.len >= LONG_BYTES && self.reader.is_streaming(&self.mapping);
        let (tag, bytes) = (slot.tag, self.mapping.bytes(slot.offset, slot.len));
        if is_in_memory && is_new {
            prefetch(&bytes[..bytes.len().min(FRAGMENT_BYTES)]);
        }
        Ok(Some(Record { tag, bytes }))
    }

    fn release(&mut self) {
        if self.reader.release(&self.mapping) {
            self.ring_doorbell();
        }
    }

    fn read_descriptor(&mut self) -> Result<bool> {
        let mut rings = [0; 1024];
        Ok(sys::recv(self.doorbell.as_fd(), &mut rings)? == Some(rings.len()))
    }

    fn arm(&mut self, interest: Interest) -> Armed {
        if interest.room {
            self.writer.arm(&self.mapping);
        }
        if interest.data {
            self.reader.arm(&self.mapping)
        } else {
            Armed::Surely
        }
    }

    fn disarm(&mut self, interest: Interest) {
        if interest.room {
            self.writer.disarm(&self.mapping);
        }
        if interest.data {
            self.reader.disarm(&self.mapping);
        }
    }

    fn can_pass_fds(&self) -> bool {
        true
    }

    fn send_fds(&mut self, fds: &[BorrowedFd<'_>]) -> Result<()> {
        if fds.is_empty()
            || sys::send_with_fds(self.courier.as_fd(), &[fds.len() as u8], fds)?.is_some()
        {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Io,
            "cannot pass descriptors: the peer has left too many untaken",
        ))
    }

    fn take_fds(&mut self, count: usize) -> Result<Vec<OwnedFd>> {
        while self.untaken.len() < count {
            // Each batch comes with one byte, which says how many it holds.
            let (mut passed, had) = ([0], self.untaken.len());
            if sys::recv_with_fds(self.courier.as_fd(), &mut passed, &mut self.untaken)?.is_none() {
                let message = format!("expected {count} descriptors, but the peer passed {had}");
                return Err(Error::new(ErrorKind::Protocol, message));
            }
            if self.untaken.len() != had + usize::from(passed[0]).max(1) {
                self.untaken.clear();
                let message =
                    "passed descriptors were lost: raise the limit on open files (ulimit -n)";
                return Err(Error::new(ErrorKind::Io, message));
            }
        }
        Ok(self.untaken.drain(..count).map(Fd::into_inner).collect())
    }
}
