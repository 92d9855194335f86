"""Public names, gathered into the package."""

from funcopt._torch_optim.optimizer import Optimizer
from funcopt._transforms.rounding import CompensateRoundingState, compensate_rounding
from funcopt._wrappers.loss_scale import DynamicLossScaleState, dynamic_loss_scale
from funcopt._wrappers.multi_steps import (
    ApplyEvery,
    MultiSteps,
    MultiStepsState,
    apply_every,
    skip_large_updates,
    skip_not_finite,
)

__all__ = [
    "ApplyEvery",
    "CompensateRoundingState",
    "DynamicLossScaleState",
    "MultiSteps",
    "MultiStepsState",
    "Optimizer",
    "apply_every",
    "compensate_rounding",
    "dynamic_loss_scale",
    "skip_large_updates",
    "skip_not_finite",
]
