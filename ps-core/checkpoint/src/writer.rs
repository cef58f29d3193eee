//! Writes a checkpoint. Each server writes its parts and a list of them, and the first then joins
//! the lists into a manifest. Renaming that is the only step that changes what a load sees.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::directory::{Lock, sweep};
use crate::manifest::{MAX_MANIFEST_BYTES, hex};
use crate::part::{Columns, PartBuffer};
use crate::reader::read_whole;
use crate::{Checkpoint, Directory, Disk, MANIFEST, Manifest, PartEntry, Tick, cannot, failure};
use sparsewire_protocol::{Placement, Result, ServerId};
use sparsewire_store::{Row, Rows};

/// Bytes of rows that are copied between two reports of progress.
const STRETCH_BYTES: u64 = 1 << 20;

/// The files of one save.
#[derive(Clone)]
struct Files {
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    id: String,
}

impl Files {
    fn new(directory: &Directory, name: &str, id: u64) -> Result<Self> {
        Ok(Self {
            disk: directory.disk.clone(),
            directory: directory.locate(name)?,
            id: hex(id),
        })
    }

    fn temporary(&self, what: &str) -> PathBuf {
        self.directory.join(format!("{}-{what}.tmp", self.id))
    }

    fn list_of(&self, server: ServerId) -> PathBuf {
        self.temporary(&format!("{server}-list"))
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.disk
            .write_new(path, &[bytes])
            .map_err(cannot("write", path))
    }

    fn sync(&self) -> Result<()> {
        self.disk
            .sync_directory(&self.directory)
            .map_err(cannot("sync", &self.directory))
    }

    fn sweep(&self, doomed: impl FnMut(&str) -> bool) {
        sweep(&*self.disk, &self.directory, doomed);
    }
}

/// A save on the first server, from its start to its commit. Dropping it uncommitted removes every
/// server's files.
pub struct Draft {
    files: Files,
    is_committed: bool,
    _lock: Lock,
}

impl Draft {
    /// Makes the checkpoint's directory, and leaves a mark in it for the other servers to find. It is a
    /// [`Conflict`](sparsewire_protocol::ErrorKind::Conflict) if another save of that name is under way.
    pub fn begin(directory: &Directory, name: &str, id: u64) -> Result<Self> {
        let files = Files::new(directory, name, id)?;
        let disk = &directory.disk;
        disk.create_directory(&files.directory)
            .and_then(|()| disk.sync_directory(directory.path()))
            .map_err(cannot("create", &files.directory))?;
        let draft = Self {
            _lock: Lock::take(disk, &files.directory)?,
            is_committed: false,
            files,
        };
        // A save that was killed may have left the disk full.
        let directory = &draft.files.directory;
        match Checkpoint::open_on(disk, directory) {
            Ok(earlier) => {
                // Its save may have ended before the rename was synced, and a crash would then bring
                // back the manifest before it.
                draft.files.sync()?;
                draft.keep_only(earlier.manifest(), &mut |_| Ok(()));
            }
            Err(_) if matches!(disk.exists(&directory.join(MANIFEST)), Ok(false)) => {
                draft.files.sweep(|_| true);
            }
            Err(_) => {}
        }
        draft.files.write(&draft.files.temporary("mark"), &[])?;
        Ok(draft)
    }

    fn keep_only(&self, manifest: &Manifest, tick: Tick<'_>) {
        let parts = manifest.tables.iter().flat_map(|table| table.files());
        let kept: HashSet<&str> = parts.map(|part| &*part.file).collect();
        self.files.sweep(|file| {
            _ = tick(1);
            !kept.contains(file)
        });
    }

    /// Makes the save the checkpoint of its name, and removes the one that it replaces.
    pub fn commit(&mut self, servers: usize, now_ms: u64, tick: Tick<'_>) -> Result<()> {
        let list_of = |server| {
            let path = self.files.list_of(server);
            let json = read_whole(&*self.files.disk, &path)?;
            serde_json::from_slice::<Manifest>(&json).map_err(cannot("read", &path))
        };
        let mut manifest = list_of(ServerId::FIRST)?;
        for server in ServerId::all(servers).skip(1) {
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
        let Files {
            disk, directory, ..
        } = &self.files;
        let checkpoint = Checkpoint::from_json(disk, directory, &json)?;
        for table in &checkpoint.manifest().tables {
            checkpoint.check_present(table, None, &mut |_| tick(1))?;
        }
        let (temporary, path) = (self.files.temporary("manifest"), directory.join(MANIFEST));
        self.files.write(&temporary, &json)?;
        self.files.sync()?;
        tick(1)?;
        // A network file system can report a failure of a rename that took place.
        self.is_committed = true;
        disk.rename(&temporary, &path)
            .map_err(cannot("write", &path))?;
        self.files.sync()?;
        self.keep_only(&manifest, tick);
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_committed {
            self.files.sweep(|file| file.starts_with(&self.files.id));
        }
    }
}

/// Writes one server's files.
pub struct ShareWriter {
    files: Files,
    server: ServerId,
    parts: usize,
    is_finished: bool,
}

impl ShareWriter {
    /// Fails unless the first server's [`Draft`] can be seen in `directory`.
    pub fn join(directory: &Directory, name: &str, id: u64, server: ServerId) -> Result<Self> {
        let files = Files::new(directory, name, id)?;
        if !files
            .disk
            .exists(&files.temporary("mark"))
            .map_err(cannot("read", &files.directory))?
        {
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

    /// The id of the save.
    pub fn id(&self) -> &str {
        &self.files.id
    }

    /// About what [`RowWriter::step`] will report in all.
    pub fn bytes_of(rows: &Rows) -> u64 {
        rows.len() * Columns::from(rows.layout()).row_bytes()
    }

    /// Starts to stream rows to parts, while they may go on training.
    pub fn rows<'a>(
        &'a mut self,
        rows: &'a Rows,
        placement: Placement,
        moment: Moment,
    ) -> Result<RowWriter<'a>> {
        Ok(RowWriter {
            share: self,
            rows,
            placement,
            moment,
            buffer: PartBuffer::new(rows.layout().into())?,
            cursor: Some(0),
            parts: Vec::new(),
        })
    }

    fn flush(&mut self, buffer: &mut PartBuffer) -> Result<PartEntry> {
        let (server, rows) = (self.server, buffer.len() as u64);
        let file = format!("{}-{server}-{:05}.safetensors", self.files.id, self.parts);
        self.parts += 1;
        let path = self.files.directory.join(&file);
        let (bytes, checksum) = buffer.drain_to(&*self.files.disk, &path)?;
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
    pub fn finish(&mut self, list: &Manifest) -> Result<()> {
        self.files
            .write(&self.files.list_of(self.server), &list.to_json())?;
        self.files.sync()?;
        self.is_finished = true;
        Ok(())
    }

    /// The save is known never to be committed, so dropping the writer removes its files.
    pub fn discard(&mut self) {
        self.is_finished = false;
    }
}

impl Drop for ShareWriter {
    fn drop(&mut self) {
        if !self.is_finished {
            let Files {
                disk,
                directory,
                id,
            } = &self.files;
            let prefix = format!("{id}-{}-", self.server);
            self.files.sweep(|file| file.starts_with(&prefix));
            // The first server may have cleared up while this one was still writing.
            _ = disk.remove_directory(directory);
        }
    }
}

/// When a table is saved, as its rows' counters tell time.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    /// The checkpoint's global step.
    pub step: u32,
    /// How far the rows' stamps are ahead of that.
    pub step_offset: u32,
    /// The table's own clock.
    pub now_us: u64,
}

/// One set of rows on its way to parts.
pub struct RowWriter<'a> {
    share: &'a mut ShareWriter,
    rows: &'a Rows,
    placement: Placement,
    moment: Moment,
    buffer: PartBuffer,
    cursor: Option<u64>,
    parts: Vec<PartEntry>,
}

impl RowWriter<'_> {
    /// Copies about a megabyte, and writes any part that is full. Returns the bytes of rows, or `None`
    /// if all have been copied.
    pub fn step(&mut self) -> Result<Option<u64>> {
        let Some(cursor) = self.cursor else {
            return Ok(None);
        };
        let (
            columns,
            Moment {
                step,
                step_offset,
                now_us,
            },
        ) = (self.buffer.columns, self.moment);
        let (full, row_bytes) = (columns.rows_a_part(), columns.row_bytes());
        let (mut copied, mut result) = (0, Ok(()));
        let stretch = (STRETCH_BYTES / row_bytes) as usize;
        self.cursor = self
            .rows
            .scan_words(cursor, stretch, |stored, mut row: Row<'_>| {
                row.counters.last_step = row.counters.last_step.wrapping_sub(step_offset);
                // After a load, a row from the future would look idle for 2^32 steps.
                if row.counters.last_step.wrapping_sub(step) as i32 > 0 {
                    row.counters.last_step = step;
                }
                let key = self.placement.key_of(self.share.server, stored);
                self.buffer
                    .push(key, row, now_us.saturating_sub(row.counters.written_us));
                copied += row_bytes;
                if self.buffer.len() == full {
                    let flushed = self.share.flush(&mut self.buffer);
                    result = result
                        .clone()
                        .and(flushed.map(|part| self.parts.push(part)));
                }
            })?;
        result.map(|()| Some(copied))
    }

    /// Writes the last part, and lists them all.
    pub fn finish(mut self) -> Result<Vec<PartEntry>> {
        if self.buffer.len() > 0 {
            self.parts.push(self.share.flush(&mut self.buffer)?);
        }
        Ok(self.parts)
    }
}
