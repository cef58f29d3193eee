"""The exceptions. All derive from `Error`, and some from the built-in one that fits."""

from collections.abc import Sequence


class Error(Exception):
    """Any failure. `keys` (unsigned) and `ranks` list those concerned, where a class says so."""

    def __init__(self, message: str, keys: Sequence[int] = (), ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.keys = list(keys)
        self.ranks = list(ranks)


class InvalidArgumentError(Error, ValueError):
    """A wrong shape, setting or name. Nothing was changed."""


class ArgumentTypeError(InvalidArgumentError, TypeError):
    """An argument of the wrong type, such as float keys."""


class NotFiniteError(InvalidArgumentError):
    """A NaN, an infinity or a gradient that would overflow its optimizer, at the key in `keys`."""


class OutOfRangeError(InvalidArgumentError, IndexError):
    """The id in `keys` is outside a bounded table."""


class NotFoundError(Error, LookupError):
    """The table does not exist, or was dropped."""


class ConflictError(Error):
    """The table exists with another definition, or the rank is taken."""


class OutOfMemoryError(Error):
    """A server is at its memory limit, and refused `keys`."""


class DiskError(Error):
    """A server cannot read rows that it has moved to disk, or they are damaged."""


class LimitExceededError(Error):
    """A call or a definition is larger than the protocol allows."""


class PartlyAppliedError(Error):
    """Some servers applied a write and others did not. `keys` were not acknowledged."""


class TimedOutError(Error, TimeoutError):
    """A deadline passed. For a round or a barrier, `ranks` were missing."""


class DisconnectedError(Error, ConnectionError):
    """A server or a peer cannot be reached, has died or has shut down."""


class ServerRestartedError(DisconnectedError):
    """Another server process now answers at the address. See `Client.reconnect`."""


class OutcomeUnknownError(DisconnectedError):
    """The server gave this client up for dead: writes in flight may or may not be applied."""


class WorkerDiedError(Error):
    """The workers in `ranks` died."""


class RoundFailedError(Error):
    """A synchronous table has failed, and stays so until it is loaded or cleared."""


class DeadlockError(Error):
    """The workers in `ranks` are at a barrier, and another waits for them in a round."""


class WrongServerListError(Error):
    """The servers are already in use under another list or order."""


class RefusedError(Error, ConnectionError):
    """A refused connection (token, version, job or transport), or a write to what is read-only."""


class ProtocolError(Error):
    """A peer sent something that is not the protocol."""


class CheckpointError(Error):
    """A checkpoint cannot be written or read."""


class ForkedError(Error):
    """The handle was inherited through `fork`. Connect again in the child."""


class ClosedError(Error):
    """The handle was closed, or the peer closed it and all its messages are delivered."""


class KilledError(DisconnectedError):
    """The queue was killed, or its host is gone."""


class CallbackError(Error):
    """A stage's handler or a queue's reset callback raised. The message has its traceback."""
