//! What the others see of a worker that drops its client, by how its process then ends.

use sparsewire::{Client, ErrorKind, Optimizer, TableOptions};

use crate::support::{Cluster, child_role, pull};

on_every_transport!(
    a_dropped_worker_leaves_cleanly_unless_its_process_fails,
    a_dropped_worker_delivers_its_pushes_and_gives_up_its_rank,
);

fn a_dropped_worker_leaves_cleanly_unless_its_process_fails(transport: &str) {
    if let Some((ending, config)) = child_role() {
        drop(Client::connect(&config.rank(1)).unwrap());
        match ending.as_str() {
            "panics" => panic!("as the test asks"),
            "goes on" => loop {
                std::thread::park();
            },
            // That is also how a `main` that returns ends.
            status => std::process::exit(status.parse().unwrap()),
        }
    }
    let died = Err(ErrorKind::WorkerDied);
    let endings = [
        ("0", Ok(())),
        ("goes on", Ok(())),
        ("1", died),
        ("panics", died),
    ];
    for (ending, expected) in endings {
        let cluster = Cluster::for_workers(transport, 2, 2);
        let survivor = cluster.worker(0);
        let _child = cluster.spawn_child(ending);
        let seen = survivor.barrier().map_err(|error| error.kind());
        assert_eq!(seen, expected, "{ending}");
        survivor.abort();
    }
}

fn a_dropped_worker_delivers_its_pushes_and_gives_up_its_rank(transport: &str) {
    if let Some((_, config)) = child_role() {
        return Client::connect(&config.rank(0)).unwrap().close().unwrap();
    }
    let cluster = Cluster::for_workers(transport, 2, 1);
    let options = TableOptions::new(Optimizer::sgd(1.0));
    let seen = cluster.client().sparse_table("t", 1, &options).unwrap();
    let keys: Vec<u64> = (0..10_000).collect();
    for run in [1.0, 2.0] {
        let table = cluster.worker(0).open_table("t").unwrap();
        drop(table.push_async(&keys, &vec![1.0; keys.len()]).unwrap());
        drop(table);
        assert_eq!(pull(&seen, &keys), vec![-run; keys.len()]);
    }
    cluster.spawn_child("successor").expect_success();
}
