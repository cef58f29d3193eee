//! Notices a host that has stopped answering, and never mistakes a paused process for one.
//!
//! Keep-alives cover an idle socket, and `TCP_USER_TIMEOUT` one with unacknowledged data. But Linux
//! also applies that option to a peer whose window stays closed, although its kernel answers every
//! probe. So a socket that carries records has the option only while all that was written fits the
//! peer's window. For the rest of the time, [`Watch::check`] looks at the acknowledgements itself.

use std::time::Duration;

use rustix::net::sockopt;

use crate::sys::{self, Fd};
use crate::{Config, Error, ErrorKind, Result};

/// How often a link that asks for it is checked while its owner sleeps.
pub(crate) const CHECK_EVERY: Duration = Duration::from_millis(500);

/// Added to the time-out, so that a call times out, and can say so, before its connection ends.
const MARGIN: Duration = Duration::from_secs(3);
/// About when the kernel would give up by itself.
const LONGEST_SILENCE: Duration = Duration::from_secs(900);

/// How long a host may acknowledge nothing.
pub(crate) fn silence_limit(config: &Config) -> Duration {
    let limit = config.get_timeout().saturating_add(MARGIN);
    limit.min(LONGEST_SILENCE)
}

/// Has the kernel end the connection once the peer's host has been silent for `limit`.
pub(crate) fn limit_silence(socket: &Fd, limit: Duration) -> rustix::io::Result<()> {
    let limit_s = limit.as_secs();
    let (idle_s, interval_s) = ((limit_s / 4).max(1), (limit_s / 10).max(1));
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(idle_s))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval_s))?;
    // The count decides while the user time-out is off.
    sockopt::set_tcp_keepcnt(socket, (limit_s - idle_s).div_ceil(interval_s) as u32)?;
    sockopt::set_tcp_user_timeout(socket, limit.as_millis() as u32)
}

/// Turns the user time-out of one socket off and on, and stands in for it.
pub(crate) struct Watch {
    limit: Duration,
    /// How much more is sure to fit the peer's window, or `None` while the user time-out is off.
    credit_bytes: Option<usize>,
}

impl Watch {
    /// For a socket that has been through [`limit_silence`].
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            credit_bytes: Some(0),
        }
    }

    /// Call it before each write of up to `len` bytes.
    #[inline]
    pub fn before_send(&mut self, socket: &Fd, len: usize) -> Result<()> {
        match &mut self.credit_bytes {
            Some(credit) if *credit < len => return self.renew_credit(socket, len),
            Some(credit) => *credit -= len,
            None => {}
        }
        Ok(())
    }

    #[cold]
    fn renew_credit(&mut self, socket: &Fd, len: usize) -> Result<()> {
        // In this order, an acknowledgement in between can only make the credit too small.
        let queued = sys::unacknowledged_bytes(socket);
        // Only half, because a receiver that is short of memory takes back some of its window.
        let window = sys::tcp_info(socket).send_window_bytes as usize / 2;
        self.credit_bytes = window.checked_sub(queued + len);
        match self.credit_bytes {
            Some(_) => Ok(()),
            None => set_user_timeout(socket, Duration::ZERO),
        }
    }

    /// Whether only [`check`](Self::check) would notice a dead host in time.
    #[inline]
    pub fn needs_check(&self) -> bool {
        self.credit_bytes.is_none()
    }

    /// Fails if the host is dead. Once everything is acknowledged, it leaves that to the kernel.
    pub fn check(&mut self, socket: &Fd) -> Result<()> {
        if !self.needs_check() {
            return Ok(());
        }
        if sys::unacknowledged_bytes(socket) == 0 {
            self.credit_bytes = Some(0);
            return set_user_timeout(socket, self.limit);
        }
        let info = sys::tcp_info(socket);
        // Probes of a closed window come up to two minutes apart, and the last may be on its way.
        let owes_an_answer = info.send_window_bytes >= info.segment_bytes
            || info.retransmits > 0
            || info.unanswered_probes > 1;
        if owes_an_answer && Duration::from_millis(info.since_ack_ms.into()) >= self.limit {
            let message = format!("its host has acknowledged nothing for {:?}", self.limit);
            return Err(Error::new(ErrorKind::PeerDied, message));
        }
        Ok(())
    }
}

fn set_user_timeout(socket: &Fd, timeout: Duration) -> Result<()> {
    sockopt::set_tcp_user_timeout(socket, timeout.as_millis() as u32)
        .map_err(|cause| Error::io("cannot set socket options", cause))
}
