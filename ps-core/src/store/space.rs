//! Turns pool offsets into memory. Any offset is harmless: it gives allocated memory or an error.
//!
//! An offset is `segment << 40 | byte`. Shared memory is reached only through atomics and
//! volatile copies, except by a server thread that holds a row's lock.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic as real;
use std::sync::{Arc, OnceLock};

use super::ReadError;
use super::mapping::Mapping;
use super::sync::{Acquire, AtomicU32, AtomicU64, Relaxed, Release};

pub(super) const MAX_SEGMENTS: usize = 256;
pub(super) const SEGMENT_SHIFT: u32 = 40;
const BYTE_MASK: u64 = (1 << SEGMENT_SHIFT) - 1;
pub(super) const LINE_BYTES: usize = 64;

/// The start of segment 0.
#[repr(C)]
pub(super) struct Control {
    /// The robust futex word: see `lifeline`.
    pub(super) lifeline: real::AtomicU32,
    /// Non-zero if most of the pool is on huge pages.
    pub(super) is_huge: real::AtomicU32,
    /// Every byte of the pool below this offset is allocated.
    pub(super) frontier: real::AtomicU64,
}

#[derive(Default)]
struct Entry {
    base: real::AtomicPtr<u8>,
    /// How much of the segment is known to be allocated. Released after `base` is set.
    usable_bytes: real::AtomicU64,
}

/// The segments that one process has mapped.
pub(super) struct Space {
    entries: [Entry; MAX_SEGMENTS],
    mappings: [OnceLock<Arc<Mapping>>; MAX_SEGMENTS],
}

impl Space {
    pub(super) fn new() -> Box<Self> {
        Box::new(Self {
            entries: std::array::from_fn(|_| Entry::default()),
            mappings: std::array::from_fn(|_| OnceLock::new()),
        })
    }

    /// Adds a segment for good, unless it is there already.
    pub(super) fn insert(&self, index: usize, mapping: Arc<Mapping>) {
        let _ = self.mappings[index].set(mapping);
    }

    pub(super) fn mapping(&self, index: usize) -> Option<&Mapping> {
        self.mappings.get(index)?.get().map(Arc::as_ref)
    }

    #[inline]
    pub(super) fn control(&self) -> Option<&Control> {
        // SAFETY: a mapping is at least a page, aligned, and lives as long as `self`. The first
        // page of a pool is always allocated, and `Control` is only atomics.
        Some(unsafe { &*self.mapping(0)?.base().cast() })
    }

    /// Looks up how much of a segment is allocated by now.
    #[cold]
    pub(super) fn refresh(&self, index: usize) -> Result<u64, ReadError> {
        let (Some(control), Some(mapping)) = (self.control(), self.mapping(index)) else {
            return Err(ReadError::Unmapped);
        };
        let frontier = control.frontier.load(Relaxed);
        let usable_bytes = frontier.saturating_sub((index as u64) << SEGMENT_SHIFT);
        let usable_bytes = usable_bytes.min(mapping.len() as u64);
        self.entries[index].base.store(mapping.base(), Relaxed);
        self.entries[index]
            .usable_bytes
            .fetch_max(usable_bytes, Release);
        Ok(usable_bytes)
    }

    #[inline(always)]
    fn resolve(&self, offset: u64, len_bytes: usize) -> Result<*mut u8, ReadError> {
        let index = (offset >> SEGMENT_SHIFT) as usize % MAX_SEGMENTS;
        let (entry, start) = (&self.entries[index], offset & BYTE_MASK);
        let end = start.saturating_add(len_bytes as u64);
        if end > entry.usable_bytes.load(Acquire) && end > self.refresh(index)? {
            return Err(ReadError::Stale);
        }
        Ok(entry.base.load(Relaxed).wrapping_add(start as usize))
    }

    /// `len_bytes` from the start of the cache line at `offset`.
    #[inline(always)]
    pub(super) fn span(&self, offset: u64, len_bytes: usize) -> Result<Span<'_>, ReadError> {
        let start = self.resolve(offset & !(LINE_BYTES as u64 - 1), len_bytes)?;
        Ok(Span {
            start,
            len_bytes,
            space: PhantomData,
        })
    }

    #[inline(always)]
    pub(super) fn line(&self, offset: u64) -> Result<Line<'_>, ReadError> {
        Ok(self.span(offset, LINE_BYTES)?.line(0))
    }

    /// `len` floats at `offset`.
    #[inline(always)]
    pub(super) fn floats(&self, offset: u64, len: u32) -> Result<Floats<'_>, ReadError> {
        let len = len as usize;
        Ok(Floats {
            start: self.resolve(offset & !3, len * 4)?.cast(),
            len,
            space: PhantomData,
        })
    }
}

/// For the server, which alone writes the pool and has all of it mapped.
#[inline(always)]
pub(super) fn own<T>(resolved: Result<T, ReadError>) -> T {
    resolved.expect("a server's own offsets lie in its pool")
}

/// Shared words that start on a cache line. An index out of range panics.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    start: *mut u8,
    len_bytes: usize,
    space: PhantomData<&'a Space>,
}

impl<'a> Span<'a> {
    #[inline(always)]
    pub(super) fn len_bytes(self) -> usize {
        self.len_bytes
    }

    #[inline(always)]
    pub(super) fn line(self, index: usize) -> Line<'a> {
        assert!(index < self.len_bytes / LINE_BYTES);
        Line {
            start: self.start.wrapping_add(index * LINE_BYTES),
            space: PhantomData,
        }
    }

    #[inline(always)]
    pub(super) fn u32(self, index: usize) -> &'a AtomicU32 {
        assert!(index < self.len_bytes / 4);
        // SAFETY: it is aligned, in range, and mapped for `'a`.
        unsafe { access::word32(self.start.add(index * 4)) }
    }

    #[inline(always)]
    pub(super) fn u64(self, index: usize) -> &'a AtomicU64 {
        assert!(index < self.len_bytes / 8);
        // SAFETY: it is aligned, in range, and mapped for `'a`.
        unsafe { access::word64(self.start.add(index * 8)) }
    }

    /// Zeroes a block that was just allocated, and that no other thread of the server knows.
    pub(super) fn zero(self) {
        // SAFETY: it is in range, and only readers that will discard what they see can race.
        unsafe { access::zero(self.start, self.len_bytes) }
    }
}

/// One shared cache line.
#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    start: *mut u8,
    space: PhantomData<&'a Space>,
}

impl<'a> Line<'a> {
    #[inline(always)]
    pub(super) fn words(self) -> Span<'a> {
        Span {
            start: self.start,
            len_bytes: LINE_BYTES,
            space: PhantomData,
        }
    }
}

/// Shared floats.
#[derive(Clone, Copy)]
pub(super) struct Floats<'a> {
    start: *mut f32,
    len: usize,
    space: PhantomData<&'a Space>,
}

impl Floats<'_> {
    pub(super) const NONE: Self = Self {
        start: std::ptr::dangling_mut(),
        len: 0,
        space: PhantomData,
    };

    #[inline(always)]
    pub(super) fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn as_ptr(self) -> *const f32 {
        self.start
    }

    /// The first `head` and the last `tail` of them, which must not overlap.
    #[inline(always)]
    pub(super) fn ends(self, head: usize, tail: usize) -> (Self, Self) {
        assert!(head.saturating_add(tail) <= self.len);
        let start = self.start.wrapping_add(self.len - tail);
        (
            Self { len: head, ..self },
            Self {
                start,
                len: tail,
                ..self
            },
        )
    }

    /// Fills `out`. The copy may be torn, which the caller finds out from a version.
    #[inline(always)]
    pub(super) fn copy_to(self, out: &mut [f32]) {
        assert!(out.len() <= self.len);
        // SAFETY: it is aligned, in range and mapped.
        unsafe { access::copy(self.start, out) }
    }

    /// Lends the floats to `edit`.
    ///
    /// # Safety
    ///
    /// The mapping is writable, the caller holds the lock that covers them, and has not lent them
    /// already. Readers may still copy them, but discard such a copy.
    #[inline(always)]
    pub(super) unsafe fn lend<R>(self, edit: impl FnOnce(&mut [f32]) -> R) -> R {
        // SAFETY: it is aligned and in range, and the caller vouches for the rest.
        unsafe { access::lend(self.start, self.len, edit) }
    }
}

#[cfg(all(loom, test))]
use super::models::shadow as access;

/// Every access to a table's memory. Each needs an aligned pointer to enough mapped bytes.
#[cfg(not(all(loom, test)))]
mod access {
    use super::{AtomicU32, AtomicU64};

    #[cfg(target_arch = "aarch64")]
    use std::arch::aarch64::float32x4_t as Vector;
    #[cfg(target_arch = "x86_64")]
    use std::arch::x86_64::__m128 as Vector;

    /// Four floats that one instruction loads from any address.
    #[derive(Clone, Copy)]
    #[repr(C, packed(4))]
    struct Four(Vector);

    #[inline(always)]
    pub(super) unsafe fn word32<'a>(at: *mut u8) -> &'a AtomicU32 {
        // SAFETY: the module's contract.
        unsafe { AtomicU32::from_ptr(at.cast()) }
    }

    #[inline(always)]
    pub(super) unsafe fn word64<'a>(at: *mut u8) -> &'a AtomicU64 {
        // SAFETY: the module's contract.
        unsafe { AtomicU64::from_ptr(at.cast()) }
    }

    pub(super) unsafe fn zero(at: *mut u8, len_bytes: usize) {
        // SAFETY: the module's contract.
        unsafe { at.write_bytes(0, len_bytes) }
    }

    #[inline(always)]
    pub(super) unsafe fn copy(from: *const f32, out: &mut [f32]) {
        let (len, to) = (out.len(), out.as_mut_ptr());
        // SAFETY: the module's contract, and every index is below `len`. The loads are volatile
        // because a writer may be at work, and any bits are a valid float.
        unsafe {
            let four = |i| {
                to.add(i)
                    .cast::<Four>()
                    .write(from.add(i).cast::<Four>().read_volatile())
            };
            let mut i = 0;
            while i + 16 <= len {
                four(i);
                four(i + 4);
                four(i + 8);
                four(i + 12);
                i += 16;
            }
            while i + 4 <= len {
                four(i);
                i += 4;
            }
            while i < len {
                to.add(i).write(from.add(i).read_volatile());
                i += 1;
            }
        }
    }

    #[inline(always)]
    pub(super) unsafe fn lend<R>(
        at: *mut f32,
        len: usize,
        edit: impl FnOnce(&mut [f32]) -> R,
    ) -> R {
        // SAFETY: the module's contract, and that of `Floats::lend`.
        edit(unsafe { std::slice::from_raw_parts_mut(at, len) })
    }
}
