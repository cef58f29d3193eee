//! A fork while another thread is the first to use something that is set up once a process.
//!
//! The child has no such thread, so it must not wait for it. This file has a process to itself,
//! which uses nothing of the crate, so that each of its children starts afresh.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use sparsewire_store::optim::Registry;
use sparsewire_store::optim::{Init, Optimizer};

const PATIENCE_S: u32 = 30;

/// Runs `work` in a child, and returns whether that ended in time and with success.
fn in_child(patience_s: u32, work: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child uses the allocator, threads and this crate's fork-safe calls, and exits.
    let child = unsafe { libc::fork() };
    assert!(child >= 0, "cannot fork");
    if child == 0 {
        // SAFETY: `alarm` has no preconditions.
        unsafe { libc::alarm(patience_s) };
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit((!outcome.unwrap_or(false)).into()) }
    }
    let mut status = -1;
    // SAFETY: `status` is a valid place for the result.
    unsafe { libc::waitpid(child, &mut status, 0) };
    status == 0
}

static IS_PAUSED: AtomicBool = AtomicBool::new(false);
static HAS_FORKED: AtomicBool = AtomicBool::new(false);

/// Holds its thread until the fork. That may need a lock which the thread has, so not for ever.
extern "C" fn pause(_signal: libc::c_int) {
    IS_PAUSED.store(true, SeqCst);
    let start = Instant::now();
    while !HAS_FORKED.load(SeqCst) && start.elapsed() < Duration::from_millis(20) {
        thread::yield_now();
    }
}

/// Has [`pause`] interrupt this thread after `delay_ns`.
fn pause_after(delay_ns: u32) {
    // SAFETY: zeros are valid in these C structures, and the handler is async-signal-safe.
    unsafe {
        libc::signal(libc::SIGUSR1, pause as *const () as libc::sighandler_t);
        let mut event: libc::sigevent = std::mem::zeroed();
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_notify_thread_id = libc::gettid();
        event.sigev_signo = libc::SIGUSR1;
        let (mut timer, mut time): (libc::timer_t, libc::itimerspec) = std::mem::zeroed();
        time.it_value.tv_nsec = delay_ns.into();
        assert_eq!(
            libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer),
            0
        );
        assert_eq!(
            libc::timer_settime(timer, 0, &time, std::ptr::null_mut()),
            0
        );
    }
}

/// Whether a child can call `first_use`, when it is forked `delay_ns` into another thread's call.
fn survives_a_fork(first_use: fn(), delay_ns: u32) -> bool {
    let wait_for_pause = || {
        while !IS_PAUSED.load(SeqCst) {
            thread::yield_now();
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            pause_after(delay_ns);
            first_use();
            wait_for_pause();
        });
        wait_for_pause();
        let survived = in_child(PATIENCE_S, || {
            first_use();
            true
        });
        HAS_FORKED.store(true, SeqCst);
        survived
    })
}

fn choose_the_instruction_set() {
    black_box(Registry::default().rule(&Optimizer::sgd(0.1)).unwrap());
}

fn fill_the_quantile_table() {
    Init::normal(0.0, 1.0, 7).fill(1, black_box(&mut [0.0; 4]));
}

#[test]
fn a_child_does_not_wait_for_its_parents_first_use() {
    for (name, first_use) in [
        ("the instruction set", choose_the_instruction_set as fn()),
        ("the quantile table", fill_the_quantile_table),
    ] {
        // From 1 µs to 1 ms, in steps of 2%.
        for delay_ns in (0..350).map(|step| (1e3 * 1.02f64.powi(step)) as u32) {
            assert!(
                in_child(2 * PATIENCE_S, || survives_a_fork(first_use, delay_ns)),
                "a child that was forked after {delay_ns} ns waited for {name}"
            );
        }
    }
}
