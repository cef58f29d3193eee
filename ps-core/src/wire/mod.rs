//! The binary protocol; `docs/protocol.md` gives the byte layout.
//!
//! This module touches no socket and no clock, and decoding cannot overrun.

mod change;
mod control;
mod frame;
mod section;

pub use change::*;
pub use control::*;
pub use frame::*;
pub use section::*;

#[cfg(target_endian = "big")]
compile_error!("frames are viewed in place, and they are little-endian");
