//! Several server threads on one table.

use std::collections::HashSet;
use std::sync::mpsc;
use std::thread;

use sparsewire_store::{ReadError, Reservation, Rounding};

use crate::support::*;

#[test]
fn concurrent_increments_give_the_exact_total() {
    const THREADS: u64 = 4;
    const ROUNDS: u64 = 400;
    let pool = pool();
    for rows in [sparse(&pool, 8, 8), array(&pool, 8, 8, 100 * ROUNDS + 1)] {
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    let mut reservation = Reservation::default();
                    // All threads add the same new keys, which split pages under the hot key 0.
                    for round in 0..ROUNDS {
                        let keys: Vec<u64> = (1..=100).flat_map(|i| [0, round * 100 + i]).collect();
                        increment(&rows, &keys, &mut reservation);
                    }
                });
            }
        });
        assert_eq!(rows.len(), 100 * ROUNDS + 1);
        rows.for_each_mut(0, |key, row| {
            let total = if key == 0 {
                THREADS * ROUNDS * 100
            } else {
                THREADS
            };
            assert_eq!(u64::from(row.counters.pushes), total, "key {key}");
            assert!(
                row.weights
                    .iter()
                    .chain(&*row.state)
                    .all(|&value| value == total as f32)
            );
            Rounding::NEAREST
        });
    }
}

#[test]
fn every_insertion_is_removed_or_kept_while_threads_do_both() {
    let pool = pool();
    let rows = &sparse(&pool, 4, 0);
    let churn = |seed| {
        let (mut random, mut reservation, mut net) =
            (fastrand::Rng::with_seed(seed), Reservation::default(), 0);
        for _ in 0..1500 {
            let mut batch = || (0..64).map(|_| random.u64(..6000)).collect::<Vec<_>>();
            let keys = batch();
            rows.reserve(&keys, &mut reservation).unwrap();
            net -= rows.remove(&batch()) as i64;
            rows.update(&keys, &mut reservation, |i, row| {
                assert!(
                    row.is_new || row.weights == [tag(keys[i]); 4],
                    "two keys share a row"
                );
                row.weights.fill(tag(keys[i]));
                net += i64::from(row.is_new);
            });
        }
        net
    };
    let net: i64 = thread::scope(|scope| {
        let threads = [1, 2, 3].map(|seed| scope.spawn(move || churn(seed)));
        threads.map(|thread| thread.join().unwrap()).iter().sum()
    });
    assert_eq!(rows.len(), net as u64);
    assert_eq!(
        (0..6000).filter(|&key| rows.contains(key).unwrap()).count(),
        net as usize
    );
}

#[test]
fn a_scan_sees_each_row_once_and_whole_while_the_index_splits() {
    let pool = pool();
    let (rows, old) = (sparse(&pool, 8, 8), range(0..5000));
    increment(&rows, &old, &mut Reservation::default());
    let (rows, old) = (&rows, &old);
    thread::scope(|scope| {
        // Each step of the scan lets the writer add a batch, and runs beside it.
        let (step, steps) = mpsc::sync_channel(0);
        scope.spawn(move || {
            let mut reservation = Reservation::default();
            for (round, ()) in (5..).zip(steps) {
                increment(
                    rows,
                    &range(round * 1000..(round + 1) * 1000),
                    &mut reservation,
                );
                increment(rows, old, &mut reservation);
            }
        });
        let (mut seen, mut cursor) = (HashSet::new(), Some(0));
        while let Some(from) = cursor {
            step.send(()).unwrap();
            cursor = rows
                .scan(from, 300, |key, row| {
                    let pushes = row.counters.pushes as f32;
                    assert!(
                        row.weights
                            .iter()
                            .chain(row.state)
                            .all(|&value| value == pushes)
                    );
                    assert!(seen.insert(key), "key {key} came twice");
                })
                .unwrap();
        }
        assert!(old.iter().all(|key| seen.contains(key)));
    });
    assert!(
        rows.len() > 40_000,
        "the index should have split many times"
    );
}

#[test]
fn a_locked_row_is_busy_for_a_client_and_awaited_by_the_server() {
    let pool = pool();
    for rows in [sparse(&pool, 2, 0), array(&pool, 2, 0, 2)] {
        let (view, mut reservation) = (view_of(&pool), Reservation::default());
        rows.reserve(&[1], &mut reservation).unwrap();
        thread::scope(|scope| {
            let mut server_read = None;
            rows.update(&[1], &mut reservation, |_, row| {
                row.weights[0] = 5.0;
                server_read = Some(scope.spawn(|| read(&rows, &[1])));
                for _ in 0..50 {
                    assert_eq!(read_mapped(&view, &rows, &[1]), Err(ReadError::Busy));
                }
                row.weights[1] = 5.0;
            });
            assert_eq!(server_read.unwrap().join().unwrap(), [5.0]);
        });
    }
}

#[test]
fn a_read_is_right_or_stale_while_other_tables_take_its_memory() {
    let pool = pool();
    let (view, keys) = (&view_of(&pool), &range(0..3000));
    thread::scope(|scope| {
        let (publish, tables) = mpsc::sync_channel(0);
        let (confirm, confirmed) = mpsc::sync_channel(0);
        scope.spawn(move || {
            for (address, dim) in tables {
                let (mut out, mut confirm) = (vec![0.0; keys.len() * dim], Some(&confirm));
                loop {
                    match view.read(address, dim, keys, &mut out, |_, row| row.fill(ABSENT)) {
                        Ok(()) => assert!(
                            values(&out, dim)
                                .into_iter()
                                .eq(keys.iter().map(|&k| tag(k)))
                        ),
                        Err(error) => break assert_eq!(error, ReadError::Stale),
                    }
                    confirm.take().inspect(|confirm| confirm.send(()).unwrap());
                }
            }
        });
        for round in 0..100 {
            let dim = 1 + round % 9;
            let rows = if round % 2 == 0 {
                sparse(&pool, dim, 1)
            } else {
                array(&pool, dim, 0, 3000)
            };
            fill(&rows, keys).unwrap();
            publish.send((rows.address(), dim)).unwrap();
            confirmed.recv().unwrap();
        }
    });
}
