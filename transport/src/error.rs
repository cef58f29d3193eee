//! The transport's one error type.

use std::{fmt, io, sync::Arc};

/// The result of a transport call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in the terms in which a caller decides what to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The peer closed the channel, and everything it sent has been delivered.
    Closed,
    /// The connection ended without a goodbye.
    PeerDied,
    /// A deadline passed.
    TimedOut,
    /// Nothing listens at the address, or there is no route to it.
    Unreachable,
    /// The handshake was refused: token, user, version, limits, or no transport in common.
    Refused,
    /// The peer sent something that the protocol does not allow.
    Protocol,
    /// A message is larger than [`Config::max_message_bytes`](crate::Config::max_message_bytes).
    TooLarge,
    /// The handle was made before `fork` and belongs to the parent process.
    Forked,
    /// A setting or an argument is wrong.
    Config,
    /// The channel's transport lacks the ability that was asked for.
    Unsupported,
    /// A [`RegisteredBuffer`](crate::RegisteredBuffer) is being sent, or is granted to a peer.
    Busy,
    /// The operating system or a device reported a failure.
    Io,
}

/// A failure, with a message that says what failed and with whom.
///
/// ```
/// use sparsewire_transport::{Config, ErrorKind, connect};
///
/// let error = connect("unix:/no/such/socket", &Config::default()).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Unreachable);
/// assert!(error.to_string().contains("/no/such/socket"));
/// ```
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Inner>);

// Behind one pointer, so that a `Result` on the hot path fits in registers.
struct Inner {
    kind: ErrorKind,
    message: String,
    is_overload: bool,
    is_vacant: bool,
}

impl Error {
    /// Makes an error. A link need not name the peer: its channel adds that.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Inner {
            kind,
            message: message.into(),
            is_overload: false,
            is_vacant: false,
        }))
    }

    /// The refusal of a listener that has no room for another handshake.
    pub(crate) fn overload() -> Self {
        Self(Arc::new(Inner {
            kind: ErrorKind::Refused,
            message: "the server has too many pending handshakes".into(),
            is_overload: true,
            is_vacant: false,
        }))
    }

    /// A host's answer that nothing listens at an address.
    pub(crate) fn vacancy(message: String) -> Self {
        Self(Arc::new(Inner {
            kind: ErrorKind::Unreachable,
            message,
            is_overload: false,
            is_vacant: true,
        }))
    }

    /// Wraps an operating-system error that arose while doing `action`, such as "cannot read".
    #[cold]
    pub fn io(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        use io::ErrorKind as Os;
        let cause = cause.into();
        let kind = match cause.kind() {
            Os::BrokenPipe | Os::ConnectionReset | Os::ConnectionAborted | Os::UnexpectedEof => {
                ErrorKind::PeerDied
            }
            Os::ConnectionRefused | Os::HostUnreachable | Os::NetworkUnreachable => {
                ErrorKind::Unreachable
            }
            Os::TimedOut => ErrorKind::TimedOut,
            _ => ErrorKind::Io,
        };
        Self(Arc::new(Inner {
            kind,
            message: format!("{action}: {cause}"),
            is_overload: false,
            is_vacant: false,
        }))
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether this is a [refusal](ErrorKind::Refused) that may pass: the listener had too many
    /// pending handshakes for as long as [`connect`](crate::connect) kept trying.
    pub fn is_overload(&self) -> bool {
        self.0.is_overload
    }

    /// Whether the address is [unreachable](ErrorKind::Unreachable) because its host has answered that
    /// nothing listens there.
    pub fn is_vacant(&self) -> bool {
        self.0.is_vacant
    }

    /// The same failure, with `context` in front of its message.
    #[cold]
    pub fn context(&self, context: impl fmt::Display) -> Self {
        Self(Arc::new(Inner {
            message: format!("{context}: {self}"),
            ..*self.0
        }))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}
