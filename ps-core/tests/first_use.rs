//! A fork while another thread is the first to use something that is set up once a process.
//!
//! The child has no such thread, so it must not wait for it. This file has a process to itself,
//! which uses nothing of the crate, so that each of its children starts afresh.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use sparsewire::optim::Registry;
use sparsewire::{Init, Optimizer};

const TRIALS: u32 = 200;
/// The first use starts up to this long after the fork is called, which takes about as long.
const MAX_LAG_US: u64 = 200;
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

/// Whether a child can call `first_use`, when it is forked `lag` before another thread does.
fn survives_a_fork(first_use: fn(), lag: Duration) -> bool {
    let (is_ready, is_forking) = (AtomicBool::new(false), AtomicBool::new(false));
    let wait_for = |flag: &AtomicBool| {
        while !flag.load(SeqCst) {
            thread::yield_now();
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            // A thread's first allocation would wait for the fork.
            black_box(Box::new(0));
            is_ready.store(true, SeqCst);
            wait_for(&is_forking);
            let start = Instant::now();
            while start.elapsed() < lag {}
            first_use();
        });
        wait_for(&is_ready);
        is_forking.store(true, SeqCst);
        in_child(PATIENCE_S, || {
            first_use();
            true
        })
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
    let mut rng = fastrand::Rng::with_seed(1);
    for (name, first_use) in [
        ("the instruction set", choose_the_instruction_set as fn()),
        ("the quantile table", fill_the_quantile_table),
    ] {
        for trial in 0..TRIALS {
            let lag = Duration::from_micros(rng.u64(0..MAX_LAG_US));
            assert!(
                in_child(2 * PATIENCE_S, || survives_a_fork(first_use, lag)),
                "trial {trial}: a child waited for {name}"
            );
        }
    }
}
