"""`sw.torch.Optimizer` as a `torch.optim.Optimizer`, beside others, and among workers."""

import copy
import gc
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import sparsewire as sw

ROWS, DIM = 8, 3
KEYS = torch.tensor([1, 4, 4, 7])


def twins(client, rule, name="t", **options):
    """A model with a table, and a plain one."""
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Embedding(ROWS, DIM), nn.Linear(DIM, 1))
    ours = copy.deepcopy(theirs)
    table = client.bounded_table(name, ROWS, DIM, rule, **options)
    ours[0] = sw.torch.Embedding.from_torch(theirs[0], table)
    return ours, theirs


def train(model, *optimizers, steps=2, keys=KEYS):
    for _ in range(steps):
        (model(keys) - 3).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def assert_alike(ours, theirs):
    assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)


def test_a_step_that_a_server_refuses_fails_the_next_forward_pass():
    with sw.Server(memory_limit="16MiB") as server, sw.connect(server.address) as client:
        model = sw.torch.Embedding(client.sparse_table("t", 64, sw.SGD(lr=1)))
        optimizer = sw.torch.Optimizer(model)
        model(torch.arange(100_000)).sum().backward()
        optimizer.step()
        with pytest.raises(sw.OutOfMemoryError, match="an earlier step"):
            model(KEYS)
        assert not model(KEYS).any()


def test_a_worker_among_others_waits_for_its_asynchronous_step(workers):
    tables = [client.sparse_table("t", 64, sw.SGD(lr=1)) for client in workers]
    model, keys = sw.torch.Embedding(tables[0]), torch.arange(100_000)
    model(keys).sum().backward()
    sw.torch.Optimizer(model).step()
    assert (tables[1].pull(keys[-1:]) == -1).all()


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_a_scheduler_may_cycle_the_momentum(client, name):
    ours, theirs = twins(client, getattr(sw, name)(lr=0.1))
    for model in (ours, theirs):
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.1)
        optimizer = sw.torch.Optimizer(model, optimizer) if model is ours else optimizer
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        for _ in range(9):
            train(model, optimizer, steps=1)
            schedule.step()
    assert_alike(ours, theirs)


@pytest.mark.parametrize("dense", [torch.optim.SGD, torch.optim.Adam])
def test_a_setting_that_the_table_lacks_is_an_error(client, dense):
    model, _ = twins(client, sw.Adagrad())
    optimizer = sw.torch.Optimizer(model, dense(model.parameters()))
    with pytest.raises((KeyError, sw.Error), match="cycle_momentum=False"):
        lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        train(model, optimizer)
    assert model[0].table.stats()[0]["updates"] == 0


def test_a_changed_rate_costs_no_round_trip(server):
    with sw.connect(server.address, mapped_reads=False) as client:
        module = sw.torch.Embedding(client.sparse_table("t", 1, sw.SGD(lr=1)))
        optimizer = sw.torch.Optimizer(module)
        schedule, before = lr_scheduler.ExponentialLR(optimizer, 0.5), client.stats()["requests"]
        for _ in range(3):
            module(torch.tensor(0)).sum().backward()
            optimizer.step()
            schedule.step()
        assert client.stats()["requests"] - before == 6
        assert module.table.pull(0).item() == -1.75


def test_a_rate_that_the_group_never_changed_is_the_tables_own(client):
    client.set_default_optimizer(sw.SGD(lr=4))
    own, default = client.sparse_table("own", 1, sw.SGD(lr=1)), client.sparse_table("default", 1)
    model = sw.torch.EmbeddingCollection({"own": own, "default": default})
    optimizer = sw.torch.Optimizer(model)
    own.set_optimizer(sw.SGD(lr=2))
    sum(model(dict.fromkeys(["own", "default"], torch.tensor(0))).values()).backward()
    optimizer.step()
    assert (own.pull(0).item(), default.pull(0).item()) == (-2, -4)
    lr_scheduler.ExponentialLR(optimizer, 0.5)
    with pytest.raises(sw.Error, match="set_optimizer"):
        optimizer.step()


def test_hooks_groups_and_state(client):
    model, theirs = twins(client, sw.Adagrad(lr=0.1))
    optimizer = sw.torch.Optimizer(model, torch.optim.Adam(model.named_parameters(), lr=0.01))
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert [(len(it["params"]), it["lr"]) for it in optimizer.param_groups] == [(2, 0.01), (1, 0.1)]
    assert optimizer.param_groups[0]["param_names"] == ["1.weight", "1.bias"]
    calls = []
    for name in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            register = getattr(optimizer, f"register_{name}_{when}_hook")
            register(lambda *_, event=(name, when): calls.append(event))
    assert not optimizer.state
    train(model, optimizer, steps=1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert len(set(calls)) == len(calls) == 6

    plain = torch.optim.Adagrad(theirs.parameters(), lr=0.1)
    train(theirs, plain, steps=1)
    assert list(optimizer.state[model[0].weight]) == ["step", "sum"]
    optimizer.state[model[0].weight]["sum"].mul_(2)
    assert_close(
        optimizer.state_dict()["state"][2]["sum"], 2 * plain.state[theirs[0].weight]["sum"]
    )
    optimizer.state.clear()
    assert not optimizer.state
    assert not optimizer.state_dict()["state"][2]["sum"].any()

    more = sw.torch.Embedding(client.sparse_table("more", 1, sw.SGD(lr=1)))
    optimizer.add_param_group({"params": more.parameters(), "lr": 3})
    more(torch.tensor(0)).sum().backward()
    optimizer.step()
    assert more.table.pull(0).item() == -3


def test_a_plain_models_checkpoint_resumes_here(client):
    ours, theirs = twins(client, sw.Adam(lr=1, eps=1e-3))
    plain = torch.optim.Adam(theirs.parameters(), lr=0.05, eps=1e-4)
    train(theirs, plain)
    optimizer = sw.torch.Optimizer(ours, torch.optim.Adam(ours.parameters()))
    ours.load_state_dict(theirs.state_dict())
    optimizer.load_state_dict(copy.deepcopy(plain.state_dict()))
    train(theirs, plain)
    train(ours, optimizer)
    assert_alike(ours, theirs)

    state = optimizer.state_dict()
    state["state"][2]["sum"] = state["state"][2].pop("exp_avg")
    with pytest.raises(sw.Error, match=r"it has \['exp_avg_sq', 'sum'\]"):
        optimizer.load_state_dict(state)


def test_a_plain_checkpoint_is_not_taken_for_ours_of_the_same_sizes(client):
    def optimizer(model, *rates):
        groups = [{"params": it.weight, "lr": lr} for it, lr in zip(model, rates, strict=True)]
        return torch.optim.SGD(groups)

    ours, theirs = twins(client, sw.SGD())
    loaded = sw.torch.Optimizer(ours, optimizer(ours, 0, 0))
    loaded.load_state_dict(optimizer(theirs, 1, 2).state_dict())
    assert [group["lr"] for group in loaded.param_groups] == [2, 1]


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop", "Adadelta"])
def test_the_checkpoint_of_a_table_alone_resumes_in_pytorch(client, name):
    ours, theirs = (model[0] for model in twins(client, getattr(sw, name)(lr=0.1)))
    optimizer, plain = sw.torch.Optimizer(ours), getattr(torch.optim, name)(theirs.parameters())
    train(ours, optimizer)
    theirs.load_state_dict(ours.state_dict())
    plain.load_state_dict(optimizer.state_dict())
    train(ours, optimizer)
    train(theirs, plain)
    assert_alike(ours, theirs)


def test_a_state_dict_without_tables_loads(client):
    model, _ = twins(client, sw.Adagrad())
    old = torch.optim.Adam(model[1].parameters(), lr=0.25)
    train(model, sw.torch.Optimizer(model, old))
    optimizer = sw.torch.Optimizer(model, torch.optim.Adam(model.parameters()))
    optimizer.load_state_dict(old.state_dict())
    sw.torch.Optimizer(model).load_state_dict({})
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert optimizer.state[model[1].bias]["step"] == optimizer.state[model[0].weight]["step"] == 2

    separate = torch.optim.Adam(model.parameters())
    for _ in range(2):
        separate.load_state_dict(copy.deepcopy(old.state_dict()))
        train(model, separate, optimizer, steps=1)
        assert separate.state[model[1].bias]["step"] == 3


@pytest.mark.filterwarnings("error:the state dict has no")
def test_the_dense_part_can_be_saved_beside_the_servers_checkpoint(tmp_path):
    with sw.Server(checkpoint_dir=tmp_path) as server, sw.connect(server.address) as client:
        model, _ = twins(client, sw.Adagrad(lr=0.1))
        optimizer = sw.torch.Optimizer(model, torch.optim.Adam(model.parameters()))
        train(model, optimizer)
        client.save("rows")
        with sw.torch._state.without_tables(optimizer._backings):
            states = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        assert list(states[0]) == ["1.weight", "1.bias"]
        train(model, optimizer)
        expected = copy.deepcopy(model)

        optimizer.param_groups[1]["lr"] = 7
        train(model, optimizer)
        client.load("rows")
        optimizer._tables_were_loaded()
        with sw.torch._state.without_tables(optimizer._backings):
            model.load_state_dict(states[0])
            optimizer.load_state_dict(states[1])
        train(model, optimizer)
        assert_alike(model, expected)


def test_loading_resets_the_state_of_a_sparse_tables_later_rows(client):
    rule = sw.Adagrad(lr=1, initial_accumulator=3)
    module = sw.torch.Embedding(client.sparse_table("t", 1, rule))
    optimizer = sw.torch.Optimizer(module)
    train(module, optimizer, keys=torch.tensor([-1]))
    state = optimizer.state_dict()
    train(module, optimizer, keys=torch.tensor([-1, 5]))
    optimizer.load_state_dict(state)
    assert optimizer.state[module.weight]["sum"].tolist() == [[state["state"][0]["sum"]], [3]]


def test_an_unused_table_is_skipped_as_sparse_adam_skips_it(client):
    ours, theirs = (model[0] for model in twins(client, sw.LazyAdam(lr=0.1)))
    theirs.sparse = True
    plain = torch.optim.SparseAdam(theirs.parameters(), lr=0.1)
    for module, optimizer in ((ours, sw.torch.Optimizer(ours)), (theirs, plain)):
        for _ in range(3):
            train(module, optimizer)
            optimizer.step()
    assert_alike(ours, theirs)


@pytest.mark.parametrize("scales", [False, True])
def test_another_optimizer_may_hold_all_parameters_beside_ours(client, scales):
    ours, theirs = twins(client, sw.Adagrad(lr=0.1))
    optimizers = [torch.optim.Adagrad(ours.parameters(), lr=0.1), sw.torch.Optimizer(ours)]
    scaler = torch.amp.GradScaler("cpu", enabled=scales)
    for _ in range(5):
        scaler.scale((ours(KEYS) - 3).square().mean()).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
    train(theirs, torch.optim.Adagrad(theirs.parameters(), lr=0.1), steps=5)
    assert_alike(ours, theirs)
    torch.optim.Adagrad(ours.parameters()).load_state_dict(optimizers[0].state_dict())


def test_a_table_that_is_added_to_dense_later_is_stepped_once(client):
    ours, theirs = twins(client, sw.SGD(lr=0.1))
    optimizer = sw.torch.Optimizer(ours, torch.optim.SGD(ours[1].parameters(), lr=0.1))
    optimizer.dense.add_param_group({"params": ours[0].parameters()})
    train(ours, optimizer)
    train(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1))
    assert_alike(ours, theirs)


def test_clearing_only_dense_does_not_step_the_tables_twice(client):
    ours, theirs = twins(client, sw.SGD(lr=0.1))
    dense = torch.optim.SGD(ours[1].parameters(), lr=0.1)
    optimizer = sw.torch.Optimizer(ours, dense)
    for _ in range(3):
        (ours(KEYS) - 3).square().mean().backward()
        optimizer.step()
        dense.zero_grad()
    train(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1), steps=3)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("way", ["holds it", "closure", "made before", "dense alone", "collected"])
def test_gradients_that_nothing_pushes_are_an_error(client, way):
    model, _ = twins(client, sw.SGD())
    other = torch.optim.Adam((model if way in ("holds it", "closure") else model[1]).parameters())
    ours = sw.torch.Optimizer(model, other) if way in ("dense alone", "collected") else None
    if way == "collected":
        del ours
        gc.collect()
    with pytest.raises(sw.Error, match=r"sw\.torch\.Optimizer\(model, dense="):
        for _ in range(3):
            model.zero_grad()
            if way == "closure":
                other.step(lambda: model(KEYS).sum().backward())
            else:
                train(model, other, steps=1)
    model[0].requires_grad_(False).zero_grad()
    train(model, other, steps=5)


def test_long_accumulation_is_legal_and_takes_bounded_memory(client):
    ours, theirs = twins(client, sw.SGD(lr=0.001))
    optimizer = sw.torch.Optimizer(ours)
    for model in (ours, theirs):
        train(model, torch.optim.SGD(model[1].parameters(), lr=0.01), steps=600)
    assert len(ours[0].weight.backing.gradient.parts()) < 300
    optimizer.step()
    torch.optim.SGD(theirs[0].parameters(), lr=0.001).step()
    assert_alike(ours, theirs)


def test_a_nan_changes_nothing(client):
    ours, theirs = twins(client, sw.SGD(lr=0.1))
    optimizer = sw.torch.Optimizer(ours, torch.optim.SGD(ours.parameters(), lr=0.1))
    (ours(KEYS) * math.nan).sum().backward()
    with pytest.raises(sw.NotFiniteError):
        optimizer.step()
    assert_alike(ours, theirs)


def on_both(workers, work):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, workers))


def counter(client, mode="sync", **options):
    """A module with one value in each row, and its optimizer, which subtracts the gradient."""
    module = sw.torch.Embedding(client.bounded_table("t", 4, 1, sw.SGD(lr=1), mode=mode, **options))
    return module, sw.torch.Optimizer(module)


def push_ones(module, optimizer, factor=1):
    (module(torch.arange(4)).sum() * factor).backward()
    optimizer.step()


@pytest.mark.parametrize("reduce", ["mean", "sum"])
@pytest.mark.parametrize("by_optimizer", [False, True])
def test_clipping_is_exact_without_torch_distributed(workers, reduce, by_optimizer):
    def work(client):
        module, optimizer = counter(client, reduce=reduce)
        other = sw.torch.Embedding(client.sparse_table("other", 1, sw.SGD(lr=1), mode="sync"))
        optimizer.add_param_group({"params": other.weight})
        # The gradients for key 0 cancel, and only rank 1 uses the other table.
        if client.rank == 0:
            (module(torch.tensor([0, 1])).flatten() @ torch.tensor([50.0, 6.0])).backward()
            assert module.weight.grad.norm().item() == pytest.approx(math.hypot(50, 6))
        else:
            (other(torch.tensor(9)) * 8 - module(torch.tensor(0)) * 50).backward()
        if by_optimizer:
            norm = optimizer.clip_grad_norm_(1)
        else:
            norm = nn.utils.clip_grad_norm_([module.weight, other.weight], 1)
        optimizer.step()
        return [norm.item(), *module.weight[:2].flatten().tolist(), other.weight[9].item()]

    row = 3 if reduce == "mean" else 6
    norm = math.hypot(row, 4)
    assert on_both(workers, work) == [pytest.approx([norm, 0, -row / norm, -4 / norm])] * 2
    assert len(workers[0].open_table("sparsewire.exchange")) == 2


def test_logging_never_waits_and_a_logged_norm_does_not_clip_later(workers):
    # The other worker does nothing, so a wait for it would fail.
    (module, optimizer), average = counter(workers[0]), 0
    for _ in range(200):
        optimizer.zero_grad()
        module(torch.arange(4)).sum().backward()
        norm = nn.utils.get_total_norm([module.weight.grad])
        average = 0.5 * average + 0.5 * norm
    assert f"{average:.1f} {(norm * torch.ones(2)).tolist()}" == "2.0 [2.0, 2.0]"
    assert module.weight.grad.abs().max() == 1
    with pytest.raises(sw.Error, match="norm of an earlier gradient"):
        module.weight.grad.div_(average)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_norm_that_is_not_finite_on_one_worker_is_so_on_all(workers, value):
    def work(client):
        module, optimizer = counter(client)
        (module(torch.arange(4)).sum() * (value if client.rank else 1)).backward()
        with pytest.raises(RuntimeError, match="non-finite"):
            nn.utils.clip_grad_norm_(module.parameters(), 1, error_if_nonfinite=True)
        with pytest.raises(sw.NotFiniteError):
            optimizer.clip_grad_norm_(1, error_if_nonfinite=True)
        optimizer.zero_grad()
        push_ones(module, optimizer)
        return module.weight[0].item()

    assert on_both(workers, work) == [-1, -1]


def test_a_nan_on_one_worker_does_not_stall_the_rounds(workers):
    (first, ahead), (second, behind) = map(counter, workers)
    with pytest.raises(sw.NotFiniteError):
        push_ones(first, ahead, math.nan)
    push_ones(second, behind)
    assert first.export_weights().tolist() == second.export_weights().tolist() == [[-0.5]] * 4


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("late", [0, 1])
def test_a_late_load_undoes_no_step(workers, mode, late, monkeypatch):
    monkeypatch.setattr(sw.torch._writes, "_GRACE_S", 0.01)

    def work(client):
        module, optimizer = counter(client, mode)
        time.sleep(0.3 * (client.rank == late))
        module.load_state_dict({"weight": torch.full((4, 1), 5.0 + client.rank)})
        module.weight.data.mul_(2)
        push_ones(module, optimizer)
        client.barrier()
        return module.weight[0].item()

    assert on_both(workers, work) == [9 if mode == "sync" else 8] * 2


def test_rank_0_may_load_alone_and_all_may_load_later(workers, monkeypatch):
    has_read = threading.Event()

    def work(client):
        module, optimizer = counter(client)
        if client.rank == 0:
            with monkeypatch.context() as patch:
                patch.setattr(sw.torch._writes, "_GRACE_S", 0)
                module.load_state_dict({"weight": torch.full((4, 1), 5.0)})
        client.barrier()
        for _ in range(2):
            push_ones(module, optimizer)
        seen = [module.weight[0].item()]
        if client.rank == 1:
            has_read.set()
        else:
            has_read.wait()
            time.sleep(0.2)
        module.load_state_dict({"weight": torch.ones(4, 1)})
        return [*seen, module.weight[0].item()]

    assert on_both(workers, work) == [[3, 1]] * 2


def test_rank_0_lets_the_others_finish_reading_before_it_writes(workers, monkeypatch):
    monkeypatch.setattr(sw.torch._writes, "_GRACE_S", 120)

    def work(client):
        module, _ = counter(client)
        time.sleep(0.3 * client.rank)
        before = module.weight[0].item()
        nn.init.ones_(module.weight)
        return before, module.weight[0].item()

    assert on_both(workers, work) == [(0, 1)] * 2


def test_a_load_on_another_rank_alone_says_what_to_call(server):
    client = sw.connect(server.address, rank=1, workers=2, round_timeout=0.1)
    with client, pytest.raises(sw.TimedOutError, match="import_weights"):
        counter(client)[0].load_state_dict({"weight": torch.ones(4, 1)})
