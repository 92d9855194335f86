"""Keeping Python's signal handlers out of the writes that end a step.

Python runs handlers between bytecodes, so one native call needs nothing from here. Triton's
launcher, DTensor's dispatch and the torch back end are Python, and cannot be resumed or undone.
Blocking signals would not help: another thread would take them, and Python would still hear of it.
"""

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each result, slowly
import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_NUMBERS = sorted(_signal.valid_signals())
# Setting a handler also resets the system's flags for the signal, and drops a handler in C, such as
# faulthandler's. So the system's record is saved and put back, as bytes that are never read.
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_int64 * 64


def uninterrupted(work: Callable[..., T], *args: Any) -> T:
    """`work(*args)`. The handlers of signals that arrive meanwhile run when it has ended."""
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        return work(*args)
    arrived: dict[int, Any] = {}
    handlers = {n: h for n, h in zip(_NUMBERS, map(_signal.getsignal, _NUMBERS)) if callable(h)}
    swapped: list[tuple[int, Any, Any]] = []
    try:
        for number, handler in handlers.items():
            _sigaction(number, None, action := _Action())
            swapped.append((number, handler, action))
            _signal.signal(number, arrived.__setitem__)
        return work(*args)
    finally:
        try:
            _release(swapped, handlers, arrived)
        except BaseException:
            _finish(swapped, handlers, arrived)
            raise


def _release(swapped: list[Any], handlers: dict[int, Any], arrived: dict[int, Any]) -> None:
    """Put the handlers back and run those that are due. If one raises, this can be resumed."""
    while swapped:
        number, handler, action = swapped[-1]
        _signal.signal(number, handler)
        _sigaction(number, action, None)
        del swapped[-1]
    for number, frame in list(arrived.items()):
        del arrived[number]
        handlers[number](number, frame)


def _finish(*pending: Any) -> None:
    try:
        _release(*pending)
    except BaseException:
        _finish(*pending)
        raise
