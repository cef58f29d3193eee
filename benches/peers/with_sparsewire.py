"""Sparsewire from Python, against the server that SPARSEWIRE_SERVERS names."""

from functools import cache

import numpy as np
from workload import (
    DIM,
    DLRM_ROWS,
    DLRM_STEPS,
    DLRM_TABLES,
    LR,
    ROWS,
    Timed,
    dense_values,
    dlrm_keys,
    serve,
    uniform_keys,
)

import sparsewire as sw

FILL_KEYS = 16384
client = sw.connect()


@cache
def worker() -> sw.Client:
    return sw.connect(rank=0, workers=1)


@cache
def filled(name: str, rows: int, *, bounded: bool = False, sync: bool = False) -> sw.Table:
    if bounded:
        table = client.bounded_table(name, rows, dim=DIM, optimizer=sw.Adagrad(lr=LR))
    elif sync:
        table = worker().sparse_table(name, dim=DIM, optimizer=sw.Adagrad(lr=LR), mode="sync")
    else:
        table = client.sparse_table(name, dim=DIM, optimizer=sw.Adagrad(lr=LR))
    ones = np.ones((FILL_KEYS, DIM), np.float32)
    for first in range(0, rows, FILL_KEYS):
        keys = np.arange(first, min(first + FILL_KEYS, rows))
        table.assign(keys, ones[: len(keys)])
        # This maps the rows in, as filling does for a table in the caller's own memory.
        assert table.pull(keys)[-1, -1] == 1
    return table


def pull(keys: int) -> Timed:
    return lambda: uniform_keys(keys), filled("items", ROWS).pull


def pull_bounded(keys: int) -> Timed:
    return lambda: uniform_keys(keys), filled("bounded items", ROWS, bounded=True).pull


def push(keys: int) -> Timed:
    table, grads = filled("items", ROWS), np.full((keys, DIM), 0.01, np.float32)
    return lambda: uniform_keys(keys), lambda ids: table.push(ids, grads)


@cache
def dense(mebibytes: int) -> Timed:
    values = dense_values(mebibytes)
    tensor = client.dense_tensor("dense", values, optimizer=sw.SGD(lr=LR))
    grad, out = np.ones(values, np.float32), np.zeros(values, np.float32)
    tensor.push_pull(grad, out=out)
    assert np.isclose(out[-1], -LR)
    return lambda: None, lambda _: tensor.push_pull(grad, out=out)


@cache
def dlrm(batch: int, sync: bool = False) -> Timed:
    import torch

    import sparsewire.torch

    names = [f"{'sync ' * sync}feature{number}" for number in range(DLRM_TABLES)]
    tables = {name: filled(name, DLRM_ROWS, sync=sync) for name in names}
    bags = sparsewire.torch.EmbeddingCollection(tables, mode="sum")
    optimizer = sparsewire.torch.Optimizer(bags)
    offsets, grads = torch.arange(batch), [torch.full((batch, DIM), 0.01) for _ in names]

    def features() -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        keys = torch.from_numpy(dlrm_keys(batch))
        return {name: (row, offsets) for name, row in zip(names, keys, strict=True)}

    def steps(batches: list[dict[str, tuple[torch.Tensor, torch.Tensor]]]) -> None:
        for inputs in batches:
            torch.autograd.backward(list(bags(inputs).values()), grads)
            optimizer.step()
        # The server must do none of its work off the clock.
        tables[names[-1]].flush()

    return lambda: [features() for _ in range(DLRM_STEPS)], steps


def dlrm_sync(batch: int) -> Timed:
    return dlrm(batch, sync=True)


serve(sw.__version__, pull, pull_bounded, push, dense, dlrm, dlrm_sync)
