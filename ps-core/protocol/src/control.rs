//! The rare messages, which are JSON.

use serde::{Deserialize, Serialize};

use crate::{
    Change, ChangeId, ClientId, ClusterMap, Decision, Error, Place, Rank, Round, SaveStep, TableId,
    TableSpec,
};

/// The protocol's version, checked by [`Control::Hello`].
pub const VERSION: u32 = 2;

/// A request without rows. Unless a variant names its reply, the reply's body means nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
#[allow(missing_docs, reason = "docs/protocol.md describes the fields")]
pub enum Control {
    /// Opens every connection; replies [`Welcome`]. With `resume`, the incarnation that the client
    /// knows, it takes over the client's session. In a cluster, `shard` says which one the connection is
    /// for, and one without is told of each new map.
    Hello {
        version: u32,
        client: ClientId,
        job: Option<String>,
        resume: Option<u64>,
        shard: Option<Place>,
    },
    /// Fixes the server's place and claims a rank; replies [`Joined`].
    Join {
        place: Place,
        rank: Option<Rank>,
        workers: Option<u32>,
        /// For server 0, a name for the new run that this worker may start. For the others, what
        /// server 0 answered.
        run: Option<u64>,
        /// A follower only reads, and its list fixes no place.
        #[serde(default)]
        follows: bool,
    },
    /// The clean leave. With `withdraw`, it is as if the worker had never joined.
    Goodbye {
        withdraw: bool,
    },
    /// Takes the lock for the change `id`, or replies [`Busy`](crate::Busy). The change is given up
    /// if the client leaves, dies, or says nothing of it for `lease_ms`.
    Lock {
        id: ChangeId,
        lease_ms: u64,
    },
    /// Shows that the client is still at it.
    Renew {
        id: ChangeId,
    },
    /// Does all of the change that can fail, and holds its tables. Replies
    /// [`Held`](crate::Held).
    Prepare {
        id: ChangeId,
        change: Change,
    },
    /// Takes a save's next step; replies [`Saved`](crate::Saved).
    Save {
        id: ChangeId,
        step: SaveStep,
    },
    /// Makes the change, and frees the lock. Any client may send it, any number of times.
    Commit {
        id: ChangeId,
        decision: Decision,
    },
    /// Gives the change up. Unless it is known to `abort`, a server that has prepared it waits to be
    /// told the outcome.
    Release {
        id: ChangeId,
        abort: bool,
    },
    /// To the first server: replies the change's [`Decision`], or null and aborts it.
    Outcome {
        id: ChangeId,
    },
    /// Replies [`Opened`], or null if there is no such table and it is `optional`. With `spec`,
    /// it refuses a table of another definition.
    Open {
        name: String,
        #[serde(default)]
        optional: bool,
        spec: Option<TableSpec>,
    },
    /// Replies [`Opened`].
    Describe {
        table: TableId,
    },
    /// Replies a list of [`TableSpec`].
    List,
    /// Replies a [`Listing`](crate::Listing), with or without its tables.
    Catalog {
        tables: bool,
    },
    /// Replies a list of [`CheckpointInfo`](crate::CheckpointInfo).
    Checkpoints,
    /// Replies a [`Delta`](crate::Delta): the keys that have changed since this client last asked. `turn` is one
    /// more than it was then. With the same, the reply is repeated, and with any other all keys are listed again.
    Changes {
        table: TableId,
        turn: u64,
    },
    /// Replies [`Mapping`], after passing the descriptors of the segments from `from` on.
    Map {
        table: TableId,
        from: usize,
    },
    /// Replies the number of rows dropped.
    Shrink {
        table: TableId,
        idle_steps: Option<u32>,
        min_pushes: Option<u32>,
    },
    /// Replies in binary: the next cursor, whether there is more, a count, the length of a row's
    /// state, keys, rows, and their state if it was asked for.
    Scan {
        table: TableId,
        cursor: u64,
        #[serde(default)]
        state: bool,
    },
    /// Sets the optimizer's step count.
    SetUpdates {
        table: TableId,
        updates: u64,
    },
    /// Replies [`Clock`].
    AdvanceStep {
        by: u64,
    },
    /// Replies whether this client is the one to initialise the tensor. Waits while another is.
    ClaimInit {
        table: TableId,
    },
    /// Ends a claim: the tensor is initialised if `done`, and else free for another claim.
    EndInit {
        table: TableId,
        done: bool,
    },
    /// Waits until every worker has arrived at this generation.
    Barrier {
        generation: u64,
    },
    /// The worker no longer waits at the barrier. Its arrival stands.
    StopWaiting,
    /// The worker is blocked in a round of the table that lacks `ranks`, which wait at the barrier.
    /// Their waits fail.
    Deadlock {
        table: TableId,
        ranks: Vec<Rank>,
    },
    FinishRounds,
    /// Replies how many of this worker's pushes to the table are staged and not yet applied.
    Unapplied {
        table: TableId,
    },
    /// Fails a synchronous table, because another server refused a part of its round.
    FailRound {
        table: TableId,
        cause: Error,
    },
    /// Replies [`ServerStats`](crate::ServerStats).
    Stats {
        table: Option<TableId>,
    },
    /// Calls the server's command handler, and replies its text.
    Command {
        head: i32,
        body: String,
    },
    /// To a cluster's server: it is to hold nothing. Replies how many copies it still has.
    Drain,
    /// To a cluster's server: the one at `address` is gone for good. Replies whether the map says so yet.
    Forget {
        address: String,
    },
    /// To a cluster's server: compares the copies of the shards that it leads, unless it has for this `id`.
    /// Replies a list of [`Comparison`](crate::Comparison).
    Verify {
        id: u64,
    },
}

impl Control {
    /// Whether it must not be executed again when a resuming client repeats it.
    pub fn is_once_only(&self) -> bool {
        use Control::*;
        !matches!(
            self,
            Open { .. }
                | Describe { .. }
                | List
                | Catalog { .. }
                | Changes { .. }
                | Map { .. }
                | Scan { .. }
                | ClaimInit { .. }
                | Barrier { .. }
                | Unapplied { .. }
                | Stats { .. }
        )
    }

    /// Whether a client that may only read can ask for it.
    pub fn is_read_only(&self) -> bool {
        use Control::*;
        matches!(
            self,
            Hello { .. }
                | Join {
                    rank: None,
                    workers: None,
                    ..
                }
                | Goodbye { .. }
                | Open { .. }
                | Describe { .. }
                | List
                | Catalog { .. }
                | Checkpoints
                | Changes { .. }
                | Map { .. }
                | Scan { .. }
                | AdvanceStep { by: 0 }
                | Unapplied { .. }
                | Stats { .. }
        )
    }

    /// Whether it is long work, which a shard's new primary does again if the old one had not finished.
    pub fn is_long(&self) -> bool {
        use Control::*;
        matches!(
            self,
            Prepare { .. }
                | Save { .. }
                | Checkpoints
                | Commit { .. }
                | Shrink { .. }
                | Command { .. }
        )
    }
}

/// The reply to [`Control::Hello`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Welcome {
    /// A random number that tells this server process from any other.
    pub incarnation: u64,
    /// Its place, once a client has fixed it.
    pub place: Option<Place>,
    /// The largest request that its memory allows.
    pub max_request_bytes: usize,
    /// After how long it gives up a connection that the network has dropped.
    pub timeout_ms: u64,
    /// Whether it is a cluster's server, and the hello named no shard. [`Waiting::Map`] then follows.
    pub is_member: bool,
}

/// The reply to [`Control::Join`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Joined {
    /// The number of workers in the job.
    pub workers: Option<u32>,
    /// The generation of the next barrier.
    pub barrier: u64,
    /// The name of the current run, unless it is the first.
    pub run: Option<u64>,
    /// Whether this client's writes will be refused.
    pub is_read_only: bool,
}

/// The reply to [`Control::Open`] and [`Control::Describe`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Opened {
    /// The table's id.
    pub table: TableId,
    /// Its definition, with the optimizer that it has now.
    pub spec: TableSpec,
    /// Whether it has been written to.
    pub used: bool,
    /// The largest gradient that its optimizer takes.
    pub max_gradient: f32,
    /// Whether its rule counts steps or moves untouched rows, so that a push must visit every server.
    pub needs_every_push: bool,
    /// Whether it is a follower's copy, whose definition may differ from that of the table that is trained.
    pub is_copy: bool,
    /// For a synchronous table, the first round that has not closed.
    pub round: Option<Round>,
}

/// The reply to [`Control::Map`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mapping {
    /// Where the table is in the pool.
    pub offset: u64,
    /// The generation that it must have there.
    pub generation: u64,
    /// The seed of its initialiser there, which a load may have changed.
    pub seed: u64,
    /// The server's count of loads.
    pub loads: u32,
    /// The offset and length of each segment whose descriptor was passed.
    pub segments: Vec<(u64, u64)>,
    /// In a cluster, what says for how long the rows may be read.
    pub lease: Option<Lease>,
}

/// Where a shard's primary shows when its lease ends: in the mark of a table without other use. Times are
/// microseconds on that server's clock.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Lease {
    /// Where that table is in the pool.
    pub offset: u64,
    /// The generation that it must have there, which no other copy's has.
    pub generation: u64,
    /// The time, at some moment since the request came.
    pub now_us: u64,
}

/// The reply to [`Control::AdvanceStep`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Clock {
    /// The global step.
    pub step: u64,
    /// The schedule's multiplier at that step.
    pub rate: f64,
}

/// Why a request is parked. The server repeats it, so that silence still means trouble.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "on", rename_all = "snake_case")]
pub enum Waiting {
    /// Other workers.
    Workers {
        /// A round, a barrier or an initialisation.
        what: String,
        /// Who is missing, up to [`MAX_AWAITED_RANKS`](crate::limits::MAX_AWAITED_RANKS).
        ranks: Vec<Rank>,
    },
    /// Workers that a round lacks, and that themselves wait at a barrier for this one.
    Barrier {
        /// The table's id.
        table: TableId,
        /// The table's name.
        name: String,
        /// Who is at the barrier.
        ranks: Vec<Rank>,
    },
    /// A change that holds the table, which suspends the deadline.
    Change,
    /// Not a request, but the server itself: it has prepared a change whose client is lost.
    Outcome {
        /// The change.
        id: ChangeId,
    },
    /// Not a request, but a cluster's server: it is alive, and may have a new map.
    Map {
        /// The map, unless this connection has had it.
        map: Option<Box<ClusterMap>>,
    },
    /// The request's own work.
    Work {
        /// Units done. The request times out only if this stands still.
        done: u64,
        /// Units in all, or 0 if that is unknown.
        total: u64,
    },
}
