//! What messages cost, counted on the card.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use super::*;
use crate::rdma::sim;
use crate::{ErrorKind, RegisteredBuffer};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

/// Counts each thread's allocations, except the simulated card's own.
struct Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + u64::from(!sim::is_inside()));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + u64::from(!sim::is_inside()));
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Moves one message on this thread.
fn pass(fabric: &Fabric, from: &mut Channel, to: &mut Channel, bytes: &[u8]) {
    from.post(&[bytes]).unwrap();
    loop {
        fabric.settle();
        if let Some(message) = to.try_recv().unwrap() {
            return assert!(*message == *bytes);
        }
        assert!(from.try_recv().unwrap().is_none());
    }
}

#[test]
fn a_short_message_is_one_inline_post_and_no_allocation() {
    const MESSAGES: u64 = 6400;
    for (max_inline, len, is_inline) in [
        (512, 8, true),
        (512, 220, true),
        (512, 221, false),
        (96, 96, true),
        (48, 49, false),
    ] {
        let fabric = Fabric::manual(1);
        let [client, server] = [1, 2].map(|lid| {
            config(fabric.host(
                &[Card {
                    max_inline,
                    ..Card::new("sim0", [PortSpec::infiniband(lid)])
                }],
                &[],
            ))
        });
        let (mut client, mut server) = try_pair(&client, &server).unwrap();
        let bytes = vec![7; len];
        let (before, allocations) = (fabric.counts(), ALLOCATIONS.get());
        for _ in 0..MESSAGES / 2 {
            pass(&fabric, &mut client, &mut server, &bytes);
            pass(&fabric, &mut server, &mut client, &bytes);
        }
        assert!(allocations > 0 && ALLOCATIONS.get() == allocations);
        let after = fabric.counts();
        assert_eq!(after.sends - before.sends, MESSAGES);
        assert_eq!(
            after.inline_sends - before.inline_sends,
            if is_inline { MESSAGES } else { 0 }
        );
        assert!(after.send_completions - before.send_completions <= MESSAGES / 32);
        assert!(after.receive_calls - before.receive_calls <= MESSAGES / 30);
    }
}

#[test]
fn a_one_way_stream_returns_credit_rarely() {
    let fabric = Fabric::manual(2);
    let (mut client, mut server) = plain_pair(&fabric);
    let before = fabric.counts();
    (0..6100).for_each(|_| pass(&fabric, &mut client, &mut server, b"short"));
    assert!((6100..=6200).contains(&(fabric.counts().sends - before.sends)));
}

/// The sends and receives that `exchange` posts on both sides, on average. Each call rings a doorbell.
fn doorbells(seed: u64, mut exchange: impl FnMut(&Fabric, &mut Channel, &mut Channel)) -> f64 {
    let fabric = Fabric::manual(seed);
    let (mut client, mut server) = plain_pair(&fabric);
    let before = fabric.counts();
    (0..100).for_each(|_| exchange(&fabric, &mut client, &mut server));
    let after = fabric.counts();
    (after.sends - before.sends + after.receive_calls - before.receive_calls) as f64 / 100.0
}

#[test]
fn a_push_of_1024_rows_takes_about_six_verbs_calls() {
    let push = vec![7; 40 + 1024 * (8 + 128)];
    let rung = doorbells(5, |fabric, client, server| {
        pass(fabric, client, server, &push);
        pass(fabric, server, client, &[0; 16]);
    });
    assert!((4.0..6.5).contains(&rung), "{rung}");
}

#[test]
fn a_pull_of_1024_rows_in_pieces_needs_no_private_copy() {
    let rung = doorbells(6, |fabric, client, server| {
        let most = (client.in_place_bytes() - 16) / 128;
        let pieces = [most, most, 1024 - 2 * most];
        for rows in pieces {
            client.post(&[&vec![1; 40 + 8 * rows]]).unwrap();
        }
        fabric.settle();
        for rows in pieces {
            assert!(server.try_recv().unwrap().is_some());
            pass(fabric, server, client, &vec![2; 16 + 128 * rows]);
        }
        assert_eq!((client.private_bytes(), server.private_bytes()), (0, 0));
    });
    assert!((6.0..8.5).contains(&rung), "{rung}");
}

#[test]
fn a_large_message_is_pipelined_and_pins_nothing_more() {
    let fabric = Fabric::manual(3);
    let rdma = fabric.host(&[Card::new("sim0", [PortSpec::infiniband(1)])], &[]);
    let (mut client, mut server) =
        try_pair(&config(rdma.clone()), &plain_host(&fabric, 2)).unwrap();
    let (pinned_bytes, registrations) = (
        rdma.report(None).pinned_bytes,
        fabric.counts().registrations,
    );
    assert_eq!(pinned_bytes, 2 * (256 << 10));

    let bytes: Vec<u8> = (0..8 << 20).map(|n: u32| (n % 251) as u8).collect();
    pass(&fabric, &mut client, &mut server, &bytes);
    let counts = fabric.counts();
    assert_eq!(counts.largest_write, 64 << 10);
    assert!(
        counts.peak_bytes_in_flight >= 3 * counts.largest_write,
        "{counts:?}"
    );
    assert_eq!(
        (rdma.report(None).pinned_bytes, counts.registrations),
        (pinned_bytes, registrations)
    );

    client.close().unwrap();
    assert_eq!(rdma.report(None).pinned_bytes, 0);
}

#[test]
fn a_registered_buffer_is_read_in_place_and_pinned_once() {
    const LEN: usize = 1 << 20;
    let fabric = Fabric::new(4);
    let rdma = fabric.host(&[Card::new("sim0", [PortSpec::infiniband(1)])], &[]);
    let (mut client, mut server) =
        try_pair(&config(rdma.clone()), &plain_host(&fabric, 2)).unwrap();
    let (rings_bytes, registrations) = (
        rdma.report(None).pinned_bytes,
        fabric.counts().registrations,
    );
    let mut buffer = RegisteredBuffer::new(LEN).unwrap();
    let start = buffer.bytes().unwrap().as_ptr().addr();
    for offset in [0, 5000, LEN - 1000] {
        fabric.pause(true);
        client
            .post_from(b"header", &buffer, offset..offset + 1000)
            .unwrap();
        assert_eq!(fabric.counts().last_source, start + offset);
        assert_eq!(buffer.bytes_mut().unwrap_err().kind(), ErrorKind::Busy);
        fabric.pause(false);
        assert_eq!(server.recv().unwrap().len(), 1006);
        client.reclaim(&buffer).unwrap();
        assert!(buffer.is_idle());
    }
    assert_eq!(fabric.counts().registrations, registrations + 1);
    assert_eq!(rdma.report(None).pinned_bytes, rings_bytes + LEN as u64);
    drop(buffer);
    assert_eq!(rdma.report(None).pinned_bytes, rings_bytes);

    // A channel that ends frees and unpins a buffer that it was still sending.
    let buffer = RegisteredBuffer::new(LEN).unwrap();
    client.post_from(&[], &buffer, 0..LEN).unwrap();
    drop(client);
    assert!(buffer.is_idle());
    assert_eq!(rdma.report(None).pinned_bytes, 0);
}
