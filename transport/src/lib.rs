//! Low-latency messages between processes over shared memory, RDMA and TCP.
//!
//! A [`Listener`] and [`connect`] agree on the fastest transport that works between two processes,
//! and give each a [`Channel`]. A [`Poller`] serves many channels from one thread. [`backend`] is how
//! to add a transport.
//!
//! ```
//! use sparsewire_transport::{Config, Listener, connect};
//!
//! let config = Config::default();
//! let listener = Listener::bind("127.0.0.1:0", &config)?;
//! let mut client = connect(listener.local_addr(), &config)?;
//! let mut server = listener.accept(config.get_timeout())?;
//! assert_eq!(client.transport(), "shm");
//!
//! client.send(b"ping")?;
//! assert_eq!(&*server.recv()?, b"ping");
//! # Ok::<(), sparsewire_transport::Error>(())
//! ```

mod access;
pub mod backend;
mod buffer;
mod channel;
mod config;
pub mod conformance;
mod error;
pub mod fork;
pub mod fuzz;
pub mod goodbye;
mod handshake;
mod listener;
mod liveness;
pub mod lock;
mod poller;
pub mod rdma;
mod shm;
mod socket;
mod spin;
mod sys;
mod tcp;

use std::sync::Arc;

pub use access::is_own_user;
pub use channel::{Channel, Message, Receiver, Reservation, Sender};
pub use config::{Config, Spin};
pub use error::{Error, ErrorKind, Result};
pub use handshake::Skipped;
pub use listener::{Acceptor, Listener};
pub use poller::{ChannelId, Event, Poller, PollerHandle};
pub use rdma::{buffer::RegisteredBuffer, direct::Grant};
pub use socket::connect;

/// The backend that comes with the crate under this name.
fn built_in(name: &str) -> Option<Arc<dyn backend::Backend>> {
    match name {
        "shm" => Some(Arc::new(shm::Shm)),
        "rdma" => Some(Arc::new(rdma::FromEnv)),
        "tcp" => Some(Arc::new(tcp::Tcp)),
        _ => None,
    }
}
