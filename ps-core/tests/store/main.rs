//! The store, as a server and its mapped clients use it.

mod memory;
mod processes;
mod support;
mod tables;
mod threads;
