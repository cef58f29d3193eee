"""`optimizer.state`, in which the entries of tables are fetched from the servers when asked for."""

from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from . import _state
from ._backing import Backing
from ._stand_in import Copy, View
from ._transfer import Integers
from ._weight import Weight

if TYPE_CHECKING:
    from ._optimizer import Optimizer


class _Value:
    """One tensor of a table's entry, as the source of a `View`."""

    def __init__(self, backing: Backing, name: str) -> None:
        self._backing, self._name = backing, name

    def _fetch(self, keys: Integers) -> torch.Tensor:
        return _state.read_state(self._backing)[self._name]

    def _store(self, copy: Copy, operation: str) -> None:
        _TableState(self._backing)[self._name] = copy.tensor

    def _age(self) -> object:
        return self._backing.steps, self._backing.writes


class _TableState:
    """Reads as a dictionary. Were it a `Mapping`, Lightning would fetch it to move it to a GPU."""

    def __init__(self, backing: Backing) -> None:
        self._backing = backing

    def keys(self) -> list[str]:
        return _state.names_in_state(self._backing)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __getitem__(self, name: str) -> Any:
        if name == _state.ON_SERVERS:
            return True
        copy = Copy(_Value(self._backing, name), np.empty(0, np.int64), whole=True)
        return View.of(copy.tensor, copy)

    def __setitem__(self, name: str, value: Any) -> None:
        if name != _state.ON_SERVERS:
            _state.write_state(self._backing, {**_state.read_state(self._backing), name: value})

    def get(self, name: str, default: Any = None) -> Any:
        names = self.keys()
        return self[name] if name in names else default

    def values(self) -> list[Any]:
        return [self[name] for name in self]

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in self]


class State(MutableMapping[torch.Tensor, Any]):
    """`optimizer.state`: that of `dense`, and the tables' once they have been stepped."""

    def __init__(self, optimizer: "Optimizer") -> None:
        self._optimizer = optimizer
        self._dense: Any = {} if optimizer.dense is None else optimizer.dense.state

    def __iter__(self) -> Iterator[torch.Tensor]:
        weights = (it for group in self._optimizer._groups for it in group.entries["params"])
        return iter(
            [*self._dense, *(it for it in weights if it.backing in self._optimizer._started)]
        )

    def __len__(self) -> int:
        return len(self._dense) + len(self._optimizer._started)

    def __contains__(self, key: object) -> bool:
        return (
            key.backing in self._optimizer._started
            if isinstance(key, Weight)
            else key in self._dense
        )

    def __getitem__(self, key: torch.Tensor) -> Any:
        return _TableState(key.backing) if isinstance(key, Weight) else self._dense[key]

    def __setitem__(self, key: torch.Tensor, value: Any) -> None:
        if not isinstance(key, Weight):
            self._dense[key] = value
        elif not isinstance(value, _TableState):
            _state.write_state(key.backing, value)
            self._optimizer._started.add(key.backing)

    def __delitem__(self, key: torch.Tensor) -> None:
        if isinstance(key, Weight):
            _state.write_state(key.backing, {})
            self._optimizer._started.discard(key.backing)
        else:
            del self._dense[key]
