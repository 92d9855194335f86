"""Shortening a step until the loss falls enough."""

import math
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks
from funcopt._base.checks import Flag, Fraction, NonNegative, NonNegativeInt, Scalar
from funcopt._base.pytrees import MaskedNode, Tree
from funcopt._core import Field, GradientTransformation, describe
from funcopt._core.recipes import factory, frozen
from funcopt._distributed.groups import LEFT_OUT, checked_group
from funcopt._stages.common import new_scalars, zero_slots
from funcopt._stages.linesearch.line import Line, LineSearch, shortfall


class BacktrackingLinesearchInfo(NamedTuple):
    """The last search's evaluations, and by how much its last one missed the condition."""

    num_linesearch_steps: Tensor
    decrease_error: Tensor


@describe(learning_rate="shared", value="shared", grad=Field("slot", exact=True), info="record")
class ScaleByBacktrackingLinesearchState(NamedTuple):
    """The last step's length, and the loss and, with `store_grad`, the gradient where it ended."""

    learning_rate: Tensor
    value: Tensor
    grad: Any
    info: BacktrackingLinesearchInfo


@frozen
class Backtracking(LineSearch):
    retries: int
    slope_rtol: Scalar
    decrease: Scalar
    increase: Scalar
    longest: Scalar
    atol: Scalar
    rtol: Scalar
    store_grad: bool
    State = ScaleByBacktrackingLinesearchState

    def _init(self, params: Tree) -> Tree:
        tries, rate, value, error = new_scalars(params, 1.0, math.inf, math.inf)
        grad = zero_slots(params) if self.store_grad else MaskedNode()
        return self.State(rate, value, grad, BacktrackingLinesearchInfo(tries, error))

    def _search(self, line: Line, state: Any) -> Any:
        longest, start = float(self.longest), line.start
        # A search that found no finite loss took no step, and 0 would never grow.
        step = min(float(self.increase) * (float(state.learning_rate) or 1.0), longest)
        ceiling = (1 + math.copysign(float(self.rtol), start.value)) * start.value
        slope = float(self.slope_rtol) * start.slope
        for tries in range(1, self.retries + 2):
            if self.store_grad:
                found, gradient = line.value_and_gradient(step)
            value = float(found) if self.store_grad else line.value(step)
            error = shortfall(value - ceiling - step * slope)
            if error <= self.atol or tries > self.retries:
                break
            step *= float(self.decrease)
        grad = state.grad
        if error == math.inf:
            step, value = 0.0, start.value
        if self.store_grad:
            grad = line.stored(start.grad if error == math.inf else gradient(), grad)
        if error > self.atol:
            self._report(line, tries, step)
        info = BacktrackingLinesearchInfo(line.scalar(tries, torch.int32), line.scalar(error))
        return self.State(line.scalar(step), line.scalar(value), grad, info)


@factory
def scale_by_backtracking_linesearch(
    max_backtracking_steps: NonNegativeInt,
    slope_rtol: Fraction = 1e-4,
    decrease_factor: Annotated[Scalar, checks.within(above=0, at_most=1)] = 0.8,
    increase_factor: Annotated[Scalar, checks.within(above=0, allow_inf=True)] = 1.5,
    max_learning_rate: Annotated[Scalar, checks.within(above=0, allow_inf=True)] = 1.0,
    atol: NonNegative = 0.0,
    rtol: NonNegative = 0.0,
    store_grad: Flag = False,
    verbose: Flag = False,
    *,
    sharded_over: Any = None,
    group: Any = LEFT_OUT,
) -> GradientTransformation:
    """Scale the updates u by a step η that meets Armijo's condition.

    The condition is f(p + η·u) ≤ f(p) + rtol·|f(p)| + slope_rtol·η·⟨u, ∇f(p)⟩ + atol. It takes
    the same extras as `scale_by_zoom_linesearch`. Vaswani et al., "Painless Stochastic Gradient:
    Interpolation, Line-Search, and Convergence Rates", 2019.

    Args:
        max_backtracking_steps: How often η may shrink. The last η is taken if its loss is finite.
        slope_rtol: The share of the slope's promise that the loss must keep.
        decrease_factor: Multiplies η after each failure.
        increase_factor: Multiplies the last step's η, to give the first try.
        max_learning_rate: The greatest η.
        atol: Slack in the condition.
        rtol: Slack in the condition, relative to the loss's magnitude.
        store_grad: Keep the gradient at the new parameters, for `value_and_grad_from_state`.
        verbose: Log a warning when the search fails.
        sharded_over: As for `global_norm`.
        group: As for `scale_by_zoom_linesearch`.

    >>> def loss(params):
    ...     return (params[0] ** 2).sum()
    >>> tx = fo.chain(fo.sgd(1.0), fo.scale_by_backtracking_linesearch(10, decrease_factor=0.5))
    >>> params, grad = [torch.tensor([3.0])], [torch.tensor([6.0])]
    >>> fo.step(tx, params, grad, tx.init(params), value=9.0, grad=grad, value_fn=loss)[0]
    [tensor([0.])]
    """
    return Backtracking(
        verbose,
        sharded_over,
        checked_group("group", group),
        max_backtracking_steps,
        slope_rtol,
        decrease_factor,
        increase_factor,
        max_learning_rate,
        atol,
        rtol,
        store_grad,
    )
