//! A large job without faults, to count what each of its phases costs.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use sparsewire::{Client, Mode, Optimizer, Reduce, Result, TableOptions};

use crate::{Counts, Process, Settings, Simulation};

/// The job's phases, in order.
pub const PHASES: [&str; 4] = ["start-up", "rounds", "save", "barrier"];
const KEYS_A_SERVER: u64 = 2;
/// The longest that a worker computes in a round.
const COMPUTE_TIME: Duration = Duration::from_millis(20);

/// Holds the workers between phases, without a message, so that each phase is counted alone.
#[derive(Default)]
struct Gate {
    arrivals: Cell<usize>,
    opened: Cell<usize>,
}

impl Gate {
    fn pass(&self, client: &Client, phase: usize) -> Result<()> {
        self.arrivals.set(self.arrivals.get() + 1);
        while self.opened.get() <= phase {
            client.drive(COMPUTE_TIME)?;
        }
        Ok(())
    }
}

fn work(process: &Process, rank: u32, settings: Settings, rounds: u32, gate: &Gate) -> Result<()> {
    let (client, mut rng) = (process.connect(Some(rank))?, process.rng());
    let options = TableOptions::new(Optimizer::sgd(1.0))
        .mode(Mode::Sync)
        .reduce(Reduce::Sum);
    let keys = Vec::from_iter(0..settings.servers as u64 * KEYS_A_SERVER);
    let table = client.bounded_table("weights", keys.len() as u64, 1, &options)?;
    gate.pass(&client, 0)?;

    let (grads, mut rows) = (vec![-1.0; keys.len()], vec![0.0; keys.len()]);
    for round in 1..=rounds {
        client.drive(COMPUTE_TIME.mul_f32(rng.f32()))?;
        table.push(&keys, &grads)?;
        table.pull(&keys, &mut rows)?;
        let expected = (round * settings.workers.unwrap_or(0)) as f32;
        assert!(
            rows.iter().all(|&row| row == expected),
            "rank {rank} read {rows:?} after round {round}"
        );
    }
    gate.pass(&client, 1)?;

    if rank == 0 {
        client.save("trained")?;
    }
    gate.pass(&client, 2)?;
    client.barrier()?;
    gate.pass(&client, 3)?;
    client.close()
}

/// Runs the job, in which every worker pushes to every server and pulls from it each round. Returns the
/// counts of each of the [`PHASES`].
pub fn run(workers: u32, servers: usize, rounds: u32) -> [Counts; PHASES.len()] {
    let settings = Settings {
        servers,
        workers: Some(workers),
        ..Settings::default()
    };
    let (mut simulation, gate) = (Simulation::new(0, false), Rc::<Gate>::default());
    simulation.start(settings);
    for rank in 0..workers {
        let gate = gate.clone();
        simulation.spawn(format!("rank {rank}"), move |process| {
            work(process, rank, settings, rounds, &gate)
                .unwrap_or_else(|error| panic!("rank {rank}: {error:?}"));
        });
    }
    let counts = std::array::from_fn(|phase| {
        let before = simulation.counts();
        simulation.run_until(|| gate.arrivals.get() == (phase + 1) * workers as usize);
        gate.opened.set(phase + 1);
        let after = simulation.counts();
        Counts {
            messages: after.messages - before.messages,
            requests_tried: after.requests_tried - before.requests_tried,
            workers_visited: after.workers_visited - before.workers_visited,
        }
    });
    simulation.run();
    counts
}
