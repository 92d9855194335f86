"""Further names that optax has for classes of state, and its names for types."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from funcopt._core import EmptyState
from funcopt._core.combine import PartitionState
from funcopt._stages.wrappers.inject import InjectStatefulHyperparamsState
from funcopt.schedules import Schedule

AdaptiveGradClipState = EmptyState
AddDecayedWeightsState = EmptyState
ClipState = EmptyState
NonNegativeParamsState = EmptyState
ScaleByTrustRatioState = EmptyState
ScaleState = EmptyState
InjectHyperparamsState = InjectStatefulHyperparamsState
MultiTransformState = PartitionState

ArrayTree: TypeAlias = Any
"""Tensors in any nesting of dicts, lists and tuples."""
Params: TypeAlias = ArrayTree
"""A tree of parameters."""
Updates: TypeAlias = ArrayTree
"""A tree of gradients or updates, with None for a leaf that has none."""
OptState: TypeAlias = ArrayTree
"""The state of any stage."""
MaskOrFn: TypeAlias = Any
"""A tree of booleans, a function of the parameters that returns one, or None."""
ScalarOrSchedule: TypeAlias = float | Tensor | Schedule
"""A number, a 0-d tensor or a schedule."""
TransformInitFn: TypeAlias = Callable[[Params], OptState]
"""`init(params) -> state`."""
TransformUpdateFn: TypeAlias = Callable[..., tuple[Updates, OptState]]
"""`update(updates, state, params=None) -> (updates, state)`."""
TransformUpdateExtraArgsFn: TypeAlias = TransformUpdateFn
"""An `update` that also takes extras by keyword."""
ShouldSkipUpdateFunction: TypeAlias = Callable[[Updates, Tensor, Params], tuple[Tensor, ArrayTree]]
"""`(updates, gradient_step, params) -> (skip, report)`, for `MultiSteps`."""


def init_empty_state(params: Params) -> EmptyState:
    """The `init` of a stage that keeps nothing.

    >>> fo.init_empty_state([torch.ones(1)])
    EmptyState()
    """
    return EmptyState()
