"""The stand-in that `weight.grad` gives."""

import copy
import weakref
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist

from ..errors import InvalidArgumentError
from ._backing import Backing
from ._clipping import Norm, clamp, only_a_share
from ._eager import never_compiled
from ._gradient import Part, sum_by_key
from ._stand_in import Copy, Handler, StandIn, name_of
from ._transfer import CPU, Integers
from ._workers import InGroup, Peers

# Changes that come to the same on each worker's share as on the sum.
_LINEAR = frozenset(
    ["zero_", "mul_", "div_", "neg_", "__imul__", "__itruediv__", "__idiv__", "__setitem__"]
)


@never_compiled
def has_gradient(backing: Backing) -> bool:
    """Whether `weight.grad` is not None.

    Among several workers that holds after any backward pass, since another one may have used the
    table. Clipping and loss scaling then involve the same tables on all of them.
    """
    if backing.gradient.exists:
        return True
    if not backing.trainable or not backing.optimizers or backing.peers() is None:
        return False
    return any(optimizer._has_gradients() for optimizer in backing.optimizers)


@never_compiled
def set_gradient(backing: Backing, value: torch.Tensor | None, in_place: bool = False) -> None:
    if isinstance(value, Grad) and value.backing is backing:
        return
    if value is None:
        backing.gradient.clear()
        return
    if isinstance(value, Grad):
        keys, rows = copy.deepcopy(value.backing.gradient.summed())
    elif value.is_sparse:
        keys, rows = (
            value._indices()[0].numpy(force=True),
            value._values().float().numpy(force=True),
        )
        part = sum_by_key(Part(keys, rows))
        keys, rows = part.keys, part.rows
    else:
        keys, rows = _dense_gradient(backing, value)
    if rows.shape[1:] != (backing.dim,):
        raise InvalidArgumentError(f"expected a gradient with {backing.dim} columns for {backing}")
    if len(keys) and backing.gradient.was_read:
        raise only_a_share(backing, "assigning to the gradient")
    backing.gradient.zero() if in_place else backing.gradient.clear()
    backing.gradient.replace(keys, rows)


def _dense_gradient(backing: Backing, value: torch.Tensor) -> tuple[Any, Any]:
    matrix = value.detach().float().numpy(force=True)
    places = np.flatnonzero(matrix.any(axis=-1))
    keys = backing.gradient.summed()[0] if backing.rows is None else None
    if matrix.ndim != 2 or (keys is None and len(matrix) != backing.rows):
        raise InvalidArgumentError(f"a gradient of shape {matrix.shape} does not fit {backing}")
    if keys is not None and len(places) and len(matrix) != len(keys):
        raise InvalidArgumentError(
            f"{backing} is sparse, so a dense gradient does not tell its keys: assign a "
            "torch.sparse_coo_tensor, or call table.push()"
        )
    return places if keys is None else keys[places], matrix[places]


def _itself(_func: Any, grad: Any, *_args: Any, **_kwargs: Any) -> Any:
    return grad if isinstance(grad, Grad) else NotImplemented


def _zero(_func: Any, grad: "Grad") -> "Grad":
    grad.backing.gradient.zero()
    return grad


def _scale(func: Any, grad: Any, factor: Any = None, **options: Any) -> Any:
    if not isinstance(grad, Grad) or options:
        return NotImplemented
    if grad.backing.gradient.was_read:
        raise only_a_share(grad.backing, "scaling a gradient by what was read from it")
    if isinstance(factor, torch.Tensor) and factor.numel() != 1:
        return NotImplemented
    value = torch.tensor(float(factor), dtype=torch.float64, device=CPU)
    grad.backing.gradient.scale(float(value if "mul" in name_of(func) else 1 / value))
    return grad


def _clamp(func: Any, grad: Any, min: Any = None, max: Any = None) -> Any:
    low, high = (None, min) if name_of(func) == "clamp_max_" and max is None else (min, max)
    if not isinstance(grad, Grad) or any(isinstance(it, torch.Tensor) for it in (low, high)):
        return NotImplemented
    if (low or 0) > 0 or (high or 0) < 0:
        return NotImplemented
    clamp(grad.backing, low, high)
    return grad


def _norm(func: Any, grad: Any, *args: Any, **options: Any) -> Any:
    order = args[0] if args else options.get("ord", options.get("p"))
    is_of_a_matrix = name_of(func) == "linalg_norm" and order not in (None, "fro")
    order = 2.0 if order in (None, "fro") else order
    if len(args) > 1 or options.get("dim") is not None or is_of_a_matrix:
        return NotImplemented
    if not isinstance(grad, Grad) or isinstance(order, str) or order <= 0:
        return NotImplemented
    backing = grad.backing
    rows = backing.gradient.summed()[1]
    values = torch.from_numpy(rows if len(rows) else np.zeros((1, 1), np.float32))
    local = func(values, *args, **options).to(backing.device, options.get("dtype") or grad.dtype)
    if backing.peers() is None:
        return local
    backing.gradient.was_read = True
    return Norm.of(local, backing, float(order))


def _as_sparse(func: Any, grad: "Grad") -> Any:
    backing = grad.backing
    keys, rows = (torch.from_numpy(array.copy()) for array in backing.gradient.summed())
    backing.gradient.was_read = backing.peers() is not None
    count = backing.rows or (int(keys[-1]) + 1 if len(keys) else 0)
    if len(keys) and (keys[0] < 0 or count * backing.dim >= 2**63):
        raise InvalidArgumentError(
            f"the keys of {backing} do not fit a sparse tensor: read weight.grad[keys]"
        )
    shape = count, backing.dim
    sparse = torch.sparse_coo_tensor(keys[None], rows, shape, check_invariants=False).coalesce()
    return func(sparse.to(backing.device, backing.dtype))


def _all_reduce(_func: Any, grad: "Grad", **options: Any) -> Any:
    """The servers combine the workers' gradients, so this only sets the factor."""
    backing, operation = grad.backing, options.get("op", dist.ReduceOp.SUM)
    size = dist.get_world_size(options.get("group"))
    is_sum = operation == dist.ReduceOp.SUM
    if not (is_sum or operation == dist.ReduceOp.AVG):
        raise InvalidArgumentError(f"the gradients of {backing} can only be summed or averaged")
    backing.gradient.scale(backing.divisor(size) / (1 if is_sum else size))
    if not options.get("async_op"):
        return None
    return dist.all_reduce(torch.zeros(1, device=backing.device), **options)


def _unscale(
    func: Any, grads: list[torch.Tensor], found_inf: torch.Tensor, inverse: torch.Tensor
) -> None:
    """A GradScaler's pass over the gradients. An overflow on any rank counts on all."""
    if found_inf.is_cpu and torch.cuda.is_initialized():
        # A scaler on a GPU has copied its values here without waiting.
        torch.cuda.synchronize()
    if plain := [grad for grad in grads if not isinstance(grad, Grad)]:
        func(plain, found_inf, inverse)
    backings = [grad.backing for grad in grads if isinstance(grad, Grad)]
    factor = float(inverse)
    for backing in backings:
        # Another optimizer over all of the model's parameters may have been here before.
        if factor != 1 and not backing.gradient.is_unscaled:
            backing.gradient.scale(factor)
            backing.gradient.is_unscaled = True
    optimizers = {optimizer for backing in backings for optimizer in backing.optimizers}
    overflowed = (
        bool(found_inf)
        or not all(
            backing.gradient.can_push() if factor != 1 else backing.gradient.is_finite()
            for backing in backings
        )
        or any(optimizer._dense_has_overflowed() for optimizer in optimizers)
    )
    peers: Peers | None = next(filter(None, (backing.peers() for backing in backings)), None)
    is_wrapped = any(backing.replicas is not None for backing in backings)
    if peers is None and not is_wrapped and dist.is_available() and dist.is_initialized():
        peers = InGroup(next((optimizer._process_group for optimizer in optimizers), None))
    if peers is not None:
        overflowed = peers.vote(overflowed)[1]
    if overflowed:
        found_inf.fill_(1)
        for optimizer in optimizers:
            optimizer._note_skipped_step()


class Grad(StandIn):
    """A bounded table's has the weight's shape. A sparse one's has a row for each key it holds."""

    _handlers: ClassVar[dict[str, Handler]] = {
        **dict.fromkeys(["data", "detach", "detach_", "requires_grad_"], _itself),
        **dict.fromkeys(["mul_", "div_", "__imul__", "__itruediv__", "__idiv__"], _scale),
        **dict.fromkeys(["clamp_", "clip_", "clamp_min_", "clamp_max_"], _clamp),
        **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm"], _norm),
        **dict.fromkeys(["coalesce", "indices", "values", "_indices", "_values"], _as_sparse),
        "_nnz": _as_sparse,
        "data=": lambda _func, grad, value: set_gradient(grad.backing, value, in_place=True),
        "zero_": _zero,
        "all_reduce": _all_reduce,
        "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    }

    @staticmethod
    @never_compiled
    def of(backing: Backing) -> "Grad":
        held = backing.gradient.stand_in
        grad: Grad | None = None if held is None else held()
        if grad is None:
            grad = Grad._make(backing)
            backing.gradient.stand_in = weakref.ref(grad)
        return grad

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        # The rows are float32, and a GradScaler refuses a gradient that it takes for float16.
        return torch.float32 if self.backing.dtype is torch.float16 else self.backing.dtype

    def _count(self) -> int:
        return len(self._keys()) if self.backing.rows is None else self.backing.rows

    def _keys(self) -> Integers:
        backing = self.backing
        return backing.gradient.summed()[0] if backing.rows is None else backing.stored_keys()

    def _age(self) -> object:
        # A view of a gradient is fetched again at every use.
        return object()

    def _fetch(self, keys: Integers) -> torch.Tensor:
        backing = self.backing
        own_keys, own_rows = backing.gradient.summed()
        rows = np.zeros((len(keys), backing.dim), np.float32)
        _, wanted, own = np.intersect1d(keys, own_keys, assume_unique=True, return_indices=True)
        rows[wanted] = own_rows[own]
        backing.gradient.was_read = backing.peers() is not None
        return torch.from_numpy(rows).to(backing.device, backing.dtype)

    def _store(self, copy: Copy, operation: str) -> None:
        backing, gradient = self.backing, self.backing.gradient
        if backing.peers() is not None and operation not in _LINEAR:
            raise only_a_share(backing, f"`{operation}`")
        gradient.was_read = False
        gradient.changes += 1
        keys, rows = gradient.summed()
        changed = copy.tensor.float().numpy(force=True)
        # A lazy optimizer steps the keys that have a gradient, so the others must not gain one.
        kept, taken = ~np.isin(keys, copy.keys), np.isin(copy.keys, keys) | changed.any(axis=1)
        keys = np.concatenate([keys[kept], copy.keys[taken]])
        order = np.argsort(keys)
        gradient.replace(keys[order], np.concatenate([rows[kept], changed[taken]])[order])

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)
