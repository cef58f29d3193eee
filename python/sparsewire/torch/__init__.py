"""PyTorch modules whose rows live in Sparsewire tables.

    model = sw.torch.convert(model, client, sw.Adagrad(lr=0.05))  # a table for each embedding
    optimizer = sw.torch.Optimizer(model, dense=torch.optim.Adam(model.parameters()))

    model(keys).square().mean().backward()  # only accumulates
    optimizer.step()                        # one push a table

A synchronous table with `reduce="mean"` agrees with `DistributedDataParallel`.
"""

import importlib.util
from typing import TYPE_CHECKING

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "sparsewire.torch needs PyTorch: install torch, or this package's `torch` extra",
        name="torch",
    )

from . import _ddp, _guard  # noqa: F401 (they register hooks with PyTorch)
from ._checkpoint import load, load_dense, save
from ._convert import convert
from ._distributed import init_process_group
from ._modules import Embedding, EmbeddingBag, EmbeddingCollection
from ._optimizer import Optimizer
from ._plain import to_torch

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "LoadPlanner",
    "Optimizer",
    "convert",
    "init_process_group",
    "load",
    "load_dense",
    "save",
    "to_torch",
]

if TYPE_CHECKING:
    from ._planner import LoadPlanner
else:

    def __getattr__(name: str) -> object:
        if name == "LoadPlanner":
            return importlib.import_module("._planner", __name__).LoadPlanner
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
