//! Low-latency messages between processes over shared memory, RDMA and TCP.

pub mod backend;
mod buffer;
mod config;
mod error;
pub mod fork;
mod handshake;
mod sys;

use std::sync::Arc;

pub use config::{Config, Spin};
pub use error::{Error, ErrorKind, Result};

/// The backend that comes with the crate under this name.
fn built_in(_name: &str) -> Option<Arc<dyn backend::Backend>> {
    None
}
