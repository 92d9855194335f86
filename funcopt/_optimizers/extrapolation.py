"""Optimizers that look ahead along the gradient's last change."""

from typing import Any

import torch

from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._combine import chain
from funcopt._core import GradientTransformation, factory
from funcopt._transforms.adam import scale_by_adam
from funcopt._transforms.decay import add_decayed_weights
from funcopt._transforms.extrapolation import scale_by_adan, scale_by_optimistic_gradient
from funcopt._transforms.scaling import descend


@factory
def adan(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.98,
    b2: Scalar = 0.92,
    b3: Scalar = 0.99,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    extrapolation: Scalar | None = None,
) -> GradientTransformation:
    """Adan: the update is -rate·((m̂ + b2·v̂) / (√n̂ + eps) + weight_decay·p). See `scale_by_adan`.

    `extrapolation=1 - b2` gives optax's values. Xie, Zhou, Li, Lin and Yan, "Adan: Adaptive
    Nesterov Momentum Algorithm for Faster Optimizing Deep Models", 2022.

    >>> tx, params = fo.adan(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    return chain(
        scale_by_adan(b1, b2, b3, eps, eps_root, extrapolation=extrapolation),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )


@factory
def optimistic_gradient_descent(
    learning_rate: ScalarOrSchedule, alpha: Scalar = 1.0, beta: Scalar = 1.0
) -> GradientTransformation:
    """For min-max games: the update is -rate·(alpha·g + beta·(g - the last g)).

    Mokhtari, Ozdaglar and Pattathil, "A Unified Analysis of Extra-gradient and Optimistic Gradient
    Methods for Saddle Point Problems: Proximal Point Approach", 2020.

    >>> tx, params = fo.optimistic_gradient_descent(0.1), [torch.ones(1)]
    >>> params, state = fo.step(tx, params, [torch.tensor([1.0])], tx.init(params))
    >>> fo.step(tx, params, [torch.tensor([2.0])], state)[0]
    [tensor([0.6000])]
    """
    return chain(scale_by_optimistic_gradient(alpha, beta), descend(learning_rate))


@factory
def optimistic_adam_v2(
    learning_rate: ScalarOrSchedule,
    *,
    alpha: Scalar = 1.0,
    beta: Scalar = 1.0,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    nesterov: bool = True,
) -> GradientTransformation:
    """Optimistic Adam: -rate·(alpha·d + beta·(d - the last d)), where d is Adam's direction.

    Daskalakis, Ilyas, Syrgkanis and Zeng, "Training GANs with Optimism", 2018.

    >>> tx, params = fo.optimistic_adam_v2(0.1, nesterov=False), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_optimistic_gradient(alpha, beta),
        descend(learning_rate),
    )
