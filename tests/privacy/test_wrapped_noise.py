"""A noise is held to the same checks, whatever wraps it."""

import pytest
import torch

import funcopt as fo

PARAMS = {"w": torch.zeros(2)}


def private(max_norm=1.0):
    return fo.chain(fo.privacy.add_noise(max_norm, 0.0, 1.0), fo.sgd(1.0))


def called(inner, **options):
    return fo.GradientTransformation(inner.init, lambda *args: inner.update(*args), **options)


def clipped(max_norm):
    grad_fn = fo.privacy.clipped_grad(lambda params, x: (params["w"] * x).sum(), max_norm)
    return grad_fn(PARAMS, torch.tensor([[30.0, 40.0]]))[0]


@pytest.mark.parametrize(
    "around",
    [
        lambda x: fo.chain(fo.scale(100.0), x),
        lambda x: fo.chain(x, fo.polyak_sgd()),
        lambda x: fo.chain(fo.accumulate(x, 2), fo.scale(1.0)),
        fo.contrib.cautious,
    ],
)
def test_a_noise_that_a_stage_calls_is_checked(around):
    with pytest.raises(ValueError, match=r"calls privacy\.add_noise and does not say so"):
        around(called(private())).init(PARAMS)
    with pytest.raises(ValueError, match="noise"):
        around(called(private(), properties=private().properties))


def test_a_stage_that_calls_a_noise_steps_first_or_once_it_says_so():
    said = called(private(), properties=fo.Properties(needs_sum=True))
    for tx in (fo.chain(called(private()), fo.scale(1.0)), fo.accumulate(said, 1, loss="sum")):
        moved, _ = fo.step(tx, PARAMS, clipped(1.0), tx.init(PARAMS))
        torch.testing.assert_close(moved["w"], torch.tensor([-0.6, -0.8]))


def test_a_promise_makes_no_need_go_away():
    def restated(tx):
        return fo.GradientTransformation(*tx, properties=fo.Properties(keeps_bound=True))

    with pytest.raises(ValueError, match=r"GradientTransformation\(\*chain\(add_noise.* needs a"):
        fo.chain(fo.scale(100.0), restated(private()))
    with pytest.raises(ValueError, match="needs the final update"):
        fo.chain(restated(fo.average_weights(0.5)), fo.scale(0.1))


def test_a_gradient_from_backward_is_refused_through_flatten():
    tx, params = fo.flatten(private()), {"w": torch.zeros(2, requires_grad=True)}
    state = tx.init(params)
    params["w"].sum().backward()
    with pytest.raises(ValueError, match=r"comes from backward\(\)"):
        fo.step(tx, params, {"w": params["w"].grad}, state)


def test_a_steady_step_does_not_search_the_chain(monkeypatch):
    tx = fo.chain(private(), fo.inject_hyperparams(fo.scale)(step_size=1.0))
    step, state, grads = fo.fuse(tx, backend="torch"), tx.init(PARAMS), clipped(1.0)
    for _ in range(2):
        _, state = step(PARAMS, grads, state)
    with monkeypatch.context() as patch:
        patch.setattr(fo.GradientTransformation, "_walk", None)
        step(PARAMS, grads, state)
    with pytest.raises(ValueError, match="clipped to max_norm=2"):
        step(PARAMS, clipped(2.0), state)


def test_a_bound_that_changes_is_read_at_each_step():
    tx = private(bound := torch.tensor(1.0))
    _, state = fo.step(tx, PARAMS, clipped(1.0), tx.init(PARAMS))
    bound.fill_(0.5)
    with pytest.raises(ValueError, match="clipped to max_norm=1"):
        fo.step(tx, PARAMS, clipped(1.0), state)


def test_a_count_reaches_no_stage_after_the_window():
    def update(updates, state, params, **extra):
        return fo.tree.scale(extra.get("count", 1), updates), state

    takes_all = fo.GradientTransformation(lambda params: (), update)
    inside = fo.accumulate(fo.chain(private(), takes_all), 1, loss="sum")
    moved, _ = fo.step(inside, PARAMS, clipped(1.0), inside.init(PARAMS), count=1000)
    torch.testing.assert_close(moved["w"], torch.tensor([-0.6, -0.8]))
    after = fo.chain(fo.accumulate(private(), 1, loss="sum"), takes_all)
    with pytest.raises(ValueError, match="would get the extra 'count'"):
        fo.step(after, PARAMS, clipped(1.0), after.init(PARAMS), count=1000)
