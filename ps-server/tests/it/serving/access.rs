//! Clients that can only read.

use sparsewire::{ClientConfig, ErrorKind, Optimizer, Result, Schedule, Shrink};

use super::*;
use crate::churn::Churn;
use crate::sparse::plain_sgd;
use crate::stage::cluster_of;
use crate::support::{assert_error, sparsewire};

on_every_transport!(neither_the_read_token_nor_a_follower_lets_anything_change);

/// Tries every change on the tables of a [`Churn`].
pub fn assert_read_only(config: &ClientConfig, words: &str) {
    let client = Client::connect(config).unwrap();
    assert!(client.is_read_only());
    let before = contents(&client, false);
    let (table, tensor) = (
        client.open_table("plain").unwrap(),
        client.open_tensor("dense").unwrap(),
    );
    let dense = vec![1.0; tensor.size()];
    let attempts: [Result<()>; 18] = [
        table.push(&[1], &[1.0; 5]),
        table.assign(&[1], &[1.0; 5]),
        table.remove(&[1]).map(drop),
        table.clear(),
        table
            .shrink(Shrink::default().pushed_fewer_than(9))
            .map(drop),
        table.set_optimizer(&Optimizer::adagrad(0.5)),
        table.set_updates(9),
        tensor.push(&dense),
        tensor.assign(&dense),
        client.sparse_table("new", 1, &plain_sgd()).map(drop),
        client.drop_table("plain"),
        client.advance_step(1).map(drop),
        client.set_schedule(&Schedule::exponential(0.5)),
        client.set_default_optimizer(&Optimizer::sgd(1.0)),
        client.save("a"),
        client.load("a"),
        Client::connect(&config.clone().rank(0)).map(drop),
        Client::connect(&config.clone().workers(7)).map(drop),
    ];
    for (number, attempt) in attempts.into_iter().enumerate() {
        let error = attempt.expect_err(&format!("attempt {number}"));
        assert_error(error, ErrorKind::Refused, &[words]);
    }
    assert!(contents(&client, false) == before && client.step().unwrap() == 0);
}

fn neither_the_read_token_nor_a_follower_lets_anything_change(transport: &str) {
    let disk = tempfile::tempdir().unwrap();
    let serve = |token: &str, read_token: &str, args: &[&str]| {
        let mut command = sparsewire();
        command.args(["serve", "--listen=127.0.0.1:0"]).args(args);
        command
            .env("SPARSEWIRE_TOKEN", token)
            .env("SPARSEWIRE_READ_TOKEN", read_token);
        command
    };
    let with = |cluster: &Cluster, token: &str| {
        cluster
            .config()
            .transport(cluster.transport_config().token(token))
    };
    let args = [
        "--workers=1",
        "--checkpoint-dir",
        disk.path().to_str().unwrap(),
    ];
    let source = cluster_of(transport, [(); 2].map(|()| serve("write", "read", &args)));
    let churn = Churn::start(Client::connect(&with(&source, "write").rank(0)).unwrap(), 7);
    churn.client.save("a").unwrap();
    assert!(!churn.client.is_read_only());
    assert_read_only(&with(&source, "read"), "read token");
    assert!(Client::connect(&with(&source, "other")).is_err());

    let follow = ["--follow", &source.addresses.join(",")];
    let follower = cluster_of(transport, [serve("read", "", &follow)]);
    assert_read_only(&with(&follower, "read"), "follower");
    assert_catches_up(
        &Client::connect(&with(&follower, "read")).unwrap(),
        &churn.client,
    );

    for token in ["", "read"] {
        let output = serve(token, "read", &[]).output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && text.contains("a different one"),
            "{text}"
        );
    }
}
