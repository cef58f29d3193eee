//! Shows a server's death in shared memory, so that readers see it without a system call.
//!
//! One thread writes its id in a word and names the word in its robust futex list. When the thread
//! ends in any way, SIGKILL included, the kernel replaces the id by `FUTEX_OWNER_DIED`.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::ReadError;

const OWNER_DIED: u32 = 0x4000_0000;
const THREAD_ID_MASK: u32 = 0x3fff_ffff;
/// The kernel keeps no robust lists, so nobody would mark a death.
const UNWATCHED: u32 = 0;

/// The kernel's `robust_list_head`, followed by the list's only entry.
#[repr(C)]
struct List {
    first: *const (),
    word_offset: isize,
    pending: *const (),
    entry: *const (),
}

const HEAD_BYTES: usize = std::mem::offset_of!(List, entry);

/// Shows life in `word` while `work` runs. The thread must use no robust mutex meanwhile.
pub(crate) fn hold(word: &AtomicU32, watch: bool, work: impl FnOnce()) {
    /// Puts the C library's list back, also after a panic.
    struct Held<'a>(&'a AtomicU32, Option<*const ()>);

    impl Drop for Held<'_> {
        fn drop(&mut self) {
            self.0.store(OWNER_DIED, SeqCst);
            if let Some(earlier) = self.1 {
                // SAFETY: this is the list that the thread had before.
                unsafe { libc::syscall(libc::SYS_set_robust_list, earlier, HEAD_BYTES) };
            }
        }
    }

    let mut storage = std::mem::MaybeUninit::<List>::uninit();
    let list = storage.as_mut_ptr();
    let entry = list.wrapping_byte_add(HEAD_BYTES);
    let (mut earlier, mut earlier_bytes) = (ptr::null::<()>(), 0usize);
    // SAFETY: the pointers are to locals, and `Held` takes the list away before `storage` goes.
    let is_watched = unsafe {
        list.write(List {
            first: entry.cast(),
            word_offset: word.as_ptr().addr().wrapping_sub(entry.addr()) as isize,
            pending: ptr::null(),
            entry: list.cast(),
        });
        watch
            && libc::syscall(
                libc::SYS_get_robust_list,
                0,
                &raw mut earlier,
                &raw mut earlier_bytes,
            ) == 0
            && libc::syscall(libc::SYS_set_robust_list, list, HEAD_BYTES) == 0
    };
    let _held = Held(word, is_watched.then_some(earlier));
    if is_watched {
        word.store(
            rustix::thread::gettid().as_raw_nonzero().get() as u32,
            SeqCst,
        );
    } else {
        tracing::warn!("no robust futexes here: clients will pull through the server");
    }
    work();
}

/// Whether a reader may trust what it read. If death would not show, it must ask the server.
#[inline]
pub(crate) fn check(word: &AtomicU32) -> Result<(), ReadError> {
    match word.load(Relaxed) {
        UNWATCHED => Err(ReadError::Busy),
        value if value & !THREAD_ID_MASK != 0 => Err(ReadError::Dead),
        _ => Ok(()),
    }
}
