//! The disk that cold rows move to: for each table a file of fixed-size records, cut into
//! [partitions](partition) by the keys' positions.
//!
//! A read takes one direct transfer, and a request's reads are in flight together. Writes go to memory, and one thread
//! [flushes](flush) them. Nothing is synced, since spilled rows need not outlast the process.

mod channel;
mod flush;
mod folder;
mod partition;
mod queue;
mod recent;
mod record;
mod shelf;
mod space;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::channel::{Sender, unbounded};
use parking_lot::{Condvar, Mutex};
use sparsewire::{Error, ErrorKind, Result};
use sparsewire_store::{Charge, Pool, Shelf, Spill};

use self::channel::Channel;
use self::flush::Workspace;
use self::folder::Folder;
use self::recent::{Absences, Scans};
use self::shelf::{BATCH_BYTES, Records};

/// The part of the memory limit that goes to the disk.
const MEMORY_SHARE: u64 = 8;
const MOST_MEMORY_BYTES: u64 = 16 << 30;
/// How long changes may stay in a buffer that has room, and how soon a failed flush is tried again.
const PERIOD: Duration = Duration::from_millis(250);
/// How long a write waits for a disk that hangs.
const PATIENCE: Duration = Duration::from_secs(20);

type Work = Box<dyn FnOnce() + Send>;

/// How its memory is divided. The rest is for merges, and what the allocator wastes.
struct Budget {
    index_bytes: u64,
    buffer_bytes: u64,
    scan_bytes: u64,
    absence_bytes: u64,
    channels: usize,
    partition_bytes: usize,
}

impl Budget {
    fn of(bytes: u64) -> Self {
        Self {
            index_bytes: bytes / 2,
            buffer_bytes: (bytes / 8).min(64 << 20),
            scan_bytes: (bytes / 8).min(16 << 20),
            absence_bytes: (bytes / 32).min(16 << 20),
            channels: (bytes as usize / 8 / BATCH_BYTES).clamp(2, 16),
            partition_bytes: (bytes as usize / 32).clamp(256 << 10, 1 << 20),
        }
    }
}

struct Disk {
    this: Weak<Self>,
    folder: Folder,
    limit_bytes: u64,
    budget: Budget,
    /// The sums over all tables.
    index_bytes: AtomicU64,
    buffered_bytes: AtomicU64,
    claimed_bytes: AtomicU64,
    absences: Mutex<Absences>,
    scans: Mutex<Scans>,
    /// Those that no reader has. Each is made when it is first needed.
    channels: Mutex<Vec<Option<Channel>>>,
    has_channel: Condvar,
    background: Sender<Work>,
    tables: Mutex<Vec<Weak<Records>>>,
    last_id: AtomicU64,
    status: Mutex<Status>,
    has_changed: Condvar,
}

#[derive(Default)]
struct Status {
    /// Why the last flush has failed, if it has.
    failure: Option<String>,
    /// The writes that wait, and those of them that wait for space within the limit.
    waiting: usize,
    waiting_for_space: usize,
    /// How often the writing thread has looked for space, and found nothing that it could do.
    stalls: u64,
    is_closed: bool,
}

/// Keeps a pool's disk going, until it is dropped.
pub(crate) struct Spiller {
    disk: Arc<Disk>,
    writer: Option<JoinHandle<()>>,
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
        let folder = Folder::create(directory).map_err(failed)?;
        let (budget, (background, works)) = (Budget::of(memory.bytes()), unbounded::<Work>());
        let disk = Arc::new_cyclic(|this| Disk {
            this: this.clone(),
            folder,
            limit_bytes: limit_bytes.unwrap_or(u64::MAX),
            index_bytes: 0.into(),
            buffered_bytes: 0.into(),
            claimed_bytes: 0.into(),
            absences: Absences::new(budget.absence_bytes).into(),
            scans: Scans::new(budget.scan_bytes).into(),
            channels: Vec::from_iter((0..budget.channels).map(|_| None)).into(),
            has_channel: Condvar::new(),
            budget,
            background,
            tables: Mutex::default(),
            last_id: 0.into(),
            status: Mutex::default(),
            has_changed: Condvar::new(),
        });
        spawn("sw-disk-chores", move || {
            works.iter().for_each(|work| work())
        })
        .map_err(failed)?;
        let theirs = disk.clone();
        let writer = spawn("sw-disk-write", move || theirs.keep_writing()).map_err(failed)?;
        pool.spill_to(disk.clone());
        Ok(Self {
            disk,
            writer: Some(writer),
            _memory: memory,
        })
    }
}

impl Drop for Spiller {
    fn drop(&mut self) {
        self.disk.status.lock().is_closed = true;
        self.disk.has_changed.notify_all();
        _ = self.writer.take().map(JoinHandle::join);
        // A task that is still running may keep the disk until the process ends.
        _ = std::fs::remove_dir_all(self.disk.folder.path());
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(work)
}

impl Disk {
    /// For a table or a partition. It is never 0.
    fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    fn tables(&self) -> Vec<Arc<Records>> {
        self.tables
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    fn with_channel<T>(&self, work: impl FnOnce(&mut Channel) -> T) -> T {
        /// Gives it back in a panic too.
        struct Loan<'a>(&'a Disk, Option<Channel>);

        impl Drop for Loan<'_> {
            fn drop(&mut self) {
                self.0.channels.lock().push(self.1.take());
                self.0.has_channel.notify_one();
            }
        }

        let mut channels = self.channels.lock();
        self.has_channel
            .wait_while(&mut channels, |it| it.is_empty());
        let mut loan = Loan(self, channels.pop().flatten());
        drop(channels);
        work(loan.1.get_or_insert_with(Channel::new))
    }

    fn is_due(&self) -> bool {
        self.buffered_bytes.load(Relaxed) >= self.budget.buffer_bytes / 2
    }

    fn keep_writing(&self) {
        let (mut workspace, mut is_quiet) = (None, false);
        let mut status = self.status.lock();
        while !status.is_closed {
            let is_tight = status.waiting_for_space > 0 || status.failure.is_some();
            drop(status);
            let (mut tables, mut failure) = (self.tables(), None);
            tables.sort_by_cached_key(|table| Reverse(table.buffered_bytes.load(Relaxed)));
            let is_due = is_quiet || is_tight || self.is_due();
            let mut buffered = tables
                .iter()
                .filter(|it| is_due && it.buffered_bytes.load(Relaxed) > 0);
            let has_flushed = buffered.any(|table| {
                let flushed = table.flush(workspace.get_or_insert_with(Workspace::new));
                flushed
                    .map_err(|cause| failure = Some(cause.to_string()))
                    .is_ok()
            });
            // A buffer that is behind comes first.
            let has_tidied = !(has_flushed && self.is_due())
                && (tables.iter()).any(|table| {
                    table.tidy(workspace.get_or_insert_with(Workspace::new), is_tight)
                });
            // A table that is dropped must not wait for the next turn to free its space.
            drop(tables);

            status = self.status.lock();
            let is_news = failure.is_some() && status.failure.is_none();
            if let Some(cause) = failure.as_ref().filter(|_| is_news) {
                tracing::warn!("cannot move rows to disk: {cause}");
            }
            status.failure = failure;
            is_quiet &= has_flushed && !self.is_due();
            let has_worked = has_flushed || has_tidied || is_news;
            status.stalls += u64::from(is_tight && !has_worked);
            self.has_changed.notify_all();
            if !has_worked && !status.is_closed && (status.failure.is_some() || !self.is_due()) {
                let period = if status.waiting == 0 {
                    PERIOD
                } else {
                    PERIOD / 50
                };
                is_quiet = self.has_changed.wait_for(&mut status, period).timed_out();
            }
        }
    }

    /// Waits for room in the buffer. For a `table` that gets more rows, it keeps to the limit too, and does not wait for
    /// ever.
    fn make_room(&self, table: Option<&Records>) -> io::Result<()> {
        let (start, mut status) = (Instant::now(), self.status.lock());
        let first_stalls = status.stalls;
        if self.is_due() {
            self.has_changed.notify_all();
        }
        loop {
            let buffered_bytes = self.buffered_bytes.load(Relaxed);
            let is_full = table.is_some_and(|table| {
                let spare = table
                    .claimed_bytes()
                    .saturating_sub(table.needed_bytes.load(Relaxed));
                (self.claimed_bytes.load(Relaxed) + buffered_bytes).saturating_sub(spare)
                    >= self.limit_bytes
            });
            if !is_full && buffered_bytes < self.budget.buffer_bytes {
                return Ok(());
            }
            // The first of the two may have begun before this call.
            let is_stuck = status.stalls >= first_stalls + 2;
            let cause = match &status.failure {
                Some(failure) if is_stuck => failure.clone(),
                _ if is_stuck && is_full => {
                    format!(
                        "it holds the {} bytes that --spill-limit allows",
                        self.limit_bytes
                    )
                }
                _ if status.is_closed || (table.is_some() && start.elapsed() >= PATIENCE) => {
                    format!(
                        "{:?} has taken no more for {:.0?}",
                        self.folder.path(),
                        start.elapsed()
                    )
                }
                _ => {
                    if status.waiting == 0 && status.stalls == first_stalls {
                        self.has_changed.notify_all();
                    }
                    status.waiting += 1;
                    status.waiting_for_space += usize::from(is_full);
                    self.has_changed.wait_for(&mut status, PERIOD);
                    status.waiting -= 1;
                    status.waiting_for_space -= usize::from(is_full);
                    continue;
                }
            };
            return Err(io::Error::other(cause));
        }
    }
}

impl Spill for Disk {
    fn shelf(&self, record_bytes: usize) -> io::Result<Arc<dyn Shelf>> {
        let disk = self.this.upgrade().expect("it is in use");
        let (table, mut tables) = (
            Arc::new(Records::create(disk, record_bytes)?),
            self.tables.lock(),
        );
        tables.retain(|table| table.strong_count() > 0);
        tables.push(Arc::downgrade(&table));
        Ok(table)
    }

    fn in_background(&self, work: Work) {
        _ = self.background.send(work);
    }

    fn bytes(&self) -> u64 {
        self.tables().iter().map(|table| table.bytes()).sum()
    }
}
