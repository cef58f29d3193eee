//! A cluster's server, as a state machine: it keeps copies of shards, and agrees with the others on who
//! leads each. `docs/replication.md` gives the protocol and the reasons why it is safe.
//!
//! Each copy is an [`Engine`](sparsewire_engine::Engine). A [`Node`] has no socket, clock or thread. Its
//! [`Host`] gives it those, and a *keeper* takes its [proposals](Node::proposal) to wherever the map is kept.
//! A [`Service`] is what a driver serves: a node, or one engine that is alone.
//!
//! Locks are taken in this order: a node's `observing`, a replica's `transition`, its engine's turn, the
//! node's `membership`, a replica's `state`. The rest are held only for a moment.

mod context;
mod gate;
mod leader;
mod log;
mod membership;
mod message;
mod node;
mod plan;
mod receiver;
mod replica;
mod sender;
mod service;
mod status;
mod visitor;
mod worker;

use std::time::Duration;

pub use self::context::{Host, Settings};
pub use self::node::Node;
pub use self::service::{Connection, Dial, Service};

/// For how long a primary may serve after it has sent what all its backups then confirmed.
const LEASE: Duration = Duration::from_secs(2);
/// For how long a backup does not lead after it has received that. So its clock may run a quarter faster.
const GRANT: Duration = Duration::from_millis(2500);
/// A server that is silent for so long is given up. Its host should give a dial no longer.
pub const SILENCE: Duration = Duration::from_secs(3);
/// How often a driver is to call [`Service::expire`], and to retry connections that have parked work.
pub const TICK: Duration = Duration::from_millis(100);
