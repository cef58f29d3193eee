"""Threads, signals, forks, exits and jobs."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import PATIENCE_S, SPARSEWIRE, free_port, run, running, script, serving

import sparsewire as sw


def test_threads_share_a_client(client: sw.Client) -> None:
    table = client.sparse_table("counts", 1, sw.SGD(lr=1))

    def work(thread: int) -> None:
        for count in range(1, 101):
            table.push([-1, thread], -np.ones((2, 1)))
            assert table.pull(thread) == count

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert table.pull(-1) == 400


def test_a_wait_lets_other_threads_run(workers: list[sw.Client]) -> None:
    # Each barrier ends only if the other thread gets the GIL meanwhile.
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(sw.Client.barrier, workers)) == [None, None]


def test_ctrl_c_ends_every_kind_of_wait() -> None:
    code = """
        import math, socket
        signal.signal(signal.SIGINT, signal.default_int_handler)
        server = sw.Server(workers=2)
        client = sw.connect(server.address, rank=0)
        table = client.sparse_table("t", 1, sw.SGD(lr=1), mode="sync")
        table.push([1], [[1]])
        listener = sw.transport.Listener()
        channel, peer = sw.transport.connect(listener.address), listener.accept()
        silent = socket.create_server(("127.0.0.1", 0))
        nobody = "127.0.0.1:%d" % silent.getsockname()[1]
        waits = {
            "pull": lambda: table.pull([1]),
            "future": lambda: table.pull_async([1]).result(),
            "flush": table.flush,
            "barrier": client.barrier,
            "workers": server.wait_for_workers,
            "connect": lambda: sw.connect(nobody),
            "accept": listener.accept,
            "recv": lambda: channel.recv(math.inf),
            "send": lambda: channel.send(bytes(4 << 20)),
        }

        def interrupt():
            global sent
            sent = time.monotonic()
            os.kill(os.getpid(), signal.SIGINT)

        for name, wait in waits.items():
            # A loaded machine can delay any one attempt.
            for attempt in range(20):
                try:
                    threading.Timer(0.1, interrupt).start()
                    wait()
                    sys.exit(f"{name} did not wait")
                except KeyboardInterrupt:
                    if time.monotonic() - sent < 0.2:
                        break
            else:
                sys.exit(f"{name} was slow to end")
        sw.connect(server.address, rank=1).close()
        print(table.pull(1))
    """
    assert run(*script(code)).stdout == "[-1.]\n"


def test_ctrl_c_ends_a_save_after_its_lease_was_due_for_renewal(tmp_path: Path) -> None:
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = sw.connect(sys.argv[1], timeout=12)
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
        # The lease is renewed after a quarter of the time-out.
        threading.Timer(3.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        try:
            client.save("never")
        except KeyboardInterrupt:
            print(time.monotonic() - start - 3.5, flush=True)
        os._exit(0)
    """
    with serving("--checkpoint-dir", tmp_path) as (server, address):
        assert float(run(*script(code), address, server.pid).stdout) < 4


def test_a_forked_child_gets_errors_connects_again_and_disturbs_nothing() -> None:
    code = """
        server = sw.Server(workers=1)
        client = sw.connect(server.address, rank=0)
        table = client.sparse_table("t", 1, sw.SGD(lr=1))
        future = table.push_async([1], [[1]])
        if os.fork() == 0:
            for call in (lambda: table.pull(1), future.result, client.barrier, server.stats):
                try:
                    call()
                    os._exit(1)
                except sw.ForkedError as error:
                    assert "parent" in str(error)
            sw.connect(server.address).open_table("t").push([1], [[2]])
            del client, table, future, server, call
            sys.exit()
        assert os.wait()[1] == 0
        future.result()
        client.barrier()
        print(table.pull(1), client.stats()["reconnects"], server.wait_for_workers(0))
    """
    assert run(*script(code)).stdout == "[-3.] 0 False\n"


def test_a_forked_child_does_not_hide_its_parents_death() -> None:
    code = """
        client = sw.connect(sys.argv[1], rank=0)
        if os.fork() == 0:
            print("forked", flush=True)
        sys.stdin.read()
    """
    with (
        sw.Server(workers=1, grace=0.1) as server,
        running(*script(code), server.address) as parent,
    ):
        assert parent.stdout.readline() == "forked\n"
        parent.kill()
        with pytest.raises(sw.WorkerDiedError):
            server.wait_for_workers(PATIENCE_S)


def test_exit_does_not_hang_on_a_stopped_server_or_a_waiting_thread() -> None:
    code = """
        client = sw.connect(sys.argv[1], rank=0, timeout=3600)
        threading.Thread(target=client.barrier, daemon=True).start()
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
        while open(f"/proc/{sys.argv[2]}/stat").read().rsplit(")")[-1].split()[0] != "T":
            time.sleep(0.01)
    """
    with serving("--workers", 2) as (server, address):
        assert f"goodbye from {address}" in run(*script(code), address, server.pid).stderr


def test_the_command_ends_on_ctrl_c_and_its_client_is_told() -> None:
    with serving() as (server, address):
        table = sw.connect(address, timeout=2).sparse_table("t", 1)
        server.send_signal(signal.SIGINT)
        assert server.wait(PATIENCE_S) == 0
        assert "Traceback" not in server.stderr.read()
        with pytest.raises(sw.DisconnectedError, match=address):
            table.pull(1)


JOB = """
    if sw.role() != "worker":
        sys.exit(sw.run_server())
    store = sw.KVStore("dist_sync")
    store.init("ranks", [0.0])
    print("sum", store.push_pull("ranks", [store.rank + 1.0]), "on", len(store.client.servers))
"""


def test_connect_joins_a_launched_job() -> None:
    launched = run(*SPARSEWIRE, "launch", "--servers", 2, "--workers", 2, "--", *script(JOB))
    assert launched.stdout.count("sum [3.] on 2") == 2


def test_one_program_plays_every_dmlc_role() -> None:
    job = {
        **os.environ,
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(free_port()),
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": "1",
    }
    roles = ("scheduler", "server", "worker")
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda role: run(*script(JOB), env={**job, "DMLC_ROLE": role}), roles)
        assert [result.stdout for result in results][2] == "sum [1.] on 1\n"
