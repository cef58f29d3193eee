//! Looks keys up without a lock, in the server and in its clients alike.
//!
//! The top bits of a key's hash choose an entry of the directory, which names a page. The low bits
//! choose the key's home bucket in that page. Probing goes on while buckets are marked overflowed.
//! Nothing here trusts the memory: every offset is checked and every loop is bounded.

use super::ReadError;
use super::bucket::{Bucket, OVERFLOWED};
use super::burst::{Burst, GROUP, group};
use super::header::{BlockRef, Header};
use super::space::{LINE_BYTES, Space, Span};
use super::sync::{MODELLED, acquire, spin_loop};
use super::version::Snapshot;

/// A full page has `2^n` buckets. Splitting one takes tens of microseconds.
pub(super) const PAGE_LOG2: u32 = if MODELLED { 1 } else { 10 };
/// How often a reader tries one key. It outlasts a split, but not a writer that lost its core.
pub(super) const TRIES: u32 = if MODELLED { 1 } else { 1 << 12 };
/// A batch has four stages, each with a group of keys in it.
const RING: usize = 4 * GROUP;

/// The hash of the index.
#[inline(always)]
pub(super) fn hash(seed: u64, key: u64) -> u64 {
    let mut x = key ^ seed;
    x = (x ^ x >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    x = (x ^ x >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    x ^= x >> 32;
    // With an even hash all pages would fill, and split, at the same time. Bending x in 0..1 to
    // x - 11/32 x (1 - x) makes one end twice as dense as the other, so that splits come at a steady
    // rate, and memory and time for a row do not depend on the size of the table.
    let top = (x >> 32) as u32;
    x - ((u64::from(top) * u64::from(!top)) >> 5) * 11
}

/// The first `depth` bits of a hash.
#[inline(always)]
pub(super) fn prefix(hash: u64, depth: u32) -> usize {
    (hash >> 1 >> (63 - depth)) as usize
}

/// A position in a page.
#[derive(Clone, Copy)]
pub(super) struct Probe<'a> {
    page: BlockRef,
    buckets: Span<'a>,
    at: usize,
}

impl<'a> Probe<'a> {
    #[inline(always)]
    pub(super) fn home(space: &'a Space, page: BlockRef, hash: u64) -> Result<Self, ReadError> {
        let buckets = page.span(space, LINE_BYTES)?;
        Ok(Self {
            page,
            buckets,
            at: hash as usize & (buckets.len_bytes() / LINE_BYTES - 1),
        })
    }

    #[inline(always)]
    pub(super) fn bucket(self) -> Bucket<'a> {
        Bucket(self.buckets.line(self.at))
    }

    /// The bucket's offset in the pool.
    #[inline(always)]
    pub(super) fn offset(self) -> u64 {
        self.page.offset() + (self.at * LINE_BYTES) as u64
    }

    #[inline(always)]
    pub(super) fn next(self) -> Self {
        Self {
            at: (self.at + 1) & (self.buckets.len_bytes() / LINE_BYTES - 1),
            ..self
        }
    }

    /// Looks in this bucket. A miss gives the version that it was seen under.
    #[inline(always)]
    fn look(self, key: u64) -> Result<Hit<'a>, Snapshot<'a>> {
        let bucket = self.bucket();
        let snapshot = bucket.version().snapshot();
        match bucket.find_live(key, snapshot.flags()) {
            Some(slot) => Ok(Hit {
                snapshot,
                hint: Hint {
                    bucket: self.offset(),
                    row: bucket.row(slot),
                },
            }),
            None => Err(snapshot),
        }
    }

    /// A miss says whether every bucket on the way was unlocked. A rebuild unlocks its buckets one
    /// by one, and until then a bucket has its new keys under its old flags.
    #[inline(always)]
    fn search(mut self, key: u64) -> Result<Hit<'a>, bool> {
        let mut is_sure = true;
        for _ in 0..self.page.len().min(1 << PAGE_LOG2) {
            let seen = match self.look(key) {
                Ok(hit) => return Ok(hit),
                Err(seen) => seen,
            };
            is_sure &= !seen.is_locked();
            if seen.flags() & OVERFLOWED == 0 {
                break;
            }
            self = self.next();
        }
        Err(is_sure)
    }
}

/// Where a key was last seen. A split may have moved it since.
#[derive(Clone, Copy, Default)]
pub(super) struct Hint {
    pub(super) bucket: u64,
    pub(super) row: u32,
}

/// A live key. It means nothing unless `snapshot` still holds after the row is read.
#[derive(Clone, Copy)]
pub(super) struct Hit<'a> {
    pub(super) snapshot: Snapshot<'a>,
    pub(super) hint: Hint,
}

/// Where a key of a batch has got to.
#[derive(Clone, Copy)]
enum Stage<'a, T> {
    Probing(Probe<'a>),
    Found(T),
    Unknown,
}

#[derive(Clone, Copy)]
pub(super) struct Index<'a> {
    space: &'a Space,
    header: Header<'a>,
    seed: u64,
}

impl<'a> Index<'a> {
    #[inline]
    pub(super) fn of(space: &'a Space, header: Header<'a>) -> Self {
        Self {
            space,
            header,
            seed: header.seed(),
        }
    }

    /// The page that holds `hash` now.
    #[inline]
    fn page(&self, hash: u64) -> Result<BlockRef, ReadError> {
        let directory = self.header.index();
        let entries = directory.span(self.space, 8)?;
        Ok(BlockRef(acquire(
            entries.u64(prefix(hash, directory.log2())),
        )))
    }

    /// Finds one key for certain. `read` may be called several times, and its last result is from
    /// a moment at which the key was live.
    #[inline]
    pub(super) fn find<T>(
        &self,
        key: u64,
        mut read: impl FnMut(Hit<'a>) -> Result<T, ReadError>,
    ) -> Result<Option<T>, ReadError> {
        let hash = hash(self.seed, key);
        for _ in 0..TRIES {
            let page = self.page(hash)?;
            let home = Probe::home(self.space, page, hash)?;
            let before = home.bucket().version().snapshot();
            match home.search(key) {
                Ok(hit) if !hit.snapshot.is_locked() => {
                    let result = read(hit);
                    if hit.snapshot.holds() {
                        return result.map(Some);
                    }
                }
                // Keys move only while every bucket of their page is locked, and the directory
                // changes before any is unlocked. So the home bucket vouches for the whole page.
                Err(true) if before.holds() && self.page(hash)? == page => return Ok(None),
                _ => spin_loop(),
            }
        }
        Err(ReadError::Busy)
    }

    /// Looks up a batch with its cache misses overlapped. Each hit goes to `found`, which may name
    /// `row_bytes` to prefetch, and some keys later to `finish`. That gets every key in order, with
    /// `None` where only [`find`](Self::find) can tell.
    #[inline(always)]
    pub(super) fn pipeline<T: Copy>(
        &self,
        keys: &[u64],
        row_bytes: usize,
        found: impl Fn(Hit<'a>, &mut Burst) -> Option<T>,
        mut finish: impl FnMut(usize, Option<T>) -> Result<(), ReadError>,
    ) -> Result<(), ReadError> {
        if keys.len() == 1 {
            return finish(0, None);
        }
        let directory = self.header.index();
        let entries = directory.span(self.space, 8)?;
        let mut ring = [Stage::Unknown; RING];
        let (mut buckets, mut rows) = (Burst::new(), Burst::new());
        // A bit for each key of the last group that was not in its home bucket.
        let mut displaced = 0u32;
        for step in 0..keys.len().div_ceil(GROUP) + 3 {
            for i in group(step, 0, keys.len()) {
                let hash = hash(self.seed, keys[i]);
                let page = BlockRef(acquire(entries.u64(prefix(hash, directory.log2()))));
                let home = Probe::home(self.space, page, hash)?;
                buckets.push(home.bucket().version().as_ptr());
                ring[i % RING] = Stage::Probing(home);
            }
            buckets.fire(1);

            while displaced != 0 {
                let i = (step - 2) * GROUP + displaced.trailing_zeros() as usize;
                displaced &= displaced - 1;
                if let Stage::Probing(home) = ring[i % RING] {
                    let found = home
                        .next()
                        .search(keys[i])
                        .ok()
                        .and_then(|hit| found(hit, &mut rows));
                    ring[i % RING] = found.map_or(Stage::Unknown, Stage::Found);
                }
            }
            for i in group(step, 1, keys.len()) {
                let Stage::Probing(home) = ring[i % RING] else {
                    continue;
                };
                match home.look(keys[i]) {
                    Ok(hit) => {
                        if let Some(found) = found(hit, &mut rows) {
                            ring[i % RING] = Stage::Found(found);
                        }
                    }
                    Err(seen) if seen.flags() & OVERFLOWED == 0 => {}
                    Err(_) => {
                        buckets.push(home.next().bucket().version().as_ptr());
                        displaced |= 1 << (i % GROUP);
                    }
                }
            }
            buckets.fire(2);
            rows.lead();

            for i in group(step, 3, keys.len()) {
                rows.follow(row_bytes);
                finish(
                    i,
                    if let Stage::Found(found) = ring[i % RING] {
                        Some(found)
                    } else {
                        None
                    },
                )?;
            }
            while rows.follow(row_bytes) {}
        }
        Ok(())
    }
}
