"""Errors that name the stage, and the user's line in it."""

import linecache
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from funcopt._core.protocol import running_stages

_LIBRARIES = {"funcopt", "torch", "optree", "numpy", *sys.stdlib_module_names}


class Untraceable(ValueError):
    """Raised with the problem and its remedy. `locate` then makes a message of them."""


class ShapeDependsOnValues(Untraceable):
    """The formula may still run as written."""


class AsWritten(Exception):
    """The engine leaves a pure call to the code as written. Its argument says why.

    If it `has_parts`, the engine may still take some of the stages, one by one.
    """

    def __init__(self, reason: str, has_parts: bool = True) -> None:
        super().__init__(reason)
        self.has_parts = has_parts


class NoRehearsal(Exception):
    """The step communicates or draws random numbers, so one more of it would be noticed."""


def reads_values(how: Any, kind: type[Untraceable] = Untraceable) -> Untraceable:
    return kind(
        f"reads a tensor's values in Python ({how}), which `fuse` cannot trace,",
        "Branch with funcopt.cond or torch.where, multiply by a mask in place of indexing with it, "
        "and keep numbers as tensors, which torch.stack joins. Or write a plain "
        "GradientTransformation, which runs as written.",
    )


def writes_input(how: Any) -> Untraceable:
    return Untraceable(
        f"changes an input, or a tensor that it holds, in place ({how})",
        "A stage must be pure: work on a `.clone()`, and return the new value.",
    )


def keeps_tensor() -> Untraceable:
    return Untraceable(
        "uses a tensor that it made from its arguments in an earlier call, and kept in Python,",
        "Keep it in the stage's state, or make it anew in each call.",
    )


def stage_name() -> str:
    """That of the innermost stage that is running."""
    if not (stages := running_stages()):
        return "A stage"
    return repr(stages[-1]) if hasattr(stages[-1], "_functions") else type(stages[-1]).__name__


def _users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost line that is no library's, short of the call that began the trace."""
    for frame, number in frames:
        module, path = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if module.startswith("funcopt._engine.runtime"):
            break
        if module.partition(".")[0] not in _LIBRARIES:
            text = linecache.getline(path, number).strip()
            return f" at {Path(path).name}:{number}" + f" (`{text}`)" * bool(text)
    return ""


def locate(error: Exception) -> None:
    """Make an error of the trace say where it was raised."""
    line = _users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    if isinstance(error, Untraceable) and len(error.args) == 2:
        error.args = (f"{stage_name()} {error.args[0]}{line}. {error.args[1]}",)
    elif line and running_stages():
        error.add_note(f"`fuse` was tracing {stage_name()}{line}.")


def users_line() -> str:
    """The one that is being traced."""
    return _users_line(traceback.walk_stack(sys._getframe()))


def located(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, whose errors at any later step name the stage and the line that are being traced."""
    place = f"{stage_name()} failed{users_line()}"

    def run(*args: Any) -> Any:
        try:
            return fn(*args)
        except (RuntimeError, IndexError, ValueError) as error:
            error.args = (f"{place}: {error}",)
            raise

    return run
