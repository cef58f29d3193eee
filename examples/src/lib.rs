//! Runnable Sparsewire programs.

pub mod ctr;
pub mod seqpacket;
