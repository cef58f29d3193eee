//! The backend on the simulated card. A test also fails if the card saw a rule broken.

mod choice;
mod cost;
mod failures;
mod hosts;
mod nccl;
mod pinning;
mod providers;

use std::collections::BTreeMap;
use std::time::Duration;

use super::Rdma;
use super::sim::{Card, Fabric, PortSpec};
use crate::conformance::Suite;
use crate::{Channel, Config, Listener, Result, connect};

const TIMEOUT: Duration = Duration::from_secs(60);

fn config(rdma: Rdma) -> Config {
    Config::default()
        .timeout(TIMEOUT)
        .register(rdma)
        .transports("rdma")
        .unwrap()
}

/// A host with one ordinary InfiniBand card.
fn plain_host(fabric: &Fabric, lid: u16) -> Config {
    config(fabric.host(&[Card::new("sim0", [PortSpec::infiniband(lid)])], &[]))
}

/// A client and its server.
fn try_pair(client: &Config, server: &Config) -> Result<(Channel, Channel)> {
    let listener = Listener::bind("127.0.0.1:0", server)?;
    Ok((
        connect(listener.local_addr(), client)?,
        listener.accept(TIMEOUT)?,
    ))
}

fn plain_pair(fabric: &Fabric) -> (Channel, Channel) {
    try_pair(&plain_host(fabric, 1), &plain_host(fabric, 2)).unwrap()
}

/// A message each way, too long to go inline.
fn talk((client, server): &mut (Channel, Channel)) {
    client.send(&[1; 5000]).unwrap();
    assert_eq!(*server.recv().unwrap(), [1; 5000]);
    server.send(&[2; 5000]).unwrap();
    assert_eq!(*client.recv().unwrap(), [2; 5000]);
}

/// The cards that the live queue pairs are on, with the number on each.
fn cards_in_use(fabric: &Fabric) -> Vec<(String, usize)> {
    let mut counts = BTreeMap::new();
    fabric
        .queue_pairs()
        .into_iter()
        .for_each(|(name, _)| *counts.entry(name).or_default() += 1);
    counts.into_iter().collect()
}

#[track_caller]
fn assert_in_use(fabric: &Fabric, expected: &[(&str, usize)]) {
    let expected: Vec<_> = expected
        .iter()
        .map(|&(name, count)| (name.to_owned(), count))
        .collect();
    assert_eq!(cards_in_use(fabric), expected);
}

#[track_caller]
fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(
        parts.iter().all(|part| text.contains(part)),
        "{text:?} lacks one of {parts:?}"
    );
}

/// `SPARSEWIRE_TEST_SEEDS` raises the count, for a longer search.
#[test]
fn the_conformance_suite_passes_on_many_awkward_cards() {
    const THREADS: usize = 4;
    let count = std::env::var("SPARSEWIRE_TEST_SEEDS").map_or(24, |count| count.parse().unwrap());
    let conform = |seed| {
        let fabric = Fabric::new(seed);
        let [server, client] =
            Card::random_pair(seed).map(|card| config(fabric.host(&[card], &[])));
        let report = Suite::new(server)
            .client_config(client)
            .max_bytes(600_000)
            .run();
        // Another process could not reach the simulated card. The guest runs that case.
        assert_eq!(report.skipped, ["a_peer_killed_mid_message_is_a_death"]);
        fabric.assert_nothing_is_left();
    };
    // The cases spend most of their time waiting for what must not happen.
    std::thread::scope(|scope| {
        for first in 0..THREADS as u64 {
            scope.spawn(move || (first..count).step_by(THREADS).for_each(conform));
        }
    });
}
