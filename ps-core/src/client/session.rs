//! A client's membership of a list of servers, from joining to leaving.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde_json::Value;
use sparsewire_transport::lock::Mutex;

use super::call::Call;
use super::exchange::Exchange;
use super::mapped::Memory;
use super::state::TableState;
use super::{ClientConfig, Table};
use crate::limits::{MAX_KEYS, MAX_SERVERS, MAX_TABLES};
use crate::wire::{Control, Joined, Opened, Place, Waiting, Welcome, from_json};
use crate::{Bags, Error, ErrorKind, Result, TableSpec};

/// How long a client that is dropped waits for a silent server.
const PARTING_TIMEOUT: Duration = Duration::from_secs(2);
/// How often, and how far apart, a table must be seen incomplete before it counts as damaged.
const WHOLENESS_CHECKS: usize = 10;
const WHOLENESS_PAUSE: Duration = Duration::from_millis(50);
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
    joined: bool,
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
            joined: false,
        };
        let mut welcomes: Vec<Welcome> = Vec::new();
        for (server, address) in config.servers.iter().enumerate() {
            let blame = |error: Error| error.context(format_args!("server {address}"));
            let (welcome, transport) =
                session
                    .exchange
                    .establish(server)
                    .map_err(|error| match error.kind() {
                        // It has this client's id already.
                        ErrorKind::Conflict => blame(Error::new(
                            ErrorKind::WrongServerList,
                            "it is in the list twice",
                        )),
                        _ => blame(error),
                    })?;
            session
                .memories
                .push((config.mapped_reads && transport == "shm").then(Memory::new));
            session.transports.push(transport);
            welcomes.push(welcome);
        }
        session.any_mapped = session.memories.iter().any(Option::is_some);
        session.all_mapped = session.memories.iter().all(Option::is_some);
        Ok((session, welcomes))
    }

    /// Fixes the servers' places, if they have none yet, and claims the rank. A worker that
    /// `resumes` stays in its run, even if it is the last one left.
    pub fn join(config: &ClientConfig, resumes: bool) -> Result<Self> {
        let (mut session, welcomes) = Self::open(config)?;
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
        let first: Joined =
            session.ask(0, join(0, (!resumes).then_some(session.exchange.client)))?;
        let mut joined = vec![first];
        joined
            .extend(session.ask_each::<Joined>(1..welcomes.len(), |index| join(index, first.run))?);
        session.workers = joined[0].workers;
        if let Some(other) = joined
            .iter()
            .position(|other| config.rank.is_some() && other.workers != session.workers)
        {
            let servers = &config.servers;
            let message = format!(
                "servers {} and {} disagree on the number of workers",
                servers[0], servers[other]
            );
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        session.barriers = Mutex::new(joined.iter().map(|joined| joined.barrier).collect());
        session.joined = true;
        Ok(session)
    }

    /// Says goodbye after everything that is queued, and shuts down.
    pub fn close(&self) -> Result<()> {
        let said = self.tell_all(|_| Control::Goodbye {
            withdraw: !self.joined,
        });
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
        self.transports.len()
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
        table.state.placement.check_range(table.name(), keys)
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

    /// The first server decides between clients that race, so the others never disagree.
    fn ask_first_then_rest<T: DeserializeOwned>(
        &self,
        mut message: impl FnMut(usize) -> Control,
    ) -> Result<Vec<T>> {
        let mut answers = self.ask_each([0], &mut message)?;
        answers.extend(self.ask_each(1..self.servers(), message)?);
        Ok(answers)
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

    /// Creates the table where it is missing, and opens it.
    pub fn create(self: &Arc<Self>, spec: TableSpec) -> Result<Table> {
        spec.validate()?;
        self.check_whole(&spec.name)?;
        let opened: Vec<Opened> =
            self.ask_first_then_rest(|_| Control::Create { spec: spec.clone() })?;
        let ids: Vec<u32> = opened.iter().map(|share| share.table).collect();
        let mut tables = self.tables.lock();
        let known = tables
            .get(&spec.name)
            .filter(|state| state.ids == ids)
            .cloned();
        let state = known.unwrap_or_else(|| Arc::new(TableState::new(spec, ids)));
        tables.insert(state.spec.name.clone(), state.clone());
        Ok(Table {
            session: self.clone(),
            state,
            priority: 0,
        })
    }

    /// Refuses a table of which a server has lost its share. No one writes to a table before it is
    /// on every server, so that is the case if it is missing on one after being in use on another.
    fn check_whole(&self, name: &str) -> Result<()> {
        let ask = || {
            self.ask_each::<Option<bool>>(0..self.servers(), |_| Control::IsUsed {
                name: name.to_owned(),
            })
        };
        let mut lost = 0;
        // Servers answer at different moments, and a load or a drop reaches them one by one.
        for _ in 0..WHOLENESS_CHECKS {
            let used = ask()?;
            match used.iter().position(Option::is_none) {
                Some(server) if used.contains(&Some(true)) => lost = server,
                _ => return Ok(()),
            }
            std::thread::sleep(WHOLENESS_PAUSE);
        }
        let address = &self.exchange.config.servers[lost];
        let message = format!(
            "server {address} has restarted and lost its share of table {name:?}. Load a checkpoint, or drop the table"
        );
        Err(Error::new(ErrorKind::ServerRestarted, message))
    }

    pub fn drop_table(&self, name: &str) -> Result<()> {
        let mut result = Ok(());
        let mut dropped = false;
        // One by one, because a table that is missing on some servers is dropped from the rest.
        for server in (0..self.servers()).rev() {
            result = self.tell([server], |_| Control::Drop {
                name: name.to_owned(),
            });
            match &result {
                Ok(()) => dropped = true,
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(_) => return result,
            }
        }
        self.tables.lock().remove(name);
        if dropped { Ok(()) } else { result }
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
