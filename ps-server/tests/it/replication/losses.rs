//! Copies that are lost, have no room or differ: the cluster says so, and never makes up a row.

use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal;
use sparsewire::optim::{Registry, Step, UpdateRule};
use sparsewire::{Client, ClientConfig, ErrorKind, Optimizer, Table, TableOptions, cluster};
use sparsewire_server::{ClusterConfig, Server, ServerConfig};

use super::{Etcd, Replicated};
use crate::sparse::plain_sgd;
use crate::support::{PATIENCE, assert_error, eventually, pull};

with_etcd!(a_shard_with_no_copy_left_is_an_error_until_a_load);

const KEYS: u64 = 64;

fn keys() -> Vec<u64> {
    (0..KEYS).collect()
}

fn saved_table(client: &Client) -> Table {
    let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
    table.push(&keys(), &[-1.0; KEYS as usize]).unwrap();
    client.save("good").unwrap();
    table
}

fn a_shard_with_no_copy_left_is_an_error_until_a_load(transport: &str) {
    let mut cluster = Replicated::start(transport, 2, &["--replicas=1"]);
    let client = cluster.client();
    let table = saved_table(&client);
    // Only one shard has ever had a write to this.
    let lonely = client.sparse_table("lonely", 1, &plain_sgd()).unwrap();
    lonely.push(&[1], &[1.0]).unwrap();
    cluster.servers[1].kill();
    for _ in 0..2 {
        let error = table.pull(&keys(), &mut [0.0; KEYS as usize]).unwrap_err();
        assert_error(
            error,
            ErrorKind::ServerRestarted,
            &["every copy of shard", "Load a checkpoint"],
        );
    }
    let newcomer = cluster.client();
    for name in ["t", "lonely"] {
        let errors = [
            newcomer.open_table(name),
            newcomer.sparse_table(name, 1, &plain_sgd()),
        ];
        for error in errors.map(Result::unwrap_err) {
            assert_error(
                error,
                ErrorKind::ServerRestarted,
                &["lost every copy", name],
            );
        }
    }
    client.load("good").unwrap();
    assert_eq!(pull(&table, &keys()), [1.0; KEYS as usize]);
    assert_eq!(
        lonely.pull(&[1], &mut [0.0]).unwrap_err().kind(),
        ErrorKind::ServerRestarted
    );
}

#[test]
#[ignore = "needs etcd"]
fn a_silent_servers_only_copies_are_awaited_until_it_is_forgotten() {
    let cluster = Replicated::start("tcp", 2, &["--replicas=1"]);
    let client = cluster.client();
    let table = saved_table(&client);
    let hasty = Client::connect(&cluster.config_with(Duration::from_secs(2))).unwrap();
    let (theirs, [first, second]) = (
        hasty.open_table("t").unwrap(),
        [0, 1].map(|it| &*cluster.addresses[it]),
    );
    let refusal = cluster.run(&["cluster", "forget", first, second]);
    assert!(!refusal.0 && refusal.1.contains("is up"), "{refusal:?}");

    cluster.servers[1].stop();
    cluster.await_status(0, |it| it.problems.concat().contains("out of reach"));
    let error = theirs.pull(&keys(), &mut [0.0; KEYS as usize]).unwrap_err();
    assert_error(
        error,
        ErrorKind::Disconnected,
        &["every copy of shard", second, "cluster forget"],
    );
    cluster.servers[1].signal(Signal::CONT);
    assert_eq!(pull(&table, &keys()), [1.0; KEYS as usize]);

    cluster.await_health(2);
    cluster.servers[1].stop();
    cluster.await_status(0, |it| !it.problems.is_empty());
    assert!(cluster.run(&["cluster", "forget", first, second]).0);
    client.load("good").unwrap();
    table.push(&keys(), &[-1.0; KEYS as usize]).unwrap();
    // What it held has no part in the cluster any more.
    cluster.servers[1].signal(Signal::CONT);
    cluster.await_health(2);
    assert_eq!(pull(&table, &keys()), [2.0; KEYS as usize]);
}

/// Pushes new rows of 4 KiB to one shard, and returns the first error.
fn grow(table: &Table, batches: u64) -> sparsewire::Result<()> {
    (0..batches).try_for_each(|batch| {
        table.push(
            &Vec::from_iter(batch * 256..batch * 256 + 256),
            &vec![-1.0; 256 << 10],
        )
    })
}

#[test]
#[ignore = "needs etcd"]
fn a_push_that_the_primary_has_no_room_for_is_refused_on_its_backups_too() {
    let mut cluster = Replicated::empty(Etcd::start(&[]), "shm", 2, &["--shards=1"]);
    cluster.add(&["--memory-limit=16MiB"]);
    cluster.add(&[]);
    cluster.await_health(2);
    assert_eq!(cluster.leader(), 0);
    let table = cluster
        .client()
        .sparse_table("t", 1024, &plain_sgd())
        .unwrap();
    assert_eq!(grow(&table, 32).unwrap_err().kind(), ErrorKind::OutOfMemory);
    cluster.assert_copies_equal(2);
    let rows = table.len().unwrap();
    cluster.servers[0].kill();
    assert_eq!(table.len().unwrap(), rows);
}

#[test]
#[ignore = "needs etcd"]
fn a_backup_that_has_no_room_is_given_up_and_training_goes_on() {
    let mut cluster = Replicated::empty(Etcd::start(&[]), "shm", 2, &["--shards=1"]);
    cluster.add(&[]);
    cluster.add(&["--memory-limit=16MiB"]);
    cluster.await_health(2);
    let table = cluster
        .client()
        .sparse_table("t", 1024, &plain_sgd())
        .unwrap();
    grow(&table, 32).unwrap();
    cluster.await_status(1, |it| it.failed_copies > 0 && it.short_shards == [0]);
    assert_eq!(table.len().unwrap(), 32 * 256);
    table.clear().unwrap();
    cluster.await_health(2);
}

/// A rule that differs from server to server.
struct Adds(f32);

impl UpdateRule for Adds {
    fn state_len(&self, _dim: usize) -> usize {
        1
    }

    fn update(&self, _: &Step, _: &mut [f32], state: &mut [f32], _: &[f32]) {
        state[0] += self.0;
    }
}

#[test]
#[ignore = "needs etcd"]
fn a_backup_that_differs_by_one_bit_of_state_is_found_and_replaced() {
    let etcd = Etcd::start(&[]);
    let servers = [1.0, 1.0f32.next_up()].map(|amount| {
        let mut registry = Registry::default();
        registry.register_rule("adds", move |_| Ok(Arc::new(Adds(amount))));
        let cluster = ClusterConfig::new([&etcd.url], "test", 2).shards(1);
        let transport = sparsewire::transport::Config::default().timeout(PATIENCE);
        Server::start(
            &ServerConfig::default()
                .transport(transport)
                .registry(registry)
                .cluster(cluster),
        )
        .unwrap()
    });
    let (address, config) = (servers[0].address(), ClientConfig::default());
    let client = Client::connect(&config.clone().servers([address])).unwrap();
    let table = client
        .sparse_table("t", 1, &TableOptions::new(Optimizer::custom("adds")))
        .unwrap();
    table
        .assign(&Vec::from_iter(0..50_000), &[0.0; 50_000])
        .unwrap();
    assert_eq!(cluster::verify(address, &config).unwrap(), 1);
    table.push(&[31_234], &[1.0]).unwrap();
    let error = cluster::verify(address, &config).unwrap_err().to_string();
    assert!(
        error.contains("differs from its primary in the rows of table \"t\"")
            || error.contains("a backup has gone"),
        "{error}"
    );
    let failed = |server: &Server| server.stats().cluster.unwrap().failed_copies;
    assert_eq!(servers.iter().map(failed).sum::<u64>(), 1);
    eventually(|| cluster::verify(address, &config).is_ok_and(|backups| backups == 1));
}
