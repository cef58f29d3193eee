//! The store, as a server and its mapped clients use it.

mod memory;
mod processes;
mod shards;
mod support;
mod tables;
mod threads;
