"""Prodigy: Adam that estimates its own learning rate."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import _checks, _leafwise, _norms, _numerics, _stalls, _trees, _validate
from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._core import BaseStage, Context, GradientTransformation, factory, frozen, slot_tree
from funcopt._descriptions import describe
from funcopt._numerics import beside, bias_correction, moving_average
from funcopt._properties import APPLIES_RATE
from funcopt._transforms.blocks import zero_slots
from funcopt._transforms.decay import add_decayed_weights
from funcopt._transforms.lbfgs import products
from funcopt._transforms.scaling import scaled
from funcopt._trees import Tree
from funcopt.schedules._base import is_user_code, value_at


@describe(estim_lr="shared", numerator_weighted="shared", count="counter")
class ProdigyState(NamedTuple):
    """Adam's moments of d·g, the sum s, the first parameters, d, the sum r, and the steps taken."""

    exp_avg: Any
    exp_avg_sq: Any
    grad_sum: Any
    params0: Any
    estim_lr: Tensor
    numerator_weighted: Tensor
    count: Tensor  # type: ignore[assignment]


def _progress(grad: Tensor, start: Tensor, param: Tensor) -> Tensor:
    return products(grad, start - _numerics.promote(param))


@frozen
class Prodigy(BaseStage):
    rate: ScalarOrSchedule
    b1: Scalar
    b2: Scalar
    b3: Scalar
    eps: Scalar
    first: Scalar
    gain: Scalar
    safeguard: bool
    decay: GradientTransformation
    sharded_over: Any
    State = ProdigyState
    needs_params = True
    properties = APPLIES_RATE

    @property
    def _calls_user_code(self) -> bool:
        return is_user_code(self.rate)

    def _init(self, params: Tree) -> Tree:
        leaves = _trees.leaves(params)
        dtype, device = _numerics.record_dtype(leaves), _numerics.device_of(leaves)
        self.decay._init(params)  # checks the mask
        _stalls.starts_small(self, params, "estim_lr0", self.first)
        return self.State(
            zero_slots(params),
            zero_slots(params, real=True),
            zero_slots(params),
            slot_tree(_numerics.state_copy, params),
            _numerics.as_scalar(self.first, dtype, device),
            _numerics.as_scalar(0.0, dtype, device),
            _numerics.zero_count(device),
        )

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = _trees.flatten(updates)
        *olds, starts = [_validate.slots(state, name, grads, spec) for name in state._fields[:4]]
        count, d = _numerics.safe_increment(state.count), _numerics.widen(state.estim_lr)
        correction = bias_correction(self.b2, count).sqrt() / bias_correction(self.b1, count)
        rate = d * value_at(self.rate, state.count) * correction
        growth = d / self.first
        weight = growth * (d if self.safeguard else rate)

        def moments(grad: Tensor, mu: Tensor, nu: Tensor, total: Tensor) -> list[Tensor]:
            step = grad * beside(d, grad)
            return [
                moving_average(mu, step, self.b1),
                _numerics.mean_square(nu, step, self.b2),
                _numerics.add_scaled(total * beside(self.b3, grad), weight, grad),
            ]

        news = _leafwise.map_rows(moments, 3, grads, *olds)
        fields = [_leafwise.overlay(new, old) for new, old in zip(news, olds)]
        spread = _norms.Spread(updates, self.sharded_over, params)
        progress = spread.sum(_progress, grads, starts, _trees.leaves(params))
        numerator = self.b3 * _numerics.widen(state.numerator_weighted) + growth * rate * progress
        # The numerator remembers leaves that have no gradient at this step, so this must too.
        size = spread.sum(torch.abs, [x if isinstance(x, Tensor) else None for x in fields[2]])
        unknown = (size == 0) | (numerator.abs() == math.inf)  # its stored value has overflowed
        estimate = (self.gain * numerator / size.masked_fill(unknown, 1)).masked_fill(unknown, 0)
        new_d = torch.maximum(d, estimate)
        padding = new_d * self.eps
        directions = _leafwise.map_elements(
            lambda mu, nu: mu / (_numerics.safe_sqrt(nu) + beside(padding, nu)), *news[:2]
        )
        updates, _ = self.decay._run(
            _trees.unflatten(spec, directions), self.decay._init(params), params, Context({})
        )
        trees = [_trees.unflatten(spec, field) for field in fields]
        return scaled(updates, -rate), self.State(
            exp_avg=trees[0],
            exp_avg_sq=trees[1],
            grad_sum=trees[2],
            params0=state.params0,
            estim_lr=new_d.to(state.estim_lr.dtype),
            numerator_weighted=numerator.to(state.estim_lr.dtype),
            count=count,
        )


@factory
def prodigy(
    learning_rate: ScalarOrSchedule = 1.0,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    beta3: Scalar | None = None,
    eps: Scalar = 1e-8,
    estim_lr0: Scalar = 1e-6,
    estim_lr_coef: Scalar = 1.0,
    weight_decay: Scalar = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: Any = None,
    *,
    sharded_over: Any = None,
) -> GradientTransformation:
    """AdamW whose rate is `learning_rate` times d, an estimate of the distance to the solution.

    With γ the bias-corrected learning rate, r ← beta3·r + γ·d²·⟨g, p₀ - p⟩ and
    s ← beta3·s + γ·d²·g, and d ← max(d, estim_lr_coef·r / ‖s‖₁). Mishchenko and Defazio, "Prodigy:
    An Expeditiously Adaptive Parameter-Free Learner", 2024.

    bfloat16 and float16 parameters round the first steps away, so that d never grows. Chain
    `compensate_rounding()` after it; `init` warns if that is missing.

    Args:
        learning_rate: Usually 1, or a schedule that peaks at 1.
        betas: The decays of Adam's moments.
        beta3: The decay of r and s; by default the root of the second beta.
        eps: Added, times d, to the root of the second moment.
        estim_lr0: The first d.
        estim_lr_coef: Multiplies each estimate.
        weight_decay: Decoupled decay, as in AdamW.
        safeguard_warmup: Leave γ out of s, so that a warm-up does not inflate d.
        weight_decay_mask: The leaves to decay, as for `masked`.
        sharded_over: As for `global_norm`.

    >>> tx, params = fo.contrib.prodigy(), [torch.zeros(1)]
    >>> state = tx.init(params)
    >>> for _ in range(100):
    ...     params, state = fo.step(tx, params, [params[0] - 50], state)
    >>> bool(state.estim_lr > 1)
    True
    """
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise TypeError(f"`betas` is {betas!r}. Pass two numbers, such as (0.9, 0.999).")
    b1, b2 = [_checks.decay("betas", beta) for beta in betas]
    return Prodigy(
        _checks.rate("learning_rate", learning_rate),
        b1,
        b2,
        b2**0.5 if beta3 is None else _checks.number("beta3", beta3, at_least=0, at_most=1),
        _checks.non_negative("eps", eps),
        _checks.number("estim_lr0", estim_lr0, above=0),
        _checks.non_negative("estim_lr_coef", estim_lr_coef),
        _checks.flag("safeguard_warmup", safeguard_warmup),
        add_decayed_weights(_checks.non_negative("weight_decay", weight_decay), weight_decay_mask),
        sharded_over,
    )
