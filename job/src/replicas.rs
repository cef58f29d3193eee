//! A launch whose servers are one replicated cluster: what its processes are told, and its own etcd.
//!
//! A server binds its address and prints it. Once all addresses are known, it reads an [`Enrolment`] from stdin.

use std::io::Write;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sparsewire_protocol::{Result, from_json};

use crate::deadline::TICK;
use crate::{child, failed, invalid, node, spawn_thread};

/// How long etcd may take to start.
const START_UP: Duration = Duration::from_secs(60);
/// Where etcd listens, in a directory that only this user can enter.
const SOCKET: &str = "localhost:0";
const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// The cluster of one job.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    /// Its name in etcd.
    pub name: String,
    /// The address of the job's own etcd, and the password of its user `root`.
    pub etcd: Option<(String, String)>,
}

impl std::fmt::Debug for Cluster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Cluster({:?})", self.name)
    }
}

/// What a launched server needs to join.
#[derive(Serialize, Deserialize)]
pub struct Enrolment {
    /// What it joins.
    pub cluster: Cluster,
    /// Where the others reach it.
    pub address: String,
    /// The job's servers, on all nodes.
    pub servers: usize,
    /// Copies of each shard.
    pub replicas: usize,
}

/// Reads what the launcher has written, unless it has ended first.
pub fn read_line<T: DeserializeOwned>() -> Result<Option<T>> {
    let line = std::io::stdin().lines().next().and_then(Result::ok);
    line.map(|line| from_json(line.as_bytes())).transpose()
}

/// Refuses a launch that would need an etcd, if there is none.
pub(crate) fn require_etcd() -> Result<()> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_there = |directory: std::path::PathBuf| {
        let metadata = directory.join("etcd").metadata();
        metadata.is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    if std::env::split_paths(&path).any(is_there) {
        return Ok(());
    }
    Err(invalid(
        "--replicas needs etcd, and there is none on the PATH. Install it with `apt install etcd-server` or `conda install -c conda-forge etcd`, or name a running one with --etcd",
    ))
}

/// Ends its process when it is dropped.
struct Etcd(Child);

impl Etcd {
    fn start() -> Result<Self> {
        let (url, peer) = (format!("unix://{SOCKET}"), "unix://peer:0");
        // One that was killed has left it.
        _ = std::fs::remove_file(SOCKET);
        let mut command = Command::new("etcd");
        command
            .args([
                "--name=job",
                "--data-dir=data",
                "--logger=zap",
                "--log-level=fatal",
            ])
            .args([
                "--listen-client-urls",
                &url,
                "--advertise-client-urls",
                &url,
            ])
            .args([
                "--listen-peer-urls",
                peer,
                "--initial-advertise-peer-urls",
                peer,
            ])
            .arg(format!("--initial-cluster=job={peer}"))
            .args(["--heartbeat-interval=20", "--election-timeout=200"])
            // The password is random, so its hash need not be slow.
            .args(["--auto-compaction-retention=10m", "--bcrypt-cost=4"])
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        // They would be settings, or conflict with these.
        for (name, _) in
            std::env::vars_os().filter(|it| it.0.as_encoded_bytes().starts_with(b"ETCD_"))
        {
            command.env_remove(name);
        }
        if cfg!(target_arch = "aarch64") {
            // Before version 3.5, etcd refuses to start there without it.
            command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        command
            .spawn()
            .map(Self)
            .map_err(|cause| child::cannot_run(&command, &cause))
    }

    fn has_ended(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Joins each connection to etcd. The port is never free, so no other process can take it and be sent the password.
fn relay(listener: &TcpListener) {
    let join = |outer: TcpStream| {
        let inner = UnixStream::connect(SOCKET)?;
        outer.set_nodelay(true)?;
        std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, || {
                _ = std::io::copy(&mut &outer, &mut &inner);
                inner.shutdown(Shutdown::Both)
            })?;
            _ = std::io::copy(&mut &inner, &mut &outer);
            outer.shutdown(Shutdown::Both)
        })
    };
    for connection in listener.incoming() {
        match connection {
            Ok(outer) => _ = spawn_thread("sw-relay", move || join(outer)),
            Err(_) => std::thread::sleep(TICK),
        }
    }
}

/// The process that keeps a launch's etcd running, until its stdin ends. `secure` is given etcd's address and
/// the password, and says whether etcd has answered and now requires that.
pub fn serve_etcd(listen: &str, secure: impl Fn(SocketAddr, &str) -> Result<bool>) -> Result<u8> {
    child::outlast_signals()?;
    let Some(password) = read_line::<String>()? else {
        return Ok(0);
    };
    let (sender, end) = mpsc::channel();
    spawn_thread("sw-parent", move || {
        sender.send(std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).is_ok())
    })?;
    let goes_on = |time| end.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
    let directory = tempfile::Builder::new()
        .prefix("sparsewire-etcd-")
        .permissions(std::fs::Permissions::from_mode(0o700))
        .tempdir()
        .map_err(|cause| failed("cannot make a directory for etcd", cause))?;
    std::env::set_current_dir(&directory)
        .map_err(|cause| failed("cannot enter etcd's directory", cause))?;
    let bound = TcpListener::bind(listen).and_then(|it| Ok((it.local_addr()?, it)));
    let (address, listener) =
        bound.map_err(|cause| failed("cannot find a port for etcd", cause))?;
    spawn_thread("sw-relay", move || relay(&listener))?;
    let (start, mut etcd) = (Instant::now(), Etcd::start()?);
    while !secure(address, &password)? {
        if start.elapsed() >= START_UP || etcd.has_ended() {
            return Err(failed(
                "cannot start etcd",
                "it does not answer. Version 3.4 or later is needed",
            ));
        } else if !goes_on(TICK / 2) {
            return Ok(0);
        }
    }
    _ = writeln!(std::io::stdout(), "{}{address}", node::READY);
    while goes_on(RESTART_PAUSE) {
        if etcd.has_ended() {
            tracing::warn!("etcd has ended, and is started again");
            etcd = Etcd::start()?;
        }
    }
    Ok(0)
}
