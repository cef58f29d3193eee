"""A module's `weight`, its gradient, state dicts and copies."""

import copy
import gc
import io
import math
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import swa_utils
from torch.testing import assert_close

import sparsewire as sw

ROWS, DIM = 8, 3
KEYS = torch.tensor([1, 4, 4, 7])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def pair(client):
    """A module on a bounded table, whose step subtracts the gradient, and PyTorch's."""
    theirs = nn.Embedding(ROWS, DIM)
    table = client.bounded_table("t", ROWS, DIM, sw.SGD(lr=1))
    return sw.torch.Embedding.from_torch(theirs, table), theirs


def train(module, keys=KEYS):
    optimizer = sw.torch.Optimizer(module)
    module(keys).square().sum().backward()
    optimizer.step()


def swap_and_restore(weight):
    backup = weight.data
    weight.data = torch.ones(ROWS, DIM)
    during = weight.sum().item()
    weight.data = backup
    return during


def a_view_follows(weight):
    row = weight.data[2]
    weight.data.mul_(3)
    return row.add_(1).clone()


USES = [
    lambda w: (w.shape, w.size(0), w.dim(), w.numel(), len(w), w.nbytes, w.dtype, w.is_leaf),
    lambda w: (w[2], w[-1, 1], w[1:5:2], w[[3, 3, 0]], w[KEYS.view(2, 2)], w[:, 0], w[..., None]),
    lambda w: (w.T, w.norm(dim=1), w.tolist(), w.detach().cpu().numpy(), w.double(), w @ w.T),
    lambda w: (torch.zeros_like(w), torch.full_like(w, 2), torch.cat([w, w]), list(w.detach())),
    lambda w: nn.utils.parameters_to_vector([w]),
    lambda w: nn.utils.vector_to_parameters(torch.arange(24.0), [w]),
    lambda w: [nn.init.normal_(w, std=0.1).clone(), nn.init.kaiming_uniform_(w).clone()],
    lambda w: [nn.init.orthogonal_(w).clone(), nn.init.eye_(w).clone(), nn.init.zeros_(w).clone()],
    lambda w: w.data.uniform_(-1, 1).clamp_(max=0.5),
    lambda w: w.data[3].zero_(),
    lambda w: w.data[:, 1].data.fill_(7),
    lambda w: w.data.view(-1)[4:9].add_(1),
    lambda w: w.data.__setitem__(torch.arange(ROWS) > 5, 2.0),
    lambda w: torch.mul(w.data, 2, out=w.data),
    lambda w: setattr(w, "data", nn.functional.normalize(w.data)),
    lambda w: (torch.Tensor(w.data), torch.autograd.Variable(w.data), w.new_tensor(w.data)),
    lambda w: safetensors.torch.load(safetensors.torch.save({"w": w.data})),
    swap_and_restore,
    a_view_follows,
]


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("use", USES)
def test_the_weight_reads_and_writes_as_pytorchs(pair, use):
    results = []
    for module in pair:
        torch.manual_seed(1)
        results.append(use(module.weight))
    flat = [torch.utils._pytree.tree_leaves(result) for result in results]
    for ours, theirs in zip(*flat, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert_close(ours.clone(), theirs.clone())
        else:
            assert torch.tensor(ours == theirs).all()
    assert_close(torch.from_numpy(pair[0].table.pull(range(ROWS))), pair[1].weight)


def test_gradients_flow_through_the_weight_and_a_tied_layer(pair):
    models = [nn.Sequential(module, nn.Linear(DIM, ROWS, bias=False)) for module in pair]
    for model in models:
        model[1].weight = model[0].weight
        model.load_state_dict(copy.deepcopy(model).float().state_dict())
        weight = model[0].weight
        (model(KEYS).sin().sum() + weight.norm() + weight[KEYS].sum() + weight.T[0, 2]).backward()
    assert len(list(models[0].parameters())) == 1
    ours, theirs = pair
    assert_close(ours.weight.grad.clone(), theirs.weight.grad)
    sw.torch.Optimizer(models[0]).step()
    assert_close(ours.export_weights(), theirs.weight - theirs.weight.grad)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.grad.div_(4),
        lambda w: w.grad.data.mul_(torch.arange(ROWS)[:, None]),
        lambda w: w.grad[4].zero_(),
        lambda w: w.grad.__setitem__(2, 1.5),
        lambda w: w.grad.add_(w.data, alpha=0.1),
        lambda w: w.grad.clamp_(min=0.5),
        lambda w: setattr(w, "grad", w.grad.sign()),
        lambda w: setattr(w, "grad", w.grad.to_sparse(1)),
        lambda w: setattr(w.grad, "data", w.grad * 2),
    ],
)
def test_the_gradient_can_be_changed(pair, change):
    for module in pair:
        assert module.weight.grad is None
        module(KEYS).square().sum().backward(inputs=[module.weight])
        change(module.weight)
    ours, theirs = pair
    sw.torch.Optimizer(ours).step()
    assert_close(ours.export_weights(), theirs.weight - theirs.weight.grad)
    # It can still be logged.
    assert_close(ours.weight.grad.norm(), theirs.weight.grad.to_dense().norm())


def test_a_gradient_that_is_kept_outlives_zero_grad(pair):
    for module in pair:
        kept = []
        for keys in (KEYS, KEYS - 1):
            module.zero_grad()
            module(keys).square().sum().backward()
            assert module.weight.grad is module.weight.grad
            kept.append(module.weight.grad)
        module.weight.grad = kept[0].mul_(3) - kept[1]
    assert_close(*(module.weight.grad.clone() for module in pair))


@pytest.mark.parametrize("compiles", [False, True])
def test_hooks_see_each_backward_passes_gradient(pair, compiles):
    seen = [[], []]
    for module, notes in zip(pair, seen, strict=True):
        weight = module.weight
        weight.register_hook(notes.append)
        masking = weight.register_hook(lambda grad: grad * (torch.arange(ROWS) != 4)[:, None])
        weight.register_post_accumulate_grad_hook(lambda it, to=notes: to.append(it.grad.clone()))
        forward = torch.compile(module, fullgraph=True, backend="aot_eager") if compiles else module
        for _ in range(2):
            (forward(KEYS) * forward(KEYS - 1)).sum().backward()
            masking.remove()
    assert len(seen[0]) == 4
    assert_close([it.clone() for it in seen[0]], seen[1])


@pytest.mark.parametrize("compiles", [False, True])
def test_autograd_gives_only_the_gradients_that_are_asked_for(pair, table, compiles):
    ours, theirs = pair
    other = sw.torch.Embedding(table)
    model = sw.torch.EmbeddingCollection({"ours": ours, "other": other})
    forward = torch.compile(model, fullgraph=True, backend="aot_eager") if compiles else model
    scale = torch.tensor(2.0, requires_grad=True)

    def loss():
        return scale * sum(
            it.square().sum() for it in forward({"ours": KEYS, "other": KEYS}).values()
        )

    grads = torch.autograd.grad(loss(), [scale, ours.weight])
    assert ours.weight.grad is other.weight.grad is None
    loss().backward(inputs=ours.weight)
    assert other.weight.grad is scale.grad is None
    (2 * theirs(KEYS).square().sum()).backward()
    assert_close([grads[1].clone(), ours.weight.grad.clone()], [theirs.weight.grad] * 2)
    assert_close(grads[0], loss() / 2)
    assert torch.autograd.grad(scale * 1, ours.weight, allow_unused=True) == (None,)
    with pytest.raises(RuntimeError, match="allow_unused"):
        torch.autograd.grad(scale * 1, ours.weight)


def test_a_sparse_tables_weight_is_its_stored_rows_and_takes_keys(table):
    module = sw.torch.Embedding(table)
    assert module.weight.shape == (0, 4)
    train(module, torch.tensor([2**62, -5]))
    assert_close(module.weight.detach().clone(), torch.from_numpy(table.pull([-5, 2**62])))
    assert_close(module.weight.grad[[2**62, 3]].abs().sum(1) > 0, torch.tensor([True, False]))
    module.weight.data[99] = 1
    assert module(torch.tensor(99)).tolist() == module.weight[99].tolist() == [1] * 4
    module.zero_grad()
    module(torch.tensor([6, 2, 6])).sum().backward()
    grad = module.weight.grad.coalesce()
    assert (grad.indices().tolist(), grad.values()[:, 0].tolist()) == ([[2, 6]], [1, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: nn.init.normal_(m.weight), "initializer such as sw.Normal"),
        (lambda m: nn.init.xavier_uniform_(m.weight), "initializer such as sw.Normal"),
        (lambda m: nn.init.trunc_normal_(m.weight), "initializer such as sw.Normal"),
        (lambda m: m.weight.data.zero_(), "initializer such as sw.Normal"),
        (lambda m: m.weight.data.T.mul_(2), "initializer such as sw.Normal"),
        (lambda m: nn.functional.embedding(KEYS * 0, m.weight), "call the module"),
        (lambda m: m.weight[:2], r"weight\[keys\]"),
        (lambda m: torch.autograd.grad(m(KEYS).sum(), m.weight, create_graph=True), "output"),
        (lambda m: ForkingPickler.dumps(m.share_memory()), r"sw\.connect"),
        (lambda m: setattr(m, "weight", nn.Parameter(torch.ones(1, 4))), "import_weights"),
        (lambda m: setattr(m.weight, "data", torch.ones(9, 4)), "import_weights"),
        (lambda m: nn.Parameter(m.weight.data), "clone"),
        (lambda m: torch.vmap(m)(KEYS), "to_torch"),
        (lambda m: torch.fx.symbolic_trace(m), "to_torch"),
        (lambda m: torch.func.functional_call(m, {"weight": torch.ones(9, 4)}, KEYS), "to_torch"),
    ],
)
@pytest.mark.parametrize("stored", [0, 1])
def test_what_cannot_work_says_what_to_call(table, call, message, stored):
    table.assign([77][:stored], torch.ones(stored, 4))
    module = sw.torch.Embedding(table)
    with pytest.raises(sw.Error, match=message):
        call(module)
    assert len(table) == stored


def test_the_weight_is_not_changed_behind_autograds_back_or_numpys(pair):
    before = pair[0].export_weights()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        pair[0].weight.mul_(2)
    with pytest.raises(ValueError, match="read-only"):
        pair[0].weight.detach().numpy()[0] = 0
    assert torch.equal(pair[0].export_weights(), before)


def test_a_gradient_from_a_custom_function_is_not_dropped(pair):
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, tensor: tensor * 2)

    with pytest.raises(RuntimeError, match="invalid gradient"):
        Twice.apply(pair[0].weight).sum().backward()
    Twice.apply(pair[0].weight.clone()).sum().backward()
    assert pair[0].weight.grad.unique().tolist() == [2]


def test_attributes_are_pytorchs(client, table):
    options = {"padding_idx": 2, "max_norm": 3.0, "norm_type": 1.0, "sparse": True}
    theirs = nn.Embedding(ROWS, 4, scale_grad_by_freq=True, **options)
    ours = sw.torch.Embedding.from_torch(theirs, table)
    for module in (ours, ours.to_torch(), copy.deepcopy(ours)):
        for name in nn.Embedding.__constants__:
            assert getattr(module, name) == getattr(theirs, name)
    assert isinstance(ours.weight, nn.Parameter)
    with pytest.raises(AttributeError, match=r"len\(module.table\)"):
        _ = sw.torch.Embedding(table).num_embeddings


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_device_0_is_the_first_gpu(table):
    assert sw.torch.Embedding(table, device=0)(KEYS).device == torch.device("cuda:0")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_device_0_is_not_taken_for_the_cpu(table):
    with pytest.raises((RuntimeError, AssertionError), match=r"(?i)accelerator|cuda|nvidia"):
        sw.torch.Embedding(table, device=0)


def test_modules_on_one_table_are_tied(client, table):
    first, second = sw.torch.Embedding(table), sw.torch.EmbeddingBag(client.open_table("items"))
    model = nn.ModuleList([first, second, sw.torch.Embedding(table, freeze=True)])
    assert first.weight is second.weight
    assert [module(KEYS[None]).requires_grad for module in model] == [True, True, False]
    for twin in (copy.deepcopy(model), model.to("meta").to_empty(device="cpu").half()):
        assert twin[0].weight is twin[1].weight
    other = sw.torch.Embedding(client.sparse_table("other", 4))
    other.weight = first.weight
    assert torch.equal(other(KEYS), first(KEYS))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_padding_row_starts_as_zeros_and_keeps_what_is_written(client, is_sparse):
    rule, init = sw.SGD(lr=0.1, weight_decay=0.5), sw.Constant(1)
    shape = (DIM,) if is_sparse else (ROWS, DIM)
    table = (client.sparse_table if is_sparse else client.bounded_table)("t", *shape, rule, init)
    module, padding = sw.torch.Embedding(table, padding_idx=4), torch.tensor(4)
    for _ in range(2):
        for it in (module, copy.deepcopy(module)):
            assert it(padding).tolist() == it.weight[4].tolist() == [0] * DIM
        train(module)
    table.clear()
    assert module(padding).tolist() == [0] * DIM
    train(module)
    assert module(padding).tolist() == [0] * DIM
    module.load_state_dict({"weight": torch.ones(ROWS, DIM)})
    assert module(padding).tolist() == [1] * DIM


def test_state_dicts_pass_both_ways(pair, tmp_path):
    ours, theirs = pair
    train(ours)
    safetensors.torch.save_model(ours, tmp_path / "ours")
    safetensors.torch.load_model(theirs, tmp_path / "ours")
    assert torch.equal(theirs(KEYS), ours(KEYS))
    theirs.reset_parameters()
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(theirs(KEYS), ours(KEYS))


def test_loading_a_sparse_table_removes_later_rows(table):
    module, later = sw.torch.Embedding(table), torch.tensor([-9, 2**40])
    train(module)
    expected, state = module(torch.cat([KEYS, later])), module.state_dict()
    assert state["keys"].tolist() == [1, 4, 7]
    train(module, torch.cat([KEYS, later]))
    module.load_state_dict(state)
    assert len(table) == 3
    assert torch.equal(module(torch.cat([KEYS, later])), expected)


def test_changing_a_state_dict_in_place_changes_the_model(pair):
    for module in pair:
        for _ in range(2):
            module.state_dict()["weight"].mul_(0.5)
    assert_close(*(module(KEYS) for module in pair))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"weight": torch.ones(ROWS + 1, DIM)}, "has 9 rows"),
        ({"weight": torch.ones(ROWS, 1)}, "3 columns"),
        ({"weight": torch.full((ROWS, DIM), math.nan)}, "NaN"),
        ({"weight": torch.ones(ROWS, DIM), "keys": torch.arange(ROWS) * 2}, "sparse table"),
        ({"weight": torch.ones(ROWS, DIM), "keys": torch.arange(2)}, "one a row"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(pair, entries, message):
    with pytest.raises(RuntimeError, match=message):
        pair[0].load_state_dict(entries)
    assert torch.equal(pair[0].export_weights(), pair[1].weight)


def test_missing_rows_are_an_error_unless_the_state_dict_never_had_any(pair):
    model = nn.Sequential(pair[0], nn.Linear(DIM, 1))
    state = model.state_dict()
    del state["0.weight"]
    with pytest.raises(RuntimeError, match=r'Missing key.*"0.weight"'):
        model.load_state_dict(state)
    # The first release's modules had no state, as Identity has none.
    old = nn.Sequential(nn.Identity(), nn.Linear(DIM, 1))
    with pytest.warns(UserWarning, match=r"client\.load"):
        model.load_state_dict(old.state_dict())
    assert torch.equal(model[1].weight, old[1].weight)


def test_a_large_table_is_left_to_the_servers(client, monkeypatch):
    monkeypatch.setattr(sw.torch._backing, "MAX_BYTES", 1000)
    module = sw.torch.Embedding(client.bounded_table("t", 1000, DIM, sw.Adagrad()))
    optimizer = sw.torch.Optimizer(module)
    for call in (module.state_dict, optimizer.state_dict):
        with pytest.raises(sw.LimitExceededError, match=r"sw\.torch\.save.*persistent=False"):
            call()
    for call in (copy.deepcopy, pickle.dumps):
        with pytest.raises(sw.LimitExceededError, match=r"sw\.torch\.save"):
            call(module)
    module.persistent = False
    assert not module.state_dict()
    module.load_state_dict({})
    module(KEYS).sum().backward()
    assert nn.utils.clip_grad_norm_(module.parameters(), 1).item() == pytest.approx(18**0.5)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert module.table.stats()[0]["updates"] == 1


def test_a_copy_is_private_and_goes_when_it_is_collected(client, table):
    module = sw.torch.Embedding(table)
    train(module)
    file = io.BytesIO()
    torch.save(module, file)
    copies = [copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    everything = torch.arange(ROWS)
    expected = module(everything)
    train(module, everything)
    assert all(torch.equal(it(everything), expected) for it in copies)
    assert copies[0].state_dict()["keys"].tolist() == [1, 4, 7]
    train(copies[1], everything)
    assert torch.equal(copies[1](everything), module(everything))
    assert [it["name"] for it in client.list_tables()] == ["items"]

    private = copies[0].table.client
    names = {it.table.name for it in copies}
    del copies[1]
    gc.collect()
    assert names & {it["name"] for it in private.list_tables()} == {copies[0].table.name}


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_average_follows_a_sparse_table_as_it_grows(table, by_hand):
    ours = sw.torch.Embedding(table)
    theirs = nn.Embedding.from_pretrained(ours.export_weights(ROWS), freeze=False)
    averages = []
    for module in (ours, theirs):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.5)
        optimizer = sw.torch.Optimizer(module) if module is ours else optimizer
        average = swa_utils.AveragedModel(module)
        for keys in ([5], [1, 5], [7]):
            optimizer.zero_grad()
            module(torch.tensor(keys)).sum().backward()
            optimizer.step()
            if by_hand:
                average.module.weight.data.mul_(0.9).add_(module.weight.data, alpha=0.1)
            else:
                average.update_parameters(module)
        averages.append(average(torch.arange(ROWS)))
    assert_close(*averages)
