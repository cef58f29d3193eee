//! Turns pool offsets into memory. Any offset is harmless: it gives allocated memory or an error.
//!
//! An offset is `segment << 40 | byte`. Shared memory is reached only through atomics and
//! volatile copies, except by a server thread that holds a row's lock.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic as real;
use std::sync::{Arc, OnceLock};

use arrayvec::ArrayVec;

use crate::ReadError;
use crate::mapping::Mapping;
use crate::sync::{Acquire, AtomicU32, AtomicU64, Relaxed, Release};

pub(crate) const MAX_SEGMENTS: usize = 256;
pub(crate) const SEGMENT_SHIFT: u32 = 40;
const OFFSET_MASK: u64 = ((MAX_SEGMENTS as u64) << SEGMENT_SHIFT) - 1;
pub(crate) const LINE_BYTES: usize = 64;

/// The start of segment 0.
#[repr(C)]
pub(crate) struct Control {
    /// The robust futex word: see `lifeline`.
    pub(crate) lifeline: real::AtomicU32,
    /// Non-zero if most of the pool is on huge pages.
    pub(crate) is_huge: real::AtomicU32,
    /// Every byte of the pool below this offset is allocated.
    pub(crate) frontier: real::AtomicU64,
}

/// A range that this process does not know to be allocated. It may have been by now.
#[derive(Clone, Copy)]
pub(crate) struct Unknown {
    segment: usize,
    end: u64,
}

impl Unknown {
    /// One that never will be.
    pub(crate) const NOWHERE: Self = Self {
        segment: 0,
        end: u64::MAX,
    };
}

/// The segments that one process has mapped.
///
/// The `known_` methods make no call, so a loop over them stays in registers. They are tried within
/// [`learning`](Self::learning) or [`collect`](Self::collect).
pub(crate) struct Space {
    /// For each segment, the address to add an offset to.
    origins: [real::AtomicPtr<u8>; MAX_SEGMENTS],
    /// The offset up to which each is known to be allocated. Released after its origin is set.
    ends: [real::AtomicU64; MAX_SEGMENTS],
    mappings: [OnceLock<Arc<Mapping>>; MAX_SEGMENTS],
}

impl Space {
    pub(crate) fn new() -> Box<Self> {
        Box::new(Self {
            origins: std::array::from_fn(|_| Default::default()),
            ends: std::array::from_fn(|_| Default::default()),
            mappings: std::array::from_fn(|_| OnceLock::new()),
        })
    }

    /// Adds a segment for good, unless it is there already.
    pub(crate) fn insert(&self, index: usize, mapping: Arc<Mapping>) {
        let _ = self.mappings[index].set(mapping);
    }

    pub(crate) fn mapping(&self, index: usize) -> Option<&Mapping> {
        self.mappings.get(index)?.get().map(Arc::as_ref)
    }

    #[inline]
    pub(crate) fn control(&self) -> Option<&Control> {
        // SAFETY: a mapping is at least a page, aligned, and lives as long as `self`. The first
        // page of a pool is always allocated, and `Control` is only atomics.
        Some(unsafe { &*self.mapping(0)?.base().cast() })
    }

    /// Looks up how much of a segment is allocated by now.
    #[cold]
    pub(crate) fn refresh(&self, index: usize) -> Result<u64, ReadError> {
        let (Some(control), Some(mapping)) = (self.control(), self.mapping(index)) else {
            return Err(ReadError::Unmapped);
        };
        let start = (index as u64) << SEGMENT_SHIFT;
        let usable_bytes = control.frontier.load(Relaxed).saturating_sub(start);
        let usable_bytes = usable_bytes.min(mapping.len() as u64);
        self.origins[index].store(mapping.base().wrapping_sub(start as usize), Relaxed);
        self.ends[index].fetch_max(start + usable_bytes, Release);
        Ok(usable_bytes)
    }

    /// Succeeds if the range is known from now on.
    #[cold]
    #[inline(never)]
    fn learn(&self, Unknown { segment, end }: Unknown) -> Result<(), ReadError> {
        self.refresh(segment)?;
        match end <= self.ends[segment].load(Relaxed) {
            true => Ok(()),
            false => Err(ReadError::Stale),
        }
    }

    /// Repeats `attempt` for as long as the ranges that it meets turn out to be allocated. Each
    /// time more of the pool is known, so this ends.
    #[inline(always)]
    pub(crate) fn learning<T>(
        &self,
        mut attempt: impl FnMut() -> Result<T, Unknown>,
    ) -> Result<T, ReadError> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(unknown) => self.learn(unknown)?,
            }
        }
    }

    /// Replaces `list` with `item(0)` to `item(count - 1)`. Pushing them would store the length at
    /// every turn.
    #[inline(always)]
    pub(crate) fn collect<T: Copy, const CAPACITY: usize>(
        &self,
        list: &mut ArrayVec<T, CAPACITY>,
        count: usize,
        item: impl Fn(usize) -> Result<T, Unknown>,
    ) -> Result<(), ReadError> {
        assert!(count <= CAPACITY);
        list.clear();
        let to = list.as_mut_ptr();
        self.learning(
            #[inline(always)]
            || {
                for i in 0..count {
                    let item = item(i)?;
                    // SAFETY: the index is within the capacity.
                    unsafe { to.add(i).write(item) };
                }
                Ok(())
            },
        )?;
        // SAFETY: the last attempt wrote that many.
        unsafe { list.set_len(count) };
        Ok(())
    }

    /// The address of `len_bytes` at `offset`, rounded down to `align`.
    #[inline(always)]
    fn known(&self, offset: u64, align: usize, len_bytes: usize) -> Result<*mut u8, Unknown> {
        let offset = offset & OFFSET_MASK & !(align as u64 - 1);
        let segment = (offset >> SEGMENT_SHIFT) as usize;
        let end = offset.saturating_add(len_bytes as u64);
        if end > self.ends[segment].load(Acquire) {
            return Err(Unknown { segment, end });
        }
        let origin = self.origins[segment].load(Relaxed);
        Ok(origin.wrapping_add(offset as usize))
    }

    /// `len_bytes` from the start of the cache line at `offset`.
    #[inline(always)]
    pub(crate) fn span(&self, offset: u64, len_bytes: usize) -> Result<Span<'_>, ReadError> {
        Ok(Span {
            start: self.learning(|| self.known(offset, LINE_BYTES, len_bytes))?,
            len_bytes,
            space: PhantomData,
        })
    }

    #[inline(always)]
    pub(crate) fn known_line(&self, offset: u64) -> Result<Line<'_>, Unknown> {
        Ok(Line {
            start: self.known(offset, LINE_BYTES, LINE_BYTES)?,
            space: PhantomData,
        })
    }

    /// `len` floats at `offset`.
    #[inline(always)]
    pub(crate) fn known_floats(&self, offset: u64, len: u32) -> Result<Floats<'_>, Unknown> {
        let len = len as usize;
        Ok(Floats {
            start: self.known(offset, 4, len * 4)?.cast(),
            len,
            space: PhantomData,
        })
    }
}

/// For the server, which alone writes the pool and has all of it mapped.
#[inline(always)]
pub(crate) fn own<T>(resolved: Result<T, ReadError>) -> T {
    resolved.expect("a server's own offsets lie in its pool")
}

/// Shared words that start on a cache line. An index out of range panics.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    start: *mut u8,
    len_bytes: usize,
    space: PhantomData<&'a Space>,
}

impl<'a> Span<'a> {
    #[inline(always)]
    pub(crate) fn len_bytes(self) -> usize {
        self.len_bytes
    }

    pub(crate) fn as_ptr(self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub(crate) fn line(self, index: usize) -> Line<'a> {
        assert!(index < self.len_bytes / LINE_BYTES);
        Line {
            start: self.start.wrapping_add(index * LINE_BYTES),
            space: PhantomData,
        }
    }

    #[inline(always)]
    pub(crate) fn u32(self, index: usize) -> &'a AtomicU32 {
        assert!(index < self.len_bytes / 4);
        // SAFETY: it is aligned, in range, and mapped for `'a`.
        unsafe { access::word32(self.start.add(index * 4)) }
    }

    #[inline(always)]
    pub(crate) fn u64(self, index: usize) -> &'a AtomicU64 {
        assert!(index < self.len_bytes / 8);
        // SAFETY: it is aligned, in range, and mapped for `'a`.
        unsafe { access::word64(self.start.add(index * 8)) }
    }

    /// Zeroes a block that was just allocated, and that no other thread of the server knows.
    pub(crate) fn zero(self) {
        // SAFETY: it is in range, and only readers that will discard what they see can race.
        unsafe { access::zero(self.start, self.len_bytes) }
    }
}

/// One shared cache line.
#[derive(Clone, Copy)]
pub(crate) struct Line<'a> {
    start: *mut u8,
    space: PhantomData<&'a Space>,
}

impl<'a> Line<'a> {
    #[inline(always)]
    pub(crate) fn words(self) -> Span<'a> {
        Span {
            start: self.start,
            len_bytes: LINE_BYTES,
            space: PhantomData,
        }
    }
}

/// Shared floats.
#[derive(Clone, Copy)]
pub(crate) struct Floats<'a> {
    start: *mut f32,
    len: usize,
    space: PhantomData<&'a Space>,
}

/// Where some [`Floats`] start.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a>(*mut f32, PhantomData<&'a Space>);

impl<'a> Place<'a> {
    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *const f32 {
        self.0
    }

    /// # Safety
    ///
    /// It is the place of at least `len` floats.
    #[inline(always)]
    pub(crate) unsafe fn floats(self, len: usize) -> Floats<'a> {
        Floats {
            start: self.0,
            len,
            space: PhantomData,
        }
    }
}

impl<'a> Floats<'a> {
    pub(crate) const NONE: Self = Self {
        start: std::ptr::dangling_mut(),
        len: 0,
        space: PhantomData,
    };

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *const f32 {
        self.start
    }

    #[inline(always)]
    pub(crate) fn place(self) -> Place<'a> {
        Place(self.start, PhantomData)
    }

    /// The first `head` and the last `tail` of them, which must not overlap.
    #[inline(always)]
    pub(crate) fn ends(self, head: usize, tail: usize) -> (Self, Self) {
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
    pub(crate) fn copy_to(self, out: &mut [f32]) {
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
    pub(crate) unsafe fn lend<R>(self, edit: impl FnOnce(&mut [f32]) -> R) -> R {
        // SAFETY: it is aligned and in range, and the caller vouches for the rest.
        unsafe { access::lend(self.start, self.len, edit) }
    }
}

#[cfg(all(loom, test))]
use crate::models::shadow as access;

/// Every access to a table's memory. Each needs an aligned pointer to enough mapped bytes.
#[cfg(not(all(loom, test)))]
mod access {
    use super::{AtomicU32, AtomicU64};

    #[cfg(target_arch = "aarch64")]
    use std::arch::aarch64::{float32x4_t as Narrow, float32x4x4_t as Wide};
    #[cfg(target_arch = "x86_64")]
    use std::arch::x86_64::{__m128 as Narrow, __m512 as Wide};

    /// A vector at any float's address. A CPU with narrower registers loads it in parts.
    #[derive(Clone, Copy)]
    #[repr(C, packed(4))]
    struct Unaligned<V>(V);

    #[inline(always)]
    pub(crate) unsafe fn word32<'a>(at: *mut u8) -> &'a AtomicU32 {
        // SAFETY: the module's contract.
        unsafe { AtomicU32::from_ptr(at.cast()) }
    }

    #[inline(always)]
    pub(crate) unsafe fn word64<'a>(at: *mut u8) -> &'a AtomicU64 {
        // SAFETY: the module's contract.
        unsafe { AtomicU64::from_ptr(at.cast()) }
    }

    pub(crate) unsafe fn zero(at: *mut u8, len_bytes: usize) {
        // SAFETY: the module's contract.
        unsafe { at.write_bytes(0, len_bytes) }
    }

    /// Copies as many whole `V`s as fit from float `at` on, and returns where they end.
    #[inline(always)]
    unsafe fn copy_as<V: Copy>(from: *const f32, out: &mut [f32], mut at: usize) -> usize {
        let width = size_of::<V>() / 4;
        while at + width <= out.len() {
            // SAFETY: the module's contract, and these floats are within `out`'s length. The load
            // is volatile because a writer may be at work, and any bits are a valid float.
            unsafe {
                let value = from.add(at).cast::<Unaligned<V>>().read_volatile();
                out.as_mut_ptr().add(at).cast::<Unaligned<V>>().write(value);
            }
            at += width;
        }
        at
    }

    #[inline(always)]
    pub(crate) unsafe fn copy(from: *const f32, out: &mut [f32]) {
        // SAFETY: the module's contract.
        unsafe {
            let at = copy_as::<Wide>(from, out, 0);
            let at = copy_as::<Narrow>(from, out, at);
            copy_as::<f32>(from, out, at);
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn lend<R>(
        at: *mut f32,
        len: usize,
        edit: impl FnOnce(&mut [f32]) -> R,
    ) -> R {
        // SAFETY: the module's contract, and that of `Floats::lend`.
        edit(unsafe { std::slice::from_raw_parts_mut(at, len) })
    }
}
