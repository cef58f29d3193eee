//! Prefetches, and the sizes that make them overlap.
//!
//! Two things limit how many misses are in flight. The first level of cache has few buffers for
//! them, so lines are fetched into the second, which has more. And a prefetch that misses the TLB
//! holds its place in the processor's window until the page walk is over, so walks overlap only in a
//! loop that does little else. A batch therefore goes in blocks, and a block in lean stages.
//!
//! Some processors drop a prefetch for which they have no buffer. So the stage that uses a line asks
//! for it a few keys ahead, at the pace at which lines arrive, even if an earlier stage has.
#![allow(unsafe_code)]

use crate::space::LINE_BYTES;
use crate::sync::MODELLED;

/// Keys in a block. Each stage starts with a miss that nothing hides, so blocks are as long as their
/// lines allow: those should stay in the second level of cache.
pub(crate) const BLOCK: usize = if MODELLED { 4 } else { 256 };
/// How many keys before it is read a line is asked for.
pub(crate) const READS_AHEAD: usize = 12;
/// Past this much of a row, the processor's own prefetcher has caught on.
const MAX_BYTES: usize = 512;

/// Whether it pays to ask for all of a block's rows at once. Zen 4 and 5 queue them, and Zen 3 drops
/// most. AVX-512 tells those apart. Other processors have not been measured.
#[inline(always)]
pub(crate) fn takes_bursts() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// The lines of ranges that have one length.
#[derive(Clone, Copy)]
pub(crate) struct Lines {
    /// An offset in the last line.
    last: usize,
    is_empty: bool,
}

impl Lines {
    /// A range whose length is whole lines is taken to start on one.
    #[inline(always)]
    pub(crate) fn of(len_bytes: usize) -> Self {
        let is_aligned = len_bytes.is_multiple_of(LINE_BYTES);
        let short_by = if is_aligned { LINE_BYTES } else { 1 };
        Self {
            last: len_bytes.min(MAX_BYTES).saturating_sub(short_by),
            is_empty: len_bytes == 0,
        }
    }

    /// Calls `hint` with an address in each line of the range at `start`.
    #[inline(always)]
    pub(crate) fn each<T>(self, start: *const T, hint: impl Fn(*const T)) {
        let mut at = 0;
        while at < self.last {
            hint(start.wrapping_byte_add(at));
            at += LINE_BYTES;
        }
        if !self.is_empty {
            hint(start.wrapping_byte_add(self.last));
        }
    }

    /// As [`each`](Self::each), for many ranges. Short ones get a loop with no other inside it.
    #[inline(always)]
    pub(crate) fn each_of<T>(
        self,
        starts: impl Iterator<Item = *const T>,
        hint: impl Fn(*const T) + Copy,
    ) {
        match self.last {
            _ if self.is_empty => {}
            0 => starts.for_each(hint),
            1..=LINE_BYTES => starts.for_each(|start| {
                hint(start);
                hint(start.wrapping_byte_add(self.last));
            }),
            _ => starts.for_each(|start| self.each(start, hint)),
        }
    }
}

macro_rules! hint {
    ($at:expr, $x86_64:literal, $aarch64:literal) => {
        // SAFETY: a prefetch changes nothing and faults at no address.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!($x86_64, in(reg) $at, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!($aarch64, in(reg) $at, options(nostack, readonly, preserves_flags));
        }
    };
}

/// Starts loading a line into the second level of cache.
#[inline(always)]
pub(crate) fn prefetch<T>(at: *const T) {
    hint!(at, "prefetcht1 [{}]", "prfm pldl2keep, [{}]");
}

/// Starts taking a line from the other cores, into the first level of cache.
#[inline(always)]
pub(crate) fn prefetch_to_write<T>(at: *const T) {
    hint!(at, "prefetchw [{}]", "prfm pstl1keep, [{}]");
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_line_of_a_range_is_named_and_no_other() {
        for len in (0..=MAX_BYTES).step_by(4) {
            let step = if len % LINE_BYTES == 0 { LINE_BYTES } else { 4 };
            for start in (LINE_BYTES..2 * LINE_BYTES).step_by(step) {
                let named = RefCell::new(BTreeSet::new());
                let name = |at: *const u8| _ = named.borrow_mut().insert(at.addr() / LINE_BYTES);
                let expected = (start..start + len).map(|at| at / LINE_BYTES).collect();
                let (lines, at) = (Lines::of(len), std::ptr::without_provenance(start));
                lines.each(at, name);
                assert_eq!(named.take(), expected, "{len} bytes at {start}");
                lines.each_of([at].into_iter(), name);
                assert_eq!(named.take(), expected, "{len} bytes at {start}, among many");
            }
        }
    }
}
