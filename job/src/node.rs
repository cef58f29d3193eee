//! A server process that belongs to a launcher or to a `torchrun` worker: both sides of its start.
//!
//! It prints one line on stdout, with its address or why it failed, and watches stdin for its
//! parent's end. It ignores the signals that a scheduler sends to a whole job, since the workers
//! may answer those by saving.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::deadline::Deadline;
use crate::env::{Job, Variables};
use sparsewire_protocol::Result;
use sparsewire_transport::Config;

use crate::coordinator::Coordinator;
use crate::role::{Serve, Server};
use crate::{child, exit, failed, invalid, pods, replicas, role, spawn_thread};

pub(crate) const READY: &str = "listening on ";
const FAILED: &str = "cannot serve: ";
/// Comes before the address, from a server that has work to do after the last worker.
const SAVES: &str = "saves on exit";

/// What `launch` tells each server of a list, once all addresses are known. The first prints its
/// address again when the workers may start.
#[derive(Serialize, Deserialize)]
pub(crate) struct Listing {
    pub servers: Vec<String>,
    pub is_first: bool,
}

/// Passes `transport` on to a process that reads its settings from the environment.
pub(crate) fn pass_settings(command: &mut Command, transport: &Config) {
    let timeout = transport.get_timeout().as_secs_f64();
    command
        .env("SPARSEWIRE_TOKEN", transport.get_token().unwrap_or(""))
        .env("SPARSEWIRE_TRANSPORT", transport.get_transports().join(","))
        .env("SPARSEWIRE_TIMEOUT", timeout.min(1e9).to_string());
}

/// Starts this node's server from a `torchrun` worker. Unless the result is called, it ends again.
pub fn start(
    cli: &[OsString],
    transport: &Config,
    deadline: &Deadline,
) -> Result<Box<dyn FnOnce()>> {
    let mut command = child::command(cli)?;
    command.arg("torchrun-server");
    pass_settings(&mut command, transport);
    let timeout = deadline.timeout().as_secs_f64().min(1e9);
    command.env("SPARSEWIRE_ROUND_TIMEOUT", timeout.to_string());
    let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut server = spawned.map_err(|cause| child::cannot_run(&command, &cause))?;
    let mut stdin = server.stdin.take().expect("it is piped");
    let stdout = server.stdout.take().expect("it is piped");
    let reaper = spawn_thread("sw-reap", move || {
        server.wait().is_ok_and(|it| it.success())
    })?;
    let (line, saves) = deadline.wait_for("this node's server", move || {
        let lines = BufReader::new(stdout).lines().map_while(Result::ok);
        let mut saves = false;
        let mut lines = lines.inspect(|line| saves |= line == SAVES);
        (
            lines.find(|line| line.starts_with(READY) || line.starts_with(FAILED)),
            saves,
        )
    })?;
    let timeout = deadline.timeout();
    let confirm = move || {
        _ = stdin.write_all(b"\n");
        if saves {
            exit::await_server(reaper, timeout);
        }
    };
    let cause = match line.as_deref().map(|line| line.strip_prefix(FAILED)) {
        Some(None) => return Ok(Box::new(confirm)),
        Some(Some(cause)) => cause,
        None => "it ended without a word",
    };
    Err(failed("cannot start this node's server", cause))
}

/// The process that [`start`] starts. It ends once every worker's process has.
pub fn serve_torchrun(transport: &Config, start: Serve<'_>) -> Result<u8> {
    child::outlast_signals()?;
    let is_abandoned = Arc::new(AtomicBool::new(false));
    let flag = is_abandoned.clone();
    spawn_thread("sw-parent", move || {
        flag.store(std::io::stdin().read_exact(&mut [0]).is_err(), SeqCst);
    })?;
    let interrupt = Arc::new(move || is_abandoned.load(SeqCst));
    let deadline = Deadline::new(crate::deadline::timeout_from_env()?, Some(interrupt));
    let variables = Variables::of_process();
    let Some(Job::Torchrun(mut meeting, place)) = Job::find(&variables)? else {
        return Err(invalid("this command is for a worker of torchrun to run"));
    };
    pods::adjust(&mut meeting, place, &variables, transport, &deadline)?;
    let index = place.local.map(|(_, node)| node);
    let started = (index.unwrap_or(place.rank) == 0)
        .then(|| Coordinator::start(&meeting, transport, &deadline))
        .transpose()
        .and_then(|coordinator| {
            let server =
                role::start_server(start, transport, &meeting, index, &variables, &deadline)?;
            Ok((coordinator, server))
        });
    let (coordinator, (mut server, member)) = match started {
        Ok(started) => started,
        Err(error) => {
            _ = writeln!(std::io::stdout(), "{FAILED}{error}");
            return Ok(1);
        }
    };
    if server.saves_on_exit() {
        _ = writeln!(std::io::stdout(), "{SAVES}");
    }
    announce(server.address());
    let mut attendee = role::attend(&mut *server, &meeting, &member, transport, &deadline)?;
    let outcome = loop {
        match attendee.has_ended(Duration::from_secs(60)) {
            Ok(false) => {}
            ended => break ended.map(drop),
        }
    };
    attendee.leave(&outcome);
    role::first_failure(outcome, server.finish())?;
    let timeout = Some(transport.get_timeout());
    coordinator.map_or(Ok(()), |coordinator| coordinator.finish(timeout))?;
    Ok(0)
}

fn announce(address: &str) {
    _ = writeln!(std::io::stdout(), "{READY}{address}");
}

/// Runs a server of a `launch` without replicas, until its stdin ends.
pub fn serve_listed(start: impl FnOnce() -> Result<Box<dyn Server>>) -> Result<()> {
    child::outlast_signals()?;
    crate::resources::raise_descriptor_limit();
    let mut server = start()?;
    announce(server.address());
    let Some(Listing { servers, is_first }) = replicas::read_line()? else {
        return Ok(());
    };
    let drain = || _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    let parent = Arc::new(spawn_thread("sw-parent", drain)?);
    let first = servers.first().cloned().unwrap_or_default();
    if is_first {
        let parent = parent.clone();
        server.lead(servers, Some(Arc::new(move || parent.is_finished())))?;
        announce(server.address());
    }
    server.begin(&first)?;
    drain();
    server.finish()
}

/// Runs a replicated server of `launch`, and returns it when its stdin has ended. `start` is given what tells the launcher
/// the address.
pub fn serve_launched<S>(start: impl FnOnce(&dyn Fn(&str)) -> Result<S>) -> Result<S> {
    child::outlast_signals()?;
    crate::resources::raise_descriptor_limit();
    let server = start(&announce)?;
    _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    Ok(server)
}
