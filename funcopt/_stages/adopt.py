"""ADOPT: Adam that normalises by the step before's second moment, and then averages."""

from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._base.checks import Dtype, Flag, Fraction, NonNegative, Rate, Scalar, ScalarOrSchedule
from funcopt._base.numerics import add_product, safe_sqrt, towards
from funcopt._core import GradientTransformation, chain
from funcopt._core.recipes import factory, frozen
from funcopt._stages.adam import ScaleByAdamState
from funcopt._stages.common import Moments
from funcopt._stages.scaling import descend
from funcopt.schedules._base import ReadsSchedules, Schedule, value_at


@frozen
class FourthRoot(Schedule):
    def at(self, steps: Tensor) -> Tensor:
        return steps**0.25


FOURTH_ROOT = FourthRoot()


@frozen
class Adopt(ReadsSchedules, Moments):
    b1: Scalar
    b2: Scalar
    eps: Scalar
    mu_dtype: torch.dtype | None
    nesterov: bool
    bound_fn: ScalarOrSchedule | None  # of the age of v, so it goes by each leaf's own count
    State = ScaleByAdamState
    real_slots = ("nu",)

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.mu_dtype if name == "mu" else None

    def slot_decay(self, name: str) -> Scalar:
        return self.b1

    def shared(self, count: Any) -> Any:
        """The weights in each moment, and the bounds. The first step only sets v."""
        begun = numerics.widen(count > 1)
        b2 = begun * self.b2
        into_mu = begun * (1 - numerics.wide_scalar_for(self.b1, begun))
        return into_mu, b2, 1 - b2, self.eps, value_at(self.bound_fn, count - 1)

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, mu: Tensor, nu: Tensor) -> Any:
        into_mu, b2, into_nu, eps, bound = shared
        normalised = grad / safe_sqrt(nu).clamp_min(eps)
        if bound is not None:
            normalised = numerics.clamp(normalised, -bound, bound)
        mu = towards(mu, normalised, into_mu)
        update = towards(mu, normalised, into_mu) if self.nesterov else mu
        return update, mu, add_product(nu * b2, into_nu, grad, grad)


@factory
def scale_by_adopt(
    b1: Fraction = 0.9,
    b2: Fraction = 0.9999,
    eps: NonNegative = 1e-6,
    mu_dtype: Dtype = None,
    *,
    nesterov: Flag = False,
    use_clipping: Flag = True,
    clip_value_fn: Rate = FOURTH_ROOT,
) -> GradientTransformation:
    """ADOPT's direction: m ← b1·m + (1 - b1)·g / max(√v, eps), and then v ← b2·v + (1 - b2)·|g|².

    The first step only sets v = |g|², and moves nothing. With `use_clipping`, the normalised
    gradient is clipped to ±`clip_value_fn(t)`, by default t^¼, where t counts from 0. Taniguchi
    and others, "ADOPT: Modified Adam Can Converge with Any β₂ with the Optimal Rate", 2024.

    >>> tx, grads = fo.contrib.scale_by_adopt(), [torch.tensor([7.0])]
    >>> _, state = tx.update(grads, tx.init(grads))
    >>> tx.update(grads, state)[0]
    [tensor([0.1000])]
    """
    return Adopt(b1, b2, eps, mu_dtype, nesterov, clip_value_fn if use_clipping else None)


@factory
def adopt(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.9999,
    eps: Scalar = 1e-6,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: ScalarOrSchedule = FOURTH_ROOT,
) -> GradientTransformation:
    """ADOPT: the update is -rate·m, where m averages g / max(√v, eps). See `scale_by_adopt`.

    Taniguchi and others, "ADOPT: Modified Adam Can Converge with Any β₂ with the Optimal Rate",
    2024.

    >>> tx, params = fo.contrib.adopt(1.0), [torch.ones(1)]
    >>> params, state = fo.step(tx, params, [torch.ones(1)], tx.init(params))  # only sets v
    >>> fo.step(tx, params, [torch.ones(1)], state)[0]
    [tensor([0.9000])]
    """
    direction = scale_by_adopt(
        b1,
        b2,
        eps,
        mu_dtype,
        nesterov=nesterov,
        use_clipping=use_clipping,
        clip_value_fn=clip_value_fn,
    )
    return chain(direction, descend(learning_rate))
