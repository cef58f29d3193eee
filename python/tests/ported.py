"""A model with every kind of embedding, and a loop that trains it with tables or without."""

import torch
from torch import nn
from torch.testing import assert_close

import sparsewire as sw

ROWS, DIM = 12, 4
SETTINGS = {"lr": 0.05, "eps": 1e-3}
RULE = sw.Adam(**SETTINGS)


class Scaled(nn.Embedding):
    """As language models have it."""

    def __init__(self, factor):
        super().__init__(ROWS, DIM)
        self.register_buffer("factor", torch.tensor(factor))

    def forward(self, keys):
        return super().forward(keys) * self.factor


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.user = nn.Embedding(ROWS, DIM, padding_idx=0)
        self.towers = nn.ModuleDict(
            {
                "goods": nn.EmbeddingBag(ROWS, DIM, mode="sum", padding_idx=3),
                "tied": nn.EmbeddingBag(ROWS, DIM, mode="max"),
                "frozen": nn.Embedding.from_pretrained(torch.randn(ROWS, DIM)),
            }
        )
        self.towers.tied.weight = self.towers.goods.weight
        self.words = Scaled(2.0)
        self.head = nn.Linear(DIM, ROWS)
        self.head.weight = self.words.weight
        self.user.register_forward_hook(halve)

    def forward(self, keys):
        towers, first = self.towers, keys[:, 0]
        pooled = towers.goods(keys) + towers.tied(keys) + towers.frozen(first)
        return self.head(self.user(first) + pooled + self.words(keys[:, 1]))


def halve(_module, _inputs, output):
    return output / 2


def batch(number):
    return torch.randint(ROWS, (8, 3), generator=torch.Generator().manual_seed(number))


def optimizer_for(model):
    dense = torch.optim.Adam(model.parameters(), **SETTINGS)
    has_tables = any(isinstance(it, sw.torch.Embedding) for it in model.modules())
    return sw.torch.Optimizer(model, dense=dense) if has_tables else dense


def train(model, optimizer, steps, share=slice(None), schedule=None):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step)[share]).square().mean().backward()
        optimizer.step()
        if schedule is not None:
            schedule.step()


def assert_same(ours, theirs):
    keys = torch.cartesian_prod(torch.arange(ROWS), torch.arange(ROWS), torch.tensor([1]))
    with torch.no_grad():
        assert_close(ours(keys), theirs(keys), atol=1e-5, rtol=1e-5)
