"""Draws the plots beside a results.json that `benches/run` wrote: plot.py PATH/results.json"""

import json
import sys
from pathlib import Path
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

# A series is the start of its cases' names, a label, a colour and a line style.
Series = tuple[str, str, str, str]
SHM, TCP, FLOOR = "#0072b2", "#009e73", "#777777"
PEER, OTHER_PEER = "#d55e00", "#cc79a7"

NATIVE_PULLS = [
    ("redis/mget", "Redis, TCP", PEER, "--"),
    ("sparsewire/tcp-pull", "Sparsewire, TCP", TCP, "-"),
    ("sparsewire/shm-pull", "Sparsewire, shm", SHM, "-"),
    ("floor/hashed", "Floor: hashed read", FLOOR, ":"),
]
PYTHON_PULLS = [
    ("mxnet/pull", "MXNet, TCP", PEER, "--"),
    ("python/tcp-pull", "Sparsewire, TCP", TCP, "-"),
    ("torch/pull", "PyTorch, shared memory", OTHER_PEER, "--"),
    ("python/shm-pull", "Sparsewire, shm", SHM, "-"),
]
PUSHES = [
    ("fbgemm/push", "FBGEMM, Python", OTHER_PEER, "--"),
    ("python/shm-push", "Sparsewire, shm, Python", SHM, "-."),
    ("sparsewire/shm-push", "Sparsewire, shm, native", SHM, "-"),
    ("floor/adagrad", "Floor: plain arrays", FLOOR, ":"),
]
MESSAGES = [
    ("sockperf/spinning", "sockperf, TCP", PEER, "--"),
    ("sparsewire/tcp-ping-spinning", "Sparsewire, TCP", TCP, "-"),
    ("iceoryx2/ping", "iceoryx2", "#e69f00", "--"),
    ("ucx/tag_lat", "UCX, shm", OTHER_PEER, "--"),
    ("sparsewire/shm-ping", "Sparsewire, shm", SHM, "-"),
]
TAIL = {"p50": "p50_ns", "p99": "p99_ns", "p99.9": "p999_ns", "max": "max_ns"}

path = Path(sys.argv[1])
cases = json.loads(path.read_text())["cases"]


def micros(case: str, field: str) -> float:
    return median(run[field] for run in cases[case]) / 1e3


def draw(axes: Axes, series: Series, x: list, y: list[float]) -> None:
    _, label, colour, style = series
    hollow = {} if label.startswith("Sparsewire") else {"markerfacecolor": "white"}
    axes.plot(x, y, style, marker="o", markersize=5, color=colour, label=label, **hollow)


def short(size: int) -> str:
    if size <= 16384:
        return f"{size:,}"
    return f"{size >> 20} Mi" if size >> 20 else f"{size >> 10} Ki"


def by_size(axes: Axes, all_series: list[Series], unit: str) -> None:
    ticks = set()
    for series in all_series:
        sizes = sorted(
            int(name.split("/")[-1]) for name in cases if name.startswith(f"{series[0]}/")
        )
        if sizes:
            draw(axes, series, sizes, [micros(f"{series[0]}/{size}", "p50_ns") for size in sizes])
            ticks.update(sizes)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted(ticks), [short(tick) for tick in sorted(ticks)])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(unit)


def tail(axes: Axes, all_series: list[Series], sizes: tuple[int, ...]) -> None:
    for series in all_series:
        case = next((name for size in sizes if (name := f"{series[0]}/{size}") in cases), None)
        if case and "p99_ns" in cases[case][0]:
            # A percentile needs enough samples to differ from the maximum.
            count = min(run.get("iters", sys.maxsize) for run in cases[case])
            known = [count >= least for least in (1, 100, 1000, 1)]
            times = [micros(case, field) for field in TAIL.values()]
            points = [(x, y) for x, y in enumerate(times) if known[x]]
            draw(axes, series, *map(list, zip(*points, strict=True)))
    axes.set_xticks(range(len(TAIL)), TAIL)


def save(name: str, y_label: str, *panels: tuple) -> None:
    figure = Figure(figsize=(max(4.4 * len(panels), 7), 4.6), dpi=110, layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, plot, *arguments) in zip(row, panels, strict=True):
        plot(axes, *arguments)
        axes.set_title(title)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.lines:
            axes.legend(
                frameon=False, fontsize=9, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.15)
            )
    if not any(axes.lines for axes in row):
        return
    row[0].set(yscale="log", ylabel=y_label)
    row[0].yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    figure.savefig(path.with_name(name))


save(
    "batch-size.png",
    "median latency, µs",
    ("Pull, native", by_size, NATIVE_PULLS, "keys"),
    ("Pull, from Python", by_size, PYTHON_PULLS, "keys"),
    ("Push with Adagrad", by_size, PUSHES, "keys"),
)
save(
    "message-size.png",
    "median whole round trip, µs",
    ("A message and its echo, both ends spinning", by_size, MESSAGES, "bytes"),
)
save(
    "tail.png",
    "latency, µs",
    ("Round trip of 64 bytes (iceoryx2: 8)", tail, MESSAGES, (64, 8)),
    ("Pull of 1,024 keys, native", tail, NATIVE_PULLS, (1024,)),
    ("Pull of 1,024 keys, from Python", tail, PYTHON_PULLS, (1024,)),
)
