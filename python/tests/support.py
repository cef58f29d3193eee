"""Child processes for tests."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
# Generous, for loaded machines and emulators. A test that passes does not wait for it.
PATIENCE_S = 240
SPARSEWIRE = [sys.executable, "-m", "sparsewire"]
_PORTS = iter(range(8000 + os.getpid() % 50 * 20, 10_000))


@contextlib.contextmanager
def running(*command: Any, **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """A process with pipes, which does not outlive the block."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def free_port() -> int:
    """A port that nothing has, below the range from which the kernel gives them out."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")


def script(code: str) -> list[str]:
    """The command that runs `code`, with the usual imports."""
    prelude = "import os, sys, time, signal, threading, numpy as np, sparsewire as sw\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(code)]


def run(*command: Any, status: int = 0, **options: Any) -> "subprocess.CompletedProcess[str]":
    """Runs a process to its end, and checks its status."""
    with running(*command, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=PATIENCE_S)
        except subprocess.TimeoutExpired:
            # A launcher gets the chance to end its own children.
            process.terminate()
            process.wait(timeout=30)
            raise
    assert process.returncode == status, stdout + stderr
    return subprocess.CompletedProcess(command, status, stdout, stderr)


@contextlib.contextmanager
def serving(*options: Any) -> Iterator[tuple["subprocess.Popen[str]", str]]:
    """A server in a process of its own, and its address."""
    with running(*SPARSEWIRE, "serve", "--listen", "127.0.0.1:0", *options) as process:
        line = process.stdout.readline()
        assert line.startswith("listening on "), process.stderr.read()
        yield process, line.split()[-1]


def wait_until(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not holds():
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.01)
