//! Trains the click model in three processes: a loader, a sparse stage and a dense stage.
//!
//! ```text
//! loader --queue--> sparse stage --pooled rows--> dense stage
//!                   (the table)  <--gradients---
//! ```
//!
//! The sparse stage sends all of a mini-batch's micro-batches before it takes any gradient back, so
//! both stages work at once. It then takes one step, the same as a single process would.

mod dense;
mod loader;
mod sparse;

use std::env;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, value_parser};
use sparsewire_examples::ctr::model::BATCH_SIZE;
use sparsewire_pipeline::Config;

/// How long one process waits for another's work. A death ends the wait at once.
const PATIENCE: Duration = Duration::from_secs(300);

/// Trains a click model on generated data, with a loader, a sparse stage and a dense stage.
#[derive(Parser)]
struct Args {
    /// Mini-batches to train on
    #[arg(long, default_value_t = 2000, value_parser = value_parser!(u64).range(1..=3000))]
    steps: u64,
    /// Parts of a mini-batch that are in flight together
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u64).range(1..=u64::from(BATCH_SIZE)))]
    micro_batches: u64,
    /// Transports to try, in order [default: shm,rdma,tcp]
    #[arg(long, value_name = "LIST")]
    transport: Option<String>,
    /// Write each step's gradients to this file, as a line of JSON
    #[arg(long, value_name = "FILE")]
    gradients: Option<PathBuf>,
    /// Be the loader of the queue at this address
    #[arg(long, hide = true)]
    loader_for: Option<String>,
    /// Be the dense stage of the sparse stage at this address
    #[arg(long, hide = true)]
    dense_for: Option<String>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut config = Config::from_env()?;
    if let Some(list) = &args.transport {
        config = config.transports(list)?;
    }
    match (&args.loader_for, &args.dense_for) {
        (Some(queue), _) => loader::run(queue, &args, &config).context("the loader failed"),
        (_, Some(sparse)) => dense::run(sparse, &args, &config).context("the dense stage failed"),
        _ => sparse::run(&args, &config).context("the sparse stage failed"),
    }
}

/// This program in another role. Dropping it ends it, and it ends by itself if this process dies.
struct Process(Child);

impl Process {
    fn start(role: &str, address: &str) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args([role, address]).args(env::args_os().skip(1));
        Ok(Self(command.stdout(Stdio::null()).spawn()?))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
