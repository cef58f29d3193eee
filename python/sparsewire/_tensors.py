"""The values of a pipeline message, and the conversions that the native module leaves to Python."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arrays import as_integers
from .errors import ArgumentTypeError, InvalidArgumentError

bfloat16 = np.dtype([("bfloat16", np.uint16)])
"""The type of a NumPy array that holds the bits of bf16 values, which NumPy itself lacks."""

DTYPES: list[tuple[str, np.dtype[Any]]] = [
    ("f32", np.dtype(np.float32)),
    ("f64", np.dtype(np.float64)),
    ("f16", np.dtype(np.float16)),
    ("bf16", bfloat16),
    ("i32", np.dtype(np.int32)),
    ("i64", np.dtype(np.int64)),
    ("u8", np.dtype(np.uint8)),
    ("bool", np.dtype(np.bool_)),
]
_KNOWN = frozenset(dtype for _, dtype in DTYPES)


@dataclass(frozen=True, eq=False)
class Ragged:
    """An array whose rows are grouped into sequences, and those perhaps into sequences again.

    `offsets` lists the levels, the outermost first. A level of n sequences has n + 1 offsets. It
    starts at 0, never decreases, and ends at the number of sequences in the next level; the last
    ends at the number of rows. `Ragged([7, 8, 9], [[0, 1, 3]])` is the bags [7] and [8, 9].
    """

    values: Any
    offsets: Sequence[Any]


def as_dict(message: object) -> dict[Any, Any]:
    """A message that is some other kind of mapping."""
    if not isinstance(message, Mapping):
        got = type(message).__name__
        raise ArgumentTypeError(f"a message must be a dict of names and arrays, not {got}")
    return dict(message)


def take_apart(name: str, value: Any) -> tuple[NDArray[Any], list[NDArray[Any]]]:
    """A contiguous array of a known type, and its levels of offsets."""
    if not isinstance(value, Ragged):
        return _as_array(name, value), []
    what = f"the offsets of tensor {name!r}"
    levels = [as_integers(level, what) for level in value.offsets]
    if any(level.ndim != 1 for level in levels):
        raise InvalidArgumentError(f"{what} must be a list of levels, such as [[0, 2, 5]]")
    return _as_array(name, value.values), levels


def _as_array(name: str, value: Any) -> NDArray[Any]:
    torch = sys.modules.get("torch")
    array: NDArray[Any]
    try:
        if torch is None or not isinstance(value, torch.Tensor):
            array = np.asarray(value)
        elif value.dtype == torch.bfloat16:
            array = value.detach().view(torch.int16).numpy(force=True).view(bfloat16)
        else:
            array = value.numpy(force=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(f"tensor {name!r} must be a dense array: {error}") from None
    if array.dtype in _KNOWN and array.flags.c_contiguous:
        return array
    if array.dtype.name == "bfloat16":  # From the ml_dtypes package.
        array = array.view(bfloat16)
    dtype = array.dtype.newbyteorder("=")
    if dtype not in _KNOWN:
        known = ", ".join(known for known, _ in DTYPES)
        raise ArgumentTypeError(f"tensor {name!r} holds {dtype}: the known types are {known}")
    return np.asarray(array, dtype, order="C")


def to_torch(message: dict[str, Any]) -> dict[str, Any]:
    """The same memory, as PyTorch tensors."""
    torch = sys.modules["torch"]

    def convert(value: Any) -> Any:
        if isinstance(value, Ragged):
            return Ragged(convert(value.values), tuple(map(convert, value.offsets)))
        if value.dtype == bfloat16:
            return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(value)

    return {name: convert(value) for name, value in message.items()}
