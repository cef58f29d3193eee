//! The chunks of a table's file. The lowest free ones are used first, so that the file can be cut short.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

/// Large enough for a disk's full bandwidth, and small beside a partition.
pub(super) const CHUNK_BYTES: usize = 32 << 10;

/// Whoever reads the file holds the one that was current when it looked the records up.
pub(super) type Epoch = Arc<()>;

pub(super) struct Space {
    /// The file's length in chunks.
    end: usize,
    free: BTreeSet<u32>,
    /// Chunks that readers of an epoch, or of an earlier one, may still need.
    retired: VecDeque<(Vec<u32>, Epoch)>,
    /// The chunks of the largest partition.
    largest: usize,
}

impl Space {
    pub fn new(partition_bytes: usize) -> Self {
        Self {
            end: 0,
            free: BTreeSet::new(),
            retired: VecDeque::new(),
            largest: partition_bytes.div_ceil(CHUNK_BYTES),
        }
    }

    fn used(&self) -> usize {
        self.end - self.free.len()
    }

    /// What is kept free so that a full disk still has room to merge a partition, and so to delete rows.
    fn reserve(&self) -> usize {
        self.largest.min(self.used())
    }

    /// How long the file has to be, with a merge under way. Unless space `is_tight`, it may be a quarter longer.
    pub fn watermark(&self, is_tight: bool) -> usize {
        self.used() + 2 * self.reserve() + if is_tight { 0 } else { self.used() / 4 }
    }

    pub fn is_loose(&self) -> bool {
        self.end > self.watermark(false)
    }

    pub fn file_bytes(&self) -> u64 {
        bytes(self.end)
    }

    pub fn needed_bytes(&self) -> u64 {
        bytes(self.watermark(true))
    }

    /// Takes `count` chunks. Work that `frees` as many may have the reserve.
    pub fn take(&mut self, file: &File, count: usize, frees: usize) -> io::Result<Vec<u32>> {
        let reserve = self.largest.min(self.used() + count.saturating_sub(frees));
        let lacking = (count + reserve).saturating_sub(self.free.len());
        if count > 0
            && lacking > 0
            && let Err(error) = self.grow(file, lacking)
            && count > frees.min(self.free.len())
        {
            return Err(error);
        }
        Ok(std::iter::from_fn(|| self.free.pop_first())
            .take(count)
            .collect())
    }

    fn grow(&mut self, file: &File, count: usize) -> io::Result<()> {
        let end = u32::try_from(self.end + count).map_err(|_| Errno::FBIG)?;
        match fallocate(
            file,
            FallocateFlags::empty(),
            self.file_bytes(),
            bytes(count),
        ) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => file.set_len(bytes(end as usize))?,
            // It may have got a part.
            result => result.inspect_err(|_| _ = file.set_len(self.file_bytes()))?,
        }
        self.free.extend(self.end as u32..end);
        self.end = end as usize;
        Ok(())
    }

    /// Takes back chunks that no reader has known.
    pub fn give(&mut self, chunks: Vec<u32>) {
        self.free.extend(chunks);
    }

    pub fn retire(&mut self, chunks: Vec<u32>, epoch: Epoch) {
        self.retired.push_back((chunks, epoch));
    }

    /// Frees what readers are done with, and cuts what is free off the end of the file. Says whether it has
    /// freed anything.
    pub fn collect(&mut self, file: &File, is_tight: bool) -> bool {
        let before = self.retired.len();
        while let Some((chunks, epoch)) = self.retired.front_mut()
            && Arc::get_mut(epoch).is_some()
        {
            self.free.extend(chunks.iter());
            self.retired.pop_front();
        }
        let (watermark, mut end) = (self.watermark(is_tight), self.end);
        while end > watermark && self.free.contains(&(end as u32 - 1)) {
            end -= 1;
        }
        if end < self.end && file.set_len(bytes(end)).is_ok() {
            self.free.split_off(&(end as u32));
            self.end = end;
        }
        self.retired.len() < before
    }
}

fn bytes(chunks: usize) -> u64 {
    chunks as u64 * CHUNK_BYTES as u64
}
