//! Lays pages out anew: to sweep, enlarge, split or merge them.

use super::{Context, FIRST_PAGE_LEN, Growth, Page, split_at};
use crate::bucket::{Bucket, Entry, NO_ROW, OVERFLOWED, SLOTS};
use crate::header::BlockRef;
use crate::index::{PAGE_LOG2, PageRef, hash, prefix};
use crate::space::LINE_BYTES;
use crate::version::Guard;
use crate::{Dtype, OutOfMemory};

/// Enough pages for every row id. It bounds what keys with colliding hashes can cost.
const MAX_DEPTH: u32 = 23;
const FULL_LEN: usize = 1 << PAGE_LOG2;

/// A bucket being laid out in private memory.
#[derive(Clone, Copy)]
struct Draft {
    entries: [Entry; SLOTS],
    len: usize,
    flags: u32,
}

/// A block that a page goes to.
#[derive(Clone, Copy)]
struct Target {
    block: PageRef,
    /// Whether it comes from the pool, so that no reader knows it.
    is_fresh: bool,
}

impl From<PageRef> for Target {
    fn from(block: PageRef) -> Self {
        let is_fresh = false;
        Self { block, is_fresh }
    }
}

impl<'a> Context<'a> {
    pub(super) fn allocate_page(self, len: usize) -> Result<PageRef, OutOfMemory> {
        Ok(PageRef::new(
            self.arena.allocate((LINE_BYTES * len) as u64)?,
            len,
        ))
    }

    /// A table that asks for small rows gets a small index too: its pages grow by sixteenths, and so stay fuller.
    fn is_dense(self) -> bool {
        self.geometry.layout.dtype != Dtype::Float32
    }

    /// The next size of a page.
    fn longer(self, len: usize) -> usize {
        match self.is_dense() && len >= FULL_LEN / 2 {
            true => len + FULL_LEN.div_ceil(16),
            false => len * 2,
        }
    }

    /// The smallest size with room for some more than `slots`.
    fn len_for(self, slots: usize) -> usize {
        let mut len = FIRST_PAGE_LEN;
        while len < FULL_LEN && split_at(len) <= slots + slots / 16 {
            len = self.longer(len);
        }
        len
    }

    /// Writes `entries` over a page, and gives each bucket's flags to `publish`.
    fn write_page(
        self,
        page: PageRef,
        entries: &[Entry],
        mut publish: impl FnMut(usize, Bucket<'a>, u32),
    ) {
        let empty = Draft {
            entries: [Entry::EMPTY; SLOTS],
            len: 0,
            flags: 0,
        };
        let mut drafts = vec![empty; page.len()];
        for &entry in entries {
            let mut at = page.home(hash(self.seed, entry.key));
            while drafts[at].len == SLOTS {
                drafts[at].flags |= OVERFLOWED;
                at = if at + 1 == page.len() { 0 } else { at + 1 };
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
    pub(super) fn write_new_page(self, page: PageRef, entries: &[Entry]) {
        self.write_page(page, entries, |_, bucket, flags| {
            bucket.version().init(flags)
        });
    }
}

impl Growth {
    fn target(&mut self, table: Context<'_>, len: usize) -> Result<Target, OutOfMemory> {
        if let Some(at) = self.retired.iter().rposition(|it| it.0.len() == len) {
            return Ok(self.retired.swap_remove(at).0.into());
        }
        let block = table.allocate_page(len)?;
        Ok(Target {
            block,
            is_fresh: true,
        })
    }

    pub(super) fn rebuild_in_place(&mut self, table: Context<'_>, index: usize) {
        self.rebuild(table, &[index], &[self.pages[index].block.into()]);
    }

    pub(super) fn enlarge(&mut self, table: Context<'_>, index: usize) -> Result<(), OutOfMemory> {
        let page = self.pages[index];
        if page.block.len() < FULL_LEN {
            let target = self.target(table, table.longer(page.block.len()))?;
            self.rebuild(table, &[index], &[target]);
            return Ok(());
        } else if page.depth == self.directory.log2() {
            self.double_directory(table)?;
        }
        let targets = if table.is_dense() {
            let mut slots = [0; 2];
            self.list(table, page.first_hash(), |entry, _| {
                slots[prefix(hash(table.seed, entry.key), page.depth + 1) & 1] += 1
            });
            let lower = self.target(table, table.len_for(slots[0]))?;
            let upper = self.target(table, table.len_for(slots[1]));
            [lower, upper.inspect_err(|_| self.give_back(table, lower))?]
        } else {
            [page.block.into(), self.target(table, FULL_LEN)?]
        };
        self.rebuild(table, &[index], &targets);
        Ok(())
    }

    fn give_back(&mut self, table: Context<'_>, target: Target) {
        match target.is_fresh {
            true => table.arena.free(target.block.offset()),
            false => self.retired.push((target.block, table.tickets.newest())),
        }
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

    /// Sweeps the page of `hash`, and merges it with the pages before it while they are nearly empty. Returns
    /// its last hash.
    pub(crate) fn tidy(&mut self, table: Context<'_>, hash: u64) -> u64 {
        self.note_garbage(table);
        self.sweep(table, self.page_of(hash));
        loop {
            let (upper, page) = (self.page_of(hash), self.pages[self.page_of(hash)]);
            if page.depth == 0
                && table.len_for(2 * page.used) < page.block.len()
                && let Ok(target) = self.target(table, table.len_for(2 * page.used))
            {
                self.rebuild(table, &[upper], &[target]);
            }
            let lower = self.page_of(page.first_hash().saturating_sub(1));
            let other = self.pages[lower];
            let block = std::cmp::max_by_key(page.block, other.block, |it| it.len());
            let are_halves = page.prefix % 2 == 1 && other.depth == page.depth;
            if !are_halves || page.used + other.used > split_at(block.len()) * 3 / 4 {
                return hash | u64::MAX >> page.depth;
            }
            self.rebuild(table, &[lower, upper], &[block.into()]);
        }
    }

    /// Whether more blocks are left than other pages will soon take.
    pub(crate) fn has_many_retired(&self) -> bool {
        self.retired.len() > 8.max(self.pages.len() / 64)
    }

    /// Gives up the blocks that pages have left, and that no reservation knows.
    pub(crate) fn take_retired(&mut self, table: Context<'_>) -> Vec<PageRef> {
        let oldest = table.tickets.oldest();
        let unknown = self.retired.extract_if(.., |it| it.1 < oldest);
        unknown.map(|it| it.0).collect()
    }

    /// Deals the slots of one page, or of the two halves of one, to one block or two. It leaves out the hidden
    /// ones that no reservation needs. Every bucket stays locked until the keys and the directory are in place,
    /// which is what lets readers trust a miss.
    fn rebuild(&mut self, table: Context<'_>, sources: &[usize], targets: &[Target]) {
        let (old, oldest) = (self.pages[sources[0]], table.tickets.oldest());
        let mut blocks = Vec::from_iter(sources.iter().map(|&index| self.pages[index].block));
        for target in targets.iter().filter(|it| !it.is_fresh) {
            blocks.extend(Some(target.block).filter(|block| !blocks.contains(block)));
        }
        let lock = |&block| Vec::from_iter(table.buckets(block).map(|it| it.version().lock()));
        let mut guards: Vec<Vec<Guard<'_>>> = blocks.iter().map(lock).collect();

        let depth = old.depth + targets.len() as u32 - sources.len() as u32;
        let (mut parts, mut hidden) = ([(); 2].map(|()| Vec::with_capacity(old.used)), [0; 2]);
        for (&block, guards) in blocks.iter().zip(&guards).take(sources.len()) {
            for (bucket, guard) in table.buckets(block).zip(guards) {
                for entry in (0..SLOTS).map(|slot| bucket.entry(slot, guard.flags())) {
                    if entry.row == NO_ROW {
                        break;
                    } else if !entry.is_live && entry.payload < oldest {
                        self.free_row(entry.row);
                        continue;
                    }
                    let part = match targets.len() {
                        1 => 0,
                        _ => prefix(hash(table.seed, entry.key), depth) & 1,
                    };
                    parts[part].push(entry);
                    hidden[part] += usize::from(!entry.is_live);
                }
            }
        }

        for (target, entries) in targets.iter().zip(&parts).filter(|it| it.0.is_fresh) {
            table.write_new_page(target.block, entries);
        }
        for (&block, guards) in blocks.iter().zip(&mut guards) {
            let part = targets.iter().position(|target| target.block == block);
            let entries = part.map_or(&[][..], |part| &parts[part]);
            table.write_page(block, entries, |i, _, flags| guards[i].set_flags(flags));
        }
        let garbage = sources.iter().map(|&index| self.pages[index].garbage).sum();
        sources.iter().for_each(|&index| self.set_garbage(index, 0));
        for (part, target) in targets.iter().enumerate() {
            let page = Page {
                block: target.block,
                prefix: prefix(old.first_hash(), depth) + part,
                depth,
                used: parts[part].len(),
                garbage: 0,
                is_queued: old.is_queued && part == 0,
                swept_at: oldest,
            };
            let index = [sources[0], self.pages.len()][part];
            match self.pages.get_mut(index) {
                Some(place) => *place = page,
                None => self.pages.push(page),
            }
            if (page.block, depth) != (old.block, old.depth) {
                self.route(table, index);
            }
            self.set_garbage(index, hidden[part].min(garbage));
        }
        if let [_, merged] = *sources {
            self.pages.swap_remove(merged);
            if merged < self.pages.len() {
                self.route(table, merged);
            }
        }
        drop(guards);
        blocks.retain(|&block| targets.iter().all(|target| target.block != block));
        blocks
            .into_iter()
            .for_each(|block| self.give_back(table, block.into()));
    }
}
