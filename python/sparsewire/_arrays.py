"""Turns what callers pass into the arrays that the native module borrows.

The module takes clean NumPy arrays by itself and calls these functions for everything else. They
copy only where the type or the layout requires it.
"""

import operator
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import ArgumentTypeError, InvalidArgumentError


def _is_tensor(value: object) -> bool:
    # Without torch in the process there are no tensors, and importing it takes seconds.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _as_array(value: Any, name: str) -> NDArray[Any]:
    if _is_tensor(value):
        try:
            if value.is_floating_point():
                value = value.float()  # NumPy has no bfloat16.
            view: NDArray[Any] = value.numpy(force=True)
        except (TypeError, RuntimeError) as error:
            raise ArgumentTypeError(f"{name} must be a dense tensor with data: {error}") from None
        return view
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} must be a rectangular array: {error}") from None


def _clean(array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    flags = array.flags
    if array.dtype == dtype and flags.c_contiguous and flags.aligned:
        return array
    return array.astype(dtype, order="C")


def _bit_pattern(item: Any, name: str) -> int:
    try:
        number = operator.index(item)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be integers, not {type(item).__name__}") from None
    if not -(2**63) <= number < 2**64:
        raise InvalidArgumentError(f"{name} must fit in 64 bits, and {number} does not")
    return number % 2**64


def as_integers(value: Any, name: str) -> NDArray[Any]:
    """An array of int64 or uint64."""
    array = _as_array(value, name)
    kind = array.dtype.kind
    if kind in "iu":
        return _clean(array, np.int64 if kind == "i" else np.uint64)
    # NumPy makes floats of an empty list, and of one with both negative and very large integers.
    if kind == "O" or (kind == "f" and not hasattr(value, "dtype")):
        items = np.array(value, dtype=object)
        patterns = [_bit_pattern(item, name) for item in items.flat]
        return np.array(patterns, dtype=np.uint64).reshape(items.shape)
    given = getattr(value, "dtype", array.dtype)
    raise ArgumentTypeError(f"{name} must be integers, such as int64 or uint64, not {given}")


def as_floats(value: Any, name: str) -> NDArray[np.float32]:
    """An array of float32."""
    array = _as_array(value, name)
    if array.dtype.kind not in "fiu":
        raise ArgumentTypeError(f"{name} must be real numbers, such as float32, not {array.dtype}")
    return _clean(array, np.float32)


def as_bytes(value: Any, name: str) -> NDArray[np.uint8]:
    """The bytes of anything with the buffer protocol, in row-major order."""
    try:
        view = memoryview(value)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{name} must be bytes-like, not {type(value).__name__}") from None
    return np.frombuffer(view if view.c_contiguous and view.nbytes else view.tobytes(), np.uint8)


def as_output(value: Any, name: str) -> NDArray[np.float32]:
    """A view to write through. A copy would be of no use, so anything unfit is an error."""
    expected = f"{name} must be a writable, contiguous float32 array or CPU tensor"
    array = value
    if _is_tensor(value):
        try:
            array = value.detach().numpy()
        except (TypeError, RuntimeError):
            found = f"a {value.dtype} tensor on {value.device}"
            raise ArgumentTypeError(f"{expected}, not {found}") from None
    if not isinstance(array, np.ndarray):
        raise ArgumentTypeError(f"{expected}, not {type(value).__name__}")
    if array.dtype != np.float32:
        raise ArgumentTypeError(f"{expected}, not {array.dtype}")
    if not array.flags.writeable:
        raise InvalidArgumentError(f"{expected}, and this one is read-only")
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise InvalidArgumentError(f"{expected}, and this one is strided or misaligned")
    return array


def flat_objects(nested: Any) -> tuple[list[Any], tuple[int, ...]]:
    """The items of a string, an iterable, an array or nested lists, and their shape."""
    if isinstance(nested, Iterable) and not (
        isinstance(nested, (str, bytes, list, tuple)) or hasattr(nested, "__array__")
    ):
        nested = list(nested)
    # As objects, since NumPy's own strings lose trailing zeros and take numbers for text.
    array = np.asarray(nested, dtype=object)
    return array.ravel().tolist(), array.shape
