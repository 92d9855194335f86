"""What a back end is."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from funcopt._engine.ir.program import Pass


class Unavailable(Exception):
    """The back end cannot serve. `reason` is a few words, and `detail` may be a compiler's."""

    def __init__(self, reason: str, remedy: str, detail: str = "") -> None:
        super().__init__(reason, remedy, detail)
        self.reason, self.remedy, self.detail = reason, remedy, detail


class Launch(NamedTuple):
    """Passes that are ready to run in order.

    Attributes:
        run: `run(slots, addresses)` takes the step's tensors and their addresses, both by slot.
        sources: The generated code.
        atomic: Whether `run` writes in one native call, which no signal handler can split.
    """

    run: Callable[[list[Any], "array[int]"], None]
    sources: Sequence[str]
    atomic: bool = False


class Backend(Protocol):
    """A module with these names."""

    TITLE: str  # what `explain` calls its kernels

    def require(self, device: torch.device) -> None:
        """Raise `Unavailable` if it can be told at once that `device` cannot be served."""

    def build(self, passes: Sequence[Pass], device: torch.device) -> Launch:
        """Do all that may fail, and touch no tensor of the step. It may raise `Unavailable`."""
