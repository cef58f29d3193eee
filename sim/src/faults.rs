//! What can go wrong, and the storms that choose it at random.

use std::time::Duration;

use crate::network::{Dialer, Side};
use crate::world::{Event, World};

/// The connections between a process and a server. `None` stands for all of them, and with no process
/// it covers a server's connections to the others too.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "both are numbers from 0")]
pub struct Link {
    pub process: Option<usize>,
    pub server: Option<usize>,
}

impl Link {
    pub(crate) fn covers(self, dialer: Dialer, server: usize) -> bool {
        let has = |server| self.server.is_none_or(|it| it == server);
        match dialer {
            Dialer::Process(process) => self.process.is_none_or(|it| it == process) && has(server),
            Dialer::Server(from) => self.process.is_none() && (has(server) || has(from)),
        }
    }
}

/// One thing that goes wrong.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Connections are reset. Their ends learn of it at different moments.
    Cut(Link),
    /// Only the clients' ends are reset, and the servers' hear nothing.
    HalfCut(Link),
    /// The network forgets connections without a word. New ones work.
    Drop(Link),
    /// Nothing gets through for a while. What was sent arrives afterwards, if its connection lasts.
    Partition(Link, Duration),
    /// A process does not run for a while.
    StallProcess(usize, Duration),
    /// A server does not run for a while.
    StallServer(usize, Duration),
    /// A process is killed.
    CrashProcess(usize),
    /// A server is killed, and an empty one starts in its place after a while, if that is given.
    CrashServer(usize, Option<Duration>),
    /// All servers are killed and start again, and the disk may lose whatever was not synced.
    PowerLoss,
    /// An operation on the disk fails, before or after it has had its effect. Only storms make this.
    DiskError,
    /// Nothing gets through for a while between a server and another, or all others.
    Sever(usize, Option<usize>, Duration),
    /// A server, or every one, cannot reach etcd for a while.
    LoseEtcd(Option<usize>, Duration),
    /// A server starts, unless it is running.
    StartServer(usize),
    /// A server is drained, stops, and starts again.
    RestartServer(usize),
    /// A server compares the copies of the shards that it leads.
    Verify(usize),
}

/// Faults at random. Messages and disk operations set them off, so they come in the middle of things.
#[derive(Clone, Copy, Debug, Default)]
pub struct Storm {
    /// One message in this many sets off a fault.
    pub one_in: u32,
    /// The most faults.
    pub faults: u32,
    /// Without this, it makes only faults that no call may fail by. With it, processes crash too.
    pub is_rough: bool,
    /// Whether a rough one crashes servers, and fails their disk.
    pub crashes_servers: bool,
}

/// Ten of these together are well inside every time-out.
const GENTLE_DELAY: Duration = Duration::from_millis(200);

impl World {
    /// Whether the storm has a fault for this moment, with a chance of its own or of `one_in`.
    fn roll(&mut self, one_in: Option<u32>) -> Option<Storm> {
        let storm = self.storm.as_mut().filter(|storm| storm.faults > 0)?;
        if self.rng.u32(..one_in.unwrap_or(storm.one_in)) > 0 {
            return None;
        }
        storm.faults -= 1;
        Some(*storm)
    }

    pub fn roll_for_message(&mut self, wire: usize) {
        let Some(storm) = self.roll(None) else { return };
        let (dialer, server) = (self.wires[wire].dialer, self.wires[wire].server);
        let is_replicated = self.settings.replication.is_some();
        let process = match dialer {
            Dialer::Process(process) if !is_replicated || self.rng.u32(..3) == 0 => process,
            Dialer::Server(_) if self.rng.u32(..4) == 0 => {
                self.faults += 1;
                return self.after(Duration::ZERO, Event::Break(wire, Side::Server));
            }
            Dialer::Server(from) if self.rng.bool() => return self.inject_survivable(from),
            _ => return self.inject_survivable(server),
        };
        let one = Link {
            process: Some(process),
            server: Some(server),
        };
        let links = [
            one,
            one,
            Link {
                process: None,
                ..one
            },
            Link {
                server: None,
                ..one
            },
        ];
        let link = links[self.rng.usize(..links.len())];
        let longest = match storm.is_rough {
            true => self.settings.timeout * self.rng.u32(1..=30) / 10,
            false => GENTLE_DELAY,
        };
        let time = self.up_to(longest);
        let has_lost_a_wire = self.processes[process].has_lost_a_wire;
        let fault = match self.rng.u32(..if storm.is_rough { 12 } else { 8 }) {
            0..=2 => Fault::Cut(link),
            3 => Fault::HalfCut(link),
            4 if storm.is_rough => Fault::Drop(link),
            // A client replaces a silent connection once in a call, and not while it is replacing one.
            4 if self.wires[wire].is_greeted()
                && self.wires_of(one) == [wire]
                && !has_lost_a_wire
                && !is_replicated =>
            {
                self.processes[process].has_lost_a_wire = true;
                Fault::Drop(one)
            }
            5 => Fault::Partition(link, time),
            6 => Fault::StallServer(server, time),
            8 | 9 => Fault::CrashProcess(process),
            10 if storm.crashes_servers => Fault::CrashServer(server, Some(time)),
            11 if storm.crashes_servers => Fault::PowerLoss,
            _ => Fault::StallProcess(process, time),
        };
        self.inject(fault);
    }

    /// Returns whether the operation fails.
    pub fn roll_for_disk(&mut self, server: usize, one_in: u32) -> bool {
        let may_fail = self
            .storm
            .is_some_and(|storm| storm.is_rough && storm.crashes_servers);
        if !may_fail || self.roll(Some(one_in)).is_none() {
            return false;
        }
        let fault = match self.rng.u32(..3) {
            0 => Fault::PowerLoss,
            1 => Fault::CrashServer(server, Some(self.up_to(self.settings.timeout))),
            _ => Fault::DiskError,
        };
        self.inject(fault);
        true
    }

    /// The wires of a link that have an open end. A gentle storm spares a client's first hello.
    fn wires_of(&self, link: Link) -> Vec<usize> {
        let is_gentle = self.storm.is_some_and(|storm| !storm.is_rough);
        let wires = (0..self.wires.len()).filter(|&wire| {
            let wire = &self.wires[wire];
            link.covers(wire.dialer, wire.server)
                && (wire.is_open(Side::Client) || wire.is_open(Side::Server))
                && (wire.is_resumable() || !is_gentle)
        });
        wires.collect()
    }

    /// Each end gives a connection up that has been silent for its time-out.
    fn give_up_within(&mut self, wire: usize, silence: Duration) {
        let timeouts = [
            (Side::Client, self.settings.timeout),
            (Side::Server, self.settings.server_timeout),
        ];
        for (side, timeout) in timeouts
            .into_iter()
            .filter(|&(_, timeout)| timeout <= silence)
        {
            self.after(timeout, Event::Break(wire, side));
        }
    }

    pub fn inject(&mut self, fault: Fault) {
        self.trace(format_args!("FAULT {fault:?}"));
        self.faults += 1;
        match fault {
            Fault::Cut(link) => {
                for wire in self.wires_of(link) {
                    let side = if self.rng.bool() {
                        Side::Client
                    } else {
                        Side::Server
                    };
                    self.soon(Event::Break(wire, side));
                }
            }
            Fault::HalfCut(link) | Fault::Drop(link) => {
                for wire in self.wires_of(link) {
                    self.wires[wire].is_dropped = true;
                    self.give_up_within(wire, Duration::MAX);
                    if matches!(fault, Fault::HalfCut(_)) {
                        self.soon(Event::Break(wire, Side::Client));
                    }
                }
            }
            Fault::Partition(link, time) => {
                self.partitions.push((link, self.now + time));
                self.wires_of(link)
                    .into_iter()
                    .for_each(|wire| self.give_up_within(wire, time));
            }
            Fault::StallProcess(process, time) => {
                let state = &mut self.processes[process];
                state.stalled_until = state.stalled_until.max(self.now) + time;
                // A call cannot end while its caller stands still.
                state
                    .call
                    .iter_mut()
                    .for_each(|(_, deadline)| *deadline += time);
            }
            Fault::StallServer(server, time) => {
                let state = &mut self.servers[server];
                state.stalled_until = state.stalled_until.max(self.now + time);
            }
            Fault::CrashProcess(process) => {
                self.end_process(process);
                self.soon(Event::Resume(process));
            }
            Fault::CrashServer(server, restart) => self.crash_server(server, restart),
            Fault::PowerLoss => {
                for server in 0..self.servers.len() {
                    let restart = self.up_to(self.settings.timeout);
                    self.crash_server(server, Some(restart));
                }
                self.files.lose_power(&mut self.rng);
            }
            Fault::DiskError => {}
            Fault::Sever(one, other, time) => self.severed.push((one, other, self.now + time)),
            Fault::LoseEtcd(server, time) => self.etcd.outages.push((server, self.now + time)),
            Fault::StartServer(server) => self.soon(Event::Start(server)),
            Fault::RestartServer(server) => {
                self.servers[server].is_draining = self.servers[server].is_up;
                self.soon(Event::Drain(server));
            }
            Fault::Verify(server) => self.soon(Event::Verify(server)),
        }
    }

    /// The system closes the connections of a process that is gone.
    pub fn end_process(&mut self, process: usize) {
        (
            self.processes[process].is_dead,
            self.processes[process].call,
        ) = (true, None);
        for wire in std::mem::take(&mut self.processes[process].wires) {
            self.close(wire, Side::Client);
        }
    }

    pub fn crash_server(&mut self, server: usize, restart: Option<Duration>) {
        if !std::mem::take(&mut self.servers[server].is_up) {
            return;
        }
        self.servers[server].stalled_until = Duration::ZERO;
        self.servers[server].is_draining = false;
        for wire in 0..self.wires.len() {
            for side in [Side::Client, Side::Server] {
                if self.wires[wire].server_at(side) == Some(server) {
                    self.close(wire, side);
                }
            }
        }
        self.after(Duration::ZERO, Event::Bury(server));
        restart
            .into_iter()
            .for_each(|time| self.after(time, Event::Start(server)));
    }

    /// Ends the storm. Returns when the last of its effects will be over.
    pub fn calm(&mut self) -> Duration {
        self.storm = None;
        let partitions = self.partitions.iter().map(|&(_, until)| until);
        let stalls = self.servers.iter().map(|server| server.stalled_until);
        let cuts =
            (self.severed.iter().map(|it| it.2)).chain(self.etcd.outages.iter().map(|it| it.1));
        partitions
            .chain(stalls)
            .chain(cuts)
            .fold(self.now, Duration::max)
    }
}
