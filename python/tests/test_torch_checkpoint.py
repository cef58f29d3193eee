"""`sw.torch.save` and `sw.torch.load`."""

import contextlib
import copy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from ported import RULE, Model, assert_same, optimizer_for, train
from support import SPARSEWIRE, run
from torch import nn

import sparsewire as sw


@contextlib.contextmanager
def job(directory, servers=1):
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(sw.Server(checkpoint_dir=directory)) for _ in range(servers)]
        yield stack.enter_context(sw.connect([it.address for it in started]))


def scheduled(model):
    optimizer = optimizer_for(model)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)


def names(client):
    return [it["name"] for it in client.list_tables()]


def test_a_run_resumes_on_other_servers_as_if_it_had_never_stopped(tmp_path):
    plain = Model()
    optimizer, schedule = scheduled(plain)
    train(plain, optimizer, range(8), schedule=schedule)
    large = torch.randn(1_000_003)

    with job(tmp_path, servers=2) as client:
        model = sw.torch.convert(Model(), client, RULE, sparse="user", persistent=False)
        optimizer, schedule = scheduled(model)
        train(model, optimizer, range(3), schedule=schedule)
        client.advance_step(3)
        before = names(client)
        values = {"schedule": schedule.state_dict(), "auc": np.float32(0.5), "large": large}
        sw.torch.save("run", model, optimizer=optimizer, epoch=3, name="mine", **values)
        assert names(client) == before

    with job(tmp_path, servers=3) as client:
        model = sw.torch.convert(Model(1), client, sw.Adam(lr=9), sparse="user", persistent=False)
        optimizer, schedule = scheduled(model)
        values = sw.torch.load("run", torch.compile(model), optimizer)
        schedule.load_state_dict(values.pop("schedule"))
        assert torch.equal(values.pop("large"), large)
        assert values == {"epoch": 3, "auc": 0.5, "name": "mine"}
        assert (client.step(), names(client)) == (3, before)
        train(model, optimizer, range(3, 8), schedule=schedule)
        assert_same(model, plain)


def test_a_load_without_an_optimizer_takes_only_the_weights(tmp_path):
    with job(tmp_path) as client:
        model = sw.torch.convert(Model(), client, sw.Adam(lr=0.5))
        train(model, optimizer_for(model), range(2))
        sw.torch.save("run", model, optimizer_for(model))
        plain = sw.torch.to_torch(model)
        model = sw.torch.convert(Model(1), client, RULE, existing="replace")
        sw.torch.load("run", model)
        for it in (plain, model):
            train(it, optimizer_for(it), range(2, 5))
        assert_same(model, plain)


def test_a_copy_is_saved_with_its_own_rows(tmp_path):
    with job(tmp_path) as client:
        model = sw.torch.convert(Model(), client, RULE, sparse="user")
        best = copy.deepcopy(model)
        train(model, optimizer_for(model), range(2))
        trained = sw.torch.to_torch(model)
        sw.torch.save("both", nn.ModuleList([model, best]))
        sw.torch.save("best", best)
        sw.torch.load("best", model)
        assert_same(model, Model())
        best.load_state_dict(trained.state_dict())
        sw.torch.load("both", nn.ModuleList([model, best]))
        assert_same(model, trained)
        assert_same(best, Model())


def test_a_load_that_fails_changes_nothing_and_a_save_that_fails_keeps_the_last(tmp_path):
    with job(tmp_path) as client:
        model = sw.torch.convert(Model(), client, RULE)
        optimizer = optimizer_for(model)
        for name in ("run", "damaged"):
            sw.torch.save(name, model, optimizer, epoch=1)
        sw.torch.save("no optimizer", model)
        client.save("tables")
        train(model, optimizer, range(2))
        with pytest.raises(sw.ArgumentTypeError, match="cannot save `epoch`, a object"):
            sw.torch.save("run", model, optimizer, epoch=object())
        part = min((tmp_path / "damaged").glob("*.safetensors"))
        part.write_bytes(part.read_bytes()[:-1] + b"?")

        trained, before = sw.torch.to_torch(model), names(client)
        other = sw.torch.convert(Model(), client, RULE, prefix="other ")
        bias = model.head.bias
        for name, change, message in [
            ("missing", None, "no such checkpoint"),
            ("damaged", None, "checksum"),
            ("tables", None, r"client\.load\(\)"),
            ("no optimizer", None, "without an optimizer"),
            ("run", nn.Parameter(torch.zeros(1)), r"head.bias has shape \(12,\), not \(1,\)"),
        ]:
            model.head.bias = bias if change is None else change
            with pytest.raises(sw.CheckpointError, match=message):
                sw.torch.load(name, model, optimizer)
        model.head.bias = bias
        with pytest.raises(
            sw.CheckpointError, match=r"'user' for user\.weight, where the model has"
        ):
            sw.torch.load("run", other)
        assert_same(model, trained)
        assert [it for it in names(client) if not it.startswith("other ")] == before

        assert sw.torch.load("run", model, optimizer) == {"epoch": 1}
        assert_same(model, Model())


def test_a_job_converts_saves_and_resumes_and_one_process_goes_on_from_it(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch = ["launch", "--servers", 2, "--workers", 2, "--checkpoint-dir", tmp_path]
    worker = Path(__file__).with_name("convert_worker.py")
    output = run(*SPARSEWIRE, *launch, "--", sys.executable, worker).stdout
    assert "rank 0 passed" in output and "rank 1 passed" in output

    plain = Model()
    train(plain, optimizer_for(plain), range(6))
    with job(tmp_path) as client:
        model = sw.torch.convert(Model(5), client, RULE, sparse="user")
        optimizer = optimizer_for(model)
        assert sw.torch.load("run", model, optimizer) == {"rank": 0}
        assert model.user.table.mode == "async"
        train(model, optimizer, range(3, 6))
        assert_same(model, plain)
