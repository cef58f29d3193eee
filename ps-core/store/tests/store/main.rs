//! The store, as a server and its mapped clients use it.

mod compaction;
mod disk;
mod memory;
mod processes;
mod shards;
mod support;
mod tables;
mod threads;
