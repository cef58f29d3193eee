"""The way back: a model that has its rows in itself, and needs no server."""

import copy
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from ..errors import InvalidArgumentError
from ._classes import class_on, own_class
from ._initial import InitialRows
from ._modules import EmbeddingBag, EmbeddingCollection
from ._stand_in import is_tracing
from ._table_module import TableModule
from ._weight import Weight

_Model = TypeVar("_Model", bound=nn.Module)
# What a Sparsewire module has, and PyTorch's lacks.
_OURS = (
    "_backing",
    "_handle",
    "_anchor",
    "_prefetched",
    "_num_embeddings",
    "persistent",
    "zeros_for_missing",
)


class _Hashed(nn.Module):
    """A sparse table's rows: row `i` of `weight` is that of `keys[i]`, and the keys rise.

    Any other key reads as its initial value, as it did in the table, and cannot be trained.
    """

    weight: torch.Tensor
    keys: torch.Tensor
    initial: InitialRows
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    sparse: bool

    def _rows(self, input: torch.Tensor) -> torch.Tensor:
        input = input.long().contiguous()
        places = torch.searchsorted(self.keys, input).clamp(max=len(self.keys) - 1)
        stored = nn.functional.embedding(
            places,
            self.weight,
            None,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )
        if self.padding_idx is not None:
            stored = torch.where((input == self.padding_idx)[..., None], stored.detach(), stored)
        initial = self.initial(input).to(stored.dtype)
        if self.max_norm is not None:
            norms = initial.norm(self.norm_type, -1, keepdim=True)
            initial = initial * torch.where(
                norms > self.max_norm, self.max_norm / (norms + 1e-7), 1
            )
        is_stored = self.keys[places] == input
        rows = torch.where(is_stored[..., None], stored, initial)
        is_recorded = torch.compiler.is_compiling() or is_tracing()
        if rows.requires_grad and not is_recorded and not is_stored.all():
            rows.register_hook(_refuse_to_train)
        return rows


def _refuse_to_train(_grad: torch.Tensor) -> None:
    raise InvalidArgumentError(
        "a plain model cannot add a row for a new key. Train the model that has the tables, or "
        "freeze this weight with requires_grad_(False)"
    )


class HashedEmbedding(_Hashed, nn.Embedding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._rows(input)


class HashedEmbeddingBag(_Hashed, nn.EmbeddingBag):
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        # Each entry gets a row of its own, after one that stands for padding.
        rows = nn.functional.pad(self._rows(input.flatten()), (0, 0, 1, 0))
        indices = torch.arange(1, input.numel() + 1, device=input.device).view(input.shape)
        if self.padding_idx is not None:
            indices = torch.where(input == self.padding_idx, 0, indices)
        return nn.functional.embedding_bag(
            indices,
            rows,
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=None if self.padding_idx is None else 0,
        )


class Collection(nn.Module):
    """An `EmbeddingCollection` whose members are plain."""

    _by_name: dict[str, nn.Module]

    def __getitem__(self, name: str) -> nn.Module:
        return self._by_name[name]

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {
            name: self[name](*value) if isinstance(value, (tuple, list)) else self[name](value)
            for name, value in inputs.items()
        }


def to_torch(model: _Model) -> _Model:
    """A copy of `model` that has its rows in itself, and needs no server.

    A bounded table becomes PyTorch's own module. A sparse one becomes a subclass of it that looks
    its keys up, with PyTorch's operators alone. Ties, hooks and the state dict's keys stay.
    """
    memo: dict[int, Any] = {}
    keys_of: dict[int, torch.Tensor] = {}
    modules = [module for module in model.modules() if isinstance(module, TableModule)]
    for weight in (it for it in model.parameters() if isinstance(it, Weight)):
        backing = weight.backing
        keys = backing.stored_keys()
        if backing.rows is None:
            # A search needs a key to end at.
            padding = [it.padding_idx for it in modules if it.weight is weight]
            extra = [key for key in padding if key is not None] + [0] * (len(keys) == 0)
            keys = np.union1d(keys, np.array(extra, np.int64))
            keys_of[id(weight)] = torch.from_numpy(keys).to(backing.device)
        zeros = any(it.zeros_for_missing for it in modules if it.weight is weight)
        rows = torch.from_numpy(backing.read(keys, zeros)).to(backing.device, backing.dtype)
        memo[id(weight)] = nn.Parameter(rows, backing.trainable)
    for module in modules:
        memo[id(module)] = object.__new__(_plain_class(module))
    for module in modules:
        plain = memo[id(module)]
        state = {k: v for k, v in vars(module).items() if k not in _OURS}
        vars(plain).update(copy.deepcopy(state, memo), num_embeddings=len(memo[id(module.weight)]))
        if isinstance(plain, _Hashed):
            plain.register_buffer("keys", keys_of[id(module.weight)])
            init = module.table.spec["options"]["init"]
            init = {"kind": "zeros"} if module.zeros_for_missing else init
            initial = InitialRows(init, module.embedding_dim)
            plain.initial = initial.to(plain.keys.device)
    result = copy.deepcopy(model, memo)
    for member in result.modules():
        if isinstance(member, EmbeddingCollection):
            del member._prefetched
            member.__class__ = Collection  # type: ignore[assignment]
    if "torchrec" in sys.modules:
        from ._torchrec import restore_collections

        restore_collections(result)
    return result


def _plain_class(module: TableModule) -> type[nn.Module]:
    is_bag = isinstance(module, EmbeddingBag)
    theirs = nn.EmbeddingBag if is_bag else nn.Embedding
    own = own_class(module)
    if own is None and type(module).__module__ != EmbeddingBag.__module__:
        raise InvalidArgumentError(
            f"{type(module).__name__} is built on a sparsewire module, and has no plain form. "
            f"Derive it from nn.{theirs.__name__}, and call convert()"
        )
    if module.table.rows is not None:
        return own or theirs
    hashed = HashedEmbeddingBag if is_bag else HashedEmbedding
    kind: type[nn.Module] = class_on(own or theirs, hashed)
    return kind
