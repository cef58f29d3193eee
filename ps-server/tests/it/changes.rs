//! Changes to tables on several servers: against training, against each other, and by a client
//! that dies.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::thread;

use rustix::process::Signal;
use serde_json::{Value, json};
use sparsewire::limits::MAX_IN_FLIGHT;
use sparsewire::optim::{Registry, Step, UpdateRule};
use sparsewire::transport::{Channel, connect};
use sparsewire::{Client, ErrorKind, Optimizer, Table, TableOptions};
use sparsewire_server::{Server, ServerConfig};

use crate::rounds::summing;
use crate::sparse::plain_sgd;
use crate::support::{Cluster, PATIENCE, assert_close, assert_error, eventually, pull, scaled};

on_every_transport!(
    a_clear_during_training_leaves_the_servers_at_one_round,
    saves_that_race_with_clears_leave_the_servers_alike,
    nothing_overtakes_a_push_or_keeps_it_from_counting,
    new_rates_during_training_start_at_one_round,
    of_two_optimizers_every_server_ends_with_the_same,
    a_table_that_is_created_and_dropped_at_once_is_on_all_servers_or_none,
    a_change_whose_client_dies_is_made_everywhere_or_nowhere,
    a_silent_clients_lock_runs_out,
    a_worker_that_dies_in_mid_push_leaves_a_state_that_can_be_saved,
    a_copy_for_another_optimizer_loses_no_write,
    tables_are_served_while_one_is_copied_for_another_optimizer,
);

const ROWS: usize = 32;

/// Keys of which every server has some.
fn keys() -> Vec<u64> {
    Vec::from_iter(0..ROWS as u64)
}

/// The one value that all rows have.
#[track_caller]
fn level(table: &Table) -> f32 {
    let rows = pull(table, &keys());
    assert_eq!(rows, [rows[0]; ROWS], "the servers differ");
    rows[0]
}

/// Runs `change` over and over, while two workers push -1 to every row of "t" in rounds.
fn train_against(cluster: &Cluster, rounds: usize, change: impl Fn(usize) + Sync) {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            (0..)
                .take_while(|_| !is_over.load(SeqCst))
                .for_each(&change)
        });
        let trained = scope.spawn(|| {
            cluster.run_workers(2, |client, _| {
                let table = client.open_table("t").unwrap();
                for _ in 0..rounds {
                    table.push(&keys(), &[-1.0; ROWS]).unwrap();
                    pull(&table, &keys());
                }
                client.close().unwrap();
            })
        });
        let trained = trained.join();
        is_over.store(true, SeqCst);
        trained.unwrap();
    });
}

fn a_clear_during_training_leaves_the_servers_at_one_round(transport: &str) {
    for trial in 0..scaled(transport, 12) {
        let cluster = Cluster::for_workers(transport, 3, 2);
        let table = cluster.client().sparse_table("t", 1, &summing()).unwrap();
        let rounds = || table.stats().unwrap()[0].updates;
        // Few, so that the last clear leaves rounds to see.
        train_against(&cluster, scaled(transport, 150) + 8, |n| match n {
            0 => eventually(|| rounds() >= 3),
            n if n <= 1 + trial => table.clear().unwrap(),
            _ => thread::sleep(std::time::Duration::from_millis(1)),
        });
        let stats = table.stats().unwrap();
        assert!(
            stats
                .iter()
                .all(|it| it.updates == rounds() && it.failure.is_none()),
            "{stats:?}"
        );
        // A clear discards a push that awaits its round, and then the last round has only the other.
        let pushes = level(&table) as u64;
        assert!(
            pushes <= 2 * rounds() && pushes >= rounds(),
            "{pushes}, {stats:?}"
        );
    }
}

fn saves_that_race_with_clears_leave_the_servers_alike(transport: &str) {
    let directory = tempfile::tempdir().unwrap();
    let args = [
        "--workers",
        "2",
        "--checkpoint-dir",
        directory.path().to_str().unwrap(),
    ];
    let cluster = Cluster::with_args(transport, 3, &args);
    let table = cluster.client().sparse_table("t", 1, &summing()).unwrap();
    let saver = cluster.client();
    train_against(&cluster, scaled(transport, 1000), |_| {
        thread::scope(|scope| {
            scope.spawn(|| table.clear().unwrap());
            saver.save("a").unwrap();
        });
    });
    level(&table);
    saver.load("a").unwrap();
    level(&table);
}

fn nothing_overtakes_a_push_or_keeps_it_from_counting(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 1);
    let config = cluster.config().rank(0).mapped_reads(false);
    let table = Client::connect(&config)
        .unwrap()
        .sparse_table("t", 1, &summing())
        .unwrap();
    let push = || drop(table.push_async(&keys(), &[-1.0; ROWS]).unwrap());
    for _ in 0..scaled(transport, 100) {
        push();
        assert_eq!(table.len().unwrap(), ROWS as u64);
        push();
        table.assign(&keys(), &[7.0; ROWS]).unwrap();
        assert_eq!(level(&table), 7.0);
        push();
        table.remove(&keys()).unwrap();
        assert_eq!(level(&table), 0.0);
    }
}

#[test]
fn a_pull_of_more_requests_than_may_be_in_flight_follows_a_push() {
    const DIM: usize = 8192;
    let cluster = Cluster::for_workers("shm", 2, 1);
    let client = Client::connect(&cluster.config().rank(0).mapped_reads(false)).unwrap();
    let table = client.sparse_table("t", DIM, &summing()).unwrap();
    // Each row is a request of its own.
    let keys = Vec::from_iter(0..(2 * MAX_IN_FLIGHT + 100) as u64);
    table.flush().unwrap();
    cluster.servers[1].stop();
    drop(table.push_async(&[0], &[-1.0; DIM]).unwrap());
    let pending = table.pull_async(&keys).unwrap();
    cluster.servers[1].signal(Signal::CONT);
    let mut rows = vec![0.0; keys.len() * DIM];
    pending.wait(&mut rows).unwrap();
    assert_eq!((rows[0], rows[DIM]), (1.0, 0.0));
}

fn new_rates_during_training_start_at_one_round(transport: &str) {
    let cluster = Cluster::for_workers(transport, 3, 2);
    let table = cluster.client().sparse_table("t", 1, &summing()).unwrap();
    let rounds = scaled(transport, 400);
    train_against(&cluster, rounds, |n| {
        let rate = (n % 7 + 2) as f64;
        let optimizer = match n % 3 {
            0 => Optimizer::adagrad(rate),
            _ => Optimizer::sgd(rate),
        };
        table.set_optimizer(&optimizer).unwrap();
    });
    assert!(level(&table) > 0.0);
}

fn of_two_optimizers_every_server_ends_with_the_same(transport: &str) {
    let cluster = Cluster::start(transport, 3);
    let tables = [(); 2].map(|()| cluster.client().sparse_table("t", 1, &plain_sgd()).unwrap());
    for _ in 0..scaled(transport, 100) {
        let start = Barrier::new(2);
        thread::scope(|scope| {
            for (table, rate) in tables.iter().zip([1.0, 2.0]) {
                let start = &start;
                scope.spawn(move || {
                    start.wait();
                    table.set_optimizer(&Optimizer::sgd(rate)).unwrap();
                });
            }
        });
        tables[0].assign(&keys(), &[0.0; ROWS]).unwrap();
        tables[0].push(&keys(), &[-1.0; ROWS]).unwrap();
        assert_eq!(
            f64::from(level(&tables[0])),
            tables[0].optimizer().unwrap().unwrap().lr()
        );
    }
}

/// How many servers have a table.
fn servers_with_tables(client: &Client) -> usize {
    let stats = client.server_stats().unwrap();
    stats.iter().filter(|it| !it.tables.is_empty()).count()
}

fn a_table_that_is_created_and_dropped_at_once_is_on_all_servers_or_none(transport: &str) {
    let cluster = Cluster::start(transport, 3);
    let [first, second, dropper] = [(); 3].map(|()| cluster.client());
    for _ in 0..scaled(transport, 100) {
        let start = Barrier::new(3);
        thread::scope(|scope| {
            for creator in [&first, &second] {
                scope.spawn(|| {
                    start.wait();
                    creator.sparse_table("t", 1, &plain_sgd()).unwrap();
                });
            }
            start.wait();
            if let Err(error) = dropper.drop_table("t") {
                assert_error(error, ErrorKind::NotFound, &["no table"]);
            }
        });
        match servers_with_tables(&dropper) {
            0 => {}
            3 => dropper.drop_table("t").unwrap(),
            some => panic!("{some} of 3 servers have it"),
        }
    }
}

/// One connection of a client that follows `docs/protocol.md` only as far as a test wants.
pub struct Raw(Channel, u64);

impl Raw {
    pub fn join_all(cluster: &Cluster, rank: Option<u32>) -> Vec<Self> {
        let client = fastrand::u32(1..);
        let join = |address: &String| {
            let mut raw = Self(connect(address, &cluster.transport_config()).unwrap(), 0);
            let welcome = raw.ask(json!({"op": "hello", "version": 2, "client": client}));
            raw.ask(json!({"op": "join", "place": welcome["place"], "rank": rank}));
            raw
        };
        cluster.addresses.iter().map(join).collect()
    }

    fn call(&mut self, op: u8, sections: u8, body: &[u8]) -> Vec<u8> {
        self.try_call(op, sections, body).unwrap()
    }

    pub fn try_call(&mut self, op: u8, sections: u8, body: &[u8]) -> sparsewire::Result<Vec<u8>> {
        let head = [op, 0, sections, 0, 0, 0, 0, 0];
        self.0.post(&[&head, &self.1.to_le_bytes(), body]).unwrap();
        self.1 += 1;
        loop {
            let reply = self.0.recv().unwrap();
            match reply[0] {
                0x81 => return Ok(reply[16..].to_vec()),
                0x82 => return Err(serde_json::from_slice(&reply[16..]).unwrap()),
                _ => {}
            }
        }
    }

    pub fn ask(&mut self, message: Value) -> Value {
        serde_json::from_slice(&self.call(1, 0, message.to_string().as_bytes())).unwrap_or_default()
    }

    fn table(&mut self) -> u64 {
        self.ask(json!({"op": "open", "name": "t"}))["table"]
            .as_u64()
            .unwrap()
    }
}

fn a_change_whose_client_dies_is_made_everywhere_or_nowhere(transport: &str) {
    let trial = |prepared: usize, committed: usize, by_next_change: bool| {
        let cluster = Cluster::for_workers(transport, 3, 1);
        let bystander = cluster.worker(0);
        let table = bystander.sparse_table("t", 1, &summing()).unwrap();
        let mut leader = Raw::join_all(&cluster, None);
        for raw in &mut leader {
            let lock = json!({"op": "lock", "id": 7, "lease_ms": 2 * PATIENCE.as_millis() as u64});
            assert_eq!(raw.ask(lock), Value::Null);
        }
        for raw in &mut leader[..prepared] {
            let optimizer = Optimizer::sgd(2.0);
            let change =
                json!({"do": "set_optimizer", "table": raw.table(), "optimizer": optimizer});
            raw.ask(json!({"op": "prepare", "id": 7, "change": change}));
        }
        for raw in &mut leader[..committed] {
            let decision = json!({"rounds": [], "restart": [], "generation": 9});
            raw.ask(json!({"op": "commit", "id": 7, "decision": decision}));
        }
        leader.into_iter().for_each(|raw| raw.0.abort());
        if by_next_change {
            cluster.client().sparse_table("u", 1, &plain_sgd()).unwrap();
        }
        table.push(&keys(), &[-1.0; ROWS]).unwrap();
        assert_eq!(level(&table), if committed > 0 { 2.0 } else { 1.0 });
    };
    thread::scope(|scope| {
        for (prepared, committed) in [(2, 0), (3, 0), (3, 1), (3, 2)] {
            scope.spawn(move || trial(prepared, committed, committed == 2 || prepared == 2));
        }
    });
}

fn a_silent_clients_lock_runs_out(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let client = cluster.client();
    let mut leader = Raw::join_all(&cluster, None);
    for raw in &mut leader {
        raw.ask(json!({"op": "lock", "id": 7, "lease_ms": 300}));
    }
    client.sparse_table("t", 1, &plain_sgd()).unwrap();
    assert_eq!(servers_with_tables(&client), 2);
}

fn a_worker_that_dies_in_mid_push_leaves_a_state_that_can_be_saved(transport: &str) {
    let trial = |staged: usize, confirmed: usize| {
        let directory = tempfile::tempdir().unwrap();
        let args = [
            "--workers",
            "2",
            "--checkpoint-dir",
            directory.path().to_str().unwrap(),
        ];
        let cluster = Cluster::with_args(transport, 2, &args);
        let survivor = cluster.worker(0);
        let table = survivor.sparse_table("t", 1, &summing()).unwrap();
        table.push(&keys(), &[-1.0; ROWS]).unwrap();

        let mut victim = Raw::join_all(&cluster, Some(1));
        let mut confirmations = Vec::new();
        let mut generation = None;
        for raw in &mut victim[..staged] {
            let (id, seq) = (raw.table(), raw.1);
            let reply = raw.call(3, 1, &crate::raw::section(id, 1, 0, &[], &[]));
            let first = *generation
                .get_or_insert_with(|| u64::from_le_bytes(reply[..8].try_into().unwrap()));
            confirmations.push([seq, id, first].map(u64::to_le_bytes).concat());
        }
        for (raw, confirmation) in victim.iter_mut().zip(confirmations).take(confirmed) {
            raw.call(7, 0, &confirmation);
        }
        victim.into_iter().for_each(|raw| raw.0.abort());
        let failure = table.pull(&keys(), &mut [0.0; ROWS]).unwrap_err();
        assert_error(failure, ErrorKind::WorkerDied, &["1"]);

        let rescuer = cluster.client();
        rescuer.save("rescue").unwrap();
        rescuer.load("rescue").unwrap();
        assert_eq!(level(&rescuer.open_table("t").unwrap()), confirmed as f32);
    };
    thread::scope(|scope| {
        for (staged, confirmed) in [(1, 0), (2, 0), (2, 1)] {
            scope.spawn(move || trial(staged, confirmed));
        }
    });
}

/// Plain descent at a rate of 1, with a state that it does not use. Making a row's state calls `F`.
struct Stateful<F>(F);

impl<F: Fn() + Send + Sync> UpdateRule for Stateful<F> {
    fn state_len(&self, _dim: usize) -> usize {
        1
    }

    fn init_state(&self, state: &mut [f32]) {
        state.fill(0.0);
        self.0();
    }

    fn update(&self, _: &Step, weights: &mut [f32], _: &mut [f32], grad: &[f32]) {
        weights
            .iter_mut()
            .zip(grad)
            .for_each(|(weight, grad)| *weight -= grad);
    }
}

/// Servers in this process that know that rule as "stateful".
fn with_stateful(
    transport: &str,
    servers: usize,
    hook: impl Fn() + Send + Sync + 'static,
) -> (Vec<Server>, Cluster) {
    let (mut registry, rule) = (Registry::default(), Arc::new(Stateful(hook)));
    registry.register_rule("stateful", move |_| Ok(rule.clone()));
    let config = ServerConfig::default().registry(registry).threads(2);
    let servers = Vec::from_iter((0..servers).map(|_| Server::start(&config).unwrap()));
    let mut cluster = Cluster::start(transport, 0);
    cluster.addresses = servers.iter().map(|it| it.address().into()).collect();
    (servers, cluster)
}

fn a_copy_for_another_optimizer_loses_no_write(transport: &str) {
    const DIM: usize = 256;
    let rows = scaled(transport, 2000) as u64 + 200;
    let (_servers, cluster) = with_stateful(transport, 2, || {});
    let table = cluster
        .client()
        .sparse_table("t", DIM, &plain_sgd())
        .unwrap();
    let is_over = AtomicBool::new(false);
    // Each writer has the keys of one parity, and a model of them.
    let write = |parity: u64| {
        let table = cluster.client().open_table("t").unwrap();
        let mut rng = fastrand::Rng::with_seed(parity);
        let mut model = std::collections::BTreeMap::new();
        while !is_over.load(SeqCst) {
            let start = rng.u64(..rows);
            let keys = Vec::from_iter((start..start + 16).map(|key| key % rows * 2 + parity));
            match rng.u8(..8) {
                0 => {
                    let had = keys.iter().filter_map(|key| model.remove(key)).count();
                    assert_eq!(table.remove(&keys).unwrap(), had as u64);
                }
                1 => {
                    table.assign(&keys, &[5.0; 16 * DIM]).unwrap();
                    model.extend(keys.iter().map(|&key| (key, 5.0)));
                }
                _ => {
                    table.push(&keys, &[-1.0; 16 * DIM]).unwrap();
                    keys.iter()
                        .for_each(|&key| *model.entry(key).or_default() += 1.0f32);
                }
            }
        }
        model
    };
    let models = thread::scope(|scope| {
        let writers = [0, 1].map(|parity| scope.spawn(move || write(parity)));
        eventually(|| table.len().unwrap() > rows);
        let changed = (0..scaled(transport, 10)).try_for_each(|_| {
            table.set_optimizer(&Optimizer::custom("stateful"))?;
            table.set_optimizer(&Optimizer::sgd(1.0))
        });
        is_over.store(true, SeqCst);
        changed.unwrap();
        writers.map(|writer| writer.join().unwrap())
    });
    let (keys, values): (Vec<u64>, Vec<f32>) = models.into_iter().flatten().unzip();
    assert_eq!(table.len().unwrap(), keys.len() as u64);
    let got = Vec::from_iter(pull(&table, &keys).into_iter().step_by(DIM));
    assert_close(&got, &values, 0.0);
}

fn tables_are_served_while_one_is_copied_for_another_optimizer(transport: &str) {
    let (gate, is_first) = (Arc::new(Barrier::new(2)), AtomicBool::new(true));
    let theirs = gate.clone();
    let (_servers, cluster) = with_stateful(transport, 1, move || {
        if is_first.swap(false, SeqCst) {
            theirs.wait();
            theirs.wait();
        }
    });
    let changing = cluster.client().sparse_table("t", 1, &plain_sgd()).unwrap();
    changing.push(&keys(), &[-1.0; ROWS]).unwrap();
    let client = Client::connect(&cluster.config().mapped_reads(false)).unwrap();
    let options = TableOptions::new(Optimizer::sgd(2.0));
    let (same, other) = (
        client.open_table("t").unwrap(),
        client.sparse_table("u", 1, &options).unwrap(),
    );
    thread::scope(|scope| {
        scope.spawn(|| {
            changing
                .set_optimizer(&Optimizer::custom("stateful"))
                .unwrap()
        });
        gate.wait();
        let pushed = other.push(&keys(), &[-1.0; ROWS]);
        let levels = pushed.map(|()| (level(&same), level(&other)));
        gate.wait();
        assert_eq!(levels.unwrap(), (1.0, 2.0));
    });
}
