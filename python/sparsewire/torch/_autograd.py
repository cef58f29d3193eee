"""The parts of autograd that name a weight: hooks on it, and asking for its gradient."""

import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

from ..errors import InvalidArgumentError
from ._backing import Backing, all_backings
from ._grad import Grad, set_gradient
from ._gradient import Gradient
from ._lookup import this_backward
from ._stand_in import StandIn, name_of, plainly


class _Hooks:
    """Runs when autograd comes to a weight, where every lookup has set its gradient aside."""

    def __init__(self, weight: StandIn) -> None:
        self._weight = weakref.ref(weight)
        self.before: OrderedDict[int, Any] = OrderedDict()
        self.after: OrderedDict[int, Any] = OrderedDict()

    def __call__(self, _grad: torch.Tensor | None) -> None:
        weight = self._weight()
        if weight is None:
            return
        backing = weight.backing
        own = backing.with_gradient(backing.gradient.take_aside(this_backward()))
        if not own.gradient.exists:
            return
        for hook in list(self.before.values()):
            changed = hook(Grad.of(own))
            if changed is not None:
                set_gradient(own, changed)
        # A hook may have kept what it was given.
        backing.gradient.absorb(own.gradient.copy())
        for hook in list(self.after.values()):
            hook(weight)


def register_hook(func: Any, weight: Any, hook: Any) -> RemovableHandle:
    if not hasattr(weight, "hooks"):
        with plainly():
            hooks = _Hooks(weight)
            torch.Tensor.register_hook(weight, hooks)  # type: ignore[no-untyped-call]
        weight.hooks, weight.backing.has_hooks = hooks, True
    registry = weight.hooks.before if name_of(func) == "register_hook" else weight.hooks.after
    handle = RemovableHandle(registry)
    registry[handle.id] = hook
    return handle


@contextmanager
def _diverted(weights: Sequence[StandIn], but: Sequence[StandIn]) -> Iterator[None]:
    """Keeps a backward pass from adding to the tables of the clients of `weights`.

    A collection is one node of the graph, which gives all of its tables their gradients.
    """
    clients, spared = {it.backing.table.client for it in weights}, {it.backing for it in but}
    kept: dict[Backing, Gradient] = {}
    for backing in all_backings():
        if backing.table.client in clients and backing not in spared:
            kept[backing], backing.gradient = backing.gradient, Gradient(backing.dim)
    try:
        yield
    finally:
        for backing, gradient in kept.items():
            backing.gradient = gradient


def _edges(inputs: Any) -> Any:
    with plainly():
        return tree_map_only(StandIn, torch.autograd.graph.get_gradient_edge, inputs)


def backward(func: Any, *args: Any, inputs: Any = None, **options: Any) -> Any:
    """`backward(inputs=...)`."""
    weights = [it for it in tree_leaves(inputs) if isinstance(it, StandIn)]
    if not weights:
        return NotImplemented
    with _diverted(weights, but=weights):
        return func(*args, inputs=_edges(tree_leaves(inputs)), **options)


def grad(func: Any, outputs: Any, inputs: Any = (), **options: Any) -> Any:
    """`torch.autograd.grad`."""
    weights = [it for it in inputs if isinstance(it, StandIn)]
    if not weights:
        return NotImplemented
    if options.get("create_graph") or options.get("is_grads_batched"):
        raise InvalidArgumentError(
            f"the gradient of {weights[0].backing} cannot be differentiated or batched: ask for "
            "that of the module's output, or call sw.torch.to_torch()"
        )
    materializes = options.pop("materialize_grads", False)
    with _diverted(weights, but=()):
        results = list(func(outputs, _edges(tuple(inputs)), **{**options, "allow_unused": True}))
        for place, it in enumerate(inputs):
            if isinstance(it, StandIn):
                gradient = it.backing.gradient
                if gradient.exists or materializes:
                    results[place] = Grad.of(it.backing.with_gradient(gradient))
            elif results[place] is None and materializes:
                results[place] = torch.zeros_like(it)
    if not options.get("allow_unused") and any(result is None for result in results):
        raise RuntimeError(
            "an input was not used in the graph: pass allow_unused=True to allow that"
        )
    return tuple(results)
