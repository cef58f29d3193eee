//! Reads a checkpoint, one verified part at a time.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::MmapMut;
use xxhash_rust::xxh3::xxh3_64;

use crate::manifest::{MAX_MANIFEST_BYTES, hex};
use crate::part::{self, Part};
use crate::{
    Disk, FileSystem, MANIFEST, Manifest, PartEntry, RowSet, TableEntry, Tick, cannot, failure,
};
use sparsewire_protocol::{Error, ErrorKind, Result};
use sparsewire_protocol::{Place, Placement, ServerId};

/// A finished checkpoint whose manifest is valid.
#[derive(Debug)]
pub struct Checkpoint {
    disk: Arc<dyn Disk>,
    pub(crate) directory: PathBuf,
    manifest: Manifest,
}

/// Reads a manifest's bytes.
pub(crate) fn read_whole(disk: &dyn Disk, path: &Path) -> Result<Vec<u8>> {
    let read = disk.open(path).and_then(|(mut file, len)| {
        if len > MAX_MANIFEST_BYTES {
            return Err(io::Error::other("it is too large for a manifest"));
        }
        let mut json = vec![0; len as usize];
        file.read_exact(&mut json).map(|()| json)
    });
    read.map_err(cannot("read", path))
}

/// The first `len` bytes of `memory`, which grows to hold them.
fn aligned(memory: &mut Option<MmapMut>, len: usize) -> Result<&mut [u8]> {
    let enough = memory.take().filter(|it| it.len() >= len);
    Ok(&mut memory.insert(enough.map_or_else(|| part::memory(len), Ok)?)[..len])
}

impl Checkpoint {
    /// Reads the manifest in a checkpoint's directory. The manifest's own path will do too.
    pub fn open(path: &Path) -> Result<Self> {
        let is_manifest = path.ends_with(MANIFEST) && path.is_file();
        let directory = path.parent().filter(|_| is_manifest).unwrap_or(path);
        Self::open_on(&(Arc::new(FileSystem) as _), directory)
    }

    pub(crate) fn open_on(disk: &Arc<dyn Disk>, directory: &Path) -> Result<Self> {
        let path = directory.join(MANIFEST);
        if matches!(disk.exists(&path), Ok(false)) {
            return Err(failure(format!(
                "there is no such checkpoint: {path:?} does not exist"
            )));
        }
        Self::from_json(disk, directory, &read_whole(&**disk, &path)?)
    }

    pub(crate) fn from_json(disk: &Arc<dyn Disk>, directory: &Path, json: &[u8]) -> Result<Self> {
        Ok(Self {
            manifest: Manifest::parse(json).map_err(cannot("use", &directory.join(MANIFEST)))?,
            directory: directory.to_owned(),
            disk: disk.clone(),
        })
    }

    /// What it holds.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Puts the manifest's path before an error's message.
    pub fn blame(&self, error: Error) -> Error {
        let error = match error.kind() {
            ErrorKind::InvalidArgument => error.with_kind(ErrorKind::Checkpoint),
            _ => error,
        };
        error.context(format_args!("{:?}", self.directory.join(MANIFEST)))
    }

    /// The server whose parts have all the rows of the server at `place`, or `None` if any part may.
    pub fn source_for(&self, place: Place) -> Option<ServerId> {
        (self.manifest.servers == place.map.servers).then_some(place.server)
    }

    /// The table of this name.
    pub fn table(&self, name: &str) -> Result<&TableEntry> {
        let mut tables = self.manifest.tables.iter();
        tables.find(|table| table.name() == name).ok_or_else(|| {
            let message = format!("it has no table {name:?}");
            self.blame(Error::new(ErrorKind::NotFound, message))
        })
    }

    /// Reads every part of every table, and checks it.
    pub fn verify(&self, tick: Tick<'_>) -> Result<()> {
        (self.manifest.tables.iter()).try_for_each(|table| self.verify_table(table, None, tick))
    }

    /// The same for one table's parts, or for those of one server.
    pub fn verify_table(
        &self,
        table: &TableEntry,
        server: Option<ServerId>,
        tick: Tick<'_>,
    ) -> Result<()> {
        for set in [RowSet::Rows, RowSet::Candidates] {
            let mut parts = Parts::new(self, table, set, server);
            while parts.next(tick, &mut |_, _| Ok(()))? {}
        }
        Ok(())
    }

    pub(crate) fn open_part(&self, part: &PartEntry) -> Result<(Box<dyn Read>, PathBuf)> {
        let path = self.directory.join(&part.file);
        let (file, len) = self.disk.open(&path).map_err(cannot("read", &path))?;
        part.check_length(&path, len).map(|()| (file, path))
    }

    /// Checks that a table's parts, or those of one server, exist and have their lengths.
    pub fn check_present(
        &self,
        table: &TableEntry,
        server: Option<ServerId>,
        tick: Tick<'_>,
    ) -> Result<()> {
        let mut parts = table.files().filter(|part| part.is_from(server));
        parts.try_for_each(|part| self.open_part(part).and_then(|_| tick(1)))
    }
}

/// The parts of one set, or those of one server, that are yet to be read.
pub(crate) struct Parts<'a> {
    checkpoint: &'a Checkpoint,
    entries: std::slice::Iter<'a, PartEntry>,
    server: Option<ServerId>,
    checker: Checker<'a>,
    memory: Option<MmapMut>,
}

impl<'a> Parts<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        table: &'a TableEntry,
        set: RowSet,
        server: Option<ServerId>,
    ) -> Self {
        Self {
            checkpoint,
            entries: table.set(set).0.iter(),
            server,
            checker: Checker::new(checkpoint.manifest.servers, table, set),
            memory: None,
        }
    }

    /// Shows `visit` the next part once it is verified. Returns whether there was one.
    pub fn next(
        &mut self,
        tick: Tick<'_>,
        visit: &mut dyn FnMut(&PartEntry, &Part<'_>) -> Result<()>,
    ) -> Result<bool> {
        let Some(entry) = self.entries.find(|part| part.is_from(self.server)) else {
            return Ok(false);
        };
        let (mut file, path) = self.checkpoint.open_part(entry)?;
        let bytes = aligned(&mut self.memory, entry.bytes as usize)?;
        for stretch in bytes.chunks_mut(1 << 20) {
            file.read_exact(stretch).map_err(cannot("read", &path))?;
            tick(stretch.len() as u64)?;
        }
        let part = self
            .checker
            .verify(entry, bytes)
            .map_err(cannot("use", &path))?;
        visit(entry, &part).map_err(|error| error.context(format_args!("{path:?}")))?;
        Ok(true)
    }
}

impl PartEntry {
    pub(crate) fn check_length(&self, path: &Path, len: u64) -> Result<()> {
        if len != self.bytes {
            let problem = format!("it has {len} bytes, and the manifest says {}", self.bytes);
            return Err(cannot("use", path)(problem));
        }
        Ok(())
    }

    /// Whether that server wrote it. `None` stands for any.
    pub fn is_from(&self, server: Option<ServerId>) -> bool {
        server.is_none_or(|server| server == self.server)
    }
}

/// Checks the parts of one set in order: each key is its server's, and an array's first layer has every row once.
pub(crate) struct Checker<'a> {
    table: &'a TableEntry,
    set: RowSet,
    placement: Placement,
    /// The server of the last part, and its rows so far.
    server: ServerId,
    rows: u64,
}

impl<'a> Checker<'a> {
    pub fn new(servers: usize, table: &'a TableEntry, set: RowSet) -> Self {
        Self {
            table,
            set,
            placement: Placement::new(&table.definition, servers),
            server: ServerId::FIRST,
            rows: 0,
        }
    }

    pub fn verify<'f>(&mut self, entry: &PartEntry, file: &'f [u8]) -> Result<Part<'f>> {
        if hex(xxh3_64(file)) != entry.xxh3 {
            return Err(failure("its checksum is wrong"));
        }
        self.parse(entry, file)
    }

    fn parse<'f>(&mut self, entry: &PartEntry, file: &'f [u8]) -> Result<Part<'f>> {
        let part = Part::parse(
            file,
            entry.columns(self.table.set(self.set).1),
            entry.rows as usize,
        )?;
        if self.server != entry.server {
            (self.server, self.rows) = (entry.server, 0);
        }
        let fixed_rows = self.table.definition.kind.fixed_rows();
        let belongs = |stored, key| match fixed_rows {
            Some(_) if entry.layer == 0 => self.placement.key_of(self.server, stored) == key,
            Some(rows) if key >= rows => false,
            _ => self.placement.server_of(key) == self.server,
        };
        let mut keys = (self.rows..).zip(part.keys);
        if let Some((_, key)) = keys.find(|&(stored, &key)| !belongs(stored, key)) {
            return Err(failure(format!("key {key} is out of place in it")));
        }
        self.rows += entry.rows;
        Ok(part)
    }
}

/// The reader's entry point for fuzzing, which must never panic. `input` is a manifest, a zero
/// byte, and then the parts in the manifest's order. The parts' checksums are not compared, so that
/// changed bytes reach the parser. Returns the number of rows read.
pub fn fuzz(input: &[u8]) -> Result<u64> {
    let mut halves = input.splitn(2, |&byte| byte == 0);
    let manifest = Manifest::parse(halves.next().unwrap_or_default())?;
    let mut files = halves.next().unwrap_or_default();
    let (mut memory, mut rows) = (None, 0);
    for table in &manifest.tables {
        for set in [RowSet::Rows, RowSet::Candidates] {
            let mut checker = Checker::new(manifest.servers, table, set);
            for entry in table.set(set).0 {
                let file = files.split_off(..entry.bytes as usize);
                let file = file.ok_or_else(|| failure("a part is cut short"))?;
                let bytes = aligned(&mut memory, file.len())?;
                bytes.copy_from_slice(file);
                let part = checker.parse(entry, bytes)?;
                (0..part.keys.len())
                    .filter(|_| !entry.removes)
                    .for_each(|i| {
                        _ = std::hint::black_box((
                            part.weights(i),
                            part.state(i),
                            part.counters(i, 0),
                        ))
                    });
                rows += entry.rows;
            }
        }
    }
    Ok(rows)
}
