"""Optimizers that step by a sign."""

from typing import Any

import torch

from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._combine import chain
from funcopt._core import GradientTransformation, factory
from funcopt._transforms.averaging import ema
from funcopt._transforms.decay import add_decayed_weights
from funcopt._transforms.moments import fraction
from funcopt._transforms.scaling import descend, scale
from funcopt._transforms.signs import scale_by_lion, scale_by_rprop, scale_by_sign


@factory
def sign_sgd(learning_rate: ScalarOrSchedule) -> GradientTransformation:
    """signSGD: the update is -rate·sign(g).

    Bernstein, Wang, Azizzadenesheli and Anandkumar, "signSGD: Compressed Optimisation for
    Non-Convex Problems", 2018.

    >>> tx, params = fo.sign_sgd(0.1), [torch.ones(2)]
    >>> fo.step(tx, params, [torch.tensor([7.0, -0.01])], tx.init(params))[0]
    [tensor([0.9000, 1.1000])]
    """
    return chain(scale_by_sign(), descend(learning_rate))


@factory
def signum(
    learning_rate: ScalarOrSchedule,
    beta: Scalar = 0.9,
    accumulator_dtype: torch.dtype | None = None,
) -> GradientTransformation:
    """Signum: the update is -rate·sign(m), where m ← beta·m + (1 - beta)·g.

    Bernstein, Wang, Azizzadenesheli and Anandkumar, "signSGD: Compressed Optimisation for
    Non-Convex Problems", 2018.

    >>> tx, params = fo.signum(0.1), [torch.ones(1)]
    >>> params, state = fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))
    >>> fo.step(tx, params, [torch.tensor([-1.0])], state)[0]
    [tensor([0.8000])]
    """
    average = ema(fraction("beta", beta), False, accumulator_dtype)
    return chain(average, scale_by_sign(), descend(learning_rate))


@factory
def lion(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    mu_dtype: torch.dtype | None = None,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: Any = None,
) -> GradientTransformation:
    """Lion: the update is -rate·(sign(b1·m + (1 - b1)·g) + weight_decay·p). See `scale_by_lion`.

    It keeps one buffer to Adam's two. Its steps are larger, so it wants a smaller rate. Chen and
    others, "Symbolic Discovery of Optimization Algorithms", 2023.

    >>> tx, params = fo.lion(0.1, weight_decay=0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.8900])]
    """
    return chain(
        scale_by_lion(b1, b2, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )


@factory
def rprop(
    learning_rate: Scalar,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: Scalar = 1e-6,
    max_step_size: Scalar = 50.0,
) -> GradientTransformation:
    """Rprop: the update is -size·sign(g), with a size for each element. See `scale_by_rprop`.

    It suits full batches. Riedmiller and Braun, "A Direct Adaptive Method for Faster
    Backpropagation Learning: The RPROP Algorithm", 1993.

    >>> tx, params = fo.rprop(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    sizes = scale_by_rprop(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size)
    return chain(sizes, scale(-1.0))
