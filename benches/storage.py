"""What 16-bit rows, eviction and the disk tier cost. `benches/run --only storage` runs it."""

import contextlib
import ctypes
import os
import statistics
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from checked import (
    DIM,
    KEYS,
    LR,
    Figures,
    Run,
    Server,
    Subject,
    counter,
    draw,
    in_turns,
    main,
    require,
    supply,
    times_ns,
)
from harness.processes import Process, Skip

import sparsewire as sw

# The weights and the accumulator.
ROW_BYTES = 4 * (DIM + 1)
# Most rows that are checked have to be read from disk first.
CHECKED_ON_DISK = 512


def race(run: Run, subjects: dict[str, Subject]) -> Figures:
    """Pulls and pushes of uniform keys."""
    batches, figures = supply("uniform", run.rows), {}
    for call in ("push", "pull"):
        calls = {f"{name}_{call}": getattr(subject, call) for name, subject in subjects.items()}
        figures |= in_turns(calls, batches, run.seconds)
    for subject in subjects.values():
        subject.check()
    return figures


def widths(run: Run) -> Figures:
    subjects, figures = {}, {}

    def fill(dtype: str) -> None:
        server, sizes = Server(run, run.second), {}
        subject = Subject(server.table(dtype=dtype), run.rows, dtype)
        subjects[dtype] = subject.fill(lambda rows: sizes.update({rows: server.table_bytes()}))
        # Memory comes in steps, so this covers a whole doubling.
        later = [size / rows for rows, size in sizes.items() if rows > run.rows / 2]
        figures[f"{dtype}_bytes_per_row"] = statistics.mean(later)
        subject.map_in()

    for dtype in ("float32", "bfloat16", "float16"):
        fill(dtype)
    return figures | race(run, subjects)


def fits(run: Run) -> Figures:
    limit = ["--memory-limit", max(4 * ROW_BYTES * run.rows, 256 << 20)]
    servers = {
        "plain": Server(run, run.second, *limit),
        "spill": Server(run, run.second, *limit, "--spill-dir", run.folder),
    }
    subjects = {name: Subject(it.table(), run.rows).fill().map_in() for name, it in servers.items()}
    figures = race(run, subjects)
    require(servers["spill"].stats()["tables"][0]["disk_writes"] == 0, "the table did not fit")
    return figures


def endless(run: Run) -> Figures:
    """Six times `max_rows` of new keys. The last four count."""
    max_rows, sizes = run.rows // 4, []
    servers = {name: Server(run, run.second) for name in ("growing", "capped")}
    tables = {
        "growing": servers["growing"].table(),
        "capped": servers["capped"].table(max_rows=max_rows),
    }
    subjects = {name: Subject(table, 6 * max_rows) for name, table in tables.items()}
    times: dict[str, list[int]] = {name: [] for name in tables}
    for turn, batches in enumerate(np.arange(6 * max_rows).reshape(24, -1, KEYS)):
        for name in list(tables)[:: -1 if turn % 2 else 1]:
            taken = [subjects[name].push(keys) for keys in batches]
            times[name] += taken if turn >= 8 else []
        sizes.append(servers["capped"].table_bytes())

    growing, capped = tables.values()
    held, evicted = len(capped), capped.stats()[0]["evictions"]
    require(len(growing) == held + evicted == 6 * max_rows, "keys were lost")
    require(0.9 * max_rows <= held <= max_rows, f"{held} rows are left of at most {max_rows}")
    newest = np.arange(6 * max_rows - KEYS, 6 * max_rows)
    rows = capped.pull(newest)
    require(rows[:, 1:].all() and (rows == growing.pull(newest)).all(), "new rows are wrong")
    require(not capped.pull(np.arange(KEYS)).any(), "the oldest rows are still there")
    memory = {"early_bytes": max(sizes[:8]), "late_bytes": max(sizes[8:])}
    return memory | {f"{name}_push_ns": statistics.mean(times[name]) for name in times}


def exact_lru_misses(batches: np.ndarray, capacity: int) -> list[int]:
    """How many of each batch's distinct keys were missing when it came."""
    cache: OrderedDict[int, None] = OrderedDict()
    misses = []
    for batch in batches:
        before = len(cache)
        for key in batch.tolist():
            cache[key] = None
            cache.move_to_end(key)
        misses.append(len(cache) - before)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return misses


def hit_percent(misses: list[int]) -> float:
    """Over the second half of the batches."""
    return 100 * (1 - statistics.mean(misses[len(misses) // 2 :]) / KEYS)


def evicting_hits(run: Run) -> Figures:
    """A table with room for one key in 32."""
    max_rows, client = max(run.rows // 32, 4 * KEYS), Server(run, run.second).client
    batches = draw("zipf", 32 * max_rows, 24 * max_rows // KEYS)
    figures = {"exact_hit_percent": hit_percent(exact_lru_misses(batches, max_rows))}
    grads = np.ones((KEYS, 1), np.float32)
    for evict in ("lru", "lfu"):
        table = client.sparse_table(evict, 1, sw.SGD(lr=1), max_rows=max_rows, evict=evict)
        misses = []
        for keys in batches:
            misses.append(len(np.unique(keys[table.pull(keys)[:, 0] == 0])))
            table.push(keys, grads)
        made = len(table) + table.stats()[0]["evictions"]
        require(len(table) <= max_rows, "the table has more than max_rows")
        require(made == sum(misses), f"{sum(misses)} misses made {made} rows")
        figures[f"{evict}_hit_percent"] = hit_percent(misses)
    return figures


def spilling_hits(run: Run) -> Figures:
    """The exact cache gets the most rows that the server ever had in memory."""
    limit = (16 if run.quick else 32) << 20
    server = Server(run, run.both, "--memory-limit", limit, "--spill-dir", run.folder)
    rows = limit * (2 if run.quick else 8) // ROW_BYTES
    subject, reads, in_memory = Subject(server.table(), rows).fill(), [], []
    batches = draw("zipf", rows, 16 if run.quick else 2048)
    for half in np.split(batches, 2):
        for part in np.split(half, 8):
            for keys in part:
                subject.step(keys)
            stats = server.stats()["tables"][0]
            in_memory.append(stats["rows"] - stats["disk_rows"])
        reads.append(stats["disk_reads"])
    subject.check()
    require(reads[1] > reads[0], "no row came from disk")
    return {
        "hit_percent": 100 * (1 - (reads[1] - reads[0]) / (batches.size / 2)),
        "exact_hit_percent": hit_percent(exact_lru_misses(batches, max(in_memory))),
        "rows_in_memory": max(in_memory),
    }


def need_real_disk(folder: Path) -> None:
    with (folder / "probe").open("w+b", buffering=0) as probe:
        probe.write(os.urandom(1 << 16))
        os.fsync(probe.fileno())
        os.posix_fadvise(probe.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = counter("self", "io", "read_bytes")
        os.pread(probe.fileno(), 1 << 16, 0)
        if counter("self", "io", "read_bytes") < before + (1 << 16):
            raise Skip("files cannot be dropped from memory there: give --disk a local disk")


@contextlib.contextmanager
def uncached(run: Run) -> Iterator[None]:
    """Keeps the run's files out of the page cache."""
    command = [sys.executable, Path(__file__).with_name("uncached.py"), run.folder]
    with Process(command, run.both) as sweeper:
        yield
        if sweeper.child.poll() is not None:
            raise sweeper.failure("ended early")


class RocksDb:
    """`peers/rocksdb_table.c`, with a table's calls."""

    def __init__(self, run: Run, library: str, memory_bytes: int) -> None:
        self.library = ctypes.CDLL(library)
        self.library.table_open(bytes(run.folder / "rocksdb"), ctypes.c_size_t(memory_bytes))
        run.callback(self.library.table_close)

    def assign(self, keys: np.ndarray, rows: np.ndarray) -> None:
        self.library.table_assign(keys.ctypes, len(keys), rows.ctypes)

    def pull(self, keys: np.ndarray, out: np.ndarray) -> None:
        self.library.table_pull(keys.ctypes, len(keys), out.ctypes)

    def push(self, keys: np.ndarray, grads: np.ndarray) -> None:
        self.library.table_push(keys.ctypes, len(keys), grads.ctypes, ctypes.c_float(LR))


def on_disk(run: Run, library: str | None = None) -> Figures:
    """Ten times the memory limit, in Sparsewire, or in RocksDB if its library is given."""
    os.sched_setaffinity(0, run.both)
    need_real_disk(run.folder)
    limit = max(64 * run.rows, 16 << 20)
    rows = (2 if run.quick else 10) * limit // ROW_BYTES
    batches, figures = supply("zipf", rows), {}
    if library is None:
        server = Server(run, run.both, "--memory-limit", limit, "--spill-dir", run.folder)
        pid, others_bytes = server.pid, 0
        subject = Subject(server.table(), rows, checked=CHECKED_ON_DISK)
    else:
        # The peak so far is that of drawing keys.
        Path("/proc/self/clear_refs").write_text("5")
        pid, others_bytes = os.getpid(), counter("self", "status", "VmRSS")
        rocksdb = RocksDb(run, library, limit)
        subject = Subject(rocksdb, rows, checked=CHECKED_ON_DISK)
    start = time.perf_counter_ns()
    subject.fill()
    figures["fill_ns"] = time.perf_counter_ns() - start

    def mean_ns(call: Callable[[np.ndarray], int], units: float) -> float:
        return statistics.mean(times_ns(call, batches, units * run.seconds))

    with uncached(run):
        mean_ns(subject.step, 24)
        if library is None:
            mean_ns(subject.step, 6)
        else:

            def with_readers(count: int) -> float:
                rocksdb.library.table_set_readers(count)
                return mean_ns(subject.step, 2)

            figures["readers"] = min((1, 4, 16), key=with_readers)
            rocksdb.library.table_set_readers(figures["readers"])
        read_before = counter(pid, "io", "read_bytes")
        for call in (subject.step, subject.push, subject.pull):
            figures[f"{call.__name__}_ns"] = mean_ns(call, 10)
        figures["read_bytes"] = counter(pid, "io", "read_bytes") - read_before
        figures["peak_bytes"] = counter(pid, "status", "VmHWM") - others_bytes
        require(figures["read_bytes"] > 0, "nothing was read from the disk")
    subject.check()
    return figures | {"limit_bytes": limit, "rows": rows}


if __name__ == "__main__":
    main(__doc__, widths, fits, endless, evicting_hits, spilling_hits, on_disk)
