//! Long work, as futures that do a bounded step each time they are polled.
//!
//! A task is `Send` and the engine's lock guards are not, so the compiler checks that no lock is
//! held from one step to the next.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use serde::Serialize;
use sparsewire_protocol::{ClientId, Error, ErrorKind, OperationId, Result, Waiting, to_json};

use crate::Host;

/// Long work, such as a save. A step may block on the checkpoint directory or in a command handler,
/// and waits for nothing else.
pub struct Task(Pin<Box<dyn Future<Output = ()> + Send>>);

impl Task {
    /// One that takes a step each time that `work` is polled.
    pub fn new(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(Box::pin(work))
    }

    /// Takes one step. Unless that was the last, `waker` is woken when it can take the next.
    pub fn step(&mut self, waker: &Waker) -> Poll<()> {
        self.0.as_mut().poll(&mut Context::from_waker(waker))
    }
}

/// Ends a [`Task`]'s step.
pub async fn pause() {
    let mut has_paused = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_paused, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

pub(crate) fn panicked() -> Error {
    Error::new(
        ErrorKind::Other,
        "the operation panicked, and may be half done; see the server's log",
    )
}

/// An embedder's update rule or schedule may panic, and must not take its thread or a lock with it.
pub(crate) fn unless_it_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(panicked()))
}

/// The same, for work in steps.
pub(crate) async fn unless_a_step_panics<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut work = pin!(work);
    poll_fn(
        |context| match unless_it_panics(|| Ok(work.as_mut().poll(context))) {
            Ok(poll) => poll,
            Err(error) => Poll::Ready(Err(error)),
        },
    )
    .await
}

/// How far a long operation has come. Its caller times out only while this stands still.
#[derive(Default)]
pub(crate) struct Progress {
    /// The request that it answers, and the engine's term when that came.
    pub operation: OperationId,
    pub term: u64,
    done: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    pub fn new(operation: OperationId, term: u64) -> Self {
        Self {
            operation,
            term,
            ..Self::default()
        }
    }

    pub fn advance(&self, units: u64) {
        self.done.fetch_add(units, Relaxed);
    }

    pub fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    pub fn set_total(&self, units: u64) {
        self.total.store(units, Relaxed);
    }
}

/// A task that answers a request.
pub(crate) struct Operation {
    progress: Arc<Progress>,
    ending: Mutex<Ending>,
}

#[derive(Default)]
struct Ending {
    reply: Option<Result<Vec<u8>>>,
    waker: Option<Waker>,
}

impl Operation {
    pub fn start<T: Serialize, F: Future<Output = Result<T>> + Send + 'static>(
        host: &dyn Host,
        waker: &Waker,
        progress: Progress,
        work: impl FnOnce(Arc<Progress>) -> F,
    ) -> Result<Arc<Self>> {
        let operation = Arc::new(Self {
            progress: Arc::new(progress),
            ending: Mutex::default(),
        });
        operation.ending.lock().waker = Some(waker.clone());
        let (running, work) = (operation.clone(), work(operation.progress.clone()));
        let task = Task::new(async move {
            let reply = unless_a_step_panics(work)
                .await
                .map(|value| to_json(&value));
            let mut ending = running.ending.lock();
            ending.reply = Some(reply);
            ending.waker.take().into_iter().for_each(Waker::wake);
        });
        match host.spawn(task) {
            Ok(()) => Ok(operation),
            Err(error) => Err(Error::new(
                ErrorKind::Other,
                format!("cannot start a thread: {error}"),
            )),
        }
    }

    /// The reply's body if the task has ended. If not, `waker` is woken when it has.
    pub fn reply(&self, waker: &Waker) -> Option<Result<Vec<u8>>> {
        let mut ending = self.ending.lock();
        ending.waker = Some(waker.clone());
        ending.reply.clone()
    }

    pub fn is_over(&self) -> bool {
        self.ending.lock().reply.is_some()
    }

    pub fn explain(&self) -> Waiting {
        let Progress { done, total, .. } = &*self.progress;
        Waiting::Work {
            done: done.load(Relaxed),
            total: total.load(Relaxed),
        }
    }
}

/// The connections that wait for one thing.
#[derive(Default)]
pub(crate) struct Waiters(BTreeMap<ClientId, Waker>);

impl Waiters {
    pub fn add(&mut self, client: ClientId, waker: &Waker) {
        self.0.insert(client, waker.clone());
    }

    pub fn wake(&mut self) {
        std::mem::take(&mut self.0)
            .into_values()
            .for_each(Waker::wake);
    }
}

/// Nothing that they wait for outlives its table.
impl Drop for Waiters {
    fn drop(&mut self) {
        self.wake();
    }
}
