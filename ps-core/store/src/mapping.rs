//! A shared mapping that is aligned for huge pages and that a forked child does not get.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use sparsewire_transport::fork::Origin;

/// The size of a huge page.
pub(crate) const FRAME_BYTES: usize = 2 << 20;

/// From Linux 6.1. Older kernels answer `EINVAL`.
const MADV_COLLAPSE: libc::c_int = 25;

pub(crate) struct Mapping {
    base: *mut u8,
    len: usize,
    origin: Origin,
}

// SAFETY: it owns a range of addresses, which belongs to no one thread.
unsafe impl Send for Mapping {}
// SAFETY: as above; `&self` methods only read the memory or advise the kernel.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps a file of `len` bytes that is sealed against shrinking. The caller holds off `fork`.
    pub(crate) fn new(
        fd: BorrowedFd<'_>,
        len: usize,
        protection: ProtFlags,
        origin: Origin,
    ) -> io::Result<Self> {
        if len == 0 || !len.is_multiple_of(rustix::param::page_size()) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let (anywhere, none) = (std::ptr::null_mut(), ProtFlags::empty());
        let private = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses a free range.
        let start = unsafe { mm::mmap_anonymous(anywhere, len + FRAME_BYTES, none, private) }?;
        let head = start.addr().next_multiple_of(FRAME_BYTES) - start.addr();
        let base = start.wrapping_byte_add(head);
        let mapping = Self {
            base: base.cast(),
            len,
            origin,
        };
        // SAFETY: all of these ranges lie in the reservation above, which nothing else uses.
        unsafe {
            if head > 0 {
                mm::munmap(start, head)?;
            }
            mm::munmap(base.byte_add(len), FRAME_BYTES - head)?;
            mm::mmap(
                base,
                len,
                protection,
                MapFlags::SHARED | MapFlags::FIXED,
                fd,
                0,
            )?;
            mm::madvise(base, len, Advice::LinuxDontFork)?;
        }
        Ok(mapping)
    }

    pub(crate) fn base(&self) -> *mut u8 {
        self.base
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Lets the kernel use huge pages by itself, where `shmem_enabled` is `advise`.
    pub(crate) fn welcome_huge_pages(&self) {
        self.advise(0..self.len, libc::MADV_HUGEPAGE);
    }

    /// Turns the frame at `start`, of which at least one page exists, into a huge page.
    pub(crate) fn collapse(&self, start: usize) -> bool {
        self.advise(start..start + FRAME_BYTES, MADV_COLLAPSE)
    }

    fn advise(&self, range: Range<usize>, advice: libc::c_int) -> bool {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in this mapping, and neither advice changes its contents.
        unsafe { libc::madvise(self.base.add(range.start).cast(), range.len(), advice) == 0 }
    }

    /// Takes now the page faults of an allocated range, one for each `step_bytes`.
    pub(crate) fn touch(&self, range: Range<usize>, step_bytes: usize) {
        assert!(range.end <= self.len);
        for at in range.step_by(step_bytes) {
            // SAFETY: it is in this mapping, and the value is not used.
            unsafe { self.base.add(at).read_volatile() };
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a forked child the range is free, or by now someone else's.
        if !self.origin.is_inherited() {
            // SAFETY: every pointer into the range borrows from this mapping's owner.
            let _ = unsafe { mm::munmap(self.base.cast(), self.len) };
        }
    }
}
