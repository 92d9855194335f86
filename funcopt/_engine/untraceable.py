"""The error for code that a trace cannot stand for, with the stage and the line that it is in."""

import linecache
import sys
from pathlib import Path
from typing import Any

from funcopt._core.protocol import GradientTransformation

_LIBRARIES = ("funcopt", "torch", "optree")


class Untraceable(ValueError):
    pass


def untraceable(problem: str, remedy: str) -> Untraceable:
    frame: Any = sys._getframe()
    line = stage = None
    while frame is not None and stage is None:
        is_users = str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES
        if line is None and is_users:
            path, number = frame.f_code.co_filename, frame.f_lineno
            text = linecache.getline(path, number).strip()
            line = f" at {Path(path).name}:{number}" + f" (`{text}`)" * bool(text)
        if isinstance(owner := frame.f_locals.get("self"), GradientTransformation):
            stage = repr(owner) if hasattr(owner, "_functions") else type(owner).__name__
        frame = frame.f_back
    return Untraceable(f"{stage or 'A stage'} {problem}{line or ''}. {remedy}")
