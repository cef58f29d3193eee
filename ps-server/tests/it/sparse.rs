//! Asynchronous sparse and bounded tables.

use std::collections::HashMap;
use std::time::Duration;

use sparsewire::{Client, ErrorKind, Init, Optimizer, Pull, Push, TableOptions};

use crate::support::{Cluster, child_role, eventually, pull, random_values, scaled};

on_every_transport!(
    random_operations_match_a_map,
    a_conflicting_definition_shows_both_and_a_dropped_table_is_gone,
    bad_writes_are_refused_before_any_server_gets_a_part,
    clients_that_create_and_push_at_once_share_one_table,
    several_tables_go_in_one_request,
    requests_larger_than_a_ring_work,
    pipelined_calls_keep_their_order_and_may_be_collected_in_any,
    pushes_from_threads_and_processes_give_the_exact_total,
    a_reader_process_sees_no_torn_row_wrong_row_or_false_miss,
);

/// A push subtracts its gradient from zeros.
pub fn plain_sgd() -> TableOptions {
    TableOptions::new(Optimizer::sgd(1.0))
}

fn random_operations_match_a_map(transport: &str) {
    for (servers, dim) in [(1, 1), (3, 5)] {
        let cluster = Cluster::start(transport, servers);
        let init = Init::uniform(-1.0, 1.0, 3);
        let table = cluster
            .client()
            .sparse_table("t", dim, &plain_sgd().init(init.clone()))
            .unwrap();
        let initial = |key| {
            let mut row = vec![0.0; dim];
            init.fill(key, &mut row);
            row
        };
        let mut rng = fastrand::Rng::with_seed(servers as u64);
        let universe: Vec<u64> = [0, 1 << 63, u64::MAX]
            .into_iter()
            .chain((0..40).map(|_| rng.u64(..)))
            .collect();
        let mut model: HashMap<u64, Vec<f32>> = HashMap::new();
        for _ in 0..scaled(transport, 1000) {
            let keys: Vec<u64> = (0..rng.usize(0..20))
                .map(|_| *rng.choice(&universe).unwrap())
                .collect();
            let values = random_values(&mut rng, keys.len() * dim);
            match rng.u8(0..4) {
                0 => {
                    table.assign(&keys, &values).unwrap();
                    model.extend(
                        keys.iter()
                            .copied()
                            .zip(values.chunks(dim).map(<[f32]>::to_vec)),
                    );
                }
                1 => {
                    let removed = keys
                        .iter()
                        .filter(|key| model.remove(key).is_some())
                        .count();
                    assert_eq!(table.remove(&keys).unwrap(), removed as u64);
                }
                _ => {
                    table.push(&keys, &values).unwrap();
                    let mut sums: HashMap<u64, Vec<f32>> = HashMap::new();
                    for (&key, grad) in keys.iter().zip(values.chunks(dim)) {
                        sums.entry(key)
                            .or_insert(vec![0.0; dim])
                            .iter_mut()
                            .zip(grad)
                            .for_each(|(sum, grad)| *sum += grad);
                    }
                    for (key, sum) in sums {
                        model
                            .entry(key)
                            .or_insert_with(|| initial(key))
                            .iter_mut()
                            .zip(sum)
                            .for_each(|(w, sum)| *w -= sum);
                    }
                }
            }
            let keys: Vec<u64> = (0..rng.usize(0..30))
                .map(|_| *rng.choice(&universe).unwrap())
                .collect();
            let expected: Vec<f32> = keys
                .iter()
                .flat_map(|&key| model.get(&key).cloned().unwrap_or_else(|| initial(key)))
                .collect();
            assert_eq!(pull(&table, &keys), expected);
            assert_eq!(
                table.len().unwrap(),
                model.len() as u64,
                "a pull never inserts"
            );
        }
    }
}

fn a_conflicting_definition_shows_both_and_a_dropped_table_is_gone(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let (first, second) = (cluster.client(), cluster.client());
    let table = first.sparse_table("items", 4, &plain_sgd()).unwrap();
    table.push(&[1], &[1.0; 4]).unwrap();
    let opened = second.sparse_table("items", 4, &plain_sgd()).unwrap();
    assert_eq!(pull(&opened, &[1]), [-1.0; 4]);
    assert_eq!(second.open_table("items").unwrap().spec(), table.spec());
    assert_eq!(second.list_tables().unwrap(), [table.spec().clone()]);

    let error = second.sparse_table("items", 8, &plain_sgd()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Conflict);
    assert!(
        error.to_string().contains("dim 4") && error.to_string().contains("dim 8"),
        "{error}"
    );

    first.drop_table("items").unwrap();
    assert_eq!(
        first.drop_table("items").unwrap_err().kind(),
        ErrorKind::NotFound
    );
    assert_eq!(
        second.open_table("items").unwrap_err().kind(),
        ErrorKind::NotFound
    );
    // Its name and memory go to another table, which old handles must not reach.
    first
        .sparse_table("items", 4, &plain_sgd())
        .unwrap()
        .push(&[1], &[5.0; 4])
        .unwrap();
    assert_eq!(
        opened.pull(&[1], &mut [0.0; 4]).unwrap_err().kind(),
        ErrorKind::NotFound
    );
    assert_eq!(
        opened.push(&[1], &[0.0; 4]).unwrap_err().kind(),
        ErrorKind::NotFound
    );
    assert_eq!(pull(&second.open_table("items").unwrap(), &[1]), [-5.0; 4]);
}

fn bad_writes_are_refused_before_any_server_gets_a_part(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let client = cluster.client();
    let table = client.sparse_table("t", 2, &plain_sgd()).unwrap();
    let keys: Vec<u64> = (10..30).collect();
    let requests = client.stats().requests;
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let mut values = vec![1.0; 40];
        values[15] = bad;
        for error in [
            table.push(&keys, &values).unwrap_err(),
            table.assign(&keys, &values).unwrap_err(),
        ] {
            assert_eq!(
                (error.kind(), error.keys()),
                (ErrorKind::NotFinite, &[17][..])
            );
        }
    }
    assert_eq!(
        table.push(&[3, 3], &[f32::MAX; 4]).unwrap_err().keys(),
        [3],
        "the sum overflows"
    );
    assert_eq!(
        table.push(&keys, &[1.0; 39]).unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
    assert_eq!(
        table.pull(&keys, &mut [0.0; 41]).unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
    assert_eq!(
        client
            .sparse_table("u", 0, &plain_sgd())
            .unwrap_err()
            .kind(),
        ErrorKind::InvalidArgument
    );
    assert_eq!(
        client
            .sparse_table("u", 1 << 20, &plain_sgd())
            .unwrap_err()
            .kind(),
        ErrorKind::LimitExceeded
    );
    assert_eq!(client.stats().requests, requests);
    assert!(table.is_empty().unwrap());
}

fn clients_that_create_and_push_at_once_share_one_table(transport: &str) {
    let cluster = Cluster::for_workers(transport, 3, 4);
    let keys: Vec<u64> = (0..30).collect();
    cluster.run_workers(4, |client, _| {
        for name in 0..scaled(transport, 200) {
            let table = client
                .sparse_table(&name.to_string(), 1, &plain_sgd())
                .unwrap();
            table.push(&keys, &[1.0; 30]).unwrap();
            client.barrier().unwrap();
            assert_eq!(pull(&table, &keys), [-4.0; 30]);
        }
    });
}

fn several_tables_go_in_one_request(transport: &str) {
    let cluster = Cluster::start(transport, 1);
    let client = Client::connect(&cluster.config().mapped_reads(false)).unwrap();
    let a = client.sparse_table("a", 1, &plain_sgd()).unwrap();
    let b = client.bounded_table("b", 10, 3, &plain_sgd()).unwrap();
    let before = client.stats().requests;
    client
        .push_many(&[
            Push::new(&a, &[5], &[1.0]),
            Push::new(&b, &[9], &[2.0, 3.0, 4.0]),
        ])
        .unwrap();
    let (mut rows_a, mut rows_b) = ([9.0; 3], [9.0; 3]);
    client
        .pull_many(
            &[Pull::new(&a, &[5, 6, 5]), Pull::new(&b, &[9])],
            &mut [&mut rows_a, &mut rows_b],
        )
        .unwrap();
    assert_eq!((rows_a, rows_b), ([-1.0, 0.0, -1.0], [-2.0, -3.0, -4.0]));
    assert_eq!(client.stats().requests - before, 2);

    let before = client.stats().request_bytes;
    pull(&a, &[7; 1000]);
    a.push(&[7; 1000], &[1.0; 1000]).unwrap();
    assert_eq!(
        client.stats().request_bytes - before,
        48 + 56,
        "a repeated key is sent once"
    );
}

fn requests_larger_than_a_ring_work(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let table = cluster
        .client()
        .sparse_table("t", 64, &plain_sgd())
        .unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let keys: Vec<u64> = (0..scaled(transport, 200_000))
        .map(|_| rng.u64(..))
        .collect();
    let grads = random_values(&mut rng, keys.len() * 64);
    let expected: Vec<f32> = grads.iter().map(|grad| 0.0 - grad).collect();

    // The caller makes no further call, so the progress thread has to deliver this.
    let push = table.push_async(&keys, &grads).unwrap();
    let observer = Client::connect(&cluster.config().mapped_reads(false))
        .unwrap()
        .open_table("t")
        .unwrap();
    eventually(|| observer.len().unwrap() == keys.len() as u64);
    push.wait().unwrap();
    assert!(pull(&table, &keys) == expected);
    assert!(pull(&observer, &keys) == expected);
}

fn pipelined_calls_keep_their_order_and_may_be_collected_in_any(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let table = cluster.client().sparse_table("t", 1, &plain_sgd()).unwrap();
    let keys = [1, 2, 3, 4, 1];
    let steps = scaled(transport, 5000);
    let mut pulls = vec![table.pull_async(&keys).unwrap()];
    for _ in 0..steps {
        drop(table.push_async(&keys[..4], &[-1.0; 4]).unwrap());
        drop(table.pull_async(&keys).unwrap());
        pulls.push(table.pull_async(&keys).unwrap());
    }
    assert_eq!(pull(&table, &keys), [steps as f32; 5]);
    // That pull may have been a mapped read. This is answered after all the others.
    table.stats().unwrap();
    for (step, pending) in pulls.into_iter().enumerate().rev() {
        assert!(pending.is_ready_within(Duration::ZERO).unwrap());
        let mut rows = [f32::NAN; 5];
        pending.wait(&mut rows).unwrap();
        assert_eq!(rows, [step as f32; 5]);
    }
}

fn pushes_from_threads_and_processes_give_the_exact_total(transport: &str) {
    let pushes = scaled(transport, 1000);
    let hammer = |client: &Client| {
        let table = client.sparse_table("t", 3, &plain_sgd()).unwrap();
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for done in 1..=pushes {
                        table.push(&[42], &[-1.0; 3]).unwrap();
                        assert!(
                            pull(&table, &[42])[0] >= done as f32,
                            "a pull sees the thread's own pushes"
                        );
                    }
                });
            }
        });
        table
    };
    if let Some((_, config)) = child_role() {
        hammer(&Client::connect(&config).unwrap());
        return;
    }
    let cluster = Cluster::start(transport, 2);
    let children = [cluster.spawn_child("pusher"), cluster.spawn_child("pusher")];
    let table = hammer(&cluster.client());
    children
        .into_iter()
        .for_each(|child| child.expect_success());
    assert_eq!(pull(&table, &[42]), [9.0 * pushes as f32; 3]);
}

fn a_reader_process_sees_no_torn_row_wrong_row_or_false_miss(transport: &str) {
    const DIM: usize = 24;
    const STOP: u64 = u64::MAX;
    // Keys below 100 always have a row, and those from 100 to 200 come and go.
    let keys: Vec<u64> = (0..200).collect();
    let options = plain_sgd().init(Init::constant(-1.0));
    if let Some((_, config)) = child_role() {
        let client = Client::connect(&config).unwrap();
        let table = client.open_table("t").unwrap();
        println!("reading");
        while pull(&table, &[STOP])[0] < 0.0 {
            for (&key, row) in keys.iter().zip(pull(&table, &keys).chunks(DIM)) {
                assert!(
                    row.iter().all(|value| *value == row[0]),
                    "key {key} is torn: {row:?}"
                );
                assert!(
                    row[0] as u64 % 1000 == key && row[0] >= 0.0 || key >= 100 && row[0] == -1.0,
                    "key {key} read {}",
                    row[0]
                );
            }
        }
        assert_eq!(client.stats().mapped_reads > 0, transport == "shm");
        return;
    }
    let cluster = Cluster::start(transport, 1);
    let table = cluster.client().sparse_table("t", DIM, &options).unwrap();
    let rows = |keys: &[u64], round: u64| -> Vec<f32> {
        keys.iter()
            .flat_map(|key| [(round * 1000 + key % 1000) as f32; DIM])
            .collect()
    };
    table.assign(&keys, &rows(&keys, 0)).unwrap();
    let mut reader = cluster.spawn_child("reader");
    reader.expect_line("reading");
    for round in 1..=scaled(transport, 500) as u64 {
        table.remove(&keys[100..]).unwrap();
        let fresh: Vec<u64> = (0..400).map(|i| round * 1000 + 500 + i).collect();
        table.assign(&fresh, &rows(&fresh, round)).unwrap();
        table.assign(&keys, &rows(&keys, round)).unwrap();
    }
    table.assign(&[STOP], &[1.0; DIM]).unwrap();
    reader.expect_success();
}
