"""ADOPT: Adam that normalises by the step before's second moment, and then averages."""

from typing import Any

import torch
from torch import Tensor

from funcopt import _checks, _numerics
from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._core import GradientTransformation, factory, frozen
from funcopt._numerics import add_product, safe_sqrt, towards
from funcopt._transforms.adam import ScaleByAdamState
from funcopt._transforms.moments import Moments, fraction
from funcopt.schedules._base import Schedule, is_user_code, value_at


@frozen
class FourthRoot(Schedule):
    def at(self, steps: Tensor) -> Tensor:
        return steps**0.25


FOURTH_ROOT = FourthRoot()


@frozen
class Adopt(Moments):
    b1: Scalar
    b2: Scalar
    eps: Scalar
    mu_dtype: torch.dtype | None
    nesterov: bool
    bound: ScalarOrSchedule | None
    State = ScaleByAdamState
    real_slots = ("nu",)

    @property
    def _calls_user_code(self) -> bool:
        return is_user_code(self.bound)

    def slot_dtype(self, name: str) -> torch.dtype | None:
        return self.mu_dtype if name == "mu" else None

    def shared(self, count: Any) -> Any:
        """The weights in each moment, and the bounds. The first step only sets v."""
        begun = _numerics.widen(count > 1)
        b2 = begun * self.b2
        into_mu = begun * (1 - _numerics.wide_beside(self.b1, begun))
        return into_mu, b2, 1 - b2, self.eps, value_at(self.bound, count - 1)

    def update_leaf(self, grad: Tensor, param: Any, shared: Any, *slots: Tensor) -> Any:
        into_mu, b2, into_nu, eps, bound = shared
        normalised = grad / safe_sqrt(slots[1]).clamp_min(eps)
        if bound is not None:
            normalised = _numerics.clamp(normalised, -bound, bound)
        mu = towards(slots[0], normalised, into_mu)
        update = towards(mu, normalised, into_mu) if self.nesterov else mu
        return update, mu, add_product(slots[1] * b2, into_nu, grad, grad)


@factory
def scale_by_adopt(
    b1: Scalar = 0.9,
    b2: Scalar = 0.9999,
    eps: Scalar = 1e-6,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: ScalarOrSchedule = FOURTH_ROOT,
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
    bound = _checks.rate("clip_value_fn", clip_value_fn)
    return Adopt(
        fraction("b1", b1),
        fraction("b2", b2),
        _checks.non_negative("eps", eps),
        _checks.dtype("mu_dtype", mu_dtype),
        _checks.flag("nesterov", nesterov),
        bound if _checks.flag("use_clipping", use_clipping) else None,
    )
