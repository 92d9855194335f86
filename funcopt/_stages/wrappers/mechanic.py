"""Mechanic: learning the scale of another optimizer's steps."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import numerics, pytrees
from funcopt._base.checks import NonNegative, Positive, PositiveInt, Scalar
from funcopt._base.numerics import promote, scalar_for, wide_scalar_for, widen
from funcopt._base.pytrees import Tree
from funcopt._core import Field, GradientTransformation, describe
from funcopt._core.protocol import Context
from funcopt._core.recipes import factory, frozen
from funcopt._core.wrapper import Wrapper
from funcopt._stages.common import RESHAPES, dot, each, new_scalars, slot_tree
from funcopt._stages.estimating import visible
from funcopt._stages.rounding import landed_at_random
from funcopt._stages.wrappers.stepping import if_stepped, stepping_stage
from funcopt.tree import _validate


@describe(
    base_optimizer_state="inner",
    count="counter",
    r="shared",
    m="shared",
    v="shared",
    s="shared",
    x0=Field("slot", exact=True),
)
class MechanicState(NamedTuple):
    """The base optimizer's state, the steps taken, four vectors, and the first parameters.

    For each decay, `r` is the reward so far, `m` the largest |h|, `v` the sum of h², and `s` its
    part of the scale. The learned scale is `s.sum()`.
    """

    base_optimizer_state: Any
    count: Tensor  # type: ignore[assignment]
    r: Tensor
    m: Tensor
    v: Tensor
    s: Tensor
    x0: Any


@frozen
class Mechanic(Wrapper):
    inner: GradientTransformation
    decay: Scalar
    eps: Scalar
    first: Scalar
    size: int
    sharded_over: Any
    State = MechanicState
    needs_params = True
    # It reads the gradients that `inner` gets, whatever that adds or takes off.
    _before = replace(RESHAPES, read_only=True, linear=False)
    _after = replace(RESHAPES, sees_rounding=True)

    def _init(self, params: Tree) -> Tree:
        count, zero, first = new_scalars(params, 0.0, self.first)
        first = visible(first, params, self.sharded_over, steps=64)
        r, m, v, s = [x.repeat(self.size) for x in (zero, zero, zero, first)]
        start = slot_tree(numerics.state_copy, params)
        return self.State(self.inner._init(params), count, r, m, v, s, start)

    def _slope(self, grads: Tree, params: Tree, back: Tree, scale: Tensor) -> Tensor:
        """⟨g + decay·scale·‖g‖·p / ‖p‖, back⟩, in parts that one pass over memory gives."""
        weights = each(lambda _, p: promote(p), grads, params)
        length, size = [
            tree.norm(x, sharded_over=self.sharded_over, like=params, wide=True)
            for x in (grads, weights)
        ]
        of_loss, of_decay = [dot(x, back, self.sharded_over, params) for x in (grads, weights)]
        decay, eps = [wide_scalar_for(x, scale) for x in (self.decay, self.eps)]
        return of_loss + decay * scale * length / (size + eps) * of_decay

    def _tuned(self, state: Any, h: Tensor, is_narrow: bool) -> list[Tensor]:
        """The new r, m, v and s."""
        r, m, v, s = [widen(x) for x in (state.r, state.m, state.v, state.s)]
        first, eps = [wide_scalar_for(x, s) for x in (self.first, self.eps)]
        betas = 1 - 0.1 ** torch.ones_like(s).cumsum(0)
        r = betas * r + torch.minimum(torch.maximum(h, -m), m) * s
        m = torch.maximum(betas * m, h.abs() + eps)
        if is_narrow:  # a first scale above `first` is kept as a reward
            r = torch.where((v == 0) & (s > 2 * first), s * m, r)
        v = betas * betas * v + h * h
        tuned = (first / self.size * m + r.clamp_min(0)) / (numerics.root(v) + eps)
        s = torch.where(v == math.inf, s, tuned)  # its stored value has overflowed
        return [x.to(state.s.dtype) for x in (r, m, v, s)]

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = pytrees.flatten(updates)
        held = _validate.slots(state, "x0", grads, spec)
        steps, inner, log = ctx.follow(self.inner, updates, state.base_optimizer_state, params)
        is_first = state.count == 0
        starts = each(
            lambda start, p: torch.where(scalar_for(is_first, start), promote(p), start),
            [x if isinstance(x, Tensor) else None for x in held],
            pytrees.leaves(params),
        )
        back = each(lambda x, p: x - promote(p), pytrees.unflatten(spec, starts), params)
        scale = widen(state.s).sum()
        padded = scale + wide_scalar_for(self.eps, scale)
        h = self._slope(updates, params, back, scale) / padded
        r, m, v, s = self._tuned(
            state, h, any([numerics.is_narrow(p) for p in pytrees.leaves(params)])
        )
        new_scale = widen(s).sum()
        undone = 1 - new_scale / padded

        # x₀ - new_scale·(back / padded - step) - p, in a form that keeps a small step's digits.
        def move(step: Tensor, back: Tensor) -> Tensor:
            return numerics.add_scaled(step * scalar_for(new_scale, step), undone, back)

        x0 = pytrees.unflatten(spec, pytrees.overlay(starts, held))
        count = numerics.safe_increment(state.count)
        new, idle = self.State(inner, count, r, m, v, s, x0), self.State(inner, *state[1:])
        moves = landed_at_random(each(move, steps, back), params, count, 1)
        return if_stepped(ctx, log, moves, new, idle)


@factory
def mechanize(
    base_optimizer: GradientTransformation,
    weight_decay: NonNegative = 1e-2,
    eps: Positive = 1e-8,
    s_init: Positive = 1e-6,
    num_betas: PositiveInt = 6,
    *,
    sharded_over: Any = None,
) -> GradientTransformation:
    """Learn the factor by which to multiply the learning rate of `base_optimizer`.

    The parameters are x₀ - Σs·Δ, where -Δ is the sum of the base optimizer's updates. With
    h = ⟨g, Δ⟩ and for each decay β: r ← β·r + clip(h, ±m)·s, m ← max(β·m, |h|), v ← β²·v + h², and
    s ← (s_init·m / num_betas + max(r, 0)) / √v. Cutkosky, Defazio and Mehta, "Mechanic: A Learning
    Rate Tuner", 2023.

    Δ is worked out from how far the parameters have moved since the first step. So 16-bit ones
    are rounded stochastically, and no step is too small to show.

    Args:
        base_optimizer: A whole optimizer, with a rate of 1 or a schedule that peaks at 1.
        weight_decay: In h alone, g gains weight_decay·Σs·‖g‖·p / ‖p‖, which holds the scale down.
        eps: Added to each divisor, and to |h| in m.
        s_init: The scale of the first step. It is raised to what 16-bit weights can show.
        num_betas: How many of the decays 0.9, 0.99, 0.999, ... are used.
        sharded_over: As for `global_norm`. On 16-bit weights, all its ranks must call `init`.

    >>> tx, params = fo.contrib.mechanize(fo.adam(1.0)), [torch.zeros(1)]
    >>> state = tx.init(params)
    >>> for _ in range(50):
    ...     params, state = fo.step(tx, params, [params[0] - 50], state)
    >>> bool(state.s.sum() > 0.1)
    True
    """
    return Mechanic(
        stepping_stage("base_optimizer", base_optimizer, "mechanize"),
        weight_decay,
        eps,
        s_init,
        num_betas,
        sharded_over,
    )
