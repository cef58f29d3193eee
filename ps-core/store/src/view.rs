//! A client's read-only mapping of a server's pool.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::{fmt, io};

use rustix::fs::{self, SealFlags};
use rustix::mm::ProtFlags;
use sparsewire_transport::fork::{CloseOnFork, Origin};

use crate::header::Header;
use crate::mapping::{FRAME_BYTES, Mapping};
use crate::read::Batch;
use crate::space::{MAX_SEGMENTS, SEGMENT_SHIFT, Space};
use crate::sync::{Acquire, Relaxed, fence};
use crate::{Address, ReadError, Segment, lifeline};

/// Reads a server's rows with no lock, system call or allocation. See the [crate's page](crate) for an
/// example.
pub struct PoolView {
    space: Box<Space>,
    origin: Origin,
}

impl PoolView {
    /// A view with no segments.
    pub fn new() -> Self {
        Self {
            space: Space::new(),
            origin: Origin::current(),
        }
    }

    /// The index of the first segment that it lacks.
    pub fn segments(&self) -> usize {
        (0..)
            .take_while(|&index| self.space.mapping(index).is_some())
            .count()
    }

    /// Maps a segment, unless `index` is there already, and closes its descriptor.
    pub fn add(&self, index: usize, segment: Segment, fd: OwnedFd) -> io::Result<()> {
        self.map(index, segment, fd).map_err(|error| {
            let len = segment.len;
            let message =
                format!("cannot map the server's segment {index} of {len} bytes: {error}");
            io::Error::new(error.kind(), message)
        })
    }

    fn map(&self, index: usize, segment: Segment, fd: OwnedFd) -> io::Result<()> {
        let invalid = |why| Err(io::Error::new(io::ErrorKind::InvalidData, why));
        if self.origin.is_inherited() {
            return Err(io::Error::other(
                "the view was made before fork: make a new one",
            ));
        }
        if self.space.mapping(index).is_some() {
            return Ok(());
        }
        if index >= MAX_SEGMENTS
            || segment.offset != (index as u64) << SEGMENT_SHIFT
            || segment.len >> SEGMENT_SHIFT != 0
        {
            return invalid("it is out of range");
        }
        // A file that could shrink could raise SIGBUS.
        if !fs::fcntl_get_seals(&fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return invalid("its file is not sealed");
        }
        if fs::fstat(&fd)?.st_size as u64 != segment.len {
            return invalid("its file has another size");
        }
        let mut mapping = None;
        // This holds off `fork` until the mapping is marked as not for children.
        drop(CloseOnFork::create(|| {
            let len = segment.len as usize;
            mapping = Some(Mapping::new(fd.as_fd(), len, ProtFlags::READ, self.origin)?);
            io::Result::Ok(fd)
        })?);
        let mapping = mapping.expect("it was mapped with the file");
        let is_huge = |space: &Space| {
            space
                .control()
                .is_some_and(|c| c.is_huge.load(Relaxed) != 0)
        };
        self.space.insert(index, Arc::new(mapping));
        // On huge pages a fault maps 2 MiB, so it is cheap to take them all before the first read.
        if is_huge(&self.space)
            && let (Some(mapping), Ok(usable_bytes)) =
                (self.space.mapping(index), self.space.refresh(index))
        {
            mapping.welcome_huge_pages();
            mapping.touch(0..usable_bytes as usize, FRAME_BYTES);
        }
        Ok(())
    }

    /// Copies the row of `keys[i]` to row `i` of `out`, or calls `missing` with `i` and that row.
    ///
    /// # Panics
    ///
    /// If `out` is not `keys.len() * dim` long, or an array's key is out of range.
    pub fn read(
        &self,
        address: Address,
        dim: usize,
        keys: &[u64],
        out: &mut [f32],
        mut missing: impl FnMut(usize, &mut [f32]),
    ) -> Result<(), ReadError> {
        self.read_batch(address, dim, keys, None, out, &mut missing)
    }

    /// Like [`read`](Self::read), but `keys[i]` goes to row `positions[i]` of `out`.
    pub fn read_at(
        &self,
        address: Address,
        dim: usize,
        keys: &[u64],
        positions: &[u32],
        out: &mut [f32],
        mut missing: impl FnMut(usize, &mut [f32]),
    ) -> Result<(), ReadError> {
        self.read_batch(address, dim, keys, Some(positions), out, &mut missing)
    }

    /// The word that the server last gave to [`Rows::set_mark`](crate::Rows::set_mark), or 0. It is
    /// loaded after all that this thread read before, and before all that it reads next.
    pub fn mark(&self, address: Address) -> Result<u64, ReadError> {
        self.checked(address, |header| Ok(header.mark()))
    }

    fn read_batch(
        &self,
        address: Address,
        dim: usize,
        keys: &[u64],
        positions: Option<&[u32]>,
        out: &mut [f32],
        missing: &mut dyn FnMut(usize, &mut [f32]),
    ) -> Result<(), ReadError> {
        self.checked(address, |header| {
            let form = header.form();
            let Some(dtype) = form.dtype().filter(|_| form.dim() == dim) else {
                return Err(ReadError::Stale);
            };
            let (fallback, mut is_on_disk) = (&|_, _: &mut [f32]| Err(ReadError::Busy), false);
            let mut note_miss = |_, _: &mut [f32]| is_on_disk = true;
            let result = Batch {
                dim,
                keys,
                positions,
                out,
                missing: if form.spills() {
                    &mut note_miss
                } else {
                    missing
                },
                fallback,
            }
            .read(&self.space, header, dtype);
            fence(Acquire);
            if is_on_disk || header.form() != form {
                return Err(ReadError::Busy);
            }
            if result.is_err()
                && let Some(rows) = header.array_rows()
                && let Some(key) = keys.iter().find(|&&key| key >= rows)
            {
                header.check(address.generation)?;
                panic!("key {key} is out of range for an array of {rows} rows");
            }
            result
        })
    }

    /// Runs `read`, and believes it only if the table and its server were there throughout.
    #[inline]
    fn checked<T>(
        &self,
        address: Address,
        read: impl FnOnce(Header<'_>) -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        if self.origin.is_inherited() {
            return Err(ReadError::Dead);
        }
        let control = self.space.control().ok_or(ReadError::Unmapped)?;
        let result = Header::at(&self.space, address.offset).and_then(|header| {
            header.check(address.generation)?;
            let result = read(header);
            header.check(address.generation)?;
            result
        });
        lifeline::check(&control.lifeline)?;
        result
    }
}

impl Default for PoolView {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for PoolView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolView")
            .field("segments", &self.segments())
            .finish()
    }
}
