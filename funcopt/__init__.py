"""Composable functional optimizers for PyTorch that compile to fused kernels."""

import importlib as _importlib
import typing as _typing

from funcopt import (
    contrib as contrib,
    optim as optim,
    projections as projections,
    schedules as schedules,
    tree as tree,
    tree_utils as tree_utils,
)
from funcopt._base.numerics import safe_increment as safe_increment
from funcopt._base.pytrees import MaskedNode as MaskedNode
from funcopt._checkpoint.distributed import (
    load_distributed_checkpoint as load_distributed_checkpoint,
)
from funcopt._checkpoint.flat import load_state_dict as load_state_dict, state_dict as state_dict
from funcopt._checkpoint.vectors import _flattened_state  # noqa: F401
from funcopt._core import (
    EmptyState as EmptyState,
    Field as Field,
    GradientTransformation as GradientTransformation,
    Properties as Properties,
    Rule as Rule,
    Stage as Stage,
    apply_updates as apply_updates,
    chain as chain,
    cond as cond,
    describe as describe,
    identity as identity,
    masked as masked,
    partition as partition,
    recipes as _recipes,
    set_to_zero as set_to_zero,
)
from funcopt._core.combine import (
    MaskedState as MaskedState,
    PartitionState as PartitionState,
    freeze as freeze,
    multi_transform as multi_transform,
    named_chain as named_chain,
    selective_transform as selective_transform,
)
from funcopt._core.dispatch import eager as eager
from funcopt._autodiff.root import custom_root as custom_root
from funcopt._autodiff.scan import scan as scan
from funcopt._core.protocol import (
    GradientTransformationExtraArgs as GradientTransformationExtraArgs,
)
from funcopt._core.stage import pure as pure
from funcopt._core.step import step as step
from funcopt._engine.runtime.fused import FusedStep as FusedStep, fuse as fuse
from funcopt._legacy import pickles as _pickles
from funcopt._stages.adafactor import (
    FactoredState as FactoredState,
    adafactor as adafactor,
    scale_by_factored_rms as scale_by_factored_rms,
)
from funcopt._stages.adam import (
    ScaleByAdamState as ScaleByAdamState,
    ScaleByAmsgradState as ScaleByAmsgradState,
    adam as adam,
    adamw as adamw,
    nadam as nadam,
    nadamw as nadamw,
    scale_by_adam as scale_by_adam,
)
from funcopt._stages.adam_variants import (
    ScaleByBeliefState as ScaleByBeliefState,
    adabelief as adabelief,
    adamax as adamax,
    adamaxw as adamaxw,
    amsgrad as amsgrad,
    radam as radam,
    scale_by_adamax as scale_by_adamax,
    scale_by_amsgrad as scale_by_amsgrad,
    scale_by_belief as scale_by_belief,
    scale_by_radam as scale_by_radam,
    scale_by_yogi as scale_by_yogi,
    yogi as yogi,
)
from funcopt._stages.aliases import (
    AdaptiveGradClipState as AdaptiveGradClipState,
    AddDecayedWeightsState as AddDecayedWeightsState,
    ArrayTree as ArrayTree,
    ClipState as ClipState,
    InjectHyperparamsState as InjectHyperparamsState,
    MaskOrFn as MaskOrFn,
    MultiTransformState as MultiTransformState,
    NonNegativeParamsState as NonNegativeParamsState,
    OptState as OptState,
    Params as Params,
    ScalarOrSchedule as ScalarOrSchedule,
    ScaleByTrustRatioState as ScaleByTrustRatioState,
    ScaleState as ScaleState,
    ShouldSkipUpdateFunction as ShouldSkipUpdateFunction,
    TransformInitFn as TransformInitFn,
    TransformUpdateExtraArgsFn as TransformUpdateExtraArgsFn,
    TransformUpdateFn as TransformUpdateFn,
    Updates as Updates,
    init_empty_state as init_empty_state,
)
from funcopt._stages.averaging import (
    AverageWeightsState as AverageWeightsState,
    EmaState as EmaState,
    average_weights as average_weights,
    averaged_params as averaged_params,
    ema as ema,
)
from funcopt._stages.blocks import (
    clip_by_block_rms as clip_by_block_rms,
    scale_by_param_block_norm as scale_by_param_block_norm,
    scale_by_param_block_rms as scale_by_param_block_rms,
)
from funcopt._stages.clipping import (
    ClipByGlobalNormState as ClipByGlobalNormState,
    clip as clip,
    clip_by_global_norm as clip_by_global_norm,
)
from funcopt._stages.constraints import (
    ZeroNansState as ZeroNansState,
    keep_params_nonnegative as keep_params_nonnegative,
    zero_nans as zero_nans,
)
from funcopt._stages.decay import (
    WeightDecaySchedule as WeightDecaySchedule,
    add_decayed_weights as add_decayed_weights,
)
from funcopt._stages.distance import (
    ScaleByDistanceOverGradientsState as ScaleByDistanceOverGradientsState,
    scale_by_distance_over_gradients as scale_by_distance_over_gradients,
)
from funcopt._stages.extrapolation import (
    ScaleByAdanState as ScaleByAdanState,
    ScaleByOptimisticGradientState as ScaleByOptimisticGradientState,
    adan as adan,
    optimistic_adam_v2 as optimistic_adam_v2,
    optimistic_gradient_descent as optimistic_gradient_descent,
    scale_by_adan as scale_by_adan,
    scale_by_optimistic_gradient as scale_by_optimistic_gradient,
)
from funcopt._stages.layerwise import (
    fromage as fromage,
    lamb as lamb,
    lars as lars,
    scale_by_trust_ratio as scale_by_trust_ratio,
)
from funcopt._stages.lbfgs import (
    ScaleByLBFGSState as ScaleByLBFGSState,
    lbfgs as lbfgs,
    scale_by_lbfgs as scale_by_lbfgs,
)
from funcopt._stages.linesearch.backtracking import (
    BacktrackingLinesearchInfo as BacktrackingLinesearchInfo,
    ScaleByBacktrackingLinesearchState as ScaleByBacktrackingLinesearchState,
    scale_by_backtracking_linesearch as scale_by_backtracking_linesearch,
)
from funcopt._stages.linesearch.line import value_and_grad_from_state as value_and_grad_from_state
from funcopt._stages.linesearch.zoom import (
    ScaleByZoomLinesearchState as ScaleByZoomLinesearchState,
    ZoomLinesearchInfo as ZoomLinesearchInfo,
    scale_by_zoom_linesearch as scale_by_zoom_linesearch,
)
from funcopt._stages.noise import (
    AddNoiseState as AddNoiseState,
    add_noise as add_noise,
    noisy_sgd as noisy_sgd,
)
from funcopt._stages.novograd import (
    ScaleByNovogradState as ScaleByNovogradState,
    novograd as novograd,
    scale_by_novograd as scale_by_novograd,
)
from funcopt._stages.polyak import (
    normalize_by_update_norm as normalize_by_update_norm,
    polyak_sgd as polyak_sgd,
    scale_by_polyak as scale_by_polyak,
)
from funcopt._stages.rms import (
    ScaleByAdaDeltaState as ScaleByAdaDeltaState,
    ScaleByRmsState as ScaleByRmsState,
    ScaleByRmsWithCountState as ScaleByRmsWithCountState,
    ScaleByRssState as ScaleByRssState,
    ScaleByRStdDevState as ScaleByRStdDevState,
    ScaleByRStdDevWithCountState as ScaleByRStdDevWithCountState,
    adadelta as adadelta,
    adagrad as adagrad,
    rmsprop as rmsprop,
    scale_by_adadelta as scale_by_adadelta,
    scale_by_rms as scale_by_rms,
    scale_by_rss as scale_by_rss,
    scale_by_stddev as scale_by_stddev,
)
from funcopt._stages.roles import roles as roles
from funcopt._stages.rounding import (
    CompensateRoundingState as CompensateRoundingState,
    RoundStochasticallyState as RoundStochasticallyState,
    compensate_rounding as compensate_rounding,
    round_stochastically as round_stochastically,
)
from funcopt._stages.scaling import (
    ScaleByScheduleState as ScaleByScheduleState,
    scale as scale,
    scale_by_learning_rate as scale_by_learning_rate,
    scale_by_schedule as scale_by_schedule,
)
from funcopt._stages.sgd import TraceState as TraceState, sgd as sgd, trace as trace
from funcopt._stages.signs import (
    ScaleByLionState as ScaleByLionState,
    ScaleByRpropState as ScaleByRpropState,
    lion as lion,
    rprop as rprop,
    scale_by_lion as scale_by_lion,
    scale_by_rprop as scale_by_rprop,
    scale_by_sign as scale_by_sign,
    sign_sgd as sign_sgd,
    signum as signum,
)
from funcopt._stages.sm3 import (
    ScaleBySM3State as ScaleBySM3State,
    scale_by_sm3 as scale_by_sm3,
    sm3 as sm3,
)
from funcopt._stages.units import adaptive_grad_clip as adaptive_grad_clip, centralize as centralize
from funcopt._stages.wrappers.accumulate import (
    AccumulateState as AccumulateState,
    accumulate as accumulate,
)
from funcopt._stages.wrappers.compact import (
    CompactState as CompactState,
    compact as compact,
    expand as expand,
)
from funcopt._stages.wrappers.conditional import (
    ConditionallyMaskState as ConditionallyMaskState,
    ConditionallyTransformState as ConditionallyTransformState,
    conditionally_mask as conditionally_mask,
    conditionally_transform as conditionally_transform,
)
from funcopt._stages.wrappers.flatten import flatten as flatten
from funcopt._stages.wrappers.functions import (
    stateless as stateless,
    stateless_with_tree_map as stateless_with_tree_map,
    with_extra_args_support as with_extra_args_support,
)
from funcopt._stages.wrappers.norms import (
    TrackNormsState as TrackNormsState,
    track_norms as track_norms,
)
from funcopt._stages.wrappers.sparse import sparse_rows as sparse_rows
from funcopt._stages.wrappers.spikes import (
    SkipSpikesState as SkipSpikesState,
    skip_spikes as skip_spikes,
)
from funcopt._stages.wrappers.guard import (
    ApplyIfFiniteState as ApplyIfFiniteState,
    apply_if_finite as apply_if_finite,
)
from funcopt._stages.wrappers.inject import (
    InjectStatefulHyperparamsState as InjectStatefulHyperparamsState,
    inject_hyperparams as inject_hyperparams,
)
from funcopt._stages.wrappers.lookahead import (
    LookaheadParams as LookaheadParams,
    LookaheadState as LookaheadState,
    lookahead as lookahead,
)
from funcopt._stages.wrappers.loss_scale import (
    DynamicLossScaleState as DynamicLossScaleState,
    dynamic_loss_scale as dynamic_loss_scale,
)
from funcopt._stages.wrappers.monitoring import (
    MonitorState as MonitorState,
    SnapshotState as SnapshotState,
    measure_with_ema as measure_with_ema,
    monitor as monitor,
    snapshot as snapshot,
)
from funcopt._stages.wrappers.multi_steps import (
    ApplyEvery as ApplyEvery,
    MultiSteps as MultiSteps,
    MultiStepsState as MultiStepsState,
    apply_every as apply_every,
    skip_large_updates as skip_large_updates,
    skip_not_finite as skip_not_finite,
)
from funcopt.optim._optimizer import Optimizer as Optimizer
from funcopt.schedules import (
    Schedule as Schedule,
    constant_schedule as constant_schedule,
    cosine_decay_schedule as cosine_decay_schedule,
    cosine_onecycle_schedule as cosine_onecycle_schedule,
    exponential_decay as exponential_decay,
    join_schedules as join_schedules,
    linear_onecycle_schedule as linear_onecycle_schedule,
    linear_schedule as linear_schedule,
    piecewise_constant_schedule as piecewise_constant_schedule,
    piecewise_interpolate_schedule as piecewise_interpolate_schedule,
    polynomial_schedule as polynomial_schedule,
    sgdr_schedule as sgdr_schedule,
    warmup_constant_schedule as warmup_constant_schedule,
    warmup_cosine_decay_schedule as warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule as warmup_exponential_decay_schedule,
    warmup_stable_decay_schedule as warmup_stable_decay_schedule,
)
from funcopt.tree._arithmetic import (
    bias_correction as bias_correction,
    update_infinity_moment as update_infinity_moment,
    update_moment as update_moment,
    update_moment_per_elem_norm as update_moment_per_elem_norm,
)
from funcopt.tree._derivatives import (
    safe_norm as safe_norm,
    safe_root_mean_squares as safe_root_mean_squares,
    scale_gradient as scale_gradient,
)
from funcopt.tree._iterations import (
    matrix_inverse_pth_root as matrix_inverse_pth_root,
    power_iteration as power_iteration,
)
from funcopt.tree._masks import match as match
from funcopt.tree._norms import global_norm as global_norm
from funcopt.tree._targets import (
    incremental_update as incremental_update,
    periodic_update as periodic_update,
)

if _typing.TYPE_CHECKING:
    from funcopt import interop as interop, privacy as privacy, testing as testing

_ON_FIRST_USE = ("interop", "privacy", "testing")

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any:
        if name in _ON_FIRST_USE:
            return _importlib.import_module(f"funcopt.{name}")
        raise AttributeError(f"module 'funcopt' has no attribute {name!r}")


_recipes.publish(globals(), *_ON_FIRST_USE)
_pickles.install()
