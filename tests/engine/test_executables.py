"""A chain that is built anew takes its executables from the cache, and gets the same bits."""

import copy
import gc
import math
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import funcopt as fo
from funcopt._engine.backends import streams
from funcopt._engine.backends.base import Unavailable
from funcopt._engine.backends.cpp import launch
from funcopt._engine.guards import Walk
from funcopt._engine.runtime import cache
from funcopt._engine.trace.numbers import Symbol, Tape
from tests.registry import entries, tiered
from tests.support import ranks
from tests.support.donation import make
from tests.support.engine import assert_same, assert_unchanged, clipped_adamw, copied, follow
from tests.support.pure import eager_step
from tests.support.sharding import spread, whole


def traces(step):
    """How many traces a fused step or an optimizer has made itself."""
    counts = [int(x) for x in re.findall(r"\d+", step.explain().splitlines()[-1])]
    return counts[0] - sum(counts[1:])


def followed(tx, params=None, **options):
    """Check a new fused step against eager ones, and count its traces."""
    params = make() if params is None else params
    options = {"backend": "torch", "steps": 2} | options
    return traces(follow(tx, params, lambda _: fo.tree.map(torch.randn_like, params), **options))


def scaled(tx, factor=0.96875):
    """With other floats, but for whole ones, which are mostly exponents and the orders of norms."""
    walk = Walk(tx)
    return walk.with_values([x if x.is_integer() else x * factor for x in walk.floats], ())[0]


# torch takes a root for a power of 0.5, which rounds otherwise than a power near it.
PINNED = {"add_noise"}


@pytest.mark.parametrize("entry", tiered(entries("fuse")))
def test_entry_with_other_floats(entry):
    def run(tx, step, state):
        torch.manual_seed(0)
        return [copied(x) for x in entry.run(step, entry.params(torch.float64), copied(state))]

    def fused(tx, state):
        return run(tx, step := fo.fuse(tx, donate=True, backend="torch"), state), traces(step)

    first, other = scaled(entry.make(), 1), scaled(entry.make())
    state = other.init(entry.params(torch.float64))
    fused(first, first.init(entry.params(torch.float64)))
    hit, new = fused(other, state)
    assert bool(new) == (entry.name in PINNED)
    gc.collect()  # an executable that kept a symbol would replay the first chain's float
    assert not any(type(x) is Symbol for x in gc.get_objects())
    cache.clear()
    missed, new = fused(other, state)
    assert new
    assert_unchanged(hit, missed)
    assert_same(
        hit,
        run(other, lambda *args, **extra: eager_step(other, *args, **extra), state),
        rtol=1e-6,
        atol=1e-7,
    )


def test_a_compiled_kernel_reads_the_floats_of_its_own_chain(backend):
    def chain(rate, b1, bound):
        rate = fo.warmup_cosine_decay_schedule(rate / 9, rate, 1, 9)
        return fo.chain(fo.clip_by_global_norm(bound), fo.adamw(rate, b1, weight_decay=b1 / 7))

    cases = (0.1, 0.9, 1.0), (0.3, 0.4, 2.0), (1.0, 0.5, 99.0)
    assert [followed(chain(*case), backend=backend) for case in cases] == [1, 0, 0]


def test_a_workspace_that_was_made_in_inference_mode_works_outside_it(backend):
    followed(tx := clipped_adamw(), backend=backend)
    params, grads, step = make(), make(), fo.fuse(tx, donate=True)
    state = tx.init(params)
    expected = copied((params, state))
    for inference in (True, False):
        grads = copied(grads)
        expected = eager_step(tx, expected[0], grads, expected[1])
        with torch.inference_mode(inference):
            assert_same(step(params, grads, state), expected)
    assert not traces(step)


@pytest.mark.slow
def test_dynamo_still_takes_a_decay_that_it_has_made_dynamic():
    def stepped(params, b1):
        return eager_step(tx := fo.adam(0.1, b1), params, params, tx.init(params))

    compiled, params = torch.compile(stepped, fullgraph=True, backend="eager"), make()
    for b1 in (0.9, 0.8):
        assert_same(compiled(params, b1), stepped(params, b1))


def test_explain_counts_what_the_cache_gave():
    steps = [follow(clipped_adamw(), make(), lambda _: make(), backend="torch") for _ in range(2)]
    assert steps[0].explain().endswith("Traced 1 time so far.")
    assert steps[1].explain().endswith("Traced 1 time so far. The cache of executables gave 1.")


OPTIMIZERS = {
    "chain": lambda model, x: fo.Optimizer(model, clipped_adamw(x), backend="torch"),
    "factory": lambda model, x: fo.Optimizer(
        model, fo.adamw, lr=x, b1=x, before=fo.clip_by_global_norm(x), backend="torch"
    ),
    "a factory with a user's schedule": lambda model, x: fo.Optimizer(
        model, fo.adamw, lr=lambda count: x / (1 + count), b1=x, backend="torch"
    ),
    "class": lambda model, x: fo.optim.AdamW(
        model.parameters(), x, (x, 0.9), max_grad_norm=x, backend="torch"
    ),
    "tensors": lambda model, x: fo.Optimizer(
        model, fo.sgd(torch.tensor(x), momentum=torch.tensor(x)), backend="torch"
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_for_each_task(name):
    def task(x):
        torch.manual_seed(0)
        optimizer = OPTIMIZERS[name](model := torch.nn.Linear(3, 2), x)
        for _ in range(3):
            model(torch.randn(4, 3)).square().sum().backward()
            optimizer.step()
        watched.extend(map(weakref.ref, (optimizer, model, model.weight, model.weight.grad)))
        return model.weight.detach().clone(), traces(optimizer)

    watched = []
    first, (hit, new) = task(0.1), task(0.2)
    assert first[1] and not new and not torch.equal(first[0], hit)
    gc.collect()
    assert len(cache.shared()) and not any(x() is not None for x in watched)
    cache.clear()
    assert torch.equal(task(0.2)[0], hit)


@dataclass(frozen=True)
class Uses(fo.Rule):
    fn: Any
    x: float

    def update_leaf(self, grad, param, shared):
        return self.fn(grad, self.x)


# A formula, and which of the floats 0.3, 0.4, 2 and 3.5 it needs a trace for.
USES = {
    "arithmetic": (lambda g, x: (1 - x) ** 2 / g - abs(-x) * (x % 0.25) + x**g, [1, 0, 0, 0]),
    "options": (lambda g, x: g.lerp(g * g, x).sub(g, alpha=x).clamp(max=x), [1, 0, 0, 0]),
    "in place": (lambda g, x: (g + 1).mul_(x).add_(g, alpha=x), [1, 0, 0, 0]),
    "fills": (lambda g, x: torch.where(g > x, x, torch.full_like(g, x / 2)), [1, 0, 0, 0]),
    "halves": (lambda g, x: (g.bfloat16() + x).float(), [1, 0, 0, 0]),
    "left to torch": (lambda g, x: torch.xlogy(g.abs(), x), [1, 0, 0, 0]),
    "a double in a schema": (lambda g, x: g.logit(x / 9), [1, 1, 1, 1]),
    "a product": (lambda g, x: torch.addmm(g, g, g.T @ g, beta=x, alpha=-x), [1, 0, 0, 0]),
    "a branch": (lambda g, x: g * x if x > 1 else g - x, [1, 0, 1, 0]),
    "a truth test": (lambda g, x: g * ((x - 2) or 5.0), [1, 0, 1, 0]),
    "a power": (lambda g, x: g.abs() ** x, [1, 0, 1, 0]),
    "a root that is not real": (lambda g, x: g * abs((1 - x) ** 0.5), [1, 0, 1, 1]),
    "math": (lambda g, x: g * math.exp(x), [1, 1, 1, 1]),
    "numpy": (lambda g, x: g * float(np.sqrt(x)), [1, 1, 1, 1]),
    "a tensor": (lambda g, x: g * torch.tensor([x, 1]).sum(), [1, 1, 1, 1]),
    "text": (lambda g, x: g * len(f"{x:g}") * int(x), [1, 1, 1, 1]),
    "a key": (lambda g, x: g * {0.4: 2}.get(x, 1), [1, 1, 1, 1]),
    "a copy": (lambda g, x: g * copy.deepcopy(x), [1, 1, 1, 1]),
    "its type": (lambda g, x: g * x if type(x) is float else g, [1, 1, 1, 1]),
    "an order": (lambda g, x: g / g.norm(x + 1), [1, 1, 1, 1]),
}


@pytest.mark.parametrize("name", USES)
def test_what_a_formula_does_with_a_float(name):
    fn, expected = USES[name]
    cases = [Uses(fn, x) for x in (0.3, 0.4, 2.0, 3.5)]
    assert [followed(tx, [torch.randn(4, 3)], steps=1) for tx in cases] == expected


def test_a_float_that_overflows_is_refused_whatever_is_cached():
    def clamp(g, x):
        return g.clamp(max=x)

    followed(Uses(clamp, 1.5))
    with pytest.raises(RuntimeError, match="overflow"):
        fo.fuse(tx := Uses(clamp, 1e300), backend="torch")(make(), make(), tx.init(make()))


def test_a_tape_tells_the_zeros_apart_and_survives_a_division_by_one():
    (x,) = (tape := Tape([3.0])).symbols()
    assert math.copysign(1, 0.0 / (x - 1)) == 1
    assert tape.play([2.0]) and not tape.play([1.0]) and not tape.play([0.5])


@dataclass(frozen=True)
class AsWritten(fo.Rule):
    x: float
    seen: list
    elementwise = False

    def update_leaf(self, grad, param, shared):
        if type(grad) is torch.Tensor:
            self.seen.append((self, self.x))
        return grad * self.x


def test_code_that_runs_as_written_gets_the_objects_of_its_own_chain():
    def chain(x, seen):
        weight = torch.tensor(x)
        plain = fo.stateless(lambda updates, _: fo.tree.scale(weight, updates))
        parts = AsWritten(x, seen), plain, fo.scale_by_schedule(lambda count: x * count)
        watched.extend(map(weakref.ref, (weight, *parts)))
        return fo.chain(fo.scale(x), *parts)

    watched, new = [], []
    for x in (0.5, 0.25):
        new.append(followed(tx := chain(x, seen := [])))
        assert seen and all(rule is tx.stages[1] and own is x for rule, own in seen)
    del tx, seen
    gc.collect()
    assert new == [1, 0] and not any(x() is not None for x in watched)


def test_a_tensor_hyperparameter_is_its_own_chains_and_is_let_go():
    rates = [torch.tensor(0.1), torch.tensor(0.7)]
    assert [followed(fo.adam(rate)) for rate in rates] == [1, 0]
    watched, rates = list(map(weakref.ref, rates)), None
    gc.collect()
    assert not any(x() is not None for x in watched)


def test_a_tree_that_is_keyed_by_a_users_objects_is_not_kept():
    key = torch.nn.ReLU()
    followed(fo.sgd(0.1), {key: torch.ones(2)})
    watched, key = weakref.ref(key), None
    gc.collect()
    assert watched() is None


def test_a_mask_sees_the_attributes_of_its_own_parameters():
    def frozen(params):
        return {k: getattr(p, "frozen", False) for k, p in params.items()}

    new = []
    for name in "aba":
        tx, params, grads = fo.masked(fo.set_to_zero(), frozen), make(), make()
        params[name].frozen = True
        step, state = fo.fuse(tx, backend="torch"), tx.init(params)
        assert_same(step(params, grads, state), eager_step(tx, params, grads, state))
        new.append(traces(step))
    assert new == [1, 1, 0]


def test_the_default_dtype():
    def third(g, x):
        return g * (torch.ones(()) / 3)

    params, exactly = [torch.randn(3, dtype=torch.float64)], {"rtol": 1e-14, "atol": 0}
    followed(Uses(third, 1.0), params, **exactly)
    torch.set_default_dtype(torch.float64)
    try:
        assert followed(Uses(third, 1.0), params, **exactly)
    finally:
        torch.set_default_dtype(torch.float32)


def test_each_chain_draws_from_its_own_generator():
    def stepped(generator):
        tx = Uses(lambda g, x: g + torch.rand(g.shape, generator=generator), 1.0)
        return fo.fuse(tx, backend="torch")([torch.zeros(3)], [torch.zeros(3)], tx.init([]))[0][0]

    for seed in range(2):
        drawn = torch.rand(3, generator=torch.Generator().manual_seed(seed))
        assert torch.equal(stepped(torch.Generator().manual_seed(seed)), drawn)


def test_an_executable_that_stepped_down_is_not_shared(monkeypatch, unwarned):
    def require(device):
        raise Unavailable("it is switched off", "Switch it on")

    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="switched off"):
        patch.setattr(launch, "require", require)
        followed(fo.sgd(0.1), backend="auto")
    assert not len(cache.shared())


def test_a_new_workspace_takes_an_ordinary_step_before_a_capture(monkeypatch):
    monkeypatch.setattr(streams, "has_streams", lambda device: True)
    monkeypatch.setattr(streams, "current", lambda device: None)
    monkeypatch.setattr(streams, "is_capturing", lambda device: False)
    followed(tx := clipped_adamw())
    monkeypatch.setattr(streams, "is_capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="cannot be captured.*ordinary step first"):
        fo.fuse(tx, donate=True, backend="torch")(make(), make(), tx.init(make()))


def test_the_cache_keeps_what_was_used_last(monkeypatch):
    monkeypatch.setattr(cache, "SIZE", 2)
    new = [followed(fo.sgd(0.1), [torch.ones(size)]) for size in (1, 2, 1, 3, 1, 2)]
    assert new == [1, 1, 0, 1, 0, 1] and len(cache.shared()) == 2


@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_threads_share_an_executable_and_no_scratch_memory(backend):
    def train(k):
        tx, params = clipped_adamw(0.01 * (1 + k)), [torch.ones(20_000), torch.ones(3)]
        step, state = fo.fuse(tx, donate=True, backend=backend), tx.init(params)
        for i in range(30):
            step(params, [p * (1 + k + i) for p in params], state)
        return (params, state), traces(step)

    alone = list(map(train, range(4)))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(train, range(4)))
    assert not any(new for _, new in together)
    assert_unchanged([x for x, _ in together], [x for x, _ in alone])


class Damped(fo.Stage):
    """It branches on the host, after a collective."""

    def update(self, updates, state, params):
        is_large = fo.global_norm(updates) > 50
        return fo.cond(is_large, lambda: fo.tree.scale(-0.5, updates), lambda: updates), state


@pytest.mark.parametrize("branches", [False, True])
@ranks.on(2)
def test_ranks_that_have_cached_unlike_executables_stay_in_step(branches):
    def train(rate, first):
        torch.manual_seed(0)
        tx, plain = fo.chain(*[Damped()] * branches, clipped_adamw(rate)), make()
        params = fo.tree.map(lambda p: spread(p, ranks.mesh(), Shard(0)), plain)
        step, state = fo.fuse(tx, backend="torch"), tx.init(params)
        expected = plain, tx.init(plain)
        for factor in (first, 1, 1, 1):
            grads = fo.tree.scale(factor, make())
            expected = eager_step(tx, expected[0], grads, expected[1])
            grads = fo.tree.map(lambda g: spread(g, ranks.mesh(), Shard(0)), grads)
            params, state = step(params, grads, state)
        assert_same(fo.tree.map(whole, params), expected[0])
        return traces(step)

    train(0.1, 1)
    if dist.get_rank():
        cache.clear()
    assert bool(train(0.2, 100)) == (branches or dist.get_rank() == 1)


@pytest.mark.slow
def test_a_new_job_uses_no_group_of_the_last():
    for _ in range(2):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            new = []
            for mesh in [init_device_mesh("cpu", (1,))] * 2:
                tx, params = clipped_adamw(), [spread(torch.ones(4), mesh, Shard(0))]
                step = fo.fuse(tx, backend="torch")
                assert step(params, params, tx.init(params))[0][0].device_mesh is mesh
                new.append(traces(step))
            assert new == [1, 0]
        finally:
            dist.destroy_process_group()
