//! The disk that all servers share. It fails, and at a power loss it forgets what was not synced.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::{self, Cursor, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sparsewire_checkpoint::Disk;

use crate::world::Shared;

#[derive(Clone, PartialEq)]
enum Node {
    Directory,
    File(Arc<[u8]>),
}

#[derive(Default)]
pub(crate) struct Files {
    names: BTreeMap<PathBuf, Node>,
    /// Each name as it was when its directory was last synced.
    synced: BTreeMap<PathBuf, Node>,
    locked: BTreeSet<PathBuf>,
}

pub(crate) const ROOT: &str = "/checkpoints";

impl Files {
    /// Each name that has changed since its directory was synced may or may not change back.
    pub fn lose_power(&mut self, rng: &mut fastrand::Rng) {
        let paths = BTreeSet::from_iter(self.names.keys().chain(self.synced.keys()).cloned());
        // A directory sorts before what is in it.
        for path in paths {
            let node = if rng.bool() {
                &self.names
            } else {
                &self.synced
            }
            .get(&path)
            .cloned();
            match node.filter(|_| self.check_parent(&path).is_ok()) {
                Some(node) => self.names.insert(path, node),
                None => self.names.remove(&path),
            };
        }
        self.synced = self.names.clone();
    }

    fn exists(&self, path: &Path) -> bool {
        path == Path::new(ROOT) || self.names.contains_key(path)
    }

    fn check(&self, path: &Path) -> io::Result<()> {
        if self.exists(path) {
            Ok(())
        } else {
            Err(ErrorKind::NotFound.into())
        }
    }

    fn check_parent(&self, path: &Path) -> io::Result<()> {
        self.check(path.parent().unwrap_or(path))
    }

    fn children<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a Node)> {
        self.names
            .iter()
            .filter(move |(child, _)| child.parent() == Some(path))
    }
}

/// One server's access to the disk, which ends when it crashes.
pub(crate) struct Mount {
    pub world: Shared,
    pub server: usize,
    pub life: u64,
}

impl fmt::Debug for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mount({})", self.server)
    }
}

impl Mount {
    fn operate<T>(
        &self,
        what: &str,
        path: &Path,
        operation: impl FnOnce(&mut Files) -> io::Result<T>,
    ) -> io::Result<T> {
        let (world, failure) = (&mut *self.world.lock(), || {
            io::Error::other("input/output error")
        });
        let state = &world.servers[self.server];
        if !state.is_up || state.life != self.life {
            return Err(failure());
        }
        world.trace(format_args!(
            "server {} disk: {what} {}",
            self.server,
            path.display()
        ));
        // A server starts whatever the weather.
        let may_fail = path != Path::new(ROOT) || what == "sync";
        // These are where a checkpoint can be lost.
        let one_in = match what {
            "rename" | "remove" => 4,
            "sync" => 16,
            _ => 200,
        };
        let is_before = world.rng.bool();
        if may_fail && is_before && world.roll_for_disk(self.server, one_in) {
            return Err(failure());
        }
        let result = operation(&mut world.files);
        if may_fail && !is_before && world.roll_for_disk(self.server, one_in) {
            Err(failure())
        } else {
            result
        }
    }
}

struct Lock(Shared, PathBuf);

impl Drop for Lock {
    fn drop(&mut self) {
        self.0.lock().files.locked.remove(&self.1);
    }
}

impl Disk for Mount {
    fn create_directory(&self, path: &Path) -> io::Result<()> {
        self.operate("create", path, |files| {
            if !files.exists(path) {
                files.check_parent(path)?;
                files.names.insert(path.to_owned(), Node::Directory);
            }
            Ok(())
        })
    }

    fn remove_directory(&self, path: &Path) -> io::Result<()> {
        self.operate("remove", path, |files| {
            if files.children(path).next().is_some()
                || files.locked.iter().any(|lock| lock.starts_with(path))
            {
                return Err(ErrorKind::DirectoryNotEmpty.into());
            }
            files
                .names
                .remove(path)
                .map(drop)
                .ok_or(ErrorKind::NotFound.into())
        })
    }

    fn sync_directory(&self, path: &Path) -> io::Result<()> {
        self.operate("sync", path, |files| {
            files.check(path)?;
            let children = Vec::from_iter(
                files
                    .children(path)
                    .map(|(path, node)| (path.clone(), node.clone())),
            );
            files.synced.retain(|child, _| child.parent() != Some(path));
            files.synced.extend(children);
            Ok(())
        })
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        self.operate("list", path, |files| {
            files.check(path)?;
            Ok(files
                .children(path)
                .filter_map(|(child, _)| Some(child.file_name()?.to_str()?.to_owned()))
                .collect())
        })
    }

    fn resolve(&self, path: &Path) -> io::Result<Option<PathBuf>> {
        self.operate("resolve", path, |files| {
            Ok(files.exists(path).then(|| path.to_owned()))
        })
    }

    fn exists(&self, path: &Path) -> io::Result<bool> {
        self.operate("look for", path, |files| Ok(files.exists(path)))
    }

    fn write_new(&self, path: &Path, stretches: &[&[u8]]) -> io::Result<()> {
        let bytes = stretches.concat();
        // A failure between the two steps leaves half a file.
        self.operate("create", path, |files| {
            files.check_parent(path)?;
            if files.exists(path) {
                return Err(ErrorKind::AlreadyExists.into());
            }
            files
                .names
                .insert(path.to_owned(), Node::File(bytes[..bytes.len() / 2].into()));
            Ok(())
        })?;
        self.operate("write", path, |files| {
            files
                .names
                .insert(path.to_owned(), Node::File(bytes.into()));
            Ok(())
        })
    }

    fn open(&self, path: &Path) -> io::Result<(Box<dyn Read>, u64)> {
        self.operate("open", path, |files| match files.names.get(path) {
            Some(Node::File(bytes)) => Ok((
                Box::new(Cursor::new(bytes.clone())) as _,
                bytes.len() as u64,
            )),
            _ => Err(ErrorKind::NotFound.into()),
        })
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.operate("rename", from, |files| {
            let node = files.names.remove(from).ok_or(ErrorKind::NotFound)?;
            files.names.insert(to.to_owned(), node);
            Ok(())
        })
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.operate("link", to, |files| {
            files.check_parent(to)?;
            let node = files.names.get(from).ok_or(ErrorKind::NotFound)?.clone();
            files.names.insert(to.to_owned(), node);
            Ok(())
        })
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.operate("remove", path, |files| {
            files
                .names
                .remove(path)
                .map(drop)
                .ok_or(ErrorKind::NotFound.into())
        })
    }

    fn lock(&self, path: &Path) -> io::Result<Option<Box<dyn Send + Sync>>> {
        self.operate("lock", path, |files| files.check_parent(path))?;
        let is_free = self.world.lock().files.locked.insert(path.to_owned());
        Ok(is_free.then(|| Box::new(Lock(self.world.clone(), path.to_owned())) as _))
    }
}
