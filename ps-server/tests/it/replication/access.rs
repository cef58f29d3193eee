//! etcd's passwords and TLS, and settings that cannot work.

use std::process::Command;

use super::{Etcd, Replicated, new_host};
use crate::jobs::{Running, assert_has, command};
use crate::sparse::plain_sgd;
use crate::stage::spawn;
use crate::support::pull;

fn assert_refused(command: &mut Command, words: &str) {
    assert_has(&Running::start(command).expect_exit(1), words);
}

fn assert_works(cluster: &Replicated) {
    let table = cluster.client().sparse_table("t", 1, &plain_sgd()).unwrap();
    table.push(&[1], &[-1.0]).unwrap();
    assert_eq!(pull(&table, &[1]), [1.0]);
}

#[test]
#[ignore = "needs etcd"]
fn a_password_is_used_again_after_etcd_has_restarted() {
    let etcd = Etcd::start(&[]);
    let steps = [
        "user add root:everything",
        "user add trainer:sesame",
        "role add trainer",
        "role grant-permission trainer --prefix readwrite /sparsewire/",
        "user grant-role trainer trainer",
        "auth enable",
    ];
    steps
        .iter()
        .for_each(|step| _ = etcd.control(&Vec::from_iter(step.split(' '))));
    let mut cluster = Replicated::empty(etcd, "shm", 1, &[]);
    let serve = |cluster: &Replicated, password: &str| {
        let mut command = cluster.command("127.0.0.1:0");
        command
            .arg("--etcd-user=trainer")
            .env("SPARSEWIRE_ETCD_PASSWORD", password);
        command
    };
    assert_refused(&mut cluster.command("127.0.0.1:0"), "user name is empty");
    assert_refused(&mut serve(&cluster, ""), "needs SPARSEWIRE_ETCD_PASSWORD");
    assert_refused(&mut serve(&cluster, "wrong"), "invalid user ID or password");
    for servers in 1..=2 {
        let mut server = spawn(&mut serve(&cluster, "sesame"));
        cluster.addresses.push(server.expect_line("listening on "));
        cluster.servers.push(server);
        cluster.await_health(servers);
        cluster.etcd.kill();
        cluster.etcd.restart();
    }
    assert_works(&cluster);
}

#[test]
#[ignore = "needs etcd and openssl"]
fn both_ends_of_tls_are_checked() {
    let (directory, host) = (tempfile::tempdir().unwrap(), new_host());
    let script = format!(
        "key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        for name in ca other; do openssl req -x509 $key -subj /CN=$name -keyout $name.key -out $name.pem; done
        for name in etcd server; do
            openssl req -x509 $key -subj /O=$name -keyout $name.key -out $name.pem -CA ca.pem -CAkey ca.key \\
                -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{host}
        done"
    );
    let made = Command::new("sh")
        .args(["-ec", &script])
        .current_dir(directory.path())
        .output()
        .unwrap();
    assert!(made.status.success(), "{made:?}");
    let flag =
        |name: &str, file: &str| format!("--{name}={}", directory.path().join(file).display());
    let args = [
        flag("cert-file", "etcd.pem"),
        flag("key-file", "etcd.key"),
        flag("trusted-ca-file", "ca.pem"),
    ];
    let etcd = Etcd::at(
        format!("https://{host}:2379"),
        &["--client-cert-auth", &args[0], &args[1], &args[2]],
    );
    let mut cluster = Replicated::empty(etcd, "shm", 1, &[]);
    let [ca, cert, key] = [
        flag("etcd-cacert", "ca.pem"),
        flag("etcd-cert", "server.pem"),
        flag("etcd-key", "server.key"),
    ];
    cluster.add(&[&ca, &cert, &key]);
    assert_works(&cluster);
    let serve = || cluster.command("127.0.0.1:0");
    assert_refused(
        serve().args([&flag("etcd-cacert", "other.pem"), &cert, &key]),
        "UnknownIssuer",
    );
    assert_refused(
        serve().args([&flag("etcd-cacert", "ca.key")]),
        "holds no certificate",
    );
    assert_refused(
        serve().arg(&ca).env("SPARSEWIRE_TIMEOUT", "1"),
        "cannot join the cluster",
    );
}

#[test]
#[ignore = "needs etcd"]
fn a_map_that_is_deleted_stops_no_training_and_is_reported() {
    let cluster = Replicated::start("shm", 2, &["--shards=2"]);
    let mut other = Replicated::empty(Etcd::start(&[]), "shm", 2, &["--shards=3"]);
    other.args[3] = cluster.etcd.url.clone();
    assert_refused(&mut other.command("127.0.0.1:0"), "it has 2 shards");
    cluster.etcd.control(&["del", "/sparsewire/test/map"]);
    cluster.await_status(0, |it| {
        it.problems.concat().contains("deleted or overwritten")
    });
    assert_works(&cluster);
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let cluster = "--etcd 127.0.0.1:1 --cluster c --servers 2";
    let cases = [
        ("--etcd 127.0.0.1:1", "--etcd needs --cluster and --servers"),
        (
            "--etcd 127.0.0.1:1 --cluster a/b --servers 2",
            "a cluster's name has",
        ),
        (
            "--etcd http://root:secret@127.0.0.1:1 --cluster c --servers 2",
            "cannot hold a password",
        ),
        (
            &format!("{cluster} --replicas 3"),
            "3 replicas need at least 3 servers",
        ),
        (&format!("{cluster} --replicas 0"), "from 1 to 3, not 0"),
        (
            &format!("{cluster} --shards 5000"),
            "from 1 to 4096, not 5000",
        ),
        (
            &format!("{cluster} --advertise 0.0.0.0:7070"),
            "no one can reach a server at 0.0.0.0:7070",
        ),
        (
            &format!("{cluster} --etcd-cacert /nowhere"),
            "cannot read \"/nowhere\"",
        ),
        (
            &format!("{cluster} --checkpoint-dir /nowhere --save-on-exit"),
            "are for a list of servers",
        ),
        (
            cluster,
            "cannot join the cluster: etcd at http://127.0.0.1:1",
        ),
    ];
    for (options, words) in cases {
        let mut serve = command(&[
            env!("CARGO_BIN_EXE_sparsewire"),
            "serve",
            "--listen=127.0.0.1:0",
        ]);
        assert_refused(
            serve
                .args(options.split(' '))
                .env("SPARSEWIRE_TIMEOUT", "0.2"),
            words,
        );
    }
}
