"""Keeps `torch.compile` out of code that talks to the servers."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_R = TypeVar("_R")


def never_compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, without importing the compiler, which takes seconds."""
    disabled = torch._disable_dynamo(function)  # type: ignore[attr-defined]

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return wrapper
