//! What memory holds of the records in one range of positions: enough to find any with one read.
//!
//! ```text
//! slots:  | sorted by key, as the last merge has left them | the tail, as it was appended |
//! memory: | the position of every nth, cut to 16 bits      | 16 bits of each one's hash   |
//! ```

use std::ops::Range;

use sparsewire_store::ShelfKey;

use super::record::{Change, Extent};

/// With so many sorted records, one absent key in 16 looks like one of them.
pub(super) const MOST_RECORDS: usize = 4096;

#[derive(Default)]
pub(super) struct Partition {
    /// No other has had it, unless it is empty.
    pub id: u64,
    pub chunks: Vec<u32>,
    sorted: usize,
    /// The first and the last position of the sorted records.
    bounds: (u64, u64),
    stride: usize,
    marks: Box<[u16]>,
    tail: Vec<u16>,
    deletions: usize,
    /// The length beyond which it is merged.
    most: usize,
    /// A merge has found it damaged. It is never merged again, so that it keeps its damage.
    pub is_damaged: bool,
}

impl Partition {
    /// One of sorted keys, of which there is at least one. With a `stride` of 1 it knows most absent keys as such.
    pub fn new(id: u64, chunks: Vec<u32>, positions: &[u64], stride: usize) -> Self {
        let sorted = positions.len();
        let mut partition = Self {
            id,
            chunks,
            sorted,
            bounds: (positions[0], positions[sorted - 1]),
            stride,
            // Partitions fill at one rate, and would otherwise all be merged at once.
            most: sorted + sorted * fastrand::Rng::with_seed(id).usize(25..=50) / 100,
            ..Self::default()
        };
        partition.marks = (positions.iter().step_by(stride))
            .map(|&position| partition.mark(position))
            .collect();
        partition
    }

    pub fn len(&self) -> usize {
        self.sorted + self.tail.len()
    }

    /// It differs whenever the records do.
    pub fn version(&self) -> (u64, usize) {
        (self.id, self.len())
    }

    pub fn memory_bytes(&self) -> u64 {
        // A map's nodes are about half full.
        (2 * size_of::<Self>() + 4 * self.chunks.len() + 2 * (self.marks.len() + self.tail.len()))
            as u64
    }

    pub fn extent(&self, record_bytes: usize, slots: Range<usize>) -> Extent {
        Extent::new(self.id, &self.chunks, record_bytes, slots)
    }

    fn mark(&self, position: u64) -> u16 {
        let (first, last) = self.bounds;
        ((position - first) / (((last - first) >> 16) + 1)) as u16
    }

    /// Shows the slots that may hold `key`, the latest first.
    pub fn candidates(&self, (position, _): ShelfKey, mut visit: impl FnMut(Range<usize>)) {
        const GROUP: usize = 64;
        for (number, group) in self.tail.chunks(GROUP).enumerate().rev() {
            // Without an early exit, this compiles to vector instructions.
            if group
                .iter()
                .fold(false, |found, &it| found | (it == position as u16))
            {
                for (i, _) in group
                    .iter()
                    .enumerate()
                    .rev()
                    .filter(|it| *it.1 == position as u16)
                {
                    let slot = self.sorted + number * GROUP + i;
                    visit(slot..slot + 1);
                }
            }
        }
        if self.sorted > 0 && (self.bounds.0..=self.bounds.1).contains(&position) {
            let mark = self.mark(position);
            // Positions are hashes, so the guess is a line or two off, where a binary search would load seven.
            let guess = (self.marks.len() * usize::from(mark)) >> 16;
            let (earlier, later) = self.marks.split_at(guess);
            let below = guess - earlier.iter().rev().take_while(|&&it| it >= mark).count()
                + later.iter().take_while(|&&it| it < mark).count();
            let equal = self.marks[below..].iter().take_while(|&&it| it == mark);
            let start = below
                .checked_sub(1)
                .map_or(0, |last| last * self.stride + 1);
            let end = ((below + equal.count()) * self.stride).min(self.sorted);
            if start < end {
                visit(start..end);
            }
        }
    }

    /// Whether the changes are to be appended, rather than merged with its records.
    pub fn takes(&self, changes: &[Change]) -> bool {
        self.is_damaged
            || (self.len() + changes.len() <= self.most
                && (self.deletions + deletions(changes)) * 8 <= self.len())
    }

    /// Whether a merge might free a part of it that is worth having on a full disk.
    pub fn has_slack(&self) -> bool {
        (self.tail.len() + self.deletions) * 16 > self.sorted
    }

    /// Takes note of changes that have been written after its records, into these further chunks.
    pub fn append(&mut self, changes: &[Change], chunks: &[u32]) {
        self.tail.reserve_exact(changes.len());
        self.tail
            .extend(changes.iter().map(|change| change.0.0 as u16));
        self.chunks.reserve_exact(chunks.len());
        self.chunks.extend_from_slice(chunks);
        self.deletions += deletions(changes);
    }
}

fn deletions(changes: &[Change]) -> usize {
    changes.iter().filter(|change| change.1.is_none()).count()
}
