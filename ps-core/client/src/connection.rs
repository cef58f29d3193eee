//! Keeps a session with one server on a connection that works. It is a state machine, and knows nothing
//! of requests.
//!
//! ```text
//!  Lost -> Dialing -> Greeting -> Up          a break, or a silence that a new dial gets past
//!   ^         ^---Pausing--+       |
//!   +----------------------+-------+--> Gone
//! ```

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use sparsewire_protocol::{ServerId, Welcome};

use crate::network::{Abilities, ConnectionId};
use crate::{Error, ErrorKind, Result};

/// How long to keep trying after a connection breaks. It is how late a server's death is
/// reported, and it is well inside the server's grace period.
const RETRY_TIME: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// No shorter silence is a reason to try a new connection, unless the client's time-out is short.
const SHORTEST_SILENCE: Duration = Duration::from_secs(1);

/// What the driver is to do.
pub(crate) enum Action {
    Dial(ConnectionId),
    /// Send a hello, which resumes the session of this incarnation if there is one.
    Greet(ConnectionId, Option<u64>),
    Close(ConnectionId),
}

pub(crate) type Actions = VecDeque<Action>;

/// What a change of the connection means for requests.
pub(crate) enum Transition {
    /// They can be sent.
    Up { is_resumed: bool },
    /// Those in flight have to be sent again.
    Down,
    /// They fail.
    Lost(Error),
    /// They fail, though the connection stays.
    Silent(Error),
}

enum State {
    Dialing,
    Greeting {
        deadline: Option<Instant>,
    },
    Pausing {
        until: Instant,
    },
    Up,
    /// The server could not be reached. The next request tries once more.
    Lost,
    /// The session cannot be resumed, for this reason.
    Gone(Error),
}

/// Why a connection is being made, which says what follows a failure.
enum Purpose {
    Once,
    /// `cause` has broken the last one.
    Retry {
        cause: Error,
        until: Instant,
        pause: Duration,
    },
    /// The last one is silent. If the server is only slow, it must not see that one end before the new
    /// one has taken over: that would start this client's grace period.
    Replace,
}

/// What has been done about a server's silence: a network can drop a connection without a word,
/// and then only a new one gets through.
#[derive(Clone, Copy)]
enum Probe {
    /// This many attempts to connect have failed during the silence.
    Due(u32),
    Dialing {
        failed: u32,
    },
    /// The connection has been replaced, so the silence is the server's own.
    Done,
}

pub(crate) struct Connection {
    server: ServerId,
    /// For a cluster's shard, how long to keep trying: another server may be about to take it over.
    persistence: Option<Duration>,
    state: State,
    purpose: Purpose,
    dials: u64,
    dialing: Option<ConnectionId>,
    current: Option<ConnectionId>,
    replaced: Option<ConnectionId>,
    abilities: Abilities,
    /// That of the server process that holds the session.
    welcome: Option<Welcome>,
    probe: Probe,
    /// The server has shown a sign of life since the last [`check`](Self::check).
    is_heard: bool,
    /// Its last sign of life.
    heard_at: Instant,
    /// The same, or when it last owed no reply.
    quiet_since: Instant,
    /// The backlog at the last check. Its shrinking is a sign of life too.
    backlog_bytes: usize,
}

impl Connection {
    /// One that is [gone](Self::end) for `reason`, until it is [opened](Self::open).
    pub fn new(
        server: ServerId,
        persistence: Option<Duration>,
        reason: Error,
        now: Instant,
    ) -> Self {
        Self {
            server,
            persistence,
            state: State::Gone(reason),
            purpose: Purpose::Once,
            dials: 0,
            dialing: None,
            current: None,
            replaced: None,
            abilities: Abilities::default(),
            welcome: None,
            probe: Probe::Due(0),
            is_heard: true,
            heard_at: now,
            quiet_since: now,
            backlog_bytes: 0,
        }
    }

    /// The same, with dials whose numbers follow `number`.
    pub fn after(self, number: u64) -> Self {
        Self {
            dials: number,
            ..self
        }
    }

    /// Starts a new session.
    pub fn open(&mut self, actions: &mut Actions) {
        self.close_all(actions);
        (self.welcome, self.state, self.is_heard) = (None, State::Lost, true);
        _ = self.demand(actions);
    }

    /// Leaves the server that it has, or is trying, for the one that its address now names.
    pub fn redirect(&mut self, now: Instant, actions: &mut Actions) -> Option<Transition> {
        let cause = Error::new(ErrorKind::Disconnected, "the shard has another primary");
        // What is sent again gets its full time.
        self.is_heard = true;
        (!matches!(self.state, State::Gone(_))).then(|| self.retry(cause, now, actions))
    }

    /// The time since its last sign of life, or since it was opened.
    pub fn silence(&self, now: Instant) -> Duration {
        now - self.heard_at
    }

    pub fn shares_memory(&self) -> bool {
        self.up().is_some() && self.abilities.shares_memory
    }

    /// What became of [opening](Self::open) it, once that is known.
    pub fn outcome(&self) -> Option<Result<(Welcome, Abilities)>> {
        match (self.welcome, &self.state) {
            (Some(welcome), _) => Some(Ok((welcome, self.abilities.clone()))),
            (None, State::Gone(error)) => Some(Err(error.clone())),
            (None, _) => None,
        }
    }

    /// The connection that requests go by, if it is up.
    #[inline]
    pub fn up(&self) -> Option<ConnectionId> {
        self.current.filter(|_| matches!(self.state, State::Up))
    }

    /// Whether messages by `id` count, and if so whether the next is a welcome.
    #[inline]
    pub fn is_greeting_on(&self, id: ConnectionId) -> Option<bool> {
        (self.current == Some(id)).then_some(!matches!(self.state, State::Up))
    }

    /// Whether it gets nowhere unless someone drives.
    pub fn is_connecting(&self) -> bool {
        self.dialing.is_some()
            || matches!(self.state, State::Greeting { .. } | State::Pausing { .. })
    }

    /// When its pause ends.
    pub fn next_dial(&self) -> Option<Instant> {
        match self.state {
            State::Pausing { until } => Some(until),
            _ => None,
        }
    }

    pub fn max_request_bytes(&self) -> usize {
        self.welcome
            .map_or(usize::MAX, |welcome| welcome.max_request_bytes)
    }

    /// A request is waiting. Fails if it can never be sent.
    pub fn demand(&mut self, actions: &mut Actions) -> Result<()> {
        match &self.state {
            State::Gone(error) => return Err(error.clone()),
            State::Lost => {
                (self.state, self.purpose) = (State::Dialing, Purpose::Once);
                self.dial(actions);
            }
            _ => {}
        }
        Ok(())
    }

    /// The server has only now come to owe a reply.
    #[inline]
    pub fn expect_reply(&mut self) {
        self.is_heard = true;
    }

    /// The server has spoken, so the connection needs no replacement.
    #[inline]
    pub fn hear(&mut self, actions: &mut Actions) {
        self.is_heard = true;
        if matches!(self.probe, Probe::Dialing { .. }) {
            actions.extend(self.dialing.take().map(Action::Close));
            self.probe = Probe::Due(0);
        }
    }

    fn dial(&mut self, actions: &mut Actions) {
        self.dials += 1;
        let id = ConnectionId {
            server: self.server,
            number: self.dials,
        };
        actions.extend(self.dialing.replace(id).map(Action::Close));
        actions.push_back(Action::Dial(id));
    }

    fn close_all(&mut self, actions: &mut Actions) {
        let open = [&mut self.dialing, &mut self.current, &mut self.replaced];
        actions.extend(open.into_iter().filter_map(Option::take).map(Action::Close));
        if matches!(self.probe, Probe::Dialing { .. }) {
            self.probe = Probe::Due(0);
        }
    }

    /// Ends the session for good.
    pub fn end(&mut self, reason: Error, actions: &mut Actions) -> Transition {
        self.close_all(actions);
        self.state = State::Gone(reason.clone());
        Transition::Lost(reason)
    }

    pub fn dialed(
        &mut self,
        id: ConnectionId,
        result: Result<Abilities>,
        now: Instant,
        timeout: Duration,
        actions: &mut Actions,
    ) -> Option<Transition> {
        self.dialing.take_if(|dialing| *dialing == id)?;
        if let Probe::Dialing { failed } = self.probe {
            if result.is_err() {
                self.probe = Probe::Due(failed + 1);
                actions.push_back(Action::Close(id));
                return None;
            }
            (self.probe, self.purpose, self.replaced) =
                (Probe::Done, Purpose::Replace, self.current.take());
        }
        match result {
            Ok(abilities) => self.abilities = abilities,
            Err(error) => return Some(self.fail_attempt(error, now, actions)),
        }
        (self.current, self.state) = (
            Some(id),
            State::Greeting {
                deadline: now.checked_add(timeout),
            },
        );
        actions.push_back(Action::Greet(
            id,
            self.welcome.map(|welcome| welcome.incarnation),
        ));
        Some(Transition::Down)
    }

    pub fn welcomed(
        &mut self,
        welcome: Result<Welcome>,
        now: Instant,
        actions: &mut Actions,
    ) -> Transition {
        match welcome {
            Ok(welcome) => {
                actions.extend(self.replaced.take().map(Action::Close));
                if matches!(self.purpose, Purpose::Replace) {
                    // What is sent again gets its full time.
                    self.quiet_since = now;
                }
                self.state = State::Up;
                Transition::Up {
                    is_resumed: self.welcome.replace(welcome).is_some(),
                }
            }
            Err(error) => self.fail_attempt(error, now, actions),
        }
    }

    /// See [`Network`](crate::network::Network) for the kinds of `error`.
    pub fn broke(
        &mut self,
        id: ConnectionId,
        error: Error,
        now: Instant,
        actions: &mut Actions,
    ) -> Option<Transition> {
        if self.current != Some(id) {
            actions.extend(
                self.replaced
                    .take_if(|replaced| *replaced == id)
                    .map(Action::Close),
            );
            return None;
        }
        let has_shut_down = error.kind() == ErrorKind::Closed;
        let error = if has_shut_down {
            Error::new(ErrorKind::Disconnected, "it has shut down")
        } else {
            error
        };
        Some(match self.state {
            State::Up if has_shut_down && self.persistence.is_none() => {
                self.give_up(error, actions)
            }
            State::Up => self.retry(error, now, actions),
            _ => self.fail_attempt(error, now, actions),
        })
    }

    fn retry(&mut self, cause: Error, now: Instant, actions: &mut Actions) -> Transition {
        self.close_all(actions);
        (self.state, self.purpose) = (
            State::Dialing,
            Purpose::Retry {
                cause,
                until: now + self.persistence.unwrap_or(RETRY_TIME),
                pause: FIRST_PAUSE,
            },
        );
        self.dial(actions);
        Transition::Down
    }

    fn give_up(&mut self, error: Error, actions: &mut Actions) -> Transition {
        if self.welcome.is_none() {
            return self.end(error, actions);
        }
        self.close_all(actions);
        self.state = State::Lost;
        Transition::Lost(error)
    }

    fn fail_attempt(&mut self, error: Error, now: Instant, actions: &mut Actions) -> Transition {
        let may_pass = self.persistence.is_some()
            && matches!(
                error.kind(),
                ErrorKind::Moved | ErrorKind::Disconnected | ErrorKind::TimedOut
            );
        if (self.welcome.is_none() && !may_pass)
            || matches!(
                error.kind(),
                ErrorKind::ServerRestarted | ErrorKind::OutcomeUnknown
            )
        {
            return self.end(error, actions);
        }
        actions.extend(self.current.take().map(Action::Close));
        match &mut self.purpose {
            Purpose::Once if may_pass => {
                self.retry(error.with_kind(ErrorKind::Disconnected), now, actions)
            }
            Purpose::Once => self.give_up(error, actions),
            Purpose::Retry { until, pause, .. } if now < *until => {
                self.state = State::Pausing {
                    until: now + *pause,
                };
                *pause = LONGEST_PAUSE.min(*pause * 2);
                Transition::Down
            }
            Purpose::Retry { cause, .. } => {
                let error = error
                    .with_kind(ErrorKind::Disconnected)
                    .context(format_args!("{cause}; reconnecting failed"));
                self.give_up(error, actions)
            }
            Purpose::Replace if error.kind() == ErrorKind::TimedOut => {
                self.state = State::Dialing;
                self.dial(actions);
                Transition::Down
            }
            Purpose::Replace => self.retry(error, now, actions),
        }
    }

    /// Looks at its deadlines. A server answers in order and speaks up for parked requests, so it is
    /// never silent for long while it owes a reply.
    pub fn check(
        &mut self,
        now: Instant,
        timeout: Duration,
        is_owed: bool,
        backlog_bytes: usize,
        actions: &mut Actions,
    ) -> Option<Transition> {
        let silence = || Error::new(ErrorKind::TimedOut, format!("no answer within {timeout:?}"));
        match self.state {
            State::Greeting {
                deadline: Some(deadline),
            } if now >= deadline => return Some(self.fail_attempt(silence(), now, actions)),
            State::Pausing { until } if now >= until => {
                self.state = State::Dialing;
                self.dial(actions);
            }
            _ => {}
        }
        let is_draining =
            (1..std::mem::replace(&mut self.backlog_bytes, backlog_bytes)).contains(&backlog_bytes);
        let is_heard = std::mem::take(&mut self.is_heard) || is_draining;
        if is_heard {
            self.heard_at = now;
        }
        if is_heard || !is_owed {
            self.quiet_since = now;
            if !matches!(self.probe, Probe::Dialing { .. }) {
                self.probe = Probe::Due(0);
            }
        } else if now - self.quiet_since >= timeout {
            return Some(Transition::Silent(silence()));
        } else if let (State::Up, Probe::Due(failed)) = (&self.state, self.probe)
            && !self.abilities.shares_memory
            && (now - self.quiet_since) / (failed + 1) >= self.patience(timeout)
        {
            self.probe = Probe::Dialing { failed };
            self.dial(actions);
        }
        None
    }

    /// How long a silence makes a client with this time-out try a new connection. It has to be back
    /// before the server gives the old one up, and that counts from their last exchange.
    fn patience(&self, timeout: Duration) -> Duration {
        let servers =
            Duration::from_millis(self.welcome.map_or(u64::MAX, |welcome| welcome.timeout_ms));
        let left = (servers / 3 * 2).saturating_sub(self.quiet_since - self.heard_at);
        left.max(SHORTEST_SILENCE).min(timeout / 3)
    }
}
