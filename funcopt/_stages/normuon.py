"""NorMuon: Muon, with a second moment for each neuron."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._base.checks import Decay, Group, NonNegative, PositiveInt, Scalar, ScalarOrSchedule
from funcopt._core import Field, GradientTransformation, chain, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.adam import scale_by_adam
from funcopt._stages.common import over_root, statistic
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.muon import Orthogonalize
from funcopt._stages.orthogonal import STANDARD, coefficients_of, iteration_dtype
from funcopt._stages.scaling import descend
from funcopt._stages.sgd import trace
from funcopt._stages.wrappers.routing import routed


@describe(nu=Field("slot", exact=True, whole=True))
class NorMuonState(NamedTuple):
    """For each output of each matrix, a moving average of its update's mean square."""

    nu: Any


@frozen
class NorMuon(Orthogonalize):
    b2: Scalar
    rms: Scalar
    State = NorMuonState  # type: ignore[assignment]

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        *batch, rows, columns = self.layout.shape(param.shape)
        return statistic(param, *batch, *((1, columns) if self.layout.inputs_first else (rows, 1)))

    def update_leaf(self, grad: Tensor, param: None, shared: Any, nu: Tensor) -> Any:  # type: ignore[override]
        if not grad.numel():
            return grad, nu
        x = self.orthogonal(grad, shared).to(grad.dtype)
        squares = numerics.squares(x).mean(-2 if self.layout.inputs_first else -1, keepdim=True)
        nu = numerics.moving_average(nu, squares.to(nu.dtype), self.b2)
        gains = over_root(1.0, nu, self.eps)
        mean_square = (squares * gains * gains).mean((-2, -1), keepdim=True)
        gains = over_root(self.rms * gains, mean_square).to(nu.dtype)
        return self.rounded(self.layout.restore(x * gains, grad)), nu


@factory
def normuon(
    learning_rate: ScalarOrSchedule,
    layout: Any = None,
    b1: Decay = 0.95,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    nesterov: bool = False,
    rms: NonNegative = 0.2,
    ns_coeffs: Any = STANDARD,
    ns_steps: PositiveInt = 5,
    ns_dtype: torch.dtype | str | None = None,
    adam_b1: Decay = 0.9,
    adam_b2: Decay = 0.95,
    group: Group = None,
) -> GradientTransformation:
    """NorMuon for the matrices, and AdamW for the other leaves, at one rate.

    X is the momentum, orthogonalised as in `scale_by_muon`. For each output, v ← b2·v +
    (1 - b2)·mean(X²). The direction is X / (√v + eps), scaled so that each matrix has the root mean
    square `rms`. Li et al., "NorMuon: Making Muon more efficient and scalable", 2025.

    Args:
        layout: Pass `matrix_layout(model)`. None takes every leaf with two axes, outputs first.
        b1: The decay of the momentum.
        mask: The leaves to decay. None decays all.
        nesterov: Look one step of momentum ahead.
        rms: At 0.2, AdamW's rate suits the matrices too.
        ns_coeffs: As in `scale_by_muon`, and so are `ns_steps`, `ns_dtype` and `group`.

    >>> tx, params = fo.contrib.normuon(1.0), [torch.tensor([[3.0, 3.0], [0.1, -0.1]])]
    >>> tx.update(params, tx.init(params), params)[0]
    [tensor([[-0.2000, -0.2000],
            [-0.2000,  0.2000]])]
    """
    rule = NorMuon(
        layout=None,
        group=group,
        coefficients=coefficients_of(ns_coeffs, ns_steps),
        steps=ns_steps,
        eps=eps,
        adaptive=False,
        preconditioning="frobenius",
        dtype=iteration_dtype(ns_dtype),
        b2=b2,
        rms=rms,
    )
    matrices = chain(trace(b1, nesterov), rule)
    others = scale_by_adam(adam_b1, adam_b2, eps)
    return chain(
        routed("normuon", matrices, others, layout),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )
