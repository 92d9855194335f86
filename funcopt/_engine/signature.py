"""Telling quickly whether a call is like one that was traced, and safe to run in place."""

import operator
from array import array
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcopt import _compat, _trees, _validate
from funcopt._compat import engine as _hooks
from funcopt._engine.plan import Plan, picker, traits
from funcopt._engine.skeleton import Skeleton
from funcopt._engine.values import is_static
from funcopt._sharding import layout as _layout
from funcopt._trees import Tree

ARGUMENTS = ("params", "grads", "state", "extra")

_grad_fn = operator.attrgetter("grad_fn")


def unsupported(leaves: Sequence[Any]) -> str | None:
    """Why kernels cannot read one of the leaves, if so."""
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            x = _hooks.settled_shard(leaf) if _layout.is_sharded(leaf) else leaf
            on_meta = x.is_meta and type(x) in (Tensor, torch.nn.Parameter)
            if x.layout != torch.strided or x.is_nested or not (_compat.has_memory(x) or on_meta):
                return f"a leaf is a {type(x).__name__} with no dense memory of its own"
            if _hooks.is_lazy_zero(x):
                return "a leaf is a zero from autograd, with no memory of its own"
    return None


def _unwritable(x: Tensor) -> str | None:
    """Why `x` cannot be updated in place, if so."""
    if any(stride == 0 and size > 1 for stride, size in zip(x.stride(), x.shape)):
        return "is expanded, so its elements share memory"
    if not x.is_contiguous() and _validate.extent(x) < x.nbytes:
        return "has elements that share memory"
    if x.is_inference() and not torch.is_inference_mode_enabled():
        return "was made in inference mode"
    return None


class Signature:
    """Everything about a call that its traces take for granted, and those traces.

    The inputs of a plan are the local tensors, and then the Python values that may change.
    """

    def __init__(self, trees: tuple[Tree, ...]) -> None:
        self.skeleton = Skeleton(trees)
        leaves = self.skeleton.leaves(trees)
        self.types = list(map(type, leaves))
        self.tensors = [i for i, x in enumerate(leaves) if isinstance(x, Tensor)]
        others = [(i, x) for i, x in enumerate(leaves) if not (x is None or isinstance(x, Tensor))]
        self.static = [(i, x) for i, x in others if is_static(x)]
        self.boxed = [i for i, x in others if not is_static(x)]
        self.sharded = [i for i in self.tensors if _layout.is_sharded(leaves[i])]
        self.plans: list[Plan] = []
        plain = [i for i in self.tensors if not _layout.is_sharded(leaves[i])]
        self.tensors = [*plain, *self.sharded]
        self._pick_plain, self._pick_sharded = picker(plain), picker(self.sharded)
        self._shardings = list(map(_hooks.sharding_spec, self._pick_sharded(leaves)))
        # Only these can have a grad_fn. The checks below see a DTensor's shard, not its own flag.
        given = sum(part.size for part in self.skeleton.below[:2])
        tracked = [i for i in self.tensors if leaves[i].requires_grad]
        self._pick_tracked = picker(sorted({*tracked, *[i for i in self.sharded if i < given]}))
        tensors = self._local_tensors(leaves, _hooks.settled_shard)
        self._traits, self._quick = traits(tensors), _hooks.quick_check(tensors)
        self._bytes = np.array(
            [_validate.extent(x) if x.numel() and not x.is_meta else 0 for x in tensors], np.int64
        )
        # Counts and records are new tensors at each step, and are read before any write.
        self._scalars = [k for k, i in enumerate(self.tensors) if i >= given and not leaves[i].ndim]
        self._bytes[self._scalars] = 0
        self._checked: dict[Plan, array[int]] = {}
        self._writable: dict[Plan, bool] = {}  # whether inference mode was on at the check

    def name(self, position: int) -> str:
        argument, *keys = self.skeleton.paths()[position]
        return _trees.describe(ARGUMENTS[argument], keys)

    def _local_tensors(self, leaves: list[Any], shard: Callable[[Any], Tensor]) -> list[Tensor]:
        return [*self._pick_plain(leaves), *map(shard, self._pick_sharded(leaves))]

    def match(self, trees: tuple[Tree, ...]) -> tuple[list[Any], list[Tensor]] | None:
        """The call's leaves and its local tensors, if it has this signature."""
        leaves: list[Any] = []
        if not self.skeleton.collect(trees, leaves) or list(map(type, leaves)) != self.types:
            return None
        if self.static and any(leaves[i] != x for i, x in self.static):
            return None
        if list(map(_hooks.sharding_spec, self._pick_sharded(leaves))) != self._shardings:
            return None
        tensors = self._local_tensors(leaves, _hooks.shard_as_stored)
        if not self._quick(*tensors):
            tensors = self._local_tensors(leaves, _hooks.settled_shard)
            if traits(tensors) != self._traits:
                return None
            self._quick = _hooks.quick_check(tensors)  # inference mode was turned on, say
            self._writable.clear()
        return leaves, tensors

    def has_history(self, leaves: list[Any]) -> bool:
        return any(map(_grad_fn, self._pick_tracked(leaves)))

    def check_memory(
        self,
        plan: Plan | None,
        tensors: Sequence[Tensor],
        addresses: "array[int]",
        blanks: Container[int] = (),
    ) -> None:
        """Refuse freed memory, and writes by `plan` that would fail or reach another input."""
        if plan is not None and self._writable.get(plan) is not torch.is_inference_mode_enabled():
            self._check_writable(plan, tensors)
        addresses = addresses[:]
        for k in self._scalars:
            addresses[k] = 0
        if plan is not None and self._checked.get(plan) == addresses:
            return
        starts = np.frombuffer(addresses, np.int64)
        for k in np.flatnonzero((starts == 0) & (self._bytes > 0)).tolist():
            if id(tensors[k]) in blanks:
                continue
            raise ValueError(
                f"{self.name(self.tensors[k])} has no memory: its storage was freed. Under FSDP2, "
                "take the parameters while the model is sharded."
            )
        if plan is not None:
            if plan.written:
                self._check_overlap(plan.written, tensors, starts)
            if not blanks:
                self._checked[plan] = addresses

    def _check_writable(self, plan: Plan, tensors: Sequence[Tensor]) -> None:
        for k in plan.written:
            if problem := _unwritable(tensors[k]):
                raise ValueError(
                    f"{self.name(self.tensors[k])} {problem}, and cannot be updated in place. "
                    "Clone it, or pass donate=False."
                )
        self._writable[plan] = torch.is_inference_mode_enabled()

    def _check_overlap(self, written: list[int], tensors: Sequence[Tensor], starts: Any) -> None:
        order = np.flatnonzero((self._bytes > 0) & (starts != 0))
        order = order[np.argsort(starts[order])]
        ends = (starts + self._bytes)[order]
        suspects = np.flatnonzero(starts[order][1:] < np.maximum.accumulate(ends)[:-1]) + 1
        writes = set(written) if len(suspects) else set()
        for k in suspects:
            for a in order[:k][ends[:k] > starts[order[k]]].tolist():
                b = int(order[k])
                matters = (a in writes or b in writes) and tensors[a].device == tensors[b].device
                if matters and _validate.overlap(tensors[a], tensors[b]):
                    first, second = map(self.name, sorted((self.tensors[a], self.tensors[b])))
                    raise ValueError(
                        f"{first} and {second} share memory, so a donated step cannot update one "
                        "without changing the other. Clone one of them, or pass donate=False."
                    )

    def forget(self, plan: Plan) -> None:
        self._checked.pop(plan, None)
        self._writable.pop(plan, None)
        self.plans.remove(plan)
