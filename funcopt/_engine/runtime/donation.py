"""Making the state that was donated into the new one, where kernels could not write it in place.

Its tensors are pointed at the new values' memory, which copies nothing and harms no other view of
the old memory.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._base.compat.engine import inference_mode, point_at, settled_shard, wrapped
from funcopt._base.compat.transforms import bare, batch_levels
from funcopt._base.pytrees import Tree
from funcopt._distributed import layout as _layout
from funcopt._engine.runtime.interrupts import uninterrupted


def is_unchanged(old: Any, new: Any) -> bool:
    """Whether a leaf stands for itself after a step."""
    plain = type(old) is type(new) and isinstance(old, (int, float, str))
    return old is new or (plain and old == new)


def alias(state: Tree, new: Tree, others: Sequence[Any]) -> Tree:
    """`state`, now equal to `new`; or if that cannot be, `new` with as much of `state` as can.

    `others` has the step's other inputs. One of them that is also in the state must not move.
    """
    given, given_spec = pytrees.flatten(state)
    leaves, spec = pytrees.flatten(new)
    olds = given
    if spec != given_spec:
        by_path = dict(zip(pytrees.key_paths(state), given))
        olds = [by_path.get(path) for path in pytrees.key_paths(new)]
    uses = Counter(map(id, (*given, *others)))
    moves = []
    for i, (old, x) in enumerate(zip(olds, leaves)):
        if old is not x and uses[id(old)] == 1 and (own := _moves(old, x)):
            moves += own
            leaves[i] = old
    # One leaf's new value may be another's old one.
    moves = [(target, x.detach() if id(x) in uses else x) for target, x in moves]
    for target, source in moves:
        target.data = source
    torch.autograd.graph.increment_version([target for target, _ in moves])
    if spec == given_spec and all(map(is_unchanged, olds, leaves)):
        return state
    return pytrees.unflatten(spec, leaves)


def _moves(old: Any, new: Any) -> list[tuple[Tensor, Tensor]]:
    """The tensors to point elsewhere, and where to. There are none if `old` cannot become `new`."""
    if type(old) is not type(new) or not isinstance(old, Tensor):
        return []
    if old.requires_grad or old.device != new.device:
        return []
    if type(old) is not Tensor and not compat.has_memory(old):
        inner = _moves_within(old, new) if _same_form(old, new) else []
        return [(target, source.detach()) for target, source in inner]
    if old.layout != torch.strided or new.layout != torch.strided:
        return []
    if old.is_inference() and not torch.is_inference_mode_enabled():
        return []
    if old.is_inference() != new.is_inference():
        with inference_mode(old.is_inference()):
            new = new.clone()
    return [(old, new)]


def _moves_within(old: Tensor, new: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Those of the tensors that a subclass wraps."""
    if _layout.is_sharded(old):
        same = _layout.layout_of(old) == _layout.layout_of(new)
        return _moves(settled_shard(old), settled_shard(new)) if same else []
    (olds, before), (news, after) = wrapped(old), wrapped(new)
    if before != after or len(set(map(id, olds))) != len(news):
        return []
    found = [_moves(*pair) for pair in zip(olds, news)]
    return [move for own in found for move in own] if all(found) else []


def written_through(trees: Sequence[Tree], moved: Tree, new: Tree) -> tuple[Tree, Tree]:
    """Under vmap, copy a step's results into the parameters and the state among its `trees`."""
    olds = dict(zip(pytrees.key_paths(trees[::2]), pytrees.leaves(trees[::2])))
    leaves, spec = pytrees.flatten((moved, new))
    uses = Counter([id(bare(x)) for x in pytrees.leaves(trees) if isinstance(x, Tensor)])
    copies = []
    for i, (path, x) in enumerate(zip(pytrees.key_paths((moved, new)), leaves)):
        old: Any = olds.get(path)
        if old is x or not (isinstance(x, Tensor) and isinstance(old, Tensor)):
            continue
        if batch_levels(x) <= batch_levels(old) and uses[id(bare(old))] == 1 and _is_own(old, x):
            copies.append((old, x))
            leaves[i] = old
        elif not path[0] or x.ndim:
            where = pytrees.describe(("params", "state")[path[0]], path[1:])
            raise ValueError(
                f"{where} is shared, by the members of a vmap or with another leaf, so it cannot "
                "be updated in place. Give each its own copy, or pass donate=False."
            )
    uninterrupted(lambda: [old.copy_(x) for old, x in copies])
    return trees[0], pytrees.unflatten(spec, leaves)[1]


def _is_own(old: Tensor, new: Tensor) -> bool:
    is_expanded = any(step == 0 and n > 1 for step, n in zip(bare(old).stride(), bare(old).shape))
    return (old.shape, old.dtype) == (new.shape, new.dtype) and not is_expanded


def alias_traced(state: Tree, new: Tree, others: Tree) -> Tree:
    """The same in code that `torch.compile` follows, for leaves that keep their form."""
    olds = dict(zip(pytrees.key_paths(state), pytrees.leaves(state)))
    leaves, spec = pytrees.flatten(new)
    seen: set[Tensor] = set()
    shared: set[Tensor] = set()
    for x in pytrees.leaves((state, others)):
        if isinstance(x, Tensor):
            (shared if x in seen else seen).add(x)
    moves = []
    for i, path in enumerate(pytrees.key_paths(new)):
        old: Any = olds.get(path)
        x = leaves[i]
        if _same_form(old, x) and old is not x and old not in shared:
            moves.append((old, x.clone()))
            leaves[i] = old
    for old, x in moves:
        point_at(old, x) if type(old) is Tensor else old.copy_(x)
    return pytrees.unflatten(spec, leaves)


def _same_form(old: Any, new: Any) -> bool:
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)) or old.requires_grad:
        return False
    same = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
    return same and getattr(old, "placements", None) == getattr(new, "placements", None)
