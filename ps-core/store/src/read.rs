//! Copies a batch of rows out of a table. The server and its mapped clients both run this code.

use std::cell::Cell;

use arrayvec::ArrayVec;

use crate::chunks::Chunks;
use crate::header::Header;
use crate::index::{Index, TRIES};
use crate::lookup::Lookups;
use crate::prefetch::{BLOCK, Lines, READS_AHEAD, prefetch, takes_bursts};
use crate::simd::tuned;
use crate::space::{Floats, Space, Span, Unknown};
use crate::sync::{MODELLED, spin_loop};
use crate::version::Version;
use crate::{Dtype, ReadError};

const DECODED_WORDS: usize = 16 << 10;

/// Reads a key whose tries are used up, and says whether it is present.
pub(crate) type Fallback<'a> = &'a dyn Fn(u64, &mut [f32]) -> Result<bool, ReadError>;

pub(crate) struct Batch<'a> {
    pub(crate) dim: usize,
    pub(crate) keys: &'a [u64],
    /// The row of `out` for each key, if not its own index.
    pub(crate) positions: Option<&'a [u32]>,
    pub(crate) out: &'a mut [f32],
    pub(crate) missing: &'a mut dyn FnMut(usize, &mut [f32]),
    pub(crate) fallback: Fallback<'a>,
}

/// The version that covers an array's row. Rows share versions so that these stay in cache.
#[inline(always)]
pub(crate) fn stripe(versions: Span<'_>, key: u64) -> Version<'_> {
    Version(versions.u32(key as usize & (versions.len_bytes() / 4 - 1)))
}

/// The places in a block whose rows have to be read again.
type Unsure = ArrayVec<usize, BLOCK>;

/// Where a batch's rows go.
struct Out<'a> {
    values: &'a mut [f32],
    positions: Option<&'a [u32]>,
    dim: usize,
}

impl<'a> Out<'a> {
    #[inline(always)]
    fn new(values: &'a mut [f32], positions: Option<&'a [u32]>, dim: usize) -> Self {
        Self {
            values,
            positions,
            dim,
        }
    }

    /// The row for the batch's key `i`.
    #[inline(always)]
    fn row(&mut self, i: usize) -> &mut [f32] {
        let position = self.positions.map_or(i, |positions| positions[i] as usize);
        &mut self.values[position * self.dim..][..self.dim]
    }

    /// Fetches `rows`, which are for the keys from `start` on. Has `read` copy each, and notes where
    /// it says no.
    #[inline(always)]
    fn fill(
        &mut self,
        start: usize,
        rows: &[Floats<'_>],
        unsure: &mut Unsure,
        read: impl Fn(usize, &mut [f32]) -> bool,
    ) {
        let lines = Lines::of(4 * self.dim);
        let first = if takes_bursts() { BLOCK } else { READS_AHEAD };
        lines.each_of(rows.iter().take(first).map(|row| row.as_ptr()), prefetch);
        let mut copy = {
            #[inline(always)]
            |i: usize, out: &mut [f32]| {
                if let Some(coming) = rows.get(i + READS_AHEAD) {
                    lines.each(coming.as_ptr(), prefetch);
                }
                if !read(i, out) {
                    unsure.push(i);
                }
            }
        };
        if self.positions.is_some() {
            for i in 0..rows.len() {
                copy(i, self.row(start + i));
            }
        } else {
            let outs = self.values[start * self.dim..].chunks_exact_mut(self.dim);
            for (i, out) in (0..rows.len()).zip(outs) {
                copy(i, out);
            }
        }
    }
}

impl Batch<'_> {
    /// Reads the batch, whose rows are stored as `dtype`. An array's key that is out of range gives `Stale`.
    #[inline]
    pub(crate) fn read(
        self,
        space: &Space,
        header: Header<'_>,
        dtype: Dtype,
    ) -> Result<(), ReadError> {
        match self.positions {
            Some(positions) => assert_eq!(positions.len(), self.keys.len(), "a position a key"),
            None => assert_eq!(
                self.out.len(),
                self.keys.len() * self.dim,
                "a row of output a key"
            ),
        }
        match dtype {
            Dtype::Float32 => self.read_words(space, header),
            _ => self.decode(space, header, dtype),
        }
    }

    /// Copies a block of rows at a time, and decodes them while they are in cache.
    #[inline(never)]
    fn decode(self, space: &Space, header: Header<'_>, dtype: Dtype) -> Result<(), ReadError> {
        thread_local!(static WORDS: Cell<Vec<f32>> = const { Cell::new(Vec::new()) });
        let (dim, len, mut words) = (self.dim, dtype.words(self.dim), WORDS.take());
        let at_once = (DECODED_WORDS / len).clamp(1, BLOCK);
        words.resize(words.len().max(at_once * len), 0.0);
        for (start, keys) in (0..).step_by(at_once).zip(self.keys.chunks(at_once)) {
            let (words, mut absent) = (&mut words[..keys.len() * len], Unsure::new());
            let batch = Batch {
                dim: len,
                keys,
                positions: None,
                out: words,
                missing: &mut |i, _| absent.push(i),
                fallback: self.fallback,
            };
            batch.read_words(space, header)?;
            match self.positions {
                Some(positions) => dtype.decode(dim, words, Some(&positions[start..]), self.out),
                None => dtype.decode(dim, words, None, &mut self.out[start * dim..]),
            }
            let mut out = Out::new(self.out, self.positions, dim);
            for i in absent {
                (self.missing)(start + i, out.row(start + i));
                dtype.round(out.row(start + i));
            }
        }
        WORDS.set(words);
        Ok(())
    }

    fn read_words(self, space: &Space, header: Header<'_>) -> Result<(), ReadError> {
        // Models take one key through the blocks by giving it a position. Two keys take too long.
        if let [key] = *self.keys
            && !(MODELLED && self.positions.is_some())
        {
            return self.read_one(space, header, key);
        }
        match self.dim {
            1 => self.read_rows::<1>(space, header),
            8 => self.read_rows::<8>(space, header),
            16 => self.read_rows::<16>(space, header),
            32 => self.read_rows::<32>(space, header),
            64 => self.read_rows::<64>(space, header),
            128 => self.read_rows::<128>(space, header),
            _ => self.read_rows::<0>(space, header),
        }
    }

    /// One key has no misses to overlap, and is spared the blocks' pages of stack.
    #[inline(always)]
    fn read_one(self, space: &Space, header: Header<'_>, key: u64) -> Result<(), ReadError> {
        let mut out = Out::new(self.out, self.positions, self.dim);
        let out = out.row(0);
        match header.array_rows() {
            Some(rows) if key >= rows => return Err(ReadError::Stale),
            Some(_) => {
                let weights = Chunks::of(space, header)?.weights(key, self.dim)?;
                let version = stripe(header.index().span(space, 4)?, key);
                read_array_row(version, weights, key, out, self.fallback)?;
            }
            None if read_sparse_row(space, header, key, out, self.fallback)? => {}
            None => (self.missing)(0, out),
        }
        Ok(())
    }

    /// `DIM` is the dimension, which unrolls the copies, or 0 for any other.
    #[inline(never)]
    fn read_rows<const DIM: usize>(
        self,
        space: &Space,
        header: Header<'_>,
    ) -> Result<(), ReadError> {
        match header.array_rows() {
            Some(rows) => tuned(
                #[inline(always)]
                || self.read_array::<DIM>(space, header, rows),
            ),
            None => tuned(
                #[inline(always)]
                || self.read_sparse::<DIM>(space, header),
            ),
        }
    }

    #[inline(always)]
    fn read_sparse<const DIM: usize>(
        self,
        space: &Space,
        header: Header<'_>,
    ) -> Result<(), ReadError> {
        let dim = if DIM == 0 { self.dim } else { DIM };
        let mut out = Out::new(self.out, self.positions, dim);
        let (mut seen, mut rows) = (Lookups::new(), ArrayVec::<_, BLOCK>::new());
        let mut unsure = Unsure::new();
        for (start, block) in (0..).step_by(BLOCK).zip(self.keys.chunks(BLOCK)) {
            Index::of(space, header).look_up(block, &mut seen)?;
            // After the versions, so that it has the chunk of every row that they vouch for.
            let (chunks, seen) = (Chunks::of(space, header)?, &seen[..]);
            // A row that is not found here, in memory newly allocated too, is read again for certain.
            // `NO_ROW` may lead anywhere in the pool, but its lookup does not hold.
            space.collect(
                &mut rows,
                seen.len(),
                #[inline(always)]
                |i| {
                    let weights = chunks.known_weights(seen[i].row().into(), dim);
                    Ok(weights.unwrap_or(Floats::NONE))
                },
            )?;
            let rows = &rows[..seen.len()];
            out.fill(
                start,
                rows,
                &mut unsure,
                #[inline(always)]
                |i, out| {
                    rows[i].len() == dim && {
                        rows[i].copy_to(out);
                        seen[i].holds()
                    }
                },
            );
            for i in unsure.drain(..) {
                let out = out.row(start + i);
                if !read_sparse_row(space, header, block[i], out, self.fallback)? {
                    (self.missing)(start + i, out);
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn read_array<const DIM: usize>(
        self,
        space: &Space,
        header: Header<'_>,
        len: u64,
    ) -> Result<(), ReadError> {
        let dim = if DIM == 0 { self.dim } else { DIM };
        let mut out = Out::new(self.out, self.positions, dim);
        let (chunks, versions) = (Chunks::of(space, header)?, header.index().span(space, 4)?);
        let (mut rows, mut unsure) = (ArrayVec::<_, BLOCK>::new(), Unsure::new());
        for (start, block) in (0..).step_by(BLOCK).zip(self.keys.chunks(BLOCK)) {
            space.collect(
                &mut rows,
                block.len(),
                #[inline(always)]
                |i| match block[i] {
                    key if key < len => chunks.known_weights(key, dim),
                    _ => Err(Unknown::NOWHERE),
                },
            )?;
            let rows = &rows[..block.len()];
            out.fill(
                start,
                rows,
                &mut unsure,
                #[inline(always)]
                |i, out| {
                    let snapshot = stripe(versions, block[i]).snapshot();
                    rows[i].copy_to(out);
                    snapshot.holds()
                },
            );
            for i in unsure.drain(..) {
                let (key, out) = (block[i], out.row(start + i));
                read_array_row(stripe(versions, key), rows[i], key, out, self.fallback)?;
            }
        }
        Ok(())
    }
}

/// Reads one key from the start, and says whether it is present.
#[inline(never)]
fn read_sparse_row(
    space: &Space,
    header: Header<'_>,
    key: u64,
    out: &mut [f32],
    fallback: Fallback<'_>,
) -> Result<bool, ReadError> {
    let found = Index::of(space, header).find(key, |hit| {
        // The row may be in a chunk that is newer than the batch.
        Chunks::of(space, header)?
            .weights(hit.row.into(), out.len())?
            .copy_to(out);
        Ok(())
    });
    match found {
        Err(ReadError::Busy) => fallback(key, out),
        found => Ok(found?.is_some()),
    }
}

#[inline(never)]
fn read_array_row(
    version: Version<'_>,
    weights: Floats<'_>,
    key: u64,
    out: &mut [f32],
    fallback: Fallback<'_>,
) -> Result<(), ReadError> {
    // A try costs a copy, so long rows get fewer.
    let cost = 1 + (out.len() / 64) as u32;
    let mut spent = 0;
    while spent < TRIES {
        let snapshot = version.snapshot();
        if snapshot.is_locked() {
            spin_loop();
            spent += 1;
        } else {
            weights.copy_to(out);
            if snapshot.holds() {
                return Ok(());
            }
            spent += cost;
        }
    }
    fallback(key, out).map(drop)
}
