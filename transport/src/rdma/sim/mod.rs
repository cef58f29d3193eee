//! A strict, seeded, simulated card, for tests only.
//!
//! It implements the C interface of libibverbs, and does what real cards may do and Soft-RoCE does
//! not: it frees send slots only when a later completion is polled, reads buffers late, lands bytes
//! late and out of order, acknowledges before they are visible, fills failed completions with
//! rubbish and leaves a destroyed queue pair's completions behind. Whatever a real card would
//! refuse or punish is recorded as a broken [`Rule`].
//!
//! The seed fixes the card's choices. The order of calls from several threads is the system's.
#![allow(unsafe_code)]

mod calls;
pub(super) mod hosts;
mod memory;
mod queue_pair;
mod spec;
mod teeth;
mod usage;
mod wire;

use std::cell::Cell;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

pub(super) use self::spec::{Card, PortSpec};
pub(super) use self::usage::Usage;
pub(super) use self::wire::Counts;
use self::wire::World;
use super::Rdma;
use super::host::Host;
use super::settings::Settings;
use super::verbs::sys::ibv_qp_attr;

/// What real cards demand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rule {
    /// A LID on InfiniBand, a global route where one is needed, and one link layer.
    Addressing,
    /// A filled entry, of this network namespace.
    GidIndex,
    ActivePort,
    PathMtu,
    /// A receive awaits every write with immediate data, and no retry is endless.
    ReceiveReady,
    SendSlots,
    /// A buffer stays unchanged and registered until its completion.
    BufferReuse,
    InlineLimit,
    CompletionOverrun,
    DeviceLimits,
    Access,
    EmptyEntry,
    UnacknowledgedEvent,
    DestroyOrder,
}

struct Shared {
    world: Mutex<World>,
    work: Condvar,
}

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is running the card's code, whose allocations are not the backend's.
pub(super) fn is_inside() -> bool {
    INSIDE.get()
}

struct Entered<'a>(MutexGuard<'a, World>);

impl Shared {
    fn enter(&self) -> Entered<'_> {
        INSIDE.set(true);
        Entered(self.world.lock())
    }
}

impl Deref for Entered<'_> {
    type Target = World;

    fn deref(&self) -> &World {
        &self.0
    }
}

impl DerefMut for Entered<'_> {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.0
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        INSIDE.set(false);
    }
}

/// Simulated hosts and the network between them.
pub(super) struct Fabric {
    /// Leaked, like the objects handed out, so that a use after destruction is seen, not suffered.
    shared: &'static Shared,
    wire: Option<std::thread::JoinHandle<()>>,
    sysfs: tempfile::TempDir,
    seed: u64,
}

impl Fabric {
    /// A fabric on which requests move only during verbs calls and [`Self::step`].
    pub fn manual(seed: u64) -> Self {
        let shared = Box::leak(Box::new(Shared {
            world: Mutex::new(World::new(seed)),
            work: Condvar::new(),
        }));
        Self {
            shared,
            wire: None,
            sysfs: tempfile::tempdir().unwrap(),
            seed,
        }
    }

    /// A fabric on which they also move while the hosts sleep.
    pub fn new(seed: u64) -> Self {
        let mut fabric = Self::manual(seed);
        let shared = fabric.shared;
        fabric.wire = Some(std::thread::spawn(move || {
            let mut world = shared.world.lock();
            while !world.is_stopped {
                if world.step() {
                    MutexGuard::bump(&mut world);
                } else {
                    shared.work.wait_for(&mut world, Duration::from_millis(20));
                }
            }
        }));
        fabric
    }

    /// Adds a host. `settings` are pairs such as `("SL", "3")`.
    pub fn host(&self, cards: &[Card], settings: &[(&str, &str)]) -> Rdma {
        let calls = calls::install(self.shared, cards, self.sysfs.path());
        let ports = cards.iter().flat_map(|card| &card.ports);
        let gids: Vec<_> = ports.flat_map(PortSpec::own_gids).collect();
        Rdma {
            settings: Settings::with(settings).unwrap(),
            host: Some(Arc::new(Host::open(
                Ok(calls),
                Box::new(move || Ok(gids.clone())),
            ))),
        }
    }

    /// Moves one request a little. False if none can move.
    pub fn step(&self) -> bool {
        self.shared.enter().step()
    }

    pub fn settle(&self) {
        while self.step() {}
    }

    /// From now on no packet arrives.
    pub fn cut(&self) {
        self.shared.enter().is_cut = true;
    }

    /// Stops or resumes all movement, without any request failing for it.
    pub fn pause(&self, is_paused: bool) {
        self.shared.enter().is_paused = is_paused;
        self.shared.work.notify_one();
    }

    /// Makes every open device report that it has failed.
    pub fn kill_devices(&self) {
        self.shared.enter().kill_devices();
    }

    pub fn counts(&self) -> Counts {
        self.shared.enter().counts
    }

    /// What is held on some cards, which are numbered in the order that they were added.
    pub fn usage(&self, cards: Range<usize>) -> Usage {
        self.shared.enter().usage(cards)
    }

    /// For each live queue pair: its card's name, and every attribute that was set.
    pub fn queue_pairs(&self) -> Vec<(String, ibv_qp_attr)> {
        let world = self.shared.enter();
        world
            .queue_pairs
            .values()
            .map(|pair| (world.cards[pair.card].name.clone(), pair.attr))
            .collect()
    }

    /// For each live completion queue, oldest first: its card's name, and its entries.
    pub fn completion_queues(&self) -> Vec<(String, usize)> {
        let world = self.shared.enter();
        let name = |context| world.cards[world.contexts[context].card].name.clone();
        let queues = world.queues.values();
        queues
            .map(|queue| (name(&queue.context), queue.capacity))
            .collect()
    }

    /// The rules broken since the last call.
    pub fn take_broken(&self) -> Vec<(Rule, String)> {
        std::mem::take(&mut self.shared.enter().broken)
    }

    /// Asserts that, within a generous time, every object but the contexts has been destroyed.
    pub fn assert_nothing_is_left(&self) {
        let deadline = std::time::Instant::now() + Duration::from_secs(30);
        while self.shared.enter().live_objects() > 0 {
            assert!(
                std::time::Instant::now() < deadline,
                "seed {}: verbs objects leak",
                self.seed
            );
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Fails the test if a rule was broken.
impl Drop for Fabric {
    fn drop(&mut self) {
        self.shared.enter().is_stopped = true;
        self.shared.work.notify_one();
        let wire = self.wire.take().map(std::thread::JoinHandle::join);
        let broken = self.take_broken();
        if std::thread::panicking() {
            eprintln!(
                "the simulated card had seed {}, and saw {broken:#?}",
                self.seed
            );
        } else {
            assert!(
                broken.is_empty() && wire.is_none_or(|wire| wire.is_ok()),
                "seed {}: {broken:#?}",
                self.seed
            );
        }
    }
}
