"""Schedule-free training: averaging the iterates takes the place of a decaying rate."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from funcopt import _checks, _leafwise, _numerics, _trees, _validate
from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._core import (
    Context,
    GradientTransformation,
    check_stage,
    factory,
    frozen,
    slot_tree,
)
from funcopt._descriptions import describe
from funcopt._numerics import beside, cast, promote
from funcopt._properties import CONTRACTS, RESHAPES, Properties, combined
from funcopt._transforms.rounding import nearest
from funcopt._trees import Tree
from funcopt._wrapper import Wrapper
from funcopt._wrappers.accumulate import AccumulateState
from funcopt._wrappers.multi_steps import ApplyEvery, MultiStepsState
from funcopt.schedules._base import is_user_code, value_at

Params = TypeVar("Params")

_WINDOW_STATES = [cls.__name__ for cls in (AccumulateState, ApplyEvery, MultiStepsState)]


@describe(
    b1="record",
    weight_sum="shared",
    step_count="counter",
    max_lr="shared",
    base_optimizer_state="inner",
)
class ScheduleFreeState(NamedTuple):
    """The base optimizer's state and iterate `z`, and what weighs each iterate in the average."""

    b1: Tensor
    weight_sum: Tensor
    step_count: Tensor
    max_lr: Tensor
    base_optimizer_state: Any
    z: Any


def _held(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as a slot of `dtype` will hold it."""
    narrow = dtype in (torch.bfloat16, torch.float16)
    return nearest(cast(x, torch.float32), dtype) if narrow else cast(x, dtype)


@frozen
class ScheduleFree(Wrapper):
    inner: GradientTransformation
    rate: ScalarOrSchedule
    b1: Scalar
    power: Scalar
    dtype: torch.dtype | None
    State = ScheduleFreeState
    needs_params = True
    _before, _after = CONTRACTS, RESHAPES

    @property
    def properties(self) -> Properties:  # type: ignore[override]
        return combined([super().properties], follows_rate="rate")

    @property
    def _calls_user_code(self) -> bool:
        return is_user_code(self.rate)

    def _init(self, params: Tree) -> Tree:
        leaves = _trees.leaves(params)
        dtype, device = _numerics.record_dtype(leaves), _numerics.device_of(leaves)
        b1, total, rate = [_numerics.as_scalar(x, dtype, device) for x in (self.b1, 0.0, 0.0)]
        z = slot_tree(lambda p: _numerics.state_copy(p, self.dtype), params)
        first = _numerics.zero_count(device) + 1
        inner = self.inner._init(params)
        if _has_window(inner):
            raise _holds_back(self.inner)
        return self.State(b1, total, first, rate, inner, z)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        dtype, device = state.max_lr.dtype, state.max_lr.device
        # `step_count` starts at 1, and the base optimizer reads its rate from 0.
        rate = _numerics.as_scalar(value_at(self.rate, state.step_count - 1), dtype, device)
        max_lr = torch.maximum(state.max_lr, rate)
        weight = max_lr**self.power
        total = cast(state.weight_sum + weight, dtype)
        share = weight / total.masked_fill(total == 0, 1)
        gain = 1 - self.b1 * (1 - share)

        # x ← x + share·(z - x) and y = b1·x + (1 - b1)·z, solved for the change in y.
        def move(step: Tensor, y: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
            z = promote(old)
            new = z + step
            if old.dtype != step.dtype:  # move by what z can hold, so that x stays its average
                new = _held(new, old.dtype)
                step = new - z
            update = (z - promote(y)) * beside(share, z) + step * beside(gain, z)
            return cast(update, _numerics.working_dtype(y.dtype)), cast(new, old.dtype)

        updates, inner = ctx.run(self.inner, updates, state.base_optimizer_state, params)
        steps, spec = _trees.flatten(updates)
        old = _validate.slots(state, "z", steps, spec)
        moves, z = _leafwise.map_rows(move, 2, steps, _trees.leaves(params), old)
        return _trees.unflatten(spec, moves), self.State(
            _numerics.as_scalar(self.b1, dtype, device),
            total,
            _numerics.safe_increment(state.step_count),
            max_lr,
            inner,
            _trees.unflatten(spec, _leafwise.overlay(z, old)),
        )


def _holds_back(inner: GradientTransformation) -> ValueError:
    return ValueError(
        f"`base_optimizer` is {inner!r}, which holds gradients back, so the average would move "
        "between its steps. Put the accumulation outside schedule_free."
    )


def _has_window(state: Any) -> bool:
    """The state shows what a stage from optax, or a user's wrapper around ours, does not say."""
    if type(state).__name__ in _WINDOW_STATES:
        return True
    below = _trees.children(state)
    return below is not None and any([_has_window(child) for child in below[1]])


@factory
def schedule_free(
    base_optimizer: GradientTransformation,
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    weight_lr_power: Scalar = 2.0,
    state_dtype: torch.dtype | None = None,
) -> GradientTransformation:
    """Train with no decay of the rate, by averaging the iterates of `base_optimizer`.

    The base optimizer moves z, x is a weighted average of all z so far, and the parameters hold
    y = b1·x + (1 - b1)·z, where gradients are taken. Evaluate and ship x, which
    `schedule_free_eval_params` gives. Defazio and others, "The Road Less Scheduled", 2024.

    z begins as a copy of the parameters, so load any weights before `init`. To differentiate
    through that copy, use torch.func, or give `init` a `clone()` of each parameter.

    Args:
        base_optimizer: A whole optimizer, with its rate and with no momentum.
        learning_rate: That same rate. Here it only weighs the iterates.
        b1: Plays the part of momentum. It must be above 0.
        weight_lr_power: Each z weighs the largest rate up to its own step, to this power.
        state_dtype: The dtype in which z is stored; by default the leaf's, but at least float32.

    >>> tx, params = fo.contrib.schedule_free(fo.sgd(0.1), 0.1), [torch.ones(1)]
    >>> params, state = fo.step(tx, params, [torch.ones(1)], tx.init(params))
    >>> fo.step(tx, params, [torch.ones(1)], state)[0]
    [tensor([0.8450])]
    """
    inner = check_stage("base_optimizer", base_optimizer)
    if inner.properties.accumulates:
        raise _holds_back(inner)
    return ScheduleFree(
        inner,
        _checks.rate("learning_rate", learning_rate),
        _checks.number("b1", b1, above=0, at_most=1),
        _checks.non_negative("weight_lr_power", weight_lr_power),
        _checks.dtype("state_dtype", state_dtype),
    )


def _states(node: Any) -> Iterator[ScheduleFreeState]:
    if type(node).__name__ == ScheduleFreeState.__name__:  # or optax's, under `from_optax`
        yield node
    elif (below := _trees.children(node)) is not None:
        for child in below[1]:
            yield from _states(child)


def _average(b1: Tensor, zs: list[Any], ys: list[Any]) -> list[Any]:
    lead = (1 - b1) / b1

    def x(z: Tensor, y: Tensor) -> Tensor:
        return cast(_numerics.add_scaled(promote(y), lead, promote(y) - z), y.dtype)

    held = [z if isinstance(z, Tensor) else None for z in zs]
    return _leafwise.overlay(_leafwise.map_elements(x, held, ys), ys)


def schedule_free_eval_params(state: Tree, params: Params) -> Params:
    """The averaged parameters x = (y - (1 - b1)·z) / b1, which are the ones to evaluate.

    `state` may be that of a whole chain. Leaves that no `schedule_free` trains are returned as
    they are.

    >>> tx, params = fo.contrib.schedule_free_sgd(0.1), [torch.ones(1)]
    >>> params, state = fo.step(tx, params, [torch.ones(1)], tx.init(params))
    >>> params, state = fo.step(tx, params, [torch.ones(1)], state)
    >>> fo.contrib.schedule_free_eval_params(state, params)
    [tensor([0.8500])]
    """
    found = list(_states(state))
    if not found:
        raise ValueError(
            f"`state` is a {type(state).__name__} with no ScheduleFreeState in it. Pass the state "
            "of a schedule-free optimizer first, and then the parameters."
        )
    leaves, spec = _validate.tensors(params, "params")
    for part in found:
        zs = _trees.line_up(spec, part.z, "state")
        _validate.slots(
            part, "z", [y if isinstance(z, Tensor) else None for y, z in zip(leaves, zs)], spec
        )
        leaves = _average(part.b1, zs, leaves)
    return _trees.unflatten(spec, leaves)
