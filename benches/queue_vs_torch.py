"""Compares `sparsewire.Queue` with `torch.multiprocessing.Queue`, between two Python processes.

    scripts/test-python --build --release
    PYTHONPATH=python python benches/queue_vs_torch.py

A child pushes PyTorch tensors and this process pops them, as a loader and a trainer would. Both
queues get the same code: each item is a dict with a newly written tensor, and the consumer reads a
value from each of its pages. Each round measures the peer and then Sparsewire.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.synchronize import Event
from typing import Any

import torch
import torch.multiprocessing as multiprocessing

import sparsewire as sw

FLOATS_A_PAGE = 1024
PATIENCE_S = 120
# An item's size, the items in a measurement, and the ratio to aim for.
CASES = {"4 KiB": (4 << 10, 10_000, 5.0), "4 MiB": (4 << 20, 400, 1.0)}

context = multiprocessing.get_context("fork")


def produce(push: Callable[[Any], None], size_bytes: int, count: int, done: Event) -> None:
    for number in range(count):
        push({"x": torch.full((size_bytes // 4,), float(number))})
    # The peer's consumer fetches each tensor's descriptor from a producer that is still alive.
    done.wait(PATIENCE_S)


def items_per_s(
    push: Callable[[Any], None], pop: Callable[[], Any], size_bytes: int, count: int
) -> float:
    warm_up = max(count // 10, 1)
    done = context.Event()
    arguments = push, size_bytes, warm_up + count, done
    producer = context.Process(target=produce, args=arguments, daemon=True)
    producer.start()
    start = 0.0
    for number in range(warm_up + count):
        if number == warm_up:
            start = time.perf_counter()
        pages = pop()["x"].numpy()[::FLOATS_A_PAGE].tolist()
        if pages.count(number) != size_bytes // 4 // FLOATS_A_PAGE:
            raise SystemExit(f"item {number} arrived damaged or out of order")
    elapsed_s = time.perf_counter() - start
    done.set()
    producer.join(PATIENCE_S)
    return count / elapsed_s


def measure_torch(args: argparse.Namespace, size_bytes: int, count: int) -> float:
    queue = context.Queue(args.capacity)
    return items_per_s(queue.put, lambda: queue.get(timeout=PATIENCE_S), size_bytes, count)


def measure_sparsewire(args: argparse.Namespace, size_bytes: int, count: int) -> float:
    with sw.Queue(args.capacity, "127.0.0.1:0", as_torch=True, transport=args.transport) as queue:
        return items_per_s(queue.push, lambda: queue.pop(PATIENCE_S), size_bytes, count)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--capacity", type=int, default=8, help="of both queues")
    parser.add_argument("--cores", type=int, default=2, help="how many the two processes share")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the counts of items")
    parser.add_argument("--transport", default="shm")
    parser.add_argument("--json", action="store_true", help="print one object for each size")
    args = parser.parse_args()
    if min(args.rounds, args.capacity, args.cores, args.scale) <= 0:
        parser.error("--rounds, --capacity, --cores and --scale must be positive")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    torch.set_num_threads(1)

    for name, (size_bytes, count, target) in CASES.items():
        case = args, size_bytes, max(round(count * args.scale), 1)
        rounds = [(measure_torch(*case), measure_sparsewire(*case)) for _ in range(args.rounds)]
        ratios = [ours / peer for peer, ours in rounds]
        peer, ours = (statistics.median(rates) for rates in zip(*rounds, strict=True))
        ratio = statistics.median(ratios)
        if args.json:
            rates = {"torch_items_per_s": peer, "sparsewire_items_per_s": ours}
            result = {"size_bytes": size_bytes, "transport": args.transport, **rates}
            print(json.dumps({**result, "ratio": ratio, "ratios": ratios, "target": target}))
            continue
        print(f"{name}, median of {args.rounds} rounds")
        for label, rate in ("torch.multiprocessing", peer), (f"sparsewire {args.transport}", ours):
            print(f"  {label:22}{rate:10,.0f} items/s{rate * size_bytes / 1e6:10,.0f} MB/s")
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  ratio {ratio:.2f} ({spread}); the aim is at least {target:g}")


if __name__ == "__main__":
    main()
