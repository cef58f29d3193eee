//! The one error type, shared by the client and the server and carried by failed replies.

use std::fmt;

use serde::{Deserialize, Serialize};
use sparsewire_store::RowsError;
use sparsewire_transport as transport;

use crate::Rank;
use crate::limits::MAX_AWAITED_RANKS;

/// The result of a Sparsewire call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A wrong shape, setting or name. Nothing was changed.
    InvalidArgument,
    /// A NaN, an infinity or a gradient that would overflow the optimizer, at the key in
    /// [`Error::keys`]. Nothing was changed.
    NotFinite,
    /// The id in [`Error::keys`] is outside a bounded table. Nothing was changed.
    OutOfRange,
    /// The table does not exist, or was dropped.
    NotFound,
    /// The table exists with another definition, or the rank is taken.
    Conflict,
    /// A server is at its memory limit. [`Error::keys`] were refused.
    OutOfMemory,
    /// A server cannot read rows that it has moved to disk, or they are damaged.
    Disk,
    /// One of the [`limits`](crate::limits) was passed.
    LimitExceeded,
    /// Some servers applied a write and others did not. [`Error::keys`] were not acknowledged.
    PartlyApplied,
    /// A deadline passed. For a round or a barrier, [`Error::ranks`] were missing: the first
    /// [`MAX_AWAITED_RANKS`] of them.
    TimedOut,
    /// A server cannot be reached, has died or has shut down.
    Disconnected,
    /// Another server process now answers at the address, without this client's tables. Or a cluster has
    /// lost every copy of a shard.
    ServerRestarted,
    /// The server gave this client up for dead, so writes in flight may or may not be applied.
    OutcomeUnknown,
    /// The workers in [`Error::ranks`] died.
    WorkerDied,
    /// A synchronous table has failed, and stays so until it is loaded or cleared.
    RoundFailed,
    /// The workers in [`Error::ranks`] are at a barrier, and another waits for them in a round.
    Deadlock,
    /// The servers are already in use under another list or order.
    WrongServerList,
    /// A server refused the connection: token, version, job or transport.
    Refused,
    /// A peer sent something that is not the protocol.
    Protocol,
    /// A checkpoint cannot be written or read.
    Checkpoint,
    /// The handle was inherited through `fork`.
    Forked,
    /// The client was closed.
    Closed,
    /// The client's interrupt check ended the wait.
    Interrupted,
    /// A cluster's shard has another primary, and nothing was changed. The client tries again by itself, so
    /// no call fails with this.
    Moved,
    /// Anything else, such as an operating-system error or a kind from a newer server.
    #[serde(other)]
    Other,
}

/// A failure: its kind, a message that says what failed and with whom, and the keys or ranks
/// concerned.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Error(Box<Details>);

#[derive(Clone, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    keys: Vec<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ranks: Vec<u32>,
}

impl Error {
    /// An error with no keys or ranks.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let (keys, ranks) = Default::default();
        Self(Box::new(Details {
            kind,
            message: message.into(),
            keys,
            ranks,
        }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The keys concerned; see [`ErrorKind`].
    pub fn keys(&self) -> &[u64] {
        &self.0.keys
    }

    /// The ranks concerned; see [`ErrorKind`].
    pub fn ranks(&self) -> &[u32] {
        &self.0.ranks
    }

    /// An [`InvalidArgument`](ErrorKind::InvalidArgument).
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// The answer to a write from a client that may only read.
    pub fn read_only() -> Self {
        Self::new(
            ErrorKind::Refused,
            "this client has the read token, and may only read",
        )
    }

    /// A [`Protocol`](ErrorKind::Protocol) error.
    pub fn protocol(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Protocol, message)
    }

    /// There are `got` of `what`, which is more than `limit`.
    pub fn limit(what: &str, got: impl fmt::Display, limit: impl fmt::Display) -> Self {
        Self::new(
            ErrorKind::LimitExceeded,
            format!("too many {what}: {got}, and the limit is {limit}"),
        )
    }

    /// A request, or its rows, could not fit the server even if it were empty.
    pub fn beyond_memory(bytes: usize, limit: usize) -> Self {
        let message = format!(
            "a request for {bytes} bytes is more than its memory limit allows, which is {limit}. Raise --memory-limit, add servers or send fewer keys at once"
        );
        Self::new(ErrorKind::OutOfMemory, message)
    }

    /// `rank` waits in a round of `table` for `ranks`, and they for it at a barrier.
    pub fn deadlock(table: &str, rank: Rank, ranks: &[Rank]) -> Self {
        let message = format!(
            "deadlock: rank {rank} waits in a round of table {table:?} for {0}, and the barrier of {0} waits for rank {rank}. A worker that runs out of batches before the others must call finish_rounds() before barrier()",
            Ranks(ranks)
        );
        Self::new(ErrorKind::Deadlock, message).with_ranks(ranks)
    }

    /// Names the keys concerned.
    pub fn with_keys(mut self, keys: Vec<u64>) -> Self {
        self.0.keys = keys;
        self
    }

    /// Names the ranks concerned.
    pub fn with_ranks(mut self, ranks: &[Rank]) -> Self {
        self.0.ranks = ranks.iter().map(|rank| rank.0).collect();
        self
    }

    /// Changes the kind.
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// A wait for `ranks`, of which a server has named the first, has taken `timeout`.
    pub fn late(what: &str, ranks: &[Rank], timeout: std::time::Duration) -> Self {
        let who = match ranks.len() {
            0 => "another client".to_owned(),
            MAX_AWAITED_RANKS => format!("at least {}", Ranks(ranks)),
            _ => Ranks(ranks).to_string(),
        };
        let message = format!("{what} timed out after {timeout:?}, waiting for {who}");
        Self::new(ErrorKind::TimedOut, message).with_ranks(ranks)
    }

    /// Puts `context` and a colon before the message.
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<transport::Error> for Error {
    fn from(error: transport::Error) -> Self {
        use transport::ErrorKind as From;
        let kind = match error.kind() {
            From::Closed | From::PeerDied | From::Unreachable => ErrorKind::Disconnected,
            From::TimedOut => ErrorKind::TimedOut,
            From::Refused => ErrorKind::Refused,
            From::Protocol => ErrorKind::Protocol,
            From::TooLarge => ErrorKind::LimitExceeded,
            From::Forked => ErrorKind::Forked,
            From::Config => ErrorKind::InvalidArgument,
            _ => ErrorKind::Other,
        };
        Self::new(kind, error.to_string())
    }
}

impl From<sparsewire_store::optim::InvalidSetting> for Error {
    fn from(error: sparsewire_store::optim::InvalidSetting) -> Self {
        Self::invalid(error.to_string())
    }
}

impl From<std::collections::TryReserveError> for Error {
    fn from(_: std::collections::TryReserveError) -> Self {
        let message = "the system refuses the memory to work on the request. Check the server's `ulimit -v` and free memory";
        Self::new(ErrorKind::OutOfMemory, message)
    }
}

impl From<sparsewire_store::OutOfMemory> for Error {
    fn from(error: sparsewire_store::OutOfMemory) -> Self {
        let cause = match error.errno.map(std::io::Error::from_raw_os_error) {
            Some(refusal) => format!(
                "the system refuses shared memory: {refusal}. Check the server's `ulimit -n`, `ulimit -f` and free memory"
            ),
            None => format!(
                "the memory limit is {} bytes. Raise --memory-limit, add servers or shrink a table. With --spill-dir, a sparse table's rows go to disk",
                error.limit_bytes
            ),
        };
        let message = format!("{} more bytes are needed, and {cause}", error.needed_bytes);
        Self::new(ErrorKind::OutOfMemory, message)
    }
}

impl From<RowsError> for Error {
    fn from(error: RowsError) -> Self {
        match error {
            RowsError::OutOfMemory(error) => error.into(),
            RowsError::DiskFull(error, cause) => {
                let message = format!(
                    "the memory limit of {} bytes is reached, and no row can go to disk: {cause}",
                    error.limit_bytes
                );
                Self::new(ErrorKind::OutOfMemory, message)
            }
            RowsError::Disk(message) => Self::new(ErrorKind::Disk, message),
        }
    }
}

/// Shows ranks as "rank 3" or "ranks 1, 3", cut short when there are many.
pub struct Ranks<'a>(pub &'a [Rank]);

impl fmt::Display for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 32;
        f.write_str(if self.0.len() == 1 { "rank" } else { "ranks" })?;
        for (i, rank) in self.0.iter().take(SHOWN).enumerate() {
            write!(f, "{} {rank}", if i == 0 { "" } else { "," })?;
        }
        match self.0.len().saturating_sub(SHOWN) {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}
