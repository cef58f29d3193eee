"""One worker of test_torch_checkpoint.py. Each rank starts from a model of its own."""

import time

import pytest
import torch.distributed as dist
from ported import RULE, Model, assert_same, optimizer_for, train
from torch.nn.parallel import DistributedDataParallel

import sparsewire as sw

with sw.connect() as client:
    sw.torch.init_process_group(client, "gloo")
    rank = client.rank
    half = slice(4 * rank, 4 * rank + 4)
    plain = Model()
    train(plain, optimizer_for(plain), range(6))

    with sw.connect(client.servers) as outsider, pytest.raises(sw.Error, match="not a worker"):
        sw.torch.convert(Model(), outsider, RULE)
    model = sw.torch.convert(Model(rank), client, RULE, sparse="user")
    options = model.user.table.spec["options"]
    assert (options["mode"], options["reduce"]) == ("sync", "mean")
    with pytest.raises(sw.ConflictError, match="prefix="):
        sw.torch.convert(Model(), client, RULE)
    model = DistributedDataParallel(model)
    optimizer = optimizer_for(model)
    with pytest.raises(sw.CheckpointError, match="no such checkpoint"):
        sw.torch.load("run", model, optimizer)

    train(model, optimizer, range(3), half)
    sw.torch.save("run", model, optimizer, rank=rank)
    train(model, optimizer, range(10, 12), half)
    time.sleep(0.3 * rank)
    assert sw.torch.load("run", model, optimizer) == {"rank": 0}
    train(model, optimizer, range(3, 6), half)
    assert_same(model.module, plain)
    client.barrier()
    dist.destroy_process_group()
    print(f"rank {rank} passed")
