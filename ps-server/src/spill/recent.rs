//! What has just been read. A request's rows are read ahead of it, and it must not go to the disk again for keys
//! that were not there, or for a scan.

use std::collections::VecDeque;
use std::sync::Arc;

use sparsewire_store::ShelfKey;

use super::channel::Buffer;
use super::record::Extent;

/// Every read looks through them.
const MOST_SCANS: usize = 32;

/// Some keys that have no row on disk, with their shelves' numbers, which are never 0.
pub(super) struct Absences(Vec<(u64, u64)>);

impl Absences {
    pub fn new(bytes: u64) -> Self {
        Self(vec![(0, 0); bytes as usize / 16 + 1])
    }

    fn place(&mut self, shelf: u64, (position, _): ShelfKey) -> &mut (u64, u64) {
        let at = position.wrapping_add(shelf) % self.0.len() as u64;
        &mut self.0[at as usize]
    }

    pub fn contains(&mut self, shelf: u64, key: ShelfKey) -> bool {
        *self.place(shelf, key) == (shelf, key.1)
    }

    pub fn insert(&mut self, shelf: u64, key: ShelfKey) {
        *self.place(shelf, key) = (shelf, key.1);
    }

    pub fn remove(&mut self, shelf: u64, key: ShelfKey) {
        if self.contains(shelf, key) {
            *self.place(shelf, key) = (0, 0);
        }
    }
}

/// A whole partition, verified.
pub(super) struct Scanned {
    pub extent: Extent,
    pub blocks: Buffer,
    pub live: Vec<(ShelfKey, usize)>,
}

impl Scanned {
    fn bytes(&self) -> u64 {
        (self.extent.bytes() + size_of_val(&*self.live)) as u64
    }

    pub fn version(&self) -> (u64, usize) {
        (self.extent.partition, self.extent.slots.end)
    }

    /// Its rows from `first` on.
    pub fn rows(&self, first: ShelfKey) -> impl Iterator<Item = (ShelfKey, &[u8])> {
        let start = self.live.partition_point(|it| it.0 < first);
        self.extent.rows(self.blocks.bytes(), &self.live[start..])
    }
}

/// The partitions that were scanned last.
#[derive(Clone)]
pub(super) struct Scans {
    most_bytes: u64,
    partitions: VecDeque<Arc<Scanned>>,
}

impl Scans {
    pub fn new(most_bytes: u64) -> Self {
        Self {
            most_bytes,
            partitions: VecDeque::new(),
        }
    }

    pub fn get(&self, version: (u64, usize)) -> Option<&Arc<Scanned>> {
        self.partitions.iter().find(|it| it.version() == version)
    }

    pub fn insert(&mut self, scanned: Arc<Scanned>) {
        self.partitions.truncate(MOST_SCANS - 1);
        self.partitions.push_front(scanned);
        let mut bytes = 0;
        self.partitions.retain(|it| {
            bytes += it.bytes();
            bytes <= self.most_bytes.max(it.bytes())
        });
    }
}
