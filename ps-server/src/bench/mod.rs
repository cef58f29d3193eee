//! Benchmarks between two processes, through the public interfaces alone.
//!
//! [`measure`] has the one timing loop. [`messages`] and [`tables`] give it operations to time, and
//! [`peer`] is the other process.

mod keys;
mod machine;
mod measure;
mod messages;
mod peer;
mod report;
mod tables;

use std::process::Command;

use anyhow::Result;

pub(crate) use self::machine::check_cpus;
pub(crate) use self::machine::describe as describe_machine;
use self::peer::Peer;
use self::report::Report;
use crate::cli::bench::Args;

/// What to measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Test {
    /// A message and its echo
    Ping,
    /// Messages one way, as fast as they go
    Stream,
    /// Reading rows of a filled table
    Pull,
    /// Updating rows of a filled table with Adagrad, until applied
    Push,
    /// Pushing new keys to an empty table, with a line for each tenth of --rows
    Grow,
    /// The CPU that a server uses while its clients do nothing
    Idle,
}

impl Test {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ping => "ping",
            Self::Stream => "stream",
            Self::Pull => "pull",
            Self::Push => "push",
            Self::Grow => "grow",
            Self::Idle => "idle",
        }
    }

    pub fn uses_tables(self) -> bool {
        !matches!(self, Self::Ping | Self::Stream)
    }
}

/// Runs one end of a test. `myself` starts another copy of the `sparsewire` command.
pub(crate) fn run(args: &Args, myself: Command) -> Result<()> {
    machine::allow_many_descriptors();
    if let Some(address) = &args.listen {
        return peer::listen(args, address);
    }
    let mut report = Report::new(args)?;
    let peer = match &args.connect {
        Some(address) => Peer::at(address),
        None => Peer::start(args, myself)?,
    };
    match args.test {
        Test::Ping | Test::Stream => messages::run(args, &peer, &mut report),
        Test::Pull | Test::Push => tables::run(args, &peer, &mut report),
        Test::Grow => tables::grow(args, &peer, &mut report),
        Test::Idle => tables::idle(args, &peer, &mut report),
    }
}
