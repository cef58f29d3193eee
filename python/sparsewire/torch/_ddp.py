"""Tables under DistributedDataParallel, which averages the rest of the model's gradients."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from .._native import Client
from ._weight import Weight
from ._workers import has_peers


class Replicas:
    """The processes that hold one model each, and take every step together."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self.group = group
        self.size = dist.get_world_size(group)
        # Inside `join()`, where ranks may run out of batches.
        self.is_joining = False
        self.divides_by_size = True

    def are_workers_of(self, client: Client) -> bool:
        return has_peers(client) and client.num_workers == self.size

    def divisor(self, present: int) -> int:
        return self.size if self.is_joining and self.divides_by_size else present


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
        self._replicas.is_joining = False
        for client in self._clients:
            client.barrier()
        self._inner.post_hook(is_last_joiner)


class _JoinHookFactory:
    """Takes the place of one model's `join_hook`. Unlike a closure, it can be pickled with it."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._model = model

    def __call__(self, **options: Any) -> JoinHook:
        model = self._model
        hook: JoinHook = type(model).join_hook(model, **options)
        backings = [it.backing for it in model.parameters() if isinstance(it, Weight)]
        replicas = next((it.replicas for it in backings if it.replicas is not None), None)
        if replicas is None:
            return hook
        replicas.is_joining = True
        replicas.divides_by_size = options.get("divide_by_initial_world_size", True)
        clients = dict.fromkeys(it.table.client for it in backings)
        return _Join(hook, replicas, [it for it in clients if replicas.are_workers_of(it)])


def _on_wrapping(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    """Sees a model go into DistributedDataParallel, before that looks at its parameters."""
    if name != "module" or model is None or not isinstance(parent, DistributedDataParallel):
        return
    parameters = dict(model.named_parameters(remove_duplicate=False))
    weights = {path: it for path, it in parameters.items() if isinstance(it, Weight)}
    if not weights:
        return
    ignored = parent.parameters_to_ignore
    others = (it for path, it in parameters.items() if path not in weights and path not in ignored)
    # The servers combine the tables' gradients. But DDP needs a parameter, so a model that has no
    # others leaves it the stand-ins, which are one number each.
    if any(parameter.requires_grad for parameter in others):
        ignored.update(weights, (f".{path}" for path in weights))
    replicas = Replicas(parent.process_group)
    if replicas.size > 1:
        for weight in weights.values():
            weight.backing.replicas = replicas
        parent.join_hook = _JoinHookFactory(parent)  # type: ignore[method-assign]


nn.modules.module.register_module_module_registration_hook(_on_wrapping)
