"""Click logs with 13 counts and 26 categories a sample: Criteo's files, or made-up ones."""

import math
from pathlib import Path
from typing import NamedTuple

import criteo
import numpy as np
import torch
from criteo import CATEGORIES, COUNTS


class Samples(NamedTuple):
    labels: torch.Tensor
    # Each count's logarithm, and then whether each is missing.
    numbers: torch.Tensor
    keys: torch.Tensor

    def take(self, indices: torch.Tensor) -> "Samples":
        return Samples(*(column[indices] for column in self))


def _samples(labels: np.ndarray, counts: np.ndarray, keys: np.ndarray) -> Samples:
    logarithms = np.log1p(np.nan_to_num(counts).clip(0))
    numbers = np.hstack([logarithms, np.isnan(counts)])
    return Samples(torch.tensor(labels).float(), torch.tensor(numbers).float(), torch.tensor(keys))


def read(path: Path) -> Samples:
    """Reads one of Criteo's files. An error gives the file, the line and the cause."""
    labels, counts, keys = zip(*criteo.rows(path), strict=True)
    return _samples(np.array(labels), np.array(counts), np.array(keys))


def generate(count: int, seed: int) -> Samples:
    """Skewed as real logs are. Each category has a hidden effect on the odds of a click."""
    rng = np.random.default_rng(seed)
    sizes = np.geomspace(4, 1e7, len(CATEGORIES))
    keys = (sizes ** rng.random((count, len(sizes)))).astype(np.int64)
    counts = rng.geometric(0.1, (count, len(COUNTS))).astype(float)
    effects = np.sin(keys * 12.9898 + np.arange(len(sizes)) * 78.233)
    log_odds = -2.5 + 0.5 * effects.sum(axis=1) + 0.5 * np.log(counts[:, 0])
    return _samples(rng.random(count) < 1 / (1 + np.exp(-log_odds)), counts, keys)


def auc(labels: torch.Tensor, scores: torch.Tensor) -> float:
    """The chance that a click scores above a miss. Ties count half."""
    clicks, misses = scores[labels == 1], scores[labels == 0].sort().values
    below = torch.searchsorted(misses, clicks) + torch.searchsorted(misses, clicks, right=True)
    return below.double().mean().item() / (2 * len(misses)) if len(misses) else math.nan
