"""The modules. Each turns its inputs into `Lookup`s, which one call then pulls."""

import operator
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import nn

from .._arrays import as_floats, as_integers
from .._native import Future, Table
from ..errors import ArgumentTypeError, InvalidArgumentError, NotFoundError
from ._lookup import CPU, Floats, Gradients, Integers, Lookup, room_for, to_tensors

Mode = Literal["sum", "mean", "max"]
_Self = TypeVar("_Self", bound="TableModule")

# Beyond this many, the oldest prefetch that no forward pass has claimed is dropped.
_MAX_PREFETCHES = 16
# Weights are imported and exported in pieces of about this many values.
_PIECE_VALUES = 1 << 20


def _copy_integers(value: Any, name: str) -> Integers:
    if isinstance(value, torch.Tensor) and value.dtype is torch.int64:
        return value.numpy(force=True).copy()
    return as_integers(value, name).view(np.int64).copy()


@dataclass(slots=True, eq=False)
class _Prefetch:
    lookups: list[Lookup]
    future: "Future[list[Floats]]"
    steps_seen: int = 0


class PullingModule(nn.Module):
    """A module that pulls from tables, at once or ahead of time."""

    def __init__(self) -> None:
        super().__init__()
        self._prefetched: deque[_Prefetch] = deque(maxlen=_MAX_PREFETCHES)

    def _start(self, lookups: list[Lookup]) -> None:
        if lookups:
            requests = [(lookup.table, lookup.keys, lookup.bags()) for lookup in lookups]
            future = lookups[0].table.client.pull_many_async(requests)
            self._prefetched.append(_Prefetch(lookups, future))

    def _pull(self, lookups: list[Lookup]) -> list[torch.Tensor]:
        for prefetch in self._prefetched:
            ahead = prefetch.lookups
            if len(ahead) == len(lookups) and all(map(Lookup.asks_the_same_as, ahead, lookups)):
                self._prefetched.remove(prefetch)
                return to_tensors(lookups, prefetch.future.result())
        if not lookups:
            return []
        requests = [(lookup.table, lookup.keys, lookup.bags()) for lookup in lookups]
        out = room_for(lookups) if len(lookups) > 1 else None
        return to_tensors(lookups, lookups[0].table.client.pull_many(requests, out))

    def _note_step(self) -> None:
        """Drops the prefetched rows that would now be more than one step stale."""
        while self._prefetched and self._prefetched[0].steps_seen:
            self._prefetched.popleft()
        for prefetch in self._prefetched:
            prefetch.steps_seen += 1

    def __getstate__(self) -> dict[str, Any]:
        # A future cannot be copied.
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "_prefetched": deque(maxlen=_MAX_PREFETCHES)}


class TableModule(PullingModule):
    """What `Embedding` and `EmbeddingBag` share: a table, and the gradients not yet pushed."""

    def __init__(
        self,
        table: Table,
        padding_idx: int | None = None,
        *,
        freeze: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise ArgumentTypeError(f"table must be a sparsewire.Table, not {type(table).__name__}")
        self.table = table
        self.embedding_dim = table.dim
        self.padding_idx = None if padding_idx is None else self._padding_key(padding_idx)
        self.freeze = freeze
        self._gradients = Gradients()
        self._device, self._dtype = torch.device(device or CPU), dtype

    def _padding_key(self, padding_idx: int) -> int:
        index, rows = operator.index(padding_idx), self.table.rows
        if rows is None:
            return int(_copy_integers(index, "padding_idx"))
        if not -rows <= index < rows:
            raise InvalidArgumentError(f"padding_idx {index} is outside the table's {rows} rows")
        return index % rows

    def _plan(self, *args: Any, **kwargs: Any) -> Lookup:
        raise NotImplementedError

    def _lookup(self, input: Any, keys: Integers, shape: tuple[int, ...]) -> Lookup:
        device = getattr(input, "device", CPU) if self._device == CPU else self._device
        device = device if isinstance(device, torch.device) else CPU
        sink = None if self.freeze else self._gradients
        return Lookup(self.table, keys, shape, device, self._dtype, sink)

    def _apply(
        self: _Self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> _Self:
        # This is how `to()`, `cuda()` and `half()` arrive. A buffer would follow them too, but
        # DistributedDataParallel would then broadcast it before every forward pass.
        moved = fn(torch.empty(0, device=self._device, dtype=self._dtype))
        self._device, self._dtype = moved.device, moved.dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:
        """Thaws or freezes the table. A parent module's `requires_grad_` does not reach it."""
        self.freeze = not requires_grad
        return self

    def import_weights(self, source: nn.Embedding | nn.EmbeddingBag | torch.Tensor) -> None:
        """Writes row `i` of a PyTorch module or a matrix to key `i`. One worker need call it."""
        weight = source if isinstance(source, torch.Tensor) else source.weight
        rows, dim = self.table.rows, self.embedding_dim
        if weight.dim() != 2 or weight.shape[1] != dim or len(weight) > (rows or len(weight)):
            expected = f"({'rows' if rows is None else f'at most {rows}'}, {dim})"
            raise InvalidArgumentError(
                f"expected weights of shape {expected}, got {tuple(weight.shape)}"
            )
        padding = self.padding_idx
        if (
            padding is not None
            and 0 <= padding < len(weight)
            and weight[padding].any()
            and isinstance(self, Embedding)
        ):
            warnings.warn("the padding row is not zero, but will read as zeros", stacklevel=2)
        self._prefetched.clear()
        for keys in self._pieces(len(weight)):
            self.table.assign(keys, weight[keys[0] : keys[-1] + 1])

    def export_weights(self, num_embeddings: int | None = None) -> torch.Tensor:
        """The rows of keys 0 to `num_embeddings - 1`: by default, all of a bounded table."""
        count = self.table.rows if num_embeddings is None else num_embeddings
        if count is None:
            raise InvalidArgumentError(
                f"table {self.table.name!r} is sparse: give num_embeddings, or use table.scan()"
            )
        weight = torch.empty(count, self.embedding_dim, dtype=torch.float32, device=CPU)
        for keys in self._pieces(count):
            self.table.pull(keys, out=weight[keys[0] : keys[-1] + 1])
        if self.padding_idx is not None and 0 <= self.padding_idx < count:
            weight[self.padding_idx] = 0
        return weight

    def _pieces(self, count: int) -> list[Integers]:
        step = max(1, _PIECE_VALUES // self.embedding_dim)
        return np.split(np.arange(count), range(step, count, step)) if count else []

    def _exported_options(self, weight: torch.Tensor) -> dict[str, Any]:
        inside = self.padding_idx is not None and 0 <= self.padding_idx < len(weight)
        return {"freeze": self.freeze, "padding_idx": self.padding_idx if inside else None}

    @staticmethod
    def _imported_options(source: nn.Embedding | nn.EmbeddingBag) -> dict[str, Any]:
        if source.max_norm is not None or source.scale_grad_by_freq:
            raise InvalidArgumentError("max_norm and scale_grad_by_freq are not supported")
        weight = source.weight
        return {
            "padding_idx": source.padding_idx,
            "freeze": not weight.requires_grad,
            "device": weight.device,
            "dtype": weight.dtype,
        }

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, dim={self.embedding_dim}{padding}"


class Embedding(TableModule):
    """`torch.nn.Embedding`, with its rows in `table`.

    The key `padding_idx` reads as zeros and gets no gradient. Outputs go to the module's device,
    or, while that is the CPU, to the input's. The module has no parameters and no state.
    """

    def _plan(self, input: Any) -> Lookup:
        keys = _copy_integers(input, "input")
        lookup = self._lookup(input, keys.reshape(-1), keys.shape)
        if self.padding_idx is not None:
            # Each position becomes a bag, which is empty for padding.
            real = lookup.keys != self.padding_idx
            lookup.keys, lookup.offsets = lookup.keys[real], np.cumsum(real) - real
        return lookup

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The rows of `input`, in a tensor of its shape plus the dimension."""
        return self._pull([self._plan(input)])[0]

    def prefetch(self, input: torch.Tensor) -> None:
        """Starts the pull for a later forward pass with equal input.

        Its rows do not include a `step()` that comes between the two: they are one step stale.
        """
        self._start([self._plan(input)])

    @classmethod
    def from_torch(cls, source: nn.Embedding, table: Table) -> "Embedding":
        """A module with the options of `source`, whose weights it writes to `table`."""
        module = cls(table, **cls._imported_options(source))
        module.import_weights(source)
        return module

    def to_torch(self, num_embeddings: int | None = None) -> nn.Embedding:
        """A `torch.nn.Embedding` on the CPU, with a copy of the rows; see `export_weights`."""
        weight = self.export_weights(num_embeddings)
        module: nn.Embedding = nn.Embedding.from_pretrained(
            weight, **self._exported_options(weight)
        )
        return module


class EmbeddingBag(TableModule):
    """`torch.nn.EmbeddingBag`, with its rows in `table`. See `Embedding` for the shared options."""

    def __init__(
        self,
        table: Table,
        mode: Mode = "mean",
        *,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        freeze: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(table, padding_idx, freeze=freeze, device=device, dtype=dtype)
        if mode not in ("sum", "mean", "max"):
            raise InvalidArgumentError(f'mode must be "sum", "mean" or "max", not {mode!r}')
        self.mode = mode
        self.include_last_offset = include_last_offset

    def _bag_starts(self, keys: Integers, offsets: Any) -> Integers:
        if keys.ndim == 2 and offsets is None:
            return np.arange(len(keys), dtype=np.int64) * int(keys.shape[1])
        starts = None if offsets is None else _copy_integers(offsets, "offsets")
        if keys.ndim != 1 or starts is None or starts.ndim != 1:
            raise InvalidArgumentError(
                "expected input with two axes and no offsets, or input and offsets with one each; "
                f"got shapes {keys.shape} and {None if starts is None else starts.shape}"
            )
        if self.include_last_offset:
            if len(starts) == 0 or starts[-1] != len(keys):
                raise InvalidArgumentError(
                    f"expected a last offset of {len(keys)}, the input's length"
                )
            return starts[:-1]
        return starts

    def _plan(self, input: Any, offsets: Any = None, weights: Any = None) -> Lookup:
        keys = _copy_integers(input, "input")
        starts = self._bag_starts(keys, offsets)
        if weights is not None:
            if self.mode != "sum":
                raise InvalidArgumentError(
                    f'per_sample_weights needs mode "sum", not {self.mode!r}'
                )
            weights = torch.as_tensor(weights)
            if weights.shape != keys.shape:
                raise InvalidArgumentError(
                    f"expected per_sample_weights of shape {keys.shape}, got {tuple(weights.shape)}"
                )
            weights = weights.reshape(-1)
        if keys.ndim != 1:
            keys = keys.reshape(-1)
        pools_in_torch = self.mode == "max" or (
            weights is not None and weights.requires_grad and torch.is_grad_enabled()
        )
        if pools_in_torch or self.padding_idx is not None:
            _check_offsets(starts, len(keys))
        if self.padding_idx is not None:
            real = np.flatnonzero(keys != self.padding_idx)
            keys, starts = keys[real], np.searchsorted(real, starts)
            if weights is not None:
                weights = weights[torch.from_numpy(real).to(weights.device)]

        if pools_in_torch:
            # These gradients need the rows themselves.
            lookup = self._lookup(input, keys, keys.shape)
            lookup.finish = lambda rows: _pool(rows, starts, self.mode, weights)
            return lookup
        lookup = self._lookup(input, keys, starts.shape)
        lookup.offsets, lookup.mode = starts, "mean" if self.mode == "mean" else "sum"
        if weights is not None:
            lookup.weights = as_floats(weights, "per_sample_weights").copy()
        return lookup

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """One row a bag: a row of a 2-D `input`, or the part of a 1-D one from an offset."""
        return self._pull([self._plan(input, offsets, per_sample_weights)])[0]

    def prefetch(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> None:
        """See `Embedding.prefetch`."""
        self._start([self._plan(input, offsets, per_sample_weights)])

    @classmethod
    def from_torch(cls, source: nn.EmbeddingBag, table: Table) -> "EmbeddingBag":
        """A module with the options of `source`, whose weights it writes to `table`."""
        options = cls._imported_options(source)
        options.update(mode=source.mode, include_last_offset=source.include_last_offset)
        module = cls(table, **options)
        module.import_weights(source)
        return module

    def to_torch(self, num_embeddings: int | None = None) -> nn.EmbeddingBag:
        """A `torch.nn.EmbeddingBag` on the CPU, with a copy of the rows; see `export_weights`."""
        weight = self.export_weights(num_embeddings)
        options = self._exported_options(weight)
        options.update(mode=self.mode, include_last_offset=self.include_last_offset)
        return nn.EmbeddingBag.from_pretrained(weight, **options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def _check_offsets(starts: Integers, count: int) -> None:
    """For offsets that do not reach the client as they are, which would check them."""
    bounds = np.append(starts, count)
    if bounds[0] != 0 or (np.diff(bounds) < 0).any():
        raise InvalidArgumentError(f"offsets must rise from 0 to at most {count}, got {starts}")


def _pool(
    rows: torch.Tensor, starts: Integers, mode: str, weights: torch.Tensor | None
) -> torch.Tensor:
    positions = torch.arange(len(rows), device=rows.device)
    offsets = torch.from_numpy(starts).to(rows.device)
    weights = None if weights is None else weights.to(rows.device, rows.dtype)
    return nn.functional.embedding_bag(
        positions, rows, offsets, mode=mode, per_sample_weights=weights
    )


class EmbeddingCollection(PullingModule):
    """Many tables of one client, read in one round trip.

    `tables` maps names to `Embedding`s, `EmbeddingBag`s or tables. A table becomes an `Embedding`,
    or with `mode` an `EmbeddingBag`. `collection[name]` is the module.
    """

    def __init__(
        self, tables: Mapping[str, Table | Embedding | EmbeddingBag], mode: Mode | None = None
    ) -> None:
        super().__init__()

        def as_module(value: Table | TableModule) -> TableModule:
            if isinstance(value, TableModule):
                return value
            return Embedding(value) if mode is None else EmbeddingBag(value, mode)

        # A ModuleDict would refuse names such as "items" and "user.id".
        self._by_name = {name: as_module(value) for name, value in tables.items()}
        self.members = nn.ModuleList(self._by_name.values())
        if len({id(module.table.client) for module in self._by_name.values()}) > 1:
            raise InvalidArgumentError("the tables of a collection must come from one client")

    def __getitem__(self, name: str) -> TableModule:
        if name not in self._by_name:
            raise NotFoundError(f"the collection has no {name!r}; it has {list(self._by_name)}")
        return self._by_name[name]

    def _plan(self, inputs: Mapping[str, Any]) -> list[Lookup]:
        lookups = []
        for name, value in inputs.items():
            module = self[name]
            if not isinstance(value, tuple | list):
                lookups.append(module._plan(value))
            elif isinstance(module, EmbeddingBag) and 1 <= len(value) <= 3:
                lookups.append(module._plan(*value))
            else:
                raise ArgumentTypeError(
                    f"expected a tensor for {name!r}, or, if the collection has a mode or the "
                    "member is an EmbeddingBag, (input, offsets[, per_sample_weights])"
                )
        return lookups

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Each name's output. An input is a tensor, or a tuple of an `EmbeddingBag`'s arguments."""
        return dict(zip(inputs, self._pull(self._plan(inputs)), strict=True))

    def prefetch(self, inputs: Mapping[str, Any]) -> None:
        """See `Embedding.prefetch`."""
        self._start(self._plan(inputs))
