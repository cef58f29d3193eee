//! The requests that are queued for one server, or in flight to it.

use std::collections::VecDeque;

use crate::Error;
use crate::connection::Connection;

/// Names a request: its call's key, and its number in the call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RequestKey {
    pub call: usize,
    pub number: usize,
}

pub(crate) struct Link {
    pub address: String,
    pub connection: Connection,
    /// Waiting to be sent. Those that were sent on an earlier connection come first.
    pub queue: VecDeque<RequestKey>,
    /// Sent and not answered, by rising id.
    pub sent: VecDeque<(u64, RequestKey)>,
    /// Bulk bytes in flight.
    pub bulk_bytes: usize,
    /// Whether it is among the links that the driver is to send on.
    pub is_ready: bool,
}

impl Link {
    pub fn new(address: &str, connection: Connection) -> Self {
        Self {
            address: address.to_owned(),
            connection,
            queue: VecDeque::new(),
            sent: VecDeque::new(),
            bulk_bytes: 0,
            is_ready: false,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.sent.is_empty()
    }

    /// Where `id` is in `sent`. A request that has timed out is no longer there.
    pub fn find(&self, id: u64) -> Option<usize> {
        match self.sent.front() {
            Some((first, _)) if *first == id => Some(0),
            _ => self.sent.binary_search_by_key(&id, |(id, _)| *id).ok(),
        }
    }

    /// Puts the requests in flight back at the head of the queue.
    pub fn requeue(&mut self) {
        self.sent
            .drain(..)
            .rev()
            .for_each(|(_, key)| self.queue.push_front(key));
        self.bulk_bytes = 0;
    }

    pub fn blame(&self, error: Error) -> Error {
        error.context(format_args!("server {}", self.address))
    }
}
