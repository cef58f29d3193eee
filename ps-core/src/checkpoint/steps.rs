//! What a client tells the servers to save or load. Every server finishes a step before any gets
//! the next.
//!
//! ```text
//! save: Begin  Hold  Reach  Write  Commit (first server)  End
//! load: Begin  Stage  (the change `Load`)                 End
//! ```

use serde::{Deserialize, Serialize};

use crate::wire::HeldTable;

/// The name of the [`Service`](crate::engine::Service).
pub const SERVICE: &str = "checkpoint";

/// One step of one save or load.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// A random number that the client chose for the whole operation.
    pub operation: u64,
    /// What to do.
    pub step: Step,
}

/// What an operation is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// A save.
    Save,
    /// The save that servers which were told to exit are waiting for.
    LastSave,
    /// A load.
    Load,
}

/// Unless a variant names its reply, the reply means nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "do", rename_all = "snake_case")]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Step {
    /// Waits for earlier operations to end. The first server gets it before the others, and so
    /// decides the order. The operation ends by itself if `client` leaves or dies, or sends nothing
    /// for `lease_ms`. `tables` selects; `None` means all.
    Begin {
        purpose: Purpose,
        name: String,
        tables: Option<Vec<String>>,
        client: u64,
        lease_ms: u64,
    },
    /// Shows that the client is still there.
    Renew,
    /// Reads and verifies the server's share beside the live tables; replies [`Staged`]. With
    /// `keep_modes`, those keep their mode and their way of reducing.
    Stage {
        #[serde(default)]
        keep_modes: bool,
    },
    /// Pauses synchronous tables; replies [`Held`].
    Hold,
    /// Lets the tables of these ids run up to these rounds, and waits until they have.
    Reach { rounds: Vec<(u32, u64)> },
    /// Writes the tables of these ids, as of this global step; replies the bytes of rows.
    Write { tables: Vec<u32>, step: u64 },
    /// Writes the manifest.
    Commit,
    /// Lets go of everything. With `discard`, no commit was asked for, so written files can go.
    End { discard: bool },
}

/// The reply to [`Step::Stage`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Staged {
    /// The id of the save that was read.
    pub id: String,
    /// The bytes that were read.
    pub bytes: u64,
}

/// The reply to [`Step::Hold`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Held {
    /// The global step.
    pub step: u64,
    /// Those of the selected tables that the server has.
    pub tables: Vec<HeldTable>,
}
