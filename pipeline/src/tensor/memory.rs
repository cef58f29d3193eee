//! The memory behind tensors: aligned, and reused where fresh pages would cost more than the copy.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};

use crate::{Error, ErrorKind, Result};

/// Values that this crate places start on a cache line, which suits any vector instruction.
pub(crate) const ALIGN: usize = 64;

/// The allocator reuses smaller blocks well enough by itself.
const POOL_FROM_BYTES: usize = 64 << 10;
const POOL_BLOCKS: usize = 32;
const POOL_BYTES: usize = 256 << 20;

/// A tensor's values.
#[derive(Clone)]
pub(crate) enum Data {
    /// The caller's bytes, which others may be reading.
    Shared(Bytes),
    /// This crate's bytes. Whoever has the only reference may write to them.
    Own(Arc<BytesMut>),
}

impl Data {
    pub fn copy_of(bytes: &[u8], pool: &mut Pool) -> Result<Self> {
        let mut block = pool.take(bytes.len())?;
        block.extend_from_slice(bytes);
        Ok(block.into())
    }

    pub fn into_bytes(self) -> Bytes {
        match self {
            Self::Shared(bytes) => bytes,
            own => Bytes::from_owner(own),
        }
    }
}

impl From<BytesMut> for Data {
    fn from(bytes: BytesMut) -> Self {
        Self::Own(Arc::new(bytes))
    }
}

impl AsRef<[u8]> for Data {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Shared(bytes) => bytes,
            Self::Own(bytes) => bytes,
        }
    }
}

/// Large blocks that were handed out lately. It keeps an empty handle on each, which can reclaim
/// the block once every tensor in it has been dropped.
#[derive(Default)]
pub(crate) struct Pool {
    blocks: VecDeque<(BytesMut, usize)>,
}

impl Pool {
    /// An empty, aligned buffer with room for `len` bytes. Fresh pages cost nothing until written.
    pub fn take(&mut self, len: usize) -> Result<BytesMut> {
        let size = len.saturating_add(ALIGN);
        let mut block = if (POOL_FROM_BYTES..=POOL_BYTES).contains(&size) {
            self.take_large(size)?
        } else {
            allocate(size)?
        };
        let padding = block.as_ptr().addr().wrapping_neg() % ALIGN;
        block.resize(padding, 0);
        block.advance(padding);
        Ok(block)
    }

    fn take_large(&mut self, size: usize) -> Result<BytesMut> {
        // Rounded, so that batches of slightly different sizes share blocks.
        let size = size.next_multiple_of(size.next_power_of_two() / 8);
        // The latest first: it is the likeliest to be in a cache.
        let free = self.blocks.iter_mut().rposition(|(block, capacity)| {
            (size..=2 * size).contains(capacity) && block.try_reclaim(*capacity)
        });
        let (mut handle, capacity) = match free.and_then(|at| self.blocks.remove(at)) {
            Some(found) => found,
            None => (allocate(size)?, size),
        };
        let block = handle.split_off(0);
        self.blocks.push_back((handle, capacity));
        while self.blocks.len() > POOL_BLOCKS
            || self.blocks.iter().map(|block| block.1).sum::<usize>() > POOL_BYTES
        {
            self.blocks.pop_front();
        }
        Ok(block)
    }
}

/// Lack of memory is an error, not an abort.
fn allocate(size: usize) -> Result<BytesMut> {
    let mut block = Vec::new();
    if block.try_reserve_exact(size).is_err() {
        let message = format!("out of memory for a message of {size} bytes");
        return Err(Error::new(ErrorKind::Io, message));
    }
    Ok(Bytes::from(block).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_aligned_and_is_reused_only_after_it_is_dropped() {
        let mut pool = Pool::default();
        for len in [0, 1, 100, 1 << 20] {
            let block = pool.take(len).unwrap();
            assert!(block.capacity() >= len && block.as_ptr().addr().is_multiple_of(ALIGN));
        }
        let first = pool.take(1 << 20).unwrap();
        let second = pool.take(1 << 20).unwrap();
        let place = first.as_ptr();
        assert_ne!(second.as_ptr(), place);
        drop(first);
        assert_eq!(pool.take((1 << 20) + 9).unwrap().as_ptr(), place);
        assert_eq!(pool.blocks.len(), 2);
    }

    #[test]
    fn a_pool_is_bounded_and_an_absurd_size_is_an_error() {
        let mut pool = Pool::default();
        let held: Vec<_> = (0..100).map(|_| pool.take(100 << 10).unwrap()).collect();
        assert_eq!((held.len(), pool.blocks.len()), (100, POOL_BLOCKS));
        assert_eq!(pool.take(usize::MAX).unwrap_err().kind(), ErrorKind::Io);
    }
}
