"""What the Python workers share: keys, sizes, the timing loop, and answering `benches/run`."""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

ROWS = int(os.environ["BENCH_ROWS"])
CPUS = [int(cpu) for cpu in os.environ["BENCH_CPUS"].split(",")]
DIM = 32
LR = 0.01
DLRM_TABLES = 26
DLRM_ROWS = ROWS // DLRM_TABLES
# One sample of a DLRM is the mean of this many steps in a row.
DLRM_STEPS = 8
ZIPF_EXPONENT = 0.99
# Slow cases overrun their time to get this many samples.
MIN_SAMPLES = 5

# What makes a call's input off the clock, and the call.
Timed = tuple[Callable[[], Any], Callable[[Any], object]]

_random = np.random.default_rng()


def uniform_keys(count: int) -> np.ndarray:
    return _random.integers(ROWS, size=count)


def dlrm_keys(batch: int) -> np.ndarray:
    """One Zipf key a table for each sample, by the same formula as `sparsewire bench --zipf`."""
    power = 1 - ZIPF_EXPONENT
    area = _random.uniform(0.5**power, (DLRM_ROWS + 0.5) ** power, (DLRM_TABLES, batch))
    return np.rint(area ** (1 / power)).astype(np.int64) * 2_654_435_761 % DLRM_ROWS


def dense_values(mebibytes: int) -> int:
    """A quick run's tensor shrinks with its table."""
    return (mebibytes << 18) * ROWS // (4 << 20)


def _sample(timed: Timed, seconds: float, least: int) -> list[int]:
    prepare, call = timed
    clock, samples = time.perf_counter_ns, []
    deadline = clock() + seconds * 1e9
    while len(samples) < least or clock() < deadline:
        argument = prepare()
        start = clock()
        call(argument)
        samples.append(clock() - start)
    return sorted(samples)


def _use_cores(count: int) -> None:
    """One core is for the calling thread alone: a library's own threads may use the other."""
    os.sched_setaffinity(0, CPUS[:count])
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)


def serve(version: str, *cases: Callable[[int], Timed]) -> None:
    """Answers each line "CASE SIZE SECONDS CORES" with JSON."""
    by_name = {case.__name__: case for case in cases}
    for line in sys.stdin:
        name, size, seconds, cores = line.split()
        # Threads inherit their cores, so those that a first call starts must be started unpinned.
        _use_cores(len(CPUS))
        timed = by_name[name](int(size))
        _sample(timed, 0, 1)
        _use_cores(int(cores))
        _sample(timed, float(seconds) / 10, 2)
        samples = _sample(timed, float(seconds), MIN_SAMPLES)
        if name.startswith("dlrm"):
            samples = [sample // DLRM_STEPS for sample in samples]
        ranks = {"p50_ns": 0.5, "p99_ns": 0.99, "p999_ns": 0.999, "max_ns": 1}
        times = {field: samples[math.ceil(len(samples) * at) - 1] for field, at in ranks.items()}
        about = {"iters": len(samples), "cores": int(cores), "version": version}
        print(json.dumps(times | about), flush=True)
