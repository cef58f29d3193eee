//! Drives an engine, or a cluster's node, as a real server's serving thread and task threads do.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sparsewire::network::ConnectionId;
use sparsewire::optim::Registry;
use sparsewire_checkpoint::Directory;
use sparsewire_cluster::{Connection as Peer, Dial, Node, SILENCE, Service};
use sparsewire_engine::{Engine, EngineConfig, Flow, Host, Outbox, Task, Workspace};
use sparsewire_protocol::{Frame, MemberId, ServerId};
use sparsewire_store::Pool;

use crate::cluster::Keeper;
use crate::disk::{Mount, ROOT};
use crate::network::{Dialer, Side, address_of};
use crate::world::{Event, Shared};

const LINGER: Duration = Duration::from_secs(1);
const MEMORY_BYTES: u64 = 8 << 20;

pub(crate) struct Server {
    world: Shared,
    number: usize,
    service: Service,
    keeper: Keeper,
    tasks: Arc<Tasks>,
    workspace: Workspace,
    connections: BTreeMap<End, Connection>,
    parked: BTreeSet<End>,
}

/// A wire, and the server's side of it.
pub(crate) type End = (usize, Side);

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
    /// By wire.
    dials: Mutex<BTreeMap<usize, Dial>>,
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

impl sparsewire_cluster::Host for Tasks {
    fn now(&self) -> Instant {
        self.world.lock().instant_on(self.server)
    }

    fn dial(&self, dial: Dial) {
        let (server, number, mut world) = (ServerId::FIRST, 0, self.world.lock());
        if world.servers[self.server].is_up {
            let id = ConnectionId { server, number };
            let wire = world.dial(Dialer::Server(self.server), id, dial.address(), SILENCE);
            self.dials.lock().insert(wire, dial);
        }
    }

    fn wake_keeper(&self) {
        let world = &mut *self.world.lock();
        let state = &mut world.servers[self.server];
        if !std::mem::replace(&mut state.is_keeper_woken, true) && state.is_keeper_idle {
            let delay = world.up_to(world.settings.latency);
            world.call_keeper(self.server, delay);
        }
    }
}

struct Replies<'a>(&'a Shared, End);

impl Outbox for Replies<'_> {
    fn send_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) {
        let mut frame = Frame::default();
        fill(frame.append(len));
        let (wire, side) = self.1;
        self.0.lock().send(wire, side.other(), frame);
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
            state.id = MemberId(world.rng.u64(..));
            (world.settings, state.life, state.id.0)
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
            grace: settings.grace,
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
            dials: Mutex::default(),
        });
        let pool = Pool::without_thread(MEMORY_BYTES).expect("there is memory");
        let service = match settings.replication {
            None => Engine::new(config, pool, tasks.clone(), seed).map(Service::Alone),
            Some(replication) => {
                let settings = sparsewire_cluster::Settings {
                    id: MemberId(seed),
                    address: address_of(server),
                    host: address_of(server),
                    servers: replication.founders,
                    replicas: Some(replication.replicas),
                    shards: Some(replication.shards),
                    copy_rate: replication.copy_rate,
                };
                let mut locked = world.lock();
                locked.servers[server].drift = (locked.rng.f64() * 2.0 - 1.0) * replication.drift;
                locked.call_keeper(server, Duration::ZERO);
                drop(locked);
                Node::new(settings, config, pool, tasks.clone()).map(Service::Member)
            }
        };
        Self {
            world: world.clone(),
            number: server,
            service: service.expect("the settings are valid"),
            keeper: Keeper::default(),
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
        self.service
            .engines()
            .iter()
            .map(Engine::workers_visited)
            .sum()
    }

    pub fn node(&self) -> Option<&Node> {
        match &self.service {
            Service::Alone(_) => None,
            Service::Member(node) => Some(node),
        }
    }

    pub fn keep(&mut self) {
        if let Service::Member(node) = &self.service {
            self.keeper.step(node, self.number, &self.world);
        }
    }

    /// Takes up a connection that it has accepted, or that its dial has made.
    pub fn open(&mut self, end: End) {
        let alarm = Alarm::new(&self.world, Event::Retry(end.0, end.1));
        let peer = match (end.1, self.take_dial(end)) {
            (Side::Server, _) => self.service.accept(alarm.clone().into()),
            (Side::Client, Some(dial)) => dial.connected(alarm.clone().into()),
            (Side::Client, None) => return,
        };
        let connection = Connection {
            peer,
            alarm,
            is_over: false,
        };
        self.connections.insert(end, connection);
        self.retry(end, false);
    }

    pub fn take_dial(&self, (wire, side): End) -> Option<Dial> {
        (side == Side::Client).then(|| self.tasks.dials.lock().remove(&wire))?
    }

    fn serve(
        &mut self,
        end: End,
        act: impl FnOnce(&mut Peer, &mut Workspace, &mut Replies<'_>) -> Flow,
    ) {
        let Some(connection) = self
            .connections
            .get_mut(&end)
            .filter(|connection| !connection.is_over)
        else {
            return;
        };
        if act(
            &mut connection.peer,
            &mut self.workspace,
            &mut Replies(&self.world, end),
        ) == Flow::Close
        {
            connection.is_over = true;
            self.world.lock().after(LINGER, Event::Break(end.0, end.1));
        }
        if connection.peer.has_parked() {
            self.parked.insert(end);
        }
    }

    pub fn execute(&mut self, end: End, frame: &Frame) {
        self.serve(end, |peer, workspace, replies| {
            peer.execute(frame.bytes(), workspace, replies)
        });
    }

    pub fn retry(&mut self, end: End, explain: bool) {
        if let Some(connection) = self.connections.get(&end) {
            connection.alarm.is_set.store(false, Relaxed);
        }
        self.serve(end, |peer, workspace, replies| match peer.has_parked() {
            true => peer.retry(workspace, replies, explain),
            false => Flow::Continue,
        });
    }

    pub fn disconnect(&mut self, end: End) {
        let now = self.world.lock().instant_on(self.number);
        drop(self.take_dial(end));
        self.connections
            .remove(&end)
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
        let now = self.world.lock().instant_on(self.number);
        self.service.expire(now);
        if self.service.is_in_doubt() {
            for (&end, connection) in &self.connections {
                connection
                    .peer
                    .ask_for_outcome(&mut Replies(&self.world, end));
            }
        }
        std::mem::take(&mut self.parked)
            .into_iter()
            .for_each(|end| self.retry(end, true));
    }
}

/// Its tasks hold the engine, which holds them.
impl Drop for Server {
    fn drop(&mut self) {
        self.world.lock().servers[self.number].is_up = false;
        self.node().inspect(|node| node.stop());
        self.connections.clear();
        let dials = std::mem::take(&mut *self.tasks.dials.lock());
        let tasks = std::mem::take(&mut *self.tasks.running.lock());
        drop((dials, tasks));
    }
}
