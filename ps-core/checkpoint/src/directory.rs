//! The directory that holds a server's checkpoints, and the names that clients may give them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::{Checkpoint, Disk, FileSystem, MANIFEST, cannot, failure};
use sparsewire_protocol::{CheckpointInfo, Error, Result, check_checkpoint_name};

const LOCK: &str = ".lock";

/// A directory with a subdirectory for each checkpoint.
#[derive(Clone, Debug)]
pub struct Directory {
    pub(crate) disk: Arc<dyn Disk>,
    root: PathBuf,
}

impl Directory {
    /// Creates the directory if it is missing.
    pub fn create(root: &Path) -> Result<Self> {
        Self::create_on(Arc::new(FileSystem), root)
    }

    /// The same, on another disk.
    pub fn create_on(disk: Arc<dyn Disk>, root: &Path) -> Result<Self> {
        disk.create_directory(root)
            .map_err(cannot("create the checkpoint directory", root))?;
        Self::find_on(disk, root)
    }

    /// One that exists.
    pub fn find(root: &Path) -> Result<Self> {
        Self::find_on(Arc::new(FileSystem), root)
    }

    fn find_on(disk: Arc<dyn Disk>, root: &Path) -> Result<Self> {
        let found = disk
            .resolve(root)
            .and_then(|it| it.ok_or(ErrorKind::NotFound.into()));
        let root = found.map_err(cannot("find the checkpoint directory", root))?;
        Ok(Self { disk, root })
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Where the checkpoint `name` is or would be. A link may lead only to another one here.
    pub(crate) fn locate(&self, name: &str) -> Result<PathBuf> {
        check_checkpoint_name(name)?;
        let path = self.root.join(name);
        self.disk.refresh(&self.root);
        match self.disk.resolve(&path) {
            Ok(Some(target)) if target.parent() == Some(&self.root) => {
                self.disk.refresh(&target);
                Ok(target)
            }
            Ok(None) => Ok(path),
            _ => Err(failure(format!(
                "{path:?} is a link that does not lead to a checkpoint in the same directory"
            ))),
        }
    }

    /// Opens the checkpoint `name`.
    pub fn open(&self, name: &str) -> Result<Checkpoint> {
        Checkpoint::open_on(&self.disk, &self.locate(name)?)
    }

    /// The names of the finished checkpoints, sorted.
    pub fn names(&self) -> Result<Vec<String>> {
        let mut names = self
            .disk
            .list(&self.root)
            .map_err(cannot("list", &self.root))?;
        let is_finished = |at: PathBuf| self.disk.exists(&at.join(MANIFEST)).unwrap_or(false);
        names.retain(|name| self.locate(name).is_ok_and(is_finished));
        names.sort();
        Ok(names)
    }

    /// The checkpoints whose manifests can be read, the oldest first.
    pub fn list(&self) -> Result<Vec<CheckpointInfo>> {
        let describe = |name: String| match self.open(&name) {
            Ok(checkpoint) => Some(checkpoint.manifest().describe(&name)),
            Err(error) => {
                tracing::warn!("leaving checkpoint {name:?} out of the list: {error}");
                None
            }
        };
        let mut list = Vec::from_iter(self.names()?.into_iter().filter_map(describe));
        list.sort_by_key(|it| it.saved_at_ms);
        Ok(list)
    }

    /// Deletes a checkpoint, the manifest first. Files that no save wrote are left.
    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.locate(name)?;
        let _lock = Lock::take(&self.disk, &path)?;
        let manifest = path.join(MANIFEST);
        self.disk
            .remove(&manifest)
            .and_then(|()| self.disk.sync_directory(&path))
            .map_err(cannot("remove", &manifest))?;
        sweep(&*self.disk, &path, |_| true);
        Ok(())
    }
}

/// Whether a save could have given a file this name.
fn is_ours(file: &str) -> bool {
    let is_id = |id: &str| id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    file.split_once('-').is_some_and(|(id, _)| is_id(id))
        && (file.ends_with(".safetensors") || file.ends_with(".tmp"))
}

/// Deletes those files of saves that `doomed` picks. What stays by a failure only takes space.
pub(crate) fn sweep(disk: &dyn Disk, directory: &Path, mut doomed: impl FnMut(&str) -> bool) {
    for file in disk.list(directory).unwrap_or_default() {
        if is_ours(&file) && doomed(&file) {
            let path = directory.join(file);
            match disk.remove(&path) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    tracing::warn!("cannot remove {path:?}: {error}");
                }
                _ => {}
            }
        }
    }
}

/// Keeps two jobs from saving under one name at once, which would delete each other's parts.
/// Dropping it removes the checkpoint's directory if that is empty.
pub(crate) struct Lock {
    file: Option<Box<dyn Send + Sync>>,
    disk: Arc<dyn Disk>,
    directory: PathBuf,
}

impl Lock {
    pub fn take(disk: &Arc<dyn Disk>, directory: &Path) -> Result<Self> {
        let path = directory.join(LOCK);
        let Some(file) = disk.lock(&path).map_err(cannot("write", &path))? else {
            let message =
                format!("another job is saving to {directory:?}. Wait for it, or use another name");
            return Err(Error::new(
                sparsewire_protocol::ErrorKind::Conflict,
                message,
            ));
        };
        Ok(Self {
            file: Some(file),
            disk: disk.clone(),
            directory: directory.to_owned(),
        })
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        self.file = None;
        _ = self.disk.remove_directory(&self.directory);
    }
}
