//! Waiting for a job to start: one deadline, an interrupt check, and word of what is awaited.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use sparsewire_protocol::{Error, ErrorKind, Result};

/// How often a waiting thread looks up.
pub const TICK: Duration = Duration::from_millis(50);

/// How long a process waits for the others, unless it is told otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// Says whether a wait is to end.
pub type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;

/// `SPARSEWIRE_ROUND_TIMEOUT`, or the default.
pub fn timeout_from_env() -> Result<Duration> {
    const NAME: &str = "SPARSEWIRE_ROUND_TIMEOUT";
    let Some(value) = std::env::var_os(NAME).filter(|value| !value.is_empty()) else {
        return Ok(DEFAULT_TIMEOUT);
    };
    let Some(seconds) = value
        .to_str()
        .and_then(|text| text.trim().parse::<f64>().ok())
    else {
        return Err(Error::invalid(format!(
            "{NAME} must be a number of seconds, not {value:?}"
        )));
    };
    match Duration::try_from_secs_f64(seconds) {
        Ok(timeout) if !timeout.is_zero() => Ok(timeout),
        _ => Err(Error::invalid(format!(
            "{NAME} must be above 0, not {seconds}"
        ))),
    }
}

/// The time that one process gives its job to start.
#[derive(Clone)]
pub struct Deadline {
    since: Instant,
    timeout: Duration,
    interrupt: Option<Interrupt>,
}

impl Deadline {
    /// It is `timeout` from now.
    pub fn new(timeout: Duration, interrupt: Option<Interrupt>) -> Self {
        Self {
            since: Instant::now(),
            timeout,
            interrupt,
        }
    }

    /// The whole time.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// What ends the wait early.
    pub fn interrupt(&self) -> Option<Interrupt> {
        self.interrupt.clone()
    }

    /// The time that remains.
    pub fn left(&self) -> Duration {
        self.timeout.saturating_sub(self.since.elapsed())
    }

    /// Fails if the wait was interrupted, or if the deadline is more than `slack` ago.
    pub fn check(&self, slack: Duration, awaited: &str) -> Result<()> {
        if self.interrupt.as_ref().is_some_and(|check| check()) {
            let message = format!("interrupted while waiting for {awaited}");
            return Err(Error::new(ErrorKind::Interrupted, message));
        }
        if self.since.elapsed().saturating_sub(slack) >= self.timeout {
            let timeout = self.timeout;
            let message = format!("the job did not start within {timeout:?}: missing {awaited}");
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        Ok(())
    }

    /// Runs `work`, which may block, on another thread, so that this one can give up on it.
    pub fn wait_for<T: Send + 'static>(
        &self,
        awaited: &str,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let failed = |cause: String| Error::new(ErrorKind::Other, cause).context(awaited);
        let (sender, receiver) = mpsc::channel();
        let thread = std::thread::Builder::new().name("sw-start".into());
        thread
            .spawn(move || _ = sender.send(work()))
            .map_err(|cause| failed(format!("cannot start a thread: {cause}")))?;
        loop {
            match receiver.recv_timeout(TICK) {
                Ok(value) => return Ok(value),
                Err(RecvTimeoutError::Timeout) => self.check(Duration::ZERO, awaited)?,
                Err(RecvTimeoutError::Disconnected) => return Err(failed("it panicked".into())),
            }
        }
    }

    /// Repeats `attempt` for as long as it says that what is `awaited` is not there yet.
    pub fn retry<T>(
        &self,
        awaited: &str,
        mut attempt: impl FnMut() -> Result<Attempt<T>>,
    ) -> Result<T> {
        const LONGEST_PAUSE: Duration = Duration::from_millis(500);
        let mut reminder = Reminder::new(self.timeout);
        let mut pause = Duration::from_millis(10);
        loop {
            let awaited = match attempt()? {
                Attempt::Ready(value) => return Ok(value),
                Attempt::NotYet(reason) => format!("{awaited} ({reason})"),
            };
            if reminder.is_due(self.since.elapsed()) {
                tracing::warn!("waiting for {awaited}");
            }
            let paused = Instant::now();
            while paused.elapsed() < pause {
                std::thread::sleep(pause.min(TICK));
                self.check(Duration::ZERO, &awaited)?;
            }
            pause = (pause * 3 / 2).min(LONGEST_PAUSE);
        }
    }
}

/// What came of one try.
pub enum Attempt<T> {
    /// It worked.
    Ready(T),
    /// It may work later. This is why it did not.
    NotYet(String),
}

/// Says when to log that a wait goes on: soon, and then less often.
#[derive(Debug)]
pub struct Reminder {
    next: Duration,
}

impl Reminder {
    /// For a wait of at most `timeout`.
    pub fn new(timeout: Duration) -> Self {
        Self {
            next: (timeout / 4).min(Duration::from_secs(5)),
        }
    }

    /// Whether to log now that `waited` has passed.
    pub fn is_due(&mut self, waited: Duration) -> bool {
        let is_due = waited >= self.next;
        if is_due {
            self.next = waited + waited.min(Duration::from_secs(60));
        }
        is_due
    }
}
