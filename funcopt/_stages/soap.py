"""SOAP: Adam in the eigenbasis of Shampoo's factors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._base.checks import Decay, Flag, Group, NonNegative, PositiveInt, ScalarOrSchedule
from funcopt._core import GradientTransformation, chain, describe
from funcopt._core.recipes import factory
from funcopt._stages.adam import scale_by_adam
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.kronecker import (
    COUNT,
    FACTORS,
    Kronecker,
    Refreshing,
    eigh,
    identity_like,
    normalized,
    on_sides,
    settled,
)
from funcopt._stages.refreshes import REFRESHED, stamps_optional
from funcopt._stages.scaling import descend
from funcopt._stages.wrappers.routing import routed
from funcopt.tree._cond import cond

# A gradient that is not square has a null space, in which rounding alone would pick the basis.
_TIE_BREAK = 3e-8  # of the largest entry, which is below what float32 resolves


@stamps_optional(like="failures")
@describe(count=COUNT, factors=FACTORS, bases=FACTORS, refreshed=REFRESHED)
class SoapState(NamedTuple):
    """The steps taken, and for each matrix: Adam's moments in the rotated axes, each side's factor
    and basis, the number of factorisations that failed, and the step of its last refresh."""

    count: Tensor  # type: ignore[assignment]
    mu: Any
    nu: Any
    factors: Any
    bases: Any
    failures: Any
    refreshed: Any


def _untied(factor: Tensor) -> Tensor:
    size = factor.shape[-1]
    ramp = torch.arange(size, 0, -1, dtype=factor.dtype, device=factor.device) / size
    return normalized(factor)[0] + identity_like(factor) * (_TIE_BREAK * ramp)


class SoapStage(Refreshing):
    State = SoapState


class Soap(Kronecker):
    def shared(self, count: Tensor) -> Any:
        return self.adam().shared((count - 1).clamp_min(1))

    def update_leaf(self, grad: Tensor, param: None, shared: Any, *slots: Any) -> Any:
        mu, nu, factors, bases, failures = slots
        if not grad.numel():
            return grad, *slots
        sides, view = self.sides(grad.shape), self.layout.view
        matrices = view(grad)
        factors = self.accumulated(factors, matrices, sides)

        def start() -> Any:
            # A copy, or torch.compile passes a float64 matrix's `.mT` as a second, aliased input.
            grams = self.grams(numerics.widen(matrices).clone(), sides)
            found = [eigh(_untied(gram))[1].flip(-1).to(grad.dtype) for gram in grams]
            kept, new, _, failed = settled(factors, bases, found, failures)
            return matrices * 0, view(mu), view(nu), kept, new, failed

        def step() -> Any:
            rotated = on_sides(matrices, sides, bases)
            direction, *moments = self.adam().update_leaf(rotated, None, shared, view(mu), view(nu))
            rest = (*moments, factors, bases, failures)
            rest = cond(self.due, lambda: self.refreshed(sides, *rest), lambda: rest)
            return on_sides(direction, sides, bases, back=True), *rest

        *shaped, factors, bases, failures = cond(self.first, start, step)
        return *[self.layout.restore(x, grad) for x in shaped], factors, bases, failures

    def refreshed(self, sides: list[int], mu: Tensor, nu: Tensor, *slots: Any) -> Any:
        """One round of power iteration on each basis, with the moments carried over to it."""
        (factors, bases, failures), found, orders = slots, [], []
        for factor, basis in zip(factors, bases):
            product = _untied(factor) @ basis
            order = (basis * product).sum(-2, keepdim=True).argsort(-1, descending=True)
            product = product.gather(-1, order.expand_as(product))
            found.append(torch.linalg.qr(product).Q.contiguous())  # as a checkpoint would load it
            orders.append(order)
        factors, new, taken, failures = settled(factors, bases, found, failures)
        for side, order, flag in zip(sides, orders, taken):
            order = order.mT if side == -2 else order
            nu = torch.where(flag, nu.gather(side, order.expand_as(nu)), nu)
        return (
            on_sides(on_sides(mu, sides, bases, back=True), sides, new),
            nu,
            factors,
            new,
            failures,
        )


@factory
def soap(
    learning_rate: ScalarOrSchedule,
    layout: Any = None,
    b1: Decay = 0.95,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    precondition_every: PositiveInt = 10,
    factor_decay: Decay | None = None,
    max_factor_size: PositiveInt = 8192,
    group: Group = None,
    shard_state: Flag = False,
) -> GradientTransformation:
    """SOAP for the matrices, and AdamW for the other leaves, at one rate.

    The factors L and R are moving averages of G·Gᵀ and Gᵀ·G, and A and B hold their eigenvectors.
    The direction is A·adam(Aᵀ·G·B)·Bᵀ. A matrix's first gradient only finds its bases, which are
    then refreshed by rounds of power iteration. A factorisation that fails or is not finite leaves
    the last basis, and adds one to the state's `failures`. Derivatives take the bases as constants.
    Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", 2024.

    Args:
        layout: Pass `matrix_layout(model)`. None takes every leaf with two axes.
        mask: The leaves to decay. None decays all.
        precondition_every: The steps between refreshes. A matrix that has no gradient at one
            is refreshed at its next gradient.
        factor_decay: The decay of L and R. By default, `b2`.
        max_factor_size: A side that is longer gets no factor, and is not rotated.
        group: Ranks that hold equal plain tensors, as under DDP. They share out the matrices.
        shard_state: With `group`, each matrix's state stays on its rank, as it does for DTensors,
            and only its update is sent. All the ranks must then call `state_dict`.

    >>> tx, params = fo.contrib.soap(0.1), [torch.ones(2, 2)]
    >>> _, state = tx.update(params, tx.init(params), params)
    >>> tx.update(params, state, params)[0][0].sum().round(decimals=1)
    tensor(-0.2000)
    """
    rule = Soap(
        None,
        group,
        b1,
        b2,
        eps,
        b2 if factor_decay is None else factor_decay,
        precondition_every,
        max_factor_size,
        shard_state=shard_state,
    )
    return chain(
        routed("soap", SoapStage(rule), scale_by_adam(b1, b2, eps), layout),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )
