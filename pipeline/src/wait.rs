//! Deadlines, and a way for the embedding program to end a wait early.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A time-out that never passes. A close, a kill or a death still ends the wait.
pub const FOREVER: Duration = Duration::MAX;

/// The longest sleep between two checks for an interruption.
pub(crate) const SLICE: Duration = Duration::from_millis(40);

/// A wait at least this long checks once more before it takes an item, since an interruption that
/// came in the meantime would make the caller lose it.
const RECHECK: Duration = Duration::from_millis(1);

type Check = fn() -> bool;

thread_local! {
    static CHECK: Cell<Option<Check>> = const { Cell::new(None) };
}

/// Runs `work`. Whenever it waits in this crate, `is_interrupted` is called every 40 ms, on this
/// thread and with no lock held. If that returns true the call fails with
/// [`Interrupted`](crate::ErrorKind::Interrupted), unless it has already taken effect. An
/// interrupted pop leaves its item in the queue.
///
/// ```
/// use sparsewire_pipeline::{ErrorKind, FOREVER, Queue, interruptible};
///
/// let queue = Queue::builder(1).build()?;
/// let error = interruptible(|| true, || queue.pop(FOREVER)).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Interrupted);
/// # Ok::<(), sparsewire_pipeline::Error>(())
/// ```
pub fn interruptible<T>(is_interrupted: fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Check>);

    impl Drop for Restore {
        fn drop(&mut self) {
            CHECK.set(self.0);
        }
    }

    let _restore = Restore(CHECK.replace(Some(is_interrupted)));
    work()
}

/// One call's deadline.
pub(crate) struct Wait {
    pub start: Instant,
    timeout: Duration,
    check: Option<Check>,
    checked_at: Instant,
}

impl Wait {
    pub fn new(timeout: Duration) -> Self {
        let start = Instant::now();
        Self {
            start,
            timeout,
            check: CHECK.get(),
            checked_at: start,
        }
    }

    pub fn left(&self, now: Instant) -> Duration {
        self.timeout.saturating_sub(now - self.start)
    }

    /// How long the caller may sleep now.
    pub fn slice(&self, now: Instant) -> Duration {
        let longest = match self.check {
            Some(_) => SLICE.saturating_sub(now - self.checked_at),
            None => Duration::from_secs(10),
        };
        self.left(now).min(longest)
    }

    pub fn is_check_due(&self, now: Instant, has_item: bool) -> bool {
        self.check.is_some() && now - self.checked_at >= if has_item { RECHECK } else { SLICE }
    }

    /// Runs the check, which may call back into this crate.
    pub fn check(&mut self) -> bool {
        let is_interrupted = self.check.is_some_and(|check| check());
        self.checked_at = Instant::now();
        is_interrupted
    }

    /// Runs the check if it is due.
    pub fn is_interrupted(&mut self, has_item: bool) -> bool {
        self.check.is_some() && self.is_check_due(Instant::now(), has_item) && self.check()
    }
}
