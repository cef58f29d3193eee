//! One pull gets one version.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use sparsewire::{Pull, Table};

use super::*;
use crate::sparse::plain_sgd;
use crate::support::scaled;

on_every_transport!(a_pull_of_many_tables_never_mixes_two_checkpoints);

const KEYS: usize = 600;

fn open(client: &Client) -> [Table; 4] {
    let open = |name| match name {
        "a" | "b" => client.sparse_table(name, 1, &plain_sgd()),
        _ => client.bounded_table(name, KEYS as u64, 1, &plain_sgd()),
    };
    ["a", "b", "c", "d"].map(|name| open(name).unwrap())
}

/// Pulls until it is stopped, and returns how often the version changed.
fn read(client: &Client, stop: &AtomicBool) -> usize {
    let tables = ["a", "b", "c", "d"].map(|name| client.open_table(name).unwrap());
    let keys = Vec::from_iter(0..KEYS as u64);
    let pulls = tables.each_ref().map(|table| Pull::new(table, &keys));
    let (mut rows, mut last, mut changes) = (vec![0.0; 4 * KEYS], 0.0, 0);
    for turn in (0..).take_while(|_| !stop.load(SeqCst)) {
        let mut outs = Vec::from_iter(rows.chunks_mut(KEYS));
        match turn % 2 {
            0 => client.pull_many(&pulls, &mut outs),
            _ => client
                .pull_many_async(&pulls)
                .and_then(|it| it.wait_many(&mut outs)),
        }
        .unwrap();
        assert_eq!(
            rows.iter().find(|&&it| it != rows[0]),
            None,
            "beside {}",
            rows[0]
        );
        changes += usize::from(std::mem::replace(&mut last, rows[0]) != rows[0]);
    }
    changes
}

fn a_pull_of_many_tables_never_mixes_two_checkpoints(transport: &str) {
    let disk = tempfile::tempdir().unwrap();
    let directory = disk.path().to_str().unwrap();
    let source = Cluster::with_args(transport, 3, &["--checkpoint-dir", directory]);
    let (client, keys) = (source.client(), Vec::from_iter(0..KEYS as u64));
    for version in [1.0, 2.0] {
        for table in open(&client) {
            table.assign(&keys, &[version; KEYS]).unwrap();
        }
        client.save(&version.to_string()).unwrap();
    }
    let follower = follower_of(transport, &source.addresses.join(","), &[]);
    let stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let (stop, watcher) = (&stop, follower.client());
        let readers = [source.client(), follower.client()];
        let readers = readers.map(|client| scope.spawn(move || read(&client, stop)));
        for load in 0..scaled(transport, 100).max(4) {
            client.load(["1", "2"][load % 2]).unwrap();
            if load < 3 {
                await_catching_up(&watcher);
            }
        }
        stop.store(true, SeqCst);
        for reader in readers {
            assert!(reader.join().unwrap() > 1);
        }
    });
}
