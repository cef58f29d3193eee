"""What copies cost, and the longest call while a cluster changes, as a line of JSON.

    replicas.py SPARSEWIRE ETCD ROWS SECONDS speed COPIES
    replicas.py SPARSEWIRE ETCD ROWS SECONDS changes

With 0 copies, two servers are a plain list. The client and all servers share the cores.
"""

import contextlib
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness.processes import free_port

import sparsewire as sw

DIM, KEYS, FILL_KEYS = 32, 1024, 1 << 15
Process = subprocess.Popen[str]


class Cluster(contextlib.ExitStack):
    def __init__(self, program: str, etcd: str, servers: int, copies: int) -> None:
        super().__init__()
        self.program, self.options = program, ["--threads", "1"]
        self.servers: dict[str, Process] = {}
        if copies:
            url, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
            folder = self.enter_context(tempfile.TemporaryDirectory())
            options = {
                "data-dir": folder,
                "listen-client-urls": url,
                "advertise-client-urls": url,
                "listen-peer-urls": peer,
            }
            self.start(etcd, *(f"--{name}={value}" for name, value in options.items()))
            self.options += ["--etcd", url, "--cluster", "bench", "--servers", str(servers)]
            self.options += ["--replicas", str(copies)]
        for _ in range(servers):
            self.add_server()

    def start(self, *command: str) -> Process:
        process = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.callback(process.kill)
        return process

    def add_server(self) -> None:
        server = self.start(self.program, "serve", "--listen", "127.0.0.1:0", *self.options)
        assert server.stdout is not None
        address = next(line for line in server.stdout if "listening on" in line).split()[-1]
        self.servers[address] = server

    def command(self, *words: str) -> str:
        return subprocess.check_output([self.program, "cluster", *words], text=True)

    def await_health(self) -> None:
        """Until the map has just the running servers, and they have their shares."""
        while True:
            status = json.loads(self.command("status", next(iter(self.servers)), "--json"))
            holders = {it["address"] for it in status["servers"] if it["primary_slots"]}
            if status["healthy"] and holders == set(self.servers):
                return
            time.sleep(0.2)

    def join(self) -> None:
        self.add_server()

    def drain(self) -> None:
        address, server = self.servers.popitem()
        self.command("drain", address)
        server.terminate()

    def kill(self) -> None:
        self.servers.popitem()[1].kill()

    def freeze(self) -> None:
        self.servers.popitem()[1].send_signal(signal.SIGSTOP)


class Load:
    def __init__(self, client: sw.Client, rows: int) -> None:
        self.table = client.sparse_table("t", DIM, sw.Adagrad(lr=0.05))
        self.rows, self.random = rows, np.random.default_rng(0)
        grads = np.ones((FILL_KEYS, DIM), np.float32)
        for first in range(0, rows, FILL_KEYS):
            keys = np.arange(first, min(first + FILL_KEYS, rows))
            self.table.push(keys, grads[: len(keys)])
        self.grads, self.out = grads[:KEYS], np.empty((KEYS, DIM), np.float32)

    def push(self, keys: np.ndarray) -> None:
        self.table.push(keys, self.grads)

    def pull(self, keys: np.ndarray) -> None:
        self.table.pull(keys, out=self.out)

    def time_ns(self, call: Callable[[np.ndarray], None]) -> int:
        keys = self.random.integers(self.rows, size=KEYS)
        start = time.perf_counter_ns()
        call(keys)
        return time.perf_counter_ns() - start

    def times_ns(self, call: Callable[[np.ndarray], None], seconds: float) -> list[int]:
        times, deadline = [self.time_ns(call)], time.monotonic() + seconds
        while time.monotonic() < deadline:
            times.append(self.time_ns(call))
        return times


def speed(load: Load, seconds: float) -> dict[str, float]:
    for first in range(0, load.rows, FILL_KEYS):
        load.table.pull(np.arange(first, min(first + FILL_KEYS, load.rows)))
    pulls, pushes = (load.times_ns(call, seconds) for call in (load.pull, load.push))
    # A backup applies pushes in batches, which a median would hide.
    return {"pull_ns": statistics.median(pulls), "push_ns": statistics.mean(pushes)}


def longest_call_ns(cluster: Cluster, load: Load, change: Callable[[], None]) -> int:
    with ThreadPoolExecutor() as threads:
        changed, longest = threads.submit(lambda: (change(), cluster.await_health())), 0
        while not changed.done():
            longest = max(longest, load.time_ns(load.push), load.time_ns(load.pull))
        changed.result()
    return longest


def changes(cluster: Cluster, load: Load) -> dict[str, float]:
    steps = (cluster.join, cluster.drain, cluster.kill, cluster.join, cluster.freeze)
    figures: dict[str, float] = {}
    for step in steps:
        name = f"{step.__name__}_ns"
        figures[name] = max(figures.get(name, 0), longest_call_ns(cluster, load, step))
    return figures


def main() -> None:
    program, etcd, rows, seconds, case, *copies = sys.argv[1:]
    shape = (2, int(copies[0])) if case == "speed" else (3, 2)
    with Cluster(program, etcd, *shape) as cluster, sw.connect(list(cluster.servers)) as client:
        load = Load(client, int(rows))
        print(
            json.dumps(speed(load, float(seconds)) if case == "speed" else changes(cluster, load))
        )


main()
