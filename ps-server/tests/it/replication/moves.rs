//! Servers join, drain and restart while clients train.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use sparsewire::{Client, Dtype, Evict};

use super::counting::Counting;
use super::{Etcd, Replicated};
use crate::sparse::plain_sgd;
use crate::storage::contents;
use crate::support::{eventually, pull};

with_etcd!(
    a_new_server_takes_its_share_and_a_drained_one_holds_nothing,
    a_rolling_restart_is_invisible,
);

const ROWS: u64 = 60_000;
const DIM: usize = 16;
/// A row travels with its key, its counters and the time of its last write.
const TABLE_BYTES: u64 = ROWS * (24 + 4 * DIM as u64);

fn values() -> Vec<f32> {
    (0..ROWS as usize * DIM).map(|at| at as f32).collect()
}

fn fill(client: &Client) -> sparsewire::Table {
    let table = client.sparse_table("large", DIM, &plain_sgd()).unwrap();
    table.assign(&Vec::from_iter(0..ROWS), &values()).unwrap();
    table
}

fn a_new_server_takes_its_share_and_a_drained_one_holds_nothing(transport: &str) {
    let mut cluster = Replicated::start(transport, 3, &[]);
    let client = cluster.client();
    let (table, mut scanned) = (fill(&client), Vec::new());
    let mut scan = table.scan();
    scanned.extend(scan.next().unwrap().unwrap().keys);
    let copied = |cluster: &Replicated| {
        let bytes = (0..4).map(|server| cluster.status(server).copied_bytes);
        bytes.sum::<u64>() as f64 / TABLE_BYTES as f64
    };
    Counting::during(&cluster.config(), |_| {
        cluster.add(&[]);
        for server in cluster.await_health(4).servers {
            let slots = [server.primary_slots, server.backup_slots];
            assert!(
                slots.iter().all(|slots| slots.abs_diff(65_536 / 4) <= 3),
                "{server:?}"
            );
        }
        // A quarter of two copies.
        assert!(
            (0.48..0.53).contains(&copied(&cluster)),
            "{}",
            copied(&cluster)
        );

        let (is_done, output) = cluster.run(&["cluster", "drain", &cluster.addresses[0]]);
        assert!(is_done, "{output}");
        let status = cluster.await_status(0, |it| it.healthy);
        let drained = status
            .servers
            .iter()
            .find(|it| it.address == cluster.addresses[0])
            .unwrap();
        assert_eq!(
            (drained.primary_slots, drained.backup_slots, &*drained.state),
            (0, 0, "draining")
        );
        assert!(
            (0.96..1.14).contains(&copied(&cluster)),
            "{}",
            copied(&cluster)
        );
        cluster.servers[0].kill();
    });
    assert!(pull(&table, &Vec::from_iter(0..ROWS)) == values());
    scanned.extend(scan.flat_map(|batch| batch.unwrap().keys));
    scanned.sort();
    assert!(scanned.into_iter().eq(0..ROWS));
    // The first address is dead, and any other leads to all.
    let newcomer = Client::connect(&cluster.config().servers(&cluster.addresses[..2])).unwrap();
    assert_eq!(newcomer.open_table("large").unwrap().len().unwrap(), ROWS);
    let stats = newcomer.server_stats().unwrap();
    assert_eq!(stats.len(), 3);
    assert_eq!(stats.iter().map(|it| it.tables[0].rows).sum::<u64>(), ROWS);
}

/// With one copy, a server that stopped without a drain would lose its shards.
fn a_rolling_restart_is_invisible(transport: &str) {
    let replicas = if transport == "shm" {
        "--replicas=1"
    } else {
        "--replicas=2"
    };
    let mut cluster = Replicated::start(transport, 2, &[replicas, "--shards=4"]);
    Counting::during(&cluster.config(), |_| {
        for server in 0..2 {
            cluster.servers[server].signal(Signal::TERM);
            assert!(cluster.servers[server].0.wait().unwrap().success());
            cluster.restart(server);
            cluster.await_health(2);
        }
    });
    cluster.assert_copies_equal(2);
    cluster
        .servers
        .iter()
        .for_each(|server| server.signal(Signal::TERM));
    cluster
        .servers
        .drain(..)
        .for_each(|server| server.expect_success());
}

#[test]
#[ignore = "needs etcd"]
fn copying_is_no_faster_than_its_rate() {
    let mut cluster = Replicated::empty(Etcd::start(&[]), "shm", 1, &["--shards=2"]);
    cluster.add(&["--copy-rate=1MiB"]);
    fill(&cluster.client());
    let start = Instant::now();
    cluster.add(&[]);
    cluster.await_status(0, |it| it.moves.len() == 1 && !it.healthy);
    cluster.await_health(2);
    // Half the table, less what may be saved up and the last step.
    let seconds = (TABLE_BYTES / 2 - (512 << 10)) as f64 / f64::from(1 << 20);
    assert!(start.elapsed().as_secs_f64() > seconds);
}

#[test]
#[ignore = "needs etcd"]
fn the_only_server_refuses_to_drain() {
    let cluster = Replicated::start("shm", 1, &[]);
    let (is_done, output) = cluster.run(&["cluster", "drain", &cluster.addresses[0]]);
    assert!(!is_done && output.contains("no other server"), "{output}");
    assert_eq!(cluster.await_health(1).replicas, 1);
}

#[test]
#[ignore = "needs etcd"]
fn a_change_that_a_killed_client_leaves_open_holds_no_new_copy_up() {
    use serde_json::json;

    use crate::support::ask;

    let mut cluster = Replicated::start("shm", 1, &["--shards=2"]);
    let connect =
        || sparsewire::transport::connect(&cluster.addresses[0], &Default::default()).unwrap();
    let hello = |shard| json!({"op": "hello", "version": sparsewire_protocol::VERSION, "client": 1, "shard": shard});
    let mut visit = connect();
    ask(&mut visit, 0, &hello(json!(null)));
    let told: serde_json::Value = serde_json::from_slice(&visit.recv().unwrap()[16..]).unwrap();
    let place =
        json!({"server": 1, "map": {"cluster": told["map"]["cluster"], "epoch": 1, "servers": 2}});
    let mut lost = connect();
    ask(&mut lost, 0, &hello(place.clone()));
    ask(&mut lost, 1, &json!({"op": "join", "place": place}));
    ask(
        &mut lost,
        2,
        &json!({"op": "lock", "id": 5, "lease_ms": 60_000}),
    );
    let prepare =
        json!({"op": "prepare", "id": 5, "change": {"do": "drop", "name": "t"}}).to_string();
    lost.post(&[&1u64.to_le_bytes(), &3u64.to_le_bytes(), prepare.as_bytes()])
        .unwrap();
    eventually(|| lost.recv().unwrap()[0] == 0x81);
    lost.abort();
    cluster.add(&[]);
    cluster.await_status(0, |it| it.servers.len() == 2);
    sparsewire::cluster::drain(&cluster.addresses[0], &cluster.config()).unwrap();
}

#[test]
#[ignore = "needs etcd"]
fn tables_on_disk_that_evict_are_copied_and_outlast_a_server() {
    let directory = tempfile::tempdir().unwrap();
    let args = [
        "--memory-limit=8MiB",
        "--shards=2",
        "--spill-dir",
        directory.path().to_str().unwrap(),
    ];
    let mut cluster = Replicated::start("tcp", 2, &args);
    let client = cluster.client();
    let options = plain_sgd()
        .dtype(Dtype::BFloat16)
        .max_rows(50_000, Evict::Lru);
    let table = client
        .sparse_table("large", 256, &options.ttl(Duration::from_secs(600)))
        .unwrap();
    let train = |keys: std::ops::Range<u64>| {
        for keys in Vec::from_iter(keys).chunks(500) {
            table.push(keys, &vec![-0.3; keys.len() * 256]).unwrap();
        }
    };
    train(0..45_000);
    cluster.add(&[]);
    train(40_000..60_000);
    cluster.assert_copies_equal(3);
    let rows = contents(&table);
    assert!(rows.len() <= 50_000 && table.stats().unwrap().iter().all(|it| it.disk_rows > 0));
    cluster.restart(cluster.leader());
    assert!(contents(&table) == rows);
    train(60_000..62_000);
    cluster.assert_copies_equal(3);
}
