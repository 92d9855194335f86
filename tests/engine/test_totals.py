"""Sums and maxima along axes, in kernels."""

import math

import pytest
import torch

import funcopt as fo
from tests.support.engine import follow, tree
from tests.support.pure import eager_step

# Runs and counts below, at and across a block and a piece, and axes that no kernel takes.
SHAPES = [(3, 5), (16, 32), (17, 33), (300, 250), (2, 70001), (70001, 2), (129, 1031), (1, 40)]
SHAPES += [(40, 1), (6, 5, 3, 3), (3, 50, 700), (4, 1, 1), (2, 0, 3), (7,), ()]
# The same for Triton's smaller pieces and its two tiles, since its interpreter is slow.
TRITON_SHAPES = [shape for shape in SHAPES if math.prod(shape) < 1000]
TRITON_SHAPES[3:3] = [(70, 130), (2, 5001), (1100, 2), (3, 20, 70)]
STAGES = {
    "sums": lambda: fo.scale_by_factored_rms(min_dim_size_to_factor=1),
    "maxima": fo.scale_by_sm3,
    "means": fo.centralize,
    "norms": lambda: fo.adaptive_grad_clip(0.5, axis=-1),
}
pytestmark = pytest.mark.usefixtures("backend")
FULL = pytest.mark.full


def make(_=None, dtype=torch.float32, shapes=SHAPES):
    return tree(dtype, shapes=dict(enumerate(shapes)))


@pytest.mark.full(backend="triton", name="maxima")
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=FULL)])
@pytest.mark.parametrize("name", ["maxima", "sums", "means", pytest.param("norms", marks=FULL)])
def test_any_shape_gives_steps_values(backend, name, dtype):
    shapes = TRITON_SHAPES if backend == "triton" else SHAPES
    shapes = shapes[:-1] if name == "norms" else shapes
    params = make(dtype=dtype, shapes=shapes)
    fused = follow(STAGES[name](), params, lambda _: make(dtype=dtype, shapes=shapes), steps=2)
    assert " along axes" in fused.explain()


@pytest.mark.full(backend="triton")
def test_transposed_leaves_and_nan_and_gaps():
    def grads(i):
        made = {k: x.mT.contiguous().mT for k, x in make(shapes=SHAPES[:4]).items()}
        made[3][7, 200] = math.nan
        return made | ({1: None} if i == 1 else {})

    follow(fo.scale_by_sm3(), grads(0), grads, steps=3)


@pytest.mark.parametrize("backend", ["cpp", "torch"], indirect=True)
def test_the_number_of_threads_changes_no_bit():
    tx, grads, before, found = STAGES["sums"](), make(), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(fo.fuse(tx)(grads, grads, tx.init(grads)))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_sums_past_float32s_range_are_right_on_both_paths():
    tx, grads = STAGES["sums"](), [torch.full((128, 1024), 1e18)]
    for step in (fo.fuse(tx), lambda *args: eager_step(tx, *args)):
        (moved,), _ = step([torch.zeros(128, 1024)], grads, tx.init(grads))
        torch.testing.assert_close(moved, torch.ones(128, 1024))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpp"], indirect=True)
@pytest.mark.parametrize("name", STAGES)
def test_torch_compile_takes_shapes_that_vary(name):
    tx = STAGES[name]()
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: fo.step(tx, *args), backend="eager", fullgraph=True)
    for shape in [(4, 6), (7, 5)]:
        args = [torch.randn(shape)], [torch.randn(shape)], tx.init([torch.zeros(shape)])
        torch.testing.assert_close(compiled(*args), eager_step(tx, *args))
