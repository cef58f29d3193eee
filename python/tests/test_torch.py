"""The PyTorch modules, against PyTorch's own."""

import copy
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import torch
from support import ROOT
from torch import nn
from torch.testing import assert_close

import sparsewire as sw

ROWS, DIM = 40, 6
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
RULES = {
    "sgd": (sw.SGD(lr=0.1), lambda params: torch.optim.SGD(params, lr=0.1)),
    "adagrad": (sw.Adagrad(lr=0.1), lambda params: torch.optim.Adagrad(params, lr=0.1)),
    "sparse_adam": (sw.LazyAdam(lr=0.02), lambda params: torch.optim.SparseAdam(params, lr=0.02)),
}
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


@pytest.fixture(autouse=True)
def seeded() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)


def twin(
    client: sw.Client,
    theirs: nn.Module,
    rule: sw.Optimizer | None = None,
    name: str = "t",
    **options: Any,
) -> Any:
    """Our module with the weights and options of `theirs`. A step subtracts the gradient."""
    table = client.sparse_table(name, DIM, rule or sw.SGD(lr=1), **options)
    ours = sw.torch.Embedding if isinstance(theirs, nn.Embedding) else sw.torch.EmbeddingBag
    return ours.from_torch(theirs, table)


def assert_stepped(ours: Any, theirs: nn.Module) -> None:
    expected = theirs.weight - theirs.weight.grad.to_dense()
    assert_close(ours.export_weights(ROWS), expected.detach().cpu())


def keys(*shape: int) -> torch.Tensor:
    return torch.randint(ROWS, shape)


def pushes(client: sw.Client) -> int:
    return client.stats()["pushes"]


class Model(nn.Module):
    """Uses one module twice, and the other only in some steps."""

    def __init__(self, words: nn.Module, bag: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.words, self.bag, self.head = words, bag, head

    def forward(self, batch: torch.Tensor, with_bag: bool = True) -> torch.Tensor:
        hidden = self.words(batch[:, 0]) * self.words(batch[:, 1:3]).sum(1)
        if with_bag:
            hidden = hidden + self.bag(batch[:, 3:])
        return (self.head(hidden.tanh()).squeeze(1) - batch[:, 0] % 2).square().mean()


def plain_model() -> Model:
    return Model(
        nn.Embedding(ROWS, DIM, sparse=True),
        nn.EmbeddingBag(ROWS, DIM, sparse=True),
        nn.Linear(DIM, 1),
    )


def twin_model(client: sw.Client, theirs: Model, rule: sw.Optimizer, **options: Any) -> Model:
    words = twin(client, theirs.words, rule, "words", **options)
    return Model(
        words, twin(client, theirs.bag, rule, "bag", **options), copy.deepcopy(theirs.head)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rule", RULES)
def test_100_steps_have_the_losses_of_plain_pytorch(
    client: sw.Client, rule: str, device: str
) -> None:
    theirs = plain_model().to(device)
    ours = twin_model(client, theirs, RULES[rule][0])
    optimizers = [
        sw.torch.Optimizer(ours, torch.optim.SGD(ours.parameters(), lr=0.1)),
        RULES[rule][1]([theirs.words.weight, theirs.bag.weight]),
        torch.optim.SGD(theirs.head.parameters(), lr=0.1),
    ]
    losses = []
    for _ in range(100):
        batch = keys(32, 6).to(device)
        losses.append(torch.stack([ours(batch), theirs(batch)]))
        losses[-1].sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    losses = torch.stack(losses).detach()
    assert_close(losses[:, 0], losses[:, 1], atol=1e-5, rtol=0)
    assert losses[-10:].mean() < 0.8 * losses[:10].mean()


@pytest.mark.parametrize("rule", RULES)
def test_two_sync_workers_on_half_batches_equal_one_process(
    workers: list[sw.Client], rule: str
) -> None:
    theirs, batches = plain_model(), keys(100, 32, 6)
    models = [twin_model(client, theirs, RULES[rule][0], mode="sync") for client in workers]
    optimizers = [sw.torch.Optimizer(model) for model in models]
    optimizers.append(RULES[rule][1]([theirs.words.weight, theirs.bag.weight]))
    for batch in batches:
        halves = sum(model(half) for model, half in zip(models, batch.chunk(2), strict=True))
        whole = theirs(batch)
        assert_close(halves / 2, whole, atol=1e-5, rtol=0)
        (halves + whole).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(models[1].bag.export_weights(ROWS), theirs.bag.weight, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize("shape", [(), (0,), (50,), (4, 5, 3)])
def test_embedding_agrees(
    client: sw.Client, shape: tuple[int, ...], padding_idx: int | None, device: str
) -> None:
    theirs = nn.Embedding(ROWS, DIM, padding_idx).to(device)
    ours, batch = twin(client, theirs), (keys(*shape) % 7).to(device)
    outputs = torch.stack([ours(batch).relu_(), theirs(batch).relu_()])
    assert_close(*outputs)
    (outputs * torch.randn_like(outputs[0])).sum().backward()
    sw.torch.Optimizer(ours).step()
    assert_stepped(ours, theirs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize("layout", ["offsets", "last offset", "rows", "int32"])
@pytest.mark.parametrize("kind", ["sum", "mean", "max", "weights", "learnt weights"])
def test_embedding_bag_agrees(
    client: sw.Client, kind: str, layout: str, padding_idx: int | None, device: str
) -> None:
    mode, last = "sum" if "weights" in kind else kind, layout == "last offset"
    theirs = nn.EmbeddingBag(
        ROWS, DIM, mode=mode, padding_idx=padding_idx, include_last_offset=last
    ).to(device)
    ours = twin(client, theirs)
    # The bags: one that may be all padding, an empty one, and two more.
    batch = torch.tensor([3, 3, 1, 3, 1, 7, 9, 2], device=device)
    offsets = torch.tensor([0, 2, 2, 6] + [8] * last, device=device)
    if layout == "rows":
        batch, offsets = batch.reshape(4, 2), None
    if layout == "int32":
        batch, offsets = batch.int(), offsets.int()
    weights = [None, None]
    if "weights" in kind:
        values = torch.randn(batch.shape, device=device)
        weights = [values.clone().requires_grad_("learnt" in kind) for _ in range(2)]
    outputs = torch.stack([ours(batch, offsets, weights[0]), theirs(batch, offsets, weights[1])])
    assert_close(*outputs)
    (outputs * torch.randn_like(outputs[0])).sum().backward()
    sw.torch.Optimizer(ours).step()
    assert_stepped(ours, theirs)
    if "learnt" in kind:
        assert_close(weights[0].grad, weights[1].grad)


def test_all_uses_of_a_table_in_a_step_make_one_push(client: sw.Client) -> None:
    theirs = nn.Embedding(ROWS, DIM)
    plain = twin(client, theirs)
    mean = sw.torch.EmbeddingBag(client.open_table("t"), "mean")
    total = sw.torch.EmbeddingBag(plain.table, "sum")
    optimizer = sw.torch.Optimizer([plain, mean, total, plain])
    batch, weights, offsets = keys(9), torch.rand(9), torch.tensor([0, 4, 4])
    for _ in range(3):
        # Buffers are reused before the step, as data loaders do.
        batch.copy_(keys(9))
        weights.uniform_()
        bag = nn.functional.embedding_bag
        for output in (
            plain(batch),
            mean(batch, offsets),
            total(batch, offsets, weights),
            theirs(batch),
            bag(batch, theirs.weight, offsets, mode="mean"),
            bag(batch, theirs.weight, offsets, mode="sum", per_sample_weights=weights),
        ):
            grad = output.detach().sin()
            output.backward(grad)
            grad.zero_()
    assert pushes(client) == 0
    optimizer.step()
    assert pushes(client) == 1
    assert_stepped(plain, theirs)


@pytest.mark.parametrize("is_bag", [False, True])
def test_a_nan_gradient_for_padding_or_an_empty_bag_is_ignored(
    client: sw.Client, is_bag: bool
) -> None:
    theirs = nn.EmbeddingBag(ROWS, DIM) if is_bag else nn.Embedding(ROWS, DIM, padding_idx=0)
    ours = twin(client, theirs, sw.SGD(lr=0.1))
    inputs = [[3, 4, 5], [0, 0, 2, 3]] if is_bag else [[0, 3, 4, 0]]
    for module, optimizer in (
        (theirs, torch.optim.SGD(theirs.parameters(), lr=0.1)),
        (ours, sw.torch.Optimizer(ours)),
    ):
        # Twice, since the second step's gradient takes the memory of the first.
        for _ in range(2):
            optimizer.zero_grad()
            rows = module(*map(torch.tensor, inputs))
            (rows / rows.norm(dim=1, keepdim=True))[:, 0].sum().backward()
            optimizer.step()
    assert_close(ours.export_weights(ROWS), theirs.weight.detach())


def test_a_step_without_gradients_pushes_nothing(client: sw.Client, table: sw.Table) -> None:
    module, frozen = (
        sw.torch.Embedding(table),
        sw.torch.Embedding(client.sparse_table("f", 1), freeze=True),
    )
    optimizer = sw.torch.Optimizer([module, frozen])
    with torch.no_grad():
        assert not module(keys(3)).requires_grad
    with torch.inference_mode():
        assert not module.eval()(keys(3)).requires_grad
    assert not frozen(keys(3)).requires_grad
    module(keys(3))
    module(keys(3)).sum().backward()
    optimizer.zero_grad()
    optimizer.step()
    assert (pushes(client), client.stats()["pushed_keys"], len(table)) == (0, 0, 0)

    # As in PyTorch, eval mode does not stop gradients. Without `dense`, a step uses them up.
    module(torch.tensor([5])).sum().backward()
    optimizer.step()
    optimizer.step()
    assert (pushes(client), client.stats()["pushed_keys"]) == (1, 1)


def test_a_collection_takes_one_round_trip_each_way(server: sw.Server) -> None:
    client = sw.connect(server.address, mapped_reads=False)
    theirs = {f"items.{n}": nn.EmbeddingBag(ROWS, DIM, mode="sum") for n in range(26)}
    members = {name: twin(client, module, name=name).table for name, module in theirs.items()}
    theirs["items"] = nn.Embedding(ROWS, DIM)
    members["items"] = twin(client, theirs["items"])
    members["frozen"] = twin(client, nn.Embedding(ROWS, DIM).requires_grad_(False), name="frozen")
    collection = sw.torch.EmbeddingCollection(members, mode="sum")
    optimizer = sw.torch.Optimizer(collection)
    inputs = {"frozen": keys(2)} | {name: (keys(9), torch.tensor([0, 4])) for name in theirs}
    inputs["items"] = keys(2)

    before = client.stats()
    outputs = collection(inputs)
    assert list(outputs) == list(inputs)
    assert not outputs.pop("frozen").requires_grad
    del outputs["items.0"]
    torch.cat(list(outputs.values()), dim=1).square().sum().backward()
    optimizer.step()
    assert [client.stats()[it] - before[it] for it in ("requests", "pushes")] == [2, 26]
    assert client.stats()["pushed_keys"] == 25 * 9 + 2
    for name, output in outputs.items():
        expected = theirs[name](*inputs[name]) if "." in name else theirs[name](inputs[name])
        assert_close(output, expected)
        expected.square().sum().backward()
        assert_stepped(collection[name], theirs[name])


@pytest.mark.parametrize("mapped_reads", [True, False])
def test_prefetched_rows_are_one_step_stale_and_no_more(
    server: sw.Server, mapped_reads: bool
) -> None:
    with sw.connect(server.address, rank=0, workers=1, mapped_reads=mapped_reads) as client:
        table = client.sparse_table("t", 1, sw.SGD(lr=1), mode="sync")
        collection = sw.torch.EmbeddingCollection({"t": table})
        optimizer, batch, seen = sw.torch.Optimizer(collection), {"t": torch.tensor([7])}, []
        collection.prefetch(batch)
        for _ in range(4):
            collection.prefetch(batch)
            seen.append(collection(batch)["t"])
            (-seen[-1]).sum().backward()
            optimizer.step()
        assert torch.cat(seen).flatten().tolist() == [0, 0, 1, 2]
        assert client.stats()["pulls"] == 5
        assert collection({"t": torch.tensor([8])})["t"].item() == 0
        assert copy.deepcopy(collection)(batch)["t"].item() == 4
        optimizer.step()
        assert collection(batch)["t"].item() == 4


def test_modules_follow_device_and_dtype(table: sw.Table) -> None:
    model = nn.Sequential(sw.torch.Embedding(table), nn.Linear(4, 1))
    before = table.pull(3)
    model.bfloat16()[0](torch.tensor(3)).sum().backward()
    assert model(keys(2)).dtype == model[0].weight.dtype == torch.bfloat16
    sw.torch.Optimizer(model).step()
    assert_close(table.pull(3), before - 0.5)
    assert model.to("meta")[0](keys(2)).device.type == "meta"
    assert sw.torch.EmbeddingBag(table, "max", device="meta")(keys(2, 3)).device.type == "meta"


@needs_cuda
def test_outputs_go_to_the_modules_device_or_else_the_inputs(table: sw.Table) -> None:
    module = sw.torch.Embedding(table)
    assert module(keys(2).cuda()).is_cuda
    assert not module(keys(2)).is_cuda
    assert module.cuda()(keys(2)).is_cuda


def test_weights_go_to_pytorch_and_back(client: sw.Client, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(sw.torch._backing, "_PIECE_VALUES", 7 * DIM)
    theirs = nn.EmbeddingBag(ROWS, DIM, mode="max", padding_idx=-1)
    ours = sw.torch.EmbeddingBag.from_torch(theirs, client.bounded_table("t", ROWS, DIM))
    back = ours.to_torch()
    assert (back.mode, back.padding_idx, back.weight.requires_grad) == ("max", ROWS - 1, True)
    assert torch.equal(back.weight, theirs.weight)
    assert torch.equal(sw.torch.Embedding(ours.table).to_torch(5).weight, theirs.weight[:5])


def test_cpu_tensors_are_used_in_place(table: sw.Table) -> None:
    batch, out = torch.tensor([[1, -2]]), torch.empty(1, 2, 4)
    assert sw._arrays.as_integers(batch, "keys").ctypes.data == batch.data_ptr()
    assert sw._arrays.as_floats(out, "grads").ctypes.data == out.data_ptr()
    assert table.pull(batch, out=out) is out
    table.push(batch.int(), torch.ones(4, 2, 1, requires_grad=True).bfloat16().permute(2, 1, 0))
    assert_close(torch.from_numpy(table.pull([[1, -2]])), out - 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: sw.torch.Embedding(t)(torch.ones(2)), "must be integers.*float32"),
        (lambda t: sw.torch.Embedding("items"), "sparsewire.Table, not str"),
        (lambda t: sw.torch.Embedding(t).to_torch(), "give num_embeddings"),
        (lambda t: sw.torch.Embedding(t).import_weights(torch.ones(2, 3)), r"\(rows, 4\)"),
        (lambda t: sw.torch.EmbeddingBag(t, "median"), "mode must be"),
        (lambda t: sw.torch.EmbeddingBag(t)(keys(3)), "offsets"),
        (lambda t: sw.torch.EmbeddingBag(t)(keys(3), torch.tensor([1])), "start at 0"),
        (lambda t: sw.torch.EmbeddingBag(t, "max")(keys(3), torch.tensor([0, 4])), "at most 3"),
        (lambda t: sw.torch.EmbeddingBag(t)(keys(1, 3), None, torch.ones(1, 3)), 'mode "sum"'),
        (lambda t: sw.torch.EmbeddingBag(t, "sum")(keys(1, 3), None, torch.ones(3)), r"\(1, 3\)"),
        (lambda t: sw.torch.EmbeddingCollection({"a": t})({"b": keys(1)}), "no 'b'"),
        (lambda t: sw.torch.EmbeddingCollection({"a": t})({"a": (keys(1), keys(1))}), "a mode"),
        (lambda t: sw.torch.Optimizer(nn.Linear(1, 1)), "no modules"),
        (lambda t: sw.torch.Optimizer(nn.Linear(1, 1).parameters()), "not parameters"),
        (lambda t: t.pull([1], out=torch.empty(1, 4, device="meta")), "tensor on meta"),
    ],
)
def test_bad_input_says_what_was_expected(
    table: sw.Table, call: Callable[[sw.Table], object], message: str
) -> None:
    with pytest.raises(sw.Error, match=message):
        call(table)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_scaler_does_not_change_the_step(
    client: sw.Client, unscales_first: bool, device: str
) -> None:
    theirs = plain_model().to(device)
    ours = twin_model(client, theirs, sw.SGD(lr=1))
    optimizer = sw.torch.Optimizer(ours, torch.optim.SGD(ours.parameters(), lr=1))
    scaler, batch = torch.amp.GradScaler(device), keys(8, 6).to(device)
    theirs(batch).backward()
    scaler.scale(ours(batch)).backward()
    if unscales_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert_stepped(ours.words, theirs.words)
    assert_stepped(ours.bag, theirs.bag)
    assert_close(ours.head.weight, theirs.head.weight - theirs.head.weight.grad)


@pytest.mark.parametrize("overflowing", ["rows", "bias"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(
    workers: list[sw.Client], overflowing: str
) -> None:
    def work(client: sw.Client) -> list[tuple[float, float, float]]:
        table = client.sparse_table("t", 1, sw.SGD(lr=1), mode="sync")
        module, bias = sw.torch.Embedding(table), torch.zeros((), requires_grad=True)
        optimizer = sw.torch.Optimizer(module, torch.optim.SGD([bias], lr=1))
        scaler, history = torch.amp.GradScaler("cpu", init_scale=8), []
        for step in range(3):
            terms = {"rows": module(torch.tensor(7)).sum(), "bias": bias}
            if (step, client.rank) == (1, 1):
                terms[overflowing] = terms[overflowing] * 1e38
            optimizer.zero_grad()
            scaler.scale(sum(terms.values())).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append((table.pull(7).item(), bias.item(), scaler.get_scale()))
        return history

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, workers)) == [[(-1, -1, 8), (-1, -1, 4), (-2, -2, 4)]] * 2


def test_the_manuals_examples_run(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.S)
    # The first is for a job, and test_torch_jobs.py runs it.
    names: dict[str, Any] = {}
    exec("\n".join(blocks[1:]), names)
    names["client"].close()
    names["server"].close()
