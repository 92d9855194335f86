"""The smaller optimizers of contrib: their defaults, their departures, and what optax cannot do."""

import functools

import jax.numpy as jnp
import optax
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import funcopt as fo
from funcopt import contrib
from tests.registry import Entry
from tests.registry.shaped import with_value
from tests.support import ranks
from tests.support.edges import RUNS, calls, is_finite
from tests.support.oracle import follow_optax
from tests.support.pure import eager_step

RATES = {"acprop": [0.01], "madgrad": [0.01], "simplified_ademamix": [0.01]}
REDUCING = ["dadapt_adamw", "dog", "dowg", "momo", "momo_adam", "normalize"]
NAMES = [*RATES, "cocob", *REDUCING]


def make(name, lib=fo, **options):
    return getattr(lib.contrib, name)(*RATES.get(name, ()), **options)


def extras(name, value):
    return {"value": value} if name.startswith("momo") else {}


def normal(size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def both_updates(build, *grads):
    """The last update in optax and in funcopt, for one parameter that stays at 1."""
    found = []
    for lib, array in ((optax, jnp.array), (fo, torch.tensor)):
        tx, params = build(lib), array([1 + 0 * grads[0]])
        state = tx.init(params)
        for grad in grads:
            update, state = tx.update(array([grad]), state, params)
        found.append(update.item())
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dadapt_adamw", "dog", "dowg"])
def test_defaults_that_the_registry_lacks_follow_optax(name):
    follow_optax(Entry(name, functools.partial(make, name)), torch.float64)


@pytest.mark.parametrize("name", NAMES)
def test_the_state_has_optaxs_classes_and_fields(name):
    def own(state):
        parts = [state] if hasattr(state, "_fields") else state
        named = {(type(x).__name__, x._fields) for x in parts if x._fields}
        return {x for x in named if x[0] != "ScaleByScheduleState"}

    assert own(make(name).init(torch.ones(1))) == own(make(name, optax).init(jnp.ones(1)))


def adapting(name, lib=fo):
    return make(name, lib, learning_rate=5.0, lower_bound=-50.0, adapt_lower_bound=True)


@pytest.mark.slow
def test_momos_bound_follows_optax_down_a_falling_loss():
    def falling(call):
        return {"value": with_value(call)["value"] * 0.2**call.step}

    build = functools.partial(adapting, "momo_adam")
    follow_optax(Entry("momo_adam", build, extras=falling, steps=5), torch.float64)


@pytest.mark.parametrize("name", ["momo", "momo_adam"])
def test_a_bound_above_the_loss_drops_to_half_of_it(name):
    tx, params = adapting(name), torch.ones(1)
    state = fo.tree.set(tx.init(params), lb=100.0)
    update, state = tx.update(params, state, params, value=4.0)
    assert_close((update, state.lb), (torch.tensor([-2.0]), torch.tensor(3.0)))


# Departures


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dadapt_adamw", "normalize"])
def test_zero_gradients_take_no_step_where_optax_gives_nan(name):
    theirs, ours = both_updates(functools.partial(make, name), 0.0, 0.0)
    assert theirs != theirs and ours == 0


def test_acprop_takes_an_empty_second_moment_for_one():
    theirs, ours = both_updates(lambda lib: lib.contrib.scale_by_acprop(eps_root=0.0), 0.0, 2.0)
    assert theirs == pytest.approx(2e16) and ours == 2


def test_acprop_starts_a_late_leaf_as_it_would_the_first():
    tx, grad = contrib.scale_by_acprop(), torch.tensor([3.0])
    _, state = tx.update([grad, None], tx.init([torch.ones(1), torch.ones(1)]))
    assert_close(tx.update([grad, grad], state)[0], [torch.ones(1), grad])


@pytest.mark.parametrize("name", [name for name in NAMES if name != "normalize"])
def test_turning_the_complex_plane_turns_the_steps(name):
    """Squares are of magnitudes and inner products are real, so the phase changes nothing else."""
    ends = []
    for phase in (1.0, 0.6 + 0.8j):
        tx, params = make(name), normal(4) * phase
        state = tx.init(params)
        for step in range(4):
            grads = params + normal(4, 1 + step) * phase
            params, state = fo.step(tx, params, grads, state, **extras(name, 3.0))
        ends.append((params / phase - normal(4)).to(torch.complex128))
    assert_close(*ends, rtol=1e-7, atol=1e-14)


@pytest.mark.parametrize("name", [*RATES, "cocob", "dadapt_adamw", "dog", "dowg", "momo_adam"])
def test_with_no_epsilon_it_stays_finite(name):
    others = {"acprop": {"eps_root": 0.0}, "dowg": {"init_estim_sq_dist": 1e-4}}
    tx = make(name, eps=0.0, **others.get(name, {}))
    for run in ("zero", "flattening", "converging", "1e-30", "1e+30"):
        steps = list(calls(Entry(name, None), RUNS[run], torch.float32))
        state = tx.init(steps[0][0])
        for params, grads, _ in steps:
            found, state = tx.update(grads, state, params, **extras(name, 1.0))
            assert is_finite(found), run


# Leaves with no gradient


@pytest.mark.parametrize("name", NAMES)
def test_a_leaf_that_cannot_be_trained_or_is_masked_changes_nothing(name):
    tx, alone = make(name), {"w": normal(4)}
    beside = {**alone, "steps": torch.tensor([7]), "out": normal(3, 9)}
    wrapped = fo.masked(tx, ~fo.match("out"))
    state, other = tx.init(alone), wrapped.init(beside)
    for _ in range(3):
        grads = {"w": alone["w"] + 1, "steps": None, "out": torch.ones(3).double()}
        alone, state = fo.step(tx, alone, {"w": grads["w"]}, state, **extras(name, 2.0))
        beside, other = fo.step(wrapped, beside, grads, other, **extras(name, 2.0))
    assert_close(beside["w"], alone["w"], rtol=1e-12, atol=0)


@pytest.mark.parametrize("name", ["momo", "momo_adam"])
def test_momos_steps_ignore_the_origin_while_a_leaf_rests(name):
    ends = []
    for origin in (0.0, 50.0):
        tx, params = make(name, learning_rate=100.0), [normal(3, k) + origin for k in (0, 1)]
        state = tx.init(params)
        for step in range(5):
            grads = [params[0] - origin, None if step in (1, 2) else params[1] - origin]
            params, state = fo.step(tx, params, grads, state, value=2.0)
        ends.append([p - origin for p in params])
    assert_close(*ends, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("tx", "field", "wanted"),
    [(contrib.dog(), "max_dist", 5), (contrib.dowg(), "estim_sq_dist", 25)],
)
def test_the_distance_counts_a_leaf_that_rests(tx, field, wanted):
    state, moved = (
        tx.init([torch.zeros(1), torch.zeros(1)]),
        [torch.tensor([3.0]), torch.tensor([4.0])],
    )
    _, state = tx.update([torch.ones(1), None], state, moved)
    assert fo.tree.get(state, field) == wanted


def test_dadapts_estimate_does_not_jump_when_a_large_leaf_rests():
    tx, params = contrib.dadapt_adamw(), [torch.ones(1000), torch.ones(1)]
    state = tx.init(params)
    for _ in range(6):
        _, state = tx.update(params, state, params)
    _, after = tx.update([None, params[1]], state, params)
    assert state.estim_lr > 1e-6 and after.estim_lr < 1.01 * state.estim_lr


# Half precision


def distance_left(tx, steps):
    """From 1 to 2, in bfloat16."""
    params = torch.ones(4096, dtype=torch.bfloat16)
    state = tx.init(params)
    for _ in range(steps):
        params, state = fo.step(tx, params, params - 2, state)
    return (params.float() - 2).abs().mean()


@pytest.mark.parametrize(
    "tx",
    [
        contrib.dog(),
        contrib.dowg(),
        contrib.dog(init_step=("heuristic", 0.008)),
        contrib.dog(init_step=("learning_rate", 0.008)),
        contrib.dog(init_step=("distance", 0.008 * 64)),
        contrib.dowg(init_estim_sq_dist=(0.008 * 64) ** 2),
        contrib.dadapt_adamw(),
        contrib.cocob(alpha=300.0),
        contrib.madgrad(0.01),
    ],
    ids=repr,
)
def test_it_starts_in_bfloat16(tx):
    assert distance_left(tx, 60) < 0.9


@pytest.mark.parametrize("name", ["dog", "dowg"])
def test_with_the_rounding_carried_it_trains(name):
    tx, params = fo.chain(make(name), fo.compensate_rounding()), (0.03 * normal(64)).bfloat16()
    state = tx.init(params)
    for _ in range(300):
        params, state = fo.step(tx, params, params - 0.5, state)
    assert (params - 0.5).abs().mean() < 0.05


# With the rest of the library


@pytest.mark.slow
@ranks.on(2)
def test_sharded_over_joins_the_parts_that_ranks_hold():
    rank = dist.get_rank()
    for name in REDUCING:
        whole, options = normal(6), {"learning_rate": 9.0} if "momo" in name else {}
        part = whole.chunk(2)[rank]
        plain = make(name, **options, **({"group": None} if "momo" in name else {}))
        tx = make(name, sharded_over=dist.group.WORLD, **options)
        state, own = plain.init(whole), tx.init(part)
        for step in range(5):
            grads, extra = whole + normal(6, 1 + step) / 4, extras(name, 1.0)
            wanted, state = plain.update(grads, state, whole, **extra)
            found, own = tx.update(grads.chunk(2)[rank], own, part, **extra)
            assert_close(found, wanted.chunk(2)[rank], rtol=1e-8, atol=0, msg=name)
            whole, part = whole + wanted, part + found


@pytest.mark.parametrize("name", ["dadapt_adamw", "madgrad", "momo", "momo_adam"])
def test_a_scheduler_drives_a_rate_that_is_inside_the_stage(name):
    build, weight = getattr(contrib, name), torch.nn.Parameter(normal(3))
    optimizer = fo.Optimizer({"w": weight}, build(0.5, weight_decay=0.1), fused=False)
    torch.optim.lr_scheduler.ConstantLR(optimizer, factor=0.5)
    weight.grad, tx = normal(3, 1), build(0.25, weight_decay=0.1)
    optimizer.step(**extras(name, 9.0))
    wanted, _ = eager_step(tx, normal(3), normal(3, 1), tx.init(normal(3)), **extras(name, 9.0))
    assert_close(weight.detach(), wanted, rtol=1e-12, atol=0)


@pytest.mark.parametrize("name", ["cocob", "dog", "dowg", "madgrad", "momo"])
def test_compact_leaves_sums_and_weights_alone(name):
    tx, params = make(name), torch.ones(64, 64)
    assert fo.tree.nbytes(fo.compact(tx).init(params)) == fo.tree.nbytes(tx.init(params))


def test_a_function_as_dadapts_mask_still_fuses():
    tx = contrib.dadapt_adamw(estim_lr0=0.1, weight_decay=0.5, weight_decay_mask=fo.match("w"))
    params, step = {"b": torch.ones(2), "w": torch.ones(2)}, fo.fuse(tx, backend="torch")
    moved, _ = step(params, fo.tree.zeros_like(params), tx.init(params))
    assert "fallback" not in step.explain()
    assert (moved["b"] == 1).all() and (moved["w"] < 1).all()


ONE = {"w": torch.ones(2)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: contrib.acprop(0.1, b2=1), "`b2`"),
        (lambda: contrib.cocob(alpha=-1), "`alpha`"),
        (lambda: contrib.dadapt_adamw(betas=0.9), "`betas`.*two numbers"),
        (lambda: contrib.dadapt_adamw(estim_lr0=0), "`estim_lr0`"),
        (lambda: contrib.dadapt_adamw(weight_decay_mask={"v": True}).init(ONE), "mask"),
        (lambda: contrib.dog(init_step=1e-6), "`init_step`.*a kind and a number"),
        (lambda: contrib.dog(init_step=("rate", 1e-6)), "'learning_rate'"),
        (lambda: contrib.dog(init_step=("distance", 0)), "above 0"),
        (lambda: contrib.dowg(eps=0), "Pass `init_estim_sq_dist`"),
        (lambda: contrib.madgrad(0.1, momentum=1), "`momentum`"),
        (lambda: contrib.momo_adam(adapt_lower_bound=1), "`adapt_lower_bound`"),
        (lambda: contrib.momo().update(ONE, contrib.momo().init(ONE), ONE), "value=..."),
        (lambda: contrib.simplified_ademamix(0.1, alpha=-1), "`alpha`"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("name", [name for name in NAMES if name != "normalize"])
def test_the_state_of_other_parameters_is_refused(name):
    state = make(name).init({"w": torch.ones(3)})
    with pytest.raises(ValueError, match=r"\['w'\].*Use the state"):
        make(name).update(ONE, state, ONE, **extras(name, 1.0))
