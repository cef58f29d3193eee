//! What clients cost a server in pinned memory and in the card's objects.

use rustix::process::{Resource, getrlimit, setrlimit};

use super::*;
use crate::Poller;
use crate::rdma::sim::Usage;
use crate::rdma::sim::hosts::gpu_server;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Connects `count` clients to a GPU server with `threads` pollers. After each, `check` is given their
/// number, the server and what it holds.
fn crowd(threads: usize, count: usize, mut check: impl FnMut(usize, &Rdma, Usage)) {
    let fabric = Fabric::manual(0);
    let cards = gpu_server(1, 10);
    let rdma = fabric.host(&cards, &[]);
    let (server, client) = (
        config(rdma.clone()),
        config(fabric.host(&gpu_server(2, 10), &[])),
    );
    let pollers: Vec<_> = (0..threads)
        .map(|_| Poller::new(&server).unwrap())
        .collect();
    let handles = pollers.iter().map(Poller::handle).collect();
    let acceptor = Listener::bind("127.0.0.1:0", &server)
        .unwrap()
        .serve(handles)
        .unwrap();
    // With one poller for all, the clients need few descriptors.
    let shared = Poller::new(&client).unwrap();
    let mut clients = Vec::new();
    while clients.len() < count {
        clients.push(
            shared
                .handle()
                .connect(acceptor.local_addr(), &client)
                .unwrap(),
        );
        check(clients.len(), &rdma, fabric.usage(0..cards.len()));
    }
}

#[test]
fn the_allowance_covers_what_the_provider_pins_for_any_number_of_clients() {
    crowd(1, 40, |clients, rdma, usage| {
        let allowed = clients * rdma.report(None).channel_bytes as usize;
        assert!(
            usage.region_bytes + usage.queue_bytes <= allowed,
            "{clients}: {usage:?}"
        );
        // This is the need that an error states.
        assert_eq!(rdma.host().locked_bytes(), allowed);
    });
}

/// The manual publishes these figures.
#[test]
fn what_1024_clients_cost_a_server_with_eight_threads() {
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors).unwrap();
    let mut last = (Usage::default(), 0);
    crowd(8, 1024, |_, rdma, usage| {
        last = (usage, rdma.host().locked_bytes())
    });
    let expected = Usage {
        queue_pairs: 1024,
        completion_queues: 64,
        regions: 2048,
        region_bytes: 512 * MIB,
        // Queue pairs, completion queues and doorbell records.
        queue_bytes: 68 * MIB + 16 * MIB + 96 * KIB,
    };
    assert_eq!(last.0, expected);
    if rustix::param::page_size() == 4 * KIB {
        assert_eq!(last.1, 616 * MIB);
    }
}
