"""Ends the connections that a program leaves open.

A connection ends when its object is collected or its process exits. That is a clean leave, unless
the process fails: the other workers must then not go on without it. Python does not tell its exit
status, and collects the locals of `main()` before it has one. So the native module postpones each
goodbye until the C library reports the status, or the process has gone on for a second. This module
tells it what the interpreter is doing.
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
from typing import Literal, NoReturn

from . import _native
from .errors import Error

End = Literal["collected", "exiting", "failed"]
Release = Callable[[End], None]

_open: dict[int, tuple[weakref.ref[object], Release]] = {}
_numbers = itertools.count()
# In a child of `multiprocessing`: the frame that runs its target and works out its exit code.
_bootstrap: FrameType | None = None
_is_exiting = False


def watch(owner: object, release: Release) -> None:
    """Calls `release` once, when `owner` is collected or this process exits."""
    _adopt_child_process()
    number = next(_numbers)
    _open[number] = weakref.ref(owner, lambda _: _on_collection(number)), release


def is_clean(exception: BaseException | None) -> bool:
    """Whether a block or a process that ends with `exception` has done its work."""
    if isinstance(exception, SystemExit):
        return exception.code is None or (isinstance(exception.code, int) and exception.code == 0)
    return exception is None or isinstance(exception, GeneratorExit)


def _is_failing() -> bool:
    if _bootstrap is not None and _bootstrap.f_locals.get("exitcode"):
        return True
    # The interpreter keeps an uncaught exception here. An interactive one then carries on.
    return getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1")


def _release(number: int, end: End) -> None:
    if entry := _open.pop(number, None):
        try:
            entry[1](end)
        except Error as error:
            warnings.warn(f"while closing: {error}", RuntimeWarning, stacklevel=1)


def _on_collection(number: int) -> None:
    if _is_failing():
        return _release(number, "failed")
    if not _is_exiting:
        # The latest handler runs first, and the program's own may be slow.
        atexit.unregister(_begin_exit)
        atexit.register(_begin_exit)
    # When the interpreter disposes of a SystemExit, no frame is below the reference's callback.
    has_main_ended = _is_in_script() and sys._getframe(1).f_back is None
    _release(number, "exiting" if has_main_ended else "collected")


def _is_in_script() -> bool:
    """Whether this is the main thread of a Python that is neither embedded nor interactive."""
    is_main = threading.get_ident() == threading.main_thread().ident
    return is_main and bool(sys.orig_argv) and not hasattr(sys, "ps1")


def _begin_exit() -> None:
    global _is_exiting
    _is_exiting = True
    multiprocessing = sys.modules.get("multiprocessing")
    children = multiprocessing.active_children() if multiprocessing else []
    # The exit joins these, and they may be waiting for this process to leave.
    _native.begin_exit(any(not child.daemon for child in children))


@atexit.register
def _at_exit() -> None:
    if _is_failing():
        # After a KeyboardInterrupt the interpreter ends by the signal, and so without a status.
        return _end_all()
    # Latest first, so that a client goes before its embedded server.
    for number in sorted(_open, reverse=True):
        _release(number, "exiting")
    _begin_exit()


def _end_all() -> None:
    """Ends every connection of a process whose outcome is known."""
    clean = is_clean(sys.exc_info()[1]) and not _is_failing()
    for number in sorted(_open, reverse=True):
        _release(number, "exiting" if clean else "failed")
    _native.say_goodbyes(clean)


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
    global _bootstrap, _is_exiting
    _bootstrap, _is_exiting = None, False
    _open.clear()


def _exit(status: int) -> NoReturn:
    """Exits without clean-up, except that the collected connections of a success leave cleanly."""
    if status == 0:
        _native.hasten_goodbyes()
    _exit_at_once(status)


os.register_at_fork(after_in_child=_disown_inherited)
# This is how forked children end, and it runs no handler of Python's or of the C library's.
_exit_at_once, os._exit = os._exit, _exit
