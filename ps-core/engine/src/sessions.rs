//! What the server remembers of a client from one connection to the next.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use sparsewire_protocol::limits::MAX_IN_FLIGHT;
use sparsewire_protocol::{ClientId, Error, ErrorKind, Rank, Result};

use crate::task::Operation;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Session {
    pub client: ClientId,
    pub rank: Option<Rank>,
    /// Whether the client has confirmed this server's place, which tables need.
    pub joined: bool,
    /// It is a follower's, and may only read whatever its token.
    pub follows: bool,
    /// The highest id of a once-only request so far.
    pub last_id: u64,
    /// Long operations not yet answered, by their requests' ids.
    #[serde(skip)]
    pub operations: Vec<(u64, Arc<Operation>)>,
    /// Counts the connections so far. Only the latest may act.
    #[serde(skip)]
    connection: u64,
    #[serde(skip)]
    pub unclaimed: Unclaimed,
}

/// The results that a client may not have yet. Copies forget them at different moments.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Unclaimed {
    /// The replies to once-only requests. An empty success is not kept, so a push costs nothing here.
    replies: VecDeque<(u64, Result<Vec<u8>>)>,
    /// The rows that each shrink has dropped so far, by its request's id.
    shrunk: BTreeMap<u64, u64>,
}

impl Session {
    pub fn new(client: ClientId) -> Self {
        Self {
            client,
            ..Self::default()
        }
    }

    /// Counts rows that the shrink of request `id` has dropped, and returns all so far.
    pub fn add_shrunk(&mut self, id: u64, rows: u64) -> u64 {
        let count = self.unclaimed.shrunk.entry(id).or_default();
        *count += rows;
        *count
    }

    pub fn require_rank(&self, what: &str) -> Result<Rank> {
        self.rank
            .ok_or_else(|| Error::invalid(format!("only a client with a rank can {what}")))
    }

    pub fn remember(&mut self, id: u64, reply: &Result<Vec<u8>>) {
        if !reply.as_ref().is_ok_and(Vec::is_empty) {
            if self.unclaimed.replies.len() >= MAX_IN_FLIGHT {
                self.unclaimed.replies.pop_front();
            }
            self.unclaimed.replies.push_back((id, reply.clone()));
        }
    }

    /// The reply that a once-only request got the first time, if it was kept.
    pub fn recall(&self, id: u64) -> Option<Result<Vec<u8>>> {
        self.unclaimed
            .replies
            .iter()
            .find(|(kept, _)| *kept == id)
            .map(|(_, reply)| reply.clone())
    }

    /// The client awaits no reply before `id`.
    pub fn forget_before(&mut self, id: u64) {
        while self
            .unclaimed
            .replies
            .front()
            .is_some_and(|(kept, _)| *kept < id)
        {
            self.unclaimed.replies.pop_front();
        }
        if !self.unclaimed.shrunk.is_empty() {
            self.unclaimed.shrunk.retain(|kept, _| *kept >= id);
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

    pub fn get(&self, client: ClientId) -> Option<Arc<Mutex<Session>>> {
        self.by_client.lock().get(&client).cloned()
    }

    /// In order of their clients' ids.
    pub fn all(&self) -> Vec<Arc<Mutex<Session>>> {
        self.by_client.lock().values().cloned().collect()
    }

    /// Adds one that the leader has.
    pub fn insert(&self, session: Session) {
        let mut by_client = self.by_client.lock();
        by_client.insert(session.client, Arc::new(Mutex::new(session)));
    }

    /// Gives every session until `deadline` to be taken over. Returns their ranks.
    pub fn detach_all(&self, deadline: Instant) -> Vec<Rank> {
        let (mut broken, mut ranks) = (Vec::new(), Vec::new());
        for session in self.all() {
            let mut locked = session.lock();
            locked.connection += 1;
            ranks.extend(locked.rank);
            let (connection, session) = (locked.connection, session.clone());
            broken.push((
                deadline,
                Attachment {
                    session,
                    connection,
                },
            ));
        }
        *self.broken.lock() = broken;
        ranks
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
                let session = Arc::new(Mutex::new(Session::new(client)));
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

    /// No grace period ends before `deadline`.
    pub fn postpone(&self, deadline: Instant) {
        for (end, _) in &mut *self.broken.lock() {
            *end = deadline.max(*end);
        }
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
        self.get(client)
            .is_some_and(|session| !session.lock().operations.is_empty())
    }
}
