"""`convert`, and the way back."""

import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from ported import DIM, ROWS, RULE, Model, Scaled, assert_same, batch, optimizer_for, train
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import sparsewire as sw


def kinds(client):
    return {it["name"]: it["kind"]["type"] for it in client.list_tables()}


@pytest.mark.parametrize("sparse", [False, ["user", "towers"]])
def test_a_converted_model_trains_as_it_would_have(client, sparse):
    plain, model = Model(), Model()
    user = model.user
    assert sw.torch.convert(model, client, RULE, sparse=sparse) is model
    assert model.user is user and isinstance(user, sw.torch.Embedding)
    assert isinstance(user, nn.Embedding) and isinstance(model.words, Scaled)
    kind = "sparse" if sparse else "bounded"
    paths = dict.fromkeys(["user", "towers.goods", "towers.frozen"], kind)
    assert kinds(client) == {**paths, "words": "bounded"}
    assert model.head.weight is model.words.weight
    for it in (plain, model):
        train(it, optimizer_for(it), range(6))
    assert_same(model, plain)
    assert_same(copy.deepcopy(model), plain)
    assert_same(pickle.loads(pickle.dumps(model)), plain)
    if not sparse:
        assert_close(model.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-5)


SCHEDULES = {
    "steps": lambda it: lr_scheduler.StepLR(it, 2, 0.5),
    "warm-up from 0": lambda it: lr_scheduler.LambdaLR(it, lambda step: step / 8),
    "one cycle": lambda it: lr_scheduler.OneCycleLR(it, 0.3, total_steps=10),
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("is_made_first", [False, True])
@pytest.mark.parametrize("has_own_group", [False, True])
def test_a_scheduler_that_stays_on_the_old_optimizer_reaches_the_tables(
    client, schedule, is_made_first, has_own_group
):
    def start(prefix):
        torch.manual_seed(0)
        model = nn.Sequential(nn.EmbeddingBag(ROWS, DIM), nn.Linear(DIM, 1))
        if prefix:
            sw.torch.convert(model, client, sw.SGD(0.1, momentum=0.9), prefix=prefix)
        parts = list(model) if has_own_group else [model]
        old = torch.optim.SGD([{"params": it.parameters()} for it in parts], 0.1, momentum=0.9)
        scheduler = schedule(old) if is_made_first else None
        optimizer = sw.torch.Optimizer(model, dense=old) if prefix else old
        return model, optimizer, scheduler or schedule(old)

    def run(parts, steps):
        model, optimizer, scheduler = parts
        for step in steps:
            optimizer.zero_grad()
            model(torch.tensor([[step, 1], [2, 3]])).square().mean().backward()
            optimizer.step()
            scheduler.step()

    plain, first, resumed = start(None), start("a"), start("b")
    run(plain, range(8))
    run(first, range(4))
    for source, target in zip(first, resumed, strict=True):
        target.load_state_dict(source.state_dict())
    run(resumed, range(4, 8))
    assert_close(resumed[0].state_dict(), plain[0].state_dict(), atol=1e-5, rtol=1e-5)


def test_a_tables_rate_keeps_its_proportion_unless_it_is_set_or_was_never_converted(client):
    converted = sw.torch.convert(nn.Embedding(1, 1), client, sw.SGD(1.0))
    made = sw.torch.Embedding(client.bounded_table("made", 1, 1, sw.SGD(1.0)))
    model = nn.ModuleList([converted, made, nn.Linear(1, 1)])
    optimizer = sw.torch.Optimizer(model, dense=torch.optim.Adam(model.parameters(), lr=0.25))

    def rates():
        key = torch.tensor([0])
        before = [it(key).item() for it in (converted, made)]
        optimizer.zero_grad()
        (converted(key) + made(key)).sum().backward()
        optimizer.step()
        moved = [old - it(key).item() for old, it in zip(before, (converted, made), strict=True)]
        return pytest.approx(moved, abs=1e-5)

    assert rates() == [1, 1]
    optimizer.param_groups[0]["lr"] = 0.125
    assert rates() == [0.5, 1]
    for group in optimizer.param_groups:
        group["lr"] = 0.5
    assert rates() == [0.5, 0.5]


@pytest.mark.parametrize("sparse", [False, ["user", "towers"]])
def test_a_second_optimizer_starts_afresh_unless_it_loads_the_firsts_state(client, sparse):
    plain, model = Model(), sw.torch.convert(Model(), client, RULE, sparse=sparse)
    for it in (plain, model):
        train(it, optimizer_for(it), range(3))
        second = optimizer_for(it)
        train(it, second, range(3, 6))
        third = optimizer_for(it)
        third.load_state_dict(second.state_dict())
        train(it, third, range(6, 9))
    assert_same(model, plain)


def test_ftrl_goes_on_from_the_models_weights(client):
    model = sw.torch.convert(nn.Embedding(4, DIM), client, sw.Ftrl(lr=1e-5))
    before = model.weight.detach().clone()
    model(torch.arange(4)).sum().backward()
    sw.torch.Optimizer(model).step()
    assert_close(model.weight.detach().clone(), before - 1e-5 / 1.1**0.5, atol=1e-6, rtol=0)


def test_an_embedding_alone_keeps_its_options_and_a_padding_row_with_values(client):
    torch.manual_seed(0)
    options = {"padding_idx": 2, "max_norm": 1.0, "scale_grad_by_freq": True}
    plain = nn.Embedding.from_pretrained(torch.randn(ROWS, DIM), freeze=False, **options).eval()
    model = sw.torch.convert(copy.deepcopy(plain), client, RULE)
    assert list(kinds(client)) == ["embedding"] and not model.training
    for it in (plain, model):
        train(it, optimizer_for(it), range(4))
    assert_same(model, plain)


def test_options_pick_modules_and_their_optimizers(client):
    model = sw.torch.convert(
        Model(),
        client,
        RULE,
        exclude="*.frozen",
        include=["towers", "user"],
        optimizers={"towers.tied": sw.SGD(0.5)},
        prefix="a/",
    )
    assert list(kinds(client)) == ["a/user", "a/towers.goods"]
    assert type(model.towers.frozen) is nn.Embedding and type(model.words) is Scaled
    assert model.user.table.optimizer() == RULE
    assert model.towers.goods.table.optimizer() == sw.SGD(0.5)


def spoil(model):
    model.words.weight.data[1, 1] = float("nan")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"sparse": "usr"}, "'usr', which matches none of .*'user'"),
        (None, {"optimizers": {"head": RULE}}, "matches none"),
        (None, {"exclude": "*"}, "leave no embedding"),
        (None, {"sparse": True}, "'words': another layer shares its weight"),
        (None, {"existing": "yes"}, "existing must be"),
        (None, {"optimizers": {"user": "adam"}}, "such as sw.Adagrad"),
        (nn.Module.double, {}, "float32"),
        (lambda it: nn.utils.parametrizations.weight_norm(it.user), {}, r"exclude=\['user'\]"),
        (lambda it: it.user.weight.register_hook(torch.neg), {}, "has hooks"),
        (spoil, {}, "NaN or infinity for key 1 of table .words."),
    ],
)
def test_a_conversion_that_fails_changes_nothing(client, change, options, message):
    model = Model()
    if change:
        change(model)
    before = [type(it) for it in model.modules()]
    with pytest.raises(sw.InvalidArgumentError, match=message):
        sw.torch.convert(model, client, RULE, **options)
    assert [type(it) for it in model.modules()] == before
    assert kinds(client) == {}


def test_tables_that_exist_are_never_taken_or_overwritten_unasked(client):
    first = sw.torch.convert(Model(0), client, RULE)
    with pytest.raises(sw.ConflictError, match="prefix="):
        sw.torch.convert(Model(1), client, RULE)
    assert_same(first, Model(0))
    kept = sw.torch.convert(Model(1), client, RULE, existing="keep")
    assert_close(kept.user.weight.detach().clone(), Model(0).user.weight)
    with pytest.raises(sw.ConflictError, match="cannot keep"):
        sw.torch.convert(Model(1), client, RULE, existing="keep", sparse="user")
    assert_same(sw.torch.convert(Model(1), client, RULE, existing="replace"), Model(1))


def test_a_module_on_the_meta_device_is_never_materialised(client):
    model = nn.ModuleList(
        [
            nn.Embedding(2**40, 64, padding_idx=0, device="meta"),
            nn.Embedding(1000, 64, padding_idx=0, device="meta"),
        ]
    )
    sw.torch.convert(model, client, sw.SGD(1.0), sparse="0")
    assert len(model[0].table) == 0
    keys, optimizer = torch.arange(1000), sw.torch.Optimizer(model)
    before = [it(keys).detach() for it in model]
    assert not torch.equal(*before)
    sum(it(keys).sum() for it in model).backward()
    optimizer.step()
    for module, rows in zip(model, before, strict=True):
        assert abs(rows.mean()) < 0.02 and abs(rows.std() - 1) < 0.02 and not rows[0].any()
        assert_close(module(keys), rows - (keys != 0).float()[:, None])


@pytest.mark.parametrize("sparse", [False, ["user", "towers"]])
def test_the_way_back_needs_no_server_and_trains_on(sparse):
    plain = Model()
    train(plain, optimizer_for(plain), range(3))
    with sw.Server() as server, sw.connect(server.address) as client:
        model = sw.torch.convert(Model(), client, RULE, sparse=sparse)
        train(model, optimizer_for(model), range(3))
        back = sw.torch.to_torch(model)
        assert_close(back.state_dict(), model.state_dict())
        assert_same(model, plain)
    assert type(back.words) is Scaled and back.head.weight is back.words.weight
    assert (type(back.user) is nn.Embedding) == (not sparse)
    file = io.BytesIO()
    torch.save(back, file)
    back = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for it in (plain, back):
        train(it, optimizer_for(it), range(3, 6))
    assert_same(back, plain)
    exported = torch.export.export(back, (batch(0),)).module()
    assert_close(exported(batch(1)), plain(batch(1)), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "init", [sw.Normal(1.0, 2.0), sw.Uniform(-1, 3, seed=2**64 - 1), sw.Constant(2), sw.Zeros()]
)
def test_hashed_keys_read_the_same_in_a_plain_model_whether_trained_or_not(client, init):
    words = torch.from_numpy(sw.hash_keys([f"word {n}" for n in range(3000)])).view(-1, 3)
    tables = [client.sparse_table(name, 5, sw.SGD(0.1), init) for name in ("a", "b", "c")]
    members = {
        "rows": sw.torch.Embedding(tables[0], padding_idx=int(words[0, 0])),
        "bags": sw.torch.EmbeddingBag(tables[1], "mean", padding_idx=int(words[-1, 0])),
        "never trained": sw.torch.EmbeddingBag(tables[2], "sum", freeze=True),
    }
    model = sw.torch.EmbeddingCollection(members)
    optimizer = sw.torch.Optimizer(model)
    sum(it.sum() for it in model(dict.fromkeys(members, words[:10])).values()).backward()
    optimizer.step()

    back = sw.torch.to_torch(model)
    assert len(back["rows"].keys) == 30
    inputs = dict.fromkeys(members, words)
    inputs["never trained"] = (words[0], torch.tensor([0, 0, 2]), torch.tensor([1.0, 2.0, 3.0]))
    assert_close(back(inputs), model(inputs), atol=1e-5, rtol=1e-5)
    with pytest.raises(sw.InvalidArgumentError, match="cannot add a row"):
        back["rows"](words).sum().backward()


def torchrec_model(device, is_weighted):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import torchrec

    torch.manual_seed(0)
    pooling = torchrec.PoolingType.SUM if is_weighted else torchrec.PoolingType.MEAN
    tables = [
        torchrec.EmbeddingBagConfig(100, 8, "ids", feature_names=["user", "friends"]),
        torchrec.EmbeddingBagConfig(100, DIM, "goods", pooling=pooling),
    ]
    collection = torchrec.EmbeddingBagCollection(tables, is_weighted, torch.device(device))

    def features(number):
        rng = np.random.default_rng(number)
        lengths = torch.from_numpy(rng.integers(4, size=3 * 5))
        values = torch.from_numpy(rng.integers(100, size=int(lengths.sum())))
        weights = torch.from_numpy(rng.random(len(values), np.float32)) if is_weighted else None
        keys = ["goods", "unused", "user", "friends"]
        lengths = torch.cat([lengths[:5], torch.zeros(5, dtype=torch.int64), lengths[5:]])
        return torchrec.KeyedJaggedTensor(keys, values, weights, lengths)

    return torchrec, collection, features


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_torchrec_collection_trains_as_it_would_have_in_one_round_trip(server, is_weighted):
    torchrec, plain, features = torchrec_model("cpu", is_weighted)
    with sw.connect(server.address, mapped_reads=False) as client:
        model = sw.torch.convert(copy.deepcopy(plain), client, sw.Adagrad(0.1))
        assert list(kinds(client)) == ["embedding_bags.ids", "embedding_bags.goods"]
        optimizers = torch.optim.Adagrad(plain.parameters(), 0.1), sw.torch.Optimizer(model)
        for step in range(5):
            for it, optimizer in zip((plain, model), optimizers, strict=True):
                optimizer.zero_grad()
                (it(features(step)).values() - 1).square().sum().backward()
                optimizer.step()
        before = client.stats()["requests"]
        ours, theirs = model(features(9)), plain(features(9))
        assert client.stats()["requests"] == before + 1
        assert isinstance(ours, torchrec.KeyedTensor) and ours.keys() == theirs.keys()
        assert_close(ours.to_dict(), theirs.to_dict(), atol=1e-5, rtol=1e-5)
        assert_close(model.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-5)

        for it in (plain, model):
            it.embedding_bags["ids"].register_forward_hook(lambda _module, _inputs, out: -out)
        back = sw.torch.to_torch(model)
        assert type(back) is torchrec.EmbeddingBagCollection
        for it in (model, back):
            assert_close(it(features(9)).values(), plain(features(9)).values(), atol=1e-5, rtol=0)


def test_a_torchrec_collection_on_the_meta_device_gets_torchrecs_initializer(client):
    _, model, features = torchrec_model("meta", False)
    sw.torch.convert(model, client, sw.Adagrad(0.1))
    assert model(features(0)).values().shape == (5, 20) and model.device.type == "cpu"
    rows = model.embedding_bags["ids"].export_weights()
    assert -0.1 <= rows.min() < -0.09 and 0.09 < rows.max() <= 0.1
