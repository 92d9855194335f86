"""The stage under `funcopt.optim`'s classes, in which each leaf has its own count and options.

These lie in vectors. One small kernel works out all the leaves' bias corrections, and a leaf's
kernel reads its entries, so no number of groups or of different counts adds a kernel or a trace.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Params, Tree, Updates
from funcopt._core import GradientTransformation, Properties, Stage, describe
from funcopt._core.properties import TRANSPARENT
from funcopt._core.protocol import Context
from funcopt._core.recipes import frozen
from funcopt._core.wrapper import Wrapper
from funcopt._stages.common import each
from funcopt._stages.rounding import (
    CompensateRoundingState,
    RoundStochasticallyState,
    compensate_rounding,
    round_stochastically,
)
from funcopt._stages.wrappers.compact import Coded, CompactState
from funcopt.optim._formulas import Form, Formula, Values
from funcopt.optim._storage import Storage


@describe(counts="counter")
class CountedState(NamedTuple):
    """Each leaf's count, and for each name of a slot a list with None where a leaf lacks it."""

    counts: Tensor
    slots: dict[str, list[Any]]


@frozen
class Counted(Stage):
    """It takes lists of leaves, a vector for each option, and one that is 1 for each gradient."""

    formula: Formula
    forms: tuple[Form, ...]
    form_of_leaf: bytes  # a place in `forms`
    properties = Properties(skips_none=True, per_leaf=True)

    def __repr__(self) -> str:
        return type(self.formula).__name__.removesuffix("Formula")

    def update(
        self, updates: Updates, state: Any, params: Params, *, options: Values, present: Tensor
    ) -> tuple[Updates, Any]:
        counts = state.counts + present
        shared = self.formula.shared(options, numerics.widen(counts))
        entries = {name: list(vector.unbind()) for name, vector in shared.items()}
        moves, slots = [None] * len(updates), dict(state.slots)
        for place, form in enumerate(self.forms):
            names = self.formula.slots(form)
            rows = each(
                functools.partial(self._on_leaf, form, list(entries)),
                [grad if own == place else None for grad, own in zip(updates, self.form_of_leaf)],
                params,
                *entries.values(),
                *[state.slots[name] for name in names],
            )
            own, *columns = pytrees.unzip(rows, 1 + len(names))
            moves = pytrees.overlay(own, moves)
            slots.update({k: pytrees.overlay(new, slots[k]) for k, new in zip(names, columns)})
        return moves, CountedState(counts, slots)

    def _on_leaf(
        self, form: Form, names: list[str], grad: Tensor, param: Tensor, *rest: Tensor
    ) -> Any:
        given, slots = dict(zip(names, rest)), rest[len(names) :]
        wide = [numerics.cast(x, grad.dtype) for x in (param, *slots)]
        update, *new = self.formula.update_leaf(form, given, grad, *wide)
        return update, *[numerics.cast(x, old.dtype) for x, old in zip(new, slots)]


@frozen
class Stored(Wrapper):
    """`Counted` on packed slots, and then the rounding. The sum of the counts seeds both."""

    inner: Counted
    storage: Storage
    State = CountedState
    _before = TRANSPARENT

    def __repr__(self) -> str:
        return f"{self.inner!r}(state_bits={self.storage.bits}, rounding={self.storage.rounding!r})"

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        draws = state.counts.to(torch.int32).sum(dtype=torch.int32)
        coded = Coded(self.inner, self.storage.bits, 0)
        updates, (_, new) = ctx.run(coded, updates, CompactState(draws, state), params)
        if self.storage.rounding == "stochastic":
            seed = RoundStochasticallyState(draws, numerics.as_key(0, draws.device))
            updates, _ = ctx.run(round_stochastically(0), updates, seed, params)
        elif (carry := self.storage.carry) in new.slots:
            owed = CompensateRoundingState(new.slots[carry], state.counts)
            updates, (carries, _) = ctx.run(compensate_rounding(), updates, owed, params)
            new = CountedState(new.counts, new.slots | {carry: carries})
        return updates, new


@frozen
class Scaled(Wrapper):
    """Does a `GradScaler`'s part: it divides by `grad_scale`, and skips the step if `found_inf`.

    `clip` is never skipped, so that it records the norm that was not finite.
    """

    stages: tuple[GradientTransformation, GradientTransformation]
    State = tuple
    _takes = ("grad_scale", "found_inf")
    _before = TRANSPARENT

    def __repr__(self) -> str:
        return f"chain{self.stages!r}"

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        (clip, counted), scale, found = self.stages, *map(ctx.extra.get, self._takes)
        if scale is not None:
            updates = tree.scale(1 / numerics.widen(scale.reshape(())), updates)
        updates, record = ctx.run(clip, updates, state[0], params)
        guarded = Context(ctx.extra, None if found is None else found.reshape(()) == 0)
        updates, counts = guarded.run(counted, updates, state[1], params)
        return updates, (record, counts)
