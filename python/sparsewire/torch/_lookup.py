"""One use of a table in a forward pass, its node in the autograd graph, and its gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from .._native import Bags, Table

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]
Push = tuple[Table, Integers, Floats, Bags | None]


@dataclass(slots=True, eq=False)
class Lookup:
    """What to pull. The arrays are private copies, since callers reuse their buffers."""

    table: Table
    # One axis.
    keys: Integers
    # The result's, without the last axis.
    shape: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype
    # Where backward leaves the gradient, or None if the module is frozen.
    sink: "Gradients | None"
    offsets: Integers | None = None
    mode: Literal["sum", "mean"] = "sum"
    weights: Floats | None = None
    # What PyTorch still has to do to the rows.
    finish: Callable[[torch.Tensor], torch.Tensor] | None = None

    def bags(self) -> Bags | None:
        return None if self.offsets is None else Bags(self.offsets, self.mode, self.weights)

    def asks_the_same_as(self, other: "Lookup") -> bool:
        def same(a: NDArray[Any] | None, b: NDArray[Any] | None) -> bool:
            return a is b if a is None or b is None else np.array_equal(a, b)

        return (
            self.table is other.table
            and self.mode == other.mode
            and same(self.keys, other.keys)
            and same(self.offsets, other.offsets)
            and same(self.weights, other.weights)
        )

    def to_tensor(self, rows: Floats) -> torch.Tensor:
        if len(self.shape) != 1:
            rows = rows.reshape(*self.shape, rows.shape[-1])
        tensor = torch.from_numpy(rows)
        if self.dtype is torch.float32 and self.device == CPU:
            return tensor
        return tensor.to(self.device, self.dtype)


CPU = torch.device("cpu")
# A lookup, and one row of gradient for each of its keys or bags.
Gradient = tuple[Lookup, Floats]


class Gradients(list[Gradient]):
    """What backward has left for one module.

    The memory of one step's gradient takes the next one's. Fresh memory of that size can cost a
    page fault every 4 KiB, which takes longer than the copy.
    """

    # Memory that nothing reads any more.
    spare: Floats | None = None

    def add(self, lookup: Lookup, grad: torch.Tensor) -> None:
        rows = (grad if grad.dtype is torch.float32 else grad.float()).numpy(force=True)
        # Autograd may hand the same memory to a parameter, to be clipped or unscaled.
        rows = self._copy(rows) if grad.is_cpu else rows
        if rows.ndim != 2:
            rows = rows.reshape(-1, rows.shape[-1])
        if (starts := lookup.offsets) is not None and len(starts):
            # As in PyTorch, nothing comes of the gradient of padding or an empty bag, even NaN.
            rows[np.flatnonzero(starts[1:] == starts[:-1])] = 0
            if starts[-1] == len(lookup.keys):
                rows[-1] = 0
        self.append((lookup, rows))

    def _copy(self, rows: Floats) -> Floats:
        spare, self.spare = self.spare, None
        if spare is None or spare.size != rows.size:
            return rows.copy()
        spare = spare.reshape(rows.shape)
        np.copyto(spare, rows)
        return spare


# An output requires a gradient only if an input does. This one is no parameter, and never gets one.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device=CPU, requires_grad=True)


class _Rows(torch.autograd.Function):
    """One node for all the tables of a call."""

    @staticmethod
    def forward(
        ctx: Any, _anchor: torch.Tensor, pulled: list[tuple[Lookup, Floats]]
    ) -> tuple[torch.Tensor, ...]:
        # An output that was not used must not become a zero gradient, which would move Adam's rows.
        ctx.set_materialize_grads(False)
        ctx.lookups = [lookup for lookup, _ in pulled]
        return tuple([lookup.to_tensor(rows) for lookup, rows in pulled])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, None]:
        for lookup, grad in zip(ctx.lookups, grads, strict=True):
            if grad is not None:
                lookup.sink.add(lookup, grad)
        return None, None


def room_for(lookups: Sequence[Lookup]) -> list[Floats]:
    """Arrays for the rows, in one block: the allocator keeps that, where it would give many smaller
    ones back to the system at every step."""
    shapes = [(len(it.keys if it.offsets is None else it.offsets), it.table.dim) for it in lookups]
    block, arrays = np.empty(sum(rows * dim for rows, dim in shapes), np.float32), []
    for rows, dim in shapes:
        arrays.append(block[: rows * dim].reshape(rows, dim))
        block = block[rows * dim :]
    return arrays


def to_tensors(lookups: Sequence[Lookup], rows: Sequence[Floats]) -> list[torch.Tensor]:
    """The outputs of a forward pass, from the rows that were pulled for it."""
    pulled = list(zip(lookups, rows, strict=True))
    learning = [it for it in pulled if it[0].sink is not None] if torch.is_grad_enabled() else []
    attached = iter(_Rows.apply(_ANCHOR, learning) if learning else ())
    outputs = []
    for lookup, values in pulled:
        tensor = (
            next(attached) if learning and lookup.sink is not None else lookup.to_tensor(values)
        )
        outputs.append(tensor if lookup.finish is None else lookup.finish(tensor))
    return outputs


def merge(table: Table, gradients: Sequence[Gradient]) -> Push:
    """The one push that holds all of a table's gradients. There may be none."""
    if not gradients:
        return table, np.empty(0, np.int64), np.empty((0, table.dim), np.float32), None
    if len(gradients) == 1:
        lookup, rows = gradients[0]
        return table, lookup.keys, rows, lookup.bags()
    lookups = [lookup for lookup, _ in gradients]
    keys = np.concatenate([lookup.keys for lookup in lookups])
    rows = np.concatenate([rows for _, rows in gradients])
    if all(lookup.offsets is None for lookup in lookups):
        return table, keys, rows, None

    # Every kind of lookup can be written as weighted sums.
    offsets, start = [], 0
    weights: list[NDArray[Any]] = []
    for lookup in lookups:
        count = len(lookup.keys)
        starts = np.arange(count) if lookup.offsets is None else lookup.offsets
        offsets.append(starts + start)
        start += count
        if lookup.mode == "mean":
            lengths = np.diff(starts, append=count)
            weights.append(1 / np.repeat(lengths, lengths).astype(np.float32))
        else:
            weights.append(np.ones(count, np.float32) if lookup.weights is None else lookup.weights)
    return table, keys, rows, Bags(np.concatenate(offsets), "sum", np.concatenate(weights))
