"""The cases, in groups that share processes, and the targets that compare them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from .processes import Figures
from .rig import Rig

BATCHES = (1, 64, 1024, 16384)
MESSAGE_SIZES = (8, 64, 512, 4096, 32768, 262144, 1048576)
# Round trips to a clock reading, where that reading would be a good part of one.
BURST = 100
WIDE_ROWS = "Timed rows have 64 values here, under row-wise Adagrad."


@dataclass
class Case:
    name: str
    tools: list[str]
    run: Callable[[Rig], Figures]
    # A long case, or one whose result does not vary, runs only in the first rounds.
    most_rounds: int | None = None


@dataclass
class Target:
    """`ours` and `theirs` are a case's name, then a colon and a field unless that is p50_ns.

    `goal` is "<=" or ">=" for ours over theirs, and "faster" for theirs over ours. "within" bounds
    their difference, and "behind" only how far ours is below. Without `theirs` the bound is on the
    figure itself, and without `bound` the row only informs.
    """

    label: str
    ours: str
    theirs: str | None = None
    goal: str = "<="
    bound: float | None = None

    def cases(self) -> set[str]:
        return {figure.split(":")[0] for figure in (self.ours, self.theirs) if figure}


@dataclass
class Group:
    name: str
    title: str
    note: str = ""
    cases: list[Case] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)

    def case(self, name: str, tools: str, method: Callable[..., Figures], *args: object) -> str:
        self.cases.append(Case(name, tools.split(), lambda rig: method(rig, *args)))
        return name

    def bench(self, name: str, method: Callable[..., Figures], *args: object) -> str:
        return self.case(f"sparsewire/{name}", "sparsewire", method, *args)

    def floor(self, case: str, keys: int, pages: str = "") -> str:
        return self.case(f"floor/{case}/{keys}", "sparsewire floors", Rig.floor, case, keys, pages)

    def python(self, transport: str, case: str, keys: int) -> str:
        name, tools = f"python/{transport}-{case}/{keys}", "sparsewire package python"
        return self.case(name, tools, Rig.python, transport, case, keys)

    def torch(self, peer: str, case: str, keys: int, threads: tuple[int, ...] = (1, 2)) -> str:
        name = f"{peer}/{case}/{keys}"
        return self.case(name, "python", Rig.torch, f"with_{peer}", case, keys, threads)

    def mxnet(self, case: str, keys: int) -> str:
        return self.case(f"mxnet/{case}/{keys}", "mxnet", Rig.mxnet, case, keys)

    def limited(
        self, rounds: int, name: str, tools: str, method: Callable[..., Figures], *args: object
    ) -> str:
        self.case(name, f"sparsewire package python disk {tools}", method, *args)
        self.cases[-1].most_rounds = rounds
        return name

    def script(self, case: str, rounds: int) -> str:
        """A case of the script that has this group's name."""
        return self.limited(rounds, f"python/{case}", "", Rig.script, self.name, case)

    def target(self, *fields: object) -> None:
        self.targets.append(Target(*fields))

    def compare(self, label: str, case: str, ours: str, theirs: str, *goal: object) -> None:
        """A target on two fields of one case."""
        self.target(label, f"{case}:{ours}", f"{case}:{theirs}", *goal)


def counted(keys: int) -> str:
    return "1 key" if keys == 1 else f"{keys:,} keys"


def messages() -> Group:
    group = Group("messages", "Messages")
    ping, what = "ping --transport shm --spin always", "shm, 8-byte round trip"
    floor = group.floor("line", BURST, "small")
    ours = group.bench("shm-ping-burst/8", Rig.pinned, f"{ping} --burst {BURST}")
    iceoryx2 = group.case("iceoryx2/ping-burst/8", "iceoryx2", Rig.iceoryx2, BURST)
    group.target(f"{what} / cache-line floor", ours, floor, "<=", 2)
    group.target(f"{what} / iceoryx2", ours, iceoryx2, "<=", 0.5)
    group.case("iceoryx2/ping/8", "iceoryx2", Rig.iceoryx2, 1)
    for size in MESSAGE_SIZES:
        ours = group.bench(f"shm-ping/{size}", Rig.pinned, f"{ping} --size {size}")
        for test in ("tag_lat", "ucp_am_lat") if size == 8 else ("tag_lat",):
            ucx = group.case(f"ucx/{test}/{size}", "ucx_perftest", Rig.ucx, test, size)
            if size == 8:
                group.target(f"{what} / UCX `{test}`", ours, ucx, "<=", 0.8)

    streams = ((8, "8 bytes", "ops_per_s", 2), (1 << 20, "1 MiB", "bytes_per_s", 1))
    for size, label, rate, bound in streams:
        words = f"stream --transport shm --spin always --size {size}"
        ours = group.bench(f"shm-stream/{size}", Rig.pinned, words)
        ucx = group.case(f"ucx/stream/{size}", "ucx_perftest", Rig.ucx_stream, size)
        group.target(f"shm stream, {label} / UCX", f"{ours}:{rate}", f"{ucx}:{rate}", ">=", bound)

    ping = "ping --transport tcp --size"
    for mode, spin in (("spinning", "always"), ("blocking", "never")):
        ours = group.bench(f"tcp-ping-{mode}/64", Rig.pinned, f"{ping} 64 --spin {spin}")
        theirs = group.case(f"sockperf/{mode}/64", "sockperf", Rig.sockperf, spin == "always")
        group.target(f"TCP, 64-byte round trip, {mode} / sockperf", ours, theirs, "<=", 1.1)
    for size in (size for size in MESSAGE_SIZES if size != 64):
        group.bench(f"tcp-ping-spinning/{size}", Rig.pinned, f"{ping} {size} --spin always")
    return group


def tables() -> Group:
    group = Group("tables", "Tables, from native code")
    for keys in BATCHES:
        pull, what = f"pull --transport shm --keys {keys}", f"shm pull, {counted(keys)}"
        ours = group.bench(f"shm-pull/{keys}", Rig.table, pull)
        floor = group.floor("hashed", keys)
        group.target(f"{what} / hashed floor", ours, floor, "<=", 1.25 if keys > 1 else None)
        if keys == 1:
            continue
        group.target(f"{what}: p99 / p50", f"{ours}:p99_ns", ours, "<=", 2.5)
        if keys == 1024:
            label = f"{what}: a new client's first call / warm"
            group.target(label, f"{ours}:cold_first_ns", ours, "<=", 10)
            group.target(f"{what}: its first 32 calls / warm", f"{ours}:cold_mean_ns", ours)
        array = group.floor("array", keys)
        if keys == 1024:
            group.target(f"{what} / array floor", ours, array, "<=", 1.7)
        ours = group.bench(f"shm-pull-bounded/{keys}", Rig.table, f"{pull} --bounded")
        group.target(f"{what}, bounded / array floor", ours, array, "<=", 1.4)

    # The pusher shares the server's core, so that server has to sleep.
    pull = "pull --transport shm --keys 1024"
    quiet = group.bench("shm-pull-zipf/1024", Rig.table, f"{pull} --zipf", "adaptive")
    busy = group.bench("shm-pull-pushed/1024", Rig.table, f"{pull} --zipf --pushers 1", "adaptive")
    group.target(
        "shm pull, 1,024 Zipf keys, while another client pushes / quiet", busy, quiet, "<=", 2
    )

    ours = group.bench("shm-pull-served/1024", Rig.table, f"{pull} --no-mapped-reads")
    floor = group.floor("mailbox", 1024)
    group.target("shm pull through the server, 1,024 keys / mailbox floor", ours, floor, "<=", 1.1)

    for keys in BATCHES:
        push, what = f"push --transport shm --keys {keys}", f"shm push, {counted(keys)}"
        ours = group.bench(f"shm-push/{keys}", Rig.table, push)
        floor, bound = group.floor("adagrad", keys, "huge"), 2 if keys >= 1024 else None
        group.target(f"{what} / huge-page floor", ours, floor, "<=", bound)
        if keys >= 1024:
            ours = group.bench(f"shm-push-streamed/{keys}", Rig.streamed, f"{push} --depth 4")
            label = f"{what}, four in flight / huge-page floor"
            group.target(label, f"{ours}:each_ns", floor, "<=", 1.6)
    for keys in BATCHES:
        ours = group.bench(f"tcp-pull/{keys}", Rig.table, f"pull --transport tcp --keys {keys}")
        redis = group.case(f"redis/mget/{keys}", "redis-server redis_client", Rig.redis, keys)
        bound = {64: 3, 1024: 8}.get(keys)
        group.target(f"TCP pull, {counted(keys)} / Redis", ours, redis, "faster", bound)
    group.bench("tcp-push/1024", Rig.table, "push --transport tcp --keys 1024")
    for case in ("pull", "push"):
        floor = group.case(
            f"floor/tcp-{case}/1024", "sparsewire floors", Rig.floor_over_tcp, case, 1024
        )
        label = f"TCP {case}, 1,024 keys / its floor and a bare exchange"
        group.target(label, f"sparsewire/tcp-{case}/1024", floor, "<=", 1.3)
    return group


def python() -> Group:
    group = Group("python", "Tables, from Python")
    for keys in BATCHES:
        torch = group.torch("torch", "pull", keys, (1,))
        for case, kind in (("pull", ""), ("pull_bounded", ", bounded")):
            ours = group.python("shm", case, keys)
            label = f"shm pull, {counted(keys)}{kind} / PyTorch in shared memory"
            group.target(label, ours, torch, "faster", 10 if keys == 1 else 2)
            if keys == 1024:
                group.target(f"{label}, as a share of its time", ours, torch, "<=", 2 / 3)
    for keys in BATCHES[1:]:
        ours, fbgemm = group.python("shm", "push", keys), group.torch("fbgemm", "push", keys)
        bound = {1024: 6, 16384: 4}.get(keys)
        group.target(f"shm push, {counted(keys)} / FBGEMM", ours, fbgemm, "faster", bound)
        if keys == 1024:
            label = "shm push, 1,024 keys / FBGEMM, as a share of its time"
            group.target(label, ours, fbgemm, "<=", 1 / 3)
    for keys in BATCHES:
        ours, mxnet = group.python("tcp", "pull", keys), group.mxnet("pull", keys)
        bound = 6 if keys in (64, 1024) else None
        group.target(f"TCP pull, {counted(keys)} / MXNet", ours, mxnet, "faster", bound)
    ours, mxnet = group.python("tcp", "push", 1024), group.mxnet("push", 1024)
    group.target("TCP push, 1,024 keys / MXNet", ours, mxnet, "faster", 5)
    return group


def dense() -> Group:
    group = Group("dense", "A dense tensor, from Python")
    mxnet = group.mxnet("dense", 64)
    for transport, name, bound in (("shm", "shm", 3), ("tcp", "TCP", 1.5)):
        ours = group.python(transport, "dense", 64)
        group.target(f"{name} push-pull of 64 MiB / MXNet", ours, mxnet, "faster", bound)
    return group


def dlrm() -> Group:
    group = Group("dlrm", "A DLRM's embedding step")
    ours, what = group.python("shm", "dlrm", 2048), "26 tables, batch 2,048"
    torch, fbgemm = (group.torch(peer, "dlrm", 2048) for peer in ("torch", "fbgemm"))
    group.target(f"{what} / PyTorch's sparse EmbeddingBag", ours, torch, "faster", 5)
    group.target(f"{what} / FBGEMM", ours, fbgemm, "faster", 3)
    synchronous = group.python("shm", "dlrm_sync", 2048)
    group.target("With synchronous tables / asynchronous", synchronous, ours, "<=", 1.2)
    group.target("Over TCP / FBGEMM", group.python("tcp", "dlrm", 2048), fbgemm, "faster", 1)
    return group


def jobs() -> Group:
    group = Group("jobs", "Jobs of many workers")
    ours, theirs = (
        group.case(f"{side}/dlrm-job", "package python", Rig.dlrm_job, side)
        for side in ("sparsewire", "torchrec")
    )
    what = "The DLRM example on two workers"
    speeds = (f"{case}:samples_per_s" for case in (ours, theirs))
    group.target(f"{what}, samples / TorchRec on gloo", *speeds, ">=", 2)
    group.target(f"{what}, AUC / TorchRec on gloo", f"{ours}:auc", f"{theirs}:auc", ">=", 0.995)
    many, few = (
        group.case(f"python/rounds/{workers}", "sparsewire package python", Rig.rounds, workers)
        for workers in (256, 8)
    )
    label = "A server's time a worker, for a round of 64 tables: 256 workers / 8"
    group.target(label, f"{many}:each_ns", f"{few}:each_ns", "<=", 1.25)
    return group


def replication() -> Group:
    group, tools = (
        Group("replication", "Replication, from Python"),
        "sparsewire package python etcd",
    )
    listed, one, two = (
        group.case(f"python/copies/{copies}", tools, Rig.replicas, "speed", copies)
        for copies in range(3)
    )
    for what, call, bound in (("Push", "push_ns", 2.2), ("Mapped pull", "pull_ns", 1.05)):
        label = f"{what}, 1,024 keys"
        group.target(f"{label}: two copies / one", f"{two}:{call}", f"{one}:{call}", "<=", bound)
        group.target(f"{label}: one copy / a list of servers", f"{one}:{call}", f"{listed}:{call}")
    case = group.case("python/changes", tools, Rig.replicas, "changes")
    for change, when, bound in (
        ("kill", "is killed", 1e9),
        ("freeze", "is frozen", 6e9),
        ("join", "joins", 1e8),
        ("drain", "drains", 1e8),
    ):
        group.target(
            f"The longest call when a server {when}", f"{case}:{change}_ns", None, "<=", bound
        )
    return group


def storage() -> Group:
    note = (
        f"{WIDE_ROWS} At ten times the memory limit, keys are Zipf 0.99 in calls of 1,024, and "
        "both sides' files are dropped from the page cache every 20 ms."
    )
    group, narrow = Group("storage", "Storage, from Python", note), ("bfloat16", "float16")
    compare = group.compare
    case, size = group.script("widths", 3), "bfloat16_bytes_per_row"
    group.target("Memory a row in bfloat16", f"{case}:{size}", None, "<=", 160)
    compare("Memory a row: bfloat16 / float32", case, size, "float32_bytes_per_row")
    for dtype, call in itertools.product(narrow, ("pull", "push")):
        label = f"{call.title()}, 1,024 keys: {dtype} / float32"
        compare(label, case, f"{dtype}_{call}_ns", f"float32_{call}_ns", "<=", 1)
    for what, name, tools, *method in (
        ("the DLRM on Criteo", "dlrm", "data", Rig.dlrm_auc, 16, *narrow),
        ("`ctr` on Criteo", "ctr-criteo", "data ctr", Rig.ctr_auc, "criteo-{}.csv"),
        ("`ctr` on a9a", "ctr-a9a", "data ctr", Rig.ctr_auc, "a9a-{}.libsvm"),
    ):
        case = group.limited(1, f"auc/{name}", tools, *method)
        for dtype in narrow:
            label = f"AUC of {what}: {dtype} - float32"
            compare(label, case, f"{dtype}_auc", "float32_auc", "within", 0.002)

    case, what = group.script("endless", 1), "Endless new keys into `max_rows`"
    compare(f"{what}, memory: late / early", case, "late_bytes", "early_bytes", "<=", 1.05)
    compare(f"{what}, push / a growing table", case, "capped_push_ns", "growing_push_ns", "<=", 1.5)
    case, exact = group.script("evicting_hits", 1), "exact_hit_percent"
    compare("Hits on Zipf keys: `lru` - exact LRU", case, "lru_hit_percent", exact, "behind", 2)
    compare("Hits on Zipf keys: `lfu` - exact LRU", case, "lfu_hit_percent", exact, "behind")
    case = group.script("spilling_hits", 1)
    compare("Hits on Zipf keys: disk tier - exact LRU", case, "hit_percent", exact, "behind", 2)

    ours, what = group.script("on_disk", 1), "Ten times the memory limit"
    theirs = group.limited(1, "rocksdb/on_disk", "rocksdb_table", Rig.rocksdb)
    for call, label in (("pull", "pull"), ("push", "push"), ("step", "pull and then push")):
        figures = (f"{side}:{call}_ns" for side in (ours, theirs))
        group.target(f"{what}, {label} / RocksDB", *figures, "faster", 3)
    compare(f"{what}, peak memory / the limit", ours, "peak_bytes", "limit_bytes", "<=", 1.15)
    group.target(f"{what}, peak memory / RocksDB's", f"{ours}:peak_bytes", f"{theirs}:peak_bytes")
    case = group.script("fits", 3)
    for call in ("pull", "push"):
        label = f"A table that fits, {call}: with `--spill-dir` / without"
        compare(label, case, f"spill_{call}_ns", f"plain_{call}_ns", "<=", 1.05)
    return group


def serving() -> Group:
    note = (
        f"{WIDE_ROWS} For training's speed, its client and server share one core and the follower "
        "has the other. For the lag they have a core each, and the follower shares both."
    )
    group = Group("serving", "Serving, from Python", note)
    compare = group.compare
    case, what = group.script("saves", 3), "Saving after 1% of rows changed"
    compare(f"{what}, bytes / a whole save", case, "changes_bytes", "whole_bytes", "<=", 0.03)
    compare(f"{what}, time / a whole save", case, "changes_ns", "whole_ns", "<=", 0.1)
    case, what = group.script("pauses", 1), "The longest synchronous step during a save"
    group.target(what, f"{case}:max_ns", None, "<=", 50e6)
    compare(f"{what} / with no save", case, "max_ns", "idle_ns")

    case = group.script("following", 1)
    for law, keys in (("uniform", "uniform keys"), ("zipf", "Zipf keys")):
        label = f"From a push to its row on a follower, {keys}: p99"
        group.target(label, f"{case}:{law}_lag_p99_ns", None, "<=", 1e9)
        speeds = (f"{law}_{side}_ops_per_s" for side in ("followed", "alone"))
        compare(f"Training steps, {keys}: with a follower / without", case, *speeds, ">=", 0.9)

    case, size = group.script("int8", 1), "int8_bytes_per_row"
    group.target("A follower's memory a row in int8", f"{case}:{size}", None, "<=", 96)
    compare("Memory a row: int8 / training's float32", case, size, "float32_bytes_per_row")
    for kind in ("sparse", "bounded"):
        label = f"1,024 bags of 16 from a {kind} table in int8 / FBGEMM"
        compare(label, case, f"{kind}_ns", "fbgemm_ns", "faster", 1)
    case = group.limited(1, "auc/dlrm-int8", "data", Rig.dlrm_auc, 64, "int8")
    label = "AUC of the DLRM on Criteo: int8 - float32"
    compare(label, case, "int8_auc", "float32_auc", "within", 0.001)
    return group


def sharing() -> Group:
    group = Group("sharing", "Sharing a machine")
    small = "--keys 64 --rows 64Ki"
    loads = (
        ("one-core-ping", "8-byte round trips on one core", "ping", 1),
        ("one-core-push", "64-key pushes on one core", f"push {small}", 1),
        ("eight-workers", "64-key pushes of 8 workers on 2 cores", f"push {small} --clients 8", 2),
    )
    for name, label, words, cores in loads:
        shm, tcp = (
            group.bench(
                f"{transport}-{name}", Rig.crowded, f"{words} --transport {transport}", cores
            )
            for transport in ("shm", "tcp")
        )
        group.target(f"{label}: shm / TCP", f"{shm}:ops_per_s", f"{tcp}:ops_per_s", ">=", 1)
    for transport, name in (("shm", "shm"), ("tcp", "TCP")):
        words = f"idle --transport {transport} --idle-clients 64"
        idle = group.bench(f"{transport}-idle", Rig.pinned, words, 4)
        group.target(
            f"A server's share of a core with 64 idle {name} clients",
            f"{idle}:peer_cpu_percent",
            None,
            "<=",
            1,
        )
        words = f"pull --transport {transport} {small} --no-mapped-reads"
        alone = group.bench(f"{transport}-alone", Rig.pinned, words)
        among = group.bench(f"{transport}-among-idle", Rig.pinned, f"{words} --idle-clients 256")
        label = f"{name} pull through the server, beside 256 idle clients / alone"
        group.target(label, among, alone, "<=", 1.5)
    return group


def growth() -> Group:
    group = Group("growth", "Growing a table of dimension 8 under Adagrad")
    case = group.bench("grow", Rig.growth)
    group.target("The longest push", f"{case}:max_ns", None, "<=", 20e6)
    worst, first = f"{case}:worst_ns_per_row", f"{case}:first_ns_per_row"
    group.target("Time a row: the worst later tenth / the first", worst, first, "<=", 1.5)
    label = "Memory beyond a row's values and state, averaged over growth"
    group.target(label, f"{case}:extra_bytes_per_row", None, "<=", 24)
    return group


def queue() -> Group:
    group = Group("queue", "Batch queues, from Python")
    case = group.case("python/queues", "package python", Rig.queues)
    for size, label, bound in ((4 << 10, "4 KiB", 5), (4 << 20, "4 MiB", 1)):
        ours, torch = (f"{case}:{side}_{size}_ops_per_s" for side in ("sparsewire", "torch"))
        group.target(f"Tensors of {label} / torch.multiprocessing", ours, torch, ">=", bound)
    return group


def groups() -> list[Group]:
    makers = (messages, tables, python, dense, dlrm, jobs, replication, storage, serving)
    makers += (sharing, growth, queue)
    return [make() for make in makers]


def select(words: list[str]) -> list[Group]:
    """The groups that are named, or else the cases and targets whose names contain a word."""
    names = {group.name for group in groups()}
    parts = [word.lower() for word in words if word not in names]
    chosen = []
    for group in groups():
        if words and group.name not in words:
            wanted = {case.name for case in group.cases if any(p in case.name for p in parts)}
            for target in group.targets:
                if any(
                    part in text.lower()
                    for part in parts
                    for text in (target.label, *target.cases())
                ):
                    wanted |= target.cases()
            group.cases = [case for case in group.cases if case.name in wanted]
            group.targets = [target for target in group.targets if target.cases() <= wanted]
        if group.cases:
            chosen.append(group)
    return chosen
