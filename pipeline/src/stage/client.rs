//! The caller's side of a stage.

use std::fmt;
use std::time::Duration;

use crate::endpoint::{Owner, unless_closed};
use crate::tensor::check_name;
use crate::wire::{Frame, Kind, Op};
use crate::{Config, Result, Tensors};

/// One client of a [`Stage`](super::Stage), whose example shows it. Threads may share it, and their
/// calls run side by side.
pub struct StageClient {
    owner: Owner,
    transport: String,
}

impl StageClient {
    /// Connects, waiting up to `timeout` for the stage to listen and to be [ready](super::Stage::ready).
    pub fn connect(address: &str, config: &Config, timeout: Duration) -> Result<Self> {
        let (owner, greeting) = Owner::connect(Kind::Stage, address, config, timeout)?;
        Ok(Self {
            owner,
            transport: greeting.transport,
        })
    }

    /// The transport that was chosen, such as `"shm"`.
    pub fn transport(&self) -> &str {
        &self.transport
    }

    /// Runs the handler called `name`, and returns the `wanted` ones of its results, in that order.
    /// After a time-out the handler may still be running.
    pub fn send_and_recv(
        &self,
        name: &str,
        tensors: &Tensors,
        wanted: &[&str],
        timeout: Duration,
    ) -> Result<Tensors> {
        check_name("a handler", name)?;
        let mut names = name.to_owned();
        for name in wanted {
            check_name("a tensor", name)?;
            names.extend(["\0", name]);
        }
        let request = Frame::new(Op::Call, [0])
            .text(names)
            .tensors(tensors.clone());
        Ok(self.owner.call(request, timeout)?.tensors)
    }

    /// Like [`send_and_recv`](Self::send_and_recv), with every result wanted.
    pub fn call(&self, name: &str, tensors: &Tensors, timeout: Duration) -> Result<Tensors> {
        check_name("a handler", name)?;
        let request = Frame::new(Op::Call, [1])
            .text(name)
            .tensors(tensors.clone());
        Ok(self.owner.call(request, timeout)?.tensors)
    }

    /// Adds a message to the queue of `mini_batch`, waiting while that is full. Success means that
    /// it is queued. After [`TimedOut`](crate::ErrorKind::TimedOut) it is not, and never will be.
    pub fn send(
        &self,
        name: &str,
        mini_batch: u64,
        micro_batch: u64,
        tensors: &Tensors,
        timeout: Duration,
    ) -> Result<()> {
        check_name("a message", name)?;
        let request = Frame::new(Op::Send, [mini_batch, micro_batch])
            .text(name)
            .tensors(tensors.clone());
        self.owner.call(request, timeout).map(drop)
    }

    /// Says that this client has finished. Saying so again counts for nothing.
    pub fn stop(&self) -> Result<()> {
        unless_closed(self.owner.ask(Op::Stop, [])).map(drop)
    }

    /// Leaves, as dropping does. That is neither a [`stop`](Self::stop) nor a death.
    pub fn disconnect(&self) {
        self.owner.shut_down(None);
    }

    /// Leaves so that the stage hears of a death, with this `reason`.
    pub fn abort(&self, reason: &str) {
        self.owner.shut_down(Some(reason.into()));
    }
}

impl fmt::Debug for StageClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "StageClient({})",
            self.owner.address.as_deref().unwrap_or_default()
        )
    }
}
