//! What a driver serves, and its connections: the same calls for a cluster's server and for one that is alone.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use sparsewire_engine::{Engine, Flow, Outbox, Peer, Workspace, decode_control, send_error};
use sparsewire_protocol::{Control, Error, ErrorKind, Header, MemberId, Op, Result, ServerStats};

use crate::context::Context;
use crate::gate::Client;
use crate::message::{Message, Note, out_of_turn};
use crate::receiver::Receiver;
use crate::sender::{Sender, Stream};
use crate::visitor::{Visitor, send_map};
use crate::{Node, SILENCE, TICK};

/// One server's state machine. Clones are handles to the same one.
#[derive(Clone)]
pub enum Service {
    /// A server with no cluster.
    Alone(Engine),
    /// A cluster's.
    Member(Node),
}

impl Service {
    /// A connection that has been accepted. `waker` is woken when it is to be [retried](Connection::retry).
    pub fn accept(&self, waker: Waker) -> Connection {
        Connection(match self {
            Self::Alone(engine) => Party::Alone(Peer::new(engine, waker), engine.clone()),
            Self::Member(node) => Party::Unknown(node.clone(), waker),
        })
    }

    /// Acts on the deadlines that have passed. Returns when it next has to be called, unless a connection ends
    /// or a change begins before that.
    pub fn expire(&self, now: Instant) -> Option<Instant> {
        match self {
            Self::Alone(engine) => engine.expire(now),
            Self::Member(node) => {
                node.tick();
                Some(now + TICK)
            }
        }
    }

    /// See [`Engine::help`].
    #[inline]
    pub fn help(&self) {
        if let Self::Alone(engine) = self {
            engine.help();
        }
    }

    /// Its engine, or those of all its copies.
    pub fn engines(&self) -> Vec<Engine> {
        match self {
            Self::Alone(engine) => vec![engine.clone()],
            Self::Member(node) => node.replicas().iter().map(|it| it.engine.clone()).collect(),
        }
    }

    /// Whether connections are to [ask for an outcome](Connection::ask_for_outcome).
    pub fn is_in_doubt(&self) -> bool {
        (self.engines().iter()).any(|engine| engine.change_in_doubt().is_some())
    }

    /// The server's state.
    pub fn stats(&self) -> ServerStats {
        match self {
            Self::Alone(engine) => engine.stats(),
            Self::Member(node) => node.stats(),
        }
    }
}

/// One connection's state.
pub struct Connection(Party);

enum Party {
    Alone(Peer, Engine),
    /// Its first message says what it is.
    Unknown(Node, Waker),
    Client(Client),
    Visitor(Visitor),
    Sender(Sender),
    Receiver(Receiver),
    /// With when it asked.
    Probe(Probe, Option<Instant>),
    Over,
}

impl Connection {
    /// Whether the other end has said who it is.
    pub fn is_greeted(&self) -> bool {
        match &self.0 {
            Party::Alone(peer, _) => peer.is_greeted(),
            Party::Unknown(..) => false,
            _ => true,
        }
    }

    /// Whether it has to be [retried](Self::retry): when it is woken, when its backlog has gone, and at each tick.
    pub fn has_parked(&self) -> bool {
        match &self.0 {
            Party::Alone(peer, _) => peer.has_parked(),
            Party::Client(client) => client.has_parked(),
            Party::Unknown(..) | Party::Over => false,
            _ => true,
        }
    }

    /// Whether it is to be given no more requests, until a retry has changed that.
    #[inline]
    pub fn is_congested(&self) -> bool {
        match &self.0 {
            Party::Alone(peer, _) => peer.is_congested(),
            Party::Client(client) => client.is_congested(),
            _ => false,
        }
    }

    /// Takes a message, which is aligned to 8 bytes and which its sender can no longer change.
    #[inline]
    pub fn execute(
        &mut self,
        frame: &[u8],
        workspace: &mut Workspace,
        outbox: &mut impl Outbox,
    ) -> Flow {
        if let Party::Alone(peer, _) = &mut self.0 {
            return peer.execute(frame, workspace, outbox);
        }
        let flow = self.take(frame, workspace, outbox).unwrap_or_else(|error| {
            let id = Header::split(frame).map_or(0, |(header, _)| header.id);
            if matches!(self.0, Party::Unknown(..) | Party::Visitor(_)) {
                send_error(outbox, id, &error);
            } else {
                tracing::warn!("{error}");
            }
            Flow::Close
        });
        self.follow(flow)
    }

    /// A stream that is over must free its link at once, and not when the driver closes its connection.
    fn follow(&mut self, flow: Flow) -> Flow {
        if flow == Flow::Close && !matches!(self.0, Party::Alone(..) | Party::Client(_)) {
            self.0 = Party::Over;
        }
        flow
    }

    fn take(
        &mut self,
        frame: &[u8],
        workspace: &mut Workspace,
        outbox: &mut impl Outbox,
    ) -> Result<Flow> {
        match &mut self.0 {
            Party::Alone(peer, _) => Ok(peer.execute(frame, workspace, outbox)),
            Party::Client(client) => Ok(client.execute(frame, workspace, outbox)),
            Party::Visitor(visitor) => visitor.execute(frame, outbox).map(|()| Flow::Continue),
            Party::Sender(sender) => sender.receive(Message::parse(frame)?, outbox),
            Party::Receiver(receiver) => receiver.receive(Message::parse(frame)?, outbox),
            Party::Probe(probe, _) => {
                if let Message::Note(Note::Stranger) = Message::parse(frame)? {
                    probe.node.note_dead(probe.to);
                }
                Ok(Flow::Close)
            }
            Party::Over => Ok(Flow::Close),
            Party::Unknown(node, waker) => {
                self.0 = identify(node, frame, waker, outbox)?;
                Ok(match &mut self.0 {
                    Party::Client(client) => client.execute(frame, workspace, outbox),
                    Party::Over => Flow::Close,
                    _ => Flow::Continue,
                })
            }
        }
    }

    /// Does what waited. With `explain`, tells a client why its requests still wait.
    pub fn retry(
        &mut self,
        workspace: &mut Workspace,
        outbox: &mut impl Outbox,
        explain: bool,
    ) -> Flow {
        let flow = match &mut self.0 {
            Party::Alone(peer, _) => peer.retry(workspace, outbox, explain),
            Party::Client(client) => client.retry(workspace, outbox, explain),
            Party::Visitor(visitor) => {
                visitor.send(outbox);
                Flow::Continue
            }
            Party::Sender(sender) => sender.send(outbox),
            Party::Receiver(receiver) => receiver.send(outbox),
            Party::Probe(probe, asked_at) => {
                let now = probe.node.0.context.now();
                let asked_at = *asked_at.get_or_insert_with(|| {
                    Note::Probe(probe.to).send(outbox);
                    now
                });
                if now - asked_at < SILENCE {
                    Flow::Continue
                } else {
                    Flow::Close
                }
            }
            Party::Unknown(..) => Flow::Continue,
            Party::Over => Flow::Close,
        };
        self.follow(flow)
    }

    /// Asks its client to find out the outcome of a [change that is in doubt](Engine::change_in_doubt).
    pub fn ask_for_outcome(&self, outbox: &mut impl Outbox) {
        match &self.0 {
            Party::Alone(peer, engine) => {
                (engine.change_in_doubt()).inspect(|&id| peer.ask_for_outcome(id, outbox));
            }
            Party::Client(client) => client.ask_for_outcome(outbox),
            _ => {}
        }
    }

    /// The connection has ended. Unless its client said goodbye, its grace period starts `now`.
    pub fn disconnect(self, now: Instant) {
        match self.0 {
            Party::Alone(peer, _) => peer.disconnect(now),
            Party::Client(client) => client.disconnect(now),
            _ => {}
        }
    }
}

fn identify(node: &Node, frame: &[u8], waker: &Waker, outbox: &mut impl Outbox) -> Result<Party> {
    let (context, (header, body)) = (&node.0.context, Header::split(frame)?);
    let hello = match header.op()? {
        Op::Replicate if outbox.is_read_only() => return Err(Error::read_only()),
        Op::Replicate => return meet(node, Message::parse(frame)?, waker, outbox),
        Op::Control => Some(decode_control(body)?),
        _ => None,
    };
    let Some(Control::Hello {
        version,
        job,
        shard,
        ..
    }) = hello
    else {
        return Err(Error::protocol("the first request must be a hello"));
    };
    context.engine.admit(version, job.as_deref())?;
    let Some(place) = shard else {
        return Ok(Party::Visitor(Visitor::welcome(node, header.id, outbox)));
    };
    let replica = node.replica(place.server);
    let replica = replica.filter(|replica| replica.engine.place() == Some(place));
    let client = replica.and_then(|replica| Client::new(replica, waker));
    client.map(Party::Client).ok_or_else(|| {
        send_map(outbox, context.map().as_deref());
        let message = format!("it does not lead shard {}", place.server);
        Error::new(ErrorKind::Moved, message)
    })
}

/// Answers another server's first message.
fn meet(node: &Node, first: Message<'_>, waker: &Waker, outbox: &mut impl Outbox) -> Result<Party> {
    let context = &node.0.context;
    let answer = match first {
        Message::Note(Note::Probe(to) | Note::Follow { to, .. }) if to != context.id() => {
            Note::Stranger
        }
        Message::Note(Note::Probe(_)) => Note::Present,
        Message::Note(Note::Follow {
            shard,
            term,
            learner,
            map,
            ..
        }) => {
            node.observe(map);
            match Receiver::accept(node.replica(shard), term, learner, waker, outbox) {
                Ok(receiver) => return Ok(Party::Receiver(receiver)),
                Err(Some(failure)) => Note::Failed(failure),
                Err(None) => {
                    Note::End(Arc::unwrap_or_clone(context.map().ok_or_else(out_of_turn)?))
                }
            }
        }
        _ => return Err(out_of_turn()),
    };
    answer.send(outbox);
    Ok(Party::Over)
}

/// A question whether a server's process is still there. Dropping it allows the next.
pub(crate) struct Probe {
    node: Node,
    to: MemberId,
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.node.end_probe(self.to);
    }
}

/// A connection that a node wants to another server. Dropping it says that none could be made.
pub struct Dial {
    node: Node,
    to: MemberId,
    address: String,
    stream: Result<Stream, Probe>,
}

impl Dial {
    fn start(node: Node, to: MemberId, stream: Result<Stream, Probe>) {
        let context = node.0.context.clone();
        let address = context.map().map(|map| map.address(to).to_owned());
        if let Some(address) = address.filter(|address| !address.is_empty()) {
            context.host.dial(Self {
                node,
                to,
                address,
                stream,
            });
        }
    }

    pub(crate) fn stream(context: &Context, stream: Stream) {
        if let Some(node) = context.node() {
            Self::start(node, stream.to, Ok(stream));
        }
    }

    pub(crate) fn probe(node: &Node, to: MemberId) {
        let (node, theirs) = (node.clone(), node.clone());
        Self::start(node, to, Err(Probe { node: theirs, to }));
    }

    /// Where to connect.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The address's host has answered that nothing listens there.
    pub fn vacant(self) {
        self.node.note_dead(self.to);
    }

    /// The connection has been made, and is to be [retried](Connection::retry) at once.
    pub fn connected(self, waker: Waker) -> Connection {
        Connection(match self.stream {
            Ok(stream) => Party::Sender(Sender::new(stream, waker)),
            Err(probe) => Party::Probe(probe, None),
        })
    }
}
