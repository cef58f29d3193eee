//! The file operations that checkpoints need, and the file system that has them.

use std::fmt::Debug;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// Where checkpoints are kept. Any call may block, and any may fail.
pub trait Disk: Debug + Send + Sync {
    /// Creates a directory and its missing parents, which only this user may enter.
    fn create_directory(&self, path: &Path) -> io::Result<()>;
    /// Removes a directory if it is empty.
    fn remove_directory(&self, path: &Path) -> io::Result<()>;
    /// Returns once the names in a directory would outlast a crash.
    fn sync_directory(&self, path: &Path) -> io::Result<()>;
    /// The names in a directory.
    fn list(&self, path: &Path) -> io::Result<Vec<String>>;
    /// The absolute path without links, or `None` if nothing has that name. A link that leads
    /// nowhere is an error.
    fn resolve(&self, path: &Path) -> io::Result<Option<PathBuf>>;
    /// Forgets what it has cached of a directory's names, so that other hosts' changes show.
    fn refresh(&self, _path: &Path) {}
    /// Whether a file exists.
    fn exists(&self, path: &Path) -> io::Result<bool>;
    /// Creates a private file of these bytes, and returns once they would outlast a crash.
    fn write_new(&self, path: &Path, stretches: &[&[u8]]) -> io::Result<()>;
    /// Opens a regular file, and gives its length.
    fn open(&self, path: &Path) -> io::Result<(Box<dyn Read>, u64)>;
    /// Renames a file, in place of any of the new name.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Gives a file another name as well.
    fn link(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Locks a file that exists until the result is dropped, or gives `None` if another has it.
    fn lock(&self, path: &Path) -> io::Result<Option<Box<dyn Send + Sync>>>;
}

/// Opens a regular file, and gives its length.
pub(crate) fn open_file(path: &Path) -> io::Result<(File, u64)> {
    // Opening a pipe would otherwise wait for ever.
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    match file.metadata()? {
        metadata if metadata.is_file() => Ok((file, metadata.len())),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// The operating system's files.
#[derive(Clone, Copy, Debug)]
pub struct FileSystem;

/// Creates a new file that only this user may read, as rows and tables' names are private.
pub(crate) fn create_private_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.write(true).create_new(true).mode(0o600).open(path)
}

impl Disk for FileSystem {
    fn create_directory(&self, path: &Path) -> io::Result<()> {
        let mut builder = fs::DirBuilder::new();
        builder.recursive(true).mode(0o700).create(path)
    }

    fn remove_directory(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }

    fn sync_directory(&self, path: &Path) -> io::Result<()> {
        match File::open(path)?.sync_all() {
            // Some network file systems cannot sync a directory, and need not.
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
            result => result,
        }
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(path)? {
            names.extend(entry?.file_name().into_string());
        }
        Ok(names)
    }

    fn resolve(&self, path: &Path) -> io::Result<Option<PathBuf>> {
        match path.canonicalize() {
            Err(_) if !path.is_symlink() => Ok(None),
            resolved => resolved.map(Some),
        }
    }

    fn refresh(&self, path: &Path) {
        // NFS checks a directory with its server when it is opened. Lookups alone trust the cache for up to a minute.
        _ = fs::read_dir(path);
    }

    fn exists(&self, path: &Path) -> io::Result<bool> {
        path.try_exists()
    }

    fn write_new(&self, path: &Path, stretches: &[&[u8]]) -> io::Result<()> {
        let mut file = create_private_file(path)?;
        stretches
            .iter()
            .try_for_each(|bytes| file.write_all(bytes))?;
        file.sync_all()
    }

    fn open(&self, path: &Path) -> io::Result<(Box<dyn Read>, u64)> {
        open_file(path).map(|(file, len)| (Box::new(file) as _, len))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::hard_link(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn lock(&self, path: &Path) -> io::Result<Option<Box<dyn Send + Sync>>> {
        // NFS gives an exclusive lock only on a file that is open for writing.
        let file = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path)?;
        let is_held = match file.try_lock() {
            Err(TryLockError::WouldBlock) => false,
            // A file system without locks. The commit still checks that every part is there.
            Err(TryLockError::Error(_)) => true,
            // The last holder may have removed this very file.
            Ok(()) => {
                path.parent().inspect(|parent| self.refresh(parent));
                (file.metadata().ok().zip(path.metadata().ok()))
                    .is_some_and(|(ours, named)| ours.ino() == named.ino())
            }
        };
        Ok(is_held.then(|| Box::new(LockFile(file, path.to_owned())) as _))
    }
}

struct LockFile(File, PathBuf);

impl Drop for LockFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.1);
        // Closing is not enough if a forked child has the descriptor too.
        _ = self.0.unlock();
    }
}
