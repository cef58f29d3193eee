"""A collection copies once each way. On the CPU, the copies are made as if it were a GPU."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsewire as sw

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def build(client, device):
    torch.manual_seed(0)
    theirs = nn.ModuleDict(
        {
            "rows": nn.Embedding(9, 3, padding_idx=1),
            "bags": nn.EmbeddingBag(9, 5),
            "narrow": nn.Embedding(9, 2).bfloat16(),
            "unused": nn.Embedding(9, 4),
        }
    ).to(device)
    ours = {
        name: getattr(sw.torch, type(module).__name__).from_torch(
            module, client.sparse_table(name, module.embedding_dim, sw.SGD(lr=1))
        )
        for name, module in theirs.items()
    }
    keys = torch.tensor([1, 4, 4, 7, 2, 1], device=device)
    inputs = {
        "rows": (keys.view(3, 2),),
        "bags": (keys.int(), torch.tensor([0, 2, 2], device=device).int()),
        "narrow": (keys[2],),
        "unused": (keys[:0],),
    }
    return sw.torch.EmbeddingCollection(ours), theirs, inputs


def arguments(inputs):
    return {name: values if len(values) > 1 else values[0] for name, values in inputs.items()}


@pytest.mark.parametrize("prefetches", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_all_tables_go_through_one_block_each_way(client, monkeypatch, device, prefetches):
    transfer, blocks = sw.torch._transfer, []

    def host_block(*args, original=transfer.host_block):
        blocks.append(original(*args))
        return blocks[-1]

    monkeypatch.setattr(transfer, "host_block", host_block)
    monkeypatch.setattr(transfer, "is_remote", lambda place: place.type == device)
    ours, theirs, inputs = build(client, device)
    expected = copy.deepcopy(theirs)
    if prefetches:
        ours.prefetch(arguments(inputs))
    outputs = ours(arguments(inputs)), {name: theirs[name](*it) for name, it in inputs.items()}
    assert_close(*outputs)
    for rows in outputs:
        # A change to one result must not spoil another that autograd has saved.
        loss = rows["rows"].square().sum()
        (loss + rows["bags"].relu_().sum() + rows["narrow"].sum()).backward()
    sw.torch.Optimizer(ours).step()
    assert [len(block) for block in blocks] == [6 * 3 + 3 * 5 + 2] * 2
    assert all(block.is_pinned() == (device == "cuda") for block in blocks)
    for name in ("rows", "bags", "narrow"):
        stepped = expected[name].weight.float() - theirs[name].weight.grad
        assert_close(ours[name].export_weights(), stepped.cpu())


@needs_cuda
def test_the_gpu_sees_one_pinned_copy_each_way(client):
    ours, _, inputs = build(client, "cuda")
    inputs = arguments({name: [it.cpu() for it in values] for name, values in inputs.items()})
    inputs["bags"] = tuple(inputs["bags"])
    optimizer = sw.torch.Optimizer(ours)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        sum(rows.sum() for rows in ours(inputs).values()).backward()
        optimizer.step()
    copies = [it.name for it in profile.events() if "HtoD" in it.name or "DtoH" in it.name]
    assert sorted(copies) == ["Memcpy DtoH (Device -> Pinned)", "Memcpy HtoD (Pinned -> Device)"]
