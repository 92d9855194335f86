"""Moving averages of the updates, and of the parameters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import Dtype, Flag, Scalar, ScalarOrSchedule
from funcopt._base.pytrees import Params, Tree, Updates
from funcopt._core import Field, GradientTransformation, Properties, Stage, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import PerElement, each, slot_tree
from funcopt._stages.rounding import nearest
from funcopt.schedules._base import ReadsSchedules, value_at
from funcopt.tree import _validate


@describe(count="counter", ema=Field("slot", unbiased=True))
class EmaState(NamedTuple):
    """The steps taken, and the moving average before its bias correction."""

    count: Tensor  # type: ignore[assignment]
    ema: Any


@frozen
class Ema(PerElement):
    decay: Scalar
    debias: bool
    dtype: torch.dtype | None
    State = EmaState

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.dtype

    def shared(self, count: Any) -> Any:
        return 1 / numerics.bias_correction(self.decay, count) if self.debias else None

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, average: Tensor) -> Any:
        average = numerics.moving_average(average, grad, self.decay)
        return average * shared if self.debias else average, average


@factory
def ema(
    decay: Scalar, debias: Flag = True, accumulator_dtype: Dtype = None
) -> GradientTransformation:
    """An exponential moving average: e ← decay·e + (1 - decay)·g.

    The update is e / (1 - decayᵗ), or e without `debias`. To average parameters, see
    `average_weights`.

    >>> tx, grads = fo.ema(0.75, debias=False), [torch.ones(1)]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([0.2500])]
    """
    return Ema(
        checks.decay("decay", decay) if debias else checks.fraction("decay", decay),
        debias,
        accumulator_dtype,
    )


@describe(average_count="counter", average=Field("slot", exact=True, follows=True))
class AverageWeightsState(NamedTuple):
    """The steps taken, and the moving average of the parameters."""

    average_count: Tensor
    average: Any


@frozen
class AverageWeights(ReadsSchedules, Stage):
    """It is no `Rule`, since one of those cannot see the dtype in which its parameter lands."""

    decay: ScalarOrSchedule
    State = AverageWeightsState
    needs_params = True
    properties = Properties(
        keeps_bound=False, keeps_updates=True, tracks_params=True, skips_none=True, per_leaf=True
    )

    def init(self, params: Params) -> Any:
        count = numerics.zero_count(numerics.device_of(pytrees.leaves(params)))
        return self.State(count, slot_tree(numerics.state_copy, params))

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        given, spec = pytrees.flatten(updates)
        old = _validate.slots(state, "average", given, spec)
        rest = numerics.complement(value_at(self.decay, state.average_count))
        share = numerics.per_kind(lambda leaf: numerics.scalar_for(rest, leaf))

        def follow(average: Tensor, param: Tensor) -> Tensor:
            landed = numerics.promote(param)
            return numerics.towards(numerics.cast(average, landed.dtype), landed, share(landed))

        def land(update: Tensor, param: Tensor, average: Tensor) -> Tensor:
            landed = numerics.promote(param) + update
            is_narrow = numerics.is_narrow(param)
            return follow(average, nearest(landed, param.dtype) if is_narrow else landed)

        weights = pytrees.leaves(params)
        idle = [x if u is None and isinstance(x, Tensor) else None for u, x in zip(given, old)]
        new = pytrees.overlay(each(follow, idle, weights), old)
        new = pytrees.overlay(each(land, given, weights, old), new)
        count = numerics.safe_increment(state.average_count)
        return updates, self.State(count, pytrees.unflatten(spec, new))


@factory
def average_weights(decay: ScalarOrSchedule) -> GradientTransformation:
    """Keep a moving average of the new parameters: a ← decay·a + (1 - decay)·p.

    Put it last in the chain, after any rounding. It leaves the updates as they are. The average
    starts at the parameters, and is at least float32. Read it with `averaged_params`, or put it
    into the model with `Optimizer.eval`. Polyak and Juditsky, "Acceleration of Stochastic
    Approximation by Averaging", 1992.

    Inside or after `accumulate`, it moves once a window. Inside or after a guard, it stays as it is
    on a skipped step. At any other it follows every leaf, even one whose gradient is None.

    Args:
        decay: A number from 0 to 1, a 0-d tensor or a schedule. `lambda t: t / (t + 1)` gives the
            plain mean of the parameters after each step.

    >>> tx, params = fo.chain(fo.sgd(1.0), fo.average_weights(0.75)), [torch.zeros(1)]
    >>> params, state = fo.step(tx, params, [torch.tensor([-4.0])], tx.init(params))
    >>> params, fo.averaged_params(state)
    ([tensor([4.])], [tensor([1.])])
    """
    return AverageWeights(decay if callable(decay) else checks.fraction("decay", decay))


def averages_in(node: Any) -> list[Tree]:
    """The average of each `average_weights` in a state, in the order of the stages."""
    return [x.average for _, x in pytrees.walk(node) if isinstance(x, AverageWeightsState)]


def _merged(first: Tree, second: Tree) -> Tree:
    if pytrees.is_masked(first) or pytrees.is_masked(second):
        return first if pytrees.is_masked(second) else second
    if isinstance(first, dict) and isinstance(second, dict):  # an `Optimizer`'s groups differ
        return first | {k: _merged(first[k], x) if k in first else x for k, x in second.items()}
    return pytrees.map_fields(lambda _, later, earlier: _merged(earlier, later), second, first)


def averaged_params(state: Tree) -> Params:
    """The average that `average_weights` keeps, from the state of any chain that holds it.

    The tensors are the state's own, so they are at least float32, and a step that donates the state
    overwrites them. A leaf that is not averaged, being masked or frozen, is a `MaskedNode`. Of two
    averages of one leaf this gives the later; for the other, pass its part of the state.

    >>> tx = fo.chain(fo.adam(0.1), fo.masked(fo.average_weights(0.9), fo.match("w")))
    >>> fo.averaged_params(tx.init({"b": torch.ones(1), "w": torch.ones(1)}))
    {'b': MaskedNode(), 'w': tensor([1.])}
    """
    found = averages_in(state)
    if not found:
        raise ValueError(
            f"`state`, a {type(state).__name__}, holds no average of the parameters. End the chain "
            "with average_weights(decay), and pass its state, or `optimizer.chain_state`."
        )
    merged = found[0]
    for average in found[1:]:
        merged = _merged(merged, average)
    return merged
