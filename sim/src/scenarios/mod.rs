//! Programs that run in a storm, and the models that say what they may see.

mod changes;
mod checkpoints;
mod counting;
mod evicting;
mod rounds;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use sparsewire::optim::{Step, UpdateRule};
use sparsewire::{Client, Optimizer, Result, Table};

use crate::{Limit, Process, Replication, Settings, Simulation, Storm};

type Scenario = fn(&mut Simulation, Servers);

/// What a scenario's servers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Servers {
    /// A list.
    Listed,
    /// A replicated cluster, whose servers crash, stall, are cut off, join and drain in any storm.
    Replicated,
}

/// Each scenario's name and code. A seed chooses one.
const SCENARIOS: [(&str, Scenario); 5] = [
    ("counting", counting::run),
    ("rounds", rounds::run),
    ("changes", changes::run),
    ("checkpoints", checkpoints::run),
    ("evicting", evicting::run),
];

/// What came of a seed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// The name of its scenario.
    pub scenario: &'static str,
    /// See [`Simulation::digest`].
    pub digest: u64,
    /// How many things went wrong.
    pub faults: usize,
    /// The check that failed, if one did.
    pub failure: Option<String>,
}

/// Runs the scenario that a seed chooses.
pub fn run(seed: u64, servers: Servers, is_traced: bool) -> Outcome {
    let (scenario, run) = SCENARIOS[(seed % SCENARIOS.len() as u64) as usize];
    let mut simulation = Simulation::new(seed, is_traced);
    simulation.registry().register_rule(TALLIED, |optimizer| {
        Ok(Arc::new(Tallied(optimizer.lr() as f32)))
    });
    let failure = catch_unwind(AssertUnwindSafe(|| run(&mut simulation, servers)))
        .err()
        .map(|panic| {
            let message = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            format!(
                "{}\nRepeat it with: scripts/simulate trace {seed}{}",
                message.unwrap_or("a panic"),
                if servers == Servers::Replicated {
                    " --replicated"
                } else {
                    ""
                }
            )
        });
    Outcome {
        scenario,
        digest: simulation.digest(),
        faults: simulation.faults(),
        failure,
    }
}

const TALLIED: &str = "tallied";

/// Plain SGD that has state and counts steps. A change between the two has the servers copy the table,
/// and leaves every result as it was.
struct Tallied(f32);

impl UpdateRule for Tallied {
    fn state_len(&self, _dim: usize) -> usize {
        1
    }

    fn counts_steps(&self) -> bool {
        true
    }

    fn update(&self, step: &Step, weights: &mut [f32], state: &mut [f32], grad: &[f32]) {
        state[0] = step.count() as f32;
        weights
            .iter_mut()
            .zip(grad)
            .for_each(|(weight, grad)| *weight -= self.0 * grad);
    }
}

fn any_sgd(rng: &mut Rng, lr: f64) -> Optimizer {
    if rng.bool() {
        Optimizer::sgd(lr)
    } else {
        Optimizer::custom(TALLIED).with_lr(lr)
    }
}

fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}

/// In a gentle storm, a cluster's clients wait out any run of failovers.
fn any_settings(rng: &mut Rng, workers: Option<u32>, servers: Servers, is_rough: bool) -> Settings {
    let mut settings = Settings {
        servers: pick(rng, [1, 2, 2, 3, 3]),
        shards: pick(rng, [1, 2, 4]),
        workers,
        latency: Duration::from_micros(pick(rng, [20, 200, 1000])),
        slow_one_in: pick(rng, [10, 100, u32::MAX]),
        window_bytes: pick(rng, [1, 300, usize::MAX, usize::MAX]),
        step_time: Duration::from_micros(pick(rng, [50, 1000, 20_000])),
        ..Settings::default()
    };
    if servers == Servers::Replicated {
        let replicas = pick(rng, [1, 2, 2, 2, 3]);
        let founders = replicas.max(rng.usize(2..=3));
        settings.servers = founders + 1;
        settings.replication = Some(Replication {
            founders,
            replicas,
            shards: rng.usize(1..=4),
            drift: 0.1,
            copy_rate: pick(rng, [4 << 10, 1 << 20]),
        });
        if !is_rough {
            let patience = Duration::from_secs(120);
            (settings.timeout, settings.server_timeout) = (patience, patience);
            (settings.grace, settings.round_timeout) = (patience, patience * 2);
        }
    }
    settings
}

/// Half of all storms are rough.
fn any_storm(rng: &mut Rng) -> Storm {
    Storm {
        one_in: pick(rng, [20, 60, 200]),
        faults: rng.u32(1..=8),
        is_rough: rng.bool(),
        crashes_servers: false,
    }
}

/// Lets a little time pass, or none.
fn think(client: &Client, rng: &mut Rng) -> Result<()> {
    match pick(rng, [0, 0, 100, 3000]) {
        0 => Ok(()),
        micros => client.drive(Duration::from_micros(rng.u64(1..=micros))),
    }
}

fn pull(process: &Process, table: &Table, keys: &[u64]) -> Result<Vec<f32>> {
    let mut rows = vec![0.0; keys.len() * table.dim()];
    let limit = if table.spec().is_sync() {
        Limit::Workers(3)
    } else {
        Limit::Trips(3)
    };
    process
        .call("pull", limit, || table.pull(keys, &mut rows))
        .map(|()| rows)
}

/// Runs a program with a client, which leaves cleanly if it succeeds and else counts as dead.
fn with_client(
    process: &Process,
    rank: Option<u32>,
    program: impl FnOnce(&Client) -> Result<()>,
) -> Result<()> {
    let client = process.connect(rank)?;
    let result =
        program(&client).and_then(|()| process.call("close", Limit::Trips(3), || client.close()));
    result.inspect_err(|_| client.abort())
}

/// Runs one program to its end while nothing goes wrong, so that it must succeed.
fn in_calm(
    simulation: &mut Simulation,
    name: &'static str,
    program: impl FnOnce(&Process, &Client) -> Result<()> + 'static,
) {
    simulation.spawn(name, move |process| {
        if let Err(error) = with_client(process, None, |client| program(process, client)) {
            panic!("{name} failed: {error:?}");
        }
    });
    simulation.run();
}
