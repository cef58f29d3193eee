//! A client's membership of a list of servers, from joining to leaving.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde_json::Value;
use sparsewire_transport::lock::Mutex;

use super::call::Call;
use super::exchange::Exchange;
use super::mapped::Memory;
use super::recycle::Recycled;
use super::state::TableState;
use super::{ClientConfig, Table};
use crate::limits::{MAX_KEYS, MAX_SERVERS, MAX_TABLES};
use crate::wire::{Control, Joined, Place, Waiting, Welcome, from_json};
use crate::{Bags, Error, ErrorKind, Result};

/// How long a client that is dropped waits for a silent server.
const PARTING_TIMEOUT: Duration = Duration::from_secs(2);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Session {
    pub exchange: Arc<Exchange>,
    /// By server, as first connected.
    pub transports: Vec<String>,
    pub memories: Vec<Option<Memory>>,
    pub any_mapped: bool,
    pub all_mapped: bool,
    pub workers: Option<u32>,
    /// The next barrier's generation on each server.
    pub barriers: Mutex<Vec<u64>>,
    pub tables: Mutex<HashMap<String, Arc<TableState>>>,
    /// Until it has joined every server, leaving must not take its rank out of the job.
    joined: AtomicBool,
    /// The server processes that the tables' ids are from. It is held for a whole reconnection.
    incarnations: Mutex<Vec<u64>>,
}

impl Session {
    /// Greets every server, and changes nothing on them.
    pub fn open(config: &ClientConfig) -> Result<(Self, Vec<Welcome>)> {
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
        let mut session = Self {
            exchange: Exchange::new(config)?,
            transports: Vec::new(),
            memories: Vec::new(),
            any_mapped: false,
            all_mapped: false,
            workers: None,
            barriers: Mutex::default(),
            tables: Mutex::default(),
            joined: false.into(),
            incarnations: Mutex::default(),
        };
        let welcomes;
        (welcomes, session.transports) = session.greet()?.into_iter().unzip();
        let may_map = |transport: &String| config.mapped_reads && transport == "shm";
        let memories = session
            .transports
            .iter()
            .map(|it| may_map(it).then(Memory::new));
        session.memories = memories.collect();
        session.any_mapped = session.memories.iter().any(Option::is_some);
        session.all_mapped = session.memories.iter().all(Option::is_some);
        Ok((session, welcomes))
    }

    /// Connects to every server. Returns each one's welcome, and its transport.
    fn greet(&self) -> Result<Vec<(Welcome, String)>> {
        let (servers, client) = (&self.exchange.config.servers, self.exchange.client());
        // Clients that start together begin at different servers, and so crowd none.
        let first = (client % servers.len() as u64) as usize;
        let greet = |server: usize| {
            let greeted =
                self.exchange
                    .establish(server, client)
                    .map_err(|error| match error.kind() {
                        // It has this client's id already.
                        ErrorKind::Conflict => {
                            Error::new(ErrorKind::WrongServerList, "it is in the list twice")
                        }
                        _ => error,
                    });
            greeted.map_err(|error| error.context(format_args!("server {}", servers[server])))
        };
        let order = (first..servers.len()).chain(0..first);
        let greeted = order.map(greet).collect::<Result<Vec<_>>>();
        let mut greeted = greeted.inspect_err(|error| self.exchange.give_up_the_rest(error))?;
        greeted.rotate_right(first);
        Ok(greeted)
    }

    /// Connects to the servers, and joins them.
    pub fn connect(config: &ClientConfig) -> Result<Self> {
        let (mut session, welcomes) = Self::open(config)?;
        session.workers = session.join(&welcomes, Some(session.exchange.client()))?;
        *session.incarnations.lock() = welcomes.iter().map(|it| it.incarnation).collect();
        Ok(session)
    }

    /// Joins the servers again as a new client. If that fails, it is closed until it succeeds.
    pub fn reconnect(&self) -> Result<()> {
        self.exchange.check_origin()?;
        let mut incarnations = self.incarnations.lock();
        self.withdraw();
        self.exchange.reopen()?;
        let rejoined = self.greet().and_then(|greeted| {
            let welcomes: Vec<Welcome> = greeted.into_iter().map(|(welcome, _)| welcome).collect();
            for (server, welcome) in welcomes.iter().enumerate() {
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
        self.exchange.enter()?.reconnecting = None;
        Ok(())
    }

    /// Shuts down. The rank stays in the job, so rounds wait for it.
    fn withdraw(&self) {
        self.joined.store(false, SeqCst);
        // Whatever has failed is why the caller reconnects.
        _ = self.close();
    }

    /// Forgets what it knew of a server that has restarted.
    fn forget(&self, server: usize) {
        for table in self.tables.lock().values() {
            table.is_unbound.store(true, SeqCst);
        }
        self.memories[server].iter().for_each(Memory::forget);
    }

    /// Fixes the servers' places, if they have none yet, and claims the rank. `run` names the run
    /// that this worker may start. Returns the number of workers.
    fn join(&self, welcomes: &[Welcome], run: Option<u64>) -> Result<Option<u32>> {
        let config = &self.exchange.config;
        let known = welcomes.iter().find_map(|welcome| welcome.place);
        let cluster = known.map_or(welcomes[0].incarnation, |place| place.cluster);
        let place = |index| Place {
            index,
            count: welcomes.len(),
            cluster,
        };
        // A wrong list must be found before it gives a place to any server that has none.
        for (index, welcome) in welcomes.iter().enumerate() {
            let checked = welcome
                .place
                .map_or(Ok(()), |held| held.check(place(index)));
            checked
                .map_err(|error| error.context(format_args!("server {}", config.servers[index])))?;
        }
        let join = |index, run| Control::Join {
            place: place(index),
            rank: config.rank,
            workers: config.workers,
            run,
        };
        // The first server decides between clients that race, and whether a new run starts.
        let first: Joined = self.ask(0, join(0, run))?;
        let mut joined = vec![first];
        joined.extend(self.ask_each::<Joined>(1..welcomes.len(), |index| join(index, first.run))?);
        if let Some(other) = joined
            .iter()
            .position(|other| config.rank.is_some() && other.workers != first.workers)
        {
            let servers = &config.servers;
            let message = format!(
                "servers {} and {} disagree on the number of workers",
                servers[0], servers[other]
            );
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        *self.barriers.lock() = joined.iter().map(|joined| joined.barrier).collect();
        self.joined.store(true, SeqCst);
        Ok(first.workers)
    }

    /// Says goodbye after everything that is queued, and shuts down.
    pub fn close(&self) -> Result<()> {
        let withdraw = !self.joined.load(SeqCst);
        let said = self
            .await_confirmations()
            .and_then(|()| self.tell_all(|_| Control::Goodbye { withdraw }));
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
        self.exchange.enter()?.deferred.take().map_or(Ok(()), Err)
    }

    pub fn servers(&self) -> usize {
        self.exchange.config.servers.len()
    }

    #[inline]
    pub fn check_call(&self, tables: usize) -> Result<()> {
        if tables > MAX_TABLES {
            return Err(Error::limit("tables in one call", tables, MAX_TABLES));
        }
        self.exchange.check_origin()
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
        servers: impl IntoIterator<Item = usize>,
        message: impl FnMut(usize) -> Control,
    ) -> Result<()> {
        self.exchange
            .run(Call::control(servers, message), &mut |_, _| Ok(()))
            .map(drop)
    }

    pub fn tell_all(&self, message: impl FnMut(usize) -> Control) -> Result<()> {
        self.tell(0..self.servers(), message)
    }

    pub fn ask<T: DeserializeOwned>(&self, server: usize, message: Control) -> Result<T> {
        Ok(self.ask_each([server], |_| message.clone())?.remove(0))
    }

    /// Asks the servers at once, and returns their answers in the same order.
    pub fn ask_each<T: DeserializeOwned>(
        &self,
        servers: impl IntoIterator<Item = usize>,
        message: impl FnMut(usize) -> Control,
    ) -> Result<Vec<T>> {
        let mut answers = Answers::default();
        self.exchange
            .run(Call::control(servers, message), &mut |number, body| {
                answers.put(number, body)
            })?;
        Ok(answers.in_order())
    }

    /// Calls a service on some servers, and reports the work done and the work in all over them.
    pub fn call_service(
        &self,
        name: &str,
        bodies: Vec<(usize, Value)>,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Vec<Value>> {
        let (servers, bodies): (Vec<usize>, Vec<Value>) = bodies.into_iter().unzip();
        let mut bodies = bodies.into_iter();
        let call = Call::control(servers, |_| Control::Service {
            name: name.to_owned(),
            body: bodies.next().unwrap_or_default(),
        });
        self.watch(call, progress)
    }

    /// Makes a call of long operations, and reports on them about ten times a second.
    pub fn watch<T: DeserializeOwned>(
        &self,
        call: Recycled<Call>,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Vec<T>> {
        let ticket = self.exchange.begin(call)?;
        while !ticket.is_ready_by(Some(Instant::now() + PROGRESS_INTERVAL))? {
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
        turn.timeout = turn.timeout.min(PARTING_TIMEOUT);
        drop(turn);
        // A worker that panics has not left cleanly, and the others must not go on without it.
        if std::thread::panicking() {
            self.exchange.shut_down();
        } else if self.joined.load(SeqCst) && self.exchange.config.rank.is_some() {
            super::parting::leave(self);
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
