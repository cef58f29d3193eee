//! Long operations, which run on threads of their own so that no serving thread stalls.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use serde::Serialize;
use serde_json::Value;

use super::Engine;
use crate::wire::{Waiting, to_json};
use crate::{Error, ErrorKind, Result};

/// A long operation that the server adds to the engine, such as saving.
pub trait Service: Send + Sync {
    /// Runs one call, exactly once and on a thread of its own.
    fn call(&self, engine: &Arc<Engine>, body: Value, progress: &Progress) -> Result<Value>;
}

/// How far a long operation has come. Its caller times out only while this stands still.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    /// Records work. Only the operation's own thread calls this.
    #[inline]
    pub fn advance(&self, units: u64) {
        self.done
            .store(self.done.load(Ordering::Relaxed) + units, Ordering::Relaxed);
    }

    /// Sets the units in all.
    pub fn set_total(&self, units: u64) {
        self.total.store(units, Ordering::Relaxed);
    }

    /// The units done, and the units in all or 0.
    pub fn get(&self) -> (u64, u64) {
        (
            self.done.load(Ordering::Relaxed),
            self.total.load(Ordering::Relaxed),
        )
    }
}

pub(super) fn panicked() -> Error {
    Error::new(
        ErrorKind::Other,
        "the operation panicked, and may be half done; see the server's log",
    )
}

#[derive(Default)]
pub(super) struct Task {
    progress: Progress,
    /// The reply's body, once the task has ended.
    pub result: OnceLock<Result<Vec<u8>>>,
}

impl Task {
    pub fn spawn<T: Serialize>(
        engine: &Arc<Engine>,
        work: impl FnOnce(&Arc<Engine>, &Progress) -> Result<T> + Send + 'static,
    ) -> Result<Arc<Self>> {
        let task = Arc::new(Self::default());
        let (engine, running) = (engine.clone(), task.clone());
        let run = move || {
            let result = catch_unwind(AssertUnwindSafe(|| work(&engine, &running.progress)));
            let result = result.unwrap_or_else(|_| Err(panicked()));
            running
                .result
                .get_or_init(|| result.map(|value| to_json(&value)));
            engine.changed();
        };
        match std::thread::Builder::new()
            .name("sw-task".into())
            .spawn(run)
        {
            Ok(_) => Ok(task),
            Err(error) => Err(Error::new(
                ErrorKind::Other,
                format!("cannot start a thread: {error}"),
            )),
        }
    }

    pub fn explain(&self) -> Waiting {
        let (done, total) = self.progress.get();
        Waiting::Work { done, total }
    }
}
