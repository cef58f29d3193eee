//! The directory that holds a server's checkpoints, and the names that clients may give them.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::{Checkpoint, MANIFEST, cannot, failure};
use crate::{Error, Result};

/// Within every file system's limit.
const MAX_NAME_BYTES: usize = 200;
const LOCK: &str = ".lock";

/// Refuses a name that is not one plain file name.
pub fn check_name(name: &str) -> Result<()> {
    let problem = if name.is_empty() || name.len() > MAX_NAME_BYTES {
        format!("it must have 1 to {MAX_NAME_BYTES} bytes")
    } else if name.starts_with('.') {
        "it cannot start with a dot".into()
    } else if name.contains(|c: char| c.is_control() || c == '/' || c == '\\') {
        "it cannot contain a slash, a backslash or a control character".into()
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "{name:.200?} is not a valid name in the checkpoint directory: {problem}"
    )))
}

/// A directory with a subdirectory for each checkpoint.
#[derive(Clone, Debug)]
pub struct Directory {
    root: PathBuf,
}

impl Directory {
    /// Creates the directory if it is missing.
    pub fn create(root: &Path) -> Result<Self> {
        let root = create_private_directory(root)
            .and_then(|()| root.canonicalize())
            .map_err(cannot("create the checkpoint directory", root))?;
        Ok(Self { root })
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Where the checkpoint `name` is or would be. A link may lead only to another one here.
    pub(super) fn locate(&self, name: &str) -> Result<PathBuf> {
        check_name(name)?;
        let path = self.root.join(name);
        match path.canonicalize() {
            Ok(target) if target.parent() == Some(&self.root) => Ok(target),
            Err(_) if !path.is_symlink() => Ok(path),
            _ => Err(failure(format!(
                "{path:?} is a link that does not lead to a checkpoint in the same directory"
            ))),
        }
    }

    /// Opens the checkpoint `name`.
    pub fn open(&self, name: &str) -> Result<Checkpoint> {
        Checkpoint::open(&self.locate(name)?)
    }

    /// The names of the finished checkpoints, sorted.
    pub fn names(&self) -> Result<Vec<String>> {
        let mut names = file_names(&self.root).map_err(cannot("list", &self.root))?;
        names.retain(|name| self.locate(name).is_ok_and(|at| at.join(MANIFEST).exists()));
        names.sort();
        Ok(names)
    }

    /// Deletes a checkpoint, the manifest first. Files that no save wrote are left.
    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.locate(name)?;
        let _lock = Lock::take(&path)?;
        let manifest = path.join(MANIFEST);
        fs::remove_file(&manifest)
            .and_then(|()| sync_directory(&path))
            .map_err(cannot("remove", &manifest))?;
        sweep(&path, |_| true);
        Ok(())
    }
}

/// Creates a directory and its missing parents, which only this user may enter.
pub(super) fn create_private_directory(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    builder.recursive(true).mode(0o700).create(path)
}

/// Creates a new file that only this user may read, as rows and tables' names are private.
pub(super) fn create_private_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.write(true).create_new(true).mode(0o600).open(path)
}

fn file_names(directory: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(directory)? {
        names.extend(entry?.file_name().into_string());
    }
    Ok(names)
}

pub(super) fn sync_directory(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        // Some network file systems cannot sync a directory, and need not.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
        result => result,
    }
}

/// Whether a save could have given a file this name.
fn is_ours(file: &str) -> bool {
    let is_id = |id: &str| id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    file.split_once('-').is_some_and(|(id, _)| is_id(id))
        && (file.ends_with(".safetensors") || file.ends_with(".tmp"))
}

/// Deletes those files of saves that `doomed` picks. What stays by a failure only takes space.
pub(super) fn sweep(directory: &Path, mut doomed: impl FnMut(&str) -> bool) {
    for file in file_names(directory).unwrap_or_default() {
        if is_ours(&file) && doomed(&file) {
            let path = directory.join(file);
            match fs::remove_file(&path) {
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
pub(super) struct Lock {
    file: File,
    directory: PathBuf,
}

impl Lock {
    pub fn take(directory: &Path) -> Result<Self> {
        let path = directory.join(LOCK);
        let mut options = File::options();
        let file = options.create(true).append(true).mode(0o600).open(&path);
        let file = file.map_err(cannot("write", &path))?;
        let is_held = match file.try_lock() {
            Err(TryLockError::WouldBlock) => false,
            // A file system without locks. The commit still checks that every part is there.
            Err(TryLockError::Error(_)) => true,
            // The last holder may have removed this very file.
            Ok(()) => (file.metadata().ok().zip(path.metadata().ok()))
                .is_some_and(|(ours, named)| ours.ino() == named.ino()),
        };
        if !is_held {
            return Err(failure(format!(
                "another job is saving to {directory:?}. Wait for it, or use another name"
            )));
        }
        let directory = directory.to_owned();
        Ok(Self { file, directory })
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        _ = fs::remove_file(self.directory.join(LOCK));
        // Closing is not enough if a forked child has the descriptor too.
        _ = self.file.unlock();
        _ = fs::remove_dir(&self.directory);
    }
}
