"""Starting, pausing and questioning the programs under test. None outlives the run."""

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

Figures = dict[str, Any]

TIMEOUT_S = 180
PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


class Skip(Exception):
    """A case cannot run here. The message says why."""


class Process:
    """A program on the given cores, in a process group of its own."""

    def __init__(
        self, command: Sequence[object], cpus: Sequence[int], env: Mapping[str, object] = {}
    ) -> None:
        def prepare() -> None:
            os.sched_setaffinity(0, cpus)
            _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

        self.command = [str(word) for word in command]
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.unread = b""
        self.child = subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            bufsize=0,
            env=os.environ | {name: str(value) for name, value in env.items()},
            start_new_session=True,
            preexec_fn=prepare,
        )

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.signal(signal.SIGKILL)
        self.child.wait()
        for file in (self.child.stdin, self.child.stdout, self.errors):
            file.close()

    def signal(self, number: int) -> None:
        if self.child.returncode is None:
            os.killpg(self.child.pid, number)

    def failure(self, what: str) -> RuntimeError:
        self.errors.seek(0)
        last_words = self.errors.read().decode(errors="replace").strip()[-1500:]
        return RuntimeError(f"`{' '.join(self.command)}` {what}\n{last_words}")

    def lines(self, timeout_s: float = TIMEOUT_S) -> Iterator[str]:
        """Its output, until that ends."""
        deadline = time.monotonic() + timeout_s
        while True:
            while b"\n" not in self.unread:
                left = max(deadline - time.monotonic(), 0)
                if not select.select([self.child.stdout], [], [], left)[0]:
                    self.signal(signal.SIGKILL)
                    raise self.failure(f"did not answer in {timeout_s} s")
                more = self.child.stdout.read(1 << 16)
                if not more and not self.unread:
                    return
                self.unread += more or b"\n"
            line, self.unread = self.unread.split(b"\n", 1)
            yield line.decode(errors="replace")

    def expect(self, start: str) -> str:
        """Its next line that starts so."""
        for line in self.lines():
            if line.startswith(start):
                return line
        raise self.failure("ended early")

    def output(self, timeout_s: float = TIMEOUT_S) -> list[str]:
        """All that it prints, once it has succeeded."""
        lines = list(self.lines(timeout_s))
        if self.child.wait(TIMEOUT_S) != 0:
            raise self.failure(f"failed with status {self.child.returncode}")
        return lines

    def ask(self, *words: object) -> Figures:
        """Sends a line to a long-lived worker, and returns its answer."""
        try:
            self.child.stdin.write(" ".join(map(str, words)).encode() + b"\n")
        except BrokenPipeError:
            raise self.failure("has ended") from None
        return json.loads(self.expect("{"))

    def await_listening(self, port: int) -> None:
        """Waits without connecting, as some servers take only one client."""
        deadline, wanted = time.monotonic() + TIMEOUT_S, f":{port:04X} 00000000:0000 0A "
        while wanted not in Path("/proc/net/tcp").read_text():
            if self.child.poll() is not None or time.monotonic() > deadline:
                raise self.failure("did not start listening")
            time.sleep(0.01)


@contextlib.contextmanager
def awake(*processes: Process) -> Iterator[None]:
    """Long-lived processes are stopped outside their turn, so that none takes another's core."""
    for process in processes:
        process.signal(signal.SIGCONT)
    try:
        yield
    finally:
        for process in processes:
            process.signal(signal.SIGSTOP)


def output_of(
    command: Sequence[object], cpus: Sequence[int], env: Mapping[str, object] = {}
) -> list[str]:
    with Process(command, cpus, env) as process:
        return process.output()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def await_steady_machine(quiet_s: float = 6, pause_s: float = 0.015, most_s: float = 90) -> None:
    """Waits until an empty loop has gone `quiet_s` without a pause, or for `most_s`.

    A virtual machine may hand freed gigabytes back to its host, and stand still while it does.
    """
    start = paused = last = time.monotonic()
    while last - paused < quiet_s and last - start < most_s:
        now = time.monotonic()
        paused, last = now if now - last > pause_s else paused, now
