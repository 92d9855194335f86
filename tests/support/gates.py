"""Windows and guards as users write them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import funcopt as fo


@fo.describe(calls="counter")
class PairState(NamedTuple):
    calls: Any
    total: Any


@dataclass(frozen=True)
class SilentPairs(fo.Rule):
    """Releases the sum of every two updates, and says no more than that it is a window."""

    State = PairState
    properties = fo.Properties(accumulates=True)

    def update_leaf(self, grad, param, shared, total):
        total, closes = total + grad, shared % 2 == 0
        return torch.where(closes, total, 0), torch.where(closes, 0, total)


def is_even(before, after):
    return after.calls % 2 == 0


class Pairs(SilentPairs):
    properties = fo.Properties(accumulates=True, stepped=is_even)


@fo.describe(skipped="counter")
class SkipState(NamedTuple):
    skipped: Any
    inner_state: Any


@dataclass(frozen=True)
class UnlessNaN(fo.Stage):
    inner: Any
    properties = fo.Properties(guards=True, stepped=lambda old, new: old.skipped == new.skipped)

    def init(self, params):
        return SkipState(torch.zeros((), dtype=torch.int32), self.inner.init(params))

    def update(self, updates, state, params):
        sound = fo.tree.norm(updates).isfinite()
        moves, inner = fo.cond(
            sound,
            lambda: self.inner.update(updates, state.inner_state, params),
            lambda: (fo.tree.zeros_like(updates), state.inner_state),
        )
        return moves, SkipState(state.skipped + ~sound, inner)


def hidden(tx):
    """A user's wrapper, which says nothing of the stage that it calls."""
    return fo.GradientTransformation(
        lambda params: {"own": tx.init(params)},
        lambda updates, state, params: _boxed(*tx.update(updates, state["own"], params)),
    )


def _boxed(updates, state):
    return updates, {"own": state}
