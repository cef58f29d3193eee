"""The optimizer that pushes what backward has accumulated, and its part in loss scaling."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from .._native import Client, DenseTensor, Table
from ..errors import ArgumentTypeError, InvalidArgumentError
from ..optim import Replace
from ._lookup import CPU, Gradient, Push, merge
from ._modules import PullingModule, TableModule

# The synchronous tensor through which workers count their overflows.
_OVERFLOWS = "sparsewire.overflows"


class _StandIn(torch.Tensor):
    """The parameter that a `GradScaler` sees in place of the tables.

    A scaler reads each parameter's `grad`, checks that it is finite, and may unscale it in place.
    This one's is made when it is read: infinity if any rank has overflowed, and else 1. So every
    rank's scaler backs off together, and what is left in it is the factor for the real gradients.
    """

    read: Callable[[], torch.Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def grad(self) -> torch.Tensor:  # type: ignore[override]
        return self.read()


class Optimizer:
    """Pushes the gradients of the Sparsewire modules in `model`. The tables' own rules apply them.

    `dense` is the `torch.optim` optimizer of the rest of the model. If it is given, `step()` and
    `zero_grad()` cover it too, and a `GradScaler` steps or skips both together.

    With a scaler, call `scaler.step(optimizer)` on every rank. Ranks agree on an overflow through
    the servers if a table is synchronous, and else through `torch.distributed`, if that is
    initialized, in `process_group`.
    """

    # Has a GradScaler call `step()` even after an overflow, with `found_inf` and `grad_scale` set.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module],
        dense: torch.optim.Optimizer | None = None,
        *,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        roots = [model] if isinstance(model, nn.Module) else list(model)
        if not all(isinstance(root, nn.Module) for root in roots):
            raise ArgumentTypeError(
                "expected the model itself, or a list of modules, not parameters"
            )
        modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        self._pulling = [module for module in modules if isinstance(module, PullingModule)]
        self._modules = [module for module in modules if isinstance(module, TableModule)]
        if not self._modules:
            raise InvalidArgumentError("the model has no modules from sparsewire.torch")
        # Modules may share a table, also through different handles.
        self._users: dict[Client, dict[str, list[TableModule]]] = {}
        for module in self._modules:
            tables = self._users.setdefault(module.table.client, {})
            tables.setdefault(module.table.name, []).append(module)
        self.dense = dense
        self._roots = roots
        self._process_group = process_group
        self._overflows: DenseTensor | None = None
        self._factor: torch.Tensor | None = None
        self._stand_in = torch.empty(0, device=CPU).as_subclass(_StandIn)
        self._stand_in.read = self._read_factor

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """For `GradScaler`: the groups of `dense`, and one that stands for the tables."""
        return [*(self.dense.param_groups if self.dense else ()), {"params": [self._stand_in]}]

    def step(self) -> None:
        """Makes exactly one push to each table that is not frozen, empty if it was not used.

        The gradients are then gone, whether or not the push succeeds.
        """
        factor, self._factor = self._factor, None
        taken = [(it._gradients, rows) for it in self._modules for _, rows in it._gradients[:1]]
        pushes = {client: self._take(tables) for client, tables in self._users.items()}
        if getattr(self, "found_inf", False):
            return
        scale = getattr(self, "grad_scale", None)
        multiplier = 1.0 if factor is None else factor.item()
        if scale is not None:
            multiplier /= scale.item()
            for grad in self._dense_grads():
                grad.mul_(multiplier)

        if multiplier != 1.0:
            for _, _, rows, _ in (push for requests in pushes.values() for push in requests):
                rows *= multiplier
        for module in self._pulling:
            module._note_step()
        if self.dense is None:
            for client, requests in pushes.items():
                client.push_many(requests)
        else:
            # The servers work while the dense part steps.
            futures = [client.push_many_async(requests) for client, requests in pushes.items()]
            self.dense.step()
            for future in futures:
                future.result()
        for gradients, rows in taken:
            gradients.spare = rows

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients accumulated since the last step. `model.zero_grad()` does not."""
        self._factor = None
        for module in self._modules:
            module._gradients.clear()
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The state of `dense`. The tables' is on the servers, where `Client.save` finds it."""
        return {} if self.dense is None else self.dense.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` gave."""
        if self.dense is not None:
            self.dense.load_state_dict(state)

    @staticmethod
    def _take(tables: dict[str, list[TableModule]]) -> list[Push]:
        pushes = []
        for users in tables.values():
            gradients: list[Gradient] = []
            table: Table | None = None
            for module in users:
                if not module.freeze:
                    table = module.table
                    gradients += module._gradients
                module._gradients.clear()
            if table is not None:
                pushes.append(merge(table, gradients))
        return pushes

    def _dense_grads(self) -> list[torch.Tensor]:
        groups = self.dense.param_groups if self.dense else ()
        return [p.grad for group in groups for p in group["params"] if p.grad is not None]

    def _read_factor(self) -> torch.Tensor:
        if self._factor is None:
            # A scaler moves its values between devices without waiting, so keep to the model's.
            devices = [p.device for root in self._roots for p in root.parameters()]
            devices += [it.device for module in self._modules for it, _ in module._gradients]
            devices += [module._device for module in self._modules]
            device = next((device for device in devices if device != CPU), CPU)
            value = math.inf if self._on_any_rank(self._has_overflowed(), device) else 1.0
            self._factor = torch.full((1,), value, dtype=torch.float32, device=device)
        return self._factor

    def _has_overflowed(self) -> bool:
        if not all(np.isfinite(rows).all() for it in self._modules for _, rows in it._gradients):
            return True
        grads = [g.coalesce().values() if g.is_sparse else g for g in self._dense_grads()]
        largest = nn.utils.get_total_norm([grad for grad in grads if grad.numel()], math.inf)
        return not largest.isfinite().item()

    def _on_any_rank(self, here: bool, device: torch.device) -> bool:
        if self._overflows is None:
            synchronous = (it.table.client for it in self._modules if it.table.mode == "sync")
            client = next((it for it in synchronous if it.rank is not None), None)
            if client is not None and client.num_workers != 1:
                self._overflows = client.dense_tensor(
                    _OVERFLOWS, 1, Replace(), mode="sync", reduce="sum"
                )
        if self._overflows is not None:
            return bool(self._overflows.push_pull(np.array([here], np.float32))[0])
        if not (dist.is_available() and dist.is_initialized()):
            return here
        count = torch.tensor([float(here)], device=device)
        dist.all_reduce(count, group=self._process_group)
        return bool(count.item())
