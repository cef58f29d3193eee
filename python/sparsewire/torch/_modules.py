"""The modules. Each turns its inputs into `Lookup`s, which one call then pulls."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from .._arrays import as_floats
from .._native import Table
from ..errors import ArgumentTypeError, InvalidArgumentError, NotFoundError
from ..saved import SavedTable
from ._lookup import Lookup
from ._ops import is_recorded
from ._pulling import PullingModule, Use
from ._stand_in import is_tracing
from ._table_module import TableModule, copy_integers
from ._transfer import Integers

Mode = Literal["sum", "mean", "max"]


class Embedding(TableModule, nn.Embedding):  # type: ignore[misc, override]
    """`torch.nn.Embedding`, with its rows in `table`.

    Outputs go to the module's device, or, while that is the CPU, to the input's.
    """

    def _use(self, input: Any) -> Use:
        if not self._needs_each_row():
            return Use(self, False, (input,))

        def embed(indices: torch.Tensor, rows: torch.Tensor, padding: int | None) -> torch.Tensor:
            scales = self.scale_grad_by_freq
            return nn.functional.embedding(indices, rows, padding, scale_grad_by_freq=scales)

        return self._use_in_torch(input, embed)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The rows of `input`, in a tensor of its shape plus the dimension."""
        return self._pull([self._use(input)])[0]

    def prefetch(self, input: torch.Tensor) -> None:
        """Starts the pull for a later forward pass with equal input.

        Its rows do not include a `step()` that comes between the two: they are one step stale.
        """
        self._start([self._use(input)])

    @classmethod
    def from_torch(cls, source: nn.Embedding, table: Table) -> "Embedding":
        """A module with the options of `source`, whose weights it writes to `table`."""
        module = cls(table, **cls._imported_options(source, table))
        module.import_weights(source)
        return module

    def to_torch(self, num_embeddings: int | None = None) -> nn.Embedding:
        """A `torch.nn.Embedding` on the CPU, with a copy of the rows; see `export_weights`."""
        weight = self.export_weights(num_embeddings)
        module: nn.Embedding = nn.Embedding.from_pretrained(
            weight, **self._exported_options(weight)
        )
        return module


class EmbeddingBag(TableModule, nn.EmbeddingBag):  # type: ignore[misc, override]
    """`torch.nn.EmbeddingBag`, with its rows in `table`. `options` are those of `Embedding`."""

    def __init__(
        self,
        table: Table | SavedTable,
        mode: Mode = "mean",
        *,
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise InvalidArgumentError(f'mode must be "sum", "mean" or "max", not {mode!r}')
        super().__init__(table, **options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def _use(self, input: Any, offsets: Any = None, weights: Any = None) -> Use:
        if offsets is None and getattr(input, "is_nested", False):
            return self._use_nested(input, weights)
        learns_weights = False
        if weights is not None:
            if self.mode != "sum":
                raise InvalidArgumentError(
                    f'per_sample_weights needs mode "sum", not {self.mode!r}'
                )
            weights = weights if isinstance(weights, torch.Tensor) else torch.as_tensor(weights)
            # A trace is made once, for calls with gradients and without.
            learns_weights = is_tracing() or (weights.requires_grad and torch.is_grad_enabled())
        if not (learns_weights or self.mode == "max" or self._needs_each_row()):
            return Use(self, True, (input, offsets, weights))

        # These gradients need the rows themselves, or the keys' counts.
        if not is_recorded():
            keys = copy_integers(input, "input")
            starts = self._bag_starts(keys, offsets, weights)
            _check_offsets(starts, keys.size)
            offsets = (
                None if offsets is None else torch.from_numpy(copy_integers(offsets, "offsets"))
            )

        def pool(indices: torch.Tensor, rows: torch.Tensor, padding: int | None) -> torch.Tensor:
            return nn.functional.embedding_bag(
                indices,
                rows,
                None if offsets is None else offsets.to(rows.device, indices.dtype),
                scale_grad_by_freq=self.scale_grad_by_freq,
                mode=self.mode,
                per_sample_weights=None if weights is None else weights.to(rows.device, rows.dtype),
                include_last_offset=self.include_last_offset,
                padding_idx=padding,
            )

        return self._use_in_torch(input, pool)

    def _use_nested(self, input: Any, weights: Any) -> Use:
        offsets = input.offsets() if self.include_last_offset else input.offsets()[:-1]
        return self._use(input.values(), offsets, None if weights is None else weights.values())

    def _bag_starts(self, keys: Integers, offsets: Any, weights: Any) -> Integers:
        if weights is not None and weights.shape != keys.shape:
            raise InvalidArgumentError(
                f"expected per_sample_weights of shape {keys.shape}, got {tuple(weights.shape)}"
            )
        if keys.ndim == 2 and offsets is None:
            return np.arange(len(keys), dtype=np.int64) * int(keys.shape[1])
        starts = None if offsets is None else copy_integers(offsets, "offsets")
        if keys.ndim != 1 or starts is None or starts.ndim != 1:
            raise InvalidArgumentError(
                "expected input with two axes and no offsets, or input and offsets with one each; "
                f"got shapes {keys.shape} and {None if starts is None else starts.shape}"
            )
        if self.include_last_offset:
            if len(starts) == 0 or starts[-1] != len(keys):
                raise InvalidArgumentError(
                    f"expected a last offset of {len(keys)}, the input's length"
                )
            return starts[:-1]
        return starts

    def _plan_bags(
        self, device: torch.device, input: Any, offsets: Any = None, weights: Any = None
    ) -> Lookup:
        keys = copy_integers(input, "input")
        starts = self._bag_starts(keys, offsets, weights)
        if weights is not None:
            weights = as_floats(weights, "per_sample_weights").reshape(-1).copy()
        if keys.ndim != 1:
            keys = keys.reshape(-1)
        if self.padding_idx is not None:
            _check_offsets(starts, len(keys))
            real = np.flatnonzero(keys != self.padding_idx)
            keys, starts = keys[real], np.searchsorted(real, starts)
            weights = None if weights is None else weights[real]
        lookup = self._lookup(keys, starts.shape, device)
        lookup.offsets, lookup.weights = starts, weights
        lookup.mode = "mean" if self.mode == "mean" else "sum"
        return lookup

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """One row a bag: a row of a 2-D `input`, or the part of a 1-D one from an offset."""
        return self._pull([self._use(input, offsets, per_sample_weights)])[0]

    def prefetch(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> None:
        """See `Embedding.prefetch`."""
        self._start([self._use(input, offsets, per_sample_weights)])

    @classmethod
    def from_torch(cls, source: nn.EmbeddingBag, table: Table) -> "EmbeddingBag":
        """A module with the options of `source`, whose weights it writes to `table`."""
        options = cls._imported_options(source, table)
        options.update(mode=source.mode, include_last_offset=source.include_last_offset)
        module = cls(table, **options)
        module.import_weights(source)
        return module

    def to_torch(self, num_embeddings: int | None = None) -> nn.EmbeddingBag:
        """A `torch.nn.EmbeddingBag` on the CPU, with a copy of the rows; see `export_weights`."""
        weight = self.export_weights(num_embeddings)
        options = self._exported_options(weight)
        options.update(mode=self.mode, include_last_offset=self.include_last_offset)
        return nn.EmbeddingBag.from_pretrained(weight, **options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def _check_offsets(starts: Integers, count: int) -> None:
    """For offsets that do not reach the client as they are, which would check them."""
    bounds = np.append(starts, count)
    if bounds[0] != 0 or (np.diff(bounds) < 0).any():
        raise InvalidArgumentError(f"offsets must rise from 0 to at most {count}, got {starts}")


class EmbeddingCollection(PullingModule):
    """Many tables of one client, read in one round trip.

    `tables` maps names to `Embedding`s, `EmbeddingBag`s or tables. A table becomes an `Embedding`,
    or with `mode` an `EmbeddingBag`, with `options`. `collection[name]` is the module.
    """

    def __init__(
        self,
        tables: Mapping[str, Table | SavedTable | Embedding | EmbeddingBag],
        mode: Mode | None = None,
        **options: Any,
    ) -> None:
        super().__init__()

        def as_module(value: Table | SavedTable | TableModule) -> TableModule:
            if isinstance(value, TableModule):
                return value
            return (
                Embedding(value, **options)
                if mode is None
                else EmbeddingBag(value, mode, **options)
            )

        # A ModuleDict would refuse names such as "items" and "user.id".
        self._by_name = {name: as_module(value) for name, value in tables.items()}
        self.members = nn.ModuleList(self._by_name.values())
        if len({id(module.table.client) for module in self._by_name.values()}) > 1:
            raise InvalidArgumentError("the tables of a collection must come from one client")

    def __getitem__(self, name: str) -> TableModule:
        if name not in self._by_name:
            raise NotFoundError(f"the collection has no {name!r}; it has {list(self._by_name)}")
        return self._by_name[name]

    def _uses(self, inputs: Mapping[str, Any]) -> list[Use]:
        uses = []
        for name, value in inputs.items():
            module = self[name]
            if not isinstance(value, (tuple, list)):
                uses.append(module._use(value))
            elif isinstance(module, EmbeddingBag) and 1 <= len(value) <= 3:
                uses.append(module._use(*value))
            else:
                raise ArgumentTypeError(
                    f"expected a tensor for {name!r}, or, if the collection has a mode or the "
                    "member is an EmbeddingBag, (input, offsets[, per_sample_weights])"
                )
        return uses

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Each name's output. An input is a tensor, or a tuple of an `EmbeddingBag`'s arguments."""
        return dict(zip(inputs, self._pull(self._uses(inputs)), strict=True))

    def prefetch(self, inputs: Mapping[str, Any]) -> None:
        """See `Embedding.prefetch`."""
        self._start(self._uses(inputs))
