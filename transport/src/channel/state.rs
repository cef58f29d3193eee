//! A channel's state, and how it learns that its peer has gone. Nothing here blocks.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::Shutdown;

use super::direct::Transfer;
use super::queue::Queue;
use crate::backend::{Armed, Group, Interest, Link, Notifier, Readiness};
use crate::fork::Origin;
use crate::handshake::{Established, Frame};
use crate::sys::{self, Fd};
use crate::{Error, ErrorKind, Result};

/// What a record is to its message.
pub(super) mod tag {
    pub const WHOLE: u8 = 0;
    pub const FIRST: u8 = 1;
    pub const MIDDLE: u8 = 2;
    pub const LAST: u8 = 3;
    /// The goodbye of a link that has taken over the control socket.
    pub const CLOSE: u8 = 4;
}

/// The link and the control socket are separate paths. When one has ended, this is how long the
/// other gets to bring what is still missing.
const GRACE: Duration = Duration::from_millis(500);

/// The same for records that a goodbye has announced, where a card may be sending them again.
const RETRANSMISSION_GRACE: Duration = Duration::from_secs(5);

/// How often a channel with no traffic, and nobody asleep on it, looks at its control socket.
const CHECK_EVERY_MS: u64 = 20;

/// [`Readiness`] without its descriptor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Notified,
    Doorbell,
    Socket,
}

/// The signs, so far, that the connection is over.
#[derive(Default)]
pub(super) struct Ending {
    /// What the control socket said: a goodbye after so many records, or why there is none.
    control: Option<Result<u64>>,
    link: Option<Error>,
    /// Set by the first sign.
    since: Option<Instant>,
    /// The last word, once every record has been taken from the link.
    pub verdict: Option<Error>,
}

pub(crate) struct State {
    // Dropped before its group.
    pub(super) link: Box<dyn Link>,
    pub group: Option<Arc<dyn Group>>,
    pub notifier: Notifier,
    pub mode: Mode,
    pub(super) origin: Origin,
    pub(super) name: Arc<str>,
    pub(super) max_record_bytes: usize,
    pub(super) fragment_bytes: usize,
    pub(super) max_message_bytes: usize,

    socket: Arc<Fd>,
    takes_socket: bool,
    control_bytes: Vec<u8>,
    /// When the control socket was last considered, and the count of records then.
    checked: (u64, u64),
    pub(super) ending: Ending,

    pub(super) backlog: Queue,
    /// How much of the backlog's first message has gone, if any fragment of it has.
    pub(super) front_sent: Option<usize>,
    /// What the backlog's marked messages stand for.
    pub(super) transfers: VecDeque<Transfer>,
    /// Counts the progress of writes to grants, which are not records.
    pub(super) writes: u64,
    /// Roughly the bytes that the link still holds back. It is zero only if there are none.
    pub(super) unflushed_bytes: usize,
    /// Whether there has been a backlog since the poller last said that it had drained.
    pub was_backlogged: bool,
    /// Whether the connection ended with messages still in the backlog.
    pub(super) lost_output: bool,
    /// Whether its end is to look like a broken connection.
    pub(super) is_aborted: bool,
    pub(super) sent_records: u64,

    pub(super) inbox: Queue,
    pub(super) received_records: u64,
    /// Whether the link's descriptor may have something to read.
    pub maybe_readable: bool,
    /// Whether a poller watches the descriptors.
    pub is_polled: bool,
}

impl State {
    pub(super) fn new(made: Established, name: Arc<str>) -> Self {
        Self {
            mode: match made.link.readiness() {
                Readiness::Notified => Mode::Notified,
                Readiness::Doorbell(_) => Mode::Doorbell,
                Readiness::Socket(_) => Mode::Socket,
            },
            max_record_bytes: made.link.max_record_bytes(),
            fragment_bytes: made.link.fragment_bytes(),
            max_message_bytes: made.max_message_bytes,
            link: made.link,
            group: made.group,
            notifier: made.notifier,
            origin: Origin::current(),
            name,
            socket: made.socket,
            takes_socket: made.takes_socket,
            control_bytes: Vec::new(),
            checked: (0, 0),
            ending: Ending::default(),
            backlog: Queue::default(),
            front_sent: None,
            transfers: VecDeque::new(),
            writes: 0,
            unflushed_bytes: 0,
            was_backlogged: false,
            lost_output: false,
            is_aborted: false,
            sent_records: 0,
            inbox: Queue::default(),
            received_records: 0,
            maybe_readable: true,
            is_polled: false,
        }
    }

    #[inline]
    pub(super) fn check_origin(&self) -> Result<()> {
        self.origin.check(&self.name)
    }

    /// Changes whenever a record moves.
    #[inline]
    pub fn progress(&self) -> u64 {
        self.sent_records + self.received_records + self.writes
    }

    #[inline]
    pub fn is_ending(&self) -> bool {
        self.ending.since.is_some()
    }

    #[inline]
    pub(super) fn poll_group(&self) {
        if let Some(group) = &self.group {
            group.poll();
        }
    }

    pub fn link_descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self.link.readiness() {
            Readiness::Notified => None,
            Readiness::Doorbell(fd) | Readiness::Socket(fd) => Some(fd),
        }
    }

    pub fn control_descriptor(&self) -> Option<BorrowedFd<'_>> {
        (!self.takes_socket).then(|| self.socket.as_fd())
    }

    pub fn arm(&mut self, interest: Interest) -> Armed {
        if self.mode == Mode::Notified {
            self.notifier.arm();
        }
        self.link.arm(interest)
    }

    pub fn disarm(&mut self, interest: Interest) {
        self.link.disarm(interest);
    }

    /// Reads the link's descriptor once.
    pub fn read_descriptor(&mut self) {
        self.maybe_readable = self.link.read_descriptor().unwrap_or_else(|error| {
            self.link_failed(error);
            false
        });
    }

    #[cold]
    pub fn link_failed(&mut self, error: Error) {
        self.ending.link.get_or_insert(error);
        self.ending.since.get_or_insert_with(Instant::now);
    }

    /// Has the link look for a failure that nothing announces.
    pub fn check_link(&mut self) {
        if let Err(error) = self.link.check() {
            self.link_failed(error);
        }
    }

    pub fn needs_check(&self) -> bool {
        self.link.needs_check() && !self.is_ending()
    }

    /// Looks for a goodbye or the end of the stream on the control socket.
    pub fn read_control(&mut self) {
        while !self.takes_socket && self.ending.control.is_none() {
            let mut bytes = [0; 64];
            let frame = match sys::recv(self.socket.as_fd(), &mut bytes) {
                Ok(None) => return,
                Ok(Some(count)) => {
                    self.control_bytes.extend_from_slice(&bytes[..count]);
                    Frame::decode(&self.control_bytes)
                }
                Err(error) => Err(Error::new(ErrorKind::PeerDied, error.to_string())),
            };
            self.ending.control = Some(match frame {
                Ok(None) => continue,
                Ok(Some((Frame::Goodbye(records), _))) => Ok(records),
                Ok(Some((Frame::Refuse(reason), _))) => Err(Error::new(
                    ErrorKind::PeerDied,
                    format!("it reports: {reason}"),
                )),
                Ok(Some(_)) => Err(Error::new(ErrorKind::Protocol, "unexpected control frame")),
                Err(error) => Err(error),
            });
            self.ending.since.get_or_insert_with(Instant::now);
        }
    }

    /// Notices a death for a caller that never sleeps. While records move it makes no system call.
    #[inline]
    pub(super) fn check_if_quiet(&mut self) {
        let now_ms = sys::coarse_ms();
        let (then_ms, progress) = self.checked;
        if now_ms - then_ms >= CHECK_EVERY_MS {
            self.checked = (now_ms, self.progress());
            if progress == self.progress() || now_ms - then_ms >= 5 * CHECK_EVERY_MS {
                self.read_control();
                self.check_link();
                self.group.iter().for_each(|group| group.maintain());
            }
        }
    }

    /// Gives the verdict on an ending connection, unless records remain or may yet come.
    #[cold]
    pub(super) fn conclude(&mut self) {
        if self.ending.verdict.is_some() {
            return;
        }
        // In this order: whatever the peer sent before its goodbye or its death is seen below.
        self.read_control();
        self.poll_group();
        self.maybe_readable = self.mode == Mode::Socket;
        while self.maybe_readable && matches!(self.link.peek(), Ok(None)) {
            self.read_descriptor();
        }
        match self.link.peek() {
            Ok(Some(_)) => return,
            Ok(None) => {}
            Err(error) => self.link_failed(error),
        }
        let grace = match (self.mode, &self.ending.control) {
            (Mode::Notified, Some(Ok(_))) => RETRANSMISSION_GRACE,
            _ => GRACE,
        };
        let is_patient = self
            .ending
            .since
            .is_some_and(|since| since.elapsed() < grace);
        let error = match (&self.ending.control, &self.ending.link) {
            (Some(Ok(records)), _) if *records <= self.received_records => closed(),
            (_, Some(error)) if error.kind() == ErrorKind::Protocol => error.clone(),
            (Some(Ok(_)), None) if is_patient => return,
            (Some(Ok(_)), _) => Error::new(ErrorKind::PeerDied, "its last messages were lost"),
            (Some(Err(error)), _) => error.clone(),
            (None, Some(error)) => {
                if error.kind() == ErrorKind::PeerDied && !self.takes_socket && is_patient {
                    return;
                }
                error.clone()
            }
            (None, None) => return,
        };
        self.end(error);
    }

    /// Ends the connection at once, and lets the peer see it.
    #[cold]
    pub(super) fn end(&mut self, error: Error) -> Error {
        if self.ending.verdict.is_none() {
            self.ending.verdict = Some(self.named(&error));
            self.ending.since.get_or_insert_with(Instant::now);
            self.inbox.abandon();
            self.report_link_failure();
            let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
        }
        self.ending.verdict.clone().unwrap_or(error)
    }

    /// Tells the peer why the link failed. A side with nothing in flight learns it no other way.
    #[cold]
    fn report_link_failure(&self) {
        if let Some(error) = &self.ending.link
            && error.kind() == ErrorKind::Io
            && !self.takes_socket
        {
            let _ = sys::send(
                self.socket.as_fd(),
                &Frame::Refuse(error.to_string()).encode(),
            );
        }
    }

    /// Why nothing more can be sent on an ending connection.
    #[cold]
    pub(super) fn send_error(&mut self) -> Error {
        self.lost_output |= self.has_output();
        self.backlog = Queue::default();
        self.transfers.clear();
        (self.front_sent, self.unflushed_bytes, self.was_backlogged) = (None, 0, false);
        self.read_control();
        if self.takes_socket {
            // The goodbye, if there is one, lies behind the peer's last messages.
            while self.absorb() {}
        }
        match (
            &self.ending.verdict,
            &self.ending.control,
            &self.ending.link,
        ) {
            (Some(verdict), ..) => verdict.clone(),
            (_, Some(Err(error)), _) | (_, None, Some(error)) => self.named(error),
            _ => self.named(&closed()),
        }
    }

    #[cold]
    pub(super) fn named(&self, error: &Error) -> Error {
        match error.kind() {
            ErrorKind::PeerDied => error.context(format_args!("{}: the peer is gone", self.name)),
            _ => error.context(&self.name),
        }
    }

    /// Tells the peer that this is a clean close, if that can be done at once.
    pub(super) fn try_goodbye(&mut self) -> Result<bool> {
        if self.takes_socket {
            let written = self.write(&[], 0, tag::CLOSE)?;
            return self.flush_link().map(|()| written);
        }
        // Nothing else has been sent since the handshake, so the socket has room.
        let _ = sys::send(
            self.socket.as_fd(),
            &Frame::Goodbye(self.sent_records).encode(),
        );
        Ok(true)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // A channel that loses messages, or whose thread panicked, must not look cleanly closed.
        if !self.is_ending()
            && !self.is_aborted
            && self.push().is_ok()
            && !self.has_output()
            && !std::thread::panicking()
        {
            let _ = self.try_goodbye();
            self.link.linger();
        } else if self.ending.verdict.is_none() {
            self.report_link_failure();
        }
        if self.takes_socket {
            // Closing with input unread would reset the connection and discard unsent output.
            let mut sink = [0; 16 << 10];
            for _ in 0..256 {
                let Ok(Some(_)) = sys::recv(self.socket.as_fd(), &mut sink) else {
                    break;
                };
            }
        }
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Write);
    }
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the peer closed it")
}
