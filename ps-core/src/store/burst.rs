//! Prefetches, issued back to back.
//!
//! A prefetch that misses the TLB holds its place in the processor's window until the page walk is
//! over. Spread among a batch's other work, only one or two walks overlap. So a batch goes in groups:
//! it works out a group's addresses, prefetches them in a tight loop, and meanwhile uses the last group.
#![allow(unsafe_code)]

use std::ops::Range;

use super::space::LINE_BYTES;

/// Keys in a group: about as many page walks as can overlap.
pub(super) const GROUP: usize = 8;
/// Past this much of a row, the processor's own prefetcher has caught on.
const MAX_BYTES: usize = 512;
const CAPACITY: usize = 2 * GROUP;

/// The indices of group `step - lag` in a batch of `len`. Before and after the batch it is empty.
#[inline(always)]
pub(super) fn group(step: usize, lag: usize, len: usize) -> Range<usize> {
    let start = step
        .checked_sub(lag)
        .map_or(len, |group| len.min(group * GROUP));
    start..len.min(start + GROUP)
}

/// Up to two groups of addresses.
pub(super) struct Burst {
    starts: [*const u8; CAPACITY],
    len: usize,
}

impl Burst {
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self {
            starts: [std::ptr::null(); CAPACITY],
            len: 0,
        }
    }

    #[inline(always)]
    pub(super) fn push<T>(&mut self, start: *const T) {
        self.starts[self.len % CAPACITY] = start.cast();
        self.len += 1;
    }

    /// Prefetches the first line at each address. [`follow`](Self::follow) does the others.
    #[inline(always)]
    pub(super) fn lead(&self) {
        self.starts[..self.len.min(CAPACITY)]
            .iter()
            .for_each(|&start| prefetch::<false, _>(start));
    }

    /// Prefetches the rest of `len_bytes` at one address, and forgets it. Says whether there was one.
    #[inline(always)]
    pub(super) fn follow(&mut self, len_bytes: usize) -> bool {
        let Some(last) = self.len.checked_sub(1) else {
            return false;
        };
        self.len = last;
        prefetch_rest::<false>(self.starts[last % CAPACITY], len_bytes);
        true
    }

    /// Prefetches `lines` lines from each address, and forgets them.
    #[inline(always)]
    pub(super) fn fire(&mut self, lines: usize) {
        let starts = &self.starts[..std::mem::take(&mut self.len).min(CAPACITY)];
        for at in (0..lines).map(|line| line * LINE_BYTES) {
            starts
                .iter()
                .for_each(|start| prefetch::<false, _>(start.wrapping_add(at)));
        }
    }
}

/// Starts loading every line of a range but its first, to be written if `WRITE`. A range whose
/// length is whole lines is taken to start on one.
#[inline(always)]
pub(super) fn prefetch_rest<const WRITE: bool>(start: *const u8, len_bytes: usize) {
    let (mut at, len_bytes) = (LINE_BYTES, len_bytes.min(MAX_BYTES));
    while at < len_bytes {
        prefetch::<WRITE, _>(start.wrapping_add(at));
        at += LINE_BYTES;
    }
    if !len_bytes.is_multiple_of(LINE_BYTES) {
        prefetch::<WRITE, _>(start.wrapping_add(len_bytes - 1));
    }
}

/// Starts loading a cache line, to be written if `WRITE`.
#[inline(always)]
pub(super) fn prefetch<const WRITE: bool, T>(at: *const T) {
    macro_rules! hint {
        ($instruction:literal) => {
            // SAFETY: a prefetch changes nothing and faults at no address.
            unsafe {
                std::arch::asm!($instruction, in(reg) at, options(nostack, readonly, preserves_flags))
            }
        };
    }
    #[cfg(target_arch = "x86_64")]
    if WRITE {
        hint!("prefetchw [{}]")
    } else {
        hint!("prefetcht0 [{}]")
    }
    #[cfg(target_arch = "aarch64")]
    if WRITE {
        hint!("prfm pstl1keep, [{}]")
    } else {
        hint!("prfm pldl1keep, [{}]")
    }
}
