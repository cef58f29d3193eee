//! The disk that cold rows move to: a log-structured tree for each table, with no journal, since spilled rows need
//! not outlast the process.
//!
//! Writes go to memory. One thread flushes the largest buffer, another compacts, and writers wait only when those
//! are behind.

mod folder;
mod shelf;

use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Sender};
use lsm_tree::{Cache, DescriptorTable};
use parking_lot::{Condvar, Mutex};
use sparsewire::{Error, ErrorKind, Result};
use sparsewire_store::{Charge, Pool, Shelf, Spill};

use self::folder::Folder;
use self::shelf::Tree;

/// The part of the memory limit that goes to the disk. Buffers and cache get three eighths of it each, and the
/// rest is for filters, merges and what the allocator wastes.
const MEMORY_SHARE: u64 = 6;
const MOST_MEMORY_BYTES: u64 = 16 << 30;
/// Reads in flight, which a disk needs many of to be fast.
const READERS: usize = 32;
const OPEN_FILES: usize = 512;
/// How often the threads look for work, and try again after a failure.
const PERIOD: Duration = Duration::from_millis(250);
/// How long a write waits for a disk that makes no progress.
const PATIENCE: Duration = Duration::from_secs(20);

type Work = Box<dyn FnOnce() + Send>;

struct Disk {
    this: Weak<Self>,
    folder: Folder,
    limit_bytes: u64,
    /// The most that all trees may have in memory, and what they have.
    buffer_bytes: u64,
    buffered_bytes: AtomicU64,
    cache: Arc<Cache>,
    files: Arc<DescriptorTable>,
    readers: Sender<Work>,
    trees: Mutex<Vec<Weak<Tree>>>,
    trees_made: AtomicU64,
    /// The space on disk, as of the last flush or compaction.
    bytes: AtomicU64,
    status: Mutex<Status>,
    has_changed: Condvar,
}

#[derive(Default)]
struct Status {
    /// Why the last flush has failed, if it has.
    failure: Option<String>,
    is_closed: bool,
}

/// Keeps a pool's disk going, until it is dropped.
pub(crate) struct Spiller {
    disk: Arc<Disk>,
    threads: Vec<JoinHandle<()>>,
    _memory: Charge,
}

impl Spiller {
    pub fn start(pool: &Arc<Pool>, directory: &Path, limit_bytes: Option<u64>) -> Result<Self> {
        let failed = |cause: io::Error| {
            Error::new(
                ErrorKind::Disk,
                format!("cannot use the spill directory {directory:?}: {cause}"),
            )
        };
        let memory = pool.set_aside((pool.limit_bytes() / MEMORY_SHARE).min(MOST_MEMORY_BYTES))?;
        let (folder, (readers, reads)) = (
            Folder::create(directory).map_err(failed)?,
            channel::unbounded::<Work>(),
        );
        let disk = Arc::new_cyclic(|this| Disk {
            this: this.clone(),
            folder,
            limit_bytes: limit_bytes.unwrap_or(u64::MAX),
            buffer_bytes: memory.bytes() / 8 * 3,
            buffered_bytes: 0.into(),
            cache: Cache::with_capacity_bytes(memory.bytes() / 8 * 3).into(),
            files: DescriptorTable::new(OPEN_FILES).into(),
            readers,
            trees: Mutex::default(),
            trees_made: 0.into(),
            bytes: 0.into(),
            status: Mutex::default(),
            has_changed: Condvar::new(),
        });
        for reads in std::iter::repeat_n(reads, READERS) {
            spawn("sw-disk-read", move || reads.iter().for_each(|read| read())).map_err(failed)?;
        }
        let mut spiller = Self {
            disk: disk.clone(),
            threads: Vec::new(),
            _memory: memory,
        };
        for (name, chore) in [
            ("sw-disk-flush", Disk::flush as fn(&Disk) -> bool),
            ("sw-disk-merge", Disk::compact),
        ] {
            let disk = disk.clone();
            spiller
                .threads
                .push(spawn(name, move || disk.repeat(chore)).map_err(failed)?);
        }
        pool.spill_to(disk);
        Ok(spiller)
    }
}

impl Drop for Spiller {
    fn drop(&mut self) {
        self.disk.status.lock().is_closed = true;
        self.disk.has_changed.notify_all();
        self.threads.drain(..).for_each(|thread| _ = thread.join());
        // A task that is still running may keep the disk until the process ends.
        _ = std::fs::remove_dir_all(self.disk.folder.path());
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(work)
}

impl Disk {
    fn trees(&self) -> Vec<Arc<Tree>> {
        self.trees.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn measure(&self) {
        self.bytes.store(
            self.trees().iter().map(|tree| tree.disk_bytes()).sum(),
            Relaxed,
        );
    }

    /// `chore` says whether it has done anything.
    fn repeat(&self, chore: fn(&Self) -> bool) {
        loop {
            let has_worked = chore(self);
            self.measure();
            let mut status = self.status.lock();
            if status.is_closed {
                return;
            } else if has_worked {
                self.has_changed.notify_all();
            } else {
                self.has_changed.wait_for(&mut status, PERIOD);
            }
        }
    }

    fn flush(&self) -> bool {
        let is_due = self.buffered_bytes.load(Relaxed) >= self.buffer_bytes / 2;
        let Some(largest) = self
            .trees()
            .into_iter()
            .max_by_key(|tree| tree.buffered_bytes())
            .filter(|_| is_due)
        else {
            self.status.lock().failure = None;
            return false;
        };
        let failure = largest.flush().err().map(|cause| cause.to_string());
        // A table that is dropped must not wait for the next try to free its space.
        drop(largest);
        let earlier = std::mem::replace(&mut self.status.lock().failure, failure.clone());
        if let Some(cause) = &failure {
            if earlier.is_none() {
                tracing::warn!("cannot move rows to disk: {cause}");
            }
            self.has_changed.notify_all();
            thread::sleep(PERIOD);
        }
        failure.is_none()
    }

    fn compact(&self) -> bool {
        let is_full = self.bytes.load(Relaxed) >= self.limit_bytes;
        self.trees()
            .iter()
            .filter(|tree| tree.compact(is_full))
            .count()
            > 0
    }

    /// With `adds_rows` it keeps to the limit, and does not wait for ever.
    fn make_room(&self, tree: &Tree, adds_rows: bool) -> io::Result<()> {
        let (start, mut status) = (Instant::now(), self.status.lock());
        loop {
            let buffered_bytes = self.buffered_bytes.load(Relaxed);
            let is_full = adds_rows && self.bytes.load(Relaxed) >= self.limit_bytes;
            if buffered_bytes >= self.buffer_bytes / 2 || is_full {
                self.has_changed.notify_all();
            }
            // No other merge runs beside that of a whole tree, which can take minutes.
            let is_behind = tree.is_behind() && !self.trees().iter().any(|it| it.is_shrinking());
            let cause = match status.failure.clone().or_else(|| tree.failure()) {
                _ if !is_full && buffered_bytes < self.buffer_bytes && !is_behind => {
                    return Ok(());
                }
                Some(failure) => failure,
                None if is_full && !self.trees().iter().any(|tree| tree.may_shrink()) => {
                    format!(
                        "it holds the {} bytes that --spill-limit allows",
                        self.limit_bytes
                    )
                }
                None if status.is_closed || (adds_rows && start.elapsed() >= PATIENCE) => {
                    format!(
                        "{:?} has taken no more for {:.0?}",
                        self.folder.path(),
                        start.elapsed()
                    )
                }
                None => {
                    self.has_changed.wait_for(&mut status, PERIOD / 25);
                    continue;
                }
            };
            return Err(io::Error::other(cause));
        }
    }
}

impl Spill for Disk {
    fn shelf(&self) -> io::Result<Arc<dyn Shelf>> {
        let path = self
            .folder
            .path()
            .join(self.trees_made.fetch_add(1, Relaxed).to_string());
        let tree = Tree::create(self.this.upgrade().expect("it is in use"), path)?;
        let mut trees = self.trees.lock();
        trees.retain(|tree| tree.strong_count() > 0);
        trees.push(Arc::downgrade(&tree));
        Ok(tree)
    }

    fn in_background(&self, work: Work) {
        _ = self.readers.send(work);
    }

    fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }
}
