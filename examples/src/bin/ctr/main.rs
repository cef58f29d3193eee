//! Trains a click model on parameter servers, with processes that it starts itself.
//!
//! `worker.rs` is the part to read first: it is all that a training program needs.

mod job;
mod summary;
mod worker;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::Receiver;

use anyhow::{Result, bail};
use clap::{Parser, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use sparsewire::Dtype;
use sparsewire_examples::ctr::{generate, model};
use sparsewire_server::job::Source;

use crate::job::Event;
use crate::summary::Summary;
use crate::worker::Report;

/// Trains a factorization machine for click prediction on Sparsewire servers.
///
/// Without files it trains on generated clicks.
#[derive(Parser)]
#[command(name = "ctr", version)]
struct Args {
    /// Samples to train on: LIBSVM, or Criteo in its Kaggle or native form, plain or in gzip or bzip2
    #[arg(long, value_name = "FILE", requires = "test")]
    train: Option<PathBuf>,
    /// Held-out samples, in the same format
    #[arg(long, value_name = "FILE", requires = "train")]
    test: Option<PathBuf>,
    /// Worker processes
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u32).range(1..=256))]
    workers: u32,
    /// Server processes
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u32).range(1..=256))]
    servers: u32,
    /// Transports to try, in order [default: SPARSEWIRE_TRANSPORT, or shm,rdma,tcp]
    #[arg(long, value_name = "LIST")]
    transport: Option<String>,
    /// Print the result as one JSON object, and no progress
    #[arg(long)]
    json: bool,
    /// Passes over the samples
    #[arg(long, default_value_t = model::EPOCHS, value_parser = value_parser!(u32).range(1..))]
    epochs: u32,
    /// Samples in one worker's step
    #[arg(long, default_value_t = model::BATCH_SIZE, value_parser = value_parser!(u32).range(1..))]
    batch_size: u32,
    /// Adagrad's learning rate
    #[arg(long, default_value_t = model::LEARNING_RATE, allow_negative_numbers = true)]
    lr: f64,
    /// How the table stores its rows: float32, bfloat16 or float16
    #[arg(long, value_name = "TYPE", default_value_t = Dtype::Float32)]
    dtype: Dtype,
    /// How many samples to generate for training; a tenth as many are held out
    #[arg(long, default_value_t = generate::SAMPLES, conflicts_with = "train",
          value_parser = value_parser!(u64).range(1_000..=100_000_000))]
    samples: u64,

    /// Makes this process a worker of the job that started it.
    #[arg(long, hide = true)]
    worker: bool,
}

fn main() -> ExitCode {
    let mut words = std::env::args_os().skip(1).peekable();
    if words.peek().is_some_and(|word| word == job::AS_SPARSEWIRE) {
        return sparsewire_server::cli::run(words).into();
    }
    let args = Args::parse();
    if args.worker {
        return job::report(worker::run(&args));
    }
    match lead(&args).and_then(|summary| summary.print(args.json)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ctr: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Runs the servers and the workers, and sums up what they report.
fn lead(args: &Args) -> Result<Summary> {
    model::optimizer(args.lr).validate()?;
    Summary::of(args, &job::run(args, |events| follow(args, events))?)
}

/// Shows the workers' progress, and gathers their reports.
fn follow(args: &Args, events: Receiver<(Source, Event)>) -> Result<Vec<Report>> {
    let bar = if args.json {
        ProgressBar::hidden()
    } else {
        ProgressBar::new(0)
    };
    let template = "{wide_bar} {human_pos}/{human_len} samples, training loss {msg}";
    let bar = bar.with_style(ProgressStyle::with_template(template)?);
    let (mut ready, mut logged_tenths, mut reports) = (0, 0, Vec::new());
    for (source, event) in events {
        match event {
            Event::Ready { samples } => {
                bar.inc_length(samples);
                ready += 1;
            }
            Event::Trained { samples, loss } => {
                bar.set_message(format!("{loss:.4}"));
                bar.inc(samples);
            }
            Event::Finished(report) => reports.push(*report),
            Event::Failed(cause) => {
                bar.finish_and_clear();
                bail!("{source}: {cause}");
            }
        }
        // Where there is no terminal for the bar, a log gets a line for each tenth.
        let tenths = 10 * bar.position() / bar.length().unwrap_or(1).max(1);
        if bar.is_hidden() && !args.json && ready == args.workers && tenths > logged_tenths {
            eprintln!("{:3}%  training loss {}", 10 * tenths, bar.message());
            logged_tenths = tenths;
        }
    }
    bar.finish_and_clear();
    Ok(reports)
}
