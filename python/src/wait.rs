//! Waiting without the GIL, in ways that Ctrl-C can end.
//!
//! The client calls [`is_interrupted`] by itself. Other waits are cut into slices by [`in_slices`],
//! or, where they cannot be cut, moved to a thread by [`on_thread`].

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::error::{Failure, Result};

/// The longest that a wait goes without looking for signals.
pub const SLICE: Duration = Duration::from_millis(50);

thread_local! {
    /// What a signal handler or a callback raised during this thread's wait.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    /// Set by [`within`].
    static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
    /// On a thread of [`on_thread`]: whether its caller has gone.
    static ABANDONED: RefCell<Option<Arc<AtomicBool>>> = const { RefCell::new(None) };
}

/// Runs Python's signal handlers. Call it without the GIL, holding no lock that they could need.
fn check_signals() -> PyResult<()> {
    // Only the main thread has handlers, so no other need take the GIL.
    if rustix::thread::gettid() != rustix::process::getpid() {
        return Ok(());
    }
    Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()))
}

/// The client's interrupt check.
pub fn is_interrupted() -> bool {
    RAISED.with_borrow(Option::is_some)
        || DEADLINE.get().is_some_and(|end| Instant::now() >= end)
        || ABANDONED.with_borrow(|flag| flag.as_ref().is_some_and(|flag| flag.load(Relaxed)))
        || check_signals()
            .map_err(|raised| RAISED.set(Some(raised)))
            .is_err()
}

/// The exception for which [`is_interrupted`] last said yes on this thread.
pub fn take_interruption() -> Option<PyErr> {
    RAISED.take()
}

/// Runs Python code for a call that has released the GIL, on that call's thread. If the code
/// raises, the call's waits are interrupted, and its error turns into that exception.
pub fn call_back(code: impl FnOnce(Python<'_>) -> Result<()>) -> sparsewire::Result<()> {
    let run = |py: Python<'_>| code(py).map_err(|failure| RAISED.set(Some(failure.into())));
    let failed = || sparsewire::Error::new(sparsewire::ErrorKind::Other, "a callback failed");
    Python::try_attach(run)
        .and_then(Result::ok)
        .ok_or_else(failed)
}

/// Interrupts the client's waits in `work` once `limit` has passed.
pub fn within<T>(limit: Duration, work: impl FnOnce() -> T) -> T {
    let outer = DEADLINE.replace(Some(Instant::now() + limit));
    let result = work();
    DEADLINE.set(outer);
    result
}

/// Releases the GIL and repeats `attempt` until it gives a value. Each attempt is told how long it
/// may wait, and there is at least one. Returns `None` when `timeout` has passed.
pub fn in_slices<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    mut attempt: impl FnMut(Duration) -> Result<Option<T>> + Send,
) -> Result<Option<T>> {
    py.detach(|| {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut left = timeout.unwrap_or(SLICE);
        loop {
            if let Some(value) = attempt(left.min(SLICE))? {
                return Ok(Some(value));
            }
            check_signals()?;
            if let Some(deadline) = deadline {
                left = deadline.saturating_duration_since(Instant::now());
                if left.is_zero() {
                    return Ok(None);
                }
            }
        }
    })
}

/// Runs `work`, which has a deadline of its own, on another thread. If a signal ends the wait, the
/// result goes to `discard` instead.
pub fn on_thread<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
    discard: impl FnOnce(T) + Send + 'static,
) -> Result<T> {
    // With no buffer, a result is either received or comes back to the sender.
    let (sender, receiver) = mpsc::sync_channel(0);
    let abandoned = Arc::new(AtomicBool::new(false));
    let theirs = abandoned.clone();
    let thread = std::thread::Builder::new().name("sw-wait".into());
    let spawned = thread.spawn(move || {
        ABANDONED.set(Some(theirs));
        if let Err(mpsc::SendError(result)) = sender.send(work()) {
            discard(result);
        }
    });
    spawned.map_err(|error| Failure::new("Error", format!("cannot start a thread: {error}")))?;
    let result = py.detach(move || {
        loop {
            match receiver.recv_timeout(SLICE) {
                Ok(result) => return Ok(result),
                Err(mpsc::RecvTimeoutError::Timeout) => check_signals()?,
                Err(_) => return Err(Failure::new("Error", "a waiting thread panicked")),
            }
        }
    });
    abandoned.store(true, Relaxed);
    result
}

/// A time-out from Python. Infinity means [`Duration::MAX`].
pub fn seconds(name: &str, value: f64) -> Result<Duration> {
    if value.is_nan() || value < 0.0 {
        let message = format!("{name} must be a number of seconds from 0, not {value}");
        return Err(Failure::invalid(message));
    }
    Ok(Duration::try_from_secs_f64(value).unwrap_or(Duration::MAX))
}
