"""Adam's relatives."""

from typing import Any

import torch

from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._combine import chain
from funcopt._core import GradientTransformation, factory
from funcopt._optimizers.everyday import adam, adamw
from funcopt._transforms.adam_variants import (
    scale_by_adamax,
    scale_by_amsgrad,
    scale_by_belief,
    scale_by_radam,
    scale_by_yogi,
)
from funcopt._transforms.ademamix import scale_by_ademamix
from funcopt._transforms.adopt import FOURTH_ROOT, scale_by_adopt
from funcopt._transforms.decay import add_decayed_weights
from funcopt._transforms.scaling import descend


@factory
def nadam(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """`adam` with Nesterov's momentum: m̂ = b1·m / (1 - b1ᵗ⁺¹) + (1 - b1)·g / (1 - b1ᵗ).

    b1 is constant, where torch.optim's NAdam warms it up. Dozat, "Incorporating Nesterov Momentum
    into Adam", 2016.

    >>> tx, params = fo.nadam(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.8526])]
    """
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)


@factory
def nadamw(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """`nadam` with `adamw`'s decay: the update is -rate·(m̂ / (√v̂ + eps) + weight_decay·p).

    Dozat, "Incorporating Nesterov Momentum into Adam", 2016.

    >>> tx, params = fo.nadamw(0.1, weight_decay=0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.8426])]
    """
    return adamw(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov
    )


@factory
def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> GradientTransformation:
    """AMSGrad: the update is -rate·m̂ / (√(the largest v̂ so far) + eps). See `scale_by_amsgrad`.

    For torch.optim's variant, use `adam(amsgrad=True)`. Reddi, Kale and Kumar, "On the Convergence
    of Adam and Beyond", 2018.

    >>> tx, params = fo.amsgrad(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    return chain(
        scale_by_amsgrad(b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu),
        descend(learning_rate),
    )


@factory
def adamax(
    learning_rate: ScalarOrSchedule, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> GradientTransformation:
    """AdaMax: the update is -rate·m̂ / u, where u ← max(b2·u, |g| + eps).

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    >>> tx, params = fo.adamax(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    return chain(scale_by_adamax(b1, b2, eps), descend(learning_rate))


@factory
def adamaxw(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
) -> GradientTransformation:
    """`adamax` with decoupled decay: the update is -rate·(m̂ / u + weight_decay·p).

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.

    >>> tx, params = fo.adamaxw(0.1, weight_decay=0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.8900])]
    """
    return chain(
        scale_by_adamax(b1, b2, eps),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )


@factory
def adabelief(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-16,
    eps_root: Scalar = 1e-16,
    weight_decay: ScalarOrSchedule | None = None,
    weight_decay_mask: Any = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """AdaBelief: Adam with |g - m|² in place of |g|², and decoupled decay. See `scale_by_belief`.

    Zhuang and others, "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed
    Gradients", 2020.

    >>> tx, params = fo.adabelief(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.8889])]
    """
    decay = [] if weight_decay is None else [add_decayed_weights(weight_decay, weight_decay_mask)]
    return chain(
        scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov), *decay, descend(learning_rate)
    )


@factory
def yogi(
    learning_rate: ScalarOrSchedule, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-3
) -> GradientTransformation:
    """Yogi: Adam with v ← v + (1 - b2)·sign(|g|² - v)·|g|². See `scale_by_yogi`.

    Zaheer, Reddi, Sachan, Kale and Kumar, "Adaptive Methods for Nonconvex Optimization", 2018.

    >>> tx, params = fo.yogi(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    return chain(scale_by_yogi(b1, b2, eps), descend(learning_rate))


@factory
def radam(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    threshold: Scalar = 5.0,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """RAdam: -rate·m̂ for the first few steps, then Adam's update times r. See `scale_by_radam`.

    Liu and others, "On the Variance of the Adaptive Learning Rate and Beyond", 2020.

    >>> tx, params = fo.radam(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.3000])]
    """
    return chain(
        scale_by_radam(b1, b2, eps, eps_root, threshold, nesterov=nesterov), descend(learning_rate)
    )


@factory
def ademamix(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    b3: ScalarOrSchedule = 0.9999,
    alpha: ScalarOrSchedule = 5.0,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> GradientTransformation:
    """AdEMAMix: the update is -rate·((m̂ + alpha·s) / (√v̂ + eps) + weight_decay·p).

    s is a slow average of the gradient; see `scale_by_ademamix`. Pagliardini, Ablin and Grangier,
    "The AdEMAMix Optimizer: Better, Faster, Older", 2024.

    >>> tx, params = fo.contrib.ademamix(0.1, b3=0.9), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.8500])]
    """
    return chain(
        scale_by_ademamix(b1, b2, b3, alpha, eps, eps_root, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        descend(learning_rate),
    )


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
