"""The checks of ordinary steps."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.descriptions import followers
from funcopt._base.pytrees import Tree
from funcopt._core.step import apply_updates
from funcopt.testing._trial import (
    Call,
    Trial,
    cast,
    copied,
    each,
    expect,
    expect_alike,
    expect_equal,
    largest,
    named,
    normal_like,
    pairs,
)
from funcopt.tree import _validate


def purity(trial: Trial) -> None:
    """It changes no input and draws on nothing hidden, so the same call gives the same result."""
    params = copied(trial.params)
    generator = torch.get_rng_state()
    trial.tx.init(params)
    expect_equal(params, trial.params, "params", "`init` works in place: after it")
    for index, call in reversed(list(enumerate(trial.run()))):
        given = copied(call[:4])
        result = trial.step(*given[:3], **given[3])
        for name, after, before in zip(Call._fields, given, call):
            expect_equal(after, before, name, f"Step {index + 1} works in place: after it")
        expect(
            torch.equal(generator, torch.get_rng_state()),
            "It draws from torch's global generator. Keep a key in the state.",
        )
        when = f"Something outside the state changes: when step {index + 1} is repeated"
        for name, again, first in zip(("params", "state"), result, call.result):
            expect_equal(again, first, name, when)


def state(trial: Trial) -> None:
    """The state is all tensors, whole from `init`, and keeps its structure, dtypes and shapes."""
    for dtype in (None, torch.float64):
        _expect_steady(trial.run(dtype))
    tracked = each(lambda p: p.requires_grad_(numerics.is_inexact(p)), copied(trial.params))
    with torch.enable_grad():
        first = trial.tx.init(tracked)
    for path, leaf in named(first, "state").items():
        expect(leaf.grad_fn is None, f"After `init`, {path} holds on to an autograd graph.")


def _expect_steady(calls: list[Call]) -> None:
    for path, leaf in named(calls[0].state, "state").items():
        expect(isinstance(leaf, Tensor), f"{path} is {leaf!r}. Keep only tensors in a state.")
    dtypes = ", ".join({str(p.dtype) for p in pytrees.leaves(calls[0].params) if p is not None})
    for index, call in enumerate(calls):
        when = f"After step {index + 1} on {dtypes} parameters"
        expect_alike(call.result[0], calls[0].params, "params", when)
        expect_alike(call.result[1], calls[0].state, "state", when)
        for path, leaf in named(call.result[0], "params").items():
            expect(leaf is None or leaf.isfinite().all(), f"{when}, {path} is not finite.")


def aliasing(trial: Trial) -> None:
    """No leaf of the state shares memory with another, or with what goes in or comes out."""
    _expect_apart(trial.tx.init(trial.params), params=trial.params)
    for params, grads, old, extra, _ in trial.run():
        updates, new = trial.tx.update(copied(grads), copied(old), copied(params), **extra)
        _expect_apart(new, updates=updates)
        given = copied({"params": params, "grads": grads, "extra": extra})
        new = trial.step(given["params"], given["grads"], copied(old), **given["extra"])[1]
        for name, tree in given.items():
            _expect_apart(new, **{name: tree})


def _expect_apart(state: Tree, **others: Tree) -> None:
    leaves = named(state, "state")
    for name, tree in others.items():
        leaves |= {path: x for path, x in named(tree, name).items() if isinstance(x, Tensor)}
    paths = [path for path, x in leaves.items() if isinstance(x, Tensor)]
    if (pair := _validate.shared_memory([leaves[path] for path in paths])) is not None:
        first, second = paths[pair[0]], paths[pair[1]]
        expect(not first.startswith("state"), f"{first} shares memory with {second}. Clone it.")


def none(trial: Trial) -> None:
    """A None gradient leaves the parameter and its own part of the state as they were."""
    last = trial.run()[-1]
    # A window may still hold gradients of earlier steps, so it starts afresh.
    start = (trial.params, trial.run()[0].state) if trial.tx._windows() else last.result
    count = len(pytrees.leaves(trial.params))
    for dropped in (range(0, count, 2), range(1, count, 2), range(count)):
        params, state = start
        for index in range(trial.steps):
            grads, extra = trial.arguments(params, index)
            updates, state = trial.tx.update(without(grads, dropped), state, params, **extra)
            params = apply_updates(params, updates)
            expect_alike(state, start[1], "state", "After a None gradient")
            if not trial.tx.properties.fills_none:
                _expect_untouched(dropped, updates, state, start)


def without(grads: Tree, dropped: Any) -> Tree:
    leaves, spec = pytrees.flatten(grads)
    return pytrees.unflatten(spec, [None if i in dropped else g for i, g in enumerate(leaves)])


def _expect_untouched(dropped: range, updates: Tree, state: Tree, start: tuple[Tree, Tree]) -> None:
    spec = pytrees.flatten(start[0])[1]
    fields = list(zip(_slots(state, start[0]), _slots(start[1], start[0])))
    for index, (path, update) in enumerate(named(updates, "updates").items()):
        if index in dropped:
            expect(update is None, f"{path} is a tensor, though its gradient is None.")
            for (field, new), (_, old) in fields:
                name = pytrees.leaf_name(f"the state's {field}", spec, index)
                expect_equal(new[index], old[index], name, "Though its gradient is None")


def _slots(node: Any, params: Tree, field: Any = "") -> Iterator[tuple[Any, list[Any]]]:
    """The fields of a state that have an entry for each parameter, with those entries."""
    if pytrees.is_masked(node):
        return
    if pytrees.mirrors(params, node):
        yield field, pytrees.line_up(pytrees.flatten(params)[1], node, "state")
    elif (below := pytrees.children(node)) is not None:
        for key, child in zip(below[0], below[1]):
            if key not in followers(type(node)):
                yield from _slots(child, params, key)


def half(trial: Trial) -> None:
    """bfloat16 and float16 leaves step as float32 ones do, even where squares would underflow."""
    for dtype in (torch.bfloat16, torch.float16):
        calls = trial.run(dtype)
        _expect_steady(calls)
        for factor in (1.0, 1e-4):
            _follow_float32(trial, calls, dtype, factor)


def _follow_float32(trial: Trial, calls: list[Call], dtype: torch.dtype, factor: float) -> None:
    state, twin = calls[0].state, trial.tx.init(cast(calls[0].params, torch.float32))
    for index, (params, grads, _, extra, _) in enumerate(calls):
        grads = each(lambda g: g * factor, grads)
        updates, state = trial.tx.update(grads, state, params, **extra)
        wide_grads, wide_params, wide_extra = cast((grads, params, extra), torch.float32)
        wanted, twin = trial.tx.update(wide_grads, twin, wide_params, **wide_extra)
        when = f"At step {index + 1} in {dtype}, with gradients of about {factor:g}"
        weights = named(params, "updates")
        for path, a, b in pairs(updates, wanted, "updates", when):
            limit = trial.slack * torch.finfo(dtype).eps * (largest(b) + largest(weights[path]))
            expect(((a - b).abs() <= limit).all(), f"{when}, {path} is unlike float32's.")


def complex_(trial: Trial) -> None:
    """Complex leaves keep their dtype and stay finite."""
    params = cast(trial.params, torch.complex64)
    drawn = normal_like(params, seed=0)
    _expect_steady(trial.run_from(each(lambda p, z: p if z is None else p + z / 4, params, drawn)))


def device(trial: Trial) -> None:
    """No step reads a value on the host or leaves the device: it runs on the meta device."""
    calls = trial.run()
    params = _on_meta(calls[0].params)
    first = state = trial.tx.init(params)
    for call in calls:
        params, state = trial.step(params, _on_meta(call.grads), state, **_on_meta(call.extra))
        expect_alike(state, first, "state", "On the meta device")


def _on_meta(tree: Tree) -> Tree:
    return each(lambda x: x if x.dtype == torch.bool else x.to("meta"), tree)  # flags stay put
