"""The raw transport. test_data_path.py sends messages over each transport."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparsewire as sw
from sparsewire.transport import Channel, Listener, connect

Pair = tuple[Channel, Channel]


@pytest.fixture
def pair() -> Iterator[Pair]:
    with Listener() as listener:
        yield connect(listener.address), listener.accept()


def test_anything_bytes_like_is_a_message(pair: Pair) -> None:
    array = np.arange(6.0).reshape(2, 3)
    for data in (b"", bytearray(b"ab"), memoryview(b"abcd")[::2], array, array.T, array[:0]):
        pair[0].send(data)
        assert pair[1].recv() == memoryview(data).tobytes()
    assert pair[1].try_recv() is None
    with pytest.raises(sw.ArgumentTypeError, match="bytes-like, not str"):
        pair[0].send("text")


def test_time_outs_name_the_peer_and_leave_the_channel_usable(pair: Pair) -> None:
    large = bytes(8 << 20)
    with pytest.raises(sw.TimedOutError, match=pair[0].peer):
        pair[0].recv(timeout=0.01)
    with pytest.raises(sw.TimedOutError, match=pair[0].peer):
        pair[0].send(large, timeout=0.05)
    with ThreadPoolExecutor() as pool:
        pool.submit(pair[0].send, b"next")
        assert [pair[1].recv(), pair[1].recv()] == [large, b"next"]


def test_two_peers_that_both_send_do_not_deadlock(pair: Pair) -> None:
    def exchange(channel: Channel) -> int:
        channel.send(bytes(8 << 20))
        return len(channel.recv())

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(exchange, pair)) == [8 << 20] * 2


def test_another_thread_can_send_and_close_while_one_receives(pair: Pair) -> None:
    with ThreadPoolExecutor() as pool:
        receiving = pool.submit(pair[0].recv, math.inf)
        pair[0].send(b"out")
        assert pair[1].recv() == b"out"
        pair[0].close()
        assert isinstance(receiving.exception(), sw.ClosedError)


def test_an_exception_is_a_death_to_the_peer(pair: Pair) -> None:
    with pytest.raises(ZeroDivisionError), pair[0]:
        raise ZeroDivisionError
    with pytest.raises(sw.DisconnectedError):
        pair[1].recv()
