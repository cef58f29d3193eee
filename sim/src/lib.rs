//! Runs the real engines and clients of a whole cluster in one thread, in virtual time, from a seed.
//!
//! A [`Simulation`] has servers, and [`Process`]es whose programs use the ordinary client. All that
//! lies between them is simulated: the clock, the network, the disk and their [`Fault`]s. The
//! [`scenarios`] check what the programs see against plain models. `docs/simulator.md` has more.

mod cluster;
mod coroutine;
mod disk;
mod faults;
mod network;
mod process;
pub mod scale;
pub mod scenarios;
mod server;
mod simulation;
mod world;

pub use crate::cluster::Replication;
pub use crate::faults::{Fault, Link, Storm};
pub use crate::process::{Limit, Process};
pub use crate::simulation::{Counts, Simulation};
pub use crate::world::Settings;
