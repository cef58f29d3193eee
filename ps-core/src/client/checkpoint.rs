//! Saving and loading: the client leads all servers through the [steps](crate::checkpoint::steps).

use std::fmt;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};

use serde::de::{DeserializeOwned, IgnoredAny};

use super::Client;
use super::call::Call;
use crate::checkpoint::steps::{Held, Purpose, Request, SERVICE, Staged, Step};
use crate::checkpoint::{check_name, failure};
use crate::wire::{Change, Control, Shares, by_table};
use crate::{Error, ErrorKind, Result};

/// Which tables to save or load, and whom to tell how far it has come.
///
/// ```no_run
/// # use sparsewire::*;
/// # let client = Client::connect(&ClientConfig::from_env()?)?;
/// let options = CheckpointOptions::default()
///     .tables(["items", "users"])
///     .progress(|done, total| eprintln!("{done} of {total} bytes"));
/// client.save_with("step-100", options)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Default)]
pub struct CheckpointOptions {
    tables: Option<Vec<String>>,
    keep_modes: bool,
    progress: Option<Arc<dyn Fn(u64, u64) + Send + Sync>>,
}

impl CheckpointOptions {
    /// Only these tables and tensors. A load of some tables leaves the global step, the schedule
    /// and the default optimizer as they are.
    pub fn tables(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.tables = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// In a load, tables that exist keep their [`mode`](crate::TableOptions::mode) and `reduce`.
    /// So what a job trained synchronously can go on in one process, and the reverse.
    pub fn keep_modes(self, keep_modes: bool) -> Self {
        Self { keep_modes, ..self }
    }

    /// Is called on the caller's thread, about ten times a second, with the bytes done and the
    /// bytes in all. The two are equal in the last call, which comes once all rows are through.
    pub fn progress(mut self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(report));
        self
    }
}

impl fmt::Debug for CheckpointOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CheckpointOptions")
            .field("tables", &self.tables)
            .field("keep_modes", &self.keep_modes)
            .finish_non_exhaustive()
    }
}

impl Client {
    /// Saves all tables, their optimizer state and the global step under `name`, in the servers'
    /// checkpoint directory. It replaces a checkpoint of that name only once it is whole.
    ///
    /// One client calls this, and the others may go on training. It includes this client's earlier
    /// pushes, so a worker first waits for their rounds. It times out only without progress.
    pub fn save(&self, name: &str) -> Result<()> {
        self.save_with(name, CheckpointOptions::default())
    }

    /// A [`save`](Self::save) with options.
    pub fn save_with(&self, name: &str, options: CheckpointOptions) -> Result<()> {
        Operation::run(self, Purpose::Save, name, options)
    }

    /// The save that servers which were told to save on exit are waiting for.
    #[doc(hidden)]
    pub fn save_for_exit(&self, name: &str, options: CheckpointOptions) -> Result<()> {
        Operation::run(self, Purpose::LastSave, name, options)
    }

    /// Loads the checkpoint `name`, which any number of servers may have saved. Its tables are
    /// created or replaced, and every client's handles stay valid. Other tables stay as they are.
    ///
    /// Every server verifies its share before any replaces a table, so a damaged checkpoint
    /// changes nothing. It times out only without progress.
    pub fn load(&self, name: &str) -> Result<()> {
        self.load_with(name, CheckpointOptions::default())
    }

    /// A [`load`](Self::load) with options.
    pub fn load_with(&self, name: &str, options: CheckpointOptions) -> Result<()> {
        Operation::run(self, Purpose::Load, name, options)
    }
}

struct Operation<'a> {
    client: &'a Client,
    id: u64,
    options: CheckpointOptions,
}

impl<'a> Operation<'a> {
    fn run(
        client: &'a Client,
        purpose: Purpose,
        name: &str,
        options: CheckpointOptions,
    ) -> Result<()> {
        client.session.exchange.check_origin()?;
        check_name(name)?;
        if options.tables.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::invalid("the list of tables is empty"));
        }
        let id = crate::random_id()?;
        let operation = Self {
            client,
            id,
            options,
        };
        let (verb, result) = match purpose {
            Purpose::Load => ("load", operation.lead(purpose, name, |_| operation.load())),
            _ => {
                let save = |committing: &mut bool| operation.save(committing);
                let settled = operation.await_own_rounds();
                (
                    "save",
                    settled.and_then(|()| operation.lead(purpose, name, save)),
                )
            }
        };
        result.map_err(|error| error.context(format_args!("cannot {verb} checkpoint {name:?}")))
    }

    /// No later round closes without this worker, so all its tables are then at one batch.
    fn await_own_rounds(&self) -> Result<()> {
        let (session, names) = (&self.client.session, self.options.tables.as_ref());
        let tables: Vec<_> = session.tables.lock().values().cloned().collect();
        for table in tables.iter().filter(|table| table.spec.is_sync()) {
            if names.map_or(!table.spec.is_scratch(), |names| {
                names.contains(&table.spec.name)
            }) {
                match session
                    .settle([table].into_iter(), 0)
                    .map_err(|e| (e.kind(), e))
                {
                    // A table that failed is saved as of its last round, and one that is gone is not.
                    Err((
                        ErrorKind::RoundFailed | ErrorKind::WorkerDied | ErrorKind::NotFound,
                        _,
                    )) => {}
                    result => result.map_err(|(_, error)| error)?,
                }
            }
        }
        Ok(())
    }

    /// Runs `steps` between the operation's begin and end, and keeps its lease alive meanwhile.
    fn lead(
        &self,
        purpose: Purpose,
        name: &str,
        steps: impl FnOnce(&mut bool) -> Result<()>,
    ) -> Result<()> {
        let exchange = &self.client.session.exchange;
        let lease = self.client.session.lease();
        let begin = Step::Begin {
            purpose,
            name: name.to_owned(),
            tables: self.options.tables.clone(),
            client: exchange.client(),
            lease_ms: lease.as_millis().try_into().unwrap_or(u64::MAX),
        };
        std::thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            let renew = move || {
                while ended.recv_timeout(lease / 8) == Err(RecvTimeoutError::Timeout) {
                    // No one waits for the answer, since an interrupt could not reach this thread.
                    // A server that is lost fails the step that awaits it.
                    _ = exchange.launch(Call::control(self.all(), |_| Control::Service {
                        name: SERVICE.to_owned(),
                        body: self.body(Step::Renew),
                    }));
                }
            };
            let thread = std::thread::Builder::new().name("sw-lease".into());
            thread.spawn_scoped(scope, renew).map_err(|error| {
                Error::new(ErrorKind::Other, format!("cannot start a thread: {error}"))
            })?;
            let mut ending = Ending {
                operation: self,
                is_committing: false,
            };
            self.tell(0..1, |_| begin.clone())?;
            self.tell(1..self.all().end, |_| begin.clone())?;
            steps(&mut ending.is_committing)
        })
    }

    fn save(&self, is_committing: &mut bool) -> Result<()> {
        // Under the lock, all servers' tables have had the same changes.
        let session = &self.client.session;
        let lock = (session.servers() > 1)
            .then(|| session.lock())
            .transpose()?;
        let held: Vec<Held> = self.ask(self.all(), |_| Step::Hold, false)?;
        drop(lock);
        let mut tables = by_table(&Vec::from_iter(held.iter().map(|it| &it.tables[..])));
        for (name, shares) in &tables {
            let is_used = shares.iter().flatten().any(|share| share.used);
            if let Some(lost) = shares.iter().position(Option::is_none).filter(|_| is_used) {
                return Err(Error::lost_share(&self.client.servers()[lost], name));
            }
        }
        // The rest are only being created.
        tables.retain(|(_, shares)| shares.iter().all(Option::is_some));
        let mut wanted = self.options.tables.iter().flatten();
        if let Some(name) = wanted.find(|name| tables.iter().all(|(found, _)| found != name)) {
            let message = format!("there is no table {name:?}");
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        self.align_rounds(&tables)?;
        let write = |server| Step::Write {
            tables: ids_on(server, &tables),
            step: held[0].step,
        };
        let written: Vec<u64> = self.ask(self.all(), write, true)?;
        self.report_end(written);
        *is_committing = true;
        self.tell(0..1, |_| Step::Commit)
    }

    fn load(&self) -> Result<()> {
        let keep_modes = self.options.keep_modes;
        let staged: Vec<Staged> = self.ask(self.all(), |_| Step::Stage { keep_modes }, true)?;
        if let Some(other) = staged.iter().position(|share| share.id != staged[0].id) {
            let servers = self.client.servers();
            return Err(failure(format!(
                "servers {} and {} see different checkpoints of that name. Give all servers one shared directory",
                servers[0], servers[other]
            )));
        }
        self.report_end(staged.iter().map(|share| share.bytes));
        let operation = self.id;
        self.client.session.change(|_| Change::Load { operation })
    }

    /// Brings each synchronous table to the furthest round that any server has applied.
    fn align_rounds(&self, tables: &[Shares<'_>]) -> Result<()> {
        let mut behind = vec![Vec::new(); self.all().end];
        for (_, shares) in tables {
            let furthest = shares.iter().flatten().filter_map(|s| s.round).max();
            for (behind, share) in behind.iter_mut().zip(shares) {
                let share = share.filter(|share| share.round < furthest);
                behind.extend(share.map(|share| share.id).zip(furthest));
            }
        }
        let laggards = self.all().filter(|&server| !behind[server].is_empty());
        self.tell(laggards, |server| Step::Reach {
            rounds: behind[server].clone(),
        })
    }

    fn all(&self) -> std::ops::Range<usize> {
        0..self.client.session.servers()
    }

    fn report_end(&self, bytes: impl IntoIterator<Item = u64>) {
        let bytes = bytes.into_iter().fold(0, u64::saturating_add);
        if let Some(report) = &self.options.progress {
            report(bytes, bytes);
        }
    }

    fn body(&self, step: Step) -> serde_json::Value {
        let operation = self.id;
        serde_json::to_value(Request { operation, step }).expect("a step is plain data")
    }

    fn tell(
        &self,
        servers: impl Iterator<Item = usize>,
        step: impl Fn(usize) -> Step,
    ) -> Result<()> {
        self.ask::<IgnoredAny>(servers, step, false).map(drop)
    }

    fn ask<T: DeserializeOwned>(
        &self,
        servers: impl Iterator<Item = usize>,
        step: impl Fn(usize) -> Step,
        is_reported: bool,
    ) -> Result<Vec<T>> {
        let bodies: Vec<_> = servers
            .map(|server| (server, self.body(step(server))))
            .collect();
        if bodies.is_empty() {
            return Ok(Vec::new());
        }
        let report = self.options.progress.as_ref().filter(|_| is_reported);
        let mut progress = |done: u64, total: u64| {
            if let Some(report) = report.filter(|_| total > 0) {
                // A table can grow while it is saved.
                report(done.min(total - 1), total);
            }
        };
        let replies = self.client.call_service(SERVICE, bodies, &mut progress)?;
        let parsed: Result<_, _> = replies.into_iter().map(serde_json::from_value).collect();
        parsed.map_err(|error| Error::protocol(format!("a malformed reply: {error}")))
    }
}

/// Ends an operation on all servers, also if the caller's progress report panics.
struct Ending<'a> {
    operation: &'a Operation<'a>,
    is_committing: bool,
}

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        let discard = !self.is_committing;
        // A server that misses this ends the operation when the lease runs out.
        _ = (self.operation).tell(self.operation.all(), |_| Step::End { discard });
    }
}

fn ids_on(server: usize, tables: &[Shares<'_>]) -> Vec<u32> {
    let shares = tables.iter().filter_map(|(_, shares)| shares[server]);
    shares.map(|share| share.id).collect()
}
