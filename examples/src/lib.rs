//! Runnable Sparsewire programs.

pub mod ctr;
pub mod seqpacket;

/// Runs the manual's Rust snippets as doctests.
#[cfg(doctest)]
#[doc = include_str!("../../docs/checkpoints.md")]
#[doc = include_str!("../../docs/optimizers.md")]
#[doc = include_str!("../../docs/rdma.md")]
#[doc = include_str!("../../docs/tables.md")]
#[doc = include_str!("../../docs/transport.md")]
struct Manual;
