"""What a walk over a chain finds: its key, its inputs, and whether its trace can go stale."""

import dataclasses
import functools
import gc
import logging
import math
import time
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest
import torch
from torch import nn

import funcopt as fo
from funcopt._engine.guards import Walk
from tests.registry import entries
from tests.support.engine import clipped_adamw
from tests.support.users_stages import Config, Of, gain_of

logger = logging.getLogger(__name__)
GAIN = 1.0
CHANGES = []


@pytest.mark.parametrize("entry", entries("fuse"), ids=str)
def test_a_built_in_chain_has_one_key(entry):
    first, second = Walk(entry.make()), Walk(entry.make())
    assert (first.key, first.floats, first.shareable) == (second.key, second.floats, True)
    copy, objects = first.with_values([x / 2 for x in first.floats], ())
    assert Walk(copy).floats == [x / 2 for x in first.floats]
    assert [*map(type, objects)] == [*map(type, second.objects)]


def test_a_chain_of_built_in_stages_has_no_guard():
    rate = fo.warmup_cosine_decay_schedule(0.1, 1.0, 2, 9)
    masked = fo.inject_hyperparams(fo.adamw)(torch.tensor(0.1), mask=~fo.match("*bias"))
    walk = Walk(fo.apply_if_finite(fo.chain(clipped_adamw(rate), masked), 3))
    assert (walk.guards, walk.stale) == ([], {})


def test_floats_are_inputs_unless_they_are_special():
    first, second = Walk(clipped_adamw(0.25)), Walk(clipped_adamw(0.5))
    assert first.key == second.key
    assert [(x, y) for x, y in zip(first.floats, second.floats) if x != y] == [(0.25, 0.5)]
    special = [Walk(fo.clip(x)).key for x in (1.0, 0.0, math.inf)]
    assert len(set(special)) == 3


def anew(gain=2.0, power=1, field=0.5, other=0.5):
    @dataclass(frozen=True)
    class Scaled(fo.Rule):
        field: float
        other: float
        fn: Any

        def update_leaf(self, grad, param, shared):
            return self.fn(self.times(grad, self.field) + self.times(grad, self.other)) ** power

        def times(self, grad, factor):
            return grad * factor

    return Scaled(field, other, functools.partial(lambda a, g: g * gain + a, 1.5))


def test_code_that_is_made_anew_has_an_equal_key():
    assert Walk(anew()).key == Walk(anew(field=0.25)).key
    assert Walk(anew(field=0.25)).floats == [0.25, 0.5]
    others = anew(), anew(gain=3.0), anew(gain=2), anew(power=2), anew(power=True), anew(other=0.0)
    assert len({Walk(tx).key for tx in others}) == len(others)


def test_floats_that_a_copy_cannot_replace_are_in_the_key():
    def twice(gain):
        inner = fo.scale(gain)
        return fo.chain(inner, Of(lambda g: inner.update(g, fo.EmptyState())[0]))

    assert Walk(twice(2.0)).key != Walk(twice(3.0)).key


def test_tensors_are_keyed_by_their_form_and_aliasing():
    def walk(x, y):
        return Walk(Of(lambda g: g * x + y))

    x, y = torch.ones(2), torch.ones(2)
    assert walk(x, y).key == walk(y + 1, x + 1).key
    assert [*map(id, walk(x, y).tensors)] == [id(x), id(y)]
    pairs = (x, y), (x, x), (x, y.double()), (x, y[:1]), (x, torch.ones(4)[::2])
    assert len({walk(*pair).key for pair in pairs}) == len(pairs)


def test_a_key_keeps_nothing_alive():
    def build():
        net, config, gain = nn.Linear(2, 2), Config(), torch.ones(2)

        class Holding(fo.Rule):
            def update_leaf(self, grad, param, shared):
                return net(grad) * gain_of(config) * gain

        tx = fo.chain(Holding(), fo.stateless(lambda u, p: gain), fo.scale(gain[0]))
        return Walk(tx).key, [weakref.ref(x) for x in (net, net.weight, config, gain, Holding, tx)]

    key, references = build()
    gc.collect()
    assert key and [reference() for reference in references] == [None] * 6


class Pair(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Bounds:
    pair: Pair


def helper(g, bound):
    return torch.nn.functional.hardtanh(g, -bound, bound) / math.sqrt(2)


@dataclass(frozen=True)
class Safe(fo.Rule):
    gain: float
    bounds: Bounds

    def update_leaf(self, grad, param, shared):
        rule = dataclasses.replace(self, gain=2 * self.gain)
        return helper(grad, self.bounds.pair.high) * rule.gain / fo.tree.norm([grad])


def appends(g):
    CHANGES.append(g)


@pytest.mark.parametrize(
    "tx, reason, shareable",
    [
        (Safe(2.0, Bounds(Pair(0.0, 1.0))), None, True),
        (fo.freeze(lambda p: {name: name.endswith("bias") for name in p}), None, True),
        (fo.stateless(lambda u, p: time.time()), None, True),
        (Of(lambda g: g * GAIN), "reads `GAIN`", True),
        (fo.freeze({"a": True}), None, True),
        (Of(appends), "has a side effect on `CHANGES`", True),
        (Of(lambda g: g * time.time()), "calls `time.time`, which is not known to be pure", False),
        (Of(lambda g: g * eval("GAIN")), "calls `eval`, which is not known to be pure", False),
    ],
)
def test_whether_a_trace_can_go_stale(tx, reason, shareable):
    walk = Walk(fo.chain(fo.scale(2.0), tx))
    assert list(walk.stale.values()) == [(tx, reason)] * (reason is not None)
    assert walk.shareable == shareable


def test_a_walk_ends_where_objects_are_made_up_without_end():
    class Fresh:
        def __get__(self, holder, kind):
            return Node()

    class Node:
        next = Fresh()

    node = Node()
    assert not Walk(Of(lambda g: g if node.next else -g)).shareable


def test_naming_special_methods_leads_nowhere():
    walk = Walk(Of(lambda g: g * len(math.__repr__() + GAIN.__str__() + logger.__format__(""))))
    assert len(walk.guards) < 30
