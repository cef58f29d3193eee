"""Strings as keys."""

import numpy as np
import pytest
import xxhash

import sparsewire as sw

WORDS = ["user:17", "", "é漢\0", b"x\0", "a" * 1000, b"\xff"]


def expected(word, seed=0):
    data = word.encode() if isinstance(word, str) else word
    return np.uint64(xxhash.xxh3_64_intdigest(data, seed)).astype(np.int64)


@pytest.mark.parametrize("seed", [0, 7, 2**64 - 1])
def test_keys_are_those_of_the_reference_library(seed):
    keys = sw.hash_keys(WORDS, seed=seed)
    assert keys.dtype == np.int64
    assert keys.tolist() == [expected(word, seed) for word in WORDS]


def test_any_container_gives_keys_of_its_shape():
    rows = [["a", "bc", "é"], ["d", "", "a"]]
    keys = np.array([[expected(word) for word in row] for row in rows])
    encoded = np.char.encode(np.array(rows))
    for same in [rows, tuple(rows), np.array(rows), np.array(rows, object), encoded]:
        np.testing.assert_array_equal(sw.hash_keys(same), keys, strict=True)
    np.testing.assert_array_equal(sw.hash_keys(np.array(rows).T), keys.T, strict=True)
    np.testing.assert_array_equal(sw.hash_keys(iter(rows[0])), keys[0], strict=True)
    assert sw.hash_keys("bc").shape == () and sw.hash_keys("bc") == keys[0, 1]
    assert sw.hash_keys([]).shape == (0,)


@pytest.mark.parametrize("item", [17, None, float("nan"), ["b", "c"]])
def test_anything_but_text_is_refused_by_position(item):
    with pytest.raises(sw.ArgumentTypeError, match="item 1 must be str or bytes"):
        sw.hash_keys(["a", item])


def test_a_lone_surrogate_and_a_negative_seed_are_refused():
    with pytest.raises(sw.InvalidArgumentError, match="item 0 has no UTF-8"):
        sw.hash_keys(["\ud800"])
    with pytest.raises(sw.InvalidArgumentError, match="seed cannot be negative"):
        sw.hash_keys(["a"], seed=-1)
