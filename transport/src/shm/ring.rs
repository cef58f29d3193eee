//! A ring of records with one writer and one reader, in memory that either may corrupt.
//!
//! ```text
//! control   +0    tail: how far the reader has read, published every eighth of the ring
//!           +128  the reader is asleep        +136  the writer has stopped fencing
//!           +144  the writer sends long payloads past the caches
//!           +256  the writer is asleep
//!
//! record    | header: u64 | payload ... | unused to the end of its last cell or line |
//! header    bits 0..28 length, 28..32 tag, 32..64 a mark made from the record's position
//! ```
//!
//! The reader polls the next header itself, so a short message and its ready mark cross between
//! cores as one cache line, and no shared head exists. Records of one or two 16-byte cells share
//! lines, so a stream of them moves fewer. A longer one ends on a 64-byte line. A record never wraps:
//! a header with the tag `SKIP` sends the reader to the start. Positions count bytes and never wrap.
//!
//! The ring deals in offsets and leaves payloads to its user, so that `loom` runs this very code.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use crate::backend::{Armed, TAG_LIMIT};
use crate::{Error, ErrorKind, Result};

pub(crate) const CONTROL_BYTES: usize = 512;
const LINE: u64 = 64;
const CELL: u64 = 16;
const HEADER_BYTES: usize = 8;
const SKIP: u8 = TAG_LIMIT;

// 128 bytes apart, because processors fetch lines in pairs.
const TAIL: usize = 0;
const READER_ASLEEP: usize = 128;
const UNFENCED: usize = 136;
const STREAMING: usize = 144;
const WRITER_ASLEEP: usize = 256;

/// After this many batches that found the reader awake, the writer stops fencing.
const STREAK: u32 = if cfg!(loom) { 2 } else { 64 };

/// Shared memory as atomic 64-bit words, addressed by byte offset.
pub(crate) trait Words {
    fn load(&self, offset: usize, order: Ordering) -> u64;
    fn store(&self, offset: usize, value: u64, order: Ordering);
    /// Clears a word and returns what it held.
    fn take(&self, offset: usize) -> u64;
    /// A sequentially consistent fence.
    fn fence(&self);
}

/// Where one ring lies in the memory.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub control: usize,
    pub data: usize,
    /// A power of two.
    pub capacity: u64,
}

impl Layout {
    /// A record fills at most a quarter of the ring. So a writer that finds no room, even counting a
    /// skip, has filled about half, and the reader is sure to publish its tail again.
    #[inline]
    pub fn max_record_bytes(self) -> usize {
        self.capacity as usize / 4 - HEADER_BYTES
    }

    #[inline]
    fn offset(self, position: u64) -> usize {
        self.data + (position & (self.capacity - 1)) as usize
    }

    #[inline]
    fn bytes_to_end(self, position: u64) -> u64 {
        self.capacity - (position & (self.capacity - 1))
    }
}

/// The cells that a record fills, in bytes.
#[inline]
fn span(len: usize) -> u64 {
    ((HEADER_BYTES + len) as u64).next_multiple_of(CELL)
}

/// Where the record after this one begins.
#[inline]
fn after(start: u64, len: usize) -> u64 {
    match span(len) {
        short @ ..=32 => start + short,
        long => (start + long).next_multiple_of(LINE),
    }
}

/// Never zero, and different on the next lap.
#[inline]
fn mark(position: u64) -> u64 {
    (position / CELL) & 0x7fff_ffff | 0x8000_0000
}

#[inline]
pub(crate) fn header(position: u64, len: usize, tag: u8) -> u64 {
    mark(position) << 32 | u64::from(tag) << 28 | len as u64
}

pub(crate) struct Writer {
    layout: Layout,
    head: u64,
    /// The reader's tail, when last read.
    tail: u64,
    /// Before this position a cell may begin with old payload, which could pass for a header.
    dirty_until: u64,
    streak: u32,
}

impl Writer {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            head: 0,
            tail: 0,
            dirty_until: 0,
            streak: 0,
        }
    }

    pub fn max_record_bytes(&self) -> usize {
        self.layout.max_record_bytes()
    }

    /// Where the ring's records start in the memory.
    pub fn data_offset(&self) -> usize {
        self.layout.data
    }

    /// Where the next record of `len` bytes begins.
    #[inline]
    fn start(&self, len: usize) -> u64 {
        let to_end = self.layout.bytes_to_end(self.head);
        if span(len) > to_end {
            self.head + to_end
        } else {
            self.head
        }
    }

    /// The offset for the next record's payload, or `None` while there is no room.
    #[inline]
    pub fn reserve(&mut self, memory: &impl Words, len: usize) -> Result<Option<usize>> {
        assert!(len <= self.max_record_bytes());
        let start = self.start(len);
        // One cell more, for `commit` to clear.
        let end = after(start, len) + CELL;
        if end - self.tail > self.layout.capacity {
            // Pairs with the store in `Reader::release`: the reader has finished with those bytes.
            let tail = memory.load(self.layout.control + TAIL, Acquire);
            if !(self.tail..=self.head).contains(&tail) {
                return Err(corrupt());
            }
            self.tail = tail;
            if end - tail > self.layout.capacity {
                return Ok(None);
            }
        }
        if span(len) > CELL {
            self.dirty_until = self.dirty_until.max(end + self.layout.capacity);
        }
        Ok(Some(self.layout.offset(start) + HEADER_BYTES))
    }

    /// Publishes the record just reserved.
    #[inline]
    pub fn commit(&mut self, memory: &impl Words, len: usize, tag: u8) {
        let start = self.start(len);
        let next = after(start, len);
        // The reader polls `next` as soon as it has this record. That cell is written only if it
        // would mislead, since a write takes its line away from the reader.
        let at = self.layout.offset(next);
        if next < self.dirty_until && memory.load(at, Relaxed) >> 32 == mark(next) {
            memory.store(at, 0, Relaxed);
        }
        // These pair with the load in `Reader::peek`.
        memory.store(self.layout.offset(start), header(start, len, tag), Release);
        if start != self.head {
            memory.store(
                self.layout.offset(self.head),
                header(self.head, 0, SKIP),
                Release,
            );
        }
        self.head = next;
    }

    /// Whether the reader must be woken for the records just committed.
    ///
    /// The fence pairs with the one in [`Reader::arm`]: either we see it asleep, or it sees the
    /// record. But a fence waits for the record's line, and so halves the rate of a stream. While
    /// the reader stays awake we therefore say that we have stopped fencing, and it makes up for
    /// that by looking once more, a while after it falls asleep.
    #[inline]
    pub fn must_wake_reader(&mut self, memory: &impl Words) -> bool {
        let control = self.layout.control;
        if self.streak < STREAK {
            self.streak += 1;
            if self.streak == STREAK {
                memory.store(control + UNFENCED, 1, Relaxed);
            }
            memory.fence();
        } else {
            std::sync::atomic::compiler_fence(Ordering::SeqCst);
        }
        if memory.load(control + READER_ASLEEP, Relaxed) == 0 {
            return false;
        }
        if std::mem::take(&mut self.streak) == STREAK {
            // Pairs with the load in `Reader::arm`: who sees this sees every unfenced record.
            memory.store(control + UNFENCED, 0, Release);
        }
        memory.take(control + READER_ASLEEP) != 0
    }

    /// Tells the reader, as a hint only, whether long payloads now go past the caches.
    pub fn set_streaming(&self, memory: &impl Words, is_streaming: bool) {
        memory.store(
            self.layout.control + STREAMING,
            is_streaming.into(),
            Relaxed,
        );
    }

    /// Asks to be woken when there is more room. Try [`reserve`](Self::reserve) again before sleeping.
    pub fn arm(&self, memory: &impl Words) {
        memory.store(self.layout.control + WRITER_ASLEEP, 1, Relaxed);
        memory.fence();
    }

    pub fn disarm(&self, memory: &impl Words) {
        clear(memory, self.layout.control + WRITER_ASLEEP);
    }
}

/// A record that has been checked to lie within the ring.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub offset: usize,
    pub len: usize,
    pub tag: u8,
}

pub(crate) struct Reader {
    layout: Layout,
    position: u64,
    published: u64,
    /// The current record. Its header is read once, since the writer could change it.
    current: Option<Slot>,
}

impl Reader {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            position: 0,
            published: 0,
            current: None,
        }
    }

    /// Whether [`peek`](Self::peek) has already given the next record.
    #[inline]
    pub fn has_peeked(&self) -> bool {
        self.current.is_some()
    }

    #[inline]
    pub fn peek(&mut self, memory: &impl Words) -> Result<Option<Slot>> {
        while self.current.is_none() {
            let offset = self.layout.offset(self.position);
            let header = memory.load(offset, Acquire);
            if header >> 32 != mark(self.position) {
                break;
            }
            let (len, tag) = (header as usize & 0x0fff_ffff, (header >> 28) as u8 & 0xf);
            let to_end = self.layout.bytes_to_end(self.position);
            if tag < TAG_LIMIT && len <= self.layout.max_record_bytes() && span(len) <= to_end {
                self.current = Some(Slot {
                    offset: offset + HEADER_BYTES,
                    len,
                    tag,
                });
            } else if tag == SKIP && to_end < self.layout.capacity / 4 {
                self.position += to_end;
            } else {
                return Err(corrupt());
            }
        }
        Ok(self.current)
    }

    /// See [`Writer::set_streaming`].
    pub fn is_streaming(&self, memory: &impl Words) -> bool {
        memory.load(self.layout.control + STREAMING, Relaxed) != 0
    }

    /// Frees the current record, and returns whether the writer must be woken.
    #[inline]
    pub fn release(&mut self, memory: &impl Words) -> bool {
        if let Some(slot) = self.current.take() {
            self.position = after(self.position, slot.len);
        }
        if self.position - self.published < self.layout.capacity / 8 {
            return false;
        }
        self.published = self.position;
        let control = self.layout.control;
        memory.store(control + TAIL, self.position, Release);
        // Pairs with the fence in `Writer::arm`.
        memory.fence();
        memory.load(control + WRITER_ASLEEP, Relaxed) != 0
            && memory.take(control + WRITER_ASLEEP) != 0
    }

    /// Asks to be woken by the next record. Try [`peek`](Self::peek) again before sleeping.
    pub fn arm(&self, memory: &impl Words) -> Armed {
        memory.store(self.layout.control + READER_ASLEEP, 1, Relaxed);
        memory.fence();
        match memory.load(self.layout.control + UNFENCED, Acquire) {
            0 => Armed::Surely,
            _ => Armed::Provisionally,
        }
    }

    pub fn disarm(&self, memory: &impl Words) {
        clear(memory, self.layout.control + READER_ASLEEP);
    }
}

/// Clears a flag, without taking its line from the other side if it is clear already.
fn clear(memory: &impl Words, offset: usize) {
    if memory.load(offset, Relaxed) != 0 {
        memory.store(offset, 0, Relaxed);
    }
}

#[cold]
fn corrupt() -> Error {
    Error::new(ErrorKind::Protocol, "the peer corrupted the shared ring")
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::fuzz::{Plain, RING};

    #[test]
    fn old_payload_that_looks_like_a_header_is_never_read_as_one() {
        let (memory, mut reader, mut writer) = (Plain::new(), Reader::new(RING), Writer::new(RING));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let len = if random.u8(..8) == 0 {
                random.usize(..=RING.max_record_bytes())
            } else {
                random.usize(..=24)
            };
            let offset = writer
                .reserve(&memory, len)
                .unwrap()
                .expect("the ring is empty");
            let start = writer.start(len);
            for at in (CELL..span(len)).step_by(CELL as usize) {
                let forged = header(start + at + RING.capacity * random.u64(..3), 1, 0);
                memory.store(offset - HEADER_BYTES + at as usize, forged, Relaxed);
            }
            if random.u8(..4) > 0 {
                writer.commit(&memory, len, 3);
                let slot = reader.peek(&memory).unwrap().expect("it was committed");
                assert_eq!((slot.offset, slot.len, slot.tag), (offset, len, 3));
                reader.release(&memory);
            }
            assert!(reader.peek(&memory).unwrap().is_none());
        }
    }
}
