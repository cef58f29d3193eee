//! Private memory for messages: 8-byte aligned, and reused.

use zerocopy::IntoBytes;

use crate::{Error, ErrorKind, Result};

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
        head.copy_from_slice(part);
        buffer = rest;
    }
}
