"""The protocol of stages. This module's names are the public language in which they are written."""

from funcopt._base.descriptions import Field, describe
from funcopt._base.pytrees import MaskedNode
from funcopt._core.combine import chain, identity, masked, partition, set_to_zero
from funcopt._core.properties import Properties
from funcopt._core.protocol import EmptyState, GradientTransformation
from funcopt._core.rule import Rule
from funcopt._core.stage import Stage
from funcopt._core.step import apply_updates
from funcopt.tree._cond import cond
from funcopt.tree._norms import global_norm

__all__ = [
    "EmptyState",
    "Field",
    "GradientTransformation",
    "MaskedNode",
    "Properties",
    "Rule",
    "Stage",
    "apply_updates",
    "chain",
    "cond",
    "describe",
    "global_norm",
    "identity",
    "masked",
    "partition",
    "set_to_zero",
]
