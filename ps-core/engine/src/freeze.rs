//! Keeps a synchronous table as it was at one round for a save, while later rounds are applied.
//!
//! A round first copies the rows that it will change and that the save has not passed. The save reads a stretch of
//! rows, moves its cursor past them, and only then takes the copies in their place. So a row that it has read
//! either had not been changed, or has a copy.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use sparsewire_checkpoint::RowSet;
use sparsewire_protocol::{Error, ErrorKind, Result};
use sparsewire_store::{Counters, Row, Rows, slot_of};

/// Copies are spread over so many maps, so that none takes long to grow and threads seldom meet.
const MAPS: usize = 64;
/// What a copy takes beside its words.
const ENTRY_BYTES: u64 = 64;

/// The memory for one save's copies.
pub(crate) struct Room {
    bytes: AtomicU64,
    /// What writes that cannot wait have copied while it was full.
    excess_bytes: AtomicU64,
    pub limit_bytes: u64,
}

impl Room {
    /// For a server with this memory limit.
    pub fn new(memory_limit_bytes: u64) -> Arc<Self> {
        Arc::new(Self {
            bytes: 0.into(),
            excess_bytes: 0.into(),
            limit_bytes: memory_limit_bytes / 8,
        })
    }
}

/// A table's part in a save.
pub(crate) struct Freezer {
    room: Arc<Room>,
    /// By set. An asynchronous table has none.
    sets: [Option<Frozen>; 2],
}

pub(crate) struct Frozen {
    rows: Arc<Rows>,
    /// The save has read the rows before this position, or all of them.
    cursor: AtomicU64,
    is_done: AtomicBool,
    has_all: AtomicBool,
    maps: Box<[Mutex<Copies>]>,
    failure: Mutex<Result<()>>,
    room: Arc<Room>,
}

#[derive(Default)]
struct Copies {
    /// Each key's counters and its place in `words`, unless it had no row.
    rows: HashMap<u64, Option<(Counters, usize)>>,
    words: Vec<f32>,
    bytes: u64,
}

impl Copies {
    fn add(&mut self, key: u64, row: Option<Row<'_>>, room: &Room) {
        let start = self.words.len();
        self.rows.insert(key, row.map(|row| (row.counters, start)));
        if let Some(row) = row {
            self.words.extend_from_slice(row.weights);
            self.words.extend_from_slice(row.state);
        }
        let bytes = ENTRY_BYTES + 4 * (self.words.len() - start) as u64;
        self.bytes += bytes;
        room.bytes.fetch_add(bytes, SeqCst);
    }

    fn row(&self, rows: &Rows, (counters, start): (Counters, usize)) -> Row<'_> {
        let layout = rows.layout();
        let (weights, rest) = self.words[start..].split_at(layout.words());
        Row {
            weights,
            state: &rest[..layout.state_len],
            counters,
        }
    }
}

impl Freezer {
    /// `sets` are the rows and the candidates that are to be kept as they are.
    pub fn new(room: &Arc<Room>, sets: [Option<&Arc<Rows>>; 2]) -> Arc<Self> {
        let freeze = |rows: &Arc<Rows>| Frozen {
            rows: rows.clone(),
            cursor: 0.into(),
            is_done: false.into(),
            has_all: false.into(),
            maps: (0..MAPS).map(|_| Mutex::default()).collect(),
            failure: Mutex::new(Ok(())),
            room: room.clone(),
        };
        Arc::new(Self {
            room: room.clone(),
            sets: sets.map(|rows| rows.map(freeze)),
        })
    }

    pub fn set(&self, set: RowSet) -> Option<&Frozen> {
        self.sets[set as usize].as_ref()
    }

    pub fn sets(&self) -> impl Iterator<Item = &Frozen> {
        self.sets
            .iter()
            .flatten()
            .filter(|it| !it.is_done.load(SeqCst))
    }

    /// Precedes an assignment or a removal, which do not wait. Those that go on beyond the room fail the save.
    pub fn count_excess(&self, keys: usize) {
        for frozen in self.sets().filter(|_| self.is_full()) {
            let layout = frozen.rows.layout();
            let row_bytes = ENTRY_BYTES + 4 * (layout.words() + layout.state_len) as u64;
            let excess = self
                .room
                .excess_bytes
                .fetch_add(keys as u64 * row_bytes, SeqCst);
            if excess > self.room.limit_bytes {
                let cause = "there is no room to copy all the rows that were assigned or removed during the save. Save before or after such a change";
                *frozen.failure.lock() = Err(Error::new(ErrorKind::OutOfMemory, cause));
                frozen.is_done.store(true, SeqCst);
            }
        }
    }

    /// Whether further rounds have to wait for the save.
    pub fn is_full(&self) -> bool {
        self.room.bytes.load(SeqCst) > self.room.limit_bytes && self.sets().next().is_some()
    }
}

impl Frozen {
    fn map_of(&self, key: u64) -> &Mutex<Copies> {
        &self.maps[slot_of(key) as usize % MAPS]
    }

    fn is_ahead(&self, key: u64) -> bool {
        !self.is_done.load(SeqCst) && self.rows.position_of(key) >= self.cursor.load(SeqCst)
    }

    /// Precedes a write to these stored keys, or their removal.
    pub fn keep(&self, keys: &[u64]) {
        let ahead = Vec::from_iter(keys.iter().copied().filter(|&key| self.is_ahead(key)));
        self.rows.prefetch(&ahead);
        let mut words = Vec::new();
        for key in ahead {
            // The row is read with no map locked, since that may need the disk.
            if self.map_of(key).lock().rows.contains_key(&key) {
                continue;
            }
            let mut counters = None;
            words.clear();
            let read = self.rows.peek_words(key, &mut |row| {
                words.extend_from_slice(row.weights);
                words.extend_from_slice(row.state);
                counters = Some(row.counters);
            });
            read.unwrap_or_else(|error| *self.failure.lock() = Err(error.into()));
            self.add(
                key,
                counters.map(|counters| Row {
                    weights: &words,
                    state: &[],
                    counters,
                }),
            );
        }
    }

    fn add(&self, key: u64, row: Option<Row<'_>>) {
        let mut copies = self.map_of(key).lock();
        if self.is_ahead(key) && !copies.rows.contains_key(&key) {
            copies.add(key, row, &self.room);
        }
    }

    /// Precedes a step that moves every row.
    pub fn keep_all(&self) {
        let mut cursor =
            Some(self.cursor.load(SeqCst)).filter(|_| !self.has_all.swap(true, SeqCst));
        while let Some(at) = cursor {
            let scanned = self
                .rows
                .scan_words(at, usize::MAX, |key, row| self.add(key, Some(row)));
            cursor = scanned.unwrap_or_else(|error| {
                *self.failure.lock() = Err(error.into());
                None
            });
        }
    }

    /// The save has read all rows before `next`.
    pub fn pass(&self, next: Option<u64>) {
        match next {
            Some(next) => self.cursor.store(next, SeqCst),
            None => self.is_done.store(true, SeqCst),
        }
    }

    /// Takes the copy of a row that the save has [passed](Self::pass), if a round has made one. `words` gets its
    /// weights and state. The counters are `None` if the key had no row.
    pub fn take(&self, key: u64, words: &mut [f32]) -> Option<Option<Counters>> {
        let mut copies = self.map_of(key).lock();
        let copy = copies.rows.remove(&key)?;
        Some(copy.map(|(counters, start)| {
            words.copy_from_slice(&copies.words[start..][..words.len()]);
            counters
        }))
    }

    /// Whether it has any copy.
    pub fn is_used(&self) -> bool {
        self.maps
            .iter()
            .any(|copies| !copies.lock().rows.is_empty())
    }

    /// Shows the rows that were gone when the save came to them, and frees all copies.
    pub fn finish(&self, mut visit: impl FnMut(u64, Row<'_>) -> Result<()>) -> Result<()> {
        for copies in &self.maps {
            let copies = std::mem::take(&mut *copies.lock());
            let mut gone = Vec::from_iter(
                copies
                    .rows
                    .iter()
                    .filter_map(|(&key, &copy)| Some((key, copy?))),
            );
            gone.sort_unstable_by_key(|(key, _)| *key);
            gone.into_iter()
                .try_for_each(|(key, copy)| visit(key, copies.row(&self.rows, copy)))?;
            self.room.bytes.fetch_sub(copies.bytes, SeqCst);
        }
        self.failure.lock().clone()
    }
}
