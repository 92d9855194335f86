"""Telling quickly whether a step's arguments are like those that were traced."""

import operator
from array import array
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.compat import engine as _hooks
from funcopt._base.pytrees import Tree
from funcopt._distributed import layout as _layout
from funcopt._engine.backends import streams
from funcopt._engine.backends.cpp.tensors import WORTH_A_COMPILER, addresses_of, fastest
from funcopt._engine.runtime.treedefs import TreeDef
from funcopt._engine.schedule.executable import picker
from funcopt._engine.schedule.layouts import traits
from funcopt._engine.trace.bindings import is_plain
from funcopt._engine.trace.proxies import is_static
from funcopt.tree import _validate

ARGUMENTS = ("params", "grads", "state", "extra", "tx")  # the last has the chain's tensors, if any


@dataclass(slots=True)
class Arguments:
    """Those of one step.

    Attributes:
        inputs: The local tensors, and then the Python values that may change.
        addresses: Those of the local tensors.
        is_renewed: Whether a leaf of `trees` has been replaced by a copy.
    """

    signature: "Signature"
    trees: tuple[Tree, ...]
    leaves: list[Any]
    inputs: list[Any]
    addresses: "array[int]"
    is_renewed: bool = False

    def renew(self, slot: int) -> None:
        """Go on with a copy of an input."""
        self.inputs[slot] = self.leaves[self.signature.tensors[slot]] = self.inputs[slot].clone()
        self.addresses[slot], self.is_renewed = self.inputs[slot].data_ptr(), True

    def fit(self, other: "Signature") -> bool:
        return other.treedef is self.signature.treedef or other.match(self.trees) is not None

    def have(self, mark: str) -> bool:
        """Whether any has a `grad_fn`, or `requires_grad`."""
        return any(map(operator.attrgetter(mark), self.signature.pick_tracked(self.leaves)))


class Signature:
    """All that a trace takes for granted of its arguments. Each caller has a copy of its own.

    Attributes:
        tensors: For each local tensor, its place among the leaves.
        state_start: The place of the first leaf after the parameters and the gradients.
        devices: Those of the parameters.
        extents: The bytes that each local tensor spans.
        self_overlaps: For each that cannot be written, why.
        from_inference: Those of the last match that were made in inference mode.
        is_plain: Whether its containers hold no object of the user's, as a key or the like.
    """

    def __init__(self, trees: tuple[Tree, ...], may_compile: bool) -> None:
        self.treedef = TreeDef(trees)
        leaves = self.treedef.leaves(trees)
        self.types = list(map(type, leaves))
        self.tensors = [i for i, x in enumerate(leaves) if isinstance(x, Tensor)]
        others = [(i, x) for i, x in enumerate(leaves) if not (x is None or isinstance(x, Tensor))]
        self.static = [(i, x) for i, x in others if is_static(x)]
        self.boxed = [i for i, x in others if not is_static(x)]
        self.sharded = [i for i in self.tensors if _layout.is_sharded(leaves[i])]
        plain = [i for i in self.tensors if not _layout.is_sharded(leaves[i])]
        self.tensors = [*plain, *self.sharded]
        self._pick_plain, self._pick_sharded = picker(plain), picker(self.sharded)
        # The guard below sees the types of plain tensors.
        self._pick_unseen = picker(sorted(set(range(len(leaves))) - set(plain)))
        self._unseen_types = list(self._pick_unseen(self.types))
        self._shardings = list(map(_hooks.sharding_spec, self._pick_sharded(leaves)))
        # Only these can have a grad_fn. The checks below see a DTensor's shard, not its own flag.
        self.state_start = sum(part.size for part in self.treedef.below[:2])
        tracked = [i for i in self.tensors if leaves[i].requires_grad]
        self.pick_tracked = picker(sorted({*tracked, *self.sharded}))
        has_owned = any(map(_layout.is_owned, self._pick_sharded(leaves)))
        self._shard = _layout.stored if has_owned else _hooks.shard_as_stored
        tensors = self._local_tensors(leaves, _layout.stored)
        repeats = len(set(map(id, tensors))) < len(tensors)  # which torch's own guard cannot pass
        repeats = repeats and not any(x.is_meta for x in tensors)
        self._loops = fastest((WORTH_A_COMPILER if repeats else len(tensors)) * may_compile)
        self._traits = traits(tensors)
        self._watch(tensors)
        self.bump_versions, self.apartness = self._loops.bump_versions, self._loops.apartness
        params = [x for i, x in zip(self.tensors, tensors) if i < self.state_start]
        self.devices = list(dict.fromkeys(x.device for x in params))
        self.accelerators = [device for device in self.devices if streams.has_streams(device)]
        extents = [_validate.extent(x) if x.numel() and not x.is_meta else 0 for x in tensors]
        self.extents = np.array(extents, np.int64)
        self.self_overlaps = {k: why for k, x in enumerate(tensors) if (why := _self_overlap(x))}
        held = pytrees.leaves(pytrees.flatten(trees)[1].__getstate__())
        self.is_plain = is_plain(
            [x for x in held if not isinstance(x, type) or x.__module__ == "builtins"]
        )

    def _watch(self, tensors: list[Tensor]) -> None:
        self.from_inference = [slot for slot, x in enumerate(tensors) if x.is_inference()]
        self._guard = self._loops.guard(tensors)

    def name(self, slot: int) -> str:
        """A local tensor, as errors name it."""
        argument, *keys = self.treedef.paths()[self.tensors[slot]]
        return pytrees.describe(ARGUMENTS[argument], keys)

    def _local_tensors(self, leaves: list[Any], shard: Callable[[Any], Tensor]) -> list[Tensor]:
        if not self._unseen_types:
            return leaves
        return [*self._pick_plain(leaves), *map(shard, self._pick_sharded(leaves))]

    def _leaves(self, trees: tuple[Tree, ...]) -> list[Any] | None:
        """None if the trees differ in more than their tensors' traits."""
        leaves: list[Any] = []
        if not self.treedef.collect(trees, leaves):
            return None
        if list(map(type, self._pick_unseen(leaves))) != self._unseen_types:
            return None
        if self.static and any(leaves[i] != x for i, x in self.static):
            return None
        if list(map(_hooks.sharding_spec, self._pick_sharded(leaves))) != self._shardings:
            return None
        return leaves

    def but_for_rows(self, other: Arguments, slots: Container[int]) -> bool:
        """Whether the arguments have this signature, but for those slots' numbers of rows."""

        def rest(own: Signature) -> list[Any]:
            return [(x[0][1:], *x[1:]) if k in slots else x for k, x in enumerate(own._traits)]

        alike = self.types == other.signature.types and self._leaves(other.trees) is not None
        return alike and rest(self) == rest(other.signature)

    def match(self, trees: tuple[Tree, ...]) -> Arguments | None:
        """The arguments, if they have this signature."""
        if (leaves := self._leaves(trees)) is None:
            return None
        tensors = self._local_tensors(leaves, self._shard)
        if (addresses := self._guard(tensors)) is None:
            if list(map(type, leaves)) != self.types:
                return None
            tensors = self._local_tensors(leaves, _layout.stored)
            if traits(tensors) != self._traits:
                return None
            self._watch(tensors)  # inference mode was turned on, say
            addresses = addresses_of(tensors)
        inputs = tensors + [leaves[i] for i in self.boxed] if self.boxed else tensors
        return Arguments(self, trees, leaves, inputs, addresses)


def _self_overlap(x: Tensor) -> str | None:
    if _validate.is_expanded(x.shape, x.stride()) and x.numel():
        return "is expanded, so its elements share memory"
    is_dense = x.is_contiguous() or _validate.extent(x) >= x.nbytes
    return None if is_dense else "has elements that share memory"
