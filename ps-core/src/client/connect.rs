//! Opens a session on a server, and resumes it when its connection breaks.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use sparsewire_transport::{self as transport, Channel, ChannelId};

use super::call::Answer;
use super::driver::Driver;
use super::exchange::{Exchange, Turn, closed};
use super::link::{LinkState, Probe, RequestId};
use crate::wire::{Buffer, Control, Op, VERSION, Welcome};
use crate::{Error, ErrorKind, Result};

/// How long to keep trying after a connection breaks. It is how late a server's death is
/// reported, and it is well inside the server's grace period.
const HEALING_TIME: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

impl Exchange {
    /// Connects and says hello as `client`, once. Returns the server's welcome and the transport's
    /// name.
    pub fn establish(&self, server: usize, client: u64) -> Result<(Welcome, String)> {
        let channel = self.dial(server)?;
        self.greet(self.enter_as(client)?, server, channel)
    }

    /// Ends the links that were never established, so that no goodbye waits for them.
    pub fn give_up_the_rest(&self, error: &Error) {
        let Ok(mut turn) = self.enter() else {
            return;
        };
        for link in turn.links.iter_mut().filter(|it| it.incarnation.is_none()) {
            link.state = LinkState::Gone(error.clone());
        }
    }

    fn dial(&self, server: usize) -> Result<Channel> {
        let config = &self.config;
        Ok(self
            .poller
            .connect(&config.servers[server], &config.transport)?)
    }

    /// Takes the lock, unless the client has since reconnected under another id.
    fn enter_as(&self, client: u64) -> Result<Turn<'_>> {
        Some(self.enter()?)
            .filter(|_| self.client() == client)
            .ok_or_else(closed)
    }

    fn greet(
        &self,
        mut turn: Turn<'_>,
        server: usize,
        channel: Channel,
    ) -> Result<(Welcome, String)> {
        let (client, transport) = (self.client(), channel.transport().to_owned());
        let resume = turn.links[server].incarnation;
        let mut hello = Buffer::default();
        hello.set_json(
            Op::Control,
            &Control::Hello {
                version: VERSION,
                client,
                job: self.config.job.clone(),
                resume,
            },
        );
        let id = turn.poller.insert(channel)?;
        turn.adopt(server, id);
        turn.links[server].welcome = None;
        if let Some(Err(error)) = turn
            .poller
            .channel(id)
            .map(|channel| channel.post(&[hello.bytes()]))
        {
            turn.connection_failed(server, error);
        }
        let timeout = turn.timeout;
        let answered =
            |driver: &Driver| driver.links[server].welcome.is_some() || self.client() != client;
        let waited = turn.wait(
            Instant::now().checked_add(timeout),
            resume.is_none(),
            None,
            answered,
        );
        if self.client() != client {
            return Err(closed());
        }
        let silence = || Error::new(ErrorKind::TimedOut, format!("no answer within {timeout:?}"));
        let link = &mut turn.links[server];
        match waited.and_then(|_| link.welcome.take().unwrap_or_else(|| Err(silence()))) {
            // The connection can break again between the welcome and this thread's turn.
            Ok(_) if link.channel.is_none() => {
                Err(Error::new(ErrorKind::Disconnected, "the connection broke"))
            }
            Ok(welcome) => {
                (link.state, link.incarnation) = (LinkState::Up, Some(welcome.incarnation));
                link.max_request_bytes = welcome.max_request_bytes;
                link.server_timeout = Duration::from_millis(welcome.timeout_ms);
                self.reachable[server].store(true, SeqCst);
                turn.send(server);
                let keys: Vec<usize> = turn.calls.iter().map(|(key, _)| key).collect();
                keys.into_iter().for_each(|key| turn.leave(key));
                Ok((welcome, transport))
            }
            Err(error) => {
                turn.drop_channel(server);
                Err(error)
            }
        }
    }

    /// Replaces a silent connection, if a new one gets through while it is still silent. `failed`
    /// counts the earlier attempts.
    fn probe(&self, server: usize, client: u64, silent: Option<ChannelId>, failed: u32) {
        let dialed = self.dial(server);
        let Ok(mut turn) = self.enter_as(client) else {
            return;
        };
        let link = &mut turn.links[server];
        let is_needed = link.probe == Probe::Dialing { is_needed: true } && link.channel == silent;
        link.probe = Probe::Due(if is_needed { failed + 1 } else { 0 });
        let (Ok(channel), true) = (dialed, is_needed) else {
            return;
        };
        (link.probe, link.state) = (Probe::Done, LinkState::Connecting);
        // If the server is only slow, it must not see the old connection end before the new one has
        // taken over: that would start this client's grace period.
        let _old = link.channel.take().and_then(|id| turn.poller.remove(id));
        turn.drop_channel(server);
        let mut result = self.greet(turn, server, channel);
        while result
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::TimedOut)
        {
            result = match self.enter_as(client).map(drop) {
                Ok(()) => self.establish(server, client),
                Err(_) => return,
            };
        }
        match (result, self.enter_as(client)) {
            (Ok(_), Ok(mut turn)) => {
                // What is sent again gets its full time.
                turn.links[server].quiet_since = Instant::now();
                self.count_resumption(server);
            }
            (Err(error), Ok(mut turn)) => turn.heal(server, Some(error)),
            (_, Err(_)) => {}
        }
    }

    fn count_resumption(&self, server: usize) {
        let server = &self.config.servers[server];
        tracing::info!(server, "resumed the session on a new connection");
        self.counters.reconnects.fetch_add(1, Relaxed);
    }

    /// Tries to resume until `deadline`, and at least once.
    fn resume(&self, server: usize, client: u64, deadline: Instant, cause: Option<Error>) {
        let mut pause = Duration::from_millis(1);
        loop {
            let Err(error) = self.establish(server, client) else {
                return self.count_resumption(server);
            };
            let is_final = matches!(
                error.kind(),
                ErrorKind::ServerRestarted | ErrorKind::OutcomeUnknown | ErrorKind::Closed
            );
            if is_final || Instant::now() >= deadline {
                let error = match cause {
                    Some(cause) if !is_final => error
                        .with_kind(ErrorKind::Disconnected)
                        .context(format_args!("{cause}; reconnecting failed")),
                    _ => error,
                };
                if let Ok(mut turn) = self.enter_as(client) {
                    turn.give_up(server, error, is_final);
                }
                return;
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

impl Driver {
    pub fn drop_channel(&mut self, server: usize) {
        self.exchange
            .upgrade()
            .inspect(|exchange| exchange.reachable[server].store(false, SeqCst));
        let link = &mut self.links[server];
        link.channel
            .take()
            .and_then(|channel| self.poller.remove(channel));
        link.requeue();
        // A grant ends with its connection, so a request that names one cannot be sent again.
        let names_a_grant =
            |id: &mut RequestId| self.calls[id.call].requests()[id.number].is(Op::PullInto);
        let mut queue = Vec::from(std::mem::take(&mut link.queue));
        let void: Vec<_> = queue.extract_if(.., names_a_grant).collect();
        link.queue = queue.into();
        let error = link.blame(Error::new(ErrorKind::Disconnected, "the connection broke"));
        void.into_iter()
            .for_each(|id| self.answer(id, Answer::Lost(error.clone())));
    }

    pub fn connection_failed(&mut self, server: usize, error: transport::Error) {
        if error.kind() == transport::ErrorKind::Closed {
            self.give_up(
                server,
                Error::new(ErrorKind::Disconnected, "it has shut down"),
                false,
            );
        } else if matches!(self.links[server].state, LinkState::Connecting) {
            self.give_up(server, error.into(), false);
        } else {
            self.heal(server, Some(error.into()));
        }
    }

    /// Starts a thread that resumes the session: patiently if `cause` has just broken the
    /// connection, and else with a single attempt. Unanswered requests are then sent again.
    pub fn heal(&mut self, server: usize, cause: Option<Error>) {
        self.drop_channel(server);
        self.links[server].state = LinkState::Connecting;
        let deadline = Instant::now() + cause.as_ref().map_or(Duration::ZERO, |_| HEALING_TIME);
        let resume =
            move |exchange: &Exchange, client| exchange.resume(server, client, deadline, cause);
        if let Err(error) = self.in_background(resume) {
            let message = format!("cannot start a thread to reconnect: {error}");
            self.give_up(server, Error::new(ErrorKind::Disconnected, message), false);
        }
    }

    /// Starts a thread that tries a new connection to a server that is silent.
    pub fn probe(&mut self, server: usize, failed: u32) {
        let silent = self.links[server].channel;
        let probe =
            move |exchange: &Exchange, client| exchange.probe(server, client, silent, failed);
        self.links[server].probe = match self.in_background(probe) {
            Ok(()) => Probe::Dialing { is_needed: true },
            Err(_) => Probe::Due(failed + 1),
        };
    }

    /// Starts a thread that finishes the change `id` for a server that has asked, unless one runs.
    pub fn settle_change(&self, id: u64) {
        let Some(exchange) = self.exchange.upgrade() else {
            return;
        };
        if !exchange.is_settling.swap(true, SeqCst)
            && self
                .in_background(move |exchange, _| exchange.settle_change_for_server(id))
                .is_err()
        {
            exchange.is_settling.store(false, SeqCst);
        }
    }

    /// Runs `work` on a thread of its own, and gives it the client's id as it is now.
    fn in_background(
        &self,
        work: impl FnOnce(&Exchange, u64) + Send + 'static,
    ) -> std::io::Result<()> {
        let Some(exchange): Option<Arc<Exchange>> = self.exchange.upgrade() else {
            return Ok(());
        };
        let client = exchange.client();
        let thread = std::thread::Builder::new().name("sw-reconnect".into());
        thread.spawn(move || work(&exchange, client)).map(drop)
    }

    /// Ends the connection and fails its requests. Unless it `is_final`, a later one tries again.
    pub fn give_up(&mut self, server: usize, error: Error, is_final: bool) {
        let link = &mut self.links[server];
        let greeting = matches!(link.state, LinkState::Connecting) && link.channel.is_some();
        self.drop_channel(server);
        self.news = true;
        let link = &mut self.links[server];
        if greeting {
            // The connecting thread decides what follows. A refusal that came first says more.
            link.welcome.get_or_insert(Err(error));
            return;
        }
        let error = link.blame(error);
        link.state = if is_final {
            LinkState::Gone(error.clone())
        } else {
            LinkState::Lost
        };
        self.fail_all(server, &error);
    }
}
