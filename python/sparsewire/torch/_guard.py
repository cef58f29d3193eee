"""Watches PyTorch's own optimizers, which cannot step a table, for gradients that are lost."""

import weakref
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..errors import InvalidArgumentError
from ._backing import Backing, all_backings
from ._groups import Entries
from ._weight import Blank, Weight

# Steps of another optimizer, each after a new gradient for a table that nothing pushes.
_PATIENCE = 3
_REMEDY = (
    "Step sw.torch.Optimizer(model, dense=optimizer) in place of that optimizer, or freeze the "
    "table with requires_grad_(False)"
)
# The tables whose weights were given to an optimizer of PyTorch's.
_held: "weakref.WeakKeyDictionary[torch.optim.Optimizer, list[Backing]]" = (
    weakref.WeakKeyDictionary()
)


def _concerns_us(optimizer: torch.optim.Optimizer) -> bool:
    if torch.compiler.is_compiling():
        return False
    # Ours has such groups, and so has a wrapper around it.
    return not any(isinstance(group, Entries) for group in optimizer.param_groups)


def _take_weights(optimizer: torch.optim.Optimizer) -> None:
    """Leaves an empty parameter in each weight's place, so that state dicts keep their layout."""
    for group in optimizer.param_groups:
        for place, weight in enumerate(group["params"]):
            if type(weight) is Weight:
                _held.setdefault(optimizer, []).append(weight.backing)
                blank = Blank(torch.empty(0, device=weight.backing.device), False)
                group["params"][place] = blank
                if state := optimizer.state.pop(weight, None):
                    optimizer.state[blank] = {k: v for k, v in state.items() if k == "step"}


def _check_held(optimizer: torch.optim.Optimizer) -> None:
    for backing in _held.get(optimizer, ()):
        if backing.gradient.exists and not backing.optimizers:
            raise InvalidArgumentError(
                f"{type(optimizer).__name__} cannot step {backing}, whose rows are on the "
                f"servers. {_REMEDY}"
            )


def _before_step(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    if _concerns_us(optimizer):
        _take_weights(optimizer)
        _check_held(optimizer)


def _after_step(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    if not _concerns_us(optimizer):
        return
    # A closure may have run backward meanwhile.
    _check_held(optimizer)
    for backing in all_backings():
        if not backing.gradient.is_news:
            continue
        backing.gradient.is_news = False
        owners = list(backing.optimizers)
        # A copy may be there to give targets, and an optimizer of ours may step less often.
        is_lost = any(it.dense is optimizer for it in owners) if owners else not backing.private
        if is_lost:
            backing.gradient.idle_steps += 1
            if backing.gradient.idle_steps >= _PATIENCE:
                backing.gradient.idle_steps = 0
                raise InvalidArgumentError(
                    f"{backing} has had gradients for {_PATIENCE} steps of "
                    f"{type(optimizer).__name__}, and nothing pushes them. {_REMEDY}"
                )


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
