//! Checkpoints on disk: a directory with a JSON manifest and safetensors parts.
//!
//! `docs/checkpoints.md` describes the format. Every file is treated as untrusted input. Reading
//! and writing go in steps, through a [`Disk`] that the caller supplies.

mod directory;
mod disk;
mod export;
mod loader;
mod manifest;
mod part;
mod reader;
mod saved;
mod writer;

use std::fmt::Display;
use std::path::Path;

pub use self::directory::Directory;
pub use self::disk::{Disk, FileSystem};
pub use self::loader::Loader;
pub use self::manifest::{Manifest, PartEntry, TableEntry};
pub use self::reader::{Checkpoint, fuzz};
pub use self::saved::{SavedCheckpoint, SavedTable, open_checkpoint};
pub use self::writer::{Draft, Moment, RowWriter, ShareWriter};
use sparsewire_protocol::{Error, ErrorKind, Result};

/// Told of each stretch of work, in bytes. An error from it ends the work.
pub type Tick<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

/// The one file of a checkpoint whose name is fixed.
pub const MANIFEST: &str = "manifest.json";

/// Which of a table's two sets of rows is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum RowSet {
    /// The table proper.
    Rows,
    /// The keys that await admission.
    Candidates,
}

impl RowSet {
    /// Both. In this order, a pass finds a key that is admitted meanwhile in both sets rather than neither.
    pub const ALL: [Self; 2] = [Self::Candidates, Self::Rows];
}

/// An error of the kind [`Checkpoint`](ErrorKind::Checkpoint).
pub fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Checkpoint, message)
}

/// For `map_err`: "cannot VERB PATH: CAUSE".
fn cannot<'a, E: Display>(verb: &'a str, path: &'a Path) -> impl Fn(E) -> Error + 'a {
    move |cause| failure(format!("cannot {verb} {path:?}: {cause}"))
}
