"""PyTorch modules whose rows live in Sparsewire tables.

    table = client.sparse_table("items", 32, sw.Adagrad(lr=0.05), sw.Normal(), mode="sync")
    bag = sw.torch.EmbeddingBag(table, mode="sum")
    optimizer = sw.torch.Optimizer(bag)

    bag(keys, offsets).square().mean().backward()  # only accumulates
    optimizer.step()                               # one push a table

A synchronous table with `reduce="mean"` agrees with `DistributedDataParallel`.
"""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "sparsewire.torch needs PyTorch: install torch, or this package's `torch` extra",
        name="torch",
    )

from ._distributed import init_process_group
from ._modules import Embedding, EmbeddingBag, EmbeddingCollection
from ._optimizer import Optimizer

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingCollection", "Optimizer", "init_process_group"]
