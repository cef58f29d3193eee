//! A server's shared memory: its limit, its blocks, and the thread that allocates ahead of need.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::{fmt, io};

use parking_lot::Mutex;
use rustix::param::page_size;
use sparsewire_transport::fork::Origin;

use crate::extents::Extents;
use crate::header::HEADER_BYTES;
use crate::mapping::FRAME_BYTES;
use crate::reclaim::Tenants;
use crate::segments::{HugePages, KernelFeatures, SegmentFd, SegmentFile};
use crate::space::{Control, MAX_SEGMENTS, SEGMENT_SHIFT, Space, own};
use crate::sync::{MODELLED, fence};
use crate::{Address, OutOfMemory, Segment, lifeline};

/// Blocks start and end on pairs of cache lines, which processors fetch together.
pub(crate) const BLOCK_ALIGN: u64 = 128;
/// Each later segment adds half of what there is, so 29 of them reach a terabyte.
const FIRST_SEGMENT_BYTES: u64 = 16 << 20;
const MAX_SEGMENT_BYTES: u64 = 1 << (SEGMENT_SHIFT - 1);
/// Tables leave a sixteenth of the limit to charges, but no more than this. Shared memory can never
/// be given back, and a full server still needs private memory to train the rows that it has.
const MAX_CHARGE_ROOM_BYTES: u64 = 1 << 30;
/// Lets a growing table ride out tens of milliseconds in which the allocator gets no core or no page.
const AHEAD_BYTES: u64 = 16 << 20;
const HEADERS_PER_BLOCK: u64 = if MODELLED { 1 } else { 32 };

/// The shared memory of one server. See the [crate's page](crate) for an example.
pub struct Pool {
    shared: Arc<Shared>,
    allocator: Option<JoinHandle<()>>,
    origin: Origin,
    pub(crate) tenants: Tenants,
}

struct Shared {
    space: Box<Space>,
    features: KernelFeatures,
    limit_bytes: u64,
    /// The most shared memory that will be allocated.
    ceiling_bytes: AtomicU64,
    /// How much is allocated at a time.
    step_bytes: u64,
    /// Shared memory plus charges. It never exceeds the limit.
    spent_bytes: AtomicU64,
    shared_bytes: AtomicU64,
    /// Blocks and headers in use, plus charges.
    used_bytes: AtomicU64,
    huge_bytes: AtomicU64,
    is_closing: AtomicBool,
    /// Held while the kernel allocates a step. Taken before the other two.
    frontier: Mutex<Frontier>,
    free: Mutex<Free>,
    segments: Mutex<Vec<(Segment, SegmentFd)>>,
}

struct Frontier {
    file: SegmentFile,
    offset: u64,
    huge: HugePages,
}

struct Free {
    extents: Extents,
    /// Nothing from here on has ever been handed out, so it is still zero.
    untouched_offset: u64,
    /// A header is never reused for anything else, so that no row can pass for a generation.
    headers: Vec<u64>,
    last_generation: u64,
}

/// A range of the pool.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(crate) offset: u64,
    pub(crate) len_bytes: u64,
    pub(crate) is_zero: bool,
}

impl Pool {
    /// Makes a pool whose shared memory and charges together stay within `limit_bytes`.
    pub fn new(limit_bytes: u64) -> io::Result<Arc<Self>> {
        Self::with_features(limit_bytes, KernelFeatures::default())
    }

    /// Like [`new`](Self::new), as if the kernel had at most `features`.
    pub fn with_features(limit_bytes: u64, features: KernelFeatures) -> io::Result<Arc<Self>> {
        let mut pool = Self::unattended(limit_bytes, features)?;
        let (started, start) = mpsc::channel();
        let allocator = thread::Builder::new()
            .name("sparsewire-pool".into())
            .spawn({
                let shared = pool.shared.clone();
                move || {
                    lifeline::hold(&shared.control().lifeline, features.robust_futex, || {
                        let _ = started.send(());
                        shared.keep_ahead();
                    });
                }
            })?;
        start.recv().map_err(io::Error::other)?;
        pool.allocator = Some(allocator);
        Ok(Arc::new(pool))
    }

    /// A pool with no thread. Writers allocate its memory as they need it, and no other process can
    /// read it, because nothing shows that it is alive.
    pub fn without_thread(limit_bytes: u64) -> io::Result<Arc<Self>> {
        Self::unattended(limit_bytes, KernelFeatures::default()).map(Arc::new)
    }

    fn unattended(limit_bytes: u64, features: KernelFeatures) -> io::Result<Self> {
        let shared = Shared::new(limit_bytes, features).map_err(|error| {
            let message = format!("cannot set up shared memory for rows: {error}");
            io::Error::new(error.kind(), message)
        })?;
        Ok(Self {
            shared: Arc::new(shared),
            allocator: None,
            origin: Origin::current(),
            tenants: Tenants::default(),
        })
    }

    /// At most `max` segments, in order, from index `from`.
    pub fn share(&self, from: usize, max: usize) -> Vec<(Segment, SegmentFd)> {
        self.assert_own();
        self.shared
            .segments
            .lock()
            .iter()
            .skip(from)
            .take(max)
            .cloned()
            .collect()
    }

    /// The limit that the pool was made with.
    pub fn limit_bytes(&self) -> u64 {
        self.shared.limit_bytes
    }

    /// What counts against the limit: shared memory taken from the kernel, plus charges.
    pub fn allocated_bytes(&self) -> u64 {
        self.shared.spent_bytes.load(Relaxed)
    }

    /// What tables and charges hold now.
    pub fn used_bytes(&self) -> u64 {
        self.shared.used_bytes.load(Relaxed)
    }

    /// How much of the shared memory is on huge pages.
    pub fn huge_page_bytes(&self) -> u64 {
        self.shared.huge_bytes.load(Relaxed)
    }

    /// Counts private memory against the limit until the result is dropped.
    pub fn charge(self: &Arc<Self>, bytes: u64) -> Result<Charge, OutOfMemory> {
        if !self.shared.spend(bytes) {
            return Err(self.out_of_memory(bytes));
        }
        self.shared.used_bytes.fetch_add(bytes, Relaxed);
        Ok(Charge {
            pool: self.clone(),
            bytes,
        })
    }

    /// A charge for as long as the pool is used. It comes out of the tables' part, and leaves other charges theirs.
    pub fn set_aside(self: &Arc<Self>, bytes: u64) -> Result<Charge, OutOfMemory> {
        let charge = self.charge(bytes)?;
        let lower = |ceiling: u64| Some(ceiling.saturating_sub(bytes));
        _ = self
            .shared
            .ceiling_bytes
            .fetch_update(Relaxed, Relaxed, lower);
        Ok(charge)
    }

    /// No longer block fits the segments that there are.
    pub(crate) fn longest_block_bytes(&self) -> u64 {
        let segments = self.shared.segments.lock();
        segments.iter().map(|it| it.0.len).max().unwrap_or(0)
    }

    pub(crate) fn out_of_memory(&self, needed_bytes: u64) -> OutOfMemory {
        OutOfMemory {
            needed_bytes,
            limit_bytes: self.shared.limit_bytes,
            errno: None,
        }
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    #[inline]
    pub(crate) fn assert_own(&self) {
        assert!(!self.is_inherited(), "a server's rows were used after fork");
    }

    #[inline]
    pub(crate) fn space(&self) -> &Space {
        &self.shared.space
    }

    /// Whether blocks could get so much now.
    pub(crate) fn has_room(&self, bytes: u64) -> bool {
        let shared = &self.shared;
        if bytes <= shared.unallocated_bytes() {
            return true;
        }
        let fits = || bytes <= shared.free.lock().extents.free_bytes() + shared.unallocated_bytes();
        // A step that is under way is counted in neither, so a refusal waits for its end.
        fits() || {
            let _no_step = shared.frontier.lock();
            fits()
        }
    }

    pub(crate) fn allocate(&self, len_bytes: u64) -> Result<Block, OutOfMemory> {
        let block = self.take(len_bytes.max(1).next_multiple_of(BLOCK_ALIGN))?;
        self.shared.used_bytes.fetch_add(block.len_bytes, Relaxed);
        Ok(block)
    }

    fn take(&self, len_bytes: u64) -> Result<Block, OutOfMemory> {
        loop {
            let mut free = self.shared.free.lock();
            if let Some(offset) = free.extents.take(len_bytes) {
                let is_zero = offset >= free.untouched_offset;
                free.untouched_offset = free.untouched_offset.max(offset + len_bytes);
                let runs_low = free.extents.free_bytes() < self.shared.ahead_bytes();
                drop(free);
                if runs_low && let Some(allocator) = &self.allocator {
                    allocator.thread().unpark();
                }
                // A reader of the block's last owner that sees what is written from here on must
                // also see that owner's retirement.
                fence(Release);
                return Ok(Block {
                    offset,
                    len_bytes,
                    is_zero,
                });
            }
            drop(free);
            // The allocator has fallen behind.
            let refusal = self.out_of_memory(len_bytes);
            let by_system = |error: io::Error| OutOfMemory {
                // The failures without a number are those of `ulimit -f`.
                errno: error.raw_os_error().or(Some(libc::EFBIG)),
                ..refusal
            };
            let grow = || self.shared.grow(len_bytes, |free| free.fits(len_bytes));
            if !self.has_room(len_bytes) || !grow().map_err(by_system)? {
                return Err(refusal);
            }
        }
    }

    pub(crate) fn free(&self, block: Block) {
        self.shared.used_bytes.fetch_sub(block.len_bytes, Relaxed);
        self.shared
            .free
            .lock()
            .extents
            .give(block.offset, block.len_bytes);
    }

    /// A header, and a generation that it has never had.
    pub(crate) fn allocate_header(&self) -> Result<Address, OutOfMemory> {
        loop {
            let mut free = self.shared.free.lock();
            if let Some(offset) = free.headers.pop() {
                free.last_generation += 1;
                let generation = free.last_generation;
                drop(free);
                self.shared.used_bytes.fetch_add(HEADER_BYTES, Relaxed);
                fence(Release);
                return Ok(Address { offset, generation });
            }
            drop(free);
            let block = self.take(HEADERS_PER_BLOCK * HEADER_BYTES)?;
            own(self.space().span(block.offset, block.len_bytes as usize)).zero();
            let headers = (0..HEADERS_PER_BLOCK).map(|i| block.offset + i * HEADER_BYTES);
            self.shared.free.lock().headers.extend(headers);
        }
    }

    pub(crate) fn free_header(&self, offset: u64) {
        self.shared.used_bytes.fetch_sub(HEADER_BYTES, Relaxed);
        self.shared.free.lock().headers.push(offset);
    }
}

impl Shared {
    fn new(limit_bytes: u64, features: KernelFeatures) -> io::Result<Self> {
        let page_bytes = page_size() as u64;
        let charge_room_bytes = (limit_bytes / 16).min(MAX_CHARGE_ROOM_BYTES);
        let ceiling_bytes = (limit_bytes - charge_room_bytes) / page_bytes * page_bytes;
        if ceiling_bytes == 0 {
            let message = format!("a memory limit of {limit_bytes} bytes is too low: raise it");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let file = SegmentFile::create(FIRST_SEGMENT_BYTES.min(ceiling_bytes), features)?;
        let huge = HugePages::new(features.huge_pages);
        // A random start makes an address from another server stale here.
        let last_generation = getrandom::u64().map_err(|e| io::Error::other(e.to_string()))? >> 1;
        let shared = Self {
            space: Space::new(),
            features,
            limit_bytes,
            ceiling_bytes: AtomicU64::new(ceiling_bytes),
            step_bytes: 1
                << (limit_bytes / 16)
                    .clamp(page_bytes, FRAME_BYTES as u64)
                    .ilog2(),
            spent_bytes: AtomicU64::new(0),
            shared_bytes: AtomicU64::new(0),
            used_bytes: AtomicU64::new(0),
            huge_bytes: AtomicU64::new(0),
            is_closing: AtomicBool::new(false),
            frontier: Mutex::new(Frontier {
                file,
                offset: 0,
                huge,
            }),
            free: Mutex::new(Free {
                extents: Extents::default(),
                untouched_offset: 0,
                headers: Vec::new(),
                last_generation,
            }),
            segments: Mutex::default(),
        };
        let mut frontier = shared.frontier.lock();
        shared.publish(&frontier);
        shared.step(&mut frontier, 0)?;
        drop(frontier);
        let control_offset = shared.free.lock().extents.take(BLOCK_ALIGN);
        assert_eq!(control_offset, Some(0));
        Ok(shared)
    }

    fn control(&self) -> &Control {
        self.space.control().expect("a pool has its first segment")
    }

    fn spend(&self, bytes: u64) -> bool {
        let within = |spent: u64| {
            spent
                .checked_add(bytes)
                .filter(|&sum| sum <= self.limit_bytes)
        };
        self.spent_bytes
            .fetch_update(Relaxed, Relaxed, within)
            .is_ok()
    }

    /// How much more shared memory the limit allows.
    fn unallocated_bytes(&self) -> u64 {
        let unspent_bytes = self.limit_bytes - self.spent_bytes.load(Relaxed);
        let ceiling_bytes = self.ceiling_bytes.load(Relaxed);
        unspent_bytes.min(ceiling_bytes.saturating_sub(self.shared_bytes.load(Relaxed)))
    }

    /// How much the allocator holds ready: little beside what is in use, and none near the limit.
    fn ahead_bytes(&self) -> u64 {
        let shared_bytes = self.shared_bytes.load(Relaxed);
        let wanted_bytes = (shared_bytes / 4)
            .min(AHEAD_BYTES)
            .max(shared_bytes / 256)
            .max(self.step_bytes);
        wanted_bytes.min(self.unallocated_bytes() / 8)
    }

    fn keep_ahead(&self) {
        let has_enough = |extents: &Extents| extents.free_bytes() >= self.ahead_bytes();
        while !self.is_closing.load(Acquire) {
            let is_ahead = has_enough(&self.free.lock().extents);
            if is_ahead || !self.grow(0, has_enough).unwrap_or(false) {
                thread::park();
            }
        }
    }

    /// Allocates one step towards a block of `block_bytes`, unless another thread's step was enough.
    /// Returns false at the limit.
    fn grow(&self, block_bytes: u64, has_enough: impl Fn(&Extents) -> bool) -> io::Result<bool> {
        let mut frontier = self.frontier.lock();
        let is_enough = has_enough(&self.free.lock().extents);
        let grew = if is_enough {
            Ok(true)
        } else {
            self.step(&mut frontier, block_bytes)
        };
        // Whoever waits needs one step, and must not starve while this thread takes a thousand.
        parking_lot::MutexGuard::unlock_fair(frontier);
        grew.inspect_err(|error| {
            tracing::warn!(%error, "the system refuses shared memory below the memory limit");
        })
    }

    fn step(&self, frontier: &mut Frontier, block_bytes: u64) -> io::Result<bool> {
        let page_bytes = page_size() as u64;
        let allowed_bytes = self.unallocated_bytes() / page_bytes * page_bytes;
        if allowed_bytes == 0 {
            return Ok(false);
        }
        if frontier.file.allocated_bytes == frontier.file.mapping.len() {
            if block_bytes > allowed_bytes {
                return Ok(false);
            }
            self.open_segment(frontier, block_bytes)?;
        }
        let start = frontier.file.allocated_bytes as u64;
        let left_bytes = frontier.file.mapping.len() as u64 - start;
        let len = (self.step_bytes - start % self.step_bytes)
            .min(left_bytes)
            .min(allowed_bytes);
        if !self.spend(len) {
            // A charge came between. The caller looks again.
            return Ok(true);
        }
        let is_huge = frontier
            .file
            .extend(len as usize, &mut frontier.huge)
            .inspect_err(|_| {
                self.spent_bytes.fetch_sub(len, Relaxed);
            })?;
        if is_huge {
            self.huge_bytes.fetch_add(FRAME_BYTES as u64, Relaxed);
        }
        let shared_bytes = self.shared_bytes.fetch_add(len, Relaxed) + len;
        let control = self.control();
        control.is_huge.store(
            (self.huge_bytes.load(Relaxed) > shared_bytes / 2).into(),
            Relaxed,
        );
        control
            .frontier
            .store(frontier.offset + start + len, Release);
        self.free.lock().extents.give(frontier.offset + start, len);
        Ok(true)
    }

    fn open_segment(&self, frontier: &mut Frontier, block_bytes: u64) -> io::Result<()> {
        let offset = frontier.offset + (1 << SEGMENT_SHIFT);
        if offset >> SEGMENT_SHIFT == MAX_SEGMENTS as u64 {
            return Err(io::Error::other("too many segments: raise `ulimit -f`"));
        }
        let shared_bytes = self.shared_bytes.load(Relaxed);
        let len_bytes = (shared_bytes / 2).max(block_bytes);
        let len_bytes = len_bytes.clamp(FIRST_SEGMENT_BYTES, MAX_SEGMENT_BYTES);
        let len_bytes = len_bytes.next_multiple_of(FRAME_BYTES as u64);
        let file = SegmentFile::create(
            len_bytes.min(
                self.ceiling_bytes
                    .load(Relaxed)
                    .saturating_sub(shared_bytes),
            ),
            self.features,
        )?;
        if (file.mapping.len() as u64) < block_bytes {
            return Err(io::Error::other(
                "a segment cannot hold one block: raise `ulimit -f`",
            ));
        }
        (frontier.file, frontier.offset) = (file, offset);
        self.publish(frontier);
        Ok(())
    }

    fn publish(&self, Frontier { file, offset, .. }: &Frontier) {
        self.space
            .insert((offset >> SEGMENT_SHIFT) as usize, file.mapping.clone());
        let segment = Segment {
            offset: *offset,
            len: file.mapping.len() as u64,
        };
        self.segments.lock().push((segment, file.shared.clone()));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let Some(allocator) = self.allocator.take() else {
            return;
        };
        if self.is_inherited() {
            // The thread is not in this process. Its reference keeps `Shared` from being dropped.
            return std::mem::forget(allocator);
        }
        self.shared.is_closing.store(true, Release);
        allocator.thread().unpark();
        let _ = allocator.join();
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("limit_bytes", &self.limit_bytes())
            .field("allocated_bytes", &self.allocated_bytes())
            .field("used_bytes", &self.used_bytes())
            .finish_non_exhaustive()
    }
}

/// Private memory that counts against a pool's limit until this is dropped.
#[derive(Debug)]
#[must_use = "the memory counts only while the charge lives"]
pub struct Charge {
    pool: Arc<Pool>,
    bytes: u64,
}

impl Charge {
    /// How much is charged.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.pool.shared.used_bytes.fetch_sub(self.bytes, Relaxed);
        self.pool.shared.spent_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
