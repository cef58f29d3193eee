//! What one thread needs for direct I/O: a queue, and memory that is aligned for the disk.

use std::io;

use memmap2::{Advice, MmapMut};

use super::queue::Queue;

/// Every transfer starts and ends at a multiple of this, in the file and in memory.
pub(super) const BLOCK_BYTES: usize = 4096;

#[derive(Default)]
pub(super) struct Buffer(Option<MmapMut>);

impl Buffer {
    /// Its first `len` bytes, whose contents are undefined.
    pub fn room(&mut self, len: usize) -> io::Result<&mut [u8]> {
        if self.bytes().len() < len {
            self.0 = None;
            // Only the pages that are used take memory.
            let map = MmapMut::map_anon(len.next_power_of_two())?;
            // A fork must not put a copy in place of a page that the disk is writing to.
            map.advise(Advice::DontFork)?;
            self.0 = Some(map);
        }
        Ok(&mut self.0.as_deref_mut().unwrap_or_default()[..len])
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }
}

pub(super) struct Channel {
    pub queue: Queue,
    pub buffer: Buffer,
}

impl Channel {
    pub fn new() -> Self {
        Self {
            queue: Queue::new(),
            buffer: Buffer::default(),
        }
    }
}
