//! `max_rows` and `ttl`.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use sparsewire::{Evict, Mode, Optimizer, Table, TableOptions, TableStats};

use super::contents;
use crate::sparse::plain_sgd;
use crate::support::{Cluster, eventually, pull, scaled};

on_every_transport!(a_stream_of_new_keys_takes_flat_memory_and_keeps_the_push_in_hand);

fn push(table: &Table, keys: &[u64]) {
    table
        .push(keys, &vec![-1.0; keys.len() * table.dim()])
        .unwrap();
}

fn keys_of(table: &Table) -> Vec<u64> {
    contents(table).into_keys().collect()
}

fn sum(table: &Table, number: fn(&TableStats) -> u64) -> u64 {
    table.stats().unwrap().iter().map(number).sum()
}

fn a_stream_of_new_keys_takes_flat_memory_and_keeps_the_push_in_hand(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 1);
    let (client, pushes) = (cluster.worker(0), scaled(transport, 400).max(40) as u64);
    for (name, mode) in [("async", Mode::Async), ("sync", Mode::Sync)] {
        let options = plain_sgd().mode(mode).max_rows(10_001, Evict::Lru);
        let (table, mut bytes) = (client.sparse_table(name, 4, &options).unwrap(), Vec::new());
        for first in (0..pushes).map(|it| it * 1000) {
            let keys = Vec::from_iter(first..first + 1000);
            push(&table, &keys);
            assert!(pull(&table, &keys) == [1.0; 4000]);
            assert!(((first + 1000).min(9500)..=10_001).contains(&table.len().unwrap()));
            bytes.push(sum(&table, |it| it.bytes));
        }
        assert!(bytes[bytes.len() - 1] <= bytes[30] * 5 / 4, "{bytes:?}");
        assert_eq!(
            sum(&table, |it| it.evictions),
            pushes * 1000 - table.len().unwrap()
        );
        // One push may have more rows than the limit.
        let many = Vec::from_iter(0..20_000);
        push(&table, &many);
        assert_eq!(pull(&table, &[0]), [1.0; 4]);
        assert_eq!(keys_of(&table), many);
    }
}

#[test]
fn a_small_table_evicts_exactly_and_an_evicted_key_starts_afresh() {
    let cluster = Cluster::start("shm", 1);
    let client = cluster.client();
    for (evict, kept) in [(Evict::Lru, [3, 4, 5]), (Evict::Lfu, [1, 2, 5])] {
        let options = TableOptions::new(Optimizer::adagrad(1.0)).max_rows(3, evict);
        let table = client
            .sparse_table(&format!("{evict:?}"), 1, &options)
            .unwrap();
        [1, 1, 1, 2, 2, 3, 4]
            .iter()
            .for_each(|&key| push(&table, &[key]));
        table.assign(&[5], &[9.0]).unwrap();
        assert_eq!(keys_of(&table), kept);
        let gone = if evict == Evict::Lru { 1 } else { 3 };
        assert_eq!(pull(&table, &[gone]), [0.0]);
        push(&table, &[gone, 100]);
        let rows = contents(&table);
        assert_eq!(rows[&gone], rows[&100]);
    }
}

#[test]
fn the_hit_rate_on_zipf_keys_is_within_two_points_of_exact_lru() {
    const LIMIT: usize = 40_000;
    let cluster = Cluster::start("shm", 1);
    let options = plain_sgd().max_rows(LIMIT as u64, Evict::Lru);
    let (table, mut rng) = (
        cluster.client().sparse_table("t", 1, &options).unwrap(),
        fastrand::Rng::with_seed(1),
    );
    let (mut last_use, mut by_age, mut hits, mut exact_hits) =
        (HashMap::new(), BTreeMap::new(), 0, 0);
    for batch in 0..1000 {
        let keys = Vec::from_iter((0..1000).map(|_| 1e6f64.powf(rng.f64()) as u64));
        hits += pull(&table, &keys).iter().filter(|&&it| it > 0.0).count();
        exact_hits += keys
            .iter()
            .filter(|key| last_use.contains_key(*key))
            .count();
        push(&table, &keys);
        for (at, &key) in (batch * 1000..).zip(&keys) {
            last_use
                .insert(key, at)
                .map(|before| by_age.remove(&before));
            by_age.insert(at, key);
        }
        while by_age.len() > LIMIT {
            last_use.remove(&by_age.pop_first().unwrap().1);
        }
    }
    assert!(sum(&table, |it| it.evictions) > 100_000);
    assert!(
        hits + 20_000 >= exact_hits,
        "{hits} and {exact_hits} of a million"
    );
}

#[test]
fn keys_that_await_admission_are_bounded_and_other_tables_lose_nothing() {
    let cluster = Cluster::start("shm", 2);
    let (client, options) = (cluster.client(), plain_sgd().admit_at(2));
    let plain = client.sparse_table("plain", 1, &options).unwrap();
    let limited = client
        .sparse_table("limited", 1, &options.max_rows(500, Evict::Lru))
        .unwrap();
    for keys in Vec::from_iter(1..=5000).chunks(100) {
        for table in [&plain, &limited] {
            push(table, &[keys, &[0]].concat());
        }
    }
    assert_eq!(sum(&plain, |it| it.candidates), 5000);
    assert!(sum(&limited, |it| it.candidates) <= 500);
    assert_eq!(pull(&limited, &[0]), [49.0]);
}

#[test]
fn rows_expire_by_themselves_unless_they_are_written() {
    let (cluster, ttl) = (Cluster::start("shm", 2), Duration::from_secs(2));
    let table = cluster
        .client()
        .sparse_table("t", 1, &plain_sgd().ttl(ttl))
        .unwrap();
    let (start, mut pushes) = (Instant::now(), 1.0);
    push(&table, &Vec::from_iter(0..5000));
    eventually(|| {
        push(&table, &[7]);
        pushes += 1.0;
        let len = table.len().unwrap();
        assert!(len == 5000 || start.elapsed() >= ttl - Duration::from_millis(10));
        len == 1
    });
    assert_eq!(
        (pull(&table, &[7, 8]), sum(&table, |it| it.evictions)),
        (vec![pushes, 0.0], 4999)
    );
    eventually(|| table.is_empty().unwrap());
}

#[test]
fn loaded_rows_are_as_old_as_they_were_when_they_were_saved() {
    let directory = tempfile::tempdir().unwrap();
    let cluster = Cluster::with_args(
        "shm",
        1,
        &["--checkpoint-dir", directory.path().to_str().unwrap()],
    );
    let (client, options) = (
        cluster.client(),
        plain_sgd()
            .max_rows(4, Evict::Lru)
            .ttl(Duration::from_secs(3)),
    );
    let table = client.sparse_table("t", 1, &options).unwrap();
    [4, 2, 3, 1].iter().for_each(|&key| push(&table, &[key]));
    client.save("c").unwrap();
    eventually(|| table.is_empty().unwrap());
    client.load("c").unwrap();
    push(&table, &[8, 9]);
    std::thread::sleep(Duration::from_millis(500));
    assert_eq!(keys_of(&table), [1, 3, 8, 9]);
}
