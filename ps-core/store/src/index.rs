//! Looks keys up without a lock, in the server and in its clients alike.
//!
//! Each shard has a directory and pages of its own. The top bits of a key's hash choose an entry of the
//! directory, which names a page. The low bits choose the key's home bucket in that page. Probing goes
//! on while buckets are marked overflowed.
//! Nothing here trusts the memory: every offset is checked and every loop is bounded.

use crate::bucket::{Bucket, OVERFLOWED, SLOTS};
use crate::header::{BlockRef, Header};
use crate::space::{LINE_BYTES, Space, Span, Unknown};
use crate::sync::{MODELLED, acquire, spin_loop};
use crate::version::Snapshot;
use crate::{ReadError, Sharding};

/// A full page has `2^n` buckets. Splitting one takes tens of microseconds.
pub(crate) const PAGE_LOG2: u32 = if MODELLED { 1 } else { 10 };
/// How often a reader tries one key. It outlasts a split, but not a writer that lost its core.
pub(crate) const TRIES: u32 = if MODELLED { 1 } else { 1 << 12 };

/// A page in one word: its offset, and above that its number of buckets less one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PageRef(pub(crate) u64);

impl PageRef {
    pub(crate) fn new(offset: u64, len: usize) -> Self {
        Self(offset | (len as u64 - 1) << 48)
    }

    #[inline(always)]
    pub(crate) fn offset(self) -> u64 {
        self.0 & ((1 << 48) - 1)
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        (self.0 >> 48) as usize + 1
    }

    /// The first bucket to look in.
    #[inline(always)]
    pub(crate) fn home(self, hash: u64) -> usize {
        (hash as u32 as usize * self.len()) >> 32
    }

    #[inline(always)]
    pub(crate) fn buckets(self, space: &Space) -> Result<Span<'_>, ReadError> {
        space.span(self.offset(), self.len() * LINE_BYTES)
    }
}

/// The hash of the index.
#[inline(always)]
pub(crate) fn hash(seed: u64, key: u64) -> u64 {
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
pub(crate) fn prefix(hash: u64, depth: u32) -> usize {
    (hash >> 1 >> (63 - depth)) as usize
}

/// A bucket, and its offset in the pool.
#[derive(Clone, Copy)]
pub(crate) struct Located<'a> {
    pub(crate) bucket: Bucket<'a>,
    pub(crate) offset: u64,
}

impl<'a> Located<'a> {
    /// Looks in this bucket. A miss gives the version that it was seen under.
    #[inline(always)]
    fn look(self, key: u64) -> Result<Hit<'a>, Snapshot<'a>> {
        let snapshot = self.bucket.version().snapshot();
        match self.bucket.find_live(key, snapshot.flags()) {
            Some(slot) => Ok(Hit {
                snapshot,
                row: self.bucket.row(slot),
            }),
            None => Err(snapshot),
        }
    }

    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *const u8 {
        self.bucket.version().as_ptr().cast()
    }
}

/// A position in a page.
#[derive(Clone, Copy)]
pub(crate) struct Probe<'a> {
    page: PageRef,
    buckets: Span<'a>,
    at: usize,
}

impl<'a> Probe<'a> {
    #[inline(always)]
    pub(crate) fn home(space: &'a Space, page: PageRef, hash: u64) -> Result<Self, ReadError> {
        let buckets = page.buckets(space)?;
        Ok(Self {
            page,
            buckets,
            at: page.home(hash),
        })
    }

    #[inline(always)]
    pub(crate) fn bucket(self) -> Bucket<'a> {
        Bucket(self.buckets.line(self.at))
    }

    /// The bucket's offset in the pool.
    #[inline(always)]
    pub(crate) fn offset(self) -> u64 {
        self.page.offset() + (self.at * LINE_BYTES) as u64
    }

    #[inline(always)]
    pub(crate) fn next(self) -> Self {
        Self {
            at: if self.at + 1 == self.page.len() {
                0
            } else {
                self.at + 1
            },
            ..self
        }
    }

    #[inline(always)]
    fn located(self) -> Located<'a> {
        Located {
            bucket: self.bucket(),
            offset: self.offset(),
        }
    }

    /// A miss says whether every bucket on the way was unlocked. A rebuild unlocks its buckets one
    /// by one, and until then a bucket has its new keys under its old flags.
    #[inline(always)]
    fn search(mut self, key: u64) -> Result<Hit<'a>, bool> {
        let mut is_sure = true;
        for _ in 0..self.page.len().min(1 << PAGE_LOG2) {
            let seen = match self.located().look(key) {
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
pub(crate) struct Hint {
    /// The bucket's offset, plus the key's slot if `version` is given.
    pub(crate) bucket: u64,
    pub(crate) row: u32,
    /// The bucket's version while the key was live in that slot, or 0. For as long as the bucket has
    /// that version, all of the hint is right.
    pub(crate) version: u32,
}

impl Hint {
    pub(crate) fn near(bucket: u64, row: u32) -> Self {
        Self {
            bucket,
            row,
            version: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn slot(self) -> usize {
        (self.bucket as usize % 4).min(SLOTS - 1)
    }
}

/// A live key. It means nothing unless `snapshot` still holds after the row is read.
#[derive(Clone, Copy)]
pub(crate) struct Hit<'a> {
    pub(crate) snapshot: Snapshot<'a>,
    pub(crate) row: u32,
}

/// The directory as it was at one moment. A page that has split since holds only half its keys.
#[derive(Clone, Copy)]
pub(crate) struct Directory<'a> {
    entries: Span<'a>,
    depth: u32,
}

impl<'a> Directory<'a> {
    #[inline(always)]
    pub(crate) fn at(space: &'a Space, block: BlockRef) -> Result<Self, ReadError> {
        Ok(Self {
            entries: block.span(space, 8)?,
            depth: block.log2(),
        })
    }

    #[inline(always)]
    pub(crate) fn page(self, hash: u64) -> PageRef {
        PageRef(acquire(self.entries.u64(prefix(hash, self.depth))))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Index<'a> {
    pub(crate) space: &'a Space,
    header: Header<'a>,
    pub(crate) seed: u64,
    pub(crate) sharding: Sharding,
}

impl<'a> Index<'a> {
    #[inline]
    pub(crate) fn of(space: &'a Space, header: Header<'a>) -> Self {
        Self {
            space,
            header,
            seed: header.seed(),
            sharding: header.sharding(),
        }
    }

    #[inline(always)]
    pub(crate) fn directory(&self, shard: usize) -> Result<Directory<'a>, ReadError> {
        let index = self.header.index();
        if self.sharding.count() == 1 {
            return Directory::at(self.space, index);
        }
        let list = index.span(self.space, 8)?;
        Directory::at(
            self.space,
            BlockRef(acquire(list.u64(shard & (index.len() - 1)))),
        )
    }

    /// The page that holds `key`, which has this hash, now.
    #[inline(always)]
    fn page(&self, key: u64, hash: u64) -> Result<PageRef, ReadError> {
        let shard = if self.sharding.count() == 1 {
            0
        } else {
            self.sharding.of_key(key)
        };
        Ok(self.directory(shard)?.page(hash))
    }

    /// The bucket that a search for `hash` reaches after `step` others.
    #[inline(always)]
    pub(crate) fn known_bucket(
        &self,
        directory: Directory<'a>,
        hash: u64,
        step: usize,
    ) -> Result<Located<'a>, Unknown> {
        let page = directory.page(hash);
        let mut at = page.home(hash) + step;
        if step > 0 && at >= page.len() {
            at %= page.len();
        }
        let offset = page.offset().wrapping_add((at * LINE_BYTES) as u64);
        let bucket = Bucket(self.space.known_line(offset)?);
        Ok(Located { bucket, offset })
    }

    /// Finds one key for certain. `read` may be called several times, and its last result is from
    /// a moment at which the key was live.
    #[inline]
    pub(crate) fn find<T>(
        &self,
        key: u64,
        mut read: impl FnMut(Hit<'a>) -> Result<T, ReadError>,
    ) -> Result<Option<T>, ReadError> {
        let hash = hash(self.seed, key);
        for _ in 0..TRIES {
            let page = self.page(key, hash)?;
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
                Err(true) if self.page(key, hash)? == page && before.holds() => return Ok(None),
                _ => spin_loop(),
            }
        }
        Err(ReadError::Busy)
    }
}
