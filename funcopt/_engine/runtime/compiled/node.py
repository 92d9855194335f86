"""Putting a call into Dynamo's graph as one node. It is first rehearsed on fake tensors."""

import functools
import hashlib
import itertools
import math
import re
from collections import Counter
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._base.compat import dynamo
from funcopt._base.compat.engine import (
    Interceptor,
    is_any_autocast_on,
    storage_of,
    under_forward_ad,
)
from funcopt._core import sums
from funcopt._core.combine import identity
from funcopt._core.dispatch import Function, eager
from funcopt._core.recipes import Recipe
from funcopt._distributed import layout as _layout
from funcopt._engine.backends import streams
from funcopt._engine.guards import Walk
from funcopt._engine.guards.findings import Guard
from funcopt._engine.guards.origins import package
from funcopt._engine.runtime.compiled.plan import WIDTH, Plan, operator, plans
from funcopt._engine.runtime.compiled.snapshot import NOT_KEPT, Snapshot, settled
from funcopt._engine.runtime.donation import is_unchanged
from funcopt._engine.runtime.pure import is_large
from funcopt._engine.schedule.layouts import Buffer, is_dense
from funcopt._engine.trace.errors import AsWritten

_WAITS = re.compile(r"aten\._?linalg_(?!vector_norm)|(?!aten|prim|_?c10d)")  # solvers, and others'


def add(frame: dynamo.Frame, donate: bool, backend: str | None) -> Any:
    """The results, as variables; whether it adds privacy noise; the plan's name. It may raise."""
    if compat.under_torch_func() or under_forward_ad():
        raise AsWritten("it is under torch.func")
    snapshot = Snapshot(frame)
    function = Function(*map(frame.constant, frame.items(frame["function"])))
    params, grads, state, extra = frame.items(frame["trees"])
    trees: Any = snapshot.copy(params), snapshot.copy(grads)
    if backend is None and not is_large(trees):
        raise AsWritten("it is small")
    trees = *trees, snapshot.copy(state), snapshot.copy(extra)
    build = functools.partial(settled, snapshot.copy(frame["tx"], Recipe) or identity())
    chain = _walk(tx := build([x.number for x in snapshot.numbers]))
    has_noise = sums.has_noise(tx)
    trees, inputs = (*trees, chain.tensors, snapshot.numbers), list(snapshot.inputs)
    results, is_capturable = _rehearse(function, chain, trees, snapshot)
    leaves, spec = pytrees.flatten(results)
    if any(hasattr(x, "number") for x in inputs) and {int, float} & {*map(type, leaves)}:
        raise AsWritten("a number in the state changes")
    gaps = [sum(y is None for y in pytrees.flatten(x)[0]) for x in (results[0], trees[1])]
    if snapshot.numbers and gaps[0] > gaps[1]:
        raise AsWritten("a number may decide which leaves have updates")
    # With other sizes or numbers, a leaf that is now passed through may not be.
    same = set() if snapshot.is_dynamic else set(map(id, inputs))
    places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and id(x) not in same]
    written = _written(trees, results, places, snapshot) if donate else []
    inputs = list(dict.fromkeys(written + inputs))
    given = [snapshot.inputs[x] for x in inputs]
    made = dict(zip(places, _forms([leaves[i] for i in places], inputs, snapshot)))

    kind = function, donate, backend or "auto"
    plan = Plan(kind, build, trees, inputs, results, made)
    name = _register(plan, (kind, snapshot.parts, made))
    plan = plans[name]
    frame.guard(lambda: all(map(Guard.holds, plan.chain.guards)), "a stage's code is unchanged")
    if donate:
        count = len(written)
        frame.call(operator(True, is_capturable, 0), name, given[:count], given[count:])
        return (params, state), has_noise, name
    found = [snapshot.wholes.get(x, x) if isinstance(x, Tensor) else x for x in leaves]
    like = {_layout.layout_of(x): whole for x, whole in snapshot.wholes.items()}
    models = [_layout.is_sharded(leaves[i]) and like[_layout.layout_of(leaves[i])] for i in places]
    count = math.ceil(len(places) / WIDTH)
    node = count and frame.call(operator(False, is_capturable, count), name, given)
    lists = frame.items(node) if count > 1 else [node] * count
    for i, x, model in zip(places, [x for own in lists for x in frame.items(own)], models):
        found[i] = frame.call(_assemble_like, x, model) if model is not False else x
    return pytrees.unflatten(spec, found), has_noise, name


def _assemble_like(shard: Tensor, model: Tensor) -> Tensor:
    return _layout.assemble(shard, _layout.layout_of(model))


def _walk(tx: Any) -> Walk:
    """Only a class of the user's can reach anything that the snapshot has not copied."""
    chain = Walk(tx)
    is_stale = any(package(type(stage)) != "funcopt" for stage, _ in chain.stale.values())
    has_memo = any(hasattr(x.value, "cache_info") for x in chain.guards)  # it would keep a fake
    casts = chain.attributes and is_any_autocast_on()  # which does not reach an operator
    looks = casts or chain.optional or chain.attributes & NOT_KEPT
    is_traced = all(getattr(x, "elementwise", None) is not False for x in chain.objects)
    if is_stale or has_memo or looks or chain.is_opaque or not (chain.shareable and is_traced):
        raise AsWritten("the engine cannot know a stage to be unchanged")
    return chain


def _rehearse(function: Function, chain: Walk, trees: Any, snapshot: Snapshot) -> tuple[Any, bool]:
    """The results of the code as written, and whether a CUDA graph can replay it."""
    is_capturable = all(streams.has_streams(x.device) for x in snapshot.inputs)
    is_capturable &= not snapshot.is_dynamic

    def watch(op: Any, args: Any, kwargs: Any) -> Any:
        nonlocal is_capturable
        is_capturable &= not _WAITS.match(str(op))
        return op(*args, **kwargs)

    trees = pytrees.map_kind(lambda x: getattr(x, "number", x), Tensor, trees[:4])
    versions, watcher = list(map(dynamo.version, snapshot.inputs)), Interceptor(watch)
    with snapshot.mode, eager(), torch.no_grad():
        try:
            watcher.turn(is_capturable)
            results = function.run(chain.objects[0], *trees)
        finally:
            watcher.turn(False)
    if versions != list(map(dynamo.version, snapshot.inputs)):
        raise AsWritten("a stage changes an input")
    return results, is_capturable


def _written(trees: Any, results: Any, places: list[int], snapshot: Snapshot) -> list[Tensor]:
    """The inputs that the results at `places` replace, if each can be written in place."""
    (olds, before), (news, after) = pytrees.flatten(trees[:3:2]), pytrees.flatten(results)
    memory = {x: storage_of(dynamo.example(own)) for x, own in snapshot.inputs.items()}
    uses = Counter([memory[x] for x in pytrees.leaves(trees) if isinstance(x, Tensor)])

    def fits(old: Any, new: Any) -> bool:
        if not isinstance(old, Tensor) or not isinstance(new, Tensor) or old is new:
            return is_unchanged(old, new)
        forms = [(x.shape, x.dtype, x.device, getattr(x, "placements", None)) for x in (old, new)]
        return forms[0] == forms[1] and is_dense(old.shape, old.stride())

    if before != after or not all(map(fits, olds, news)):
        raise AsWritten("the state changes its form")
    if any(uses[memory[olds[i]]] > 1 for i in places):
        raise AsWritten("inputs share memory")
    # What stands for another rank's slot is a slice of an expanded zero, which torch cannot write.
    return [x for i in places if not _layout.is_owned(x := olds[i]) or _layout.stored(x).numel()]


def _forms(results: list[Any], inputs: list[Any], snapshot: Snapshot) -> list[Any]:
    """What `Plan` is told of each. If sizes may change, inputs that lie alike must go on so."""

    def form(x: Any) -> Buffer:
        x = _layout.stored(x) if _layout.is_sharded(x) else x
        strides = x.stride() if is_dense(x.shape, x.stride()) else torch.empty_like(x).stride()
        return Buffer(x.shape, strides, x.dtype, x.device)

    forms, first = list(map(form, results)), dict[Any, int]()
    if not snapshot.is_dynamic:
        return [(x, None) for x in forms]
    shapes = [dynamo.example(snapshot.inputs[x]).shape for x in inputs]
    sizes: dict[Any, Any] = {}
    for k, own in enumerate(map(form, inputs)):
        first.setdefault((own.shape, own.strides, own.device), k)
        bool(shapes[k] == sizes.setdefault(own.shape, shapes[k]))  # Dynamo guards the answer
    likes = [first.get((x.shape, x.strides, x.device)) for x in forms]
    if any(x.shape and k is None for x, k in zip(forms, likes)):
        list(map(int, itertools.chain(*shapes)))  # and fixes these sizes
    return list(zip(forms, likes))


def _register(plan: Plan, structure: Any) -> str:
    """The plan's name, or that of a live one that is equal.

    A cached graph knows only the name and the forms of the tensors, which are in the hash. So it
    is right for whatever plan has that name in its process.
    """
    plan.key = structure, plan.chain.key
    codes = [x.co_code for x in plan.chain.key if isinstance(x, CodeType)]
    name = re.sub(" at 0x[0-9a-fA-F]+", "", repr((structure, codes)))
    while True:  # two classes or groups may print alike
        name = hashlib.sha256(name.encode()).hexdigest()[:20]
        known = plans.setdefault(name, plan)
        if known is plan or (known.key == plan.key and all(map(Guard.holds, known.chain.guards))):
            return name
