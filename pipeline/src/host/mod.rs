//! Runs a service for the threads of this process and for the connections of others.
//!
//! One thread at a time serves the connections. That is normally the keeper, a thread of the host's
//! own. But handing each item from the keeper to a caller costs two wake-ups and a third core, so a
//! caller that comes straight back for more is lent the network and serves everyone itself. The
//! keeper takes it back once such callers have stayed away for [`LEASE`].

mod network;
mod service;

use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use sparsewire_transport::PollerHandle;

use network::{Input, Network};
pub(crate) use service::{Caller, ClientId, OWN_PROCESS, Replies, Service, take};

use crate::wait::Wait;
use crate::wire::{Frame, Kind, Op};
use crate::{Config, Error, Result, lock};

/// A call this soon after the last one ended comes from a thread that does little else.
const EAGER: Duration = Duration::from_micros(200);
/// The longest that connections go unserved after such a thread has turned to other work.
const LEASE: Duration = Duration::from_millis(1);
const KEEPER_SLEEP: Duration = Duration::from_secs(60);

pub(crate) struct Host {
    shared: Arc<Shared>,
    keeper: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    state: Mutex<State>,
    /// Ends the sleep of whoever is serving the network.
    waker: Option<PollerHandle>,
}

struct State {
    service: Box<dyn Service>,
    /// What the service has just said.
    replies: Replies,
    /// Replies that wait for the network.
    unsent: Replies,
    waiters: Vec<Waiter>,
    requests: u64,
    /// Absent while someone serves it, and for a host that does not listen.
    network: Option<Box<Network>>,
    server: Option<Server>,
    lent_until: Instant,
    returned_at: Instant,
    /// The keeper, while it sleeps until a caller has done with the network.
    parked_keeper: Option<Thread>,
    farewell: Option<Frame>,
}

/// A thread of this process, in a call.
struct Waiter {
    caller: Caller,
    thread: Thread,
    reply: Option<Frame>,
}

/// Who is serving the network.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Server {
    Keeper,
    Caller(Caller),
}

type Locked<'a> = MutexGuard<'a, State>;

impl Host {
    /// Starts a host, and returns its address too if it listens.
    pub fn start(
        kind: Kind,
        service: impl Service + 'static,
        listen: Option<&str>,
        config: &Config,
    ) -> Result<(Self, Option<String>)> {
        let (network, address) = listen
            .map(|address| Network::bind(kind, address, config))
            .transpose()?
            .unzip();
        let now = Instant::now();
        let shared = Arc::new(Shared {
            waker: network.as_ref().map(Network::waker),
            state: Mutex::new(State {
                service: Box::new(service),
                replies: Vec::new(),
                unsent: Vec::new(),
                waiters: Vec::new(),
                requests: 0,
                network: network.map(Box::new),
                server: None,
                lent_until: now,
                returned_at: now,
                parked_keeper: None,
                farewell: None,
            }),
        });
        let keeper = listen.map(|_| {
            let shared = shared.clone();
            crate::spawn("sw-pipeline", move || shared.keep())
        });
        Ok((
            Self {
                keeper: Mutex::new(keeper.transpose()?),
                shared,
            },
            address,
        ))
    }

    /// Makes a request on behalf of this thread, and waits for the reply.
    pub fn call(&self, request: Frame, timeout: Duration) -> Result<Frame> {
        let shared = &*self.shared;
        let mut wait = Wait::new(timeout);
        let mut state = lock(&shared.state);
        if let Some(farewell) = &state.farewell {
            return Ok(farewell.clone());
        }
        let is_eager = wait.start.saturating_duration_since(state.returned_at) < EAGER;
        if is_eager {
            state.lent_until = wait.start + LEASE;
        }
        state.requests += 1;
        let caller = Caller {
            client: OWN_PROCESS,
            channel: None,
            request: state.requests,
        };
        state.waiters.push(Waiter {
            caller,
            thread: thread::current(),
            reply: None,
        });
        shared.tell(&mut state, |service, replies| {
            service.request(caller, request, replies)
        });

        let (mut now, mut has_waited, mut is_interrupted) = (wait.start, false, false);
        loop {
            let reply = state.reply_to(caller).map(|reply| reply.op);
            if reply.is_none_or(|op| op == Op::Item) && wait.is_check_due(now, reply.is_some()) {
                state.wake_keeper();
                drop(state);
                is_interrupted = wait.check();
                state = lock(&shared.state);
                if is_interrupted {
                    break;
                }
            } else if reply.is_some() || has_waited && wait.left(now).is_zero() {
                break;
            } else {
                state = shared.sleep(state, caller, is_eager, wait.slice(now));
                has_waited = true;
            }
            now = Instant::now();
        }

        if state.reply_to(caller).is_none() {
            shared.tell(&mut state, |service, replies| {
                service.cancel(caller, replies)
            });
        }
        let at = state
            .waiters
            .iter()
            .position(|waiter| waiter.caller == caller);
        let reply = at.and_then(|at| state.waiters.swap_remove(at).reply);
        let reply = reply.expect("a request is either answered or can be cancelled");
        if reply.op == Op::Item {
            shared.tell(&mut state, |service, replies| {
                service.settle(caller, !is_interrupted, replies)
            });
        }
        if !has_waited || !state.unsent.is_empty() {
            state = shared.serve(state, Server::Caller(caller), Duration::ZERO);
        }
        state.returned_at = Instant::now();
        if is_eager {
            state.lent_until = state.returned_at + LEASE;
        }
        state.wake_keeper();
        if is_interrupted && reply.op != Op::Done {
            return Err(Error::interrupted());
        }
        Ok(reply)
    }

    /// Answers everyone, now and from now on, with the service's farewell, and stops listening.
    pub fn shut_down(&self) {
        let mut state = lock(&self.shared.state);
        let farewell = state.service.farewell();
        let State {
            waiters,
            farewell: last_words,
            ..
        } = &mut *state;
        let farewell = last_words.get_or_insert(farewell);
        for waiter in waiters {
            waiter.reply.get_or_insert_with(|| farewell.clone());
            waiter.thread.unpark();
        }
        drop(state);
        self.shared.wake_server();
        if let Some(keeper) = lock(&self.keeper).take() {
            keeper.thread().unpark();
            let _ = keeper.join();
        }
    }
}

impl Shared {
    fn wake_server(&self) {
        self.waker.iter().for_each(PollerHandle::wake);
    }

    /// Tells the service something, and passes on its replies.
    fn tell(&self, state: &mut State, news: impl FnOnce(&mut dyn Service, &mut Replies)) {
        news(&mut *state.service, &mut state.replies);
        let mut concerns_server = false;
        for (caller, reply) in state.replies.drain(..) {
            if caller.channel.is_some() {
                state.unsent.push((caller, reply));
                concerns_server = true;
            } else if let Some(waiter) = state.waiters.iter_mut().find(|w| w.caller == caller) {
                waiter.reply = Some(reply);
                waiter.thread.unpark();
                concerns_server |= state.server == Some(Server::Caller(caller));
            }
        }
        if concerns_server && state.server.is_some() {
            self.wake_server();
        }
    }

    /// Lets up to `timeout` pass for a caller, serving the network if that is free.
    fn sleep<'a>(
        &'a self,
        state: Locked<'a>,
        caller: Caller,
        is_eager: bool,
        timeout: Duration,
    ) -> Locked<'a> {
        if state.network.is_some() {
            return self.serve(state, Server::Caller(caller), timeout);
        }
        if is_eager && state.server == Some(Server::Keeper) && Instant::now() < state.lent_until {
            self.wake_server();
        }
        drop(state);
        thread::park_timeout(timeout);
        lock(&self.state)
    }

    /// If the network is free: sends what is unsent, polls once, and answers what that brought.
    fn serve<'a>(&'a self, mut state: Locked<'a>, server: Server, timeout: Duration) -> Locked<'a> {
        let Some(mut network) = state.network.take() else {
            return state;
        };
        let mut timeout = Some(timeout);
        while timeout.is_some() || !state.unsent.is_empty() {
            let mut unsent = std::mem::take(&mut state.unsent);
            state.server = Some(server);
            drop(state);
            unsent
                .drain(..)
                .for_each(|(caller, reply)| network.reply(caller, reply));
            if let Some(timeout) = timeout.take().filter(|_| network.inputs.is_empty()) {
                network.poll(timeout);
            }
            state = lock(&self.state);
            state.server = None;
            if state.unsent.is_empty() {
                // It is kept for its memory.
                state.unsent = unsent;
            }
            if state.farewell.is_some() {
                network.inputs.clear();
            }
            for input in network.inputs.drain(..) {
                self.tell(&mut state, |service, replies| match input {
                    Input::Request(caller, request) => service.request(caller, request, replies),
                    Input::Cancel(caller) => service.cancel(caller, replies),
                    Input::Taken(caller) => service.settle(caller, true, replies),
                    Input::Abandoned(caller) => service.abandon(caller, replies),
                    Input::Left(client, death) => service.left(client, death, replies),
                });
            }
        }
        state.network = Some(network);
        state
    }

    /// The keeper's life.
    fn keep(&self) {
        let mut state = lock(&self.state);
        loop {
            if let Some(farewell) = state.farewell.clone()
                && let Some(mut network) = state.network.take()
            {
                let unsent = std::mem::take(&mut state.unsent);
                drop(state);
                unsent
                    .into_iter()
                    .for_each(|(caller, reply)| network.reply(caller, reply));
                return network.shut_down(&farewell);
            }
            let mut pause = state.lent_until.saturating_duration_since(Instant::now());
            if pause.is_zero() && state.network.is_some() {
                state = self.serve(state, Server::Keeper, KEEPER_SLEEP);
                if Instant::now() < state.lent_until {
                    let heir = state.waiters.iter().rfind(|waiter| waiter.reply.is_none());
                    heir.iter().for_each(|heir| heir.thread.unpark());
                }
                continue;
            }
            if pause.is_zero() {
                (state.parked_keeper, pause) = (Some(thread::current()), KEEPER_SLEEP);
            }
            drop(state);
            thread::park_timeout(pause);
            state = lock(&self.state);
        }
    }
}

impl State {
    fn reply_to(&self, caller: Caller) -> Option<&Frame> {
        self.waiters
            .iter()
            .find(|waiter| waiter.caller == caller)?
            .reply
            .as_ref()
    }

    fn wake_keeper(&mut self) {
        if self.network.is_some() {
            self.parked_keeper.take().iter().for_each(Thread::unpark);
        }
    }
}
