"""The error for code that a trace cannot stand for, with the stage and the line that it is in."""

import linecache
import sys
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from funcopt._base.compat.engine import FakeTensor
from funcopt._core.protocol import GradientTransformation

_LIBRARIES = ("funcopt", "torch", "optree")


class Untraceable(ValueError):
    pass


class Traced(FakeTensor):
    """What stages get in a trace. These uses of a tensor reach no operator, so they stop here."""

    def _read(self, *_: Any, **__: Any) -> NoReturn:
        raise reads_values("as a list, an array or text")

    tolist = numpy = __array__ = _read

    def __format__(self, spec: str) -> str:
        return self._read() if spec else repr(self)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        raise untraceable(
            "assigns to a tensor's `.data`", "A stage must be pure: return the new value instead."
        )


def reads_values(how: Any) -> Untraceable:
    return untraceable(
        f"reads a tensor's values in Python ({how}), which `fuse` cannot trace,",
        "Branch with funcopt.cond or torch.where, multiply by a mask in place of indexing with it, "
        "and keep numbers as tensors. Or write a plain GradientTransformation, which runs as "
        "written.",
    )


def untraceable(problem: str, remedy: str) -> Untraceable:
    stage, line = culprit()
    return Untraceable(f"{stage or 'A stage'} {problem}{line or ''}. {remedy}")


def culprit() -> tuple[str | None, str | None]:
    """The innermost stage that is running, and the last line of the user's in it."""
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
    return stage, line
