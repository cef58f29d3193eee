//! Synchronous tables.

use std::time::Duration;

use sparsewire::{
    Bags, Client, ErrorKind, Init, Mode, Optimizer, Pooling, Reduce, Schedule, Table, TableOptions,
};

use crate::dense::value;
use crate::sparse::plain_sgd;
use crate::support::{Cluster, child_role, pull, random_values, scaled};

on_every_transport!(
    a_round_takes_one_push_from_each_worker,
    a_pull_sees_its_own_round_and_nothing_of_the_next,
    threads_of_one_worker_never_see_part_of_a_round,
    results_have_the_same_bits_however_they_are_reached,
    tables_pushed_in_opposite_orders_do_not_deadlock,
    a_worker_with_fewer_batches_holds_no_one_up,
    a_round_or_barrier_past_its_deadline_names_the_missing_ranks,
    a_dead_worker_fails_the_waiters_by_name,
    a_refusal_fails_the_table_everywhere_until_it_is_cleared,
    a_pull_in_flight_is_answered_before_its_worker_finishes_rounds,
    a_reconnected_worker_waits_for_the_rounds_it_pushed_before,
    staged_pushes_count_against_the_memory_limit,
);

pub fn summing() -> TableOptions {
    plain_sgd().mode(Mode::Sync).reduce(Reduce::Sum)
}

pub fn tables<const N: usize>(cluster: &Cluster, options: &TableOptions) -> [(Client, Table); N] {
    std::array::from_fn(|rank| {
        let client = cluster.worker(rank as u32);
        let table = client.sparse_table("t", 1, options).unwrap();
        (client, table)
    })
}

fn a_round_takes_one_push_from_each_worker(transport: &str) {
    let cluster = Cluster::for_workers(transport, 3, 3);
    let [(_, a), (_, b)] = tables(&cluster, &summing().reduce(Reduce::Mean));
    let observer = cluster.client().open_table("t").unwrap();
    a.push(&[1], &[3.0]).unwrap();
    assert!(a.is_ready_for_push().unwrap() && !a.is_ready_for_pull().unwrap());
    a.push(&[1], &[30.0]).unwrap();
    assert!(!a.is_ready_for_push().unwrap());
    b.push(&[1, 2], &[6.0, 9.0]).unwrap();
    assert_eq!(
        pull(&observer, &[1, 2]),
        [0.0, 0.0],
        "the round waits for a worker that has not joined"
    );
    assert!(
        a.stats()
            .unwrap()
            .iter()
            .all(|share| share.waiting_for == [2])
    );

    // A parked pull holds up nothing else on its connection.
    let parked = b.pull_async(&[1, 2]).unwrap();
    assert!(b.is_empty().unwrap() && !parked.is_ready_within(Duration::from_millis(20)).unwrap());

    let c = cluster.worker(2).open_table("t").unwrap();
    c.push(&[], &[]).unwrap();
    let mut rows = [0.0; 2];
    parked.wait(&mut rows).unwrap();
    assert_eq!(rows, [-3.0, -3.0]);
    assert_eq!(pull(&c, &[1, 2]), [-3.0, -3.0]);
    assert!(
        a.is_ready_for_push().unwrap()
            && !a.is_ready_for_pull().unwrap()
            && b.is_ready_for_pull().unwrap()
    );

    b.push(&[], &[]).unwrap();
    c.push(&[], &[]).unwrap();
    assert_eq!(pull(&a, &[1, 2]), [-13.0, -3.0]);
    assert_eq!(
        observer.push(&[1], &[1.0]).unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
    assert_eq!(pull(&a, &[1]), [-13.0]);
}

fn a_pull_sees_its_own_round_and_nothing_of_the_next(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 3);
    let keys: Vec<u64> = (0..500).collect();
    cluster.run_workers(3, |client, rank| {
        let table = client.sparse_table("t", 4, &summing()).unwrap();
        let mut prefetched = None;
        for round in 1..=scaled(transport, 300) {
            table.push(&keys, &[-1.0; 2000]).unwrap();
            // Rank 1 collects each pull after its next push, and rank 2 runs ahead without pulling.
            if rank == 0 || round % 7 == 0 {
                assert_eq!(pull(&table, &keys), [3.0 * round as f32; 2000]);
            }
            if let Some(pending) = (rank == 1)
                .then(|| prefetched.replace(table.pull_async(&keys).unwrap()))
                .flatten()
            {
                let mut rows = [0.0; 2000];
                pending.wait(&mut rows).unwrap();
                assert_eq!(rows, [3.0 * (round - 1) as f32; 2000]);
            }
        }
    });
}

fn threads_of_one_worker_never_see_part_of_a_round(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 1);
    let [(_, table)] = tables(&cluster, &summing());
    let (keys, rounds) = ((0..2000).collect::<Vec<u64>>(), scaled(transport, 200));
    std::thread::scope(|scope| {
        let pushers = [(); 2].map(|()| {
            scope.spawn(|| (0..rounds).for_each(|_| table.push(&keys, &[-1.0; 2000]).unwrap()))
        });
        while !pushers.iter().all(|pusher| pusher.is_finished()) {
            let rows = pull(&table, &keys);
            assert!(rows.iter().all(|row| *row == rows[0]));
        }
    });
    assert_eq!(pull(&table, &[0]), [2.0 * rounds as f32]);
}

/// Trains three workers that arrive in an order that depends on `jitter`.
fn train(transport: &str, servers: usize, jitter: u64) -> Vec<u32> {
    let cluster = Cluster::for_workers(transport, servers, 3);
    let options = |optimizer| {
        TableOptions::new(optimizer)
            .init(Init::normal(0.0, 0.1, 1))
            .mode(Mode::Sync)
            .scheduled(true)
    };
    let results = cluster.run_workers(3, |client, rank| {
        let sparse = client
            .sparse_table("sparse", 11, &options(Optimizer::adam(0.01)))
            .unwrap();
        let bounded = client
            .bounded_table("bounded", 60, 11, &options(Optimizer::adagrad(0.1)))
            .unwrap();
        let dense = client
            .dense_tensor(
                "dense",
                &[100_001],
                &options(Optimizer::sgd(0.1).momentum(0.9)),
            )
            .unwrap();
        client.set_schedule(&Schedule::exponential(0.9)).unwrap();
        client.barrier().unwrap();
        let (mut data, mut delays) = (
            fastrand::Rng::with_seed(rank.into()),
            fastrand::Rng::with_seed(jitter * 3 + u64::from(rank)),
        );
        let mut seen = Vec::new();
        for _ in 0..8 + rank {
            std::thread::sleep(Duration::from_micros(delays.u64(0..3000)));
            // Few keys, so that some servers get none.
            let keys: Vec<u64> = (0..data.usize(2..12)).map(|_| data.u64(0..60)).collect();
            let (bags, mut pooled) = (Bags::new(&[0, 2], Pooling::Mean), [0.0; 22]);
            sparse.lookup(&keys, bags, &mut pooled).unwrap();
            sparse.push_pooled(&keys, bags, &pooled).unwrap();
            bounded
                .push(&keys, &random_values(&mut data, keys.len() * 11))
                .unwrap();
            dense.push(&random_values(&mut data, dense.size())).unwrap();
            client.advance_step(1).unwrap();
            seen.extend(pooled);
        }
        client.finish_rounds().unwrap();
        client.barrier().unwrap();
        let all: Vec<u64> = (0..60).collect();
        [
            seen,
            pull(&sparse, &all),
            pull(&bounded, &all),
            value(&dense),
        ]
        .concat()
    });
    results.concat().into_iter().map(f32::to_bits).collect()
}

fn results_have_the_same_bits_however_they_are_reached(transport: &str) {
    let reference = train("tcp", 1, 0);
    assert!(train(transport, 1, 1) == reference);
    assert!(train(transport, 3, 2) == reference);
}

fn tables_pushed_in_opposite_orders_do_not_deadlock(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    cluster.run_workers(2, |client, rank| {
        let mut tensors = ["a", "b"].map(|name| {
            client
                .dense_tensor(name, &[scaled(transport, 2_000_000)], &summing())
                .unwrap()
        });
        tensors.rotate_left(rank as usize);
        let grad = vec![-1.0; tensors[0].size()];
        for round in 1..=3 {
            // The first tensor's parked pull must not keep the second's push from going out.
            let pulls = tensors.each_ref().map(|tensor| {
                tensor
                    .push(&grad)
                    .and_then(|()| tensor.pull_async())
                    .unwrap()
            });
            for pull in pulls {
                let mut out = vec![0.0; grad.len()];
                pull.wait(&mut out).unwrap();
                assert!(out.iter().all(|value| *value == 2.0 * round as f32));
            }
        }
    });
}

fn a_worker_with_fewer_batches_holds_no_one_up(transport: &str) {
    for leaves in [true, false] {
        let cluster = Cluster::for_workers(transport, 2, 3);
        cluster.run_workers(3, |client, rank| {
            let table = client
                .sparse_table("t", 1, &summing().reduce(Reduce::Mean))
                .unwrap();
            for _ in 0..[100, 100, 97][rank as usize] {
                pull(&table, &[1]);
                table.push(&[1], &[-6.0]).unwrap();
            }
            if leaves && rank == 2 {
                return client.close().unwrap();
            }
            client.finish_rounds().unwrap();
            assert_eq!(
                table.push(&[1], &[1.0]).unwrap_err().kind(),
                ErrorKind::InvalidArgument
            );
            client.barrier().unwrap();
            assert_eq!(
                pull(&table, &[1]),
                [600.0],
                "a mean divides by the round's contributors"
            );
            table
                .push(&[1], &[if rank == 0 { -6.0 } else { 0.0 }])
                .unwrap();
            assert_eq!(
                pull(&table, &[1]),
                [if leaves { 603.0 } else { 602.0 }],
                "the barrier brings workers back"
            );
        });
    }
}

fn a_round_or_barrier_past_its_deadline_names_the_missing_ranks(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 3);
    let client = Client::connect(
        &cluster
            .config()
            .rank(1)
            .round_timeout(Duration::from_millis(300)),
    )
    .unwrap();
    let table = client.sparse_table("t", 1, &summing()).unwrap();
    table.push(&[1], &[1.0]).unwrap();
    for error in [
        table.pull(&[1], &mut [0.0]).unwrap_err(),
        client.barrier().unwrap_err(),
    ] {
        assert_eq!(
            (error.kind(), error.ranks()),
            (ErrorKind::TimedOut, &[0, 2][..])
        );
        assert!(error.to_string().contains("ranks 0, 2"), "{error}");
    }
    // The push is still staged, and the round completes when the others come.
    let late = [0, 2].map(|rank| cluster.worker(rank).open_table("t").unwrap());
    late.iter()
        .for_each(|table| table.push(&[1], &[1.0]).unwrap());
    assert_eq!(pull(&table, &[1]), [-3.0]);
}

fn a_dead_worker_fails_the_waiters_by_name(transport: &str) {
    if let Some((_, config)) = child_role() {
        let _client = Client::connect(&config.rank(2)).unwrap();
        println!("joined");
        loop {
            std::thread::park();
        }
    }
    let cluster = Cluster::for_workers(transport, 2, 3);
    let [(_, a), (at_barrier, _)] = tables(&cluster, &summing());
    let mut victim = cluster.spawn_child("victim");
    victim.expect_line("joined");
    a.push(&[1], &[1.0]).unwrap();
    let waiting = a.pull_async(&[1]).unwrap();
    victim.kill();
    for error in [
        at_barrier.barrier().unwrap_err(),
        waiting.wait(&mut [0.0]).unwrap_err(),
        a.push(&[], &[]).unwrap_err(),
    ] {
        assert_eq!(
            (error.kind(), error.ranks()),
            (ErrorKind::WorkerDied, &[2][..]),
            "{error}"
        );
        assert!(error.to_string().contains("rank 2 died"), "{error}");
    }
}

fn a_refusal_fails_the_table_everywhere_until_it_is_cleared(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    let [(_, a), (_, b)] = tables(&cluster, &summing());
    let (keys, observer) = (
        (0..20).collect::<Vec<u64>>(),
        cluster.client().open_table("t").unwrap(),
    );
    pull(&observer, &keys);
    // Each push is finite, but on one server their sum is not.
    a.push(&[1], &[f32::MAX]).unwrap();
    let error = b.push(&[1], &[f32::MAX]).unwrap_err();
    assert_eq!(
        (error.kind(), error.keys()),
        (ErrorKind::RoundFailed, &[1][..]),
        "{error}"
    );
    assert!(
        b.stats()
            .unwrap()
            .iter()
            .all(|share| share.failure.is_some())
    );
    for key in &keys {
        assert_eq!(
            observer.pull(&[*key], &mut [0.0]).unwrap_err().kind(),
            ErrorKind::RoundFailed
        );
    }
    assert_eq!(a.flush().unwrap_err().kind(), ErrorKind::RoundFailed);

    a.clear().unwrap();
    a.push(&keys, &[1.0; 20])
        .and(b.push(&keys, &[1.0; 20]))
        .unwrap();
    assert_eq!(pull(&a, &keys), [-2.0; 20]);
    assert_eq!(pull(&observer, &keys), [-2.0; 20]);
}

fn a_pull_in_flight_is_answered_before_its_worker_finishes_rounds(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    let [(short, a), (_, b)] = tables(&cluster, &summing());
    a.push(&[1], &[1.0]).unwrap();
    let pending = a.pull_async(&[1]).unwrap();
    std::thread::scope(|scope| {
        let finishing = scope.spawn(|| short.finish_rounds().unwrap());
        std::thread::sleep(Duration::from_millis(200));
        assert!(!finishing.is_finished());
        (0..3).for_each(|_| b.push(&[1], &[1.0]).unwrap());
    });
    let mut row = [0.0];
    pending.wait(&mut row).unwrap();
    assert_eq!((row, pull(&b, &[1])), ([-2.0], vec![-4.0]));
}

fn a_reconnected_worker_waits_for_the_rounds_it_pushed_before(transport: &str) {
    let cluster = Cluster::for_workers(transport, 1, 2);
    let [(client, a), (_, b)] = tables(&cluster, &summing());
    a.push(&[1], &[1.0]).unwrap();
    let a = client.reconnect().unwrap().open_table("t").unwrap();
    let (pending, mut row) = (a.pull_async(&[1]).unwrap(), [0.0]);
    b.push(&[1], &[1.0]).unwrap();
    pending.wait(&mut row).unwrap();
    assert_eq!(row, [-2.0]);
}

fn staged_pushes_count_against_the_memory_limit(transport: &str) {
    let cluster = Cluster::with_args(transport, 1, &["--workers", "2", "--memory-limit", "8MiB"]);
    let table = cluster
        .worker(0)
        .sparse_table("t", 1024, &summing())
        .unwrap();
    let keys: Vec<u64> = (0..2500).collect();
    let error = table.push(&keys, &vec![1.0; 2500 * 1024]).unwrap_err();
    assert!(
        error.kind() == ErrorKind::RoundFailed && error.to_string().contains("memory limit"),
        "{error}"
    );
}
