"""Picking how a program runs on a device, and saying so when it is not the fast way."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from funcopt._engine import cpu, portable
from funcopt._engine.programs import Program, Row

NO_COMPILER = (
    "funcopt.fuse found no C++ compiler, so it gives the same values more slowly. Install g++ or "
    "clang++ (apt install g++, or xcode-select --install), or set CXX to the path of one."
)

_warned: set[str] = set()


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def launcher(
    program: Program, rows: Sequence[Row], device: torch.device, inputs: int
) -> tuple[Callable[[list[Any], Any], None], str]:
    """A function that runs `program` on `rows`, and words for how it does."""
    if device.type in ("cuda", "xpu"):
        return portable.launcher(program, rows, device, compiled=True), "torch.compile kernel"
    reason = f"there are no kernels for {device.type}"
    if device.type == "cpu":
        try:
            return cpu.launcher(program, rows, inputs), "C++ kernel"
        except cpu.NoCompiler:
            reason = "there is no C++ compiler"
            _warn_once(NO_COMPILER)
        except NotImplementedError as error:
            reason = str(error)
            _warn_once(f"funcopt.fuse runs a rule uncompiled, and so more slowly: {reason}.")
    return portable.launcher(program, rows, device, compiled=False), f"fell back ({reason})"
