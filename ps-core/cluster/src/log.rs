//! The entries that a copy has yet to apply, or that another may yet need.

use std::collections::VecDeque;
use std::sync::Arc;

use sparsewire_protocol::Frame;

/// What an entry counts for beside its bytes.
const OVERHEAD_BYTES: u64 = 128;

#[derive(Clone)]
pub(crate) struct Entry {
    /// The term in which it was made. Entries of one index and term are the same, and so are all before them.
    pub term: u64,
    /// The move whose new copy alone needs it. The others get an empty one in its place.
    pub learner: Option<u64>,
    pub frame: Arc<Frame>,
}

/// Entries are numbered from 1.
#[derive(Default)]
pub(crate) struct Log {
    /// The last entry that was trimmed, with its term and its end.
    base: (u64, u64, u64),
    /// Each with its end: the bytes of all entries up to there.
    entries: VecDeque<(Entry, u64)>,
}

impl Log {
    /// One whose first entry will follow `index`.
    pub fn after(index: u64) -> Self {
        Self {
            base: (index, 0, 0),
            entries: VecDeque::new(),
        }
    }

    pub fn last(&self) -> u64 {
        self.base.0 + self.entries.len() as u64
    }

    fn at(&self, index: u64) -> Option<&(Entry, u64)> {
        self.entries
            .get(index.checked_sub(self.base.0 + 1)? as usize)
    }

    pub fn get(&self, index: u64) -> Option<&Entry> {
        self.at(index).map(|(entry, _)| entry)
    }

    pub fn term_at(&self, index: u64) -> Option<u64> {
        let trimmed = (index == self.base.0).then_some(self.base.1);
        self.get(index).map(|entry| entry.term).or(trimmed)
    }

    fn end(&self, index: u64) -> u64 {
        self.at(index.min(self.last()))
            .map_or(self.base.2, |it| it.1)
    }

    /// The bytes that it holds of the entries after `from`, up to `to`.
    pub fn bytes(&self, from: u64, to: u64) -> u64 {
        self.end(to).saturating_sub(self.end(from))
    }

    pub fn push(&mut self, entry: Entry) {
        let end = self.end(u64::MAX) + entry.frame.bytes().len() as u64 + OVERHEAD_BYTES;
        self.entries.push_back((entry, end));
    }

    /// Drops the entries after `index`.
    pub fn truncate(&mut self, index: u64) {
        self.entries
            .truncate(index.saturating_sub(self.base.0) as usize);
    }

    /// Drops those up to `index`.
    pub fn trim(&mut self, index: u64) {
        while self.base.0 < index
            && let Some((entry, end)) = self.entries.pop_front()
        {
            self.base = (self.base.0 + 1, entry.term, end);
        }
    }
}
