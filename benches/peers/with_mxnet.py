"""MXNet's asynchronous KVStore, which runs on ps-lite.

In the server and the scheduler, importing mxnet runs that role and never returns.
"""

from functools import cache

import mxnet as mx
import numpy as np
from workload import DIM, LR, ROWS, Timed, dense_values, serve, uniform_keys

KEY = 0
store = mx.kv.create("dist_async")


@cache
def fill_table() -> None:
    store.init(KEY, mx.nd.ones((ROWS, DIM)).tostype("row_sparse"))
    store.set_optimizer(mx.optimizer.AdaGrad(learning_rate=LR))


def ready(array: mx.nd.NDArray) -> mx.nd.NDArray:
    array.wait_to_read()
    return array


def pull(keys: int) -> Timed:
    fill_table()
    out = mx.nd.sparse.zeros("row_sparse", (ROWS, DIM))

    def call(ids: mx.nd.NDArray) -> None:
        store.row_sparse_pull(KEY, out=out, row_ids=ids)
        out.wait_to_read()

    return lambda: ready(mx.nd.array(uniform_keys(keys), dtype=np.int64)), call


def push(keys: int) -> Timed:
    """It wants sorted, distinct keys. Making them so is not timed."""
    fill_table()

    def gradient() -> mx.nd.NDArray:
        ids = np.unique(uniform_keys(keys))
        rows = np.full((len(ids), DIM), 0.01, np.float32)
        return ready(mx.nd.sparse.row_sparse_array((rows, ids), shape=(ROWS, DIM)))

    def call(grad: mx.nd.NDArray) -> None:
        store.push(KEY, grad)
        mx.nd.waitall()

    return gradient, call


@cache
def dense(mebibytes: int) -> Timed:
    """A store has one optimizer, so this needs a job of its own."""
    grad, out = mx.nd.ones(dense_values(mebibytes)), mx.nd.zeros(dense_values(mebibytes))
    store.init(KEY, out)
    store.set_optimizer(mx.optimizer.SGD(learning_rate=LR))

    def call(_: None) -> None:
        store.push(KEY, grad)
        store.pull(KEY, out=out)
        out.wait_to_read()

    call(None)
    assert np.isclose(out[-1].asscalar(), -LR)
    return lambda: None, call


serve(mx.__version__, pull, push, dense)
