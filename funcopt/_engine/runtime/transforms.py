"""The step as an operator, with a rule for `vmap` and one for reverse mode.

A rule takes the tensors out of the innermost level's wrappers, derives the operator that does that
level's work, and goes on with the level below. At the bottom, the operator runs as a plan.
"""

import functools
import math
from collections.abc import Sequence
from itertools import compress, repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat
from funcopt._base.compat import transforms as _levels
from funcopt._base.compat.engine import has_hooks, inference_mode, is_any_autocast_on
from funcopt._core.dispatch import Function, Trees, eager
from funcopt._engine.runtime import cache
from funcopt._engine.runtime.callers import Caller
from funcopt._engine.runtime.operators import Backward, Flat, Forward, Operator, Results, Vmapped
from funcopt._engine.runtime.treedefs import TreeDef
from funcopt._engine.trace.bindings import is_plain
from funcopt._engine.trace.errors import AsWritten

WATCHED = "torch must see each operation, to record, check or push a tangent through it"
_ORDINARY = Tensor, torch.nn.Parameter
_requires_grad = attrgetter("requires_grad")


def call(function: Function, caller: Caller, trees: Trees) -> Any:
    flat, tensors = _flattened(function, trees)
    if not set(map(type, tensors)).issubset(_ORDINARY):
        raise AsWritten("a derivative or a vmap has a DTensor or another subclass", has_parts=False)
    if any(map(has_hooks, tensors)):  # which one node would call with None for an unused leaf
        raise AsWritten("a leaf has a hook")
    if names := caller.chain.attributes:  # the backward pass would not see the same
        is_marked = any(vars(x) or type(x) is not Tensor for x in tensors)
        if is_marked or "requires_grad" in names or is_any_autocast_on():
            raise AsWritten("a stage may read the attributes of a leaf, or the autocast mode")
    outputs, (treedef, fixed, picks) = _bind(flat, caller, tensors)
    return treedef.build(list(map([*tensors, *outputs, *fixed].__getitem__, picks)))


def _flattened(function: Function, trees: Trees) -> tuple[Flat, list[Tensor]]:
    shared = cache.shared()
    for flat in shared.operators:
        leaves: list[Any] = []
        if flat.function == function and flat.treedef.collect(trees, leaves):
            tensors = [x for x in leaves if isinstance(x, Tensor)]
            if len(tensors) + len(flat.fixed) == len(leaves) and _has(leaves, flat.fixed):
                break
    else:
        leaves = (treedef := TreeDef(trees)).leaves(trees)
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        fixed = {i: x for i, x in enumerate(leaves) if not isinstance(x, Tensor)}
        if not all(x is None or type(x) in (bool, str) for x in fixed.values()):
            raise AsWritten("a derivative or a vmap has a Python value among its arguments")
        flat = Flat(function, treedef, fixed)
        if not is_plain(treedef.paths()):
            raise AsWritten("a derivative or a vmap has a tree whose keys are objects")
    if shared.operators[:1] != (flat,):
        shared.operators = flat, *[x for x in shared.operators if x is not flat][: cache.SIZE - 1]
    return flat, tensors


def _has(leaves: list[Any], fixed: dict[int, Any]) -> bool:
    return all(type(leaves[i]) is type(x) and leaves[i] == x for i, x in fixed.items())


def _bind(operator: Operator, caller: Caller, tensors: Sequence[Tensor]) -> Results:
    if (level := _levels.innermost()) is not None and level.key() == _levels.VMAP:
        return _vmap_rule(level, operator, caller, tensors)
    return _grad_rule(level, operator, caller, tensors)


def _vmap_rule(
    level: Any, operator: Operator, caller: Caller, tensors: Sequence[Tensor]
) -> Results:
    number = level.level()
    pairs = list(map(_levels.unbatched, tensors, repeat(number)))
    if not any(batched := tuple([axis is not None for _, axis in pairs])):
        return _levels.below(level, _bind, operator, caller, tensors)  # type: ignore[no-any-return]

    def lowered() -> Results:
        physical = [x.movedim(axis, 0) if axis else x for x, axis in pairs]
        return _bind(operator.derived(Vmapped, batched), caller, physical)

    outputs, (note, flags) = _levels.below(level, lowered)
    return [_levels.batched(x, 0, number) if own else x for x, own in zip(outputs, flags)], note


def _grad_rule(
    level: Any, operator: Operator, caller: Caller, tensors: Sequence[Tensor]
) -> Results:
    """For a level of `torch.func.grad`, or with no level, for autograd itself."""
    number = -1 if level is None else level.level()
    wanted = tuple(map(_requires_grad, tensors)) if torch.is_grad_enabled() else ()
    if level is not None and any(wanted):
        wanted = tuple(
            [own and at == number for own, at in zip(wanted, map(_levels.level_of, tensors))]
        )
    if not any(wanted):
        return _lowered(level, operator, caller, tensors)
    call = _Call(level, operator, caller, wanted, tensors)
    tracked = iter(_Step.record(call, *compress(tensors, wanted)))
    outputs, call.outputs = call.outputs, []
    return [next(tracked) if own else x for x, own in zip(outputs, call.tracked)], call.note


def _lowered(level: Any, operator: Operator, caller: Caller, tensors: Sequence[Tensor]) -> Results:
    if level is None:
        return caller.run(operator, (list(tensors), (), (), ()))  # type: ignore[no-any-return]
    number = level.level()
    inputs = list(map(_levels.untracked, tensors, repeat(number)))
    outputs, note = _levels.below(level, _bind, operator, caller, inputs)
    return list(map(_levels.tracked, outputs, repeat(number))), note


class _Call:
    """What passes beside the tensors that need derivatives, into the node and out of it."""

    def __init__(
        self, level: Any, operator: Operator, caller: Caller, wanted: Any, tensors: Sequence[Tensor]
    ) -> None:
        self.level, self.operator, self.caller, self.wanted = level, operator, caller, wanted
        self.inputs = tensors
        self.outputs: list[Tensor] = []
        self.tracked: list[bool] = []
        self.note: Any = None


class _Step(_levels.OneLevel):
    """It saves no more than its inputs, and its backward takes the step again."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *_: Tensor) -> Any:
        inputs, call.inputs = call.inputs, ()
        forward = call.operator.derived(Forward, call.wanted)
        with torch.enable_grad():  # for the levels below
            call.outputs, notes = _lowered(call.level, forward, call.caller, inputs)
            call.note, call.tracked, needed = notes
            ctx.held, saved = [], []
            for x, own in zip(inputs, needed):
                if not own:
                    x = _blank(x.shape, x.dtype, x.device)
                elif call.level is None and not x.grad_fn:  # a loop may change it in place
                    x, own = x.clone(), x.ndim > 0  # a count must not forbid a second backward
                ctx.held.append(None if own else x)
                saved += [x] * own
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.call, call.level = call, None
        return tuple(compress(call.outputs, call.tracked))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        call, rest = ctx.call, iter(cotangents)
        given = tuple([own and next(rest) is not None for own in call.tracked])
        if not any(given):
            return (None,) * len(ctx.needs_input_grad)
        saved = iter(ctx.saved_tensors if any([x is None for x in ctx.held]) else ())
        tensors = [next(saved) if x is None else x for x in ctx.held]
        tensors = list(map(_levels.alive, tensors + [x for x in cotangents if x is not None]))
        outputs, picks = _backward(
            call.operator.derived(Backward, call.wanted, given), call.caller, tensors
        )
        found = tensors + outputs
        return None, *[None if k is None else found[k] for k in picks]


def _backward(operator: Operator, caller: Caller, tensors: list[Tensor]) -> Results:
    try:
        if compat.is_compiling() or not _levels.may_bypass():
            raise AsWritten(WATCHED)
        return _bind(operator, caller, tensors)
    except AsWritten as refusal:
        caller.fell_back(operator, refusal)
    with eager():
        return operator(lambda own: caller.chain.with_values((), own)[0], tensors)


@functools.lru_cache(maxsize=4096)
def _blank(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """It stands for an input that no derivative reads, and so was not saved."""
    with _levels.no_levels(), inference_mode(False):
        filler = math.nan if dtype.is_floating_point else 0
        return torch.full((), filler, dtype=dtype, device=device).expand(shape)
