"""The parameter groups of tables: an optimizer's settings under PyTorch's names."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import InvalidArgumentError
from ..optim import Optimizer
from ._backing import Backing
from ._weight import Weight

_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
_ADAGRAD = {"eps": 1e-10, "weight_decay": 0.0, "initial_accumulator_value": 0.0}
# For each rule, the settings that a group can change, and their defaults.
_SETTINGS: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": 0.0, "nesterov": False, "weight_decay": 0.0},
    "adagrad": _ADAGRAD,
    "row_wise_adagrad": _ADAGRAD,
    "adam": _ADAM,
    "lazy_adam": _ADAM,
    "adamw": {**_ADAM, "weight_decay": 0.01},
    "ftrl": {"weight_decay": 0.0},
    "rmsprop": {
        "alpha": 0.99,
        "eps": 1e-8,
        "momentum": 0.0,
        "centered": False,
        "weight_decay": 0.0,
    },
    "adadelta": {"rho": 0.9, "eps": 1e-6, "weight_decay": 0.0},
    "signum": {"momentum": 0.9, "weight_decay": 0.0},
}
# What PyTorch's optimizer of that name has besides, which no table does.
_ABSENT: dict[str, dict[str, Any]] = {
    "sgd": {"dampening": 0},
    "adagrad": {"lr_decay": 0},
    "adam": {"amsgrad": False},
    "adamw": {"amsgrad": False},
}
_NAMES = (
    *dict.fromkeys(name for it in (*_SETTINGS.values(), *_ABSENT.values()) for name in it),
    "maximize",
)
_NO_CYCLES = "Give a cyclic scheduler cycle_momentum=False, or the table a rule that has it"


def _params_of(name: str, value: Any) -> dict[str, Any]:
    """A group's setting, as the servers call it."""
    if name == "betas":
        return {"beta1": float(value[0]), "beta2": float(value[1])}
    return {name.removesuffix("_value"): value}


def _settings_of(rule: Optimizer | None) -> dict[str, Any]:
    if rule is None:
        # The table follows the servers' default optimizer, which a client cannot read.
        return {"lr": math.nan}
    settings: dict[str, Any] = {"lr": rule.lr}
    params = rule.params
    for name, default in _SETTINGS.get(rule.name, {}).items():
        values = [params.get(key, value) for key, value in _params_of(name, default).items()]
        settings[name] = tuple(values) if name == "betas" else values[0]
    return {**settings, **_ABSENT.get(rule.name, {}), "maximize": False}


class Entries(dict[str, Any]):
    """A group of tables in `param_groups`."""

    # Whether `lr` has been assigned since a `Leader` last looked.
    is_steered = False

    def __setitem__(self, name: str, value: Any) -> None:
        self.is_steered |= name == "lr"
        super().__setitem__(name, value)

    def __missing__(self, name: str) -> Any:
        advice = f". {_NO_CYCLES}" if name in ("betas", "momentum") else ""
        raise KeyError(f"the optimizer of this group's tables has no `{name}`{advice}")


class Leader:
    """The group of `dense` that held the weights of converted tables.

    In the plain model, a change to that group reached them. So it does here, unless the tables' own
    group is changed too. A rate that differs from the group's keeps its proportion.
    """

    def __init__(self, dense: torch.optim.Optimizer, index: int, entries: Entries) -> None:
        # Loading a state dict replaces an optimizer's groups, so this goes by index.
        self._dense, self.index, self._entries = dense, index, entries
        self._seen = {**dense.defaults, **self._settings()}
        # A scheduler may have been made first, and have changed the rate already.
        made_with = [self._group.get("initial_lr", self._seen.get("lr")), dense.defaults.get("lr")]
        start = entries["lr"] if entries["lr"] in made_with else made_with[0]
        self._ratio = entries["lr"] / float(start) if start else 1.0
        if "initial_lr" in self._group:
            self._seen = {**self._seen, **dense.defaults, "lr": start}

    @property
    def _group(self) -> dict[str, Any]:
        return self._dense.param_groups[self.index]

    def _settings(self) -> dict[str, Any]:
        group = self._group
        settings = {name: group[name] for name in ("lr", *_NAMES) if name in group}
        return {k: v.item() if isinstance(v, torch.Tensor) else v for k, v in settings.items()}

    def lead(self) -> None:
        """Passes on what has changed since the last call."""
        entries, seen, now = self._entries, self._seen, self._settings()
        for name, value in now.items():
            if name == "lr" and entries.is_steered:
                self._ratio = float(entries["lr"]) / value if value else self._ratio
            elif name == "lr" and value != seen.get("lr"):
                entries["lr"] = self._ratio * value
            elif name in entries and value != seen.get(name) == entries[name]:
                entries[name] = value
        self._seen, entries.is_steered = now, False

    def note_loaded(self) -> None:
        """Call it when the tables' group and `dense` have been given a saved state."""
        group, entries = self._group, self._entries
        if not group["params"] and self._ratio:
            # A state dict leaves such a group out, and a scheduler goes on from its settings.
            group.update({name: entries[name] for name in _NAMES if name in group.keys() & entries})
            group["lr"] = float(entries["lr"]) / self._ratio
        self._seen, entries.is_steered = self._settings(), True
        self.lead()


class TableGroup:
    """Tables with equal optimizers, and the entry of `param_groups` that steers them."""

    def __init__(self, rule: Optimizer | None, weights: list[Weight]) -> None:
        # `tables` tells our own state dicts from those of a plain model.
        self.entries = Entries(params=weights, tables=True)
        by_table: dict[tuple[int, str], list[Backing]] = {}
        for weight in weights:
            table = weight.backing.table
            by_table.setdefault((id(table.client), table.name), []).append(weight.backing)
        # A table has several weights if its modules differ in device or type.
        self.tables = list(by_table.values())
        self.leader: Leader | None = None
        self.follow(rule)

    def follow(self, rule: Optimizer | None) -> None:
        """Takes its settings from the optimizer that the tables have now."""
        self._rule = rule
        self.entries.update(_settings_of(rule))
        self._own_rate: float | None = self.entries["lr"]
        self._applied = list(map(self.entries.get, _NAMES))

    def load(self, saved: Mapping[str, Any]) -> None:
        self.entries.update({k: v for k, v in saved.items() if k not in ("params", "param_names")})

    def catch_up(self) -> None:
        if self.leader is not None:
            self.leader.lead()

    def rate(self) -> float | None:
        """The rate for the next push, or None for as long as the group leaves the tables' own."""
        self.catch_up()
        rate = float(self.entries["lr"])
        if rate == self._own_rate:
            return None
        if self._rule is None and math.isnan(rate):
            if "initial_lr" in self.entries:
                raise InvalidArgumentError(
                    f"a scheduler cannot know the rate of {self.tables[0][0]}, which has no "
                    "optimizer of its own: call table.set_optimizer() first"
                )
            return None
        self._own_rate = None
        return rate

    def apply(self) -> None:
        """Tells the servers of any other setting that has changed."""
        wanted = list(map(self.entries.get, _NAMES))
        if wanted == self._applied:
            return
        known = {} if self._rule is None else _SETTINGS.get(self._rule.name, {})
        params: dict[str, Any] = {}
        for name, value, applied in zip(_NAMES, wanted, self._applied, strict=True):
            if name in known and value != applied:
                params |= _params_of(name, value)
            elif name not in known and value:
                advice = (
                    _NO_CYCLES if name in ("betas", "momentum") else "See table.set_optimizer()"
                )
                raise InvalidArgumentError(
                    f"the optimizer of {self.tables[0][0]} has no `{name}`, which its parameter "
                    f"group sets to {value}. {advice}"
                )
        for backing, *_ in self.tables if params else ():
            # The round before has to be over. The next one waits for every worker to get here.
            backing.table.flush()
            rule = backing.table.optimizer()
            if rule is not None:
                backing.table.set_optimizer(rule.replace(**params))
        self._applied = wanted
