"""Picking a back end for each device, and saying so when it is not the fastest."""

import importlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from funcopt._engine.backends.base import Backend, Launch, Unavailable
from funcopt._engine.ir.program import Pass

NAMES = ("auto", "cpp", "triton", "torch")
_MODULES = {"cpp": "cpp.launch", "triton": "triton.launch", "torch": "foreach.launch"}
_BEST = {"cpu": "cpp", "cuda": "triton", "xpu": "triton"}

_warned: set[str] = set()


def _backend(name: str) -> Backend:
    module: Any = importlib.import_module(f"{__package__}.{_MODULES[name]}")
    return module


class Choice:
    """The back ends for one step.

    A device with no parameter only keeps counters, such as an accumulation window's position on
    the CPU. Those are not worth a compiler.
    """

    def __init__(self, name: str, devices: Iterable[torch.device], warns: bool = True) -> None:
        self.name, self._warns = name, warns
        self._names = {d: _BEST.get(d.type, "torch") if name == "auto" else name for d in devices}
        self._reasons: dict[torch.device, str] = {}
        for device, chosen in self._names.items():
            try:
                _backend(chosen).require(device)
            except Unavailable as error:
                self._step_down(device, error)

    @property
    def has_stepped_down(self) -> bool:
        return bool(self._reasons)

    def uses(self, name: str) -> bool:
        return name in self._names.values()

    def build(
        self, passes: Sequence[Pass], device: torch.device, constants: Sequence[int]
    ) -> tuple[Launch, str]:
        """And what `explain` calls it."""
        backend = _backend(self._names.get(device, "torch"))
        try:
            launch = backend.build(passes, device, constants)
        except Unavailable as error:
            self._step_down(device, error)
            return self.build(passes, device, constants)
        if (reason := self._reasons.get(device)) is not None:
            return launch, f"fallback: fell back ({reason}) to {backend.TITLE}"
        return launch, backend.TITLE

    def _step_down(self, device: torch.device, error: Unavailable) -> None:
        name, detail = self._names[device], f"\n{error.detail}" * bool(error.detail)
        if self.name != "auto":
            raise RuntimeError(
                f"backend={name!r} cannot step leaves on {device}: {error.reason}. "
                f"{error.remedy}, or pass backend='auto'.{detail}"
            ) from error
        if self._warns and error.reason not in _warned:
            _warned.add(error.reason)
            warnings.warn(
                f"funcopt.fuse uses its torch back end on {device}, which gives the same values "
                f"more slowly: {error.reason}. {error.remedy}, or pass backend='torch'.{detail}",
                RuntimeWarning,
                stacklevel=2,
            )
        self._names[device], self._reasons[device] = "torch", error.reason
