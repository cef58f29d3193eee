"""What saves and followers cost. `benches/run --only serving` runs it."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from checked import (
    DIM,
    KEYS,
    LR,
    PATIENCE_S,
    PATTERNS,
    ROUNDING,
    Figures,
    Run,
    Server,
    Subject,
    first_rows,
    in_turns,
    main,
    random,
    require,
    supply,
    times_ns,
)

import sparsewire as sw

PROBE_EVERY_S, POLL_EVERY_S = 0.01, 0.002
BAG_KEYS, BAGS = 16, 1024


def files(folder: Path) -> dict[tuple[int, int], int]:
    """Each file's size, once however many names it has."""
    found = (path.stat() for path in folder.rglob("*") if path.is_file())
    return {(it.st_ino, it.st_mtime_ns): it.st_size for it in found}


def saves(run: Run) -> Figures:
    server = Server(run, run.both, "--checkpoint-dir", run.folder)
    subject, figures = Subject(server.table(), run.rows).fill(), {}

    def save(name: str, base: str | None) -> None:
        before, start = files(run.folder), time.perf_counter_ns()
        server.client.save(name, base=base)
        figures[f"{name}_ns"] = time.perf_counter_ns() - start
        new = [size for file, size in files(run.folder).items() if file not in before]
        figures[f"{name}_bytes"] = sum(new)

    save("whole", None)
    changed = random.choice(run.rows, run.rows // 100, replace=False)
    for keys in np.array_split(changed, len(changed) // KEYS + 1):
        subject.push(keys)
    save("changes", "whole")
    server.client.drop_table("t")
    server.client.load("changes")
    loaded = server.client.open_table("t")
    require(len(loaded) == run.rows, "the checkpoint lacks rows")
    subject.check(loaded)
    return figures


def pauses(run: Run) -> Figures:
    """A worker's longest step while another client saves, and with no save."""
    os.sched_setaffinity(0, run.both)
    server = Server(run, run.both, "--checkpoint-dir", run.folder, "--workers", 1)
    worker = run.enter_context(sw.connect(server.address, rank=0))
    table = worker.sparse_table("t", DIM, sw.RowWiseAdagrad(LR), mode="sync")
    subject, batches = Subject(table, run.rows).fill().map_in(), supply("uniform", run.rows)
    figures = {"idle_ns": max(times_ns(subject.step, batches, 3 * run.seconds))}

    with ThreadPoolExecutor() as threads:
        for name, base in (("whole", None), ("changes", "whole")):
            earliest, longest, last = len(subject.pushed) - 1, 0, time.perf_counter_ns()
            saving = threads.submit(server.client.save, name, base=base)
            while not longest or not saving.done():
                subject.step(next(batches))
                now = time.perf_counter_ns()
                longest, last = max(longest, now - last), now
            saving.result()
            figures[f"{name}_ns"] = longest
    figures["max_ns"] = max(figures["whole_ns"], figures["changes_ns"])

    # The checkpoint must be the table as it was after one of the rounds during the save.
    server.client.load("changes")
    rounds = table.stats()[0]["updates"]
    require(earliest <= rounds <= len(subject.pushed), f"the checkpoint is of round {rounds}")
    subject.check(server.client.open_table("t"), rounds)
    return figures


def lags_ns(
    subject: Subject, copy: sw.Table, batches: Iterator[np.ndarray], seconds: float
) -> list[float]:
    """Trains without a pause. Some pushes bring a new key, which is then looked for in the copy."""
    acknowledged: dict[int, float] = {}
    lags, start = [], time.monotonic()
    probe_at = poll_at = start
    while probe_at <= start + seconds or acknowledged:
        keys, now = next(batches), time.monotonic()
        require(now < start + seconds + PATIENCE_S, "a push never reached the follower")
        subject.pull(keys)
        if probe_at <= min(now, start + seconds):
            probe = subject.rows + len(subject.pushed)
            subject.push(np.append(keys[1:], probe))
            acknowledged[probe] = time.monotonic()
            probe_at = acknowledged[probe] + PROBE_EVERY_S
        else:
            subject.push(keys)
        if acknowledged and now >= poll_at:
            arrived, now = copy.pull(list(acknowledged))[:, -1] != 0, time.monotonic()
            for probe in list(itertools.compress(acknowledged, arrived)):
                lags.append(1e9 * (now - acknowledged.pop(probe)))
            poll_at = now + POLL_EVERY_S
    return lags


def pin(server: Server, cpus: list[int]) -> None:
    for thread in Path(f"/proc/{server.pid}/task").iterdir():
        os.sched_setaffinity(int(thread.name), cpus)


def following(run: Run) -> Figures:
    """For speed the follower has a core to itself. For lag the client and server have one each."""
    servers = {name: Server(run, run.first) for name in ("alone", "followed")}
    subjects = {name: Subject(it.table(), run.rows).fill().map_in() for name, it in servers.items()}
    follower = Server(run, run.second, "--follow", servers["followed"].address)
    follower.catch_up()
    copy, figures = follower.client.open_table("t"), {}
    supplies = {law: supply(law, run.rows) for law in ("uniform", "zipf")}

    for law, batches in supplies.items():
        steps, seconds = dict.fromkeys(servers, 0), dict.fromkeys(servers, 0.0)
        for name in ("alone", "followed", "followed", "alone"):
            # By then the follower asks for as much as it will go on to.
            times_ns(subjects[name].step, batches, run.seconds)
            start = time.monotonic()
            steps[name] += len(times_ns(subjects[name].step, batches, 3 * run.seconds))
            seconds[name] += time.monotonic() - start
            follower.catch_up()
        figures |= {f"{law}_{name}_ops_per_s": steps[name] / seconds[name] for name in servers}

    pin(servers["followed"], run.second)
    pin(follower, run.both)
    for law, batches in supplies.items():
        lags = lags_ns(subjects["followed"], copy, batches, 12 * run.seconds)
        figures |= {f"{law}_lag_p{at}_ns": float(np.percentile(lags, at)) for at in (50, 99)}
        figures[f"{law}_probes"] = len(lags)
        follower.catch_up()
    subjects["followed"].check(copy)
    return figures


def fbgemm_lookups(rows: int, offsets: np.ndarray) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    """FBGEMM's 8-bit kernel, through its own module and through PyTorch's operator."""
    import torch
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
        BoundsCheckMode,
        EmbeddingLocation,
    )
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
        IntNBitTableBatchedEmbeddingBagsCodegen,
    )

    torch.set_num_threads(1)
    patterns = torch.from_numpy(first_rows(np.arange(min(rows, len(PATTERNS)))))
    packed = torch.ops.quantized.embedding_bag_byte_prepack(patterns)
    packed = packed[torch.arange(rows) % len(patterns)]
    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("t", rows, DIM, SparseType.INT8, EmbeddingLocation.HOST)],
        device="cpu",
        bounds_check_mode=BoundsCheckMode.NONE,
        output_dtype=SparseType.FP32,
    )
    module.initialize_weights()
    weights, scales = module.split_embedding_weights()[0]
    weights.copy_(packed[:, :DIM])
    scales.copy_(packed[:, DIM:].contiguous().view(torch.float32).half().view(torch.uint8))
    starts = torch.from_numpy(offsets)
    bounds = torch.cat([starts, torch.tensor([BAGS * BAG_KEYS])])
    operator = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
    return {
        "module": lambda keys: module.forward(torch.from_numpy(keys), bounds).numpy(),
        "operator": lambda keys: operator(packed, torch.from_numpy(keys), starts).numpy(),
    }


def int8(run: Run) -> Figures:
    source = Server(run, run.both)
    follower = Server(run, run.second, "--follow", source.address, "--dtype", "int8")
    Subject(source.table(), run.rows).fill()
    follower.catch_up()
    figures = {
        "int8_bytes_per_row": follower.table_bytes() / run.rows,
        "float32_bytes_per_row": source.table_bytes() / run.rows,
    }
    Subject(source.client.bounded_table("b", run.rows, DIM), run.rows).fill()
    follower.catch_up()

    offsets, out = np.arange(BAGS) * BAG_KEYS, np.empty((BAGS, DIM), np.float32)
    sparse, bounded = (follower.client.open_table(name) for name in ("t", "b"))
    for table in (sparse, bounded):
        Subject(table, run.rows).map_in()
    lookups = fbgemm_lookups(run.rows, offsets) | {
        "sparse": lambda keys: sparse.lookup(keys, offsets, out=out),
        "bounded": lambda keys: bounded.lookup(keys, offsets, out=out),
    }

    def timed(lookup: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], int]:
        def call(keys: np.ndarray) -> int:
            start = time.perf_counter_ns()
            pooled = lookup(keys)
            took = time.perf_counter_ns() - start
            error = abs(pooled[-1] - first_rows(keys[-BAG_KEYS:]).sum(axis=0)).max()
            require(0 < error <= BAG_KEYS * ROUNDING["int8"] / 2, f"a bag is off by {error}")
            return took

        return call

    batches = (random.integers(run.rows, size=BAGS * BAG_KEYS) for _ in itertools.count())
    figures |= in_turns({name: timed(it) for name, it in lookups.items()}, batches, run.seconds)
    return figures | {"fbgemm_ns": min(figures["module_ns"], figures["operator_ns"])}


if __name__ == "__main__":
    main(__doc__, saves, pauses, following, int8)
