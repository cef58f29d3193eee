//! A job's workers: their ranks, their barriers, and their coming and going.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use serde_json::json;
use sparsewire::{Client, ErrorKind, ServerStats, transport};

use crate::rounds::{summing, tables};
use crate::support::{Cluster, ask, eventually, pull, scaled};

on_every_transport!(
    a_leave_closes_the_round_before_it_releases_the_barrier,
    a_failed_wait_at_a_barrier_is_no_arrival,
    a_barrier_that_timed_out_is_finished_by_the_next_call,
    a_second_run_waits_for_all_its_workers,
    the_last_worker_left_reconnects_into_the_same_run,
    a_new_run_starts_on_a_server_only_after_the_old_one_has_ended_there,
    ranks_are_checked,
    barriers_release_no_one_early,
);

fn a_leave_closes_the_round_before_it_releases_the_barrier(transport: &str) {
    let cluster = Cluster::for_workers(transport, 1, 3);
    let [(finished, _), (pusher, table), (leaver, _)] = tables(&cluster, &summing());
    finished.finish_rounds().unwrap();
    table.push(&[1], &[1.0]).unwrap();
    std::thread::scope(|scope| {
        for client in [&finished, &pusher] {
            scope.spawn(|| client.barrier().unwrap());
        }
        eventually(|| leaver.server_stats().unwrap()[0].barrier_waiting_for == [2]);
        leaver.close().unwrap();
    });
    assert!(table.is_ready_for_pull().unwrap());
    assert_eq!(pull(&table, &[1]), [-1.0]);
}

fn a_failed_wait_at_a_barrier_is_no_arrival(transport: &str) {
    let cluster = Cluster::for_workers(transport, 1, 2);
    let survivor = cluster.worker(0);
    cluster.worker(1).abort();
    assert_eq!(
        survivor.barrier().unwrap_err().kind(),
        ErrorKind::WorkerDied
    );
    let impatient = cluster
        .config()
        .rank(1)
        .round_timeout(Duration::from_millis(200));
    assert_eq!(
        Client::connect(&impatient)
            .unwrap()
            .barrier()
            .unwrap_err()
            .ranks(),
        [0]
    );
}

fn a_barrier_that_timed_out_is_finished_by_the_next_call(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    let config = cluster.config().round_timeout(Duration::from_millis(200));
    let early = Client::connect(&config.rank(0)).unwrap();
    assert_eq!(early.barrier().unwrap_err().ranks(), [1]);
    let late = cluster.worker(1);
    late.barrier().unwrap();
    early.barrier().unwrap();
    assert_eq!(early.barrier().unwrap_err().ranks(), [1]);
}

/// Waits until both servers have seen every connection but the observer's end.
fn await_only_connection(observer: &Client, transport: &str) {
    let connections = |server: &ServerStats| server.connections[transport];
    eventually(|| {
        let servers = observer.server_stats().unwrap();
        servers.iter().map(connections).eq([1, 1])
    });
}

fn a_second_run_waits_for_all_its_workers(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    let observer = cluster.client();
    // After a clean end, and then at once after deaths, within their grace period.
    for (run, dies) in [(1.0, false), (2.0, true), (3.0, false)] {
        let [(first, a)] = tables(&cluster, &summing());
        a.push(&[1], &[1.0]).unwrap();
        assert!(!a.is_ready_for_pull().unwrap(), "run {run} went on alone");
        let second = std::thread::scope(|scope| {
            scope.spawn(|| first.barrier().unwrap());
            eventually(|| observer.server_stats().unwrap()[0].barrier_waiting_for == [1]);
            let second = cluster.worker(1);
            second.barrier().unwrap();
            second
        });
        let b = second.open_table("t").unwrap();
        b.push(&[1], &[1.0]).unwrap();
        assert_eq!([pull(&a, &[1]), pull(&b, &[1])], [[-2.0 * run]; 2]);
        for worker in [first, second] {
            if dies {
                worker.abort()
            } else {
                worker.close().unwrap()
            }
        }
        await_only_connection(&observer, transport);
    }
}

fn the_last_worker_left_reconnects_into_the_same_run(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    let [(finished, _), (last, _)] = tables(&cluster, &summing());
    finished.close().unwrap();
    last.abort();
    let observer = cluster.client();
    await_only_connection(&observer, transport);
    let last = last.reconnect().unwrap();
    let table = last.open_table("t").unwrap();
    table.push(&[1], &[1.0]).unwrap();
    assert!(table.is_ready_for_pull().unwrap());
    last.barrier().unwrap();
}

fn a_new_run_starts_on_a_server_only_after_the_old_one_has_ended_there(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    cluster.worker(0).close().unwrap();
    let observer = cluster.client();
    // A worker that server 1 still has, and whose goodbye server 0 has had.
    let mut straggler =
        transport::connect(&cluster.addresses[1], &cluster.transport_config()).unwrap();
    let place = ask(
        &mut straggler,
        1,
        &json!({"op": "hello", "version": 2, "client": 7}),
    )["place"]
        .clone();
    ask(
        &mut straggler,
        2,
        &json!({"op": "join", "place": place, "rank": 1}),
    );
    let impatient = cluster.config().round_timeout(Duration::from_millis(200));
    assert_eq!(
        Client::connect(&impatient.rank(0)).unwrap_err().ranks(),
        [1]
    );
    ask(
        &mut straggler,
        3,
        &json!({"op": "goodbye", "withdraw": false}),
    );

    let first = cluster.worker(0);
    std::thread::scope(|scope| {
        scope.spawn(|| first.barrier().unwrap());
        let waits = |server: &ServerStats| server.barrier_waiting_for == [1];
        eventually(|| observer.server_stats().unwrap().iter().all(waits));
        cluster.worker(1).barrier().unwrap();
    });
}

fn ranks_are_checked(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    let first = cluster.worker(0);
    assert_eq!((first.rank(), first.num_workers()), (Some(0), Some(2)));
    let kind = |config| Client::connect(&config).unwrap_err().kind();
    assert_eq!(kind(cluster.config().rank(0)), ErrorKind::Conflict);
    assert_eq!(kind(cluster.config().rank(2)), ErrorKind::InvalidArgument);
    assert_eq!(
        kind(cluster.config().rank(1).workers(3)),
        ErrorKind::Conflict
    );
    assert_eq!(
        cluster.client().barrier().unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );

    let untold = Cluster::start(transport, 1);
    let error = untold
        .client()
        .sparse_table("t", 1, &summing())
        .unwrap_err();
    assert!(error.to_string().contains("--workers"), "{error}");
    Client::connect(&untold.config().rank(0).workers(1))
        .unwrap()
        .barrier()
        .unwrap();
}

fn barriers_release_no_one_early(transport: &str) {
    let barriers = scaled(transport, 100_000) as u64;
    let cluster = Cluster::for_workers(transport, 1, 3);
    let arrivals = [0, 0, 0].map(AtomicU64::new);
    cluster.run_workers(3, |client, rank| {
        let mut rng = fastrand::Rng::with_seed(rank.into());
        for generation in 1..=barriers {
            match rng.u32(0..200) {
                0 => std::thread::sleep(Duration::from_micros(rng.u64(0..300))),
                1..20 => std::thread::yield_now(),
                _ => {}
            }
            arrivals[rank as usize].store(generation, SeqCst);
            client.barrier().unwrap();
            assert!(
                arrivals
                    .iter()
                    .all(|arrived| arrived.load(SeqCst) >= generation)
            );
        }
    });
}
