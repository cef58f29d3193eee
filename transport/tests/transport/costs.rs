//! In steady state a message costs no allocation, and over shared memory no system call.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use sparsewire_transport::{Channel, Event, Poller, Spin};

use crate::process::{self, IF_EQUAL, LOAD, RETURN, alone, bpf, fork};
use crate::{PATIENCE, TRANSPORTS, config, pair};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: it hands every call to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn steady_state_allocates_nothing() {
    const LENS: [usize; 4] = [8, 8 << 10, 140 << 10, 2 << 20];
    const WARM_UP: usize = 20;
    const ROUNDS: usize = 2 * WARM_UP;
    let measure = |mut round: Box<dyn FnMut() + Send + '_>| {
        (0..WARM_UP).for_each(|_| round());
        let before = ALLOCATIONS.get();
        assert!(before > 0, "the allocator does not count");
        (WARM_UP..ROUNDS).for_each(|_| round());
        ALLOCATIONS.get() - before
    };
    let bytes = vec![0; 2 << 20];
    for (transport, spin) in TRANSPORTS
        .into_iter()
        .flat_map(|t| [(t, Spin::Adaptive), (t, Spin::Never)])
    {
        let config = config(transport).spin(spin);
        let (mut client, server) = pair(&config);
        let mut poller = Poller::new(&config).unwrap();
        let (id, mut events) = (poller.insert(server).unwrap(), Vec::with_capacity(2));
        let serve = || {
            for len in LENS {
                while poller.channel(id).unwrap().try_recv().unwrap().is_none() {
                    poller.poll(&mut events, PATIENCE).unwrap();
                }
                poller
                    .channel(id)
                    .unwrap()
                    .post_with(len, |reply| reply.fill(1))
                    .unwrap();
                while poller.channel(id).unwrap().backlog_bytes() > 0 {
                    poller.poll(&mut events, PATIENCE).unwrap();
                }
            }
        };
        let ask = || {
            for len in LENS {
                client.send(&bytes[..len]).unwrap();
                assert_eq!(client.recv().unwrap().len(), len);
            }
        };
        let counts = std::thread::scope(|scope| {
            let served = scope.spawn(|| measure(Box::new(serve)));
            (measure(Box::new(ask)), served.join().unwrap())
        });
        assert_eq!(counts, (0, 0), "{transport}, {spin:?}");
    }
}

/// Runs round trips in a child that any system call kills, but for reading the clock, leaving, and
/// the poller's look at its descriptors every few milliseconds, which is answered with "nothing".
fn round_trips_without_system_calls(transport: &str) -> std::process::ExitStatus {
    let child = fork(|| {
        let config = config(transport);
        let (mut client, server): (Channel, _) = pair(&config);
        let mut poller = Poller::new(&config).unwrap();
        let (id, mut events) = (poller.insert(server).unwrap(), Vec::with_capacity(2));
        let mut filter = vec![bpf(LOAD, 0, 0, 0)];
        let mut rule = |call: libc::c_long, action| {
            filter.extend([bpf(IF_EQUAL, call as u32, 0, 1), bpf(RETURN, action, 0, 0)]);
        };
        rule(libc::SYS_clock_gettime, libc::SECCOMP_RET_ALLOW);
        rule(libc::SYS_exit_group, libc::SECCOMP_RET_ALLOW);
        rule(libc::SYS_epoll_pwait, libc::SECCOMP_RET_ERRNO);
        #[cfg(target_arch = "x86_64")]
        rule(libc::SYS_epoll_wait, libc::SECCOMP_RET_ERRNO);
        filter.push(bpf(RETURN, libc::SECCOMP_RET_KILL_PROCESS, 0, 0));
        let no_core_dump = rustix::process::DumpableBehavior::NotDumpable;
        rustix::process::set_dumpable_behavior(no_core_dump).unwrap();
        process::seccomp(&mut filter);

        for round in 0..20_000 {
            let len = [8, 200, 9000][round % 3];
            client.send(&[7; 9000][..len]).unwrap();
            poller.handle().wake();
            poller.poll(&mut events, Duration::ZERO).unwrap();
            assert_eq!(events, [Event::Readable(id)]);
            let server = poller.channel(id).unwrap();
            assert_eq!(server.try_recv().unwrap().unwrap().len(), len);
            server.post_with(len, |reply| reply.fill(1)).unwrap();
            assert_eq!(client.recv().unwrap().len(), len);
        }
        // SAFETY: it only ends the process, before closing the channels would make system calls.
        unsafe { libc::_exit(0) };
    });
    child.wait()
}

#[test]
fn awake_peers_make_no_system_call_over_shared_memory() {
    alone(
        "costs::awake_peers_make_no_system_call_over_shared_memory",
        || {
            assert!(round_trips_without_system_calls("shm").success());
            assert_eq!(
                round_trips_without_system_calls("tcp").signal(),
                Some(libc::SIGSYS)
            );
        },
    );
}
