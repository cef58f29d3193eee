//! The real [`Network`]: the transport's channels, the system's clock, and a thread for each dial.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use sparsewire_transport::{
    self as transport, Channel, ChannelId, Config, Poller, PollerHandle, RegisteredBuffer,
};

use crate::network::{Abilities, ConnectionId, Event, Network};
use crate::{Error, ErrorKind, Result};

pub(crate) struct Sockets {
    config: Config,
    poller: Poller,
    events: Vec<transport::Event>,
    /// By server, and then a cluster's watch. One has two while a silent connection is being replaced.
    channels: Vec<Vec<(u64, ChannelId)>>,
    /// By the channel's index.
    connections: Vec<Option<ConnectionId>>,
    dialing: Vec<(ConnectionId, mpsc::Receiver<Result<Channel>>)>,
}

struct PollerWaker(PollerHandle);

impl Wake for PollerWaker {
    fn wake(self: Arc<Self>) {
        self.0.wake();
    }
}

pub(crate) fn random() -> Result<u64> {
    getrandom::u64().map_err(|error| {
        Error::new(
            ErrorKind::Other,
            format!("cannot get random bytes: {error}"),
        )
    })
}

#[cold]
fn failure(error: transport::Error) -> Error {
    match error.kind() {
        transport::ErrorKind::Closed => Error::from(error).with_kind(ErrorKind::Closed),
        _ => error.into(),
    }
}

impl Sockets {
    pub fn new(config: &Config, servers: usize) -> Result<Self> {
        Ok(Self {
            config: config.clone(),
            poller: Poller::new(config)?,
            events: Vec::new(),
            channels: vec![Vec::new(); servers + 1],
            connections: Vec::new(),
            dialing: Vec::new(),
        })
    }

    fn adopt(&mut self, id: ConnectionId, channel: Channel) -> Result<Abilities> {
        let abilities = Abilities {
            transport: channel.transport().to_owned(),
            shares_memory: channel.can_pass_fds(),
            in_place_bytes: Some(channel.in_place_bytes()),
        };
        let channel = self.poller.insert(channel)?;
        self.connections
            .resize(self.connections.len().max(channel.index() + 1), None);
        self.connections[channel.index()] = Some(id);
        self.channels[id.server].push((id.number, channel));
        Ok(abilities)
    }
}

impl Network for Sockets {
    #[inline]
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn random(&mut self) -> Result<u64> {
        random()
    }

    fn waker(&self) -> Waker {
        Arc::new(PollerWaker(self.poller.handle())).into()
    }

    fn dial(&mut self, id: ConnectionId, address: &str) {
        let (sender, receiver) = mpsc::channel();
        self.dialing.push((id, receiver));
        let (poller, dialed) = (self.poller.handle(), sender.clone());
        let (address, config) = (address.to_owned(), self.config.clone());
        let dial = move || {
            // No one may want it any more.
            _ = dialed.send(poller.connect(&address, &config).map_err(Error::from));
            poller.wake();
        };
        if let Err(error) = std::thread::Builder::new()
            .name("sw-dial".into())
            .spawn(dial)
        {
            let error = Error::new(
                ErrorKind::Other,
                format!("cannot start a thread to connect: {error}"),
            );
            _ = sender.send(Err(error));
            self.poller.handle().wake();
        }
    }

    fn close(&mut self, id: ConnectionId) {
        self.dialing.retain(|(other, _)| *other != id);
        for (_, channel) in
            self.channels[id.server].extract_if(.., |(number, _)| *number == id.number)
        {
            self.poller.remove(channel);
        }
    }

    #[inline]
    fn send(
        &mut self,
        id: ConnectionId,
        frame: &[u8],
        attached: Option<(&RegisteredBuffer, Range<usize>)>,
    ) -> Result<()> {
        let channel = self
            .channel(id)
            .expect("a connection that is open has a channel");
        match attached {
            None => channel.post_pipelined(&[frame]),
            Some((memory, range)) => channel.post_from(frame, memory, range),
        }
        .map_err(failure)
    }

    #[inline]
    fn backlog_bytes(&mut self, id: ConnectionId) -> usize {
        self.channel(id)
            .map_or(0, |channel| channel.backlog_bytes())
    }

    #[inline]
    fn poll(&mut self, events: &mut Vec<Event>, timeout: Duration) -> Result<()> {
        self.poller.poll(&mut self.events, timeout)?;
        for &event in &self.events {
            match event {
                transport::Event::Readable(id) => {
                    events.extend(self.connections[id.index()].map(Event::Readable))
                }
                transport::Event::Drained(id) => {
                    events.extend(self.connections[id.index()].map(Event::Drained))
                }
                _ => {}
            }
        }
        for at in (0..self.dialing.len()).rev() {
            if let Ok(channel) = self.dialing[at].1.try_recv() {
                let (id, _) = self.dialing.swap_remove(at);
                events.push(Event::Dialed(
                    id,
                    channel.and_then(|channel| self.adopt(id, channel)),
                ));
            }
        }
        Ok(())
    }

    #[inline]
    fn receive(&mut self, id: ConnectionId, read: &mut dyn FnMut(&[u8])) -> Result<bool> {
        let Some(channel) = self.channel(id) else {
            return Ok(false);
        };
        Ok(channel
            .try_recv()
            .map_err(failure)?
            .map(|message| read(&message))
            .is_some())
    }

    fn take_descriptors(&mut self, id: ConnectionId, count: usize) -> Vec<OwnedFd> {
        self.channel(id)
            .and_then(|channel| channel.take_fds(count).ok())
            .unwrap_or_default()
    }

    #[inline(always)]
    fn channel(&mut self, id: ConnectionId) -> Option<&mut Channel> {
        let &(_, channel) = self.channels[id.server]
            .iter()
            .find(|(number, _)| *number == id.number)?;
        self.poller.channel(channel)
    }
}
