//! Shares one [`Driver`] among threads.
//!
//! A caller that waits drives: it polls the connections with the lock held, and its own replies go
//! straight from the transport into its buffer. Another thread that wants the lock wakes the
//! poller, and the driver then steps back to follow on a condition variable. Whoever brings news
//! or leaves wakes the followers, and no one drives again until each has had its look.
//!
//! The progress thread drives only what callers leave behind.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, PoisonError};
use std::task::Waker;
use std::thread::{self, Thread, ThreadId};
use std::time::{Duration, Instant};

use sparsewire_protocol::{ClientId, ClusterMap, Holders, Op};
use sparsewire_transport::fork::Origin;
use sparsewire_transport::lock::{Mutex, MutexGuard};

use crate::call::{Call, Sink};
use crate::counters::Counters;
use crate::driver::Driver;
use crate::machine::{Machine, Own, closed};
use crate::network::Network;
use crate::recycle::Recycled;
use crate::sockets::Sockets;
use crate::{ClientConfig, Error, ErrorKind, Result};

/// The longest that a driver sleeps before it looks at deadlines and interrupts.
const SLICE: Duration = Duration::from_millis(50);
/// How often the progress thread looks at an idle client's connections, so that a broken one is
/// resumed within the server's grace period.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);

/// How long the progress thread leaves a streamed step to its caller, which as a rule is back by then for
/// the next forward pass. Two threads that fed the connections would take a core from the servers.
const CALLER_PATIENCE: Duration = Duration::from_micros(600);

pub(crate) struct Exchange {
    pub config: ClientConfig,
    /// The servers of a list, or the shards of a cluster.
    pub servers: usize,
    pub is_cluster: bool,
    pub counters: Arc<Counters>,
    /// Ends the driver's wait.
    waker: Waker,
    /// Whether a thread of its own drives while no caller does.
    pub has_thread: bool,
    origin: Origin,
    shared: Mutex<Shared>,
    woken: Condvar,
    /// Threads that wait for the lock, followers aside.
    entering: AtomicUsize,
    /// A caller has just left a streamed step.
    is_caller_due: AtomicBool,
}

struct Shared {
    driver: Driver,
    /// Threads that wait to be woken.
    followers: usize,
    /// Threads that have been woken and have not had their look.
    woken: usize,
    wakes: u64,
    /// The progress thread, until it has ended.
    progress: Option<Thread>,
    /// The thread that is joining the servers again, and alone may make calls until it has.
    reconnecting: Option<ThreadId>,
}

/// A thread's hold on the driver.
pub(crate) struct Turn<'a> {
    exchange: &'a Exchange,
    /// Absent only while the thread follows, or checks for an interrupt.
    shared: Option<MutexGuard<'a, Shared>>,
}

impl Exchange {
    /// An exchange with no connection yet. Without a `network` it uses the real one, and a thread.
    pub fn new(
        config: &ClientConfig,
        map: Option<ClusterMap>,
        network: Option<Box<dyn Network>>,
    ) -> Result<Arc<Self>> {
        let servers = map
            .as_ref()
            .map_or(config.servers.len(), |map| map.shards.len());
        let (is_cluster, has_thread) = (map.is_some(), network.is_none());
        let mut network = match network {
            Some(network) => network,
            None => Box::new(Sockets::new(&config.transport, servers)?),
        };
        let counters = Arc::new(Counters::new(servers));
        let machine = Machine::new(
            config,
            map,
            ClientId(network.random()?),
            counters.clone(),
            network.now(),
        );
        let exchange = Arc::new(Self {
            config: config.clone(),
            servers,
            is_cluster,
            counters,
            waker: network.waker(),
            has_thread,
            origin: Origin::current(),
            shared: Mutex::new(Shared {
                driver: Driver::new(machine, network, servers),
                followers: 0,
                woken: 0,
                wakes: 0,
                progress: None,
                reconnecting: None,
            }),
            woken: Condvar::new(),
            entering: AtomicUsize::new(0),
            is_caller_due: AtomicBool::new(false),
        });
        exchange.shared.lock().progress =
            has_thread.then(|| exchange.start_progress()).transpose()?;
        Ok(exchange)
    }

    /// The network that it was given, if any. It is shut down, and has no other handle.
    pub fn into_network(self: Arc<Self>) -> Option<Box<dyn Network>> {
        let exchange = Arc::into_inner(self).filter(|exchange| !exchange.has_thread)?;
        Some(exchange.shared.into_inner().driver.into_network())
    }

    pub fn holders(&self) -> Holders<'_> {
        if self.is_cluster {
            Holders::Shards
        } else {
            Holders::List(&self.config.servers)
        }
    }

    /// Makes an exchange that is shut down a new client, which only this thread may use until it
    /// has [rejoined](Self::note_rejoined).
    pub fn reopen(self: &Arc<Self>) -> Result<()> {
        let mut turn = self.enter_any()?;
        if self.has_thread && turn.shared().progress.is_none() {
            turn.shared().progress = Some(self.start_progress()?);
        }
        let client = ClientId(turn.random()?);
        turn.input(|machine| machine.reopen(client));
        turn.shared().reconnecting = Some(thread::current().id());
        Ok(())
    }

    pub fn note_rejoined(&self) -> Result<()> {
        self.enter()?.shared().reconnecting = None;
        Ok(())
    }

    fn start_progress(self: &Arc<Self>) -> Result<Thread> {
        // The thread's reference also keeps a forked child, where it does not run, from ever
        // dropping state that another thread may have been changing.
        let theirs = self.clone();
        let thread = thread::Builder::new()
            .name("sw-progress".into())
            .spawn(move || theirs.make_progress());
        let thread = thread.map_err(|error| {
            Error::new(ErrorKind::Other, format!("cannot start a thread: {error}"))
        })?;
        Ok(thread.thread().clone())
    }

    #[inline]
    pub fn check_origin(&self) -> Result<()> {
        if self.origin.is_inherited() {
            return Err(Error::new(
                ErrorKind::Forked,
                "this client belongs to the parent process; connect again after fork",
            ));
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.try_lock().unwrap_or_else(|| {
            self.entering.fetch_add(1, SeqCst);
            self.waker.wake_by_ref();
            let shared = self.shared.lock();
            self.entering.fetch_sub(1, SeqCst);
            shared
        })
    }

    /// Takes the lock, also of a closed client.
    fn enter_any(&self) -> Result<Turn<'_>> {
        self.check_origin()?;
        Ok(Turn {
            exchange: self,
            shared: Some(self.lock()),
        })
    }

    pub fn enter(&self) -> Result<Turn<'_>> {
        Some(self.enter_any()?)
            .filter(|turn| !turn.machine().is_closed())
            .ok_or_else(closed)
    }

    /// Makes a call and waits for its replies.
    pub fn run(&self, call: Recycled<Call>, sink: Sink<'_>) -> Result<Recycled<Call>> {
        self.enter()?.run(call, sink)
    }

    /// Sends control messages whose answers no one needs, unless the client is closed.
    pub fn notify(&self, notice: Recycled<Call>) {
        if let Ok(mut turn) = self.enter() {
            turn.input(|machine| machine.notify(notice));
        }
    }

    /// Makes a call that the caller will soon wait for, and so drives itself.
    pub fn begin(self: &Arc<Self>, call: Recycled<Call>) -> Result<Ticket> {
        let key = self.enter()?.admit(call)?;
        Ok(Ticket {
            exchange: self.clone(),
            key: Some(key),
        })
    }

    /// Makes a call that finishes whether or not the caller comes back.
    pub fn launch(self: &Arc<Self>, call: Recycled<Call>) -> Result<Ticket> {
        let mut turn = self.enter()?;
        let key = turn.admit(call)?;
        let has_backlog = turn.has_backlog(key);
        turn.input(|machine| machine.leave(key, has_backlog));
        Ok(Ticket {
            exchange: self.clone(),
            key: Some(key),
        })
    }

    /// Makes a call that no one will collect. Only the first of a step waits for room, so that nothing
    /// keeps the rest from following it.
    pub fn stream(&self, call: Recycled<Call>, is_first: bool) -> Result<()> {
        let mut turn = self.enter()?;
        if is_first {
            turn.await_room(&call)?;
        } else {
            turn.drive(Duration::ZERO, None);
        }
        let key = turn.submit(call);
        turn.abandon(key);
        Ok(())
    }

    /// Fails what is pending, drops the connections, and ends the progress thread. Returns the
    /// failure of a push that no one waited for.
    pub fn shut_down(&self) -> Option<Error> {
        let mut turn = self.enter().ok()?;
        turn.input(Machine::close);
        turn.input(Machine::take_deferred)
    }

    fn make_progress(&self) {
        loop {
            thread::park_timeout(IDLE_INTERVAL);
            while self.is_caller_due.swap(false, SeqCst) {
                thread::sleep(CALLER_PATIENCE);
            }
            // Whoever holds the lock wakes this thread again, if it leaves work behind.
            let Some(shared) = self.shared.try_lock() else {
                continue;
            };
            let mut turn = Turn {
                exchange: self,
                shared: Some(shared),
            };
            if turn.machine().is_closed() {
                turn.shared().progress = None;
                return;
            }
            let mut busy = true;
            while (busy || turn.machine().needs_driver())
                && !turn.must_yield()
                && turn.shared().followers == 0
            {
                let timeout = if turn.machine().needs_driver() {
                    SLICE
                } else {
                    Duration::ZERO
                };
                busy = turn.drive(timeout, None).0;
            }
            // Those it yields to hand the work back when they leave.
            turn.wake();
            turn.shared = None;
        }
    }
}

impl<'a> Turn<'a> {
    fn shared(&mut self) -> &mut MutexGuard<'a, Shared> {
        self.shared.as_mut().expect("the turn holds the lock")
    }

    fn must_yield(&mut self) -> bool {
        self.shared().woken > 0 || self.exchange.entering.load(SeqCst) > 0
    }

    fn wake(&mut self) {
        let shared = &mut **self.shared();
        shared.driver.input(Machine::take_news);
        if shared.followers > 0 {
            shared.woken += std::mem::take(&mut shared.followers);
            shared.wakes += 1;
            self.exchange.woken.notify_all();
        }
    }

    fn follow(&mut self) {
        let mut shared = self.shared.take().expect("the turn holds the lock");
        let wakes = shared.wakes;
        shared.followers += 1;
        let woken = self
            .exchange
            .woken
            .wait_while(shared, |shared| shared.wakes == wakes);
        self.shared
            .insert(woken.unwrap_or_else(PoisonError::into_inner))
            .woken -= 1;
    }

    /// Gives up the lock, having seen to it that someone takes over.
    fn release(&mut self) {
        if self.shared.is_none() {
            return;
        }
        self.wake();
        let unattended = self.machine().is_closed()
            || (self.shared().woken == 0 && self.machine().needs_driver());
        if unattended && self.machine().needs_driver_only_to_stream() {
            self.exchange.is_caller_due.store(true, SeqCst);
        }
        let progress = self
            .shared()
            .progress
            .as_ref()
            .filter(|_| unattended)
            .cloned();
        self.shared = None;
        progress.inspect(|thread| thread.unpark());
    }

    /// Drives or follows until `done`, and returns false if `deadline` comes first. Requests have
    /// deadlines of their own, so a wait for them needs none.
    pub fn wait(
        &mut self,
        deadline: Option<Instant>,
        interruptible: bool,
        mut own: Own<'_, '_>,
        done: impl Fn(&Machine) -> bool,
    ) -> Result<bool> {
        let mut slice_end = None;
        let mut timeout = if deadline.is_some() {
            Duration::ZERO
        } else {
            SLICE
        };
        while !done(self.machine()) {
            if self.machine().is_closed() {
                return Err(closed());
            }
            if self.input(Machine::take_news) {
                self.wake();
            }
            let now = if self.must_yield() {
                self.follow();
                self.now()
            } else {
                self.drive(timeout, own.as_mut().map(|(key, sink)| (*key, &mut **sink)))
                    .1
            };
            if done(self.machine()) {
                break;
            }
            if deadline.is_some_and(|deadline| now >= deadline) {
                return Ok(false);
            }
            if now >= *slice_end.get_or_insert(now + SLICE / 2) {
                slice_end = Some(now + SLICE / 2);
                self.wake();
                if let Some(interrupt) = self
                    .exchange
                    .config
                    .interrupt
                    .as_ref()
                    .filter(|_| interruptible)
                {
                    self.release();
                    let interrupted = interrupt();
                    self.shared = Some(self.exchange.lock());
                    if interrupted {
                        return Err(Error::new(
                            ErrorKind::Interrupted,
                            "the wait was interrupted",
                        ));
                    }
                }
            }
            timeout = deadline.map_or(SLICE, |deadline| (deadline - now).min(SLICE));
        }
        Ok(true)
    }

    /// Makes a call and waits for its replies.
    pub fn run(mut self, call: Recycled<Call>, sink: Sink<'_>) -> Result<Recycled<Call>> {
        let key = self.admit(call)?;
        self.finish(key, sink)
    }

    fn admit(&mut self, call: Recycled<Call>) -> Result<usize> {
        self.await_room(&call).map(|()| self.submit(call))
    }

    fn await_room(&mut self, call: &Call) -> Result<()> {
        // Nothing but another push may get to a server ahead of an earlier push's late visit.
        let is_push = call
            .requests()
            .first()
            .is_some_and(|request| request.is(Op::Push));
        let earlier = if is_push { 0 } else { self.machine().pushes() };
        self.wait(None, true, None, |machine| {
            machine.has_room() && machine.has_visited(earlier) && call.may_start()
        })?;
        if self
            .shared()
            .reconnecting
            .is_some_and(|id| id != thread::current().id())
        {
            let message = "another thread is reconnecting this client";
            return Err(Error::new(ErrorKind::Disconnected, message));
        }
        Ok(())
    }

    fn submit(&mut self, call: Recycled<Call>) -> usize {
        self.exchange
            .counters
            .requests
            .fetch_add(call.requests().len() as u64, Relaxed);
        self.exchange
            .counters
            .request_bytes
            .fetch_add(call.frame_bytes() as u64, Relaxed);
        self.input(|machine| machine.submit(call))
    }

    /// Waits until the call is answered, and returns false if `deadline` comes first.
    fn wait_for(
        &mut self,
        key: usize,
        deadline: Option<Instant>,
        own: Own<'_, '_>,
    ) -> Result<bool> {
        self.input(|machine| machine.set_awaited(key, deadline.is_none()));
        let waited = self.wait(deadline, true, own, |machine| {
            machine.call(key).unanswered == 0
        });
        self.input(|machine| machine.set_awaited(key, false));
        waited
    }

    fn abandon(&mut self, key: usize) {
        let has_backlog = self.has_backlog(key);
        self.input(|machine| machine.abandon(key, has_backlog));
    }

    /// Drives for a while.
    pub fn pause(&mut self, time: Duration) -> Result<()> {
        let end = self.now().checked_add(time);
        self.wait(end, true, None, |_| false).map(drop)
    }

    fn finish(mut self, key: usize, mut sink: Sink<'_>) -> Result<Recycled<Call>> {
        self.wait_for(key, None, Some((key, &mut sink)))
            .inspect_err(|_| self.abandon(key))?;
        let mut call = self.input(|machine| machine.collect(key));
        drop(self);
        call.conclude(sink).map(|()| call)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.release();
    }
}

impl Deref for Turn<'_> {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self
            .shared
            .as_ref()
            .expect("the turn holds the lock")
            .driver
    }
}

impl DerefMut for Turn<'_> {
    fn deref_mut(&mut self) -> &mut Driver {
        &mut self.shared().driver
    }
}

/// A call in flight. Dropping it discards the replies.
pub(crate) struct Ticket {
    exchange: Arc<Exchange>,
    /// Absent once the call is collected.
    key: Option<usize>,
}

impl Ticket {
    fn key(&self) -> usize {
        self.key.expect("only collecting takes the key")
    }

    pub fn finish(mut self, sink: Sink<'_>) -> Result<Recycled<Call>> {
        let turn = self.exchange.enter_any()?;
        let key = self.key();
        self.key = None;
        turn.finish(key, sink)
    }

    /// Waits up to `timeout`, and returns whether [`finish`](Self::finish) would not wait.
    pub fn is_ready_within(&self, timeout: Duration) -> Result<bool> {
        let mut turn = self.exchange.enter_any()?;
        let deadline = turn.now().checked_add(timeout);
        turn.wait_for(self.key(), deadline, None)
    }

    /// Looks at the call while it is in flight.
    pub fn inspect<T>(&self, look: impl FnOnce(&Call) -> T) -> Result<T> {
        Ok(look(self.exchange.enter_any()?.machine().call(self.key())))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(key) = self.key
            && let Ok(mut turn) = self.exchange.enter_any()
        {
            turn.abandon(key);
        }
    }
}
