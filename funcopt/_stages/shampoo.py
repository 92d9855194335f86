"""Shampoo: each side of a matrix preconditioned by a root of its factor."""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._base.checks import (
    Decay,
    Flag,
    Group,
    NonNegative,
    Positive,
    PositiveInt,
    Scalar,
    ScalarOrSchedule,
)
from funcopt._core import GradientTransformation, chain, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.adam import scale_by_adam
from funcopt._stages.common import statistic, times_ratio
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.kronecker import (
    COUNT,
    FACTORS,
    Kronecker,
    Refreshing,
    eigh,
    normalized,
    on_sides,
    settled,
)
from funcopt._stages.refreshes import REFRESHED, stamps_optional
from funcopt._stages.scaling import descend
from funcopt._stages.wrappers.routing import routed
from funcopt.tree._cond import cond


@stamps_optional(like="failures")
@describe(count=COUNT, factors=FACTORS, roots=FACTORS, refreshed=REFRESHED)
class ShampooState(NamedTuple):
    """The steps taken, and for each matrix: Adam's moments, each side's factor and inverse root,
    the number of factorisations that failed, and the step of its last refresh.

    `nu` is 0-d unless the step is grafted on Adam.
    """

    count: Tensor  # type: ignore[assignment]
    mu: Any
    nu: Any
    factors: Any
    roots: Any
    failures: Any
    refreshed: Any


def _lengths(matrices: Tensor) -> Tensor:
    return numerics.root(numerics.squares(matrices).sum((-2, -1), keepdim=True))


class ShampooStage(Refreshing):
    State = ShampooState


@frozen
class Shampoo(Kronecker):
    matrix_eps: Scalar
    graft: str | None

    def has_adam(self, leaf: Tensor) -> bool:
        return self.graft == "adam" or not self.sides(leaf.shape)

    def init_slot(self, name: str, param: Tensor) -> Any:
        unused = name == "nu" and not self.has_adam(param)
        return statistic(param) if unused else super().init_slot(name, param)

    def shared(self, count: Tensor) -> Any:
        corrections = [numerics.bias_correction(x, count) for x in (self.b1, self.factor_decay)]
        return self.adam().shared(count), *corrections

    def update_leaf(self, grad: Tensor, param: None, shared: Any, *slots: Any) -> Any:
        (scalars, of_mu, of_factors), (mu, nu, factors, roots, failures) = shared, slots
        if self.has_adam(grad):
            model, mu, nu = self.adam().update_leaf(grad, None, scalars, mu, nu)
        else:
            mu = numerics.moving_average(mu, grad, self.b1)
            model = mu / of_mu
        if not (sides := self.sides(grad.shape)):
            return model, mu, nu, factors, roots, failures
        view = self.layout.view
        rest = self.accumulated(factors, view(grad), sides), roots, failures
        rest = cond(self.due, lambda: self.refreshed(of_factors, *rest), lambda: rest)
        direction = on_sides(view(mu), sides, rest[1])
        if self.graft is None:
            return self.layout.restore(direction / of_mu, grad), mu, nu, *rest
        length = _lengths(direction)
        ratio = _lengths(view(model)) / length.masked_fill(length == 0, 1)
        return self.layout.restore(times_ratio(direction, ratio), grad), mu, nu, *rest

    def refreshed(self, correction: Tensor, *slots: Any) -> Any:
        (factors, roots, failures), found = slots, []
        power = -0.5 / len(factors)
        for factor, root in zip(factors, roots):
            unit, size = normalized(factor)
            values, vectors = eigh(unit)
            values = values.unsqueeze(-2).clamp_min(0)
            values = values + self.matrix_eps * values[..., -1:]
            new = (vectors * (values**power * (size**power / correction**power))) @ vectors.mT
            found.append(torch.where(size == 0, root, new))  # no gradient yet, which is no failure
        factors, roots, _, failures = settled(factors, roots, found, failures)
        return factors, roots, failures


@factory
def shampoo(
    learning_rate: ScalarOrSchedule,
    layout: Any = None,
    b1: Decay = 0.9,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    precondition_every: PositiveInt = 10,
    factor_decay: Decay | None = None,
    max_factor_size: PositiveInt = 8192,
    matrix_eps: Positive = 1e-6,
    graft: Annotated[str | None, checks.one_of("adam", "sgd", None)] = "adam",
    group: Group = None,
    shard_state: Flag = False,
) -> GradientTransformation:
    """Shampoo for the matrices, and AdamW for the other leaves, at one rate.

    The factors L and R are bias-corrected moving averages of G·Gᵀ and Gᵀ·G, and the direction is
    L^(-1/4)·m̂·R^(-1/4). The roots are taken at a matrix's first gradient and each refresh. A
    factorisation that fails or is not finite leaves the last root, and adds one to the state's
    `failures`. Derivatives take the roots as constants. Gupta et al., "Shampoo: Preconditioned
    Stochastic Tensor Optimization", 2018; Anil et al., "Scalable Second Order Optimization for Deep
    Learning", 2020.

    Args:
        layout: As in `soap`, and so are `mask`, `precondition_every`, `factor_decay`, `group` and
            `shard_state`.
        max_factor_size: A side that is longer gets no factor, and the other side's power is then
            -1/2. A matrix with no factor takes Adam's step.
        matrix_eps: This share of a factor's largest eigenvalue is added to each of them.
        graft: Each matrix's direction gets the length of `"adam"`'s, or with `"sgd"`, that of m̂.
            None leaves it as it is, which can be very long until the second refresh, while the
            roots are those of one gradient: warm the rate up, or raise `matrix_eps`.

    >>> tx, params = fo.contrib.shampoo(0.1), [torch.tensor([[4.0, 0.0], [0.0, 2.0]])]
    >>> tx.update(params, tx.init(params), params)[0][0].diag()
    tensor([-0.1000, -0.1000])
    """
    rule = Shampoo(
        None,
        group,
        b1,
        b2,
        eps,
        b2 if factor_decay is None else factor_decay,
        precondition_every,
        max_factor_size,
        matrix_eps,
        graft,
        shard_state=shard_state,
    )
    return chain(
        routed("shampoo", ShampooStage(rule), scale_by_adam(b1, b2, eps), layout),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )
