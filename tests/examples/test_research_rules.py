"""The rules of examples/research_rules.py learn, fuse and shard."""

import pytest
import research_rules
import torch
from research_rules import Apollo, Dion, Kron
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.sharding import layouts, spread, stepper, whole

RULES = {"kron": Kron(), "dion": Dion(1 / 8), "apollo": Apollo(2, every=2)}
SHAPES = {"tall": (33, 16), "wide": (16, 24), "square": (16, 16)}


def drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    return {k: torch.randn(x, generator=generator, dtype=torch.float64) for k, x in SHAPES.items()}


def train(tx, step, place=lambda x: x):
    params = fo.tree.map(place, drawn(0))
    state = tx.init(params)
    before = layouts((params, state))
    for n in range(3):
        params, state = step(params, fo.tree.map(place, drawn(n + 1)), state)
    assert layouts((params, state)) == before
    return whole((params, state))


@pytest.mark.full
def test_the_example_runs(tmp_path):
    for name, curve in research_rules.main(["--steps=300", f"--out={tmp_path}"]).items():
        assert curve[-1] < curve[0] / 20, name


@pytest.mark.parametrize("name", RULES)
def test_it_learns(name):
    torch.manual_seed(0)
    x, target = torch.randn(64, 8) * torch.logspace(-1, 0, 8), torch.randn(8, 12)
    tx, w = fo.chain(RULES[name], fo.sgd(fo.linear_schedule(0.5, 0.0, 100))), torch.zeros(8, 12)
    slope, state = (
        torch.func.grad_and_value(lambda w: (x @ (w - target)).square().mean()),
        tx.init(w),
    )
    first = slope(w)[1]
    for _ in range(100):
        w, state = fo.step(tx, w, slope(w)[0], state)
    assert slope(w)[1] < first / 10


@pytest.mark.full
@pytest.mark.parametrize("name", RULES)
def test_it_keeps_the_contract(name):
    tx = research_rules.on_matrices(RULES[name], 0.1)
    fo.testing.check_transform(tx, skip=("compile", "fuse", "complex"))


@pytest.mark.full(path="fuse")
@pytest.mark.parametrize("path", ["torch", "fuse"])
@pytest.mark.parametrize("name", RULES)
def test_it_fuses(name, path):
    tx, step = RULES[name], stepper(path, RULES[name])
    assert_close(train(tx, step), train(tx, stepper("step", tx)))
    assert "fallback" not in step.explain()


@pytest.mark.full(path="fuse")
@pytest.mark.full(path="step", name="apollo")
@pytest.mark.parametrize("path", ["step", "torch", "fuse"])
@pytest.mark.parametrize("name", RULES)
@ranks.on(2)
def test_two_ranks_agree_with_one(name, path):
    tx, step = RULES[name], stepper(path, RULES[name])
    found = train(tx, step, lambda x: spread(x, ranks.mesh(), Shard(0)))
    assert_close(found, train(tx, stepper("step", tx)))
    assert path == "step" or ("fallback" in step.explain()) == (name == "kron")
