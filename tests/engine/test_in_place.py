"""A donated step updates its counts and records where they lie."""

import optree
import pytest
import torch

import funcopt as fo
from tests.support.engine import assert_same, clipped_adamw, copied, follow, tree
from tests.support.kernels import Formula
from tests.support.pure import eager_step

SHAPES = {"a": (6, 5), "b": (3,), "c": ()}
CHAINS = {
    "guarded": lambda: fo.apply_if_finite(clipped_adamw(fo.cosine_decay_schedule(0.1, 9))),
    "noise": lambda: fo.noisy_sgd(0.1, key=1),
    "lamb": lambda: fo.lamb(0.1),
    "sm3": lambda: fo.sm3(0.1),
    "loss scale": lambda: fo.dynamic_loss_scale(fo.sgd(0.1), init_scale=2.0, growth_interval=2),
    "reads its count": lambda: Formula(lambda g, p, count, a: (g / count, a + count)),
}


def make(_=None):
    return tree(shapes={"a": SHAPES["a"], "b": SHAPES["b"]})


@pytest.mark.parametrize("name", CHAINS)
def test_the_state_that_was_given_is_the_new_state(backend, name):
    tx, params = CHAINS[name](), make()
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    expected = copied((params, state))
    for _ in range(4):
        grads = make()
        expected = eager_step(tx, expected[0], grads, expected[1])
        fused(params, grads, state)
        assert_same((params, state), expected)


def test_scalars_that_tree_get_gave_keep_their_values():
    inject = fo.inject_hyperparams(fo.adamw)(fo.linear_schedule(1.0, 0.0, 4), b1=0.5)
    tx, params = fo.chain(fo.clip_by_global_norm(1.0), inject), [torch.zeros(1)]
    fused, state, seen = fo.fuse(tx, donate=True), tx.init(params), []
    for i in range(3):
        params, state = fused(params, [torch.full((1,), i + 1.0)], state)
        seen += [fo.tree.get(state, "grad_norm"), fo.tree.get(state, "learning_rate")]
        seen += [fo.tree.get_all_with_path(state, "count")[0][1]]
    assert [x.item() for x in seen] == [1, 1, 1, 2, 0.75, 2, 3, 0.5, 3]
    fo.tree.get(state, "b1").fill_(0.25)
    assert state[1].hyperparams["b1"] == 0.5


def test_tree_get_gives_slots_and_learned_settings_themselves():
    params, rate = tree(shapes=SHAPES), torch.tensor(0.1, requires_grad=True)
    state = fo.inject_hyperparams(fo.adam)(0.1).init(params)
    state.hyperparams["learning_rate"] = rate
    adam, read = state.inner_state[0], fo.tree.get(state, "ScaleByAdamState")
    assert fo.tree.get(state, "mu")["c"] is read.mu["c"] is adam.mu["c"]
    assert read.count is not adam.count and fo.tree.get(state, "learning_rate") is rate


@pytest.mark.parametrize("warm", [False, True])
def test_a_count_from_a_new_state_can_be_set_and_then_keeps_its_value(warm):
    tx, params = fo.scale_by_adam(), make()
    fused = fo.fuse(tx, donate=True)
    if warm:
        fused(params, make(), tx.init(params))
    state = fo.tree.set(tx.init(params), count=5)
    count = fo.tree.get(state, "count")
    for _ in range(2):
        params, state = fused(params, make(), state)
    assert (count, fo.tree.get(state, "count")) == (5, 7)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("kind", ["shared", "inference", "extra"])
def test_a_count_that_cannot_be_overwritten_is_replaced(warm, kind):
    inner = fo.chain(fo.scale_by_adam(), fo.scale_by_adam())
    tx, params, grads = fo.accumulate(inner, 1), make(), make()
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    with torch.inference_mode(kind == "inference"):
        count = torch.tensor(3, dtype=torch.int32)
    extra = {"count": count if kind == "extra" else count.clone()}
    if warm:
        fused(copied(params), grads, copied(state), **copied(extra))
    first, second = state.inner_opt_state
    second = second._replace(count=count) if kind == "shared" else second
    state = state._replace(inner_opt_state=(first._replace(count=count), second))
    expected = eager_step(tx, copied(params), grads, copied(state), **copied(extra))
    results = fused(params, grads, state, **extra)
    assert_same(results, expected)
    assert extra["count"] == 3
    leaves = optree.tree_leaves(results)
    assert len({x.data_ptr() for x in leaves}) == len(leaves)


def test_many_leaves_of_no_axes_share_a_program(backend):
    def many(_=None):
        return [torch.randn(()) for _ in range(40)]

    sources = [
        follow(fo.apply_if_finite(clipped_adamw()), many()[:n], lambda _, n=n: many()[:n], steps=2)
        for n in (35, 40)
    ]
    assert sources[0].source() == sources[1].source()
    assert "Between" not in sources[0].explain() and "fallback" not in sources[0].explain()


@pytest.mark.slow
def test_a_schedule_of_many_parts(backend):
    rate = fo.piecewise_constant_schedule(0.1, dict.fromkeys(range(1, 300), 0.9))
    assert "Between" not in follow(fo.sgd(rate), make(), make, steps=3).explain()


def test_a_stale_state_is_known_with_new_aliases_of_the_parameters():
    tx = fo.GradientTransformation(
        lambda p: (0, torch.zeros(1)), lambda u, s, p: (u, (s[0] + 1, s[1] + 1))
    )
    params, fused = make(), fo.fuse(tx, donate=True)
    state = tx.init(params)
    fused(fo.tree.map(torch.Tensor.detach, params), make(), state)
    with pytest.raises(ValueError, match="donated to an earlier step"):
        fused(fo.tree.map(torch.Tensor.detach, params), make(), state)
