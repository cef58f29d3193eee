"""The stand-in that a module has as its `weight`: a parameter whose values are a table's rows."""

import copy
import itertools
import sys
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from .._native import Table
from ..errors import InvalidArgumentError
from ..optim import Optimizer
from . import _autograd
from ._backing import Backing
from ._grad import Grad, has_gradient, set_gradient
from ._lookup import Lookup, attach
from ._private import PrivateTable
from ._stand_in import Copy, Handler, StandIn, name_of, plainly
from ._transfer import Floats, Integers

_SAVE_INSTEAD = "Keep a checkpoint with sw.torch.save() instead"


def _detach(_func: Any, weight: "Rows") -> "Rows":
    rows = Rows._make(weight.backing)
    rows.backing.aliases[id(rows)] = rows
    return rows


def _set_data(_func: Any, weight: Any, value: torch.Tensor) -> Any:
    if not isinstance(weight, Rows):
        raise InvalidArgumentError("a tensor cannot share a table's memory: assign a clone()")
    if isinstance(value, Rows) and value.backing is weight.backing:
        return None
    if value.shape != weight.shape:
        raise InvalidArgumentError(
            f"{weight.backing} has shape {tuple(weight.shape)}, and cannot take "
            f"{tuple(value.shape)}: make another table, and call import_weights()"
        )
    if not isinstance(weight, Weight):
        raise InvalidArgumentError("assign to the `data` of the module's `weight` itself")
    values = value.detach().clone()
    # In PyTorch these keep the old values, from which programs restore the weight later.
    if aliases := list(weight.backing.aliases.values()):
        old = copy.deepcopy(weight).backing
        for alias in aliases:
            alias.backing = old
        weight.backing.aliases.clear()
    weight.detach().copy_(values)
    weight.moved(lambda it: it.to(value.device, value.dtype))
    return None


def _set_requires_grad(func: Any, weight: "Rows", *args: Any, **kwargs: Any) -> Any:
    if not isinstance(weight, Weight):
        if args[0] if args else kwargs.get("requires_grad", True):
            raise InvalidArgumentError(
                f"a second parameter cannot share the rows of {weight.backing}: use the module's "
                "`weight` itself, or a clone()"
            )
        return weight
    with plainly():
        func(weight, *args, **kwargs)
        weight.backing.trainable = weight.requires_grad
    return weight if name_of(func) == "requires_grad_" else None


def _convert(func: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
    """`to()` and the like, which fetch nothing if they change nothing."""
    if not isinstance(weight, Rows) or any(isinstance(it, StandIn) for it in args):
        return NotImplemented
    with plainly():
        converted = func(weight, *args, **kwargs)
    return converted if converted is weight or isinstance(converted, str) else NotImplemented


def _broadcast(_func: Any, weight: "Rows", **options: Any) -> Any:
    """All ranks read the same rows already."""
    if weight.backing.private is not None:
        return NotImplemented
    return dist.broadcast(torch.zeros(1, device=weight.backing.device), **options)


def _refuse(remedy: str) -> Handler:
    def handler(func: Any, *_args: Any, **_kwargs: Any) -> None:
        raise InvalidArgumentError(f"`{name_of(func)}` cannot work on a table's weight: {remedy}")

    return handler


class Rows(StandIn):
    """A bounded table's rows, or the stored ones of a sparse table in order of key.

    This is what `weight.data` and `weight.detach()` give.
    """

    _handlers: ClassVar[dict[str, Handler]] = {
        **dict.fromkeys(["data", "detach"], _detach),
        **dict.fromkeys(["requires_grad_", "requires_grad="], _set_requires_grad),
        **dict.fromkeys(["to", "type", "cpu", "cuda", "float", "double", "half"], _convert),
        **dict.fromkeys(["bfloat16", "contiguous"], _convert),
        "register_hook": _autograd.register_hook,
        "register_post_accumulate_grad_hook": _autograd.register_hook,
        **dict.fromkeys(
            ["resize_", "resize_as_", "set_", "t_", "transpose_", "squeeze_", "unsqueeze_"],
            _refuse("make another table, and call import_weights()"),
        ),
        "data=": _set_data,
        "broadcast": _broadcast,
        "grad": _autograd.grad,
        "backward": _autograd.backward,
        "share_memory_": lambda _func, weight: weight,
        "all_reduce": _refuse("all ranks share its rows, so leave it out"),
    }

    @property
    def grad(self) -> torch.Tensor | None:  # type: ignore[override]
        return None

    def _count(self) -> int:
        return self.backing.count()

    def _keys(self) -> Integers:
        return self.backing.stored_keys()

    def _age(self) -> object:
        return self.backing.steps, self.backing.writes

    def _fetch(self, keys: Integers) -> torch.Tensor:
        backing = self.backing
        return torch.from_numpy(backing.read(keys)).to(backing.device, backing.dtype)

    def _store(self, copy: Copy, operation: str) -> None:
        backing = self.backing
        if copy.whole and backing.rows is None and backing.private is None and operation != "copy_":
            raise InvalidArgumentError(
                f"`{operation}` cannot reach the keys that sparse {backing} has yet to store. Give "
                "the table an initializer such as sw.Normal(std=0.01), or change weight.data[keys]"
            )
        backing.write("edit", copy.keys, copy.tensor)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


# The weight that a new module on a table is tied to, by client, table and whether it is trainable
# and read-only.
_tied: "weakref.WeakValueDictionary[tuple[int, str, bool, bool], Weight]" = (
    weakref.WeakValueDictionary()
)


class Weight(Rows, nn.Parameter):
    """The parameter that stands for a table. Its `grad` stands for what backward has left."""

    def __new__(cls, backing: Backing) -> "Weight":
        backing.device = torch.empty(0, device=backing.device).device
        weight = cls._make(backing, backing.trainable)
        backing.weight, backing.has_hooks = weakref.ref(weight), False
        table = backing.table
        _tied[id(table.client), table.name, backing.trainable, backing.read_only] = weight
        return weight

    @staticmethod
    def of(
        table: Table, device: torch.device, dtype: torch.dtype, trainable: bool, read_only: bool
    ) -> "Weight":
        """The weight that other modules have on `table` if it is of this kind, or a new one."""
        weight = _tied.get((id(table.client), table.name, trainable, read_only))
        if weight is not None:
            it = weight.backing
            place = torch.empty(0, device=device).device
            is_alike = (it.device, it.dtype, it.trainable) == (place, dtype, trainable)
            if is_alike and it.table.spec == table.spec:
                it.table = table
                return weight
        return Weight(Backing(table, device, dtype, trainable, read_only))

    def moved(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Weight":
        """The weight after a module's `to()`. As in PyTorch, it is the same object if it can be."""
        backing = self.backing
        # A tied module may have replaced it already.
        latest = backing.weight()
        weight = latest if isinstance(latest, Weight) else self
        with torch.no_grad():
            probe = convert(torch.empty(0, device=backing.device, dtype=backing.dtype))
        if (probe.device, probe.dtype) == (backing.device, backing.dtype):
            return weight
        backing.device, backing.dtype = probe.device, probe.dtype
        empty = Rows._make(backing)
        with plainly():
            is_compatible = torch._has_compatible_shallow_copy_type(weight, empty)
            if is_compatible:
                weight.data = empty
        return weight if is_compatible else Weight(backing)

    @property
    def grad(self) -> torch.Tensor | None:
        return Grad.of(self.backing) if has_gradient(self.backing) else None

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        set_gradient(self.backing, value)

    @grad.deleter
    def grad(self) -> None:
        set_gradient(self.backing, None)

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        # An optimizer asks this of each parameter that it is given, and has no hook for that.
        caller = sys._getframe(1)
        if caller.f_code.co_name == "add_param_group":
            optimizer = caller.f_locals.get("self")
            hooks = getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None)
            if optimizer is not None and hooks is not None and _make_room not in hooks.values():
                optimizer.register_load_state_dict_pre_hook(_make_room)
        return True

    def __hash__(self) -> int:
        return id(self)

    def _fetch(self, keys: Integers) -> torch.Tensor:
        lookup = Lookup(self.backing, keys, keys.shape, self.backing.device)
        return attach([lookup], [super()._fetch(keys)], [self])[0]

    def _contents(self, what: str) -> tuple[Any, ...]:
        backing, table = self.backing, self.backing.table
        backing.check_size(what, _SAVE_INSTEAD)
        keys = backing.stored_keys()
        options = backing.dtype, backing.trainable, backing.persistent, dict(backing.padding)
        # In a tensor, the device follows `torch.load`'s map_location.
        place = torch.empty(0, device=backing.device)
        rows = torch.from_numpy(backing.read(keys))
        stored = table.spec, table.optimizer(), torch.from_numpy(keys), rows
        return *stored, place, *options, backing.is_converted

    def __deepcopy__(self, memo: Any) -> "Weight":
        if id(self) not in memo:
            memo[id(self)] = private_weight(*self._contents("A copy of the model"))
            memo[id(self)].backing.original = weakref.ref(self.backing)
        result: Weight = memo[id(self)]
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return private_weight, self._contents("Pickling the model")


class Blank(nn.Parameter):
    """What is left in a weight's place in an optimizer of PyTorch's."""


def _make_room(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
    """Lets an optimizer that holds weights load a state dict that has no places for them."""
    groups = saved["param_groups"]
    places = [
        [isinstance(it, Weight | Blank) for it in group["params"]]
        for group in optimizer.param_groups
    ]
    if [len(group["params"]) for group in groups] != [it.count(False) for it in places]:
        return None
    unused, padded = itertools.count(-1, -1), []
    for group, are_weights in zip(groups, places, strict=True):
        numbers = iter(group["params"])
        params = [next(unused if is_weight else numbers) for is_weight in are_weights]
        padded.append({**group, "params": params})
        padded[-1].pop("param_names", None)
    return {**saved, "param_groups": padded}


def private_weight(
    spec: dict[str, Any],
    optimizer: Optimizer | None,
    keys: torch.Tensor,
    rows: torch.Tensor,
    place: torch.Tensor,
    dtype: torch.dtype,
    trainable: bool,
    persistent: bool,
    padding: dict[int, Floats],
    is_converted: bool,
) -> Weight:
    """A weight on a table of this process's own. Pickled models name this function."""
    private = PrivateTable(spec, optimizer)
    backing = Backing(private.table, place.device, dtype, trainable)
    backing.private, backing.persistent, backing.padding = private, persistent, padding
    backing.is_converted = is_converted
    backing.assign(np.asarray(keys.cpu()), rows)
    return Weight(backing)


def _refuse_to_share(weight: Weight) -> Any:
    raise InvalidArgumentError(
        f"{weight.backing} cannot go to another process inside a model: call sw.connect() there, "
        "and build the model on its own client"
    )


# PyTorch shares a parameter's memory with the other process, where pickling would make a copy.
ForkingPickler.register(Weight, _refuse_to_share)
