//! What a node is given, and what all its parts share.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sparsewire_engine::EngineConfig;
use sparsewire_protocol::limits::{MAX_REPLICAS, MAX_SERVERS};
use sparsewire_protocol::{ClusterMap, Error, Health, Member, MemberId, Result};
use sparsewire_store::Pool;

use crate::node::{Inner, Node};
use crate::{Dial, SILENCE, TICK};

/// What a node asks of its driver, beside what its engines do. No method calls it back or blocks.
pub trait Host: sparsewire_engine::Host {
    /// The time, on a clock that goes on while the process is stopped.
    fn now(&self) -> Instant;

    /// The longest that any thread with connections has gone without a tick by now.
    fn longest_stall(&self) -> Duration {
        Duration::ZERO
    }

    /// Starts to connect to another server.
    fn dial(&self, dial: Dial);

    /// Has the keeper ask for a [proposal](Node::proposal) without delay.
    fn wake_keeper(&self);
}

/// A server's part in its cluster.
#[derive(Clone, Debug)]
pub struct Settings {
    /// A random number.
    pub id: MemberId,
    /// Where clients and other servers reach it.
    pub address: String,
    /// Copies of a shard go to different hosts.
    pub host: String,
    /// The first map is made once so many have joined.
    pub servers: usize,
    /// How many copies a shard should have. Without it, a cluster keeps its own, and a new one has two.
    pub replicas: Option<usize>,
    /// The shards of a new cluster. By default four for each of its first servers, and at least eight.
    pub shards: Option<usize>,
    /// The most bytes a second that it sends to make or to check copies.
    pub copy_rate: u64,
}

impl Settings {
    /// Refuses settings that no cluster could have.
    pub fn check(&self) -> Result<()> {
        let counts = [
            ("servers", Some(self.servers), MAX_SERVERS),
            ("replicas", self.replicas, MAX_REPLICAS),
            ("shards", self.shards, MAX_SERVERS),
        ];
        for (what, count, most) in counts {
            if let Some(count) = count.filter(|count| !(1..=most).contains(count)) {
                let message = format!("the number of {what} must be from 1 to {most}, not {count}");
                return Err(Error::invalid(message));
            }
        }
        match self.replicas {
            Some(replicas) if replicas > self.servers => Err(Error::invalid(format!(
                "{replicas} replicas need at least {replicas} servers, not {}",
                self.servers
            ))),
            _ if self.copy_rate < 1 << 10 => Err(Error::invalid(
                "the rate of copying must be at least 1 KiB a second",
            )),
            _ => Ok(()),
        }
    }

    /// The server, as it first enters a map.
    pub fn member(&self) -> Member {
        Member {
            id: self.id,
            address: self.address.clone(),
            host: self.host.clone(),
            health: Health::Up,
            is_draining: false,
        }
    }
}

pub(crate) struct Context {
    pub settings: Settings,
    pub engine: EngineConfig,
    pub pool: Arc<Pool>,
    pub host: Arc<dyn Host>,
    pub node: Weak<Inner>,
    /// Times in messages and in shared memory count from here.
    pub origin: Instant,
    pub map: Mutex<Option<Arc<ClusterMap>>>,
    /// The servers whose processes are known to have ended.
    pub dead: Mutex<BTreeSet<MemberId>>,
    pub counts: Counts,
}

#[derive(Default)]
pub(crate) struct Counts {
    pub copied_bytes: AtomicU64,
    pub promotions: AtomicU64,
    pub failed_copies: AtomicU64,
    /// When any other server was last heard.
    pub heard_us: AtomicU64,
    /// When the keeper last reached the map.
    pub kept_us: AtomicU64,
    /// What may still be copied in this tick.
    credit_bytes: AtomicI64,
    numbers: AtomicU64,
}

impl Context {
    pub fn id(&self) -> MemberId {
        self.settings.id
    }

    pub fn now(&self) -> Instant {
        self.host.now()
    }

    pub fn node(&self) -> Option<Node> {
        self.node.upgrade().map(Node)
    }

    pub fn map(&self) -> Option<Arc<ClusterMap>> {
        self.map.lock().clone()
    }

    /// A number that it has not given before.
    pub fn number(&self) -> u64 {
        self.counts.numbers.fetch_add(1, Relaxed)
    }

    /// Never 0, which stands for no time.
    pub fn micros(&self, time: Instant) -> u64 {
        (time - self.origin).as_micros() as u64 + 1
    }

    /// The time that gave `micros`, or `now` if no earlier one can have.
    pub fn instant(&self, micros: u64, now: Instant) -> Option<Instant> {
        let since = Duration::from_micros(micros.checked_sub(1)?);
        Some(self.origin + since.min(now - self.origin))
    }

    pub fn note_heard(&self, now: Instant) {
        self.counts.heard_us.store(self.micros(now), Relaxed);
    }

    /// Whether that time is too long ago for any server or keeper that works.
    pub fn is_stale(&self, time_us: &AtomicU64, now: Instant) -> bool {
        let time = self.instant(time_us.load(Relaxed), now);
        time.is_none_or(|time| now - time >= SILENCE / 2)
    }

    pub fn is_dead(&self, id: MemberId) -> bool {
        self.dead.lock().contains(&id)
    }

    pub fn may_copy(&self) -> bool {
        self.counts.credit_bytes.load(Relaxed) > 0
    }

    pub fn spend(&self, bytes: u64) {
        self.counts.credit_bytes.fetch_sub(bytes as i64, Relaxed);
    }

    /// Allows the copying that is due after `time`. Little of it can be saved up.
    pub fn earn(&self, time: Duration) {
        let bytes = |time: Duration| (self.settings.copy_rate as f64 * time.as_secs_f64()) as i64;
        let earn = |credit: i64| Some(credit.saturating_add(bytes(time)).min(bytes(2 * TICK)));
        _ = self
            .counts
            .credit_bytes
            .fetch_update(Relaxed, Relaxed, earn);
    }
}
