"""A registry entry's pure calls, plainly and under each transformation, beside `fo.eager()`.

Each of `WAYS` yields the calls to compare. They start from an eager run, so no rounding builds up.
"""

import dataclasses
import math

import torch
from torch.func import grad, vmap

import funcopt as fo
from funcopt._base import pytrees
from funcopt._engine.runtime.pure import FEWEST
from funcopt.testing._trial import Call, each, largest, pairs
from tests.support.devices import WithTensors
from tests.support.pure import eager_step


def enlarged(entry):
    """The entry on a tree that is large enough to fuse. A leaf of the fewest axes grows."""
    name = min([k for k, x in entry.shapes.items() if x], key=lambda k: len(entry.shapes[k]))
    rest = entry.shapes[name][1:]
    shape = (FEWEST // math.prod(rest) + 3, *rest)
    return dataclasses.replace(entry, shapes={**entry.shapes, name: shape})


def eager_run(entry, tx, dtype=torch.float64):
    params, calls = entry.params(dtype), []
    state = tx.init(params)
    for i in range(entry.steps):
        grads = entry.grads(params, i)
        extra = entry.extra(params, grads, i)
        calls.append(
            Call(params, grads, state, extra, eager_step(tx, params, grads, state, **extra))
        )
        params, state = calls[-1].result
    return calls


def assert_agree(found, wanted, tolerance, when):
    """To rounding, relative to each leaf's largest element; for a scalar, to at least 0.01."""
    for path, x, y in pairs(found, wanted, "results", when):
        if x.dtype == torch.uint8:  # a last place that differs may tip the rounding of a code
            assert (x != y).sum() <= 1 + x.numel() // 1000, f"{when}, {path}"
            continue
        share = max(tolerance, 4 * torch.finfo(x.dtype).eps) if x.is_floating_point() else 0
        atol = share and share * max(largest(y), 0.01 * (y.numel() == 1))
        say = f"{when}, {path}: {{}}".format
        torch.testing.assert_close(x, y, rtol=0, atol=atol, equal_nan=True, msg=say)


def step(tx, params, grads, state, extra):
    return fo.step(tx, params, grads, state, **extra)


def in_two_calls(tx, params, grads, state, extra):
    updates, state = tx.update(grads, state, params, **extra)
    return fo.apply_updates(params, updates), state, updates


def _tensors(trees, wanted=torch.is_tensor):
    """The leaves that are `wanted`, and a function that puts others in their places."""
    leaves, spec = pytrees.flatten(trees)
    places = [i for i, x in enumerate(leaves) if wanted(x)]

    def rebuilt(values):
        new = dict(zip(places, values, strict=True))
        return pytrees.unflatten(spec, [new.get(i, x) for i, x in enumerate(leaves)])

    return [leaves[i] for i in places], rebuilt


def vmapped(fn, batched, axis=0):
    """`vmap` over the arguments at the places `batched`. Their leaves need not all be tensors."""

    def call(*args):
        tensors, rebuilt = _tensors({k: args[k] for k in batched})
        return vmap(lambda xs: fn(*(dict(enumerate(args)) | rebuilt(xs)).values()), axis)(tensors)

    return call


def stacked(trees, axis=0):
    return each(lambda *xs: torch.stack(xs, axis), *trees)


def _is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def score(results):
    """A number that depends on each float of the results, by a weight of its own."""
    floats = [x.nan_to_num(0, 0, 0).flatten() for x in pytrees.leaves(results) if _is_float(x)]
    return sum(
        (x * torch.arange(k, k + len(x), dtype=torch.float64, device=x.device).cos()).sum()
        for k, x in enumerate(floats)
    )


def gradient(fn, by, with_autograd=False):
    """The gradient of `score` by the floats of the arguments at `by`; and the results."""

    def call(*args):
        floats, rebuilt = _tensors({k: args[k] for k in by}, _is_float)

        def scored(xs):
            results = fn(*(dict(enumerate(args)) | rebuilt(xs)).values())
            return score(results) + 0 * xs[0].sum(), _tensors(results)[0]

        if not floats:
            return [], _tensors(fn(*args))[0]
        if not with_autograd:
            return grad(scored, has_aux=True)(floats)
        floats = [x.detach().requires_grad_() for x in floats]
        value, results = scored(floats)
        return torch.autograd.grad(value, floats, materialize_grads=True), results

    return call


def _plain(entry, tx, calls):
    for i, call in enumerate(calls):
        yield f"step {i}", step, tx, *call[:4]
        yield f"update {i}", in_two_calls, tx, *call[:4]
    params, grads, state, extra, _ = calls[-1]
    yield "a None gradient", step, tx, params, grads | {next(iter(grads)): None}, state, extra


def _members(calls, first, count):
    """Calls from different steps, so that each has its own values and counts."""
    return [calls[(first + k) % len(calls)][:4] for k in range(count)]


def _vmap(entry, tx, calls):
    everything = 1, 2, 3, 4
    for i in range(0, len(calls), 3):
        yield f"steps {i} on", vmapped(step, everything), tx, *stacked(_members(calls, i, 3))
    params, grads, state, extra = batch = stacked(_members(calls, 0, 3))
    yield "update", vmapped(in_two_calls, everything), tx, *batch
    if "finite" in repr(tx) or "loss_scale" in repr(tx):
        broken = fo.tree.map(lambda g: g.index_fill(0, torch.tensor(1), math.nan), grads)
        yield "a member's NaN", vmapped(step, everything), tx, params, broken, state, extra


def _shared(entry, tx, calls):
    params, grads, *_ = stacked(_members(calls, 0, 3))
    for i, call in enumerate(calls[:4]):
        yield f"grads at {i}", vmapped(step, [2]), tx, call.params, grads, *call[2:4]
    yield "params", vmapped(step, [1]), tx, params, *calls[-1][1:4]
    last = stacked(_members(calls, 1, 2), -1)
    yield "the last axis", vmapped(step, (1, 2, 3, 4), -1), tx, *last


def _nested(entry, tx, calls):
    params, _, state, extra = stacked(_members(calls, 1, 2))
    grads = stacked(_members(calls, 0, 3))[1]
    yield "2 by 3", vmapped(vmapped(step, [2]), (1, 3, 4)), tx, params, grads, state, extra


def _autograd(entry, tx, calls):
    for i, call in enumerate(calls):
        yield f"step {i}", gradient(step, (1, 2, 3, 4), True), tx, *call[:4]
    yield "update", gradient(in_two_calls, (1, 2, 3), True), tx, *calls[-1][:4]


def _twice(tx, params, grads, state, extra):
    params, state = step(tx, params, grads, state, extra)
    return step(tx, params, grads, state, extra)


def _grad(entry, tx, calls):
    for k, name in enumerate(Call._fields[:3], 1):
        yield f"by {name}", gradient(_twice, [k]), tx, *calls[k % len(calls)][:4]


def _both(entry, tx, calls):
    batch, everything = stacked(_members(calls, 1, 2)), (1, 2, 3, 4)
    yield "vmap of grad", vmapped(gradient(step, (1, 2)), everything), tx, *batch
    yield "grad of vmap", gradient(vmapped(step, everything), (1, 2)), tx, *batch


def _hyperparameters(entry, tx, calls):
    def run(factor):
        tx = entry.build(WithTensors(torch.float64, factor=factor))
        params, state = calls[0].params, tx.init(calls[0].params)
        for call in calls[:3]:
            params, state = step(tx, params, call.grads, state, call.extra)
        return params, state

    factors = torch.tensor([0.99, 0.9], dtype=torch.float64)
    yield "vmap", vmap(run), factors
    if "derivatives" not in entry.exempt:
        yield "grad", gradient(run, [0]), factors[0]


# For each, the checks of the registry that an entry must not be exempt from, and its calls.
WAYS = {
    "plain": ((), _plain),
    "vmap": (["vmap"], _vmap),
    "shared": (["vmap"], _shared),
    "nested": (["vmap"], _nested),
    "autograd": (["derivatives"], _autograd),
    "grad": (["derivatives"], _grad),
    "both": (["vmap", "derivatives"], _both),
    "hyperparameters": (["vmap"], _hyperparameters),
}


def cases(entry, way, dtype=torch.float64):
    """Each is a name, a function, and its arguments."""
    tx = entry.make()
    return WAYS[way][1](entry, tx, eager_run(entry, tx, dtype))


def compare(tolerance, when, fn, *args):
    """`fn(*args)` has its eager values, and changes no argument."""
    with fo.eager():
        wanted = fn(*args)
    kept = _tensors(args)[0]
    before = [x.clone() for x in kept]
    assert_agree(fn(*args), wanted, tolerance, when)
    torch.testing.assert_close(kept, before, rtol=0, atol=0, equal_nan=True)


def gradcheck(entry):
    """Of the last parameters, by the first and by each step's gradients."""
    tx = entry.make()
    calls = eager_run(entry, tx)
    floats, rebuilt = _tensors((calls[0].params, [call.grads for call in calls]))
    sizes = [x.numel() for x in floats]

    def run(flat):
        params, grads = rebuilt([x.view_as(y) for x, y in zip(flat.split(sizes), floats)])
        state = tx.init(params)
        for call, own in zip(calls, grads):
            params, state = step(tx, params, own, state, call.extra)
        return torch.cat([x.flatten() for x in params.values()])

    flat = torch.cat([x.flatten() for x in floats]).requires_grad_()
    assert torch.autograd.gradcheck(run, [flat], eps=1e-7, fast_mode=True)
