//! One table's records on disk.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fs, io};

use crossbeam::channel;
use lsm_tree::compaction::Leveled;
use lsm_tree::config::PinningPolicy;
use lsm_tree::{AbstractTree, AnyTree, Config, Guard, SeqNo, SequenceNumberCounter};
use parking_lot::{Mutex, RwLock};
use sparsewire_store::{Shelf, ShelfKey};

use super::{Disk, READERS};

/// No reader needs an earlier version of any record.
const LATEST: SeqNo = SeqNo::MAX;
/// What a record costs in a buffer, beside its own bytes.
const ENTRY_BYTES: u64 = 160;
/// Writers wait while a read may have to look in so many files of the first level.
const MOST_RUNS: usize = 16;
/// A read that takes longer has gone to the disk, so the others are made side by side.
const CACHED_READ: Duration = Duration::from_micros(40);
const RETRY_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Tree {
    this: Weak<Self>,
    disk: Arc<Disk>,
    tree: AnyTree,
    path: PathBuf,
    numbers: SequenceNumberCounter,
    buffered_bytes: AtomicU64,
    /// Since it was last compacted whole.
    writes: AtomicU64,
    deletions: AtomicU64,
    is_shrinking: AtomicBool,
    /// Why and when its last merge has failed, if it has.
    failure: Mutex<Option<(String, Instant)>>,
    /// Shared by whatever writes files, and held alone to remove those of a failure.
    files: RwLock<()>,
}

fn encode((position, key): ShelfKey) -> [u8; 16] {
    (u128::from(position) << 64 | u128::from(key)).to_be_bytes()
}

fn describe(path: &Path, error: lsm_tree::Error) -> io::Error {
    io::Error::other(match error {
        lsm_tree::Error::Io(cause) => format!("{path:?}: {cause}"),
        damage => format!("a file in {path:?} is damaged: {damage:?}"),
    })
}

impl Tree {
    pub fn create(disk: Arc<Disk>, path: PathBuf) -> io::Result<Arc<Self>> {
        // The first two levels have fixed sizes, and every read consults their filters, which stay in memory. Other
        // filters and all indexes are read in small pieces through the cache, so a larger table needs no more.
        let numbers = SequenceNumberCounter::default();
        let tree = Config::new(&path, numbers.clone(), SequenceNumberCounter::default())
            .use_cache(disk.cache.clone())
            .use_descriptor_table(Some(disk.files.clone()))
            .filter_block_partitioning_policy(PinningPolicy::new([false, false, true]))
            .index_block_partitioning_policy(PinningPolicy::all(true))
            .filter_block_pinning_policy(PinningPolicy::new([true, true, false]))
            .index_block_pinning_policy(PinningPolicy::all(false))
            .open();
        let tree = tree.map_err(|error| {
            _ = fs::remove_dir_all(&path);
            describe(&path, error)
        })?;
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            disk,
            tree,
            path,
            numbers,
            buffered_bytes: 0.into(),
            writes: 0.into(),
            deletions: 0.into(),
            is_shrinking: false.into(),
            failure: Mutex::default(),
            files: RwLock::default(),
        }))
    }

    pub fn buffered_bytes(&self) -> u64 {
        self.buffered_bytes.load(Relaxed)
    }

    pub fn disk_bytes(&self) -> u64 {
        self.tree.disk_space()
    }

    pub fn is_behind(&self) -> bool {
        self.tree.l0_run_count() >= MOST_RUNS
    }

    pub fn is_shrinking(&self) -> bool {
        self.is_shrinking.load(Relaxed)
    }

    /// Whether compacting it whole is under way, or might free a good part of its space.
    pub fn may_shrink(&self) -> bool {
        let len = self.tree.approximate_len() as u64;
        self.is_shrinking()
            || self.writes.load(Relaxed) * 8 > len
            || self.deletions.load(Relaxed) * 32 > len
    }

    fn table_files(&self) -> impl Iterator<Item = fs::DirEntry> {
        fs::read_dir(self.path.join("tables"))
            .into_iter()
            .flatten()
            .flatten()
    }

    /// Runs what writes files. If that fails, the half-written ones must not keep the disk full.
    fn writing<T>(&self, work: impl FnOnce() -> lsm_tree::Result<T>) -> io::Result<T> {
        let shared = self.files.read();
        let result = work();
        drop(shared);
        result.map_err(|error| {
            let (_alone, version) = (self.files.write(), self.tree.current_version());
            let live = HashSet::<_>::from_iter(version.iter_tables().map(|it| it.id().to_string()));
            for file in self.table_files() {
                if !live.contains(&*file.file_name().to_string_lossy()) {
                    _ = fs::remove_file(file.path());
                }
            }
            describe(&self.path, error)
        })
    }

    pub fn flush(&self) -> io::Result<()> {
        self.writing(|| {
            let (lock, bytes) = (self.tree.get_flush_lock(), self.buffered_bytes());
            self.tree.rotate_memtable();
            self.tree.flush(&lock, LATEST)?;
            self.buffered_bytes.fetch_sub(bytes, Relaxed);
            self.disk.buffered_bytes.fetch_sub(bytes, Relaxed);
            Ok(())
        })
    }

    /// Why it will stay behind.
    pub fn failure(&self) -> Option<String> {
        let (cause, _) = self.failure.lock().clone()?;
        self.is_behind().then_some(cause)
    }

    /// Merges some files, or all if many records are deleted or the disk `is_full`. Says whether it has.
    pub fn compact(&self, is_full: bool) -> bool {
        if (self.failure.lock().as_ref()).is_some_and(|(_, at)| at.elapsed() < RETRY_PERIOD) {
            return false;
        }
        let result = self.try_compact(is_full);
        let failure = result
            .as_ref()
            .err()
            .map(|cause| (cause.to_string(), Instant::now()));
        let earlier = std::mem::replace(&mut *self.failure.lock(), failure);
        if let (Err(cause), None) = (&result, earlier) {
            tracing::warn!("cannot merge the files of rows on disk: {cause}");
        }
        result.unwrap_or(false)
    }

    fn try_compact(&self, is_full: bool) -> io::Result<bool> {
        let file_bytes = self.disk.buffer_bytes.clamp(1 << 20, 64 << 20);
        let deletions = self.deletions.load(Relaxed);
        if deletions * 4 > self.tree.approximate_len() as u64 || (is_full && self.may_shrink()) {
            self.is_shrinking.store(true, Relaxed);
            let writes = self.writes.load(Relaxed);
            let result = self
                .flush()
                .and_then(|()| self.writing(|| self.tree.major_compact(file_bytes, LATEST)));
            if result.is_ok() {
                self.writes.fetch_sub(writes, Relaxed);
                self.deletions.fetch_sub(deletions, Relaxed);
            }
            self.disk.measure();
            self.is_shrinking.store(false, Relaxed);
            return result.map(|()| true);
        }
        let shape = || Vec::from_iter((0..).map_while(|level| self.tree.level_table_count(level)));
        let (before, strategy) = (
            shape(),
            Leveled::default().with_table_target_size(file_bytes),
        );
        self.writing(|| self.tree.compact(Arc::new(strategy), LATEST))?;
        Ok(shape() != before)
    }

    fn get(&self, key: ShelfKey) -> io::Result<Option<Vec<u8>>> {
        let record = self
            .tree
            .get(encode(key), LATEST)
            .map_err(|error| describe(&self.path, error))?;
        Ok(record.map(|it| it.to_vec()))
    }
}

impl Shelf for Tree {
    fn make_room(&self) -> io::Result<()> {
        self.disk.make_room(self, true)
    }

    fn keep_pace(&self) -> io::Result<()> {
        self.disk.make_room(self, false)
    }

    fn check_rewrite(&self) -> io::Result<()> {
        self.make_room()?;
        let (system, needed) = (rustix::fs::statvfs(&self.path)?, 2 * self.disk_bytes());
        if system.f_bavail.saturating_mul(system.f_frsize) < needed {
            let message = format!(
                "{:?} lacks the {needed} free bytes that a step of every row needs",
                self.path
            );
            return Err(io::Error::other(message));
        }
        Ok(())
    }

    fn write(&self, key: ShelfKey, record: Option<&[u8]>) {
        let (key, number) = (encode(key), self.numbers.next());
        match record {
            Some(record) => self.tree.insert(key, record, number),
            None => self.tree.remove(key, number),
        };
        self.writes.fetch_add(1, Relaxed);
        self.deletions.fetch_add(record.is_none().into(), Relaxed);
        let bytes = ENTRY_BYTES + record.map_or(0, |it| it.len() as u64);
        self.disk.buffered_bytes.fetch_add(bytes, Relaxed);
        self.buffered_bytes.fetch_add(bytes, Relaxed);
    }

    fn read(&self, keys: &[ShelfKey]) -> io::Result<Vec<Option<Vec<u8>>>> {
        let (mut records, mut since) = (Vec::with_capacity(keys.len()), Instant::now());
        for &key in keys {
            records.push(self.get(key)?);
            if std::mem::replace(&mut since, Instant::now()).elapsed() > CACHED_READ {
                break;
            }
        }
        let rest = &keys[records.len()..];
        let start = |keys: &[ShelfKey]| {
            let (tree, keys, (sender, receiver)) = (
                self.this.upgrade().expect("it is in use"),
                keys.to_vec(),
                channel::bounded(1),
            );
            let read = move || {
                _ = sender.send(
                    keys.iter()
                        .map(|&key| tree.get(key))
                        .collect::<io::Result<Vec<_>>>(),
                )
            };
            _ = self.disk.readers.send(Box::new(read));
            receiver
        };
        for receiver in Vec::from_iter(rest.chunks(rest.len().div_ceil(READERS).max(1)).map(start))
        {
            records.extend(receiver.recv().map_err(io::Error::other)??);
        }
        Ok(records)
    }

    fn scan(
        &self,
        position: u64,
        visit: &mut dyn FnMut(ShelfKey, &[u8]) -> bool,
    ) -> io::Result<()> {
        for entry in self.tree.range(encode((position, 0)).., LATEST, None) {
            let (key, record) = entry
                .into_inner()
                .map_err(|error| describe(&self.path, error))?;
            let key = u128::from_be_bytes((*key).try_into().map_err(io::Error::other)?);
            if !visit(((key >> 64) as u64, key as u64), &record) {
                break;
            }
        }
        Ok(())
    }

    fn bytes(&self) -> u64 {
        self.disk_bytes()
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.disk
            .buffered_bytes
            .fetch_sub(self.buffered_bytes(), Relaxed);
        // The shared table of descriptors may keep a file open, and with it its space.
        for file in self.table_files() {
            _ = fs::File::options()
                .write(true)
                .truncate(true)
                .open(file.path());
        }
        _ = fs::remove_dir_all(&self.path);
    }
}
