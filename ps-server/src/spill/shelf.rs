//! One table's file of records: its index, the changes that have yet to reach it, and reads.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::ops::{Bound, Range};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, RwLock};
use rustix::fs::OFlags;
use sparsewire_store::{Shelf, ShelfKey};

use super::Disk;
use super::channel::{BLOCK_BYTES, Buffer, Channel};
use super::flush::Writer;
use super::partition::{MOST_RECORDS, Partition};
use super::queue::{DEPTH, Direction, Queue};
use super::recent::Scanned;
use super::record::{Change, Extent, HEADER_BYTES, overlay};
use super::space::Epoch;

/// What a change costs in memory, beside its row.
const CHANGE_BYTES: u64 = 96;
/// Records are read in batches of about this size. Some of them lie in two blocks.
pub(super) const BATCH_BYTES: usize = DEPTH * BLOCK_BYTES * 9 / 8;

pub(super) struct Records {
    pub disk: Arc<Disk>,
    number: u64,
    path: PathBuf,
    pub file: File,
    pub record_bytes: usize,
    /// The most that a merge puts in a partition.
    pub most_records: usize,
    pub index: RwLock<Index>,
    /// Taken before the index.
    pub writer: Mutex<Writer>,
    pub buffered_bytes: AtomicU64,
    /// The file's length, and how much of that it needs.
    pub file_bytes: AtomicU64,
    pub needed_bytes: AtomicU64,
}

pub(super) struct Index {
    /// A change stays until a partition has it.
    pub changes: BTreeMap<ShelfKey, Option<Arc<[u8]>>>,
    /// By their first positions, which include 0. Only the writer changes them.
    pub partitions: BTreeMap<u64, Partition>,
    pub epoch: Epoch,
}

impl Index {
    /// The partition of a position, and where it starts.
    pub fn partition(&self, position: u64) -> (u64, &Partition) {
        let found = self.partitions.range(..=position).next_back();
        found
            .map(|(&start, it)| (start, it))
            .expect("one starts at 0")
    }

    /// Where the partition after that of `position` starts.
    pub fn next_start(&self, position: u64) -> Option<u64> {
        let later = (Bound::Excluded(position), Bound::Unbounded);
        self.partitions.range(later).next().map(|it| *it.0)
    }

    /// The changes from `position` to the end of its partition.
    pub fn changes_from(&self, position: u64) -> impl Iterator<Item = Change> {
        let end =
            (self.next_start(position)).map_or(Bound::Unbounded, |it| Bound::Excluded((it, 0)));
        let changes = self.changes.range((Bound::Included((position, 0)), end));
        changes.map(|(&key, row)| (key, row.clone()))
    }
}

pub(super) fn cost(row: &Option<Arc<[u8]>>) -> u64 {
    CHANGE_BYTES + row.as_ref().map_or(0, |row| row.len() as u64)
}

/// A key that has to be read.
struct Search {
    key: ShelfKey,
    version: (u64, usize),
    /// Its extents that are left, among those of all keys.
    extents: Range<usize>,
}

impl Records {
    pub fn create(disk: Arc<Disk>, row_bytes: usize) -> io::Result<Self> {
        let (number, record_bytes) = (disk.next_id(), HEADER_BYTES + row_bytes);
        let path = disk.folder.path().join(format!("{number}.rows"));
        let mut options = File::options();
        let file = options
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path);
        let file = file.map_err(|cause| io::Error::other(format!("{path:?}: {cause}")))?;
        // A file system that has no direct I/O uses the page cache.
        _ = rustix::fs::fcntl_setfl(&file, OFlags::DIRECT);
        let most_records = (disk.budget.partition_bytes / record_bytes).clamp(2, MOST_RECORDS);
        let first = Partition::default();
        disk.index_bytes.fetch_add(first.memory_bytes(), Relaxed);
        Ok(Self {
            disk,
            number,
            path,
            file,
            record_bytes,
            most_records,
            index: RwLock::new(Index {
                changes: BTreeMap::new(),
                partitions: [(0, first)].into(),
                epoch: Epoch::default(),
            }),
            writer: Mutex::new(Writer::new(most_records * record_bytes)),
            buffered_bytes: 0.into(),
            file_bytes: 0.into(),
            needed_bytes: 0.into(),
        })
    }

    pub fn blame(&self, cause: io::Error) -> io::Error {
        let path = &self.path;
        io::Error::other(match cause.kind() {
            io::ErrorKind::InvalidData => format!("{path:?} is damaged: {cause}"),
            io::ErrorKind::UnexpectedEof => format!("{path:?} is damaged: it is cut short"),
            _ => format!("{path:?}: {cause}"),
        })
    }

    pub fn note_buffered(&self, added: u64, removed: u64) {
        for bytes in [&self.buffered_bytes, &self.disk.buffered_bytes] {
            bytes.fetch_add(added.wrapping_sub(removed), Relaxed);
        }
    }

    /// Reads extents into `buffer`, one after the other.
    pub fn read_extents<'a, 'b>(
        &self,
        queue: &mut Queue,
        buffer: &'b mut Buffer,
        extents: impl Iterator<Item = &'a Extent>,
    ) -> io::Result<&'b [u8]> {
        let (mut spans, mut len) = (Vec::new(), 0);
        for extent in extents {
            spans.extend(extent.spans(len));
            len += extent.bytes();
        }
        let blocks = buffer.room(len)?;
        queue.transfer(Direction::Read, &self.file, blocks, &spans)?;
        Ok(blocks)
    }

    /// Reads each search's extents until one has its key. Returns the searches that have found no row.
    fn search(
        &self,
        Channel { queue, buffer }: &mut Channel,
        mut searches: Vec<Search>,
        extents: &[Extent],
        found: &mut dyn FnMut(ShelfKey, &[u8]),
    ) -> io::Result<Vec<Search>> {
        let (mut absent, next) = (Vec::new(), |it: &Search| &extents[it.extents.start]);
        while !searches.is_empty() {
            let mut bytes = 0;
            let fits = |search: &&Search| {
                let is_first = bytes == 0;
                bytes += next(search).bytes();
                is_first || bytes <= BATCH_BYTES
            };
            let count = searches.iter().rev().take_while(fits).count();
            let batch = searches.split_off(searches.len() - count);
            let mut blocks = self.read_extents(queue, buffer, batch.iter().map(next))?;
            for mut search in batch {
                let extent = next(&search);
                search.extents.start += 1;
                match extent.find(blocks, search.key)? {
                    Some(Some(row)) => found(search.key, row),
                    None if !search.extents.is_empty() => searches.push(search),
                    _ => absent.push(search),
                }
                blocks = &blocks[extent.bytes()..];
            }
        }
        Ok(absent)
    }

    /// The caller holds the epoch in which the partition had this extent.
    fn read_partition(&self, extent: Extent) -> io::Result<Arc<Scanned>> {
        if let Some(known) = self
            .disk
            .scans
            .lock()
            .get((extent.partition, extent.slots.end))
        {
            return Ok(known.clone());
        }
        let mut blocks = Buffer::default();
        self.disk.with_channel(|channel| {
            (self.read_extents(&mut channel.queue, &mut blocks, [&extent].into_iter())).map(drop)
        })?;
        let live = extent.live(blocks.bytes())?;
        let scanned = Arc::new(Scanned {
            extent,
            blocks,
            live,
        });
        self.disk.scans.lock().insert(scanned.clone());
        Ok(scanned)
    }
}

impl Shelf for Records {
    fn make_room(&self) -> io::Result<()> {
        self.disk.make_room(Some(self))
    }

    fn keep_pace(&self) -> io::Result<()> {
        self.disk.make_room(None)
    }

    fn check_rewrite(&self) -> io::Result<()> {
        self.make_room()?;
        // No tail is longer than half of the rest.
        let (system, needed) = (rustix::fs::fstatvfs(&self.file)?, self.bytes() / 2);
        if system.f_bavail.saturating_mul(system.f_frsize) < needed {
            let message =
                format!("its disk lacks the {needed} free bytes that a step of every row needs");
            return Err(self.blame(io::Error::other(message)));
        }
        Ok(())
    }

    fn write(&self, key: ShelfKey, row: Option<&[u8]>) {
        let (row, mut index) = (row.map(Arc::from), self.index.write());
        if row.is_some() {
            self.disk.absences.lock().remove(self.number, key);
        } else if !index.changes.contains_key(&key) {
            let mut may_be_there = false;
            index
                .partition(key.0)
                .1
                .candidates(key, |_| may_be_there = true);
            if !may_be_there {
                return;
            }
        }
        let added = cost(&row);
        let replaced = index.changes.insert(key, row);
        self.note_buffered(added, replaced.as_ref().map_or(0, cost));
    }

    fn read(&self, keys: &[ShelfKey], found: &mut dyn FnMut(ShelfKey, &[u8])) -> io::Result<()> {
        let (mut searches, mut extents, index) = (Vec::new(), Vec::new(), self.index.read());
        let scans = self.disk.scans.lock().clone();
        for &key in keys {
            if let Some(row) = index.changes.get(&key) {
                row.iter().for_each(|row| found(key, row));
                continue;
            }
            let ((_, partition), start) = (index.partition(key.0), extents.len());
            let version = partition.version();
            if let Some(scanned) = scans.get(version) {
                let next = scanned.rows(key).next();
                next.filter(|it| it.0 == key).inspect(|it| found(key, it.1));
                continue;
            }
            partition.candidates(key, |slots| {
                extents.push(partition.extent(self.record_bytes, slots))
            });
            if extents.len() > start && !self.disk.absences.lock().contains(self.number, key) {
                let extents = start..extents.len();
                searches.push(Search {
                    key,
                    version,
                    extents,
                });
            }
        }
        let epoch = index.epoch.clone();
        drop((index, scans));
        if searches.is_empty() {
            return Ok(());
        }
        let absent =
            (self.disk).with_channel(|channel| self.search(channel, searches, &extents, found));
        drop(epoch);
        let absent = absent.map_err(|cause| self.blame(cause))?;
        let index = self.index.read();
        for Search { key, version, .. } in absent {
            // It may have been written meanwhile.
            if !index.changes.contains_key(&key) && index.partition(key.0).1.version() == version {
                self.disk.absences.lock().insert(self.number, key);
            }
        }
        Ok(())
    }

    fn scan(
        &self,
        position: u64,
        visit: &mut dyn FnMut(ShelfKey, &[u8]) -> bool,
    ) -> io::Result<()> {
        let mut next = Some(position);
        while let Some(position) = next {
            let index = self.index.read();
            let ((_, partition), epoch) = (index.partition(position), index.epoch.clone());
            if partition.is_damaged {
                let cause =
                    io::Error::new(io::ErrorKind::InvalidData, "some records cannot be read");
                return Err(self.blame(cause));
            }
            let extent = partition.extent(self.record_bytes, 0..partition.len());
            let changes = Vec::from_iter(index.changes_from(position));
            next = index.next_start(position);
            drop(index);
            let scanned = self
                .read_partition(extent)
                .map_err(|cause| self.blame(cause))?;
            drop(epoch);
            if !overlay(scanned.rows((position, 0)), &changes).all(|(key, row)| visit(key, row)) {
                break;
            }
        }
        Ok(())
    }

    fn bytes(&self) -> u64 {
        self.file_bytes.load(Relaxed)
    }
}

impl Drop for Records {
    fn drop(&mut self) {
        self.note_buffered(0, self.buffered_bytes.load(Relaxed));
        let partitions = self.index.get_mut().partitions.values();
        (self.disk.index_bytes).fetch_sub(partitions.map(Partition::memory_bytes).sum(), Relaxed);
        self.disk
            .claimed_bytes
            .fetch_sub(self.claimed_bytes(), Relaxed);
        // A forked child may have it open, which would keep its space.
        _ = self.file.set_len(0);
        _ = fs::remove_file(&self.path);
    }
}
