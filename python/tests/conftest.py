"""Fixtures. Clients take their transport from SPARSEWIRE_TRANSPORT, as any program's do."""

from collections.abc import Iterator

import pytest

import sparsewire as sw


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--data", help="a directory with criteo-train.csv and criteo-test.csv")


@pytest.fixture
def server() -> Iterator[sw.Server]:
    with sw.Server() as server:
        yield server


@pytest.fixture
def client(server: sw.Server) -> Iterator[sw.Client]:
    with sw.connect(server.address) as client:
        yield client


@pytest.fixture
def table(client: sw.Client) -> sw.Table:
    return client.sparse_table("items", 4, sw.SGD(lr=0.5), sw.Normal(seed=7))


@pytest.fixture
def workers() -> Iterator[list[sw.Client]]:
    """Both workers of a job of two, in this process."""
    with (
        sw.Server(workers=2, grace=0.1) as server,
        sw.connect(server.address, rank=0, round_timeout=120) as first,
        sw.connect(server.address, rank=1, round_timeout=120) as second,
    ):
        yield [first, second]
