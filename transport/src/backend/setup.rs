//! A backend's view of the handshake.

use std::any::Any;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use crate::lock::Mutex;

use super::{Group, Notifier};
use crate::handshake::{Control, Frame, MAX_STEP_BYTES, unexpected};
use crate::{Config, Error};

/// Which end of the connection this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The side that connected.
    Client,
    /// The side that listened.
    Server,
}

/// Why [`Backend::establish`](super::Backend::establish) made no link.
///
/// Any [`Error`] converts into this, so `?` declines with the error's text as the reason. If the
/// control socket itself failed, the handshake notices that by itself and ends.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub struct SetupError {
    reason: String,
}

impl SetupError {
    /// Declines this transport. Both sides report the reason.
    pub fn decline(reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self { reason }
    }
}

impl From<Error> for SetupError {
    fn from(error: Error) -> Self {
        Self::decline(error.to_string())
    }
}

/// The groups of one poller, or of one channel that was made without a poller.
#[derive(Default)]
pub(crate) struct Groups {
    live: Mutex<Vec<Weak<dyn Group>>>,
    /// Decides which of several equally good cards these links prefer.
    pub turn: OnceLock<usize>,
}

/// One attempt to set up a link, after both sides have authenticated.
pub struct Setup<'a> {
    pub(crate) control: &'a mut Control,
    pub(crate) config: &'a Config,
    pub(crate) groups: &'a Groups,
    pub(crate) role: Role,
    pub(crate) ring_bytes: usize,
    pub(crate) notifier: Notifier,
    pub(crate) group: Option<Arc<dyn Group>>,
    /// The peer's last word on this attempt, once it has been read.
    pub(crate) verdict: Option<Result<(), String>>,
    /// Set by a link that carries its records on the control socket.
    pub(crate) takes_socket: bool,
}

impl Setup<'_> {
    /// Which end this is.
    pub fn role(&self) -> Role {
        self.role
    }

    /// This side's settings.
    pub fn config(&self) -> &Config {
        self.config
    }

    /// The ring size that the two sides agreed on: a power of two from 4 KiB to 64 MiB.
    pub fn ring_bytes(&self) -> usize {
        self.ring_bytes
    }

    /// The peer's address, for messages.
    pub fn peer(&self) -> &str {
        self.control.peer()
    }

    /// This end of the control socket, unless it is a Unix socket.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.control.local_addr()
    }

    /// When the whole handshake must be over. A step that may wait in vain, such as a round trip
    /// over a broken fabric, should give up well before, to leave time for the next transport.
    pub fn deadline(&self) -> Instant {
        self.control.deadline()
    }

    /// Sends the peer's `establish` one message of at most 4,096 bytes.
    pub fn send(&mut self, bytes: &[u8]) -> Result<(), SetupError> {
        if bytes.len() > MAX_STEP_BYTES {
            let reason = format!("a set-up message is limited to {MAX_STEP_BYTES} bytes");
            return Err(SetupError::decline(reason));
        }
        Ok(self.control.send(&Frame::Step(bytes.to_vec()))?)
    }

    /// Waits for the peer's next message. It fails if the peer has declined.
    pub fn recv(&mut self) -> Result<Vec<u8>, SetupError> {
        let step = self.next_step()?;
        step.ok_or_else(|| SetupError::decline("the peer ended the set-up early"))
    }

    /// The next message, or `None` once the peer has given its verdict.
    pub(crate) fn next_step(&mut self) -> crate::Result<Option<Vec<u8>>> {
        if self.verdict.is_none() {
            self.verdict = Some(match self.control.recv()? {
                Frame::Step(bytes) => return Ok(Some(bytes)),
                Frame::Ready => Ok(()),
                Frame::Decline(reason) => Err(reason),
                frame => return Err(self.control.fail(unexpected(frame))),
            });
        }
        Ok(None)
    }

    /// The notifier of the link being made.
    pub fn notifier(&self) -> Notifier {
        self.notifier.clone()
    }

    /// Puts the link being made in a group, which its owner then polls and sleeps on.
    ///
    /// This is the first of the poller's groups of type `G` that `fits` (the same device, say, and
    /// room for one more link), or else a new one from `make`. Both closures run under a lock, so
    /// they may claim that room. A group lives for as long as a link holds it.
    pub fn group<G: Group>(
        &mut self,
        mut fits: impl FnMut(&G) -> bool,
        make: impl FnOnce() -> Result<G, SetupError>,
    ) -> Result<Arc<G>, SetupError> {
        let mut groups = self.groups.live.lock();
        groups.retain(|group| group.strong_count() > 0);
        let found = groups
            .iter()
            .filter_map(|group| {
                (group.upgrade()? as Arc<dyn Any + Send + Sync>)
                    .downcast()
                    .ok()
            })
            .find(|group: &Arc<G>| fits(group));
        let group = match found {
            Some(group) => group,
            None => {
                let group = Arc::new(make()?);
                groups.push(Arc::downgrade(&group) as Weak<dyn Group>);
                group
            }
        };
        self.group = Some(group.clone());
        Ok(group)
    }
}
