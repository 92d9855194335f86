"""Random draws. Each step takes them anew, in the order of the trace.

A generator that outlives a step goes on from where it is, and one that the step makes starts again.
To tell which is which, a step that draws is traced once more, with a mark on each generator.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from funcopt._base.compat.engine import identity_of
from funcopt._engine.trace.errors import Untraceable, stage_name, users_line

_MARK = 0x5EED_F0C0_0000_0000  # and the seeds that follow it


class _Draw:
    def __init__(self, fn: Callable[..., Any], generator: torch.Generator) -> None:
        self.fn, self.generator = fn, generator
        self.stage, self.line = stage_name(), users_line()
        self.start: torch.Tensor | None = None  # the state that the step gives the generator

    def __call__(self, *args: Any) -> Any:
        if self.start is not None:
            self.generator.set_state(self.start)
        return self.fn(*args)


class Draws:
    def __init__(self) -> None:
        self.made: list[_Draw] = []
        self._again: Iterator[_Draw] | None = None
        self._marks: dict[int, tuple[torch.Generator, int]] = {}
        self._seed = _MARK

    def add(self, fn: Callable[..., Any], given: list[Any], device: torch.device) -> Any:
        """`fn`, for a step to call. Its generator is among `given`, or is the device's own."""
        named = [x for x in given if isinstance(x, torch.Generator)] or _default(device)
        if named and self._again is None:
            self.made.append(fn := _Draw(fn, named[0]))
        elif named and self._again is not None:
            draw, generator = next(self._again), named[0]
            if identity_of(generator) == identity_of(draw.generator):
                self._check(draw)
            elif not self._is_marked(generator):
                draw.start = generator.get_state()
            self._mark(generator)
        return fn

    def classify(self, trace_again: Callable[[], Any]) -> None:
        generators = {identity_of(draw.generator): draw.generator for draw in self.made}.values()
        states = [generator.get_state() for generator in generators]
        try:
            self._again = iter(self.made)
            for generator in generators:
                self._mark(generator)
            trace_again()
            for draw in reversed(self.made):
                self._check(draw)
        finally:
            for generator, state in zip(generators, states):
                generator.set_state(state)

    def _mark(self, generator: torch.Generator) -> None:
        self._seed += 1
        self._marks[identity_of(generator)] = generator.manual_seed(self._seed), self._seed

    def _is_marked(self, generator: torch.Generator) -> bool:
        return generator.initial_seed() == self._marks.get(identity_of(generator), (None, -1))[1]

    def _check(self, draw: _Draw) -> None:
        if not self._is_marked(draw.generator):
            raise Untraceable(
                f"{draw.stage} draws{draw.line}, but the step sets the seed or state of a "
                "generator that outlives it. Make the generator where it is used, as with "
                "torch.Generator().manual_seed(0), or seed it outside the step."
            )


def _default(device: torch.device) -> list[torch.Generator]:
    if device.type == "cpu":
        return [torch.default_generator]
    module: Any = getattr(torch, device.type, None)
    generators = list(getattr(module, "default_generators", ()))
    if not generators:
        return []
    return [generators[module.current_device() if device.index is None else device.index]]
