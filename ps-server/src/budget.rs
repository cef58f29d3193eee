//! Bounds the memory that all connections together hold in requests and replies.
//!
//! Within the budget, connections keep their buffers and read what comes. Beyond it they give back
//! what they can, and take turns at receiving long requests: only the first in line goes on. It can
//! always finish, so the line cannot deadlock, and the excess is one request.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;

const SMALLEST_BYTES: u64 = 16 << 20;

pub(crate) struct Budget {
    limit_bytes: usize,
    held_bytes: AtomicUsize,
    line: Mutex<VecDeque<u64>>,
    last_ticket: AtomicU64,
    /// Wakes the threads that have connections in line.
    wake: Arc<dyn Fn() + Send + Sync>,
}

/// One connection's part of a budget. Dropping it gives that back.
pub(crate) struct Account {
    budget: Arc<Budget>,
    held_bytes: usize,
    /// Its place in line.
    ticket: Option<u64>,
}

impl Budget {
    /// The budget of a server with this memory limit.
    pub fn new(memory_limit_bytes: u64, wake: Arc<dyn Fn() + Send + Sync>) -> Arc<Self> {
        let limit_bytes = (memory_limit_bytes / 8).max(SMALLEST_BYTES);
        Arc::new(Self {
            limit_bytes: usize::try_from(limit_bytes).unwrap_or(usize::MAX),
            held_bytes: 0.into(),
            line: Mutex::default(),
            last_ticket: 0.into(),
            wake,
        })
    }

    #[inline]
    pub fn is_exceeded(&self) -> bool {
        self.held_bytes.load(SeqCst) > self.limit_bytes
    }

    pub fn open_account(self: &Arc<Self>) -> Account {
        Account {
            budget: self.clone(),
            held_bytes: 0,
            ticket: None,
        }
    }
}

impl Account {
    /// Records what the connection holds now.
    #[inline]
    pub fn hold(&mut self, bytes: usize) {
        if bytes != self.held_bytes {
            let change = bytes.wrapping_sub(std::mem::replace(&mut self.held_bytes, bytes));
            self.budget.held_bytes.fetch_add(change, SeqCst);
        }
    }

    /// Whether the connection may receive more of a long request. If not, it is in line.
    pub fn may_receive(&mut self) -> bool {
        let budget = &*self.budget;
        if !budget.is_exceeded() {
            self.leave_line();
            return true;
        }
        let mut line = budget.line.lock();
        let ticket = *self.ticket.get_or_insert_with(|| {
            let ticket = budget.last_ticket.fetch_add(1, SeqCst);
            line.push_back(ticket);
            ticket
        });
        line.front() == Some(&ticket)
    }

    /// Whether it is first in line, and others wait behind it.
    pub fn holds_others_up(&self) -> bool {
        self.ticket.is_some_and(|ticket| {
            let line = self.budget.line.lock();
            line.len() > 1 && line[0] == ticket
        })
    }

    #[inline]
    pub fn leave_line(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.budget.line.lock().retain(|&other| other != ticket);
            (self.budget.wake)();
        }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.hold(0);
        self.leave_line();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beyond_the_budget_connections_receive_in_order_of_asking() {
        let budget = Budget::new(0, Arc::new(|| {}));
        let [mut a, mut b, mut c] = [(); 3].map(|()| budget.open_account());
        a.hold(SMALLEST_BYTES as usize);
        assert!(a.may_receive() && b.may_receive());
        c.hold(1);
        assert!(b.may_receive() && !b.holds_others_up());
        assert!(!c.may_receive() && !a.may_receive() && b.holds_others_up());
        b.leave_line();
        assert!(!b.may_receive() && !a.may_receive() && c.may_receive());
        drop(a);
        assert!(b.may_receive() && c.may_receive());
    }
}
