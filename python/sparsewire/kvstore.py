"""A key-value store in the manner of MXNet's, as a thin layer over the client."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._native import Client, Future
from .errors import InvalidArgumentError
from .optim import Optimizer

Key = int | str
Keys = Key | Sequence[Key]
Values = NDArray[np.float32]


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range)


def _pair(key: Any, value: Any, name: str) -> list[tuple[Key, Any]]:
    if not _is_list(key):
        return [(key, value)]
    if value is None:
        return [(each, None) for each in key]
    if not _is_list(value) or len(value) != len(key):
        raise InvalidArgumentError(f"expected {name} to be a list of {len(key)}, one for each key")
    return list(zip(key, value, strict=True))


class KVStore:
    """Tensors by integer or string key. Wherever it takes a key, it takes a list of them too.

    `type` is "local" (in this process), "dist_sync" (the servers sum one push from each worker and
    then take a step) or "dist_async". The last two use `client`, or else join the job.

    >>> store = KVStore("local")
    >>> store.init("weight", [1.0, 2.0])
    >>> store.set_optimizer("opt_type=sgd\\nlr=0.5f")
    >>> store.push_pull("weight", [2.0, 2.0]).tolist()
    [0.0, 1.0]
    """

    def __init__(self, type: str = "local", client: Client | None = None) -> None:
        if type == "local" and client is not None:
            raise InvalidArgumentError("a local store has no client")
        clients = [] if client is None else [client]

        def connect() -> Client:
            clients[:] = clients or [_native.connect()]
            return clients[0]

        self._store = _native.Store(type, connect)
        self.type = type
        #: The connection, or None for a local store.
        self.client = clients[0] if clients else None

    @property
    def rank(self) -> int:
        """This worker's rank; 0 outside a job."""
        return (self.client and self.client.rank) or 0

    @property
    def num_workers(self) -> int:
        """The number of workers; 1 outside a job."""
        return (self.client and self.client.num_workers) or 1

    @property
    def role(self) -> str:
        """See `sparsewire.role`."""
        return _native.role()

    def shape(self, key: Key) -> tuple[int, ...]:
        """The shape that a key was initialized with."""
        return tuple(self._store.shape(key))

    def init(self, key: Keys, value: Any, *, row_sparse: bool = False) -> None:
        """Creates keys. Every worker calls this; rank 0's value is taken, and a barrier follows.

        Of a `row_sparse` key, `row_sparse_pull` and `push_rows` transfer only the rows they name.
        """
        self._store.init(_pair(key, value, "value"), row_sparse)

    def push(self, key: Keys, value: Any, priority: int = 0) -> None:
        """Pushes gradients. A list of arrays for one key, such as one a device, is summed.

        It returns once they are copied; a later failure is raised by the next pull, barrier or
        flush. A higher `priority` overtakes the queued pieces of other keys.
        """
        pairs = []
        for each, given in _pair(key, value, "value"):
            shape = self.shape(each)
            is_many = (
                _is_list(given)
                and given
                and all(getattr(it, "shape", None) == shape for it in given)
            )
            pairs += [(each, part) for part in (given if is_many else [given])]
        self._store.push(pairs, priority)

    def pull(self, key: Keys, out: Any = None, priority: int = 0) -> Any:
        """Returns a key's value, or a list of values. It includes this worker's earlier pushes.

        `out` is an array or CPU tensor to fill, or a list of them for each key.
        """
        pairs = _pair(key, out, "out")
        targets = [
            (each, it) for each, given in pairs for it in (given if _is_list(given) else [given])
        ]
        values = iter(self._store.pull(targets, priority))
        results = [
            [next(values) for _ in given] if _is_list(given) else next(values) for _, given in pairs
        ]
        return results if _is_list(key) else results[0]

    def pull_async(self, key: Key, priority: int = 0) -> Future[Values]:
        """Starts a pull of one key, and returns its future."""
        return self._store.pull_async(key, priority)

    def push_pull(self, key: Keys, value: Any, out: Any = None, priority: int = 0) -> Any:
        """Pushes and then pulls, in one round trip."""
        self.push(key, value, priority)
        return self.pull(key, out, priority)

    def push_rows(self, key: Key, row_ids: ArrayLike, grads: ArrayLike, priority: int = 0) -> None:
        """Pushes gradients for some rows. A row is one index of the first axis."""
        self._store.push_rows(key, row_ids, grads, priority)

    def row_sparse_pull(
        self, key: Key, row_ids: ArrayLike, out: Any = None, priority: int = 0
    ) -> Any:
        """Returns `value[row_ids]`, in `out` if that is given."""
        return self._store.pull_rows(key, row_ids, out, priority)

    def set_optimizer(self, optimizer: Optimizer | str) -> None:
        """Sets the optimizer of all keys, present and future. For a string, see `from_mxnet`."""
        if isinstance(optimizer, str):
            optimizer = Optimizer.from_mxnet(optimizer)
        self._store.set_optimizer(optimizer)

    def set_updater(self, updater: Callable[[Key, Values, Values], object]) -> None:
        """Has a local store call `updater(key, grad, value)` for each push, to change `value` in
        place. If it raises, so does the push, and the value stays as it was."""
        # The collector cannot see a cycle that passes through the native store.
        store = weakref.proxy(self)

        def update(key: Key, grad: Values, value: Values) -> Values:
            shape = store.shape(key)
            updater(key, grad.reshape(shape), value.reshape(shape))
            return value

        self._store.set_updater(update)

    def barrier(self) -> None:
        """Waits for every worker."""
        self._store.barrier()

    def flush(self) -> None:
        """Waits until this worker's pushes are applied."""
        self._store.flush()

    def send_command(self, head: int, body: str = "") -> list[str]:
        """Runs every server's `command_handler`, and returns what each gave."""
        return self._store.send_command(head, body)

    def close(self) -> None:
        """Closes the client, if there is one."""
        if self.client is not None:
            self.client.close()

    def __repr__(self) -> str:
        return f"KVStore({self.type!r}, rank {self.rank} of {self.num_workers})"
