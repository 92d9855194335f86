"""Further names that optax has for classes of state."""

from funcopt._core import EmptyState
from funcopt._core.combine import PartitionState
from funcopt._stages.wrappers.inject import InjectStatefulHyperparamsState

AdaptiveGradClipState = EmptyState
AddDecayedWeightsState = EmptyState
ClipState = EmptyState
NonNegativeParamsState = EmptyState
ScaleByTrustRatioState = EmptyState
ScaleState = EmptyState
InjectHyperparamsState = InjectStatefulHyperparamsState
MultiTransformState = PartitionState
