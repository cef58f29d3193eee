"""A forward pass: from the uses of tables to their results, pulled at once or ahead of time."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._native import Future
from ..errors import InvalidArgumentError
from ..saved import SavedTable
from . import _ops
from ._eager import never_compiled
from ._lookup import Lookup, attach, pull, zeros_of
from ._transfer import Floats

if TYPE_CHECKING:
    from ._table_module import TableModule

# Beyond this many, the oldest prefetch that no forward pass has claimed is dropped.
_MAX_PREFETCHES = 16


@dataclass(slots=True, eq=False)
class Use:
    """One module's part in a call."""

    module: "TableModule"
    # Whether the inputs are those of an EmbeddingBag that the table pools, or just keys.
    is_pooled: bool
    inputs: tuple[Any, ...]
    # What PyTorch still has to do to the result.
    finish: Callable[[torch.Tensor], torch.Tensor] | None = None


@dataclass(slots=True, eq=False)
class _Prefetch:
    lookups: list[Lookup]
    future: "Future[list[Floats]]"
    # Each table's steps and writes at the start.
    ages: list[tuple[int, int]]

    def is_too_old(self) -> bool:
        return any(
            it.backing.steps > steps + 1 or it.backing.writes != writes
            for it, (steps, writes) in zip(self.lookups, self.ages, strict=True)
        )


class PullingModule(nn.Module):
    """A module that pulls from tables."""

    def __init__(self) -> None:
        # Not `super()`: PyTorch's embeddings, which follow in a subclass, would allocate a weight.
        nn.Module.__init__(self)
        self._prefetched: deque[_Prefetch] = deque(maxlen=_MAX_PREFETCHES)

    @never_compiled
    def _start(self, uses: Sequence[Use]) -> None:
        # A checkpoint's files have no round trip to hide.
        if uses and not isinstance(uses[0].module.table, SavedTable):
            lookups = _ops.plan(uses)
            future = lookups[0].backing.table.client.pull_many_async(
                [it.request() for it in lookups], zeros_for_missing=zeros_of(lookups)
            )
            ages = [(it.backing.steps, it.backing.writes) for it in lookups]
            self._prefetched.append(_Prefetch(lookups, future, ages))

    def _claim(self, lookups: list[Lookup]) -> list[Floats] | None:
        for prefetch in list(self._prefetched):
            ahead = prefetch.lookups
            if prefetch.is_too_old():
                self._prefetched.remove(prefetch)
            elif len(ahead) == len(lookups) and all(map(Lookup.asks_the_same_as, ahead, lookups)):
                self._prefetched.remove(prefetch)
                return prefetch.future.result()
        return None

    def _pull(self, uses: Sequence[Use]) -> list[torch.Tensor]:
        if not uses:
            return []
        if _ops.is_recorded():
            tensors = _ops.look_up(uses)
        elif torch._C._are_functorch_transforms_active():
            raise _ops.cannot_stand_alone("a function under torch.func")
        else:
            weights = [use.module._parameters.get("weight") for use in uses]
            lookups = _ops.plan(uses)
            for weight, lookup in zip(weights, lookups, strict=True):
                if getattr(weight, "backing", None) is not lookup.backing:
                    raise InvalidArgumentError(
                        f"the weight of {lookup.backing} was replaced, as torch.func, pruning and "
                        "nn.DataParallel do. They need a plain model: call sw.torch.to_torch()"
                    )
            pulled = self._claim(lookups) if self._prefetched else None
            tensors = attach(lookups, pull(lookups, pulled), weights)  # type: ignore[arg-type]
        return [
            tensor if use.finish is None else use.finish(tensor)
            for use, tensor in zip(uses, tensors, strict=True)
        ]

    def __getstate__(self) -> dict[str, Any]:
        # A future cannot be copied.
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "_prefetched": deque(maxlen=_MAX_PREFETCHES)}
