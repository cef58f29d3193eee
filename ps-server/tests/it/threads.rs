//! How a server's threads share its work.

use std::collections::HashSet;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use sparsewire::optim::{Registry, Step, UpdateRule};
use sparsewire::{Init, Mode, Optimizer, TableOptions};
use sparsewire_server::{Server, ServerConfig};

use crate::support::{Cluster, eventually, pull, random_values, scaled};

on_every_transport!(
    rounds_have_the_same_bits_on_any_number_of_threads,
    all_serving_threads_apply_a_round,
    a_stream_of_hot_keys_does_not_starve_a_threads_other_clients,
);

/// Leaves rows as they are, and shows `F` each gradient.
struct Watching<F>(F);

impl<F: Fn(f32) + Send + Sync> UpdateRule for Watching<F> {
    fn state_len(&self, _dim: usize) -> usize {
        0
    }

    fn update(&self, _: &Step, _: &mut [f32], _: &mut [f32], grad: &[f32]) {
        self.0(grad[0]);
    }
}

/// A server in this process, and the options of a table that has that rule.
fn watched(
    transport: &str,
    config: ServerConfig,
    watch: impl Fn(f32) + Send + Sync + 'static,
) -> (Server, Cluster, TableOptions) {
    let (mut registry, rule) = (Registry::default(), Arc::new(Watching(watch)));
    registry.register_rule("watching", move |_| Ok(rule.clone()));
    let (server, mut cluster) = (
        Server::start(&config.registry(registry)).unwrap(),
        Cluster::start(transport, 0),
    );
    cluster.addresses = vec![server.address().into()];
    (
        server,
        cluster,
        TableOptions::new(Optimizer::custom("watching")),
    )
}

fn rounds_have_the_same_bits_on_any_number_of_threads(transport: &str) {
    let train = |threads: &str| {
        let cluster = Cluster::with_args(transport, 1, &["--workers", "3", "--threads", threads]);
        cluster.run_workers(3, |client, rank| {
            let options = |optimizer| {
                TableOptions::new(optimizer)
                    .init(Init::normal(0.0, 0.1, 1))
                    .mode(Mode::Sync)
            };
            let tables = [
                client.sparse_table("sparse", 16, &options(Optimizer::adagrad(0.1)).admit_at(2)),
                client.bounded_table("bounded", 3000, 16, &options(Optimizer::adam(0.1))),
            ];
            let (tables, mut rng) = (
                tables.map(Result::unwrap),
                fastrand::Rng::with_seed(rank.into()),
            );
            for table in tables.iter().cycle().take(scaled(transport, 40) + 4) {
                let keys = Vec::from_iter((0..1000).map(|_| rng.u64(..3000)));
                table.push(&keys, &random_values(&mut rng, 16_000)).unwrap();
            }
            let rows = tables
                .iter()
                .flat_map(|table| pull(table, &Vec::from_iter(0..3000)));
            Vec::from_iter(rows.map(f32::to_bits))
        })
    };
    assert!(train("1") == train("4"));
}

fn all_serving_threads_apply_a_round(transport: &str) {
    let threads = Mutex::new(HashSet::new());
    // No row is done until three threads are at work on the round.
    let (_server, cluster, options) = watched(
        transport,
        ServerConfig::default().threads(3).workers(1),
        move |_| {
            threads.lock().unwrap().insert(thread::current().id());
            eventually(|| threads.lock().unwrap().len() == 3);
        },
    );
    let table = cluster
        .worker(0)
        .sparse_table("t", 64, &options.mode(Mode::Sync))
        .unwrap();
    table
        .push(&Vec::from_iter(0..1000), &vec![1.0; 64_000])
        .unwrap();
    table.flush().unwrap();
    assert_eq!(table.len().unwrap(), 1000);
}

fn a_stream_of_hot_keys_does_not_starve_a_threads_other_clients(transport: &str) {
    const STREAM: usize = 100;
    let (gate, order) = (Arc::new(Barrier::new(2)), Arc::new(Mutex::new(Vec::new())));
    let (their_gate, seen) = (gate.clone(), order.clone());
    let (_server, cluster, options) =
        watched(transport, ServerConfig::default().threads(1), move |grad| {
            seen.lock().unwrap().push(grad);
            if grad == 0.0 {
                their_gate.wait();
                their_gate.wait();
            }
        });
    let [hot, other] = [(); 2].map(|()| cluster.client().sparse_table("t", 1, &options).unwrap());
    // The thread stands still while the stream queues up, and the other push behind it.
    let mut pushes = vec![hot.push_async(&[7], &[0.0]).unwrap()];
    gate.wait();
    pushes.extend((0..STREAM).map(|_| hot.push_async(&[7], &[1.0]).unwrap()));
    pushes.push(other.push_async(&[7], &[2.0]).unwrap());
    gate.wait();
    pushes.into_iter().for_each(|push| push.wait().unwrap());
    let place = order
        .lock()
        .unwrap()
        .iter()
        .position(|&grad| grad == 2.0)
        .unwrap();
    assert!(place < STREAM / 2, "it came after {place} pushes");
}
