"""Compiling, tracing and exporting models with tables."""

import copy
import io
import shutil

import pytest
import torch
from habits import MODULES, ROWS, Case, Model
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import sparsewire as sw

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")


@pytest.fixture(autouse=True)
def afresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def assert_trains_alike(client, module, prepare):
    case = Case(module, is_sparse=False, seed=0)
    theirs = Model(case)
    ours = copy.deepcopy(theirs)
    ours.port(case, client)
    optimizers = [torch.optim.SGD(it.parameters(), lr=0.1) for it in (ours, theirs)]
    optimizers[0] = sw.torch.Optimizer(ours, optimizers[0])
    prepared = prepare(ours)
    for size in (4, 4, 7):
        keys = torch.randint(ROWS, (size, 3))
        outputs = [prepared(keys), theirs(keys)]
        assert_close(*outputs)
        for output, optimizer in zip(outputs, optimizers, strict=True):
            optimizer.zero_grad()
            output.square().sum().backward()
            optimizer.step()
    assert_close(ours.first.export_weights(), theirs.first.weight)
    assert_close(ours.second.export_weights(), theirs.second.weight)


@pytest.mark.parametrize("module", MODULES)
def test_a_full_graph_trains(client, module):
    options = {"fullgraph": True, "backend": "aot_eager", "dynamic": True}
    assert_trains_alike(client, module, lambda model: torch.compile(model, **options))


@pytest.mark.parametrize("module", MODULES)
def test_a_trace_reads_the_rows_of_other_keys_and_trains(client, module):
    def trace(model):
        rows = model.first.export_weights()
        traced = torch.jit.trace(model, torch.zeros(2, 3, dtype=torch.int64))
        model.first.import_weights(rows)
        return traced

    assert_trains_alike(client, module, trace)


@pytest.mark.parametrize("compiler", ["inductor", "trace"])
def test_every_form_of_input_and_a_repeated_lookup(client, compiler):
    if compiler == "inductor" and not any(map(shutil.which, ["g++", "clang++"])):
        pytest.skip("Inductor needs a C++ compiler")

    class Forms(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.frozen = nn.Embedding(9, 4), nn.Embedding(9, 4).requires_grad_(False)
            self.bag = nn.EmbeddingBag(9, 4, mode="sum", include_last_offset=True)

        def forward(self, keys, offsets, weights):
            return (
                self.rows(keys) + self.rows(keys) + self.frozen(keys),
                self.bag(keys, offsets),
                self.bag(keys, offsets, weights.detach()),
                self.bag(keys, offsets, weights),
                self.bag(keys.view(2, -1), None, weights.detach().view(2, -1)),
            )

    theirs, ours = Forms(), Forms()
    for name, module in theirs.named_children():
        kind = getattr(sw.torch, type(module).__name__)
        setattr(ours, name, kind.from_torch(module, client.sparse_table(name, 4, sw.SGD(lr=1))))
    inputs = torch.randint(9, (6,)), torch.tensor([0, 2, 2, 6]), torch.rand(6, requires_grad=True)
    if compiler == "trace":
        prepared = torch.jit.trace(ours, (inputs[0] * 0, torch.tensor([0, 6]), inputs[2]))
    else:
        prepared = torch.compile(ours, fullgraph=True)
    outputs = [model(*inputs) for model in (prepared, theirs)]
    assert_close(*outputs)
    losses = [sum(it.sum() for it in output) for output in outputs]
    # Asking for another gradient leaves none for the tables.
    assert_close(*(torch.autograd.grad(loss, inputs[2], retain_graph=True) for loss in losses))
    assert ours.rows.weight.grad is None
    sum(losses).backward()
    assert ours.frozen.weight.grad is None
    sw.torch.Optimizer(ours).step()
    for name in ("rows", "bag"):
        weight = getattr(theirs, name).weight
        assert_close(getattr(ours, name).export_weights(), weight - weight.grad)


def test_one_compilation_serves_many_modules_and_follows_freezing(client):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    look_up = torch.compile(lambda module, keys: module(keys), fullgraph=True, backend=backend)
    for number in range(12):
        module = sw.torch.Embedding(client.sparse_table(str(number), 1, init=sw.Constant(number)))
        assert look_up(module, torch.tensor([5])).item() == number
    assert len(graphs) == 1
    assert look_up(module, torch.tensor([5])).requires_grad
    assert not look_up(module.requires_grad_(False), torch.tensor([5])).requires_grad


def test_a_compiled_step_may_use_the_weight_and_clip(client):
    theirs = nn.Embedding(ROWS, 3)
    ours = sw.torch.Embedding.from_torch(theirs, client.bounded_table("t", ROWS, 3, sw.SGD(lr=1)))

    def step(module, optimizer, keys):
        optimizer.zero_grad()
        (module(keys) @ module.weight.T / module.weight.shape[0]).sin().sum().backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        optimizer.step()

    compiled = torch.compile(step, backend="eager")
    optimizers = sw.torch.Optimizer(ours), torch.optim.SGD(theirs.parameters(), lr=1)
    for keys in torch.randint(ROWS, (3, 4)):
        compiled(ours, optimizers[0], keys)
        step(theirs, optimizers[1], keys)
    assert_close(ours.export_weights(), theirs.weight)


def test_a_recording_holds_neither_keys_nor_rows(table):
    class Tied(sw.torch.Embedding):
        def forward(self, keys):
            return super().forward(keys) @ self.weight[keys].T

    module, keys = sw.torch.Embedding(table), torch.tensor([1, 2])
    assert torch.equal(make_fx(module)(keys)(keys + 5), module(keys + 5))
    with pytest.raises(sw.Error, match="a trace would keep"):
        torch.jit.trace(Tied(table), keys)


def test_a_saved_trace_does_not_read_some_other_table(table, monkeypatch):
    file, keys = io.BytesIO(), torch.tensor([1])
    torch.jit.save(torch.jit.trace(sw.torch.Embedding(table), keys), file)
    monkeypatch.setattr(sw.torch._ops, "_modules", {})
    with pytest.raises(RuntimeError, match="to_torch"):
        torch.jit.load(io.BytesIO(file.getvalue()))(keys)


@pytest.mark.parametrize("strict", [False, True])
def test_export_says_what_to_call(table, strict):
    model = nn.Sequential(sw.torch.Embedding(table), nn.Linear(4, 1))
    with pytest.raises(Exception, match="to_torch"):
        torch.export.export(model, (torch.tensor([1]),), strict=strict)


def test_scripting_says_what_to_call(table):
    with pytest.raises(sw.Error, match="to_torch"):
        torch.jit.script(nn.Sequential(sw.torch.Embedding(table)))
