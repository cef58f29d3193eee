"""One worker of test_torch_jobs.py: what has to be tried under DistributedDataParallel itself."""

import copy
import re

import torch
import torch.distributed as dist
from support import ROOT
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset

import sparsewire as sw


def a_sync_table_agrees_with_ddp(client: sw.Client) -> None:
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.EmbeddingBag(30, 4), nn.Linear(4, 1))
    table = client.sparse_table("mean", 4, sw.Adagrad(lr=0.1), mode="sync", reduce="mean")
    ours = nn.Sequential(
        sw.torch.EmbeddingBag.from_torch(theirs[0], table), copy.deepcopy(theirs[1])
    )
    client.barrier()
    models = [DistributedDataParallel(model) for model in (ours, theirs)]
    assert len(list(models[0].parameters())) == 2
    optimizers = [torch.optim.Adagrad(model.parameters(), lr=0.1) for model in models]
    optimizers[0] = sw.torch.Optimizer(models[0], optimizers[0])
    torch.manual_seed(client.rank)
    for _ in range(20):
        batch, losses = torch.randint(30, (8, 3)), []
        for model, optimizer in zip(models, optimizers, strict=True):
            losses.append((model(batch) - batch[:, :1] % 2).square().mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        assert_close(*losses, atol=1e-5, rtol=0)


def an_overflow_skips_async_tables_on_all_ranks(client: sw.Client) -> None:
    module = sw.torch.Embedding(client.sparse_table("async", 1, sw.SGD(lr=1)))
    optimizer, scaler = sw.torch.Optimizer(module), torch.amp.GradScaler("cpu", init_scale=8)
    for factor in (1e38 if client.rank == 1 else 1, 1):
        scaler.scale(module(torch.tensor(7)).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    client.barrier()
    assert (module.table.pull(7).item(), scaler.get_scale()) == (-2, 4)


def loader_workers_connect_by_themselves(client: sw.Client) -> None:
    class Rows(Dataset):
        def __len__(self) -> int:
            return 2

        def __getitem__(self, index: int) -> float:
            own = sw.connect()
            assert own.rank is None
            return own.open_table("async").pull(7).item()

    loader = DataLoader(Rows(), batch_size=2, num_workers=1, multiprocessing_context="fork")
    assert next(iter(loader)).tolist() == [-2, -2]
    client.barrier()


if __name__ == "__main__":
    manual: dict = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.S)[1], manual)
    client = manual["client"]
    a_sync_table_agrees_with_ddp(client)
    an_overflow_skips_async_tables_on_all_ranks(client)
    loader_workers_connect_by_themselves(client)
    dist.destroy_process_group()
    print("rank", client.rank, "passed")
