"""Queues and stages from Python. The rules themselves are tested in the pipeline crate."""

import gc
import math
import multiprocessing
import os
import pickle
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
import torch

import sparsewire as sw

PATIENCE_S = 120
LISTEN = "127.0.0.1:0"
fork = multiprocessing.get_context("fork")


@pytest.fixture
def host() -> Iterator[sw.Queue]:
    with sw.Queue(capacity=4, listen=LISTEN, wait_timeout=PATIENCE_S) as host:
        yield host


@pytest.fixture(params=["hosted", "connected"])
def queue(request: pytest.FixtureRequest, host: sw.Queue) -> sw.Queue:
    if request.param == "hosted":
        return host
    return sw.Queue.connect(host.address, wait_timeout=PATIENCE_S)


@pytest.fixture
def stage() -> Iterator[sw.Stage]:
    with sw.Stage(wait_timeout=PATIENCE_S) as stage:
        stage.ready()
        yield stage


def run_in_child(work: Callable[[], object]) -> int | None:
    child = fork.Process(target=work)
    child.start()
    child.join(PATIENCE_S)
    return child.exitcode


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", "i4", "i8", "u1", "?", ">f4"])
def test_arrays_of_any_type_and_layout_arrive_equal(queue: sw.Queue, dtype: str) -> None:
    grid = (np.arange(24).reshape(2, 3, 4) % 5).astype(dtype)
    sent = {"grid": grid, "strided": grid.T[::2], "scalar": grid[0, 0, 1], "empty": grid[:0]}
    sent["misaligned"] = np.frombuffer(b"\0" + grid.tobytes(), dtype, offset=1)
    queue.push(sent)
    got = queue.pop(timeout=PATIENCE_S)
    assert list(got) == list(sent)
    for name, array in got.items():
        assert array.dtype == np.dtype(dtype).newbyteorder("=")
        assert array.shape == sent[name].shape
        np.testing.assert_array_equal(array, sent[name])


def test_a_popped_array_is_aligned_writable_and_nobody_elses(queue: sw.Queue) -> None:
    sent = np.empty(1 << 18, np.float32)
    kept = []
    for number in range(12):
        sent[:] = number
        queue.push({"x": sent})
        sent[:] = -1
        array = queue.pop()["x"]
        assert array.ctypes.data % 64 == 0
        array += 1
        if number % 3 == 0:
            kept.append(array[5:])
    assert [set(array.tolist()) for array in kept] == [{1}, {4}, {7}, {10}]
    alive = weakref.ref(sent)
    del sent
    assert alive() is None


def test_writing_to_a_replayed_item_does_not_change_the_next() -> None:
    queue = sw.Queue(1, replay=True)
    queue.push({"x": [1, 2]})
    queue.pop()["x"][:] = 0
    assert queue.pop()["x"].tolist() == [1, 2]


def test_torch_tensors_and_bf16_pass_both_ways(host: sw.Queue) -> None:
    weights = torch.randn(3, 5, requires_grad=True)
    sent = {"w": weights, "b": weights.bfloat16().T, "s": torch.tensor(1.5, dtype=torch.bfloat16)}
    host.push(sent)
    as_numpy = host.pop()
    assert as_numpy["b"].dtype == sw.pipeline.bfloat16
    host.push({**as_numpy, "bags": sw.Ragged(torch.arange(3), [torch.tensor([0, 1, 3])])})
    got = sw.Queue.connect(host.address, as_torch=True).pop()
    for name, tensor in sent.items():
        assert got[name].dtype == tensor.dtype
        assert torch.equal(got[name], tensor)
    bags = got["bags"]
    pooled = torch.nn.functional.embedding_bag(
        bags.values, torch.eye(3), bags.offsets[0], mode="sum", include_last_offset=True
    )
    assert pooled.tolist() == [[1, 0, 0], [0, 1, 1]]


def test_nested_offsets_arrive(queue: sw.Queue) -> None:
    levels = [[0, 2, 3], [0, 1, 4, 5]]
    queue.push({"words": sw.Ragged(np.arange(5), levels)})
    words = queue.pop()["words"]
    assert words.values.tolist() == [0, 1, 2, 3, 4]
    assert [level.tolist() for level in words.offsets] == levels


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (np.zeros(3), "must be a dict"),
        ({1: np.zeros(3)}, "name must be a string"),
        ({"": np.zeros(3)}, "name of a tensor"),
        ({"x": np.zeros(3, np.uint16)}, "'x' holds uint16"),
        ({"x": "text"}, "known types"),
        ({"x": [[1], [2, 3]]}, "dense array"),
        ({"x": torch.eye(2).to_sparse()}, "dense array"),
        ({"x": sw.Ragged([1, 2], [0, 2])}, "list of levels"),
        ({"x": sw.Ragged([1, 2], [[0.0, 2.0]])}, "must be integers"),
        ({"x": sw.Ragged([1, 2], [[0, -1, 2]])}, "decreases from 0 to -1"),
        ({"x": sw.Ragged([1, 2], [[0, 1]])}, "ends at 1, not at 2"),
    ],
)
def test_a_bad_item_is_refused_with_the_cause(host: sw.Queue, item: Any, cause: str) -> None:
    with pytest.raises(sw.InvalidArgumentError, match=cause):
        host.push(item)
    assert host.size == 0


def test_bad_settings_are_refused(host: sw.Queue) -> None:
    for call in (
        lambda: sw.Queue(0),
        lambda: sw.Queue(-1),
        lambda: sw.Stage(fan_in=0),
        lambda: host.pop(timeout=-1),
        lambda: host.on_reset(None),
        lambda: pickle.dumps(sw.Queue(1)),
    ):
        with pytest.raises(sw.InvalidArgumentError):
            call()


def test_a_queue_times_out_closes_reopens_and_is_killed(queue: sw.Queue) -> None:
    with pytest.raises(sw.TimedOutError, match=queue.address):
        queue.pop(timeout=0.01)
    for number in range(4):
        queue.push({"n": number})
    with pytest.raises(TimeoutError):
        queue.push({}, timeout=0)
    queue.close()
    assert (queue.size, queue.capacity, queue.closed, queue.killed) == (4, 4, True, False)
    with pytest.raises(sw.ClosedError):
        queue.push({})
    assert [int(item["n"]) for item in queue] == [0, 1, 2, 3]
    with pytest.raises(sw.ClosedError):
        queue.pop()
    queue.wait_until_drained()
    queue.reopen()
    assert (queue.closed, queue.epoch) == (False, 1)
    queue.kill()
    with pytest.raises(sw.KilledError):
        next(queue)


def test_waits_release_the_gil(queue: sw.Queue) -> None:
    with ThreadPoolExecutor() as pool:
        popped = pool.submit(lambda: [int(item["n"]) for item in queue])
        for number in range(200):
            queue.push({"n": number})
        queue.close()
        assert popped.result(PATIENCE_S) == list(range(200))


def assert_ctrl_c_ends(wait: Callable[[], object]) -> None:
    """The best of several tries counts, because a busy machine can delay any one."""
    sent: list[float] = []

    def interrupt() -> None:
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(10):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, interrupt).start()
                wait()
            if time.monotonic() - sent[-1] < 0.2:
                return
    finally:
        signal.signal(signal.SIGINT, previous)
    pytest.fail("Ctrl-C never ended the wait within 200 ms")


def test_ctrl_c_ends_a_queues_waits_and_changes_nothing(queue: sw.Queue) -> None:
    assert_ctrl_c_ends(lambda: queue.pop(math.inf))
    for number in range(4):
        queue.push({"n": number})
    assert_ctrl_c_ends(lambda: queue.push({"n": 9}))
    assert int(queue.pop()["n"]) == 0
    queue.close()
    assert [int(item["n"]) for item in queue] == [1, 2, 3]


def test_ctrl_c_ends_a_stages_waits(stage: sw.Stage) -> None:
    release = threading.Event()
    stage.register("slow", lambda _: {"released": release.wait(PATIENCE_S)})
    client = sw.StageClient(stage.address)
    assert_ctrl_c_ends(lambda: client.send_and_recv("slow", {}))
    release.set()
    assert_ctrl_c_ends(lambda: stage.pop(0))
    assert_ctrl_c_ends(stage.wait)
    with sw.Stage() as unready:
        assert_ctrl_c_ends(lambda: sw.StageClient(unready.address))


def test_a_signal_handler_may_close_the_queue_that_is_awaited(queue: sw.Queue) -> None:
    previous = signal.signal(signal.SIGUSR1, lambda *_: queue.close())
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    assert list(queue) == []
    signal.signal(signal.SIGUSR1, previous)


def test_a_forked_or_pickled_queue_connects_by_itself(queue: sw.Queue) -> None:
    assert run_in_child(lambda: queue.push({"n": 1})) == 0
    pickle.loads(pickle.dumps(queue)).push({"n": 2})
    gc.collect()
    assert [int(queue.pop()["n"]) for _ in range(2)] == [1, 2]
    # Neither was taken for dead.
    with pytest.raises(sw.TimedOutError):
        queue.pop(timeout=0.2)


def test_other_inherited_handles_fail_clearly_and_harm_nothing(stage: sw.Stage) -> None:
    private, client = sw.Queue(1), sw.StageClient(stage.address)

    def child() -> None:
        for call in private.pop, client.stop, stage.stop, lambda: stage.register("f", dict):
            with pytest.raises(sw.ForkedError):
                call()
        client.close()
        stage.close()

    assert run_in_child(child) == 0
    client.send("x", {}, 0, 0)
    assert stage.pop(0).name == "x"


@pytest.mark.parametrize("end", [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: 1 / 0])
def test_a_producer_that_is_killed_or_raises_is_reported(
    host: sw.Queue, end: Callable[[], object]
) -> None:
    assert run_in_child(lambda: (host.push({"n": 1}), end())) != 0
    assert int(host.pop()["n"]) == 1
    with pytest.raises(sw.DisconnectedError, match="a producer, process"):
        host.pop(math.inf)


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, queue: sw.Queue) -> None:
        self.queue = queue

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.queue)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_queue_backs_an_iterable_dataset(workers: int) -> None:
    with sw.Queue(20, LISTEN) as queue:
        for number in range(20):
            queue.push({"n": np.array([number])})
        queue.close()
        loader = torch.utils.data.DataLoader(Batches(queue), batch_size=None, num_workers=workers)
        assert sorted(batch["n"].item() for batch in loader) == list(range(20))


def test_consumers_get_their_turns_and_their_reset_callbacks() -> None:
    with sw.Queue(3, LISTEN, multi_consumer=True) as host:
        remote = sw.Queue.connect(host.address).consumer(1)
        remote.set_consumers(2)
        assert (host.wait_for_consumers(), remote.capacity) == (2, 2)
        calls: list[int] = []
        host.consumer(0).on_reset(lambda: calls.append(0))
        remote.on_reset(lambda: calls.append(1))
        for number in range(3):
            host.push({"n": number})
        assert int(remote.pop()["n"]) == 1
        host.reset(PATIENCE_S)
        assert (sorted(calls), host.size) == ([0, 1], 0)
        host.push({"n": 7})
        first = host.consumer(0)
        assert run_in_child(lambda: os._exit(int(first.pop()["n"]))) == 7
        remote.on_reset(lambda: 1 / 0)
        with pytest.raises(sw.CallbackError, match="consumer 1 failed: ZeroDivisionError"):
            host.reset(PATIENCE_S)


def test_handlers_answer_and_their_errors_reach_the_caller(stage: sw.Stage) -> None:
    def double(inputs: dict[str, Any]) -> dict[str, Any]:
        inputs["x"] *= 2
        return {**inputs, "sum": inputs["x"].sum()}

    stage.register("double", double)
    stage.register("nothing", lambda _: None)
    stage.register("wrong", lambda _: [1])
    client = sw.StageClient(stage.address, timeout=PATIENCE_S)
    with pytest.raises(sw.CallbackError, match=r"(?s)KeyError: 'x'.*in double"):
        client.send_and_recv("double", {})
    with pytest.raises(sw.CallbackError, match="must be a dict"):
        client.send_and_recv("wrong", {})
    with pytest.raises(sw.NotFoundError, match="no handler"):
        client.send_and_recv("other", {})
    assert client.send_and_recv("nothing", {}) == {}
    assert client.send_and_recv("double", {"x": [1, 2]}, ["sum"]) == {"sum": 6}
    assert client.send_and_recv("double", {"x": [1, 2]})["x"].tolist() == [2, 4]


def test_a_slow_handler_holds_up_no_other(stage: sw.Stage) -> None:
    barrier = threading.Barrier(3)
    stage.register("meet", lambda _: {"place": barrier.wait(PATIENCE_S)})
    client = sw.StageClient(stage.address, timeout=PATIENCE_S)
    with ThreadPoolExecutor(3) as pool:
        places = pool.map(lambda _: int(client.send_and_recv("meet", {})["place"]), range(3))
        assert sorted(places) == [0, 1, 2]


def test_a_stage_queues_micro_batches_until_its_clients_stop() -> None:
    def send(micro_batch: int) -> None:
        with sw.StageClient(stage.address, timeout=PATIENCE_S) as client:
            client.send("forward", {"x": [micro_batch]}, mini_batch=5, micro_batch=micro_batch)
            client.stop()

    with sw.Stage(fan_in=2, as_torch=True) as stage:
        stage.ready()
        with pytest.raises(RuntimeError), sw.StageClient(stage.address):
            raise RuntimeError
        with pytest.raises(sw.DisconnectedError, match="raised an exception"):
            stage.wait(PATIENCE_S)
        assert [run_in_child(lambda n=n: send(n)) for n in (3, 1)] == [0, 0]
        stage.wait(PATIENCE_S)
        for number in 3, 1:
            assert stage.pop(5) == ("forward", 5, number, {"x": torch.tensor([number])})
        with pytest.raises(sw.DisconnectedError):
            stage.pop(5)
        with pytest.raises(sw.ClosedError):
            stage.pop(5)
