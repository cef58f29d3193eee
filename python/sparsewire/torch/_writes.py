"""Writes to a table that every worker of a job may make, or rank 0 alone.

As under DistributedDataParallel, rank 0's values count: it writes, and the others wait for that.
So no step comes before the write, none is undone by it, and `weight.mul_(2)` doubles once.

Each other rank has a counter on the servers, for each table and kind of write. It takes one off
when it comes to a write, rank 0 adds one when it has written, and the rank waits while it is
negative.
"""

import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, get_args

import numpy as np

from .._native import Client, Table
from ..errors import TimedOutError
from ..optim import SGD
from ._transfer import Floats
from ._workers import has_peers, key_for

Write = Literal["rows", "state", "edit"]

_COUNTERS = "sparsewire.writes"
# The others may still be reading the old rows, so rank 0 lets them come first. It cannot know
# whether they will: it waits this long, and after a wait in vain not again for a while.
_GRACE_S = 2.0
_ALONE_S = 30.0
# After this long, another rank says what it is waiting for.
_WARNING_S = 30.0
_alone_until: "weakref.WeakKeyDictionary[Client, float]" = weakref.WeakKeyDictionary()


class _Counters:
    def __init__(self, table: Table, kind: Write, ranks: Sequence[int]) -> None:
        self._table = table.client.sparse_table(_COUNTERS, 1, SGD(lr=1))
        self._keys = np.array([key_for(table.name, kind, rank) for rank in ranks], np.uint64)

    def read(self) -> Floats:
        return self._table.pull(self._keys)

    def add(self, amounts: Floats | float) -> None:
        self._table.push(self._keys, np.zeros((len(self._keys), 1), np.float32) - amounts)

    def wait_until(self, holds: Callable[[Floats], np.bool_], timeout_s: float) -> bool:
        start = time.monotonic()
        while not holds(self.read()):
            waited_s = time.monotonic() - start
            if waited_s >= timeout_s:
                return False
            time.sleep(min(0.05, 1e-4 + waited_s / 8))
        return True


def _of_others(table: Table, kind: Write) -> _Counters:
    return _Counters(table, kind, range(1, table.client.num_workers or 1))


@contextmanager
def written_once(table: Table, kind: Write) -> Iterator[bool]:
    """Goes around a write, and yields whether this worker is to make it."""
    client = table.client
    if client.rank and has_peers(client):
        _wait_for_rank_0(table, kind, client.rank)
        yield False
        return
    table.flush()
    if not has_peers(client):
        yield True
        return
    counters = _of_others(table, kind)
    grace_s = _GRACE_S if time.monotonic() >= _alone_until.get(client, 0) else 0
    if counters.wait_until(lambda it: (it < 0).all(), grace_s):
        _alone_until.pop(client, None)
    elif grace_s:
        _alone_until[client] = time.monotonic() + _ALONE_S
    yield True
    counters.add(1)


def _wait_for_rank_0(table: Table, kind: Write, rank: int) -> None:
    counter = _Counters(table, kind, [rank])
    # It is negative already if this rank's last wait was given up, here or in an earlier process.
    if counter.read().item() >= 0:
        counter.add(-1)
    timeout_s = table.client.round_timeout
    message = (
        "rank {} has waited {:g} s for rank 0 to write table {!r} too. Load or change a weight on "
        "every rank, or on rank 0 alone; to write from another rank, call module.import_weights()"
    )
    if timeout_s > _WARNING_S and not counter.wait_until(_none_waits, _WARNING_S):
        warnings.warn(message.format(rank, _WARNING_S, table.name), stacklevel=2)
    if not counter.wait_until(_none_waits, timeout_s):
        raise TimedOutError(message.format(rank, timeout_s, table.name), ranks=[0])


def _none_waits(counts: Floats) -> np.bool_:
    return (counts >= 0).all()


def forget_writes(table: Table) -> None:
    """On rank 0, after a push to a synchronous table: forgets the writes that it made alone."""
    table.flush()
    for kind in get_args(Write):
        counters = _of_others(table, kind)
        counters.add(-counters.read().clip(min=0))
