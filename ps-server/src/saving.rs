//! The checkpoint service: takes a server through the steps of one save or load at a time, and
//! lets go of everything if the client that leads it dies or falls silent.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};
use sparsewire::checkpoint::steps::{Purpose, Request, Staged, Step};
use sparsewire::checkpoint::{Directory, Draft, ShareWriter, check_name};
use sparsewire::engine::{Engine, Hold, Offer, Progress, Service};
use sparsewire::{Error, ErrorKind, Result};

/// How often a wait looks at what it has no signal for.
const POLL: Duration = Duration::from_millis(20);
/// Operations that run or wait for their turn. Each has a thread that watches its client.
const MAX_OPERATIONS: usize = 1024;

/// A handle to the service.
#[derive(Clone)]
pub(crate) struct Saver(Arc<Shared>);

struct Shared {
    directory: Option<Directory>,
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    operations: HashMap<u64, Arc<Operation>>,
    /// The operation whose turn it is. It keeps it while it clears up.
    turn: Option<u64>,
    /// The server is shutting down.
    is_closed: bool,
    /// Whether the latest operation was the last save of a list, and if so whether it succeeded.
    last_save: Option<bool>,
}

struct Operation {
    id: u64,
    purpose: Purpose,
    name: String,
    tables: Option<Vec<String>>,
    heard_at: Mutex<Instant>,
    is_over: AtomicBool,
    /// Apart from `work`, so that training goes on even if a step is stuck in the file system.
    hold: Mutex<Option<Arc<Hold>>>,
    /// Locked for the length of a step.
    work: Mutex<Work>,
}

#[derive(Default)]
struct Work {
    has_turn: bool,
    writer: Option<ShareWriter>,
    draft: Option<Draft>,
    offer: Option<Arc<Offer>>,
}

/// What is known of a save when it ends. To a load it makes no difference.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    /// All parts were written, and the first server was told to commit them.
    Committing,
    /// It will never be committed.
    Failed,
    /// Its client is gone, and may or may not have asked for the commit.
    Abandoned,
}

fn failure(message: &str) -> Error {
    Error::new(ErrorKind::Checkpoint, message)
}

fn given_up() -> Error {
    failure("the server gave the operation up, because its client was gone or silent for too long")
}

fn out_of_order() -> Error {
    Error::new(ErrorKind::Protocol, "a checkpoint step came out of order")
}

impl Service for Saver {
    fn call(&self, engine: &Arc<Engine>, body: Value, progress: &Progress) -> Result<Value> {
        let request: Request = serde_json::from_value(body).map_err(|error| {
            let message = format!("a malformed checkpoint step: {error}");
            Error::new(ErrorKind::Protocol, message)
        })?;
        let id = request.operation;
        let known = self.0.queue.lock().operations.get(&id).cloned();
        if let Some(operation) = &known {
            *operation.heard_at.lock() = Instant::now();
        }
        match (request.step, known) {
            (
                Step::Begin {
                    purpose,
                    name,
                    tables,
                    client,
                    lease_ms,
                },
                _,
            ) => {
                let operation = Arc::new(Operation {
                    id,
                    purpose,
                    name,
                    tables,
                    heard_at: Mutex::new(Instant::now()),
                    is_over: AtomicBool::new(false),
                    hold: Mutex::default(),
                    work: Mutex::default(),
                });
                self.enqueue(engine, &operation, client, Duration::from_millis(lease_ms))?;
                self.begin(engine, &operation, progress)?;
            }
            (Step::End { discard: true }, Some(operation)) => self.end(&operation, Ending::Failed),
            (Step::End { .. }, Some(operation)) => self.end(&operation, Ending::Committing),
            (Step::End { .. } | Step::Renew, _) => {}
            (step, Some(operation)) => return self.perform(engine, &operation, step, progress),
            (_, None) => return Err(given_up()),
        }
        Ok(Value::Null)
    }
}

impl Saver {
    pub fn new(directory: Option<Directory>) -> Self {
        Self(Arc::new(Shared {
            directory,
            queue: Mutex::default(),
            changed: Condvar::new(),
        }))
    }

    pub fn directory(&self) -> Result<&Directory> {
        self.0.directory.as_ref().ok_or_else(|| {
            failure(
                "it has no checkpoint directory. Start it with --checkpoint-dir or SPARSEWIRE_CHECKPOINT_DIR",
            )
        })
    }

    /// Refuses new operations, and waits for those that have begun. Each ends when its client is
    /// done, gives up for lack of progress, dies or lets its lease run out. Clearing up after the
    /// last may then take `patience`.
    pub fn close(&self, patience: Duration) {
        let (mut queue, changed) = (self.0.queue.lock(), &self.0.changed);
        queue.is_closed = true;
        changed.wait_while(&mut queue, |queue| !queue.operations.is_empty());
        changed.wait_while_for(&mut queue, |queue| queue.turn.is_some(), patience);
    }

    /// Waits for the first server to lead the list's last save, and returns whether that succeeded.
    /// Gives `None` once nothing has been going on for `patience`.
    pub fn await_last_save(&self, patience: Duration) -> Option<bool> {
        let (mut queue, mut busy_at) = (self.0.queue.lock(), Instant::now());
        while queue.last_save.is_none() && busy_at.elapsed() < patience {
            self.0.changed.wait_for(&mut queue, POLL);
            if !queue.operations.is_empty() {
                busy_at = Instant::now();
            }
        }
        queue.last_save
    }

    /// Lists an operation, and starts the thread that ends it if its client does not.
    fn enqueue(
        &self,
        engine: &Arc<Engine>,
        operation: &Arc<Operation>,
        client: u64,
        lease: Duration,
    ) -> Result<()> {
        self.directory()?;
        check_name(&operation.name)?;
        let mut queue = self.0.queue.lock();
        if queue.is_closed {
            return Err(Error::new(ErrorKind::Disconnected, "it is shutting down"));
        }
        if queue.operations.contains_key(&operation.id) || queue.turn == Some(operation.id) {
            return Err(out_of_order());
        }
        if queue.operations.len() >= MAX_OPERATIONS {
            let message = format!("{MAX_OPERATIONS} saves and loads are waiting already");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let (saver, engine, watched) = (self.clone(), Arc::downgrade(engine), operation.clone());
        let watch = move || {
            while !watched.is_over.load(SeqCst) {
                let is_there = engine.upgrade().is_some_and(|e| e.has_client(client));
                if !is_there || watched.heard_at.lock().elapsed() > lease {
                    let name = &watched.name;
                    tracing::warn!(
                        "giving up on checkpoint {name:?}: its client is gone or silent"
                    );
                    return saver.end(&watched, Ending::Abandoned);
                }
                thread::sleep(5 * POLL);
            }
        };
        let started = thread::Builder::new().name("sw-lease".into()).spawn(watch);
        started.map_err(|e| Error::new(ErrorKind::Other, format!("cannot start a thread: {e}")))?;
        queue.operations.insert(operation.id, operation.clone());
        Ok(())
    }

    fn begin(&self, engine: &Engine, operation: &Operation, progress: &Progress) -> Result<()> {
        let place = engine.known_place().ok_or_else(out_of_order)?;
        let mut work = operation.work.lock();
        let mut queue = self.0.queue.lock();
        while let Some(other) = queue.turn {
            operation.check()?;
            // The other's client watches its progress. Once that has given up, nothing is moving.
            progress.advance(queue.operations.contains_key(&other).into());
            self.0.changed.wait_for(&mut queue, POLL);
        }
        operation.check()?;
        (queue.turn, queue.last_save, work.has_turn) = (Some(operation.id), None, true);
        drop(queue);
        if operation.purpose != Purpose::Load {
            let (directory, name, id) = (self.directory()?, &operation.name, operation.id);
            if place.index == 0 {
                work.draft = Some(Draft::begin(directory, name, id)?);
            }
            work.writer = Some(ShareWriter::join(directory, name, id, place.index)?);
        }
        Ok(())
    }

    fn perform(
        &self,
        engine: &Arc<Engine>,
        operation: &Operation,
        step: Step,
        progress: &Progress,
    ) -> Result<Value> {
        let mut work = operation.work.lock();
        operation.check()?;
        let tick = &mut |bytes| {
            progress.advance(bytes);
            operation.check()
        };
        let set_total = &|bytes| progress.set_total(bytes);
        let (tables, hold) = (operation.tables.as_deref(), operation.hold.lock().clone());
        match (step, hold) {
            _ if !work.has_turn => return Err(out_of_order()),
            (Step::Stage { keep_modes }, None) if operation.purpose == Purpose::Load => {
                let checkpoint = self.directory()?.open(&operation.name)?;
                let staging = engine.stage(checkpoint, tables, keep_modes, set_total, tick)?;
                let id = staging.id().to_owned();
                work.offer = Some(engine.offer(operation.id, staging));
                let bytes = progress.get().1;
                return Ok(json!(Staged { id, bytes }));
            }
            (Step::Hold, None) => {
                let (hold, held) = engine.hold(tables);
                *operation.hold.lock() = Some(Arc::new(hold));
                return Ok(json!(held));
            }
            (Step::Reach { rounds }, Some(hold)) => {
                while !hold.reach(&rounds)? {
                    tick(1)?;
                    thread::sleep(Duration::from_millis(1));
                }
            }
            (Step::Write { tables, step }, Some(hold)) => {
                let writer = work.writer.as_mut().ok_or_else(out_of_order)?;
                hold.write(&tables, step, writer, set_total, tick)?;
                return Ok(json!(progress.get().1));
            }
            (Step::Commit, Some(_)) => {
                let servers = engine.known_place().ok_or_else(out_of_order)?.count;
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                let draft = work.draft.as_mut().ok_or_else(out_of_order)?;
                draft.commit(servers, now.as_millis() as u64, tick)?;
                tracing::info!("saved checkpoint {:?}", operation.name);
            }
            _ => return Err(out_of_order()),
        }
        Ok(Value::Null)
    }

    fn end(&self, operation: &Operation, ending: Ending) {
        if operation.is_over.swap(true, SeqCst) {
            return;
        }
        operation.release();
        let mut queue = self.0.queue.lock();
        queue.operations.remove(&operation.id);
        if operation.purpose == Purpose::LastSave {
            queue.last_save = Some(ending == Ending::Committing);
        }
        drop(queue);
        self.0.changed.notify_all();

        let mut work = std::mem::take(&mut *operation.work.lock());
        // The step that was running may have taken a hold.
        operation.release();
        if let Some(writer) = work.writer.take().filter(|_| ending == Ending::Failed) {
            writer.discard();
        }
        let had_turn = work.has_turn;
        drop(work);
        if had_turn {
            self.0.queue.lock().turn = None;
            self.0.changed.notify_all();
        }
    }
}

impl Operation {
    fn check(&self) -> Result<()> {
        match self.is_over.load(SeqCst) {
            true => Err(given_up()),
            false => Ok(()),
        }
    }

    fn release(&self) {
        let hold = self.hold.lock().take();
        hold.inspect(|hold| hold.release());
    }
}
