"""L-BFGS and the line searches, on real problems and at their edges."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.testing import assert_close

import funcopt as fo

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(200, 20)) * np.logspace(0, -1, 20)
LABELS = np.sign(FEATURES @ RNG.normal(size=20) + RNG.normal(size=200))


def rosenbrock(xp, w):
    return (100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).sum()


def logistic(xp, w):
    margins = xp.asarray(LABELS[:, None] * FEATURES, dtype=w.dtype) @ w
    return xp.log1p(xp.exp(-margins)).mean() + 1e-4 * (w**2).sum()


def stepper(tx, loss, step=None):
    value_and_grad = fo.value_and_grad_from_state(loss)
    step = step or functools.partial(fo.step, tx)

    def one(params, state):
        value, grad = value_and_grad(params, state=state)
        return step(params, grad, state, value=value, grad=grad, value_fn=loss)

    return one


def optax_stepper(tx, loss):
    @jax.jit
    def one(params, state):
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(params, updates), state

    return one


def iterations(one, params, state, tolerance):
    for count in range(1, 200):
        params, state = one(params, state)
        if np.linalg.norm(state[-1].grad) < tolerance:
            return count
    raise AssertionError("It did not converge.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(np.float64, 1e-7), pytest.param(np.float32, 1e-3, marks=pytest.mark.full)],
)
@pytest.mark.parametrize(
    ("problem", "start"),
    [
        (rosenbrock, [-1.2, 1.0]),
        pytest.param(rosenbrock, [0.0] * 8, marks=pytest.mark.full),
        (logistic, [0.0] * 20),
    ],
    ids=["rosenbrock", "rosenbrock8", "logistic"],
)
def test_lbfgs_takes_as_many_iterations_as_optax(problem, start, dtype, tolerance):
    start = np.array(start, dtype)
    tx, params = fo.lbfgs(), torch.tensor(start)
    one = stepper(tx, functools.partial(problem, torch))
    ours = iterations(one, params, tx.init(params), tolerance)
    with jax.enable_x64(dtype == np.float64):
        tx, params = optax.lbfgs(), jnp.array(start)
        one = optax_stepper(tx, functools.partial(problem, jnp))
        theirs = iterations(one, params, tx.init(params), tolerance)
    assert abs(ours - theirs) <= 0.1 * theirs, (ours, theirs)


def wavy(xp, w):
    """Many minima along any line, and NaN beyond 6."""
    return (xp.sin(3 * w) + 0.1 * w**2 - 0.1 * xp.log(6 - w)).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "search",
    [
        lambda lib: lib.scale_by_zoom_linesearch(12, curv_rtol=0.01),
        lambda lib: lib.scale_by_zoom_linesearch(3, 3.0, curv_rtol=0.1, approx_dec_rtol=None),
        lambda lib: lib.scale_by_backtracking_linesearch(6, 0.4, 0.5, store_grad=True),
    ],
    ids=["zoom", "short zoom", "backtracking"],
)
def test_searches_follow_optax_on_a_rough_loss(search):
    with jax.enable_x64():
        tx, oracle = search(fo), search(optax)
        update = jax.jit(functools.partial(oracle.update, value_fn=functools.partial(wavy, jnp)))
        loss, rng = functools.partial(wavy, torch), np.random.default_rng(1)
        for size in np.logspace(-2, 1.2, 60):
            w = torch.tensor(rng.normal(size=3))
            grad, value = torch.func.grad_and_value(loss)(w)
            _, ours = tx.update(-size * grad, tx.init(w), w, value=value, grad=grad, value_fn=loss)
            w, grad, value = jnp.array(w), jnp.array(grad), jnp.array(value)
            _, theirs = update(-size * grad, oracle.init(w), w, value=value, grad=grad)
            for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9, err_msg=str(size))


def bowl(w, centre=0.0):
    return ((w - centre).abs() ** 2).sum()


SEARCHES = [
    fo.scale_by_zoom_linesearch(5, verbose=True),
    fo.scale_by_backtracking_linesearch(5, store_grad=True, verbose=True),
]


@pytest.mark.parametrize("tx", SEARCHES, ids=repr)
def test_with_no_finite_loss_it_stays_put_and_can_go_on(tx, caplog):
    w = torch.ones(2)
    extra = {"value": 2.0, "grad": 2 * w, "value_fn": bowl}
    same, state = fo.step(tx, w, w * math.nan, tx.init(w), **extra)
    assert_close((same, state.value, state.grad), (w, torch.tensor(2.0), 2 * w))
    assert "met its conditions at none" in caplog.text
    assert_close(fo.step(tx, w, -w, state, **extra)[0], torch.zeros(2))


@pytest.mark.parametrize("tx", SEARCHES, ids=repr)
def test_other_extras_reach_the_loss_and_unknown_ones_are_refused(tx):
    w = torch.zeros(1)
    extra = {"value": 1.0, "grad": w - 2, "value_fn": bowl}
    assert fo.step(tx, w, w + 1, tx.init(w), centre=1.0, **extra)[1].value == 0
    with pytest.raises(TypeError, match="does not take 'center'"):
        fo.step(tx, w, w + 1, tx.init(w), center=1.0, **extra)
    with pytest.raises(TypeError, match="needs the extra 'grad', 'value_fn'"):
        fo.step(tx, w, w + 1, tx.init(w), value=1.0)
    with pytest.raises(TypeError, match="must return the loss"):
        fo.step(tx, w, w + 1, tx.init(w), **extra | {"value_fn": lambda w: w})
    with pytest.raises(ValueError, match="must use the parameters"):
        fo.step(tx, w, w + 1, tx.init(w), **extra | {"value_fn": lambda w: bowl(w.detach())})
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.vmap(lambda u: tx.update(u, tx.init(w), w, **extra))(torch.ones(2, 1))


def test_a_stored_gradient_saves_an_evaluation():
    calls = []

    def loss(w):
        calls.append(w)
        return rosenbrock(torch, w)

    tx, w, tries = fo.lbfgs(), torch.zeros(2), 0
    state, one = tx.init(w), stepper(tx, loss)
    for _ in range(5):
        w, state = one(w, state)
        tries += int(fo.tree.get(state, "num_linesearch_steps"))
    assert len(calls) == tries + 1


def test_a_state_with_no_gradient_is_refused():
    for tx in (fo.sgd(0.1), fo.scale_by_backtracking_linesearch(3)):
        with pytest.raises(ValueError, match="store_grad=True"):
            fo.value_and_grad_from_state(bowl)(torch.ones(1), state=tx.init(torch.ones(1)))


def test_complex_parameters_descend():
    centre, scales = torch.tensor([1 + 2j, -3j]), torch.tensor([1.0, 5.0])
    tx, w = fo.lbfgs(), torch.zeros(2, dtype=torch.complex64)
    state, one = tx.init(w), stepper(tx, lambda w: bowl(scales * (w - centre)))
    for _ in range(10):
        w, state = one(w, state)
    assert_close(w, centre)


@pytest.mark.slow
def test_a_donating_step_trains_a_module_and_follows_the_eager_one():
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(3, 1).double(), *torch.randn(9, 4).double().split(3, 1)

    def loss(params):
        return bowl(torch.func.functional_call(model, params, (x,)), y)

    tx, params = fo.lbfgs(), dict(model.named_parameters())
    copies = {name: p.detach().clone() for name, p in params.items()}
    fused, eager = (params, tx.init(params)), (copies, tx.init(copies))
    steps = stepper(tx, loss, fo.fuse(tx, donate=True)), stepper(tx, loss)
    for _ in range(4):
        fused, eager = steps[0](*fused), steps[1](*eager)
    assert_close((dict(model.named_parameters()), fused[1]), eager)
