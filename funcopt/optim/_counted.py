"""The stage under `funcopt.optim`'s classes, which reads each group's options from vectors.

One small kernel works out all the bias corrections, and a leaf's kernel reads its entries, so no
number of groups or of different counts adds a kernel or a trace.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Params, Tree, Updates
from funcopt._core import Properties, Stage, describe, own_counts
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


@describe(step="counter")
class CountedState(NamedTuple):
    """The run's count, and by the name of a slot, a dict of the leaves that have it."""

    step: Tensor
    slots: dict[str, dict[int, Any]]


@frozen
class Counted(Stage):
    """It takes dicts of leaves. `leaves` has each one's place in `forms` and in the vectors."""

    formula: Formula
    forms: tuple[Form, ...]
    leaves: dict[int, tuple[int, int]]
    options: tuple[Tensor, ...]
    properties = Properties(skips_none=True, per_leaf=True)
    _takes_rows = True  # the front end has refused what is not lazy

    @property
    def elementwise(self) -> bool:  # type: ignore[override]
        return self.formula.elementwise

    def __repr__(self) -> str:
        return type(self.formula).__name__.removesuffix("Formula")

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        own, step = own_counts.beside(state.step), numerics.safe_increment(state.step)
        count = own.own() + 1 if own is not None and own.is_apart else step
        options = dict(zip(self.formula.numbers, self.options))
        shared = self.formula.shared(options, numerics.widen(count))
        entries = {name: vector.unbind() for name, vector in shared.items()}
        moves, slots = dict.fromkeys(updates), {k: dict(x) for k, x in state.slots.items()}
        for place, form in enumerate(self.forms):
            names = [n for n, x in updates.items() if x is not None and self.leaves[n][0] == place]
            given = {k: {n: x[self.leaves[n][1]] for n in names} for k, x in entries.items()}
            given |= self.formula.of_leaves(given, slots.get(self.formula.product, {}))
            on_leaves = functools.partial(_on_leaves, form, given, params)
            kept = [slots[k] for k in self.formula.slots(form)]
            rows = on_leaves(self.formula.update_leaf, {n: updates[n] for n in names}, *kept)
            own, *new = pytrees.unzip(rows, 1 + len(kept))
            moves.update(self.formula.finished(form, dict(zip(names, own)), on_leaves))
            for into, column in zip(kept, new):
                into.update(zip(names, column))
        return moves, CountedState(step, slots)


def _on_leaves(form: Form, given: Values, params: Values, fn: Any, xs: Values, *slots: Any) -> Any:
    """`fn(form, options, x, param, *slots)` for each leaf of `xs`."""
    columns = [[x[n] for n in xs] for x in (xs, params, *given.values(), *slots)]
    return each(functools.partial(_on_leaf, fn, form, list(given)), *columns)


def _on_leaf(fn: Any, form: Form, names: list[str], grad: Tensor, param: Tensor, *rest: Any) -> Any:
    given, slots = dict(zip(names, rest)), rest[len(names) :]
    wide = [grad, *[numerics.cast(x, grad.dtype) for x in (param, *slots)]]
    if grad.is_complex():  # torch treats the two parts as two parameters
        parts = [[x.real for x in wide], [x.imag for x in wide]]
        update, *new = map(torch.complex, *[fn(form, given, *part) for part in parts])
    else:
        update, *new = fn(form, given, *wide)
    return update, *[numerics.cast(x, old.dtype) for x, old in zip(new, slots)]


@frozen
class Stored(Wrapper):
    """`Counted` on packed slots, and then the rounding.

    torch's layout has no place for their draws, so the sum of the counts seeds both.
    """

    inner: Counted
    bits: int
    rounding: str
    carry: str | None
    State = CountedState
    elementwise = True
    _before = TRANSPARENT

    def __repr__(self) -> str:
        return f"{self.inner!r}(state_bits={self.bits}, rounding={self.rounding!r})"

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        counts = own_counts.beside(state.step).own()
        draws = counts.sum(dtype=torch.int32)
        names, places = list(updates), dict.fromkeys(range(max(updates)))
        updates, params = places | updates, places | params  # a leaf draws by its place among all
        coded = Coded(self.inner, self.bits, 0)
        updates, (_, new) = ctx.run(coded, updates, CompactState(draws, state), params)
        if self.rounding == "stochastic":
            seed = RoundStochasticallyState(draws, numerics.as_key(0, draws.device))
            updates, _ = ctx.run(round_stochastically(0), updates, seed, params)
        elif held := new.slots.get(self.carry):
            carries = {name: held.get(name, pytrees.MaskedNode()) for name in updates}
            owed = CompensateRoundingState(carries, counts)
            updates, (carries, _) = ctx.run(compensate_rounding(), updates, owed, params)
            new = CountedState(new.step, new.slots | {self.carry: {n: carries[n] for n in held}})
        return {name: updates[name] for name in names}, new
