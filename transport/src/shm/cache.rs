//! Instructions that say where a line is to go: past the caches, or into one early.
#![allow(unsafe_code)]

const LINE_BYTES: usize = 64;

/// Whether [`stream`] is more than a copy here.
pub(super) const CAN_STREAM: bool = cfg!(target_arch = "x86_64");

/// Copies between slices of equal length, and sends the whole lines of `to` straight to memory.
#[cfg(target_arch = "x86_64")]
pub(super) fn stream(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    assert_eq!(to.len(), from.len());
    let head = to.as_ptr().addr().wrapping_neg() % LINE_BYTES;
    let (to_head, to) = to.split_at_mut(head.min(from.len()));
    let (from_head, from) = from.split_at(to_head.len());
    let (to_lines, to_tail) = to.as_chunks_mut::<LINE_BYTES>();
    let (from_lines, from_tail) = from.as_chunks::<LINE_BYTES>();
    // SAFETY: each pointer is to a line of four vectors, which in `to` is aligned. The fence comes
    // before any other use of that memory, as streaming stores require.
    unsafe {
        for (to, from) in to_lines.iter_mut().zip(from_lines) {
            let (to, from) = (
                to.as_mut_ptr().cast::<__m128i>(),
                from.as_ptr().cast::<__m128i>(),
            );
            (0..4).for_each(|i| _mm_stream_si128(to.add(i), _mm_loadu_si128(from.add(i))));
        }
        _mm_sfence();
    }
    to_head.copy_from_slice(from_head);
    to_tail.copy_from_slice(from_tail);
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn stream(to: &mut [u8], from: &[u8]) {
    to.copy_from_slice(from);
}

/// Starts loading `bytes` into the second level of cache, which keeps more misses in flight than a
/// copy does.
pub(super) fn prefetch(bytes: &[u8]) {
    for _at in bytes.chunks(LINE_BYTES).map(<[u8]>::as_ptr) {
        // SAFETY: a prefetch changes nothing and faults at no address.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(_at.cast());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_writes_its_bytes_and_no_others_at_any_alignment() {
        let source = Vec::from_iter((0..400).map(|i| (i % 251 + 1) as u8));
        for start in 0..=LINE_BYTES {
            for len in 0..=3 * LINE_BYTES + 1 {
                let (mut got, mut expected) = ([0; 400], [0; 400]);
                let from = &source[len % 17..][..len];
                stream(&mut got[start..][..len], from);
                expected[start..][..len].copy_from_slice(from);
                assert_eq!(got, expected, "{len} bytes at {start}");
            }
        }
    }
}
