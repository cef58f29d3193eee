//! Click prediction with a factorization machine, whose rows live on parameter servers.

pub mod generate;
pub mod metrics;
pub mod model;
pub mod read;
mod samples;

pub use samples::{Feature, Samples, Share};
