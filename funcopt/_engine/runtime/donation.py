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
from funcopt._base.compat.engine import inference_mode, settled_shard, wrapped
from funcopt._base.pytrees import Tree
from funcopt._distributed import layout as _layout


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
        inner = _moves_within(old, new) if same_form(old, new) else []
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


def same_form(old: Any, new: Any) -> bool:
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)) or old.requires_grad:
        return False
    same = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
    return same and getattr(old, "placements", None) == getattr(new, "placements", None)
