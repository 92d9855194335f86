"""What the registry's run beside optax cannot show: departures, edges, noise and bad arguments."""

import functools
import inspect
import math
import operator

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from tests.registry.rules import ENTRIES
from tests.support.pure import eager_step

contrib = fo.contrib


def updates_of(tx, grads, params=None):
    params = torch.zeros_like(grads[0]) if params is None else params
    state, found = tx.init(params), []
    for grad in grads:
        update, state = tx.update(grad, state, params)
        found.append(update)
    return torch.stack(found)


IN_TORCH = [
    (fo.rprop(0.1, 0.3, 1.5, 0.01, 0.2), "Rprop", {"etas": (0.3, 1.5), "step_sizes": (0.01, 0.2)}),
    (fo.adadelta(), "Adadelta", {"lr": 1.0}),
    (fo.adamax(0.1), "Adamax", {}),
    (fo.adagrad(0.1, 0.0, 0.0), "Adagrad", {"eps": 0.0}),
    (fo.radam(0.1, eps=0.0), "RAdam", {"eps": 0.0}),
    (
        fo.rmsprop(0.1, 0.99, eps_in_sqrt=False, centered=True, momentum=0.5),
        "RMSprop",
        {"centered": True, "momentum": 0.5},
    ),
    (contrib.split_real_and_imaginary(fo.adamw(0.1, weight_decay=1e-2)), "AdamW", {}),
]


@pytest.mark.parametrize(("tx", "name", "options"), IN_TORCH, ids=[row[1] for row in IN_TORCH])
def test_follows_torch_optim(tx, name, options):
    ours = torch.randn(20, dtype=torch.complex128 if name == "AdamW" else torch.float64)
    theirs, state = torch.nn.Parameter(ours.clone()), tx.init(ours)
    optimizer = getattr(torch.optim, name)([theirs], **{"lr": 0.1, **options})
    for _ in range(15):
        theirs.grad = torch.randn_like(ours)
        optimizer.step()
        ours, state = fo.step(tx, ours, theirs.grad, state)
        assert_close(ours, theirs.detach(), rtol=1e-9, atol=1e-9)


def test_adan_is_the_paper_s():
    beta1, beta2, beta3 = 0.02, 0.08, 0.01
    grads, wanted, m, v, n = torch.randn(6, 4, dtype=torch.float64), [], 0, 0, 0
    for t, (g, before) in enumerate(zip(grads, [grads[0], *grads]), 1):
        m = (1 - beta1) * m + beta1 * g
        v = (1 - beta2) * v + beta2 * (g - before)
        n = (1 - beta3) * n + beta3 * (g + (1 - beta2) * (g - before)) ** 2
        mh, vh, nh = [x / (1 - (1 - b) ** t) for x, b in ((m, beta1), (v, beta2), (n, beta3))]
        wanted.append((mh + (1 - beta2) * vh) / (nh.sqrt() + 1e-8))
    assert_close(updates_of(fo.scale_by_adan(), grads), torch.stack(wanted))


COMPLEX = "scale_by_rss scale_by_rms scale_by_stddev scale_by_belief scale_by_sign scale_by_lion"


@pytest.mark.parametrize("name", COMPLEX.split())
def test_complex_leaves_follow_optax(name):
    grads, oracle = torch.randn(3, 5, dtype=torch.complex64), getattr(optax, name)()
    state = oracle.init(jnp.zeros(5, jnp.complex64))
    for grad, update in zip(grads, updates_of(getattr(fo, name)(), grads)):
        wanted, state = oracle.update(jnp.asarray(grad.numpy()), state)
        np.testing.assert_allclose(update, wanted, rtol=1e-4)


@pytest.mark.parametrize(
    "tx",
    [fo.adadelta(), fo.adamax(1), fo.amsgrad(1), fo.yogi(1), fo.radam(1), fo.adan(1)],
    ids=repr,
)
def test_turning_complex_gradients_turns_the_updates(tx):
    grads, turn = torch.randn(8, 5, dtype=torch.float64), 0.6 + 0.8j
    assert_close(updates_of(tx, grads * turn), updates_of(tx, grads) * turn)


@pytest.mark.parametrize("tx", [fo.rprop(0.1), fo.keep_params_nonnegative()], ids=repr)
def test_rules_that_need_an_order_refuse_complex_leaves(tx):
    params = {"z": torch.tensor([1 + 1j])}
    with pytest.raises(TypeError, match=r"params\['z'\] is complex.*split_real_and_imaginary"):
        tx.init(params)
    split = contrib.split_real_and_imaginary(tx)
    assert split.update({"z": None}, split.init(params), params)[0] == {"z": None}


def test_split_parts_are_fused_to_the_same_values():
    tx = contrib.split_real_and_imaginary(fo.sign_sgd(0.1))
    params, grads = [{"z": torch.randn(9, dtype=torch.complex64)} for _ in range(2)]
    state = tx.init(params)
    assert_close(fo.fuse(tx)(params, grads, state), eager_step(tx, params, grads, state))


PLAIN = [entry for entry in ENTRIES if not entry.extras]


@pytest.mark.parametrize("entry", [e for e in PLAIN if e.name != "zero_nans"], ids=str)
def test_zeros_stay_finite_and_nan_is_not_hidden(entry):
    tx, params = entry.make(), entry.params()
    state = tx.init(params)
    for value in (0.0, 0.0, 1.0, 1.0, math.nan):
        updates, state = tx.update(fo.tree.full_like(params, value), state, params)
        assert fo.tree.norm(updates).isfinite() == (value == value)


@pytest.mark.parametrize(
    "name",
    ["amsgrad", "radam", "rmsprop", "adadelta", "adagrad", "contrib.ademamix", "contrib.adopt"],
)
def test_a_square_that_overflows_gives_no_nan(name):
    grads = torch.tensor([1.0, 1e25, *[1.0] * 6]).reshape(-1, 1)
    assert updates_of(operator.attrgetter(name)(fo)(0.1), grads).isfinite().all()


def test_a_variance_that_rounds_below_zero_gives_no_nan():
    grads = (100 * torch.randn(1000)).expand(3, -1)
    assert updates_of(fo.scale_by_stddev(bias_correction=True), grads).isfinite().all()


def test_zero_nans_notes_each_leaf():
    tx, nan = fo.zero_nans(), torch.tensor([math.nan, math.inf])
    state = tx.init({"a": nan.clone(), "b": nan.clone()})
    updates, state = tx.update({"a": nan, "b": nan}, state)
    assert updates["a"].tolist() == [0, math.inf]
    assert tx.update({"a": torch.ones(2), "b": None}, state)[1].found_nan == {"a": False, "b": True}


def test_noise_is_normal_independent_and_annealed():
    steps = torch.arange(1.0, 5.0)[:, None]
    noise = updates_of(fo.noisy_sgd(0.5, eta=9.0, gamma=1.5, key=3), torch.ones(4, 40_000)) + 0.5
    standard = noise / (0.5 * (9 / steps**1.5).sqrt())
    assert_close(standard.cov(), torch.eye(4), rtol=0, atol=0.03)
    quantiles = torch.tensor([0.01, 0.2, 0.5, 0.8, 0.99])
    assert_close(standard.quantile(quantiles), torch.special.ndtri(quantiles), rtol=0, atol=0.04)
    draws = [
        updates_of(fo.add_noise(1.0, 0.0, **key), torch.zeros(1, 9))
        for key in ({"key": 1}, {"seed": 1}, {"key": 2})
    ]
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])


@pytest.mark.parametrize(
    ("state_dtype", "fused"), [(None, False), (torch.bfloat16, False), (torch.bfloat16, True)]
)
def test_schedule_free_evaluates_the_mean_of_its_iterates(state_dtype, fused):
    free = contrib.schedule_free_sgd(0.1, state_dtype=state_dtype)
    tx = fo.chain(fo.clip(1.0), fo.selective_transform(free, freeze_mask=fo.match("held")))
    params = {"w": torch.randn(9).bfloat16().float(), "held": torch.ones(1), "n": torch.tensor(1)}
    state, iterates = tx.init(params), []
    step = fo.fuse(tx) if fused else functools.partial(eager_step, tx)
    for _ in range(10):
        grads = {"w": torch.randn(9), "held": torch.ones(1), "n": None}
        params, state = step(params, grads, state)
        iterates.append(fo.tree.get(state, "z")["w"].float())
    wanted = {**params, "w": torch.stack(iterates).mean(0)}
    assert_close(contrib.schedule_free_eval_params(state, params), wanted)


def test_schedule_free_is_differentiable_in_its_starting_point():
    tx = contrib.schedule_free_sgd(0.1)

    def moved(w):
        state = tx.init(w)
        return fo.step(tx, w, w, state)[0]

    w = torch.tensor(2.0, requires_grad=True)
    assert_close(torch.func.grad(moved)(w), torch.tensor(0.9))
    assert_close(torch.autograd.grad(moved(w.clone()), w)[0], torch.tensor(0.9))


def test_plateaus_are_judged_on_any_kind_of_value():
    tx, grads = contrib.reduce_on_plateau(0.5, patience=1), torch.ones(1)
    state = tx.init(grads)
    for value in (3, np.float32(2), torch.tensor(2.0, requires_grad=True), math.nan, 1.0):
        state = tx.update(grads, state, value=value)[1]
    assert (state.scale, state.best_value) == (0.25, 1) and not state.best_value.requires_grad


def test_only_the_fast_mean_of_ademamix_is_narrowed():
    state = contrib.scale_by_ademamix(mu_dtype=torch.bfloat16).init(torch.ones(1))
    assert [x.dtype for x in state[2:]] == [torch.bfloat16, torch.float32, torch.float32]


def test_adopt_takes_a_bound_of_the_user_s():
    tx = contrib.scale_by_adopt(b1=0.0, clip_value_fn=lambda count: count / 4)
    assert updates_of(tx, torch.tensor([[1.0], [9.0], [9.0]])).tolist() == [[0], [0.25], [0.5]]


FACTORIES = sorted({entry.name.partition(":")[0] for entry in ENTRIES})
REQUIRED = {"learning_rate": 0.1, "decay": 0.5, "eta": 0.1, "gamma": 0.5}
REQUIRED |= {"inner": fo.adam(0.1), "base_optimizer": fo.sgd(0.1)}


def factory_and_arguments(name):
    make = operator.attrgetter(name)(fo)
    parameters = inspect.signature(make).parameters.values()
    return make, {
        p.name: REQUIRED[p.name] if p.default is p.empty else p.default for p in parameters
    }


@pytest.mark.parametrize("name", FACTORIES)
def test_each_bad_hyperparameter_is_named(name):
    make, arguments = factory_and_arguments(name)
    for key, value in arguments.items():
        vector = torch.ones(2) * (1j if key == "learning_rate" else 1)  # a real rate broadcasts
        for bad in ("0.5", math.nan, vector) if isinstance(value, (int, float)) else ():
            with pytest.raises((TypeError, ValueError), match=f"`{key}`"):
                make(**{**arguments, key: bad})


@pytest.mark.parametrize("name", FACTORIES)
def test_injected_hyperparameters_give_the_same_updates(name):
    make, arguments = factory_and_arguments(name)
    params = [torch.randn(3, dtype=torch.float64), torch.randn(()), torch.randn(2).bfloat16()]
    extra = {"value": 1.0} if "plateau" in name else {}
    runs = []
    for tx in (make(**arguments), fo.inject_hyperparams(make)(**arguments)):
        state = tx.init(params)
        for step in range(7):
            grads = fo.tree.random_like(step, params)
            updates, state = tx.update(grads, state, params, **extra)
        runs.append(updates)
    assert_close(*runs)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("cannot be a schedule", lambda: fo.rprop(fo.constant_schedule(0.1))),
        ("max_step_size", lambda: fo.rprop(0.1, min_step_size=1.0, max_step_size=0.5)),
        ("needs momentum", lambda: fo.rmsprop(0.1, nesterov=True)),
        ("threshold", lambda: fo.radam(0.1, threshold=3.0)),
        ("`eps`", lambda: fo.adadelta(eps=0.0)),
        ("`decay`", lambda: fo.ema(1.0)),
        ("`mode`", lambda: fo.scale_by_lion(mode="soft")),
        ("only `key`", lambda: fo.noisy_sgd(0.1, key=1, seed=1)),
        ("`b1`", lambda: contrib.schedule_free_sgd(b1=0.0)),
        ("outside", lambda: contrib.schedule_free(fo.accumulate(fo.sgd(0.1), 2), 0.1)),
        ("outside", lambda: contrib.schedule_free(fo.MultiSteps(fo.sgd(0.1), 2), 0.1)),
        ("outside", lambda: contrib.schedule_free(fo.chain(fo.sgd(0.1), fo.apply_every(2)), 0.1)),
        ("ScheduleFreeState", lambda: contrib.schedule_free_eval_params([torch.ones(1)], ())),
        ("value=loss", lambda: updates_of(contrib.reduce_on_plateau(), torch.ones(1, 1))),
    ],
)
def test_errors_say_what_to_do(words, call):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
