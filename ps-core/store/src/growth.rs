//! Changes the structure of one shard of a sparse table: gives keys slots and rows, splits pages, and sweeps
//! hidden slots. One thread does so at a time, and while it holds [`Growth`] no key moves.

use std::collections::VecDeque;
use std::ops::Range;

use parking_lot::Mutex;

use crate::OutOfMemory;
use crate::arena::Arena;
use crate::bucket::{Bucket, Entry, NO_ROW, OVERFLOWED, SLOTS};
use crate::chunks::{ChunkList, Geometry};
use crate::header::BlockRef;
use crate::index::{Directory, Hint, PAGE_LOG2, Probe, hash, prefix};
use crate::prefetch::{Lines, prefetch};
use crate::reservation::Tickets;
use crate::space::{LINE_BYTES, own};
use crate::sync::{MODELLED, Release};
use crate::version::Guard;

/// A table starts with one page of `2^n` buckets, which doubles until it is full-sized.
const FIRST_PAGE_LOG2: u32 = if MODELLED { 0 } else { 2 };
/// Enough pages for every row id. It bounds what keys with colliding hashes can cost.
const MAX_DEPTH: u32 = 23;
const FIRST_CHUNK_BYTES: u64 = if MODELLED { 1 } else { 512 };
/// Sweeping a page for a row or two costs more than it saves, until one slot in this many is garbage.
const GARBAGE_SHARE: usize = 16;
/// The most pages that are swept in vain before a new chunk is tried.
const SWEEPS_BEFORE_GROWING: usize = 4;

#[derive(Clone, Copy)]
struct Page {
    block: BlockRef,
    /// It holds the hashes whose first `depth` bits are `prefix`.
    prefix: usize,
    depth: u32,
    /// Slots that have a row.
    used: usize,
    /// At least as many as the slots that were left hidden.
    garbage: usize,
    is_queued: bool,
    /// The oldest ticket at its last sweep. Another sweep is useless until that is handed back.
    swept_at: u64,
}

impl Page {
    /// Up to 27/32 full, six keys in seven are in their home bucket, on average over a page's life.
    fn split_at(&self) -> usize {
        self.block.len() * SLOTS * 27 / 32
    }

    /// How full it may get when there is no memory to split it.
    fn full_at(&self) -> usize {
        self.block.len() * SLOTS * 31 / 32
    }
}

/// A bucket being laid out in private memory.
#[derive(Clone, Copy)]
struct Draft {
    entries: [Entry; SLOTS],
    len: usize,
    flags: u32,
}

/// What a change of structure needs from its table.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) arena: &'a Arena,
    pub(crate) geometry: &'a Geometry,
    pub(crate) tickets: &'a Tickets,
    pub(crate) seed: u64,
    pub(crate) shard: usize,
    /// Row ids are the whole table's, so a shard takes this lock once for each chunk.
    pub(crate) chunks: &'a Mutex<ChunkList>,
}

impl<'a> Context<'a> {
    fn buckets(self, page: BlockRef) -> impl Iterator<Item = Bucket<'a>> {
        let span = own(page.span(self.arena.space(), LINE_BYTES));
        (0..page.len()).map(move |i| Bucket(span.line(i)))
    }

    fn publish(self, directory: BlockRef) {
        let header = self.arena.header();
        if self.geometry.sharding.count() == 1 {
            header.set_index(directory);
        } else {
            let list = own(header.index().span(self.arena.space(), 8));
            list.u64(self.shard).store(directory.0, Release);
        }
    }

    fn allocate_page(self, log2: u32) -> Result<BlockRef, OutOfMemory> {
        Ok(BlockRef::new(
            self.arena.allocate((LINE_BYTES as u64) << log2)?,
            log2,
        ))
    }

    /// Writes `entries` over a page, and gives each bucket's flags to `publish`.
    fn write_page(
        self,
        page: BlockRef,
        entries: &[Entry],
        mut publish: impl FnMut(usize, Bucket<'a>, u32),
    ) {
        let empty = Draft {
            entries: [Entry::EMPTY; SLOTS],
            len: 0,
            flags: 0,
        };
        let (mut drafts, mask) = (vec![empty; page.len()], page.len() - 1);
        for &entry in entries {
            let mut at = hash(self.seed, entry.key) as usize & mask;
            while drafts[at].len == SLOTS {
                drafts[at].flags |= OVERFLOWED;
                at = (at + 1) & mask;
            }
            let draft = &mut drafts[at];
            draft.entries[draft.len] = entry;
            draft.flags |= u32::from(entry.is_live) << draft.len;
            draft.len += 1;
        }
        for (i, (bucket, draft)) in self.buckets(page).zip(&drafts).enumerate() {
            (0..SLOTS).for_each(|slot| bucket.write(slot, draft.entries[slot]));
            publish(i, bucket, draft.flags);
        }
    }

    /// Fills a page that readers cannot reach yet.
    fn write_new_page(self, page: BlockRef, entries: &[Entry]) {
        self.write_page(page, entries, |_, bucket, flags| {
            bucket.version().init(flags)
        });
    }
}

/// How a page is rebuilt.
enum Rebuild {
    InPlace,
    /// Into this larger block.
    Move(BlockRef),
    /// With the upper half of its hashes going to this block.
    Split(BlockRef),
}

pub(crate) struct Growth {
    directory: BlockRef,
    /// The directory again, as indices into `pages`.
    routes: Vec<u32>,
    pages: Vec<Page>,
    /// The pages that have garbage.
    queue: VecDeque<usize>,
    garbage: usize,
    /// Its rows, in use or not.
    capacity: u64,
    /// The ids of the last chunk that were never used.
    fresh_rows: Range<u32>,
    free_rows: Vec<u32>,
}

impl Growth {
    pub(crate) fn new(table: Context<'_>) -> Result<Self, OutOfMemory> {
        let block = table.allocate_page(FIRST_PAGE_LOG2)?;
        table.write_new_page(block, &[]);
        let page = Page {
            block,
            prefix: 0,
            depth: 0,
            used: 0,
            garbage: 0,
            is_queued: false,
            swept_at: 0,
        };
        let mut growth = Self {
            directory: BlockRef::new(table.arena.allocate(8)?, 0),
            routes: vec![0],
            pages: vec![page],
            queue: VecDeque::new(),
            garbage: 0,
            capacity: 0,
            fresh_rows: 0..0,
            free_rows: Vec::new(),
        };
        growth.route(table, 0);
        table.publish(growth.directory);
        Ok(growth)
    }

    fn page_of(&self, hash: u64) -> usize {
        self.routes[prefix(hash, self.directory.log2())] as usize
    }

    #[inline]
    fn home<'a>(&self, table: Context<'a>, hash: u64) -> Probe<'a> {
        // Not from `pages`: a lookup has just had the shared directory in cache.
        let space = table.arena.space();
        let page = own(Directory::at(space, self.directory)).page(hash);
        own(Probe::home(space, page, hash))
    }

    /// Starts loading the buckets that claiming a group of keys will most likely need.
    pub(crate) fn prefetch(&self, table: Context<'_>, keys: impl Iterator<Item = u64>) {
        for hash in keys.map(|key| hash(table.seed, key)) {
            let home = self.home(table, hash).bucket().version().as_ptr();
            Lines::of(2 * LINE_BYTES).each(home, prefetch);
            prefetch(&self.pages[self.page_of(hash)].used);
        }
    }

    /// The bucket in which `key` has a slot, live or hidden.
    pub(crate) fn locate<'a>(&self, table: Context<'a>, key: u64) -> Option<Probe<'a>> {
        let mut probe = self.home(table, hash(table.seed, key));
        // A page is never full, so some bucket has not overflowed.
        while probe.bucket().find(key).is_none() {
            if probe.bucket().version().snapshot().flags() & OVERFLOWED == 0 {
                return None;
            }
            probe = probe.next();
        }
        Some(probe)
    }

    /// Calls `visit` with the live keys of the page that holds `hash`. Returns the page's last
    /// hash.
    pub(crate) fn list(
        &self,
        table: Context<'_>,
        hash: u64,
        mut visit: impl FnMut(u64, Hint),
    ) -> u64 {
        let page = &self.pages[self.page_of(hash)];
        for (i, bucket) in table.buckets(page.block).enumerate() {
            let flags = bucket.version().snapshot().flags();
            let offset = page.block.offset() + (i * LINE_BYTES) as u64;
            for slot in (0..SLOTS).filter(|slot| flags & 1 << slot != 0) {
                visit(bucket.key(slot), Hint::near(offset, bucket.row(slot)));
            }
        }
        hash | u64::MAX >> page.depth
    }

    /// Tells pages of the slots that were left hidden in them.
    pub(crate) fn note_garbage(&mut self, table: Context<'_>) {
        for key in table.tickets.take_abandoned() {
            let index = self.page_of(hash(table.seed, key));
            self.set_garbage(index, self.pages[index].garbage + 1);
        }
    }

    fn set_garbage(&mut self, index: usize, garbage: usize) {
        let page = &mut self.pages[index];
        let garbage = garbage.min(page.used);
        self.garbage = self.garbage - page.garbage + garbage;
        page.garbage = garbage;
        if garbage > 0 && !std::mem::replace(&mut page.is_queued, true) {
            self.queue.push_back(index);
        }
    }

    /// How many more keys could get rows with no more memory, at best.
    pub(crate) fn spare_rows(&self) -> usize {
        self.free_rows.len() + self.fresh_rows.len() + self.garbage
    }

    /// Makes sure that `key` has a slot for as long as `ticket` is open.
    pub(crate) fn claim(
        &mut self,
        table: Context<'_>,
        key: u64,
        ticket: u64,
    ) -> Result<Hint, OutOfMemory> {
        if let Some(probe) = self.locate(table, key) {
            let mut slot = probe.bucket().lock(key).expect("keys do not move");
            slot.keep_for(ticket);
            return Ok(Hint::near(probe.offset(), slot.row()));
        }
        let hash = hash(table.seed, key);
        self.make_room(table, hash)?;
        let row = self.take_row(table)?;
        let mut probe = self.home(table, hash);
        loop {
            let (bucket, version) = (probe.bucket(), probe.bucket().version());
            if let Some(slot) = bucket.find_empty() {
                let _guard = version.lock();
                bucket.write(
                    slot,
                    Entry {
                        key,
                        row,
                        is_live: false,
                        payload: ticket,
                    },
                );
                break;
            }
            if version.snapshot().flags() & OVERFLOWED == 0 {
                let mut guard = version.lock();
                guard.set_flags(guard.flags() | OVERFLOWED);
            }
            probe = probe.next();
        }
        let index = self.page_of(hash);
        self.pages[index].used += 1;
        Ok(Hint::near(probe.offset(), row))
    }

    /// Makes room for one more slot in the page of `hash`.
    fn make_room(&mut self, table: Context<'_>, hash: u64) -> Result<(), OutOfMemory> {
        loop {
            let index = self.page_of(hash);
            let page = self.pages[index];
            if page.used < page.split_at() {
                return Ok(());
            }
            if page.garbage * GARBAGE_SHARE >= page.used && self.sweep(table, index) {
                continue;
            }
            if let Err(error) = self.enlarge(table, index) {
                let has_room = page.used < page.full_at() || self.sweep(table, index);
                return if has_room { Ok(()) } else { Err(error) };
            }
        }
    }

    fn enlarge(&mut self, table: Context<'_>, index: usize) -> Result<(), OutOfMemory> {
        let Page { block, depth, .. } = self.pages[index];
        let how = if block.log2() < PAGE_LOG2 {
            Rebuild::Move(table.allocate_page(block.log2() + 1)?)
        } else {
            if depth == self.directory.log2() {
                self.double_directory(table)?;
            }
            Rebuild::Split(table.allocate_page(PAGE_LOG2)?)
        };
        self.rebuild(table, index, how);
        Ok(())
    }

    fn double_directory(&mut self, table: Context<'_>) -> Result<(), OutOfMemory> {
        let depth = self.directory.log2() + 1;
        if depth > MAX_DEPTH {
            return Err(table.arena.pool.out_of_memory(8 << depth));
        }
        self.directory = BlockRef::new(table.arena.allocate(8 << depth)?, depth);
        self.routes = vec![0; 1 << depth];
        (0..self.pages.len()).for_each(|index| self.route(table, index));
        table.publish(self.directory);
        Ok(())
    }

    /// Points a page's entries of the directory at it.
    fn route(&mut self, table: Context<'_>, index: usize) {
        let page = &self.pages[index];
        let entries = own(self.directory.span(table.arena.space(), 8));
        let spread = self.directory.log2() - page.depth;
        for at in page.prefix << spread..(page.prefix + 1) << spread {
            self.routes[at] = index as u32;
            entries.u64(at).store(page.block.0, Release);
        }
    }

    /// Frees the hidden slots of a page that no reservation needs, and says whether there were any.
    fn sweep(&mut self, table: Context<'_>, index: usize) -> bool {
        let Page {
            used,
            garbage,
            swept_at,
            ..
        } = self.pages[index];
        if garbage > 0 && swept_at != table.tickets.oldest() {
            self.rebuild(table, index, Rebuild::InPlace);
        }
        self.pages[index].used < used
    }

    /// Lays a page out anew, without the hidden slots that no reservation needs. Every bucket stays locked
    /// until the keys and the directory are in place, which is what lets readers trust a miss.
    fn rebuild(&mut self, table: Context<'_>, index: usize, how: Rebuild) {
        let (old, oldest) = (self.pages[index], table.tickets.oldest());
        let mut guards: Vec<Guard<'_>> = table
            .buckets(old.block)
            .map(|b| b.version().lock())
            .collect();

        // The keys that stay in the old block, and those that go to the new one.
        let mut parts = [Vec::with_capacity(old.used), Vec::with_capacity(old.used)];
        let mut hidden = [0; 2];
        for (bucket, guard) in table.buckets(old.block).zip(&guards) {
            for entry in (0..SLOTS).map(|slot| bucket.entry(slot, guard.flags())) {
                if entry.row == NO_ROW {
                    break;
                } else if !entry.is_live && entry.payload < oldest {
                    self.free_rows.push(entry.row);
                    continue;
                }
                let part = match how {
                    Rebuild::InPlace => 0,
                    Rebuild::Move(_) => 1,
                    Rebuild::Split(_) => prefix(hash(table.seed, entry.key), old.depth + 1) & 1,
                };
                parts[part].push(entry);
                hidden[part] += usize::from(!entry.is_live);
            }
        }

        if let Rebuild::Move(block) | Rebuild::Split(block) = how {
            table.write_new_page(block, &parts[1]);
        }
        table.write_page(old.block, &parts[0], |i, _, flags| {
            guards[i].set_flags(flags)
        });
        let settle = |growth: &mut Self, index: usize, part: usize| {
            let page = &mut growth.pages[index];
            (page.used, page.swept_at) = (parts[part].len(), oldest);
            growth.set_garbage(index, hidden[part].min(old.garbage));
        };
        match how {
            Rebuild::InPlace => settle(self, index, 0),
            Rebuild::Move(block) => {
                self.pages[index].block = block;
                self.route(table, index);
                settle(self, index, 1);
            }
            Rebuild::Split(block) => {
                let lower = Page {
                    prefix: old.prefix * 2,
                    depth: old.depth + 1,
                    ..old
                };
                let upper = Page {
                    block,
                    prefix: lower.prefix + 1,
                    garbage: 0,
                    is_queued: false,
                    ..lower
                };
                let upper_index = self.pages.len();
                self.pages[index] = lower;
                self.pages.push(upper);
                self.route(table, upper_index);
                settle(self, index, 0);
                settle(self, upper_index, 1);
            }
        }
    }

    fn take_row(&mut self, table: Context<'_>) -> Result<u32, OutOfMemory> {
        loop {
            if let Some(row) = self.free_rows.pop().or_else(|| self.fresh_rows.next()) {
                return Ok(row);
            }
            let is_littered = (self.garbage * GARBAGE_SHARE) as u64 >= self.capacity;
            if !(is_littered && self.sweep_queue(table, SWEEPS_BEFORE_GROWING))
                && let Err(error) = self.add_chunk(table)
                && !self.sweep_queue(table, usize::MAX)
            {
                return Err(error);
            }
        }
    }

    /// Whether it has a row ready for a new key.
    pub(crate) fn has_row(&self) -> bool {
        !self.free_rows.is_empty() || !self.fresh_rows.is_empty()
    }

    /// Gives up a row that it has no key for.
    pub(crate) fn take_spare_row(&mut self, table: Context<'_>) -> Option<u32> {
        if !self.has_row() {
            self.sweep_queue(table, usize::MAX);
        }
        let row = self.free_rows.pop().or_else(|| self.fresh_rows.next())?;
        self.capacity -= 1;
        Some(row)
    }

    /// Takes over another shard's spare rows.
    pub(crate) fn adopt(&mut self, rows: &[u32]) {
        self.free_rows.extend_from_slice(rows);
        self.capacity += rows.len() as u64;
    }

    /// Sweeps pages in turn until one gives a row.
    fn sweep_queue(&mut self, table: Context<'_>, max_pages: usize) -> bool {
        (0..self.queue.len().min(max_pages)).any(|_| {
            let Some(index) = self.queue.pop_front() else {
                return false;
            };
            self.pages[index].is_queued = false;
            let freed = self.sweep(table, index);
            self.set_garbage(index, self.pages[index].garbage);
            freed
        })
    }

    /// Adds an eighth to the rows, or whatever the pool still has.
    fn add_chunk(&mut self, table: Context<'_>) -> Result<(), OutOfMemory> {
        let Context {
            arena, geometry, ..
        } = table;
        let mut chunks = table.chunks.lock();
        let first = (chunks.len() as u64) << geometry.chunk_shift;
        let rows = (self.capacity / 8).max(FIRST_CHUNK_BYTES / geometry.row_bytes());
        let mut rows = rows.clamp(1, geometry.chunk_rows());
        if first + rows >= u64::from(NO_ROW) {
            return Err(arena.pool.out_of_memory(geometry.row_bytes()));
        }
        while let Err(error) = chunks.push(arena, geometry, rows, Arena::allocate) {
            rows /= 2;
            if rows == 0 {
                return Err(error);
            }
        }
        self.capacity += rows;
        self.fresh_rows = first as u32..(first + rows) as u32;
        Ok(())
    }
}
