//! Turns Rust errors into the exceptions of `sparsewire.errors`.

use pyo3::prelude::*;
use sparsewire::ErrorKind;
use sparsewire_transport as transport;

use crate::wait;

/// The result of a bound call. `?` takes Python's, the client's and the transport's errors.
pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// An exception to be. It can be made without the GIL.
pub enum Failure {
    Python(PyErr),
    Ours(Box<Details>),
}

pub struct Details {
    class: &'static str,
    message: String,
    keys: Vec<u64>,
    ranks: Vec<u32>,
}

impl Failure {
    /// An exception of the class in `sparsewire.errors` that has this name.
    #[cold]
    pub fn new(class: &'static str, message: impl Into<String>) -> Self {
        Self::Ours(Box::new(Details {
            class,
            message: message.into(),
            keys: Vec::new(),
            ranks: Vec::new(),
        }))
    }

    /// A wrong value or shape.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new("InvalidArgumentError", message)
    }

    /// An argument of the wrong type.
    pub fn wrong_type(name: &str, expected: &str, got: &Bound<'_, PyAny>) -> Self {
        let got = got.get_type().name().map(|name| name.to_string());
        let got = got.unwrap_or_default();
        Self::new(
            "ArgumentTypeError",
            format!("{name} must be {expected}, not {got}"),
        )
    }

    /// Its text, which needs no interpreter.
    pub fn message(self) -> String {
        match self {
            Self::Python(_) => "a signal's handler raised an exception".into(),
            Self::Ours(details) => details.message,
        }
    }

    /// The use of `what` after `close()`.
    pub fn closed(what: &str) -> Self {
        Self::new("ClosedError", format!("the {what} is closed"))
    }
}

/// Fails if `what` was made before this process was forked. Call it before taking any lock: a
/// thread that the child lacks may hold it.
pub fn check_origin(origin: transport::fork::Origin, what: &str) -> Result<()> {
    if origin.is_inherited() {
        let message =
            format!("this {what} belongs to the parent process; make a new one after fork");
        return Err(Failure::new("ForkedError", message));
    }
    Ok(())
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<sparsewire::Error> for Failure {
    #[cold]
    fn from(error: sparsewire::Error) -> Self {
        // Whatever the client made of an interrupted wait, the signal handler's exception wins.
        if let Some(raised) = wait::take_interruption() {
            return Self::Python(raised);
        }
        let class = match error.kind() {
            ErrorKind::InvalidArgument => "InvalidArgumentError",
            ErrorKind::NotFinite => "NotFiniteError",
            ErrorKind::OutOfRange => "OutOfRangeError",
            ErrorKind::NotFound => "NotFoundError",
            ErrorKind::Conflict => "ConflictError",
            ErrorKind::OutOfMemory => "OutOfMemoryError",
            ErrorKind::Disk => "DiskError",
            ErrorKind::LimitExceeded => "LimitExceededError",
            ErrorKind::PartlyApplied => "PartlyAppliedError",
            ErrorKind::TimedOut => "TimedOutError",
            ErrorKind::Disconnected => "DisconnectedError",
            ErrorKind::ServerRestarted => "ServerRestartedError",
            ErrorKind::OutcomeUnknown => "OutcomeUnknownError",
            ErrorKind::WorkerDied => "WorkerDiedError",
            ErrorKind::RoundFailed => "RoundFailedError",
            ErrorKind::Deadlock => "DeadlockError",
            ErrorKind::WrongServerList => "WrongServerListError",
            ErrorKind::Refused => "RefusedError",
            ErrorKind::Protocol => "ProtocolError",
            ErrorKind::Checkpoint => "CheckpointError",
            ErrorKind::Forked => "ForkedError",
            ErrorKind::Closed => "ClosedError",
            _ => "Error",
        };
        Self::Ours(Box::new(Details {
            class,
            message: error.to_string(),
            keys: error.keys().to_vec(),
            ranks: error.ranks().to_vec(),
        }))
    }
}

impl From<transport::Error> for Failure {
    #[cold]
    fn from(error: transport::Error) -> Self {
        match error.kind() {
            // The client's error type does not tell a peer's goodbye from its death.
            transport::ErrorKind::Closed => Self::new("ClosedError", error.to_string()),
            _ => sparsewire::Error::from(error).into(),
        }
    }
}

impl From<Failure> for PyErr {
    #[cold]
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Python(error) => error,
            Failure::Ours(details) => Python::attach(|py| {
                let build = || {
                    let class = py.import("sparsewire.errors")?.getattr(details.class)?;
                    class.call1((details.message, details.keys, details.ranks))
                };
                build().map_or_else(|error| error, PyErr::from_value)
            }),
        }
    }
}
