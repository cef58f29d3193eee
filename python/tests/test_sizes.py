"""Sizes, which Python takes as the command's flags do."""

import numpy as np
import pytest

import sparsewire as sw


@pytest.mark.parametrize(
    ("size", "expected"),
    [("1GiB", 1 << 30), ("1.5G", 3 << 29), ("64 MB", 64_000_000), (np.int64(1 << 26), 1 << 26)],
)
def test_a_size_is_bytes_or_text(size: object, expected: int) -> None:
    with sw.Server(memory_limit=size) as server:
        assert server.stats()["limit_bytes"] == expected


@pytest.mark.parametrize("start", [sw.Server, sw.run_server])
def test_a_bad_size_is_named(start) -> None:
    with pytest.raises(sw.InvalidArgumentError, match='memory_limit: "8 gigs" is not a size'):
        start(memory_limit="8 gigs")
    with pytest.raises(sw.InvalidArgumentError, match="memory_limit cannot be negative"):
        start(memory_limit=-1)
    with pytest.raises(sw.ArgumentTypeError, match="memory_limit must be an integer or a string"):
        start(memory_limit=1.5)
