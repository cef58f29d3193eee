//! The loop that takes one event at a time to its server or its process.

use std::time::Duration;

use sparsewire::optim::Registry;
use sparsewire_cluster::{Node, TICK};
use sparsewire_protocol::{ClusterMap, ClusterStats};

use crate::coroutine::Coroutine;
use crate::faults::{Fault, Storm};
use crate::network::{Packet, Side};
use crate::process::Process;
use crate::server::Server;
use crate::world::{Event, ProcessState, ServerState, Settings, Shared, World};

/// No cluster takes so long to be whole again, once nothing more goes wrong.
const RECOVERY: Duration = Duration::from_secs(200);

/// A cluster and the programs that use it.
pub struct Simulation {
    world: Shared,
    processes: Vec<Option<Coroutine>>,
    running: usize,
    servers: Vec<Option<Server>>,
    registry: Registry,
}

/// What a simulation has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Requests and replies.
    pub messages: u64,
    /// The requests that servers have executed, or tried again after a wait.
    pub requests_tried: u64,
    /// The times that servers' rounds and barriers have looked at a worker.
    pub workers_visited: u64,
}

impl Simulation {
    /// One that has no servers yet. If it `is_traced`, it prints all that happens.
    pub fn new(seed: u64, is_traced: bool) -> Self {
        let mut world = World::new(seed);
        world.is_traced = is_traced;
        Self {
            world: Shared::new(world.into()),
            processes: Vec::new(),
            running: 0,
            servers: Vec::new(),
            registry: Registry::default(),
        }
    }

    /// Random numbers for a scenario's own choices.
    pub fn rng(&self) -> fastrand::Rng {
        self.world.lock().rng.fork()
    }

    /// The update rules of the servers that start from now on.
    pub fn registry(&mut self) -> &mut Registry {
        &mut self.registry
    }

    /// Starts the servers.
    pub fn start(&mut self, settings: Settings) {
        let mut world = self.world.lock();
        world.trace(format_args!("{settings:?}"));
        world.settings = settings;
        world
            .servers
            .resize_with(settings.servers, ServerState::default);
        for server in 0..settings.servers {
            let delay = world.up_to(TICK);
            world.after(delay, Event::Tick(server));
        }
        drop(world);
        let running = settings
            .replication
            .map_or(settings.servers, |it| it.founders);
        let start =
            |server| (server < running).then(|| Server::start(&self.world, server, &self.registry));
        self.servers = (0..settings.servers).map(start).collect();
    }

    /// Starts a process, and returns its number.
    pub fn spawn(
        &mut self,
        name: impl Into<String>,
        program: impl FnOnce(&Process) + 'static,
    ) -> usize {
        let (number, mut world) = (self.processes.len(), self.world.lock());
        world.processes.push(ProcessState {
            name: name.into(),
            ..ProcessState::default()
        });
        world.soon(Event::Resume(number));
        let process = Process {
            world: self.world.clone(),
            number,
        };
        self.processes
            .push(Some(Coroutine::new(move || program(&process))));
        self.running += 1;
        number
    }

    /// Makes something go wrong now.
    pub fn inject(&mut self, fault: Fault) {
        self.world.lock().inject(fault);
    }

    /// Makes things go wrong from now on.
    pub fn storm(&mut self, storm: Storm) {
        let mut world = self.world.lock();
        world.trace(format_args!("{storm:?}"));
        world.storm = Some(storm);
        world.has_been_lossy |= storm.is_rough && storm.crashes_servers;
    }

    /// Ends the storm, and runs until the servers are back and have given up all who are gone. A
    /// cluster must then be healthy, with every backup equal to its primary.
    pub fn calm(&mut self) {
        let mut world = self.world.lock();
        if world.settings.replication.is_some() {
            let end = world.calm();
            drop(world);
            return self.heal(end);
        }
        let time = world.calm() - world.now
            + world.settings.timeout.max(world.settings.server_timeout) * 4;
        drop(world);
        self.spawn("calm", move |process| process.sleep(time));
        self.run();
    }

    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.servers.iter().flatten().filter_map(Server::node)
    }

    /// The cluster's map, as etcd has it.
    pub fn map(&self) -> Option<ClusterMap> {
        self.world.lock().etcd.map.clone()
    }

    /// What each server that is running knows of the cluster.
    pub fn cluster_stats(&self) -> Vec<ClusterStats> {
        self.nodes().map(Node::cluster_stats).collect()
    }

    /// Runs for a while, whether or not any process does.
    pub fn run_for(&mut self, time: Duration) {
        let end = self.world.lock().now + time;
        while self.world.lock().now < end {
            let event = self.world.lock().next_event();
            self.handle(event);
        }
    }

    fn is_healthy(&self) -> bool {
        let (epoch, is_whole) = {
            let world = self.world.lock();
            let is_back = |it: &ServerState| !it.is_draining && (it.is_up || it.life == 0);
            (
                world.etcd.map.as_ref().map(|map| map.epoch),
                world.servers.iter().all(is_back),
            )
        };
        let is_listed = |stats: &ClusterStats| stats.servers.len() == self.nodes().count();
        is_whole
            && self.nodes().map(Node::stats).all(|stats| {
                let cluster = stats.cluster.expect("it is a node");
                stats.clients == 0
                    && cluster.healthy
                    && Some(cluster.epoch) == epoch
                    && is_listed(&cluster)
            })
    }

    /// Runs until the cluster is healthy, no sooner than `end`, and compares its copies.
    fn heal(&mut self, end: Duration) {
        let check = self.world.lock().rng.u64(..);
        let shards = self.map().map_or(0, |map| map.shards.len());
        let mut is_whole = false;
        loop {
            self.run_for(if is_whole { TICK / 10 } else { TICK * 2 });
            let now = self.world.lock().now;
            assert!(
                now < end + RECOVERY,
                "the cluster never heals: {:#?}",
                self.cluster_stats()
            );
            if self.running == 0 && self.nodes().any(Node::needs_a_client) {
                self.spawn("settler", |process| {
                    _ = process
                        .connect(None)
                        .and_then(|client| client.drive(TICK * 5))
                });
            }
            is_whole = now >= end && self.running == 0 && self.is_healthy();
            if is_whole {
                let comparisons = self.nodes().flat_map(|node| node.verify(check));
                let outcomes = comparisons
                    .filter_map(|it| it.outcome)
                    .filter(Result::is_ok);
                if outcomes.count() >= shards {
                    return self.nodes().for_each(|node| self.check_copies(node));
                }
            }
        }
    }

    fn check_copies(&self, node: &Node) {
        let (stats, is_excused) = (node.cluster_stats(), self.world.lock().has_been_lossy);
        assert!(
            stats.failed_copies == 0 || is_excused,
            "a copy on {} has differed from its primary",
            stats.address
        );
    }

    /// How many things have gone wrong.
    pub fn faults(&self) -> usize {
        self.world.lock().faults
    }

    /// A hash of all that has happened, and when.
    pub fn digest(&self) -> u64 {
        self.world.lock().digest()
    }

    /// What it has done so far.
    pub fn counts(&self) -> Counts {
        let servers = || self.servers.iter().flatten();
        Counts {
            messages: self.world.lock().messages,
            requests_tried: servers().map(Server::requests_tried).sum(),
            workers_visited: servers().map(Server::workers_visited).sum(),
        }
    }

    /// Runs until every process has ended.
    ///
    /// # Panics
    /// If a program does, or a call outlasts its deadline.
    pub fn run(&mut self) {
        self.run_until(|| false);
    }

    /// The same, but it stops early once `is_done`.
    pub fn run_until(&mut self, mut is_done: impl FnMut() -> bool) {
        while self.running > 0 && !is_done() {
            let event = self.world.lock().next_event();
            self.handle(event);
        }
    }

    fn handle(&mut self, event: Event) {
        let mut world = self.world.lock();
        let server = match event {
            Event::Arrive(wire, side) | Event::Break(wire, side) | Event::Retry(wire, side)
                if world.wires[wire].server_at(side).is_some() =>
            {
                world.wires[wire].server_at(side).expect("it has one")
            }
            Event::Arrive(wire, side) => {
                return (world.arrive(wire, side).into_iter())
                    .for_each(|packet| world.deliver(wire, packet));
            }
            Event::Break(wire, _) | Event::Retry(wire, _) => {
                return world.deliver(wire, Packet::Reset);
            }
            Event::DialTimeout(wire) if world.wires[wire].server_at(Side::Client).is_some() => {
                if world.wires[wire].is_dialing {
                    world.after(Duration::ZERO, Event::Break(wire, Side::Client));
                }
                return;
            }
            Event::DialTimeout(wire) => return world.time_out_dial(wire),
            Event::Timer(process) => {
                let now = world.now;
                world.processes[process].timer.take_if(|at| *at <= now);
                return world.wake(process);
            }
            Event::Resume(process) => {
                drop(world);
                return self.resume(process);
            }
            Event::Bury(server) => {
                drop(world);
                let buried = self.servers[server].take();
                return buried
                    .iter()
                    .filter_map(Server::node)
                    .for_each(|node| self.check_copies(node));
            }
            Event::Start(server) if self.servers[server].is_some() => return,
            Event::Start(server) => {
                world.trace(format_args!("server {server} starts"));
                drop(world);
                return self.servers[server] =
                    Some(Server::start(&self.world, server, &self.registry));
            }
            Event::Keep(server, call) if call != world.servers[server].keeper_calls => return,
            Event::Drain(server) if !world.servers[server].is_draining => return,
            Event::Step(server, _)
            | Event::Tick(server)
            | Event::Keep(server, _)
            | Event::Drain(server)
            | Event::Verify(server) => server,
        };
        let ServerState {
            stalled_until,
            is_up,
            ..
        } = world.servers[server];
        if world.put_off(stalled_until, event) {
            return;
        }
        let packet = match event {
            Event::Arrive(wire, side) => world.arrive(wire, side),
            Event::Break(..) => Some(Packet::Reset),
            _ => None,
        };
        match (event, &packet) {
            (Event::Tick(_), _) => world.after(TICK, event),
            (Event::Arrive(wire, Side::Server), Some(Packet::Open)) => world.accept(wire),
            (Event::Arrive(wire, _), Some(Packet::Open)) => world.wires[wire].is_dialing = false,
            (
                Event::Arrive(wire, side) | Event::Break(wire, side),
                Some(Packet::Reset | Packet::Refused),
            ) => world.close(wire, side),
            _ => {}
        }
        let check = matches!(event, Event::Verify(_)).then(|| world.rng.u64(..));
        drop(world);
        let (number, Some(server)) = (server, self.servers[server].as_mut().filter(|_| is_up))
        else {
            return;
        };
        match (event, packet) {
            (Event::Arrive(wire, side) | Event::Break(wire, side), Some(packet)) => match packet {
                Packet::Open => server.open((wire, side)),
                Packet::Message(frame) => server.execute((wire, side), &frame),
                Packet::Refused => server
                    .take_dial((wire, side))
                    .into_iter()
                    .for_each(|it| it.vacant()),
                Packet::Reset => server.disconnect((wire, side)),
            },
            (Event::Retry(wire, side), _) => server.retry((wire, side), false),
            (Event::Step(_, number), _) => server.step(number),
            (Event::Tick(_), _) => server.tick(),
            (Event::Keep(..), _) => server.keep(),
            (Event::Verify(_), _) => _ = server.node().zip(check).map(|(node, id)| node.verify(id)),
            (Event::Drain(_), _) => {
                let is_empty = server
                    .node()
                    .is_none_or(|node| matches!(node.drain(), Ok(0)) && node.leave());
                let world = &mut *self.world.lock();
                let delay = world.up_to(TICK);
                if is_empty {
                    world.crash_server(number, Some(delay));
                } else {
                    world.after(delay, event);
                }
            }
            _ => {}
        }
    }

    fn resume(&mut self, process: usize) {
        let Some(coroutine) = &mut self.processes[process] else {
            return;
        };
        let mut world = self.world.lock();
        let ProcessState {
            is_dead,
            stalled_until,
            call,
            ref name,
            ..
        } = world.processes[process];
        if let Some((call, deadline)) = call {
            assert!(
                world.now <= deadline,
                "{name}: {call} has outlasted its deadline"
            );
        }
        if !is_dead && world.put_off(stalled_until, Event::Resume(process)) {
            return;
        }
        drop(world);
        if is_dead || coroutine.resume() {
            self.world.lock().end_process(process);
            self.processes[process] = None;
            self.running -= 1;
        }
    }
}
