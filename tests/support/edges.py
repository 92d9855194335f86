"""Parameters and gradients at the edges of float32."""

import functools

import torch

from funcopt._base import pytrees
from tests.registry import Entry

FALLING = [10.0**-k for k in (0, 4, 10, 16, 19, 22, 30, 38, 41, 44)]

# The sizes of the parameters and of the gradients, at each step.
RUNS = {
    "converging": [(size, size) for size in (*FALLING, 0, 0)],
    "flattening": [(1, size) for size in (1, 1e-16, 1e-30, 1e-41, 0, 0)],
    "zero": [(0, 0), (1, 0), (0, 1)],
    "spike": [(1, 1), (1, 1e30), (1, 1)],
    **{f"{size:g}": [(1, size)] * 2 for size in (1e20, 1e30, 1e-20, 1e-30, 1e-40)},
}


def floats(tree):
    return [
        x for x in pytrees.leaves(tree) if isinstance(x, torch.Tensor) and x.is_floating_point()
    ]


def is_finite(tree):
    return bool(torch.cat([x.float().flatten() for x in floats(tree)]).isfinite().all())


@functools.cache
def inputs(shapes, noise, step, size, slope):
    """Parameters and gradients in float32, which are in line but for the noise."""
    entry = Entry("", None, shapes=dict(shapes))
    base, draws = entry.params(torch.float64), entry._normal(1 + step, torch.float64)
    base = {name: x * (1 + 0.5**step) for name, x in base.items()}
    params = {name: (x * size).float() for name, x in base.items()}
    return params, {name: ((x + noise * draws[name]) * slope).float() for name, x in base.items()}


def bowl(curvature, shift, params):
    return sum((x * curvature * x).sum() for x in params.values()) / 2 + shift


def calls(entry, sizes, dtype, shift=0.0):
    for step, (size, slope) in enumerate(sizes):
        trees = inputs(tuple(entry.shapes.items()), entry.noise, step, size, slope)
        params, grads = [{name: x.to(dtype) for name, x in tree.items()} for tree in trees]
        extra, loss = entry.extra(params, grads, step), functools.partial(bowl, 1.0, shift)
        if "value_fn" in extra:
            extra["value_fn"] = loss = functools.partial(bowl, slope / (size or 1), shift)
        if "value" in extra:
            extra["value"] = loss(params)
        yield params, grads, extra
