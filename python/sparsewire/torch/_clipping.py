"""Norms and bounds of gradients, of which each worker holds only its own share.

Clipping needs the gradient of all workers, so it waits for them. Logging must not wait, and takes
its norms with the same calls. So a norm starts as this worker's own, and remembers how it was
made. Only when it is used to scale something is it made again, from all workers' gradients.
"""

import math
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import InvalidArgumentError
from ._backing import Backing
from ._eager import never_compiled
from ._gradient import Part, can_push, merge, sum_by_key
from ._stand_in import GoesFirst, StandIn, name_of, plainly
from ._transfer import Floats
from ._workers import Peers, Rows

_SCALING = {
    "mul", "mul_", "multiply", "multiply_", "__mul__", "__rmul__", "__imul__", "div", "div_",
    "divide", "divide_", "true_divide", "__truediv__", "__itruediv__", "__idiv__", "_foreach_mul",
    "_foreach_mul_", "_foreach_div", "_foreach_div_",
}  # fmt: skip


def only_a_share(backing: Backing, what: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{what} would differ between ranks, because each holds only its own share of the "
        f"gradient of {backing}. Call optimizer.clip_grad_norm_(), or torch.nn.utils' "
        "clip_grad_norm_() or clip_grad_value_(), which take all ranks into account"
    )


def _norm(values: Any, order: float) -> float:
    tensor = torch.as_tensor(values, device="cpu")
    return float(torch.linalg.vector_norm(tensor, order, dtype=torch.float64)) if len(tensor) else 0


def _share(backings: Sequence[Backing]) -> Rows:
    """This worker's gradient for one table."""
    parts = [Part(*backing.gradient.summed()) for backing in backings]
    total = parts[0] if len(parts) == 1 else sum_by_key(merge(parts, backings[0].dim))
    return backings[0].table.name, total.keys, total.rows


def _add_up(peers: Peers, shares: Sequence[Rows]) -> list[tuple[Floats, Floats]]:
    """`Peers.add_up`. A share that cannot be sent stays as it is, and spoils the result."""
    sendable = [can_push(rows) for _, _, rows in shares]
    sent = [
        it if ok else (it[0], it[1][:0], it[2][:0]) for it, ok in zip(shares, sendable, strict=True)
    ]
    return [
        result if ok else (rows, np.ones(len(rows), np.float32))
        for result, ok, (_, _, rows) in zip(peers.add_up(sent), sendable, shares, strict=True)
    ]


def table_norms(tables: Sequence[Sequence[Backing]], order: float) -> list[float]:
    """The norm of each table's gradient over all workers. A table may have several weights."""
    norms, shares = [0.0] * len(tables), [_share(backings) for backings in tables]
    places: dict[object, list[int]] = {}
    for place, backings in enumerate(tables):
        first = backings[0]
        if first.peers() is None:
            norms[place] = _norm(shares[place][2], order)
        else:
            places.setdefault(first.table.client, []).append(place)
    for group in places.values():
        peers = tables[group[0]][0].peers()
        assert peers is not None
        # The workers that have a key each take an equal part of its row's weight in the norm.
        own = [
            _norm(sums if math.isinf(order) else sums / counts[:, None] ** (1 / order), order)
            for sums, counts in _add_up(peers, [shares[place] for place in group])
        ]
        everyone = peers.gather(own)
        for place, parts in zip(group, everyone.T, strict=True):
            norms[place] = _norm(parts, order) / tables[place][0].divisor(len(everyone))
    for backings in tables:
        for backing in backings:
            backing.gradient.was_read = False
    return norms


def clamp(backing: Backing, low: float | None, high: float | None) -> None:
    """Bounds each value of a table's gradient over all workers."""
    share, peers = _share([backing]), backing.peers()
    rows = share[2]
    backing.gradient.changes += 1
    if peers is None:
        torch.from_numpy(rows).clamp_(low, high)
        return
    ((sums, counts),) = _add_up(peers, [share])
    divisor = backing.divisor(len(peers.gather([])))
    rows[:] = np.clip(sums / divisor, low, high) * (divisor / counts[:, None])


@dataclass(eq=False)
class _Leaf:
    """The norm of one table's gradient."""

    backing: Backing
    order: float
    like: torch.Tensor
    # The gradient's count of changes when the norm was taken.
    changes: int
    exact: torch.Tensor | None = None

    def is_lost(self) -> bool:
        return self.exact is None and self.changes != self.backing.gradient.changes


@dataclass(eq=False)
class _Call:
    """A function, with `_Leaf`s and `_Call`s in place of the norms among its arguments."""

    func: Any
    arguments: Any
    leaves: dict[_Leaf, None]
    exact: torch.Tensor | None = None


def _exact(node: _Leaf | _Call) -> torch.Tensor:
    if node.exact is None:
        assert isinstance(node, _Call)
        args, kwargs = tree_map_only((_Leaf, _Call), lambda it: _exact(it).clone(), node.arguments)
        node.exact = node.func(*args, **kwargs)
    assert node.exact is not None
    return node.exact


class Norm(GoesFirst):
    """A value that derives from the norms of this worker's gradients."""

    _node: _Leaf | _Call
    _local: torch.Tensor

    @staticmethod
    def of(local: torch.Tensor, backing: Backing, order: float) -> "Norm":
        return Norm._wrap(local, _Leaf(backing, order, local, backing.gradient.changes))

    @staticmethod
    def _wrap(local: torch.Tensor, node: _Leaf | _Call) -> "Norm":
        norm = local.as_subclass(Norm)
        norm._local, norm._node = local, node
        return norm

    def _leaves(self) -> dict[_Leaf, None]:
        return self._node.leaves if isinstance(self._node, _Call) else {self._node: None}

    def _value(self) -> torch.Tensor:
        leaves = self._leaves()
        if leaves and all(leaf.exact is not None for leaf in leaves):
            self._local.copy_(_exact(self._node))
            self._node = _Call(None, None, {}, self._local)
        return self._local

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self._value().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._value().clone().__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(self._value(), spec)

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        arguments = tuple(args), kwargs or {}
        tensors = [it for it in tree_leaves(arguments) if isinstance(it, torch.Tensor)]
        norms = [it for it in tensors if isinstance(it, Norm)]
        if not norms:
            with plainly():
                return func(*args, **arguments[1])
        leaves = {leaf: None for norm in norms for leaf in norm._leaves() if leaf.exact is None}
        lost = next((leaf for leaf in leaves if leaf.is_lost()), None)
        others = [it for it in tensors if not isinstance(it, Norm)]
        name = name_of(func)
        if leaves and (
            _scales_a_gradient(name, args, others, next(iter(leaves)))
            or (name == "isnan" and _is_clipping())
        ):
            if lost is not None:
                raise only_a_share(lost.backing, "scaling by the norm of an earlier gradient")
            _settle(list(leaves))
            leaves = {}
        plain_args, plain_kwargs = tree_map_only(Norm, Norm._value, arguments)
        result = func(*plain_args, **plain_kwargs)
        is_target = bool(args) and isinstance(args[0], Norm) and result is args[0]._local
        if not leaves or type(result) is not torch.Tensor or any(result is it for it in others):
            return args[0] if is_target else result
        # What cannot be made again needs no history, which a running average would pile up.
        node = lost or _Call(func, tree_map_only(Norm, lambda it: it._node, arguments), leaves)
        if is_target:
            args[0]._node = node
            return args[0]
        return Norm._wrap(result, node)


def _scales_a_gradient(
    name: str, args: Sequence[Any], others: list[torch.Tensor], leaf: _Leaf
) -> bool:
    """`others` are the operands that are no norms."""
    if name not in _SCALING or not others:
        return False
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    target = args[0][0] if isinstance(args[0], list | tuple) else args[0]
    if any(isinstance(it, StandIn) for it in others):
        return True
    if is_in_place and not isinstance(target, Norm) and target.dim():
        return True
    grads = (it.grad for owner in leaf.backing.optimizers for it in owner._dense_parameters())
    return any(grad is it for grad in grads for it in others)


def _is_clipping() -> bool:
    """Whether PyTorch's `clip_grad_norm_` is a caller. With `error_if_nonfinite` it may raise
    before it scales anything, and then has to on every rank."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "clip_grad_norm_" for frame, _ in frames)


def _settle(leaves: list[_Leaf]) -> None:
    for order in dict.fromkeys(leaf.order for leaf in leaves):
        group = [leaf for leaf in leaves if leaf.order == order]
        backings = list(dict.fromkeys(leaf.backing for leaf in group))
        norms = dict(zip(backings, table_norms([[it] for it in backings], order), strict=True))
        for leaf in group:
            leaf.exact = torch.full_like(leaf.like, norms[leaf.backing])
