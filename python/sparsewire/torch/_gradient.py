"""The gradient that backward passes have left for a table, in this process."""

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from .. import _native
from .._native import Bags
from ._transfer import Floats, Integers, aligned

# Parts are summed by key when there are this many, or they have grown by this many values.
_MAX_PARTS = 256
_MAX_GROWTH = 1 << 22
# The servers refuse gradients a little beyond this size.
_MAX_VALUE = 1e17


@dataclasses.dataclass(slots=True, eq=False)
class Part:
    """One row of gradient for each key or, with offsets, for each bag."""

    keys: Integers
    rows: Floats
    offsets: Integers | None = None
    mode: Literal["sum", "mean"] = "sum"
    weights: Floats | None = None

    def bags(self) -> Bags | None:
        return None if self.offsets is None else Bags(self.offsets, self.mode, self.weights)

    def lengths(self) -> Integers:
        """The number of keys that share each row."""
        if self.offsets is None:
            return np.ones(len(self.keys), np.int64)
        return np.diff(self.offsets, append=len(self.keys))

    def shares(self) -> Floats:
        """The factor by which each key takes its row."""
        if self.mode == "mean":
            lengths = self.lengths()
            return np.reciprocal(np.repeat(lengths, lengths).astype(np.float32))
        return np.ones(len(self.keys), np.float32) if self.weights is None else self.weights


def merge(parts: Sequence[Part], dim: int) -> Part:
    """One part that holds all of `parts`. There may be none."""
    if len(parts) == 1:
        return parts[0]
    if not parts:
        return Part(np.empty(0, np.int64), np.empty((0, dim), np.float32))
    keys = np.concatenate([part.keys for part in parts])
    rows = np.concatenate([part.rows for part in parts])
    if all(part.offsets is None for part in parts):
        return Part(keys, rows)
    # Every kind of lookup can be written as weighted sums.
    lengths = np.concatenate([part.lengths() for part in parts])
    shares = np.concatenate([part.shares() for part in parts])
    return Part(keys, rows, np.cumsum(lengths) - lengths, "sum", shares)


def sum_by_key(part: Part) -> Part:
    """The distinct keys in rising order, with the sum for each."""
    rows = torch.from_numpy(part.rows)
    if part.offsets is not None:
        spread = np.repeat(part.rows, part.lengths(), axis=0)
        rows = torch.from_numpy(spread).mul_(torch.from_numpy(part.shares())[:, None])
    keys, places = np.unique(part.keys, return_inverse=True)
    sums = rows.new_zeros(len(keys), rows.shape[1]).index_add_(0, torch.from_numpy(places), rows)
    return Part(keys, sums.numpy())


def can_push(rows: Floats) -> bool:
    """Whether all values are finite, and of a size that the servers take."""
    return not rows.size or bool(rows.min() > -_MAX_VALUE and rows.max() < _MAX_VALUE)


class Gradient:
    """What `weight.grad` stands for. Its arrays are its own."""

    def __init__(self, dim: int) -> None:
        self._dim = dim
        self._parts: list[Part] = []
        self._values = self._summed_values = 0
        self._is_summed = False
        # The memory of one step's gradient takes the next one's. Fresh memory of that size can
        # cost a page fault every 4 KiB, which takes longer than the copy.
        self._spare: Floats | None = None
        self._memory: Floats | None = None
        # The ends of the copies from a GPU into the parts.
        self._arrivals: list[torch.cuda.Event] = []
        # Parts that wait for `take_aside`, and the backward pass that they are from.
        self._aside: list[tuple[int, Part, tuple[torch.cuda.Event, ...]]] = []
        # What `weight.grad` has given out.
        self.stand_in: weakref.ref[Any] | None = None
        # Tells a norm that it is of an earlier gradient.
        self.changes = 0
        # False is `grad is None`. A gradient of zeros exists, and has no parts.
        self.exists = False
        # A step has pushed it, and backward has added nothing since.
        self.is_pushed = False
        # It can still be read, but no step will push it, and the next backward pass replaces it.
        self.is_spent = False
        # A GradScaler has divided it by the scale.
        self.is_unscaled = False
        # This worker's share was read as if it were all, so values derived from it differ by rank.
        self.was_read = False
        # Whether backward has added to it since any optimizer stepped, and how many steps of other
        # optimizers have found it so since the last push. Clearing it resets neither.
        self.is_news, self.idle_steps = False, 0

    def add_copy(self, part: Part) -> None:
        """Adds a part whose rows are autograd's, which may hand them to a parameter too."""
        if self.is_spent:
            self.clear()
        memory, self._spare = self._spare, None
        if memory is None or memory.shape != part.rows.shape:
            memory = aligned(part.rows.size).reshape(part.rows.shape)
        keys = None
        if part.weights is None:
            keys = _native.sum_by_key(part.keys, part.offsets, part.rows, memory)
        if keys is None:
            memory[...] = part.rows
            self.add(Part(part.keys, memory, part.offsets, part.mode, part.weights))
        else:
            self.add(Part(keys, memory[: len(keys)]))
        self._memory = memory

    def add(self, part: Part, *arrivals: "torch.cuda.Event") -> None:
        """Adds a part whose rows nothing else uses. They are complete after `arrivals`."""
        if self.is_spent:
            self.clear()
        self._arrivals += arrivals
        self._parts.append(part)
        self._values += part.rows.size
        self.exists, self.is_pushed, self.is_unscaled, self._is_summed = True, False, False, False
        self.is_news = True
        self.changes += 1
        count = len(self._parts)
        if count > 2 and (
            count > _MAX_PARTS or self._values > 2 * self._summed_values + _MAX_GROWTH
        ):
            self.summed()

    def set_aside(self, backward: int, part: Part, *arrivals: "torch.cuda.Event") -> None:
        """Holds a part that nothing else uses, until `take_aside` or another backward pass."""
        self._aside = [*(it for it in self._aside if it[0] == backward), (backward, part, arrivals)]

    def take_aside(self, backward: int) -> "Gradient":
        """What that backward pass has set aside."""
        taken, aside, self._aside = Gradient(self._dim), self._aside, []
        for source, part, arrivals in aside:
            if source == backward:
                taken.add(part, *arrivals)
        return taken

    def copy(self) -> "Gradient":
        other = Gradient(self._dim)
        for part in self.parts():
            other.add_copy(part)
        return other

    def absorb(self, other: "Gradient") -> None:
        """Adds a gradient that nothing else uses."""
        for part in other._parts:
            self.add(part, *other._arrivals)

    def clear(self) -> None:
        """Makes `grad` None. Whoever still holds the old one keeps its values, as in PyTorch."""
        if self.stand_in is not None:
            holder, self.stand_in = self.stand_in(), None
            if holder is not None:
                holder.backing = holder.backing.with_gradient(self._take())
        self.zero()
        self.exists = False

    def _take(self) -> "Gradient":
        taken = Gradient(self._dim)
        taken._parts, taken._arrivals, taken._is_summed = (
            self._parts,
            self._arrivals,
            self._is_summed,
        )
        taken.exists, self._parts, self._memory = True, [], None
        return taken

    def zero(self) -> None:
        if self._memory is not None:
            self._spare, self._memory = self._memory, None
        self.changes += 1
        self._parts, self._arrivals, self._values, self._summed_values = [], [], 0, 0
        self.is_pushed = self.is_spent = self.is_unscaled = self.was_read = False

    def end_step(self, keep: bool) -> None:
        self.is_pushed, self.is_spent, self.was_read = True, not keep, False
        self.is_news, self.idle_steps = False, 0

    def replace(self, keys: Integers, rows: Floats) -> None:
        """Becomes `rows`, for distinct keys in rising order."""
        self._parts, self._arrivals, self._is_summed = [Part(keys, rows)], [], True
        self._values = self._summed_values = rows.size
        self.exists = True

    def parts(self) -> list[Part]:
        while self._arrivals:
            self._arrivals.pop().synchronize()
        return self._parts

    def summed(self) -> tuple[Integers, Floats]:
        """The distinct keys in rising order, and the gradient of each."""
        part = merge(self.parts(), self._dim)
        if self._parts and not self._is_summed:
            part = sum_by_key(part)
            self.replace(part.keys, part.rows)
        return part.keys, part.rows

    def scale(self, factor: float) -> None:
        self.changes += 1
        for part in self.parts():
            torch.from_numpy(part.rows).mul_(factor)

    def is_finite(self) -> bool:
        # Summing drops the rows of empty bags. As in PyTorch, nothing comes of those, even NaN.
        if all(np.isfinite(part.rows).all() for part in self.parts()):
            return True
        return bool(np.isfinite(self.summed()[1]).all())

    def can_push(self) -> bool:
        return all(can_push(part.rows) for part in self.parts()) or can_push(self.summed()[1])


def all_can_push(gradients: Sequence[Gradient]) -> bool:
    # One pass over each part settles it for any ordinary gradients.
    squares = [np.vdot(part.rows, part.rows) for it in gradients for part in it.parts()]
    return math.fsum(squares) < _MAX_VALUE**2 or all(it.can_push() for it in gradients)
