//! Bytes on loan from a channel: a received message, and room for one to be sent.
//!
//! Each loan holds a pointer that came from a borrow of the channel's state, together with the only
//! reference to that state. It does not use the reference until it has finished with the pointer.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::outgoing::Place;
use super::state::State;
use super::wait::{Goal, Limit, Waiter};
use crate::Result;
use crate::buffer::{Buffer, copy_across};

/// A received message, borrowed where it landed and 8-byte aligned. Dropping it frees the room.
///
/// Over shared memory and RDMA a faulty peer can still write to these bytes. Read a length or an
/// index once, and check the copy.
pub struct Message<'a> {
    bytes: NonNull<[u8]>,
    /// Absent if the bytes are a private copy, borrowed for `'a`.
    state: Option<&'a mut State>,
}

// SAFETY: it stands for a `&[u8]` and a `&mut State`, both of which are `Send`.
unsafe impl Send for Message<'_> {}

impl<'a> Message<'a> {
    #[inline]
    pub(super) fn try_next(state: &'a mut State) -> Result<Option<Self>> {
        state.check_origin()?;
        // A failure to send shows as the end of the messages.
        let _ = state.push();
        Ok(state.next_or_check()?.map(|bytes| Self {
            bytes,
            state: Some(state),
        }))
    }

    #[inline]
    pub(super) fn wait(
        state: &'a mut State,
        waiter: &mut Waiter,
        mut limit: Limit,
    ) -> Result<Self> {
        state.check_origin()?;
        let _ = state.push();
        let bytes = match state.next()? {
            Some(bytes) => bytes,
            None => waiter.block_on(state, Goal::Message, &mut limit, State::next)?,
        };
        Ok(Self {
            bytes,
            state: Some(state),
        })
    }

    pub(super) fn private(bytes: &'a [u8]) -> Self {
        Self {
            bytes: bytes.into(),
            state: None,
        }
    }
}

impl Deref for Message<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        if let Some(state) = &self.state {
            assert!(!state.origin.is_inherited(), "message used after fork");
        }
        // SAFETY: see the module's comment.
        unsafe { self.bytes.as_ref() }
    }
}

impl AsRef<[u8]> for Message<'_> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Message<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(state) = self
            .state
            .as_mut()
            .filter(|state| !state.origin.is_inherited())
        {
            state.release();
        }
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message({} bytes)", self.bytes.len())
    }
}

/// Room for one message, 8-byte aligned, holding whatever was there before. Dropping it without
/// [`commit`](Self::commit) sends nothing.
#[must_use = "nothing is sent until `commit`"]
pub struct Reservation<'a> {
    bytes: NonNull<[u8]>,
    place: Place,
    state: &'a mut State,
    waiter: &'a mut Waiter,
}

// SAFETY: it stands for a `&mut [u8]` and two references that are `Send`.
unsafe impl Send for Reservation<'_> {}

impl<'a> Reservation<'a> {
    #[inline]
    pub(super) fn wait(state: &'a mut State, waiter: &'a mut Waiter, len: usize) -> Result<Self> {
        state.admit(len)?;
        let (bytes, place) = match state.reserve_in_link(len)? {
            Some(bytes) => (bytes, Place::Link),
            None if len > state.max_record_bytes => state.reserve(len)?,
            None => waiter.block_on(state, Goal::Room, &mut waiter.limit(), |state| {
                state.admit(len)?;
                state.push()?;
                Ok(state
                    .reserve_in_link(len)?
                    .map(|bytes| (bytes, Place::Link)))
            })?,
        };
        Ok(Self {
            bytes,
            place,
            state,
            waiter,
        })
    }

    /// Sends the message, and waits as [`Channel::flush`](super::Channel::flush) does.
    #[inline]
    pub fn commit(self) -> Result<()> {
        self.state.commit(self.bytes.len(), self.place)?;
        if !self.state.has_output() {
            return Ok(());
        }
        self.waiter.flush(self.state, &mut self.waiter.limit())
    }
}

impl Deref for Reservation<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        assert!(
            !self.state.origin.is_inherited(),
            "reservation used after fork"
        );
        // SAFETY: see the module's comment.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Reservation<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        assert!(
            !self.state.origin.is_inherited(),
            "reservation used after fork"
        );
        // SAFETY: see the module's comment. The pointer came from a mutable borrow.
        unsafe { self.bytes.as_mut() }
    }
}

impl fmt::Debug for Reservation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reservation({} bytes)", self.bytes.len())
    }
}

impl State {
    #[inline]
    pub(super) fn post_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let (mut bytes, place) = self.reserve(len)?;
        // SAFETY: it was just borrowed mutably from `self`, which `fill` cannot reach.
        fill(unsafe { bytes.as_mut() });
        self.commit(len, place)
    }

    /// Moves the message that `next` has just returned into `copy`, and says where it lies there.
    pub(super) fn take_with(
        &mut self,
        next: impl FnOnce(&mut Self) -> Result<Option<NonNull<[u8]>>>,
        copy: &mut Buffer,
    ) -> Result<Option<std::ops::Range<usize>>> {
        let Some(bytes) = next(self)? else {
            return Ok(None);
        };
        if let Some(range) = self.inbox.swap_out(copy) {
            return Ok(Some(range));
        }
        self.inbox.offer_memory(copy);
        copy.truncate(0);
        // SAFETY: it was just borrowed from `self`. A `swap_out` that declines changes nothing, and
        // only an inbox that holds nothing offers its memory.
        copy_across(copy.grow(bytes.len())?, unsafe { bytes.as_ref() });
        self.release();
        Ok(Some(0..bytes.len()))
    }
}
