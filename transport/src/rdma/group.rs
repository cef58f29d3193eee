//! The completion queues that a poller's links share, and the inboxes that they fill.
//!
//! A queue is never resized: some providers cannot, and bnxt_re may fail halfway, under traffic. When
//! a poller's queues are full it gets another, as large as they are together. So there are few, and
//! they hold at most twice what their links need.

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crate::lock::Mutex;
use rustix::event::{Timespec, epoll};
use slab::Slab;

use super::buffer::Lease;
use super::flow::{Immediate, Shape};
use super::verbs::{Completion, CompletionQueue, Device};
use crate::backend::{Group, Notifier};
use crate::sys::Fd;
use crate::{Error, ErrorKind};

/// Completions taken by one call.
const BATCH: usize = 32;
/// A request's id is its link's key, this bit for a receive, and a send's number in the low half.
const RECEIVE: u64 = 1 << 32;
const KEY_SHIFT: u32 = 33;
/// What made the descriptor readable.
const WAKEUP: u64 = 0;
const FAULT: u64 = 1;

/// What has completed for one link. Only the holder of the group's lock writes the counters,
/// apart from `released`, so plain loads and stores suffice.
pub(super) struct Inbox {
    shape: Shape,
    queue_pair: AtomicU32,
    /// The tag and length of each record, by its number modulo the depth.
    records: Box<[AtomicU32]>,
    arrived: AtomicU32,
    released: AtomicU32,
    /// Totals since the start.
    lone_credits: AtomicU32,
    byte_credit: AtomicU64,
    record_credit: AtomicU64,
    /// The number of the latest send known to be complete.
    completed: AtomicU32,
    /// Users' buffers that the card may be reading, each until the send of that number.
    leases: Mutex<VecDeque<(u32, Lease)>>,
    has_leases: AtomicBool,
    has_failed: AtomicBool,
    /// The failure, and whether it is only the consequence of one that is yet to be reported.
    failure: Mutex<Option<(Error, bool)>>,
    notifier: Notifier,
}

impl Inbox {
    /// The tag and length of the oldest unreleased record.
    #[inline]
    pub fn front(&self) -> Option<(u8, usize)> {
        let next = self.released.load(Relaxed);
        (next != self.arrived.load(Acquire)).then(|| {
            let record = self.record(next).load(Relaxed);
            ((record >> 28) as u8, record as usize & 0xfff_ffff)
        })
    }

    #[inline]
    pub fn pop(&self) {
        self.released
            .store(self.released.load(Relaxed).wrapping_add(1), Release);
    }

    /// Returned bytes and records, and how many lone credits have come, including all that are
    /// counted in the other two.
    pub fn credit(&self) -> (u64, u64, u32) {
        (
            self.byte_credit.load(Acquire),
            self.record_credit.load(Acquire),
            self.lone_credits.load(Relaxed),
        )
    }

    #[inline]
    pub fn completed(&self) -> u32 {
        self.completed.load(Acquire)
    }

    /// Keeps `lease` until the send `number`, which is about to be posted, or a later one completes.
    pub fn hold(&self, number: u32, lease: Lease) {
        let mut leases = self.leases.lock();
        leases.push_back((number, lease));
        self.has_leases.store(true, Release);
    }

    fn end_leases(&self, completed: u32) {
        let mut leases = self.leases.lock();
        while leases
            .front()
            .is_some_and(|(number, _)| completed.wrapping_sub(*number) as i32 >= 0)
        {
            leases.pop_front();
        }
        self.has_leases.store(!leases.is_empty(), Release);
    }

    /// Whether the card may still be reading a buffer that `is_meant`.
    pub fn holds(&self, is_meant: impl Fn(&Lease) -> bool) -> bool {
        self.leases.lock().iter().any(|(_, lease)| is_meant(lease))
    }

    #[inline]
    pub fn check(&self) -> crate::Result<()> {
        if self.has_failed.load(Acquire) {
            self.failure()
        } else {
            Ok(())
        }
    }

    #[cold]
    fn failure(&self) -> crate::Result<()> {
        self.failure
            .lock()
            .as_ref()
            .map_or(Ok(()), |(error, _)| Err(error.clone()))
    }

    /// Records the link's failure. The first cause stands.
    #[cold]
    pub fn fail(&self, error: Error, is_consequence: bool) {
        let mut failure = self.failure.lock();
        if failure
            .as_ref()
            .is_none_or(|(_, was_consequence)| *was_consequence && !is_consequence)
        {
            *failure = Some((error, is_consequence));
        }
        drop(failure);
        self.has_failed.store(true, Release);
        self.notifier.notify();
    }

    #[inline]
    fn record(&self, number: u32) -> &AtomicU32 {
        &self.records[(number & (self.shape.depth - 1)) as usize]
    }

    #[inline]
    fn deliver(&self, completion: &Completion) {
        if completion.id() & RECEIVE == 0 {
            self.completed.store(completion.id() as u32, Release);
            if self.has_leases.load(Acquire) {
                self.end_leases(completion.id() as u32);
            }
        } else if let Err(what) = self.accept(completion) {
            self.fail(
                Error::new(ErrorKind::Protocol, format!("the peer sent {what}")),
                false,
            );
        }
        self.notifier.notify();
    }

    #[inline]
    fn accept(&self, completion: &Completion) -> Result<(), &'static str> {
        // After a refused record, the places of the later ones are unknown.
        if self.has_failed.load(Relaxed)
            && self
                .failure()
                .is_err_and(|error| error.kind() == ErrorKind::Protocol)
        {
            return Ok(());
        }
        let (immediate, len) = completion
            .arrival()
            .ok_or("something other than an RDMA write")?;
        let immediate = Immediate(immediate);
        if let Some(tag) = immediate.tag() {
            let number = self.arrived.load(Relaxed);
            if len as usize > self.shape.max_record_bytes() {
                return Err("an oversized record");
            }
            if number.wrapping_sub(self.released.load(Acquire)) >= self.shape.window() {
                return Err("more records than it had credit for");
            }
            self.record(number)
                .store(u32::from(tag) << 28 | len, Relaxed);
            self.arrived.store(number.wrapping_add(1), Release);
        } else {
            self.lone_credits
                .store(self.lone_credits.load(Relaxed).wrapping_add(1), Relaxed);
        }
        let add = |total: &AtomicU64, more| {
            total.store(total.load(Relaxed).saturating_add(more), Release)
        };
        add(&self.byte_credit, immediate.byte_credit());
        add(&self.record_credit, immediate.record_credit());
        Ok(())
    }
}

struct State {
    inboxes: Slab<Arc<Inbox>>,
    batch: [Completion; BATCH],
    /// Entries that the queue has, and that its links may need at once.
    capacity: u32,
    claimed: u32,
    is_broken: bool,
}

pub(super) struct Completions {
    state: Mutex<State>,
    /// Joins the descriptors for completions and for fatal events, so either ends a sleep.
    epoll: Fd,
    pub queue: Arc<CompletionQueue>,
}

impl Completions {
    /// A queue to join full ones of `full_entries` in all, with room claimed for one link.
    pub fn new(device: &Arc<Device>, full_entries: u32, shape: Shape) -> io::Result<Self> {
        // Cards keep one entry spare, and round up to a power of two.
        let entries = 1u32 << full_entries.max(shape.completions() + 1).ilog2();
        let capacity = (entries - 1).min(device.max_completions);
        let queue = Arc::new(CompletionQueue::new(device, capacity)?);
        let epoll = Fd::create(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        let [alarm, events] = queue.fault_fds();
        for (fd, token) in [(queue.wake_fd(), WAKEUP), (alarm, FAULT), (events, FAULT)] {
            epoll::add(
                &epoll,
                fd,
                epoll::EventData::new_u64(token),
                epoll::EventFlags::IN,
            )?;
        }
        let batch = [Completion::default(); BATCH];
        let state = State {
            inboxes: Slab::new(),
            batch,
            capacity,
            claimed: shape.completions(),
            is_broken: false,
        };
        Ok(Self {
            state: Mutex::new(state),
            epoll,
            queue,
        })
    }

    /// Claims room for one more link. Otherwise returns the entries that the queue takes up.
    pub fn claim(&self, shape: Shape) -> Result<(), u32> {
        let mut state = self.state.lock();
        let needed = state.claimed + shape.completions();
        if state.is_broken {
            return Err(0);
        }
        if needed > state.capacity {
            return Err(state.capacity + 1);
        }
        state.claimed = needed;
        Ok(())
    }

    fn drain(&self, state: &mut State) {
        while !state.is_broken {
            let count = match self.queue.poll(&mut state.batch) {
                Ok(count) => count,
                Err(error) => return fail_all(state, &error.to_string()),
            };
            let mut any_flushed = false;
            for completion in &state.batch[..count] {
                let Some(inbox) = state.inboxes.get((completion.id() >> KEY_SHIFT) as usize) else {
                    continue;
                };
                if completion.queue_pair() != inbox.queue_pair.load(Relaxed) {
                    continue;
                }
                if completion.succeeded() {
                    inbox.deliver(completion);
                } else if !(completion.was_flushed() && inbox.has_failed.load(Relaxed)) {
                    any_flushed |= completion.was_flushed();
                    let message = format!(
                        "RDMA failed on {}: {}",
                        self.queue.device().name,
                        completion.failure()
                    );
                    inbox.fail(Error::new(ErrorKind::Io, message), completion.was_flushed());
                }
            }
            // What a peer's request broke shows here only as a flush, and its cause as an event.
            if any_flushed {
                self.deliver_faults(state);
            }
            if count < BATCH {
                return;
            }
        }
    }

    #[cold]
    fn deliver_faults(&self, state: &mut State) {
        for (queue_pair, event) in self.queue.take_faults() {
            let what = format!("{} reported {event}", self.queue.device().name);
            if queue_pair.is_none() {
                fail_all(state, &what);
            }
            for (_, inbox) in &state.inboxes {
                if queue_pair == Some(inbox.queue_pair.load(Relaxed)) {
                    inbox.fail(
                        Error::new(ErrorKind::Io, format!("RDMA failed: {what}")),
                        false,
                    );
                }
            }
        }
    }

    /// Handles what makes the descriptor readable, but a wake-up only if `takes_wakeup`.
    fn attend(&self, takes_wakeup: bool) {
        let mut events = [MaybeUninit::uninit(); 3];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for event in events {
            if { event.data }.u64() == FAULT {
                // Completions first: they hold the last records, and the better explanation.
                let state = &mut self.state.lock();
                self.drain(state);
                self.deliver_faults(state);
            } else if takes_wakeup {
                while self.queue.take_wakeup() {}
            }
        }
    }
}

#[cold]
fn fail_all(state: &mut State, what: &str) {
    state.is_broken = true;
    for (_, inbox) in &state.inboxes {
        inbox.fail(
            Error::new(ErrorKind::Io, format!("RDMA failed: {what}")),
            false,
        );
    }
}

impl Group for Completions {
    fn poll(&self) {
        self.drain(&mut self.state.lock());
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn arm(&self) {
        self.attend(true);
        if let Err(error) = self.queue.arm() {
            fail_all(&mut self.state.lock(), &error.to_string());
        }
    }

    fn maintain(&self) {
        self.attend(false);
    }
}

/// A link's place in a group. It must outlive the link's queue pair.
pub(super) struct Member {
    pub group: Arc<Completions>,
    pub inbox: Arc<Inbox>,
    key: usize,
}

impl Member {
    /// Takes up the room that was claimed for `shape`.
    pub fn new(group: Arc<Completions>, shape: Shape, notifier: Notifier) -> Self {
        let inbox = Arc::new(Inbox {
            shape,
            queue_pair: AtomicU32::new(0),
            records: (0..shape.depth).map(|_| AtomicU32::new(0)).collect(),
            arrived: AtomicU32::new(0),
            released: AtomicU32::new(0),
            lone_credits: AtomicU32::new(0),
            byte_credit: AtomicU64::new(0),
            record_credit: AtomicU64::new(0),
            completed: AtomicU32::new(0),
            leases: Mutex::default(),
            has_leases: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            failure: Mutex::new(None),
            notifier,
        });
        let key = group.state.lock().inboxes.insert(inbox.clone());
        Self { group, inbox, key }
    }

    /// Names the queue pair whose completions are this link's, before anything is posted to it.
    pub fn adopt(&self, queue_pair: u32) {
        let _state = self.group.state.lock();
        self.inbox.queue_pair.store(queue_pair, Relaxed);
    }

    #[inline]
    pub fn send_id(&self, number: u32) -> u64 {
        (self.key as u64) << KEY_SHIFT | u64::from(number)
    }

    pub fn receive_id(&self) -> u64 {
        (self.key as u64) << KEY_SHIFT | RECEIVE
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // Some cards leave a destroyed queue pair's completions behind. They go before the key and
        // the room are given to another link.
        let state = &mut self.group.state.lock();
        state.inboxes.remove(self.key);
        self.group.drain(state);
        state.claimed -= self.inbox.shape.completions();
    }
}
