//! How rows start and how they learn: initialisers, optimizers and learning-rate schedules.
//!
//! [`Init`], [`Optimizer`] and [`Schedule`] are plain descriptions, which travel to servers and
//! into checkpoints as JSON. A [`Registry`] turns them into code. Nothing here touches a socket or
//! a clock, and every result has the same bits on every host.
//!
//! ```
//! use sparsewire::optim::{Optimizer, Registry};
//!
//! let rule = Registry::default().rule(&Optimizer::sgd(0.5))?;
//! let mut row = [1.0, 2.0];
//! rule.update(&rule.begin(1, 1.0), &mut row, &mut [], &[1.0, -1.0]);
//! assert_eq!(row, [0.5, 2.5]);
//! # Ok::<(), sparsewire::optim::InvalidSetting>(())
//! ```

mod catalog;
mod formulas;
mod init;
mod kernels;
mod mxnet;
mod optimizer;
mod registry;
mod rule;
mod schedule;
mod settings;
pub mod vector;

#[cfg(test)]
mod tests;

pub use init::Init;
pub use optimizer::Optimizer;
pub use registry::{Registry, ScheduleFn};
pub use rule::{Step, UpdateRule};
pub use schedule::Schedule;
pub use settings::{InvalidSetting, Param};
