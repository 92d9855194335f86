"""Telling quickly whether a call is like one that was traced, and safe to run in place."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcopt import _compat, _validate
from funcopt._compat import engine as _hooks
from funcopt._engine.plan import Plan
from funcopt._engine.values import is_static
from funcopt._sharding import layout as _layout


def unsupported(leaves: Sequence[Any]) -> str | None:
    """Why kernels cannot read one of the leaves, if so."""
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            x = _hooks.settled_shard(leaf) if _layout.is_sharded(leaf) else leaf
            on_meta = x.is_meta and type(x) in (Tensor, torch.nn.Parameter)
            if x.layout != torch.strided or x.is_nested or not (_compat.has_memory(x) or on_meta):
                return f"a leaf is a {type(x).__name__} with no dense memory of its own"
    return None


def _traits(tensors: Sequence[Tensor]) -> list[Any]:
    return [
        x.layout == torch.strided
        and (type(x), x.shape, x.stride(), x.dtype, x.device, x.is_neg(), x.is_conj())
        for x in tensors
    ]


class Signature:
    """Everything about a call that its traces take for granted, and those traces.

    The inputs of a plan are the local tensors, and then the Python values that may change.
    """

    def __init__(self, specs: Sequence[Any], leaves: list[Any]) -> None:
        self.specs, self.types = specs, list(map(type, leaves))
        self.tensors = [i for i, x in enumerate(leaves) if isinstance(x, Tensor)]
        self.static = [(i, x) for i, x in enumerate(leaves) if is_static(x)]
        self.boxed = [
            i for i, x in enumerate(leaves) if not (isinstance(x, Tensor) or is_static(x))
        ]
        self.sharded = [i for i in self.tensors if _layout.is_sharded(leaves[i])]
        self.shardings = [_hooks.sharding_spec(leaves[i]) for i in self.sharded]
        self.plans: list[Plan] = []
        tensors = self.local_tensors(leaves)
        self._traits, self._quick = _traits(tensors), _hooks.quick_check(tensors)
        self._bytes = np.array(
            [_validate.extent(x) if x.numel() and not x.is_meta else 0 for x in tensors], np.int64
        )
        self._checked: dict[Plan, array[int]] = {}

    def local_tensors(self, leaves: list[Any]) -> list[Tensor]:
        if self.sharded:
            leaves = list(leaves)
            for i in self.sharded:
                leaves[i] = _hooks.settled_shard(leaves[i])
        return leaves if len(leaves) == len(self.tensors) else [leaves[i] for i in self.tensors]

    def match(self, specs: Sequence[Any], leaves: list[Any], types: list[type]) -> Any:
        """The local tensors, if the call has this signature; else None."""
        if types != self.types or specs != self.specs:
            return None
        if any(leaves[i] != x for i, x in self.static):
            return None
        if [_hooks.sharding_spec(leaves[i]) for i in self.sharded] != self.shardings:
            return None
        tensors = self.local_tensors(leaves)
        if self._quick(*tensors):
            return tensors
        if _traits(tensors) != self._traits:
            return None
        self._quick = _hooks.quick_check(tensors)  # the grad mode changed, say
        return tensors

    def check_memory(self, addresses: "array[int]", name: Callable[[int], str]) -> None:
        """Refuse a tensor whose storage was freed, as FSDP frees those it has sharded."""
        if 0 in addresses:
            for k in np.flatnonzero((np.frombuffer(addresses, np.int64) == 0) & (self._bytes > 0)):
                raise ValueError(
                    f"{name(self.tensors[k])} has no memory: its storage was freed. Under FSDP2, "
                    "take the parameters while the model is sharded."
                )

    def check_writes(
        self, plan: Plan, tensors: list[Tensor], addresses: "array[int]", name: Callable[[int], str]
    ) -> None:
        """Refuse to update in place a tensor that shares memory with another input."""
        if not plan.written or self._checked.get(plan) == addresses:
            return
        starts = np.frombuffer(addresses, np.int64)
        order = np.flatnonzero(self._bytes)
        order = order[np.argsort(starts[order], kind="stable")]
        ends = (starts + self._bytes)[order]
        suspects = np.flatnonzero(starts[order][1:] < np.maximum.accumulate(ends)[:-1]) + 1
        written = set(plan.written) if len(suspects) else set()
        for k in suspects:
            for a in order[:k][ends[:k] > starts[order[k]]].tolist():
                b = int(order[k])
                writes = (a in written or b in written) and tensors[a].device == tensors[b].device
                if writes and _validate.overlap(tensors[a], tensors[b]):
                    first, second = (name(self.tensors[i]) for i in sorted((a, b)))
                    raise ValueError(
                        f"{first} and {second} share memory, so a donated step cannot update one "
                        "without changing the other. Clone one of them, or pass donate=False."
                    )
        self._checked[plan] = addresses

    def forget(self, plan: Plan) -> None:
        self._checked.pop(plan, None)
        if plan in self.plans:
            self.plans.remove(plan)
