//! The free ranges of a pool: best fit, with neighbours joined.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(crate) struct Extents {
    by_offset: BTreeMap<u64, u64>,
    by_len: BTreeSet<(u64, u64)>,
    free_bytes: u64,
}

impl Extents {
    pub(crate) fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    pub(crate) fn fits(&self, len: u64) -> bool {
        self.by_len
            .last()
            .is_some_and(|&(largest, _)| largest >= len)
    }

    pub(crate) fn take(&mut self, len: u64) -> Option<u64> {
        let &(found_len, offset) = self.by_len.range((len, 0)..).next()?;
        self.remove(offset, found_len);
        if found_len > len {
            self.insert(offset + len, found_len - len);
        }
        Some(offset)
    }

    pub(crate) fn give(&mut self, mut offset: u64, mut len: u64) {
        if let Some((&before, &before_len)) = self.by_offset.range(..offset).next_back()
            && before + before_len == offset
        {
            self.remove(before, before_len);
            (offset, len) = (before, len + before_len);
        }
        if let Some(&after_len) = self.by_offset.get(&(offset + len)) {
            self.remove(offset + len, after_len);
            len += after_len;
        }
        self.insert(offset, len);
    }

    fn insert(&mut self, offset: u64, len: u64) {
        self.by_offset.insert(offset, len);
        self.by_len.insert((len, offset));
        self.free_bytes += len;
    }

    fn remove(&mut self, offset: u64, len: u64) {
        self.by_offset.remove(&offset);
        self.by_len.remove(&(len, offset));
        self.free_bytes -= len;
    }
}
