//! Looks up a block of keys with their cache misses overlapped.

use arrayvec::ArrayVec;

use crate::bucket::{NO_ROW, OVERFLOWED};
use crate::index::{Directory, Hint, Index, Located, PAGE_LOG2, hash};
use crate::prefetch::{BLOCK, READS_AHEAD, prefetch};
use crate::simd::tuned;
use crate::space::LINE_BYTES;
use crate::version::Snapshot;
use crate::{MAX_SHARDS, ReadError};

/// A bucket takes less time than a row, so it is asked for more keys ahead.
const LOOKS_AHEAD: usize = 2 * READS_AHEAD;

const _: () = assert!(BLOCK <= 1 << u8::BITS);

/// What one pass saw of a key. Only [`Index::find`] can tell that a key is absent.
#[derive(Clone, Copy)]
pub(crate) struct Lookup<'a> {
    place: Located<'a>,
    version: u32,
    row: u32,
}

impl<'a> Lookup<'a> {
    #[inline(always)]
    fn snapshot(&self) -> Snapshot<'a> {
        self.place.bucket.version().as_seen(self.version)
    }

    /// Looks in its bucket, and says whether the key may be in a later one. It has no branch, since
    /// one that is mispredicted would throw away the prefetches behind it.
    #[inline(always)]
    fn look(&mut self, key: u64) -> bool {
        let seen = self.place.bucket.version().snapshot();
        (self.version, self.row) = (seen.value(), self.place.bucket.live_row(key, seen.flags()));
        (self.row == NO_ROW) & (seen.flags() & OVERFLOWED != 0)
    }

    /// Starts loading the line that is `ahead` buckets past its own.
    #[inline(always)]
    fn prefetch(&self, ahead: usize) {
        prefetch(self.place.as_ptr().wrapping_add(ahead * LINE_BYTES));
    }

    /// The key's row, or [`NO_ROW`].
    #[inline(always)]
    pub(crate) fn row(&self) -> u32 {
        self.row
    }

    /// Where the key is live, if that is certain.
    #[inline(always)]
    pub(crate) fn hint(&self) -> Option<Hint> {
        let bucket = self.place.offset + self.place.bucket.slot_of_row(self.row) as u64;
        self.holds().then_some(Hint {
            bucket,
            row: self.row,
            version: self.version,
        })
    }

    /// Whether the key was seen live, and no writer has touched it since.
    #[inline(always)]
    pub(crate) fn holds(&self) -> bool {
        self.row != NO_ROW && self.snapshot().holds()
    }
}

pub(crate) type Lookups<'a> = ArrayVec<Lookup<'a>, BLOCK>;

impl<'a> Index<'a> {
    /// Replaces `seen` with a lookup for each of at most [`BLOCK`] keys.
    #[inline(always)]
    pub(crate) fn look_up(self, keys: &[u64], seen: &mut Lookups<'a>) -> Result<(), ReadError> {
        if self.sharding.count() == 1 {
            self.look_up_in(0, keys, seen)
        } else {
            self.look_up_in_all(keys, seen)
        }
    }

    /// The same, for keys of one shard.
    #[inline(never)]
    pub(crate) fn look_up_in(
        self,
        shard: usize,
        keys: &[u64],
        seen: &mut Lookups<'a>,
    ) -> Result<(), ReadError> {
        tuned(
            #[inline(always)]
            move || {
                let directory = self.directory(shard)?;
                self.look_up_inline(
                    keys,
                    seen,
                    #[inline(always)]
                    |_| directory,
                )
            },
        )
    }

    /// The keys of all shards go through the stages together, so that their misses overlap.
    #[inline(never)]
    fn look_up_in_all(self, keys: &[u64], seen: &mut Lookups<'a>) -> Result<(), ReadError> {
        tuned(
            #[inline(always)]
            move || {
                let mut shards = [0u8; BLOCK];
                for (shard, &key) in shards.iter_mut().zip(keys) {
                    *shard = self.sharding.of_key(key) as u8;
                }
                let mut directories = ArrayVec::<_, MAX_SHARDS>::new();
                if keys.len() < self.sharding.count() {
                    // A directory for each key is less work than one for each shard.
                    for (i, shard) in shards[..keys.len()].iter_mut().enumerate() {
                        directories.push(self.directory(std::mem::replace(shard, i as u8).into())?);
                    }
                } else {
                    for shard in 0..self.sharding.count() {
                        directories.push(self.directory(shard)?);
                    }
                }
                self.look_up_inline(
                    keys,
                    seen,
                    #[inline(always)]
                    |i| directories[usize::from(shards[i % BLOCK])],
                )
            },
        )
    }

    #[inline(always)]
    fn look_up_inline(
        self,
        keys: &[u64],
        seen: &mut Lookups<'a>,
        directory_of: impl Fn(usize) -> Directory<'a>,
    ) -> Result<(), ReadError> {
        // Hashes have a loop of their own, which the compiler vectorises.
        let mut hashes = ArrayVec::<_, BLOCK>::new();
        self.space.collect(
            &mut hashes,
            keys.len(),
            #[inline(always)]
            |i| Ok(hash(self.seed, keys[i])),
        )?;
        let hashes = &hashes[..];
        self.space.collect(
            seen,
            hashes.len(),
            #[inline(always)]
            |i| {
                let place = self.known_bucket(directory_of(i), hashes[i], 0)?;
                prefetch(place.as_ptr());
                Ok(Lookup {
                    place,
                    version: 0,
                    row: NO_ROW,
                })
            },
        )?;
        let seen = &mut seen[..keys.len()];
        // The first `count` are the keys whose search goes on.
        let (mut displaced, mut count) = ([0u8; BLOCK], 0);
        for (i, &key) in keys.iter().enumerate() {
            if let Some(coming) = seen.get(i + LOOKS_AHEAD) {
                coming.prefetch(0);
            }
            let goes_on = usize::from(seen[i].look(key));
            seen[i].prefetch(goes_on);
            displaced[count % BLOCK] = i as u8;
            count += goes_on;
        }
        for step in 1..1 << PAGE_LOG2 {
            if count == 0 {
                break;
            }
            for at in 0..std::mem::take(&mut count) {
                let i = usize::from(displaced[at]);
                seen[i].place = self.space.learning(
                    #[inline(always)]
                    || self.known_bucket(directory_of(i), hashes[i], step),
                )?;
                let goes_on = usize::from(seen[i].look(keys[i]));
                // Few keys get this far, too few to hide each other's misses.
                seen[i].prefetch(goes_on);
                seen[i].prefetch(2 * goes_on);
                displaced[count] = i as u8;
                count += goes_on;
            }
        }
        Ok(())
    }
}
