"""Tables under DistributedDataParallel, which averages the rest of the model's gradients."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from .._native import Client
from ._backing import all_backings
from ._weight import Weight
from ._workers import has_peers

if TYPE_CHECKING:
    from ._optimizer import Optimizer


class Replicas:
    """The processes that hold one model each, and take every step together."""

    def __init__(self, model: DistributedDataParallel, group: "dist.ProcessGroup | None") -> None:
        self._model = weakref.ref(model)
        self.group = group
        self.size = dist.get_world_size(group)
        # Between the making of a `join()` and its end.
        self.has_join = False
        self.divides_by_size = True

    def are_workers_of(self, client: Client) -> bool:
        return has_peers(client) and client.num_workers == self.size

    def _is_joining(self) -> bool:
        model = self._model()
        return self.has_join and model is not None and model._join_config.enable

    def would_all_answer(self) -> bool:
        """Whether a collective of our own is safe: not if a rank may have run out of batches."""
        return dist.is_initialized() and not self._is_joining()

    def divisor(self, present: int) -> int:
        return self.size if self.divides_by_size and self._is_joining() else present


class _Join(JoinHook):
    """Takes a rank that has run out of batches out of the rounds, until all have."""

    def __init__(self, inner: JoinHook, replicas: Replicas, clients: list[Client]) -> None:
        self._inner, self._replicas, self._clients = inner, replicas, clients
        self._has_finished = False

    def main_hook(self) -> None:
        if not self._has_finished:
            self._has_finished = True
            for client in self._clients:
                client.finish_rounds()
        self._inner.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._replicas.has_join = False
        for client in self._clients:
            client.barrier()
        self._inner.post_hook(is_last_joiner)


class _Link:
    """Ties tables to a parallel model, in the place of its `join_hook`.

    A copy of the model gets a copy of this, which ties the copied tables.
    """

    def __init__(
        self,
        model: DistributedDataParallel,
        weights: list[Weight],
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        self._model, self._weights = weakref.ref(model), weights
        self._replicas = Replicas(model, group)
        for weight in weights:
            weight.backing.replicas = self._replicas

    def __reduce__(self) -> Any:
        # Only a model in the default group can be copied.
        return _Link, (self._model(), self._weights)

    def __call__(self, **options: Any) -> JoinHook:
        model, replicas = self._model(), self._replicas
        assert model is not None
        for weight in self._weights:
            weight.backing.replicas = replicas
        replicas.has_join = True
        replicas.divides_by_size = options.get("divide_by_initial_world_size", True)
        clients = dict.fromkeys(weight.backing.table.client for weight in self._weights)
        hook = type(model).join_hook(model, **options)
        return _Join(hook, replicas, [it for it in clients if replicas.are_workers_of(it)])


# Parallel models without tables. The rest of an optimizer's model may have some.
_unlinked: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


def _link(model: DistributedDataParallel, weights: list[Weight]) -> None:
    model.join_hook = _Link(model, weights, model.process_group)  # type: ignore[method-assign]


def link_by_dense_part(optimizer: "Optimizer") -> None:
    """Ties an optimizer's tables to a parallel model that has only its dense parameters."""
    for model in list(_unlinked):
        if hasattr(model, "module"):
            _link_if_dense_part(model, model.module, optimizer)


def _link_if_dense_part(
    model: DistributedDataParallel, module: nn.Module, optimizer: "Optimizer"
) -> None:
    if not set(module.parameters()).isdisjoint(optimizer._dense_parameters()):
        _link(model, [it for group in optimizer._groups for it in group.entries["params"]])


def _expect_dense_gradients(model: DistributedDataParallel) -> None:
    """DDP expects a sparse gradient from a module with `sparse=True`, and a stand-in has none."""

    def build() -> tuple[list[torch.Tensor], list[bool]]:
        del model._build_params_for_reducer
        parameters, _ = model._build_params_for_reducer()
        return parameters, [False] * len(parameters)

    model._build_params_for_reducer = build  # type: ignore[method-assign]


def _on_wrapping(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    """Sees a model go into DistributedDataParallel, before that looks at its parameters."""
    if name != "module" or model is None or not isinstance(parent, DistributedDataParallel):
        return
    parameters = dict(model.named_parameters(remove_duplicate=False))
    weights = {path: it for path, it in parameters.items() if isinstance(it, Weight)}
    if dist.get_world_size(parent.process_group) > 1:
        if weights:
            _link(parent, list(weights.values()))
        else:
            _unlinked.add(parent)
            for optimizer in {it for backing in all_backings() for it in backing.optimizers}:
                _link_if_dense_part(parent, model, optimizer)
    ignored = parent.parameters_to_ignore
    others = (it for path, it in parameters.items() if path not in weights and path not in ignored)
    # The servers combine the tables' gradients. But DDP needs a parameter, so a model that has no
    # others leaves it the stand-ins, which are empty.
    if any(parameter.requires_grad for parameter in others):
        ignored.update(weights, (f".{path}" for path in weights))
    elif weights:
        _expect_dense_gradients(parent)
        for weight in weights.values():
            weight.backing.is_ddp_parameter = True


nn.modules.module.register_module_module_registration_hook(_on_wrapping)
