"""Incremental checkpoints, followers, the read token and checkpoints without a server."""

import contextlib
import shutil
import threading
import time

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support import wait_until

import sparsewire as sw

KEYS = np.arange(-500, 500) * 7919
MISSING = np.array([1, -1, 2**62])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@contextlib.contextmanager
def job(directory, servers=1, **options):
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(sw.Server(checkpoint_dir=directory, **options))
            for _ in range(servers)
        ]
        yield stack.enter_context(sw.connect([it.address for it in started], **options))


@contextlib.contextmanager
def following(source, **options):
    with sw.Server(follow=source, **options) as server, sw.connect(server.address) as client:
        yield server, client


def filled(client, **options):
    items = client.sparse_table("items", 8, sw.Adagrad(lr=0.5), sw.Normal(seed=3), **options)
    items.assign(KEYS, normal(len(KEYS), 8))
    return items


def own_bytes(directory):
    """Those of the files that no other checkpoint shares."""
    stats = [it.stat() for it in directory.rglob("*") if it.is_file()]
    return sum(it.st_size for it in stats if it.st_nlink == 1)


def test_a_save_with_a_base_writes_the_changes_and_outlives_its_base(tmp_path):
    keys, rows = np.arange(20_000), normal(20_000, 16)
    with job(tmp_path, servers=2) as client:
        items = client.sparse_table("items", 16, sw.SGD(lr=1))
        items.assign(keys, rows)
        client.save("first")
        whole = own_bytes(tmp_path / "first")
        items.push(keys[:100], np.ones((100, 16)))
        items.remove(keys[100:110])
        client.advance_step(5)
        client.save("second", base="first")
        assert own_bytes(tmp_path / "second") < whole / 30
        first, second = client.list_checkpoints()
        assert [(it["name"], it["step"]) for it in (first, second)] == [("first", 0), ("second", 5)]
        assert first["id"] != second["id"] and second["bytes"] > rows.nbytes
        assert abs(second["saved_at_ms"] / 1000 - time.time()) < 600
    rows[:100] -= 1
    rows[100:110] = 0

    shutil.rmtree(tmp_path / "first")
    saved = sw.open_checkpoint(tmp_path / "second")
    with job(tmp_path, servers=3) as client:
        assert client.loaded_checkpoint() is None
        client.load("second")
        assert client.loaded_checkpoint() == saved.info == second
        assert [it["checkpoint"] for it in client.server_stats()] == [second] * 3
        for items in (client.open_table("items"), saved["items"]):
            assert_array_equal(items.pull(keys), rows)
            assert len(items) == len(keys) - 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_opened_checkpoint_reads_as_its_servers_did(tmp_path, dtype):
    rows = torch.from_numpy(normal(len(KEYS), 8)).to(dtype).float()
    with job(tmp_path, servers=2) as client:
        served = filled(client, dtype=dtype)
        client.save("it")
        items = sw.open_checkpoint(str(tmp_path / "it"))["items"]
        shutil.rmtree(tmp_path / "it")
        assert (items.name, items.dim, items.rows, items.spec) == ("items", 8, None, served.spec)
        assert items.optimizer() == served.optimizer()
        assert_array_equal(items.keys(), np.sort(KEYS.view(np.uint64)))
        assert_array_equal(np.concatenate([it for _, it in items.scan()]), rows.roll(500, 0))

        assert_array_equal(items.pull(torch.from_numpy(KEYS).view(10, -1)), rows.view(10, -1, 8))
        assert_array_equal(items.pull(KEYS[::3].astype(np.int32)), rows[::3])
        assert_array_equal(items.pull(0), rows[500])
        assert items.pull([]).shape == (0, 8)
        out = torch.empty(2, 8)
        assert items.pull(KEYS[:2].tolist(), out) is out and torch.equal(out, rows[:2])
        assert_array_equal(items.pull(MISSING), served.pull(MISSING))
        assert_array_equal(items.initial(KEYS), served.initial(KEYS))

        places, offsets = torch.tensor([4, 9, 4, 999, 0, 7]), torch.tensor([0, 3, 3, 4])
        factors = torch.from_numpy(normal(6))
        for mode, weights in [("sum", None), ("sum", factors), ("mean", None), ("max", None)]:
            expected = torch.nn.functional.embedding_bag(
                places, rows, offsets, mode=mode, per_sample_weights=weights
            )
            pooled = items.lookup(KEYS[places], offsets, mode, weights=weights)
            assert_allclose(pooled, expected, atol=1e-6)

        mixed = np.append(MISSING, KEYS[0])
        for table in (items, served):
            assert_array_equal(table.lookup(mixed, [0], zeros_for_missing=True), rows[:1])
            requests = [(table, MISSING), (table, MISSING), (table, mixed, sw.Bags([0]))]
            pulled = table.client.pull_many(requests, zeros_for_missing=[True, False, True])
            assert not pulled[0].any() and pulled[1].all()
            assert_array_equal(pulled[2], rows[:1])
            with pytest.raises(sw.InvalidArgumentError, match="3 items in zeros_for_missing"):
                table.client.pull_many(requests, zeros_for_missing=[True])


@pytest.fixture
def saved(tmp_path):
    with job(tmp_path, servers=2) as client:
        filled(client)
        users = client.bounded_table("users", 50, 4, sw.SGD(lr=1), sw.Constant(2))
        users.push([7], [[1, 1, 1, 1]])
        client.dense_tensor("bias", (3, 7001), sw.SGD(lr=1)).assign(normal(3, 7001))
        client.save("it")
    with sw.open_checkpoint(tmp_path / "it") as checkpoint:
        yield checkpoint


def test_a_checkpoint_has_bounded_tables_and_dense_tensors(saved):
    assert list(saved) == [it["name"] for it in saved.list_tables()] == ["items", "users", "bias"]
    assert "bias" in saved and "other" not in saved and saved.get("other") is None
    users, bias = saved["users"], saved["bias"]
    assert (users.rows, len(users), bias.shape) == (50, 50, (3, 7001))
    assert users.pull([7, 8], zeros_for_missing=True).tolist() == [[1] * 4, [2] * 4]
    assert_array_equal(bias.pull(), normal(3, 7001))
    assert_array_equal(saved.open_tensor("bias").pull(torch.empty(3, 7001)), normal(3, 7001))


def test_a_checkpoint_refuses_writes_and_wrong_arguments(saved, tmp_path):
    items, bias = saved["items"], saved["bias"]
    for error, text, call in [
        (sw.RefusedError, "read-only", lambda: items.push([1], np.ones((1, 8)))),
        (sw.RefusedError, "read-only", lambda: items.remove([0])),
        (sw.RefusedError, "read-only", lambda: bias.assign(normal(3, 7001))),
        (sw.RefusedError, "read-only", lambda: saved.drop_table("items")),
        (sw.NotFoundError, "it has .'items'", lambda: saved["other"]),
        (sw.InvalidArgumentError, "dense tensor", lambda: saved.open_table("bias")),
        (sw.OutOfRangeError, "50", lambda: saved["users"].pull([50])),
        (sw.ArgumentTypeError, "keys", lambda: items.pull([0.5])),
        (sw.InvalidArgumentError, "shape", lambda: items.pull([1], np.empty((2, 8), np.float32))),
        (sw.InvalidArgumentError, "offset", lambda: items.lookup([1, 2], [0, 3])),
        (sw.CheckpointError, "absent", lambda: sw.open_checkpoint(tmp_path / "absent")),
    ]:
        with pytest.raises(error, match=text):
            call()
    saved.close()
    with pytest.raises(sw.ClosedError):
        items.pull([1])


def test_a_damaged_checkpoint_gives_no_rows(tmp_path):
    with job(tmp_path) as client:
        filled(client)
        client.save("it")
    part = max((tmp_path / "it").rglob("*"), key=lambda it: it.stat().st_size)
    data = bytearray(part.read_bytes())
    data[len(data) // 2] ^= 1
    part.write_bytes(data)
    with pytest.raises(sw.CheckpointError, match=part.name):
        sw.open_checkpoint(tmp_path / "it")["items"].pull(KEYS)


def test_other_threads_run_during_a_read_of_a_checkpoint(saved):
    items, keys = saved["items"], np.tile(KEYS, 300)
    out = np.zeros((len(keys), 8), np.float32)

    def sees_a_read_under_way():
        out[:] = 0
        reader = threading.Thread(target=items.pull, args=(keys, out))
        reader.start()
        while reader.is_alive() and not (out[0, 0] and not out[-1, 0]):
            pass
        has_seen = out[0, 0] and not out[-1, 0]
        reader.join()
        return has_seen

    wait_until(sees_a_read_under_way)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, "float16", "int8"])
def test_a_follower_keeps_up_and_outlives_training(tmp_path, dtype):
    rows = normal(len(KEYS), 8)

    def is_current(table):
        if dtype == "int8":
            return (abs(table.pull(KEYS) - rows).max(1) <= abs(rows).max(1) / 250).all()
        stored = torch.float16 if dtype == "float16" else dtype or torch.float32
        return np.array_equal(table.pull(KEYS), torch.from_numpy(rows).to(stored).float())

    with contextlib.ExitStack() as serving:
        with job(tmp_path, servers=2) as client:
            trained = filled(client)
            server, reader = serving.enter_context(following(client.servers, dtype=dtype))
            items = reader.open_table("items")
            assert is_current(items) and items.optimizer() is None
            assert client.server_stats()[0]["follower"] is None
            state = server.stats()["follower"]
            assert state["error"] is None and state["lag_ms"] >= 0
            assert client.servers[1] in state["source"]

            trained.assign([5], np.ones((1, 8)))
            wait_until(lambda: len(items) == len(KEYS) + 1)
            trained.remove([5])
            trained.push(KEYS[:10], np.ones((10, 8)))
            rows[:10] = trained.pull(KEYS[:10])
            wait_until(lambda: is_current(items) and len(items) == len(KEYS))
        wait_until(lambda: reader.server_stats()[0]["follower"]["error"])
        assert is_current(items)
        assert not items.pull(MISSING, zeros_for_missing=True).any()
        with pytest.raises(sw.RefusedError, match="follower"):
            items.push(KEYS[:1], np.ones((1, 8)))


def test_a_follower_of_a_directory_switches_to_each_checkpoint(tmp_path):
    with job(tmp_path) as client:
        trained = filled(client)
        client.save("first")
        with following(tmp_path) as (server, reader):
            items = reader.open_table("items")
            trained.assign(KEYS[:3], np.ones((3, 8)))
            assert reader.loaded_checkpoint()["name"] == "first"
            assert_array_equal(items.pull(KEYS), normal(len(KEYS), 8))
            client.save("second", base="first")
            wait_until(lambda: server.stats()["checkpoint"] == client.list_checkpoints()[-1])
            assert_array_equal(items.pull(KEYS), trained.pull(KEYS))


def test_a_servers_options_for_serving_are_checked(tmp_path):
    for options, text in [
        ({"follow": str(tmp_path)}, "pathlib.Path"),
        ({"follow": 7}, "list of addresses"),
        ({"dtype": "int8"}, "follower"),
        ({"follow": tmp_path, "dtype": "int4"}, "int4"),
        ({"read_token": "same", "token": "same"}, "different"),
    ]:
        with pytest.raises(sw.InvalidArgumentError, match=text):
            sw.Server(**options)


def test_the_read_token_gives_clients_and_followers_only_reads(tmp_path):
    with (
        sw.Server(checkpoint_dir=tmp_path, token="write", read_token="read") as server,
        sw.connect(server.address, token="write") as writer,
    ):
        filled(writer)
        with sw.connect(server.address, token="read") as reader:
            items = reader.open_table("items")
            for write in [
                lambda: items.push(KEYS[:1], np.ones((1, 8))),
                items.clear,
                lambda: reader.drop_table("items"),
                lambda: reader.sparse_table("other", 2),
                lambda: reader.save("it"),
            ]:
                with pytest.raises(sw.RefusedError, match="read token"):
                    write()
            assert_array_equal(items.pull(KEYS), normal(len(KEYS), 8))
        with (
            sw.Server(follow=[server.address], token="read") as follower,
            sw.connect(follower.address, token="read") as reader,
        ):
            assert_array_equal(reader.open_table("items").pull(KEYS), normal(len(KEYS), 8))
