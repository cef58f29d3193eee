//! Following a directory of checkpoints.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use sparsewire::{CheckpointInfo, Error, ErrorKind, Result};
use sparsewire_checkpoint::{Directory, MANIFEST};
use sparsewire_engine::Mirror;

use super::Feed;

const PERIOD: Duration = Duration::from_millis(500);
/// How long a checkpoint that has failed to load is left alone. Each attempt may read all of it.
const REST: Duration = Duration::from_secs(30);

/// Tells a manifest's file from its replacement.
type Stamp = (u64, i64, i64);

struct Known {
    stamp: Stamp,
    info: Option<CheckpointInfo>,
    failure: Option<(Instant, Error)>,
}

pub(super) struct FromDirectory {
    directory: Directory,
    mirror: Mirror,
    stop: Arc<AtomicBool>,
    known: HashMap<String, Known>,
    /// The checkpoint that clients see.
    served: Option<CheckpointInfo>,
    as_of: Option<Instant>,
}

impl FromDirectory {
    pub fn new(path: &Path, mirror: Mirror, stop: &Arc<AtomicBool>) -> Result<Self> {
        Ok(Self {
            directory: Directory::find(path)?,
            mirror,
            stop: stop.clone(),
            known: HashMap::new(),
            served: None,
            as_of: None,
        })
    }

    /// Reads the manifests that are new.
    fn look(&mut self) -> Result<()> {
        let (names, mut before) = (self.directory.names()?, std::mem::take(&mut self.known));
        for name in names {
            let Ok(file) = self.directory.path().join(&name).join(MANIFEST).metadata() else {
                continue;
            };
            let stamp = (file.ino(), file.ctime(), file.ctime_nsec());
            let is_current = |it: &Known| it.stamp == stamp && it.info.is_some();
            let known = before.remove(&name).filter(is_current).unwrap_or_else(|| {
                let opened = self.directory.open(&name);
                Known {
                    stamp,
                    info: opened.as_ref().ok().map(|it| it.manifest().describe(&name)),
                    failure: opened.err().map(|error| (Instant::now(), error)),
                }
            });
            self.known.insert(name, known);
        }
        Ok(())
    }

    fn load(&mut self, name: &str) -> Result<()> {
        let checkpoint = self.directory.open(name)?;
        let mut tick = |_| match self.stop.load(SeqCst) {
            true => Err(Error::new(ErrorKind::Interrupted, "the server is stopping")),
            false => Ok(()),
        };
        self.mirror.load(&checkpoint, name, &mut tick)?;
        self.served = Some(checkpoint.manifest().describe(name));
        Ok(())
    }
}

impl Feed for FromDirectory {
    /// Serves the newest checkpoint that loads.
    fn step(&mut self) -> Result<(Duration, Option<Error>)> {
        let start = Instant::now();
        self.look()?;
        let infos = self.known.values().filter_map(|it| it.info.clone());
        let mut infos = Vec::from_iter(infos);
        infos.sort_by(|a, b| (b.saved_at_ms, &b.name).cmp(&(a.saved_at_ms, &a.name)));
        // A manifest that cannot be read might be the newest.
        let unread = self.known.iter().filter(|(_, it)| it.info.is_none());
        let unread = unread.min_by_key(|(name, _)| *name);
        let mut obstacle = unread.and_then(|(_, it)| Some(it.failure.as_ref()?.1.clone()));
        for CheckpointInfo {
            name,
            id,
            saved_at_ms,
            ..
        } in infos
        {
            // It goes back in time only if the newer ones were deleted, and not for one that fails.
            let is_better = |it: &CheckpointInfo| {
                it.id == id || (obstacle.is_some() && it.saved_at_ms >= saved_at_ms)
            };
            if self.served.as_ref().is_some_and(is_better) {
                break;
            }
            let failure = match self.known[&name].failure.clone() {
                Some((at, error)) if at.elapsed() < REST => (at, error),
                _ => match self.load(&name) {
                    Ok(()) => break,
                    Err(error) => (Instant::now(), error),
                },
            };
            let error = failure
                .1
                .clone()
                .context(format_args!("checkpoint {name:?}"));
            obstacle.get_or_insert(error);
            (self.known.entry(name)).and_modify(|it| it.failure = Some(failure));
        }
        if self.served.is_some() && (obstacle.is_none() || self.as_of.is_none()) {
            self.as_of = Some(start);
        }
        Ok((PERIOD, obstacle))
    }

    fn as_of(&self) -> Option<Instant> {
        self.as_of
    }
}
