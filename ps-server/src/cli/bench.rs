//! `sparsewire bench`: its flags, and which of them go together.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;
use sparsewire::limits::{MAX_DIM, MAX_FRAME_BYTES, MAX_IN_FLIGHT};
use sparsewire_transport::Config;

use super::size::parse_bytes;
use crate::bench::{self, Test};

/// Measure latency and throughput between two processes.
///
/// Alone it starts its own peer. For two hosts, run it with --listen on one and --connect on the
/// other. Times are whole round trips unless they are labelled as half.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to measure
    pub test: Test,

    /// The transports to try, in order [default: SPARSEWIRE_TRANSPORT, or shm,rdma,tcp]
    #[arg(long, value_name = "LIST", help_heading = "Ends")]
    pub transport: Option<String>,
    /// Be the peer, until signalled. A peer of ping also serves stream; one of pull, the other tests
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["connect", "peer_cpu"], help_heading = "Ends")]
    pub listen: Option<String>,
    /// Measure against this peer. For tables it may be any server
    #[arg(long, value_name = "ADDR", help_heading = "Ends")]
    pub connect: Option<String>,
    /// With --listen, for ping and stream: exit after one run
    #[arg(long, requires = "listen", help_heading = "Ends")]
    pub once: bool,
    /// Without a token, let in anyone: other users, and other hosts if --listen allows
    #[arg(long, requires = "listen", help_heading = "Ends")]
    pub insecure: bool,
    /// How to wait [default: SPARSEWIRE_SPIN, or adaptive]
    #[arg(long, value_name = "HOW", value_parser = ["adaptive", "always", "never"], help_heading = "Ends")]
    pub spin: Option<String>,
    /// Pin this end's busy threads to these cores, in turn
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        help_heading = "Ends"
    )]
    pub cpu: Vec<usize>,
    /// The same for the peer that it starts, and for --pushers
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        help_heading = "Ends"
    )]
    pub peer_cpu: Vec<usize>,
    /// The peer's serving threads, for tables
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=1024), help_heading = "Ends")]
    pub threads: u16,
    /// Exit when standard input ends, which it does when the parent dies.
    #[arg(long, hide = true, requires = "listen")]
    pub with_parent: bool,

    /// Operations that each client times [default: as many as fit in --seconds]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=1 << 32), help_heading = "Load")]
    pub iters: Option<u64>,
    /// How long to measure each size
    #[arg(long, value_name = "S", default_value = "1", value_parser = parse_seconds, conflicts_with = "iters", help_heading = "Load")]
    pub seconds: Duration,
    /// Untimed operations first [default: a tenth of the run]
    #[arg(long, value_name = "N", help_heading = "Load")]
    pub warmup: Option<u64>,
    /// Operations that each client keeps in flight [default: 1; for stream, 4 bursts]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_IN_FLIGHT as i64), help_heading = "Load")]
    pub depth: Option<u16>,
    /// Clients, each with a thread and a connection of its own
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=1024), help_heading = "Load")]
    pub clients: u16,
    /// Start this many operations a second on each client, and time each from when it was due
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000_000), help_heading = "Load")]
    pub rate: Option<u32>,
    /// Run every power of two, up to 4 MiB or 16,384 keys
    #[arg(long, conflicts_with_all = ["size", "keys"], help_heading = "Load")]
    pub sweep: bool,
    /// Check every byte or value, not only sequence numbers and a batch's first and last row
    #[arg(long, help_heading = "Load")]
    pub check: bool,

    /// Message sizes, such as 8,64KiB [default: 8; for stream, 64KiB]
    #[arg(long, value_name = "BYTES", value_delimiter = ',', value_parser = parse_bytes, help_heading = "Messages")]
    pub size: Vec<u64>,
    /// Messages to a sample. ping gives their mean, which hides the clock's cost and the tail;
    /// stream gives the time until the last is acknowledged [default: 1; for stream, up to 1,024]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), help_heading = "Messages")]
    pub burst: Option<u32>,

    /// Keys in a call, such as 64,1024 [default: 1024]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = value_parser!(u64).range(1..), help_heading = "Tables")]
    pub keys: Vec<u64>,
    /// Values in a row
    #[arg(long, value_name = "D", default_value_t = 32, value_parser = value_parser!(u32).range(1..=MAX_DIM as i64), help_heading = "Tables")]
    pub dim: u32,
    /// Rows in the table, such as 4Mi or 40000000
    #[arg(long, value_name = "R", default_value = "1Mi", value_parser = parse_rows, help_heading = "Tables")]
    pub rows: u64,
    /// Draw keys from Zipf's law with this exponent, not uniformly [default: 0.99]
    #[arg(long, value_name = "EXPONENT", num_args = 0..=1, default_missing_value = "0.99", help_heading = "Tables")]
    pub zipf: Option<f64>,
    /// Use a bounded table, not a sparse one
    #[arg(long, help_heading = "Tables")]
    pub bounded: bool,
    /// Pull through the server even when its memory could be read
    #[arg(long, help_heading = "Tables")]
    pub no_mapped_reads: bool,
    /// Further clients that push keys of the same law meanwhile, and sleep while they wait
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u16).range(..=1024), help_heading = "Tables")]
    pub pushers: u16,
    /// Further clients that stay connected and do nothing [default: 0; for idle, 64]
    #[arg(long, value_name = "N", help_heading = "Tables")]
    pub idle_clients: Option<u16>,
    /// Leave the table on the server under this name, so that the next run need not fill it
    #[arg(
        long,
        value_name = "NAME",
        requires = "connect",
        help_heading = "Tables"
    )]
    pub table: Option<String>,

    /// Print one JSON object a line
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Write every sample to this CSV file
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub samples: Option<PathBuf>,
}

fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|s| (1e-6..=1e6).contains(s));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "give a number of seconds above 0, such as 0.5".into())
}

fn parse_rows(text: &str) -> Result<u64, String> {
    let rows = parse_bytes(text).ok();
    rows.filter(|rows| (1..=1 << 40).contains(rows))
        .ok_or_else(|| "give a number of rows above 0, such as 100000 or 4Mi".into())
}

impl Args {
    /// The transport's settings for this end.
    pub fn config(&self) -> Result<Config> {
        let mut config = Config::from_env()?.insecure(self.insecure);
        if let Some(list) = &self.transport {
            config = config.transports(list)?;
        }
        if let Some(spin) = &self.spin {
            config = config.spin(spin.parse()?);
        }
        Ok(config)
    }

    /// The bytes in a message or the keys in a call, for each line of the result.
    pub fn amounts(&self) -> Vec<usize> {
        let (given, default, last_power) = match self.test {
            Test::Ping => (&self.size, 8, 22),
            Test::Stream => (&self.size, 64 << 10, 22),
            _ => (&self.keys, 1024, 14),
        };
        match given[..] {
            [] if self.sweep => (0..=last_power).map(|power| 1 << power).collect(),
            [] => vec![default],
            _ => given.iter().map(|&amount| amount as usize).collect(),
        }
    }

    /// Operations in flight on each client.
    pub fn depth(&self) -> usize {
        let default = if self.test == Test::Stream { 4 } else { 1 };
        self.depth.unwrap_or(default).into()
    }

    /// Refuses a flag that would be ignored, as the result would not be what was asked for.
    fn validate(&self) -> Result<()> {
        use Test::{Grow, Idle, Ping, Pull, Push, Stream};
        let timed = &[Ping, Stream, Pull, Push][..];
        let flags: [(&str, bool, &[Test]); 15] = [
            ("--size", !self.size.is_empty(), &[Ping, Stream]),
            ("--burst", self.burst.is_some(), &[Ping, Stream]),
            ("--once", self.once, &[Ping, Stream]),
            ("--keys", !self.keys.is_empty(), &[Pull, Push, Grow]),
            ("--zipf", self.zipf.is_some(), &[Pull, Push]),
            ("--bounded", self.bounded, &[Pull, Push]),
            ("--pushers", self.pushers > 0, &[Pull, Push]),
            ("--table", self.table.is_some(), &[Pull, Push]),
            ("--no-mapped-reads", self.no_mapped_reads, &[Pull, Push]),
            (
                "--idle-clients",
                self.idle_clients.is_some(),
                &[Pull, Push, Grow, Idle],
            ),
            (
                "--connect",
                self.connect.is_some(),
                &[Ping, Stream, Pull, Push, Grow],
            ),
            ("--sweep", self.sweep, timed),
            ("--clients", self.clients > 1, timed),
            ("--iters", self.iters.is_some(), timed),
            ("--warmup", self.warmup.is_some(), timed),
        ];
        for (flag, given, tests) in flags {
            let test = self.test.name();
            ensure!(
                !given || tests.contains(&self.test),
                "{flag} does not apply to {test}"
            );
        }
        ensure!(
            self.test != Grow || self.keys.len() < 2,
            "grow takes one number for --keys"
        );
        ensure!(
            self.zipf
                .is_none_or(|exponent| (0.0..=10.0).contains(&exponent)),
            "--zipf must be from 0 to 10"
        );
        ensure!(
            self.test != Ping || self.burst.unwrap_or(1) == 1 || self.depth() == 1,
            "ping takes --burst or --depth, not both"
        );
        let unit_bytes = if self.test.uses_tables() {
            self.dim as usize * 4 + 8
        } else {
            1
        };
        for amount in self.amounts() {
            ensure!(
                amount.saturating_mul(unit_bytes) <= MAX_FRAME_BYTES,
                "a message would be over the limit of 1 GiB: lower --size, --keys or --dim"
            );
        }
        bench::check_cpus(&self.cpu)?;
        bench::check_cpus(&self.peer_cpu)
    }
}

pub(super) fn run(args: Args, myself: std::process::Command) -> Result<u8> {
    args.validate()?;
    bench::run(&args, myself).map(|()| 0)
}
