"""A server's processor time for each worker of a synchronous round, as a line of JSON.

    rounds.py SPARSEWIRE WORKERS SECONDS CLIENT_CPU SERVER_CPU

One thread plays all workers. Each pushes to every table, and leaves a pull to wait for the round.
The server does not spin, so all its time is work.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import sparsewire as sw

TABLES, ROWS, DIM, KEYS = 64, 4096, 16, 16
LEAST_ROUNDS = 3
# In so many, a worker goes once round its rings, whose first use costs page faults.
WARM_UP_ROUNDS = 20


def processor_ns(process: int) -> int:
    threads = Path(f"/proc/{process}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)


def measure(address: str, server: int, workers: int, seconds: float) -> dict[str, float]:
    clients = [sw.connect(address, rank=rank, mapped_reads=False) for rank in range(workers)]
    tables = [
        [
            client.sparse_table(f"t{n}", DIM, sw.SGD(lr=1), mode="sync", reduce="sum")
            for n in range(TABLES)
        ]
        for client in clients
    ]
    random, grads = np.random.default_rng(0), np.ones((KEYS, DIM), np.float32)
    for table in tables[0]:
        table.assign(np.arange(ROWS), np.zeros((ROWS, DIM), np.float32))

    warm_up = WARM_UP_ROUNDS if seconds > 0.1 else 1

    def play_round() -> None:
        pulls = []
        for client, own in zip(clients, tables, strict=True):
            requests = list(zip(own, random.integers(ROWS, size=(TABLES, KEYS)), strict=True))
            client.push_many([(table, keys, grads) for table, keys in requests])
            pulls.append(client.pull_many_async(requests))
        for pull in pulls:
            pull.result()

    for _ in range(warm_up):
        play_round()
    rounds, start, deadline = 0, processor_ns(server), time.monotonic() + seconds
    while rounds < LEAST_ROUNDS or time.monotonic() < deadline:
        play_round()
        rounds += 1
    spent = processor_ns(server) - start
    pushed = -tables[0][-1].pull(np.arange(ROWS))[:, 0].sum()
    assert pushed == (rounds + warm_up) * workers * KEYS, "a push was lost"
    for client in clients:
        client.close()
    return {"each_ns": spent / (rounds * workers), "iters": rounds}


def main() -> None:
    program, workers, seconds, client_cpu, server_cpu = sys.argv[1:]
    os.environ["SPARSEWIRE_SPIN"] = "never"
    os.sched_setaffinity(0, [int(server_cpu)])
    command = [program, "serve", "--listen", "127.0.0.1:0", "--threads", "1", "--workers", workers]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            os.sched_setaffinity(0, [int(client_cpu)])
            assert server.stdout is not None
            address = next(line for line in server.stdout if "listening on" in line).split()[-1]
            print(json.dumps(measure(address, server.pid, int(workers), float(seconds))))
        finally:
            server.kill()


main()
