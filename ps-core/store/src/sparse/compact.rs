//! Gives the pool back the memory that a sparse table's removed rows have left, while the table goes on serving.
//!
//! A first pass over the index sweeps its pages and merges those that are nearly empty. A second moves the rows
//! of the last chunks into the gaps of the others, each under its bucket's lock, so that a reader of the old
//! place discards its copy.

use std::ops::Range;

use super::Sparse;
use crate::header::Form;
use crate::index::PageRef;
use crate::sync::Relaxed;

/// At the memory limit, a table is compacted if one row in so many is vacant.
const WORTHWHILE: u64 = 64;

/// How far a compaction has come.
#[derive(Default)]
pub(super) struct Compaction {
    shard: usize,
    hash: u64,
    /// In the second pass, the ids that rows move out of.
    doomed: Option<Range<u32>>,
    /// Those of them that no shard had.
    vacant: Vec<u32>,
}

impl Sparse {
    pub(crate) fn is_wasteful(&self) -> bool {
        let capacity = self.chunks.lock().capacity;
        let vacant = capacity.saturating_sub(self.len().saturating_sub(self.tier_rows()));
        vacant.min(self.departures.load(Relaxed)) * WORTHWHILE > capacity
            || self.compaction.lock().is_some()
    }

    /// Says whether it has freed anything.
    pub(crate) fn compact(&self) -> bool {
        let before = self.arena.bytes();
        while self.compact_step() {}
        self.arena.bytes() < before
    }

    /// Works on one page, and says whether there is more to do. Any thread may take the next step.
    pub(crate) fn compact_step(&self) -> bool {
        let mut current = self.compaction.lock();
        let progress = current.get_or_insert_with(|| {
            self.departures.store(0, Relaxed);
            Compaction::default()
        });
        let (shard, at) = (progress.shard, progress.hash);
        let last = match &progress.doomed {
            None => self.shards[shard]
                .growth
                .lock()
                .tidy(self.context(shard), at),
            Some(doomed) => self.vacate(shard, at, doomed),
        };
        (progress.shard, progress.hash) =
            (shard + usize::from(last == u64::MAX), last.wrapping_add(1));
        if progress.shard < self.shards.len() || (progress.doomed.is_none() && self.doom(progress))
        {
            return true;
        }
        self.free(std::mem::take(&mut progress.vacant));
        *current = None;
        false
    }

    /// Starts the second pass, unless no row has to move.
    fn doom(&self, progress: &mut Compaction) -> bool {
        for (number, shard) in self.shards.iter().enumerate() {
            shard
                .growth
                .lock()
                .give_rows(self.context(number), usize::MAX);
        }
        let mut chunks = self.chunks.lock();
        progress.vacant = chunks.doom(&self.geometry);
        let doomed = chunks.doomed.clone();
        drop(chunks);
        self.shards
            .iter()
            .for_each(|shard| _ = shard.growth.lock().doom(doomed.clone()));
        progress.shard = 0;
        progress.doomed = Some(doomed.clone());
        !doomed.is_empty()
    }

    /// Moves a page's rows out of `doomed`, and returns its last hash.
    fn vacate(&self, shard: usize, at: u64, doomed: &Range<u32>) -> u64 {
        let (context, mut growth) = (self.context(shard), self.shards[shard].growth.lock());
        let (mut keys, mut words) = (Vec::new(), Vec::new());
        let last = growth.list(context, at, |entry, _| {
            keys.extend(doomed.contains(&entry.row).then_some(entry.key))
        });
        for key in keys {
            let Ok(to) = growth.take_row(context) else {
                break;
            };
            // Taking a row may have swept the key away.
            let Some(mut slot) = growth
                .locate(context, key)
                .and_then(|it| it.bucket().lock(key))
            else {
                growth.free_row(to);
                continue;
            };
            let from = slot.row();
            self.record(from).edit(slot.guard(), |weights, state, _| {
                words.clear();
                words.extend_from_slice(weights);
                words.extend_from_slice(state);
            });
            self.record(to).edit(slot.guard(), |weights, state, _| {
                weights.copy_from_slice(&words[..weights.len()]);
                state.copy_from_slice(&words[weights.len()..]);
            });
            for which in 0..self.geometry.tags {
                let tags = self.tags();
                tags.word(to, which)
                    .store(tags.word(from, which).load(Relaxed), Relaxed);
            }
            slot.set_row(to);
            growth.free_row(from);
        }
        last
    }

    /// Frees the blocks that a growing shard's pages have left, unless that would mean waiting.
    pub(super) fn free_retired(&self, shard: usize) {
        let growth = &self.shards[shard].growth;
        let is_due = growth.lock().has_many_retired();
        if is_due && let Some(_alone) = self.freeing.try_write() {
            let pages = growth.lock().take_retired(self.context(shard));
            self.free_pages(&pages);
        }
    }

    /// The caller has `freeing` alone.
    fn free_pages(&self, pages: &[PageRef]) {
        if !pages.is_empty() {
            self.arena.header().change_form(Form::compacted);
        }
        pages.iter().for_each(|page| self.arena.free(page.offset()));
    }

    fn free(&self, mut vacant: Vec<u32>) {
        let mut pages = Vec::new();
        for (number, shard) in self.shards.iter().enumerate() {
            let mut growth = shard.growth.lock();
            vacant.append(&mut growth.doom(0..0));
            pages.append(&mut growth.take_retired(self.context(number)));
            // What reservations have kept is for the next time.
            self.departures.fetch_add(growth.garbage() as u64, Relaxed);
        }
        let _alone = self.freeing.write();
        self.free_pages(&pages);
        self.chunks.lock().free(&self.arena, &self.geometry, vacant);
    }
}
