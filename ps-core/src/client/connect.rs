//! Opens a session on a server, and resumes it when its connection breaks.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use sparsewire_transport as transport;

use super::call::Answer;
use super::driver::Driver;
use super::exchange::Exchange;
use super::link::{LinkState, RequestId};
use crate::wire::{Buffer, Control, Op, VERSION, Welcome};
use crate::{Error, ErrorKind, Result};

/// How long to keep trying after a connection breaks. It is how late a server's death is
/// reported, and it is well inside the server's grace period.
const HEALING_TIME: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

impl Exchange {
    /// Connects and says hello, once. Returns the server's welcome and the transport's name.
    pub fn establish(&self, server: usize) -> Result<(Welcome, String)> {
        let channel = self
            .poller
            .connect(&self.config.servers[server], &self.config.transport)?;
        let transport = channel.transport().to_owned();
        let mut turn = self.enter()?;
        let resume = turn.links[server].incarnation;
        let mut hello = Buffer::default();
        hello.set_json(
            Op::Control,
            &Control::Hello {
                version: VERSION,
                client: self.client,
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
        let answered = |driver: &Driver| driver.links[server].welcome.is_some();
        let waited = turn.wait(
            Instant::now().checked_add(timeout),
            resume.is_none(),
            None,
            answered,
        );
        let silence = || Error::new(ErrorKind::TimedOut, format!("no answer within {timeout:?}"));
        let link = &mut turn.links[server];
        match waited.and_then(|_| link.welcome.take().unwrap_or_else(|| Err(silence()))) {
            // The connection can break again between the welcome and this thread's turn.
            Ok(_) if link.channel.is_none() => {
                Err(Error::new(ErrorKind::Disconnected, "the connection broke"))
            }
            Ok(welcome) => {
                (link.state, link.incarnation) = (LinkState::Up, Some(welcome.incarnation));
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

    /// Tries to resume until `deadline`, and at least once.
    fn resume(&self, server: usize, deadline: Instant, cause: Option<Error>) {
        let mut pause = Duration::from_millis(1);
        loop {
            let Err(error) = self.establish(server) else {
                tracing::info!(
                    server = self.config.servers[server],
                    "resumed the session on a new connection"
                );
                self.counters.reconnects.fetch_add(1, Relaxed);
                return;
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
                if let Ok(mut turn) = self.enter() {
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
        let Some(exchange): Option<Arc<Exchange>> = self.exchange.upgrade() else {
            return;
        };
        let deadline = Instant::now() + cause.as_ref().map_or(Duration::ZERO, |_| HEALING_TIME);
        let thread = std::thread::Builder::new().name("sw-reconnect".into());
        if let Err(error) = thread.spawn(move || exchange.resume(server, deadline, cause)) {
            self.give_up(
                server,
                Error::new(
                    ErrorKind::Disconnected,
                    format!("cannot start a thread to reconnect: {error}"),
                ),
                false,
            );
        }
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
