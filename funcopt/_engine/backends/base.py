"""What a back end is."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from funcopt._engine.ir.program import Pass

Run = Callable[[list[Any], "array[int]"], None]


class Unavailable(Exception):
    """The back end cannot serve. `reason` is a few words, and `detail` may be a compiler's."""

    def __init__(self, reason: str, remedy: str, detail: str = "") -> None:
        super().__init__(reason, remedy, detail)
        self.reason, self.remedy, self.detail = reason, remedy, detail


class Launch(NamedTuple):
    """Passes that are ready to run in order. Any number of steps may share it.

    Attributes:
        start: Makes a function with scratch memory of its own, and is quick. That function takes
            the step's tensors and their addresses, both by slot.
        sources: The generated code.
        atomic: Whether the function writes in one native call, which no signal handler can split.
    """

    start: Callable[[], Run]
    sources: Sequence[str]
    atomic: bool = False


class Backend(Protocol):
    """A module with these names."""

    TITLE: str  # what `explain` calls its kernels

    def require(self, device: torch.device) -> None:
        """Raise `Unavailable` if it can be told at once that `device` cannot be served."""

    def build(
        self, passes: Sequence[Pass], device: torch.device, constants: Sequence[int]
    ) -> Launch:
        """Do all that may fail, and touch no tensor of the step. It may raise `Unavailable`.

        `constants` has the first step's bits by slot, for a trial. Later steps may bring others.
        """
