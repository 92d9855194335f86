"""Saved states of every stage must load, and go on as they did, in every release.

`python -m tests.checkpoints.test_format` adds the cases that the fixtures lack to the newest. It
never rewrites one: if a case fails, the code has broken someone's checkpoint.
"""

import functools
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import funcopt as fo
from tests import registry
from tests.support import ranks
from tests.support.checkpoints import assert_same, uneven_window

FIXTURES = [Path(__file__).with_name(f"version_{n}.safetensors") for n in (1, 2)]
SHAPES = {"b": (2,), "fc.w": (3, 2)}
SAVED_AFTER, STEPS = 3, 6


def case(name, build, extras=None):
    return registry.Entry(name, lambda _: build(), extras=extras, shapes=SHAPES, noise=0)


def plain(name, *args, **kwargs):
    make = functools.reduce(getattr, name.partition(":")[0].split("."), fo)
    return case(name, lambda: make(*args, **kwargs))


def with_value(call):
    return {"value": call.loss(call.params)}


def with_loss(call):
    return {**with_value(call), "grad": call.grads, "value_fn": call.loss}


def total(updates):
    return sum(u.sum() for u in updates.values())


def is_even(step):
    return step % 2 == 0


def running_sum(updates, state, params):
    state = {"sum": state["sum"] + total(updates)}
    return {name: -0.01 * state["sum"] * u for name, u in updates.items()}, state


def looking_ahead():
    tx = fo.lookahead(fo.sgd(0.1, 0.9), 2, 0.5)

    def update(grads, state, params):
        updates, state = tx.update(grads, state, fo.LookaheadParams(params, params))
        return updates.fast, state

    return fo.GradientTransformation(lambda p: tx.init(fo.LookaheadParams.init_synced(p)), update)


def training():
    rate = fo.linear_schedule(0.1, 0.01, 5)
    groups = {True: fo.adamw(rate), False: fo.sgd(0.1, 0.9)}
    inner = fo.named_chain(
        ("clip", fo.clip_by_global_norm(1.0)), ("a/b", fo.partition(groups, fo.match("*.w")))
    )
    return fo.accumulate(fo.apply_if_finite(inner), 2)


CASES = [
    case("training", training, lambda call: {"count": 1 + call.step}),
    *[plain(name, 0.1) for name in ("adabelief", "adadelta", "adagrad", "adan", "amsgrad")],
    *[plain(name, 0.1) for name in ("lion", "novograd", "rmsprop", "rprop", "sm3", "ema")],
    *[plain(f"contrib.{name}", 0.1) for name in ("ademamix", "muon", "prodigy")],
    plain("contrib.rowwise_adagrad", 0.1),
    plain("contrib.schedule_free_sgd", 0.1),
    plain("rmsprop:corrected", 0.1, bias_correction=True),
    plain("rmsprop:centered", 0.1, centered=True),
    plain("rmsprop:both", 0.1, centered=True, bias_correction=True),
    plain("adafactor", 0.1, 2),
    plain("optimistic_gradient_descent", 0.1),
    plain("scale_by_distance_over_gradients", 0.01),
    plain("zero_nans"),
    plain("add_noise", 0.1, 0.5, key=1),
    plain("privacy.add_noise", 1.0, 1.0, 8, key=1),
    plain("add_decayed_weights", fo.linear_schedule(0.1, 0.2, 5)),
    plain("apply_every", 2),
    plain("compensate_rounding"),
    plain("round_stochastically", 1),
    plain("MultiSteps", fo.sgd(0.1), 2),
    plain("MultiSteps:skipping", fo.sgd(0.1), 2, should_skip_update_fn=fo.skip_not_finite),
    plain("dynamic_loss_scale", fo.sgd(0.1), init_scale=2.0, growth_interval=2),
    plain("conditionally_mask", fo.sgd(0.1), is_even),
    plain("conditionally_transform", fo.sgd(0.1), is_even),
    plain("skip_spikes", fo.sgd(0.1), 0.5, 2),
    plain("track_norms", fo.sgd(0.1)),
    plain("snapshot", "total", total),
    case("monitor", lambda: fo.monitor({"mean": fo.measure_with_ema(total, 0.5)})),
    case("inject_hyperparams", lambda: fo.inject_hyperparams(fo.sgd)(0.1, 0.9)),
    case("lookahead", looking_ahead),
    plain("GradientTransformation", lambda params: {"sum": torch.zeros(())}, running_sum),
    case("plateau", lambda: fo.contrib.reduce_on_plateau(patience=1), with_value),
    case("lbfgs", lambda: fo.lbfgs(memory_size=2), with_loss),
    case(
        "backtracking",
        lambda: fo.chain(fo.sgd(0.5), fo.scale_by_backtracking_linesearch(5, store_grad=True)),
        with_loss,
    ),
    *[plain(f"contrib.{name}", 0.1) for name in ("cocob", "dadapt_adamw", "dog", "dowg")],
    *[plain(f"contrib.{name}", 0.1) for name in ("madgrad", "simplified_ademamix", "normuon")],
    plain("average_weights", 0.9),
    plain("contrib.galore", 0.1, 1, 2, 1.0, fo.scale_by_rms()),
    plain("contrib.mechanize", fo.sgd(1.0), s_init=0.1),
    plain("contrib.sam", fo.sgd(0.1, 0.9), fo.sgd(0.05)),
    case(
        "contrib.sophia",
        lambda: fo.contrib.sophia(0.1, update_interval=2),
        lambda call: {"obj_fn": call.loss},
    ),
    case("contrib.momo", fo.contrib.momo, with_value),
    case("contrib.momo_adam", fo.contrib.momo_adam, with_value),
    plain("contrib.soap", 0.1, precondition_every=2, max_factor_size=2),
    plain("contrib.shampoo", 0.1, precondition_every=2, matrix_eps=0.01),
    plain("contrib.galore:refreshed", 0.1, 1, 2),
    plain("contrib.soap:refreshed", 0.1, precondition_every=2, max_factor_size=2),
    plain("contrib.shampoo:refreshed", 0.1, precondition_every=2, matrix_eps=0.01),
    case(
        "contrib.sophia:refreshed",
        lambda: fo.contrib.sophia(0.1, update_interval=2),
        lambda call: {"obj_fn": call.loss},
    ),
]


@functools.cache
def fixture(paths=tuple(FIXTURES)):
    return {key: x for path in paths if path.exists() for key, x in load_file(path).items()}


def stored(name, part):
    prefix = f"{name}|{part}|"
    return {k.removeprefix(prefix): x for k, x in fixture().items() if k.startswith(prefix)}


def run(entry, params, state, steps):
    *_, last = entry.run(functools.partial(fo.step, entry.make()), params, state, steps)
    return last


@pytest.mark.parametrize("entry", CASES, ids=str)
def test_an_old_checkpoint_goes_on_as_it_did(entry):
    params, flat = stored(entry, "params"), stored(entry, "state")
    state = fo.load_state_dict(entry.make().init(params), flat)
    again = fo.state_dict(state)
    assert_same({k: x for k, x in again.items() if k in flat or "/refreshed/" not in k}, flat)
    params, _ = run(entry, params, state, range(SAVED_AFTER, STEPS))
    torch.testing.assert_close(params, stored(entry, "later"), rtol=1e-4, atol=1e-5)


def test_an_old_window_of_two_ranks():
    flat = stored("two ranks", "state")
    assert uneven_window(flat) == 2
    assert ranks.run(2, uneven_window, flat) == [2, 2]


def test_every_field_of_every_state_is_in_the_fixture():
    def kinds(keys):
        found = {pair for key in keys for pair in re.findall(r"(\w+)\.\d+/(\w+)", key)}
        return {(kind, field) for kind, field in found if kind != "custom"}

    made = [fo.state_dict(entry.make().init(entry.params())) for entry in registry.entries()]
    assert kinds(key for flat in made for key in flat) <= kinds(fixture())


def add_missing_cases():
    found = {}
    for entry in CASES:
        if not stored(entry, "state"):
            start = entry.params()
            params, state = run(entry, start, entry.make().init(start), range(SAVED_AFTER))
            later = run(entry, params, state, range(SAVED_AFTER, STEPS))[0]
            found[entry.name] = {"params": params, "state": fo.state_dict(state), "later": later}
    if not stored("two ranks", "state"):
        first, second = ranks.run(2, uneven_window)
        found["two ranks"] = {"state": first | second}
    new = {
        f"{name}|{part}|{key}": x
        for name, parts in found.items()
        for part, tree in parts.items()
        for key, x in tree.items()
    }
    save_file({key: x.clone() for key, x in (new | fixture((FIXTURES[-1],))).items()}, FIXTURES[-1])


if __name__ == "__main__":
    add_missing_cases()
