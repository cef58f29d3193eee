//! What a simulated program can do beside using its client.

use std::time::Duration;

use sparsewire::{Client, ClientConfig, ErrorKind, Result, transport};

use crate::coroutine;
use crate::faults::Fault;
use crate::network::{Endpoint, address_of};
use crate::world::Shared;

/// A program's handle to its own process.
pub struct Process {
    pub(crate) world: Shared,
    pub(crate) number: usize,
}

/// What a call may wait for, which gives its deadline.
#[derive(Clone, Copy, Debug)]
pub enum Limit {
    /// This many round trips. Each may meet a silence, then a new connection, and then a silence again.
    Trips(u32),
    /// The same, and other workers.
    Workers(u32),
}

impl Limit {
    /// A change, which may have to wait for others.
    pub const CHANGE: Self = Self::Workers(8);
}

impl Process {
    /// Its number, for a [`Fault`].
    pub fn number(&self) -> usize {
        self.number
    }

    /// The time since the simulation began.
    pub fn now(&self) -> Duration {
        self.world.lock().now
    }

    /// Random numbers of its own.
    pub fn rng(&self) -> fastrand::Rng {
        self.world.lock().rng.fork()
    }

    /// Makes something go wrong now.
    pub fn inject(&self, fault: Fault) {
        self.world.lock().inject(fault);
    }

    /// Connects to all servers, as a worker if it is given a rank.
    pub fn connect(&self, rank: Option<u32>) -> Result<Client> {
        let settings = self.world.lock().settings;
        let mut config = ClientConfig::default()
            .servers((0..settings.servers).map(address_of))
            .transport(transport::Config::default().timeout(settings.timeout))
            .round_timeout(settings.round_timeout);
        if let Some(rank) = rank {
            config = config.rank(rank);
        }
        let limit = Limit::Workers(settings.servers as u32 + 3);
        self.call("connect", limit, || {
            Client::connect_over(&config, Endpoint::new(&self.world, self.number))
        })
    }

    /// Does nothing for a while. A client that is open needs [`Client::drive`] instead.
    pub fn sleep(&self, time: Duration) {
        let end = self.now() + time;
        while let Some(left) = end.checked_sub(self.now()).filter(|left| !left.is_zero()) {
            self.world.lock().wait(self.number, left);
            coroutine::suspend();
        }
    }

    /// Makes a call. The simulation fails if that outlasts its deadline, or gives an error that only a
    /// bug can cause, or any error in a gentle storm.
    pub fn call<T>(
        &self,
        name: &'static str,
        limit: Limit,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.call_expecting(name, limit, &[], call)
    }

    /// The same, for a call that other programs can make fail with these kinds of error.
    pub fn call_expecting<T>(
        &self,
        name: &'static str,
        limit: Limit,
        expected: &[ErrorKind],
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        {
            let world = &mut *self.world.lock();
            // Each failover gives a request its full time again.
            let trip = world.settings.timeout * world.settings.replication.map_or(2, |_| 6);
            let time = match limit {
                Limit::Trips(trips) => trip * trips,
                Limit::Workers(trips) => trip * trips + world.settings.round_timeout,
            };
            let state = &mut world.processes[self.number];
            state.call = Some((name, world.now.max(state.stalled_until) + time));
        }
        let result = call();
        let mut world = self.world.lock();
        world.processes[self.number].call = None;
        let (who, error) = (&world.processes[self.number].name, result.as_ref().err());
        world.trace(format_args!(
            "{who}: {name}: {:?}",
            error.map_or(Ok(()), Err)
        ));
        if let Some(error) = error.filter(|error| !expected.contains(&error.kind())) {
            let is_bug = matches!(
                error.kind(),
                ErrorKind::Protocol | ErrorKind::Other | ErrorKind::Deadlock | ErrorKind::Moved
            );
            let is_gentle = world.storm.is_some_and(|storm| !storm.is_rough);
            assert!(!is_bug && !is_gentle, "{who}: {name} failed: {error:?}");
        }
        world.record(error.map(|error| error.kind()));
        result
    }
}
