//! What the server remembers of a client from one connection to the next.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use sparsewire_protocol::limits::MAX_IN_FLIGHT;
use sparsewire_protocol::{ClientId, Error, ErrorKind, Rank, Result};

use crate::task::Operation;

#[derive(Default)]
pub(crate) struct Session {
    pub client: ClientId,
    pub rank: Option<Rank>,
    /// Whether the client has confirmed this server's place, which tables need.
    pub joined: bool,
    /// The highest id of a once-only request so far.
    pub last_id: u64,
    /// Long operations not yet answered, by their requests' ids.
    pub operations: Vec<(u64, Arc<Operation>)>,
    /// Counts the connections so far. Only the latest may act.
    connection: u64,
    /// The replies to once-only requests that the client may not have yet. An empty success is
    /// not kept, so a push costs nothing here.
    replies: VecDeque<(u64, Result<Vec<u8>>)>,
}

impl Session {
    pub fn require_rank(&self, what: &str) -> Result<Rank> {
        self.rank
            .ok_or_else(|| Error::invalid(format!("only a client with a rank can {what}")))
    }

    pub fn remember(&mut self, id: u64, reply: &Result<Vec<u8>>) {
        if !reply.as_ref().is_ok_and(Vec::is_empty) {
            if self.replies.len() >= MAX_IN_FLIGHT {
                self.replies.pop_front();
            }
            self.replies.push_back((id, reply.clone()));
        }
    }

    /// The reply that a once-only request got the first time, if it was kept.
    pub fn recall(&self, id: u64) -> Option<Result<Vec<u8>>> {
        self.replies
            .iter()
            .find(|(kept, _)| *kept == id)
            .map(|(_, reply)| reply.clone())
    }

    /// The client awaits no reply before `id`.
    pub fn forget_before(&mut self, id: u64) {
        while self.replies.front().is_some_and(|(kept, _)| *kept < id) {
            self.replies.pop_front();
        }
        self.operations
            .retain(|(kept, operation)| *kept >= id || !operation.is_over());
    }
}

/// A connection's hold on a session.
pub(crate) struct Attachment {
    session: Arc<Mutex<Session>>,
    connection: u64,
}

impl Attachment {
    /// The session, unless it has ended or a later connection has taken it over. A request runs
    /// under this lock, so taking over waits for the old connection's last one.
    pub fn lock(&self) -> Option<MutexGuard<'_, Session>> {
        let session = self.session.lock();
        (session.connection == self.connection).then_some(session)
    }
}

#[derive(Default)]
pub(crate) struct Sessions {
    by_client: Mutex<BTreeMap<ClientId, Arc<Mutex<Session>>>>,
    /// Broken connections, with the ends of their grace periods.
    broken: Mutex<Vec<(Instant, Attachment)>>,
}

impl Sessions {
    pub fn len(&self) -> usize {
        self.by_client.lock().len()
    }

    /// Starts a session unless there are `most` already, or takes one over if the client `resumes`.
    pub fn attach(&self, client: ClientId, resumes: bool, most: usize) -> Result<Attachment> {
        let forgotten = || {
            let message = "it gave this client up for dead, so the outcome of unacknowledged writes is unknown. Reconnect";
            Error::new(ErrorKind::OutcomeUnknown, message)
        };
        let mut by_client = self.by_client.lock();
        let session = match (by_client.get(&client), resumes) {
            (Some(session), true) => session.clone(),
            (None, true) => return Err(forgotten()),
            (Some(_), false) => {
                return Err(Error::new(ErrorKind::Conflict, "the client id is in use"));
            }
            (None, false) if by_client.len() >= most => {
                return Err(Error::limit("clients", by_client.len() + 1, most));
            }
            (None, false) => {
                let session = Arc::new(Mutex::new(Session {
                    client,
                    ..Session::default()
                }));
                by_client.entry(client).or_insert(session).clone()
            }
        };
        drop(by_client);
        let mut locked = session.lock();
        let connection = locked.connection.checked_add(1).ok_or_else(forgotten)?;
        locked.connection = connection;
        drop(locked);
        Ok(Attachment {
            session,
            connection,
        })
    }

    /// The session ends at `deadline`, unless another connection has taken it over by then.
    pub fn detach(&self, attachment: Attachment, deadline: Instant) {
        self.broken.lock().push((deadline, attachment));
    }

    /// The connections whose grace period is over, and when the next one's is.
    pub fn take_overdue(&self, now: Instant) -> (Vec<Attachment>, Option<Instant>) {
        let mut broken = self.broken.lock();
        let overdue = broken
            .extract_if(.., |(deadline, _)| *deadline <= now)
            .map(|(_, it)| it)
            .collect();
        (overdue, broken.iter().map(|(deadline, _)| *deadline).min())
    }

    pub fn end(&self, session: &mut Session) {
        // No connection has this number, and none can follow it.
        session.connection = u64::MAX;
        self.by_client.lock().remove(&session.client);
    }

    /// Whether the client has yet to be told the result of a long operation.
    pub fn is_owed_a_reply(&self, client: ClientId) -> bool {
        let session = self.by_client.lock().get(&client).cloned();
        session.is_some_and(|session| !session.lock().operations.is_empty())
    }
}
