"""Trains on a stream of clicks, while another process scores from a follower.

    python examples/stream/stream.py

The clicks are generated, and what makes them likely keeps changing. The scorer prints its AUC on
samples that training never sees, the AUC of the hidden model itself, and the follower's lag.
"""

import argparse
import multiprocessing
import sys
import time
from multiprocessing.sharedctypes import Synchronized
from multiprocessing.synchronize import Event
from typing import NamedTuple

import numpy as np

import sparsewire as sw

FIELDS, CATEGORIES = 8, 10_000
# Each hidden effect swings to its opposite and back within so many samples.
DRIFT_SAMPLES = 600_000
BATCH, SCORED_BATCH = 128, 4096
REPORT_EVERY_S = 0.5


class Clicks(NamedTuple):
    """Each sample is a bag of one key for each field."""

    keys: np.ndarray
    offsets: np.ndarray
    labels: np.ndarray
    true_logits: np.ndarray


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))


def draw(random: np.random.Generator, count: int, position: int) -> Clicks:
    """Samples as they are at that position of the stream. Small categories are the common ones."""
    keys = (CATEGORIES ** random.random((count, FIELDS))).astype(np.int64) * FIELDS + range(FIELDS)
    logits = np.sin(keys**2 * 12.9898 + 2 * np.pi * position / DRIFT_SAMPLES).sum(axis=1) - 1
    labels = random.random(count) < sigmoid(logits)
    return Clicks(keys.ravel(), np.arange(count) * FIELDS, labels, logits)


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a click scores above a miss. Ties count half."""
    clicks, misses = scores[labels], np.sort(scores[~labels])
    below = np.searchsorted(misses, clicks, "left") + np.searchsorted(misses, clicks, "right")
    return float(below.mean()) / (2 * len(misses))


def train(table: sw.Table, samples: int, rate: int, trained: "Synchronized[int]") -> None:
    """Logistic regression, on samples that arrive at `rate` a second."""
    random, start = np.random.default_rng(0), time.monotonic()
    for position in range(0, samples, BATCH):
        time.sleep(max(start + position / rate - time.monotonic(), 0))
        keys, offsets, labels, _ = draw(random, min(BATCH, samples - position), position)
        errors = sigmoid(table.lookup(keys, offsets)) - labels[:, None]
        table.push_pooled(keys, offsets, errors)
        trained.value = position + len(labels)


def score(
    source: str, args: argparse.Namespace, trained: "Synchronized[int]", scoring: Event
) -> None:
    """Reports until its follower has all of the training."""
    follower = sw.Server(follow=[source], dtype=args.dtype)
    with follower, sw.connect(follower.address) as client:
        while follower.stats()["follower"]["lag_ms"] is None:
            time.sleep(0.01)
        table, random, ended = client.open_table("effects"), np.random.default_rng(1), np.inf
        print(f"{'samples':>9} {'rows':>7} {'AUC':>6} {'best':>6} {'lag_ms':>7}")
        while True:
            position, now = trained.value, time.monotonic()
            lag_ms = follower.stats()["follower"]["lag_ms"]
            keys, offsets, labels, true_logits = draw(random, SCORED_BATCH, position)
            ours, best = auc(labels, table.lookup(keys, offsets)[:, 0]), auc(labels, true_logits)
            print(f"{position:9} {len(table):7} {ours:6.3f} {best:6.3f} {lag_ms:7}", flush=True)
            scoring.set()
            if position == args.samples:
                ended = min(ended, now)
            if now - lag_ms / 1000 > ended or not multiprocessing.parent_process().is_alive():
                return
            time.sleep(REPORT_EVERY_S)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--samples", type=int, default=400_000, help="the length of the stream")
    parser.add_argument("--rate", type=int, default=20_000, help="samples a second")
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "int8"], help="how the follower stores rows"
    )
    args = parser.parse_args()
    if args.samples < 1 or args.rate < 1:
        parser.error("--samples and --rate must be at least 1")
    return args


def main() -> None:
    args, processes = parse_arguments(), multiprocessing.get_context("spawn")
    trained, scoring = processes.Value("q", 0), processes.Event()
    with sw.Server() as server, sw.connect(server.address) as client:
        # Adagrad's steps would shrink until they no longer kept up with the drift.
        table = client.sparse_table("effects", 1, sw.SGD(lr=0.05))
        scorer = processes.Process(
            target=score, args=(server.address, args, trained, scoring), daemon=True
        )
        scorer.start()
        while scorer.is_alive() and not scoring.wait(0.1):
            pass
        if scoring.is_set():
            train(table, args.samples, args.rate, trained)
        scorer.join()
    if scorer.exitcode != 0:
        sys.exit("stream.py: the scorer has failed")


if __name__ == "__main__":
    main()
