"""Adaptive optimizers whose second moments are much smaller than the parameters."""

from typing import Any

import torch

from funcopt import _checks
from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._combine import chain
from funcopt._core import GradientTransformation, factory
from funcopt._transforms.averaging import ema
from funcopt._transforms.blocks import clip_by_block_rms, scale_by_param_block_rms
from funcopt._transforms.decay import add_decayed_weights
from funcopt._transforms.factored import scale_by_factored_rms, scale_by_sm3
from funcopt._transforms.scaling import descend, scale, scale_by_learning_rate


@factory
def adafactor(
    learning_rate: ScalarOrSchedule | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Scalar = 0.8,
    decay_offset: int = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Scalar | None = 1.0,
    momentum: Scalar | None = None,
    dtype_momentum: torch.dtype | None = torch.float32,
    weight_decay_rate: ScalarOrSchedule | None = None,
    eps: Scalar = 1e-30,
    factored: bool = True,
    weight_decay_mask: Any = None,
) -> GradientTransformation:
    """Adafactor: the update is -rate·max(rms(p), 1e-3)·u / max(1, rms(u) / clipping_threshold).

    u comes from `scale_by_factored_rms`. Shazeer and Stern, "Adafactor: Adaptive Learning Rates
    with Sublinear Memory Cost", 2018.

    Args:
        learning_rate: None means 1.
        min_dim_size_to_factor: A leaf is factored if two of its axes are at least this long.
        decay_rate: The second moment's decay at step t is 1 - t^(-decay_rate).
        decay_offset: Steps to take off t.
        multiply_by_parameter_scale: False leaves out the factor with rms(p).
        clipping_threshold: None leaves out the clip.
        momentum: The decay of a moving average of the updates, which costs a full buffer.
        dtype_momentum: The dtype of that buffer.
        weight_decay_rate: The share of each parameter lost at each step, whatever the rate.
        eps: Added to each squared gradient.
        factored: False keeps every second moment whole.
        weight_decay_mask: The leaves to decay, as for `masked`.

    >>> tx, params = fo.adafactor(0.1), [torch.full((2,), 20.0)]
    >>> fo.step(tx, params, [torch.tensor([3.0, -4.0])], tx.init(params))[0]
    [tensor([18., 22.])]
    """
    offset, eps = _checks.integer("decay_offset", decay_offset), _checks.non_negative("eps", eps)
    stages = [scale_by_factored_rms(factored, decay_rate, offset, min_dim_size_to_factor, eps)]
    if clipping_threshold is not None:
        bound = _checks.number("clipping_threshold", clipping_threshold, at_least=0, allow_inf=True)
        stages.append(clip_by_block_rms(bound))
    if learning_rate is not None:
        stages.append(scale_by_learning_rate(learning_rate, flip_sign=False))
    if _checks.flag("multiply_by_parameter_scale", multiply_by_parameter_scale):
        stages.append(scale_by_param_block_rms())
    if momentum is not None:
        dtype = _checks.dtype("dtype_momentum", dtype_momentum)
        stages.append(ema(_checks.decay("momentum", momentum), False, dtype))
    if weight_decay_rate is not None:
        decay = _checks.rate("weight_decay_rate", weight_decay_rate)
        stages.append(add_decayed_weights(decay, weight_decay_mask))
    return chain(*stages, scale(-1.0))


@factory
def sm3(
    learning_rate: ScalarOrSchedule, momentum: Scalar = 0.9, eps: Scalar = 1e-8
) -> GradientTransformation:
    """SM3: Adagrad with one accumulator for each index of each axis. See `scale_by_sm3`.

    Anil, Gupta, Koren and Singer, "Memory-Efficient Adaptive Optimization", 2019.

    >>> tx, params = fo.sm3(1.0), [torch.ones(1, 2)]
    >>> fo.step(tx, params, [torch.tensor([[3.0, -4.0]])], tx.init(params))[0]
    [tensor([[0.9000, 1.1000]])]
    """
    momentum = _checks.number("momentum", momentum, at_least=0, at_most=1)
    return chain(scale_by_sm3(momentum, eps=eps), descend(learning_rate))
