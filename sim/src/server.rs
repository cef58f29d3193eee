//! Drives an engine as a real server's serving thread and task threads do.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Wake, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use sparsewire::optim::Registry;
use sparsewire_checkpoint::Directory;
use sparsewire_engine::{Engine, EngineConfig, Flow, Host, Outbox, Peer, Task, Workspace};
use sparsewire_protocol::Frame;
use sparsewire_store::Pool;

use crate::disk::{Mount, ROOT};
use crate::network::Side;
use crate::world::{Event, Shared};

pub(crate) const TICK: Duration = Duration::from_millis(100);
const LINGER: Duration = Duration::from_secs(1);
const MEMORY_BYTES: u64 = 8 << 20;

pub(crate) struct Server {
    world: Shared,
    engine: Engine,
    tasks: Arc<Tasks>,
    workspace: Workspace,
    /// By wire.
    connections: BTreeMap<usize, Connection>,
    parked: BTreeSet<usize>,
}

struct Connection {
    peer: Peer,
    alarm: Arc<Alarm>,
    is_over: bool,
}

/// A waker that schedules an event, once until that has come.
struct Alarm {
    world: Shared,
    event: Event,
    is_set: AtomicBool,
}

impl Alarm {
    fn new(world: &Shared, event: Event) -> Arc<Self> {
        Arc::new(Self {
            world: world.clone(),
            event,
            is_set: false.into(),
        })
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if !self.is_set.swap(true, Relaxed) {
            let world = &mut *self.world.lock();
            let longest = match self.event {
                Event::Step(..) => world.settings.step_time,
                _ => world.settings.latency,
            };
            let delay = world.up_to(longest);
            world.after(delay, self.event);
        }
    }
}

struct Tasks {
    world: Shared,
    server: usize,
    running: Mutex<BTreeMap<u64, (Task, Arc<Alarm>)>>,
}

impl Host for Tasks {
    fn spawn(&self, task: Task) -> io::Result<()> {
        let number = self.world.lock().rng.u64(..);
        let alarm = Alarm::new(&self.world, Event::Step(self.server, number));
        alarm.wake_by_ref();
        self.running.lock().insert(number, (task, alarm));
        Ok(())
    }

    fn date_ms(&self) -> u64 {
        self.world.lock().now.as_millis() as u64
    }
}

struct Replies<'a>(&'a Shared, usize);

impl Outbox for Replies<'_> {
    fn send_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) {
        let mut frame = Frame::default();
        fill(frame.append(len));
        self.0.lock().send(self.1, Side::Client, frame);
    }

    fn pass(&mut self, _descriptors: &[BorrowedFd<'_>]) -> bool {
        false
    }

    fn is_full(&self) -> bool {
        false
    }
}

impl Server {
    pub fn start(world: &Shared, server: usize, registry: &Registry) -> Self {
        let (settings, life, seed) = {
            let world = &mut *world.lock();
            let state = &mut world.servers[server];
            (state.is_up, state.life) = (true, state.life + 1);
            (world.settings, state.life, world.rng.u64(..))
        };
        let disk = Arc::new(Mount {
            world: world.clone(),
            server,
            life,
        });
        let config = EngineConfig {
            shards: settings.shards,
            workers: settings.workers,
            timeout: settings.server_timeout,
            registry: registry.clone(),
            checkpoints: Some(
                Directory::create_on(disk, Path::new(ROOT)).expect("the root is there"),
            ),
            ..EngineConfig::default()
        };
        let tasks = Arc::new(Tasks {
            world: world.clone(),
            server,
            running: Mutex::default(),
        });
        let pool = Pool::without_thread(MEMORY_BYTES).expect("there is memory");
        Self {
            world: world.clone(),
            engine: Engine::new(config, pool, tasks.clone(), seed).expect("the settings are valid"),
            tasks,
            workspace: Workspace::default(),
            connections: BTreeMap::new(),
            parked: BTreeSet::new(),
        }
    }

    pub fn requests_tried(&self) -> u64 {
        self.workspace.attempts()
    }

    pub fn workers_visited(&self) -> u64 {
        self.engine.workers_visited()
    }

    pub fn accept(&mut self, wire: usize) {
        let alarm = Alarm::new(&self.world, Event::Retry(wire));
        let peer = Peer::new(&self.engine, alarm.clone().into());
        self.connections.insert(
            wire,
            Connection {
                peer,
                alarm,
                is_over: false,
            },
        );
    }

    fn serve(
        &mut self,
        wire: usize,
        act: impl FnOnce(&mut Peer, &mut Workspace, &mut Replies<'_>) -> Flow,
    ) {
        let Some(connection) = self
            .connections
            .get_mut(&wire)
            .filter(|connection| !connection.is_over)
        else {
            return;
        };
        if act(
            &mut connection.peer,
            &mut self.workspace,
            &mut Replies(&self.world, wire),
        ) == Flow::Close
        {
            connection.is_over = true;
            self.world
                .lock()
                .after(LINGER, Event::Break(wire, Side::Server));
        }
        if connection.peer.has_parked() {
            self.parked.insert(wire);
        }
    }

    pub fn execute(&mut self, wire: usize, frame: &Frame) {
        self.serve(wire, |peer, workspace, replies| {
            peer.execute(frame.bytes(), workspace, replies)
        });
    }

    pub fn retry(&mut self, wire: usize, explain: bool) {
        if let Some(connection) = self.connections.get(&wire) {
            connection.alarm.is_set.store(false, Relaxed);
        }
        self.serve(wire, |peer, workspace, replies| match peer.has_parked() {
            true => peer.retry(workspace, replies, explain),
            false => Flow::Continue,
        });
    }

    pub fn disconnect(&mut self, wire: usize) {
        let now = self.world.lock().instant();
        self.connections
            .remove(&wire)
            .into_iter()
            .for_each(|connection| connection.peer.disconnect(now));
    }

    pub fn step(&mut self, number: u64) {
        let Some((mut task, alarm)) = self.tasks.running.lock().remove(&number) else {
            return;
        };
        alarm.is_set.store(false, Relaxed);
        if task.step(&Waker::from(alarm.clone())).is_pending() {
            self.tasks.running.lock().insert(number, (task, alarm));
        }
    }

    pub fn tick(&mut self) {
        let now = self.world.lock().instant();
        self.engine.expire(now);
        if let Some(change) = self.engine.change_in_doubt() {
            for (&wire, connection) in &self.connections {
                connection
                    .peer
                    .ask_for_outcome(change, &mut Replies(&self.world, wire));
            }
        }
        std::mem::take(&mut self.parked)
            .into_iter()
            .for_each(|wire| self.retry(wire, true));
    }
}

/// Its tasks hold the engine, which holds them.
impl Drop for Server {
    fn drop(&mut self) {
        let tasks = std::mem::take(&mut *self.tasks.running.lock());
        drop(tasks);
    }
}
