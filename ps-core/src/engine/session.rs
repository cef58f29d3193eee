//! What the server remembers of a client from one connection to the next.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use super::Engine;
use super::roster::Presence;
use super::table::Claim;
use super::task::Task;
use crate::limits::MAX_IN_FLIGHT;
use crate::wire::VERSION;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Session {
    pub client: u64,
    pub rank: Option<u32>,
    /// Whether the client has confirmed this server's place, which tables need.
    pub joined: bool,
    /// Counts the connections so far. Only the latest may act.
    connection: u64,
    /// The highest sequence number executed.
    pub last_seq: u64,
    /// The replies to once-only requests that the client may not have yet. An empty success is
    /// not kept, so a push costs nothing here.
    outcomes: VecDeque<(u64, Result<Vec<u8>>)>,
    /// Long operations not yet answered.
    pub tasks: Vec<(u64, Arc<Task>)>,
}

impl Session {
    pub fn remember(&mut self, seq: u64, outcome: &Result<Vec<u8>>) {
        if !outcome.as_ref().is_ok_and(Vec::is_empty) {
            if self.outcomes.len() >= MAX_IN_FLIGHT {
                self.outcomes.pop_front();
            }
            self.outcomes.push_back((seq, outcome.clone()));
        }
    }

    /// The reply that a once-only request got the first time.
    pub fn recall(&self, seq: u64) -> Result<Vec<u8>> {
        self.outcomes
            .iter()
            .find(|(kept, _)| *kept == seq)
            .map_or(Ok(Vec::new()), |(_, outcome)| outcome.clone())
    }

    /// The client awaits no reply before `seq`.
    pub fn forget_before(&mut self, seq: u64) {
        while self.outcomes.front().is_some_and(|(kept, _)| *kept < seq) {
            self.outcomes.pop_front();
        }
        self.tasks
            .retain(|(kept, task)| *kept >= seq || task.result.get().is_none());
    }
}

/// A connection's hold on a session.
#[derive(Clone)]
pub(super) struct Attachment {
    session: Arc<Mutex<Session>>,
    connection: u64,
}

impl Attachment {
    /// The session, unless it has ended or a later connection has taken it over. A request runs
    /// under this lock, so taking over waits for the old connection's last one.
    pub fn lock(&self) -> Option<MutexGuard<'_, Session>> {
        Some(self.session.lock()).filter(|session| session.connection == self.connection)
    }
}

#[derive(Default)]
pub(super) struct Sessions {
    pub by_client: Mutex<HashMap<u64, Arc<Mutex<Session>>>>,
    /// Broken connections, with the ends of their grace periods.
    broken: Mutex<Vec<(Instant, Attachment)>>,
}

impl Sessions {
    pub fn len(&self) -> usize {
        self.by_client.lock().len()
    }
}

impl Engine {
    /// Starts a session, or with `resume` takes one over.
    pub(super) fn attach(
        &self,
        version: u32,
        client: u64,
        job: Option<&str>,
        resume: Option<u64>,
    ) -> Result<Attachment> {
        let refuse = |kind, message: &str| Err(Error::new(kind, message));
        if version != VERSION {
            return refuse(
                ErrorKind::Refused,
                &format!("it speaks protocol version {VERSION}, not {version}"),
            );
        }
        if resume.is_some_and(|incarnation| incarnation != self.incarnation) {
            return refuse(
                ErrorKind::ServerRestarted,
                "it has restarted, and lost what it held. Reconnect, then load a checkpoint",
            );
        }
        if let Some((ours, theirs)) = self
            .config
            .job
            .as_deref()
            .zip(job)
            .filter(|(ours, theirs)| ours != theirs)
        {
            return refuse(
                ErrorKind::Refused,
                &format!("it belongs to job {ours:?}, not {theirs:?}"),
            );
        }
        let forgotten = || {
            refuse(
                ErrorKind::OutcomeUnknown,
                "it gave this client up for dead, so the outcome of unacknowledged writes is unknown. Reconnect",
            )
        };
        let mut by_client = self.sessions.by_client.lock();
        let session = match (by_client.get(&client), resume) {
            (Some(session), Some(_)) => session.clone(),
            (None, Some(_)) => return forgotten(),
            (Some(_), None) => return refuse(ErrorKind::Conflict, "the client id is in use"),
            (None, None) if by_client.len() >= self.config.max_clients => {
                return Err(Error::limit(
                    "clients",
                    by_client.len() + 1,
                    self.config.max_clients,
                ));
            }
            (None, None) => {
                let session = Arc::new(Mutex::new(Session {
                    client,
                    ..Session::default()
                }));
                by_client.entry(client).or_insert(session).clone()
            }
        };
        drop(by_client);
        let mut locked = session.lock();
        let Some(connection) = locked.connection.checked_add(1) else {
            return forgotten();
        };
        locked.connection = connection;
        self.note_cut_off(&locked, false);
        drop(locked);
        Ok(Attachment {
            session,
            connection,
        })
    }

    pub(super) fn detach(&self, attachment: Attachment, now: Instant) {
        let is_current = attachment
            .lock()
            .map(|session| self.note_cut_off(&session, true));
        if is_current.is_some() {
            self.sessions
                .broken
                .lock()
                .push((now + self.config.grace, attachment));
        }
    }

    fn note_cut_off(&self, session: &Session, is_cut_off: bool) {
        if let Some(rank) = session.rank {
            self.roster.lock().workers[rank as usize].is_cut_off = is_cut_off;
        }
    }

    /// Gives up the clients whose grace period is over, and a change whose lease is. Returns whether
    /// any is still running.
    pub fn expire(&self, now: Instant) -> bool {
        let mut broken = self.sessions.broken.lock();
        let overdue: Vec<_> = broken
            .extract_if(.., |(deadline, _)| *deadline <= now)
            .collect();
        let running = !broken.is_empty();
        drop(broken);
        for (_, attachment) in overdue {
            if let Some(mut session) = attachment.lock() {
                session.rank.inspect(|rank| {
                    tracing::warn!("rank {rank} is gone without a goodbye, and counts as dead")
                });
                self.end_session(&mut session, Presence::Dead);
            }
        }
        self.expire_change(now) || running
    }

    pub(super) fn end_session(&self, session: &mut Session, presence: Presence) {
        // No connection has this number, and none can follow it.
        session.connection = u64::MAX;
        self.sessions.by_client.lock().remove(&session.client);
        self.abandon_changes_of(session.client);
        for table in self.catalog.read().tables() {
            table.end_claim(session.client, Claim::Free);
            if let (Some(rounds), Some(rank)) = (&table.rounds, session.rank) {
                rounds.lock().note_gone(table, rank);
            }
        }
        if let Some(rank) = session.rank {
            if presence == Presence::Left {
                // Leaving may release a barrier, which brings workers back into rounds. The rounds
                // that were open without them must close first, as on a server that releases later.
                self.roster.lock().finish_rounds(rank);
                self.advance_rounds();
            }
            self.roster.lock().depart(rank, presence);
        }
        self.advance_rounds();
    }
}
