//! Receiving without blocking: borrowing a record, or joining fragments.

use std::ptr::NonNull;

use super::state::{Mode, State, closed, tag};
use crate::buffer::copy_across;
use crate::{Error, ErrorKind, Result};

/// One call takes at most this many records from the link, so that a fast sender cannot hold it.
const RECORDS_A_CALL: usize = 16;
/// It also stops once it has joined this much, so that its caller can bound the memory.
const BYTES_A_CALL: usize = 256 << 10;

/// What one step took from the link.
enum Step {
    Nothing,
    /// A record was consumed, or the connection ended.
    Moved,
    /// A whole message, left where it is.
    Whole(NonNull<[u8]>),
}

impl State {
    /// The next message. It stays valid until the state is next used, and is the next message until
    /// [`release`](Self::release).
    #[inline]
    pub(super) fn next(&mut self) -> Result<Option<NonNull<[u8]>>> {
        if self.inbox.is_empty() && self.inbox.unfinished().is_none() && !self.is_ending() {
            match self.link.peek() {
                Ok(Some(record))
                    if record.tag == tag::WHOLE && record.bytes.len() <= self.max_message_bytes =>
                {
                    return Ok(Some(record.bytes.into()));
                }
                Ok(None) if self.mode == Mode::Doorbell => return Ok(None),
                _ => {}
            }
        }
        self.next_slowly()
    }

    /// [`next`](Self::next), for a caller that may never sleep and so must look for a death itself.
    #[inline]
    pub(super) fn next_or_check(&mut self) -> Result<Option<NonNull<[u8]>>> {
        let next = self.next()?;
        if next.is_some() || self.is_polled {
            return Ok(next);
        }
        self.check_if_quiet();
        if self.is_ending() {
            self.next_slowly()
        } else {
            Ok(None)
        }
    }

    fn next_slowly(&mut self) -> Result<Option<NonNull<[u8]>>> {
        let enough = self.inbox.unfinished().unwrap_or(0) + BYTES_A_CALL;
        for _ in 0..RECORDS_A_CALL {
            if !self.inbox.is_empty() || self.inbox.unfinished() >= Some(enough) {
                break;
            }
            match self.step(true) {
                Step::Nothing => break,
                Step::Moved => {}
                Step::Whole(bytes) => return Ok(Some(bytes)),
            }
        }
        match (self.inbox.front(), &self.ending.verdict) {
            (Some(bytes), _) => Ok(Some(bytes.into())),
            (None, Some(verdict)) => Err(verdict.clone()),
            (None, None) => Ok(None),
        }
    }

    #[inline]
    pub(super) fn release(&mut self) {
        if self.inbox.is_empty() {
            self.link.release();
            self.received_records += 1;
        } else {
            self.inbox.pop();
        }
    }

    /// Whether there is room to take in more while a send waits.
    pub(super) fn can_absorb(&self) -> bool {
        self.inbox.bytes() < self.max_message_bytes
    }

    /// Copies one record out of the link, so that a peer which is also blocked in a send can go on.
    /// Returns whether there was one.
    pub(super) fn absorb(&mut self) -> bool {
        self.can_absorb() && !matches!(self.step(false), Step::Nothing)
    }

    /// Whether the link has a record, after reading for one if that is due.
    fn has_record(&mut self, may_read: bool) -> bool {
        let mut found = self.link.peek().map(|record| record.is_some());
        if may_read && matches!(found, Ok(false)) {
            match self.mode {
                Mode::Socket => self.read_descriptor(),
                Mode::Notified | Mode::Doorbell => self.poll_group(),
            }
            found = self.link.peek().map(|record| record.is_some());
        }
        found.unwrap_or_else(|error| {
            self.link_failed(error);
            false
        })
    }

    fn step(&mut self, may_lend: bool) -> Step {
        if self.ending.verdict.is_some() {
            return Step::Nothing;
        }
        // A poller says when there is more, so a caller that drains is spared an empty read.
        if !self.has_record(!self.is_polled || self.has_unread_socket()) {
            if !self.is_ending() {
                return Step::Nothing;
            }
            self.conclude();
        }
        if self.ending.verdict.is_some() {
            return Step::Moved;
        }
        self.take_record(may_lend).unwrap_or_else(|error| {
            self.end(error);
            Step::Moved
        })
    }

    fn take_record(&mut self, may_lend: bool) -> Result<Step> {
        let Ok(Some(record)) = self.link.peek() else {
            return Ok(Step::Nothing);
        };
        let so_far = match (record.tag, self.inbox.unfinished()) {
            // A send that timed out leaves its message unfinished, and the next one replaces it.
            (tag::WHOLE | tag::FIRST, _) => 0,
            (tag::MIDDLE | tag::LAST, Some(so_far)) => so_far,
            (tag::CLOSE, _) => return Err(closed()),
            _ => {
                return Err(Error::new(
                    ErrorKind::Protocol,
                    "the peer sent a record out of place",
                ));
            }
        };
        if record.bytes.len() > self.max_message_bytes - so_far {
            let limit = self.max_message_bytes;
            let message = format!("the peer sent a message over the limit of {limit} bytes");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        if record.tag == tag::WHOLE && may_lend {
            self.inbox.abandon();
            return Ok(Step::Whole(record.bytes.into()));
        }
        if matches!(record.tag, tag::WHOLE | tag::FIRST) {
            self.inbox.begin()?;
        }
        copy_across(self.inbox.append(record.bytes.len())?, record.bytes);
        if matches!(record.tag, tag::WHOLE | tag::LAST) {
            self.inbox.finish()?;
        }
        self.link.release();
        self.received_records += 1;
        Ok(Step::Moved)
    }

    /// Whether the socket may hold bytes that no further event will announce.
    pub fn has_unread_socket(&self) -> bool {
        self.mode == Mode::Socket && self.maybe_readable
    }

    /// Whether [`next`](Self::next) has something to do, for a poller.
    #[inline]
    pub fn has_input(&mut self) -> bool {
        if !self.inbox.is_empty() || self.ending.verdict.is_some() {
            return true;
        }
        if self.has_record(self.has_unread_socket()) {
            return true;
        }
        self.is_ending() && {
            self.conclude();
            self.ending.verdict.is_some() || self.has_record(false)
        }
    }
}
