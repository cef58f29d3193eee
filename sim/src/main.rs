//! The simulator's command. `scripts/simulate` builds and runs it.

use std::process::ExitCode;

use clap::Parser;
use sparsewire_sim::scale;
use sparsewire_sim::scenarios::{self, Servers};

/// Runs whole Sparsewire clusters in one thread, in virtual time.
#[derive(Parser)]
enum Command {
    /// Runs seeds, and names those that fail.
    Seeds {
        /// The first seed.
        first: u64,
        /// How many.
        count: u64,
        /// Stops after this many failures.
        #[arg(long, default_value_t = 10)]
        failures: usize,
        /// On a replicated cluster, in place of a list of servers.
        #[arg(long)]
        replicated: bool,
    },
    /// Runs one seed, and prints all that happens.
    Trace {
        seed: u64,
        #[arg(long)]
        replicated: bool,
    },
    /// Runs a large job without faults, and counts its messages and its servers' work.
    Scale {
        workers: u32,
        servers: usize,
        rounds: u32,
    },
}

fn run_seeds(
    seeds: impl Iterator<Item = u64>,
    is_replicated: bool,
    is_traced: bool,
    most_failures: usize,
) -> ExitCode {
    let servers = if is_replicated {
        Servers::Replicated
    } else {
        Servers::Listed
    };
    if is_traced {
        tracing_subscriber::fmt()
            .without_time()
            .with_writer(std::io::stderr)
            .init();
    } else {
        // The outcome has the message.
        std::panic::set_hook(Box::new(|_| {}));
    }
    let (mut ran, mut faults, mut failures) = (0, 0, 0);
    for seed in seeds {
        let outcome = scenarios::run(seed, servers, is_traced);
        (ran, faults) = (ran + 1, faults + outcome.faults);
        if let Some(failure) = outcome.failure {
            println!("seed {seed} ({}): {failure}", outcome.scenario);
            failures += 1;
            if failures == most_failures {
                break;
            }
        }
    }
    println!("{ran} seeds, {faults} faults, {failures} failed");
    if failures == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Seeds {
            first,
            count,
            failures,
            replicated,
        } => run_seeds(
            first..first.saturating_add(count),
            replicated,
            false,
            failures,
        ),
        Command::Trace { seed, replicated } => run_seeds([seed].into_iter(), replicated, true, 1),
        Command::Scale {
            workers,
            servers,
            rounds,
        } => {
            println!(
                "{:<10}{:>17}{:>17}{:>17}",
                "phase", "messages", "requests tried", "workers visited"
            );
            for (phase, counts) in scale::PHASES
                .iter()
                .zip(scale::run(workers, servers, rounds))
            {
                println!(
                    "{phase:<10}{:>17}{:>17}{:>17}",
                    counts.messages, counts.requests_tried, counts.workers_visited
                );
            }
            ExitCode::SUCCESS
        }
    }
}
