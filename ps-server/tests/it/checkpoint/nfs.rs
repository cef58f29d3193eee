//! A directory on NFS, whose client remembers that a name is missing until its directory is opened again.

use std::collections::HashSet;
use std::io::{self, Read};
use std::sync::{Arc, Mutex};

use sparsewire_checkpoint::{Directory, Disk as Files, Draft, FileSystem, ShareWriter};
use sparsewire_protocol::ServerId;

use super::*;

/// Another host's view of the file system.
#[derive(Debug, Default)]
struct Mount {
    missing: Mutex<HashSet<PathBuf>>,
}

impl Mount {
    fn sees(&self, path: &Path) -> bool {
        let mut missing = self.missing.lock().unwrap();
        let first = path.ancestors().filter(|it| !it.exists()).last();
        missing.extend(first.map(Path::to_owned));
        !path.ancestors().any(|it| missing.contains(it))
    }
}

impl Files for Mount {
    fn refresh(&self, directory: &Path) {
        let mut missing = self.missing.lock().unwrap();
        missing.retain(|it| it.parent() != Some(directory));
    }

    fn exists(&self, path: &Path) -> io::Result<bool> {
        Ok(self.sees(path))
    }

    fn resolve(&self, path: &Path) -> io::Result<Option<PathBuf>> {
        Ok(FileSystem.resolve(path)?.filter(|_| self.sees(path)))
    }

    fn open(&self, path: &Path) -> io::Result<(Box<dyn Read>, u64)> {
        match self.sees(path) {
            true => FileSystem.open(path),
            false => Err(io::ErrorKind::NotFound.into()),
        }
    }

    fn create_directory(&self, path: &Path) -> io::Result<()> {
        FileSystem.create_directory(path)
    }

    fn remove_directory(&self, path: &Path) -> io::Result<()> {
        FileSystem.remove_directory(path)
    }

    fn sync_directory(&self, path: &Path) -> io::Result<()> {
        FileSystem.sync_directory(path)
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        self.refresh(path);
        FileSystem.list(path)
    }

    fn write_new(&self, path: &Path, stretches: &[&[u8]]) -> io::Result<()> {
        FileSystem.write_new(path, stretches)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        FileSystem.rename(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        FileSystem.link(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        FileSystem.remove(path)
    }

    fn lock(&self, path: &Path) -> io::Result<Option<Box<dyn Send + Sync>>> {
        FileSystem.lock(path)
    }
}

#[test]
fn a_cached_absence_hides_neither_a_save_that_has_begun_nor_a_new_checkpoint() {
    let (disk, mount) = (Disk::new(), Arc::new(Mount::default()));
    let ours = Directory::create(disk.0.path()).unwrap();
    let theirs = Directory::create_on(mount.clone(), disk.0.path()).unwrap();
    let path = ours.path().join("a");
    assert!(theirs.open("a").is_err());

    let draft = Draft::begin(&ours, "a", 1).unwrap();
    assert!(path.exists() && !mount.sees(&path));
    ShareWriter::join(&theirs, "a", 1, ServerId::all(2).last().unwrap()).unwrap();
    assert!(theirs.open("a").is_err());
    drop(draft);

    disk.cluster("tcp", 1, &[]).client().save("a").unwrap();
    assert!(!mount.sees(&path.join("manifest.json")));
    theirs.open("a").unwrap();
}
