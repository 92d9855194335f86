"""Every wrapper round and beside a stage of each kind is right, or refused when it is built.

The oracle is the same chain without its windows, guards and loss scales, on whole clean batches.
"""

import functools
import itertools
import random
from typing import Any, NamedTuple

import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from tests.support.gates import UnlessNaN, hidden

STEPS = 4


class Gate(NamedTuple):
    wrap: Any
    size: int = 1  # the calls in a step
    guards: bool = False
    is_users: bool = False  # it passes on no extras, and says nothing of what it wraps


GATES = {
    "accumulate": Gate(lambda tx: fo.accumulate(tx, 2), 2),
    "MultiSteps": Gate(lambda tx: fo.MultiSteps(tx, 2), 2),
    "skip_not_finite": Gate(lambda tx: fo.MultiSteps(tx, 2, True, fo.skip_not_finite), 2, True),
    "guard": Gate(fo.apply_if_finite, guards=True),
    "loss_scale": Gate(lambda tx: fo.dynamic_loss_scale(tx, growth_interval=2), guards=True),
    "users_guard": Gate(UnlessNaN, guards=True, is_users=True),
    "hidden_window": Gate(lambda tx: hidden(fo.accumulate(tx, 2)), 2, is_users=True),
    "hidden_guard": Gate(lambda tx: hidden(fo.apply_if_finite(tx)), guards=True, is_users=True),
}
WRAPPERS = {
    "named_chain": lambda tx: fo.named_chain(("only", tx)),
    "after_scale": lambda tx: fo.chain(fo.scale(0.5), tx),
    "averaged": lambda tx: fo.chain(tx, fo.average_weights(lambda t: t / (t + 2))),
    "masked": lambda tx: fo.masked(tx, fo.match("*")),
    "frozen": lambda tx: fo.selective_transform(tx, freeze_mask=fo.match("b")),
    "extras": fo.with_extra_args_support,
    "injected": lambda tx: fo.inject_hyperparams(lambda gain: fo.chain(fo.scale(gain), tx))(0.5),
    "transform_if": lambda tx: fo.conditionally_transform(tx, lambda step: step >= 0),
    "mask_unless": lambda tx: fo.conditionally_mask(tx, lambda step: step >= 0),
    "flatten": fo.flatten,
    "compact": fo.compact,
    "split": fo.contrib.split_real_and_imaginary,
    "cautious": fo.contrib.cautious,
    "schedule_free": lambda tx: fo.contrib.schedule_free(tx, 0.1),
    "mechanize": lambda tx: fo.contrib.mechanize(tx, s_init=0.5),
    "lookahead": lambda tx: fo.lookahead(tx, 3, 0.5),
    "sam": lambda tx: fo.contrib.sam(tx, fo.sgd(0.05)),
    "galore": lambda tx: fo.contrib.scale_by_galore(2, 3, base_optimizer=tx),
}
PLAIN = {
    "adamw": lambda: fo.adamw(fo.linear_schedule(0.1, 0.01, 5), weight_decay=0.1),
    "momentum": lambda: fo.chain(fo.clip_by_global_norm(2.0), fo.sgd(0.1, 0.9)),
    "average": lambda: fo.chain(fo.sgd(0.1), fo.average_weights(0.5)),
}
READERS = {
    "polyak": lambda: fo.polyak_sgd(0.5),
    "opaque_sam": lambda: fo.contrib.sam(fo.sgd(0.1), fo.sgd(0.05), opaque_mode=True),
    "sophia": lambda: fo.contrib.sophia(0.1, update_interval=1),
    "line_search": lambda: fo.chain(fo.sgd(1.0), fo.scale_by_backtracking_linesearch(3)),
}
OTHER_TREES = {"flatten", "frozen", "galore", "split", "lookahead"}  # than the loss takes


def start():
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    return {"b": draw(3).double(), "w": draw(4, 3).double()}


def loss(params):
    return sum(((p - 0.5) ** 2 + p.sin()).sum() for p in params.values())


def extras(core, params, factor):
    """What a loop passes. `factor` is NaN if the loss fails where only the stage looks."""

    def value_fn(point):
        return factor * loss(point)

    grad = torch.func.grad(value_fn)
    return {
        "polyak": lambda: {"value": value_fn(params)},
        "opaque_sam": lambda: {"grad_fn": lambda point, _: grad(point)},
        "sophia": lambda: {"obj_fn": value_fn},
        "line_search": lambda: {
            "value": value_fn(params),
            "grad": grad(params),
            "value_fn": value_fn,
        },
    }.get(core, dict)()


def train(tx, names, core, stepper=None):
    """The weights and their averages after each step. With a guard, bad batches come between."""
    gates, params = [GATES[name] for name in names if name in GATES], start()
    size = functools.reduce(lambda n, gate: n * gate.size, gates, 1)
    params = fo.LookaheadParams.init_synced(params) if "lookahead" in names else params
    state, found = tx.init(params), []
    step = (stepper or (lambda tx: functools.partial(fo.step, tx)))(tx)
    for number in range(STEPS):
        batches = [(1, 1)]
        if number in (0, 2) and any(gate.guards for gate in gates):
            batches.insert(0, (torch.nan, 1))
        if (
            number == 1
            and "guard" in names
            and size == 1
            and core in set(READERS) - {"line_search"}
        ):
            batches.insert(0, (1, torch.nan))
        for first, second in batches:
            weights = getattr(params, "fast", params)
            whole = fo.tree.scale(first, torch.func.grad(loss)(weights))
            for call in range(size):
                share = 1 if size == 1 else 0.5 + call % 2
                for _, scale in fo.tree.get_all_with_path(state, "loss_scale"):
                    share = share * scale
                grads = fo.tree.scale(share, whole)
                params, state = step(params, grads, state, **extras(core, weights, second))
        averages = [x for _, x in fo.tree.get_all_with_path(state, "average")]
        found.append(fo.tree.map(torch.clone, (params, averages)))
    return found


def build(names, core):
    tx = (PLAIN | READERS)[core]()
    for name in reversed(names):
        tx = GATES[name].wrap(tx) if name in GATES else WRAPPERS[name](tx)
    return tx


def is_right(names, core, stepper=None):
    """False if it is refused."""
    plain = [name for name in names if name not in GATES]
    try:
        tx, oracle = build(names, core), build(plain, core)
        tx.init(start())
    except ValueError as error:
        assert any(word in str(error) for word in ("Put ", "Drop ", "Train in", "Pass "))
        return False
    got, wanted = train(tx, names, core, stepper), train(oracle, plain, core)
    assert_close(got, wanted, rtol=1e-6, atol=1e-7, msg=lambda text: f"{names}, {core}: {text}")
    return True


def cores(names):
    is_users = any(name in GATES and GATES[name].is_users for name in names)
    if "galore" in names:  # which has no parameters for its stage
        return ["momentum"]
    return [*PLAIN, *(() if is_users or OTHER_TREES & set(names) else READERS)]


def is_defined(outer, inner):
    """A user's stage answers for what it wraps, and a loop has one scale."""
    wraps_gate = outer in GATES and GATES[outer].is_users and inner in GATES
    return not wraps_gate and (outer, inner) != ("loss_scale", "loss_scale")


def nests(name):
    others = [*GATES] if name in WRAPPERS else []
    pairs = [(name, gate) for gate in GATES] + [(gate, name) for gate in others]
    return [pair for pair in pairs if is_defined(*pair)]


@pytest.mark.parametrize("name", [*WRAPPERS, *[x for x in GATES if not GATES[x].is_users]])
@pytest.mark.parametrize("every_core", [False, pytest.param(True, marks=pytest.mark.full)])
def test_round_and_inside_each_gate(name, every_core):
    draw, accepted = random.Random(name), 0
    for names in nests(name):
        for core in cores(names) if every_core else [draw.choice(cores(names))]:
            accepted += is_right(names, core)
    assert accepted


@pytest.mark.parametrize("core", [*PLAIN, *READERS])
def test_each_kind_of_stage_in_each_gate(core):
    refused = {name for name in GATES if core in cores([name]) and not is_right([name], core)}
    windows = {"accumulate", "MultiSteps", "skip_not_finite"}
    expected = {"sophia": {"loss_scale"}}
    expected |= dict.fromkeys(("opaque_sam", "line_search"), windows | {"loss_scale"})
    assert refused == expected.get(core, set())


LISTENERS = ["averaged", "schedule_free", "mechanize", "lookahead"]


@pytest.mark.parametrize("listener", LISTENERS)
@pytest.mark.parametrize("count", [6, pytest.param(None, marks=pytest.mark.full)])
def test_a_report_passes_through_any_wrapper(listener, count):
    between = [x for x in WRAPPERS if x not in LISTENERS] + ["accumulate", "guard", "loss_scale"]
    pairs = [pair for pair in itertools.product(between, GATES) if is_defined(*pair)]
    pairs = random.Random(listener).sample(pairs, count or len(pairs))
    assert sum(is_right([listener, *pair], "momentum") for pair in pairs)


def fused(tx):
    return fo.fuse(tx, backend="torch")


def compiled(tx):
    torch.compiler.reset()
    return torch.compile(functools.partial(fo.step, tx), backend="eager", fullgraph=True)


FULL = pytest.mark.full


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stepper", "names"),
    [
        (fused, ["averaged", "guard", "accumulate"]),
        (fused, ["averaged", "injected", "hidden_window"]),
        (fused, ["averaged", "frozen", "users_guard"]),
        (fused, ["schedule_free", "loss_scale"]),
        (fused, ["lookahead", "MultiSteps", "guard"]),
        (fused, ["loss_scale", "mask_unless", "accumulate"]),
        (compiled, ["averaged", "frozen", "guard"]),
        pytest.param(compiled, ["averaged", "frozen", "accumulate", "guard"], marks=FULL),
        pytest.param(compiled, ["lookahead", "loss_scale", "accumulate"], marks=FULL),
        pytest.param(compiled, ["averaged", "split", "skip_not_finite"], marks=FULL),
        pytest.param(compiled, ["mechanize", "hidden_guard"], marks=FULL),
    ],
)
def test_on_the_other_paths(stepper, names):
    assert is_right(names, "momentum", stepper)


@pytest.mark.parametrize("name", [*WRAPPERS, *GATES])
def test_no_wrapper_lets_the_data_past_the_noise(name):
    noise = fo.privacy.add_noise(1.0, 1.0, 4, key=0)
    if name in GATES and GATES[name].is_users:  # which shows what it reads by its own extras
        with pytest.raises(ValueError, match="does not say that it keeps that bound"):
            fo.chain(build([name], "momentum"), noise)
        return
    for core in READERS:
        with pytest.raises(ValueError, match="Put |Drop |Train in|Pass |With a noise"):
            fo.chain(noise, build([name], core))
    if name != "loss_scale":
        fo.chain(noise, build([name], "momentum"))
