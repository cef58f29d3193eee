//! The sealed files behind a pool, and the allocation of their pages.
//!
//! A file gets its full length at once, since sealing fixes it, and its pages step by step. No
//! byte is handed out or read before it is allocated, so no access can raise SIGBUS.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::ProtFlags;
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use sparsewire_transport::fork::{CloseOnFork, Origin};

use crate::mapping::{FRAME_BYTES, Mapping};

/// After this many failures in a row, only one frame in `2^n` tries for a huge page.
const MAX_COLLAPSE_BACKOFF: u32 = 6;

/// What a pool may ask of the kernel. Each one turned off forces the path for kernels that lack it.
#[derive(Clone, Copy, Debug)]
pub struct KernelFeatures {
    /// `F_SEAL_FUTURE_WRITE`, from Linux 5.1.
    pub seal_future_write: bool,
    /// `MADV_COLLAPSE`, from Linux 6.1.
    pub huge_pages: bool,
    /// Robust futex lists, which some emulators lack.
    pub robust_futex: bool,
}

impl Default for KernelFeatures {
    fn default() -> Self {
        Self {
            seal_future_write: true,
            huge_pages: true,
            robust_futex: true,
        }
    }
}

/// A segment's descriptor, through which it can be neither written nor resized.
#[derive(Clone, Debug)]
pub struct SegmentFd(Arc<CloseOnFork<OwnedFd>>);

impl AsFd for SegmentFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The segment that is being allocated.
pub(crate) struct SegmentFile {
    file: Arc<CloseOnFork<OwnedFd>>,
    pub(crate) shared: SegmentFd,
    pub(crate) mapping: Arc<Mapping>,
    pub(crate) allocated_bytes: usize,
}

impl SegmentFile {
    /// Makes a file of at most `len_bytes`: less if `ulimit -f` would answer with SIGXFSZ.
    pub(crate) fn create(len_bytes: u64, features: KernelFeatures) -> io::Result<Self> {
        let most = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        let len = len_bytes.min(most) as usize / page_size() * page_size();
        let (origin, mut mapping) = (Origin::current(), None);
        let file = Arc::new(CloseOnFork::create(|| {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let fd = fs::memfd_create("sparsewire-rows", flags)?;
            fs::ftruncate(&fd, len as u64)?;
            let protection = ProtFlags::READ | ProtFlags::WRITE;
            mapping = Some(Mapping::new(fd.as_fd(), len, protection, origin)?);
            io::Result::Ok(fd)
        })?);
        let mapping = Arc::new(mapping.expect("it was mapped with the file"));
        if features.huge_pages {
            mapping.welcome_huge_pages();
        }

        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        let sealed = match features.seal_future_write {
            true => fs::fcntl_add_seals(&file, seals | SealFlags::FUTURE_WRITE),
            false => Err(Errno::INVAL),
        };
        let shared = match sealed {
            Ok(()) => file.clone(),
            Err(Errno::INVAL) => {
                fs::fcntl_add_seals(&file, seals)?;
                // Without the mode, a client could reopen its copy for writing in the same way.
                fs::fchmod(&file, Mode::RUSR)?;
                let path = format!("/proc/self/fd/{}", file.as_raw_fd());
                let flags = OFlags::RDONLY | OFlags::CLOEXEC;
                Arc::new(CloseOnFork::create(|| {
                    fs::open(&path, flags, Mode::empty())
                })?)
            }
            Err(error) => return Err(error.into()),
        };
        Ok(Self {
            file,
            shared: SegmentFd(shared),
            mapping,
            allocated_bytes: 0,
        })
    }

    /// Allocates and maps the next `len_bytes`, which lie in one frame. Says whether that frame
    /// became a huge page.
    pub(crate) fn extend(&mut self, len_bytes: usize, huge: &mut HugePages) -> io::Result<bool> {
        let range = self.allocated_bytes..self.allocated_bytes + len_bytes;
        let mut is_huge = false;
        if range.end.is_multiple_of(FRAME_BYTES) && huge.is_worth_a_try() {
            // Collapsing needs one page and allocates the rest, which saves copying them.
            self.allocate(range.start..range.start + page_size())?;
            is_huge = self.mapping.collapse(range.end - FRAME_BYTES);
            huge.record(is_huge);
        }
        if !is_huge {
            self.allocate(range.clone())?;
        }
        self.allocated_bytes = range.end;
        self.mapping
            .touch(range, if is_huge { FRAME_BYTES } else { page_size() });
        Ok(is_huge)
    }

    fn allocate(&self, range: Range<usize>) -> io::Result<()> {
        let (start, len) = (range.start as u64, range.len() as u64);
        Ok(retry_on_intr(|| {
            fs::fallocate(&self.file, FallocateFlags::empty(), start, len)
        })?)
    }
}

/// Asks for huge pages less often while the kernel has none, since it searches hard each time.
pub(crate) struct HugePages {
    enabled: bool,
    failures: u32,
    frames_to_skip: u32,
}

impl HugePages {
    pub(crate) fn new(enabled: bool) -> Self {
        Self {
            enabled,
            failures: 0,
            frames_to_skip: 0,
        }
    }

    fn is_worth_a_try(&mut self) -> bool {
        let is_due = self.frames_to_skip == 0;
        self.frames_to_skip = self.frames_to_skip.saturating_sub(1);
        self.enabled && is_due
    }

    fn record(&mut self, succeeded: bool) {
        if succeeded {
            self.failures = 0;
        } else {
            self.frames_to_skip = (1 << self.failures) - 1;
            self.failures = (self.failures + 1).min(MAX_COLLAPSE_BACKOFF);
        }
    }
}
