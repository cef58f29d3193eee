//! The memory of one table. Each block keeps one role, so a reader whose generation and form still hold has
//! seen only this table's index. Rows are vouched for by their versions.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

use crate::header::{HEADER_BYTES, Header};
use crate::pool::{Block, Pool};
use crate::space::{Space, Span, own};
use crate::sync::Relaxed;
use crate::{Address, OutOfMemory};

pub(crate) struct Arena {
    pub(crate) pool: Arc<Pool>,
    pub(crate) address: Address,
    blocks: Mutex<HashMap<u64, Block>>,
    bytes: AtomicU64,
}

impl Arena {
    pub(crate) fn new(pool: &Arc<Pool>) -> Result<Self, OutOfMemory> {
        Ok(Self {
            address: pool.allocate_header()?,
            pool: pool.clone(),
            blocks: Mutex::default(),
            bytes: AtomicU64::new(HEADER_BYTES),
        })
    }

    #[inline]
    pub(crate) fn space(&self) -> &Space {
        self.pool.space()
    }

    #[inline]
    pub(crate) fn header(&self) -> Header<'_> {
        own(Header::at(self.space(), self.address.offset))
    }

    #[inline]
    pub(crate) fn span(&self, offset: u64, len_bytes: u64) -> Span<'_> {
        own(self.space().span(offset, len_bytes as usize))
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// The offset of a new block with unspecified contents.
    pub(crate) fn allocate(&self, len_bytes: u64) -> Result<u64, OutOfMemory> {
        Ok(self.adopt(len_bytes)?.offset)
    }

    pub(crate) fn allocate_zeroed(&self, len_bytes: u64) -> Result<u64, OutOfMemory> {
        let block = self.adopt(len_bytes)?;
        if !block.is_zero {
            self.span(block.offset, len_bytes).zero();
        }
        Ok(block.offset)
    }

    /// Gives a block back to the pool.
    pub(crate) fn free(&self, offset: u64) {
        let block = self
            .blocks
            .lock()
            .remove(&offset)
            .expect("it is the table's");
        self.bytes.fetch_sub(block.len_bytes, Relaxed);
        self.pool.free(block);
    }

    fn adopt(&self, len_bytes: u64) -> Result<Block, OutOfMemory> {
        let block = self.pool.allocate(len_bytes)?;
        self.blocks.lock().insert(block.offset, block);
        self.bytes.fetch_add(block.len_bytes, Relaxed);
        Ok(block)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.pool.is_inherited() {
            return;
        }
        self.header().retire();
        for (_, block) in self.blocks.get_mut().drain() {
            self.pool.free(block);
        }
        self.pool.free_header(self.address.offset);
    }
}
