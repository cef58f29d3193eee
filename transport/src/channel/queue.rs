//! Messages in private memory: the backlog on the way out, and joined fragments on the way in.

use std::ops::Range;

use crate::Result;
use crate::buffer::Buffer;

/// Each message is preceded by its length, and padded to a multiple of this.
const WORD: usize = 8;

/// A bit of the length, for the queue's user to mark messages with.
const MARK: u64 = 1 << 63;

/// An emptied queue keeps its memory for the next message, unless it has more than this.
const KEEP_BYTES: usize = 96 << 20;

/// A first-in, first-out queue of 8-byte aligned messages, whose last may be unfinished.
#[derive(Default)]
pub(super) struct Queue {
    buffer: Buffer,
    /// Finished messages lie in `head..end`, and an unfinished one after them.
    head: usize,
    end: usize,
}

impl Queue {
    /// Whether there is no finished message.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head == self.end
    }

    /// The memory that finished messages take.
    pub fn bytes(&self) -> usize {
        self.end - self.head
    }

    /// All the memory that it holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    /// The length so far of the unfinished message, if there is one.
    #[inline]
    pub fn unfinished(&self) -> Option<usize> {
        (self.buffer.len() - self.end).checked_sub(WORD)
    }

    /// Starts a message, in place of any unfinished one.
    pub fn begin(&mut self) -> Result<()> {
        self.abandon();
        self.buffer.grow(WORD).map(drop)
    }

    pub fn abandon(&mut self) {
        self.buffer.truncate(self.end);
    }

    pub fn append(&mut self, len: usize) -> Result<&mut [u8]> {
        self.buffer.grow(len)
    }

    pub fn finish(&mut self) -> Result<()> {
        self.finish_with(0)
    }

    pub fn finish_marked(&mut self) -> Result<()> {
        self.finish_with(MARK)
    }

    fn finish_with(&mut self, mark: u64) -> Result<()> {
        let len = self.unfinished().expect("a message was begun");
        self.buffer.grow(len.next_multiple_of(WORD) - len)?;
        self.buffer.bytes_mut()[self.end..][..WORD]
            .copy_from_slice(&(len as u64 | mark).to_ne_bytes());
        self.end = self.buffer.len();
        Ok(())
    }

    fn front_word(&self) -> Option<u64> {
        let word = self.buffer.bytes()[self.head..self.end].first_chunk()?;
        Some(u64::from_ne_bytes(*word))
    }

    pub fn is_front_marked(&self) -> bool {
        self.front_word().is_some_and(|word| word & MARK != 0)
    }

    fn front_range(&self) -> Option<Range<usize>> {
        let start = self.head + WORD;
        Some(start..start + (self.front_word()? & !MARK) as usize)
    }

    pub fn front(&self) -> Option<&[u8]> {
        Some(&self.buffer.bytes()[self.front_range()?])
    }

    pub fn pop(&mut self) {
        let Some(front) = self.front_range() else {
            return;
        };
        self.head = front.end.next_multiple_of(WORD);
        // Moving no more than was consumed keeps the cost a byte constant.
        if self.head >= self.buffer.len() - self.head {
            self.buffer.discard_front(self.head);
            self.end -= std::mem::take(&mut self.head);
            if self.buffer.len() == 0 && self.buffer.capacity() > KEEP_BYTES {
                self.buffer = Buffer::default();
            }
        }
    }

    /// Frees the memory of a queue that holds nothing.
    pub fn trim(&mut self) {
        self.offer_memory(&mut Buffer::default());
    }

    /// Gives the memory of a queue that holds nothing to a buffer that has none.
    #[inline]
    pub fn offer_memory(&mut self, other: &mut Buffer) {
        if self.buffer.len() == 0 && other.capacity() == 0 {
            std::mem::swap(&mut self.buffer, other);
        }
    }

    /// Keeps `spare` for later messages, if the queue has no memory.
    #[inline]
    pub fn adopt_memory(&mut self, mut spare: Buffer) {
        if self.buffer.capacity() == 0 && spare.capacity() <= KEEP_BYTES {
            spare.truncate(0);
            self.buffer = spare;
        }
    }

    /// If the queue holds one message and nothing else, trades its memory for `other`, and returns
    /// where the message lies there.
    pub fn swap_out(&mut self, other: &mut Buffer) -> Option<Range<usize>> {
        let front = self.front_range()?;
        if front.end.next_multiple_of(WORD) != self.buffer.len() {
            return None;
        }
        std::mem::swap(&mut self.buffer, other);
        (self.head, self.end) = (0, 0);
        self.abandon();
        Some(front)
    }
}
