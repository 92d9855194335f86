"""Composable functional optimizers for PyTorch that compile to fused kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from funcopt import schedules, tree
from funcopt._api_checkpoints import *  # noqa: F403
from funcopt._api_rules import *  # noqa: F403
from funcopt._api_shaped import *  # noqa: F403
from funcopt._api_windows import *  # noqa: F403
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
from funcopt._core import EmptyState, GradientTransformation, GradientTransformationExtraArgs
from funcopt._engine.fused import FusedStep, fuse
from funcopt._masks import match
from funcopt._norms import global_norm
from funcopt._numerics import safe_increment
from funcopt._optimizers.everyday import adam, adamw, sgd
from funcopt._rule import Rule
from funcopt._step import apply_updates, step
from funcopt._transforms.adam import ScaleByAdamState, ScaleByAmsgradState, scale_by_adam
from funcopt._transforms.clipping import ClipByGlobalNormState, clip, clip_by_global_norm
from funcopt._transforms.decay import WeightDecaySchedule, add_decayed_weights
from funcopt._transforms.momentum import TraceState, trace
from funcopt._transforms.scaling import (
    ScaleByScheduleState,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
)
from funcopt._trees import MaskedNode
from funcopt._wrappers.accumulate import AccumulateState, accumulate
from funcopt._wrappers.guard import ApplyIfFiniteState, apply_if_finite
from funcopt._wrappers.inject import InjectStatefulHyperparamsState, inject_hyperparams
from funcopt.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    join_schedules,
    linear_schedule,
    polynomial_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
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
    "ApplyIfFiniteState",
    "ClipByGlobalNormState",
    "EmptyState",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "InjectStatefulHyperparamsState",
    "MaskedNode",
    "MaskedState",
    "PartitionState",
    "Rule",
    "ScaleByAdamState",
    "ScaleByAmsgradState",
    "ScaleByScheduleState",
    "TraceState",
    "WeightDecaySchedule",
    "accumulate",
    "adam",
    "adamw",
    "add_decayed_weights",
    "apply_if_finite",
    "apply_updates",
    "chain",
    "clip",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "freeze",
    "fuse",
    "FusedStep",
    "global_norm",
    "identity",
    "inject_hyperparams",
    "interop",
    "join_schedules",
    "linear_schedule",
    "masked",
    "match",
    "multi_transform",
    "named_chain",
    "partition",
    "polynomial_schedule",
    "privacy",
    "safe_increment",
    "scale",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_schedule",
    "schedules",
    "selective_transform",
    "set_to_zero",
    "sgd",
    "step",
    "testing",
    "trace",
    "tree",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
]
