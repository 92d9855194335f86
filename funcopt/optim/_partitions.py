"""Noticing that an optimizer steps flat shards, which a framework may swap in after it is built."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from funcopt._core import per_element
from funcopt._distributed import flat_shards
from funcopt._distributed import layout as _layout
from funcopt.optim._group_checks import Group


class Partitions:
    """ZeRO replaces all the parameters by this rank's vectors, and leaves no mark on those."""

    def __init__(self) -> None:
        self._first: set[int] | None = None

    def _swapped(self, params: list[Tensor]) -> bool:
        self._first = self._first or set(map(id, params))
        return self._first.isdisjoint(map(id, params)) and all(
            p.ndim == 1 and not _layout.is_sharded(p) for p in params
        )

    def check_stages(self, groups: list[Group], stages: Iterable[Any]) -> None:
        """Refuse stages that need more than the shards. The first call notes the parameters."""
        if self._swapped(params := _params(groups)):
            for stage in stages:
                per_element.check(stage, params, all_are_shards=True)

    def check_clip(self, groups: list[Group], max_norm: Any) -> None:
        """The same for `max_grad_norm`."""
        swapped = self._swapped(params := _params(groups)) and flat_shards.may_be_here()
        if max_norm is not None and params and (swapped or flat_shards.among(params)):
            raise flat_shards.refusal(
                "A tensor in `param_groups`",
                "`max_grad_norm`",
                "Drop it, and clip with FSDP1's model.clip_grad_norm_ or DeepSpeed's "
                "`gradient_clipping`",
            )


def _params(groups: list[Group]) -> list[Tensor]:
    return [p for group in groups for p in group["params"]]
