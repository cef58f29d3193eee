"""A table's rows and optimizer state, as state dicts hold them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from .._native import Table
from ..errors import InvalidArgumentError
from ..optim import SGD, Optimizer
from ._backing import Backing
from ._transfer import Floats, Integers

_TOO_LARGE = (
    "Checkpoint with sw.torch.save(), for which the servers write the rows, and give the module "
    "persistent=False to leave them out of state dicts"
)
# The one key of a table's entry in an optimizer's state dict, if that leaves its state out.
ON_SERVERS = "on_servers"
_left_out: ContextVar[frozenset[Backing]] = ContextVar("left_out", default=frozenset())


@contextmanager
def without_tables(tables: Iterable[Backing]) -> Iterator[None]:
    """Inside this, state dicts are made and loaded without these tables' rows and their state.

    After the servers have loaded those, call `Optimizer._tables_were_loaded`, and only then load
    the optimizer's state dict, which has the rates that a scheduler had set.
    """
    token = _left_out.set(frozenset(tables))
    try:
        yield
    finally:
        _left_out.reset(token)


def is_included(backing: Backing) -> bool:
    return backing not in _left_out.get()


def read_rows(backing: Backing) -> dict[str, torch.Tensor]:
    """`weight`, and for a sparse table the `keys` of its rows."""
    backing.check_size("state_dict()", _TOO_LARGE)
    keys = backing.stored_keys()
    with torch.inference_mode(False):
        entries = {"weight": torch.from_numpy(backing.read(keys))}
        if backing.rows is None:
            entries["keys"] = torch.from_numpy(keys)
    backing.lend(entries)
    return entries


def _keys_for(backing: Backing, keys: Any, count: int) -> Integers:
    """The keys of `count` saved rows. Without any, row `i` is key `i`."""
    if backing.rows is not None and count != backing.rows:
        raise InvalidArgumentError(f"it has {count} rows, and {backing} has {backing.rows}")
    if keys is None:
        return np.arange(count, dtype=np.int64)
    if not isinstance(keys, torch.Tensor) or keys.dtype != torch.int64 or keys.shape != (count,):
        raise InvalidArgumentError(f"its `keys` must be {count} values of torch.int64, one a row")
    found = keys.numpy(force=True)
    if backing.rows is not None and not np.array_equal(found, np.arange(count)):
        raise InvalidArgumentError(f"it has the keys of a sparse table, and {backing} is bounded")
    return found


def _matrix(value: Any, name: str, columns: int) -> Floats:
    if not isinstance(value, torch.Tensor) or value.dim() != 2 or value.shape[1] != columns:
        found = tuple(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
        raise InvalidArgumentError(f"its `{name}` must have {columns} columns, but is {found}")
    matrix: Floats = value.detach().float().numpy(force=True)
    if not np.isfinite(matrix).all():
        raise InvalidArgumentError(f"its `{name}` has a NaN or an infinity, which no table holds")
    return matrix


def write_rows(backing: Backing, weight: Any, keys: Any) -> None:
    """Loads what `read_rows` gave, or an `nn.Embedding`'s weight."""
    rows = _matrix(weight, "weight", backing.dim)
    backing.write("rows", _keys_for(backing, keys, len(rows)), rows)


def _layout(rule: Optimizer | None, length: int) -> dict[str, int]:
    """The width of each vector of a row's state, in order, under PyTorch's name for it."""
    params = {} if rule is None else rule.params
    rmsprop = ["square_avg"] + ["grad_avg"] * bool(params.get("centered"))
    names = {
        "sgd": ["momentum_buffer"],
        "signum": ["momentum_buffer"],
        "adagrad": ["sum"],
        "row_wise_adagrad": ["sum"],
        "adam": ["exp_avg", "exp_avg_sq"],
        "adamw": ["exp_avg", "exp_avg_sq"],
        "lazy_adam": ["exp_avg", "exp_avg_sq"],
        "ftrl": ["sum", "linear"],
        "rmsprop": rmsprop + ["momentum_buffer"] * bool(params.get("momentum")),
        "adadelta": ["square_avg", "acc_delta"],
    }.get("" if rule is None else rule.name, ["state"])
    return dict.fromkeys(names, length // len(names)) if length else {}


def _scan_state(backing: Backing, length: int) -> tuple[Integers, Floats]:
    keys, states = [np.empty(0, np.int64)], [np.empty((0, length), np.float32)]
    for some_keys, _, state in backing.table.scan(state=True):
        keys.append(some_keys.view(np.int64))
        states.append(state)
    distinct, places = np.unique(np.concatenate(keys), return_index=True)
    return distinct, np.concatenate(states)[places]


def read_state(backing: Backing) -> dict[str, torch.Tensor]:
    """The table's entry in an optimizer's `state`."""
    table = backing.table
    table.flush()
    stats = table.stats()[0]
    entry = {"step": torch.tensor(float(stats["updates"]), dtype=torch.float64, device="cpu")}
    if stats["state_len"]:
        backing.check_size("optimizer.state_dict()", _TOO_LARGE)
        keys, state = _scan_state(backing, stats["state_len"])
        start = 0
        for name, width in _layout(table.optimizer(), stats["state_len"]).items():
            entry[name] = torch.from_numpy(state[:, start : start + width].copy())
            start += width
        if backing.rows is None:
            entry["keys"] = torch.from_numpy(keys)
    return entry


def names_in_state(backing: Backing) -> list[str]:
    """The keys of the table's entry in an optimizer's state dict."""
    if not backing.persistent or backing.read_only:
        return [ON_SERVERS]
    table = backing.table
    names = list(_layout(table.optimizer(), table.stats()[0]["state_len"]))
    return ["step", *names, *(["keys"] if names and backing.rows is None else [])]


def _fresh_state(backing: Backing, rule: Optimizer | None, count: int, length: int) -> Floats:
    layout, state = _layout(rule, length), np.zeros((count, length), np.float32)
    if count and "state" in layout:
        raise InvalidArgumentError(
            f"only the servers know how the optimizer of {backing} starts: restore it with "
            "sw.torch.load(), or call table.clear()"
        )
    if rule is not None and "sum" in layout:
        default = 0.1 if rule.name == "ftrl" else 0.0
        state[:, : layout["sum"]] = rule.params.get("initial_accumulator", default)
    return state


def restart(table: Table, rule: Optimizer) -> None:
    """Has the servers give the table `rule` with new state, whatever its size."""
    # A rule without state, in between, discards the old one's.
    table.set_optimizer(SGD(lr=0.0))
    table.set_optimizer(rule)


def write_state(backing: Backing, entry: Mapping[str, Any]) -> None:
    """Loads what `read_state` gave, or PyTorch's own entry. An empty one resets the state."""
    backing.check_writable("an optimizer")
    table = backing.table
    rule, length = table.optimizer(), table.stats()[0]["state_len"]
    layout = _layout(rule, length)
    keys, state = np.empty(0, np.int64), np.empty((0, length), np.float32)
    saved = {name for name, value in entry.items() if value is not None} - {"step", "keys"}
    try:
        if saved and saved != set(layout):
            raise InvalidArgumentError(f"it has {sorted(saved)}, and {rule} keeps {list(layout)}")
        if saved:
            state = np.hstack([_matrix(entry[name], name, width) for name, width in layout.items()])
            keys = _keys_for(backing, entry.get("keys"), len(state))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(
            f"cannot load the optimizer state of {backing}: {error}"
        ) from None
    with backing.writing("state") as here:
        if here:
            if length and rule is not None and not saved:
                table.flush()
                restart(table, rule)
            elif length:
                later = np.setdiff1d(backing.stored_keys(), keys, assume_unique=True)
                fresh = _fresh_state(backing, rule, len(later), length)
                backing.assign(later, backing.read(later), fresh)
                backing.assign(keys, backing.read(keys), state)
            table.set_updates(int(entry.get("step", 0)))
