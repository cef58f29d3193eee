//! Sparse push, pull and embedding lookup for training programs.
//!
//! A [`Client`] connects to any number of servers over shared memory, RDMA or TCP, and opens
//! [`Table`]s and [`DenseTensor`]s on them. The servers hold the values and run the optimizer.
//! The `sparsewire-server` crate has the server, as a library and as a command.
//!
//! ```no_run
//! use sparsewire::{Client, ClientConfig, Init, Optimizer, TableOptions};
//!
//! let client = Client::connect(&ClientConfig::from_env()?.servers(["127.0.0.1:7070"]))?;
//! let options = TableOptions::new(Optimizer::adagrad(0.05)).init(Init::normal(0.0, 0.01, 7));
//! let items = client.sparse_table("items", 32, &options)?;
//!
//! let keys = [7, u64::MAX, 7];
//! let mut rows = vec![0.0; keys.len() * 32];
//! items.pull(&keys, &mut rows)?;
//! items.push(&keys, &vec![0.1; keys.len() * 32])?;
//! # Ok::<(), sparsewire::Error>(())
//! ```

mod client;
mod distinct;
mod error;
mod finite;
pub mod job;
pub mod kvstore;
pub mod limits;
pub mod optim;
mod placement;
mod pooling;
mod simd;
mod spec;
mod stats;

// What `sparsewire-server` builds on. These are no part of the public interface, and may change.
#[doc(hidden)]
pub mod checkpoint;
#[doc(hidden)]
pub mod engine;
#[doc(hidden)]
pub mod fuzz;
#[doc(hidden)]
pub mod store;
#[doc(hidden)]
pub mod wire;

pub use sparsewire_transport as transport;

pub use crate::client::{
    CheckpointOptions, Client, ClientConfig, ClientStats, DenseTensor, PendingPull, PendingPush,
    PendingTensor, Pull, Push, RowBatch, Scan, Shrink, Table, TensorBuffer,
};
pub use crate::error::{Error, ErrorKind, Result};
pub use crate::optim::{Init, Optimizer, Schedule};
pub use crate::pooling::{Bags, Pooling};
pub use crate::spec::{Mode, Reduce, TableKind, TableOptions, TableSpec};
pub use crate::stats::{RequestStats, ServerStats, TableStats};

/// The key for a string: the XXH3-64 hash of its bytes. It never changes, and is what Python's
/// `hash_keys` gives.
///
/// ```
/// assert_eq!(sparsewire::hash_key("", 0), 0x2d06_8005_38d3_94c2);
/// ```
pub fn hash_key(text: impl AsRef<[u8]>, seed: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(text.as_ref(), seed)
}

fn random_id() -> Result<u64> {
    getrandom::u64().map_err(|error| {
        Error::new(
            ErrorKind::Other,
            format!("cannot get random bytes: {error}"),
        )
    })
}
