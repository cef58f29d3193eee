//! Memory for work in progress, which counts against a pool's limit.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use zerocopy::{FromBytes, IntoBytes};

use crate::pool::Block;
use crate::space::own;
use crate::{Charge, OutOfMemory, Pool};

const RECLAIMS: u32 = 12;

/// A vector that keeps its greatest size. It is private memory while the limit allows more of that, and else a
/// block that tables have left free, since the pool can give none of those back to the system.
#[derive(Default)]
pub struct Buffer<T> {
    private: Vec<T>,
    charge: Option<Charge>,
    shared: Option<SharedBlock>,
    len: usize,
}

struct SharedBlock(Arc<Pool>, Block);

impl SharedBlock {
    fn new(pool: &Arc<Pool>, bytes: u64) -> Result<Self, OutOfMemory> {
        // Free memory may stay in pieces, and other threads may take it.
        let mut tries = 0..RECLAIMS;
        loop {
            match pool.allocate(bytes) {
                Err(_)
                    if bytes <= pool.longest_block_bytes()
                        && tries.next().is_some()
                        && pool.reclaim(bytes) => {}
                block => return Ok(Self(pool.clone(), block?)),
            }
        }
    }

    fn start<T>(&self) -> *mut T {
        self.0.assert_own();
        let span = self
            .0
            .space()
            .span(self.1.offset, self.1.len_bytes as usize);
        own(span).as_ptr().cast()
    }
}

impl Drop for SharedBlock {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.0.free(self.1);
        }
    }
}

impl<T: FromBytes + IntoBytes + Copy + Default> Buffer<T> {
    /// Empties it, and keeps its memory.
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Adds `more` items of unspecified value, and returns them. After an error it is empty.
    pub fn append(&mut self, pool: &Arc<Pool>, more: usize) -> Result<&mut [T], OutOfMemory> {
        let (start, end) = (self.len, self.len + more);
        let shared_len = |it: &SharedBlock| it.1.len_bytes as usize / size_of::<T>();
        if end > self.shared.as_ref().map_or(self.private.len(), shared_len) {
            self.grow(pool, end)
                .inspect_err(|_| *self = Self::default())?;
        }
        self.len = end;
        Ok(&mut self[start..])
    }

    fn grow(&mut self, pool: &Arc<Pool>, len: usize) -> Result<(), OutOfMemory> {
        let bytes = (len * size_of::<T>()) as u64;
        if self.len == 0 {
            self.shared = None;
        }
        self.charge = None;
        if self.shared.is_none()
            && let Ok(charge) = pool.charge(bytes)
            && crate::make_room(&mut self.private, len).is_ok()
        {
            self.private.resize(len, T::default());
            self.charge = Some(charge);
            return Ok(());
        }
        // What is being added to will likely grow again.
        let ample = pool.allocate(bytes + (self.len * size_of::<T>() / 2) as u64);
        let block = ample.map_or_else(
            |_| SharedBlock::new(pool, bytes),
            |it| Ok(SharedBlock(pool.clone(), it)),
        )?;
        let mut grown = Self {
            shared: Some(block),
            len: self.len,
            ..Self::default()
        };
        grown.copy_from_slice(self);
        *self = grown;
        Ok(())
    }
}

impl<T: FromBytes + IntoBytes> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match &self.shared {
            // SAFETY: the block is this buffer's alone, aligned, mapped while it lives, and has room for `len`
            // items, of which any bits are valid.
            Some(block) => unsafe { std::slice::from_raw_parts(block.start(), self.len) },
            None => &self.private[..self.len],
        }
    }
}

impl<T: FromBytes + IntoBytes> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match &self.shared {
            // SAFETY: as above. Only readers that will discard what they see can race.
            Some(block) => unsafe { std::slice::from_raw_parts_mut(block.start(), self.len) },
            None => &mut self.private[..self.len],
        }
    }
}
