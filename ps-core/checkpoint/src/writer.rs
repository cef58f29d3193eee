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
use sparsewire_protocol::{Result, ServerId};
use sparsewire_store::{Layout, Row};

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
        self.files.disk.refresh(&self.files.directory);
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

    /// What a row of this layout takes in a part.
    pub fn row_bytes(layout: Layout) -> u64 {
        Columns::from(layout).row_bytes()
    }

    /// Starts a layer's parts.
    pub fn rows(&mut self, layout: Layout, moment: Moment, layer: u32) -> Result<RowWriter<'_>> {
        Ok(RowWriter {
            share: self,
            moment,
            layer,
            buffer: PartBuffer::new(layout.into())?,
            parts: Vec::new(),
        })
    }

    /// Writes the keys that a layer removes.
    pub fn removals(&mut self, keys: &[u64], layer: u32) -> Result<Vec<PartEntry>> {
        let mut buffer = PartBuffer::new(Columns::KEYS)?;
        let nothing = Row {
            weights: &[],
            state: &[],
            counters: Default::default(),
        };
        let write = |keys: &[u64]| {
            keys.iter().for_each(|&key| buffer.push(key, nothing, 0));
            self.flush(&mut buffer, layer)
        };
        keys.chunks(Columns::KEYS.rows_a_part())
            .map(write)
            .collect()
    }

    /// Makes a part of `base` this save's too, by a hard link, so that it outlasts that checkpoint. `base` was saved
    /// `idle_us` earlier.
    pub fn inherit(
        &mut self,
        base: &Checkpoint,
        part: &PartEntry,
        idle_us: u64,
    ) -> Result<PartEntry> {
        let ((_, from), file) = (base.open_part(part)?, self.next_file());
        (self
            .files
            .disk
            .link(&from, &self.files.directory.join(&file)))
        .map_err(cannot("link", &from))?;
        Ok(PartEntry {
            file,
            idle_us: part.idle_us.saturating_add(idle_us),
            ..part.clone()
        })
    }

    fn next_file(&mut self) -> String {
        self.parts += 1;
        format!(
            "{}-{}-{:05}.safetensors",
            self.files.id,
            self.server,
            self.parts - 1
        )
    }

    fn flush(&mut self, buffer: &mut PartBuffer, layer: u32) -> Result<PartEntry> {
        let (file, rows) = (self.next_file(), buffer.len() as u64);
        let path = self.files.directory.join(&file);
        let (bytes, checksum) = buffer.drain_to(&*self.files.disk, &path)?;
        Ok(PartEntry {
            file,
            server: self.server,
            rows,
            bytes,
            xxh3: hex(checksum),
            layer,
            removes: buffer.columns == Columns::KEYS,
            idle_us: 0,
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
    moment: Moment,
    layer: u32,
    buffer: PartBuffer,
    parts: Vec<PartEntry>,
}

impl RowWriter<'_> {
    /// Adds a row whose weights are as they are stored, and writes the part if that is then full.
    #[inline]
    pub fn push(&mut self, key: u64, mut row: Row<'_>) -> Result<()> {
        let Moment {
            step,
            step_offset,
            now_us,
        } = self.moment;
        row.counters.last_step = row.counters.last_step.wrapping_sub(step_offset);
        // After a load, a row from the future would look idle for 2^32 steps.
        if row.counters.last_step.wrapping_sub(step) as i32 > 0 {
            row.counters.last_step = step;
        }
        self.buffer
            .push(key, row, now_us.saturating_sub(row.counters.written_us));
        if self.buffer.is_full() {
            self.parts
                .push(self.share.flush(&mut self.buffer, self.layer)?);
        }
        Ok(())
    }

    /// Writes the last part, and lists them all.
    pub fn finish(mut self) -> Result<Vec<PartEntry>> {
        if self.buffer.len() > 0 {
            self.parts
                .push(self.share.flush(&mut self.buffer, self.layer)?);
        }
        Ok(self.parts)
    }
}
