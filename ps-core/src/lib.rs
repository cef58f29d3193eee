//! Sparse push, pull and embedding lookup for training programs.

pub mod optim;

#[doc(hidden)]
pub mod store;
