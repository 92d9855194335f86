"""Rules that are valid but unusual: what they return, hold and call."""

import itertools

import pytest
import torch

import funcopt as fo
from tests.support.engine import assert_same, copied, follow
from tests.support.kernels import Formula
from tests.support.pure import eager_step

pytestmark = pytest.mark.usefixtures("backend")
PATTERNS = list(itertools.product([False, True], repeat=3))[1:]


def leaves(_=None):
    return [torch.randn(5) for _ in range(3)]


def some_leaves(i):
    return [torch.randn(5) if given else None for given in PATTERNS[i]]


@pytest.mark.parametrize(
    "fn",
    [
        lambda g, p, count, a: (a, g),
        lambda g, p, count, a: (p, a),
        lambda g, p, count, a: (torch.ones(g.shape), a + g + p),
        lambda g, p, count, a: (g, torch.ones(g.shape) * count),
    ],
    ids=["delayed", "parameter", "constant update", "constant slot"],
)
def test_a_result_that_ignores_the_gradient_still_minds_none(fn):
    tx = fo.chain(Formula(fn), fo.clip_by_global_norm(0.1))
    follow(tx, leaves(), some_leaves, steps=len(PATTERNS))


def test_changing_none_patterns_take_no_extra_random_draws():
    tx, params = Formula(lambda g, p, count, a: (g + torch.randn(g.shape), a)), leaves()
    fused, state = fo.fuse(tx), tx.init(params)
    for i in range(4):
        grads = some_leaves(i)
        with torch.random.fork_rng(devices=[]):
            expected = eager_step(tx, params, grads, state)
        assert_same(fused(params, grads, state), expected)


@pytest.mark.parametrize("other", [torch.tensor(0.5).double(), torch.full((5,), 2.0)])
def test_a_held_tensor_whose_data_is_swapped_is_followed(other):
    gain = torch.tensor(0.25)

    def grads(i):
        if i == 2:
            gain.data = other
        return leaves()

    fused = follow(Formula(lambda g, p, count, a: (g * gain, a)), leaves(), grads)
    assert "Traced 2 times" in fused.explain()


def test_a_held_parameter_is_read_before_it_is_written():
    params = leaves()
    tx = Formula(lambda g, p, count, a: (g * params[0], a))
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    for grads in (leaves(), leaves()):
        expected = copied(eager_step(tx, params, grads, state))
        assert_same(fused(params, grads, state), expected)


@pytest.mark.parametrize(
    "fn",
    [
        lambda g: torch.rsub(g, 1.0, alpha=2),
        lambda g: g.add(1.0, alpha=0.5),
        lambda g: g.bfloat16() * torch.full((1,), 1.001),
        lambda g: g.maximum(g.new_zeros(())) + g.new_full(g.shape, 2.0),
        lambda g: g * 10**19 / 2**63,
        lambda g: ((g.sign().long() * 0x9E3779B97F4A7C15) >> 60).float(),
        torch.nn.functional.logsigmoid,
        lambda g: g[:9] * 2 + g[...],
        lambda g: (g.outer(g) @ g)[:9] * 2,
    ],
    ids=[
        "rsub",
        "add",
        "one element",
        "new",
        "unsigned",
        "hash",
        "logsigmoid",
        "all",
        "all of a product",
    ],
)
def test_rarer_spellings(fn):
    follow(Formula(lambda g, p, count, a: (fn(g), a)), leaves(), leaves, steps=2)


@pytest.mark.parametrize(
    "fn",
    [
        torch.expm1,
        torch.erf,
        torch.atanh,
        torch.acosh,
        torch.nn.functional.elu,
        lambda g: g % 0.3,
        lambda g: g // 0.1,
        lambda g: g.div(0.1, rounding_mode="floor"),
    ],
)
def test_functions_keep_their_digits(fn):
    grads = [torch.tensor([1e-9, -1e-9, 1.0, 1e20] * 8)]
    tx = Formula(lambda g, p, count, a: (fn(g), a))
    follow(tx, [torch.zeros(32)], lambda _: grads, steps=1, rtol=1e-6, atol=0)


def test_a_held_tensor_may_alias_the_parameters_of_a_later_call_only():
    params = [torch.full((9000,), 0.5), torch.ones(9000)]
    rate, grads = params[0][0], [torch.ones(9000), torch.ones(9000)]
    tx = Formula(lambda g, p, count, a: (g * rate, a))
    fused = fo.fuse(tx, donate=True)
    for given in (copied(params), params):
        fused(given, grads, tx.init(params))
        assert [x.unique().tolist() for x in given] == [[1.0], [1.5]]
