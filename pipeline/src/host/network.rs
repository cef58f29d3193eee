//! A host's connections: frames in, replies out, and who has left.
//!
//! A connection costs at most one unfinished frame, one open request and one reply, of which one
//! chunk is in the channel's backlog. So a peer that floods or never reads takes bounded memory.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use sparsewire_transport::{
    self as transport, Acceptor, ChannelId, Event, Listener, Poller, PollerHandle,
};

use super::service::{Caller, ClientId, OWN_PROCESS};
use crate::endpoint::unique_id;
use crate::tensor::Pool;
use crate::wire::{Frame, Incoming, Kind, Op, Outgoing, VERSION, brief};
use crate::{Config, Error, ErrorKind, Result};

/// One connection is read this many times before the next has its turn.
const CHUNKS_A_TURN: usize = 16;

/// How long a host that shuts down tries to deliver its last replies.
const LINGER: Duration = Duration::from_secs(1);

/// What the service has to hear of.
pub(super) enum Input {
    Request(Caller, Frame),
    Cancel(Caller),
    Taken(Caller),
    Abandoned(Caller),
    Left(ClientId, Option<String>),
}

pub(super) struct Network {
    pub inputs: Vec<Input>,
    kind: Kind,
    /// Tells this host from a later one at the same address.
    id: u64,
    acceptor: Option<Acceptor>,
    poller: Poller,
    events: Vec<Event>,
    connections: HashMap<ChannelId, Connection>,
    clients: HashMap<ClientId, Client>,
    pool: Pool,
}

#[derive(Default)]
struct Connection {
    client: Option<ClientId>,
    /// The request that awaits its reply, or whose reply is an item on loan.
    open: Option<(Caller, Op)>,
    incoming: Incoming,
    outgoing: Option<Outgoing>,
}

#[derive(Default)]
struct Client {
    process_id: u64,
    connections: usize,
    said_goodbye: bool,
    /// Why it counts as dead, goodbye or not.
    fault: Option<String>,
}

impl Network {
    /// Listens, and returns the address too.
    pub fn bind(kind: Kind, address: &str, config: &Config) -> Result<(Self, String)> {
        let poller = Poller::new(config)?;
        let acceptor = Listener::bind(address, config)?.serve(vec![poller.handle()])?;
        let address = acceptor.local_addr().to_owned();
        let network = Self {
            inputs: Vec::new(),
            kind,
            id: unique_id(),
            acceptor: Some(acceptor),
            poller,
            events: Vec::new(),
            connections: HashMap::new(),
            clients: HashMap::new(),
            pool: Pool::default(),
        };
        Ok((network, address))
    }

    pub fn waker(&self) -> PollerHandle {
        self.poller.handle()
    }

    /// Waits for something to happen, and adds what it means to `inputs`.
    pub fn poll(&mut self, timeout: Duration) {
        let mut events = std::mem::take(&mut self.events);
        if let Err(error) = self.poller.poll(&mut events, timeout) {
            tracing::error!(%error, "a {} cannot serve its connections", self.kind.name());
            std::thread::sleep(timeout.min(crate::wait::SLICE));
        }
        for &event in &events {
            match event {
                Event::Accepted(id) => drop(self.connections.insert(id, Connection::default())),
                Event::Readable(id) => self.read(id),
                Event::Drained(id) => self.write(id),
                _ => {}
            }
        }
        self.events = events;
    }

    /// Starts to send a reply, unless its caller has moved on.
    pub fn reply(&mut self, caller: Caller, mut reply: Frame) {
        let Some(id) = caller.channel else { return };
        let (Some(connection), Some(channel)) =
            (self.connections.get_mut(&id), self.poller.channel(id))
        else {
            return;
        };
        let Some((_, op)) = connection.open.filter(|(open, _)| *open == caller) else {
            return;
        };
        if op == Op::Hello {
            reply.args[3] = self.id;
        }
        if reply.op != Op::Item {
            connection.open = None;
        }
        let outgoing = Outgoing::new(caller.request, reply, channel.max_message_bytes());
        connection.outgoing = outgoing
            .or_else(|error| {
                self.inputs
                    .extend(connection.open.take().map(|_| Input::Abandoned(caller)));
                Outgoing::new(caller.request, Frame::from(&error), usize::MAX)
            })
            .ok();
        self.write(id);
    }

    /// Finishes the replies under way, says `farewell` to everyone, and disconnects.
    pub fn shut_down(mut self, farewell: &Frame) {
        self.acceptor = None;
        let start = Instant::now();
        let left = || LINGER.saturating_sub(start.elapsed());
        while !left().is_zero() && self.connections.values().any(|c| c.outgoing.is_some()) {
            self.poll(left());
            self.inputs.clear();
        }
        let mut channels = Vec::new();
        for id in self.connections.keys().copied().collect::<Vec<_>>() {
            let farewell = Frame {
                op: Op::Farewell,
                ..farewell.clone()
            };
            let outgoing = Outgoing::new(0, farewell, usize::MAX).ok();
            self.connections
                .entry(id)
                .and_modify(|connection| connection.outgoing = outgoing);
            self.write(id);
            channels.extend(self.poller.remove(id));
        }
        for mut channel in channels {
            channel.set_timeout(left());
            // A peer that misses this sees a death, which is the next best thing.
            let _ = channel.close();
        }
    }

    fn write(&mut self, id: ChannelId) {
        let (Some(connection), Some(channel)) =
            (self.connections.get_mut(&id), self.poller.channel(id))
        else {
            return;
        };
        while let Some(outgoing) = &mut connection.outgoing {
            match outgoing.next_len(channel.max_in_place_bytes()) {
                Some(_) if channel.backlog_bytes() > 0 => return,
                Some(len) => match channel.post_with(len, |chunk| outgoing.fill(chunk)) {
                    Ok(()) => {}
                    // Reading finds the end, after the peer's last messages.
                    Err(error) if is_end(&error) => connection.outgoing = None,
                    Err(error) => return self.disconnect(id, Some(error.into())),
                },
                None => connection.outgoing = None,
            }
        }
    }

    fn read(&mut self, id: ChannelId) {
        for _ in 0..CHUNKS_A_TURN {
            let (Some(connection), Some(channel)) =
                (self.connections.get_mut(&id), self.poller.channel(id))
            else {
                return;
            };
            let max_bytes = channel.max_message_bytes();
            let frame = match channel.try_recv() {
                Ok(None) => return,
                Ok(Some(chunk)) => connection
                    .incoming
                    .accept(&chunk, max_bytes, &mut self.pool)
                    .map_err(Some),
                Err(error) if error.kind() == transport::ErrorKind::Closed => Err(None),
                Err(error) => Err(Some(error.into())),
            };
            let failure = match frame {
                Ok(None) => continue,
                Ok(Some((request, frame))) => match self.handle(id, request, frame) {
                    // Its sender now waits, so another read would find nothing.
                    Ok(()) => return,
                    Err(error) => Some(error),
                },
                Err(failure) => failure,
            };
            return self.disconnect(id, failure);
        }
    }

    fn handle(&mut self, id: ChannelId, request: u64, frame: Frame) -> Result<()> {
        let Some(connection) = self.connections.get_mut(&id) else {
            return Ok(());
        };
        let caller = Caller {
            client: connection.client.unwrap_or(frame.args[2]),
            channel: Some(id),
            request,
        };
        let is_about_open = connection.open.is_some_and(|(open, _)| open == caller);
        if connection.client.is_some() == (frame.op == Op::Hello) || caller.client == OWN_PROCESS {
            return Err(Error::protocol("it did not begin with one hello"));
        }
        match frame.op {
            Op::Abort => return Err(Error::new(ErrorKind::Callback, brief(frame.text))),
            Op::Cancel => self
                .inputs
                .extend(is_about_open.then_some(Input::Cancel(caller))),
            Op::Taken | Op::Abandon if !is_about_open => {}
            Op::Taken | Op::Abandon => {
                (connection.open, connection.outgoing) = (None, None);
                self.inputs
                    .extend((frame.op == Op::Taken).then_some(Input::Taken(caller)));
                // This also withdraws a request that a faulty peer claims to have had answered.
                self.inputs.push(Input::Abandoned(caller));
            }
            op => {
                connection.outgoing = None;
                let earlier = connection.open.replace((caller, op));
                self.inputs
                    .extend(earlier.map(|(earlier, _)| Input::Abandoned(earlier)));
                if op == Op::Hello {
                    if let Some(refusal) = refuse_hello(self.kind, &frame) {
                        self.reply(caller, Frame::failed(ErrorKind::Refused, refusal));
                        return Ok(());
                    }
                    connection.client = Some(caller.client);
                    let client = self.clients.entry(caller.client).or_default();
                    client.process_id = frame.args[3];
                    client.connections += 1;
                }
                self.inputs.push(Input::Request(caller, frame));
            }
        }
        Ok(())
    }

    fn disconnect(&mut self, id: ChannelId, failure: Option<Error>) {
        let (Some(connection), Some(channel)) =
            (self.connections.remove(&id), self.poller.remove(id))
        else {
            return;
        };
        self.inputs
            .extend(connection.open.map(|(caller, _)| Input::Abandoned(caller)));
        let Some((id, client)) = connection
            .client
            .and_then(|id| Some((id, self.clients.get_mut(&id)?)))
        else {
            return;
        };
        client.connections -= 1;
        client.said_goodbye |= failure.is_none();
        let who = || format!("process {} at {}", client.process_id, channel.peer());
        if let Some(error) = failure.filter(|error| error.kind() != ErrorKind::PeerDied) {
            client
                .fault
                .get_or_insert(format!("{} failed: {error}", who()));
        }
        if client.connections == 0 {
            // A process that exits says goodbye only on the connections that no thread is using.
            let death = client
                .fault
                .take()
                .or_else(|| (!client.said_goodbye).then(|| format!("{} died", who())));
            self.clients.remove(&id);
            self.inputs.push(Input::Left(id, death));
        }
    }
}

fn refuse_hello(kind: Kind, hello: &Frame) -> Option<String> {
    match hello.args {
        [VERSION, asked, ..] if asked == kind as u64 => None,
        [VERSION, ..] => Some(format!("a {} listens there", kind.name())),
        [version, ..] => Some(format!(
            "it speaks version {VERSION}, not {version}: install the same release"
        )),
    }
}

fn is_end(error: &transport::Error) -> bool {
    matches!(
        error.kind(),
        transport::ErrorKind::Closed | transport::ErrorKind::PeerDied
    )
}
