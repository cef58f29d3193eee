//! The start of every connection: version, authentication, and the choice of transport.

mod control;
mod frame;

pub(crate) use control::Control;
pub(crate) use frame::{Frame, MAX_STEP_BYTES};
