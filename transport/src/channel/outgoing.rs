//! Sending without blocking: in place, as fragments, or through the backlog.

use std::ptr::NonNull;

use super::direct::Transfer;
use super::state::{State, tag};
use crate::backend::Link;
use crate::buffer::copy_across;
use crate::{Error, ErrorKind, Result};

/// Where a reserved message is being written.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Link,
    Backlog,
}

/// One record's share of a message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fragment {
    pub offset: usize,
    pub len: usize,
    pub tag: u8,
}

impl Fragment {
    /// The record that follows the `sent` bytes of a message of `total`; `None` if none has gone.
    pub(super) fn after(sent: Option<usize>, total: usize, max_record_bytes: usize) -> Self {
        let offset = sent.unwrap_or(0);
        let len = (total - offset).min(max_record_bytes);
        let tag = match (sent.is_none(), offset + len == total) {
            (true, true) => tag::WHOLE,
            (true, false) => tag::FIRST,
            (false, false) => tag::MIDDLE,
            (false, true) => tag::LAST,
        };
        Self { offset, len, tag }
    }

    fn is_final(self) -> bool {
        matches!(self.tag, tag::WHOLE | tag::LAST)
    }

    /// Writes this share of the message that `parts` make up.
    pub(super) fn write(self, link: &mut dyn Link, parts: &[&[u8]]) -> Result<bool> {
        if self.tag == tag::WHOLE {
            return link.write(parts, self.len, self.tag);
        }
        let mut pieces = slices(parts, self.offset, self.len);
        let (mut few, mut count) = ([&[][..]; 4], 0);
        for (place, piece) in few.iter_mut().zip(&mut pieces) {
            (*place, count) = (piece, count + 1);
        }
        if pieces.next().is_none() {
            return link.write(&few[..count], self.len, self.tag);
        }
        let Some(buffer) = link.reserve(self.len)? else {
            return Ok(false);
        };
        copy(buffer, parts, self.offset);
        link.commit(self.len, self.tag).map(|()| true)
    }
}

/// The pieces of `parts` that hold `len` bytes from `skip` on.
fn slices<'a>(
    parts: &[&'a [u8]],
    mut skip: usize,
    mut len: usize,
) -> impl Iterator<Item = &'a [u8]> {
    parts.iter().filter_map(move |part| {
        let start = skip.min(part.len());
        let piece = &part[start..][..len.min(part.len() - start)];
        (skip, len) = (skip - start, len - piece.len());
        (!piece.is_empty()).then_some(piece)
    })
}

fn copy(buffer: &mut [u8], parts: &[&[u8]], skip: usize) {
    let mut at = 0;
    for piece in slices(parts, skip, buffer.len()) {
        copy_across(&mut buffer[at..][..piece.len()], piece);
        at += piece.len();
    }
}

impl State {
    #[inline]
    pub fn has_output(&self) -> bool {
        !self.backlog.is_empty() || self.unflushed_bytes != 0
    }

    pub(super) fn backlog_bytes(&self) -> usize {
        let leased: usize = self.transfers.iter().map(Transfer::leased_bytes).sum();
        self.backlog.bytes() + leased - self.front_sent.unwrap_or(0) + self.unflushed_bytes
    }

    /// Fails unless a message of `len` bytes may be sent.
    #[inline]
    pub(super) fn admit(&mut self, len: usize) -> Result<()> {
        self.check_origin()?;
        if self.is_ending() {
            return Err(self.send_error());
        }
        if len > self.max_message_bytes {
            return Err(self.too_large(len));
        }
        Ok(())
    }

    #[cold]
    pub(super) fn too_large(&self, len: usize) -> Error {
        let limit = self.max_message_bytes;
        let message = format!(
            "a message of {len} bytes is over the limit of {limit}: raise max_message_bytes on both sides"
        );
        self.named(&Error::new(ErrorKind::TooLarge, message))
    }

    #[cold]
    pub(super) fn send_failed(&mut self, error: Error) -> Error {
        self.link_failed(error);
        self.send_error()
    }

    #[inline]
    pub(super) fn write(&mut self, parts: &[&[u8]], len: usize, tag: u8) -> Result<bool> {
        let written = self
            .link
            .write(parts, len, tag)
            .map_err(|e| self.send_failed(e))?;
        self.sent_records += u64::from(written);
        Ok(written)
    }

    #[inline]
    pub(super) fn flush_link(&mut self) -> Result<()> {
        let is_flushed = self.link.flush().map_err(|e| self.send_failed(e))?;
        self.unflushed_bytes = if is_flushed { 0 } else { self.max_record_bytes };
        self.was_backlogged |= !is_flushed;
        Ok(())
    }

    /// Sends a message of one record at once, if nothing stands in its way.
    #[inline]
    pub(super) fn try_whole(&mut self, parts: &[&[u8]], len: usize) -> Result<bool> {
        if len <= self.max_record_bytes
            && self.backlog.is_empty()
            && self.write(parts, len, tag::WHOLE)?
        {
            return self.flush_link().map(|()| true);
        }
        Ok(false)
    }

    /// The next record of a message, which goes whole if it has at most `whole_bytes`.
    fn fragment(&self, sent: Option<usize>, total: usize, whole_bytes: usize) -> Fragment {
        let is_whole = sent.is_none() && total <= whole_bytes;
        Fragment::after(
            sent,
            total,
            if is_whole { total } else { self.fragment_bytes },
        )
    }

    /// Has `write` send fragments until there is no room, and returns whether the last has gone.
    pub(super) fn write_fragments(
        &mut self,
        total: usize,
        whole_bytes: usize,
        sent: &mut Option<usize>,
        mut write: impl FnMut(&mut dyn Link, Fragment) -> Result<bool>,
    ) -> Result<bool> {
        loop {
            let fragment = self.fragment(*sent, total, whole_bytes);
            let written = write(&mut *self.link, fragment).map_err(|e| self.send_failed(e))?;
            self.sent_records += u64::from(written);
            // After each one, so that the peer wakes and copies while the next is written.
            self.flush_link()?;
            if !written || fragment.is_final() {
                return Ok(written);
            }
            *sent = Some(fragment.offset + fragment.len);
        }
    }

    /// Moves as much of the backlog as fits.
    #[inline]
    pub fn push(&mut self) -> Result<()> {
        if self.has_output() {
            self.push_backlog()
        } else {
            Ok(())
        }
    }

    fn push_backlog(&mut self) -> Result<()> {
        if self.is_ending() {
            return Err(self.send_error());
        }
        while let Some(message) = self.backlog.front() {
            if self.backlog.is_front_marked() {
                match self.push_transfer() {
                    Ok(true) => continue,
                    Ok(false) => break,
                    Err(error) => return Err(self.send_failed(error)),
                }
            }
            let fragment = self.fragment(self.front_sent, message.len(), self.max_record_bytes);
            match fragment.write(&mut *self.link, &[message]) {
                Ok(true) => self.sent_records += 1,
                Ok(false) => break,
                Err(error) => return Err(self.send_failed(error)),
            }
            self.front_sent = (!fragment.is_final()).then_some(fragment.offset + fragment.len);
            if fragment.is_final() {
                self.backlog.pop();
            }
        }
        self.flush_link()
    }

    /// Before a new message, collects what room there is and lets older ones go first.
    pub(super) fn make_way(&mut self) -> Result<()> {
        self.poll_group();
        if !self.is_polled {
            self.check_if_quiet();
        }
        self.push()
    }

    /// A message of more than `whole_bytes` goes in fragments.
    #[inline]
    pub(super) fn post(&mut self, parts: &[&[u8]], whole_bytes: usize) -> Result<()> {
        let len = parts
            .iter()
            .fold(0, |len: usize, part| len.saturating_add(part.len()));
        self.admit(len)?;
        if len <= whole_bytes && self.try_whole(parts, len)? {
            Ok(())
        } else {
            self.post_slowly(parts, len, whole_bytes)
        }
    }

    fn post_slowly(&mut self, parts: &[&[u8]], len: usize, whole_bytes: usize) -> Result<()> {
        self.make_way()?;
        let mut sent = None;
        if self.backlog.is_empty()
            && self.write_fragments(len, whole_bytes, &mut sent, |link, fragment| {
                fragment.write(link, parts)
            })?
        {
            return Ok(());
        }
        let skip = sent.unwrap_or(0);
        self.queue(len - skip)
            .map(|buffer| copy(buffer, parts, skip))?;
        self.backlog.finish()?;
        self.was_backlogged = true;
        if sent.is_some() {
            // What was queued continues a message that has begun.
            self.front_sent = Some(0);
        }
        Ok(())
    }

    pub(super) fn queue(&mut self, len: usize) -> Result<&mut [u8]> {
        let room = self.backlog.begin().and_then(|()| self.backlog.append(len));
        room.map_err(|error| error.context(&self.name))
    }

    /// Room for a whole message in the link, if it has that and nothing is waiting.
    #[inline]
    pub(super) fn reserve_in_link(&mut self, len: usize) -> Result<Option<NonNull<[u8]>>> {
        if len > self.max_record_bytes || !self.backlog.is_empty() {
            return Ok(None);
        }
        let reserved = self.link.reserve(len).map(|bytes| bytes.map(NonNull::from));
        reserved.map_err(|e| self.send_failed(e))
    }

    /// Room for a message, which stays valid until the state is next used.
    #[inline]
    pub(super) fn reserve(&mut self, len: usize) -> Result<(NonNull<[u8]>, Place)> {
        self.admit(len)?;
        match self.reserve_in_link(len)? {
            Some(bytes) => Ok((bytes, Place::Link)),
            None => self.reserve_slowly(len),
        }
    }

    fn reserve_slowly(&mut self, len: usize) -> Result<(NonNull<[u8]>, Place)> {
        self.make_way()?;
        match self.reserve_in_link(len)? {
            Some(bytes) => Ok((bytes, Place::Link)),
            None => Ok((self.queue(len)?.into(), Place::Backlog)),
        }
    }

    #[inline]
    pub(super) fn commit(&mut self, len: usize, place: Place) -> Result<()> {
        self.check_origin()?;
        match place {
            Place::Link => {
                self.link
                    .commit(len, tag::WHOLE)
                    .map_err(|e| self.send_failed(e))?;
                self.sent_records += 1;
                self.flush_link()
            }
            Place::Backlog => {
                self.backlog.finish()?;
                self.push_backlog()?;
                self.was_backlogged |= self.has_output();
                Ok(())
            }
        }
    }
}
