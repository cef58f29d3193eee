//! Tests that concern their whole process: what it allocates, and what happens when it forks.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sparsewire::{
    Bags, Client, ClientConfig, ErrorKind, Optimizer, Pooling, TableOptions, transport,
};
use sparsewire_server::{Server, ServerConfig};

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
static ALONE: Mutex<()> = Mutex::new(());

struct Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn start(transport: &str) -> (Vec<Server>, ClientConfig) {
    let servers: Vec<_> = (0..2)
        .map(|_| Server::start(&ServerConfig::default()).unwrap())
        .collect();
    let transport = transport::Config::default().transports(transport).unwrap();
    let config = ClientConfig::default()
        .servers(servers.iter().map(Server::address))
        .transport(transport);
    (servers, config)
}

/// Counts every thread: the client's and both servers'.
fn steady_state_allocates_nothing(transport: &str, steps: usize) {
    let (_servers, config) = start(transport);
    assert!(ALLOCATIONS.load(Relaxed) > 0, "the allocator counts");
    for mapped_reads in [true, false] {
        let client = Client::connect(&config.clone().mapped_reads(mapped_reads)).unwrap();
        let table = client
            .sparse_table("t", 32, &TableOptions::new(Optimizer::adagrad(0.1)))
            .unwrap();
        let keys: Vec<u64> = (0..1024).map(|i| i * i % 1000).collect();
        let (mut rows, bags) = (vec![0.5; 1024 * 32], Bags::new(&[0, 500], Pooling::Mean));
        let mut allocations = || {
            let before = ALLOCATIONS.load(Relaxed);
            for _ in 0..steps {
                table.push(&keys, &rows).unwrap();
                table.pull(&keys, &mut rows).unwrap();
                table.lookup(&keys, bags, &mut rows[..64]).unwrap();
                table.push_pooled(&keys, bags, &rows[..64]).unwrap();
                let (push, pull) = (
                    table.push_async(&keys, &rows).unwrap(),
                    table.pull_async(&keys).unwrap(),
                );
                push.wait().and(pull.wait(&mut rows)).unwrap();
            }
            ALLOCATIONS.load(Relaxed) - before
        };
        // When a buffer reaches its full size depends on timing, so warming up takes a few runs.
        // An allocation for each call would show in every one of them.
        let mut runs = Vec::with_capacity(10);
        while runs.last() != Some(&0) {
            assert!(
                runs.len() < 10,
                "{transport}: {runs:?} allocations in runs of {steps} steps"
            );
            runs.push(allocations());
        }
    }
}

fn a_forked_child_leaves_its_parent_alone(transport: &str) {
    let (servers, config) = start(transport);
    let client = Client::connect(&config).unwrap();
    let table = client
        .sparse_table("t", 1, &TableOptions::new(Optimizer::sgd(1.0)))
        .unwrap();
    table.pull(&[1, 2, 3], &mut [0.0; 3]).unwrap();
    let pending = table.push_async(&[1], &[1.0]).unwrap();
    // SAFETY: the child uses only this crate's fork-safe calls and the allocator, then exits at once.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let checks = std::panic::AssertUnwindSafe(move || {
            for inherited in [
                table.pull(&[1], &mut [0.0]),
                table.push(&[1], &[1.0]),
                pending.wait(),
                client.barrier(),
            ] {
                assert_eq!(inherited.unwrap_err().kind(), ErrorKind::Forked);
            }
            drop((table, client, servers));
            Client::connect(&config)
                .unwrap()
                .open_table("t")
                .unwrap()
                .push(&[1], &[2.0])
                .unwrap();
        });
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(std::panic::catch_unwind(checks).is_err().into()) }
    }
    let mut status = -1;
    // SAFETY: `status` is a valid place for the result.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);
    pending.wait().unwrap();
    let mut row = [0.0];
    table.pull(&[1], &mut row).unwrap();
    assert_eq!((row, client.stats().reconnects), ([-3.0], 0));
}

#[test]
fn steady_state_pull_and_push_allocate_nothing() {
    let _alone = ALONE.lock();
    ["shm", "tcp"]
        .into_iter()
        .for_each(|transport| steady_state_allocates_nothing(transport, 200));
}

#[test]
fn a_forked_child_gets_clear_errors_and_can_connect_by_itself() {
    let _alone = ALONE.lock();
    ["shm", "tcp"]
        .into_iter()
        .for_each(a_forked_child_leaves_its_parent_alone);
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_in_guest_allocates_nothing_and_survives_a_fork() {
    let _alone = ALONE.lock();
    steady_state_allocates_nothing("rdma", 5);
    a_forked_child_leaves_its_parent_alone("rdma");
}
