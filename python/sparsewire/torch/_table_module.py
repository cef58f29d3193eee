"""What `Embedding` and `EmbeddingBag` share: a table behind a weight, and its state dict."""

import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import nn

from .._arrays import as_integers
from .._native import Table
from ..errors import ArgumentTypeError, InvalidArgumentError
from ..saved import SavedTable
from . import _ops, _state
from ._backing import Backing
from ._lookup import Lookup
from ._pulling import PullingModule, Use
from ._transfer import CPU, Integers
from ._weight import Weight

_Self = TypeVar("_Self", bound="TableModule")


def copy_integers(value: Any, name: str) -> Integers:
    if isinstance(value, torch.Tensor) and value.dtype is torch.int64:
        return (value if value.is_cpu else value.cpu()).numpy().copy()
    if isinstance(value, torch.fx.Proxy):
        raise _ops.cannot_stand_alone("a symbolic trace")
    return as_integers(value, name).view(np.int64).copy()


class TableModule(PullingModule):
    """The options are those of `torch.nn.Embedding`, and:

    `freeze` is `not weight.requires_grad`. With `persistent=False`, state dicts leave out the rows
    and their optimizer state. `num_embeddings` is what the module reports for a sparse table.

    With `zeros_for_missing`, a key that has no row reads as zeros, and not as its initial value.
    A `read_only` module never writes to its table: a backward pass into it is an error, and
    `max_norm` limits only its outputs. On a follower, with the read token and on an opened
    checkpoint, every module is read-only.
    """

    # State dicts of version 1 have no rows.
    _version = 2
    weight: Weight
    _backing: Backing
    zeros_for_missing = False

    def __init__(
        self,
        table: Table | SavedTable,
        padding_idx: int | None = None,
        *,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        freeze: bool = False,
        persistent: bool = True,
        num_embeddings: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        zeros_for_missing: bool = False,
        read_only: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(table, Table | SavedTable):
            raise ArgumentTypeError(f"table must be a sparsewire.Table, not {type(table).__name__}")
        read_only = read_only or isinstance(table, SavedTable) or table.client.read_only
        table = cast(Table, table)
        if table.rows is not None and num_embeddings not in (None, table.rows):
            raise InvalidArgumentError(
                f"num_embeddings is {num_embeddings}, but the table has {table.rows} rows"
            )
        self.embedding_dim = table.dim
        self._num_embeddings = num_embeddings if table.rows is None else table.rows
        self.padding_idx = None if padding_idx is None else _padding_key(table, padding_idx)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        place = CPU if device is None else torch.device(device)
        self.weight = Weight.of(table, place, dtype or torch.float32, not freeze, read_only)
        self.persistent, self.zeros_for_missing = persistent, bool(zeros_for_missing)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and not isinstance(value, Weight):
            raise ArgumentTypeError(
                "the weight of a sparsewire module is its table. To set the values, call "
                "import_weights(); to tie a layer to it, assign `layer.weight = module.weight`"
            )
        super().__setattr__(name, value)
        if name == "weight":
            self._bind()
            if self.padding_idx is not None:
                self._backing.watch_padding(self.padding_idx)
        elif name == "persistent":
            self._backing.persistent = value

    def _bind(self) -> None:
        self._backing = self.weight.backing
        self._handle, self._anchor = _ops.register(self), _ops.anchor_for(self.weight)

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_backing", "_handle", "_anchor")
        return {k: v for k, v in super().__getstate__().items() if k not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._bind()

    def __prepare_scriptable__(self) -> None:
        raise _ops.cannot_stand_alone("a scripted model")

    def _apply(
        self: _Self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> _Self:
        # This is how `to()`, `cuda()` and `half()` arrive. The rows stay where they are.
        weight, self._parameters["weight"] = self.weight, None
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            weight = weight.moved(fn)
        finally:
            self._parameters["weight"] = weight
        self._anchor = _ops.anchor_for(weight)
        return self

    @property
    def table(self) -> Table:
        return self._backing.table

    @table.setter
    def table(self, table: Table) -> None:
        kinds = (Table, SavedTable) if self._backing.read_only else Table
        if not isinstance(table, kinds) or table.name != self.table.name:
            raise InvalidArgumentError("a module keeps its table: make a new module for another")
        self._backing.table = table

    @property
    def freeze(self) -> bool:
        return not self._backing.trainable

    @freeze.setter
    def freeze(self, freeze: bool) -> None:
        self.weight.requires_grad_(not freeze)

    @property
    def num_embeddings(self) -> int:
        if self._num_embeddings is None:
            raise AttributeError
        return self._num_embeddings

    def __getattr__(self, name: str) -> Any:
        if name == "num_embeddings":
            raise AttributeError(
                f"{self._backing} is sparse, and takes any key: len(module.table) counts its "
                "rows. To have `num_embeddings`, give it to the module"
            )
        if name == "keys" and self._backing.rows is None:
            return torch.from_numpy(self._backing.stored_keys())
        return super().__getattr__(name)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.Tensor]]:
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        # This and the attribute are how torch.distributed.checkpoint learns of a state dict's
        # entry. A real buffer would be broadcast before every forward pass of a parallel model.
        if not recurse and self.persistent and self._backing.rows is None:
            empty = torch.empty(0, dtype=torch.int64, device=self._backing.device)
            yield f"{prefix}.keys".lstrip("."), empty

    def _lookup(self, keys: Integers, shape: tuple[int, ...], device: torch.device) -> Lookup:
        backing = self._backing
        lookup = Lookup(backing, keys, shape, device if backing.device == CPU else backing.device)
        lookup.zeros_for_missing = self.zeros_for_missing
        return lookup

    def _plan_rows(self, device: torch.device, input: Any) -> Lookup:
        """One row for each key."""
        keys = copy_integers(input, "input")
        lookup = self._lookup(keys if keys.ndim == 1 else keys.reshape(-1), keys.shape, device)
        lookup.padding = self.padding_idx
        return lookup

    def _plan_bags(self, device: torch.device, *inputs: Any) -> Lookup:
        raise NotImplementedError

    def _use(self, *inputs: Any) -> Use:
        """What a forward pass with these inputs pulls. A compiler must be able to trace this."""
        raise NotImplementedError

    def _needs_each_row(self) -> bool:
        """Whether its options leave work on single rows to PyTorch."""
        return self.scale_grad_by_freq or (self.max_norm is not None and self._backing.read_only)

    def _use_in_torch(self, input: Any, function: Callable[..., torch.Tensor]) -> Use:
        """Leaves the work to `function(indices, weight, padding_idx)`, on just the rows needed."""
        if not isinstance(input, torch.Tensor) or input.dtype not in (torch.int64, torch.int32):
            input = torch.from_numpy(copy_integers(input, "input"))
        keys, padding = input.reshape(-1).sort().values, self.padding_idx

        def finish(rows: torch.Tensor) -> torch.Tensor:
            if self.max_norm is not None and self._backing.read_only:
                norms = torch.linalg.vector_norm(rows.detach(), self.norm_type, -1, keepdim=True)
                rows = rows * torch.where(norms > self.max_norm, self.max_norm / (norms + 1e-7), 1)
            indices = torch.searchsorted(keys, input.contiguous()).to(rows.device)
            if padding is None:
                return function(indices, rows, None)
            # The padding row goes first, where its place does not depend on the keys.
            is_padding = (keys == padding).to(rows.device)[:, None]
            row = (rows.detach() * is_padding).sum(0, keepdim=True) / is_padding.sum().clamp(min=1)
            indices = torch.where((input == padding).to(rows.device), 0, indices + 1)
            return function(indices, torch.cat([row, rows]), 0)

        return Use(self, False, (keys,), finish)

    def _renormalize(self, input: Any) -> None:
        """What `max_norm` does to the rows before they are read."""
        assert self.max_norm is not None
        keys = np.unique(copy_integers(input, "input"))
        before = torch.from_numpy(self._backing.read(keys, self.zeros_for_missing))
        after = before.clone()
        torch.embedding_renorm_(
            after, torch.arange(len(keys), device=CPU), self.max_norm, self.norm_type
        )
        changed = (after != before).any(dim=1).numpy()
        if changed.any():
            self._backing.assign(keys[changed], after.numpy()[changed])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        has_rows = self.persistent and _state.is_included(self._backing)
        if has_rows and not keep_vars:
            entries = _state.read_rows(self._backing)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not has_rows:
            del destination[prefix + "weight"]
        elif not keep_vars:
            destination.update({prefix + name: value for name, value in entries.items()})

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        weight, self._parameters["weight"] = self.weight, None
        unexpected: list[str] = []
        try:
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, unexpected, error_msgs
            )
        finally:
            self._parameters["weight"] = weight
        key = prefix + "weight"
        unexpected_keys += [it for it in unexpected if it not in (key, prefix + "keys")]
        if not _state.is_included(self._backing):
            return
        if key in state_dict:
            rows = state_dict[key]
            keys = rows._keys() if isinstance(rows, Weight) else None
            keys = state_dict.get(prefix + "keys", None if keys is None else torch.from_numpy(keys))
            try:
                _state.write_rows(self._backing, rows, keys)
            except InvalidArgumentError as error:
                error_msgs.append(f"cannot load {key}: {error}")
                return
            if local_metadata.get("assign_to_params_buffers"):
                self.to(rows.device, rows.dtype)
        elif self.persistent and local_metadata.get("version", 1) >= 2:
            missing_keys.append(key)
        elif self.persistent:
            # One text for all tables, so that it is shown once.
            warnings.warn(
                "the state dict has no rows for some tables, which keep their own. If it was saved "
                "together with client.save(), call client.load()",
                stacklevel=4,
            )

    def reset_parameters(self) -> None:
        """As in PyTorch, draws the rows from N(0, 1). A sparse table has `table.clear()`."""
        nn.init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0

    def import_weights(self, source: nn.Embedding | nn.EmbeddingBag | torch.Tensor) -> None:
        """Writes row `i` of a PyTorch module or a matrix to key `i`. One worker need call it."""
        weight = source if isinstance(source, torch.Tensor) else source.weight
        backing = self._backing
        rows, dim = backing.rows, backing.dim
        if weight.dim() != 2 or weight.shape[1] != dim or len(weight) > (rows or len(weight)):
            expected = f"({'rows' if rows is None else f'at most {rows}'}, {dim})"
            raise InvalidArgumentError(
                f"expected weights of shape {expected}, got {tuple(weight.shape)}"
            )
        keys = np.arange(len(weight), dtype=np.int64)
        backing.assign(keys, weight.detach())
        backing.note_written(keys)
        backing.writes += 1
        backing.lent = None

    def export_weights(self, num_embeddings: int | None = None) -> torch.Tensor:
        """The rows of keys 0 to `num_embeddings - 1`: by default, the module's own number."""
        count = self._num_embeddings if num_embeddings is None else num_embeddings
        if count is None:
            raise InvalidArgumentError(
                f"table {self.table.name!r} is sparse: give num_embeddings, or use table.scan()"
            )
        keys = np.arange(count, dtype=np.int64)
        return torch.from_numpy(self._backing.read(keys, self.zeros_for_missing))

    def _exported_options(self, weight: torch.Tensor) -> dict[str, Any]:
        inside = self.padding_idx is not None and 0 <= self.padding_idx < len(weight)
        options = {name: getattr(self, name) for name in (*_SHARED_OPTIONS, "freeze")}
        return {**options, "padding_idx": self.padding_idx if inside else None}

    @staticmethod
    def _imported_options(source: nn.Embedding | nn.EmbeddingBag, table: Table) -> dict[str, Any]:
        """The arguments that give a module on `table` the options of `source`."""
        weight = source.weight
        return {
            **{name: getattr(source, name) for name in (*_SHARED_OPTIONS, "padding_idx")},
            "num_embeddings": table.rows or source.num_embeddings,
            "freeze": not weight.requires_grad,
            "device": weight.device,
            "dtype": weight.dtype,
        }

    def extra_repr(self) -> str:
        defaults = {"padding_idx": None, **_SHARED_OPTIONS, "persistent": True}
        defaults["zeros_for_missing"] = False
        options = [f"{k}={getattr(self, k)}" for k, v in defaults.items() if getattr(self, k) != v]
        return ", ".join([repr(self.table.name), f"dim={self.embedding_dim}", *options])


_SHARED_OPTIONS = {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False}


def _padding_key(table: Table, padding_idx: int) -> int:
    index, rows = operator.index(padding_idx), table.rows
    if rows is None:
        return int(copy_integers(index, "padding_idx"))
    if not -rows <= index < rows:
        raise InvalidArgumentError(f"padding_idx {index} is outside the table's {rows} rows")
    return index % rows
