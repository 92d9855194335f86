"""Running a chain through `step` and `fuse` side by side."""

import os
import subprocess
import sys

import optree
import torch

import funcopt as fo
from tests.support.pure import eager_step

SHAPES = {"big": (300, 250), "matrix": (5, 7), "bias": (3,), "scalar": (), "empty": (0, 2)}


def clipped_adamw(rate=1e-2):
    return fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(rate, weight_decay=0.1))


def tree(dtype=torch.float32, device="cpu", shapes=SHAPES):
    return {name: torch.randn(shape, dtype=dtype, device=device) for name, shape in shapes.items()}


def copied(values):
    return optree.tree_map(torch.clone, values)


def assert_same(actual, expected, **tolerance):
    leaves, spec = optree.tree_flatten(actual)
    torch.testing.assert_close(leaves, spec.flatten_up_to(expected), equal_nan=True, **tolerance)


def assert_unchanged(actual, expected):
    assert_same(actual, expected, rtol=0, atol=0)


def follow(
    tx, params, next_grads, *, donate=True, steps=4, extra=lambda i: {}, backend=None, **tolerance
):
    """Check that `fuse` gives `step`'s values at each step. Returns the fused step."""
    fused = fo.fuse(tx, donate=donate, **{"backend": backend} if backend else {})
    expected = copied(params)
    expected_state, state = tx.init(expected), tx.init(params)
    for i in range(steps):
        grads = next_grads(i)
        inputs = (grads,) if donate else (params, grads, state)
        before = copied(inputs)
        with torch.no_grad():
            expected, expected_state = eager_step(tx, expected, grads, expected_state, **extra(i))
        params, state = fused(params, grads, state, **extra(i))
        assert_same((params, state), (expected, expected_state), **tolerance)
        assert_unchanged(inputs, before)
    return fused


def run_python(script, *arguments, **environment):
    """Run a script in a process of its own. None takes a variable out of its environment."""
    command = [sys.executable, "-W", "always::RuntimeWarning", "-c", script, *map(str, arguments)]
    given = {k: str(x) for k, x in (os.environ | environment).items() if x is not None}
    done = subprocess.run(command, env=given, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done
