//! Tells a worker's descendants from the worker.
//!
//! They inherit its environment, and so does a worker from a wrapper script, so variables cannot
//! tell. Instead a worker keeps a sleeping thread that is named for its job, and a process that
//! joins looks for such a thread among its ancestors. A fork does not copy it, and no other process
//! can forge it or take its name.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};

use xxhash_rust::xxh3::xxh3_64;

use sparsewire_protocol::{Error, ErrorKind, Result};

/// Shows that this process is a worker, until it is dropped.
pub(crate) struct Mark {
    thread: Thread,
    is_dropped: Arc<AtomicBool>,
}

/// Within the 15 bytes that the kernel keeps.
fn name(key: &str) -> String {
    format!("sw-{:012x}", xxh3_64(key.as_bytes()) >> 16)
}

impl Mark {
    /// Marks this process as the worker that `key` describes.
    pub fn new(key: &str) -> Result<Self> {
        let is_dropped = Arc::new(AtomicBool::new(false));
        let (theirs, (started, has_started)) = (is_dropped.clone(), mpsc::channel::<()>());
        let spawned = thread::Builder::new().name(name(key)).spawn(move || {
            drop(started);
            while !theirs.load(SeqCst) {
                thread::park();
            }
        });
        let handle = spawned.map_err(|cause| {
            Error::new(ErrorKind::Other, format!("cannot start a thread: {cause}"))
        })?;
        // A thread takes its name as it starts.
        _ = has_started.recv();
        let thread = handle.thread().clone();
        Ok(Self { thread, is_dropped })
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        self.is_dropped.store(true, SeqCst);
        self.thread.unpark();
    }
}

/// Whether an ancestor is the worker that `key` describes.
pub(crate) fn descends_from_worker(key: &str) -> bool {
    /// Process ids can be reused during the walk, which could then go round in a circle.
    const MAX_DEPTH: usize = 256;
    let name = name(key);
    // From "self", since `/proc` may number processes as an outer PID namespace does.
    let ancestors = std::iter::successors(parent("self"), |pid| parent(pid));
    ancestors.take(MAX_DEPTH).any(|pid| has_thread(&pid, &name))
}

fn has_thread(pid: &str, name: &str) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task"));
    let threads = threads.into_iter().flatten().flatten();
    let mut names = threads.flat_map(|thread| fs::read(thread.path().join("comm")));
    names.any(|found| found.trim_ascii_end() == name.as_bytes())
}

fn parent(pid: &str) -> Option<String> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields
        .nth(1)
        .filter(|&parent| parent != "0")
        .map(Into::into)
}
