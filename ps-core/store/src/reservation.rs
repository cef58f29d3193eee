//! Reservations, which let an update run without any way to fail.
//!
//! Reserving gives every key of a batch a slot and a row, hidden if the key is absent. Removing a
//! key only hides its slot. A reservation holds a numbered ticket, and a hidden slot is swept only when
//! every ticket that might count on it has been handed back.

use std::collections::TryReserveError;
use std::fmt;
use std::sync::Arc;

use sparsewire_transport::fork::Origin;

use crate::index::Hint;
use crate::pins::Pin;
use crate::sync::Mutex;

/// The tickets of one shard of a table. Its lock is taken last of all.
pub(crate) struct Tickets {
    state: Mutex<State>,
    origin: Origin,
}

#[derive(Default)]
struct State {
    newest: u64,
    /// In rising order.
    open: Vec<u64>,
    /// Keys whose slots were left hidden, until their pages are told.
    abandoned: Vec<u64>,
}

impl Tickets {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State::default()),
            origin: Origin::current(),
        })
    }

    /// A hidden slot that is kept for an earlier ticket than this may be swept.
    pub(crate) fn oldest(&self) -> u64 {
        let state = self.state.lock();
        state.open.first().copied().unwrap_or(state.newest + 1)
    }

    /// No ticket that is open now is later.
    pub(crate) fn newest(&self) -> u64 {
        self.state.lock().newest
    }

    /// Notes a removal, and returns the newest ticket whose reservation may have seen the key live. The
    /// caller has locked the key's bucket, so a later reservation will find it locked or hidden.
    pub(crate) fn abandon(&self, key: u64) -> u64 {
        let mut state = self.state.lock();
        state.abandoned.push(key);
        state.newest
    }

    pub(crate) fn take_abandoned(&self) -> Vec<u64> {
        std::mem::take(&mut self.state.lock().abandoned)
    }
}

/// A reservation, from [`Rows::reserve`](crate::Rows::reserve) until
/// [`Rows::update`](crate::Rows::update). Reuse it, and it stops allocating.
///
/// While it is outstanding, the table does not reuse the space of rows that are removed.
#[derive(Default)]
pub struct Reservation {
    tickets: Option<Arc<Tickets>>,
    ticket: Option<u64>,
    pub(crate) hints: Vec<Hint>,
    /// The indices of the keys that were not seen live.
    pub(crate) absent: Vec<usize>,
    /// The keys whose slots would stay hidden if the reservation were given up.
    pub(crate) claimed: Vec<u64>,
    /// Keeps its keys' rows from going to disk. It outlasts the update, until the reservation is cancelled.
    pub(crate) pin: Option<Pin>,
}

/// Lets `vector` hold `len` items in all. Unlike its own growth, this does not abort the process if
/// the system refuses the memory.
#[inline]
pub fn make_room<T>(vector: &mut Vec<T>, len: usize) -> Result<(), TryReserveError> {
    vector.try_reserve(len.saturating_sub(vector.len()))
}

impl Reservation {
    /// After this, the reservation needs no more memory for a reservation of `keys` keys.
    pub fn make_room(&mut self, keys: usize) -> Result<(), TryReserveError> {
        make_room(&mut self.hints, keys)?;
        make_room(&mut self.absent, keys)?;
        make_room(&mut self.claimed, keys)
    }

    /// Gives the reservation back, if there is one.
    pub fn cancel(&mut self) {
        self.pin = None;
        self.close();
    }

    fn close(&mut self) {
        if let (Some(tickets), Some(ticket)) = (&self.tickets, self.ticket.take())
            && !tickets.origin.is_inherited()
        {
            let mut state = tickets.state.lock();
            state.open.retain(|&open| open != ticket);
            state.abandoned.append(&mut self.claimed);
        }
    }

    pub(crate) fn open(&mut self, tickets: &Arc<Tickets>) -> u64 {
        self.cancel();
        self.hints.clear();
        self.absent.clear();
        self.claimed.clear();
        if !self.is_for(tickets) {
            self.tickets = Some(tickets.clone());
        }
        let mut state = tickets.state.lock();
        state.newest += 1;
        let ticket = state.newest;
        state.open.push(ticket);
        *self.ticket.insert(ticket)
    }

    fn is_for(&self, tickets: &Arc<Tickets>) -> bool {
        self.tickets
            .as_ref()
            .is_some_and(|own| Arc::ptr_eq(own, tickets))
    }

    pub(crate) fn is_open_for(&self, tickets: &Arc<Tickets>) -> bool {
        self.ticket.is_some() && self.is_for(tickets)
    }

    /// Ends a reservation whose every key was written.
    pub(crate) fn complete(&mut self) {
        self.claimed.clear();
        self.close();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation")
            .field("ticket", &self.ticket)
            .finish_non_exhaustive()
    }
}
