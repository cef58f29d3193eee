"""The key-value store."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsewire as sw

ONES = np.ones((3, 2), np.float32)


def test_a_local_store_takes_lists_of_keys_and_of_devices() -> None:
    store = sw.KVStore("local")
    assert (store.type, store.rank, store.num_workers, store.role) == ("local", 0, 1, "worker")
    store.init([3, "3"], [ONES, [5.0]])
    store.push([3, "3"], [[ONES, 2 * ONES], [7.0]])
    outs = [np.empty_like(ONES), np.empty_like(ONES)]
    assert store.pull([3, "3"], [outs, None])[1].tolist() == [7]
    assert_array_equal(outs, [3 * ONES] * 2)
    assert_array_equal(store.pull_async(3).result(), 3 * ONES)


def test_an_updater_changes_the_value_unless_it_raises() -> None:
    def update(key: int | str, grad: np.ndarray, value: np.ndarray) -> None:
        value[0] += key * grad[0]
        if grad[1, 0] < 0:
            raise ArithmeticError("from the updater")

    store = sw.KVStore()
    store.init(10, ONES)
    store.set_updater(update)
    store.push(10, ONES)
    with pytest.raises(ArithmeticError, match="from the updater"):
        store.push(10, -ONES)
    assert store.pull(10).tolist() == [[11, 11], [1, 1], [1, 1]]


def test_bad_input_names_the_key_or_the_type() -> None:
    store = sw.KVStore()
    store.init("w", ONES)
    with pytest.raises(sw.InvalidArgumentError, match="dist_sync"):
        sw.KVStore("device")
    with pytest.raises(sw.NotFoundError, match='"v"'):
        store.pull("v")
    with pytest.raises(sw.InvalidArgumentError, match=r'"w" of shape \(3, 2\), got \(2, 3\)'):
        store.push("w", ONES.T)
    with pytest.raises(sw.InvalidArgumentError, match="one for each key"):
        store.push(["w", "w"], ONES)
    with pytest.raises(TypeError, match="not float"):
        store.pull(1.5)


def test_dist_sync_starts_from_rank_0_and_sums(workers: list[sw.Client]) -> None:
    def work(client: sw.Client) -> list[list[float]]:
        store = sw.KVStore("dist_sync", client)
        store.set_optimizer("opt_type=sgd\nlr=0.5f")
        store.init("w", [10.0 + store.rank])
        store.init("e", ONES, row_sparse=True)
        store.push_rows("e", [store.rank], [[2, 4]])
        value = store.push_pull("w", [2.0 + 2 * store.rank], priority=1)
        return [value.tolist(), *store.row_sparse_pull("e", [2, 1]).tolist()]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, workers)) == [[[7], [1, 1], [0, -1]]] * 2


def test_a_command_reaches_the_handler_and_so_does_its_failure() -> None:
    with sw.Server(command_handler=lambda head, body: body * (6 // head)) as server:
        store = sw.KVStore("dist_async", sw.connect(server.address))
        assert store.send_command(3, "ab") == ["abab"]
        with pytest.raises(sw.Error, match="ZeroDivisionError"):
            store.send_command(0)
        store.close()
