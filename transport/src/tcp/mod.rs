//! TCP: records travel on the control socket itself, so one port and any proxy will do.
//!
//! ```text
//! | length: u32 | tag: u8 | 3 zero bytes | payload | zeros up to a multiple of 8 |
//! ```

use std::io::IoSlice;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::net::{SendAncillaryBuffer, sendmsg};

use crate::backend::{Backend, Link, Readiness, Record, Setup, SetupError, TAG_LIMIT};
use crate::buffer::{Buffer, gather};
use crate::liveness::{self, Watch};
use crate::sys::{self, Fd};
use crate::{Error, ErrorKind, Result};

const HEADER_BYTES: usize = 8;
/// Below this, copying a record is cheaper than a vectored write.
const VECTORED_BYTES: usize = 2048;
const MAX_PARTS: usize = 14;
/// The input buffer starts at this size, and grows when reads fill it or a record needs more.
const FIRST_INPUT_BYTES: usize = 16 << 10;

pub(crate) struct Tcp;

impl Backend for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn establish(&self, setup: &mut Setup<'_>) -> Result<Box<dyn Link>, SetupError> {
        setup.takes_socket = true;
        let mut input = Buffer::default();
        input.grow(FIRST_INPUT_BYTES)?;
        let limit = liveness::silence_limit(setup.config());
        Ok(Box::new(TcpLink {
            socket: setup.control.socket().clone(),
            watch: setup.local_addr().map(|_| Watch::new(limit)),
            max_record_bytes: setup.ring_bytes() / 4,
            output: Buffer::default(),
            sent: 0,
            committed: 0,
            input,
            start: 0,
            end: 0,
        }))
    }
}

struct TcpLink {
    socket: Arc<Fd>,
    /// A Unix socket has none, as it has no other host.
    watch: Option<Watch>,
    max_record_bytes: usize,
    /// `sent..committed` is what the socket has yet to take. A reservation follows it.
    output: Buffer,
    sent: usize,
    committed: usize,
    /// `start..end` has been read and not released. `start` is the start of a frame.
    input: Buffer,
    start: usize,
    end: usize,
}

fn frame_bytes(len: usize) -> usize {
    HEADER_BYTES + len.next_multiple_of(8)
}

fn header(len: usize, tag: u8) -> [u8; HEADER_BYTES] {
    (len as u64 | u64::from(tag) << 32).to_le_bytes()
}

impl TcpLink {
    /// The length and tag of the first frame, once its header is here.
    #[inline]
    fn front(&self) -> Result<Option<(usize, u8)>> {
        let Some(header) = self.input.bytes()[self.start..self.end].first_chunk() else {
            return Ok(None);
        };
        let header = u64::from_le_bytes(*header);
        let (len, tag) = (header as u32 as usize, header >> 32);
        if len > self.max_record_bytes || tag >= u64::from(TAG_LIMIT) {
            return Err(Error::new(
                ErrorKind::Protocol,
                "the peer sent a malformed frame",
            ));
        }
        Ok(Some((len, tag as u8)))
    }

    #[inline]
    fn before_send(&mut self, len: usize) -> Result<()> {
        match &mut self.watch {
            Some(watch) => watch.before_send(&self.socket, len),
            None => Ok(()),
        }
    }

    /// Writes a frame straight from the caller's memory, and keeps what the socket did not take.
    fn write_vectored(&mut self, parts: &[&[u8]], len: usize, tag: u8) -> Result<bool> {
        self.before_send(frame_bytes(len))?;
        let header = header(len, tag);
        let mut slices = [IoSlice::new(&header); MAX_PARTS + 2];
        let slices = &mut slices[..parts.len() + 2];
        slices[1..]
            .iter_mut()
            .zip(parts)
            .for_each(|(slice, part)| *slice = IoSlice::new(part));
        slices[parts.len() + 1] = IoSlice::new(&[0; 8][..len.next_multiple_of(8) - len]);
        let sent = sendmsg(
            &self.socket,
            slices,
            &mut SendAncillaryBuffer::default(),
            sys::SEND_FLAGS,
        );
        let Some(sent) = sys::sent(sent)? else {
            return Ok(false);
        };
        let mut rest = slices;
        IoSlice::advance_slices(&mut rest, sent);
        self.output.truncate(0);
        for slice in rest {
            self.output.grow(slice.len())?.copy_from_slice(slice);
        }
        self.committed = self.output.len();
        Ok(true)
    }
}

impl Link for TcpLink {
    fn max_record_bytes(&self) -> usize {
        self.max_record_bytes
    }

    fn readiness(&self) -> Readiness<'_> {
        Readiness::Socket(self.socket.as_fd())
    }

    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        // What a vectored write left over may end anywhere, and a payload must be aligned.
        let is_full = self.committed > self.max_record_bytes || !self.committed.is_multiple_of(8);
        if is_full && !self.flush()? {
            return Ok(None);
        }
        self.output.truncate(self.committed);
        Ok(Some(
            &mut self.output.grow(frame_bytes(len))?[HEADER_BYTES..][..len],
        ))
    }

    fn commit(&mut self, len: usize, tag: u8) -> Result<()> {
        let frame = &mut self.output.bytes_mut()[self.committed..][..frame_bytes(len)];
        frame[..HEADER_BYTES].copy_from_slice(&header(len, tag));
        frame[HEADER_BYTES + len..].fill(0);
        self.committed += frame.len();
        Ok(())
    }

    fn write(&mut self, parts: &[&[u8]], len: usize, tag: u8) -> Result<bool> {
        if len >= VECTORED_BYTES && parts.len() <= MAX_PARTS {
            return Ok(self.flush()? && self.write_vectored(parts, len, tag)?);
        }
        let Some(buffer) = self.reserve(len)? else {
            return Ok(false);
        };
        gather(buffer, parts);
        self.commit(len, tag).map(|()| true)
    }

    fn flush(&mut self) -> Result<bool> {
        while self.sent < self.committed {
            self.before_send(self.committed - self.sent)?;
            let Some(sent) = sys::send(
                self.socket.as_fd(),
                &self.output.bytes()[self.sent..self.committed],
            )?
            else {
                return Ok(false);
            };
            self.sent += sent;
        }
        (self.sent, self.committed) = (0, 0);
        Ok(true)
    }

    fn is_delivered(&mut self) -> Result<bool> {
        // A reset, which any input to a closed socket causes, would discard what is unacknowledged.
        Ok(self.watch.is_none() || sys::unacknowledged_bytes(&self.socket) == 0)
    }

    fn needs_check(&self) -> bool {
        self.watch.as_ref().is_some_and(Watch::needs_check)
    }

    fn check(&mut self) -> Result<()> {
        match &mut self.watch {
            Some(watch) => watch.check(&self.socket),
            None => Ok(()),
        }
    }

    fn peek(&mut self) -> Result<Option<Record<'_>>> {
        let front = self
            .front()?
            .filter(|&(len, _)| frame_bytes(len) <= self.end - self.start);
        Ok(front.map(|(len, tag)| Record {
            tag,
            bytes: &self.input.bytes()[self.start + HEADER_BYTES..][..len],
        }))
    }

    fn release(&mut self) {
        if let Ok(Some((len, _))) = self.front() {
            self.start += frame_bytes(len);
        }
    }

    fn read_descriptor(&mut self) -> Result<bool> {
        let needed = self
            .front()?
            .map_or(HEADER_BYTES, |(len, _)| frame_bytes(len));
        let was_filled = self.end == self.input.len();
        if self.start > 0 {
            self.input.bytes_mut().copy_within(self.start..self.end, 0);
            self.end -= std::mem::take(&mut self.start);
        }
        // With room to spare, so that a read which completes the frame also shows the socket empty.
        let mut wanted = needed + HEADER_BYTES;
        if was_filled {
            wanted = wanted.max((2 * self.input.len()).min(self.max_record_bytes));
        }
        self.input.grow(wanted.saturating_sub(self.input.len()))?;
        // Reading far past a long frame would only leave much of the next to be moved.
        let limit = if needed > FIRST_INPUT_BYTES {
            needed + HEADER_BYTES
        } else {
            self.input.len()
        };
        let room = &mut self.input.bytes_mut()[self.end..limit];
        let read = sys::recv(self.socket.as_fd(), room)?.unwrap_or(0);
        self.end += read;
        Ok(self.end == limit)
    }
}
