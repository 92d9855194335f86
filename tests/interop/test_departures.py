"""The departures in docs/from-optax.md: what optax gives, and what funcopt gives.

Those that need a longer run, or chance, are with their stages in tests/stages and tests/stages.
"""

import math

import jax
import jax.numpy as jnp
import optax
import pytest
import torch

import funcopt as fo
from funcopt.interop import to_jax

pytestmark = pytest.mark.slow

NAN = math.nan
RAISES = "raises"


def array(lib, values, dtype="float32"):
    x = torch.tensor(values, dtype=getattr(torch, dtype))
    return x if lib is fo else to_jax(x)


def last_update(lib, tx, *grads, dtype="float32"):
    params = array(lib, grads[0], dtype) * 0 + 1
    state = tx.init(params)
    for grad in grads:
        update, state = tx.update(array(lib, grad, dtype), state, params)
    return update


def dtype_name(x):
    return str(x.dtype).removeprefix("torch.")


def slope_at_zero(lib, tx):
    grad, zero = torch.func.grad if lib is fo else jax.grad, array(lib, [0.0])
    return grad(lambda g: tx.update(g, tx.init(zero))[0].sum())(zero)


def with_none(lib):
    tx, params = lib.adamw(0.1), [array(lib, 1.0)]
    return lib.apply_updates(params, tx.update([None], tx.init(params), params)[0])[0]


def unknown_extra(lib):
    x = array(lib, 1.0)
    return lib.sgd(1.0).update(x, lib.sgd(1.0).init(x), typo=1)[0]


def state_fields(lib):
    tx = lib.chain(lib.clip_by_global_norm(1.0), lib.scale_by_schedule(lambda _: 1.0))
    return " ".join(field for state in tx.init(array(lib, 1.0)) for field in state._fields)


def clipped_axis(lib):
    return last_update(lib, lib.adaptive_grad_clip(2**-0.5), [[3.0, 4.0], [0.0, 0.0]])[0]


def muon_scale(lib):
    """The rate is raised for a matrix with more outputs than inputs."""
    tall, wide = [[1.0]] * 4, [[1.0] * 4]
    tall, wide = (last_update(lib, lib.contrib.muon(1.0), g) for g in (tall, wide))
    return tall[0, 0] / wide[0, 0]


def slow_mean_dtype(lib):
    half = torch.bfloat16 if lib is fo else jnp.bfloat16
    return dtype_name(lib.contrib.scale_by_ademamix(mu_dtype=half).init(array(lib, 1.0)).m2)


def path_type(lib):
    state = lib.adam(0.1).init(array(lib, 1.0))
    return type(lib.tree.get_all_with_path(state, "count")[0][0][0]).__name__


def eval_params(lib):
    x, tx = array(lib, 1.0), lib.chain(lib.contrib.schedule_free_sgd())
    return lib.contrib.schedule_free_eval_params(tx.init(x), x)


def moment_of_none(lib):
    return lib.tree.update_moment([None], [array(lib, 2.0)], 0.5, 1)[0]


def integer_average(lib):
    return lib.incremental_update(array(lib, 3, "int32"), array(lib, 0, "int32"), 0.5)


def long_table(lib):
    tx = lib.contrib.muon(1.0, ns_coeffs=((9.0, 0.0, 0.0), (2.0, 0.0, 0.0)), ns_steps=1)
    return last_update(lib, tx, [[1.0]])[0, 0]


def without_params(lib):
    x, tx = array(lib, 2.0), lib.scale_by_factored_rms()
    return tx.update(x, tx.init(x))[0]


def first_state(lib, tx):
    return tx.init(array(lib, [1.0]))


def synced_is_shared(lib):
    params = lib.LookaheadParams.init_synced(array(lib, 1.0))
    return params.fast is params.slow


def evaluation_point(lib):
    tx, x = lib.contrib.schedule_free_sgd(lib.linear_schedule(1, 3, 2)), array(lib, 0.0)
    state = tx.init(x)
    for _ in range(2):
        update, state = tx.update(array(lib, 1.0), state, x)
        x = lib.apply_updates(x, update)
    return lib.contrib.schedule_free_eval_params(state, x)


def stalled_scale(lib):
    tx, x = lib.contrib.reduce_on_plateau(0.5, 1), array(lib, 1.0)
    state = tx.init(x)
    for _ in range(2):
        update, state = tx.update(x, state, value=-x)
    return update


def step_below_zero(lib):
    """The whole step lowers the loss from -99 to -100."""

    def loss(x):
        return x**2 - 100

    tx, x = lib.scale_by_backtracking_linesearch(1, decrease_factor=0.5, rtol=0.1), array(lib, 1.0)
    return tx.update(-x, tx.init(x), x, value=loss(x), grad=2 * x, value_fn=loss)[0]


def newtons_step(lib):
    tx, first, second = lib.scale_by_lbfgs(), array(lib, [2.0**-65]), array(lib, [2.0**-66])
    state = tx.update(4 * first, tx.init(first), first)[1]
    return tx.update(4 * second, state, second)[0][0] * 2.0**66


DEPARTURES = {
    "half precision": (
        lambda lib: dtype_name(last_update(lib, lib.trace(0.5), [1.0], dtype="bfloat16")),
        "bfloat16",
        "float32",
    ),
    "None": (with_none, RAISES, 1),
    "range": (lambda lib: last_update(lib, lib.clip_by_global_norm(-1.0), 3.0), -1, RAISES),
    "extra": (unknown_extra, -1, RAISES),
    "zeros": (lambda lib: last_update(lib, lib.clip_by_global_norm(0.0), 0.0), NAN, 0),
    "Adam's slope": (lambda lib: slope_at_zero(lib, lib.scale_by_adam(eps=1.0)), [NAN], [1]),
    "clip's slope": (lambda lib: slope_at_zero(lib, lib.clip_by_block_rms(1.0)), [NAN], [1]),
    "records": (state_fields, "count", "grad_norm schedule_count learning_rate"),
    "guard": (lambda lib: last_update(lib, lib.apply_if_finite(lib.sgd(1.0)), 1.0), RAISES, -1),
    "adaptive_grad_clip": (clipped_axis, [1, 1], [0.6, 0.8]),
    "muon": (muon_scale, 0.5, 2),
    "muon's axes": (lambda lib: lib.contrib.MuonDimensionNumbers().output_axis, 1, 0),
    "muon's table": (long_table, RAISES, -2),
    "prodigy": (lambda lib: last_update(lib, lib.contrib.prodigy(), 0.0, 0.0), NAN, 0),
    "adafactor": (
        lambda lib: last_update(lib, lib.scale_by_factored_rms(step_offset=3), 2.0),
        NAN,
        1,
    ),
    "factored_rms": (without_params, RAISES, 1),
    "sm3's leaf": (lambda lib: last_update(lib, lib.sm3(1.0, 0.0), 2.0), RAISES, -1),
    "sm3's rate": (lambda lib: last_update(lib, lib.sm3(lambda _: 1.0, 0.0), [2.0]), RAISES, [-1]),
    "fromage": (lambda lib: len(first_state(lib, lib.fromage(0.1))[2]), 0, 1),
    "backtracking": (
        lambda lib: repr(first_state(lib, lib.scale_by_backtracking_linesearch(1)).grad),
        "None",
        "MaskedNode()",
    ),
    "monitor": (lambda lib: len(first_state(lib, lib.monitor({"a": abs})).measurements), 0, 1),
    "lookahead": (synced_is_shared, True, False),
    "rprop": (lambda lib: last_update(lib, lib.rprop(0.5), 1.0), 0, -0.5),
    "adadelta": (lambda lib: last_update(lib, lib.adadelta(rho=0.0, eps=1.0), 0.75), 0.6, -0.6),
    "complex adadelta": (
        lambda lib: last_update(lib, lib.scale_by_adadelta(0.0, 1.0), 0.6j, dtype="complex64").imag,
        0.6 / (1 - 0.36) ** 0.5,
        0.6 / (1 + 0.36) ** 0.5,
    ),
    # m = 1, v = 1 / 1.25 and n = (1 + w)² on the second step, so the update is (1 + w·v) / (1 + w).
    "adan": (
        lambda lib: last_update(lib, lib.scale_by_adan(0.0, 0.25, 0.0), 0.0, 1.0),
        (1 + 0.75 * 0.8) / 1.75,
        (1 + 0.25 * 0.8) / 1.25,
    ),
    "ademamix": (slow_mean_dtype, "bfloat16", "float32"),
    "warm-up": (lambda lib: lib.warmup_constant_schedule(0.0, 1.0, 0)(5), 0, 1),
    "no decay": (lambda lib: lib.warmup_cosine_decay_schedule(0.0, 1.0, 2, 2)(2), RAISES, 0),
    "schedule_free": (evaluation_point, -31 / 13, -2.6),
    "plateau": (stalled_scale, 1, 0.5),
    "backtracking's rtol": (step_below_zero, -0.5, -1),
    "lbfgs": (newtons_step, 4, 1),
    "huge square": (lambda lib: last_update(lib, lib.scale_by_belief(0.5), 1e20), 0, 2),
    "overflowed yogi": (lambda lib: last_update(lib, lib.scale_by_yogi(), 1e30, 1e30), NAN, 0),
    "huge muon": (
        lambda lib: last_update(lib, lib.contrib.muon(1.0), [[1e30, 2e30]])[0, 0] < 0,
        False,
        True,
    ),
    "update_moment": (moment_of_none, None, 2),
    "add": (lambda lib: lib.tree.add([array(lib, 2.0)], [None])[0], RAISES, 2),
    "incremental_update": (integer_average, 1.5, 3),
    "paths": (path_type, "SequenceKey", "int"),
    "schedule_free_eval_params": (eval_params, RAISES, 1),
}


@pytest.mark.parametrize("name", DEPARTURES)
@pytest.mark.parametrize("lib", [optax, fo], ids=["optax", "funcopt"])
def test_departure(name, lib):
    measure, theirs, ours = DEPARTURES[name]
    expected = ours if lib is fo else theirs
    if expected is RAISES:
        accidents = (IndexError, AttributeError) if lib is optax else ()
        with pytest.raises((TypeError, ValueError, *accidents)):
            measure(lib)
        return
    found = measure(lib)
    found = found.tolist() if hasattr(found, "tolist") else found
    exact = expected is None or isinstance(expected, (str, bool))
    assert found == (expected if exact else pytest.approx(expected, rel=1e-4, nan_ok=True))


@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.exponential_decay(1.0, 10, decay_rate=0),
        lambda lib: lib.adadelta(1.0, eps=0),
        lambda lib: lib.adam(None),
        lambda lib: lib.radam(0.1, threshold=3),
        lambda lib: lib.sgd(0.1, nesterov=True),
        lambda lib: lib.rmsprop(0.1, nesterov=True),
        lambda lib: lib.contrib.reduce_on_plateau(patience=0),
        lambda lib: lib.contrib.schedule_free(lib.sgd(0.1), 0.1, b1=0),
        lambda lib: lib.contrib.schedule_free(lib.MultiSteps(lib.sgd(0.1), 2), 0.1),
        lambda lib: lib.rprop(lib.constant_schedule(0.1)),
    ],
)
def test_what_only_optax_accepts(make):
    assert make(optax) is not None
    with pytest.raises((TypeError, ValueError)):
        make(fo)
