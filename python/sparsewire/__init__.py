"""Sparse push, pull and embedding lookup over shared memory, RDMA and TCP.

>>> import sparsewire as sw
>>> with sw.Server() as server, sw.connect(server.address) as client:
...     items = client.sparse_table("items", dim=2, optimizer=sw.SGD(lr=0.5))
...     items.push([7], [[1.0, -2.0]])
...     items.pull([7, 8]).tolist()
[[-0.5, 1.0], [0.0, 0.0]]

`sparsewire.torch` has modules for PyTorch, and is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING

from . import transport
from ._native import (
    Bags,
    Client,
    DenseTensor,
    Future,
    Server,
    Table,
    TensorBuffer,
    __version__,
    connect,
    hash_keys,
    role,
    run_server,
)
from .errors import (
    ArgumentTypeError,
    CallbackError,
    CheckpointError,
    ClosedError,
    ConflictError,
    DeadlockError,
    DisconnectedError,
    DiskError,
    Error,
    ForkedError,
    InvalidArgumentError,
    KilledError,
    LimitExceededError,
    NotFiniteError,
    NotFoundError,
    OutcomeUnknownError,
    OutOfMemoryError,
    OutOfRangeError,
    PartlyAppliedError,
    ProtocolError,
    RefusedError,
    RoundFailedError,
    ServerRestartedError,
    TimedOutError,
    WorkerDiedError,
    WrongServerListError,
)
from .kvstore import KVStore
from .optim import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    AdamW,
    Constant,
    Ftrl,
    Initializer,
    LazyAdam,
    Normal,
    Optimizer,
    Replace,
    RMSprop,
    RowWiseAdagrad,
    Schedule,
    Signum,
    Uniform,
    Zeros,
)
from .pipeline import MicroBatch, Queue, Ragged, Stage, StageClient
from .saved import Checkpoint, SavedTable, SavedTensor, open_checkpoint

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "ArgumentTypeError",
    "Bags",
    "CallbackError",
    "Checkpoint",
    "CheckpointError",
    "Client",
    "ClosedError",
    "ConflictError",
    "Constant",
    "DeadlockError",
    "DenseTensor",
    "DisconnectedError",
    "DiskError",
    "Error",
    "ForkedError",
    "Ftrl",
    "Future",
    "Initializer",
    "InvalidArgumentError",
    "KVStore",
    "KilledError",
    "LazyAdam",
    "LimitExceededError",
    "MicroBatch",
    "Normal",
    "NotFiniteError",
    "NotFoundError",
    "Optimizer",
    "OutOfMemoryError",
    "OutOfRangeError",
    "OutcomeUnknownError",
    "PartlyAppliedError",
    "ProtocolError",
    "Queue",
    "RMSprop",
    "Ragged",
    "RefusedError",
    "Replace",
    "RoundFailedError",
    "RowWiseAdagrad",
    "SavedTable",
    "SavedTensor",
    "Schedule",
    "Server",
    "ServerRestartedError",
    "Signum",
    "Stage",
    "StageClient",
    "Table",
    "TensorBuffer",
    "TimedOutError",
    "Uniform",
    "WorkerDiedError",
    "WrongServerListError",
    "Zeros",
    "__version__",
    "connect",
    "hash_keys",
    "open_checkpoint",
    "role",
    "run_server",
    "transport",
]

if TYPE_CHECKING:
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name == "torch":
            return importlib.import_module(".torch", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
