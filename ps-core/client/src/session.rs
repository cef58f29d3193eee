//! A client's membership of a list of servers, from joining to leaving.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use serde::de::DeserializeOwned;
use sparsewire_protocol::limits::{MAX_KEYS, MAX_SERVERS, MAX_TABLES};
use sparsewire_protocol::{
    Control, Joined, Place, Rank, ServerId, ShardMap, Waiting, Welcome, from_json,
};
use sparsewire_transport::lock::Mutex;

use crate::call::Call;
use crate::catalog::Catalog;
use crate::exchange::Exchange;
use crate::greeting::{Found, discover, greet};
use crate::machine::Machine;
use crate::mapped::Memory;
use crate::network::Network;
use crate::recycle::Recycled;
use crate::{Bags, ClientConfig, Error, ErrorKind, Result, Table, order};

/// How long a client that is dropped waits for a silent server.
const PARTING_TIMEOUT: Duration = Duration::from_secs(2);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Session {
    pub exchange: Arc<Exchange>,
    /// The servers that it first connected to, and how.
    pub addresses: Vec<String>,
    pub transports: Vec<String>,
    /// The rows in one reply to a pull.
    pub piece_bytes: Vec<usize>,
    pub map: ShardMap,
    pub memories: Vec<Option<Memory>>,
    pub any_mapped: bool,
    pub all_mapped: bool,
    pub workers: Option<u32>,
    /// The next barrier's generation on each server.
    pub barriers: Mutex<Vec<u64>>,
    /// From `finish_rounds` to the next barrier.
    pub is_out_of_rounds: AtomicBool,
    pub is_read_only: AtomicBool,
    pub catalog: Catalog,
    /// Until it has joined every server, leaving must not take its rank out of the job.
    joined: AtomicBool,
    /// The server processes that the tables' ids are from. It is held for a whole reconnection.
    incarnations: Mutex<Vec<u64>>,
}

impl Session {
    /// One that has greeted no server yet.
    fn new(exchange: Arc<Exchange>) -> Self {
        Self {
            map: ShardMap::fixed(0, exchange.servers),
            exchange,
            addresses: Vec::new(),
            transports: Vec::new(),
            piece_bytes: Vec::new(),
            memories: Vec::new(),
            any_mapped: false,
            all_mapped: false,
            workers: None,
            barriers: Mutex::default(),
            is_out_of_rounds: false.into(),
            is_read_only: false.into(),
            catalog: Catalog::default(),
            joined: false.into(),
            incarnations: Mutex::default(),
        }
    }

    /// Greets one server, whatever its list or cluster, and changes nothing on it.
    pub fn visit(address: &str, config: &ClientConfig) -> Result<Self> {
        let session = Self::new(Exchange::new(
            &config.clone().servers([address]),
            None,
            None,
        )?);
        greet(&session.exchange, 0).map(|_| session)
    }

    /// Greets every server of a list, or every shard of a cluster.
    fn open(
        config: &ClientConfig,
        network: Option<Box<dyn Network>>,
    ) -> Result<(Self, Vec<Welcome>)> {
        match config.servers.len() {
            0 => {
                return Err(Error::invalid(
                    "no servers were given, and SPARSEWIRE_SERVERS is not set",
                ));
            }
            count if count > MAX_SERVERS => {
                return Err(Error::limit("servers", count, MAX_SERVERS));
            }
            _ => {}
        }
        let mut session = Self::new(Exchange::new(config, None, network)?);
        let dialed = match discover(&session.exchange)? {
            Found::List(dialed) => dialed,
            Found::Cluster(map) => {
                let seeds = session.exchange.clone();
                seeds.shut_down();
                drop(session);
                session = Self::new(Exchange::new(config, Some(map), seeds.into_network())?);
                0
            }
        };
        let (welcomes, abilities): (Vec<_>, Vec<_>) =
            greet(&session.exchange, dialed)?.into_iter().unzip();
        let turn = session.exchange.enter()?;
        for (server, abilities) in session.all().zip(abilities) {
            let address = turn.machine().link_address(server);
            if welcomes[server].is_member {
                let message =
                    format!("server {address} is a cluster's, and others in the list are not");
                return Err(Error::new(ErrorKind::WrongServerList, message));
            }
            session
                .piece_bytes
                .push(crate::pull::piece_bytes(&abilities));
            (session.memories)
                .push((config.mapped_reads && abilities.shares_memory).then(Memory::new));
            if !session.exchange.is_cluster || !session.addresses.iter().any(|it| it == address) {
                session.addresses.push(address.to_owned());
                session.transports.push(abilities.transport);
            }
        }
        drop(turn);
        session.any_mapped = session.memories.iter().any(Option::is_some);
        session.all_mapped = session.memories.iter().all(Option::is_some);
        Ok((session, welcomes))
    }

    /// Connects to the servers, and joins them.
    pub fn connect(config: &ClientConfig, network: Option<Box<dyn Network>>) -> Result<Self> {
        let (mut session, welcomes) = Self::open(config, network)?;
        let run = session.exchange.enter()?.machine().client().0;
        (session.map, session.workers) = session.join(&welcomes, Some(run))?;
        *session.incarnations.lock() = welcomes.iter().map(|it| it.incarnation).collect();
        Ok(session)
    }

    /// Joins the servers again as a new client. If that fails, it is closed until it succeeds.
    pub fn reconnect(&self) -> Result<()> {
        self.exchange.check_origin()?;
        let mut incarnations = self.incarnations.lock();
        self.withdraw();
        self.exchange.reopen()?;
        let rejoined = greet(&self.exchange, 0).and_then(|greeted| {
            let welcomes: Vec<Welcome> = greeted.into_iter().map(|(welcome, _)| welcome).collect();
            for (server, welcome) in self.all().zip(&welcomes) {
                if std::mem::replace(&mut incarnations[server], welcome.incarnation)
                    != welcome.incarnation
                {
                    self.forget(server);
                }
            }
            // A worker stays in its run, even if it is the last one left.
            self.join(&welcomes, None)
        });
        rejoined.inspect_err(|_| self.withdraw())?;
        self.catalog.note_rejoined(self);
        self.exchange.note_rejoined()
    }

    /// Shuts down. The rank stays in the job, so rounds wait for it.
    fn withdraw(&self) {
        self.joined.store(false, SeqCst);
        // Whatever has failed is why the caller reconnects.
        _ = self.close();
    }

    /// Forgets what it knew of a server that has restarted.
    fn forget(&self, server: ServerId) {
        for table in self.catalog.tables() {
            table.is_unbound.store(true, SeqCst);
        }
        self.memories[server].iter().for_each(Memory::forget);
    }

    /// Fixes the servers' places, if they have none yet, and claims the rank. `run` names the run
    /// that this worker may start. Returns the map, and the number of workers.
    fn join(&self, welcomes: &[Welcome], run: Option<u64>) -> Result<(ShardMap, Option<u32>)> {
        let (config, holders) = (&self.exchange.config, self.exchange.holders());
        let known = welcomes.iter().find_map(|welcome| welcome.place);
        let mut map = known.map_or(ShardMap::fixed(welcomes[0].incarnation, 0), |place| {
            place.map
        });
        map.servers = welcomes.len();
        // A wrong list must be found before it gives a place to any server that has none.
        for (server, welcome) in self.all().zip(welcomes) {
            let checked = welcome
                .place
                .map_or(Ok(()), |held| held.check(Place { server, map }));
            checked.map_err(|error| error.context(holders.name(server.index())))?;
        }
        let (rank, workers) = (config.rank.map(Rank), config.workers);
        let join = |server, run| Control::Join {
            place: Place { server, map },
            rank,
            workers,
            run,
            follows: config.follows,
        };
        // The first server decides between clients that race, and whether a new run starts.
        let first: Joined = self.ask_first(&join(ServerId::FIRST, run))?;
        let mut joined = vec![first];
        joined.extend(self.ask_each::<Joined>(self.others(), |server| join(server, first.run))?);
        if let Some(other) = joined
            .iter()
            .position(|other| config.rank.is_some() && other.workers != first.workers)
        {
            let message = format!(
                "{} and {} disagree on the number of workers",
                holders.name(0),
                holders.name(other)
            );
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        *self.barriers.lock() = joined.iter().map(|joined| joined.barrier).collect();
        self.is_out_of_rounds.store(false, SeqCst);
        self.is_read_only
            .store(joined.iter().any(|it| it.is_read_only), SeqCst);
        self.joined.store(true, SeqCst);
        Ok((map, first.workers))
    }

    /// Says goodbye after everything that is queued, and shuts down.
    pub fn close(&self) -> Result<()> {
        let withdraw = !self.joined.load(SeqCst);
        let said = order::await_confirmations(self)
            .and_then(|()| self.tell_all(&Control::Goodbye { withdraw }));
        let deferred = self.exchange.shut_down();
        match said {
            // A server that has gone needs no goodbye.
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Interrupted) => {
                Err(error)
            }
            _ => deferred.map_or(Ok(()), Err),
        }
    }

    /// Reports, once, the failure of a push whose handle was dropped.
    pub fn check_dropped_pushes(&self) -> Result<()> {
        self.exchange
            .enter()?
            .input(Machine::take_deferred)
            .map_or(Ok(()), Err)
    }

    /// Waits for the streamed pushes, and reports the first that has failed. So one report stands for a
    /// whole step.
    pub fn finish_streams(&self) -> Result<()> {
        let (mut turn, counters) = (self.exchange.enter()?, &self.exchange.counters);
        // Other threads may go on streaming.
        let begun = turn.machine().streams_begun();
        turn.wait(None, true, None, |machine| {
            machine.streams_begun() - counters.streaming.load(SeqCst) >= begun
        })?;
        turn.input(Machine::take_late).map_or(Ok(()), Err)
    }

    /// Reports a streamed push that is known to have failed.
    #[inline]
    pub fn check_streams(&self) -> Result<()> {
        if self.exchange.counters.has_late_failure.load(SeqCst) {
            self.finish_streams()
        } else {
            Ok(())
        }
    }

    pub fn servers(&self) -> usize {
        self.exchange.servers
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = ServerId> + Clone + use<> {
        ServerId::all(self.servers())
    }

    /// All but the first.
    pub fn others(&self) -> impl Iterator<Item = ServerId> + use<> {
        self.all().skip(1)
    }

    #[inline]
    pub fn check_call(&self, tables: usize) -> Result<()> {
        if tables > MAX_TABLES {
            return Err(Error::limit("tables in one call", tables, MAX_TABLES));
        }
        self.exchange.check_origin()?;
        self.check_streams()
    }

    #[inline]
    pub fn check_batch(&self, table: &Table, keys: &[u64], bags: Option<Bags<'_>>) -> Result<()> {
        if !std::ptr::eq(self, &*table.session) {
            return Err(Error::invalid(format!(
                "table {:?} was opened by another client",
                table.name()
            )));
        }
        if keys.len() > MAX_KEYS {
            return Err(Error::limit("keys", keys.len(), MAX_KEYS));
        }
        bags.map_or(Ok(()), |bags| bags.check(keys.len()))?;
        table.state.placement.check_range(table.name(), keys)?;
        table.bind()
    }

    pub fn tell(
        &self,
        servers: impl IntoIterator<Item = ServerId>,
        message: &Control,
    ) -> Result<()> {
        self.exchange
            .run(Call::control(servers, message), &mut |_, _| Ok(()))
            .map(drop)
    }

    pub fn tell_all(&self, message: &Control) -> Result<()> {
        self.tell(self.all(), message)
    }

    pub fn ask_first<T: DeserializeOwned>(&self, message: &Control) -> Result<T> {
        Ok(self
            .answers(Call::control([ServerId::FIRST], message))?
            .remove(0))
    }

    pub fn ask_all<T: DeserializeOwned>(&self, message: &Control) -> Result<Vec<T>> {
        self.answers(Call::control(self.all(), message))
    }

    /// Asks servers at once, each in its own words.
    pub fn ask_each<T: DeserializeOwned>(
        &self,
        servers: impl Iterator<Item = ServerId>,
        message: impl Fn(ServerId) -> Control,
    ) -> Result<Vec<T>> {
        let mut call = Recycled::<Call>::new();
        servers.for_each(|server| call.add_control([server], &message(server)));
        self.answers(call)
    }

    /// Makes a call, and returns its answers in the order of its requests.
    fn answers<T: DeserializeOwned>(&self, call: Recycled<Call>) -> Result<Vec<T>> {
        let mut answers = Answers::default();
        self.exchange
            .run(call, &mut |number, body| answers.put(number, body))?;
        Ok(answers.in_order())
    }

    /// Has every server do a long operation, and reports the work done and the work in all about ten
    /// times a second.
    pub fn watch<T: DeserializeOwned>(
        &self,
        message: &Control,
        progress: &dyn Fn(u64, u64),
    ) -> Result<Vec<T>> {
        let ticket = self.exchange.begin(Call::control(self.all(), message))?;
        while !ticket.is_ready_within(PROGRESS_INTERVAL)? {
            let (done, total) = ticket.inspect(|call| {
                call.requests()
                    .iter()
                    .fold((0u64, 0u64), |sum, request| match request.waiting {
                        Some((Waiting::Work { done, total }, _)) => {
                            (sum.0.saturating_add(done), sum.1.saturating_add(total))
                        }
                        _ => sum,
                    })
            })?;
            progress(done, total);
        }
        let mut answers = Answers::default();
        ticket.finish(&mut |number, body| answers.put(number, body))?;
        Ok(answers.in_order())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let Ok(mut turn) = self.exchange.enter() else {
            return;
        };
        turn.input(|machine| machine.shorten_timeout(PARTING_TIMEOUT));
        drop(turn);
        // A worker that panics has not left cleanly, and the others must not go on without it.
        if std::thread::panicking() {
            self.exchange.shut_down();
        } else if self.joined.load(SeqCst)
            && self.exchange.config.rank.is_some()
            && self.exchange.has_thread
        {
            crate::parting::leave(self);
        } else if let Err(error) = self.close() {
            tracing::warn!("while closing the client: {error}");
        }
    }
}

struct Answers<T>(Vec<(usize, T)>);

impl<T> Default for Answers<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: DeserializeOwned> Answers<T> {
    fn put(&mut self, number: usize, body: &[u8]) -> Result<()> {
        from_json(body).map(|answer| self.0.push((number, answer)))
    }

    fn in_order(mut self) -> Vec<T> {
        self.0.sort_by_key(|(number, _)| *number);
        self.0.into_iter().map(|(_, answer)| answer).collect()
    }
}
