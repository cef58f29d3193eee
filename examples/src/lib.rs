//! Runnable Sparsewire programs.

pub mod ctr;
