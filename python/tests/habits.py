"""Seeded programs of everyday PyTorch habits, to run on a plain model and on one with tables."""

import copy
import io
import itertools
import random
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import swa_utils
from torch.testing import assert_close

import sparsewire as sw

ROWS, DIM = 12, 5
# A large `eps` keeps a gradient that cancels to nearly zero from deciding a step's sign.
RULES = {
    "sgd": (sw.SGD, torch.optim.SGD, {"lr": 0.1}),
    "momentum": (sw.SGD, torch.optim.SGD, {"lr": 0.05, "momentum": 0.8}),
    "adagrad": (sw.Adagrad, torch.optim.Adagrad, {"lr": 0.1, "eps": 0.01}),
    "adam": (sw.Adam, torch.optim.Adam, {"lr": 0.03, "eps": 0.01}),
    "adamw": (sw.AdamW, torch.optim.AdamW, {"lr": 0.03, "eps": 0.01, "weight_decay": 0.1}),
    "rmsprop": (
        sw.RMSprop,
        torch.optim.RMSprop,
        {"lr": 0.01, "eps": 0.01, "momentum": 0.5, "centered": True},
    ),
    "adadelta": (sw.Adadelta, torch.optim.Adadelta, {"lr": 0.5, "eps": 0.01}),
}
MODULES = {
    "embedding": (nn.Embedding, {}),
    "padding": (nn.Embedding, {"padding_idx": 3}),
    "by frequency": (nn.Embedding, {"scale_grad_by_freq": True, "padding_idx": 3}),
    "max_norm": (nn.Embedding, {"max_norm": 1.5, "norm_type": 3}),
    "sum": (nn.EmbeddingBag, {"mode": "sum", "padding_idx": 3}),
    "mean": (nn.EmbeddingBag, {"mode": "mean"}),
    "max": (nn.EmbeddingBag, {"mode": "max", "padding_idx": 3}),
    "bag by frequency": (nn.EmbeddingBag, {"scale_grad_by_freq": True}),
    "bag max_norm": (nn.EmbeddingBag, {"max_norm": 1.5}),
    "collection": (nn.EmbeddingBag, {"mode": "sum"}),
    "tied": (nn.Embedding, {}),
}
_names = map("habit {}".format, itertools.count())


@dataclass
class Case:
    module: str
    is_sparse: bool
    seed: int

    @property
    def rule(self):
        return list(RULES)[self.seed % len(RULES)]


class Model(nn.Module):
    """`second` is used only in some steps."""

    def __init__(self, case):
        super().__init__()
        kind, options = MODULES[case.module]
        self.first, self.second = kind(ROWS, DIM, **options), nn.Embedding(ROWS, DIM)
        if case.module == "tied":
            self.second.weight = self.first.weight
        self.collection = None
        self.head = nn.Linear(DIM, 1)

    def port(self, case, client):
        rule, _, settings = RULES[case.rule]
        options = {
            "optimizer": rule(**settings),
            "mode": "async" if client.rank is None else "sync",
        }

        def table():
            if case.is_sparse:
                return client.sparse_table(next(_names), DIM, **options)
            return client.bounded_table(next(_names), ROWS, DIM, **options)

        ours = getattr(sw.torch, type(self.first).__name__)
        self.first = ours.from_torch(self.first, table())
        second = self.first.table if case.module == "tied" else table()
        self.second = sw.torch.Embedding.from_torch(self.second, second)
        if case.module == "collection":
            self.collection = sw.torch.EmbeddingCollection({"a": self.first, "b": self.second})

    def forward(self, keys, with_second=True):
        if self.collection is None:
            rows = {"a": self.first(keys)} | ({"b": self.second(keys[:, 0])} if with_second else {})
        else:
            rows = self.collection({"a": keys, "b": keys[:, 0]})
        hidden = rows["a"].mean(1) if rows["a"].dim() == 3 else rows["a"]
        return self.head((hidden * rows["b"] if with_second else hidden).tanh())


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(value, list))


class Program:
    """Each method whose name is in `HABITS` does something, and may note what it sees."""

    def __init__(self, case, client=None):
        self.case, self.client, self.seen = case, client, []
        self.rank = dist.get_rank() if dist.is_initialized() else None
        self.choices = random.Random(case.seed)
        self.data = torch.Generator().manual_seed(case.seed * 8 + (self.rank or 0))
        self.build()
        self.state, self.copy, self.average = None, None, None

    def build(self):
        torch.manual_seed(self.choices.randrange(1000))
        self.model = model = Model(self.case)
        _, kind, settings = RULES[self.case.rule]
        if self.client is None:
            tables = list(dict.fromkeys([model.first.weight, model.second.weight]))
            groups = [{"params": model.head.parameters()}, {"params": tables}]
            self.optimizer = kind(groups, **settings)
        else:
            model.port(self.case, self.client)
            self.optimizer = sw.torch.Optimizer(model, kind(model.parameters(), **settings))
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.7)
        self.parallel = model
        if self.rank is not None:
            self.parallel = DistributedDataParallel(model, find_unused_parameters=True)

    def be_late(self):
        if self.choices.randrange(2) == self.rank:
            time.sleep(0.02)

    def backward(self):
        keys = torch.randint(ROWS, (6, 3), generator=self.data)
        # Ranks decide apart whether they use the second table.
        with_second = torch.rand((), generator=self.data) < 0.6
        loss = (self.parallel(keys, bool(with_second)) - keys[:, :1] % 2).square().mean()
        loss.backward()
        self.seen.append(loss.detach())
        return loss

    def step(self, before=lambda: None):
        self.optimizer.zero_grad()
        self.backward()
        before()
        self.optimizer.step()

    def accumulate(self):
        self.step(lambda: [self.backward() for _ in range(3)])

    def forget_to_zero(self):
        self.step()
        self.backward()
        self.optimizer.step()

    def zero_on_the_model(self):
        self.step(lambda: (self.model.zero_grad(), self.backward()))

    def zero_in_place(self):
        if self.rank is None:
            self.step()
            self.choices.choice([self.model, self.optimizer]).zero_grad(set_to_none=False)
            self.optimizer.step()

    def step_without_gradients(self):
        self.optimizer.zero_grad()
        self.optimizer.step()

    def closure(self):
        self.optimizer.zero_grad()
        self.seen.append(self.optimizer.step(self.backward).detach())

    def freeze(self):
        if self.rank is None:
            self.model.requires_grad_(False)
            self.model.head.requires_grad_(True)
            self.step()
            self.model.requires_grad_(True)

    def clip_norm(self):
        order = self.choices.choice([1, 2, 3.5, float("inf")])
        foreach = self.choices.choice([None, True, False])
        clip = nn.utils.clip_grad_norm_
        self.step(
            lambda: self.seen.append(clip(self.model.parameters(), 0.1, order, True, foreach))
        )

    def clip_by_the_optimizer(self):
        def clip():
            if self.client is None:
                return nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
            return self.optimizer.clip_grad_norm_(0.1)

        self.step(lambda: self.seen.append(clip()))

    def clip_by_hand(self):
        def clip():
            grads = [it.grad for it in self.model.parameters() if it.grad is not None]
            total = sum(grad.data.norm() ** 2 for grad in grads).sqrt()
            for grad in grads:
                grad.mul_((0.1 / total).clamp(max=1))
            self.seen.append(total)

        self.step(clip)

    def clip_values(self):
        self.step(lambda: nn.utils.clip_grad_value_(self.model.parameters(), 0.01))

    def log_gradients(self):
        def log():
            if not self.rank:
                grads = [it.grad for it in self.model.parameters() if it.grad is not None]
                values = [nn.utils.get_total_norm(grads).item(), grads[0].abs().sum().item()]
                # With several workers, each sees its own share.
                self.seen += values if self.rank is None else []

        self.step(log)

    def scale_the_loss(self):
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        keys = torch.randint(ROWS, (6, 3), generator=self.data)
        overflows = self.choices.randrange(3) == (self.rank or 0)
        self.optimizer.zero_grad()
        scaler.scale(self.parallel(keys).square().mean() * (1e38 if overflows else 1)).backward()
        if self.choices.randrange(2):
            scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        scaler.step(self.optimizer)
        scaler.update()
        self.seen.append(scaler.get_scale())

    def schedule_the_rate(self):
        self.step()
        self.schedule.step()

    def change_settings(self):
        rate, decay = self.choices.uniform(0.01, 0.05), self.choices.choice([0, 0.1])
        for group in self.optimizer.param_groups:
            group.update(lr=rate, weight_decay=decay)
            if "betas" in group:
                group["betas"] = (0.5 + rate, 0.99)

    def save(self):
        self.state = through_a_file([self.model.state_dict(), self.optimizer.state_dict()])

    def restore_the_model(self):
        if self.state is not None:
            self.be_late()
            self.model.load_state_dict(self.state[0])

    def rewind(self):
        if self.state is not None:
            self.be_late()
            self.optimizer.load_state_dict(copy.deepcopy(self.state[1]))
            self.model.load_state_dict(self.state[0])

    def resume(self):
        self.save()
        self.build()
        self.rewind()

    def keep_a_copy(self):
        self.copy = self.choices.choice([copy.deepcopy, through_a_file])(self.model)

    def restore_the_copy(self):
        if self.copy is not None:
            self.model.load_state_dict(self.copy.state_dict())

    def go_on_with_a_copy(self):
        if self.rank is None:
            self.model, self.optimizer = copy.deepcopy((self.model, self.optimizer))
            self.parallel = self.model
            self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.7)

    def update_an_average(self):
        if self.average is None:
            ema = self.choices.choice([None, swa_utils.get_ema_multi_avg_fn(0.7)])
            self.average = swa_utils.AveragedModel(self.model, multi_avg_fn=ema)
        self.average.update_parameters(self.model)

    def edit_rows(self):
        self.be_late()
        with torch.no_grad():
            self.model.first.weight[[1, 4]] *= 0.5
            self.model.first.weight.data[3].fill_(0.25)

    def initialize(self):
        if not self.case.is_sparse:
            self.be_late()
            torch.manual_seed(self.choices.randrange(1000))
            init = self.choices.choice([nn.init.xavier_uniform_, nn.init.trunc_normal_])
            init(self.model.first.weight)

    def evaluate(self):
        keys = torch.arange(ROWS).reshape(-1, 3)
        with torch.no_grad():
            models = [it for it in (self.model, self.copy, self.average) if it is not None]
            self.seen += [model(keys) for model in models]
            self.seen += [self.model.first.weight.clone(), self.model.second.weight.clone()]


HABITS = [
    name
    for name, value in vars(Program).items()
    if callable(value) and name not in ("__init__", "build", "be_late", "backward")
]


def compare(case, client, length):
    """Runs one program on both models, and fails at the first habit after which they differ."""
    script = [*random.Random(repr(case)).choices(HABITS, k=length), "step", "evaluate"]
    theirs, ours = Program(case), Program(case, client)
    for place, habit in enumerate(script):
        for program in (theirs, ours):
            program.seen.clear()
            getattr(program, habit)()
        context = f"{case} with {case.rule}, after {script[: place + 1]}"
        seen = [torch.as_tensor(it) * 1 for it in ours.seen]
        expected = [torch.as_tensor(it) for it in theirs.seen]
        assert_close(seen, expected, atol=1e-5, rtol=1e-5, msg=lambda it, c=context: f"{c}: {it}")
