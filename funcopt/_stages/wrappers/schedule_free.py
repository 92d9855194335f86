"""Schedule-free training: averaging the iterates takes the place of a decaying rate."""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import Decay, Dtype, NonNegative, Rate, Scalar, ScalarOrSchedule
from funcopt._base.numerics import cast, promote, scalar_for
from funcopt._base.pytrees import Tree
from funcopt._core import Field, GradientTransformation, Properties, chain, describe
from funcopt._core.properties import combined
from funcopt._core.protocol import Context
from funcopt._core.recipes import factory, frozen
from funcopt._core.wrapper import Wrapper
from funcopt._stages.common import CONTRACTS, PER_LEAF, each, new_scalars, slot_tree
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.rms import scale_by_rms
from funcopt._stages.rounding import landed_at_random
from funcopt._stages.scaling import descend
from funcopt._stages.sgd import sgd
from funcopt._stages.wrappers.stepping import if_stepped, stepping_stage
from funcopt.schedules._base import is_user_code, value_at
from funcopt.schedules._basic import warmup_constant_schedule
from funcopt.tree import _validate

Params = TypeVar("Params")


@describe(
    b1=Field("record", raw=False),
    z=Field("slot", raw=False),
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


@frozen
class ScheduleFree(Wrapper):
    inner: GradientTransformation
    rate: ScalarOrSchedule
    b1: Scalar
    power: Scalar
    dtype: torch.dtype | None
    rounds_weights: bool = True  # until a later stage of the chain takes that on
    State = ScheduleFreeState
    _as_written = ("rate",)
    needs_params = True
    _before = replace(CONTRACTS, read_only=True, per_leaf=True)

    @property
    def _after(self) -> Properties:  # type: ignore[override]
        return replace(PER_LEAF, sees_rounding=True, calls_user_code=is_user_code(self.rate))

    @property
    def properties(self) -> Properties:  # type: ignore[override]
        parts = [self._before, self.inner._known, self._after]
        return replace(combined(parts, follows_rate="rate"), rounds_while="rounds_weights")

    def _init(self, params: Tree) -> Tree:
        count, b1, total, rate = new_scalars(params, self.b1, 0.0, 0.0)
        z = slot_tree(lambda p: numerics.state_copy(p, self.dtype), params)
        return self.State(b1, total, count + 1, rate, self.inner._init(params), z)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        dtype, device = state.max_lr.dtype, state.max_lr.device
        # `step_count` starts at 1, and the base optimizer reads its rate from 0.
        rate = numerics.as_scalar(value_at(self.rate, state.step_count - 1), dtype, device)
        max_lr = torch.maximum(state.max_lr, rate)
        weight = max_lr**self.power
        total = cast(state.weight_sum + weight, dtype)
        share = weight / total.masked_fill(total == 0, 1)
        gain, b1 = 1 - self.b1 * (1 - share), numerics.as_scalar(self.b1, dtype, device)
        pull = share - (1 - share) * (b1 / state.b1 - 1)  # y was made with the state's b1

        # x ← x + share·(z - x) and y = b1·x + (1 - b1)·z, solved for the change in y.
        def move(step: Tensor, y: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
            z = promote(old)
            new = z + step
            if old.dtype != step.dtype:  # move by what z can hold, so that x stays its average
                new = cast(new, z.dtype)
                step = new - z
            update = (z - promote(y)) * scalar_for(pull, z) + step * scalar_for(gain, z)
            return cast(update, numerics.working_dtype(y.dtype)), cast(new, old.dtype)

        updates, inner, log = ctx.follow(self.inner, updates, state.base_optimizer_state, params)
        steps, spec = pytrees.flatten(updates)
        old = _validate.slots(state, "z", steps, spec)
        weights, count = pytrees.leaves(params), state.step_count
        steps = landed_at_random(
            steps, [x if isinstance(x, Tensor) else None for x in old], count, 1
        )
        moves, z = pytrees.unzip(each(move, steps, weights, old), 2)
        if self.rounds_weights:  # x is worked out from y, and goes uphill if y stays while z moves
            moves = landed_at_random(moves, weights, count, 2)
        new = self.State(
            b1,
            total,
            numerics.safe_increment(state.step_count),
            max_lr,
            inner,
            pytrees.unflatten(spec, pytrees.overlay(z, old)),
        )
        b1, total, count, max_lr = state[:4]
        idle = self.State(b1, total, count, max_lr, inner, state.z)
        return if_stepped(ctx, log, pytrees.unflatten(spec, moves), new, idle)


@factory
def schedule_free(
    base_optimizer: GradientTransformation,
    learning_rate: Rate,
    b1: Annotated[Scalar, checks.within(above=0, at_most=1)] = 0.9,
    weight_lr_power: NonNegative = 2.0,
    state_dtype: Dtype = None,
) -> GradientTransformation:
    """Train with no decay of the rate, by averaging the iterates of `base_optimizer`.

    The base optimizer moves z, x is a weighted average of all z so far, and the parameters hold
    y = b1·x + (1 - b1)·z, where gradients are taken. Evaluate and ship x, which
    `schedule_free_eval_params` gives. Defazio and others, "The Road Less Scheduled", 2024.

    z begins as a copy of the parameters, so load any weights before `init`. To differentiate
    through that copy, use torch.func, or give `init` a `clone()` of each parameter. 16-bit
    parameters are rounded stochastically, unless the chain ends in a rounding stage of your choice.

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
    return ScheduleFree(
        stepping_stage("base_optimizer", base_optimizer, "schedule_free"),
        learning_rate,
        b1,
        weight_lr_power,
        state_dtype,
    )


def is_schedule_free(node: Any) -> bool:
    """It goes by the fields, since the state may be optax's, under `from_optax`."""
    return pytrees.is_named_tuple(node) and node._fields == ScheduleFreeState._fields


def _average(b1: Tensor, zs: list[Any], ys: list[Any]) -> list[Any]:
    lead = (1 - b1) / b1

    def x(z: Tensor, y: Tensor) -> Tensor:
        return cast(numerics.add_scaled(promote(y), lead, promote(y) - z), y.dtype)

    held = [z if isinstance(z, Tensor) else None for z in zs]
    return pytrees.overlay(each(x, held, ys), ys)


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
    found = [node for _, node in pytrees.walk(state) if is_schedule_free(node)]
    if not found:
        raise ValueError(
            f"`state` is a {type(state).__name__} with no ScheduleFreeState in it. Pass the state "
            "of a schedule-free optimizer first, and then the parameters."
        )
    leaves, spec = _validate.tensors(params, "params")
    for part in found:
        zs = pytrees.line_up(spec, part.z, "state")
        _validate.slots(
            part, "z", [y if isinstance(z, Tensor) else None for y, z in zip(leaves, zs)], spec
        )
        leaves = _average(part.b1, zs, leaves)
    return pytrees.unflatten(spec, leaves)


def _rate(learning_rate: ScalarOrSchedule, warmup_steps: int | None) -> ScalarOrSchedule:
    if warmup_steps is None:
        return learning_rate
    peak = checks.non_negative("learning_rate", learning_rate)
    return warmup_constant_schedule(0.0, peak, warmup_steps)


@factory
def schedule_free_sgd(
    learning_rate: ScalarOrSchedule = 1.0,
    warmup_steps: int | None = None,
    b1: Scalar = 0.9,
    weight_decay: ScalarOrSchedule | None = None,
    weight_lr_power: Scalar = 2.0,
    state_dtype: torch.dtype | None = None,
) -> GradientTransformation:
    """`schedule_free` around z ← z - rate·(g + weight_decay·y), after a linear warm-up from 0.

    Evaluate `schedule_free_eval_params(state, params)`, not the parameters. Defazio and others,
    "The Road Less Scheduled", 2024.

    >>> tx, params = fo.contrib.schedule_free_sgd(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.9000])]
    """
    rate = _rate(learning_rate, warmup_steps)
    base = sgd(rate)
    if weight_decay is not None:
        base = chain(add_decayed_weights(weight_decay), base)
    return schedule_free(base, rate, b1, weight_lr_power, state_dtype)


@factory
def schedule_free_adamw(
    learning_rate: ScalarOrSchedule = 0.0025,
    warmup_steps: int | None = None,
    b1: Scalar = 0.9,
    b2: Decay = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_lr_power: Scalar = 2.0,
    state_dtype: torch.dtype | None = None,
) -> GradientTransformation:
    """`schedule_free` around z ← z - rate·(g / (√v̂ + eps) + weight_decay·y), after a warm-up.

    It keeps two buffers, as AdamW does. Evaluate `schedule_free_eval_params(state, params)`, not
    the parameters. Defazio and others, "The Road Less Scheduled", 2024.

    >>> tx, params = fo.contrib.schedule_free_adamw(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    rate = _rate(learning_rate, warmup_steps)
    base = chain(
        scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True),
        add_decayed_weights(weight_decay),
        descend(rate),
    )
    return schedule_free(base, rate, b1, weight_lr_power, state_dtype)
