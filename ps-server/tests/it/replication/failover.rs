//! Servers are killed and frozen, and no client notices.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;
use sparsewire::{
    Client, ClientConfig, Init, Mode, Optimizer, Schedule, Shrink, TableOptions, transport,
};

use super::Replicated;
use super::counting::Counting;
use crate::sparse::plain_sgd;
use crate::stage::count;
use crate::support::{Cluster, ask, eventually, pull, random_values};

with_etcd!(
    synchronous_training_has_the_same_bits_whichever_server_is_killed,
    kills_and_freezes_lose_no_push_and_repeat_none,
);

#[test]
#[ignore = "needs etcd and an RDMA device"]
fn a_failover_over_rdma_in_guest() {
    let mut cluster = Replicated::start("rdma", 2, &["--shards=2"]);
    assert_eq!(cluster.client().transports(), ["rdma"; 2]);
    Counting::during(&cluster.config(), |counting| {
        cluster.servers[0].kill();
        counting.await_progress();
        cluster.restart(0);
        cluster.await_health(2);
    });
    cluster.assert_copies_equal(2);
}

const WORKERS: u32 = 2;
const DIM: usize = 8;

/// How far rank 0 is, and the round that all stop before.
struct Rounds {
    current: AtomicU32,
    end: AtomicU32,
}

/// Uses all that a shard holds. Gradients depend on what was read, so any difference spreads.
fn train(client: &Client, rounds: &Rounds, saves: bool) -> Vec<u32> {
    let rank = client.rank().unwrap();
    let options = TableOptions::new(Optimizer::lazy_adam(0.01))
        .mode(Mode::Sync)
        .scheduled(true);
    let options = options.init(Init::normal(0.0, 0.1, 7));
    let items = client
        .sparse_table("items", DIM, &options.clone().admit_at(2))
        .unwrap();
    let dense = client.dense_tensor("dense", &[20_000], &options).unwrap();
    dense.init(&[0.5; 20_000]).unwrap();
    if rank == 0 {
        client.set_schedule(&Schedule::exponential(0.999)).unwrap();
    }
    client.barrier().unwrap();
    let (mut rng, mut values) = (fastrand::Rng::with_seed(rank.into()), vec![0.0; 20_000]);
    let mut result = Vec::new();
    for round in (0..).take_while(|&round| round < rounds.end.load(SeqCst)) {
        let keys = Vec::from_iter((0..100).map(|_| rng.u64(..2000)));
        let (rows, noise) = (
            pull(&items, &keys),
            random_values(&mut rng, keys.len() * DIM),
        );
        dense.pull(&mut values).unwrap();
        items
            .push(
                &keys,
                &Vec::from_iter(
                    rows.iter()
                        .zip(&noise)
                        .map(|(row, noise)| row + noise * values[0]),
                ),
            )
            .unwrap();
        dense
            .push(&Vec::from_iter(values.iter().map(|value| value + rows[0])))
            .unwrap();
        client.advance_step(1).unwrap();
        if round % 5 == 4 {
            items.flush().unwrap();
            client.barrier().unwrap();
            if rank == 0 {
                result.push(items.shrink(Shrink::default().idle_for(30)).unwrap() as u32);
                let lr = 0.01 + f64::from(round % 3) / 100.0;
                let optimizer = if round % 4 == 0 {
                    Optimizer::adagrad(lr)
                } else {
                    Optimizer::lazy_adam(lr)
                };
                items.set_optimizer(&optimizer).unwrap();
                if saves {
                    client.save("latest").unwrap();
                    client.load("latest").unwrap();
                }
            }
            client.barrier().unwrap();
        }
        rounds.current.fetch_max(round, SeqCst);
    }
    dense.pull(&mut values).unwrap();
    let rows = pull(&items, &Vec::from_iter(0..2000));
    result.extend(rows.iter().chain(&values).map(|value| value.to_bits()));
    client.barrier().unwrap();
    result.push(client.step().unwrap() as u32);
    result
}

fn run_job(
    config: &ClientConfig,
    rounds: &Rounds,
    saves: bool,
    meanwhile: impl FnOnce(),
) -> Vec<Vec<u32>> {
    std::thread::scope(|scope| {
        let work = |rank| {
            move || {
                train(
                    &Client::connect(&config.clone().rank(rank)).unwrap(),
                    rounds,
                    saves,
                )
            }
        };
        let workers = Vec::from_iter((0..WORKERS).map(|rank| scope.spawn(work(rank))));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(meanwhile));
        // No worker can be so far ahead yet.
        rounds
            .end
            .fetch_min(rounds.current.load(SeqCst).saturating_add(50), SeqCst);
        let results = workers.into_iter().map(|it| it.join().unwrap()).collect();
        outcome.unwrap();
        results
    })
}

fn synchronous_training_has_the_same_bits_whichever_server_is_killed(transport: &str) {
    let mut cluster = Replicated::start(transport, 3, &["--workers=2", "--shards=6"]);
    let rounds = Rounds {
        current: 0.into(),
        end: u32::MAX.into(),
    };
    let disturbed = run_job(&cluster.config(), &rounds, true, || {
        for server in 0..3 {
            let next = rounds.current.load(SeqCst) + 7;
            eventually(|| rounds.current.load(SeqCst) >= next);
            cluster.restart(server);
            cluster.await_health(3);
        }
    });
    cluster.assert_copies_equal(3);
    let alone = Cluster::for_workers(transport, 1, WORKERS);
    assert!(disturbed == run_job(&alone.config(), &rounds, false, || {}));
}

fn kills_and_freezes_lose_no_push_and_repeat_none(transport: &str) {
    let replicas = if transport == "shm" { 2 } else { 3 };
    let args = ["--shards=4", &format!("--replicas={replicas}")];
    let (mut cluster, mut rng) = (
        Replicated::start(transport, 4, &args),
        fastrand::Rng::with_seed(replicas),
    );
    let faults = count(transport, 4, 100);
    Counting::during(&cluster.config(), |counting| {
        for fault in 0..faults {
            std::thread::sleep(Duration::from_micros(rng.u64(..50_000)));
            let server = rng.usize(..4);
            if fault % 4 == 3 {
                // Some are back before they are given up, and some just as they are.
                cluster.servers[server].stop();
                std::thread::sleep(Duration::from_millis(rng.u64(2000..4000)));
                cluster.servers[server].signal(Signal::CONT);
            } else {
                cluster.servers[server].kill();
                if rng.bool() {
                    counting.await_progress();
                }
                cluster.restart(server);
                if replicas == 3 && rng.bool() {
                    cluster.restart((server + 1) % 4);
                }
            }
            counting.await_progress();
            cluster.await_health(4);
            assert!((0..4).all(|server| cluster.status(server).failed_copies == 0));
        }
        println!(
            "{faults} faults over {transport}, during {} pushes",
            counting.pushes()
        );
    });
    cluster.assert_copies_equal(4);
}

#[test]
#[ignore = "needs etcd"]
fn a_frozen_primarys_memory_is_not_read_beyond_its_lease() {
    let mut cluster = Replicated::start("shm", 2, &["--shards=1"]);
    let table = cluster.client().sparse_table("t", 1, &plain_sgd()).unwrap();
    table.push(&[7], &[-1.0]).unwrap();
    let (leader, is_mapped) = (cluster.leader(), || table.try_pull(&[7], &mut [0.0]));
    eventually(|| pull(&table, &[7]) == [1.0] && is_mapped());
    // So this client hears of no new map, as if it were cut off with the server.
    cluster.etcd.kill();
    cluster.servers[leader].stop();
    eventually(|| !is_mapped());
    cluster.etcd.restart();
    table.push(&[7], &[-1.0]).unwrap();
    eventually(|| pull(&table, &[7]) == [2.0] && is_mapped());
}

#[test]
#[ignore = "needs etcd"]
fn a_primary_that_was_frozen_acknowledges_nothing() {
    let cluster = Replicated::start("tcp", 2, &["--shards=1"]);
    let (client, leader) = (cluster.client(), cluster.leader());
    let connect = || transport::connect(&cluster.addresses[leader], &Default::default()).unwrap();
    let hello = |shard| json!({"op": "hello", "version": sparsewire_protocol::VERSION, "client": 1, "shard": shard});
    let mut visit = connect();
    ask(&mut visit, 0, &hello(json!(null)));
    let told: serde_json::Value = serde_json::from_slice(&visit.recv().unwrap()[16..]).unwrap();
    let place =
        json!({"server": 0, "map": {"cluster": told["map"]["cluster"], "epoch": 1, "servers": 1}});
    let mut stale = connect();
    ask(&mut stale, 0, &hello(place.clone()));
    ask(&mut stale, 1, &json!({"op": "join", "place": place}));

    cluster.servers[leader].stop();
    assert_eq!(client.advance_step(1).unwrap(), 1);
    for (id, request) in [
        (2u64, json!({"op": "list"})),
        (3, json!({"op": "advance_step", "by": 10})),
    ] {
        stale
            .post(&[
                &1u64.to_le_bytes(),
                &id.to_le_bytes(),
                request.to_string().as_bytes(),
            ])
            .unwrap();
    }
    cluster.servers[leader].signal(Signal::CONT);
    while let Ok(message) = stale.recv() {
        assert!(
            message[16..].starts_with(br#"{"on":"map""#),
            "{}",
            String::from_utf8_lossy(&message)
        );
    }
    cluster.assert_copies_equal(2);
    assert_eq!(client.step().unwrap(), 1);
}

#[test]
#[ignore = "needs etcd"]
fn training_goes_on_while_etcd_is_down_and_only_a_failover_waits() {
    let mut cluster = Replicated::start("shm", 3, &["--shards=3"]);
    Counting::during(&cluster.config(), |counting| {
        cluster.etcd.kill();
        cluster.await_status(0, |it| {
            it.problems.concat().contains("the map cannot change")
        });
        // Longer than any lease.
        std::thread::sleep(Duration::from_secs(6));
        counting.await_progress();
        cluster.client().save("meanwhile").unwrap();
        cluster.servers[2].kill();
        cluster.etcd.restart();
        counting.await_progress();
    });
    cluster.assert_copies_equal(2);
}
