//! Shares one [`Driver`] among threads.
//!
//! A caller that waits drives: it polls the connections with the lock held, and its own replies go
//! straight from the transport into its buffer. Another thread that wants the lock wakes the
//! poller, and the driver then steps back to follow on a condition variable. Whoever brings news
//! or leaves rouses the followers, and no one drives again until each has had its look.
//!
//! The progress thread drives only what callers leave behind.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use sparsewire_transport::fork::Origin;
use sparsewire_transport::lock::{Mutex, MutexGuard};
use sparsewire_transport::{Poller, PollerHandle};

use super::ClientConfig;
use super::call::{Call, Sink};
use super::counters::Counters;
use super::driver::{Driver, Own};
use super::link::{Link, LinkState};
use super::recycle::Recycled;
use crate::{Error, ErrorKind, Result};

/// The longest that a driver sleeps before it looks at deadlines and interrupts.
const SLICE: Duration = Duration::from_millis(50);
/// How often the progress thread looks at an idle client's connections, so that a broken one is
/// resumed within the server's grace period.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Exchange {
    pub config: ClientConfig,
    /// Names this client to the servers, across its connections. It changes under the lock.
    client: AtomicU64,
    pub poller: PollerHandle,
    /// Whether each server is connected, for readers that take no lock.
    pub reachable: Vec<AtomicBool>,
    pub counters: Counters,
    /// A thread is finishing a change that another client has left open.
    pub is_settling: AtomicBool,
    origin: Origin,
    seat: Mutex<Seat>,
    roused: Condvar,
    /// Threads that wait for the lock, followers aside.
    entering: AtomicUsize,
}

struct Seat {
    driver: Driver,
    /// Threads that wait to be roused.
    followers: usize,
    /// Threads that have been roused and have not had their look.
    roused: usize,
    rousings: u64,
    /// The progress thread, until it has ended.
    progress: Option<Thread>,
}

/// A thread's hold on the driver.
pub(super) struct Turn<'a> {
    exchange: &'a Exchange,
    /// Absent only while the thread follows, or checks for an interrupt.
    seat: Option<MutexGuard<'a, Seat>>,
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the client is closed")
}

impl Exchange {
    /// An exchange whose links are not yet [established](Self::establish).
    pub fn new(config: &ClientConfig) -> Result<Arc<Self>> {
        let (poller, client) = (Poller::new(&config.transport)?, crate::random_id()?);
        let exchange = Arc::new_cyclic(|this| Self {
            config: config.clone(),
            client: client.into(),
            poller: poller.handle(),
            reachable: config
                .servers
                .iter()
                .map(|_| AtomicBool::new(false))
                .collect(),
            counters: Counters::default(),
            is_settling: false.into(),
            origin: Origin::current(),
            seat: Mutex::new(Seat {
                driver: Driver::new(config, poller, this.clone()),
                followers: 0,
                roused: 0,
                rousings: 0,
                progress: None,
            }),
            roused: Condvar::new(),
            entering: AtomicUsize::new(0),
        });
        exchange.seat.lock().progress = Some(exchange.start_progress()?);
        Ok(exchange)
    }

    /// Makes an exchange that is shut down a new client, which only this thread may use until it
    /// clears [`Driver::reconnecting`].
    pub fn reopen(self: &Arc<Self>) -> Result<()> {
        let mut turn = self.enter_any()?;
        if turn.seat().progress.is_none() {
            turn.seat().progress = Some(self.start_progress()?);
        }
        self.client.store(crate::random_id()?, SeqCst);
        for link in &mut turn.links {
            *link = Link::new(&link.address);
        }
        (turn.closed, turn.reconnecting) = (false, Some(thread::current().id()));
        Ok(())
    }

    pub fn client(&self) -> u64 {
        self.client.load(SeqCst)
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

    fn lock(&self) -> MutexGuard<'_, Seat> {
        self.seat.try_lock().unwrap_or_else(|| {
            self.entering.fetch_add(1, SeqCst);
            self.poller.wake();
            let seat = self.seat.lock();
            self.entering.fetch_sub(1, SeqCst);
            seat
        })
    }

    /// Takes the lock, also of a closed client.
    fn enter_any(&self) -> Result<Turn<'_>> {
        self.check_origin()?;
        Ok(Turn {
            exchange: self,
            seat: Some(self.lock()),
        })
    }

    pub fn enter(&self) -> Result<Turn<'_>> {
        Some(self.enter_any()?)
            .filter(|turn| !turn.closed)
            .ok_or_else(closed)
    }

    /// Makes a call and waits for its replies.
    pub fn run(&self, call: Recycled<Call>, sink: Sink<'_>) -> Result<Recycled<Call>> {
        self.enter()?.run(call, sink)
    }

    /// Sends control messages whose answers no one needs, unless the client is closed.
    pub fn notify(&self, notice: Recycled<Call>) {
        if let Ok(mut turn) = self.enter() {
            turn.notify(notice);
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
        turn.leave(key);
        Ok(Ticket {
            exchange: self.clone(),
            key: Some(key),
        })
    }

    /// Fails what is pending, drops the connections, and ends the progress thread. Returns the
    /// failure of a push that no one waited for.
    pub fn shut_down(&self) -> Option<Error> {
        let mut turn = self.enter().ok()?;
        turn.closed = true;
        for server in 0..turn.links.len() {
            turn.drop_channel(server);
            turn.links[server].state = LinkState::Gone(closed());
            turn.fail_all(server, &closed());
        }
        turn.deferred.take()
    }

    fn make_progress(&self) {
        loop {
            thread::park_timeout(IDLE_INTERVAL);
            // Whoever holds the lock wakes this thread again, if it leaves work behind.
            let Some(seat) = self.seat.try_lock() else {
                continue;
            };
            let mut turn = Turn {
                exchange: self,
                seat: Some(seat),
            };
            if turn.closed {
                turn.seat().progress = None;
                return;
            }
            let mut busy = true;
            while (busy || turn.needs_driver()) && !turn.must_yield() && turn.seat().followers == 0
            {
                let timeout = if turn.needs_driver() {
                    SLICE
                } else {
                    Duration::ZERO
                };
                busy = turn.drive(timeout, None).0;
            }
            // Those it yields to hand the work back when they leave.
            turn.rouse();
            turn.seat = None;
        }
    }
}

impl<'a> Turn<'a> {
    fn seat(&mut self) -> &mut MutexGuard<'a, Seat> {
        self.seat.as_mut().expect("the turn holds the lock")
    }

    fn must_yield(&mut self) -> bool {
        self.seat().roused > 0 || self.exchange.entering.load(SeqCst) > 0
    }

    fn rouse(&mut self) {
        let seat = &mut **self.seat();
        seat.driver.news = false;
        if seat.followers > 0 {
            seat.roused += std::mem::take(&mut seat.followers);
            seat.rousings += 1;
            self.exchange.roused.notify_all();
        }
    }

    fn follow(&mut self) {
        let mut seat = self.seat.take().expect("the turn holds the lock");
        let rousings = seat.rousings;
        seat.followers += 1;
        let roused = self
            .exchange
            .roused
            .wait_while(seat, |seat| seat.rousings == rousings);
        self.seat
            .insert(roused.unwrap_or_else(PoisonError::into_inner))
            .roused -= 1;
    }

    /// Gives up the lock, having seen to it that someone takes over.
    fn release(&mut self) {
        if self.seat.is_none() {
            return;
        }
        self.rouse();
        let unattended = self.closed || (self.seat().roused == 0 && self.needs_driver());
        let progress = self
            .seat()
            .progress
            .as_ref()
            .filter(|_| unattended)
            .cloned();
        self.seat = None;
        progress.inspect(|thread| thread.unpark());
    }

    /// Drives or follows until `done`, and returns false if `deadline` comes first. Requests have
    /// deadlines of their own, so a wait for them needs none.
    pub fn wait(
        &mut self,
        deadline: Option<Instant>,
        interruptible: bool,
        mut own: Own<'_, '_>,
        done: impl Fn(&Driver) -> bool,
    ) -> Result<bool> {
        let mut slice_end = None;
        let mut timeout = if deadline.is_some() {
            Duration::ZERO
        } else {
            SLICE
        };
        while !done(self) {
            if self.closed {
                return Err(closed());
            }
            if self.news {
                self.rouse();
            }
            let now = if self.must_yield() {
                self.follow();
                Instant::now()
            } else {
                self.drive(timeout, own.as_mut().map(|(key, sink)| (*key, &mut **sink)))
                    .1
            };
            if done(self) {
                break;
            }
            if deadline.is_some_and(|deadline| now >= deadline) {
                return Ok(false);
            }
            if now >= *slice_end.get_or_insert(now + SLICE / 2) {
                slice_end = Some(now + SLICE / 2);
                self.rouse();
                if let Some(interrupt) = self
                    .exchange
                    .config
                    .interrupt
                    .as_ref()
                    .filter(|_| interruptible)
                {
                    self.release();
                    let interrupted = interrupt();
                    self.seat = Some(self.exchange.lock());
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
        self.wait(None, true, None, |driver| {
            driver.has_room() && call.may_start()
        })?;
        if self
            .reconnecting
            .is_some_and(|id| id != thread::current().id())
        {
            let message = "another thread is reconnecting this client";
            return Err(Error::new(ErrorKind::Disconnected, message));
        }
        self.exchange
            .counters
            .requests
            .fetch_add(call.requests().len() as u64, Relaxed);
        self.exchange
            .counters
            .request_bytes
            .fetch_add(call.frame_bytes() as u64, Relaxed);
        Ok(self.submit(call))
    }

    /// Waits until the call is answered, and returns false if `deadline` comes first.
    fn wait_for(
        &mut self,
        key: usize,
        deadline: Option<Instant>,
        own: Own<'_, '_>,
    ) -> Result<bool> {
        let call = &mut self.calls[key];
        (call.is_awaited, call.warned_at) = (deadline.is_none(), None);
        let waited = self.wait(deadline, true, own, |driver| {
            driver.calls[key].unanswered == 0
        });
        self.calls[key].is_awaited = false;
        waited
    }

    fn finish(mut self, key: usize, mut sink: Sink<'_>) -> Result<Recycled<Call>> {
        self.wait_for(key, None, Some((key, &mut sink)))
            .inspect_err(|_| self.abandon(key))?;
        let mut call = self.calls.remove(key);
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
        &self.seat.as_ref().expect("the turn holds the lock").driver
    }
}

impl DerefMut for Turn<'_> {
    fn deref_mut(&mut self) -> &mut Driver {
        &mut self.seat().driver
    }
}

/// A call in flight. Dropping it discards the replies.
pub(super) struct Ticket {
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

    /// Waits until `deadline` at most, and returns whether [`finish`](Self::finish) would not wait.
    pub fn is_ready_by(&self, deadline: Option<Instant>) -> Result<bool> {
        self.exchange
            .enter_any()?
            .wait_for(self.key(), deadline, None)
    }

    /// Looks at the call while it is in flight.
    pub fn inspect<T>(&self, look: impl FnOnce(&Call) -> T) -> Result<T> {
        Ok(look(&self.exchange.enter_any()?.calls[self.key()]))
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
