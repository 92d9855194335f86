"""Composable functional optimizers for PyTorch that compile to fused kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from funcopt import _released, contrib, optim, projections, schedules, tree, tree_utils
from funcopt._base.numerics import safe_increment
from funcopt._base.pytrees import MaskedNode
from funcopt._checkpoint.distributed import load_distributed_checkpoint
from funcopt._checkpoint.flat import load_state_dict, state_dict
from funcopt._core import (
    EmptyState,
    Field,
    GradientTransformation,
    Properties,
    Rule,
    Stage,
    apply_updates,
    chain,
    cond,
    describe,
    identity,
    masked,
    partition,
    set_to_zero,
)
from funcopt._core import recipes as _recipes
from funcopt._core.combine import (
    MaskedState,
    PartitionState,
    freeze,
    multi_transform,
    named_chain,
    selective_transform,
)
from funcopt._core.protocol import GradientTransformationExtraArgs
from funcopt._core.stage import pure
from funcopt._core.step import step
from funcopt._engine.fused import FusedStep, fuse
from funcopt._stages.adafactor import FactoredState, adafactor, scale_by_factored_rms
from funcopt._stages.adam import (
    ScaleByAdamState,
    ScaleByAmsgradState,
    adam,
    adamw,
    nadam,
    nadamw,
    scale_by_adam,
)
from funcopt._stages.adam_variants import (
    ScaleByBeliefState,
    adabelief,
    adamax,
    adamaxw,
    amsgrad,
    radam,
    scale_by_adamax,
    scale_by_amsgrad,
    scale_by_belief,
    scale_by_radam,
    scale_by_yogi,
    yogi,
)
from funcopt._stages.aliases import (
    AdaptiveGradClipState,
    AddDecayedWeightsState,
    ArrayTree,
    ClipState,
    InjectHyperparamsState,
    MaskOrFn,
    MultiTransformState,
    NonNegativeParamsState,
    OptState,
    Params,
    ScalarOrSchedule,
    ScaleByTrustRatioState,
    ScaleState,
    ShouldSkipUpdateFunction,
    TransformInitFn,
    TransformUpdateExtraArgsFn,
    TransformUpdateFn,
    Updates,
    init_empty_state,
)
from funcopt._stages.averaging import (
    AverageWeightsState,
    EmaState,
    average_weights,
    averaged_params,
    ema,
)
from funcopt._stages.blocks import (
    clip_by_block_rms,
    scale_by_param_block_norm,
    scale_by_param_block_rms,
)
from funcopt._stages.clipping import ClipByGlobalNormState, clip, clip_by_global_norm
from funcopt._stages.constraints import ZeroNansState, keep_params_nonnegative, zero_nans
from funcopt._stages.decay import WeightDecaySchedule, add_decayed_weights
from funcopt._stages.distance import (
    ScaleByDistanceOverGradientsState,
    scale_by_distance_over_gradients,
)
from funcopt._stages.extrapolation import (
    ScaleByAdanState,
    ScaleByOptimisticGradientState,
    adan,
    optimistic_adam_v2,
    optimistic_gradient_descent,
    scale_by_adan,
    scale_by_optimistic_gradient,
)
from funcopt._stages.layerwise import fromage, lamb, lars, scale_by_trust_ratio
from funcopt._stages.lbfgs import ScaleByLBFGSState, lbfgs, scale_by_lbfgs
from funcopt._stages.linesearch.backtracking import (
    BacktrackingLinesearchInfo,
    ScaleByBacktrackingLinesearchState,
    scale_by_backtracking_linesearch,
)
from funcopt._stages.linesearch.line import value_and_grad_from_state
from funcopt._stages.linesearch.zoom import (
    ScaleByZoomLinesearchState,
    ZoomLinesearchInfo,
    scale_by_zoom_linesearch,
)
from funcopt._stages.noise import AddNoiseState, add_noise, noisy_sgd
from funcopt._stages.novograd import ScaleByNovogradState, novograd, scale_by_novograd
from funcopt._stages.polyak import normalize_by_update_norm, polyak_sgd, scale_by_polyak
from funcopt._stages.rms import (
    ScaleByAdaDeltaState,
    ScaleByRmsState,
    ScaleByRmsWithCountState,
    ScaleByRssState,
    ScaleByRStdDevState,
    ScaleByRStdDevWithCountState,
    adadelta,
    adagrad,
    rmsprop,
    scale_by_adadelta,
    scale_by_rms,
    scale_by_rss,
    scale_by_stddev,
)
from funcopt._stages.roles import roles
from funcopt._stages.rounding import (
    CompensateRoundingState,
    RoundStochasticallyState,
    compensate_rounding,
    round_stochastically,
)
from funcopt._stages.scaling import (
    ScaleByScheduleState,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
)
from funcopt._stages.sgd import TraceState, sgd, trace
from funcopt._stages.signs import (
    ScaleByLionState,
    ScaleByRpropState,
    lion,
    rprop,
    scale_by_lion,
    scale_by_rprop,
    scale_by_sign,
    sign_sgd,
    signum,
)
from funcopt._stages.sm3 import ScaleBySM3State, scale_by_sm3, sm3
from funcopt._stages.units import adaptive_grad_clip, centralize
from funcopt._stages.wrappers.accumulate import AccumulateState, accumulate
from funcopt._stages.wrappers.compact import CompactState, compact, expand
from funcopt._stages.wrappers.conditional import (
    ConditionallyMaskState,
    ConditionallyTransformState,
    conditionally_mask,
    conditionally_transform,
)
from funcopt._stages.wrappers.flatten import flatten
from funcopt._stages.wrappers.functions import (
    stateless,
    stateless_with_tree_map,
    with_extra_args_support,
)
from funcopt._stages.wrappers.guard import ApplyIfFiniteState, apply_if_finite
from funcopt._stages.wrappers.inject import InjectStatefulHyperparamsState, inject_hyperparams
from funcopt._stages.wrappers.lookahead import LookaheadParams, LookaheadState, lookahead
from funcopt._stages.wrappers.loss_scale import DynamicLossScaleState, dynamic_loss_scale
from funcopt._stages.wrappers.monitoring import (
    MonitorState,
    SnapshotState,
    measure_with_ema,
    monitor,
    snapshot,
)
from funcopt._stages.wrappers.multi_steps import (
    ApplyEvery,
    MultiSteps,
    MultiStepsState,
    apply_every,
    skip_large_updates,
    skip_not_finite,
)
from funcopt.optim._optimizer import Optimizer
from funcopt.schedules import (
    Schedule,
    constant_schedule,
    cosine_decay_schedule,
    cosine_onecycle_schedule,
    exponential_decay,
    join_schedules,
    linear_onecycle_schedule,
    linear_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    polynomial_schedule,
    sgdr_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
    warmup_stable_decay_schedule,
)
from funcopt.tree._arithmetic import (
    bias_correction,
    update_infinity_moment,
    update_moment,
    update_moment_per_elem_norm,
)
from funcopt.tree._derivatives import safe_norm, safe_root_mean_squares, scale_gradient
from funcopt.tree._iterations import matrix_inverse_pth_root, power_iteration
from funcopt.tree._masks import match
from funcopt.tree._norms import global_norm
from funcopt.tree._targets import incremental_update, periodic_update

if TYPE_CHECKING:
    from funcopt import interop, privacy, testing

_ON_FIRST_USE = ("interop", "privacy", "testing")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _ON_FIRST_USE:
            return importlib.import_module(f"funcopt.{name}")
        raise AttributeError(f"module 'funcopt' has no attribute {name!r}")


__all__ = [
    "AccumulateState",
    "AdaptiveGradClipState",
    "AddDecayedWeightsState",
    "AddNoiseState",
    "ApplyEvery",
    "ApplyIfFiniteState",
    "ArrayTree",
    "AverageWeightsState",
    "BacktrackingLinesearchInfo",
    "ClipByGlobalNormState",
    "ClipState",
    "CompactState",
    "CompensateRoundingState",
    "ConditionallyMaskState",
    "ConditionallyTransformState",
    "DynamicLossScaleState",
    "EmaState",
    "EmptyState",
    "FactoredState",
    "Field",
    "FusedStep",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
    "LookaheadParams",
    "LookaheadState",
    "MaskOrFn",
    "MaskedNode",
    "MaskedState",
    "MonitorState",
    "MultiSteps",
    "MultiStepsState",
    "MultiTransformState",
    "NonNegativeParamsState",
    "OptState",
    "Optimizer",
    "Params",
    "PartitionState",
    "Properties",
    "RoundStochasticallyState",
    "Rule",
    "ScalarOrSchedule",
    "ScaleByAdaDeltaState",
    "ScaleByAdamState",
    "ScaleByAdanState",
    "ScaleByAmsgradState",
    "ScaleByBacktrackingLinesearchState",
    "ScaleByBeliefState",
    "ScaleByDistanceOverGradientsState",
    "ScaleByLBFGSState",
    "ScaleByLionState",
    "ScaleByNovogradState",
    "ScaleByOptimisticGradientState",
    "ScaleByRStdDevState",
    "ScaleByRStdDevWithCountState",
    "ScaleByRmsState",
    "ScaleByRmsWithCountState",
    "ScaleByRpropState",
    "ScaleByRssState",
    "ScaleBySM3State",
    "ScaleByScheduleState",
    "ScaleByTrustRatioState",
    "ScaleByZoomLinesearchState",
    "ScaleState",
    "Schedule",
    "ShouldSkipUpdateFunction",
    "SnapshotState",
    "Stage",
    "TraceState",
    "TransformInitFn",
    "TransformUpdateExtraArgsFn",
    "TransformUpdateFn",
    "Updates",
    "WeightDecaySchedule",
    "ZeroNansState",
    "ZoomLinesearchInfo",
    "accumulate",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "amsgrad",
    "apply_every",
    "apply_if_finite",
    "apply_updates",
    "average_weights",
    "averaged_params",
    "bias_correction",
    "centralize",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "compact",
    "compensate_rounding",
    "cond",
    "conditionally_mask",
    "conditionally_transform",
    "constant_schedule",
    "contrib",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "describe",
    "dynamic_loss_scale",
    "ema",
    "expand",
    "exponential_decay",
    "flatten",
    "freeze",
    "fromage",
    "fuse",
    "global_norm",
    "identity",
    "incremental_update",
    "init_empty_state",
    "inject_hyperparams",
    "interop",
    "join_schedules",
    "keep_params_nonnegative",
    "lamb",
    "lars",
    "lbfgs",
    "linear_onecycle_schedule",
    "linear_schedule",
    "lion",
    "load_distributed_checkpoint",
    "load_state_dict",
    "lookahead",
    "masked",
    "match",
    "matrix_inverse_pth_root",
    "measure_with_ema",
    "monitor",
    "multi_transform",
    "nadam",
    "nadamw",
    "named_chain",
    "noisy_sgd",
    "normalize_by_update_norm",
    "novograd",
    "optim",
    "optimistic_adam_v2",
    "optimistic_gradient_descent",
    "partition",
    "periodic_update",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polyak_sgd",
    "polynomial_schedule",
    "power_iteration",
    "privacy",
    "projections",
    "pure",
    "radam",
    "rmsprop",
    "roles",
    "round_stochastically",
    "rprop",
    "safe_increment",
    "safe_norm",
    "safe_root_mean_squares",
    "scale",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_amsgrad",
    "scale_by_backtracking_linesearch",
    "scale_by_belief",
    "scale_by_distance_over_gradients",
    "scale_by_factored_rms",
    "scale_by_lbfgs",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_novograd",
    "scale_by_optimistic_gradient",
    "scale_by_param_block_norm",
    "scale_by_param_block_rms",
    "scale_by_polyak",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rprop",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_sign",
    "scale_by_sm3",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "scale_by_zoom_linesearch",
    "scale_gradient",
    "schedules",
    "selective_transform",
    "set_to_zero",
    "sgd",
    "sgdr_schedule",
    "sign_sgd",
    "signum",
    "skip_large_updates",
    "skip_not_finite",
    "sm3",
    "snapshot",
    "state_dict",
    "stateless",
    "stateless_with_tree_map",
    "step",
    "testing",
    "trace",
    "tree",
    "tree_utils",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
    "value_and_grad_from_state",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_stable_decay_schedule",
    "with_extra_args_support",
    "yogi",
    "zero_nans",
]


_recipes.publish(globals())
_released.install()
