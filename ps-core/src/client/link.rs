//! The client's side of one server: its connection, and the requests queued for it or in flight.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use sparsewire_transport::ChannelId;

use crate::wire::Welcome;
use crate::{Error, Result};

/// No shorter silence is a reason to try a new connection, unless the client's time-out is short.
const SHORTEST_SILENCE: Duration = Duration::from_secs(1);

/// Names a request: its call's key, and its number in the call.
#[derive(Clone, Copy, Debug)]
pub(super) struct RequestId {
    pub call: usize,
    pub number: usize,
}

pub(super) enum LinkState {
    /// A thread is connecting. Requests queue up meanwhile.
    Connecting,
    Up,
    /// The server could not be reached. The next request tries once more.
    Lost,
    /// The session cannot be resumed, for this reason.
    Gone(Error),
}

pub(super) struct Link {
    pub address: String,
    pub state: LinkState,
    pub channel: Option<ChannelId>,
    /// The answer to the hello, for the connecting thread to collect.
    pub welcome: Option<Result<Welcome>>,
    /// The server process that holds the session.
    pub incarnation: Option<u64>,
    /// The largest request that its memory allows.
    pub max_request_bytes: usize,
    pub last_seq: u64,
    /// Waiting to be sent. Those that were sent on an earlier connection come first.
    pub queue: VecDeque<RequestId>,
    /// Sent and not answered, by rising sequence number.
    pub sent: VecDeque<(u64, RequestId)>,
    /// Bulk bytes in flight.
    pub bulk_bytes: usize,
    /// The server has shown a sign of life since the deadlines were last checked.
    pub heard: bool,
    /// Its last sign of life.
    pub heard_at: Instant,
    /// The same, or when it last owed no reply.
    pub quiet_since: Instant,
    /// After how long the server gives up a connection that the network has dropped.
    pub server_timeout: Duration,
    /// The channel's backlog at that check. Its shrinking is a sign of life too.
    pub backlog_bytes: usize,
    pub probe: Probe,
}

/// What has been done about a server's silence: a network can drop a connection without a word,
/// and then only a new one gets through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Probe {
    /// This many attempts to connect have failed during the silence.
    Due(u32),
    /// A thread is connecting. If the server speaks meanwhile, its connection is not needed.
    Dialing { is_needed: bool },
    /// The connection has been replaced, so the silence is the server's own.
    Done,
}

impl Link {
    pub fn new(address: &str) -> Self {
        Self {
            address: address.to_owned(),
            state: LinkState::Connecting,
            channel: None,
            welcome: None,
            incarnation: None,
            max_request_bytes: usize::MAX,
            last_seq: 0,
            queue: VecDeque::new(),
            sent: VecDeque::new(),
            bulk_bytes: 0,
            heard: true,
            heard_at: Instant::now(),
            quiet_since: Instant::now(),
            server_timeout: Duration::MAX,
            backlog_bytes: 0,
            probe: Probe::Due(0),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.sent.is_empty()
    }

    /// How long a silence makes a client with this time-out try a new connection. It has to be back
    /// before the server gives the old one up, and that counts from their last exchange.
    pub fn patience(&self, timeout: Duration) -> Duration {
        let idle = self.quiet_since - self.heard_at;
        let left = (self.server_timeout / 3 * 2).saturating_sub(idle);
        left.max(SHORTEST_SILENCE).min(timeout / 3)
    }

    /// Where `seq` is in `sent`. A request that has timed out is no longer there.
    pub fn find(&self, seq: u64) -> Option<usize> {
        match self.sent.front() {
            Some((first, _)) if *first == seq => Some(0),
            _ => self.sent.binary_search_by_key(&seq, |(seq, _)| *seq).ok(),
        }
    }

    /// Puts the requests in flight back at the head of the queue.
    pub fn requeue(&mut self) {
        self.sent
            .drain(..)
            .rev()
            .for_each(|(_, id)| self.queue.push_front(id));
        self.bulk_bytes = 0;
    }

    pub fn blame(&self, error: Error) -> Error {
        error.context(format_args!("server {}", self.address))
    }
}
