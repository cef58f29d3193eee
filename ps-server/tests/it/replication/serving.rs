//! Followers and incremental checkpoints, while servers fail and shards move.

use sparsewire::{CheckpointOptions, Client, transport};

use super::{Etcd, Replicated};
use crate::churn::{Churn, contents, difference};
use crate::serving::{assert_catches_up, assert_read_only, follower_of};
use crate::stage::spawn;
use crate::support::{Cluster, PATIENCE};

with_etcd!(a_follower_and_a_chain_of_saves_go_through_a_failover_and_moves);

fn a_follower_and_a_chain_of_saves_go_through_a_failover_and_moves(transport: &str) {
    let mut cluster = Replicated::start(transport, 3, &["--workers=1"]);
    let mut churn = Churn::start(Client::connect(&cluster.config().rank(0)).unwrap(), 8);
    let follower = follower_of(transport, &cluster.addresses.join(","), &[]);
    let client = follower.client();
    let directory = cluster.checkpoints.path().to_str().unwrap().to_owned();
    churn.client.save("a").unwrap();
    for event in 0..4 {
        churn.change(20);
        match event {
            0 => {}
            1 => cluster.restart(cluster.leader()),
            2 => cluster.add(&[]),
            _ => {
                cluster.await_health(4);
                assert!(cluster.run(&["cluster", "drain", &cluster.addresses[1]]).0);
            }
        }
        churn.change(20);
        assert_catches_up(&client, &churn.client);

        let options = CheckpointOptions::default().base("a");
        churn.client.save_with("a", options).unwrap();
        let reader = Cluster::with_args("tcp", 1, &["--checkpoint-dir", &directory]);
        reader.client().load("a").unwrap();
        let [got, expected] = [&reader.client(), &churn.client].map(|it| contents(it, true));
        assert_eq!(difference(&got, &expected), None, "event {event}");
    }
}

#[test]
#[ignore = "needs etcd"]
fn the_read_token_changes_nothing_in_a_cluster() {
    let mut cluster = Replicated::empty(Etcd::start(&[]), "tcp", 2, &["--workers=1"]);
    for _ in 0..2 {
        let mut command = cluster.command(&format!("{}:7070", super::new_host()));
        command
            .env("SPARSEWIRE_TOKEN", "write")
            .env("SPARSEWIRE_READ_TOKEN", "read");
        let mut server = spawn(&mut command);
        cluster.addresses.push(server.expect_line("listening on "));
        cluster.servers.push(server);
    }
    let with = |token| {
        let transport = transport::Config::default().token(token).timeout(PATIENCE);
        cluster.config().transport(transport)
    };
    let churn = Churn::start(Client::connect(&with("write").rank(0)).unwrap(), 9);
    churn.client.save("a").unwrap();
    assert_read_only(&with("read"), "read token");
    let drained = sparsewire::cluster::drain(&cluster.addresses[0], &with("read"));
    assert!(drained.unwrap_err().to_string().contains("read token"));
}
