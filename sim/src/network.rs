//! Connections that behave as TCP's do: in order and without loss, until they break.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::task::Waker;
use std::time::{Duration, Instant};

use sparsewire::network::{self, Abilities, ConnectionId, Network};
use sparsewire::transport::RegisteredBuffer;
use sparsewire::{Error, ErrorKind, Result};
use sparsewire_protocol::{Frame, Header, Op};

use crate::coroutine;
use crate::world::{Event, Shared, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Side {
    Client,
    Server,
}

pub(crate) enum Packet {
    /// A dial, or its acceptance.
    Open,
    Message(Frame),
    /// Nothing listens there.
    Refused,
    /// The sender's end is closed.
    Reset,
}

#[derive(Default)]
struct End {
    is_open: bool,
    /// What is on its way here.
    incoming: VecDeque<Packet>,
}

/// Who has a wire's client end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialer {
    Process(usize),
    Server(usize),
}

/// One connection.
pub(crate) struct Wire {
    pub dialer: Dialer,
    pub server: usize,
    id: ConnectionId,
    /// By side.
    ends: [End; 2],
    /// The network has forgotten it, and tells neither end.
    pub is_dropped: bool,
    /// The messages that its client has sent.
    sent: u64,
    /// The bytes of those that have not arrived.
    unsent_bytes: usize,
    pub is_dialing: bool,
    /// What its client has yet to learn.
    dialed: Option<Result<()>>,
    is_drained: bool,
    inbox: VecDeque<Frame>,
    is_listed: bool,
}

impl Wire {
    pub fn is_open(&self, side: Side) -> bool {
        self.ends[side as usize].is_open
    }

    /// The server that has that end, if one does.
    pub fn server_at(&self, side: Side) -> Option<usize> {
        match (side, self.dialer) {
            (Side::Server, _) => Some(self.server),
            (Side::Client, Dialer::Server(server)) => Some(server),
            (Side::Client, Dialer::Process(_)) => None,
        }
    }

    /// Whether its client has got past the hello.
    pub fn is_greeted(&self) -> bool {
        self.sent > 1
    }

    /// Whether its client has a session that it could resume.
    pub fn is_resumable(&self) -> bool {
        self.is_greeted() || self.id.number > 1 || matches!(self.dialer, Dialer::Server(_))
    }
}

pub(crate) fn address_of(server: usize) -> String {
    format!("server-{server}")
}

fn is_beat(frame: &[u8]) -> bool {
    const LONGEST_BEAT_BYTES: usize = 64;
    let (header, _) = Header::split(frame).expect("both ends send frames");
    header.id == 0
        && frame.len() <= LONGEST_BEAT_BYTES
        && matches!(header.op(), Ok(Op::Replicate | Op::Waiting))
}

fn describe(frame: &[u8]) -> String {
    let (header, body) = Header::split(frame).expect("both ends send frames");
    let op = header.op().expect("both ends send frames");
    match body.first() {
        _ if op == Op::Replicate && header.flags > 0 => {
            let words = body
                .as_chunks()
                .0
                .iter()
                .take(4)
                .map(|word| u64::from_le_bytes(*word));
            let text = String::from_utf8_lossy(body.get(56..).unwrap_or_default());
            let event = text.split('\0').next().unwrap_or_default();
            format!(
                "{} {:?} {event:.120}",
                ["piece", "ack"][usize::from(header.flags) - 1],
                Vec::from_iter(words)
            )
        }
        Some(b'{' | b'[') if !matches!(op, Op::Push | Op::Pull | Op::Assign | Op::Confirm) => {
            format!(
                "{op:?} #{} {:.300}",
                header.id,
                String::from_utf8_lossy(body)
            )
        }
        _ => format!("{op:?} #{}, {} bytes", header.id, body.len()),
    }
}

impl World {
    /// Starts to connect, and returns the wire.
    pub fn dial(
        &mut self,
        dialer: Dialer,
        id: ConnectionId,
        address: &str,
        timeout: Duration,
    ) -> usize {
        let server = address
            .strip_prefix("server-")
            .and_then(|it| it.parse().ok());
        let (wire, is_alive) = match dialer {
            Dialer::Process(process) => (self.wires.len(), !self.processes[process].is_dead),
            Dialer::Server(server) => (self.wires.len(), self.servers[server].is_up),
        };
        self.wires.push(Wire {
            dialer,
            server: server.expect("only servers are dialed"),
            id,
            ends: [
                End {
                    is_open: is_alive,
                    ..End::default()
                },
                End::default(),
            ],
            is_dropped: !is_alive,
            sent: 0,
            unsent_bytes: 0,
            is_dialing: true,
            dialed: None,
            is_drained: false,
            inbox: VecDeque::new(),
            is_listed: false,
        });
        self.post(wire, Side::Server, Packet::Open);
        self.after(timeout, Event::DialTimeout(wire));
        wire
    }

    fn post(&mut self, wire: usize, to: Side, packet: Packet) {
        self.wires[wire].ends[to as usize]
            .incoming
            .push_back(packet);
        let is_slow = self.rng.u32(..self.settings.slow_one_in) == 0;
        let delay = self.up_to(self.settings.latency * if is_slow { 100 } else { 1 });
        self.after(delay, Event::Arrive(wire, to));
    }

    /// Sends a message, unless its sender's end is closed. Each message may set off a fault.
    pub fn send(&mut self, wire: usize, to: Side, frame: Frame) {
        // Beats would use a storm up while nothing else is going on.
        if !is_beat(frame.bytes()) {
            self.roll_for_message(wire);
        }
        let state = &mut self.wires[wire];
        if !state.is_open(to.other()) {
            return;
        }
        if to == Side::Server {
            state.sent += 1;
            state.unsent_bytes += frame.bytes().len();
        }
        self.messages += 1;
        self.record(&frame.bytes()[..size_of::<Header>()]);
        self.post(wire, to, Packet::Message(frame));
    }

    /// Closes one end. The other learns of it after all that was sent before.
    pub fn close(&mut self, wire: usize, side: Side) {
        if std::mem::take(&mut self.wires[wire].ends[side as usize].is_open) {
            self.post(wire, side.other(), Packet::Reset);
        }
    }

    /// Answers a dial.
    pub fn accept(&mut self, wire: usize) {
        let is_up = self.servers[self.wires[wire].server].is_up;
        self.wires[wire].ends[Side::Server as usize].is_open = is_up;
        self.post(
            wire,
            Side::Client,
            if is_up { Packet::Open } else { Packet::Refused },
        );
    }

    /// Takes the packet that arrives now, unless the network loses it or holds it back.
    pub fn arrive(&mut self, wire: usize, at: Side) -> Option<Packet> {
        let Wire {
            dialer,
            server,
            is_dropped,
            ..
        } = self.wires[wire];
        let apart = self
            .partitions
            .iter()
            .filter(|(link, _)| link.covers(dialer, server));
        let severed = self.severed.iter().filter(|&&(one, other, _)| {
            let is = |a, b| one == a && other.is_none_or(|other| other == b);
            matches!(dialer, Dialer::Server(from) if is(from, server) || is(server, from))
        });
        let ends = apart.map(|it| it.1).chain(severed.map(|it| it.2));
        let until = ends.max().unwrap_or_default();
        if is_dropped || self.put_off(until, Event::Arrive(wire, at)) {
            return None;
        }
        let packet = self.wires[wire].ends[at as usize].incoming.pop_front()?;
        if let Packet::Message(frame) = &packet {
            if self.is_traced {
                let name = match dialer {
                    Dialer::Process(process) => self.processes[process].name.clone(),
                    Dialer::Server(from) => format!("server {from}"),
                };
                let arrow = ["<-", "->"][at as usize];
                self.trace(format_args!(
                    "{name} {arrow} server {server}: {}",
                    describe(frame.bytes())
                ));
            }
            if at == Side::Server {
                self.drain(wire, frame.bytes().len());
            }
        }
        Some(packet)
    }

    fn drain(&mut self, wire: usize, bytes: usize) {
        let (window, state) = (self.settings.window_bytes, &mut self.wires[wire]);
        state.unsent_bytes -= bytes;
        if state.unsent_bytes <= window && state.unsent_bytes + bytes > window {
            state.is_drained = true;
            self.tell_client(wire);
        }
    }

    fn tell_client(&mut self, wire: usize) {
        let state = &mut self.wires[wire];
        let Dialer::Process(process) = state.dialer else {
            return;
        };
        if !std::mem::replace(&mut state.is_listed, true) {
            self.processes[process].news.push(wire);
        }
        self.wake(process);
    }

    /// Hands a packet to the client's end. A break that the end finds for itself is a reset too.
    pub fn deliver(&mut self, wire: usize, packet: Packet) {
        let state = &mut self.wires[wire];
        if !state.is_open(Side::Client) {
            return;
        }
        let was_dialing = std::mem::take(&mut state.is_dialing);
        match packet {
            Packet::Open => state.dialed = Some(Ok(())),
            Packet::Message(frame) => state.inbox.push_back(frame),
            Packet::Refused | Packet::Reset => {
                if was_dialing {
                    state.dialed = Some(Err(Error::new(
                        ErrorKind::Disconnected,
                        "connection refused",
                    )));
                }
                self.close(wire, Side::Client);
            }
        }
        self.tell_client(wire);
    }

    pub fn time_out_dial(&mut self, wire: usize) {
        if self.wires[wire].is_dialing {
            self.deliver(wire, Packet::Reset);
            self.wires[wire].dialed =
                Some(Err(Error::new(ErrorKind::TimedOut, "connecting timed out")));
        }
    }
}

impl Side {
    pub fn other(self) -> Self {
        match self {
            Self::Client => Self::Server,
            Self::Server => Self::Client,
        }
    }
}

/// One client's view of the network. A process has one such client at a time.
pub(crate) struct Endpoint {
    world: Shared,
    process: usize,
    /// By server: the numbers of the connections that the client has not closed, and their wires.
    wires: Vec<Vec<(u64, usize)>>,
}

impl Endpoint {
    pub fn new(world: &Shared, process: usize) -> Self {
        let settings = world.lock().settings;
        let links = settings.replication.map_or(0, |it| it.shards + 1);
        let wires = vec![Vec::new(); settings.servers.max(links)];
        Self {
            world: world.clone(),
            process,
            wires,
        }
    }

    fn wire(&self, id: ConnectionId) -> Option<usize> {
        self.wires[id.server]
            .iter()
            .find(|(number, _)| *number == id.number)
            .map(|&(_, wire)| wire)
    }

    fn collect(&self, world: &mut World, events: &mut Vec<network::Event>) {
        let mut news = std::mem::take(&mut world.processes[self.process].news);
        news.retain(|&wire| {
            let state = &mut world.wires[wire];
            state.is_listed = false;
            if self.wire(state.id) != Some(wire) {
                return false;
            }
            if let Some(result) = state.dialed.take() {
                let (is_up, transport) = (result.is_ok(), "simulated".into());
                let abilities = result.map(|()| Abilities {
                    in_place_bytes: None,
                    transport,
                    shares_memory: false,
                });
                events.push(network::Event::Dialed(state.id, abilities));
                if !is_up {
                    return false;
                }
            }
            if std::mem::take(&mut state.is_drained) {
                events.push(network::Event::Drained(state.id));
            }
            state.is_listed = !state.inbox.is_empty() || !state.is_open(Side::Client);
            if state.is_listed {
                events.push(network::Event::Readable(state.id));
            }
            state.is_listed
        });
        world.processes[self.process].news = news;
    }
}

fn broken() -> Error {
    Error::new(ErrorKind::Disconnected, "the connection was reset")
}

impl Network for Endpoint {
    fn now(&self) -> Instant {
        self.world.lock().instant()
    }

    fn random(&mut self) -> Result<u64> {
        Ok(self.world.lock().rng.u64(..))
    }

    fn waker(&self) -> Waker {
        Waker::noop().clone()
    }

    fn dial(&mut self, id: ConnectionId, address: &str) {
        let world = &mut *self.world.lock();
        let wire = world.dial(
            Dialer::Process(self.process),
            id,
            address,
            world.settings.timeout,
        );
        self.wires[id.server].push((id.number, wire));
        world.processes[self.process].wires.push(wire);
    }

    fn close(&mut self, id: ConnectionId) {
        for (_, wire) in self.wires[id.server].extract_if(.., |(number, _)| *number == id.number) {
            self.world.lock().close(wire, Side::Client);
        }
    }

    fn send(
        &mut self,
        id: ConnectionId,
        bytes: &[u8],
        attached: Option<(&RegisteredBuffer, Range<usize>)>,
    ) -> Result<()> {
        assert!(attached.is_none(), "no memory is registered");
        let (wire, mut frame) = (
            self.wire(id).expect("a client sends on open connections"),
            Frame::default(),
        );
        frame.set(bytes);
        self.world.lock().send(wire, Side::Server, frame);
        Ok(())
    }

    fn backlog_bytes(&mut self, id: ConnectionId) -> usize {
        let world = self.world.lock();
        self.wire(id).map_or(0, |wire| {
            world.wires[wire]
                .unsent_bytes
                .saturating_sub(world.settings.window_bytes)
        })
    }

    fn poll(&mut self, events: &mut Vec<network::Event>, timeout: Duration) -> Result<()> {
        // The stack of a process that has crashed is unwound, and nothing on it may wait any more.
        if std::thread::panicking() {
            return Err(broken());
        }
        let mut world = self.world.lock();
        if !world.processes[self.process].is_halted(world.now) {
            self.collect(&mut world, events);
        }
        if events.is_empty() {
            world.wait(self.process, timeout);
            drop(world);
            coroutine::suspend();
            self.collect(&mut self.world.lock(), events);
        }
        Ok(())
    }

    fn receive(&mut self, id: ConnectionId, read: &mut dyn FnMut(&[u8])) -> Result<bool> {
        let Some(wire) = self.wire(id) else {
            return Ok(false);
        };
        let mut world = self.world.lock();
        let Some(frame) = world.wires[wire].inbox.pop_front() else {
            return if world.wires[wire].is_open(Side::Client) {
                Ok(false)
            } else {
                Err(broken())
            };
        };
        drop(world);
        read(frame.bytes());
        Ok(true)
    }

    fn take_descriptors(&mut self, _id: ConnectionId, _count: usize) -> Vec<OwnedFd> {
        Vec::new()
    }
}
