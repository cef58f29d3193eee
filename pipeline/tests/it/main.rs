//! Queues and stages, between threads and between processes.

#[macro_use]
mod support;

mod access;
mod bad_peers;
mod deaths;
mod multi_consumer;
mod queue;
mod stage;
mod tensors;
