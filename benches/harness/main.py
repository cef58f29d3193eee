"""The command line, and the order of things: install, isolate, measure, report."""

import argparse
import dataclasses
import fcntl
import json
import os
import platform
import re
import shlex
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

from . import plan, report
from .processes import Skip, output_of
from .rig import Rig, Settings
from .tools import BENCHES, ROOT, Installer

# Carries the tools into the copy of this program that runs in the network namespace.
HANDOVER = "SPARSEWIRE_BENCH_TOOLS"
UNSHARE = ["unshare", "--map-root-user", "--net"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="benches/run", description="Runs Sparsewire, its peers and the floors in turn."
    )

    def path(flag: str, text: str, default: Path | None = None) -> None:
        variable = "SPARSEWIRE_BENCH_" + flag.upper().replace("-", "_")
        parser.add_argument(
            f"--{flag}",
            # A virtual environment's python is a link that must not be followed.
            type=lambda text: Path(text).absolute(),
            default=os.environ.get(variable) or default,
            metavar="PATH",
            help=f"{text}; or set {variable}",
        )

    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="WORD", help="groups, or parts of names in --list")
    add("--list", action="store_true", help="print the groups, cases and targets, and run nothing")
    add("--rounds", type=int, metavar="N", help="how often to run each case (5)")
    add("--seconds", type=float, metavar="S", help="how long to measure a case in a round (0.4)")
    add("--cpus", type=int, nargs=2, metavar="N", help="the client's core and the server's")
    add("--quick", action="store_true", help="only check that it works: tiny, on a debug build")
    add("--prepare", action="store_true", help="install and build, and run nothing")
    path("out", "the folder for the table, the JSON and the plots", ROOT / "target/benches/results")
    path("cache", "the folder for the peers", ROOT / "target/benches")
    path("disk", "a folder on the disk for spilled rows and checkpoints; by default the cache")
    path("data", "the folder with the real samples, for the AUCs")
    path("sparsewire", "the command, already built")
    path("ctr", "the example of that name, already built")
    path("package", "the folder that holds the Python package, already built")
    path("python", "a Python with torch, fbgemm-gpu-cpu and matplotlib")
    path("mxnet-python", "a Python with mxnet")
    options = parser.parse_args()

    allowed = sorted(os.sched_getaffinity(0))
    options.cpus = options.cpus or allowed[:2]
    if len(set(options.cpus) & set(allowed)) != 2:
        parser.error(f"this needs two different cores out of {allowed}")
    if options.rounds is None:
        options.rounds = 1 if options.quick else 5
    if options.seconds is None:
        options.seconds = 0.01 if options.quick else 0.4
    if options.rounds < 1 or not options.seconds > 0:
        parser.error("--rounds and --seconds must be above 0")
    for word in options.only:
        if not plan.select([word]):
            parser.error(f"nothing matches {word!r}: see --list")
    return options


def isolate(paths: dict[str, str], missing: dict[str, str]) -> None:
    """Starts over in a network with nothing but loopback, if the system allows that."""
    try:
        subprocess.run([*UNSHARE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return
    env = os.environ | {HANDOVER: json.dumps([paths, missing])}
    os.execvpe(UNSHARE[0], [*UNSHARE, sys.executable, *sys.argv], env)


def raise_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, Linux {platform.release()}"


def measure(group: plan.Group, settings: Settings, results: report.Results) -> None:
    with Rig(settings) as rig:
        for number in range(results["rounds"]):
            # Every other round goes backwards, so that no side always follows the other.
            for case in group.cases[:: -1 if number % 2 else 1]:
                if case.name in results["skipped"] or case.name in results["failed"]:
                    continue
                if case.most_rounds is not None and number >= case.most_rounds:
                    continue
                start = time.monotonic()
                try:
                    figures = case.run(rig)
                    results["cases"].setdefault(case.name, []).append(figures | {"round": number})
                    shown = next(
                        (f for f in ("p50_ns", "ops_per_s", "max_ns") if f in figures), None
                    )
                    outcome = report.quantity(figures[shown], shown) if shown else "done"
                except Skip as reason:
                    outcome = results["skipped"][case.name] = str(reason)
                except Exception as error:
                    # One broken peer should not cost the rest of the run.
                    outcome = results["failed"][case.name] = f"{type(error).__name__}: {error}"
                took = time.monotonic() - start
                print(f"{number + 1} {case.name:40} {took:5.1f} s  {outcome}", file=sys.stderr)


def main() -> int:
    options = parse()
    groups = plan.select(options.only)
    if options.list:
        for group in groups:
            names = [case.name for case in group.cases] + [target.label for target in group.targets]
            print(group.name, *names, sep="\n    ")
        return 0

    isolated = HANDOVER in os.environ
    if isolated:
        paths, missing = json.loads(os.environ[HANDOVER])
        raise_loopback()
    else:
        needed = {tool for group in groups for case in group.cases for tool in case.tools}
        paths, missing = Installer(options).find(needed | {"python"})
        if options.prepare:
            for tool, reason in missing.items():
                print(f"{tool}: {reason}", file=sys.stderr)
            return 1 if set(missing) - {"data"} else 0
        isolate(paths, missing)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in [name for name in os.environ if name.startswith(("SPARSEWIRE_", "DMLC_"))]:
        del os.environ[name]

    rows, growth_rows = (1 << 15, 100_000) if options.quick else (4 << 20, 40_000_000)
    settings = Settings(
        rows, growth_rows, options.seconds, options.quick, options.cpus, isolated, paths, missing
    )
    results = {
        "command": shlex.join(["benches/run", *sys.argv[1:]]),
        "machine": describe_machine(),
        "rounds": options.rounds,
        "settings": dataclasses.asdict(settings),
        "cases": {},
        "skipped": {},
        "failed": {},
    }
    options.out.mkdir(parents=True, exist_ok=True)

    def save() -> None:
        (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        (options.out / "results.md").write_text(report.markdown(results, groups))

    try:
        for group in groups:
            measure(group, settings, results)
            save()
    except KeyboardInterrupt:
        results["failed"]["the rest"] = "interrupted"
    save()
    try:
        python = Rig(settings).path("python")
        output_of([python, BENCHES / "plot.py", options.out / "results.json"], options.cpus)
    except (Skip, RuntimeError) as error:
        results["skipped" if isinstance(error, Skip) else "failed"]["plots"] = str(error)
        print(error, file=sys.stderr)
        save()
    print(report.markdown(results, groups))
    print(f"The table, the JSON and the plots are in {options.out}", file=sys.stderr)
    return 1 if results["failed"] else 0
