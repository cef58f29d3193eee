"""How each program is run for one figure."""

import contextlib
import csv
import functools
import json
import re
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .processes import Figures, Process, Skip, await_steady_machine, awake, free_port, output_of
from .tools import BENCHES, PEERS

DLRM = BENCHES.parent / "examples" / "dlrm"
# How long a case may take that writes gigabytes.
SLOW_DISK_S = 600


@dataclass
class Settings:
    rows: int
    growth_rows: int
    seconds: float
    quick: bool
    cpus: list[int]
    isolated: bool
    paths: dict[str, str]
    missing: dict[str, str]


def kept(start: Callable[..., Any]) -> Callable[..., Any]:
    """Starts a long-lived process on first use. If that failed, it does not try again."""

    @functools.wraps(start)
    def get(rig: "Rig", *key: object) -> Any:
        if (start, key) not in rig.started:
            try:
                rig.started[start, key] = start(rig, *key)
            except (Skip, RuntimeError) as error:
                rig.started[start, key] = error
        if isinstance(rig.started[start, key], Exception):
            raise rig.started[start, key]
        return rig.started[start, key]

    return get


class Rig(contextlib.ExitStack):
    """The processes of one group of cases. Clients get the first core and servers the second."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.rows, self.seconds, self.both = settings.rows, settings.seconds, settings.cpus
        self.client_cpu, self.server_cpu = settings.cpus
        self.started: dict[object, Any] = {}

    def path(self, tool: str) -> str:
        if tool in self.settings.missing:
            raise Skip(self.settings.missing[tool])
        return self.settings.paths[tool]

    def need_isolation(self, peer: str) -> None:
        if not self.settings.isolated:
            raise Skip(f"{peer} listens on every interface, and `unshare -rn` does not work here")

    def start(
        self, command: Sequence[object], cpus: Sequence[int], env: Mapping[str, object] = {}
    ) -> Process:
        return self.enter_context(Process(command, cpus, env))

    # Sparsewire's own benchmark.

    def bench(self, words: str, cpus: Sequence[int] = ()) -> list[Figures]:
        command = [self.path("sparsewire"), "bench", *words.split(), "--json"]
        return [json.loads(line) for line in output_of(command, cpus or self.both)]

    def pinned(self, words: str, longer: float = 1) -> Figures:
        pins = f"--cpu {self.client_cpu} --peer-cpu {self.server_cpu}"
        return self.bench(f"{words} {pins} --seconds {self.seconds * longer}")[0]

    def crowded(self, words: str, cores: int) -> Figures:
        return self.bench(f"{words} --seconds {self.seconds * 2}", self.both[:cores])[0]

    @kept
    def server(self, spin: str) -> tuple[Process, str]:
        command = [self.path("sparsewire"), "bench", "pull", "--listen", "127.0.0.1:0"]
        server = self.start([*command, "--spin", spin, "--cpu", self.server_cpu], self.both)
        with awake(server):
            return server, server.expect("listening on ").split()[-1]

    def table(self, words: str, spin: str = "always") -> Figures:
        server, address = self.server(spin)
        name = "bounded" if "--bounded" in words else "sparse"
        with awake(server):
            where = f"--connect {address} --table {name} --rows {self.rows}"
            return self.pinned(f"{words} {where} --spin {spin}")

    def streamed(self, words: str) -> Figures:
        figures = self.table(words)
        return figures | {"each_ns": 1e9 / figures["ops_per_s"]}

    def growth(self) -> Figures:
        if not self.settings.quick:
            await_steady_machine()
        pins = f"--cpu {self.client_cpu} --peer-cpu {self.server_cpu}"
        tenths = self.bench(
            f"grow --transport shm --dim 8 --rows {self.settings.growth_rows} {pins}"
        )
        return {
            "max_ns": max(tenth["max_ns"] for tenth in tenths),
            "first_ns_per_row": tenths[0]["ns_per_row"],
            "worst_ns_per_row": max(tenth["ns_per_row"] for tenth in tenths[1:]),
            "bytes_per_row": statistics.mean(tenth["bytes_per_row"] for tenth in tenths),
            "extra_bytes_per_row": statistics.mean(it["bytes_per_row"] for it in tenths) - 64,
            "tenths": tenths,
        }

    # Floors.

    @kept
    def product_pages(self) -> str:
        return "huge" if self.table("pull --transport shm --keys 1")["huge_pages"] else "small"

    @kept
    def floors(self, rows: int, pages: str) -> Process:
        floors = self.start([self.path("floors"), rows, pages, self.server_cpu], [self.client_cpu])
        with awake(floors):
            try:
                floors.expect("ready")
            except RuntimeError as error:
                if "cannot get huge pages" in str(error):
                    raise Skip("this kernel gives no huge pages of shared memory") from None
                raise
        return floors

    def floor(self, case: str, keys: int, pages: str = "") -> Figures:
        pages = pages or self.product_pages()
        floors = self.floors(1 if case == "line" else self.rows, pages)
        with awake(floors):
            return floors.ask(case, keys, self.seconds) | {"pages": pages}

    def floor_over_tcp(self, case: str, keys: int) -> Figures:
        """The work of a pull or a push, and then a bare exchange of its bytes."""
        work = self.floor("hashed", keys) if case == "pull" else self.floor("adagrad", keys, "huge")
        parts = {
            "work_ns": work["p50_ns"],
            "exchange_ns": self.floor(f"tcp-{case}", keys)["p50_ns"],
        }
        return parts | {"p50_ns": sum(parts.values())}

    # Native peers.

    def ucx(self, test: str, size: int) -> Figures:
        self.need_isolation("ucx_perftest")
        port, env = free_port(), {"UCX_TLS": "sm,self"}
        command = [self.path("ucx_perftest"), "-p", port]
        # It takes a count, not a time, so this guesses its speed.
        each_s = (0.1e-6 if test.endswith("bw") else 0.6e-6) + size / 5e9
        iters = 20 if self.settings.quick else max(int(self.seconds / each_s), 200)
        with Process([*command, "-c", self.server_cpu], self.both, env) as server:
            server.await_listening(port)
            load = ["-t", test, "-s", size, "-n", iters, "-w", iters // 10, "-f", "-v"]
            lines = output_of([*command, "127.0.0.1", "-c", self.client_cpu, *load], self.both, env)
        row = next(csv.DictReader(line for line in lines if line.count(",") == 7))
        per_s = float(row["overall_mr"])
        if test.endswith("bw"):
            return {"test": test, "ops_per_s": per_s, "bytes_per_s": per_s * size}
        return {"test": test, "p50_ns": 2e3 * float(row["50.0_percentile_lat"])}

    def ucx_stream(self, size: int) -> Figures:
        runs = [self.ucx(test, size) for test in ("tag_bw", "ucp_am_bw")]
        return max(runs, key=lambda run: run["ops_per_s"])

    def iceoryx2(self, burst: int) -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            command = [self.path("iceoryx2"), folder]
            with Process([*command, "echo"], [self.server_cpu]) as echo:
                echo.expect("ready")
                lines = output_of([*command, self.seconds, burst], [self.client_cpu])
                echo.output()
        return json.loads(lines[-1])

    def sockperf(self, spinning: bool) -> Figures:
        program, port = self.path("sockperf"), free_port()
        common = ["--tcp", "-i", "127.0.0.1", "-p", port, *(["--nonblocked"] if spinning else [])]
        with Process([program, "server", *common], [self.server_cpu]) as server:
            server.await_listening(port)
            load = ["-m", 64, "-t", max(round(self.seconds), 1), "--full-rtt"]
            text = "\n".join(output_of([program, "ping-pong", *common, *load], [self.client_cpu]))
        found = dict(re.findall(r"(?:percentile |<)([\d.]+|MAX)[^=\n]* = +([\d.]+)", text))
        labels = {"p50_ns": "50.000", "p99_ns": "99.000", "p999_ns": "99.900", "max_ns": "MAX"}
        return {field: 1e3 * float(found[label]) for field, label in labels.items()}

    @kept
    def redis_pair(self) -> tuple[Process, Process]:
        program, port = self.path("redis_client"), free_port()
        options = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--appendonly", "no"]
        server = self.start([self.path("redis-server"), *options], [self.server_cpu])
        server.await_listening(port)
        client = self.start([program, self.rows, port], [self.client_cpu])
        with awake(server, client):
            client.expect("ready")
        return server, client

    def redis(self, keys: int) -> Figures:
        server, client = self.redis_pair()
        with awake(server, client):
            return client.ask("mget", keys, self.seconds)

    # From Python. A worker builds a case's table when it is first asked for that case.

    def worker(self, python: str, name: str, env: Mapping[str, object]) -> Process:
        settings = {"BENCH_ROWS": self.rows, "BENCH_CPUS": f"{self.client_cpu},{self.server_cpu}"}
        return self.start([self.path(python), PEERS / f"{name}.py"], self.both, settings | env)

    @kept
    def torch_worker(self, name: str) -> Process:
        return self.worker("python", name, {"THP_MEM_ALLOC_ENABLE": 1})

    def torch(self, name: str, case: str, keys: int, threads: Sequence[int] = (1, 2)) -> Figures:
        worker = self.torch_worker(name)
        with awake(worker):
            runs = [worker.ask(case, keys, self.seconds, count) for count in threads]
        return min(runs, key=lambda run: run["p50_ns"])

    @kept
    def python_client(self, transport: str, spin: str) -> Process:
        env = {
            "PYTHONPATH": self.path("package"),
            "SPARSEWIRE_SERVERS": self.server(spin)[1],
            "SPARSEWIRE_TRANSPORT": transport,
            "SPARSEWIRE_SPIN": spin,
            "THP_MEM_ALLOC_ENABLE": 1,
        }
        return self.worker("python", "with_sparsewire", env)

    def python(self, transport: str, case: str, keys: int) -> Figures:
        spin = "always" if transport == "tcp" else "adaptive"
        client = self.python_client(transport, spin)
        with awake(self.server(spin)[0], client):
            return client.ask(case, keys, self.seconds, 1)

    @kept
    def mxnet_job(self) -> list[Process]:
        self.need_isolation("MXNet")
        env = {
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_NODE_HOST": "127.0.0.1",
            "DMLC_INTERFACE": "lo",
            "DMLC_PS_ROOT_PORT": free_port(),
            "DMLC_NUM_WORKER": 1,
            "DMLC_NUM_SERVER": 1,
            "OMP_NUM_THREADS": 1,
        }
        roles = ("worker", "server", "scheduler")
        return [self.worker("mxnet", "with_mxnet", env | {"DMLC_ROLE": role}) for role in roles]

    def mxnet(self, case: str, keys: int) -> Figures:
        job = self.mxnet_job()
        with awake(*job):
            return job[0].ask(case, keys, self.seconds, 2)

    def rounds(self, workers: int) -> Figures:
        seconds, server = self.seconds * 3, self.path("sparsewire")
        command = [self.path("python"), BENCHES / "rounds.py", server, workers, seconds, *self.both]
        return json.loads(output_of(command, self.both, {"PYTHONPATH": self.path("package")})[-1])

    def replicas(self, *case: object) -> Figures:
        programs = [self.path("sparsewire"), self.path("etcd")]
        command = [self.path("python"), BENCHES / "replicas.py", *programs, self.rows]
        env = {"PYTHONPATH": self.path("package")}
        return json.loads(output_of([*command, self.seconds * 3, *case], self.both, env)[-1])

    def script(self, name: str, *case: object) -> Figures:
        """A case of storage.py, serving.py or accuracy.py."""
        command = [self.path("python"), BENCHES / f"{name}.py", *case]
        command += ["--sparsewire", self.path("sparsewire"), "--cpus", *self.both]
        command += ["--rows", self.rows, "--seconds", self.seconds]
        command += ["--quick"] if self.settings.quick else []
        env = {"PYTHONPATH": self.path("package"), "THP_MEM_ALLOC_ENABLE": 1}
        # A script that is killed cannot remove its gigabytes.
        with (
            tempfile.TemporaryDirectory(dir=self.path("disk")) as folder,
            Process([*command, "--disk", folder], self.both, env) as process,
        ):
            figures = json.loads(process.output(SLOW_DISK_S)[-1])
        if "skipped" in figures:
            raise Skip(figures["skipped"])
        return figures

    def rocksdb(self) -> Figures:
        return self.script("storage", "on_disk", self.path("rocksdb_table"))

    def samples(self, name: str) -> list[Path]:
        """The files to train and to test on. `name` has a gap for those words."""
        files = [Path(self.path("data"), name.format(part)) for part in ("train", "test")]
        for file in files:
            if not file.exists():
                raise Skip(f"{file} does not exist")
        return files

    def ctr_auc(self, name: str) -> Figures:
        return self.script("accuracy", "ctr", self.path("ctr"), *self.samples(name))

    def dlrm_auc(self, dim: int, *dtypes: str) -> Figures:
        return self.script("accuracy", "dlrm", *self.samples("criteo-{}.csv"), dim, *dtypes)

    def dlrm_job(self, side: str) -> Figures:
        """The DLRM example, or its twin on TorchRec, as a job of two workers."""
        self.need_isolation("torchrun")
        script = PEERS / "with_torchrec.py" if side == "torchrec" else DLRM / "train.py"
        launcher = [self.path("python"), "-m", "torch.distributed.run", "--nproc-per-node", 2]
        meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        samples = ["--samples", 1000 if self.settings.quick else 40_000]
        env = {
            "PYTHONPATH": f"{self.path('package')}:{DLRM}",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": 1,
        }
        return json.loads(output_of([*launcher, *meeting, script, *samples], self.both, env)[-1])

    def queues(self) -> Figures:
        command = [self.path("python"), BENCHES / "queue_vs_torch.py", "--json", "--rounds", 1]
        env = {"PYTHONPATH": self.path("package")}
        runs = map(json.loads, output_of([*command, "--scale", self.seconds], self.both, env))
        return {
            f"{side}_{run['size_bytes']}_ops_per_s": run[f"{side}_items_per_s"]
            for run in runs
            for side in ("sparsewire", "torch")
        }
