"""What stands behind a module's `weight`: the table, and this process's dealings with it."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._native import Table
from ..errors import (
    ClosedError,
    InvalidArgumentError,
    LimitExceededError,
    NotFoundError,
    RefusedError,
)
from ._gradient import Gradient
from ._private import PrivateTable
from ._transfer import Floats, Integers
from ._workers import InGroup, Peers, has_peers, on_servers
from ._writes import Write, forget_writes, written_once

if TYPE_CHECKING:
    from ._ddp import Replicas
    from ._optimizer import Optimizer

# The most bytes of one table's rows that are brought into this process at once.
MAX_BYTES = 1 << 30
# Rows are read and written in pieces of about this many values.
_PIECE_VALUES = 1 << 20
# What to do in place of training a table that can only be read.
_ONLY_INFERENCE = (
    "Run inference under torch.no_grad(). To train the rest of the model, freeze the table with "
    "requires_grad_(False); to train its rows, give it an optimizer on servers that take writes"
)
_NO_WRITES = (
    "sw.torch.load_dense() loads the rest of the model, and copy.deepcopy() gives a model with "
    "rows of its own"
)

_all: "weakref.WeakValueDictionary[int, Backing]" = weakref.WeakValueDictionary()


def all_backings() -> list["Backing"]:
    # Another thread may be making modules, so this does not iterate over the dictionary.
    return [backing for reference in _all.valuerefs() if (backing := reference()) is not None]


class Backing:
    """Shared by the modules that are tied to one `weight`."""

    def __init__(
        self,
        table: Table,
        device: torch.device,
        dtype: torch.dtype,
        trainable: bool,
        read_only: bool = False,
    ) -> None:
        # An opened checkpoint's table is always read-only, and has the methods that reading needs.
        self.table, self.read_only = table, read_only
        self.weight: Callable[[], torch.Tensor | None] = lambda: None
        # What `weight.data` has given out, by identity.
        self.aliases: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # The modules that a `torch.jit.trace` has recorded.
        self.traced: list[torch.nn.Module] = []
        self.dim, self.rows = table.dim, table.rows
        self.is_sync = table.mode == "sync" and not read_only
        self.is_averaged = self.is_sync and table.spec["options"]["reduce"] == "mean"
        # The weight's own, where reading them costs less.
        self.device, self.dtype, self.trainable = device, dtype, trainable
        # Whether state dicts hold the rows and their optimizer state.
        self.persistent = True
        # Whether `convert` made it, for a program that was written for a plain model.
        self.is_converted = False
        self.gradient = Gradient(self.dim)
        self.is_detached = False
        # Whether hooks on the weight have to see a gradient before it is accumulated.
        self.has_hooks = False
        # Steps and writes by this process, which tell a reader that its rows are old.
        self.steps = self.writes = 0
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.replicas: Replicas | None = None
        # Whether DistributedDataParallel has the empty stand-in among its parameters.
        self.is_ddp_parameter = False
        # Padding keys, with the initial value that reads as zeros for as long as a row has it.
        self.padding: dict[int, Floats] = {}
        # For a copy: what keeps its table, and the original.
        self.private: PrivateTable | None = None
        self.original: weakref.ref[Backing] | None = None
        # The last state dict's entries, each with the version that it had then.
        self.lent: dict[str, tuple[torch.Tensor, int]] | None = None
        # Whether `before_step` has anything to do.
        self.has_chores = False
        # On rank 0: `steps` at the last write that the other ranks may still come to.
        self._written_at: int | None = None
        self._job: Peers | None = None
        _all[id(self)] = self

    def __repr__(self) -> str:
        return f"table {self.table.name!r}"

    def check_writable(self, what: str, remedy: str = _ONLY_INFERENCE) -> None:
        if self.read_only:
            raise RefusedError(f"{what} cannot change {self}, which is read-only here. {remedy}")

    def with_gradient(self, gradient: Gradient) -> "Backing":
        """For the stand-in of a gradient that is not the weight's, and so is no one else's."""
        other = copy.copy(self)
        other.gradient, other.is_detached = gradient, True
        return other

    def peers(self) -> Peers | None:
        """The workers whose gradients make one step with this one's, if there are any."""
        replicas, client = self.replicas, self.table.client
        if self.is_detached:
            return None
        if replicas is not None and not replicas.are_workers_of(client):
            return InGroup(replicas.group) if replicas.would_all_answer() else None
        if self._job is None and (self.is_sync or replicas is not None) and has_peers(client):
            self._job = on_servers(client)
        return self._job

    def divisor(self, present: int) -> int:
        """What the sum of the gradients of `present` workers is divided by."""
        if self.is_sync and not self.is_averaged:
            return 1
        return present if self.replicas is None else self.replicas.divisor(present)

    def count(self) -> int:
        """The rows of a bounded table, or those that a sparse one has stored."""
        if self.rows is not None:
            return self.rows
        self.table.flush()
        return len(self.table)

    def check_size(self, what: str, remedy: str, count: int | None = None) -> None:
        size = (self.count() if count is None else count) * self.dim * 4
        if size > MAX_BYTES:
            raise LimitExceededError(
                f"{what} needs all {size / 2**30:.1f} GiB of {self} in this process, and the "
                f"limit is {MAX_BYTES / 2**30:g} GiB. {remedy}"
            )

    def stored_keys(self) -> Integers:
        """In rising order."""
        if self.rows is not None:
            return np.arange(self.rows, dtype=np.int64)
        self.table.flush()
        batches = [keys.view(np.int64) for keys, _ in self.table.scan()]
        return np.unique(np.concatenate([np.empty(0, np.int64), *batches]))

    def align(self) -> None:
        """Gives a sparse copy the keys that its original has gained, at their initial values.

        The two weights then have the same shape and order, as an average of them needs.
        """
        original = None if self.original is None else self.original()
        if original is not None and self.rows is None:
            # The copy outlives the job.
            with contextlib.suppress(ClosedError, NotFoundError):
                missing = np.setdiff1d(original.stored_keys(), self.stored_keys())
                self.assign(missing, self.read(missing))

    def _pieces(self, count: int) -> Iterator[slice]:
        step = max(1, _PIECE_VALUES // self.dim)
        return (slice(start, start + step) for start in range(0, count, step))

    def read(self, keys: Integers, zeros_for_missing: bool = False) -> Floats:
        if self.lent is not None:
            self.recall()
        rows = np.empty((len(keys), self.dim), np.float32)
        for piece in self._pieces(len(keys)):
            self.table.pull(keys[piece], out=rows[piece], zeros_for_missing=zeros_for_missing)
        for key in self.padding:
            self.hide_padding(key, keys, rows)
        return rows

    def assign(self, keys: Integers, rows: Any, state: Floats | None = None) -> None:
        """Writes at once, whatever the other workers do."""
        self.check_writable("a write", _NO_WRITES)
        for piece in self._pieces(len(keys)):
            if state is None:
                self.table.assign(keys[piece], rows[piece])
            else:
                self.table.assign(keys[piece], rows[piece], state=state[piece])

    @contextlib.contextmanager
    def writing(self, kind: Write) -> Iterator[bool]:
        """See `written_once`."""
        self.check_writable("a write", _NO_WRITES)
        lent, self.lent = self.lent, None
        self._forget_writes()
        with written_once(self.table, kind) as here:
            yield here
        if kind == "state":
            self.lent = lent
        self.writes += 1
        if here and self.is_sync and has_peers(self.table.client):
            self._written_at, self.has_chores = self.steps, True

    def write(self, kind: Write, keys: Integers, rows: Any) -> None:
        """Sets rows, as every worker may. With kind "rows", a sparse table keeps no others."""
        with self.writing(kind) as here:
            if here:
                if kind == "rows" and self.rows is None:
                    self.table.remove(np.setdiff1d(self.stored_keys(), keys))
                self.assign(keys, rows)
        self.note_written(keys)

    def note_written(self, keys: Integers) -> None:
        for key in [key for key in self.padding if key in keys]:
            del self.padding[key]

    def lend(self, entries: dict[str, torch.Tensor]) -> None:
        """Notes the entries of a state dict. PyTorch's share the weight's memory, and averages of
        models are often kept by changing them in place."""
        self.lent = {name: (tensor, tensor._version) for name, tensor in entries.items()}

    def recall(self) -> None:
        """Takes over what was done to the last state dict, before the table is used again."""
        lent, self.lent = self.lent or {}, None
        changed = [name for name, (tensor, version) in lent.items() if tensor._version != version]
        if not changed:
            return
        if has_peers(self.table.client):
            raise InvalidArgumentError(
                f"the rows of {self} were changed in a state dict, which is a snapshot: call "
                "load_state_dict() to write them to the table"
            )
        keys = lent["keys"][0].numpy() if "keys" in lent else self.stored_keys()
        self.write("rows" if "keys" in changed else "edit", keys, lent["weight"][0])

    def watch_padding(self, key: int) -> None:
        """Has the row of `key` read as zeros until something is written to it."""
        initial = self.table.initial(key)
        if initial.any():
            self.padding[key], self.has_chores = initial, True

    def hide_padding(self, key: int, keys: Integers, rows: Floats) -> None:
        initial = self.padding.get(key)
        if initial is not None:
            places = np.flatnonzero(keys == key)
            if len(places) and np.array_equal(rows[places[0]], initial):
                rows[places], self.has_chores = 0, True

    def before_step(self) -> None:
        if self.padding and self.rows is not None:
            # Decay moves every row of a bounded table, so this one has to be what it reads as.
            keys = np.array(list(self.padding), np.int64)
            rows = self.read(keys)
            blank = ~rows.any(axis=1)
            self.assign(keys[blank], rows[blank])
        self._forget_writes()
        self.has_chores = self._written_at is not None

    def _forget_writes(self) -> None:
        if self._written_at is not None and self._written_at < self.steps:
            self._written_at = None
            forget_writes(self.table)
