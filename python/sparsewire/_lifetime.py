"""Ends the connections that a program leaves open.

A connection ends when its object is collected or its process exits. That is a clean leave, unless
the process is dying of an exception: the other workers must then not go on without it.
"""

import atexit
import itertools
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from types import FrameType

from .errors import Error

Leave = Callable[[bool], None]

_open: dict[int, tuple[weakref.ref[object], Leave]] = {}
_numbers = itertools.count()
# In a child of `multiprocessing`: the frame that runs its target and works out its exit code.
_bootstrap: FrameType | None = None


def watch(owner: object, leave: Leave) -> None:
    """Calls `leave(clean)` once, when `owner` is collected or this process exits."""
    _adopt_child_process()
    number = next(_numbers)
    _open[number] = weakref.ref(owner, lambda _: _end(number, not _is_failing())), leave


def is_clean(exception: BaseException | None) -> bool:
    """Whether a block or a process that ends with `exception` has done its work."""
    if isinstance(exception, SystemExit):
        return exception.code in (None, 0)
    return exception is None or isinstance(exception, GeneratorExit)


def _is_failing() -> bool:
    if _bootstrap is not None and _bootstrap.f_locals.get("exitcode"):
        return True
    # The interpreter keeps an uncaught exception here. An interactive one then carries on.
    return getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1")


def _end(number: int, clean: bool) -> None:
    if entry := _open.pop(number, None):
        try:
            entry[1](clean)
        except Error as error:
            warnings.warn(f"while closing: {error}", RuntimeWarning, stacklevel=1)


@atexit.register
def _end_all() -> None:
    clean = is_clean(sys.exc_info()[1]) and not _is_failing()
    # Latest first, so that a client goes before its embedded server.
    for number in sorted(_open, reverse=True):
        _end(number, clean)


def _adopt_child_process() -> None:
    """Follows a child of `multiprocessing`, which catches every exception and may skip `atexit`."""
    global _bootstrap
    multiprocessing = sys.modules.get("multiprocessing")
    if _bootstrap is not None or not multiprocessing or not multiprocessing.parent_process():
        return
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and frame.f_code.co_name != "_bootstrap":
        frame = frame.f_back
    if frame is not None:
        from multiprocessing.util import Finalize

        _bootstrap = frame
        Finalize(None, _end_all, exitpriority=0)


def _disown_inherited() -> None:
    global _bootstrap
    _bootstrap = None
    _open.clear()


os.register_at_fork(after_in_child=_disown_inherited)
