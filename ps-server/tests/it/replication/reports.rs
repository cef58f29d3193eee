//! What the commands and the metrics show of a cluster.

use std::io::{Read, Write};
use std::time::Duration;

use serde_json::Value;
use sparsewire::{Client, ErrorKind};

use super::{Etcd, Replicated};
use crate::jobs::assert_has;
use crate::metrics::get;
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
#[ignore = "needs etcd"]
fn a_server_is_ready_from_when_all_copies_exist_until_it_drains() {
    let mut cluster = Replicated::empty(Etcd::start(&[]), "shm", 3, &["--replicas=3"]);
    let add = |cluster: &mut Replicated| {
        cluster.add(&["--metrics", "127.0.0.1:0"]);
        let server = cluster.servers.last_mut().unwrap();
        server.expect_line("metrics on ")
    };
    let says = |address: &str, status: u16, words: &str| {
        let answer = get(address, "/ready");
        answer.0 == status && answer.1.contains(words)
    };
    let first = add(&mut cluster);
    assert!(says(&first, 503, "has not formed"));
    assert_eq!(get(&first, "/health").0, 200);
    add(&mut cluster);
    add(&mut cluster);
    eventually(|| says(&first, 200, "ok"));

    // Two servers cannot hold three copies, and only the new one waits for them.
    cluster.servers[1].kill();
    cluster.servers[2].kill();
    let new = add(&mut cluster);
    cluster.await_status(3, |it| {
        it.servers.len() == 2 && it.servers[1].address == it.address
    });
    assert!(says(&new, 503, "lack copies"));
    assert!(says(&first, 200, "ok"));
    add(&mut cluster);
    eventually(|| says(&new, 200, "ok"));

    assert!(cluster.run(&["cluster", "drain", &cluster.addresses[3]]).0);
    assert!(says(&new, 503, "draining"));
    cluster.etcd.kill();
    cluster.await_status(0, |it| !it.problems.is_empty());
    assert!(says(&first, 200, "ok"));
}

#[test]
fn a_server_without_a_cluster_says_so() {
    let mut cluster = Cluster::with_args("shm", 1, &["--metrics", "127.0.0.1:0"]);
    let (status, body) = get(&cluster.servers[0].expect_line("metrics on "), "/ready");
    assert_eq!(status, 404);
    assert_has(&body, "a cluster's server have /ready");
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
