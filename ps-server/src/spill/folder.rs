//! A server's own folder in the spill directory. It is locked while the server lives, so the next one to start
//! can tell those that killed servers have left.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use sparsewire_transport::fork::CloseOnFork;
use tempfile::TempDir;

const PREFIX: &str = "sparsewire-spill-";

/// Dropping it removes the folder.
pub(super) struct Folder {
    own: TempDir,
    _lock: CloseOnFork<File>,
}

impl Folder {
    pub fn create(directory: &Path) -> io::Result<Self> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory)?;
        let directory = directory.canonicalize()?;
        // Until a new folder is locked, it looks like a dead server's.
        let starting = CloseOnFork::create(|| File::open(&directory))?;
        starting.lock()?;
        for entry in fs::read_dir(&directory)? {
            let entry = entry?;
            if entry
                .file_name()
                .as_encoded_bytes()
                .starts_with(PREFIX.as_bytes())
                && entry.file_type()?.is_dir()
                && File::open(entry.path()).is_ok_and(|it| it.try_lock().is_ok())
                && let Err(error) = fs::remove_dir_all(entry.path())
            {
                tracing::warn!("cannot remove {:?}: {error}", entry.path());
            }
        }
        let own = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(&directory)?;
        let lock = CloseOnFork::create(|| File::open(own.path()))?;
        lock.lock()?;
        Ok(Self { own, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        self.own.path()
    }
}
