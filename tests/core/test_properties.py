"""Stages say what they are and describe their state, and the checks of order admit only that."""

import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from tests import registry
from tests.support.pure import eager_step

PARAMS = {"a": torch.ones(2, 2), "b": torch.ones(2, 2)}
A, B = fo.match("a"), fo.match("b")
NOISE = fo.privacy.add_noise(1.0, 1.0, 8, key=0)
ROUND = fo.compensate_rounding()

NESTINGS = {
    "bare": lambda x: x,
    "chain": lambda x: fo.chain(fo.identity(), fo.named_chain(("x", x))),
    "guard": fo.apply_if_finite,
    "masked": lambda x: fo.masked(x, A),
    "partition": lambda x: fo.partition({True: x, False: fo.identity()}, A),
    "selective": lambda x: fo.selective_transform(x, freeze_mask=B),
    "extras": fo.with_extra_args_support,
    "injected": lambda x: fo.inject_hyperparams(lambda: x)(),
    "conditional": lambda x: fo.conditionally_mask(x, lambda step: step > 0),
    "split": fo.contrib.split_real_and_imaginary,
    "masked twice": lambda x: fo.masked(fo.apply_if_finite(fo.masked(x, A)), A),
}
MAGNIFYING = [
    fo.contrib.muon(0.02),
    fo.adan(0.1),
    fo.novograd(0.1),
    fo.scale(100),
    fo.scale(-1.5),
    fo.adam(0.1),
    fo.scale_by_sign(),
    fo.apply_every(2),
    fo.accumulate(fo.identity(), 2, loss="sum"),
    fo.clip_by_global_norm(1.0, norm_type=1),
    fo.clip_by_global_norm(1.0, exclude={"a": False, "b": True}),
    fo.dynamic_loss_scale(fo.identity(), init_scale=0.01),
]


@pytest.mark.parametrize("first", NESTINGS.values(), ids=NESTINGS)
@pytest.mark.parametrize("second", NESTINGS.values(), ids=NESTINGS)
def test_order_is_checked_through_any_nesting(first, second):
    for stage in MAGNIFYING:
        with pytest.raises(ValueError, match="add_noise.*does not keep the bound.*first in"):
            fo.chain(first(stage), second(NOISE)).init(PARAMS)
    for stage in (fo.contrib.muon(0.02), fo.scale(0.5), fo.add_decayed_weights(0.1)):
        with pytest.raises(ValueError, match="compensate_rounding.*last in the chain"):
            fo.chain(first(ROUND), second(stage)).init(PARAMS)
    tx = fo.chain(first(fo.clip(1.0)), second(NOISE), fo.adam(0.1), first(ROUND), fo.freeze(B))
    assert len(tx.init(PARAMS)) == 5


def test_stages_that_never_meet_may_come_in_any_order():
    apart = fo.chain(fo.masked(fo.adam(0.1), A), fo.masked(NOISE, B))
    halves = fo.partition({True: fo.adam(0.1), False: NOISE}, A)
    for tx in (apart, halves):
        assert fo.tree.get(fo.step(tx, PARAMS, PARAMS, tx.init(PARAMS))[1], "draws") == 1
    meeting = fo.chain(fo.masked(fo.adam(0.1), fo.match("*")), fo.masked(NOISE, B))
    for start in (meeting.init, lambda params: fo.Optimizer(params, meeting)):
        with pytest.raises(ValueError, match="does not keep the bound"):
            start(PARAMS)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: fo.dynamic_loss_scale(NOISE), "does not keep the bound"),
        (lambda: fo.chain(fo.flatten(fo.adam(0.1)), fo.flatten(NOISE)), "does not keep the bound"),
        (lambda: fo.MultiSteps(NOISE, 2, False, fo.skip_large_updates), "does not keep the bound"),
        (lambda: fo.conditionally_transform(NOISE, lambda step: step > 0), "no noise"),
        (lambda: fo.contrib.schedule_free(fo.chain(fo.sgd(0.1), ROUND), 0.1), "last in the chain"),
    ],
)
def test_a_wrappers_own_work_counts(build, words):
    with pytest.raises(ValueError, match=words):
        build()


def halve(updates, state, params):
    return fo.tree.scale(0.5, updates), state


def nothing(params):
    return fo.EmptyState()


@dataclass(frozen=True)
class Halve(fo.Rule):
    def update_leaf(self, grad, param, shared):
        return grad / 2


class Declared(Halve):
    properties = fo.Properties(keeps_bound=True)


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_a_users_stage_declares_or_is_refused(nest):
    for silent in (Halve(), fo.GradientTransformation(nothing, halve), fo.scale(torch.tensor(0.5))):
        with pytest.raises(ValueError, match="does not say that it keeps that.*keeps_bound=True"):
            fo.chain(nest(silent), fo.masked(NOISE, A)).init(PARAMS)
        with pytest.raises(ValueError, match="keeps_updates=True"):
            fo.chain(ROUND, nest(silent))
    stated = fo.GradientTransformation(nothing, halve, properties=Declared.properties)
    for declared in (Declared(), pickle.loads(pickle.dumps(stated))):
        assert fo.chain(nest(declared), NOISE).properties.keeps_bound


def test_a_promise_is_not_inherited_by_another_formula_or_implied_by_silence():
    class Magnify(Declared):
        def update_leaf(self, grad, param, shared):
            return 100 * grad

    with pytest.raises(ValueError, match="does not say"):
        fo.chain(Magnify(), NOISE)
    with pytest.raises(ValueError, match="does not keep the bound"):
        fo.chain(subclass(State=fo.TraceState, properties=fo.Properties(rate="lr"))(), NOISE)


def test_a_stage_that_is_taken_apart_keeps_its_properties_and_extras():
    with pytest.raises(ValueError, match="does not keep the bound"):
        fo.chain(fo.adam(0.1), fo.GradientTransformation(*NOISE))
    tx = fo.chain(fo.GradientTransformation(*fo.clip(1.0)), fo.polyak_sgd())
    assert fo.step(tx, [torch.ones(1)], [torch.ones(1)], tx.init([torch.ones(1)]), value=0.5)[
        0
    ] == [0.5]
    stated = fo.Properties(rate="learning_rate")
    recorded = fo.GradientTransformation(*fo.scale_by_learning_rate(0.1), properties=stated)
    with pytest.raises(ValueError, match="only a record"):
        fo.Optimizer(PARAMS, recorded)


def test_a_promise_never_rests_on_an_injected_value():
    with pytest.raises(ValueError, match="does not say"):
        fo.chain(fo.inject_hyperparams(fo.scale)(0.5), NOISE)
    assert fo.chain(fo.inject_hyperparams(fo.clip)(0.5), NOISE).properties.needs_sum


def test_a_users_own_noise_gets_the_same_checks():
    mine = fo.GradientTransformation(nothing, halve, properties=fo.Properties(needs_sum=True))
    with pytest.raises(ValueError, match="does not keep the bound"):
        fo.chain(fo.adam(0.1), mine)
    with pytest.raises(ValueError, match="plain sum"):
        fo.accumulate(mine, 2)


@pytest.mark.parametrize(
    "entry", [e for e in registry.entries() if e.make().properties.keeps_bound], ids=str
)
def test_a_stage_that_says_so_keeps_the_bound(entry):
    tx, params = entry.make(), entry.params(torch.float64)
    sums = [fo.tree.random_like(seed, params) for seed in range(8)]
    for size, (base, example) in zip((0.01, 0.3, 1, 30), zip(sums[::2], sums[1::2])):
        grads = fo.tree.scale(size, base)
        moved = fo.tree.add_scale(grads, size / fo.global_norm(example), example)
        extra, states = entry.extra(params, grads, 0), [tx.init(params)] * 2
        bound = size * (1 + 1e-9)
        for first in (moved, grads, grads):  # and nothing of the example reaches later steps
            (a, b), states = zip(
                *map(lambda g, s: tx.update(g, s, params, **extra), (first, grads), states)
            )
            assert fo.global_norm(fo.tree.sub(a, b)) <= bound
            bound = 0


def named_tuples(node):
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        yield node
    for child in node.values() if isinstance(node, dict) else node * isinstance(node, tuple | list):
        if not isinstance(child, torch.Tensor):
            yield from named_tuples(child)


def test_built_in_states_describe_all_but_their_slots():
    for entry in registry.entries():
        if "flatten" in entry.name or "measure" in entry.name:  # their slots are for other trees
            continue
        for state in named_tuples(entry.make().init(entry.params())):
            if type(state).__module__.startswith("funcopt") and not repr(type(state)).endswith(
                "Info'>"
            ):
                for name in set(state._fields) - set(getattr(state, "_described", ())):
                    assert set(getattr(state, name)) <= set(entry.shapes), (entry.name, name)


@fo.describe(step="counter")
class StepState(NamedTuple):
    step: Any


@dataclass(frozen=True)
class Descend(fo.Rule):
    lr: Any
    properties = fo.Properties(rate="lr")

    def update_leaf(self, grad, param, shared):
        return -self.lr * grad


@dataclass(frozen=True)
class Eta(fo.Rule):
    eta: Any
    properties = fo.Properties(rate="eta")

    def update_leaf(self, grad, param, shared):
        return -self.eta * grad


class Scheduled(Descend):
    State = StepState

    def shared(self, count):
        return self.lr(count - 1) if callable(self.lr) else self.lr

    def update_leaf(self, grad, param, shared):
        return -shared * grad


@dataclass(frozen=True)
class Decay(fo.Rule):
    told: Any
    needs_params = True
    properties = fo.Properties(follows_rate="told")

    def update_leaf(self, grad, param, shared):
        return grad - 0.1 * self.told * param


@fo.describe(lr="setting")
class RateState(NamedTuple):
    lr: Any


def plain_descent(lr):
    return fo.GradientTransformation(
        lambda params: RateState(torch.tensor(lr, dtype=torch.float64)),
        lambda updates, state, params: (fo.tree.scale(-state.lr, updates), state),
        properties=fo.Properties(rate="lr"),
    )


def weight_after(build, steps=4):
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
    optimizer = build({"w": weight})
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(steps):
        weight.grad = weight.detach().sin()
        optimizer.step()
        scheduler.step()
    return weight, optimizer


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("tx", "decay"),
    [
        (Descend(0.3), 0),
        (Scheduled(0.3), 0),
        (plain_descent(0.3), 0),
        (fo.inject_hyperparams(Eta, hyperparam_dtype=torch.float64)(0.3), 0),
        (fo.apply_if_finite(fo.chain(Descend(0.3), Decay(0.3))), 0.1),
    ],
)
def test_a_scheduler_drives_a_users_rate(tx, decay, fused):
    ours, optimizer = weight_after(lambda params: fo.Optimizer(params, tx, fused=fused))
    assert_close(
        ours, weight_after(lambda p: torch.optim.SGD(p.values(), 0.3, weight_decay=decay))[0]
    )
    assert not fused or "Traced 1 time" in optimizer.explain()


def test_a_users_schedule_is_reported():
    optimizer = fo.Optimizer({"w": (w := torch.ones(1))}, Scheduled(fo.linear_schedule(1, 0, 4)))
    w.grad = torch.ones(1)
    optimizer.step(), optimizer.step()
    assert (optimizer.param_groups[0]["lr"], w, optimizer.chain_state.step) == (0.75, -0.75, 2)


@fo.describe(draws=fo.Field("counter", rewinds=False), steps="counter", last="record")
class DrawState(NamedTuple):
    draws: Any
    steps: Any
    last: Any


def test_a_guard_and_tree_set_read_the_description():
    tx = fo.apply_if_finite(
        fo.GradientTransformation(
            lambda params: DrawState(*torch.zeros(3).clone().unbind()),
            lambda updates, state, params: (updates, DrawState(*[x + 1 for x in state])),
        )
    )
    state = tx.update([torch.tensor([torch.nan])], tx.init([torch.ones(1)]))[1]
    assert state.inner_state == (1, 0, 0)
    with pytest.raises(ValueError, match="is a record"):
        fo.tree.set(state, last=1.0)


@pytest.mark.parametrize(
    "tx",
    [
        fo.clip(1.0),
        fo.clip_by_global_norm(1.0),
        fo.zero_nans(),
        fo.scale(2.0),
        fo.snapshot("norm", fo.global_norm),
        fo.masked(fo.clip_by_global_norm(1.0), A),
        fo.chain(fo.zero_nans(), fo.add_decayed_weights(0.1), fo.clip_by_global_norm(1.0)),
        Halve(),
    ],
    ids=repr,
)
def test_a_stage_that_keeps_only_records_needs_no_state(tx):
    expected = eager_step(tx, PARAMS, PARAMS, tx.init(PARAMS))
    compiled = torch.compile(lambda *args: fo.step(tx, *args), backend="eager", fullgraph=True)
    for step in (lambda *args: eager_step(tx, *args), fo.fuse(tx), compiled):
        assert_close(step(PARAMS, PARAMS, None), expected)
    assert_close(fo.step(tx, PARAMS, PARAMS, fo.EmptyState()), expected)


def test_any_other_does():
    for tx in (fo.scale_by_adam(), fo.adam(0.1), fo.chain(fo.clip(1.0), fo.trace(0.9))):
        with pytest.raises(TypeError, match="another chain's"):
            tx.update(PARAMS, None)


def test_schedule_free_sees_a_window_that_is_not_declared():
    optax = pytest.importorskip("optax")
    window = optax.MultiSteps(optax.sgd(0.1), 2)
    with pytest.raises(ValueError, match="holds gradients back"):
        fo.contrib.schedule_free(fo.interop.from_optax(window), 0.1)
    for hidden in (
        fo.interop.from_optax(optax.chain(optax.clip(1.0), window.gradient_transformation())),
        fo.interop.from_optax(optax.chain(optax.sgd(0.1), optax.apply_every(2))),
        fo.GradientTransformation(*fo.accumulate(fo.sgd(0.1), 2)),
    ):
        with pytest.raises(ValueError, match="holds gradients back"):
            fo.contrib.schedule_free(hidden, 0.1).init(PARAMS)


def subclass(**members):
    return type("Mine", (Halve,), members)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: fo.Properties(keeps_bound="yes"), "`keeps_bound`.*True or False"),
        (lambda: fo.Properties(rate=0.1), "`rate`.*the name"),
        (lambda: fo.Field("moment"), "`kind`.*'slot'"),
        (lambda: fo.describe(size="record")(StepState), "no field 'size'"),
        (lambda: fo.describe()(dict), "NamedTuple"),
        (lambda: fo.GradientTransformation(nothing, halve, properties={}), "Properties"),
        (lambda: fo.chain(subclass(properties={"keeps_bound": True})()), "Mine.properties"),
        (lambda: subclass(State=DrawState), "one counter"),
        (lambda: subclass(State=RateState), "write a Stage"),
        (lambda: fo.Optimizer(PARAMS, subclass(properties=Descend.properties)()), "no such attr"),
        (lambda: fo.Optimizer(PARAMS, Descend(fo.constant_schedule(1))), "no count"),
        (
            lambda: fo.Optimizer(
                PARAMS, fo.GradientTransformation(nothing, halve, properties=Descend.properties)
            ),
            "Keep the rate in the state",
        ),
    ],
)
def test_bad_declarations(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
