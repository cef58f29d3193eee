//! Writes a checkpoint. Each server writes its parts and a list of them, and the first then joins
//! the lists into a manifest. Renaming that is the only step that changes what a load sees.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::directory::{
    Lock, create_private_directory, create_private_file, sweep, sync_directory,
};
use super::manifest::{MAX_MANIFEST_BYTES, hex};
use super::part::{Columns, PartBuffer};
use super::reader::read_whole;
use super::{Checkpoint, Directory, MANIFEST, Manifest, PartEntry, Tick, cannot, failure};
use crate::Result;
use crate::store::{Row, Rows};

/// Bytes of rows that are copied between two reports of progress.
const STRETCH_BYTES: u64 = 1 << 20;

/// The files of one save.
#[derive(Clone)]
struct Files {
    directory: PathBuf,
    id: String,
}

impl Files {
    fn new(directory: &Directory, name: &str, id: u64) -> Result<Self> {
        let (directory, id) = (directory.locate(name)?, hex(id));
        Ok(Self { directory, id })
    }

    fn temporary(&self, what: &str) -> PathBuf {
        self.directory.join(format!("{}-{what}.tmp", self.id))
    }

    fn list_of(&self, server: usize) -> PathBuf {
        self.temporary(&format!("{server}-list"))
    }
}

/// Creates a file, and returns once it is on the disk.
fn write_new<T>(path: &Path, write: impl FnOnce(&mut File) -> io::Result<T>) -> Result<T> {
    let written = create_private_file(path).and_then(|mut file| {
        let result = write(&mut file)?;
        file.sync_all().map(|()| result)
    });
    written.map_err(cannot("write", path))
}

/// A save on the first server, from its start to its commit. Dropping it uncommitted removes every
/// server's files.
pub struct Draft {
    files: Files,
    is_committed: bool,
    _lock: Lock,
}

impl Draft {
    /// Makes the checkpoint's directory, and leaves a mark in it for the other servers to find.
    pub fn begin(directory: &Directory, name: &str, id: u64) -> Result<Self> {
        let files = Files::new(directory, name, id)?;
        create_private_directory(&files.directory)
            .and_then(|()| sync_directory(directory.path()))
            .map_err(cannot("create", &files.directory))?;
        let draft = Self {
            _lock: Lock::take(&files.directory)?,
            is_committed: false,
            files,
        };
        // A save that was killed may have left the disk full.
        let directory = &draft.files.directory;
        match Checkpoint::open(directory) {
            Ok(earlier) => draft.keep_only(earlier.manifest(), &mut |_| Ok(())),
            Err(_) if matches!(directory.join(MANIFEST).try_exists(), Ok(false)) => {
                sweep(directory, |_| true);
            }
            Err(_) => {}
        }
        write_new(&draft.files.temporary("mark"), |_| Ok(()))?;
        Ok(draft)
    }

    fn keep_only(&self, manifest: &Manifest, tick: Tick<'_>) {
        let parts = manifest.tables.iter().flat_map(|table| table.files());
        let kept: HashSet<&str> = parts.map(|part| &*part.file).collect();
        sweep(&self.files.directory, |file| {
            _ = tick(1);
            !kept.contains(file)
        });
    }

    /// Makes the save the checkpoint of its name, and removes the one that it replaces.
    pub fn commit(&mut self, servers: usize, now_ms: u64, tick: Tick<'_>) -> Result<()> {
        let list_of = |server| {
            let path = self.files.list_of(server);
            let json = read_whole(&path)?;
            serde_json::from_slice::<Manifest>(&json).map_err(cannot("read", &path))
        };
        let mut manifest = list_of(0)?;
        for server in 1..servers {
            manifest.merge(list_of(server)?)?;
            tick(1)?;
        }
        manifest.saved_at_ms = now_ms;
        let json = manifest.to_json();
        if json.len() as u64 > MAX_MANIFEST_BYTES {
            return Err(failure(
                "the manifest would be too large. Save fewer tables under one name",
            ));
        }
        // Nothing is committed that the reader would refuse.
        let directory = &self.files.directory;
        let checkpoint = Checkpoint::from_json(directory, &json)?;
        for table in &checkpoint.manifest().tables {
            checkpoint.check_present(table, None, &mut |_| tick(1))?;
        }
        let (temporary, path) = (self.files.temporary("manifest"), directory.join(MANIFEST));
        write_new(&temporary, |file| file.write_all(&json))?;
        sync_directory(directory).map_err(cannot("sync", directory))?;
        tick(1)?;
        // A network file system can report a failure of a rename that took place.
        self.is_committed = true;
        fs::rename(&temporary, &path).map_err(cannot("write", &path))?;
        sync_directory(directory).map_err(cannot("sync", directory))?;
        self.keep_only(&manifest, tick);
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_committed {
            let Files { directory, id } = &self.files;
            sweep(directory, |file| file.starts_with(id));
        }
    }
}

/// Writes one server's files.
pub struct ShareWriter {
    files: Files,
    server: usize,
    parts: usize,
    is_finished: bool,
}

impl ShareWriter {
    /// Fails unless the first server's [`Draft`] can be seen in `directory`.
    pub fn join(directory: &Directory, name: &str, id: u64, server: usize) -> Result<Self> {
        let files = Files::new(directory, name, id)?;
        if !files.temporary("mark").exists() {
            return Err(failure(format!(
                "its checkpoint directory {:?} is not the first server's. Give all servers one shared directory",
                directory.path()
            )));
        }
        Ok(Self {
            files,
            server,
            parts: 0,
            is_finished: false,
        })
    }

    pub(crate) fn id(&self) -> &str {
        &self.files.id
    }

    /// About what [`write_rows`](Self::write_rows) will report.
    pub(crate) fn bytes_of(rows: &Rows) -> u64 {
        rows.len() * columns_of(rows).row_bytes()
    }

    /// Streams rows to parts, while they may go on training. `step` is the checkpoint's, and the
    /// rows' stamps are `step_offset` ahead of it.
    pub(crate) fn write_rows(
        &mut self,
        rows: &Rows,
        key_of: impl Fn(u64) -> u64,
        step: u64,
        step_offset: u32,
        tick: Tick<'_>,
    ) -> Result<Vec<PartEntry>> {
        let columns = columns_of(rows);
        let (full, row_bytes) = (columns.rows_a_part(), columns.row_bytes());
        let mut buffer = PartBuffer::with_capacity(columns, full.min(rows.len() as usize));
        let (mut parts, mut cursor) = (Vec::new(), Some(0));
        while let Some(at) = cursor {
            let (mut copied, mut result) = (0, Ok(()));
            let stretch = (STRETCH_BYTES / row_bytes) as usize;
            cursor = rows.scan(at, stretch, |stored, mut row: Row<'_>| {
                row.counters.last_step = row.counters.last_step.wrapping_sub(step_offset);
                // After a load, a row from the future would look idle for 2^32 steps.
                if row.counters.last_step.wrapping_sub(step as u32) as i32 > 0 {
                    row.counters.last_step = step as u32;
                }
                buffer.push(key_of(stored), row);
                copied += row_bytes;
                if buffer.len() == full && result.is_ok() {
                    result = self
                        .flush(&mut buffer, columns)
                        .map(|part| parts.push(part));
                }
            });
            result?;
            tick(copied.max(1))?;
        }
        if buffer.len() > 0 {
            parts.push(self.flush(&mut buffer, columns)?);
        }
        Ok(parts)
    }

    fn flush(&mut self, buffer: &mut PartBuffer, columns: Columns) -> Result<PartEntry> {
        let (server, rows) = (self.server, buffer.len() as u64);
        let file = format!("{}-{server}-{:05}.safetensors", self.files.id, self.parts);
        self.parts += 1;
        let path = self.files.directory.join(&file);
        let (bytes, checksum) = write_new(&path, |out| buffer.drain_to(columns, out))?;
        Ok(PartEntry {
            file,
            server,
            rows,
            bytes,
            xxh3: hex(checksum),
        })
    }

    /// Hands the list of this server's parts to the first server. From then on they may be
    /// committed without this server's knowledge, so dropping the writer keeps them.
    pub(crate) fn finish(&mut self, list: &Manifest) -> Result<()> {
        let json = list.to_json();
        write_new(&self.files.list_of(self.server), |file| {
            file.write_all(&json)
        })?;
        let directory = &self.files.directory;
        sync_directory(directory).map_err(cannot("sync", directory))?;
        self.is_finished = true;
        Ok(())
    }

    /// Removes the files of a save that is known never to be committed.
    pub fn discard(mut self) {
        self.is_finished = false;
    }
}

impl Drop for ShareWriter {
    fn drop(&mut self) {
        if !self.is_finished {
            let Files { directory, id } = &self.files;
            let prefix = format!("{id}-{}-", self.server);
            sweep(directory, |file| file.starts_with(&prefix));
            // The first server may have cleared up while this one was still writing.
            _ = fs::remove_dir(directory);
        }
    }
}

fn columns_of(rows: &Rows) -> Columns {
    let layout = rows.layout();
    Columns {
        dim: layout.dim,
        state_len: layout.state_len,
    }
}
