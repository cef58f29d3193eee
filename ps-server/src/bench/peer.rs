//! The other process: starting it, and being it.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use signal_hook::consts::{SIGINT, SIGTERM};
use sparsewire_transport::{ErrorKind, Listener};

use super::{machine, messages};
use crate::cli::bench::Args;
use crate::{Server, ServerConfig};

const READY: &str = "listening on ";
const START_TIMEOUT: Duration = Duration::from_secs(120);
/// How often a listener looks for a reason to stop. Each look can disturb one sample.
const STOP_CHECK: Duration = Duration::from_millis(250);

/// The process at the other end. One that was started here ends when this is dropped.
pub(super) struct Peer {
    address: String,
    child: Option<Child>,
}

impl Peer {
    pub fn at(address: &str) -> Self {
        Self {
            address: address.into(),
            child: None,
        }
    }

    pub fn start(args: &Args, mut command: Command) -> Result<Self> {
        command.args([
            "bench",
            args.test.name(),
            "--listen",
            "127.0.0.1:0",
            "--with-parent",
        ]);
        command.arg(format!("--threads={}", args.threads));
        command.args(
            args.transport
                .iter()
                .map(|list| format!("--transport={list}")),
        );
        command.args(args.spin.iter().map(|spin| format!("--spin={spin}")));
        command.args(args.peer_cpu.iter().map(|cpu| format!("--cpu={cpu}")));
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.context("cannot start the peer process")?;
        let output = child.stdout.take().context("the peer has no output")?;
        let mut peer = Self {
            address: String::new(),
            child: Some(child),
        };

        let (sender, receiver) = std::sync::mpsc::channel();
        thread::Builder::new().spawn(move || {
            let mut lines = BufReader::new(output).lines().map_while(Result::ok);
            _ = sender.send(lines.find_map(|line| Some(line.strip_prefix(READY)?.to_owned())));
        })?;
        let address = receiver.recv_timeout(START_TIMEOUT).ok().flatten();
        peer.address = address.context("the peer process did not start listening")?;
        Ok(peer)
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// The CPU time that it has used, if it was started here.
    pub fn cpu_time(&self) -> Option<Duration> {
        machine::cpu_time(self.child.as_ref()?.id())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            _ = child.kill();
            _ = child.wait();
        }
    }
}

/// Serves as the peer until a signal, the parent's end or, with `--once`, the end of a run.
pub(super) fn listen(args: &Args, address: &str) -> Result<()> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    if args.with_parent {
        let stop = stop.clone();
        thread::Builder::new().spawn(move || {
            _ = io::copy(&mut io::stdin(), &mut io::sink());
            stop.store(true, Relaxed);
        })?;
    }
    if args.test.uses_tables() {
        serve_tables(args, address, &stop)
    } else {
        serve_messages(args, address, &stop)
    }
}

fn serve_tables(args: &Args, address: &str, stop: &AtomicBool) -> Result<()> {
    let config = ServerConfig::default()
        .listen(address)
        .transport(args.config()?);
    let server = Server::start(&config.threads(args.threads.into()))?;
    if !args.cpu.is_empty() {
        pin_serving_threads(args)?;
    }
    println!("{READY}{}", server.address());
    while !stop.load(Relaxed) {
        thread::sleep(STOP_CHECK);
    }
    Ok(())
}

/// Leaves the server's other threads free, so that they need not wait for a spinning one.
fn pin_serving_threads(args: &Args) -> Result<()> {
    let start = Instant::now();
    // A thread names itself once it runs.
    loop {
        let threads = machine::threads_named("sw-serve-");
        if threads.len() >= args.threads.into() {
            let mut threads = threads.into_iter().enumerate();
            return threads
                .try_for_each(|(nth, thread)| machine::pin(Some(thread), &args.cpu, nth));
        }
        ensure!(
            start.elapsed() < START_TIMEOUT,
            "cannot find the serving threads in /proc, to pin them"
        );
        thread::sleep(Duration::from_millis(1));
    }
}

fn serve_messages(args: &Args, address: &str, stop: &AtomicBool) -> Result<()> {
    let listener = Listener::bind(address, &args.config()?)?;
    println!("{READY}{}", listener.local_addr());
    let mut running: Vec<JoinHandle<Result<()>>> = Vec::new();
    let mut has_served = false;
    while !stop.load(Relaxed) {
        let accepted = listener.accept(STOP_CHECK);
        for thread in running.extract_if(.., |thread| thread.is_finished()) {
            match thread.join().ok().context("a serving thread panicked")? {
                Err(error) if args.once => return Err(error),
                Err(error) => eprintln!("sparsewire: {error:#}"),
                Ok(()) => has_served = true,
            }
        }
        match accepted {
            Ok(channel) => {
                let (cpus, nth) = (args.cpu.clone(), running.len());
                running.push(thread::Builder::new().spawn(move || {
                    machine::pin(None, &cpus, nth)?;
                    messages::serve(channel)
                })?);
            }
            Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error.into()),
            Err(_) if args.once && has_served && running.is_empty() => break,
            Err(_) => {}
        }
    }
    Ok(())
}
