"""Composable functional optimizers for PyTorch that compile to fused kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from funcopt import contrib, schedules, tree, tree_utils
from funcopt._aliases import (
    AdaptiveGradClipState,
    AddDecayedWeightsState,
    ClipState,
    InjectHyperparamsState,
    MultiTransformState,
    NonNegativeParamsState,
    ScaleByTrustRatioState,
    ScaleState,
)
from funcopt._checkpoint.distributed import load_distributed_checkpoint
from funcopt._checkpoint.flat import load_state_dict, state_dict
from funcopt._combine import (
    MaskedState,
    PartitionState,
    chain,
    freeze,
    identity,
    masked,
    multi_transform,
    named_chain,
    partition,
    selective_transform,
    set_to_zero,
)
from funcopt._cond import cond
from funcopt._core import EmptyState, GradientTransformation, GradientTransformationExtraArgs
from funcopt._descriptions import Field, describe
from funcopt._engine.fused import FusedStep, fuse
from funcopt._linesearch.backtracking import (
    BacktrackingLinesearchInfo,
    ScaleByBacktrackingLinesearchState,
    scale_by_backtracking_linesearch,
)
from funcopt._linesearch.line import value_and_grad_from_state
from funcopt._linesearch.zoom import (
    ScaleByZoomLinesearchState,
    ZoomLinesearchInfo,
    scale_by_zoom_linesearch,
)
from funcopt._masks import match
from funcopt._norms import global_norm
from funcopt._numerics import safe_increment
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
from funcopt._optimizers.everyday import adam, adamw, sgd
from funcopt._optimizers.extrapolation import adan, optimistic_adam_v2, optimistic_gradient_descent
from funcopt._optimizers.factored import adafactor, sm3
from funcopt._optimizers.layerwise import fromage, lamb, lars, novograd
from funcopt._optimizers.noisy import noisy_sgd
from funcopt._optimizers.rms import adadelta, adagrad, rmsprop
from funcopt._optimizers.searching import lbfgs, polyak_sgd
from funcopt._optimizers.signs import lion, rprop, sign_sgd, signum
from funcopt._properties import Properties
from funcopt._pure import Stage, pure
from funcopt._rule import Rule
from funcopt._step import apply_updates, step
from funcopt._targets import incremental_update, periodic_update
from funcopt._torch_optim.optimizer import Optimizer
from funcopt._transforms.adam import ScaleByAdamState, ScaleByAmsgradState, scale_by_adam
from funcopt._transforms.adam_variants import (
    ScaleByBeliefState,
    scale_by_adamax,
    scale_by_amsgrad,
    scale_by_belief,
    scale_by_radam,
    scale_by_yogi,
)
from funcopt._transforms.averaging import EmaState, ema
from funcopt._transforms.blocks import (
    ScaleByDistanceOverGradientsState,
    ScaleByNovogradState,
    clip_by_block_rms,
    scale_by_distance_over_gradients,
    scale_by_novograd,
    scale_by_param_block_norm,
    scale_by_param_block_rms,
    scale_by_trust_ratio,
)
from funcopt._transforms.clipping import ClipByGlobalNormState, clip, clip_by_global_norm
from funcopt._transforms.constraints import ZeroNansState, keep_params_nonnegative, zero_nans
from funcopt._transforms.decay import WeightDecaySchedule, add_decayed_weights
from funcopt._transforms.extrapolation import (
    ScaleByAdanState,
    ScaleByOptimisticGradientState,
    scale_by_adan,
    scale_by_optimistic_gradient,
)
from funcopt._transforms.factored import (
    FactoredState,
    ScaleBySM3State,
    scale_by_factored_rms,
    scale_by_sm3,
)
from funcopt._transforms.lbfgs import ScaleByLBFGSState, scale_by_lbfgs
from funcopt._transforms.momentum import TraceState, trace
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
from funcopt._transforms.rounding import CompensateRoundingState, compensate_rounding
from funcopt._transforms.scaling import (
    ScaleByScheduleState,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
)
from funcopt._transforms.signs import (
    ScaleByLionState,
    ScaleByRpropState,
    scale_by_lion,
    scale_by_rprop,
    scale_by_sign,
)
from funcopt._transforms.units import adaptive_grad_clip, centralize
from funcopt._transforms.whole_tree import normalize_by_update_norm, scale_by_polyak
from funcopt._trees import MaskedNode
from funcopt._wrappers.accumulate import AccumulateState, accumulate
from funcopt._wrappers.conditional import (
    ConditionallyMaskState,
    ConditionallyTransformState,
    conditionally_mask,
    conditionally_transform,
)
from funcopt._wrappers.flatten import flatten
from funcopt._wrappers.functions import stateless, stateless_with_tree_map, with_extra_args_support
from funcopt._wrappers.guard import ApplyIfFiniteState, apply_if_finite
from funcopt._wrappers.inject import InjectStatefulHyperparamsState, inject_hyperparams
from funcopt._wrappers.lookahead import LookaheadParams, LookaheadState, lookahead
from funcopt._wrappers.loss_scale import DynamicLossScaleState, dynamic_loss_scale
from funcopt._wrappers.monitoring import (
    MonitorState,
    SnapshotState,
    measure_with_ema,
    monitor,
    snapshot,
)
from funcopt._wrappers.multi_steps import (
    ApplyEvery,
    MultiSteps,
    MultiStepsState,
    apply_every,
    skip_large_updates,
    skip_not_finite,
)
from funcopt.schedules import (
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
)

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
    "BacktrackingLinesearchInfo",
    "ClipByGlobalNormState",
    "ClipState",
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
    "MaskedNode",
    "MaskedState",
    "MonitorState",
    "MultiSteps",
    "MultiStepsState",
    "MultiTransformState",
    "NonNegativeParamsState",
    "Optimizer",
    "PartitionState",
    "Properties",
    "Rule",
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
    "SnapshotState",
    "Stage",
    "TraceState",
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
    "centralize",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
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
    "exponential_decay",
    "flatten",
    "freeze",
    "fromage",
    "fuse",
    "global_norm",
    "identity",
    "incremental_update",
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
    "measure_with_ema",
    "monitor",
    "multi_transform",
    "nadam",
    "nadamw",
    "named_chain",
    "noisy_sgd",
    "normalize_by_update_norm",
    "novograd",
    "optimistic_adam_v2",
    "optimistic_gradient_descent",
    "partition",
    "periodic_update",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polyak_sgd",
    "polynomial_schedule",
    "privacy",
    "pure",
    "radam",
    "rmsprop",
    "rprop",
    "safe_increment",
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
    "value_and_grad_from_state",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "with_extra_args_support",
    "yogi",
    "zero_nans",
]
