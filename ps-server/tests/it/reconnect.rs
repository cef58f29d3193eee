//! Handles across `reconnect`, and connections that the network drops without a word.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use sparsewire::{Client, ErrorKind, Init, Table};

use crate::proxy::Proxy;
use crate::rounds::summing;
use crate::sparse::plain_sgd;
use crate::stage::own_host;
use crate::support::{Cluster, assert_error, pull, scaled, serve};

on_every_transport!(
    handles_work_again_once_restarted_servers_have_loaded,
    a_handle_never_takes_another_table_for_its_own,
    other_threads_get_rows_or_an_error_while_one_reconnects,
);

const KEYS: [u64; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

fn restartable(transport: &str, test: u8, servers: usize, args: &[&str]) -> Cluster {
    let mut cluster = Cluster::start(transport, 0);
    let host = own_host(test + u8::from(transport == "shm"));
    (cluster.servers, cluster.addresses) = (0..servers).map(|_| serve(&host, args)).unzip();
    cluster
}

fn refusal(table: &Table) -> sparsewire::Error {
    table
        .pull(&KEYS, &mut vec![0.0; 8 * table.dim()])
        .unwrap_err()
}

fn handles_work_again_once_restarted_servers_have_loaded(transport: &str) {
    let directory = tempfile::tempdir().unwrap();
    let args = [
        "--workers",
        "1",
        "--checkpoint-dir",
        directory.path().to_str().unwrap(),
    ];
    let mut cluster = restartable(transport, 20, 2, &args);
    let client = cluster.worker(0);
    let plain = client.sparse_table("a", 1, &plain_sgd()).unwrap();
    let rounds = client.bounded_table("s", 8, 1, &summing()).unwrap();
    let tensor = client.dense_tensor("d", &[8], &plain_sgd()).unwrap();
    let step = |expected: f32| {
        for table in [&plain, &rounds] {
            table.push(&KEYS, &[-1.0; 8]).unwrap();
            assert_eq!(pull(table, &KEYS), [expected; 8]);
        }
        let mut value = [0.0; 8];
        tensor.push_pull(&[-1.0; 8], &mut value).unwrap();
        assert_eq!(value, [expected; 8]);
        client.barrier().unwrap();
    };
    step(1.0);
    client.save("one").unwrap();
    client.reconnect().unwrap();
    step(2.0);

    for lost in [1..2, 0..1, 0..2] {
        lost.clone()
            .for_each(|server| cluster.servers[server].kill());
        assert_eq!(
            client.reconnect().unwrap_err().kind(),
            ErrorKind::Disconnected
        );
        for server in lost {
            cluster.servers[server] = serve(&cluster.addresses[server], &args).0;
        }
        client.reconnect().unwrap();
        assert_error(
            refusal(&plain),
            ErrorKind::ServerRestarted,
            &["\"a\"", "Load a checkpoint"],
        );
        cluster.client().load("one").unwrap();
        let mapped = client.stats().mapped_reads;
        step(2.0);
        assert_eq!(client.stats().mapped_reads > mapped, transport == "shm");
    }
}

fn a_handle_never_takes_another_table_for_its_own(transport: &str) {
    let mut cluster = restartable(transport, 22, 1, &[]);
    let client = cluster.client();
    let ones = plain_sgd().init(Init::constant(1.0));
    let [same, wider, other_init, dropped] =
        ["same", "wider", "other init", "dropped"].map(|name| {
            let table = client.sparse_table(name, 1, &ones).unwrap();
            assert_eq!(pull(&table, &KEYS), [1.0; 8]);
            table
        });
    client.drop_table("dropped").unwrap();
    cluster.servers[0].kill();
    cluster.servers[0] = serve(&cluster.addresses[0], &[]).0;
    client.reconnect().unwrap();

    let theirs = cluster.client();
    theirs.sparse_table("dropped", 1, &ones).unwrap();
    theirs.sparse_table("other init", 1, &plain_sgd()).unwrap();
    theirs.sparse_table("wider", 2, &ones).unwrap();
    client
        .sparse_table("same", 1, &ones)
        .unwrap()
        .assign(&KEYS, &[5.0; 8])
        .unwrap();
    assert_eq!(pull(&same, &KEYS), [5.0; 8]);
    assert_error(refusal(&wider), ErrorKind::Conflict, &["the wrong shape"]);
    assert_error(
        refusal(&other_init),
        ErrorKind::Conflict,
        &["another initialiser"],
    );
    assert_eq!(refusal(&dropped).kind(), ErrorKind::NotFound);
}

fn other_threads_get_rows_or_an_error_while_one_reconnects(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let (client, done) = (cluster.client(), AtomicBool::new(false));
    let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
    let (mut acknowledged, mut unknown) = (0.0, 0.0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                match table.push(&KEYS, &[-1.0; 8]) {
                    Ok(()) => acknowledged += 1.0,
                    Err(error) => {
                        let kinds = [ErrorKind::Closed, ErrorKind::Disconnected];
                        assert!(kinds.contains(&error.kind()), "{error:?}");
                        unknown += 1.0;
                        std::thread::sleep(Duration::from_micros(200));
                    }
                }
            }
        });
        let results = Vec::from_iter((0..scaled(transport, 100)).map(|_| {
            std::thread::sleep(Duration::from_millis(1));
            client.reconnect().map(drop)
        }));
        done.store(true, SeqCst);
        results.into_iter().for_each(Result::unwrap);
    });
    for value in pull(&table, &KEYS) {
        assert!((acknowledged..=acknowledged + unknown).contains(&value));
    }
}

#[test]
fn a_connection_that_is_dropped_without_a_word_heals_within_the_call() {
    let cluster = Cluster::for_workers("tcp", 1, 1);
    let proxy = Proxy::start(&cluster.addresses[0]);
    let transport = cluster.transport_config().timeout(Duration::from_secs(6));
    let config = cluster.config().servers([&proxy.address]).rank(0);
    let client = Client::connect(&config.transport(transport)).unwrap();
    let table = client.sparse_table("t", 1, &summing()).unwrap();
    for drops in 1..=2 {
        proxy.switches.drops.fetch_add(1, SeqCst);
        table.push(&[1], &[-1.0]).unwrap();
        assert_eq!(pull(&table, &[1]), [drops as f32]);
    }
    assert_eq!(client.stats().timeouts, 0);
}
