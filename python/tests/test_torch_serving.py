"""The PyTorch modules on followers, with the read token, and on opened checkpoints."""

import contextlib
import copy
import threading

import numpy as np
import pytest
import torch
from ported import RULE, Model, assert_same, batch, optimizer_for, train
from support import wait_until
from torch import nn
from torch.testing import assert_close

import sparsewire as sw

SOURCES = ["checkpoint", "loaded", "read token", "directory follower", "server follower"]


@contextlib.contextmanager
def served(**options):
    with (
        sw.Server(**options) as server,
        sw.connect(server.address, token=options.get("token")) as client,
    ):
        yield client


@contextlib.contextmanager
def opened(kind, directory, name="run"):
    """What serves the checkpoint `name`."""
    if kind == "checkpoint":
        yield sw.open_checkpoint(directory / name)
    elif kind == "directory follower":
        with served(follow=directory) as client:
            yield client
    else:
        with served(checkpoint_dir=directory, token="write", read_token="read") as client:
            client.load(name)
            if kind == "loaded":
                yield client
            elif kind == "read token":
                with sw.connect(client.servers, token="read") as reader:
                    yield reader
            else:
                with served(follow=client.servers, token="read") as follower:
                    yield follower


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A directory with the checkpoint of a short run, and PyTorch's own result of that run."""
    directory, plain = tmp_path_factory.mktemp("run"), Model()
    train(plain, optimizer_for(plain), range(3))
    with served(checkpoint_dir=directory) as client:
        model = sw.torch.convert(Model(), client, RULE)
        optimizer = optimizer_for(model)
        train(model, optimizer, range(2))
        sw.torch.save("early", model, optimizer)
        train(model, optimizer, [2])
        sw.torch.save("run", model, optimizer, base="early")
    return directory, plain


@pytest.mark.parametrize("kind", SOURCES)
def test_a_model_is_served_and_never_trained(run, kind):
    directory, plain = run
    with opened(kind, directory) as source:
        model = sw.torch.convert(Model(1), source)
        info = sw.torch.load_dense(model)
        assert info == sw.open_checkpoint(directory / "run").info
        model.user.prefetch(batch(0)[:, 0])
        assert_close(model(batch(0)), plain(batch(0)))

        optimizer = optimizer_for(model)
        for write, text in [
            (lambda: model(batch(0)).sum().backward(), "backward pass.*no_grad"),
            (optimizer.step, "a step.*requires_grad_"),
            (lambda: model.user.load_state_dict(plain.user.state_dict()), "load_dense"),
            (lambda: model.user.weight.data.zero_(), "read-only"),
            (lambda: sw.torch.load("run", model), "load_dense"),
        ]:
            with pytest.raises(sw.RefusedError, match=text):
                write()
        for it in (model, copy.deepcopy(model), sw.torch.to_torch(model)):
            assert_same(it, plain)


@pytest.mark.parametrize("kind", ["checkpoint", "read token", "directory follower"])
def test_the_call_that_converted_for_training_converts_for_serving(run, kind):
    directory, plain = run
    with opened(kind, directory) as source:
        model = sw.torch.convert(Model(1), source, RULE, dtype="bfloat16")
        sw.torch.load_dense(model)
        assert_same(model, plain)
        with pytest.raises(sw.RefusedError, match="replace"):
            sw.torch.convert(Model(), source, RULE, existing="replace")


@pytest.mark.parametrize("kind", ["read token", "directory follower"])
def test_a_module_finds_out_that_its_table_is_read_only(run, kind):
    with opened(kind, run[0]) as source:
        model = nn.Sequential(sw.torch.Embedding(source.open_table("user")), nn.Linear(4, 1))
        before = model[1].bias.clone()
        optimizer = optimizer_for(model)
        with pytest.raises(sw.RefusedError, match="no_grad"):
            model(batch(0)).sum().backward()
        with pytest.raises(sw.RefusedError, match="no_grad"):
            optimizer.step()
        assert torch.equal(model[1].bias, before)


@pytest.mark.parametrize("kind", ["checkpoint", "directory follower"])
def test_the_rest_of_a_model_trains_on_frozen_tables(run, kind):
    directory, plain = run[0], copy.deepcopy(run[1])
    with opened(kind, directory) as source:
        model = sw.torch.convert(Model(1), source)
        sw.torch.load_dense(model)
        for it in (model, plain):
            it.requires_grad_(False).head.bias.requires_grad_(True)
            optimizer = optimizer_for(it)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            train(it, optimizer, range(3), schedule=schedule)
            optimizer.load_state_dict(optimizer.state_dict())
        assert not torch.equal(plain.head.bias, run[1].head.bias)
        assert_same(model, plain)


def test_a_compiled_model_reads_a_checkpoint_and_refuses_its_gradient(run):
    module = sw.torch.Embedding(sw.open_checkpoint(run[0] / "run")["words"])
    rows = torch.compile(module, backend="aot_eager", fullgraph=True)(batch(0))
    assert_close(rows, run[1].words.weight[batch(0)])
    with pytest.raises(sw.RefusedError, match="backward pass"):
        rows.sum().backward()


def test_tables_must_exist_and_fit(run):
    saved = sw.open_checkpoint(run[0] / "run")
    with pytest.raises(sw.NotFoundError, match="prefix="):
        sw.torch.convert(Model(), saved, prefix="other.")
    for other in (nn.Embedding(12, 5), nn.Embedding(13, 4)):
        model = Model()
        model.words = other
        with pytest.raises(sw.ConflictError, match="the model needs"):
            sw.torch.convert(model, saved)
        assert type(model.user) is nn.Embedding


@pytest.mark.parametrize("kind", ["checkpoint", "read token", "directory follower"])
def test_unknown_keys_read_as_zeros_on_request_and_max_norm_writes_nothing(tmp_path, kind):
    def modules(**options):
        return nn.ModuleDict(
            {
                "rows": nn.Embedding(6, 4, **options),
                "bags": nn.EmbeddingBag(6, 4, **options),
                "short": nn.Embedding(6, 4, max_norm=0.5, **options),
                "short_bags": nn.EmbeddingBag(6, 4, max_norm=0.5, **options),
            }
        )

    torch.manual_seed(0)
    plain, keys = modules(), torch.tensor([[0, 5, 2], [4, 4, 5]])
    with served(checkpoint_dir=tmp_path) as client:
        trained = sw.torch.convert(copy.deepcopy(plain), client, RULE, sparse=True)
        for name, module in trained.items():
            module.table.remove([4, 5])
            plain[name].weight.data[4:] = 0
        client.save("run")
    stored = plain.short.weight.detach().clone()

    with opened(kind, tmp_path) as source, torch.no_grad():
        model = sw.torch.convert(modules(device="meta"), source, zeros_for_missing=True)
        for it in (model, copy.deepcopy(model), sw.torch.to_torch(model)):
            for name in plain:
                assert_close(it[name](keys), plain[name](keys))
        assert_close(model.short.export_weights(), stored)

        table = source.open_table("rows")
        both = sw.torch.EmbeddingCollection({"zeros": model.rows, "initial": table})
        inputs = {"zeros": keys, "initial": keys}
        both.prefetch(inputs)
        for rows in (both(inputs), both(inputs)):
            assert_close(rows["zeros"], plain.rows(keys))
            assert_close(rows["initial"][1], torch.from_numpy(table.initial(keys[1])))


def stamped(client, names):
    """Saves a model for each name, whose rows and dense weights are all that name's number."""
    model = sw.torch.convert(tiny(), client, RULE)
    for name in names:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.fill_(int(name))
        sw.torch.save(name, model)


def tiny():
    return nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 2))


def test_dense_weights_are_those_of_the_checkpoint_that_is_returned(tmp_path):
    with (
        sw.Server(checkpoint_dir=tmp_path) as first,
        sw.Server(checkpoint_dir=tmp_path) as second,
        sw.connect([first.address, second.address]) as loader,
        sw.connect(loader.servers) as reader,
    ):
        stamped(loader, ["1", "2"])
        loader.load("1")
        model = sw.torch.convert(tiny(), reader)

        def switch():
            for name in ["2", "1"] * 8:
                loader.load(name)

        thread = threading.Thread(target=switch)
        thread.start()
        pairs = []
        while thread.is_alive() or not pairs:
            pairs.append((sw.torch.load_dense(model)["name"], model[1].weight[0, 0].item()))
        assert [it for it in pairs if int(it[0]) != it[1]] == []


def test_a_follower_gives_the_dense_weights_of_each_new_checkpoint(tmp_path):
    with served(checkpoint_dir=tmp_path) as client:
        stamped(client, ["1"])
        with served(follow=tmp_path, dtype="int8") as follower:
            model = sw.torch.convert(tiny(), follower)
            assert sw.torch.load_dense(model)["name"] == "1"
            client.drop_table("0")
            stamped(client, ["2"])
            wait_until(lambda: sw.torch.load_dense(model)["name"] == "2")
            assert_close(model(torch.tensor([3])), torch.full((1, 2), 10.0))


def test_a_checkpoint_without_dense_weights_never_gets_anothers(tmp_path):
    with served(checkpoint_dir=tmp_path) as client:
        stamped(client, ["1"])
        client.save("rows")
        model = sw.torch.convert(tiny(), client)
        before = model[1].weight.clone()
        with pytest.raises(sw.CheckpointError, match="not loaded a checkpoint"):
            sw.torch.load_dense(model)
        client.load("1")
        client.load("rows")
        for source in (None, sw.open_checkpoint(tmp_path / "rows")):
            with pytest.raises(sw.CheckpointError, match="'rows' is served without dense"):
                sw.torch.load_dense(model, source)
        saved = sw.open_checkpoint(tmp_path / "1")
        with pytest.raises(sw.CheckpointError, match="another model's"):
            sw.torch.load_dense(nn.Sequential(model[0], model[1], nn.Linear(2, 2)), saved)
        assert torch.equal(model[1].weight, before)
        assert sw.torch.load_dense(model, saved) == saved.info
        assert np.array_equal(model[1].weight.detach(), np.ones((2, 2)))


def test_a_models_save_with_a_base_shares_its_files_and_resumes(tmp_path):
    torch.manual_seed(0)
    with served(checkpoint_dir=tmp_path) as client:
        model = sw.torch.convert(nn.Embedding(20_000, 16), client, sw.SGD(lr=1))
        expected = model.export_weights()
        sw.torch.save("first", model)
        model(torch.tensor([7])).sum().backward()
        sw.torch.Optimizer(model).step()
        sw.torch.save("second", model, base="first", epoch=2)
        stats = [it.stat() for it in (tmp_path / "second").rglob("*") if it.is_file()]
        assert sum(it.st_size for it in stats if it.st_nlink == 1) < expected.nbytes / 10
        model.table.clear()
        assert sw.torch.load("second", model) == {"epoch": 2}
        expected[7] -= 1
        assert torch.equal(model.export_weights(), expected)
