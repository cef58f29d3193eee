//! What all parts of a simulation share: the clock, the random numbers and the events to come.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sparsewire_protocol::MemberId;

use crate::cluster::{Etcd, Replication};
use crate::disk::Files;
use crate::faults::{Link, Storm};
use crate::network::{Side, Wire};

/// Only one thread uses it, but the traits that it serves are `Send`. Whoever holds it calls neither an
/// engine nor a client.
pub(crate) type Shared = Arc<Mutex<World>>;

/// How a simulated cluster is set up.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The number of servers.
    pub servers: usize,
    /// The number of each one's shards.
    pub shards: usize,
    /// What makes them one cluster, in place of a list.
    pub replication: Option<Replication>,
    /// The number of workers.
    pub workers: Option<u32>,
    /// The clients' time-out.
    pub timeout: Duration,
    /// The servers' time-out.
    pub server_timeout: Duration,
    /// How long they wait for a client whose connection has broken.
    pub grace: Duration,
    /// How long workers wait for each other.
    pub round_timeout: Duration,
    /// The longest that an ordinary message is under way.
    pub latency: Duration,
    /// One message in this many takes up to a hundred times as long.
    pub slow_one_in: u32,
    /// The bytes that a connection takes before it has a backlog.
    pub window_bytes: usize,
    /// The longest that a step of a server's long work takes.
    pub step_time: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            servers: 1,
            shards: 1,
            replication: None,
            workers: None,
            timeout: Duration::from_secs(6),
            server_timeout: Duration::from_secs(6),
            grace: Duration::from_secs(3),
            round_timeout: Duration::from_secs(30),
            latency: Duration::from_micros(100),
            slow_one_in: u32::MAX,
            window_bytes: usize::MAX,
            step_time: Duration::from_millis(1),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Event {
    /// A wire's next packet reaches one of its ends.
    Arrive(usize, Side),
    /// One end finds a wire broken.
    Break(usize, Side),
    /// A wire's dial has taken too long, unless it has ended.
    DialTimeout(usize),
    /// A process goes on, if it waits.
    Resume(usize),
    /// The same, because a wait of its may be over.
    Timer(usize),
    /// What is parked at a server's end of a wire is tried again.
    Retry(usize, Side),
    /// A server's task, by number, takes a step.
    Step(usize, u64),
    /// A server looks at its deadlines.
    Tick(usize),
    /// What is left of a server that has crashed is cleared away.
    Bury(usize),
    Start(usize),
    /// A server's keeper takes a step, unless it has been called again since this call.
    Keep(usize, u64),
    /// A server that is to restart does so, if it holds nothing by now.
    Drain(usize),
    Verify(usize),
}

#[derive(Default)]
pub(crate) struct ProcessState {
    pub name: String,
    pub is_dead: bool,
    /// It is suspended, and no `Resume` is on its way.
    pub is_waiting: bool,
    /// The earliest `Timer` that is on its way.
    pub timer: Option<Duration>,
    pub stalled_until: Duration,
    pub wires: Vec<usize>,
    /// The wires that may have news for it.
    pub news: Vec<usize>,
    /// The call that it is in, and when that has to be over.
    pub call: Option<(&'static str, Duration)>,
    pub has_lost_a_wire: bool,
}

impl ProcessState {
    pub fn is_halted(&self, now: Duration) -> bool {
        self.is_dead || self.stalled_until > now
    }
}

#[derive(Default)]
pub(crate) struct ServerState {
    pub is_up: bool,
    /// Counts its starts.
    pub life: u64,
    pub stalled_until: Duration,
    pub id: MemberId,
    /// The share by which its clock is fast.
    pub drift: f64,
    pub is_draining: bool,
    pub keeper_calls: u64,
    pub is_keeper_idle: bool,
    pub is_keeper_woken: bool,
}

pub(crate) struct World {
    pub settings: Settings,
    pub rng: fastrand::Rng,
    pub now: Duration,
    /// Stands for time 0. Only differences from it are ever used.
    origin: Instant,
    events: BinaryHeap<Reverse<(Duration, u64, Event)>>,
    scheduled: u64,
    pub processes: Vec<ProcessState>,
    pub servers: Vec<ServerState>,
    pub wires: Vec<Wire>,
    /// The links that carry nothing, and until when.
    pub partitions: Vec<(Link, Duration)>,
    /// The same for the links between a server and another, or all others.
    pub severed: Vec<(usize, Option<usize>, Duration)>,
    pub etcd: Etcd,
    pub storm: Option<Storm>,
    /// Whether a storm could make a disk fail, or take every copy of a shard.
    pub has_been_lossy: bool,
    pub faults: usize,
    pub files: Files,
    pub messages: u64,
    pub is_traced: bool,
    digest: DefaultHasher,
}

impl World {
    pub fn new(seed: u64) -> Self {
        Self {
            settings: Settings::default(),
            rng: fastrand::Rng::with_seed(seed),
            now: Duration::ZERO,
            origin: Instant::now(),
            events: BinaryHeap::new(),
            scheduled: 0,
            processes: Vec::new(),
            servers: Vec::new(),
            wires: Vec::new(),
            partitions: Vec::new(),
            severed: Vec::new(),
            etcd: Etcd::default(),
            storm: None,
            has_been_lossy: false,
            faults: 0,
            files: Files::default(),
            messages: 0,
            is_traced: false,
            digest: DefaultHasher::new(),
        }
    }

    pub fn instant(&self) -> Instant {
        self.origin + self.now
    }

    /// The time on a server's own clock.
    pub fn instant_on(&self, server: usize) -> Instant {
        self.origin + self.now.mul_f64(1.0 + self.servers[server].drift)
    }

    pub fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_nanos(self.rng.u64(1..=most.as_nanos().max(1) as u64))
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        self.scheduled += 1;
        self.events
            .push(Reverse((self.now + delay, self.scheduled, event)));
    }

    /// Within about the time that a thread takes to wake.
    pub fn soon(&mut self, event: Event) {
        let delay = self.up_to(self.settings.latency / 4);
        self.after(delay, event);
    }

    /// Puts an event off if `until` is still to come, and says whether it did.
    pub fn put_off(&mut self, until: Duration, event: Event) -> bool {
        let is_early = until > self.now;
        if is_early {
            let delay = until - self.now + self.up_to(self.settings.latency);
            self.after(delay, event);
        }
        is_early
    }

    /// Moves the clock on to the next event.
    pub fn next_event(&mut self) -> Event {
        let Reverse((at, _, event)) = self.events.pop().expect("a process that waits has a timer");
        self.now = at;
        (at, event).hash(&mut self.digest);
        event
    }

    /// Has a process go on, if it waits.
    pub fn wake(&mut self, process: usize) {
        if std::mem::take(&mut self.processes[process].is_waiting) {
            self.soon(Event::Resume(process));
        }
    }

    /// The process is about to suspend, for no longer than `timeout`.
    pub fn wait(&mut self, process: usize, timeout: Duration) {
        let (timeout, state) = (
            timeout.max(Duration::from_micros(1)),
            &mut self.processes[process],
        );
        state.is_waiting = true;
        if state.timer.is_none_or(|at| at > self.now + timeout) {
            state.timer = Some(self.now + timeout);
            self.after(timeout, Event::Timer(process));
        }
    }

    /// Makes something part of the run's digest.
    pub fn record(&mut self, what: impl Hash) {
        what.hash(&mut self.digest);
    }

    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }

    pub fn trace(&self, line: fmt::Arguments<'_>) {
        if self.is_traced {
            eprintln!("{:>12.6} {line}", self.now.as_secs_f64());
        }
    }
}
