//! Serves a checkpoint's rows from its files, with no server.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;
use sparsewire_protocol::pooling::Bags;
use sparsewire_protocol::{
    CheckpointInfo, Error, ErrorKind, Placement, Result, TableKind, TableSpec,
};

use crate::disk::open_file;
use crate::reader::Checker;
use crate::{Checkpoint, PartEntry, RowSet, TableEntry, Tick, cannot, part};

/// Opens the checkpoint whose own directory is `path`. It stays readable if it is deleted or replaced.
///
/// ```no_run
/// # use sparsewire_checkpoint::open_checkpoint;
/// let checkpoint = open_checkpoint("/shared/ckpt/step-100")?;
/// let items = checkpoint.table("items")?;
/// let mut rows = vec![0.0; 2 * items.dim()];
/// items.pull(&[7, 8], &mut rows)?;
/// # Ok::<(), sparsewire_protocol::Error>(())
/// ```
pub fn open_checkpoint(path: impl AsRef<Path>) -> Result<SavedCheckpoint> {
    let checkpoint = Checkpoint::open(path.as_ref())?;
    let (manifest, name) = (checkpoint.manifest(), checkpoint.directory.file_name());
    let tables = manifest.tables.iter().map(|table| checkpoint.map(table));
    Ok(SavedCheckpoint {
        info: manifest.describe(&name.unwrap_or_default().to_string_lossy()),
        tables: tables.collect::<Result<_>>()?,
    })
}

/// A checkpoint that is [open](open_checkpoint) for reading.
#[derive(Clone, Debug)]
pub struct SavedCheckpoint {
    info: CheckpointInfo,
    tables: Vec<SavedTable>,
}

impl SavedCheckpoint {
    /// Which checkpoint it is.
    pub fn info(&self) -> &CheckpointInfo {
        &self.info
    }

    /// Its tables and tensors, in order of creation.
    pub fn tables(&self) -> &[SavedTable] {
        &self.tables
    }

    /// The table or tensor of this name.
    pub fn table(&self, name: &str) -> Result<&SavedTable> {
        let found = self.tables.iter().find(|table| table.spec().name == name);
        found.ok_or_else(|| {
            let message = format!("checkpoint {:?} has no table {name:?}", self.info.name);
            Error::new(ErrorKind::NotFound, message)
        })
    }
}

/// One table of a checkpoint. Its first read verifies its files and indexes their keys. Clones share that, and
/// any thread may use it.
#[derive(Clone)]
pub struct SavedTable {
    files: Arc<Files>,
    zeros: bool,
}

struct Files {
    entry: TableEntry,
    servers: usize,
    parts: Vec<(PathBuf, Mmap)>,
    index: OnceLock<Result<Index>>,
}

pub(crate) struct Index {
    /// Each key's part, and its row in that.
    pub rows: HashMap<u64, (u32, u32)>,
    /// Where each part's weights lie in it.
    weights: Vec<Range<usize>>,
}

#[allow(unsafe_code, reason = "mapping a file")]
fn map_part(directory: &Path, part: &PartEntry) -> Result<(PathBuf, Mmap)> {
    let path = directory.join(&part.file);
    let (file, len) = open_file(&path).map_err(cannot("read", &path))?;
    part.check_length(&path, len)?;
    // SAFETY: a part is written once, before its manifest exists. Later saves only link and unlink it.
    let mapping = unsafe { Mmap::map(&file) }.map_err(cannot("map", &path))?;
    Ok((path, mapping))
}

impl Checkpoint {
    /// Maps a table's parts, which are on the file system.
    pub fn map(&self, table: &TableEntry) -> Result<SavedTable> {
        let parts = table
            .parts
            .iter()
            .map(|part| map_part(&self.directory, part));
        let files = Files {
            entry: table.clone(),
            servers: self.manifest().servers,
            parts: parts.collect::<Result<_>>()?,
            index: OnceLock::new(),
        };
        Ok(SavedTable {
            files: files.into(),
            zeros: false,
        })
    }
}

impl Files {
    fn build_index(&self, tick: Tick<'_>) -> Result<Index> {
        let (mut rows, mut weights) = (HashMap::new(), Vec::new());
        let first = self.entry.parts.iter().filter(|part| part.layer == 0);
        let count = first.map(|part| part.rows as usize).sum();
        rows.try_reserve(count).map_err(|cause| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("no memory for an index of {count} keys: {cause}"),
            )
        })?;
        let mut checker = Checker::new(self.servers, &self.entry, RowSet::Rows);
        for (number, (entry, (path, file))) in (0..).zip(self.entry.parts.iter().zip(&self.parts)) {
            let part = checker.verify(entry, file).map_err(cannot("use", path))?;
            let start = part
                .weights
                .as_ptr()
                .addr()
                .saturating_sub(file.as_ptr().addr());
            weights.push(start..start + part.weights.len());
            for (row, &key) in (0..).zip(part.keys) {
                if entry.removes {
                    rows.remove(&key);
                } else if rows.insert(key, (number, row)).is_some() && entry.layer == 0 {
                    return Err(cannot("use", path)(format!("key {key} is there twice")));
                }
            }
            tick(entry.bytes)?;
        }
        Ok(Index { rows, weights })
    }
}

impl SavedTable {
    /// Its definition.
    pub fn spec(&self) -> &TableSpec {
        &self.files.entry.definition
    }

    /// The number of values in a row.
    pub fn dim(&self) -> usize {
        self.spec().kind.row_len()
    }

    /// A handle that gives zeros, not the initial value, for a key that has no row.
    pub fn zeros_for_missing(&self, zeros: bool) -> Self {
        Self {
            zeros,
            ..self.clone()
        }
    }

    pub(crate) fn index_with(&self, tick: Tick<'_>) -> Result<&Index> {
        let index = self
            .files
            .index
            .get_or_init(|| self.files.build_index(tick));
        index.as_ref().map_err(Error::clone)
    }

    fn index(&self) -> Result<&Index> {
        self.index_with(&mut |_| Ok(()))
    }

    /// A row's weights, in the table's own type.
    pub(crate) fn weights(&self, index: &Index, (part, row): (u32, u32)) -> &[u8] {
        let (part, width) = (
            part as usize,
            self.dim() * part::type_of(self.spec().options.dtype).bitsize() / 8,
        );
        &self.files.parts[part].1[index.weights[part].clone()][row as usize * width..][..width]
    }

    /// The number of stored rows.
    pub fn len(&self) -> Result<u64> {
        (self.files.entry.rows()).map_or_else(|| Ok(self.index()?.rows.len() as u64), Ok)
    }

    /// Whether it has no rows.
    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.len()? == 0)
    }

    /// The keys that have a row, in rising order.
    pub fn keys(&self) -> Result<Vec<u64>> {
        let mut keys = Vec::from_iter(self.index()?.rows.keys().copied());
        keys.sort_unstable();
        Ok(keys)
    }

    fn check(&self, keys: &[u64], rows: usize, out: &[f32]) -> Result<()> {
        let (spec, dim) = (self.spec(), self.dim());
        if spec.kind.is_dense() {
            return Err(Error::invalid(format!(
                "{:?} is a dense tensor, not a table",
                spec.name
            )));
        } else if out.len() != rows * dim {
            let got = out.len();
            return Err(Error::invalid(format!(
                "expected room for {rows} rows of {dim} values, got {got}"
            )));
        }
        Placement::new(spec, 1).check_range(&spec.name, keys)
    }

    fn read(&self, index: &Index, key: u64, words: &mut Vec<f32>, row: &mut [f32]) {
        match index.rows.get(&key) {
            Some(&place) => part::decode(
                self.spec().options.dtype,
                self.weights(index, place),
                words,
                row,
            ),
            None if self.zeros => row.fill(0.0),
            None => self.fill(key, row),
        }
    }

    fn fill(&self, key: u64, row: &mut [f32]) {
        let options = &self.spec().options;
        options.init.fill(key, row);
        options.dtype.round(row);
    }

    /// Writes the row of each key to `out`, as a server would that had loaded the checkpoint.
    pub fn pull(&self, keys: &[u64], out: &mut [f32]) -> Result<()> {
        self.check(keys, keys.len(), out)?;
        let (index, mut words) = (self.index()?, Vec::new());
        for (&key, row) in keys.iter().zip(out.chunks_exact_mut(self.dim())) {
            self.read(index, key, &mut words, row);
        }
        Ok(())
    }

    /// Writes the values that the keys' rows had before they were first written.
    pub fn initial(&self, keys: &[u64], out: &mut [f32]) -> Result<()> {
        self.check(keys, keys.len(), out)?;
        let rows = keys.iter().zip(out.chunks_exact_mut(self.dim()));
        rows.for_each(|(&key, row)| self.fill(key, row));
        Ok(())
    }

    /// Writes one pooled row for each bag to `out`.
    pub fn lookup(&self, keys: &[u64], bags: Bags<'_>, out: &mut [f32]) -> Result<()> {
        bags.check(keys.len())?;
        if bags.are_singletons(keys.len()) {
            return self.pull(keys, out);
        }
        self.check(keys, bags.len(), out)?;
        let (index, dim, pooling) = (self.index()?, self.dim(), bags.pooling());
        let (mut words, mut row) = (Vec::new(), vec![0.0; dim]);
        for (entries, bag) in bags.ranges(keys.len()).zip(out.chunks_exact_mut(dim)) {
            bag.fill(pooling.identity());
            for entry in entries.clone() {
                self.read(index, keys[entry], &mut words, &mut row);
                pooling.add(bag, &row, bags.get_weights().map(|it| it[entry]));
            }
            pooling.finish(dim, &[entries.len() as u32], bag);
        }
        Ok(())
    }

    /// A dense tensor's values, in row-major order.
    pub fn tensor(&self) -> Result<Vec<f32>> {
        let TableKind::Dense { shape } = &self.spec().kind else {
            return Err(Error::invalid(format!(
                "{:?} is a table, not a dense tensor",
                self.spec().name
            )));
        };
        let (index, mut words) = (self.index()?, Vec::new());
        let mut values = vec![0.0; index.rows.len() * self.dim()];
        for (key, piece) in (0..).zip(values.chunks_exact_mut(self.dim())) {
            self.read(index, key, &mut words, piece);
        }
        values.truncate(shape.iter().product());
        Ok(values)
    }
}

impl fmt::Debug for SavedTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SavedTable({:?}: {})", self.spec().name, self.spec())
    }
}
