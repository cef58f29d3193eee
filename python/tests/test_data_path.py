"""Every data path across processes, against NumPy. It needs no torch.

It runs over shm and tcp, or over what SPARSEWIRE_TRANSPORT names, such as rdma.
"""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import PATIENCE_S, running, script, serving

import sparsewire as sw

pytestmark = pytest.mark.parametrize(
    "transport", (os.environ.get("SPARSEWIRE_TRANSPORT") or "shm,tcp").split(",")
)


def test_two_servers_agree_with_numpy(transport: str) -> None:
    rng = np.random.default_rng(0)
    with (
        serving() as (_, first),
        serving() as (_, second),
        sw.connect([first, second], transport=transport, timeout=PATIENCE_S) as client,
    ):
        assert client.transports == [transport] * 2
        keys = rng.integers(-(2**63), 2**63, 300)
        sparse = client.sparse_table("sparse", 8, sw.Adagrad(lr=0.1), sw.Normal(seed=1))
        weights, squares = sparse.pull(keys).astype(float), np.zeros((300, 8))
        for step in range(6):
            picks = rng.integers(0, 300, 200)
            grads = rng.normal(size=(200, 8)).astype(np.float32)
            if step % 2:
                sparse.push(keys[picks], grads)
            else:
                sparse.push_async(keys[picks], grads)
            summed = np.zeros_like(weights)
            np.add.at(summed, picks, grads)
            squares += summed**2
            weights -= 0.1 * summed / (np.sqrt(squares) + 1e-10)
        assert_allclose(sparse.pull(keys), weights, atol=1e-5)
        assert_allclose(sparse.pull_async(keys).result(), weights, atol=1e-5)
        assert len(sparse) == squares.any(axis=1).sum()
        pooled = [weights[:7].mean(0), np.zeros(8), weights[7:].mean(0)]
        assert_allclose(sparse.lookup(keys, [0, 7, 7], "mean"), pooled, atol=1e-5)

        bounded = client.bounded_table("bounded", 10, 2, sw.SGD(lr=1))
        client.push_many([(bounded, [1, 2, 2], [[1, 2], [3, 4]], sw.Bags([0, 2]))])
        ours, largest = client.pull_many([(bounded, [1, 2]), (sparse, keys, sw.Bags([0], "max"))])
        assert_array_equal(ours, [[-1, -2], [-4, -6]])
        assert_allclose(largest, [weights.max(0)], atol=1e-5)

        value = rng.normal(size=(300, 401)).astype(np.float32)
        dense = client.dense_tensor("dense", value.shape, sw.SGD(lr=0.5))
        assert dense.init(value)
        assert_array_equal(dense.push_pull(value), value / 2)

        buffer = dense.registered_buffer()
        view = buffer.array
        view[...] = value / 2
        dense.push_from(buffer)
        dense.pull_into(buffer)
        del buffer
        assert_array_equal(view, value / 4)


def test_a_channel_echoes_messages_of_every_size(transport: str) -> None:
    echo = """
        with sw.transport.connect(sys.argv[1], timeout=240) as channel:
            while message := channel.recv():
                channel.send(message)
    """
    with (
        sw.transport.Listener(transport=transport, timeout=PATIENCE_S) as listener,
        running(*script(echo), listener.address),
        listener.accept() as channel,
    ):
        assert channel.transport == transport
        for size in (1, 100, 70_000, 3_000_000):
            message = np.random.default_rng(size).bytes(size)
            channel.send(message)
            assert channel.recv() == message
        channel.send(b"")
        with pytest.raises(sw.ClosedError):
            channel.recv()
