//! A frame as transport messages that each fit in the ring.
//!
//! The transport could fragment a frame itself, but would join it in memory of its own. This way
//! values are copied once into the ring, and once from there to where the caller gets them.
//!
//! The first chunk is a [`Header`] and the start of the body. Each later one is [`MORE`] and the
//! next bytes. A header discards any unfinished frame before it.

use bytes::BytesMut;
use zerocopy::little_endian::U64;
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::{Frame, Op, body};
use crate::tensor::{ALIGN, Data, Pool};
use crate::{Error, ErrorKind, Result, Tensor};

const MORE: [u8; 8] = [0; 8];

#[derive(TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    op: Op,
    reserved: [u8; 7],
    /// The number of the request that this frame is, or is about.
    request: U64,
    body_bytes: U64,
    args: [U64; 4],
}

const HEADER_BYTES: usize = size_of::<Header>();
const _: () = assert!(HEADER_BYTES == 56);

/// A frame on its way out.
pub(crate) struct Outgoing {
    /// Until the first chunk has gone.
    header: Option<Header>,
    description: Vec<u8>,
    /// The values still to go, the next one last.
    values: Vec<Data>,
    /// Where in the body the next of `values` starts.
    values_at: usize,
    sent: usize,
    total: usize,
}

impl Outgoing {
    pub fn new(request: u64, frame: Frame, max_bytes: usize) -> Result<Self> {
        let description = body::describe(&frame.text, &frame.tensors);
        let total = frame.tensors.iter().fold(description.len(), |end, tensor| {
            end.next_multiple_of(ALIGN) + tensor.data().len()
        });
        check_size(total, max_bytes)?;
        Ok(Self {
            header: Some(Header {
                op: frame.op,
                reserved: [0; 7],
                request: request.into(),
                body_bytes: (total as u64).into(),
                args: frame.args.map(Into::into),
            }),
            values: frame
                .tensors
                .into_iter()
                .rev()
                .map(Tensor::into_data)
                .collect(),
            values_at: description.len().next_multiple_of(ALIGN),
            description,
            sent: 0,
            total,
        })
    }

    /// The size of the next chunk, if any is left.
    pub fn next_len(&self, max_chunk_bytes: usize) -> Option<usize> {
        let prefix = match self.header {
            Some(_) => HEADER_BYTES,
            None if self.sent < self.total => MORE.len(),
            None => return None,
        };
        // A channel with a limit too small for a header refuses the chunk.
        Some((prefix + self.total - self.sent).min(max_chunk_bytes.max(HEADER_BYTES)))
    }

    /// Writes the next chunk into [`next_len`](Self::next_len) bytes.
    pub fn fill(&mut self, chunk: &mut [u8]) {
        let header = self.header.take();
        let prefix = header.as_ref().map_or(&MORE[..], IntoBytes::as_bytes);
        let (front, mut room) = chunk.split_at_mut(prefix.len());
        front.copy_from_slice(prefix);
        while !room.is_empty() {
            let source = self.next_bytes();
            let len = source.len().min(room.len());
            room[..len].copy_from_slice(&source[..len]);
            room = &mut room[len..];
            self.sent += len;
        }
    }

    /// The rest of the description, padding or values in which the body's next byte lies.
    fn next_bytes(&mut self) -> &[u8] {
        if self.sent < self.description.len() {
            return &self.description[self.sent..];
        }
        while let Some(gone) = self
            .values
            .pop_if(|next| self.values_at + next.as_ref().len() <= self.sent)
        {
            self.values_at = (self.values_at + gone.as_ref().len()).next_multiple_of(ALIGN);
        }
        match self.sent.checked_sub(self.values_at) {
            Some(at) => &self.values.last().expect("the body is not over").as_ref()[at..],
            None => &[0; ALIGN][..self.values_at - self.sent],
        }
    }
}

/// Joins one connection's chunks.
#[derive(Default)]
pub(crate) struct Incoming(Option<(Header, BytesMut)>);

impl Incoming {
    /// Takes a chunk, and returns the request number and the frame that it completes. The peer may
    /// be changing the chunk, so only copies are checked.
    pub fn accept(
        &mut self,
        chunk: &[u8],
        max_bytes: usize,
        pool: &mut Pool,
    ) -> Result<Option<(u64, Frame)>> {
        let (header, mut body, bytes) = match (chunk.strip_prefix(&MORE), self.0.take()) {
            (Some(bytes), Some((header, body))) => (header, body, bytes),
            (Some(_), None) => return Err(malformed("it has no beginning")),
            (None, _) => {
                let read = Header::try_read_from_prefix(chunk);
                let (header, bytes) = read.map_err(|_| malformed("its header is unknown"))?;
                let total = header.body_bytes.get() as usize;
                check_size(total, max_bytes)?;
                let body = if total == 0 {
                    BytesMut::new()
                } else {
                    pool.take(total)?
                };
                (header, body, bytes)
            }
        };
        let missing = header.body_bytes.get() as usize - body.len();
        if bytes.len() > missing {
            return Err(malformed("it is longer than its header says"));
        }
        body.extend_from_slice(bytes);
        if bytes.len() < missing {
            self.0 = Some((header, body));
            return Ok(None);
        }
        let mut frame = Frame::new(header.op, header.args.map(U64::get));
        if !body.is_empty() {
            (frame.text, frame.tensors) = body::decode(body).map_err(malformed)?;
        }
        Ok(Some((header.request.get(), frame)))
    }
}

fn check_size(bytes: usize, max_bytes: usize) -> Result<()> {
    if bytes > max_bytes {
        let message = format!(
            "a message of {bytes} bytes is over the limit of {max_bytes}: raise max_message_bytes on both sides"
        );
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    Ok(())
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    Error::protocol(format!("the peer sent a malformed message: {cause}"))
}
