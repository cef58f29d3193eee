//! The crate's one error type.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use sparsewire_transport as transport;

/// The result of a pipeline call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a handler or a reset callback may fail with. Its text reaches the caller.
pub type CallbackError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, in the terms in which a caller decides what to do next.
// The numbers travel between processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A tensor, an argument or a setting is wrong.
    Invalid = 1,
    /// A deadline passed. Nothing was pushed, popped or queued, but a handler may still be running.
    TimedOut = 2,
    /// The queue is closed, or the stage has ended.
    Closed = 3,
    /// The queue was killed, or its host is gone.
    Killed = 4,
    /// A producer, a consumer, a stage or a stage's client died.
    PeerDied = 5,
    /// A handler or a reset callback failed or panicked.
    Callback = 6,
    /// A stage has no handler of that name, or a message no tensor.
    NotFound = 7,
    /// The check given to [`interruptible`](crate::interruptible) ended the wait.
    Interrupted = 8,
    /// The host got the request and then fell silent. It may yet carry it out.
    OutcomeUnknown = 9,
    /// A message is over [`Config::max_message_bytes`](crate::Config::max_message_bytes).
    TooLarge = 10,
    /// Nothing listens at the address.
    Unreachable = 11,
    /// The connection was refused: token, version, or not the kind of host that was asked for.
    Refused = 12,
    /// The peer sent something that the protocol does not allow.
    Protocol = 13,
    /// The handle was made before `fork` and belongs to the parent process.
    Forked = 14,
    /// The operating system or a device reported a failure.
    Io = 15,
}

impl ErrorKind {
    /// The kind that a peer means by `code`.
    pub(crate) fn from_code(code: u64) -> Self {
        use ErrorKind::*;
        let sent = [
            Invalid, TimedOut, Closed, Killed, PeerDied, Callback, NotFound, TooLarge, Refused, Io,
        ];
        sent.into_iter()
            .find(|&kind| kind as u64 == code)
            .unwrap_or(Protocol)
    }
}

/// A failure, with a message that says what failed and with whom.
///
/// ```
/// use sparsewire_pipeline::{ErrorKind, Tensor};
///
/// let error = Tensor::from_slice("x", &[2, 2], &[1.0f32]).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Invalid);
/// assert!(error.to_string().contains("needs 16 bytes"));
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn protocol(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Protocol, message)
    }

    pub(crate) fn interrupted() -> Self {
        Self::new(ErrorKind::Interrupted, "the wait was interrupted")
    }

    pub(crate) fn context(&self, context: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("{context}: {self}"))
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl From<transport::Error> for Error {
    fn from(error: transport::Error) -> Self {
        use transport::ErrorKind as Theirs;
        let kind = match error.kind() {
            Theirs::Closed | Theirs::PeerDied => ErrorKind::PeerDied,
            Theirs::TimedOut => ErrorKind::TimedOut,
            Theirs::Unreachable => ErrorKind::Unreachable,
            Theirs::Refused => ErrorKind::Refused,
            Theirs::Protocol => ErrorKind::Protocol,
            Theirs::TooLarge => ErrorKind::TooLarge,
            Theirs::Forked => ErrorKind::Forked,
            Theirs::Config => ErrorKind::Invalid,
            _ => ErrorKind::Io,
        };
        Self::new(kind, error.to_string())
    }
}

/// Runs a user's code, called `what`, and makes an error of its failure or its panic.
pub(crate) fn guard<T>(
    what: fmt::Arguments<'_>,
    work: impl FnOnce() -> Result<T, CallbackError>,
) -> Result<T> {
    let work = || work().map_err(|error| error.to_string());
    let message = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => format!("{what} failed: {error}"),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
            format!("{what} panicked: {}", text.unwrap_or("no message"))
        }
    };
    Err(Error::new(ErrorKind::Callback, message))
}
