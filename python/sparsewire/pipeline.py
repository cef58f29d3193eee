"""Batch queues and pipeline stages between threads and processes.

A message is a dict of NumPy arrays, PyTorch tensors or `Ragged` ones. It arrives as writable NumPy
arrays, or with `as_torch=True` as tensors.

>>> import sparsewire as sw
>>> with sw.Queue(capacity=4, listen="127.0.0.1:0") as queue:
...     with sw.Queue.connect(queue.address) as loader:  # usually in another process
...         loader.push({"x": [1.0, 2.0]})
...         loader.close()
...     [item["x"].tolist() for item in queue]
[[1.0, 2.0]]

Time-outs are in seconds, and `math.inf` is for ever. Everywhere here `transport`, `token` and
`insecure` are as for `sparsewire.Server`. A constructor's `timeout` bounds what needs only an
answer; its `wait_timeout` is the default of the calls that wait for another party's work.
"""

import importlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import _lifetime
from ._native import PipelineConfig, QueueHandle, StageClientHandle, StageHandle
from ._tensors import Ragged, bfloat16, to_torch
from .errors import ArgumentTypeError, ClosedError, InvalidArgumentError

__all__ = [
    "Handler",
    "Message",
    "MicroBatch",
    "Queue",
    "Ragged",
    "Stage",
    "StageClient",
    "bfloat16",
]

Message = dict[str, Any]
Handler = Callable[[Message], Mapping[str, Any] | None]

_WAIT_TIMEOUT_S = 1800.0

# Held while a copy of a queue connects, so that its threads end up sharing one connection.
_connecting = threading.RLock()


def _renew_lock() -> None:
    global _connecting
    _connecting = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


@dataclass(frozen=True)
class _Settings:
    transport: str | Sequence[str] | None
    token: str | None
    timeout: float | None
    wait_timeout: float
    as_torch: bool
    insecure: bool = False

    def config(self) -> PipelineConfig:
        if self.as_torch:
            # Now, and not after a pop has taken an item.
            importlib.import_module("torch")
        return PipelineConfig(self.transport, self.token, self.timeout, self.insecure)

    def wait(self, timeout: float | None) -> float:
        return self.wait_timeout if timeout is None else timeout

    def present(self, message: Message) -> Message:
        return to_torch(message) if self.as_torch else message


class _Lease:
    """Keeps a connection open for as long as any `Queue` refers to this."""

    def __init__(self, handle: QueueHandle) -> None:
        handle.leave_with(self)


def _check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise ArgumentTypeError(f"{name} must be callable, not {type(value).__name__}")


class Queue:
    """A bounded first-in, first-out queue of messages, for many producers and consumers.

    This process hosts it. With `listen`, which is `host:port` or `unix:PATH`, others can `connect`,
    and a copy that reaches another process by `fork` or `pickle` connects by itself. With `replay`
    every pop returns the first item. With `multi_consumer` items are dealt in strict rotation to
    one queue for each `consumer`. Iterating pops until the end. Leaving a `with` block disconnects.
    """

    def __init__(
        self,
        capacity: int,
        listen: str | None = None,
        *,
        replay: bool = False,
        multi_consumer: bool = False,
        as_torch: bool = False,
        transport: str | Sequence[str] | None = None,
        token: str | None = None,
        insecure: bool = False,
        timeout: float | None = None,
        wait_timeout: float = _WAIT_TIMEOUT_S,
    ) -> None:
        self._settings = _Settings(transport, token, timeout, wait_timeout, as_torch, insecure)
        self._consumer: int | None = None
        config = self._settings.config()
        self._adopt(QueueHandle.host(capacity, listen, replay, multi_consumer, config))

    @classmethod
    def connect(
        cls,
        address: str,
        *,
        as_torch: bool = False,
        transport: str | Sequence[str] | None = None,
        token: str | None = None,
        timeout: float | None = None,
        wait_timeout: float = _WAIT_TIMEOUT_S,
    ) -> "Queue":
        """Connects to the queue that another process hosts."""
        queue = cls.__new__(cls)
        queue._settings = _Settings(transport, token, timeout, wait_timeout, as_torch)
        queue._consumer = None
        queue._adopt(QueueHandle.connect(address, queue._settings.config()))
        return queue

    def _adopt(self, handle: QueueHandle) -> QueueHandle:
        self._lease: _Lease | None = _Lease(handle)
        self._address = handle.address
        if self._consumer is not None:
            handle = handle.consumer(self._consumer)
        self._current: QueueHandle | None = handle
        return handle

    def _handle(self) -> QueueHandle:
        handle = self._current
        if handle is not None and not (handle.is_inherited and self._address):
            return handle
        with _connecting:
            if self._current is not handle and self._current is not None:
                return self._current
            return self._adopt(QueueHandle.connect(self.address, self._settings.config()))

    @property
    def address(self) -> str:
        """The address that other processes connect to."""
        if self._address is None:
            raise InvalidArgumentError("this queue serves one process: give it listen= for more")
        return self._address

    @property
    def transport(self) -> str | None:
        """The transport to the host, unless that is this process."""
        return self._handle().transport

    @property
    def size(self) -> int:
        """How many items it holds."""
        return self._handle().status()[0]

    @property
    def capacity(self) -> int:
        """How many items it may hold."""
        return self._handle().status()[1]

    @property
    def epoch(self) -> int:
        """How often it has been reopened or reset."""
        return self._handle().status()[2]

    @property
    def closed(self) -> bool:
        """Whether it refuses pushes."""
        return self._handle().status()[3]

    @property
    def killed(self) -> bool:
        """Whether it was killed, or has lost its host."""
        return self._handle().status()[4]

    def push(self, item: Mapping[str, Any], timeout: float | None = None) -> None:
        """Adds a copy of `item`, waiting while the queue is full.

        After `TimedOutError` or `ClosedError` the item is not in the queue. Rather than wait for a
        consumer that has died, it raises `DisconnectedError`.
        """
        self._handle().push(item, self._settings.wait(timeout))

    def pop(self, timeout: float | None = None) -> Message:
        """Takes the next item, waiting while there is none. A pop that raises takes nothing.

        At the end it raises `ClosedError`. A producer's death raises `DisconnectedError` once,
        after the items that were pushed before it.
        """
        item = self._handle().pop(self._settings.wait(timeout))
        if item is None:
            raise ClosedError("the queue is closed and empty")
        return self._settings.present(item)

    def __iter__(self) -> Iterator[Message]:
        return self

    def __next__(self) -> Message:
        item = self._handle().pop(self._settings.wait_timeout)
        if item is None:
            raise StopIteration
        return self._settings.present(item)

    def close(self) -> None:
        """Closes it for everyone: pushes are refused, and pops drain what is left."""
        self._handle().close()

    def reopen(self) -> None:
        """Discards the contents, refuses the pushes that are waiting, and starts a new epoch."""
        self._handle().reopen()

    def kill(self) -> None:
        """Ends it for good: every push and pop, waiting or to come, raises `KilledError`."""
        self._handle().kill()

    def wait_until_drained(self, timeout: float | None = None) -> None:
        """Waits until consumers have every item. A host that produces does this before it exits."""
        self._handle().wait_until_drained(self._settings.wait(timeout))

    def set_consumers(self, count: int) -> None:
        """Sets the count of a `multi_consumer` queue, for good. Pushes and pops wait for that."""
        self._handle().set_consumers(count)

    def wait_for_consumers(self, timeout: float | None = None) -> int:
        """Waits until the count of consumers is set, and returns it."""
        return self._handle().wait_for_consumers(self._settings.wait(timeout))

    def consumer(self, index: int) -> "Queue":
        """The queue of the items that are dealt to one consumer, numbered from 0."""
        handle = self._handle().consumer(index)
        queue = object.__new__(type(self))
        vars(queue).update(vars(self), _consumer=index, _current=handle)
        return queue

    def on_reset(self, callback: Callable[[], object]) -> None:
        """Has every `reset`, from any process, run `callback` on a thread of this one."""
        _check_callable("callback", callback)
        self._handle().on_reset(callback)

    def reset(self, timeout: float | None = None) -> None:
        """Runs every consumer's callback, then reopens the queue and restarts the rotation.

        If a callback raises, this raises `CallbackError` and the queue stays as it is.
        """
        self._handle().reset(self._settings.wait(timeout))

    def disconnect(self) -> None:
        """Leaves the queue to the others. In the host's process, that ends it."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "Queue":
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        if self._current is not None:
            self._current.leave(_lifetime.is_clean(exception))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_address": self.address, "_current": None, "_lease": None}

    def __repr__(self) -> str:
        return f"Queue({self._address!r})"


class MicroBatch(NamedTuple):
    """What a `StageClient` sent."""

    name: str
    mini_batch: int
    micro_batch: int
    tensors: Message


class Stage:
    """Serves named messages: runs a handler for each call, and queues one-way sends by mini-batch.

    It ends when `fan_in` distinct clients have said stop. Each mini-batch's queue holds `capacity`
    messages, and `max_mini_batches` of them may have messages at once. It is a context manager.

    >>> import sparsewire as sw
    >>> with sw.Stage() as stage:
    ...     stage.register("sum", lambda inputs: {"sum": inputs["x"].sum()})
    ...     stage.ready()
    ...     with sw.StageClient(stage.address) as client:  # usually in another process
    ...         client.send_and_recv("sum", {"x": [1.0, 2.0]}, ["sum"])
    {'sum': array(3.)}
    """

    def __init__(
        self,
        listen: str = "127.0.0.1:0",
        *,
        fan_in: int = 1,
        capacity: int = 64,
        max_mini_batches: int = 256,
        max_handlers: int = 256,
        as_torch: bool = False,
        transport: str | Sequence[str] | None = None,
        token: str | None = None,
        insecure: bool = False,
        wait_timeout: float = _WAIT_TIMEOUT_S,
    ) -> None:
        self._settings = _Settings(transport, token, None, wait_timeout, as_torch, insecure)
        limits = fan_in, capacity, max_mini_batches, max_handlers
        self._handle = handle = StageHandle(listen, *limits, self._settings.config())
        _lifetime.watch(self, lambda _: handle.shut_down())

    @property
    def address(self) -> str:
        """The address that clients connect to."""
        return self._handle.address

    def register(self, name: str, handler: Handler) -> None:
        """Sets the handler of calls to `name`. It takes a message, and returns one or `None`.

        Calls run side by side, each on a thread. An exception reaches the caller as
        `CallbackError`, and the stage goes on.
        """
        _check_callable("handler", handler)
        present = self._settings.present

        def run(inputs: Message) -> Mapping[str, Any]:
            results = handler(present(inputs))
            return {} if results is None else results

        self._handle.register(name, run)

    def ready(self) -> None:
        """Lets clients in. The first `pop` or `wait` does so too."""
        self._handle.ready()

    def pop(self, mini_batch: int, timeout: float | None = None) -> MicroBatch:
        """Takes the oldest message of a mini-batch, waiting while it has none.

        Once it has none and the stage has ended, this raises `ClosedError`. Rather than wait after
        a client's death, it raises `DisconnectedError`, once.
        """
        popped = self._handle.pop(mini_batch, self._settings.wait(timeout))
        if popped is None:
            raise ClosedError(f"the stage has ended, and mini-batch {mini_batch} is empty")
        name, micro_batch, tensors = popped
        return MicroBatch(name, mini_batch, micro_batch, self._settings.present(tensors))

    def wait(self, timeout: float | None = None) -> None:
        """Waits until the stage has ended. Each client's death raises `DisconnectedError` once."""
        self._handle.wait(self._settings.wait(timeout))

    def stop(self) -> None:
        """Ends the stage: calls and sends are refused, and pops drain what is left."""
        self._handle.stop()

    def close(self) -> None:
        """Ends the stage and stops listening, without waiting for handlers."""
        self._handle.shut_down()

    def __enter__(self) -> "Stage":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Stage({self.address!r})"


class StageClient:
    """One client of a `Stage`. Threads may share it. It is a context manager.

    Connecting waits for the stage to listen and to be ready, for `connect_timeout`, which is by
    default the same as `timeout`.
    """

    def __init__(
        self,
        address: str,
        *,
        as_torch: bool = False,
        transport: str | Sequence[str] | None = None,
        token: str | None = None,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        wait_timeout: float = _WAIT_TIMEOUT_S,
    ) -> None:
        self._settings = _Settings(transport, token, timeout, wait_timeout, as_torch)
        config = self._settings.config()
        self._timeout = config.timeout
        self._address = address
        patience = self._timeout if connect_timeout is None else connect_timeout
        self._handle = StageClientHandle(address, config, patience)
        self._handle.leave_with(self)

    @property
    def transport(self) -> str:
        """The transport that was chosen."""
        return self._handle.transport

    def send_and_recv(
        self,
        name: str,
        tensors: Mapping[str, Any],
        wanted: Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> Message:
        """Runs the handler called `name`, and returns its `wanted` results, by default all."""
        wanted = [wanted] if isinstance(wanted, str) else wanted
        timeout = self._timeout if timeout is None else timeout
        return self._settings.present(self._handle.send_and_recv(name, tensors, wanted, timeout))

    def send(
        self,
        name: str,
        tensors: Mapping[str, Any],
        mini_batch: int,
        micro_batch: int,
        timeout: float | None = None,
    ) -> None:
        """Adds a message to the queue of `mini_batch`, waiting while that is full."""
        self._handle.send(name, tensors, mini_batch, micro_batch, self._settings.wait(timeout))

    def stop(self) -> None:
        """Says that this client has finished."""
        self._handle.stop()

    def close(self) -> None:
        """Disconnects. That is neither a `stop` nor a death."""
        self._handle.leave(True)

    def __enter__(self) -> "StageClient":
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        self._handle.leave(_lifetime.is_clean(exception))

    def __repr__(self) -> str:
        return f"StageClient({self._address!r})"
