"""Click logs with 13 counts and 26 categories a sample: Criteo's files, or made-up ones."""

import csv
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

COUNTS = [f"I{number}" for number in range(1, 14)]
CATEGORIES = [f"C{number}" for number in range(1, 27)]
COLUMNS = ["Label", *COUNTS, *CATEGORIES]
# Criteo's categories have 32 bits, and a table takes any 64-bit key.
MISSING = -1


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
    """Reads Kaggle's form, with commas and a header, or the native one, with tabs and none."""
    labels, counts, keys = [], [], []
    with path.open(newline="", encoding="utf-8-sig") as file:
        first = file.readline()
        rows = csv.reader(itertools.chain([first], file), delimiter="\t" if "\t" in first else ",")
        header = next(rows) if "label" in first.lower() else COLUMNS
        names = [name.strip().lower() for name in header]
        if absent := [name for name in COLUMNS if name.lower() not in names]:
            raise ValueError(f"{path}: the header has no column {absent[0]}")
        places = [names.index(name.lower()) for name in COLUMNS]
        for row in filter(None, rows):
            try:
                if len(row) != len(header):
                    raise ValueError(f"expected {len(header)} fields, found {len(row)}")
                label, *cells = (row[place].strip() for place in places)
                if label not in ("0", "1"):
                    raise ValueError(f"the label must be 0 or 1, not {label!r}")
                labels.append(int(label))
                counts.append([float(cell or math.nan) for cell in cells[: len(COUNTS)]])
                keys.append([int(cell, 16) if cell else MISSING for cell in cells[len(COUNTS) :]])
            except ValueError as error:
                raise ValueError(f"{path}:{rows.line_num}: {error}") from None
    if not labels:
        raise ValueError(f"{path} has no samples")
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
