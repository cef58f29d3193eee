//! The `sparsewire` command.

pub(crate) mod bench;
mod checkpoint;
mod cluster;
mod doctor;
mod launch;
pub(crate) mod serve;
mod size;
mod stats;

use std::ffi::OsString;

use clap::{Parser, Subcommand};
use tracing::level_filters::LevelFilter;

pub use self::size::parse_bytes;

/// A low-latency parameter server over shared memory, RDMA and TCP.
#[derive(Parser)]
#[command(name = "sparsewire", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Serve(Box<serve::Args>),
    Stats(stats::Args),
    Cluster(cluster::Args),
    Checkpoint(checkpoint::Args),
    Bench(Box<bench::Args>),
    Doctor(doctor::Args),
    #[command(flatten)]
    Job(launch::Command),
}

/// Runs the command, and returns its exit status. The first argument is the program's name.
pub fn run(args: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    let program = std::env::current_exe().unwrap_or_else(|_| "sparsewire".into());
    run_as(&[program.into()], args)
}

/// Like [`run`], for a program that is not itself the `sparsewire` command. `command` is how to run
/// that command in another process, such as `["python", "-m", "sparsewire"]`.
pub fn run_as(
    command: &[OsString],
    args: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> u8 {
    let cli = match Cli::try_parse_from(args) {
        Ok(cli) => cli,
        Err(error) => {
            _ = error.print();
            return error.exit_code() as u8;
        }
    };
    let result = start_logging().and_then(|()| match cli.command {
        Command::Serve(args) => serve::run(*args),
        Command::Cluster(args) => cluster::run(args),
        Command::Checkpoint(args) => checkpoint::run(args),
        Command::Stats(args) => stats::run(args),
        Command::Bench(args) => bench::run(*args, sparsewire_job::child::command(command)?),
        Command::Doctor(args) => doctor::run(args, command),
        Command::Job(job) => launch::run(job, command),
    });
    result.unwrap_or_else(|error| {
        eprintln!("sparsewire: {error:#}");
        1
    })
}

/// Logs to stderr at the level in `SPARSEWIRE_LOG`, by default `warn`, unless the program already
/// has a `tracing` subscriber.
pub fn start_logging() -> anyhow::Result<()> {
    let level = std::env::var("SPARSEWIRE_LOG").unwrap_or_default();
    let level = match level.trim() {
        "" => LevelFilter::WARN,
        name => name.parse().map_err(|_| {
            anyhow::anyhow!(
                "SPARSEWIRE_LOG must be off, error, warn, info, debug or trace, not {name:?}"
            )
        })?,
    };
    _ = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .fmt_fields(crate::metrics::text::log_fields())
        .with_writer(std::io::stderr)
        .try_init();
    Ok(())
}
