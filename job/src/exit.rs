//! Keeps a `torchrun` worker's process until the server that it started has saved.
//!
//! `torchrun` ends with its workers, and a container or a Slurm step then takes the server with it.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::deadline::TICK;

/// The process that waits. Its forks inherit the handler, and must not.
static OWNER: AtomicU32 = AtomicU32::new(0);
static SERVER: Mutex<Option<(JoinHandle<bool>, Duration)>> = Mutex::new(None);

unsafe extern "C" {
    #[cfg(target_env = "gnu")]
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn fflush(stream: *mut c_void) -> c_int;
    safe fn _exit(status: c_int) -> !;
}

/// Has an exit with status 0 wait up to `timeout` for `reaper`, which says whether the server ended
/// well. If it did not, the status becomes 1.
pub(crate) fn await_server(reaper: JoinHandle<bool>, timeout: Duration) {
    *SERVER.lock().unwrap_or_else(PoisonError::into_inner) = Some((reaper, timeout));
    if OWNER.swap(std::process::id(), SeqCst) == 0 {
        // SAFETY: the handler lives as long as the process, and ignores its argument.
        #[cfg(target_env = "gnu")]
        unsafe {
            on_exit(wait, std::ptr::null_mut())
        };
    }
}

#[cfg_attr(not(target_env = "gnu"), allow(dead_code))]
extern "C" fn wait(status: c_int, _: *mut c_void) {
    // A worker that fails must be seen to, or the others would never be stopped.
    if status != 0 || OWNER.load(SeqCst) != std::process::id() {
        return;
    }
    let Some((reaper, timeout)) = SERVER.lock().unwrap_or_else(PoisonError::into_inner).take()
    else {
        return;
    };
    crate::join::report_end();
    let since = Instant::now();
    while !reaper.is_finished() && since.elapsed() < timeout {
        std::thread::sleep(TICK);
    }
    let problem = if !reaper.is_finished() {
        format!("has not saved and ended within {timeout:?}")
    } else if reaper.join().unwrap_or(false) {
        return;
    } else {
        "has failed, and may not have saved".into()
    };
    _ = writeln!(
        std::io::stderr(),
        "sparsewire: this node's server {problem}"
    );
    // SAFETY: null stands for all open streams.
    unsafe { fflush(std::ptr::null_mut()) };
    _exit(1);
}
