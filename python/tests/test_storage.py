"""16-bit rows, eviction, rows on disk, and memory that has been freed."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from ported import RULE, Model, optimizer_for, train
from support import wait_until
from torch import nn
from torch.testing import assert_close

import sparsewire as sw

HALVES = [torch.bfloat16, torch.float16]
LIMIT = "16MiB"


@contextlib.contextmanager
def served(**options):
    with sw.Server(**options) as server, sw.connect(server.address) as client:
        yield client


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", HALVES)
def test_assigned_and_initial_rows_are_rounded_as_pytorch_rounds(client, dtype):
    init, keys = sw.Normal(seed=1), np.arange(200)
    # From subnormal numbers of float16 to near its largest, and then two ties.
    rows = random(200, 7) * torch.logspace(-8, 4, 200)[:, None]
    rows[0, :2] = 1 + torch.finfo(dtype).eps * torch.tensor([0.5, 1.5])
    initial = torch.from_numpy(client.sparse_table("full", 7, init=init).pull(keys))
    for table in [
        client.sparse_table("sparse", 7, init=init, dtype=dtype),
        client.bounded_table("bounded", 200, 7, init=init, dtype=str(dtype).split(".")[1]),
    ]:
        assert_array_equal(table.pull(keys), initial.to(dtype).float())
        table.assign(keys, rows)
        assert table.pull(keys).dtype == np.float32
        assert_array_equal(table.pull(keys), rows.to(dtype).float())


@pytest.mark.parametrize("dtype", HALVES)
def test_updates_below_the_last_place_add_up(client, dtype):
    table = client.sparse_table("items", 64, sw.SGD(lr=1), sw.Constant(1), dtype=dtype)
    unit, keys = torch.finfo(dtype).eps, np.arange(16)
    for _ in range(256):
        table.push(keys, np.full((16, 64), -unit / 64))
    rows = torch.from_numpy(table.pull(keys))
    assert torch.equal(rows, rows.to(dtype).float())
    # Each value has a deviation of two units, and so their mean has one of a sixteenth.
    assert (rows.mean().item() - 1) / unit == pytest.approx(4, abs=0.3)


def test_float16_never_holds_an_infinity(client):
    table = client.sparse_table("items", 2, sw.SGD(lr=1), dtype=np.float16)
    table.push([1], [[1e6, -1e6]])
    assert table.pull([1]).tolist() == [[-65504, 65504]]
    with pytest.raises(sw.NotFiniteError):
        table.assign([1], [[1e6, 0]])


def test_gradients_in_bfloat16_are_rounded_as_pytorch_rounds(client):
    table = client.sparse_table("items", 9, sw.SGD(lr=1), grad_dtype="bfloat16")
    table.push(np.arange(50), random(50, 9))
    assert_array_equal(table.pull(np.arange(50)), -random(50, 9).bfloat16().float())


@pytest.mark.parametrize("dtype", HALVES)
def test_a_model_in_16_bits_trains_close_to_pytorchs(client, dtype):
    plain = Model()
    model = sw.torch.convert(Model(), client, RULE, sparse="user", dtype=dtype)
    assert torch.equal(model.user.export_weights(), plain.user.weight.to(dtype).float())
    assert model.user(torch.tensor([1])).dtype == torch.float32
    for it in (model, plain):
        train(it, optimizer_for(it), range(3))
    rows = model.user.export_weights()
    assert torch.equal(rows, rows.to(dtype).float())
    assert_close(rows, plain.user.weight, rtol=0, atol=6 * torch.finfo(dtype).eps)
    assert copy.deepcopy(model).user.table.spec["options"]["dtype"] in str(dtype)


def test_convert_checks_its_options_for_storage(client):
    for options, text in [
        ({"max_rows": 100}, "only sparse tables"),
        ({"max_rows": 5, "sparse": True}, "would evict"),
        ({"dtype": "int8"}, "int8"),
    ]:
        with pytest.raises(sw.InvalidArgumentError, match=text):
            sw.torch.convert(nn.Embedding(10, 2), client, RULE, **options)
    options = {"sparse": True, "dtype": torch.bfloat16, "max_rows": 100, "ttl": 60.5}
    sw.torch.convert(nn.Embedding(10, 2), client, RULE, **options)
    sw.torch.convert(nn.Embedding(10, 2), client, RULE, existing="keep", **options)
    with pytest.raises(sw.ConflictError, match="bfloat16"):
        options["dtype"] = torch.float16
        sw.torch.convert(nn.Embedding(10, 2), client, RULE, existing="keep", **options)


def hashed(client, rule, dim=4, **options):
    """A module that takes any key and has no rows yet, and a function that trains some."""
    module = nn.Embedding(1, dim, device="meta")
    sw.torch.convert(module, client, rule, sparse=True, init=sw.Constant(1), **options)
    optimizer = sw.torch.Optimizer(module)

    def step(keys):
        optimizer.zero_grad()
        (module(keys) * (keys[:, None] % 7 + 1)).sum().backward()
        optimizer.step()

    return module, step


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_max_rows_keeps_the_hot_keys_of_an_endless_stream(client, evict):
    module, step = hashed(client, sw.SGD(lr=1), max_rows=1000, evict=evict)
    hot = torch.arange(20)
    for start in range(100, 5100, 100):
        step(torch.cat([hot, torch.arange(start, start + 100)]))
        assert len(module.table) <= 1000
    assert torch.equal(module(hot)[:, 0], 1 - 50.0 * (hot % 7 + 1))
    assert (module(torch.arange(5000, 5100)) < 1).all()
    evicted = (module(torch.arange(100, 5100)) == 1).all(1).sum()
    assert evicted == module.table.stats()[0]["evictions"] == 5020 - len(module.table)


def test_rows_go_after_their_ttl_and_start_afresh(client):
    lasting, step_lasting = hashed(client, sw.SGD(lr=1), prefix="lasting", ttl=3600)
    brief, step = hashed(client, sw.Adagrad(lr=0.5), ttl=0.2)
    keys = torch.arange(30)
    step_lasting(keys)
    step(keys)
    wait_until(lambda: brief.table.stats()[0]["evictions"] == 30)
    assert (len(brief.table), len(lasting.table)) == (0, 30)
    assert torch.equal(brief(keys), torch.ones(30, 4))


def test_a_model_larger_than_memory_trains_as_in_pytorch_with_prefetch(tmp_path):
    count, dim = 24_000, 256
    plain = nn.Embedding.from_pretrained(torch.ones(count, dim), freeze=False, sparse=True)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.25)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    # No batch shares a key with the next, so a prefetched row is never stale.
    batches = [*order.split(2000), *order[:6000].split(2000)]
    with served(memory_limit=LIMIT, spill_dir=tmp_path) as client:
        module, step = hashed(client, sw.SGD(lr=0.25), dim)
        for keys, later in zip(batches, [*batches[1:], None], strict=True):
            if later is not None:
                module.prefetch(later)
            step(keys)
            optimizer.zero_grad()
            (plain(keys) * (keys[:, None] % 7 + 1)).sum().backward()
            optimizer.step()
        assert client.stats()["pulls"] == len(batches)
        assert torch.equal(module.export_weights(count), plain.weight)
        stats = module.table.stats()[0]
        assert stats["rows"] == count and stats["disk_rows"] > 0 and stats["disk_reads"] > 0
    assert [it for it in tmp_path.rglob("*") if it.is_file()] == []


def push(table, start, count):
    table.push(np.arange(start, start + count), np.ones((count, table.dim), np.float32))


def fill(table, start=0):
    """Adds rows until there is no room for another."""
    count = 4096
    while count:
        try:
            push(table, start, count)
            start += count
        except sw.OutOfMemoryError:
            count //= 2


@pytest.mark.parametrize("kind", ["sparse", "bounded"])
def test_a_clear_makes_room_for_a_load(tmp_path, kind):
    with served(memory_limit=LIMIT, checkpoint_dir=tmp_path) as client:
        if kind == "bounded":
            table = client.bounded_table("items", 36_000, 64, sw.SGD(lr=1))
        else:
            table = client.sparse_table("items", 64, sw.SGD(lr=1))
        push(table, 0, 4096)
        client.save("good")
        if kind == "sparse":
            fill(table, 4096)
        with pytest.raises(sw.OutOfMemoryError, match="cleared first"):
            client.load("good")
        table.clear()
        client.load("good")
        assert table.pull([4095, 4096])[:, 0].tolist() == [-1, 0]


def test_shrinking_one_table_makes_room_for_another():
    with served(memory_limit=LIMIT) as client:
        old, new = (client.sparse_table(name, 64, sw.SGD(lr=1)) for name in ("old", "new"))
        fill(old)
        rows = len(old)
        with pytest.raises(sw.OutOfMemoryError):
            push(new, 0, 4096)
        assert old.shrink(min_pushes=9) == rows
        fill(new)
        assert len(new) > 0.8 * rows
