//! What Sparsewire's clients and servers say to each other, and the definitions that both hold.
//!
//! `docs/protocol.md` gives the byte layout. Nothing here touches a socket or a clock, and decoding
//! cannot overrun.

mod change;
mod cluster;
mod control;
mod error;
pub mod finite;
mod follow;
mod frame;
mod ids;
pub mod limits;
mod placement;
pub mod pooling;
mod section;
mod spec;
mod stats;

pub use change::*;
pub use cluster::*;
pub use control::*;
pub use error::{Error, ErrorKind, Ranks, Result};
pub use follow::*;
pub use frame::*;
pub use ids::*;
pub use placement::{Place, Placement, ShardMap};
pub use section::*;
pub use spec::{Evict, Mode, Reduce, TableKind, TableOptions, TableSpec};
pub use stats::{FollowerStats, RequestStats, ServerStats, StatsSource, TableStats};

#[cfg(target_endian = "big")]
compile_error!("frames are viewed in place, and they are little-endian");

/// The key for a string: the XXH3-64 hash of its bytes. It never changes, and is what Python's
/// `hash_keys` gives.
///
/// ```
/// assert_eq!(sparsewire::hash_key("", 0), 0x2d06_8005_38d3_94c2);
/// ```
pub fn hash_key(text: impl AsRef<[u8]>, seed: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(text.as_ref(), seed)
}
