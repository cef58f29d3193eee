"""The client's verbs, through the bindings."""

import math
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparsewire as sw

RULES = {
    "sgd": sw.SGD,
    "adagrad": sw.Adagrad,
    "row_wise_adagrad": sw.RowWiseAdagrad,
    "adam": sw.Adam,
    "lazy_adam": sw.LazyAdam,
    "adamw": sw.AdamW,
    "ftrl": sw.Ftrl,
    "rmsprop": sw.RMSprop,
    "adadelta": sw.Adadelta,
    "signum": sw.Signum,
    "replace": sw.Replace,
}


@pytest.mark.parametrize("name", RULES)
def test_an_optimizer_has_the_defaults_of_the_servers_rule(client: sw.Client, name: str) -> None:
    optimizer = RULES[name]()
    assert optimizer == sw.Optimizer(name) == pickle.loads(pickle.dumps(optimizer))
    table = client.sparse_table("t", 2, optimizer)
    table.push([1], [[1, -1]])
    assert table.pull([1]).all()
    assert table.optimizer() == optimizer


def test_optimizer_arguments_reach_their_parameters() -> None:
    assert sw.Ftrl(0.1, 2, 3).params == {"lr": 0.1, "l1": 2, "l2": 3}
    assert sw.Adam(0.1, (0.5, 0.6), 1e-3, lazy=True) == sw.Optimizer(
        "adam", lr=0.1, beta1=0.5, beta2=0.6, eps=1e-3, lazy=True
    )
    assert sw.SGD(np.float32(0.5), 0.9).replace(lr=1).params == {"lr": 1, "momentum": 0.9}
    assert sw.Optimizer.from_mxnet("opt_type=ccsgd\nlr=0.25f").lr == 0.25


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: sw.SGD(lr=-1), "lr"),
        (lambda _: sw.SGD(lr=math.nan), "lr"),
        (lambda _: sw.SGD(lr="fast"), "lr"),
        (lambda _: sw.Adagrad(momentum=0.9), "momentum"),
        (lambda _: sw.Adam(betas=0.9), "betas"),
        (lambda _: sw.Normal(std=-1), "std"),
        (lambda _: sw.Normal(seed=-1), "seed"),
        (lambda _: sw.Schedule.piecewise([5], [1]), "values"),
        (lambda c: c.sparse_table("t", -1), "dim cannot be negative"),
        (lambda c: c.sparse_table("t", 1, "sgd"), "sparsewire.Optimizer, not str"),
        (lambda c: c.sparse_table("t", 1, init=sw.SGD()), "sparsewire.Initializer, not SGD"),
        (lambda c: c.sparse_table("t", 1, mode="eager"), "mode must be one of"),
        (lambda c: sw.connect(c.servers, timeout=0), "timeout must be above 0"),
        (lambda c: sw.connect(c.servers, transport="pigeon"), "pigeon"),
        (lambda _: sw.connect(7070), "address must be a string"),
        (lambda _: sw.connect(), "no job to join"),
    ],
)
def test_a_bad_setting_is_named(
    client: sw.Client, make: Callable[[sw.Client], object], message: str
) -> None:
    with pytest.raises(sw.InvalidArgumentError, match=message):
        make(client)


def test_initializers_give_their_distributions(client: sw.Client) -> None:
    def values(init: sw.Initializer) -> np.ndarray:
        return client.sparse_table(repr(init), 50, init=init).pull(np.arange(1000))

    assert not values(sw.Zeros()).any()
    assert (values(sw.Constant(3)) == 3).all()
    uniform, normal = values(sw.Uniform(2, 4)), values(sw.Normal(1, 0.5, seed=2**64 - 1))
    assert_allclose([uniform.min(), uniform.max()], [2, 4], atol=0.01)
    assert_allclose([normal.mean(), normal.std()], [1, 0.5], atol=0.01)
    assert (normal != values(sw.Normal(1, 0.5, seed=1))).any()


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [
        (sw.Schedule.constant(warmup=8), 0.5),
        (sw.Schedule.exponential(0.5, interval=3, staircase=True), 0.5),
        (sw.Schedule.natural_exp(0.25), math.exp(-1)),
        (sw.Schedule.inverse_time(1), 0.2),
        (sw.Schedule.noam(4, 1), 0.25),
        (sw.Schedule.piecewise([2, 9], [1, 0.3, 0.1]), 0.3),
        (sw.Schedule.polynomial(8, 0.2, 2), 0.4),
        (sw.Schedule.cosine(8, 0.2), 0.6),
    ],
)
def test_a_schedule_scales_the_step(client: sw.Client, schedule: sw.Schedule, rate: float) -> None:
    table = client.sparse_table("t", 1, scheduled=True)
    client.set_default_optimizer(sw.SGD(lr=2))
    client.set_schedule(schedule)
    assert [client.advance_step(), client.advance_step(3), client.step()] == [1, 4, 4]
    table.push([1], [[-1]])
    assert_allclose([client.rate(), table.pull(1)[0]], [rate, 2 * rate], rtol=1e-6)


def test_tables_are_opened_listed_and_dropped(client: sw.Client, table: sw.Table) -> None:
    bounded = client.bounded_table("ids", 5, 2)
    client.dense_tensor("bias", 3)
    assert (table.rows, bounded.rows, client.open_table("items").dim) == (None, 5, 4)
    assert client.open_tensor("bias").shape == (3,)
    assert [spec["name"] for spec in client.list_tables()] == ["items", "ids", "bias"]
    assert client.list_tables()[0] == table.spec
    with pytest.raises(sw.ConflictError):
        client.sparse_table("items", 5)
    with pytest.raises(IndexError) as caught:
        bounded.pull([1, 5])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.keys, str(copy)) == (sw.OutOfRangeError, [5], str(caught.value))
    client.drop_table("items")
    with pytest.raises(sw.NotFoundError):
        table.pull([1])
    client.close()
    with pytest.raises(sw.ClosedError):
        bounded.pull([1])


def test_rows_are_admitted_scanned_shrunk_and_removed(client: sw.Client) -> None:
    table = client.sparse_table("t", 1, sw.SGD(lr=1), sw.Constant(5), admit_at=2)
    table.push([1, 2, 3, 4], np.ones((4, 1)))
    assert (len(table), table.stats()[0]["candidates"], bool(table)) == (0, 4, True)
    table.push([1, 2, 3], np.ones((3, 1)))
    assert table.pull([1, 9], zeros_for_missing=True).tolist() == [[4], [0]]
    assert table.remove([3, 9]) == 1
    client.advance_step(10)
    table.set_optimizer(sw.SGD(lr=2))
    table.with_priority(1).push_pooled([1, 1], [0], [[1]], "sum", weights=[1, 0.5])
    assert table.shrink(idle_steps=5) == 1
    assert [(keys.tolist(), rows.tolist()) for keys, rows in table.scan()] == [([1], [[1]])]


def test_several_tables_take_one_round_trip(server: sw.Server) -> None:
    client = sw.connect(server.address, mapped_reads=False)
    tables = [client.sparse_table(f"t{dim}", dim, sw.SGD(lr=1)) for dim in (1, 2, 3)]
    before = client.stats()["requests"]
    client.push_many_async([(t, [7], np.full((1, t.dim), -t.dim)) for t in tables]).result()
    outs = [np.empty(t.dim, np.float32) for t in tables]
    assert client.pull_many(dict.fromkeys(tables, 7), outs)[2] is outs[2]
    assert client.stats()["requests"] == before + 2
    later = client.pull_many_async((t, 7) for t in tables).result()
    assert [row.tolist() for row in outs + later] == [[1], [2, 2], [3, 3, 3]] * 2


def test_a_dense_tensor_keeps_its_shape(client: sw.Client) -> None:
    tensor = client.dense_tensor("w", (2, 3), sw.SGD(lr=1))
    value = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert [tensor.init(value), tensor.init(-value)] == [True, False]
    tensor.push(-value)
    tensor.push_async(-value).result()
    assert_array_equal(tensor.pull_async().result(), 3 * value, strict=True)
    both = value.copy()
    assert_array_equal(tensor.push_pull(both, out=both), 2 * value)
    tensor.assign(value.tolist())
    assert_array_equal(tensor.pull(), value)
    with pytest.raises(ValueError, match=r"grad of shape \(2, 3\), got \(3, 2\)"):
        tensor.push(value.T)


def test_a_future_waits_for_the_round_and_keeps_its_result(workers: list[sw.Client]) -> None:
    first, second = (it.sparse_table("t", 1, sw.SGD(lr=1), mode="sync") for it in workers)
    first.push([1], [[2]])
    future = first.pull_async([1])
    assert not future.done()
    assert not first.is_ready_for_pull()
    with pytest.raises(TimeoutError):
        future.result(timeout=0.01)
    with ThreadPoolExecutor(3) as pool:
        waiters = [pool.submit(future.result) for _ in range(3)]
        second.push([1], [[4]])
    assert future.done()
    assert all(waiter.result() is future.result(timeout=0) for waiter in waiters)
    assert future.result().tolist() == [[-3]]


def test_a_failed_push_is_reported_by_its_future_or_by_flush(client: sw.Client) -> None:
    table = client.sparse_table("no optimizer", 1)
    future = table.push_async([1], [[1]])
    for _ in range(2):
        with pytest.raises(sw.Error, match="optimizer"):
            future.result()
    table.flush()
    table.push_async([1], [[1]])
    with pytest.raises(sw.Error, match="optimizer"):
        table.flush()


def test_a_worker_that_finishes_lets_the_other_go_on(workers: list[sw.Client]) -> None:
    assert [(it.rank, it.num_workers) for it in workers] == [(0, 2), (1, 2)]
    table = workers[0].sparse_table("t", 1, sw.SGD(lr=1), mode="sync", reduce="sum")
    workers[1].finish_rounds()
    table.push([1], [[2]])
    assert table.pull(1) == -2


def test_a_timed_out_barrier_names_who_is_missing() -> None:
    with sw.Server(workers=3) as server:
        client = sw.connect(server.address, rank=1, round_timeout=0.2)
        with pytest.raises(sw.TimedOutError) as caught:
            client.barrier()
        assert caught.value.ranks == [0, 2]
        assert not server.wait_for_workers(0)


def test_a_token_is_checked_and_reconnecting_keeps_it() -> None:
    with sw.Server(token="secret") as server:
        with pytest.raises(sw.RefusedError):
            sw.connect(server.address, token="guess")
        with sw.connect(server.address, token="secret").reconnect() as client:
            assert client.server_stats()[0]["clients"] == 1
    with pytest.raises(sw.ClosedError):
        server.stats()


def test_a_checkpoint_restores_rows_and_optimizer_state(tmp_path: Path) -> None:
    def tables(client: sw.Client) -> list[sw.Table]:
        return [client.sparse_table(name, 1, sw.Adagrad(lr=1)) for name in "ab"]

    with sw.Server(checkpoint_dir=tmp_path) as server, sw.connect(server.address) as client:
        client.push_many([(table, [-1], [[3]]) for table in tables(client)])
        reports = []
        client.save("step-1", progress=lambda *report: reports.append(report))
        assert reports[-1][0] == reports[-1][1] > 0
        with pytest.raises(ZeroDivisionError):
            client.save("other", progress=lambda *_: 1 / 0)
    with sw.Server(checkpoint_dir=tmp_path) as server, sw.connect(server.address) as client:
        a, b = tables(client)
        client.load("step-1", tables=["a"])
        a.push([-1], [[4]])
        assert_allclose([a.pull(-1), b.pull(-1)], [[-1 - 4 / 5], [0]])
        with pytest.raises(sw.Error, match="never-saved"):
            client.load("never-saved")


def test_tables_without_a_seed_start_differently(client):
    for init in [sw.Normal(std=0.1), sw.Uniform()]:
        users, items = (client.sparse_table(f"{it} {init.name}", 8, init=init) for it in "ui")
        assert not np.isin(users.pull(range(9)), items.pull(range(9))).any()
        users.assign([1], np.ones((1, 8)))
        np.testing.assert_array_equal(users.initial([[0, 2]]), users.pull([[0, 2]]))
        assert (users.initial([1]) != 1).all()


def test_a_push_brings_its_rate_or_no_gradient(client):
    a, b = (client.sparse_table(name, 1, sw.SGD(lr=1, momentum=0.5)) for name in "ab")
    client.push_many([(a, [1], [[4]]), (b, [1], [[4]])], lr=[0.5, None])
    client.push_many_async([(a, None, None), (b, [], [])]).result()
    assert (a.pull(1), b.pull(1)) == (-2, -6)
    with pytest.raises(sw.InvalidArgumentError, match="expected 1 rates"):
        client.push_many([(a, [1], [[4]])], lr=[])

    ((keys, rows, state),) = b.scan(state=True)
    assert state.tolist() == [[2]]
    a.assign(keys, rows, state=state)
    a.set_updates(9)
    a.push([], [])
    assert (a.pull(1), a.stats()[0]["updates"]) == (-7, 10)


def test_handles_survive_a_reconnection(client, table):
    table.assign([1], [[1, 2, 3, 4]])
    assert client.reconnect() is client
    assert table.pull(1).tolist() == [1, 2, 3, 4]


def test_a_future_that_a_barrier_blocks_raises(workers):
    table = workers[1].sparse_table("t", 1, sw.SGD(), mode="sync")
    table.push([1], [[1]])
    with ThreadPoolExecutor() as pool:
        for future in [table.pull_async([1]), pool.submit(workers[0].barrier)]:
            with pytest.raises(sw.DeadlockError, match=r"finish_rounds\(\)"):
                future.result()
