//! Reads a checkpoint, one verified part at a time.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;
use zerocopy::IntoBytes;

use super::manifest::{MAX_MANIFEST_BYTES, hex};
use super::{MANIFEST, Manifest, Part, PartEntry, RowSet, TableEntry, Tick, cannot, failure};
use crate::placement::Placement;
use crate::{Error, ErrorKind, Result};

/// A finished checkpoint whose manifest is valid.
#[derive(Debug)]
pub struct Checkpoint {
    directory: PathBuf,
    manifest: Manifest,
}

/// Opens a regular file, and gives its length. Opening a pipe would otherwise wait for ever.
fn open_regular(path: &Path) -> io::Result<(File, u64)> {
    let mut options = File::options();
    let file = options
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    match file.metadata()? {
        metadata if metadata.is_file() => Ok((file, metadata.len())),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// Reads a manifest's bytes.
pub(super) fn read_whole(path: &Path) -> Result<Vec<u8>> {
    let read = open_regular(path).and_then(|(mut file, len)| {
        if len > MAX_MANIFEST_BYTES {
            return Err(io::Error::other("it is too large for a manifest"));
        }
        let mut json = vec![0; len as usize];
        file.read_exact(&mut json).map(|()| json)
    });
    read.map_err(cannot("read", path))
}

/// The first `len` bytes of `words`, which grows to hold them.
fn aligned(words: &mut Vec<u64>, len: usize) -> &mut [u8] {
    if words.len() * 8 < len {
        *words = Vec::new();
        *words = vec![0; len.div_ceil(8)];
    }
    &mut words.as_mut_bytes()[..len]
}

impl Checkpoint {
    /// Reads the manifest in a checkpoint's directory.
    pub fn open(directory: &Path) -> Result<Self> {
        let path = directory.join(MANIFEST);
        if matches!(path.try_exists(), Ok(false)) {
            return Err(failure(format!(
                "there is no such checkpoint: {path:?} does not exist"
            )));
        }
        Self::from_json(directory, &read_whole(&path)?)
    }

    pub(super) fn from_json(directory: &Path, json: &[u8]) -> Result<Self> {
        Ok(Self {
            manifest: Manifest::parse(json).map_err(cannot("use", &directory.join(MANIFEST)))?,
            directory: directory.to_owned(),
        })
    }

    /// What it holds.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Puts the manifest's path before an error's message.
    pub(crate) fn blame(&self, error: Error) -> Error {
        let error = match error.kind() {
            ErrorKind::InvalidArgument => error.with_kind(ErrorKind::Checkpoint),
            _ => error,
        };
        error.context(format_args!("{:?}", self.directory.join(MANIFEST)))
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
        for table in &self.manifest.tables {
            for set in [RowSet::Rows, RowSet::Candidates] {
                self.read(table, set, None, tick, &mut |_| Ok(()))?;
            }
        }
        Ok(())
    }

    fn open_part(&self, part: &PartEntry) -> Result<(File, PathBuf)> {
        let path = self.directory.join(&part.file);
        let (file, len) = open_regular(&path).map_err(cannot("read", &path))?;
        if len != part.bytes {
            let problem = format!("it has {len} bytes, and the manifest says {}", part.bytes);
            return Err(cannot("use", &path)(problem));
        }
        Ok((file, path))
    }

    /// Checks that a table's parts, or those of one server, exist and have their lengths.
    pub(crate) fn check_present(
        &self,
        table: &TableEntry,
        server: Option<usize>,
        tick: Tick<'_>,
    ) -> Result<()> {
        let mut parts = table.files().filter(|part| part.is_from(server));
        parts.try_for_each(|part| self.open_part(part).and_then(|_| tick(1)))
    }

    /// Shows `visit` each part of a table, or those of one server, once it is verified.
    pub(crate) fn read(
        &self,
        table: &TableEntry,
        set: RowSet,
        server: Option<usize>,
        tick: Tick<'_>,
        visit: &mut dyn FnMut(&Part<'_>) -> Result<()>,
    ) -> Result<()> {
        let (mut words, mut checker) = (Vec::new(), Checker::new(&self.manifest, table, set));
        for entry in table.set(set).0.iter().filter(|part| part.is_from(server)) {
            let (mut file, path) = self.open_part(entry)?;
            let bytes = aligned(&mut words, entry.bytes as usize);
            for stretch in bytes.chunks_mut(1 << 20) {
                file.read_exact(stretch).map_err(cannot("read", &path))?;
                tick(stretch.len() as u64)?;
            }
            if hex(xxh3_64(bytes)) != entry.xxh3 {
                return Err(cannot("use", &path)("its checksum is wrong"));
            }
            let part = checker.parse(entry, bytes).map_err(cannot("use", &path))?;
            visit(&part).map_err(|error| error.context(format_args!("{path:?}")))?;
        }
        Ok(())
    }
}

impl PartEntry {
    pub(crate) fn is_from(&self, server: Option<usize>) -> bool {
        server.is_none_or(|server| server == self.server)
    }
}

/// Checks the parts of one set in order: each key is its server's, and an array has every row once.
struct Checker<'a> {
    table: &'a TableEntry,
    set: RowSet,
    placement: Placement,
    /// The server of the last part, and its rows so far.
    server: usize,
    rows: u64,
}

impl<'a> Checker<'a> {
    fn new(manifest: &Manifest, table: &'a TableEntry, set: RowSet) -> Self {
        Self {
            table,
            set,
            placement: Placement::new(&table.definition, manifest.servers),
            server: 0,
            rows: 0,
        }
    }

    fn parse<'f>(&mut self, entry: &PartEntry, file: &'f [u8]) -> Result<Part<'f>> {
        let part = Part::parse(file, self.table.set(self.set).1, entry.rows as usize)?;
        if self.server != entry.server {
            (self.server, self.rows) = (entry.server, 0);
        }
        let is_array = self.table.definition.kind.fixed_rows().is_some();
        let belongs = |stored, key| match is_array {
            true => self.placement.key_of(self.server, stored) == key,
            false => self.placement.server_of(key) == self.server,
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
#[doc(hidden)]
pub fn fuzz(input: &[u8]) -> Result<u64> {
    let mut halves = input.splitn(2, |&byte| byte == 0);
    let manifest = Manifest::parse(halves.next().unwrap_or_default())?;
    let mut files = halves.next().unwrap_or_default();
    let (mut words, mut rows) = (Vec::new(), 0);
    for table in &manifest.tables {
        for set in [RowSet::Rows, RowSet::Candidates] {
            let mut checker = Checker::new(&manifest, table, set);
            for entry in table.set(set).0 {
                let file = files.split_off(..entry.bytes as usize);
                let file = file.ok_or_else(|| failure("a part is cut short"))?;
                let bytes = aligned(&mut words, file.len());
                bytes.copy_from_slice(file);
                let part = checker.parse(entry, bytes)?;
                (0..part.keys.len()).for_each(|i| _ = std::hint::black_box(part.row(i)));
                rows += entry.rows;
            }
        }
    }
    Ok(rows)
}
