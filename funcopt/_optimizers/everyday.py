"""SGD, Adam and AdamW."""

from typing import Any

import torch

from funcopt import _checks
from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._combine import chain, identity
from funcopt._core import GradientTransformation, factory
from funcopt._transforms.adam import scale_by_adam
from funcopt._transforms.decay import add_decayed_weights
from funcopt._transforms.momentum import trace
from funcopt._transforms.scaling import descend


@factory
def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: torch.dtype | None = None,
) -> GradientTransformation:
    """Gradient descent: the update is -rate·g, with g replaced by its `trace` under momentum.

    Robbins and Monro, "A Stochastic Approximation Method", 1951.

    >>> tx, params = fo.sgd(0.1, momentum=0.9), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.9000])]
    """
    if momentum is None:
        if _checks.flag("nesterov", nesterov):
            raise ValueError("`nesterov` needs momentum. Pass momentum=0.9, say.")
        return chain(identity(), descend(learning_rate))
    momentum = _checks.number("momentum", momentum, at_least=0, at_most=1)
    return chain(trace(momentum, nesterov, accumulator_dtype), descend(learning_rate))


@factory
def adam(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = False,
    amsgrad: bool = False,
) -> GradientTransformation:
    """Adam: the update is -rate·m̂ / (√v̂ + eps). See `scale_by_adam` for the arguments.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    >>> tx, params = fo.adam(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, amsgrad=amsgrad),
        descend(learning_rate),
    )


@factory
def adamw(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    amsgrad: bool = False,
) -> GradientTransformation:
    """Adam with decoupled decay: the update is -rate·(m̂ / (√v̂ + eps) + weight_decay·p).

    `mask` picks the leaves to decay. The default decay is optax's 1e-4; torch.optim's is 1e-2.
    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.

    >>> tx, params = fo.adamw(0.1, weight_decay=0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.8900])]
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, amsgrad=amsgrad),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )
