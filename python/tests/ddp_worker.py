"""One worker of test_torch_jobs.py: what has to be tried under DistributedDataParallel itself."""

import copy
import itertools
import math
import re

import habits
import pytest
import torch
import torch.distributed as dist
from support import PATIENCE_S, ROOT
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


def programs_give_pytorchs_results(client: sw.Client) -> None:
    # Under `max_norm`, PyTorch's own replicas drift apart.
    modules = [name for name in habits.MODULES if "max_norm" not in name]
    for seed, (module, is_sparse) in enumerate(itertools.product(modules, [False, True])):
        habits.compare(habits.Case(module, is_sparse, seed), client, length=25)


def pair(client, name, dense=True, mode="sync", wrap=DistributedDataParallel, **options):
    """A model with a table and a plain one, each under DDP and with its optimizer."""
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Embedding(8, 40), nn.Linear(40, 1) if dense else nn.Tanh())
    table = client.bounded_table(name, 8, 40, sw.SGD(lr=0.5), mode=mode)
    ours = nn.Sequential(sw.torch.Embedding(table, sparse=True), copy.deepcopy(theirs[1]))
    ours.load_state_dict(theirs.state_dict())
    ours, theirs = (wrap(it, **options) for it in (ours, theirs))
    plain, wrapped = (torch.optim.SGD(it.parameters(), lr=0.5) for it in (theirs, ours))
    return [(ours, sw.torch.Optimizer(ours, wrapped)), (theirs, plain)]


def assert_alike(models) -> None:
    assert_close(*(model.state_dict() for model, _ in models), atol=1e-5, rtol=0)


def uneven_inputs_move_a_table_as_a_parameter(client: sw.Client) -> None:
    cases = itertools.product([True, False], [True, False], [(2, 5), (3, 0)])
    for number, (dense, divides, counts) in enumerate(cases):
        models = pair(client, f"join {number}", dense, find_unused_parameters=number % 3 == 0)
        for model, optimizer in models:
            torch.manual_seed(client.rank)
            for _ in range(2):
                with model.join(divide_by_initial_world_size=divides):
                    for keys in torch.randint(8, (counts[client.rank], 2, 3)):
                        optimizer.zero_grad()
                        with model.no_sync():
                            model(keys[0]).square().sum().backward()
                        model(keys[1]).square().sum().backward()
                        nn.utils.clip_grad_norm_(model.parameters(), 5)
                        optimizer.step()
        assert_alike(models)


def a_table_may_go_unused_without_find_unused_parameters(client: sw.Client) -> None:
    class Model(nn.Linear):
        def forward(self, uses_table):
            return super().forward(self.rows(torch.tensor(0)) if uses_table else torch.ones(1))

    model = Model(1, 1)
    model.rows = sw.torch.Embedding(client.sparse_table("unused", 1, sw.SGD(lr=1), mode="sync"))
    nn.init.ones_(model.weight)
    parallel = DistributedDataParallel(model)
    optimizer = sw.torch.Optimizer(model, torch.optim.SGD(model.parameters(), lr=0))
    for step in range(3):
        optimizer.zero_grad()
        parallel(step == client.rank).sum().backward()
        optimizer.step()
    assert model.rows.table.pull(0).item() == -1


def a_nan_in_one_ranks_rows_skips_the_step_on_all(client: sw.Client, mode: str) -> None:
    (model, optimizer), _ = pair(client, f"nan {mode} {client.rank is None}", mode=mode)
    before = copy.deepcopy(model.state_dict())
    factor = math.nan if dist.get_rank() == 1 else 1
    hook = model.module[0].register_forward_hook(
        lambda _module, _keys, rows: rows.register_hook(lambda grad: grad * factor) and None
    )
    model(torch.tensor([1])).sum().backward()
    assert model.module[1].weight.grad.isfinite().all()
    with pytest.raises(sw.NotFiniteError, match="No rank has taken this step"):
        optimizer.step()
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    hook.remove()
    dist.barrier()
    optimizer.zero_grad()
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert not torch.equal(model.module[0].weight[1], before["module.0.weight"][1])


def clients_without_ranks_clip_alike(client: sw.Client) -> None:
    models, norms = pair(client, "no ranks", mode="async"), []
    dist.barrier()
    for model, _ in models:
        model(torch.tensor([1, 2 + dist.get_rank()])).square().sum().backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
    assert norms[0] == pytest.approx(norms[1])


def gradients_may_be_averaged_by_hand(client: sw.Client) -> None:
    def step(model, optimizer, factor=1):
        (model(torch.tensor([1, 2 + client.rank])).square().sum() * factor).backward()
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)
            dist.all_reduce(parameter.grad)
            parameter.grad /= 2
        optimizer.step()

    models = pair(client, "by hand", wrap=lambda model: model)
    for model, optimizer in models:
        step(model, optimizer)
    with pytest.raises(sw.NotFiniteError):
        step(*models[0], factor=math.nan if client.rank else 1)
    assert_alike(models)


def ddp_may_wrap_the_dense_part_alone(client: sw.Client) -> None:
    for optimizer_comes_first in (True, False):
        name = f"dense part {optimizer_comes_first}"
        (ours, optimizer), (theirs, plain) = pair(client, name, wrap=lambda model: model)
        if not optimizer_comes_first:
            del optimizer
        head, parallel = DistributedDataParallel(ours[1]), DistributedDataParallel(theirs)
        if not optimizer_comes_first:
            optimizer = sw.torch.Optimizer(ours, torch.optim.SGD(head.parameters(), lr=0.5))
        runs = [(head, nn.Sequential(ours[0], head), optimizer), (parallel, parallel, plain)]
        for wrapper, model, stepper in runs:
            with wrapper.join():
                for _ in range(1 + 2 * client.rank):
                    stepper.zero_grad()
                    model(torch.tensor([1])).sin().sum().backward()
                    stepper.step()
        assert_alike([(ours, None), (theirs, None)])


def clipping_by_a_number_read_on_one_rank_is_refused(client: sw.Client) -> None:
    (model, _), _ = pair(client, "item")
    model(torch.tensor([client.rank])).sum().backward()
    grad = model.module[0].weight.grad
    with pytest.raises(sw.Error, match=r"optimizer\.clip_grad_norm_"):
        grad.mul_(1 / grad.norm().item())


def a_copy_is_not_trained_as_if_it_were_shared(client: sw.Client) -> None:
    (model, _), _ = pair(client, "copied")
    for twin in (DistributedDataParallel(copy.deepcopy(model.module)), copy.deepcopy(model)):
        twin(torch.tensor([1])).sum().backward()
        with pytest.raises(sw.Error, match="tables of its own in each process"):
            sw.torch.Optimizer(twin).step()


def a_compiled_model_trains(client: sw.Client) -> None:
    models = pair(client, "compiled")
    for model, optimizer in models:
        compiled = torch.compile(model, backend="aot_eager")
        for step in range(3):
            optimizer.zero_grad()
            compiled(torch.tensor([step, client.rank])).square().mean().backward()
            optimizer.step()
    assert_alike(models)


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
    # All ranks make every write here, so on a busy machine too, rank 0 is to wait for the other.
    sw.torch._writes._GRACE_S = PATIENCE_S
    manual: dict = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.S)[1], manual)
    client = manual["client"]
    a_sync_table_agrees_with_ddp(client)
    uneven_inputs_move_a_table_as_a_parameter(client)
    a_table_may_go_unused_without_find_unused_parameters(client)
    a_nan_in_one_ranks_rows_skips_the_step_on_all(client, "sync")
    a_nan_in_one_ranks_rows_skips_the_step_on_all(client, "async")
    with sw.connect(client.servers) as rankless:
        a_nan_in_one_ranks_rows_skips_the_step_on_all(rankless, "async")
        clients_without_ranks_clip_alike(rankless)
    gradients_may_be_averaged_by_hand(client)
    ddp_may_wrap_the_dense_part_alone(client)
    clipping_by_a_number_read_on_one_rank_is_refused(client)
    a_copy_is_not_trained_as_if_it_were_shared(client)
    a_compiled_model_trains(client)
    programs_give_pytorchs_results(client)
    an_overflow_skips_async_tables_on_all_ranks(client)
    loader_workers_connect_by_themselves(client)
    dist.destroy_process_group()
    print("rank", client.rank, "passed")
