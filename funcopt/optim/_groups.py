"""The parameter groups of a finished chain: one for each rate stage."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from funcopt._base import compat, numerics
from funcopt._base.compat.optim import writes_to
from funcopt._base.pytrees import Tree
from funcopt._core.properties import TRANSPARENT
from funcopt._core.protocol import Context, GradientTransformation
from funcopt._core.recipes import frozen
from funcopt._core.wrapper import Wrapper
from funcopt.optim._checks import Group
from funcopt.optim._knobs import Knob
from funcopt.schedules._base import value_at

SETTINGS = ("weight_decay", "betas", "momentum", "eps")
# Schedulers multiply "initial_lr". If it were 0, one that fights a warm-up could not be noticed.
_NEARLY_ZERO = 1e-30


@dataclass
class Tie:
    """A group's parameters, its rate stage's knob if it has one, and what it last showed."""

    names: list[str]
    rate: Any
    shown: Any = None
    writes: int = 0

    @property
    def is_driven(self) -> bool:
        """Whether the group's "lr" is a setting. Otherwise it only reports."""
        return not self.names or (self.rate is not None and self.rate.is_constant)

    def first_settings(self) -> Group:
        if self.is_driven:
            return {"lr": self.rate.given} if self.names else {"lr": self.shown, "param_names": []}
        start = numerics.zero_count("cpu")
        self.shown = 1.0 if self.rate is None else float(value_at(self.rate.given, start))
        return {"lr": self.shown, "initial_lr": self.shown or _NEARLY_ZERO}

    def check_report(self, group: Group, state: Tree) -> None:
        """Make sure that nobody has tried to change a rate that only reports."""
        lr = group["lr"]
        if lr is not self.shown or (isinstance(lr, Tensor) and writes_to(lr) != self.writes):
            own = 1.0 if self.rate is None else float(self.rate.last_used(state))
            # A constant scheduler writes the first rate again and again, which asks for nothing.
            harmless = own, group.get("initial_lr", own)
            if not any(math.isclose(float(lr), x, rel_tol=1e-6) for x in harmless):
                raise _fight(self.rate, float(lr))

    def report(self, group: Group, state: Tree) -> None:
        """Show a schedule's last rate: as a number on the CPU, else as a tensor, with no sync."""
        if self.rate is not None:
            group["lr"] = self.shown = as_shown(self.rate.last_used(state))
            self.writes = writes_to(self.shown) if isinstance(self.shown, Tensor) else 0

    def knobs(self, key: str, knobs: list[Knob]) -> list[list[Knob]]:
        """For each number of a setting, the knobs that reach these parameters."""
        own = [knob for knob in knobs if not knob.names.isdisjoint(self.names)]
        key = "b1" if key == "momentum" and all(knob.key != key for knob in own) else key
        return [
            [x for x in own if x.key == k] for k in (("b1", "b2") if key == "betas" else (key,))
        ]


def as_shown(x: Any) -> Any:
    return x if not isinstance(x, Tensor) else x.item() if compat.is_readable(x) else x.clone()


def _fight(rate: Knob | None, lr: float) -> RuntimeError:
    if rate is None:
        reason = "these parameters pass through no rate stage that it could reach"
        remedy = "End their chain with scale_by_learning_rate(rate)"
    else:
        reason = f"the chain has its own schedule, {rate.given!r}"
        remedy = "Give the chain a constant rate"
    return RuntimeError(
        f"A scheduler or an assignment set param_groups[i]['lr'] to {lr:g}, but {reason}. "
        f"{remedy}, or drop the scheduler (for Hugging Face's Trainer, pass "
        "lr_scheduler_type='constant')."
    )


class ReportingGroup(dict[str, Any]):
    """A group that answers for `SETTINGS` until they are set, since old checkpoints lack them."""

    report: Callable[[str], Any]

    def __missing__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def get(self, key: str, default: Any = None) -> Any:  # type: ignore[override]
        value = self.report(key) if key in SETTINGS and key not in self else None
        return super().get(key, default) if value is None else value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)


@frozen
class WithEmptyGroups(Wrapper):
    """`inner`, for which `Optimizer` also shows groups with no parameters, as a scheduler expects.

    Attributes:
        rates: The rate of each, by its index among all the groups.
    """

    inner: GradientTransformation
    rates: dict[int, float]
    State = object
    _before = TRANSPARENT

    def __repr__(self) -> str:
        return repr(self.inner)

    def _init(self, params: Tree) -> Tree:
        return self.inner._init(params)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        return ctx.run(self.inner, updates, state, params)


def tie_groups(
    tx: GradientTransformation, names: list[str], rates: list[Knob], held: set[str]
) -> list[Tie]:
    """Give each parameter to one rate stage, so that a scheduler scales its update only once.

    Where stages overlap, constant rates win, then the stage with more parameters, then the later.
    """
    ranked = sorted(range(len(rates)), key=lambda i: (rates[i].is_constant, len(rates[i].names), i))
    free, chosen = set(names), []
    for index in reversed(ranked):
        if rates[index].names and rates[index].names <= free:
            chosen.append(index)
            free -= rates[index].names
    members: dict[int | None, set[str]] = {i: set(rates[i].names) for i in sorted(chosen)}
    if chosen:  # no rate moves a frozen parameter, so any group will do
        members[min(chosen)] |= free & held
        free -= held
    members[None] = free
    ties = [
        Tie([n for n in names if n in own], None if i is None else rates[i])
        for i, own in members.items()
        if own
    ]
    for stage in tx._walk():
        for index, rate in stage.rates.items() if isinstance(stage, WithEmptyGroups) else ():
            ties.insert(index, Tie([], None, rate))
    return ties
