//! Changes the structure of one shard of a sparse table: gives keys slots and rows, splits pages, and sweeps
//! hidden slots. One thread does so at a time, and while it holds [`Growth`] no key moves.

mod rebuild;
mod supply;

use std::collections::VecDeque;

use parking_lot::Mutex;

use self::supply::Supply;
use crate::OutOfMemory;
use crate::arena::Arena;
use crate::bucket::{Bucket, Entry, NO_ROW, OVERFLOWED, SLOTS};
use crate::chunks::{ChunkList, Geometry};
use crate::header::BlockRef;
use crate::index::{Directory, Hint, PageRef, Probe, hash, prefix};
use crate::prefetch::{Lines, prefetch};
use crate::reservation::Tickets;
use crate::space::{LINE_BYTES, own};
use crate::sync::{MODELLED, Release};

/// A table starts with one page of so many buckets, which grows until it is full-sized.
const FIRST_PAGE_LEN: usize = if MODELLED { 1 } else { 4 };
/// Sweeping a page for a row or two costs more than it saves, until one slot in this many is garbage.
const GARBAGE_SHARE: usize = 16;

#[derive(Clone, Copy)]
struct Page {
    block: PageRef,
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

/// Up to 27/32 full, six keys in seven are in their home bucket, on average over a page's life.
fn split_at(buckets: usize) -> usize {
    buckets * SLOTS * 27 / 32
}

impl Page {
    /// How full it may get when there is no memory to split it.
    fn full_at(&self) -> usize {
        self.block.len() * SLOTS * 31 / 32
    }

    fn first_hash(&self) -> u64 {
        (self.prefix as u64).rotate_right(self.depth)
    }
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
    fn buckets(self, page: PageRef) -> impl Iterator<Item = Bucket<'a>> {
        let span = own(page.buckets(self.arena.space()));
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
}

pub(crate) struct Growth {
    directory: BlockRef,
    /// The directory again, as indices into `pages`.
    routes: Vec<u32>,
    pages: Vec<Page>,
    /// Blocks that pages have left, each with the newest ticket that may know a bucket in it. They are empty,
    /// and other pages may take them.
    retired: Vec<(PageRef, u64)>,
    /// A hash of each page that has garbage.
    queue: VecDeque<u64>,
    garbage: usize,
    rows: Supply,
}

impl Growth {
    pub(crate) fn new(table: Context<'_>) -> Result<Self, OutOfMemory> {
        let block = table.allocate_page(FIRST_PAGE_LEN)?;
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
            retired: Vec::new(),
            rows: Supply::default(),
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

    /// Calls `visit` with each slot of the page that holds `hash`, and its bucket's offset. Returns the page's
    /// last hash.
    pub(crate) fn list(
        &self,
        table: Context<'_>,
        hash: u64,
        mut visit: impl FnMut(Entry, u64),
    ) -> u64 {
        let page = &self.pages[self.page_of(hash)];
        for (i, bucket) in table.buckets(page.block).enumerate() {
            let flags = bucket.version().snapshot().flags();
            let offset = page.block.offset() + (i * LINE_BYTES) as u64;
            let entries = (0..SLOTS).map(|slot| bucket.entry(slot, flags));
            for entry in entries.take_while(|entry| entry.row != NO_ROW) {
                visit(entry, offset);
            }
        }
        hash | u64::MAX >> page.depth
    }

    /// Tells pages of the slots that were left hidden in them.
    pub(crate) fn note_garbage(&mut self, table: Context<'_>) {
        for key in table.tickets.take_abandoned() {
            let index = self.page_of(hash(table.seed, key));
            self.set_garbage(index, self.pages[index].garbage + 1);
            self.pages[index].swept_at = 0;
        }
    }

    fn set_garbage(&mut self, index: usize, garbage: usize) {
        let page = &mut self.pages[index];
        let garbage = garbage.min(page.used);
        self.garbage = self.garbage - page.garbage + garbage;
        page.garbage = garbage;
        if garbage > 0 && !std::mem::replace(&mut page.is_queued, true) {
            self.queue.push_back(page.first_hash());
        }
    }

    /// The slots that are left hidden, at most.
    pub(crate) fn garbage(&self) -> usize {
        self.garbage
    }

    /// Frees the slots in the page of `hash` that have just been hidden for no ticket.
    pub(crate) fn sweep_now(&mut self, table: Context<'_>, hash: u64) {
        self.rebuild_in_place(table, self.page_of(hash));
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
            if page.used < split_at(page.block.len()) {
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
            self.rebuild_in_place(table, index);
        }
        self.pages[index].used < used
    }

    /// The next page in the queue, after those that have been swept since they got there.
    fn next_littered(&mut self) -> Option<usize> {
        loop {
            let index = self.page_of(*self.queue.front()?);
            if self.pages[index].garbage > 0 {
                return Some(index);
            }
            self.pages[index].is_queued = false;
            self.queue.pop_front();
        }
    }

    /// Sweeps pages in turn until one gives a row.
    fn sweep_queue(&mut self, table: Context<'_>, max_pages: usize) -> bool {
        (0..self.queue.len().min(max_pages)).any(|_| {
            let Some(index) = self.next_littered() else {
                return false;
            };
            self.queue.pop_front();
            self.pages[index].is_queued = false;
            let freed = self.sweep(table, index);
            self.set_garbage(index, self.pages[index].garbage);
            freed
        })
    }
}
