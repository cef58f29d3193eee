//! Joins the [`Machine`] to a [`Network`], for whichever thread holds the client's lock.

use std::time::{Duration, Instant};

use sparsewire_protocol::ServerId;
use sparsewire_transport::Channel;

use crate::connection::Action;
use crate::machine::{Machine, Own};
use crate::network::{ConnectionId, Event, Network};
use crate::{ErrorKind, Result};

/// Replies taken from one server before the others get a turn.
const BURST: usize = 64;

pub(crate) struct Driver {
    machine: Machine,
    network: Box<dyn Network>,
    servers: usize,
    events: Vec<Event>,
}

impl Driver {
    pub fn new(machine: Machine, network: Box<dyn Network>, servers: usize) -> Self {
        Self {
            machine,
            network,
            servers,
            events: Vec::new(),
        }
    }

    #[inline]
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    #[inline]
    pub fn now(&self) -> Instant {
        self.network.now()
    }

    /// Gives up its network, once it has no connection.
    pub fn into_network(self) -> Box<dyn Network> {
        self.network
    }

    pub fn random(&mut self) -> Result<u64> {
        self.network.random()
    }

    /// Gives the machine an input, and does what follows from it.
    #[inline]
    pub fn input<T>(&mut self, input: impl FnOnce(&mut Machine) -> T) -> T {
        let result = input(&mut self.machine);
        self.flush();
        result
    }

    /// Whether any of the call's connections has bytes that only driving sends.
    pub fn has_backlog(&mut self, key: usize) -> bool {
        let requests = self.machine.call(key).requests().iter();
        let mut connections =
            requests.filter_map(|request| self.machine.connection(request.server).up());
        connections.any(|id| self.network.backlog_bytes(id) > 0)
    }

    /// Shows `act` the servers whose connections can use registered memory now.
    pub fn for_each_card(
        &mut self,
        mut act: impl FnMut(ServerId, &mut Channel) -> Result<()>,
    ) -> Result<()> {
        for id in
            ServerId::all(self.servers).filter_map(|server| self.machine.connection(server).up())
        {
            if let Some(channel) = self
                .network
                .channel(id)
                .filter(|channel| channel.can_grant())
            {
                act(id.server, channel)?;
            }
        }
        Ok(())
    }

    /// Waits up to `timeout` for replies, and handles them. Returns whether anything happened,
    /// and the time.
    pub fn drive(&mut self, mut timeout: Duration, mut own: Own<'_, '_>) -> (bool, Instant) {
        if let Some(deadline) = self.machine.next_deadline() {
            timeout = timeout.min(deadline.saturating_duration_since(self.now()));
        }
        let mut events = std::mem::take(&mut self.events);
        if let Err(error) = self.network.poll(&mut events, timeout) {
            ServerId::all(self.servers)
                .for_each(|server| self.machine.disconnect(server, error.clone()));
        }
        let (is_busy, now) = (!events.is_empty(), self.now());
        for event in events.drain(..) {
            match event {
                Event::Dialed(id, result) => self.machine.dialed(id, result, now),
                Event::Drained(id) => self.machine.note_ready(id.server),
                Event::Readable(id) => self.receive(id, &mut own, now),
            }
            self.flush();
        }
        self.events = events;
        self.machine.tick(now, |id| self.network.backlog_bytes(id));
        self.flush();
        (is_busy, now)
    }

    fn receive(&mut self, id: ConnectionId, own: &mut Own<'_, '_>, now: Instant) {
        let Self {
            machine, network, ..
        } = self;
        machine.note_ready(id.server);
        for _ in 0..BURST {
            let is_done = |(key, _): &(usize, _)| machine.call(*key).unanswered == 0;
            if own.as_ref().is_some_and(is_done) && !machine.is_watch(id.server) {
                return;
            }
            let mut passed = (0, None);
            match network.receive(id, &mut |message| {
                passed = machine.receive(id, message, own, now)
            }) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => return machine.broke(id, error, now),
            }
            if let (count @ 1.., call) = passed {
                let descriptors = network.take_descriptors(id, count);
                call.into_iter()
                    .zip([descriptors])
                    .for_each(|(key, it)| machine.give_descriptors(key, it));
            }
        }
    }

    /// Does the machine's actions, and sends its requests while their connections take them at once.
    #[inline(always)]
    fn flush(&mut self) {
        if self.machine.has_output() {
            self.send_output();
        }
    }

    fn send_output(&mut self) {
        loop {
            let Some(id) = self.machine.next_ready() else {
                match self.machine.next_action() {
                    Some(action) => self.act(action),
                    None => return,
                }
                continue;
            };
            while self.machine.can_transmit(id) && self.network.backlog_bytes(id) == 0 {
                let request = self.machine.transmit(id.server);
                let attached = request
                    .attached
                    .as_ref()
                    .map(|(memory, range)| (&**memory, range.clone()));
                match self.network.send(id, request.frame.bytes(), attached) {
                    Ok(()) => {}
                    Err(error) if error.kind() == ErrorKind::LimitExceeded => {
                        self.machine.refuse_last(id.server, error)
                    }
                    Err(error) => self.machine.broke(id, error, self.network.now()),
                }
            }
        }
    }

    #[cold]
    fn act(&mut self, action: Action) {
        match action {
            Action::Dial(id) => self.network.dial(id, self.machine.address(id)),
            Action::Close(id) => self.network.close(id),
            Action::Greet(id, resume) => {
                if let Err(error) =
                    self.network
                        .send(id, self.machine.hello(id.server, resume).bytes(), None)
                {
                    self.machine.broke(id, error, self.network.now());
                }
            }
        }
    }
}
