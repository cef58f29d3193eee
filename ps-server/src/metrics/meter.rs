//! One serving thread's counters. Only that thread writes them, so counting is a plain load and
//! store on lines that no other thread writes.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sparsewire::{ErrorKind, ServerStats};
use sparsewire_protocol::Op;

/// One request in this many, of each kind, is timed. A prime, so that a training step that repeats
/// a few requests has all of them timed in turn.
const TIME_EVERY: u64 = 17;
/// Bucket `i` holds times of up to `FIRST_BOUND_NS << i`, and the last one all that are longer.
const FIRST_BOUND_NS: u64 = 128;
const BUCKETS: usize = 28;
const KINDS: [&str; 6] = ["pull", "push", "assign", "remove", "control", REPLICATE];
/// Only a cluster's server shows this kind.
const REPLICATE: &str = "replicate";

#[derive(Default)]
struct Counter(AtomicU64);

impl Counter {
    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }
}

/// The requests of one kind.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Requests {
    count: Counter,
    bytes: Counter,
    timed_ns: Counter,
    buckets: [Counter; BUCKETS],
}

impl Requests {
    /// Runs one request of `bytes` bytes, and counts it after its reply has left.
    #[inline]
    pub fn measure<T>(&self, bytes: usize, execute: impl FnOnce() -> T) -> T {
        let is_timed = self.count.get().is_multiple_of(TIME_EVERY);
        let start = is_timed.then(Instant::now);
        let result = execute();
        if let Some(start) = start {
            self.record(start.elapsed().as_nanos() as u64);
        }
        self.bytes.add(bytes as u64);
        self.count.add(1);
        result
    }

    fn record(&self, ns: u64) {
        let bucket = ns.div_ceil(FIRST_BOUND_NS).next_power_of_two().ilog2();
        self.buckets[(bucket as usize).min(BUCKETS - 1)].add(1);
        self.timed_ns.add(ns);
    }
}

/// What is counted off the path of a request that succeeds.
#[derive(Default)]
struct Rare {
    errors: HashMap<ErrorKind, u64>,
    connections: BTreeMap<String, u64>,
}

pub(crate) struct Meter {
    requests: [Requests; KINDS.len()],
    reply_bytes: Counter,
    started: Instant,
    /// When the thread's loop last ticked, from `started`.
    ticked_ms: AtomicU64,
    has_ended: AtomicBool,
    rare: Mutex<Rare>,
}

/// Marks the thread as ended when it is dropped, by a panic too.
pub(crate) struct Alive<'a>(&'a Meter);

impl Drop for Alive<'_> {
    fn drop(&mut self) {
        self.0.has_ended.store(true, Relaxed);
    }
}

impl Meter {
    pub fn new() -> Self {
        Self {
            requests: Default::default(),
            reply_bytes: Counter::default(),
            started: Instant::now(),
            ticked_ms: AtomicU64::new(0),
            has_ended: AtomicBool::new(false),
            rare: Mutex::default(),
        }
    }

    pub fn alive(&self) -> Alive<'_> {
        Alive(self)
    }

    pub fn tick(&self, now: Instant) {
        let ms = (now - self.started).as_millis() as u64;
        self.ticked_ms.store(ms, Relaxed);
    }

    /// The time since the last tick, or `None` if the thread has ended.
    pub fn silence(&self) -> Option<Duration> {
        let ticked = Duration::from_millis(self.ticked_ms.load(Relaxed));
        (!self.has_ended.load(Relaxed)).then(|| self.started.elapsed().saturating_sub(ticked))
    }

    /// A frame that is no request counts as a control message.
    #[inline]
    pub fn requests(&self, op: Option<Op>) -> &Requests {
        &self.requests[match op {
            Some(Op::Pull) => 0,
            Some(Op::Push) => 1,
            Some(Op::Assign) => 2,
            Some(Op::Remove) => 3,
            Some(Op::Replicate) => 5,
            _ => 4,
        }]
    }

    #[inline]
    pub fn replied(&self, bytes: usize) {
        self.reply_bytes.add(bytes as u64);
    }

    #[cold]
    pub fn refused(&self, kind: ErrorKind) {
        *self.rare.lock().errors.entry(kind).or_default() += 1;
    }

    /// A connection has come (1) or gone (-1).
    pub fn connected(&self, transport: &str, change: i64) {
        let mut rare = self.rare.lock();
        let count = rare.connections.entry(transport.to_owned()).or_default();
        *count = count.saturating_add_signed(change);
    }

    pub fn add_to(&self, stats: &mut ServerStats) {
        for (kind, requests) in KINDS.into_iter().zip(&self.requests) {
            if kind == REPLICATE && requests.count.get() == 0 {
                continue;
            }
            let sum = stats.requests.entry(kind.to_owned()).or_default();
            sum.count += requests.count.get();
            sum.bytes += requests.bytes.get();
            sum.timed_ns += requests.timed_ns.get();
            sum.latency_ns.resize(BUCKETS, (u64::MAX, 0));
            for (i, (bound_ns, count)) in sum.latency_ns.iter_mut().enumerate() {
                if i + 1 < BUCKETS {
                    *bound_ns = FIRST_BOUND_NS << i;
                }
                *count += requests.buckets[i].get();
            }
        }
        stats.reply_bytes += self.reply_bytes.get();
        let rare = self.rare.lock();
        for (kind, count) in &rare.errors {
            let name = serde_json::json!(kind);
            let name = name.as_str().unwrap_or("other").to_owned();
            *stats.errors.entry(name).or_default() += count;
        }
        for (transport, count) in &rare.connections {
            *stats.connections.entry(transport.clone()).or_default() += count;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_falls_in_the_first_bucket_whose_bound_it_does_not_pass() {
        for (ns, bound_ns) in [
            (0, 128),
            (128, 128),
            (129, 256),
            (1 << 20, 1 << 20),
            (1 << 33, 1 << 33),
            ((1 << 33) + 1, u64::MAX),
            (u64::MAX, u64::MAX),
        ] {
            let (meter, mut stats) = (Meter::new(), ServerStats::default());
            meter.requests(Some(Op::Push)).record(ns);
            meter.add_to(&mut stats);
            assert_eq!(stats.requests["push"].quantile_ns(0.5), Some(bound_ns));
            assert_eq!(stats.requests["pull"].quantile_ns(0.5), None);
        }
    }
}
