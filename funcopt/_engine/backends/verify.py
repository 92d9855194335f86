"""Trying kernels on scratch data, beside torch's own operations on the CPU."""

import itertools
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcopt._engine.backends.base import Launch
from funcopt._engine.backends.foreach import launch as foreach
from funcopt._engine.ir.program import (
    BROADCAST,
    CONSTANT,
    ELEMENTS,
    SCALAR,
    STORE,
    Kernel,
    Pass,
    Place,
    Program,
    Row,
)
from funcopt.tree._blocks import BLOCKS, NIBBLES, Grid


class _Layout(NamedTuple):
    """A trial's row: its size, its offset in memory, its grid, and its broadcasts in turn."""

    size: int
    offset: int
    grid: Grid
    broadcasts: tuple[tuple[int, int], ...]


# Several tiles and a tail that vectors can move, and then a row in which nothing is aligned.
_LAYOUTS = (
    _Layout(5280, 0, Grid(160, 128), ((8, 15), (1, 40))),
    _Layout(150, 1, Grid(75, 32), ((5, 15), (1, 25))),
)
_Along = tuple[int, int]
_NUDGE = 8
_CPU = torch.device("cpu")


class Trial:
    """Small passes that need the very kernels of some real ones, and tensors for them.

    `shrunk(run, count)` gives a layout of reductions along axes for each of a trial's two rows.
    """

    def __init__(
        self,
        passes: Sequence[Pass],
        constants: Sequence[int],
        shrunk: Callable[[int, int], tuple[_Along, ...]],
    ) -> None:
        self._shrunk, self._given = shrunk, constants
        self._constants: dict[int, int] = {}  # the bits in each of the trial's slots
        self._generator = torch.Generator().manual_seed(0)
        self._tensors: list[tuple[Tensor, int]] = []
        self._reductions: dict[
            int, int
        ] = {}  # the trial's slot for each real one that holds reductions
        self.passes = [[self._kernel(kernel) for kernel in kernels] for kernels in passes]

    def _kernel(self, kernel: Kernel) -> Kernel:
        program = kernel.program
        models: dict[object, Row] = {}  # one for each way to lay out reductions along axes
        for row in kernel.rows:
            places = zip(program.outputs, row.outputs)
            models.setdefault(
                tuple([self._shrunk(a, b) for output, (_, a, b) in places if output.along]), row
            )
        rows = [self._row(program, row, k) for row in models.values() for k in range(len(_LAYOUTS))]
        return Kernel(program, rows)

    def _new(self, size: int, dtype: torch.dtype, offset: int = 0) -> int:
        """Mostly positive values of about 1, so that most formulas are defined for them."""
        x = torch.rand(offset + size, generator=self._generator, dtype=torch.float64, device=_CPU)
        if dtype.is_floating_point:
            x += 0.25
            x[7::8] *= -1
        else:
            x = (
                x < 0.5
                if size > 1
                else x.new_full(x.shape, 3 * (offset == 0 or dtype != torch.bool))
            )
        self._tensors.append((x.to(dtype), offset))
        return len(self._tensors) - 1

    def _zeros(self, size: int) -> int:
        self._tensors.append((torch.zeros(size, dtype=torch.float64, device=_CPU), 0))
        return len(self._tensors) - 1

    def _row(self, program: Program, model: Row, number: int) -> Row:
        size, offset, grid, broadcasts = _LAYOUTS[number]
        patterns = itertools.cycle(broadcasts)
        size = 1 if program.single else size
        inputs: list[Place] = []
        read = {}
        for (kind, dtype), place in zip(program.inputs, model.inputs):
            if kind == SCALAR and place[0] in self._reductions:
                place = self._reductions[place[0]], 0, 0
            elif kind in (SCALAR, ELEMENTS):
                read[place[0]] = slot = self._new(size if kind == ELEMENTS else 1, dtype, offset)
                place = slot, 0, 0
            elif kind in (BLOCKS, NIBBLES):
                read[place[0]] = slot = self._new(_stored(size, grid, kind), dtype)
                place = slot, *grid
            elif kind == BROADCAST:
                run, count = next(patterns)
                place = self._new(count, dtype), run, count
            elif kind == CONSTANT:
                self._constants[slot := self._zeros(0)] = self._given[place[0]]
                place = slot, 0, 0
            inputs.append(place)
        outputs: list[Place] = []
        for (action, node, along), (slot, a, b) in zip(program.outputs, model.outputs):
            if action == STORE:
                dtype, length = (
                    program.nodes[node].dtype,
                    _stored(size, grid, program.nodes[node].op),
                )
                outputs.append(
                    (read[slot] if slot in read else self._new(length, dtype, offset), 0, 0)
                )
            elif along:
                run, count = self._shrunk(a, b)[number]
                outputs.append((self._zeros(count), run, count))
            else:
                self._reductions[slot] = self._reductions.get(slot) or self._zeros(1)
                outputs.append((self._reductions[slot], 0, 0))
        return Row(size, inputs, outputs)

    def _results(self, launch: Launch, device: torch.device, nudge: int = 0) -> list[Tensor]:
        """The tensors after a run, with every float that goes in moved by `nudge` last places."""
        given = [
            (_nudged(x, nudge * (-1) ** k), offset) for k, (x, offset) in enumerate(self._tensors)
        ]
        slots = [x.to(device, copy=True)[offset:] for x, offset in given]
        addresses = array("q", [x.data_ptr() for x in slots])
        for slot, bits in self._constants.items():
            addresses[slot] = bits + nudge * (-1) ** slot
        launch.start()(slots, addresses)
        return [x.cpu() for x in slots]

    def mismatch(self, launch: Launch, device: torch.device) -> str | None:
        """What differs when `launch` runs the trial's passes, by more than rounding explains."""
        plain = foreach.build(self.passes, _CPU, ())
        references = zip(*[self._results(plain, _CPU, nudge) for nudge in (0, _NUDGE, -_NUDGE)])
        for found, (wanted, *others) in zip(self._results(launch, device), references):
            if wanted.is_floating_point():
                slack = max(1e-4, 2 * torch.finfo(wanted.dtype).eps)
                same = found.isclose(wanted, rtol=slack, atol=slack / 10, equal_nan=True)
                for other in others:  # a formula with a step or a cancellation magnifies rounding
                    same |= (found - wanted).abs() <= 2 * (other - wanted).abs()
            else:
                same = (found == wanted) | (others[0] != wanted) | (others[1] != wanted)
            if (wrong := (~same).nonzero().flatten().tolist())[len(same) // 1000 :]:
                got, due = found[wrong[0]].item(), wanted[wrong[0]].item()
                return (
                    f"{len(wrong)} of {len(same)} {wanted.dtype} values differ: {got}, not {due}."
                )
        return None


def _stored(size: int, grid: Grid, kind: str) -> int:
    return size // grid.width * grid.stored(kind) if kind in (BLOCKS, NIBBLES) else size


def _nudged(x: Tensor, places: int) -> Tensor:
    wide = x.dtype in (torch.float32, torch.float64)
    return x * (1 + places * torch.finfo(x.dtype).eps) if wide else x
