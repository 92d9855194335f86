"""Fifty steps beside torch.optim and optax, compared at every one."""

import math

import pytest
import torch
from torch.optim import SGD, Adam, AdamW

import funcopt as fo
from tests.registry import Entry
from tests.support.oracle import follow_optax
from tests.support.paths import PATHS, Run
from tests.support.pure import eager_step

STEPS = 50
SHAPES = {"bias": (5,), "empty": (0, 3), "gain": (), "weight": (6, 5)}
REAL = [torch.float64, torch.float32]


def rarely(value):
    return pytest.param(value, marks=pytest.mark.full)


def draw(dtype):
    return {name: torch.randn(shape, dtype=dtype) for name, shape in SHAPES.items()}


def follow_torch(path, tx, make, dtype, before=None):
    start = draw(dtype)
    run = Run(path, tx, start)
    theirs = {name: torch.nn.Parameter(leaf) for name, leaf in start.items()}
    optimizer = make(theirs)
    tolerance = 1e-11 if dtype in (torch.float64, torch.complex128) else 1e-5
    for step in range(STEPS):
        grads = draw(dtype)
        for name, param in theirs.items():
            param.grad = grads[name].clone()
        if before is not None:
            before(optimizer, theirs, step)
        optimizer.step()
        torch.testing.assert_close(run(grads), theirs, rtol=tolerance, atol=tolerance)


def torch_optim(kind, **options):
    return lambda params: kind(params.values(), **options)


PAIRS = {
    "sgd": (fo.sgd(0.1), torch_optim(SGD, lr=0.1)),
    "momentum": (fo.sgd(0.1, 0.9), torch_optim(SGD, lr=0.1, momentum=0.9)),
    "nesterov": (fo.sgd(0.1, 0.9, True), torch_optim(SGD, lr=0.1, momentum=0.9, nesterov=True)),
    "adam": (fo.adam(0.1), torch_optim(Adam, lr=0.1)),
    "adam, no momentum": (fo.adam(0.1, 0, 0.5), torch_optim(Adam, lr=0.1, betas=(0.0, 0.5))),
    "adam with L2": (
        fo.chain(fo.add_decayed_weights(0.1), fo.adam(0.1, eps=1e-3)),
        torch_optim(Adam, lr=0.1, eps=1e-3, weight_decay=0.1),
    ),
    "adamw": (fo.adamw(0.1, weight_decay=0.1), torch_optim(AdamW, lr=0.1, weight_decay=0.1)),
    "amsgrad": (
        fo.adamw(0.1, b2=0.8, weight_decay=0.01, amsgrad=True),
        torch_optim(AdamW, lr=0.1, betas=(0.9, 0.8), amsgrad=True),
    ),
}


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("name", PAIRS)
def test_torch_optim(name, dtype):
    follow_torch("step", *PAIRS[name], dtype)


def test_torch_optim_on_complex_leaves():
    follow_torch("step", *PAIRS["nesterov"], torch.complex128)


@pytest.mark.parametrize("norm_type", [0.5, 1, 2, 3, math.inf])
def test_torch_clip(norm_type):
    def clip(optimizer, params, step):
        filled = [p for p in params.values() if p.numel()]  # torch has no maximum of nothing
        torch.nn.utils.clip_grad_norm_(filled, 2.5, norm_type)

    tx = fo.chain(fo.clip_by_global_norm(2.5, norm_type=norm_type, eps=1e-6), fo.sgd(0.1))
    follow_torch("step", tx, PAIRS["sgd"][1], torch.float64, clip)


def recipe(lib, mask, **clip):
    rate = lib.warmup_cosine_decay_schedule(0.0, 0.1, 10, 40, 0.01)
    adamw = lib.adamw(rate, b2=0.95, weight_decay=0.1, mask=mask)
    return lib.chain(lib.clip_by_global_norm(5.0, **clip), adamw)


@pytest.mark.slow
@pytest.mark.full(path="compile", dtype=torch.float64)
@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("path", PATHS)
def test_the_usual_recipe_follows_torch(path, dtype):
    def make(params):
        rest = [p for name, p in params.items() if name != "weight"]
        groups = [{"params": [params["weight"]]}, {"params": rest, "weight_decay": 0.0}]
        return AdamW(groups, betas=(0.9, 0.95), weight_decay=0.1)

    def before(optimizer, params, step):
        torch.nn.utils.clip_grad_norm_(params.values(), 5.0)
        cosine = 0.01 + 0.045 * (1 + math.cos(math.pi * min(step - 10, 30) / 30))
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * step if step < 10 else cosine

    follow_torch(path, recipe(fo, fo.match("weight"), eps=1e-6), make, dtype, before)


CHAINS = {
    "recipe": lambda lib: recipe(lib, lambda params: {k: p.ndim > 1 for k, p in params.items()}),
    "nesterov": lambda lib: lib.sgd(lib.linear_schedule(0.1, 0.0, 40), 0.9, nesterov=True),
    "nadam": lambda lib: lib.adam(lib.cosine_decay_schedule(0.1, 45), eps_root=1e-4, nesterov=True),
}


@pytest.mark.full(dtype=torch.float32)
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*REAL, rarely(torch.complex128)], ids=str)
@pytest.mark.parametrize("name", CHAINS)
def test_optax(name, dtype):
    follow_optax(Entry(name, CHAINS[name], steps=STEPS), dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, rarely(torch.float16)], ids=str)
@pytest.mark.parametrize("path", ["step", "donated"])
def test_half_precision_is_float32_rounded_once(path, dtype):
    tx = recipe(fo, None)
    params = draw(dtype)
    run, state = Run(path, tx, params), tx.init({k: p.float() for k, p in params.items()})
    for _ in range(STEPS):
        grads = draw(dtype)
        wide = [{k: x.float() for k, x in tree.items()} for tree in (params, grads)]
        wanted, state = eager_step(tx, *wide, state)
        params = run(grads)
        torch.testing.assert_close(run.state, state)
        for name, leaf in params.items():
            assert leaf.dtype == dtype
            half_a_unit = 0.501 * torch.finfo(dtype).eps
            torch.testing.assert_close(leaf.float(), wanted[name], rtol=half_a_unit, atol=1e-6)


@pytest.mark.parametrize("empty", [{}, [], (), {"a": {}}, None], ids=repr)
@pytest.mark.parametrize("fused", [False, True])
def test_a_tree_with_no_tensors(empty, fused):
    tx, params = recipe(fo, None), [empty]
    step = fo.fuse(tx) if fused else lambda *args: eager_step(tx, *args)
    new, state = step(params, params, tx.init(params))
    assert new == params
    assert (fo.tree.get(state, "count"), fo.tree.get(state, "grad_norm")) == (1, 0)
