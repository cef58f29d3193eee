"""What is accepted as keys, gradients and outputs, and what is said of the rest."""

import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsewire as sw

KEYS = np.array([[5, 3, 5], [100, 0, 7]])
GRADS = np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 8


def read_only(array: np.ndarray) -> np.ndarray:
    array = array.copy()
    array.flags.writeable = False
    return array


def misaligned(array: np.ndarray) -> np.ndarray:
    return np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1).reshape(
        array.shape
    )


FORMS: dict[str, Callable[[np.ndarray], Any]] = {
    "list": np.ndarray.tolist,
    "narrow": lambda a: a.astype(np.int32 if a.dtype.kind == "i" else np.float16),
    "wide": lambda a: a.astype(np.uint64 if a.dtype.kind == "i" else np.float64),
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "read-only": read_only,
    "misaligned": misaligned,
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_result_of_clean_arrays(table: sw.Table, form: str) -> None:
    convert, before = FORMS[form], table.pull(KEYS)
    assert_array_equal(table.pull(convert(KEYS)), before)
    table.push(KEYS, GRADS)
    after = table.pull(KEYS)
    assert (after != before).any()
    table.clear()
    table.push(convert(KEYS), convert(GRADS))
    assert_array_equal(table.pull(KEYS), after)
    keys, offsets, weights = KEYS.ravel(), np.array([0, 2]), GRADS.ravel()[:6]
    assert_array_equal(
        table.lookup(convert(keys), convert(offsets), weights=convert(weights)),
        table.lookup(keys, offsets, weights=weights),
    )


def test_clean_arrays_are_not_copied(table: sw.Table) -> None:
    keys, rows = np.arange(100_000), np.ones((100_000, 4), np.float32)

    def peak_bytes(keys: np.ndarray) -> int:
        tracemalloc.start()
        table.push(keys, rows)
        assert table.pull(keys, out=rows) is rows
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(keys) < 10_000
    assert peak_bytes(read_only(keys)) < 10_000
    assert peak_bytes(keys.astype(np.int32)) >= keys.nbytes


@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 0, 3), (2, 3, 1)])
def test_rows_have_the_shape_of_the_keys_plus_the_dimension(
    table: sw.Table, shape: tuple[int, ...]
) -> None:
    keys = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    rows = table.pull(keys)
    assert (rows.shape, rows.dtype) == ((*shape, 4), np.float32)
    assert_array_equal(rows.reshape(-1, 4), table.pull(keys.ravel()))
    assert_array_equal(table.pull_async(keys).result(), rows, strict=True)
    table.push(keys, 2 * rows)
    assert not table.pull(keys).any()


def test_scalars_ranges_and_empty_lists_are_keys(table: sw.Table) -> None:
    assert_array_equal(table.pull(2), table.pull(range(3))[2])
    assert table.pull([]).shape == (0, 4)
    table.push([], [])
    assert len(table) == 0


def test_negative_keys_are_their_bit_patterns(table: sw.Table) -> None:
    table.assign(np.array([2**64 - 1, 2**63], np.uint64), [[1] * 4, [2] * 4])
    for keys in (np.array([-1, -(2**63)]), [-1, 2**63], [2**64 - 1, -(2**63)]):
        assert table.pull(keys)[:, 0].tolist() == [1, 2]
    assert table.pull(np.array([-1], np.int32))[0, 0] == 1


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda t: t.pull(np.array([1.0])), TypeError, "keys must be integers.*float64"),
        (lambda t: t.pull([1, 2.5]), TypeError, "keys must be integers, not float"),
        (lambda t: t.pull(np.array([True])), TypeError, "keys must be integers.*bool"),
        (lambda t: t.pull("abc"), TypeError, "keys must be integers"),
        (lambda t: t.pull(None), TypeError, "keys must be integers, not NoneType"),
        (lambda t: t.pull([2**64]), ValueError, "fit in 64 bits"),
        (lambda t: t.pull([[1], [2, 3]]), ValueError, "rectangular"),
        (lambda t: t.pull(np.zeros([1] * 32, int)), ValueError, "33 axes"),
        (lambda t: t.push([1, 2], np.ones((4, 2))), ValueError, r"shape \(2, 4\), got \(4, 2\)"),
        (lambda t: t.push([1], np.ones(4)), ValueError, r"shape \(1, 4\), got \(4,\)"),
        (lambda t: t.push([1], np.ones((1, 4), complex)), TypeError, "real numbers"),
        (lambda t: t.push([9], [[np.nan] * 4]), sw.NotFiniteError, "key 9"),
        (lambda t: t.pull([1], out=np.ones((1, 4))), TypeError, "float32.*not float64"),
        (lambda t: t.pull([1], out=[[0.0] * 4]), TypeError, "not list"),
        (lambda t: t.pull([1], out=GRADS[0]), ValueError, r"out of shape \(1, 4\)"),
        (lambda t: t.pull(KEYS, out=read_only(GRADS)), ValueError, "read-only"),
        (lambda t: t.pull(KEYS, out=np.asfortranarray(GRADS)), ValueError, "strided"),
        (lambda t: t.pull(GRADS.ravel().view(int)[:3], GRADS[0]), ValueError, "shares memory"),
        (lambda t: t.client.pull_many([(t, KEYS)] * 2, [GRADS] * 2), ValueError, "shares memory"),
        (lambda t: t.client.pull_many([(t, KEYS)], []), ValueError, "expected 1 arrays in out"),
        (lambda t: t.client.pull_many([t]), TypeError, r"tuple \(table, keys\)"),
        (lambda t: t.client.pull_many([("items", [1])]), TypeError, "sparsewire.Table, not str"),
        (lambda t: t.client.pull_many([(t, [1], [0])]), TypeError, "sparsewire.Bags, not list"),
        (lambda t: t.lookup(KEYS, [0]), ValueError, "one axis each"),
        (lambda t: t.lookup([1, 2], [0, -1]), ValueError, "offset -1"),
        (lambda t: t.lookup([1, 2], [0], "median"), ValueError, "mode must be one of"),
        (lambda t: t.lookup([1, 2], [0], weights=[1]), ValueError, r"weights of shape \(2,\)"),
    ],
)
def test_bad_input_says_what_was_expected(
    table: sw.Table, call: Callable[[sw.Table], object], kind: type[Exception], message: str
) -> None:
    with pytest.raises(kind, match=message) as caught:
        call(table)
    assert isinstance(caught.value, sw.Error)
    assert len(table) == 0
