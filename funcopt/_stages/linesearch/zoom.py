"""Finding a step that meets the strong Wolfe conditions: bracket one, then zoom in on it."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcopt._base import checks
from funcopt._base.checks import Bound, Flag, Fraction, NonNegative, PositiveInt, Scalar
from funcopt._base.pytrees import Tree
from funcopt._core import Field, GradientTransformation, describe
from funcopt._core.recipes import factory, frozen
from funcopt._distributed.groups import LEFT_OUT, checked_group
from funcopt._stages.common import new_scalars, zero_slots
from funcopt._stages.linesearch.line import Line, LineSearch, Point, shortfall


class ZoomLinesearchInfo(NamedTuple):
    """The last search's evaluations, and by how much its last one missed each condition."""

    num_linesearch_steps: Tensor
    decrease_error: Tensor
    curvature_error: Tensor


@describe(learning_rate="shared", value="shared", grad=Field("slot", exact=True), info="record")
class ScaleByZoomLinesearchState(NamedTuple):
    """The last step's length, and the loss and the gradient where it ended."""

    learning_rate: Tensor
    value: Tensor
    grad: Any
    info: ZoomLinesearchInfo


def _interpolated(low: Point, high: Point, third: Point) -> float:
    """Where a cubic through the points is least; failing that, a parabola; or else the middle."""
    with np.errstate(all="ignore"):
        # With t measured from `low`, the cubic is value + slope·t + (square + cube·t)·t².
        offsets = np.array([high.step, third.step]) - low.step
        bends = (np.array([high.value, third.value]) - low.value - low.slope * offsets) / offsets**2
        cube = (bends[0] - bends[1]) / (offsets[0] - offsets[1])
        square = bends[0] - cube * offsets[0]
        by_cubic = (np.sqrt(square**2 - 3 * cube * low.slope) - square) / (3 * cube)
        for offset, margin in ((by_cubic, 0.2), (-low.slope / (2 * bends[0]), 0.1)):
            if margin < offset / offsets[0] < 1 - margin:
                return low.step + float(offset)
    return (low.step + high.step) / 2


class _Trial(NamedTuple):
    point: Point
    width: float | None  # of the bracket that it came from
    final: bool = False  # whether it is as far as a step may go, with the loss still falling


@frozen
class Zoom(LineSearch):
    max_tries: int
    longest: Scalar
    tol: Scalar
    increase: Scalar
    slope_rtol: Scalar
    curv_rtol: Scalar
    approx_dec_rtol: Scalar | None
    precision: Scalar
    keeps_step: bool
    State = ScaleByZoomLinesearchState

    def _init(self, params: Tree) -> Tree:
        tries, rate, value, *errors = new_scalars(params, 1.0, math.inf, math.inf, math.inf)
        return self.State(rate, value, zero_slots(params), ZoomLinesearchInfo(tries, *errors))

    def _decrease_error(self, start: Point, point: Point) -> float:
        share, rise = float(self.slope_rtol), point.value - start.value
        error = shortfall(rise - share * point.step * start.slope)
        if self.approx_dec_rtol is None:
            return error
        if math.isnan(point.slope):
            return math.inf
        # Near the minimum the losses differ only by rounding, and slopes say more.
        by_slope = shortfall(point.slope - (2 * share - 1) * start.slope)
        by_value = shortfall(rise - float(self.approx_dec_rtol) * abs(start.value))
        return min(error, max(by_slope, by_value))

    def _trials(self, line: Line, step: float) -> Iterator[_Trial]:
        """The points to try, without end. Only the newest needs its gradient."""
        start = low = line.start
        while True:
            point = line.at(min(step, float(self.longest)))
            rose = low is not start and point.value >= low.value
            overshot = rose or self._decrease_error(start, point) > 0
            bracketed = overshot or point.slope >= 0
            yield _Trial(point, None, not bracketed and step >= float(self.longest))
            point = point._replace(grad=None)
            if bracketed:
                break
            low, step = point, point.step * float(self.increase)
        low, high = (low, point) if overshot else (point, low)
        third = low
        while True:
            point = line.at(_interpolated(low, high, third))
            yield _Trial(point, abs(high.step - low.step))
            point = point._replace(grad=None)
            if self._decrease_error(start, point) > 0 or point.value >= low.value:
                high, third = point, high
            elif point.slope * (high.step - low.step) >= 0:
                low, high, third = point, low, high
            else:
                low, third = point, low

    def _search(self, line: Line, state: Any) -> Any:
        start = safe = line.start  # `safe` is the best point so far at which the loss fell enough
        first = (float(state.learning_rate) or 1.0) if self.keeps_step else 1.0
        for tries, (point, width, final) in enumerate(self._trials(line, first), 1):
            decrease = self._decrease_error(start, point)
            curvature = shortfall(abs(point.slope) - float(self.curv_rtol) * abs(start.slope))
            if final or max(decrease, curvature) <= self.tol:
                break
            if decrease <= self.tol and (width is None or point.value < safe.value):
                safe = point
            narrow = width is not None and width <= self.precision and safe.step > 0
            if tries >= self.max_tries or narrow:
                point = safe if safe.step > 0 or decrease == math.inf else point
                break
        if max(decrease, curvature) > self.tol:
            self._report(line, tries, point.step)
        errors = line.scalar(decrease), line.scalar(curvature)
        return self.State(
            line.scalar(point.step),
            line.scalar(point.value),
            line.stored(point.grad, state.grad),
            ZoomLinesearchInfo(line.scalar(tries, torch.int32), *errors),
        )


@factory
def scale_by_zoom_linesearch(
    max_linesearch_steps: PositiveInt,
    max_learning_rate: Scalar | None = None,
    tol: NonNegative = 0.0,
    increase_factor: Annotated[Scalar, checks.within(above=1)] = 2.0,
    slope_rtol: Fraction = 1e-4,
    curv_rtol: Bound = 0.9,
    approx_dec_rtol: NonNegative | None = 1e-6,
    stepsize_precision: NonNegative = 1e-5,
    initial_guess_strategy: Annotated[str, checks.one_of("one", "keep")] = "keep",
    verbose: Flag = False,
    *,
    sharded_over: Any = None,
    group: Any = LEFT_OUT,
) -> GradientTransformation:
    """Scale the updates u by a step η that meets the strong Wolfe conditions.

    With φ(η) = f(p + η·u), they are φ(η) ≤ φ(0) + slope_rtol·η·φ'(0) and
    |φ'(η)| ≤ curv_rtol·|φ'(0)|. Nocedal and Wright, "Numerical Optimization", 2006, section 3.5.

    Each step takes the extras `value=` and `grad=`, the loss and its gradient at the parameters,
    and `value_fn=`, the loss as a function of them. Other extras go to `value_fn`. The search reads
    each loss on the host.

    Args:
        max_linesearch_steps: The most evaluations. After them it takes the best η at which the
            loss fell enough, or else the last η if its loss is finite, or else 0.
        max_learning_rate: The greatest η.
        tol: Slack in both conditions.
        increase_factor: Multiplies η until a suitable step is bracketed.
        slope_rtol: The share of the slope's promise that the loss must keep.
        curv_rtol: The share of the slope that may remain.
        approx_dec_rtol: Where the loss has risen by less than this share, the slope alone may meet
            the first condition (Hager and Zhang, 2006). None turns this off.
        stepsize_precision: Give up on the second condition when the bracket is this narrow.
        initial_guess_strategy: First try `"one"`, or `"keep"` the last step's η.
        verbose: Log a warning when the search fails.
        sharded_over: As for `global_norm`.
        group: The data-parallel ranks, over which each loss and gradient is averaged. In a job of
            several ranks it is needed, unless placements and `sharded_over` span the job.

    >>> def loss(params):
    ...     return (params[0] ** 2).sum()
    >>> tx = fo.chain(fo.sgd(1.0), fo.scale_by_zoom_linesearch(10))
    >>> params, grad = [torch.tensor([3.0])], [torch.tensor([6.0])]
    >>> fo.step(tx, params, grad, tx.init(params), value=9.0, grad=grad, value_fn=loss)[0]
    [tensor([0.])]
    """
    longest = math.inf if max_learning_rate is None else max_learning_rate
    return Zoom(
        verbose,
        sharded_over,
        checked_group("group", group),
        max_linesearch_steps,
        checks.number("max_learning_rate", longest, above=0, allow_inf=True),
        tol,
        increase_factor,
        slope_rtol,
        curv_rtol,
        approx_dec_rtol,
        stepsize_precision,
        initial_guess_strategy == "keep",
    )
