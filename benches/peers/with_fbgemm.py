"""FBGEMM's table-batched embeddings, whose backward pass runs the optimizer."""

from functools import cache

import fbgemm_gpu
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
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
def bags(tables: int, rows: int) -> torch.nn.Module:
    return SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, DIM, EmbeddingLocation.HOST, ComputeDevice.CPU)] * tables,
        optimizer=EmbOptimType.EXACT_ADAGRAD,
        learning_rate=LR,
        stochastic_rounding=False,
        bounds_check_mode=BoundsCheckMode.NONE,
    )


def push(keys: int) -> Timed:
    """Only the backward pass is timed."""
    table, offsets, grad = bags(1, ROWS), torch.arange(keys + 1), torch.full((keys, DIM), 0.01)
    return (
        lambda: table(torch.from_numpy(uniform_keys(keys)), offsets),
        lambda pooled: pooled.backward(grad),
    )


def dlrm(batch: int) -> Timed:
    tables, offsets = bags(DLRM_TABLES, DLRM_ROWS), torch.arange(DLRM_TABLES * batch + 1)
    grad = torch.full((batch, DLRM_TABLES * DIM), 0.01)

    def steps(batches: list[torch.Tensor]) -> None:
        for keys in batches:
            tables(keys, offsets).backward(grad)

    return lambda: [torch.from_numpy(dlrm_keys(batch).ravel()) for _ in range(DLRM_STEPS)], steps


serve(fbgemm_gpu.__version__, push, dlrm)
