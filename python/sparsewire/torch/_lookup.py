"""One use of a table in a forward pass, and its node in the autograd graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from .._native import Bags, Table
from . import _transfer
from ._backing import Backing
from ._eager import never_compiled
from ._gradient import Part
from ._transfer import CPU, Floats, Integers

# The number of the backward pass that is running.
this_backward = torch._C._current_graph_task_id


@dataclass(slots=True, eq=False)
class Lookup:
    """What to pull. The arrays are private copies, since callers reuse their buffers."""

    backing: Backing
    # One axis.
    keys: Integers
    # The result's, without the last axis.
    shape: tuple[int, ...]
    device: torch.device
    offsets: Integers | None = None
    mode: Literal["sum", "mean"] = "sum"
    weights: Floats | None = None
    # Without offsets: a key that gets no gradient.
    padding: int | None = None
    zeros_for_missing: bool = False

    def request(self) -> tuple[Table, Integers, Bags | None]:
        bags = None if self.offsets is None else Bags(self.offsets, self.mode, self.weights)
        return self.backing.table, self.keys, bags

    def asks_the_same_as(self, other: "Lookup") -> bool:
        def same(a: NDArray[Any] | None, b: NDArray[Any] | None) -> bool:
            return a is b if a is None or b is None else np.array_equal(a, b)

        return (
            self.backing is other.backing
            and self.mode == other.mode
            and self.zeros_for_missing == other.zeros_for_missing
            and same(self.keys, other.keys)
            and same(self.offsets, other.offsets)
            and same(self.weights, other.weights)
        )

    def part(self, rows: Floats) -> Part:
        """The gradient that `rows` are for the result."""
        if self.padding is None:
            return Part(self.keys, rows, self.offsets, self.mode, self.weights)
        # Each position becomes a bag, which is empty for padding.
        real = self.keys != self.padding
        return Part(self.keys[real], rows, np.cumsum(real) - real)


def zeros_of(lookups: Sequence[Lookup]) -> bool | list[bool]:
    """The `zeros_for_missing` of a pull."""
    zeros = [it.zeros_for_missing for it in lookups]
    return zeros if True in zeros else False


def pull(lookups: Sequence[Lookup], pulled: Sequence[Floats] | None = None) -> list[torch.Tensor]:
    """The results of lookups of one client, in one round trip, or from rows that are `pulled`."""
    device = lookups[0].device
    shapes = [
        (len(it.keys if it.offsets is None else it.offsets), it.backing.dim) for it in lookups
    ]
    values = sum([rows * dim for rows, dim in shapes])
    staged = _transfer.is_remote(device) and all(it.device == device for it in lookups)
    # One block for all: the allocator keeps that, where it would give many smaller ones back to
    # the system at every step.
    block = _transfer.host_block(values, device) if staged else None
    if pulled is None:
        memory = _transfer.aligned(values) if block is None else block.numpy()
        requests = [lookup.request() for lookup in lookups]
        client, out = requests[0][0].client, _transfer.cut(memory, shapes)
        pulled = client.pull_many(requests, out, zeros_for_missing=zeros_of(lookups))
    elif block is not None:
        copies = _transfer.cut(block.numpy(), shapes)
        for copy, rows in zip(copies, pulled, strict=True):
            np.copyto(copy, rows)
        pulled = copies

    tensors = []
    for lookup, rows in zip(lookups, pulled, strict=True):
        backing = lookup.backing
        if lookup.padding is not None:
            backing.hide_padding(lookup.padding, lookup.keys, rows)
        if block is None:
            if len(lookup.shape) != 1:
                rows = rows.reshape(*lookup.shape, backing.dim)
            tensor = torch.from_numpy(rows)
            if backing.dtype is not torch.float32 or lookup.device != CPU:
                tensor = tensor.to(lookup.device, backing.dtype)
            tensors.append(tensor)
    if block is None:
        return tensors
    tensors = _transfer.upload(block, [(*it.shape, it.backing.dim) for it in lookups], device)
    return [tensor.to(it.backing.dtype) for tensor, it in zip(tensors, lookups, strict=True)]


@never_compiled
def accumulate(
    lookups: Sequence[Lookup], grads: Sequence[torch.Tensor | None], sets_aside: bool = False
) -> None:
    """Adds the gradients of the results to those of the tables, or sets them aside until autograd
    comes to each weight."""
    remote: dict[torch.device, list[tuple[Lookup, torch.Tensor]]] = {}
    for lookup, grad in zip(lookups, grads, strict=True):
        backing = lookup.backing
        if grad is None or not backing.trainable:
            continue
        backing.check_writable("a backward pass")
        if _transfer.is_remote(lookup.device):
            remote.setdefault(lookup.device, []).append((lookup, grad))
            continue
        is_plain = grad.dtype is torch.float32 and not grad.requires_grad
        rows = grad.numpy() if is_plain else grad.float().numpy(force=True)
        if rows.ndim != 2:
            rows = rows.reshape(-1, rows.shape[-1])
        if sets_aside or backing.has_hooks:
            backing.gradient.set_aside(this_backward(), lookup.part(rows.copy()))
        else:
            backing.gradient.add_copy(lookup.part(rows))
    for pairs in remote.values():
        arrays, arrivals = _transfer.download([grad for _, grad in pairs])
        for (lookup, _), rows in zip(pairs, arrays, strict=True):
            gradient = lookup.backing.gradient
            if sets_aside or lookup.backing.has_hooks:
                gradient.set_aside(this_backward(), lookup.part(rows), *arrivals)
            else:
                gradient.add(lookup.part(rows), *arrivals)


class _Rows(torch.autograd.Function):
    """One node for all the tables of a call. Their weights are its inputs."""

    @staticmethod
    def forward(
        ctx: Any, results: tuple[list[Lookup], list[torch.Tensor]], *_weights: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        # An output that was not used must not become a zero gradient, which would move Adam's rows.
        ctx.set_materialize_grads(False)
        ctx.lookups, tensors = results
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, ...]:
        accumulate(ctx.lookups, grads)
        return (None,) * (1 + len(grads))


def attach(
    lookups: Sequence[Lookup], tensors: list[torch.Tensor], weights: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """`tensors`, with those of tables that are not frozen made part of the autograd graph."""
    if not torch.is_grad_enabled():
        return tensors
    places = [place for place, lookup in enumerate(lookups) if lookup.backing.trainable]
    if len(places) == len(lookups):
        return list(_Rows.apply((lookups, tensors), *weights))
    if places:
        results = [lookups[place] for place in places], [tensors[place] for place in places]
        attached = _Rows.apply(results, *[weights[place] for place in places])
        for place, tensor in zip(places, attached, strict=True):
            tensors[place] = tensor
    return tensors
