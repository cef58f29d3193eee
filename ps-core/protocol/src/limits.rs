//! Fixed limits. Passing one gives [`ErrorKind::LimitExceeded`](crate::ErrorKind::LimitExceeded).

/// Bytes in one request, and so in one push's share for one server. A server with less memory than
/// this takes requests up to its memory limit, or 64 MiB if that is more.
pub const MAX_FRAME_BYTES: usize = 1 << 30;
/// Bytes of rows in one reply. A client cuts a larger pull into several requests.
pub const MAX_REPLY_BYTES: usize = 2 << 20;
/// Bytes in a request that carries no rows, such as a table definition or a command.
pub const MAX_CONTROL_BYTES: usize = 1 << 20;
/// Keys, or bags, for one table in one call.
pub const MAX_KEYS: usize = 1 << 26;
/// Values in a row.
pub const MAX_DIM: usize = 1 << 16;
/// Tables on a server.
pub const MAX_TABLES: usize = 16_384;
/// Bytes in a table's name.
pub const MAX_NAME_BYTES: usize = 256;
/// Servers in a list, and servers or shards in a cluster.
pub const MAX_SERVERS: usize = 4096;
/// Copies of a cluster's shard.
pub const MAX_REPLICAS: usize = 3;
/// Workers in a job.
pub const MAX_WORKERS: u32 = 1 << 16;
/// Unanswered requests from one client to one server. A client holds further ones back.
pub const MAX_IN_FLIGHT: usize = 4096;
/// Long operations, such as shrinks, that one client has running on one server.
pub const MAX_TASKS: usize = 64;
/// Pushes to one synchronous table that a worker has staged and unapplied. A further one waits.
pub const MAX_STAGED: usize = 2;
/// Ranks that a server names as those that a request waits for. There may be more.
pub const MAX_AWAITED_RANKS: usize = 64;
/// Followers of one table.
pub const MAX_FOLLOWERS: usize = 64;
