//! Tells a worker's descendants from the worker.
//!
//! They inherit its environment, and so does a worker from a wrapper script, so variables cannot
//! tell. Instead a worker holds an abstract Unix socket named for its job and its process id, and a
//! process that joins looks for such a socket among its ancestors.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::{fs, io};

use xxhash_rust::xxh3::xxh3_64;

/// Shows that this process is a worker, until it is dropped.
pub(super) struct Mark {
    _socket: UnixDatagram,
}

fn name(key: &str, pid: u32) -> io::Result<SocketAddr> {
    // Containers that share a network have process ids in common.
    let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    let hash = xxh3_64(format!("{key} {}", namespace.display()).as_bytes());
    SocketAddr::from_abstract_name(format!("sparsewire-worker-{hash:016x}-{pid}"))
}

/// Marks this process as the worker that `key` describes, unless it is marked already.
pub(super) fn mark(key: &str) -> Option<Mark> {
    let socket = UnixDatagram::bind_addr(&name(key, std::process::id()).ok()?).ok()?;
    // Nothing is ever read, so nothing may be queued.
    _ = socket.shutdown(std::net::Shutdown::Read);
    Some(Mark { _socket: socket })
}

/// Whether an ancestor is the worker that `key` describes.
pub(super) fn descends_from_worker(key: &str) -> bool {
    /// Process ids can be reused during the walk, which could then go round in a circle.
    const MAX_DEPTH: usize = 256;
    let is_marked = |pid| UnixDatagram::unbound()?.connect_addr(&name(key, pid)?);
    let first = std::os::unix::process::parent_id();
    let ancestors = std::iter::successors(Some(first), |&pid| parent(pid));
    ancestors.take(MAX_DEPTH).any(|pid| is_marked(pid).is_ok())
}

fn parent(pid: u32) -> Option<u32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.nth(1)?.parse().ok().filter(|&parent| parent != 0)
}
