"""Public names, gathered into the package."""

from funcopt import contrib, tree_utils
from funcopt._combine import PartitionState
from funcopt._core import EmptyState
from funcopt._optimizers.adam_family import (
    adabelief,
    adamax,
    adamaxw,
    amsgrad,
    nadam,
    nadamw,
    radam,
    yogi,
)
from funcopt._optimizers.extrapolation import adan, optimistic_adam_v2, optimistic_gradient_descent
from funcopt._optimizers.noisy import noisy_sgd
from funcopt._optimizers.rms import adadelta, adagrad, rmsprop
from funcopt._optimizers.signs import lion, rprop, sign_sgd, signum
from funcopt._targets import incremental_update, periodic_update
from funcopt._transforms.adam_variants import (
    ScaleByBeliefState,
    scale_by_adamax,
    scale_by_amsgrad,
    scale_by_belief,
    scale_by_radam,
    scale_by_yogi,
)
from funcopt._transforms.averaging import EmaState, ema
from funcopt._transforms.constraints import ZeroNansState, keep_params_nonnegative, zero_nans
from funcopt._transforms.extrapolation import (
    ScaleByAdanState,
    ScaleByOptimisticGradientState,
    scale_by_adan,
    scale_by_optimistic_gradient,
)
from funcopt._transforms.noise import AddNoiseState, add_noise
from funcopt._transforms.rms import (
    ScaleByAdaDeltaState,
    ScaleByRmsState,
    ScaleByRmsWithCountState,
    ScaleByRssState,
    ScaleByRStdDevState,
    ScaleByRStdDevWithCountState,
    scale_by_adadelta,
    scale_by_rms,
    scale_by_rss,
    scale_by_stddev,
)
from funcopt._transforms.signs import (
    ScaleByLionState,
    ScaleByRpropState,
    scale_by_lion,
    scale_by_rprop,
    scale_by_sign,
)
from funcopt._wrappers.inject import InjectStatefulHyperparamsState
from funcopt.schedules import (
    cosine_onecycle_schedule,
    exponential_decay,
    linear_onecycle_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    sgdr_schedule,
    warmup_exponential_decay_schedule,
)

# optax's other names for the same classes.
AdaptiveGradClipState = EmptyState
AddDecayedWeightsState = EmptyState
ClipState = EmptyState
NonNegativeParamsState = EmptyState
ScaleByTrustRatioState = EmptyState
ScaleState = EmptyState
InjectHyperparamsState = InjectStatefulHyperparamsState
MultiTransformState = PartitionState

__all__ = [
    "AdaptiveGradClipState",
    "AddDecayedWeightsState",
    "AddNoiseState",
    "ClipState",
    "EmaState",
    "InjectHyperparamsState",
    "MultiTransformState",
    "NonNegativeParamsState",
    "ScaleByAdaDeltaState",
    "ScaleByAdanState",
    "ScaleByBeliefState",
    "ScaleByLionState",
    "ScaleByOptimisticGradientState",
    "ScaleByRStdDevState",
    "ScaleByRStdDevWithCountState",
    "ScaleByRmsState",
    "ScaleByRmsWithCountState",
    "ScaleByRpropState",
    "ScaleByRssState",
    "ScaleByTrustRatioState",
    "ScaleState",
    "ZeroNansState",
    "adabelief",
    "adadelta",
    "adagrad",
    "adamax",
    "adamaxw",
    "adan",
    "add_noise",
    "amsgrad",
    "contrib",
    "cosine_onecycle_schedule",
    "ema",
    "exponential_decay",
    "incremental_update",
    "keep_params_nonnegative",
    "linear_onecycle_schedule",
    "lion",
    "nadam",
    "nadamw",
    "noisy_sgd",
    "optimistic_adam_v2",
    "optimistic_gradient_descent",
    "periodic_update",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "radam",
    "rmsprop",
    "rprop",
    "scale_by_adadelta",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_amsgrad",
    "scale_by_belief",
    "scale_by_lion",
    "scale_by_optimistic_gradient",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rprop",
    "scale_by_rss",
    "scale_by_sign",
    "scale_by_stddev",
    "scale_by_yogi",
    "sgdr_schedule",
    "sign_sgd",
    "signum",
    "tree_utils",
    "warmup_exponential_decay_schedule",
    "yogi",
    "zero_nans",
]
