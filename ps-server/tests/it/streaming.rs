//! Steps that are pushed table by table, and that their caller does not wait for.

use sparsewire::{Client, ErrorKind, Mode, Optimizer, Pull, Push, Result, Table, TableOptions};

use crate::sparse::plain_sgd;
use crate::support::{Cluster, assert_error, eventually, pull, random_values};

on_every_transport!(
    each_pull_sees_the_step_before_it,
    a_step_arrives_though_its_caller_never_comes_back,
    a_bad_gradient_for_the_last_table_sends_nothing,
    a_late_refusal_is_reported_once_by_whatever_comes_next,
);

const DIM: usize = 32;
/// Each table's gradients make a request of their own, and a step is more than a ring holds.
const KEYS: u64 = 2100;
const TABLES: usize = 6;

fn tables(client: &Client, prefix: &str, options: &TableOptions) -> Vec<Table> {
    let create = |n| {
        client
            .sparse_table(&format!("{prefix}{n}"), DIM, options)
            .unwrap()
    };
    (0..TABLES).map(create).collect()
}

fn pushes<'a>(tables: &'a [Table], keys: &'a [u64], grads: &'a [f32]) -> Vec<Push<'a>> {
    tables
        .iter()
        .map(|table| Push::new(table, keys, grads))
        .collect()
}

fn pull_all(client: &Client, tables: &[Table], keys: &[u64]) -> Vec<f32> {
    let mut rows = vec![0.0; tables.len() * keys.len() * DIM];
    let pulls = Vec::from_iter(tables.iter().map(|table| Pull::new(table, keys)));
    client
        .pull_many(
            &pulls,
            &mut Vec::from_iter(rows.chunks_mut(keys.len() * DIM)),
        )
        .unwrap();
    rows
}

fn each_pull_sees_the_step_before_it(transport: &str) {
    for (servers, workers, mode) in [
        (1, 1, Mode::Async),
        (1, 1, Mode::Sync),
        (1, 2, Mode::Sync),
        (2, 2, Mode::Sync),
    ] {
        let options = TableOptions::new(Optimizer::adagrad(0.1)).mode(mode);
        Cluster::for_workers(transport, servers, workers).run_workers(workers, |client, rank| {
            let [streamed, waited] = ["s", "w"].map(|prefix| tables(&client, prefix, &options));
            for step in 0..if transport == "rdma" { 1 } else { 4 } {
                let keys =
                    Vec::from_iter((0..KEYS).map(|n| (n * (step + 1) + u64::from(rank)) % 2000));
                let grads = random_values(
                    &mut fastrand::Rng::with_seed(step + 10 * u64::from(rank)),
                    keys.len() * DIM,
                );
                client.push_many(&pushes(&waited, &keys, &grads)).unwrap();
                let expected = pull_all(&client, &waited, &keys);
                client
                    .push_streamed(&pushes(&streamed, &keys, &grads))
                    .unwrap();
                assert!(pull_all(&client, &streamed, &keys) == expected && expected[0] != 0.0);
            }
            client.close().unwrap();
        });
    }
}

fn a_step_arrives_though_its_caller_never_comes_back(transport: &str) {
    let cluster = Cluster::start(transport, 1);
    let (client, keys) = (cluster.client(), Vec::from_iter(0..KEYS));
    let ours = tables(&client, "t", &plain_sgd());
    client
        .push_streamed(&pushes(&ours, &keys, &vec![1.0; keys.len() * DIM]))
        .unwrap();
    let theirs = tables(&cluster.client(), "t", &plain_sgd());
    eventually(|| theirs.iter().all(|table| table.len().unwrap() == KEYS));
}

fn a_bad_gradient_for_the_last_table_sends_nothing(transport: &str) {
    let cluster = Cluster::start(transport, 1);
    let (client, keys) = (cluster.client(), Vec::from_iter(0..KEYS));
    let (tables, good) = (
        tables(&client, "t", &plain_sgd()),
        vec![1.0; keys.len() * DIM],
    );
    let mut with_nan = good.clone();
    with_nan[good.len() - 1] = f32::NAN;
    let last = &tables[TABLES - 1];
    for (bad, kind) in [
        (Push::new(last, &keys, &with_nan), ErrorKind::NotFinite),
        (
            Push::new(last, &[1, 1], &[f32::MAX; 2 * DIM]),
            ErrorKind::NotFinite,
        ),
        (
            Push::new(last, &keys, &good[1..]),
            ErrorKind::InvalidArgument,
        ),
        (
            Push::new(&tables[0], &keys, &good),
            ErrorKind::InvalidArgument,
        ),
    ] {
        let step = [&pushes(&tables[..TABLES - 1], &keys, &good)[..], &[bad]].concat();
        assert_eq!(client.push_streamed(&step).unwrap_err().kind(), kind);
        assert!(tables.iter().all(|table| table.is_empty().unwrap()));
    }
}

fn a_late_refusal_is_reported_once_by_whatever_comes_next(transport: &str) {
    let directory = tempfile::tempdir().unwrap();
    let arguments = [
        "--workers",
        "1",
        "--checkpoint-dir",
        directory.path().to_str().unwrap(),
    ];
    let cluster = Cluster::with_args(transport, 1, &arguments);
    let (client, other, keys) = (cluster.worker(0), cluster.client(), Vec::from_iter(0..KEYS));
    let kept = client.sparse_table("kept", DIM, &plain_sgd()).unwrap();
    let calls: [&dyn Fn() -> Result<()>; 6] = [
        &|| kept.pull(&[1], &mut [0.0; DIM]),
        &|| kept.pull_async(&[1])?.wait(&mut [0.0; DIM]),
        &|| kept.flush(),
        &|| client.barrier(),
        &|| client.save("never"),
        &|| client.close(),
    ];
    for (number, call) in calls.into_iter().enumerate() {
        let name = |n| format!("gone{number}{n}");
        let mut step = Vec::from_iter(
            (0..2).map(|n| client.sparse_table(&name(n), DIM, &plain_sgd()).unwrap()),
        );
        (0..2).for_each(|n| other.drop_table(&name(n)).unwrap());
        step.push(kept.clone());
        client
            .push_streamed(&pushes(&step, &keys, &vec![1.0; keys.len() * DIM]))
            .unwrap();
        assert_error(
            call().unwrap_err(),
            ErrorKind::NotFound,
            &["an earlier step"],
        );
        if number + 1 < calls.len() {
            assert_eq!(pull(&kept, &[1]), [-1.0 - number as f32; DIM]);
        }
    }
}

#[test]
fn a_flush_that_fails_for_the_same_cause_leaves_no_refusal_behind() {
    let cluster = Cluster::start("shm", 1);
    let client = cluster.client();
    let [gone, kept] =
        ["gone", "kept"].map(|name| client.sparse_table(name, 1, &plain_sgd()).unwrap());
    cluster.client().drop_table("gone").unwrap();
    drop(gone.push_async(&[1], &[1.0]).unwrap());
    client
        .push_streamed(&[Push::new(&gone, &[1], &[1.0])])
        .unwrap();
    assert_error(
        gone.flush().unwrap_err(),
        ErrorKind::NotFound,
        &["an earlier step"],
    );
    assert_eq!(pull(&kept, &[1]), [0.0]);
    // The dropped push has a report of its own.
    assert_eq!(kept.flush().unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_round_that_its_push_completes_is_read_with_no_request() {
    let cluster = Cluster::for_workers("shm", 1, 1);
    let client = cluster.worker(0);
    let table = client
        .sparse_table("t", 1, &plain_sgd().mode(Mode::Sync))
        .unwrap();
    table.push(&[1], &[1.0]).unwrap();
    let before = client.stats().requests;
    assert_eq!(
        (pull(&table, &[1]), client.stats().requests),
        (vec![-1.0], before)
    );
}
