"""Every entry at the edges of float32: finite, and as in float64 while its state can be held."""

import functools

import pytest
import torch

import funcopt as fo
from tests.registry import Entry, entries, tiered
from tests.support.edges import RUNS, calls, floats, is_finite

LAST = 2**31 - 1
COUNTS = ("count", "count_m2", "schedule_count", "step_count", "gradient_step", "step", "t")


# Runs that are only held to be finite, by the start of an entry's name.
FINITE_ONLY = {
    # It takes no step once ‖g‖² is below the dtype's epsilon, as its docstring says.
    ("polyak_sgd", "scale_by_polyak"): ("converging", "flattening", "1e-20", "1e-30", "1e-40"),
    # float32 cannot tell the losses along the line apart.
    ("scale_by_zoom", "scale_by_backtracking"): ("converging", "flattening"),
    ("lbfgs",): ("flattening",),
    # The result is what is left of a gradient of 1e30 less itself.
    ("scale_by_lbfgs", "lbfgs"): ("spike",),
    # The squares in its factors underflow, and it keeps the roots that it had.
    ("contrib.shampoo",): ("1e-30", "1e-40"),
    # One gradient drowns the rest, so rounding picks the basis of its null space.
    ("contrib.soap",): ("converging", "flattening"),
}


def overflows(state):
    """Whether a float64 state has a value that float32 lacks. L-BFGS rescales its own."""
    values = torch.cat([torch.zeros(0), *[x.flatten() for x in floats(state)]])
    too_large = (values.isfinite() & values.float().isinf()).any()
    return bool(too_large) and fo.tree.get(state, "weights_memory") is None


def eagerly(tx):
    return lambda params, grads, state, **extra: tx.update(grads, state, params, **extra)


def fused(tx):
    """The updates of a fused step, which tiny ones would not show in the parameters."""
    if tx.properties.comes_last or tx.properties.tracks_params:  # this trace changes no update
        tx = fo.pure(fo.GradientTransformation(tx.init, functools.partial(tx.update)))
    step = fo.fuse(fo.chain(tx, fo.trace(0.0)), backend="cpp")

    def update(params, grads, state, **extra):
        _, (state, last) = step(params, grads, (state, fo.trace(0.0).init(params)), **extra)
        return last.trace, state

    return update


def follow_float64(entry, update, name, sizes, shift=0.0):
    tx = entry.make()
    narrow, wide = [list(calls(entry, sizes, d, shift)) for d in (torch.float32, torch.float64)]
    state, twin = tx.init(narrow[0][0]), tx.init(wide[0][0])
    exact = not any(entry.name.startswith(k) and name in runs for k, runs in FINITE_ONLY.items())
    for step, ((params, grads, extra), (p, g, e)) in enumerate(zip(narrow, wide), 1):
        found, state = update(params, grads, state, **extra)
        wanted, twin = tx.update(g, twin, p, **e)
        when = f"Step {step} of the run {name!r}"
        assert all(x.isfinite().all() for x in wanted.values()), f"{when}, in float64"
        if not is_finite(wanted):  # no float32 is right
            return
        assert is_finite(found), when
        if exact := exact and not overflows(twin):
            largest = max(x.abs().max() for x in wanted.values())
            error = max((found[k] - wanted[k]).abs().max() for k in wanted)
            assert error <= 1e-3 * largest + torch.finfo(torch.float32).tiny, when


def check_runs(entry, update):
    for name, sizes in RUNS.items():
        follow_float64(entry, update, name, sizes)
    if "value" in next(calls(entry, [(1, 1)], torch.float32))[2]:
        follow_float64(entry, update, "negative losses", [(1, 1)] * 4, shift=-200.0)
        follow_float64(entry, update, "zero losses", [(0, 0)] * 4)


def check_last_counts(entry, update):
    """Counts stop at the limit, and the step that reaches it is as good as any other."""
    tx, steps = entry.make(), list(calls(entry, [(1, 1)] * 3, torch.float32))
    state = tx.init(steps[0][0])

    def is_count(path, value):
        return value.dtype == torch.int32 and "avg_value" not in parent(state, path)._fields

    names = [name for name in COUNTS if fo.tree.get_all_with_path(state, name, is_count)]
    state = fo.tree.set(state, is_count, **dict.fromkeys(names, LAST - 1))
    for params, grads, extra in steps:
        found, state = update(params, grads, state, **extra)
        assert is_finite(found)
        counts = [x for n in names for _, x in fo.tree.get_all_with_path(state, n, is_count)]
        assert all(0 <= count < 8 or count >= LAST - 1 for count in counts)  # a window's restarts


def parent(state, path):
    for key in path[:-1]:
        state = getattr(state, key) if hasattr(state, "_fields") else state[key]
    return state


@pytest.mark.parametrize("entry", tiered(entries()))
def test_eagerly(entry):
    check_runs(entry, eagerly(entry.make()))
    check_last_counts(entry, eagerly(entry.make()))


@pytest.mark.slow
@pytest.mark.parametrize("entry", tiered(entries("fuse"), "chain", "lamb", "adafactor:factored"))
def test_fused(entry):
    update = fused(entry.make())
    check_runs(entry, update)
    check_last_counts(entry, update)


@pytest.mark.parametrize("entry", tiered(entries("fuse"), "adam"))
def test_momentum_decays_through_the_subnormals(entry):
    update = fused(entry.make())
    first, still = calls(entry, [(100, 1e-30), (100, 0)], torch.float32)
    state = entry.make().init(first[0])
    for params, grads, extra in [first] * 2 + [still] * 400:
        found, state = update(params, grads, state, **extra)
        assert is_finite(found)


UNPADDED = {
    "adam": {"eps": 0.0},
    "amsgrad": {"eps": 0.0},
    "adamax": {"eps": 0.0},
    "adabelief": {"eps": 0.0, "eps_root": 0.0},
    "yogi": {"eps": 0.0},
    "radam": {"eps": 0.0},
    "adagrad": {"eps": 0.0, "initial_accumulator_value": 0.0},
    "rmsprop": {"eps": 0.0, "decay": 0.0},
    "adan": {"eps": 0.0},
    "lamb": {"eps": 0.0},
    "novograd": {"eps": 0.0},
    "adafactor": {"eps": 0.0, "min_dim_size_to_factor": 2},
    "contrib.adopt": {"eps": 0.0},
    "contrib.ademamix": {"eps": 0.0},
    "contrib.prodigy": {"eps": 0.0},
    "contrib.muon": {"eps": 0.0},
    "scale_by_sm3": {"eps": 0.0},
    "scale_by_distance_over_gradients": {"eps": 0.0},
    "normalize_by_update_norm": {"eps": 0.0},
}


@pytest.mark.parametrize("name", UNPADDED)
def test_with_no_epsilon_it_stays_finite(name):
    make = functools.reduce(getattr, name.split("."), fo)
    tx = make(**UNPADDED[name]) if name.startswith("scale_by") else make(0.1, **UNPADDED[name])
    for run, sizes in RUNS.items():
        steps = list(calls(Entry(name, None), sizes, torch.float32))
        state = tx.init(steps[0][0])
        for params, grads, _ in steps:
            found, state = tx.update(grads, state, params)
            assert is_finite(found), run
