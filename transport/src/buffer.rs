//! Private memory for messages: 8-byte aligned, and reused.

use zerocopy::IntoBytes;

use crate::{Error, ErrorKind, Result};

/// A buffer that outgrows this reserves [`MAPPED_BYTES`] of address space.
const LARGE_BYTES: usize = 512 << 10;
/// glibc gives a block of this size a mapping of its own, which grows without copies and goes back
/// to the system when it is freed. Smaller ones would leave their holes in the heap.
const MAPPED_BYTES: usize = 32 << 20;

/// A growable byte buffer that starts on an 8-byte boundary. Reused bytes are not cleared.
#[derive(Default)]
pub(crate) struct Buffer {
    words: Vec<u64>,
    len: usize,
}

impl Buffer {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn capacity(&self) -> usize {
        self.words.len() * 8
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.words.as_bytes()[..self.len]
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.words.as_mut_bytes()[..self.len]
    }

    /// Lengthens the buffer and returns the new part. Lack of memory is an error, not an abort.
    #[inline]
    pub fn grow(&mut self, more: usize) -> Result<&mut [u8]> {
        let start = self.len;
        let end = start.saturating_add(more);
        if end > self.capacity() {
            self.allocate(end)?;
        }
        self.len = end;
        Ok(&mut self.bytes_mut()[start..])
    }

    #[cold]
    fn allocate(&mut self, bytes: usize) -> Result<()> {
        let words = bytes.div_ceil(8);
        if bytes > LARGE_BYTES && self.words.capacity() < MAPPED_BYTES / 8 {
            // Where address space is short, the exact size may still be had.
            _ = self
                .words
                .try_reserve_exact(MAPPED_BYTES / 8 - self.words.len());
        }
        if self.words.try_reserve(words - self.words.len()).is_err() {
            let message = format!("out of memory for {bytes} bytes of messages");
            return Err(Error::new(ErrorKind::Io, message));
        }
        self.words.resize(words, 0);
        Ok(())
    }

    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Removes the first `count` bytes.
    pub fn discard_front(&mut self, count: usize) {
        self.bytes_mut().copy_within(count.., 0);
        self.len -= count;
    }
}

/// Copies `parts`, one after another, into `buffer`.
#[inline]
pub(crate) fn gather(mut buffer: &mut [u8], parts: &[&[u8]]) {
    for part in parts {
        let (head, rest) = buffer.split_at_mut(part.len());
        copy_across(head, part);
        buffer = rest;
    }
}

/// Copies between slices of equal length, one of which another core has just used.
///
/// Above 2 KiB glibc changes from vector moves to `rep movsb`, which on AMD's cores can take twice
/// as long for such lines, depending on where the slices start.
#[inline]
pub(crate) fn copy_across(to: &mut [u8], from: &[u8]) {
    const VECTOR_BYTES: usize = 2 << 10;
    if from.len() <= VECTOR_BYTES {
        return to.copy_from_slice(from);
    }
    assert_eq!(to.len(), from.len());
    // A size that the compiler knows would let it join the pieces again.
    let piece = std::hint::black_box(VECTOR_BYTES);
    for (to, from) in to.chunks_mut(piece).zip(from.chunks(piece)) {
        to.copy_from_slice(from);
    }
}
