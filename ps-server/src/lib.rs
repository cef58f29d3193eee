//! The Sparsewire parameter server, to embed in a program or to run as the `sparsewire` command.
//!
//! ```
//! use sparsewire::{Client, ClientConfig, Optimizer, TableOptions};
//! use sparsewire_server::{Server, ServerConfig};
//!
//! let server = Server::start(&ServerConfig::default())?;
//! let client = Client::connect(&ClientConfig::default().servers([server.address()]))?;
//! let items = client.sparse_table("items", 2, &TableOptions::new(Optimizer::sgd(0.5)))?;
//! items.push(&[7], &[1.0, -2.0])?;
//!
//! let mut row = [0.0; 2];
//! items.pull(&[7], &mut row)?;
//! assert_eq!(row, [-0.5, 1.0]);
//! # Ok::<(), sparsewire::Error>(())
//! ```

mod bench;
mod budget;
pub mod cli;
mod cluster;
mod config;
mod follow;
mod host;
pub mod job;
mod metrics;
mod server;
mod serving;
mod spill;
mod tasks;

pub use crate::cluster::ClusterConfig;
pub use crate::config::ServerConfig;
pub use crate::server::Server;
