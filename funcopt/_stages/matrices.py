"""What the rules on matrices share."""

from dataclasses import field, replace
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.pytrees import Params, Tree
from funcopt._core import Rule
from funcopt._core.recipes import frozen
from funcopt._stages.common import RESHAPES
from funcopt._stages.layouts import Matrices, matrices_of


@frozen
class MatrixRule(Rule):
    """A rule whose copy for a leaf has that leaf's `Matrices` as its `layout`."""

    layout: Any
    group: Any
    shard_state: bool = field(default=False, kw_only=True, repr=False)

    @property
    def properties(self) -> Any:  # type: ignore[override]
        return replace(RESHAPES, replicas=self.group, shards_state=self.shard_state)

    def flags_of(self, index: int) -> dict[str, Any]:
        """The other fields that a leaf's copy has for itself."""
        return {}

    def for_leaves(self, params: Params) -> Tree:
        copies: dict[Any, Any] = {None: None}
        keys = []
        for index, own in enumerate(matrices_of(self.layout, params)):
            flags = self.flags_of(index)
            marks = [(index,) if isinstance(x, Tensor) else x for x in flags.values()]
            keys.append(None if own is None else (own.inputs, own.outputs, own.blocks, *marks))
            if keys[-1] not in copies:
                copies[keys[-1]] = replace(self, layout=own, **flags)
        return pytrees.unflatten(pytrees.flatten(params)[1], [copies[key] for key in keys])

    def cost(self, shape: torch.Size) -> float:
        layout: Matrices = self.layout
        return shape.numel() * min(layout.fans(shape))
