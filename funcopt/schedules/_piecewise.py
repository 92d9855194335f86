"""Schedules that pass through given values: step decay, interpolation and one-cycle."""

import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from funcopt._base import checks
from funcopt._base.checks import Scalar
from funcopt._core.recipes import factory, frozen
from funcopt.schedules._base import Schedule

Knot = tuple[float, Scalar]


@frozen
class Piecewise(Schedule):
    """A curve through `(step, value)` knots. Of knots at one step, the last holds from there."""

    shape: str
    knots: tuple[Knot, ...]

    def at(self, steps: Tensor) -> Tensor:
        zero = torch.zeros_like(steps)
        value = zero + self.knots[-1][1]
        for (begin, start), (finish, end) in reversed(list(itertools.pairwise(self.knots))):
            if finish > begin:
                done = zero if self.shape == "constant" else (steps - begin) / (finish - begin)
                done = (1 - torch.cos(done * math.pi)) / 2 if self.shape == "cosine" else done
                value = torch.where(steps < finish, done * (end - start) + start, value)
        return value


def _fixed(name: str, value: Any, **limits: Any) -> float:
    if isinstance(value, Tensor):
        raise TypeError(f"`{name}` places a boundary, so it must be a Python number, not a tensor.")
    return checks.number(name, value, **limits)


def _knots(init_value: Scalar, boundaries_and_scales: Any) -> tuple[Knot, ...]:
    name = "boundaries_and_scales"
    scales = {} if boundaries_and_scales is None else boundaries_and_scales
    if not isinstance(scales, Mapping):
        raise TypeError(f"`{name}` is {scales!r}. Pass a dict such as {{1000: 0.1, 2000: 0.1}}.")
    steps = {key: _fixed(f"a key of {name}", key, at_least=0) for key in scales}
    knots: list[Knot] = [(0, checks.number("init_value", init_value))]
    for key in sorted(steps):
        scale = checks.non_negative(f"{name}[{key}]", scales[key])
        knots.append((steps[key], knots[-1][1] * scale))
    return tuple(knots)


@factory
def piecewise_constant_schedule(
    init_value: Scalar, boundaries_and_scales: Mapping[int, Scalar] | None = None
) -> Schedule:
    """`init_value`, times the scale of every boundary that has been reached.

    >>> [fo.piecewise_constant_schedule(1.0, {1: 0.5, 3: 0.5})(t) for t in range(4)]
    [1.0, 0.5, 0.5, 0.25]
    """
    return Piecewise("constant", _knots(init_value, boundaries_and_scales))


@factory
def piecewise_interpolate_schedule(
    interpolate_type: Annotated[Literal["linear", "cosine"], checks.one_of("linear", "cosine")],
    init_value: Scalar,
    boundaries_and_scales: Mapping[int, Scalar] | None = None,
) -> Schedule:
    """`piecewise_constant_schedule`'s values at the boundaries, joined by lines or half cosines.

    >>> [fo.piecewise_interpolate_schedule("linear", 1.0, {2: 3.0})(t) for t in range(4)]
    [1.0, 2.0, 3.0, 3.0]
    """
    return Piecewise(interpolate_type, _knots(init_value, boundaries_and_scales))


def _cycle(steps: Any, peak: Any, pct_start: Any, div: Any, final_div: Any) -> list[Knot]:
    """The start, the peak and the end of one cycle."""
    total = checks.integer("transition_steps", steps, at_least=1)
    top = int(_fixed("pct_start", pct_start, at_least=0, at_most=1) * total)
    peak = checks.number("peak_value", peak)
    first = peak / checks.number("div_factor", div, above=0)
    last = first / checks.number("final_div_factor", final_div, above=0)
    return [(0, first), (top, peak), (total, last)]


@factory
def linear_onecycle_schedule(
    transition_steps: int,
    peak_value: Scalar,
    pct_start: float = 0.3,
    pct_final: float = 0.85,
    div_factor: Scalar = 25.0,
    final_div_factor: Scalar = 1e4,
) -> Schedule:
    """One cycle of three straight lines: up to the peak, back down, and on to almost zero.

    It starts at peak / `div_factor`, peaks at the fraction `pct_start` of the steps, is back at
    `pct_final`, and ends `final_div_factor` times lower still. Smith and Topin,
    "Super-Convergence: Very Fast Training of Neural Networks Using Large Learning Rates", 2017.

    >>> cycle = fo.linear_onecycle_schedule(8, 1.0, 0.25, 0.75, div_factor=4, final_div_factor=2)
    >>> [cycle(t) for t in (0, 2, 6, 8)]
    [0.25, 1.0, 0.25, 0.125]
    """
    start, peak, end = _cycle(transition_steps, peak_value, pct_start, div_factor, final_div_factor)
    back = int(_fixed("pct_final", pct_final, at_least=pct_start, at_most=1) * end[0])
    return Piecewise("linear", (start, peak, (back, start[1]), end))


@factory
def cosine_onecycle_schedule(
    transition_steps: int,
    peak_value: Scalar,
    pct_start: float = 0.3,
    div_factor: Scalar = 25.0,
    final_div_factor: Scalar = 1e4,
) -> Schedule:
    """One cycle of two half cosines: up to the peak, and down to almost zero.

    The arguments and the paper are `linear_onecycle_schedule`'s.

    >>> cycle = fo.cosine_onecycle_schedule(8, 1.0, 0.25, div_factor=4, final_div_factor=2)
    >>> [cycle(t) for t in (0, 2, 8)]
    [0.25, 1.0, 0.125]
    """
    knots = _cycle(transition_steps, peak_value, pct_start, div_factor, final_div_factor)
    return Piecewise("cosine", tuple(knots))
