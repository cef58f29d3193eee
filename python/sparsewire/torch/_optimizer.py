"""The optimizer that pushes what backward has accumulated."""

import copy
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..errors import ArgumentTypeError, InvalidArgumentError, NotFiniteError
from . import _state
from ._backing import Backing
from ._clipping import table_norms
from ._ddp import link_by_dense_part
from ._eager import never_compiled
from ._groups import Leader, TableGroup
from ._state_view import State
from ._step import Stepper
from ._weight import Weight

StateDict = dict[str, Any]
# Weights, by the index of the group of `dense` that they follow.
_LedWeights = list[tuple[int | None, list[Weight]]]


def weights_of(model: nn.Module | Iterable[nn.Module]) -> list[Weight]:
    """The stand-ins of a model's tables, in order."""
    return [it for it in _parameters_of(model) if isinstance(it, Weight)]


def _parameters_of(model: nn.Module | Iterable[nn.Module]) -> list[torch.Tensor]:
    roots = [model] if isinstance(model, nn.Module) else list(model)
    if not all(isinstance(root, nn.Module) for root in roots):
        raise ArgumentTypeError("expected the model itself, or a list of modules, not parameters")
    return list(dict.fromkeys(parameter for root in roots for parameter in root.parameters()))


class Optimizer(torch.optim.Optimizer):
    """Pushes the gradients of the Sparsewire modules in `model`. The tables' own rules apply them.

    `dense` is the `torch.optim` optimizer of the rest of the model, and is then covered by every
    method here. It may have been given all of `model.parameters()`. `param_groups` has its groups,
    and then one for each distinct optimizer among the tables.

    `process_group` is where ranks agree on a `GradScaler`'s overflows if neither a synchronous
    table nor `DistributedDataParallel` ties them together.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module],
        dense: torch.optim.Optimizer | None = None,
        *,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        weights = weights_of(model)
        if not weights:
            raise InvalidArgumentError("the model has no modules from sparsewire.torch")
        if isinstance(dense, Optimizer) or not (dense is None or hasattr(dense, "param_groups")):
            raise ArgumentTypeError(
                f"dense must be one of torch.optim's optimizers, not {type(dense).__qualname__}"
            )
        groups = enumerate(() if dense is None else dense.param_groups)
        holders = {id(it): index for index, group in groups for it in group["params"]}
        by_leader: dict[int | None, list[Weight]] = {}
        for weight in weights:
            leader = holders.get(id(weight)) if weight.backing.is_converted else None
            by_leader.setdefault(leader, []).append(weight)
        self._set_up(list(by_leader.items()), dense, process_group)

    def _set_up(
        self,
        weights: _LedWeights,
        dense: torch.optim.Optimizer | None,
        process_group: "dist.ProcessGroup | None",
    ) -> None:
        # Lightning calls methods on a wrapper that forwards reads. So what changes later is kept
        # in containers.
        self.dense = dense
        self._process_group = process_group
        self._groups: list[TableGroup] = []
        self._backings: list[Backing] = []
        self._stepper = Stepper()
        # The tables that have optimizer state to lose.
        self._started: set[Backing] = set()
        for leader, some in weights:
            for group in self._add_tables(some):
                if dense is not None and leader is not None:
                    group.leader = Leader(dense, leader, group.entries)
        # The groups of `dense` as it was made, which are those of a model without tables.
        self._given = [] if dense is None else [list(it["params"]) for it in dense.param_groups]
        if dense is not None:
            self._take_over(dense)
            link_by_dense_part(self)
        first = {k: v for k, v in self._groups[0].entries.items() if k not in ("params", "tables")}
        has_dense = len(self.param_groups) > len(self._groups)
        # The base class's constructor would keep groups and state of its own.
        super().__setstate__({"defaults": dense.defaults if dense and has_dense else first})

    def _add_tables(self, weights: list[Weight]) -> list[TableGroup]:
        by_rule: dict[Any, list[Weight]] = {}
        for weight in weights:
            rule = weight.backing.table.optimizer()
            by_rule.setdefault((rule, weight.backing.read_only), []).append(weight)
            weight.backing.optimizers.add(self)
            self._backings.append(weight.backing)
        groups = [TableGroup(rule, members) for (rule, _), members in by_rule.items()]
        self._groups += groups
        for group in groups:
            self._stepper.add(group)
        return groups

    def _take_over(self, dense: torch.optim.Optimizer) -> None:
        """Takes the tables' weights out of `dense`."""
        held = []
        for group in dense.param_groups:
            is_ours = [
                isinstance(it, Weight) and it.backing in self._backings for it in group["params"]
            ]
            held += [it for it, ours in zip(group["params"], is_ours, strict=True) if ours]
            for key in {"params", "param_names"} & group.keys():
                group[key][:] = [
                    it for it, ours in zip(group[key], is_ours, strict=True) if not ours
                ]
        for weight in held:
            dense.state.pop(weight, None)
        zero_grad = _ZeroGrad(dense, self._backings, {weight.backing for weight in held})
        dense.zero_grad = zero_grad  # type: ignore[method-assign]

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        dense = () if self.dense is None else self.dense.param_groups
        return [*(it for it in dense if it["params"]), *(it.entries for it in self._groups)]

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[torch.Tensor, Any]:
        return State(self)

    @state.setter
    def state(self, state: MutableMapping[torch.Tensor, Any]) -> None:
        if not isinstance(state, State):
            self.state.clear()
            self.state.update(state)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters to `dense`, and the weights of tables to groups of their own."""
        given = param_group["params"]
        parameters = [given] if isinstance(given, torch.Tensor) else list(given)
        weights = [it for it in parameters if isinstance(it, Weight)]
        if any(weight.backing in self._backings for weight in weights):
            raise InvalidArgumentError(
                "the optimizer has every table of its model already, frozen ones too: change "
                "their entry in param_groups"
            )
        if others := [it for it in parameters if not isinstance(it, Weight)]:
            if self.dense is None:
                raise InvalidArgumentError("ordinary parameters need an optimizer: pass dense=")
            self.dense.add_param_group({**param_group, "params": others})
        for group in self._add_tables(weights):
            group.load(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Makes one push to each table that has a gradient."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if len(self._started) < len(self._backings):
            self._start()
        self._stepper.step(self.dense)
        return loss

    @never_compiled
    def _start(self) -> None:
        """As in the plain model, a new optimizer does not inherit an earlier one's state."""
        for backing in self._backings:
            if backing.is_converted and backing.steps and backing not in self._started:
                _state.write_state(backing, {})
        self._started.update(self._backings)

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        for backing in self._backings:
            if set_to_none:
                backing.gradient.clear()
            else:
                backing.gradient.zero()
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)

    @torch.no_grad()
    @never_compiled
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """`torch.nn.utils.clip_grad_norm_` for all that this optimizer steps. Every rank calls it.

        A table counts with the gradient that it will be stepped by, which combines all workers'.
        """
        order = float(norm_type)
        if not order > 0:
            raise InvalidArgumentError(f"norm_type must be above 0, not {norm_type}")
        tables = [it for group in self._groups for it in group.tables]
        tables = [it for it in tables if any(one.trainable or one.gradient.exists for one in it)]
        grads = self._dense_grads()
        device = grads[0].device if grads else self._backings[0].device
        norms = torch.tensor([0, *table_norms(tables, order)], dtype=torch.float32, device=device)
        norms[0] = nn.utils.get_total_norm(grads, order)
        total: torch.Tensor = torch.linalg.vector_norm(norms, order)
        if error_if_nonfinite and not total.isfinite():
            raise NotFiniteError(f"the gradients' norm of order {order} is {total.item()}")
        factor = (max_norm / (total + 1e-6)).clamp(max=1)
        for parameter in self._dense_parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(factor.to(parameter.grad.device))
        if (value := float(factor)) != 1:
            for backing in self._backings:
                backing.gradient.scale(value)
        return total

    @never_compiled
    def state_dict(self) -> StateDict:
        """PyTorch's form, with a snapshot of the state of each table that is `persistent`."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        saved = {"state": {}, "param_groups": []} if self.dense is None else self.dense.state_dict()
        state = dict(saved["state"])
        groups = [group for group in saved["param_groups"] if group["params"]]
        place = sum(len(group["params"]) for group in groups)
        for group in self._groups:
            group.catch_up()
            weights = group.entries["params"]
            groups.append({**group.entries, "params": list(range(place, place + len(weights)))})
            for weight in weights:
                backing = weight.backing
                if _state.is_included(backing) and backing.persistent and not backing.read_only:
                    state[place] = _state.read_state(backing)
                else:
                    state[place] = {_state.ON_SERVERS: True}
                place += 1
        result = {"state": state, "param_groups": groups}
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            changed = post_hook(self, result)
            result = result if changed is None else changed
        return result

    @never_compiled
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restores what `state_dict` gave, or what `dense` gave for a model without tables."""
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            changed = pre_hook(self, state_dict)
            state_dict = state_dict if changed is None else changed
        groups, states = state_dict.get("param_groups", []), state_dict.get("state", {})
        # For each parameter: its number in the state dict, and its group there.
        saved = {
            parameter: (number, group)
            for parameters, group in zip(self._layout_of(groups), groups, strict=True)
            for parameter, number in zip(parameters, group["params"], strict=True)
        }
        if self.dense is not None:
            self.dense.load_state_dict(self._dense_part(saved, states))
        for table_group in self._groups:
            weights = [weight for weight in table_group.entries["params"] if weight in saved]
            if weights:
                table_group.load(copy.deepcopy(saved[weights[0]][1]))
                if table_group.leader is not None:
                    table_group.leader.note_loaded()
            if len({repr(saved[weight][1].get("lr")) for weight in weights}) > 1:
                raise InvalidArgumentError(
                    "tables of one group were saved with different rates: give them different "
                    "optimizers"
                )
            for weight in weights:
                entry = states.get(saved[weight][0], {})
                self._started.add(weight.backing)
                if _state.is_included(weight.backing) and _state.ON_SERVERS not in entry:
                    self._load_table(table_group, weight.backing, entry)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    @staticmethod
    def _load_table(group: TableGroup, backing: Backing, entry: dict[str, Any]) -> None:
        if backing.read_only and not entry:
            return
        backing.check_writable("an optimizer")
        # A setting such as momentum decides what state there is.
        group.apply()
        _state.write_state(backing, entry)

    def _layout_of(self, saved: list[dict[str, Any]]) -> list[list[torch.Tensor]]:
        """The parameters that the groups of a state dict stand for."""
        sizes = [len(group["params"]) for group in saved]
        dense = [] if self.dense is None else [it["params"] for it in self.dense.param_groups]
        own = [group["params"] for group in self.param_groups]
        is_own = any("tables" in group for group in saved)
        for layout in [own] if is_own else [self._given, dense, own]:
            if [len(parameters) for parameters in layout] == sizes:
                return layout
        raise InvalidArgumentError(
            f"the state dict has parameter groups of sizes {sizes}, and this optimizer "
            f"{[len(it) for it in own]}. To load that of a model without tables, make `dense` as "
            "that model's optimizer was made"
        )

    def _dense_part(self, saved: dict[torch.Tensor, Any], states: dict[Any, Any]) -> StateDict:
        assert self.dense is not None
        state, groups = {}, []
        for group in self.dense.param_groups:
            numbers = [saved[parameter][0] for parameter in group["params"]]
            settings = saved[group["params"][0]][1] if numbers else group
            groups.append({k: v for k, v in settings.items() if k != "param_names"})
            groups[-1]["params"] = numbers
            state.update({number: states[number] for number in numbers if number in states})
        return {"state": state, "param_groups": groups}

    def _tables_were_loaded(self) -> None:
        """Call it when the servers have loaded the tables, whose optimizers may be others now."""
        for group in self._groups:
            group.follow(group.tables[0][0].table.optimizer())
        for backing in self._backings:
            backing.writes += 1
            backing.lent = None
        self._started.update(self._backings)

    def _dense_parameters(self) -> Iterator[torch.Tensor]:
        for group in () if self.dense is None else self.dense.param_groups:
            yield from group["params"]

    def _dense_grads(self) -> list[torch.Tensor]:
        grads = (it.grad for it in self._dense_parameters() if it.grad is not None)
        values = (grad.coalesce().values() if grad.is_sparse else grad for grad in grads)
        return [it for it in values if it.numel()]

    def _dense_has_overflowed(self) -> bool:
        return not nn.utils.get_total_norm(self._dense_grads(), math.inf).isfinite()

    def _has_gradients(self) -> bool:
        return any(backing.gradient.exists for backing in self._backings) or any(
            parameter.grad is not None for parameter in self._dense_parameters()
        )

    def _note_skipped_step(self) -> None:
        for backing in self._backings:
            backing.gradient.end_step(keep=self.dense is not None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        weights = [
            (None if group.leader is None else group.leader.index, group.entries["params"])
            for group in self._groups
        ]
        return _rebuild, (type(self), weights, self.dense, self.state_dict())


def _rebuild(
    kind: type[Optimizer],
    weights: _LedWeights,
    dense: torch.optim.Optimizer | None,
    state: StateDict,
) -> Optimizer:
    optimizer = kind.__new__(kind)
    optimizer._set_up(weights, dense, None)
    optimizer.load_state_dict(state)
    return optimizer


class _ZeroGrad:
    """The `zero_grad` of `dense`, which goes on clearing the weights that were taken from it.

    A program that clears only `dense` after a step does not mean the tables to step again, either.
    """

    def __init__(
        self, dense: torch.optim.Optimizer, backings: list[Backing], held: set[Backing]
    ) -> None:
        self._dense, self._backings, self._held = weakref.ref(dense), backings, held

    def __call__(self, set_to_none: bool = True) -> None:
        for backing in self._backings:
            gradient = backing.gradient
            if gradient.exists and (gradient.is_pushed or backing in self._held):
                gradient.clear() if set_to_none else gradient.zero()
        dense = self._dense()
        if dense is not None:
            type(dense).zero_grad(dense, set_to_none)
