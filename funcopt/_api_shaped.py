"""Public names, gathered into the package."""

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
from funcopt._optimizers.factored import adafactor, sm3
from funcopt._optimizers.layerwise import fromage, lamb, lars, novograd
from funcopt._optimizers.searching import lbfgs, polyak_sgd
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
from funcopt._transforms.factored import (
    FactoredState,
    ScaleBySM3State,
    scale_by_factored_rms,
    scale_by_sm3,
)
from funcopt._transforms.lbfgs import ScaleByLBFGSState, scale_by_lbfgs
from funcopt._transforms.units import adaptive_grad_clip, centralize
from funcopt._transforms.whole_tree import normalize_by_update_norm, scale_by_polyak
from funcopt._wrappers.conditional import (
    ConditionallyMaskState,
    ConditionallyTransformState,
    conditionally_mask,
    conditionally_transform,
)
from funcopt._wrappers.flatten import flatten
from funcopt._wrappers.functions import stateless, stateless_with_tree_map, with_extra_args_support
from funcopt._wrappers.lookahead import LookaheadParams, LookaheadState, lookahead
from funcopt._wrappers.monitoring import (
    MonitorState,
    SnapshotState,
    measure_with_ema,
    monitor,
    snapshot,
)

__all__ = [
    "BacktrackingLinesearchInfo",
    "ConditionallyMaskState",
    "ConditionallyTransformState",
    "FactoredState",
    "LookaheadParams",
    "LookaheadState",
    "MonitorState",
    "ScaleByBacktrackingLinesearchState",
    "ScaleByDistanceOverGradientsState",
    "ScaleByLBFGSState",
    "ScaleByNovogradState",
    "ScaleBySM3State",
    "ScaleByZoomLinesearchState",
    "SnapshotState",
    "ZoomLinesearchInfo",
    "adafactor",
    "adaptive_grad_clip",
    "centralize",
    "clip_by_block_rms",
    "conditionally_mask",
    "conditionally_transform",
    "flatten",
    "fromage",
    "lamb",
    "lars",
    "lbfgs",
    "lookahead",
    "measure_with_ema",
    "monitor",
    "normalize_by_update_norm",
    "novograd",
    "polyak_sgd",
    "scale_by_backtracking_linesearch",
    "scale_by_distance_over_gradients",
    "scale_by_factored_rms",
    "scale_by_lbfgs",
    "scale_by_novograd",
    "scale_by_param_block_norm",
    "scale_by_param_block_rms",
    "scale_by_polyak",
    "scale_by_sm3",
    "scale_by_trust_ratio",
    "scale_by_zoom_linesearch",
    "sm3",
    "snapshot",
    "stateless",
    "stateless_with_tree_map",
    "value_and_grad_from_state",
    "with_extra_args_support",
]
