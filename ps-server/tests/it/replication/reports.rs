//! What the commands and the metrics show of a cluster.

use std::io::{Read, Write};
use std::time::Duration;

use serde_json::Value;
use sparsewire::{Client, ErrorKind};

use super::{Etcd, Replicated};
use crate::jobs::assert_has;
use crate::sparse::plain_sgd;
use crate::support::{Cluster, assert_error, eventually, sparsewire};

fn scrape(address: &str) -> String {
    let (mut stream, mut page) = (
        std::net::TcpStream::connect(address).unwrap(),
        String::new(),
    );
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    page
}

#[test]
#[ignore = "needs etcd"]
fn copies_lag_and_problems_are_shown() {
    let mut cluster = Replicated::empty(Etcd::start(&[]), "shm", 2, &["--save-every=0.2s"]);
    let metrics = cluster
        .etcd
        .url
        .replace("http://", "")
        .replace(":2379", ":9090");
    cluster.add(&["--metrics", &metrics]);
    let first = cluster.addresses[0].clone();
    eventually(|| {
        cluster
            .run(&["cluster", "status", &first])
            .1
            .contains("1 of 2 servers have joined")
    });
    let early = Client::connect(&cluster.config().round_timeout(Duration::from_millis(300)));
    assert_error(early.unwrap_err(), ErrorKind::TimedOut, &["has not formed"]);

    cluster.add(&[]);
    cluster.await_health(2);
    let table = cluster.client().sparse_table("t", 1, &plain_sgd()).unwrap();
    let keys = Vec::from_iter(0..100);
    table.push(&keys, &[1.0; 100]).unwrap();
    eventually(|| {
        cluster
            .checkpoints
            .path()
            .join("auto-000002/manifest.json")
            .exists()
    });
    let status = |cluster: &Replicated| -> Value {
        serde_json::from_str(&cluster.run(&["cluster", "status", &first, "--json"]).1).unwrap()
    };
    let healthy = status(&cluster);
    assert_eq!(
        (&healthy["healthy"], &healthy["epoch"]),
        (&true.into(), &1.into())
    );
    for (server, address) in healthy["servers"]
        .as_array()
        .unwrap()
        .iter()
        .zip(&cluster.addresses)
    {
        assert_eq!(server["address"], **address);
        assert_eq!(
            [&server["primary_slots"], &server["backup_slots"]],
            [32_768; 2]
        );
    }
    assert_has(
        &cluster.run(&["cluster", "status", &first]).1,
        "healthy; epoch 1, 8 shards, replicas 2",
    );
    assert_has(
        &cluster.run(&["cluster", "verify", &first]).1,
        "all 8 backups equal their primaries",
    );
    assert_has(&cluster.run(&["stats", &first]).1, "primary of 32768 slots");
    assert_has(
        &cluster.run(&["doctor", &first]).1,
        "Copies that share a host are lost with it",
    );
    assert_has(&scrape(&metrics), "sparsewire_cluster_healthy 1");

    cluster.etcd.kill();
    cluster.servers[1].stop();
    let push = table.push_async(&keys, &[1.0; 100]).unwrap();
    eventually(|| status(&cluster)["servers"][0]["lag_bytes"].as_u64() > Some(0));
    assert!(!scrape(&metrics).contains("sparsewire_replication_lag_bytes 0"));
    cluster.servers[1].kill();
    cluster.etcd.restart();
    push.wait().unwrap();
    eventually(|| status(&cluster)["servers"][0]["primary_slots"] == 65_536);
    assert_eq!(status(&cluster)["healthy"], false);
    assert_has(&cluster.run(&["doctor", &first]).1, "8 shards lack copies");
    eventually(|| scrape(&metrics).contains("sparsewire_promotions_total 4"));
    assert_has(&scrape(&metrics), "sparsewire_cluster_short_shards 8");
}

#[test]
fn a_server_without_a_cluster_says_so() {
    let cluster = Cluster::start("shm", 1);
    for verb in ["status", "drain", "verify"] {
        let output = sparsewire()
            .args(["cluster", verb, &cluster.addresses[0]])
            .output()
            .unwrap();
        assert!(!output.status.success());
        assert_has(
            &String::from_utf8_lossy(&output.stderr),
            "started without --etcd",
        );
    }
}
