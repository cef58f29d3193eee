//! Records as they lie in a file.
//!
//! ```text
//! | checksum: u64 | position: u64 | key: u64 | row |
//! ```
//!
//! The checksum also depends on the record's partition and slot, so what an earlier partition has left in the same
//! place cannot pass for it. A deletion has the checksum's complement.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use sparsewire_protocol::hash_key;
use sparsewire_store::ShelfKey;

use super::channel::BLOCK_BYTES;
use super::queue::Span;
use super::space::CHUNK_BYTES;

pub(super) const HEADER_BYTES: usize = 24;

/// A key's row, or `None` if that is deleted.
pub(super) type Change = (ShelfKey, Option<Arc<[u8]>>);

/// Some consecutive slots of a partition, and the blocks of the file that hold them.
pub(super) struct Extent {
    pub partition: u64,
    pub slots: Range<usize>,
    record_bytes: usize,
    /// Offsets and lengths.
    pieces: SmallVec<[(u64, usize); 1]>,
}

impl Extent {
    pub fn new(partition: u64, chunks: &[u32], record_bytes: usize, slots: Range<usize>) -> Self {
        let mut at = slots.start * record_bytes / BLOCK_BYTES * BLOCK_BYTES;
        let end = (slots.end * record_bytes).next_multiple_of(BLOCK_BYTES);
        let mut pieces = SmallVec::<[(u64, usize); 1]>::new();
        while at < end {
            let (chunk, inside) = (chunks[at / CHUNK_BYTES], at % CHUNK_BYTES);
            let offset = u64::from(chunk) * CHUNK_BYTES as u64 + inside as u64;
            let len = (CHUNK_BYTES - inside).min(end - at);
            match pieces.last_mut() {
                Some(last) if last.0 + last.1 as u64 == offset => last.1 += len,
                _ => pieces.push((offset, len)),
            }
            at += len;
        }
        Self {
            partition,
            slots,
            record_bytes,
            pieces,
        }
    }

    /// The length of its blocks.
    pub fn bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.1).sum()
    }

    /// What moves its blocks to or from a buffer, from `at` on.
    pub fn spans(&self, mut at: usize) -> impl Iterator<Item = Span> {
        self.pieces.iter().map(move |&(offset, len)| {
            at += len;
            Span {
                offset,
                at: at - len,
                len,
            }
        })
    }

    /// The bytes of earlier slots in its first block.
    pub fn lead(&self) -> usize {
        self.slots.start * self.record_bytes % BLOCK_BYTES
    }

    fn place(&self, slot: usize) -> Range<usize> {
        let start = self.lead() + (slot - self.slots.start) * self.record_bytes;
        start..start + self.record_bytes
    }

    fn checksum(&self, slot: usize, record: &[u8]) -> u64 {
        let place = self.partition.rotate_left(32) ^ slot as u64;
        hash_key(&record[8..], 0) ^ place.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    /// Fills its `blocks`, after the lead, with a record for each slot.
    pub fn encode<'a>(
        &self,
        blocks: &mut [u8],
        records: impl Iterator<Item = (ShelfKey, Option<&'a [u8]>)>,
    ) {
        for (slot, ((position, key), row)) in self.slots.clone().zip(records) {
            let record = &mut blocks[self.place(slot)];
            record[8..16].copy_from_slice(&position.to_le_bytes());
            record[16..24].copy_from_slice(&key.to_le_bytes());
            match row {
                Some(row) => record[HEADER_BYTES..].copy_from_slice(row),
                None => record[HEADER_BYTES..].fill(0),
            }
            let sum = self.checksum(slot, record);
            record[..8].copy_from_slice(&if row.is_some() { sum } else { !sum }.to_le_bytes());
        }
        blocks[self.place(self.slots.end).start..self.bytes()].fill(0);
    }

    fn key(&self, blocks: &[u8], slot: usize) -> ShelfKey {
        let record = &blocks[self.place(slot)];
        (word(record, 1), word(record, 2))
    }

    fn row<'a>(&self, blocks: &'a [u8], slot: usize) -> &'a [u8] {
        &blocks[self.place(slot)][HEADER_BYTES..]
    }

    /// Checks a record, and says whether it has a row.
    fn verify(&self, blocks: &[u8], slot: usize) -> io::Result<bool> {
        let record = &blocks[self.place(slot)];
        match word(record, 0) ^ self.checksum(slot, record) {
            0 => Ok(true),
            u64::MAX => Ok(false),
            _ => Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "a record has the wrong checksum",
            )),
        }
    }

    /// The row or the deletion of `key`, if it has either. Its keys are distinct.
    pub fn find<'a>(
        &self,
        blocks: &'a [u8],
        key: ShelfKey,
    ) -> io::Result<Option<Option<&'a [u8]>>> {
        if let Some(slot) = self
            .slots
            .clone()
            .find(|&slot| self.key(blocks, slot) == key)
        {
            return Ok(Some(
                self.verify(blocks, slot)?.then(|| self.row(blocks, slot)),
            ));
        }
        // The damage may be in the very key.
        (self.slots.clone()).try_for_each(|slot| self.verify(blocks, slot).map(drop))?;
        Ok(None)
    }

    /// The slot of each key's last record, unless that is a deletion, in the order of the keys.
    pub fn live(&self, blocks: &[u8]) -> io::Result<Vec<(ShelfKey, usize)>> {
        let mut records = Vec::with_capacity(self.slots.len());
        for slot in self.slots.clone() {
            records.push((
                self.key(blocks, slot),
                self.verify(blocks, slot)?.then_some(slot),
            ));
        }
        records.sort_by_key(|record| record.0);
        let latest = records.chunk_by(|a, b| a.0 == b.0).filter_map(<[_]>::last);
        Ok(latest
            .filter_map(|&(key, slot)| Some((key, slot?)))
            .collect())
    }

    /// The rows of some [live](Self::live) slots.
    pub fn rows<'a>(
        &'a self,
        blocks: &'a [u8],
        live: &'a [(ShelfKey, usize)],
    ) -> impl Iterator<Item = (ShelfKey, &'a [u8])> {
        live.iter()
            .map(|&(key, slot)| (key, self.row(blocks, slot)))
    }
}

/// Whether reading again would give the same error.
pub(super) fn is_damage(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof
    )
}

fn word(record: &[u8], number: usize) -> u64 {
    u64::from_le_bytes(record.as_chunks().0[number])
}

/// Rows in the order of their keys, after changes that are in that order too.
pub(super) fn overlay<'a>(
    rows: impl Iterator<Item = (ShelfKey, &'a [u8])>,
    changes: &'a [Change],
) -> impl Iterator<Item = (ShelfKey, &'a [u8])> {
    let (mut rows, mut changes) = (rows.peekable(), changes.iter().peekable());
    std::iter::from_fn(move || {
        while let Some((key, row)) =
            changes.next_if(|it| rows.peek().is_none_or(|row| it.0 <= row.0))
        {
            rows.next_if(|row| row.0 == *key);
            if let Some(row) = row {
                return Some((*key, &**row));
            }
        }
        rows.next()
    })
}
