"""The protocol of stages. This module's names are the public language in which they are written."""

from funcopt._base.descriptions import Field as Field, describe as describe
from funcopt._base.pytrees import MaskedNode as MaskedNode
from funcopt._core.combine import (
    chain as chain,
    identity as identity,
    masked as masked,
    partition as partition,
    set_to_zero as set_to_zero,
)
from funcopt._core.properties import Properties as Properties
from funcopt._core.protocol import (
    EmptyState as EmptyState,
    GradientTransformation as GradientTransformation,
)
from funcopt._core.rule import Rule as Rule
from funcopt._core.stage import Stage as Stage
from funcopt._core.step import apply_updates as apply_updates
from funcopt.tree._cond import cond as cond
from funcopt.tree._norms import global_norm as global_norm
