//! Runs a test again in a process with surroundings of its own, and gives it servers and work.

use std::process::{Command, Stdio};

use sparsewire::{Client, Mode, Reduce};

use crate::sparse::plain_sgd;
use crate::support::{Cluster, PATIENCE, Process, child_role, pull, scaled};

/// `long` with `SPARSEWIRE_LONG_TESTS=1` and else `short`, cut down for the emulated guest.
pub fn count(transport: &str, short: usize, long: usize) -> usize {
    let is_long = std::env::var_os("SPARSEWIRE_LONG_TESTS").is_some_and(|flag| flag == "1");
    scaled(transport, if is_long { long } else { short })
}

/// The current test as a command, behind a `wrapper` such as `unshare`. In it, [`child_role`]
/// returns `role`.
pub fn again(wrapper: &[&str], role: &str) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(std::env::current_exe().unwrap());
    command.arg(std::thread::current().name().unwrap());
    command.args(["--exact", "--include-ignored", "--nocapture"]);
    command.env("SPARSEWIRE_TIMEOUT", PATIENCE.as_secs().to_string());
    command.env("SPARSEWIRE_ROUND_TIMEOUT", PATIENCE.as_secs().to_string());
    command.env("TEST_CHILD_ROLE", role);
    command
}

pub fn spawn(command: &mut Command) -> Process {
    Process(command.stdout(Stdio::piped()).spawn().unwrap())
}

/// Waits until a process that runs a test has passed it.
pub fn expect_pass(mut process: Process) {
    assert!(
        process
            .expect_line("test result: ")
            .starts_with("ok. 1 passed")
    );
    process.expect_success();
}

/// Runs `body` in a process that no other test shares.
pub fn alone(wrapper: &[&str], body: impl FnOnce()) {
    match child_role() {
        Some(_) => body(),
        None => expect_pass(spawn(&mut again(wrapper, "alone"))),
    }
}

/// Servers from commands that print where they listen.
pub fn cluster_of(transport: &str, commands: impl IntoIterator<Item = Command>) -> Cluster {
    let mut cluster = Cluster::start(transport, 0);
    cluster.servers = commands
        .into_iter()
        .map(|mut command| spawn(&mut command))
        .collect();
    let servers = cluster.servers.iter_mut();
    cluster.addresses = servers
        .map(|server| server.expect_line("listening on "))
        .collect();
    cluster
}

/// A loopback address of this process and `test` alone, whose ports stay free between restarts.
pub fn own_host(test: u8) -> String {
    let [low, high, ..] = std::process::id().to_le_bytes();
    format!("127.{test}.{high}.{}:0", low.clamp(1, 254))
}

/// Takes a worker through synchronous rounds, and checks every value after each.
pub fn train_exactly(client: &Client, rounds: u32, rows: u64) {
    const DIM: usize = 64;
    let (rank, workers) = (client.rank().unwrap(), client.num_workers().unwrap());
    let options = plain_sgd().mode(Mode::Sync).reduce(Reduce::Sum);
    let table = client.sparse_table("exact", DIM, &options).unwrap();
    let keys: Vec<u64> = (0..rows).collect();
    let times = |factor: f32| -> Vec<f32> {
        (0..keys.len() * DIM)
            .map(|i| factor * (i % 251) as f32)
            .collect()
    };
    for round in 1..=rounds {
        table.push(&keys, &times(-1.0 - rank as f32)).unwrap();
        let expected = times((round * workers * (workers + 1) / 2) as f32);
        assert!(pull(&table, &keys) == expected, "round {round} is wrong");
    }
    client.barrier().unwrap();
}
