//! Seeded chaos: connections are cut, servers stopped and clients killed while others push and
//! save. Each life ends with a server killed, restarted, and loaded from the last checkpoint.
//!
//! `SPARSEWIRE_LONG_TESTS=1` makes it long, and `SPARSEWIRE_TEST_SEED` repeats its choices.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread::{scope, sleep};
use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;
use sparsewire::{Client, Error, ErrorKind, Table};

use crate::proxy::Proxy;
use crate::sparse::plain_sgd;
use crate::stage::{count, own_host};
use crate::support::{Cluster, child_role, eventually, pull, serve};

const PUSHERS: usize = 3;
const ROWS: usize = 16;
const DIM: usize = 256;

#[test]
fn over_shm() {
    run("shm");
}

#[test]
fn over_tcp() {
    run("tcp");
}

#[test]
#[ignore = "needs an RDMA device"]
fn over_rdma_in_guest() {
    run("rdma");
}

/// Each pusher has keys of its own. Those after the last are the killed clients'.
fn keys_of(pusher: usize) -> [u64; ROWS] {
    std::array::from_fn(|row| (pusher * ROWS + row) as u64)
}

fn add_one(table: &Table, pusher: usize) -> Result<(), Error> {
    table.push(&keys_of(pusher), &[-1.0; ROWS * DIM])
}

/// How many pushes each of a pusher's rows has had. No row is ever half updated.
fn counts(rows: &[f32]) -> Vec<u32> {
    let count = |row: &[f32]| {
        assert!(row.iter().all(|value| *value == row[0]), "a row is torn");
        row[0] as u32
    };
    rows.chunks(DIM).map(count).collect()
}

/// From a load to a server's death.
#[derive(Default)]
struct Life {
    /// The rows as they were loaded, by pusher.
    loaded: [Vec<u32>; PUSHERS],
    sent: [AtomicU32; PUSHERS],
    acknowledged: [AtomicU32; PUSHERS],
    saves: AtomicU32,
    is_over: AtomicBool,
}

/// The pushes of this life that the checkpoint must hold, and those that it may, by pusher.
type Bounds = [[u32; PUSHERS]; 2];

fn read(counters: &[AtomicU32; PUSHERS]) -> [u32; PUSHERS] {
    counters.each_ref().map(|counter| counter.load(SeqCst))
}

impl Life {
    /// Only a server's death may fail a call.
    fn excuse(&self, error: Error) {
        use ErrorKind::*;
        assert!(self.is_over.load(SeqCst), "{error:?}");
        assert!(
            matches!(error.kind(), Disconnected | ServerRestarted | PartlyApplied),
            "{error:?}"
        );
    }

    /// Pushes until a call fails. Every acknowledged push has been applied exactly once.
    fn push(&self, pusher: usize, table: &Table) -> Result<(), Error> {
        let mut rows = vec![0.0; ROWS * DIM];
        loop {
            let pushes = self.sent[pusher].fetch_add(1, SeqCst) + 1;
            add_one(table, pusher)?;
            self.acknowledged[pusher].store(pushes, SeqCst);
            table.pull(&keys_of(pusher), &mut rows)?;
            let expected = self.loaded[pusher].iter().map(|count| count + pushes);
            assert_eq!(counts(&rows), Vec::from_iter(expected));
        }
    }

    /// Saves until a save fails, which may or may not have replaced the one before.
    fn save(&self, client: &Client, mut rng: Rng) -> Bounds {
        let mut bounds = Bounds::default();
        while !self.is_over.load(SeqCst) {
            let least = read(&self.acknowledged);
            let result = client.save("chaos");
            bounds[1] = read(&self.sent);
            match result {
                Ok(()) => bounds[0] = least,
                // A server may still be writing, while the pushers go on.
                Err(error) => {
                    self.excuse(error);
                    return [bounds[0], [u32::MAX; PUSHERS]];
                }
            }
            self.saves.fetch_add(1, SeqCst);
            sleep(Duration::from_millis(rng.u64(0..40)));
        }
        bounds
    }
}

fn disturb(cluster: &Cluster, proxies: &[Proxy], rng: &mut Rng) {
    let (server, pause) = (
        rng.usize(..proxies.len()),
        Duration::from_micros(rng.u64(..30_000)),
    );
    match rng.u8(..5) {
        0 => {
            cluster.servers[server].stop();
            if rng.bool() {
                proxies[server].cut();
            }
            sleep(pause);
            cluster.servers[server].signal(Signal::CONT);
        }
        1 => {
            let mut victim = cluster.spawn_child("victim");
            victim.expect_line("connecting");
            sleep(pause);
            victim.kill();
        }
        _ => {
            proxies[server].cut();
            sleep(pause);
        }
    }
}

fn run(transport: &str) {
    if let Some((_, config)) = child_role() {
        println!("connecting");
        let table = Client::connect(&config).unwrap().open_table("t").unwrap();
        loop {
            add_one(&table, PUSHERS).unwrap();
        }
    }
    let lives = count(transport, 3, 60);
    let given = std::env::var("SPARSEWIRE_TEST_SEED").map(|seed| seed.parse().unwrap());
    let seed = given.unwrap_or_else(|_| if lives > 3 { fastrand::u64(..) } else { 7 });
    println!("SPARSEWIRE_TEST_SEED={seed}");
    let (mut rng, directory) = (Rng::with_seed(seed), tempfile::tempdir().unwrap());
    let args = [
        "--checkpoint-dir",
        directory.path().to_str().unwrap(),
        "--memory-limit",
        "32MiB",
    ];
    let mut cluster = Cluster::start(transport, 0);
    (cluster.servers, cluster.addresses) = (0..2).map(|_| serve(&own_host(2), &args)).unzip();
    let proxies = Vec::from_iter(
        cluster
            .addresses
            .iter()
            .map(|address| Proxy::start(address)),
    );
    let config = cluster
        .config()
        .servers(proxies.iter().map(|proxy| &proxy.address));
    let mut saver = Client::connect(&config).unwrap();
    saver.sparse_table("t", DIM, &plain_sgd()).unwrap();
    saver.save("chaos").unwrap();

    let mut loaded = [(); PUSHERS].map(|()| vec![0; ROWS]);
    for _ in 0..lives {
        let life = &Life {
            loaded,
            ..Life::default()
        };
        let tables =
            [(); PUSHERS].map(|()| Client::connect(&config).unwrap().open_table("t").unwrap());
        let [least, most] = scope(|scope| {
            // A failure here kills the servers, which ends the threads.
            let mut doomed = Cluster::start(transport, 0);
            (doomed.servers, doomed.addresses) = (
                std::mem::take(&mut cluster.servers),
                cluster.addresses.clone(),
            );
            let start = |(pusher, table): (usize, Table)| {
                scope.spawn(move || life.excuse(life.push(pusher, &table).unwrap_err()))
            };
            let pushers = Vec::from_iter(tables.into_iter().enumerate().map(start));
            let (saver, theirs) = (&saver, rng.fork());
            let saving = scope.spawn(move || life.save(saver, theirs));
            let expect = |condition: &dyn Fn() -> bool| {
                eventually(|| {
                    let has_failed = pushers.iter().any(|pusher| pusher.is_finished());
                    assert!(!has_failed && !saving.is_finished());
                    condition()
                })
            };
            for _ in 0..rng.u32(6..18) {
                disturb(&doomed, &proxies, &mut rng);
                // Everyone gets through again, since a whole second of failed attempts to
                // reconnect counts as the server's death.
                let sent = read(&life.sent);
                saver.server_stats().unwrap();
                expect(&|| (0..PUSHERS).all(|i| life.acknowledged[i].load(SeqCst) > sent[i]));
            }
            expect(&|| life.saves.load(SeqCst) > 0);
            sleep(Duration::from_millis(rng.u64(..60)));
            let server = rng.usize(..2);
            life.is_over.store(true, SeqCst);
            doomed.servers[server].kill();
            doomed.servers[server] = serve(&doomed.addresses[server], &args).0;
            cluster.servers = doomed.servers;
            saving.join().unwrap()
        });

        saver = saver.reconnect().unwrap();
        saver.load("chaos").unwrap();
        let table = saver.open_table("t").unwrap();
        counts(&pull(&table, &keys_of(PUSHERS)));
        loaded = std::array::from_fn(|pusher| counts(&pull(&table, &keys_of(pusher))));
        for (pusher, sent) in read(&life.sent).into_iter().enumerate() {
            let allowed = least[pusher]..=most[pusher].min(sent);
            for (now, then) in loaded[pusher].iter().zip(&life.loaded[pusher]) {
                assert!(
                    allowed.contains(&(now - then)),
                    "{now} - {then} is not in {allowed:?}"
                );
            }
        }
    }
}
