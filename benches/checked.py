"""What storage.py, serving.py and accuracy.py share: servers, and tables whose rows can be told."""

import argparse
import contextlib
import itertools
import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from harness.processes import Process, Skip

import sparsewire as sw

Figures = dict[str, float]

DIM, KEYS, FILL_KEYS, LR = 64, 1024, 16384, 0.1
ZIPF_EXPONENT = 0.99
PATIENCE_S = 60
# The largest rounding error of one write to a value below 1.
ROUNDING = {"float32": 2.0**-22, "bfloat16": 2.0**-8, "float16": 2.0**-11, "int8": 2.0**-7}

random = np.random.default_rng(0)
# These are exact in 16 bits.
PATTERNS = (random.integers(-64, 65, (4093, DIM)) / 128).astype(np.float32)
# A row's first value gets no gradient, so any pull can be checked at once.
GRADIENT = np.linspace(0, 0.01, DIM, dtype=np.float32)
GRADIENTS = np.tile(GRADIENT, (KEYS, 1))


class Readable(Protocol):
    def pull(self, keys: np.ndarray, out: np.ndarray, /) -> object: ...


class Writable(Readable, Protocol):
    def assign(self, keys: np.ndarray, rows: np.ndarray, /) -> None: ...
    def push(self, keys: np.ndarray, grads: np.ndarray, /) -> None: ...


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise RuntimeError(complaint)


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        require(time.monotonic() < deadline, f"waited {PATIENCE_S} s for {what}")
        time.sleep(0.01)


def counter(process: int | str, file: str, name: str) -> int:
    """A number from a process's folder in /proc."""
    text = Path(f"/proc/{process}/{file}").read_text()
    found = re.search(rf"^{name}:\s*(\d+)( kB)?", text, re.MULTILINE)
    if found is None:
        raise Skip(f"this kernel has no {name} in /proc/PID/{file}")
    return int(found[1]) * (1024 if found[2] else 1)


def first_rows(keys: np.ndarray) -> np.ndarray:
    return PATTERNS[keys % len(PATTERNS)]


def pieces(keys: np.ndarray) -> Iterator[np.ndarray]:
    return (keys[first : first + FILL_KEYS] for first in range(0, len(keys), FILL_KEYS))


def draw(law: str, rows: int, batches: int) -> np.ndarray:
    """Batches of keys. Zipf's are by the same formula as `sparsewire bench --zipf`."""
    if law == "uniform":
        return random.integers(rows, size=(batches, KEYS))
    power = 1 - ZIPF_EXPONENT
    area = random.uniform(0.5**power, (rows + 0.5) ** power, (batches, KEYS))
    return np.rint(area ** (1 / power)).astype(np.int64) * 2_654_435_761 % rows


def supply(law: str, rows: int) -> Iterator[np.ndarray]:
    """Endless batches, drawn beforehand. They repeat after twice as many keys as there are rows."""
    return itertools.cycle(draw(law, rows, 2 * rows // KEYS))


class Server:
    """`sparsewire serve` with one serving thread, and a client of it."""

    def __init__(self, run: "Run", cpus: Sequence[int], *options: object) -> None:
        command = [run.sparsewire, "serve", "--listen", "127.0.0.1:0", "--threads", 1, *options]
        self.process = run.enter_context(Process(command, cpus))
        self.pid, self.address = self.process.child.pid, self.process.expect("listening on ")[13:]
        self.client = run.enter_context(sw.connect(self.address))
        self.heap_at_start = counter(self.pid, "status", "RssAnon")

    def stats(self) -> dict[str, Any]:
        return self.client.server_stats()[0]

    def table_bytes(self) -> int:
        """With the heap's growth. A follower's resident set would count its source's rows too."""
        grown = counter(self.pid, "status", "RssAnon") - self.heap_at_start
        return self.stats()["allocated_bytes"] + grown

    def table(self, **options: Any) -> sw.Table:
        return self.client.sparse_table("t", DIM, sw.RowWiseAdagrad(LR), **options)

    def catch_up(self) -> None:
        """Waits until this follower has everything that was written before now."""
        start = time.monotonic()

        def has_it() -> bool:
            waited_s, lag_ms = time.monotonic() - start, self.stats()["follower"]["lag_ms"]
            return lag_ms is not None and (lag_ms + 1) / 1000 < waited_s

        wait_until(has_it, "the follower")


class Subject:
    """A table under row-wise Adagrad, with its pushes. One row in `checked` is recomputed."""

    def __init__(
        self, table: Writable, rows: int, dtype: str = "float32", checked: int = 16
    ) -> None:
        self.table, self.rows, self.dtype, self.checked = table, rows, dtype, checked
        self.pushed: list[np.ndarray] = []
        self.out = np.empty((KEYS, DIM), np.float32)

    def fill(self, after_each: Callable[[int], object] = int) -> "Subject":
        for keys in pieces(np.arange(self.rows)):
            self.table.assign(keys, first_rows(keys))
            after_each(int(keys[-1]) + 1)
        return self

    def map_in(self) -> "Subject":
        """Reads every row, so that no page fault is timed."""
        out = np.empty((FILL_KEYS, DIM), np.float32)
        for keys in pieces(np.arange(self.rows)):
            self.table.pull(keys, out[: len(keys)])
        return self

    def pull(self, keys: np.ndarray) -> int:
        """This, `push` and `step` return their time in nanoseconds."""
        start = time.perf_counter_ns()
        self.table.pull(keys, self.out)
        took = time.perf_counter_ns() - start
        is_right = self.out[-1, 0] == PATTERNS[keys[-1] % len(PATTERNS), 0]
        require(is_right, "a pull gave a wrong row")
        return took

    def push(self, keys: np.ndarray) -> int:
        self.pushed.append(keys)
        start = time.perf_counter_ns()
        self.table.push(keys, GRADIENTS[: len(keys)])
        return time.perf_counter_ns() - start

    def step(self, keys: np.ndarray) -> int:
        return self.pull(keys) + self.push(keys)

    def check(self, copy: Readable | None = None, pushes: int | None = None) -> None:
        """Compares the table, or a copy after so many pushes, with the optimizer's formula."""
        keys = np.arange(0, self.rows, self.checked)
        writes, squares, moved = np.zeros((3, len(keys), 1))
        for pushed in self.pushed[:pushes]:
            chosen = pushed[(pushed % self.checked == 0) & (pushed < self.rows)]
            at, counts = np.unique(chosen // self.checked, return_counts=True)
            writes[at] += 1
            squares[at, 0] += counts**2
            moved[at, 0] += counts / np.sqrt(squares[at, 0])
        direction = LR * GRADIENT / np.sqrt(np.mean(GRADIENT**2))
        for at in pieces(np.arange(len(keys))):
            rows = np.empty((len(at), DIM), np.float32)
            (self.table if copy is None else copy).pull(keys[at], rows)
            wanted = first_rows(keys[at]) - moved[at] * direction
            error = (4 * ROUNDING[self.dtype] * np.sqrt(writes[at]) + 1e-4) * abs(wanted).clip(1)
            wrong = keys[at][~(abs(rows - wanted) <= error).all(axis=1)]
            require(len(wrong) == 0, f"the rows of the keys {wrong[:5]} are wrong")


def times_ns(
    call: Callable[[np.ndarray], int], batches: Iterator[np.ndarray], seconds: float
) -> list[int]:
    deadline, times = time.monotonic() + seconds, [call(next(batches))]
    while time.monotonic() < deadline:
        times.append(call(next(batches)))
    return times


def in_turns(
    calls: Mapping[str, Callable[[np.ndarray], int]], batches: Iterator[np.ndarray], seconds: float
) -> Figures:
    """Each call's median time over `seconds`, in ten turns of which every other goes backwards."""
    times: dict[str, list[int]] = {name: [] for name in calls}
    for turn in range(10):
        for name in list(calls)[:: -1 if turn % 2 else 1]:
            times_ns(calls[name], batches, seconds / 100)
            times[name] += times_ns(calls[name], batches, seconds / 10)
    return {f"{name}_ns": statistics.median(times[name]) for name in calls}


class Run(contextlib.ExitStack):
    """One case's settings, and what it has started. The client is on the first core."""

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self.sparsewire: Path = options.sparsewire
        self.quick: bool = options.quick
        self.rows: int = options.rows or (1 << 15 if self.quick else 4 << 20)
        self.seconds: float = options.seconds or (0.01 if self.quick else 0.4)
        self.both: list[int] = options.cpus
        self.first, self.second = self.both[:1], self.both[1:]
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=options.disk)))
        os.sched_setaffinity(0, self.first)


def main(description: str | None, *cases: Callable[..., Figures]) -> None:
    """Runs the case that the command line names, and prints its figures as a line of JSON."""
    by_name = {case.__name__: case for case in cases}
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("case", choices=by_name)
    add("arguments", nargs="*", help="the case's own")
    add("--sparsewire", type=Path, default="sparsewire", help="the command")
    add("--rows", type=int, help="of a table (4 Mi)")
    add("--seconds", type=float, help="the unit of all durations (0.4)")
    add("--cpus", type=int, nargs=2, default=sorted(os.sched_getaffinity(0))[:2])
    add("--disk", type=Path, help="where files go")
    add("--quick", action="store_true", help="tiny")
    options = parser.parse_args()
    try:
        with Run(options) as run:
            print(json.dumps(by_name[options.case](run, *options.arguments)))
    except Skip as reason:
        print(json.dumps({"skipped": str(reason)}))
