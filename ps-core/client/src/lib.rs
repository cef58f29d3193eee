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

mod call;
mod catalog;
mod change;
mod checkpoint;
mod client;
pub mod cluster;
mod config;
mod connection;
mod counters;
mod dense;
mod driver;
mod exchange;
pub mod follow;
mod greeting;
pub mod job;
pub mod kvstore;
mod link;
mod machine;
mod mapped;
pub mod network;
mod order;
mod parting;
mod pull;
mod push;
mod recycle;
mod registered;
mod route;
mod session;
mod sockets;
mod state;
mod table;

pub use sparsewire_checkpoint::{SavedCheckpoint, SavedTable, open_checkpoint};
pub use sparsewire_protocol::pooling::{Bags, Pooling};
pub use sparsewire_protocol::{
    CheckpointInfo, Error, ErrorKind, Evict, FollowerStats, Mode, Reduce, RequestStats, Result,
    ServerStats, TableKind, TableOptions, TableSpec, TableStats, hash_key, limits,
};
pub use sparsewire_store::Dtype;
pub use sparsewire_store::optim::{self, Init, Optimizer, Schedule};
pub use sparsewire_transport as transport;

pub use crate::checkpoint::CheckpointOptions;
pub use crate::client::Client;
pub use crate::config::ClientConfig;
pub use crate::counters::ClientStats;
pub use crate::dense::{DenseTensor, PendingTensor};
pub use crate::pull::{PendingPull, Pull};
pub use crate::push::{PendingPush, Push};
pub use crate::registered::TensorBuffer;
use crate::session::Session;
pub use crate::table::{RowBatch, Scan, Shrink, Table};
