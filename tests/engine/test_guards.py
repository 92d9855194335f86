"""No trace goes stale: a Python value that traced code reads is seen to change, or is refused."""

import argparse
import array as arrays
import collections
import contextvars
import enum
import functools
import itertools
import logging
import math
import operator
import os
import queue
import random
import re
import types
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import funcopt as fo
from funcopt._engine.guards import Guarded
from tests.support.engine import assert_same, assert_unchanged, copied
from tests.support.pure import eager_step
from tests.support.users_stages import Config, Of, gain_of

logger = logging.getLogger(__name__)
GAIN = 1.0


def cases(table):
    return pytest.mark.parametrize("make", table, ids=lambda make: make.__name__)


def adds_to(table):
    return lambda make: table.append(make) or make


def leaves():
    return {"a": torch.tensor([1.0, -2.0]), "b": torch.tensor([3.0, 4.0])}


class Run:
    """A chain under `fuse`, whose every step is checked against the eager one."""

    def __init__(self, tx):
        self.tx, self.step = tx, fo.fuse(tx, donate=True, backend="torch")
        self.params = leaves()
        self.state = tx.init(self.params)

    def fused(self):
        self.params, self.state = self.step(self.params, leaves(), self.state)
        return self.params

    def checked(self):
        before = copied(self.params)
        expected, _ = eager_step(self.tx, before, leaves(), copied(self.state))
        assert_same(self.fused(), expected)
        return (self.params["a"] - before["a"]).tolist()

    def refused(self, message):
        before = copied((self.params, self.state))
        with pytest.raises(RuntimeError, match=message):
            self.fused()
        assert_unchanged((self.params, self.state), before)


# Each gives a chain, and a function that sets the value that it reads.
CHANGES = []


@adds_to(CHANGES)
def attribute():
    class Gain(fo.Rule):
        def __init__(self):
            self.gain = 1.0

        def update_leaf(self, grad, param, shared):
            return grad * self.gain

    return (tx := Gain()), functools.partial(setattr, tx, "gain")


@adds_to(CHANGES)
def class_attribute_read_by_a_base():
    class Base(fo.Stage):
        def update(self, updates, state, params):
            return fo.tree.map(lambda u: u * type(self).gain, updates), state

    class Gain(Base):
        gain = 1.0

        def update(self, updates, state, params):
            return super().update(updates, state, params)

    return Gain(), functools.partial(setattr, Gain, "gain")


@adds_to(CHANGES)
def forced_frozen_field():
    @dataclass(frozen=True, slots=True)
    class Gain(fo.Rule):
        gain: float

        def shared(self, count):
            return torch.tensor(1.0) * self.gain

        def update_leaf(self, grad, param, shared):
            return grad * shared

    return (tx := Gain(1.0)), functools.partial(object.__setattr__, tx, "gain")


@adds_to(CHANGES)
def closure():
    gain = 1.0

    def put(value):
        nonlocal gain
        gain = value

    return Of(lambda g: g * gain), put


@adds_to(CHANGES)
def notebook():
    cell = {"__name__": "__main__", "gain": 1.0}
    exec("def twice(g, n=2): return twice(g * gain, n - 1) if n else g", cell)
    return Of(cell["twice"]), functools.partial(cell.__setitem__, "gain")


@adds_to(CHANGES)
def redefined_function():
    cell = {"__name__": "__main__"}
    exec("def outer(g): return inner(g)\ndef inner(g): return g * 1.0", cell)
    return Of(cell["outer"]), lambda x: exec(f"def inner(g): return g * {x}", cell)


@adds_to(CHANGES)
def module_attribute():
    settings = types.ModuleType("settings")
    settings.gain = 1.0
    return Of(lambda g: g * settings.gain), functools.partial(setattr, settings, "gain")


@adds_to(CHANGES)
def nested_entry():
    config = {"optim": {"gains": [1.0]}}
    return Of(lambda g: g * config["optim"]["gains"][-1]), config["optim"]["gains"].append


@adds_to(CHANGES)
def entry_by_a_worked_out_key():
    gains = collections.defaultdict(float, {2: 1.0})
    return Of(lambda g: g * gains[g.numel()]), functools.partial(gains.__setitem__, 2)


@adds_to(CHANGES)
def one_of_two_entries():
    gains = {"matrix": 5.0, "vector": 1.0}

    def gain(g):
        return gains["matrix" if g.ndim > 1 else "vector"]

    return Of(lambda g: g * gain(g)), functools.partial(gains.__setitem__, "vector")


@adds_to(CHANGES)
def array():
    gains = np.ones(3)
    return Of(lambda g: g * float(gains.mean())), gains.fill


@adds_to(CHANGES)
def rebound_tensor():
    box = types.SimpleNamespace(gain=torch.tensor(1.0))
    return Of(lambda g: g * box.gain), lambda x: setattr(box, "gain", torch.tensor(x))


@adds_to(CHANGES)
def property_over_slots():
    class Box:
        __slots__ = ("_gain",)
        gain = property(lambda self: self._gain + 0)

    box = Box()
    box._gain = 1.0
    return Of(lambda g: g * box.gain), functools.partial(setattr, box, "_gain")


@adds_to(CHANGES)
def object_in_a_loop():
    configs = [Config(), Config()]
    rule = Of(lambda g: g * math.prod([gain_of(x) for x in configs]))
    return rule, functools.partial(setattr, configs[1], "gain")


@adds_to(CHANGES)
def worked_out_name():
    args = argparse.Namespace(gain_1=1.0)
    return Of(lambda g: g * getattr(args, f"gain_{g.ndim}")), lambda x: setattr(args, "gain_1", x)


@adds_to(CHANGES)
def attribute_that_appears():
    boxes = [types.SimpleNamespace()]
    rule = Of(lambda g: g * max(getattr(x, "gain", 1.0) for x in boxes))
    return rule, lambda x: setattr(boxes[0], "gain", x) if x != 1 else vars(boxes[0]).clear()


@adds_to(CHANGES)
def made_up_attribute():
    class Tree:
        def __init__(self, entries):
            self.entries = entries

        def __getattr__(self, name):
            return Tree(x) if isinstance(x := self.entries[name], dict) else x

    config = Tree({"optim": (inner := {"gain": 1.0})})
    return Of(lambda g: g * config.optim.gain), functools.partial(inner.__setitem__, "gain")


@adds_to(CHANGES)
def partial_and_default():
    def scaled(gains, g, config=Config(), *, power):  # noqa: B008
        return g * (gains[0] * config.gain) ** power

    rule = Of(functools.partial(scaled, [1.0], power=1))
    return rule, functools.partial(setattr, scaled.__defaults__[0], "gain")


@adds_to(CHANGES)
def operator_of_an_object():
    class Gain(Config):
        def __mul__(self, g):
            return g * self.gain

    gain = Gain()
    return Of(torch.no_grad()(lambda g: gain * g)), functools.partial(setattr, gain, "gain")


@adds_to(CHANGES)
def enum_member():
    Mode = enum.Enum("Mode", {"one": 1.0, "two": 2.0, "three": 3.0})
    box = types.SimpleNamespace(mode=Mode.one)
    return Of(lambda g: g * box.mode.value), lambda x: setattr(box, "mode", Mode(x))


@adds_to(CHANGES)
def modules_attribute():
    net = nn.Sequential(nn.Identity(), nn.LeakyReLU(1.0))
    return Of(net), functools.partial(setattr, net[1], "negative_slope")


@adds_to(CHANGES)
def users_module():
    class Net(Config, nn.Module):
        __init__ = nn.Module.__init__

        def forward(self, g):
            return g * self.gain

    nets = nn.ModuleList([Net()])
    rule = Of(lambda g: functools.reduce(lambda x, net: net(x), nets, g))
    return rule, functools.partial(setattr, nets[0], "gain")


@adds_to(CHANGES)
def library_method():
    inner = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ConstantLR(inner, 1.0)
    rule = Of(lambda g: g * scheduler.get_last_lr()[0])
    return rule, lambda x: setattr(scheduler, "_last_lr", [x])


@adds_to(CHANGES)
def argument_of_work_in_place():
    config = Config()

    def formula(g):
        (g := g.clone()).mul_(config.gain)
        return g

    return Of(formula), functools.partial(setattr, config, "gain")


@adds_to(CHANGES)
def pure_function():
    config = Config()
    tx = fo.pure(fo.stateless_with_tree_map(lambda u, p: u * config.gain))
    return tx, functools.partial(setattr, config, "gain")


@adds_to(CHANGES)
def stage_that_is_replaced():
    class Outer(fo.Stage):
        inner = fo.scale(1.0)

        def update(self, updates, state, params):
            return self.inner.update(updates, state, params)

    return (tx := Outer()), lambda x: setattr(tx, "inner", fo.scale(x))


@adds_to(CHANGES)
def stage_that_a_mask_reads():
    rule, put = attribute()
    masks = [
        fo.masked(fo.scale(k), lambda p, k=k: dict.fromkeys(p, rule.gain == k)) for k in (2, 3)
    ]
    return fo.chain(*masks), put


@adds_to(CHANGES)
def nested_functions():
    config = Config()

    def formula(g):
        def gain():
            return config.gain

        return sum(g * gain() for _ in range(1))

    return Of(formula), functools.partial(setattr, config, "gain")


@adds_to(CHANGES)
def entry_as_an_attribute():
    config = Dotted(optim=Dotted(gain=1.0))
    return Of(lambda g: g * config.optim.gain), functools.partial(config.optim.__setitem__, "gain")


@adds_to(CHANGES)
def hook():
    config, net = Config(), nn.Identity()
    net.register_forward_hook(lambda module, given, result: result * config.gain)
    return Of(net), functools.partial(setattr, config, "gain")


@adds_to(CHANGES)
def what_fills_a_local_list():
    config = Config()

    def formula(g):
        factors = []
        if config.step == 0:
            factors.append(config.gain)
        return g * factors[0]

    return Of(formula), functools.partial(setattr, config, "gain")


@adds_to(CHANGES)
def condition_of_an_early_return():
    config = Config()

    def gain():
        if config.gain == 2:
            return 5.0
        return 1.0

    return Of(lambda g: g * gain()), functools.partial(setattr, config, "gain")


@adds_to(CHANGES)
def field_of_a_stage_that_is_built_in_the_step():
    config = Config()

    class Gain(fo.Rule):
        def __init__(self, config):
            self.gain = config.gain * 2

        def update_leaf(self, grad, param, shared):
            return grad * self.gain

    tx = fo.inject_hyperparams(lambda lr, config: fo.chain(Gain(config), fo.scale(lr)))(1.0, config)
    return tx, functools.partial(setattr, config, "gain")


@adds_to(CHANGES)
def injected_factory():
    config = Config()

    @dataclass(frozen=True)
    class Gain(fo.Rule):
        config: Any

        def update_leaf(self, grad, param, shared):
            return grad * self.config.gain

    tx = fo.inject_hyperparams(lambda lr: fo.chain(Gain(config), fo.scale(lr)))(lr=1.0)
    return tx, functools.partial(setattr, config, "gain")


@adds_to(CHANGES)
def functions_attribute():
    def formula(g):
        return g * formula.gain

    formula.gain = 1.0
    return Of(formula), functools.partial(setattr, formula, "gain")


@adds_to(CHANGES)
def packed_array():
    gains = arrays.array("d", [1.0])
    return Of(lambda g: g * gains[0]), functools.partial(gains.__setitem__, 0)


@adds_to(CHANGES)
def context_variable():
    gain = contextvars.ContextVar("gain", default=1.0)
    return Of(lambda g: g * gain.get()), gain.set


@adds_to(CHANGES)
def weak_reference():
    reference = weakref.ref(config := Config())
    return Of(lambda g: g * reference().gain), functools.partial(setattr, config, "gain")


@adds_to(CHANGES)
def weak_proxy():
    proxy = weakref.proxy(config := Config())
    return Of(lambda g: g * proxy.gain), functools.partial(setattr, config, "gain")


@adds_to(CHANGES)
def getter():
    config, get = Config(), operator.attrgetter("gain")
    return Of(lambda g: g * get(config)), functools.partial(setattr, config, "gain")


@cases(CHANGES)
def test_a_change_is_seen_at_the_next_step(make):
    tx, put = make()
    run, moves = Run(fo.chain(tx, fo.scale(0.5))), []
    for value in (1.0, 2.0, 3.0, 1.0):
        put(value)
        moves += [run.checked(), run.checked()]
    assert moves[0] != moves[2] != moves[4]


@cases(CHANGES)
def test_the_key_follows_the_value(make):
    tx, put = make()
    chain = Guarded(tx)
    first = chain.current()
    assert chain.current() is first
    put(2.0)
    second = chain.current()
    assert (second.key, second.floats, second.tensors) != (first.key, first.floats, first.tensors)
    assert chain.current() is second


def test_a_global_that_is_looked_up_by_its_name_is_guarded(monkeypatch):
    run = Run(Of(lambda g: g * globals().get("GAIN", 1.0)))
    first = run.checked()
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert run.checked() != first


def test_the_environment_is_guarded(monkeypatch):
    run = Run(Of(lambda g: g * float(os.environ.get("FUNCOPT_TEST_GAIN", 1))))
    first = run.checked()
    monkeypatch.setenv("FUNCOPT_TEST_GAIN", "2")
    assert run.checked() != first


@pytest.mark.parametrize("on, off", [(True, False), (Config(), None)])
def test_a_mask_sees_a_parameters_attribute_change(on, off):
    run = Run(fo.freeze(lambda p: {k: bool(getattr(x, "frozen", False)) for k, x in p.items()}))
    for value in (off, on, off, on):
        run.params["a"].frozen, before = value, run.params["a"].clone()
        assert torch.equal(run.fused()["a"], before) == (value is on)


def test_a_new_default_dtype_is_seen():
    run = Run(Of(lambda g: g * (torch.ones(()) + 1e-10 - 1) * 1e10))
    first = run.checked()
    try:
        torch.set_default_dtype(torch.float64)
        grads = fo.tree.map(torch.Tensor.float, leaves())
        moved, _ = run.step(fo.tree.zeros_like(run.params), grads, run.state)
    finally:
        torch.set_default_dtype(torch.float32)
    assert first == [0, 0] and moved["a"].round().tolist() == [1, -2]


def test_a_new_tensor_at_every_step_is_refused_if_each_needs_a_trace():
    box, generator = types.SimpleNamespace(gain=torch.ones(())), torch.Generator()
    run = Run(Of(lambda g: g * box.gain * torch.rand(2, generator=generator)))
    for _ in range(8):
        run.fused()
        box.gain = box.gain + 1
    run.refused(r"`box\.gain`.*took a new value")


def test_an_error_that_a_formula_catches_decides_its_trace():
    @dataclass(frozen=True)
    class Inverse(fo.Rule):
        decay: float

        def update_leaf(self, grad, param, shared):
            try:
                return grad * (1 / (1 - self.decay))
            except ZeroDivisionError:
                return grad

    assert [Run(Inverse(x)).checked()[0] for x in (1.0, 0.5, 1.0)] == [1, 2, 1]


def test_a_memo_of_constants_serves_later_traces_and_eager_steps():
    memo, eye, weights = {}, functools.cache(lambda n: torch.eye(n) * 2), torch.tensor([1, 3])

    @dataclass(frozen=True)
    class Remembering(fo.Rule):
        gain: float

        def update_leaf(self, grad, param, shared):
            if self.gain not in memo:
                memo[self.gain] = weights.to(grad.dtype) * self.gain + torch.tensor([1.0, 2.0])
            return grad @ eye(2).T * memo[self.gain]

    for tx in (Remembering(2.0), fo.chain(fo.scale(1.0), Remembering(2.0))):
        run = Run(tx)
        assert run.fused()["a"].tolist() == [7, -34]
        assert run.checked() == run.checked() == [6, -32]


@pytest.mark.parametrize("kept", [torch.abs, torch.norm])
def test_a_memo_of_a_steps_values_is_refused(kept):
    memo = {}
    run = Run(Of(lambda g: g / memo.setdefault("first", kept(g))))
    with pytest.raises(ValueError, match=r"Of uses a tensor .* kept in Python.*state"):
        run.fused(), run.fused()


def test_going_back_finds_the_trace():
    frozen, traces = set(), []
    run = Run(fo.freeze(lambda p: traces.append(1) or {name: name in frozen for name in p}))
    for step in range(20):
        frozen ^= {"a"}
        traces.clear()
        before = run.params["a"].clone()
        assert torch.equal(run.fused()["a"], before) == ("a" in frozen)
        assert bool(traces) == (step < 2)


OPTIMIZERS = {
    "chain": lambda model, tx: fo.Optimizer(model, tx(0.5)),
    "factory": lambda model, tx: fo.Optimizer(model, tx, lr=0.5),
    "in backward": lambda model, tx: fo.Optimizer(model, tx(0.5), in_backward=True),
}


@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_optimizers_see_an_attribute_and_a_masks_set(build):
    (rule, put), frozen = attribute(), set()
    model = nn.ParameterDict({name: torch.zeros(1) for name in "ab"})
    optimizer = build(
        model,
        lambda lr: fo.chain(rule, fo.sgd(lr), fo.freeze(lambda p: {n: n in frozen for n in p})),
    )
    for change in (lambda: None, lambda: put(4.0), lambda: frozen.add("a"), frozen.clear):
        change()
        optimizer.zero_grad()
        (model["a"] + model["b"]).sum().backward()
        optimizer.step()
    assert (model["a"].item(), model["b"].item()) == (-4.5, -6.5)


@pytest.mark.parametrize("options", [{}, {"fused": False}, {"in_backward": True}], ids=str)
def test_an_optimizer_follows_a_rule_whose_rate_it_drives(options):
    @dataclass
    class Descent(fo.Rule):
        lr: float
        gain: float = 1.0
        properties = fo.Properties(rate="lr")

        def update_leaf(self, grad, param, shared):
            return -self.lr * self.gain * grad

    model, rule, moves = nn.ParameterDict({"a": torch.zeros(1)}), Descent(1.0), []
    optimizer = fo.Optimizer(model, fo.masked(rule, fo.match("a")), **options)
    group, own = optimizer.param_groups[0], vars(rule)
    for holder, name, x in [(own, "lr", 1.0), (group, "lr", 2), (own, "gain", 3), (own, "lr", 4.0)]:
        holder[name], before = x, model["a"].item()
        optimizer.zero_grad()
        model["a"].sum().backward()
        optimizer.step()
        moves.append(before - model["a"].item())
    assert moves == [1, 2, 6, 12] and group["lr"] == 4


def test_a_formula_may_reach_its_own_optimizer_or_step():
    model, trainer = nn.ParameterDict({"a": torch.zeros(1)}), types.SimpleNamespace()
    rule = Of(lambda g: g * vars(trainer)["optimizer"].param_groups[0]["lr"] * bool(trainer.step))
    trainer.optimizer = fo.Optimizer(model, fo.chain(rule, fo.sgd(1.0)))
    trainer.step, model["a"].grad = fo.fuse(rule), torch.ones(1)
    for rate in (1.0, 2.0, 3.0):
        trainer.optimizer.param_groups[0]["lr"] = rate
        trainer.optimizer.step()
    assert model["a"].item() == -14


def test_autocast_is_seen_when_it_is_turned_on_or_off():
    class Mixing(fo.Stage):
        def update(self, updates, state, params):
            return fo.tree.map(lambda u: (u @ torch.full((2, 2), 1 / 3)).float(), updates), state

    run, moves = Run(Mixing()), []
    for is_on in (False, True, False):
        with torch.autocast("cpu", enabled=is_on):
            moves.append(run.checked())
    assert moves[1] != pytest.approx(moves[0], rel=1e-4)


def test_a_value_that_changes_at_every_step_is_refused():
    tx, put = attribute()
    run = Run(tx)
    for step in range(8):
        put(2.0 + step)
        run.checked()
    put(99.0)
    run.refused(r"`self\.gain`, which Gain\(\) reads, took a new value.*0-d tensor")
    run.checked()  # it has stopped changing


@pytest.mark.parametrize("make, period", [(attribute, 2), (rebound_tensor, 1)])
def test_a_value_of_each_epoch_or_a_new_tensor_is_never_refused(make, period):
    tx, put = make()
    run = Run(tx)
    for step in range(12 * period):
        put(2.0 + step // period)
        run.checked()


# Each gives a formula that changes state and uses it, and the place to be named.
STATEFUL = []


@adds_to(STATEFUL)
def counter():
    class Counting(fo.Rule):
        t = 0

        def update_leaf(self, grad, param, shared):
            self.t += 1
            return grad / self.t

    return Counting(), "self.t"


@adds_to(STATEFUL)
def counter_in_a_frozen_field():
    @dataclass(frozen=True)
    class Counting(fo.Rule):
        t: float = 1.0

        def update_leaf(self, grad, param, shared):
            object.__setattr__(self, "t", self.t + 1)
            return grad / self.t

    return Counting(), "self.t"


@adds_to(STATEFUL)
def counter_in_a_closure():
    t = 0

    def formula(g):
        nonlocal t
        t += 1
        return g / t

    return Of(formula), "t"


@adds_to(STATEFUL)
def counter_that_is_swapped():
    config = Config()

    def formula(g):
        old, config.step = config.step, config.step + 1
        return g * old

    return Of(formula), "config.step"


@adds_to(STATEFUL)
def counter_that_is_also_named():
    config = Config()

    def formula(g):
        config.step = t = config.step + 1
        return g / t

    return Of(formula), "config.step"


@adds_to(STATEFUL)
def history():
    seen = []

    def formula(g):
        seen.append(1)
        return g / len(seen)

    return Of(formula), "seen"


@adds_to(STATEFUL)
def iterator():
    gains = itertools.count(1)
    return Of(lambda g: g * next(gains)), "gains"


@adds_to(STATEFUL)
def python_draw():
    return Of(lambda g: g * random.random()), "random"


@adds_to(STATEFUL)
def imported_draw():
    def formula(g):
        from random import gauss

        return g * gauss(0, 1)

    return Of(formula), "random"


@adds_to(STATEFUL)
def numpy_draw():
    return Of(lambda g: g * np.random.rand()), "np.random"


@adds_to(STATEFUL)
def mask_that_draws():
    rng = np.random.default_rng(0)
    return fo.freeze(lambda p: {name: bool(rng.random() < 0.5) for name in p}), "rng"


@cases(STATEFUL)
def test_state_that_a_formula_changes_and_uses_is_refused(make):
    tx, place = make()
    run = Run(tx)
    for _ in range(2):
        run.refused(rf"`{place}`, but its code is traced once.*state")


def test_a_flag_that_a_stage_turns_is_right_and_then_refused():
    class Turning(fo.Stage):
        is_on = False

        def update(self, updates, state, params):
            self.is_on = not self.is_on
            return fo.tree.scale(float(self.is_on), updates), state

    run = Run(Turning())
    assert run.fused()["a"].tolist() == [2, -4]
    run.refused("both changes and uses `self.is_on`")


def test_a_first_step_that_differs_is_not_repeated():
    class SkipsOne(fo.Stage):
        gain = None

        def update(self, updates, state, params):
            gain, self.gain = self.gain or 0.0, 1.0
            return fo.tree.scale(gain, updates), state

    for _ in range(2):
        run = Run(SkipsOne())
        assert [run.fused()["a"][0].item() for _ in range(4)] == [1, 2, 3, 4]


class Trainer:
    def __init__(self):
        self.step, self.losses, self.batches = 0, [], itertools.count()
        self.frozen, self.config = {"b"}, {"gain": 2.0, "step": 0}
        self.model = nn.ModuleDict({"a": nn.LayerNorm(2), "b": Noisy()})

    def advance(self):
        self.step += 1
        self.config["step"] = self.model["b"].step = self.step
        self.losses.append(random.random())

    def mask(self, params):
        return {name: self.is_frozen(name) for name in params}

    def is_frozen(self, name):
        return name in self.frozen

    def report(self, message):
        if self.step % 100 == 0:
            logger.info("%s: %s", self.step, message)


class Noisy(nn.Module):
    step = 0

    def forward(self, x):
        return x * random.random() * self.step


# Each takes a trainer, much of which changes at every step, and gives a chain that is not affected.
ORDINARY = []


@adds_to(ORDINARY)
def bound_method(trainer):
    return fo.freeze(trainer.mask)


@adds_to(ORDINARY)
def named_modules(trainer):
    def mask(params):
        def is_norm(module):
            return isinstance(module, nn.LayerNorm) and not isinstance(module, Noisy)

        norms = {name for name, module in trainer.model.named_modules() if is_norm(module)}
        return {name: name in norms for name in params}

    return fo.adamw(0.1, weight_decay=0.5, mask=mask)


@adds_to(ORDINARY)
def other_entries_of_a_config(trainer):
    def formula(g, calls=[]):  # noqa: B006
        calls.append(1)
        config = trainer.config
        return g * config["gain"] * trainer.config.get("gain", 1.0) * getattr(trainer, "gain", 1)

    return Of(formula)


class Dotted(dict):
    __getattr__ = dict.__getitem__


@adds_to(ORDINARY)
def entries_as_attributes(trainer):
    trainer.config = Dotted(trainer.config)
    return Of(lambda g: g * trainer.config.gain)


@adds_to(ORDINARY)
def entry_that_raises(trainer):
    class Unfinished(collections.UserDict):
        def __missing__(self, key):
            return 2.0

        def __iter__(self):
            raise NotImplementedError

    config = Unfinished()
    return Of(lambda g: g * config["gain"])


@adds_to(ORDINARY)
def logs(trainer):
    def formula(g):
        logger.debug("step %d", trainer.step)
        logging.getLogger("other").debug(f"{trainer.losses[-1]:.3f}" if g.ndim else trainer.step)
        if trainer.step % 10 == 0 and g.ndim:
            print(trainer.step, end="")
        trainer.report("traced")
        return g * 2

    return Of(formula)


@adds_to(ORDINARY)
def tallies(trainer):
    count, shapes = 0, collections.Counter()
    by_shape, note = collections.defaultdict(list), [].append

    @dataclass
    class Tallying(fo.Rule):
        seen: list = field(default_factory=list)
        calls: int = 0
        total = 0

        def update_leaf(self, grad, param, shared):
            nonlocal count
            count += 1
            self.calls = self.calls + 1
            type(self).total += 1
            self.seen.append(grad.shape)
            shapes[grad.shape] += 1
            shapes["all"] = shapes.get("all", 0) + 1
            note(1)
            by_shape[grad.shape].append(1)
            by_shape.setdefault("all", []).append(1)
            if self.calls == 1:
                logger.info("first")
            return grad * 2

    return Tallying()


@adds_to(ORDINARY)
def tallies_by_calls(trainer):
    ticks, shapes = itertools.count(), collections.Counter()

    @dataclass(frozen=True)
    class Tallying(fo.Rule):
        calls: int = 0

        def update_leaf(self, grad, param, shared):
            next(ticks)
            shapes.update([grad.shape])
            object.__setattr__(self, "calls", self.calls + 1)
            return grad * 2

    return Tallying()


@adds_to(ORDINARY)
def number_with_the_name_of_a_method(trainer):
    inner = types.SimpleNamespace(step=torch.neg)
    return Of(lambda g: inner.step(g) * len(trainer.frozen))


@adds_to(ORDINARY)
def function_that_is_picked_by_name(trainer):
    trainer.name = "tanh"
    return Of(lambda g: getattr(torch, trainer.name)(g))


@adds_to(ORDINARY)
def memos(trainer):
    class Remembering(fo.Rule):
        def __init__(self):
            self.gains, self.root, self.has_warned = {}, None, False

        @functools.cached_property
        def half(self):
            return 0.5

        def update_leaf(self, grad, param, shared):
            if grad.shape not in self.gains:
                self.gains[grad.shape] = factorial(grad.numel())
            if self.root is None:
                self.root = math.sqrt(2)
            if not self.has_warned:
                self.has_warned = True
                with warnings.catch_warnings(record=True):
                    warnings.simplefilter("always")
                    warnings.warn("once", stacklevel=1)
            return grad * self.gains[grad.shape] * self.root * self.half

    return Remembering()


@functools.lru_cache
def factorial(n):
    return n * factorial(n - 1) if n else 1


@adds_to(ORDINARY)
def libraries_that_keep_count(trainer):
    spy, events = mock.MagicMock(wraps=torch.abs), queue.Queue()

    def formula(g):
        events.put(g.shape)
        return spy(g)

    return Of(formula)


@adds_to(ORDINARY)
def odd_tensors(trainer):
    trainer.model["c"] = nn.LazyLinear(2)
    trainer.model.register_buffer("table", torch.eye(2).to_sparse())
    return fo.freeze(lambda p: {name: name in dict(trainer.model.named_children()) for name in p})


@adds_to(ORDINARY)
def patterns(trainer):
    pattern = re.compile("a|c")
    return fo.freeze(lambda p: {n: bool(pattern.match(n) and re.search(".", n)) for n in p})


@adds_to(ORDINARY)
def draws_that_do_not_vary(trainer):
    return Of(lambda g: g * (random.random() if g.ndim > 9 else random.Random(0).random()))


@adds_to(ORDINARY)
def rule_with_a_network(trainer):
    return Of(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)).requires_grad_(False))


@adds_to(ORDINARY)
def code_that_runs_as_written(trainer):
    def now(*_):
        return trainer.step

    def scaled(updates, state, params):
        return fo.tree.scale(now(), updates), state

    class Whole(fo.Rule):
        elementwise = False

        def update_leaf(self, grad, param, shared):
            return grad / trainer.step

    plain = fo.GradientTransformation(lambda params: fo.EmptyState(), scaled)
    return fo.chain(
        plain,
        Whole(),
        fo.stateless(lambda updates, _: fo.tree.scale(1 / now(), updates)),
        fo.scale_by_schedule(lambda _: 1 / now()),
        fo.add_decayed_weights(fo.join_schedules([fo.constant_schedule(0.1), now], [99])),
        fo.snapshot("now", now),
        fo.monitor({"then": now, "all": Of(lambda g: g * now())}),
        fo.conditionally_transform(fo.scale(2.0), lambda _: now() % 2 == 0),
        fo.inject_hyperparams(lambda lr: fo.chain(plain, fo.scale(lr / now())))(lr=1.0),
        fo.inject_hyperparams(fo.scale)(lambda _: 1 / now()),
        fo.MultiSteps(fo.scale(1.0), lambda _: min(now(), 1)),
    )


@cases(ORDINARY)
def test_ordinary_code_is_not_refused_or_traced_again(make):
    (trainer := Trainer()).advance()
    traces = []
    run = Run(fo.chain(make(trainer), Of(lambda g: traces.append(1) or g)))
    for step in range(12):
        trainer.advance()
        if step > 9:
            run.checked()
        else:
            traces.clear()
            run.fused()
            assert step < 2 or not traces


def test_a_factory_may_hold_a_stage_with_a_counter():
    steps = itertools.count(1)
    model = nn.ParameterDict({"a": torch.zeros(1)})
    model["a"].grad = torch.ones(1)

    def counting():
        return fo.stateless_with_tree_map(lambda u, p: u * next(steps))

    for options in ({"lr": 1.0}, {"name": "none is live"}):
        make = {
            "lr": lambda lr: fo.chain(counting(), fo.scale(lr)),
            "name": lambda name: counting(),
        }[next(iter(options))]
        optimizer = fo.Optimizer(model, make, **options)
        for _ in range(10):
            optimizer.step()
    assert model["a"].item() == sum(range(21))


def test_explain_says_what_can_go_stale():
    run = Run(Of(lambda g: g * GAIN))
    run.fused()
    assert "can go stale: it reads `GAIN`." in run.step.explain()
