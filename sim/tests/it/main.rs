//! Whole clusters in virtual time, where a deadline can be checked to the millisecond.

mod deadlines;
mod leases;
mod scale;
mod seeds;
mod service;

use sparsewire::{Optimizer, Table, TableOptions};
use sparsewire_sim::{Process, Settings, Simulation};

const KEYS: [u64; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

fn start(settings: Settings) -> Simulation {
    let mut simulation = Simulation::new(1, false);
    simulation.start(settings);
    simulation
}

/// Runs one program on a new cluster.
fn run(settings: Settings, program: impl FnOnce(&Process) + 'static) {
    let mut simulation = start(settings);
    simulation.spawn("test", program);
    simulation.run();
}

fn plain_sgd() -> TableOptions {
    TableOptions::new(Optimizer::sgd(1.0))
}

fn pull(table: &Table, key: u64) -> f32 {
    let mut row = [0.0];
    table.pull(&[key], &mut row).unwrap();
    row[0]
}
