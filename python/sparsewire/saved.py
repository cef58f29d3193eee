"""Checkpoints that are read from their files, with no server."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, NoReturn, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._native import Bags, SavedRows, open_saved
from .errors import (
    ArgumentTypeError,
    ClosedError,
    InvalidArgumentError,
    NotFoundError,
    RefusedError,
)
from .optim import Optimizer

_Out = TypeVar("_Out", bound=ArrayLike)
_Rows = NDArray[np.float32]
_Pooling = Literal["sum", "mean", "max"]
# A scan yields about this many values at a time.
_BATCH_VALUES = 1 << 18


def open_checkpoint(path: str | PathLike[str]) -> "Checkpoint":
    """Opens the checkpoint whose own directory is `path`, such as "ckpt/step-100", for reading.

    It stays readable if its files are deleted or replaced. Threads may share it.
    """
    return Checkpoint(path)


def _refused(verb: str) -> Callable[..., NoReturn]:
    def refuse(self: object, *_args: Any, **_kwargs: Any) -> NoReturn:
        """Raises `RefusedError`: an opened checkpoint is read-only."""
        raise RefusedError(
            f"cannot call {verb}() on {self!r}: an opened checkpoint is read-only. To change its "
            "rows, start a server and call client.load()"
        )

    return refuse


class _Saved:
    """What a checkpoint's tables and tensors share."""

    def __init__(self, checkpoint: "Checkpoint", spec: dict[str, Any]) -> None:
        self._checkpoint, self._spec = checkpoint, spec

    @property
    def _files(self) -> SavedRows:
        return self._checkpoint._files_of(self._spec["name"])

    @property
    def client(self) -> "Checkpoint":
        """The checkpoint that it is in, which stands where a served table has its client."""
        return self._checkpoint

    @property
    def name(self) -> str:
        """Its name."""
        return str(self._spec["name"])

    @property
    def spec(self) -> dict[str, Any]:
        """The definition that it was saved with."""
        return self._files.spec()

    def optimizer(self) -> Optimizer | None:
        """The optimizer of its definition."""
        rule = self._spec["options"]["optimizer"]
        return None if rule is None else Optimizer._from_json(json.dumps(rule))

    def flush(self) -> None:
        """Returns at once, since no push can be under way."""

    push, push_async, assign, clear, set_optimizer = map(
        _refused, ["push", "push_async", "assign", "clear", "set_optimizer"]
    )

    def __deepcopy__(self, _memo: object) -> "_Saved":
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r} of {self._checkpoint.info['name']!r})"


class SavedTable(_Saved):
    """A table of a `Checkpoint`, which reads as a `Table` would that had loaded it.

    Its first read verifies its files and indexes its keys.
    """

    @property
    def dim(self) -> int:
        """The number of values in a row."""
        return int(self._spec["kind"]["dim"])

    @property
    def rows(self) -> int | None:
        """The number of rows of a bounded table, or None for a sparse one."""
        rows: int | None = self._spec["kind"].get("rows")
        return rows

    @property
    def mode(self) -> Literal["async", "sync"]:
        """How it was trained."""
        return "sync" if self._spec["options"]["mode"] == "sync" else "async"

    @overload
    def pull(
        self, keys: ArrayLike, out: None = None, *, zeros_for_missing: bool = False
    ) -> _Rows: ...
    @overload
    def pull(self, keys: ArrayLike, out: _Out, *, zeros_for_missing: bool = False) -> _Out: ...
    def pull(self, keys: ArrayLike, out: Any = None, *, zeros_for_missing: bool = False) -> Any:
        """Returns the rows of `keys`; see `Table.pull`."""
        return self._files.read(keys, None, out, zeros_for_missing)

    @overload
    def lookup(
        self,
        keys: ArrayLike,
        offsets: ArrayLike,
        mode: _Pooling = "sum",
        *,
        weights: ArrayLike | None = None,
        out: None = None,
        zeros_for_missing: bool = False,
    ) -> _Rows: ...
    @overload
    def lookup(
        self,
        keys: ArrayLike,
        offsets: ArrayLike,
        mode: _Pooling = "sum",
        *,
        weights: ArrayLike | None = None,
        out: _Out,
        zeros_for_missing: bool = False,
    ) -> _Out: ...
    def lookup(
        self,
        keys: ArrayLike,
        offsets: ArrayLike,
        mode: _Pooling = "sum",
        *,
        weights: ArrayLike | None = None,
        out: Any = None,
        zeros_for_missing: bool = False,
    ) -> Any:
        """Returns one pooled row for each bag; see `Table.lookup`."""
        return self._files.read(keys, Bags(offsets, mode, weights), out, zeros_for_missing)

    def initial(self, keys: ArrayLike) -> _Rows:
        """Returns the values that the rows of `keys` had before they were first written."""
        return self._files.initial(keys)

    def keys(self) -> NDArray[np.uint64]:
        """The keys that have a row, in rising order."""
        return self._files.keys()

    def scan(self) -> Iterator[tuple[NDArray[np.uint64], _Rows]]:
        """Yields all stored rows as `(keys, rows)` batches, in order of key."""
        keys, step = self.keys(), max(1, _BATCH_VALUES // self.dim)
        for start in range(0, len(keys), step):
            batch = keys[start : start + step]
            yield batch, self.pull(batch)

    push_pooled, remove, shrink, set_updates = map(
        _refused, ["push_pooled", "remove", "shrink", "set_updates"]
    )

    def __len__(self) -> int:
        return self._files.count()

    def __bool__(self) -> bool:
        return True


class SavedTensor(_Saved):
    """A dense tensor of a `Checkpoint`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape."""
        return tuple(self._spec["kind"]["shape"])

    @overload
    def pull(self, out: None = None) -> _Rows: ...
    @overload
    def pull(self, out: _Out) -> _Out: ...
    def pull(self, out: Any = None) -> Any:
        """Returns the value, in `out` if that is given."""
        return self._files.tensor(out)

    init, push_pull = map(_refused, ["init", "push_pull"])


class Checkpoint(Mapping[str, Any]):
    """A checkpoint from `open_checkpoint`: a `SavedTable` or a `SavedTensor` for each name.

    It has a `Client`'s methods for reading, and `sparsewire.torch` takes it in place of one. As a
    context manager it closes at the end of the block.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self._info, files = open_saved(path)
        specs = [it.spec() for it in files]
        self._files = {spec["name"]: it for spec, it in zip(specs, files, strict=True)}
        self._specs = {spec["name"]: spec for spec in specs}

    def _files_of(self, name: str) -> SavedRows:
        try:
            return self._files[name]
        except KeyError:
            raise ClosedError(f"{self!r} is closed") from None

    @property
    def info(self) -> dict[str, Any]:
        """Which checkpoint it is, as `Client.list_checkpoints` describes them."""
        return dict(self._info)

    @property
    def rank(self) -> None:
        """None: it is no worker."""

    def loaded_checkpoint(self) -> dict[str, Any]:
        """Its `info`."""
        return self.info

    def list_tables(self) -> list[dict[str, Any]]:
        """The definitions of all tables and tensors, in order of creation."""
        return [self._files_of(name).spec() for name in self]

    def open_table(self, name: str) -> SavedTable:
        """The sparse or bounded table of this name."""
        if isinstance(table := self[name], SavedTable):
            return table
        raise InvalidArgumentError(f"{name!r} is a dense tensor, not a table")

    def open_tensor(self, name: str) -> SavedTensor:
        """The dense tensor of this name."""
        if isinstance(tensor := self[name], SavedTensor):
            return tensor
        raise InvalidArgumentError(f"{name!r} is a table, not a dense tensor")

    def pull_many(
        self,
        requests: Iterable[tuple[Any, ...]] | dict[SavedTable, Any],
        out: Sequence[Any] | None = None,
        *,
        zeros_for_missing: bool | Sequence[bool] = False,
    ) -> list[Any]:
        """Returns a list with the rows of each request; see `Client.pull_many`."""
        pulls = list(requests.items() if isinstance(requests, dict) else requests)
        for pull in pulls:
            if not (isinstance(pull, tuple) and len(pull) in (2, 3)):
                raise ArgumentTypeError(
                    "each request must be a tuple (table, keys) or (table, keys, bags)"
                )
            if not (isinstance(pull[0], SavedTable) and pull[0].client is self):
                raise InvalidArgumentError(f"{pull[0]!r} is not a table of {self!r}")
        outs = [None] * len(pulls) if out is None else out
        zeros = zeros_for_missing
        zeros = zeros if isinstance(zeros, Sequence) else [zeros] * len(pulls)
        for name, given in [("out", outs), ("zeros_for_missing", zeros)]:
            if len(given) != len(pulls):
                raise InvalidArgumentError(
                    f"expected {len(pulls)} items in {name}, one a request, got {len(given)}"
                )
        return [
            table._files.read(keys, bags[0] if bags else None, into, gives_zeros)
            for (table, keys, *bags), into, gives_zeros in zip(pulls, outs, zeros, strict=True)
        ]

    push_many, push_streamed, drop_table, save, load = map(
        _refused, ["push_many", "push_streamed", "drop_table", "save", "load"]
    )

    def close(self) -> None:
        """Lets go of the files. Its tables then raise `ClosedError`."""
        self._files = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._specs:
            raise NotFoundError(f"{self!r} has no table {name!r}; it has {list(self)}")
        spec = self._specs[name]
        return SavedTensor(self, spec) if "shape" in spec["kind"] else SavedTable(self, spec)

    def get(self, name: str, default: Any = None) -> Any:
        """The table or tensor of this name, or `default`."""
        return self[name] if name in self._specs else default

    def __contains__(self, name: object) -> bool:
        return name in self._specs

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    # A handle, as a client is, and not a value, as a mapping is.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Checkpoint({self._info['name']!r})"
