//! Runs perftest between two hosts, for figures that owe nothing to this project.

use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use sparsewire::{Error, ErrorKind, Result};
use sparsewire_job::deadline::TICK;
use sparsewire_transport::rdma::Report;

use super::timing::{PING_BYTES, STREAM_BYTES};

const ITERATIONS: &str = "1000";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Program {
    SendLatency,
    WriteBandwidth,
}

/// The RDMA port that perftest is given.
pub(super) struct Port {
    device: String,
    number: u8,
    /// On RoCE.
    gid_index: Option<u8>,
}

impl Port {
    /// The first of the fastest that are usable.
    pub fn best(report: &Report) -> Option<Self> {
        let ports = report
            .devices
            .iter()
            .flat_map(|device| device.ports.iter().map(move |port| (device, port)));
        let usable = ports.filter(|(_, port)| port.problem.is_none());
        let (device, port) = usable.min_by_key(|(_, port)| std::cmp::Reverse(port.rate_mbps))?;
        let gid = port.gid.as_ref().filter(|_| port.link_layer == "Ethernet");
        Some(Self {
            device: device.name.clone(),
            number: port.number,
            gid_index: gid.map(|gid| gid.index),
        })
    }
}

pub(super) fn is_installed() -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_there =
        |program: Program| std::env::split_paths(&path).any(|it| it.join(program.name()).is_file());
    Program::ALL.into_iter().all(is_there)
}

/// One side of perftest, which ends when this is dropped.
pub(super) struct Running {
    child: Child,
    output: File,
}

impl Running {
    fn start(command: &mut Command) -> io::Result<Self> {
        // A container may have no directory to write to.
        let output = File::from(memfd_create("perftest", MemfdFlags::CLOEXEC)?);
        command
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?);
        Ok(Self {
            child: command.spawn()?,
            output,
        })
    }

    /// What it has printed, if it ends by `deadline`.
    fn finish(mut self, deadline: Instant) -> io::Result<String> {
        while self.child.try_wait()?.is_none() {
            if Instant::now() >= deadline {
                return Err(io::Error::other("it did not end in time"));
            }
            std::thread::sleep(TICK);
        }
        let mut bytes = Vec::new();
        self.output.rewind()?;
        (&self.output).take(1 << 20).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Program {
    pub const ALL: [Self; 2] = [Self::SendLatency, Self::WriteBandwidth];

    fn name(self) -> &'static str {
        match self {
            Self::SendLatency => "ib_send_lat",
            Self::WriteBandwidth => "ib_write_bw",
        }
    }

    fn bytes(self) -> usize {
        match self {
            Self::SendLatency => PING_BYTES,
            Self::WriteBandwidth => STREAM_BYTES,
        }
    }

    fn command(self, port: &Port, tcp_port: u16) -> Command {
        let mut command = Command::new(self.name());
        command
            .args(["-d", &port.device, "-i", &port.number.to_string()])
            .args(
                port.gid_index
                    .iter()
                    .flat_map(|index| ["-x".into(), index.to_string()]),
            )
            .args(["-p", &tcp_port.to_string(), "-s", &self.bytes().to_string()])
            .args(["-n", ITERATIONS, "-F"])
            .args(matches!(self, Self::WriteBandwidth).then_some("--report_gbits"));
        command
    }

    /// Starts the side that waits, and says at which TCP port.
    pub fn wait(self, port: &Port) -> Result<(Running, u16)> {
        let start = || {
            let tcp_port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
            Ok((Running::start(&mut self.command(port, tcp_port))?, tcp_port))
        };
        start().map_err(failed)
    }

    /// Runs the other side, and gives a round trip's median in microseconds, or gigabits a second.
    pub fn measure(
        self,
        port: &Port,
        (host, tcp_port): (&str, u16),
        limit: Duration,
    ) -> Result<f64> {
        let start = Instant::now();
        loop {
            let running = Running::start(self.command(port, tcp_port).arg(host));
            let output = running
                .and_then(|it| it.finish(start + limit))
                .map_err(failed)?;
            if let Some(figure) = self.figure(&output) {
                return Ok(figure);
            }
            // The first side may not listen yet.
            if !output.contains("Couldn't connect") || start.elapsed() >= limit / 4 {
                let lines =
                    Vec::from_iter(output.lines().map(str::trim).filter(|it| !it.is_empty()));
                let last = lines[lines.len().saturating_sub(4)..].join(" / ");
                return Err(failed(io::Error::other(format!(
                    "it gave no result: {last:.500}"
                ))));
            }
            std::thread::sleep(TICK);
        }
    }

    fn figure(self, output: &str) -> Option<f64> {
        let size = self.bytes().to_string();
        let row = output
            .lines()
            .find(|line| line.split_whitespace().next() == Some(&size))?;
        let column = |index| {
            row.split_whitespace()
                .nth(index)?
                .parse::<f64>()
                .ok()
                .filter(|it| it.is_finite())
        };
        match self {
            // It prints half of a round trip.
            Self::SendLatency => Some(column(4)? * 2.0),
            Self::WriteBandwidth => column(3),
        }
    }
}

fn failed(cause: io::Error) -> Error {
    Error::new(ErrorKind::Other, cause.to_string())
}

/// What one program gave.
#[derive(Serialize)]
pub(super) struct Figure {
    program: &'static str,
    bytes: usize,
    value: Option<f64>,
    unit: &'static str,
    error: Option<String>,
}

impl Figure {
    pub fn new(program: Program, outcome: Result<f64, String>) -> Self {
        Self {
            program: program.name(),
            bytes: program.bytes(),
            value: outcome.as_ref().ok().copied(),
            unit: match program {
                Program::SendLatency => "us a round trip",
                Program::WriteBandwidth => "Gb/s",
            },
            error: outcome.err(),
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.value {
            Some(value) => write!(f, "{} {value:.2} {}", self.program, self.unit),
            None => write!(
                f,
                "{}: {}",
                self.program,
                self.error.as_deref().unwrap_or_default()
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_figure_is_the_typical_round_trip_or_the_average_bandwidth() {
        let latency = " #bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec]\n 8 1000 0.9 7.1 1.25 1.3\n";
        let bandwidth = " #bytes #iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps]\n 65536 1000 97.2 96.5 0.18\n";
        assert_eq!(Program::SendLatency.figure(latency), Some(2.5));
        assert_eq!(Program::WriteBandwidth.figure(bandwidth), Some(96.5));
        assert_eq!(
            Program::WriteBandwidth.figure("Couldn't connect to a:1\n"),
            None
        );
    }

    #[test]
    fn a_side_that_hangs_is_given_up_and_ended() {
        let running = Running::start(Command::new("sleep").arg("600")).unwrap();
        let process = format!("/proc/{}", running.child.id());
        assert!(running.finish(Instant::now()).is_err());
        assert!(!std::path::Path::new(&process).exists());
    }
}
