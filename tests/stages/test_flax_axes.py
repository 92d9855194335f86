"""Under `to_optax`, a weight that is given no axes is laid out as Flax's are."""

import jax
import numpy as np
import optax
import pytest
import torch

import funcopt as fo
from funcopt.interop import from_jax, state_from_optax, state_to_optax, to_jax, to_optax

pytestmark = pytest.mark.slow

KERNELS = {"up": (8, 32), "down": (32, 8), "square": (6, 6), "bias": (8,)}


def draws(shapes):
    return to_jax({name: torch.randn(shape) for name, shape in shapes.items()}, copy=True)


def first_updates(tx, params, grads):
    return jax.jit(tx.update)(grads, tx.init(params), params)[0]


def assert_close(found, wanted):
    for name, x in wanted.items():
        np.testing.assert_allclose(found[name], x, atol=2e-4, err_msg=name)


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (lambda lib: lib.contrib.muon(0.1), KERNELS),
        (lambda lib: lib.contrib.scale_by_galore(2, 1, 1.0, lib.scale_by_rms(eps=0.1)), KERNELS),
        (lambda lib: lib.adaptive_grad_clip(0.1), KERNELS | {"h": (4, 2, 3), "c": (2, 2, 3, 4)}),
    ],
    ids=["muon", "galore", "adaptive_grad_clip"],
)
def test_it_takes_optaxs_step(build, shapes):
    given = draws(shapes), draws(shapes)
    assert_close(first_updates(to_optax(build(fo)), *given), first_updates(build(optax), *given))


@pytest.mark.parametrize(
    "tx",
    [
        fo.contrib.normuon(0.1),
        pytest.param(fo.contrib.shampoo(0.1, matrix_eps=1e-2), marks=pytest.mark.full),
        fo.pure(fo.GradientTransformation(*fo.contrib.muon(0.1))),
    ],
    ids=["normuon", "shampoo", "within a user's stage"],
)
def test_a_kernel_gets_what_its_transpose_gets_in_torch(tx):
    params, grads = draws(KERNELS), draws(KERNELS)
    found = first_updates(to_optax(tx), params, grads)
    params, grads = [fo.tree.map(torch.t, from_jax(x)) for x in (params, grads)]
    assert_close(found, fo.tree.map(torch.t, tx.update(grads, tx.init(params), params)[0]))


def test_axes_that_are_given_hold():
    tx = fo.contrib.muon(0.1, muon_weight_dimension_numbers=fo.contrib.MuonDimensionNumbers(1, 0))
    params = draws({"w": (8, 32)})
    own = from_jax(params)
    assert_close(first_updates(to_optax(tx), params, params), tx.update(own, tx.init(own), own)[0])


def test_a_run_of_optaxs_galore_goes_on_under_to_optax():
    def build(lib):
        return lib.contrib.galore(0.1, 2, 5)

    params, grads, theirs, ours = draws(KERNELS), draws(KERNELS), build(optax), build(fo)
    _, state = theirs.update(draws(KERNELS), theirs.init(params), params)
    # GaLore's own state is the same for a kernel and for its transpose.
    in_torch = state_from_optax(state, ours.init(fo.tree.map(torch.t, from_jax(params))))
    crossed = state_to_optax(in_torch, to_optax(ours).init(params))
    found, _ = jax.jit(to_optax(ours).update)(grads, crossed, params)
    assert_close(found, theirs.update(grads, state, params)[0])
    assert jax.tree.structure(state_to_optax(in_torch, state)) == jax.tree.structure(state)


def test_the_vectors_of_flatten_cross_only_to_their_own_parameters():
    tx = fo.flatten(fo.sgd(1.0, 0.9))
    state = tx.init({"enc": torch.ones(2), "head": torch.ones(2)})
    state_to_optax(state, to_optax(tx).init(draws({"enc": 2, "head": 2})))
    with pytest.raises(ValueError, match="other names or sizes"):
        state_to_optax(state, to_optax(tx).init(draws({"trunk": 2, "head": 2})))
