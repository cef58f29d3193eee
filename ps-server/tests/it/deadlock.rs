//! One worker at a barrier, and another in a round.

use std::time::Duration;

use sparsewire::{Client, ErrorKind};

use crate::rounds::{summing, tables};
use crate::support::{Cluster, assert_error, pull};

on_every_transport!(
    uneven_batches_fail_both_workers_and_finish_rounds_mends_it,
    a_worker_that_is_not_blocked_is_in_no_deadlock,
);

/// Well past the time in which a deadlock is reported.
const LONG: Duration = Duration::from_millis(1500);

fn uneven_batches_fail_both_workers_and_finish_rounds_mends_it(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    let [(short, _), (long, table)] = tables(&cluster, &summing());
    // It waits for the round's result, and then for room to push.
    for wait in [&(|| table.flush()) as &dyn Fn() -> _, &|| {
        table.push(&[1], &[100.0])
    }] {
        table.push(&[1], &[1.0]).unwrap();
        std::thread::scope(|scope| {
            let barrier = scope.spawn(|| short.barrier());
            for error in [wait().unwrap_err(), barrier.join().unwrap().unwrap_err()] {
                assert_eq!(error.ranks(), [0]);
                assert_error(
                    error,
                    ErrorKind::Deadlock,
                    &["finish_rounds()", "rank 1", "\"t\""],
                );
            }
        });
    }
    short.finish_rounds().unwrap();
    assert_eq!(pull(&table, &[1]), [-2.0]);
    std::thread::scope(|scope| {
        scope.spawn(|| short.barrier().unwrap());
        long.barrier().unwrap();
    });
}

fn a_worker_that_is_not_blocked_is_in_no_deadlock(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    let impatient = cluster.config().rank(0).round_timeout(2 * LONG);
    let (a, b) = (Client::connect(&impatient).unwrap(), cluster.worker(1));
    let [first, second] = [&a, &b].map(|it| it.sparse_table("t", 1, &summing()).unwrap());

    // A pull in flight does not keep its worker from the barrier.
    second.push(&[1], &[1.0]).unwrap();
    let (pending, mut row) = (second.pull_async(&[1]).unwrap(), [0.0]);
    std::thread::scope(|scope| {
        scope.spawn(|| a.barrier().unwrap());
        assert!(!pending.is_ready_within(LONG).unwrap());
        b.barrier().unwrap();
    });

    // A worker that has given the barrier up may yet push.
    assert_eq!(a.barrier().unwrap_err().kind(), ErrorKind::TimedOut);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(LONG);
            first.push(&[1], &[2.0]).unwrap();
        });
        pending.wait(&mut row).unwrap();
    });
    assert_eq!(row, [-3.0]);
}
