"""PyTorch's own embeddings."""

from functools import cache

import torch
from torch import nn
from workload import (
    DIM,
    DLRM_ROWS,
    DLRM_STEPS,
    DLRM_TABLES,
    LR,
    ROWS,
    Timed,
    dlrm_keys,
    serve,
    uniform_keys,
)


@cache
def shared_embedding() -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.ones(ROWS, DIM), freeze=True).share_memory()


def pull(keys: int) -> Timed:
    return lambda: torch.from_numpy(uniform_keys(keys)), shared_embedding()


@cache
def dlrm(batch: int) -> Timed:
    bags = nn.ModuleList(
        nn.EmbeddingBag.from_pretrained(
            torch.ones(DLRM_ROWS, DIM), freeze=False, mode="sum", sparse=True
        )
        for _ in range(DLRM_TABLES)
    )
    optimizer = torch.optim.Adagrad(bags.parameters(), lr=LR)
    offsets, grads = torch.arange(batch), [torch.full((batch, DIM), 0.01) for _ in bags]

    def steps(batches: list[tuple[torch.Tensor, ...]]) -> None:
        for keys in batches:
            optimizer.zero_grad()
            pooled = [bag(row, offsets) for bag, row in zip(bags, keys, strict=True)]
            torch.autograd.backward(pooled, grads)
            optimizer.step()

    return lambda: [torch.from_numpy(dlrm_keys(batch)).unbind() for _ in range(DLRM_STEPS)], steps


serve(torch.__version__, pull, dlrm)
