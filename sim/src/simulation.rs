//! The loop that takes one event at a time to its server or its process.

use sparsewire::optim::Registry;

use crate::coroutine::Coroutine;
use crate::faults::{Fault, Storm};
use crate::network::{Packet, Side};
use crate::process::Process;
use crate::server::{Server, TICK};
use crate::world::{Event, ProcessState, ServerState, Settings, Shared, World};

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
        let start = |server| Some(Server::start(&self.world, server, &self.registry));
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
    }

    /// Ends the storm, and runs until the servers are back and have given up all who are gone.
    pub fn calm(&mut self) {
        let mut world = self.world.lock();
        let time = world.calm() - world.now
            + world.settings.timeout.max(world.settings.server_timeout) * 4;
        drop(world);
        self.spawn("calm", move |process| process.sleep(time));
        self.run();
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
            Event::Arrive(wire, Side::Client) => {
                return world
                    .arrive(wire, Side::Client)
                    .into_iter()
                    .for_each(|packet| world.deliver(wire, packet));
            }
            Event::Break(wire, Side::Client) => return world.deliver(wire, Packet::Reset),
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
                return self.servers[server] = None;
            }
            Event::Start(server) => {
                world.trace(format_args!("server {server} starts"));
                drop(world);
                return self.servers[server] =
                    Some(Server::start(&self.world, server, &self.registry));
            }
            Event::Arrive(wire, Side::Server)
            | Event::Break(wire, Side::Server)
            | Event::Retry(wire) => world.wires[wire].server,
            Event::Step(server, _) | Event::Tick(server) => server,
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
            (Event::Arrive(wire, _), Some(Packet::Open)) => world.accept(wire),
            (Event::Arrive(wire, side) | Event::Break(wire, side), Some(Packet::Reset)) => {
                world.close(wire, side)
            }
            _ => {}
        }
        drop(world);
        let Some(server) = self.servers[server].as_mut().filter(|_| is_up) else {
            return;
        };
        match (event, packet) {
            (Event::Arrive(wire, _) | Event::Break(wire, _), Some(packet)) => match packet {
                Packet::Open => server.accept(wire),
                Packet::Message(frame) => server.execute(wire, &frame),
                Packet::Reset => server.disconnect(wire),
            },
            (Event::Retry(wire), _) => server.retry(wire, false),
            (Event::Step(_, number), _) => server.step(number),
            (Event::Tick(_), _) => server.tick(),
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
