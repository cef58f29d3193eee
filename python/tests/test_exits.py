"""What the others see of a process that leaves its connections open, by how it ends."""

import sys
from pathlib import Path

import pytest
from support import PATIENCE_S, free_port, run, running, script

import sparsewire as sw

PROGRAM = """
import atexit, multiprocessing, os, sys, threading, time, sparsewire as sw

def worker():
    table = sw.connect(sys.argv[1], rank=0).sparse_table("t", 1, sw.SGD(lr=1))
    table.push_async([1], [[1]])
    return table

def store():
    return sw.KVStore("dist_async", worker().client)

def producer():
    return sw.Queue.connect(sys.argv[1])

def caller():
    return sw.StageClient(sys.argv[1])

def peer():
    return sw.transport.connect(sys.argv[1])

def local(end="", status=None):
    handle = globals()[sys.argv[2]]()
    exec(end)
    return status

def kept(end=""):
    global handle
    handle = globals()[sys.argv[2]]()
    exec(end)

def block(end):
    with worker().client:
        exec(end)

def handled(status):
    try:
        local("1 / 0")
    except Exception:
        sys.exit(status)

def child(method, target, end):
    process = multiprocessing.get_context(method).Process(target=target, args=(end,))
    process.start()
    process.join()

def fork(main):
    if os.fork() == 0:
        exec(main)
    os.wait()

def slow_handler():
    atexit.register(time.sleep, 1.5)

def slow_thread():
    threading.Thread(target=time.sleep, args=(1.5,)).start()

if __name__ == "__main__":
    exec(sys.argv[3])
"""


@pytest.fixture
def program(tmp_path: Path) -> list[object]:
    (tmp_path / "program.py").write_text(PROGRAM)
    return [sys.executable, tmp_path / "program.py"]


def expect_leave(server: sw.Server, is_clean: bool) -> None:
    if is_clean:
        assert server.wait_for_workers(PATIENCE_S)
        assert sw.connect(server.address).open_table("t").pull(1) == -1
    else:
        with pytest.raises(sw.WorkerDiedError) as caught:
            server.wait_for_workers(PATIENCE_S)
        assert caught.value.ranks == [0]


@pytest.mark.parametrize(
    ("main", "status", "is_clean"),
    [
        ("local()", 0, True),
        ("kept()", 0, True),
        ("local('sys.exit(0)')", 0, True),
        ("kept('sys.exit()')", 0, True),
        ("sys.exit(local(status=0))", 0, True),
        ("handled(0)", 0, True),
        ("block('sys.exit()')", 0, True),
        ("local(); os._exit(0)", 0, True),
        ("child('fork', kept, '')", 0, True),
        ("child('fork', local, '')", 0, True),
        ("child('forkserver', local, 'sys.exit(0)')", 0, True),
        ("fork('os._exit(local(status=0))')", 0, True),
        ("fork('kept(); sys.exit()')", 0, True),
        ("kept(); fork('sys.exit(1)')", 0, True),
        ("local('1 / 0')", 1, False),
        ("kept('1 / 0')", 1, False),
        ("kept('raise KeyboardInterrupt')", -2, False),
        ("kept('sys.exit(1)')", 1, False),
        ("kept('sys.exit(\"text\")')", 1, False),
        ("local('raise SystemExit(2)')", 2, False),
        ("sys.exit(local(status=1))", 1, False),
        ("handled(1)", 1, False),
        ("block('sys.exit(3)')", 3, False),
        ("block('sys.exit(0.0)')", 1, False),
        ("local(); os._exit(1)", 1, False),
        ("slow_handler(); sys.exit(local(status=1))", 1, False),
        ("slow_thread(); local('sys.exit(1)')", 1, False),
        ("kept(); atexit.register(globals().pop, 'handle'); sys.exit(1)", 1, False),
        ("manager = multiprocessing.Manager(); kept('sys.exit(1)')", 1, False),
        ("child('fork', local, '1 / 0')", 0, False),
        ("child('fork', lambda _: sys.exit(local(status=1)), '')", 0, False),
        ("child('spawn', local, 'sys.exit(1)')", 0, False),
        ("fork('local(\"sys.exit(1)\")')", 0, False),
        ("local(); fork('sys.exit()'); sys.exit(1)", 1, False),
    ],
)
def test_a_worker_leaves_cleanly_unless_its_process_fails(
    program: list[object], main: str, status: int, is_clean: bool
) -> None:
    with sw.Server(workers=1, grace=0.1) as server:
        ended = run(*program, server.address, "worker", main, status=status)
        expect_leave(server, is_clean)
    assert "while closing" not in ended.stderr
    assert "Exception ignored" not in ended.stderr


@pytest.mark.parametrize("status", [0, 1])
def test_a_store_ends_as_its_client_does(program: list[object], status: int) -> None:
    with sw.Server(workers=1, grace=0.1) as server:
        run(*program, server.address, "store", f"sys.exit(local(status={status}))", status=status)
        expect_leave(server, status == 0)


@pytest.mark.parametrize(
    "main",
    [
        "local(); input()",
        "threading.Thread(target=lambda: local() or input()).start()",
        "local(); threading.Thread(target=input).start()",
        "multiprocessing.Process(target=os.read, args=(os.dup(0), 1)).start(); local('exit()')",
    ],
)
def test_a_worker_leaves_while_its_process_goes_on(program: list[object], main: str) -> None:
    with (
        sw.Server(workers=1) as server,
        running(*program, server.address, "worker", main) as process,
    ):
        expect_leave(server, True)
        assert process.poll() is None


def test_a_collected_worker_delivers_its_pushes_and_gives_up_its_rank() -> None:
    with sw.Server(workers=1) as server, sw.connect(server.address) as observer:
        seen = observer.sparse_table("t", 1, sw.SGD(lr=1))
        for count in (1, 2):
            sw.connect(server.address, rank=0).open_table("t").push_async([1], [[1]])
            assert seen.pull(1) == -count
        run(*script("sw.connect(sys.argv[1], rank=0)"), server.address)


@pytest.mark.parametrize("status", [0, 1])
@pytest.mark.parametrize("main", ["kept(); sys.exit({})", "sys.exit(local(status={}))"])
def test_queues_stages_and_channels_are_told_the_same(
    program: list[object], main: str, status: int
) -> None:
    main = main.format(status)
    # Where nothing has died, a wait goes on until its time-out.
    seen, timeout = (sw.DisconnectedError, PATIENCE_S) if status else (sw.TimedOutError, 0.2)
    with sw.Queue(1, "127.0.0.1:0") as queue:
        run(*program, queue.address, "producer", main, status=status)
        with pytest.raises(seen):
            queue.pop(timeout)
    with sw.Stage() as stage:
        stage.ready()
        run(*program, stage.address, "caller", main, status=status)
        with pytest.raises(seen):
            stage.wait(timeout)
    with (
        sw.transport.Listener() as listener,
        running(*program, listener.address, "peer", main),
        pytest.raises(sw.DisconnectedError if status else sw.ClosedError),
    ):
        listener.accept(PATIENCE_S).recv(PATIENCE_S)


@pytest.mark.parametrize("scope", ["pass", "global server, client"])
def test_an_embedded_server_outlives_its_workers_goodbye(scope: str) -> None:
    code = f"""
        def main():
            {scope}
            server = sw.Server(workers=2)
            client = sw.connect(server.address, rank=0)
            print(server.address, flush=True)
            while client.server_stats()[0]["barrier_waiting_for"] != [0]:
                time.sleep(0.01)
        main()
    """
    with running(*script(code)) as host:
        other = sw.connect(host.stdout.readline().strip(), rank=1, timeout=PATIENCE_S)
        other.barrier()
        other.abort()
        assert (host.wait(PATIENCE_S), host.stderr.read()) == (0, "")


def test_a_command_under_way_does_not_hold_up_the_exit_for_ever() -> None:
    code = """
        entered = threading.Event()
        def handler(head, body):
            entered.set()
            time.sleep(0.5)
        server = sw.Server(workers=1, command_handler=handler)
        worker = sw.connect(server.address, rank=0)
        store = sw.KVStore("dist_async", sw.connect(server.address))
        threading.Thread(target=store.send_command, args=(0, ""), daemon=True).start()
        entered.wait()
    """
    run(*script(code))


def test_a_collected_server_gives_up_its_address() -> None:
    address = f"127.0.0.1:{free_port()}"
    for _ in range(2):
        server = sw.Server(address, workers=1)
        worker = sw.connect(address, rank=0)
        assert worker.list_tables() == []
        worker.sparse_table("t", 1)
        del server, worker


def test_collected_channels_do_not_pile_up() -> None:
    with sw.transport.Listener(transport="shm") as listener:
        ends = [
            (sw.transport.connect(listener.address, transport="shm"), listener.accept())
            for _ in range(70)
        ]
    oldest, peer = ends.pop(0)
    del peer
    ends.clear()
    with pytest.raises(sw.ClosedError):
        oldest.try_recv()
