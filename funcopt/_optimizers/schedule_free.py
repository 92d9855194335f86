"""Schedule-free SGD and AdamW."""

import torch

from funcopt import _checks
from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._combine import chain
from funcopt._core import GradientTransformation, factory
from funcopt._optimizers.everyday import sgd
from funcopt._transforms.decay import add_decayed_weights
from funcopt._transforms.rms import scale_by_rms
from funcopt._transforms.scaling import descend
from funcopt._wrappers.schedule_free import schedule_free
from funcopt.schedules import warmup_constant_schedule


def _rate(learning_rate: ScalarOrSchedule, warmup_steps: int | None) -> ScalarOrSchedule:
    if warmup_steps is None:
        return learning_rate
    peak = _checks.non_negative("learning_rate", learning_rate)
    return warmup_constant_schedule(0.0, peak, warmup_steps)


@factory
def schedule_free_sgd(
    learning_rate: ScalarOrSchedule = 1.0,
    warmup_steps: int | None = None,
    b1: Scalar = 0.9,
    weight_decay: ScalarOrSchedule | None = None,
    weight_lr_power: Scalar = 2.0,
    state_dtype: torch.dtype | None = None,
) -> GradientTransformation:
    """`schedule_free` around z ← z - rate·(g + weight_decay·y), after a linear warm-up from 0.

    Evaluate `schedule_free_eval_params(state, params)`, not the parameters. Defazio and others,
    "The Road Less Scheduled", 2024.

    >>> tx, params = fo.contrib.schedule_free_sgd(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.ones(1)], tx.init(params))[0]
    [tensor([0.9000])]
    """
    rate = _rate(learning_rate, warmup_steps)
    base = sgd(rate)
    if weight_decay is not None:
        base = chain(add_decayed_weights(weight_decay), base)
    return schedule_free(base, rate, b1, weight_lr_power, state_dtype)


@factory
def schedule_free_adamw(
    learning_rate: ScalarOrSchedule = 0.0025,
    warmup_steps: int | None = None,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_lr_power: Scalar = 2.0,
    state_dtype: torch.dtype | None = None,
) -> GradientTransformation:
    """`schedule_free` around z ← z - rate·(g / (√v̂ + eps) + weight_decay·y), after a warm-up.

    It keeps two buffers, as AdamW does. Evaluate `schedule_free_eval_params(state, params)`, not
    the parameters. Defazio and others, "The Road Less Scheduled", 2024.

    >>> tx, params = fo.contrib.schedule_free_adamw(0.1), [torch.ones(1)]
    >>> fo.step(tx, params, [torch.tensor([7.0])], tx.init(params))[0]
    [tensor([0.9000])]
    """
    rate = _rate(learning_rate, warmup_steps)
    base = chain(
        scale_by_rms(_checks.decay("b2", b2), eps, eps_in_sqrt=False, bias_correction=True),
        add_decayed_weights(weight_decay),
        descend(rate),
    )
    return schedule_free(base, rate, b1, weight_lr_power, state_dtype)
