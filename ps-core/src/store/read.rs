//! Copies a batch of rows out of a table. The server and its mapped clients both run this code.

use arrayvec::ArrayVec;

use super::ReadError;
use super::chunks::Chunks;
use super::header::Header;
use super::index::{Hint, Index, TRIES};
use super::lookup::Sightings;
use super::prefetch::{BLOCK, Lines, prefetch};
use super::space::{Floats, Space, Span};
use super::sync::spin_loop;
use super::version::Version;

/// Reads a key whose tries are used up, and says whether it is present.
pub(super) type Insist<'a> = &'a dyn Fn(u64, &mut [f32]) -> Result<bool, ReadError>;

pub(super) struct Batch<'a> {
    pub(super) dim: usize,
    pub(super) keys: &'a [u64],
    /// The row of `out` for each key, if not its own index.
    pub(super) positions: Option<&'a [u32]>,
    pub(super) out: &'a mut [f32],
    pub(super) missing: &'a mut dyn FnMut(usize, &mut [f32]),
    pub(super) insist: Insist<'a>,
}

/// The version that covers an array's row. Rows share versions so that these stay in cache.
#[inline(always)]
pub(super) fn stripe(versions: Span<'_>, key: u64) -> Version<'_> {
    Version(versions.u32(key as usize & (versions.len_bytes() / 4 - 1)))
}

#[inline(always)]
fn out_row<'a>(
    out: &'a mut [f32],
    positions: Option<&[u32]>,
    i: usize,
    dim: usize,
) -> &'a mut [f32] {
    let position = positions.map_or(i, |positions| positions[i] as usize);
    &mut out[position * dim..][..dim]
}

/// Starts loading a block's rows, in a loop of their own.
#[inline(always)]
fn prefetch_rows(rows: &[Floats<'_>], dim: usize) {
    let lines = Lines::of(4 * dim);
    rows.iter()
        .for_each(|row| lines.each(row.as_ptr(), prefetch));
}

impl Batch<'_> {
    /// Reads the batch. An array's key that is out of range gives `Stale`.
    pub(super) fn read(self, space: &Space, header: Header<'_>) -> Result<(), ReadError> {
        match self.positions {
            Some(positions) => assert_eq!(positions.len(), self.keys.len(), "a position a key"),
            None => assert_eq!(
                self.out.len(),
                self.keys.len() * self.dim,
                "a row of output a key"
            ),
        }
        if let [key] = *self.keys {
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
        let out = out_row(self.out, self.positions, 0, self.dim);
        match header.array_rows() {
            Some(rows) if key >= rows => return Err(ReadError::Stale),
            Some(_) => {
                let weights = Chunks::of(space, header)?.weights(key, self.dim)?;
                let version = stripe(header.index().span(space, 4)?, key);
                read_array_row(version, weights, key, out, self.insist)?;
            }
            None if read_sparse_row(space, header, key, out, self.insist)? => {}
            None => (self.missing)(0, out),
        }
        Ok(())
    }

    /// `DIM` is the dimension, which unrolls the copies, or 0 for any other.
    #[inline(always)]
    fn read_rows<const DIM: usize>(
        self,
        space: &Space,
        header: Header<'_>,
    ) -> Result<(), ReadError> {
        match header.array_rows() {
            Some(rows) => self.read_array::<DIM>(space, header, rows),
            None => self.read_sparse::<DIM>(space, header),
        }
    }

    #[inline(never)]
    fn read_sparse<const DIM: usize>(
        self,
        space: &Space,
        header: Header<'_>,
    ) -> Result<(), ReadError> {
        let Self {
            keys,
            positions,
            out,
            missing,
            insist,
            ..
        } = self;
        let dim = if DIM == 0 { self.dim } else { DIM };
        let (mut seen, mut rows) = (Sightings::new(), ArrayVec::<_, BLOCK>::new());
        let mut unsure = ArrayVec::<_, BLOCK>::new();
        for (start, block) in (0..).step_by(BLOCK).zip(keys.chunks(BLOCK)) {
            Index::of(space, header).look_up(block, &mut seen)?;
            // After the versions, so that it has the chunk of every row that they vouch for.
            let chunks = Chunks::of(space, header)?;
            rows.clear();
            for sighting in &seen {
                let weights = |hint: Hint| chunks.weights(hint.row.into(), dim).ok();
                rows.push(sighting.hint().and_then(weights).unwrap_or(Floats::NONE));
            }
            prefetch_rows(&rows, dim);
            for (i, (weights, sighting)) in (start..).zip(rows.iter().zip(&seen)) {
                let is_read = weights.len() == dim && {
                    weights.copy_to(out_row(out, positions, i, dim));
                    sighting.holds()
                };
                if !is_read {
                    unsure.push(i);
                }
            }
            for i in unsure.drain(..) {
                let out = out_row(out, positions, i, dim);
                if !read_sparse_row(space, header, keys[i], out, insist)? {
                    missing(i, out);
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn read_array<const DIM: usize>(
        self,
        space: &Space,
        header: Header<'_>,
        rows: u64,
    ) -> Result<(), ReadError> {
        let Self {
            keys,
            positions,
            out,
            insist,
            ..
        } = self;
        let dim = if DIM == 0 { self.dim } else { DIM };
        let (chunks, versions) = (Chunks::of(space, header)?, header.index().span(space, 4)?);
        let (mut found, mut unsure) = (ArrayVec::<_, BLOCK>::new(), ArrayVec::<_, BLOCK>::new());
        for (start, block) in (0..).step_by(BLOCK).zip(keys.chunks(BLOCK)) {
            found.clear();
            for &key in block {
                if key >= rows {
                    return Err(ReadError::Stale);
                }
                found.push(chunks.weights(key, dim)?);
            }
            prefetch_rows(&found, dim);
            for (i, (weights, &key)) in found.iter().zip(block).enumerate() {
                let snapshot = stripe(versions, key).snapshot();
                weights.copy_to(out_row(out, positions, start + i, dim));
                if !snapshot.holds() {
                    unsure.push(i);
                }
            }
            for i in unsure.drain(..) {
                let out = out_row(out, positions, start + i, dim);
                read_array_row(stripe(versions, block[i]), found[i], block[i], out, insist)?;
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
    insist: Insist<'_>,
) -> Result<bool, ReadError> {
    let found = Index::of(space, header).find(key, |hit| {
        // The row may be in a chunk that is newer than the batch.
        Chunks::of(space, header)?
            .weights(hit.hint.row.into(), out.len())?
            .copy_to(out);
        Ok(())
    });
    match found {
        Err(ReadError::Busy) => insist(key, out),
        found => Ok(found?.is_some()),
    }
}

#[inline(never)]
fn read_array_row(
    version: Version<'_>,
    weights: Floats<'_>,
    key: u64,
    out: &mut [f32],
    insist: Insist<'_>,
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
    insist(key, out).map(drop)
}
