"""Tying each entry of `param_groups` to a rate stage."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from funcopt._base import compat, numerics, pytrees
from funcopt._base.compat.optim import writes_to
from funcopt._base.pytrees import Tree
from funcopt._core.properties import TRANSPARENT
from funcopt._core.protocol import Context, GradientTransformation
from funcopt._core.recipes import frozen
from funcopt._core.wrapper import Wrapper
from funcopt.optim._group_checks import Group
from funcopt.optim._rates import Rate
from funcopt.optim._reports import SETTINGS
from funcopt.schedules._base import value_at

# Schedulers multiply "initial_lr". If it were 0, one that fights a warm-up could not be noticed.
_NEARLY_ZERO = 1e-30


@dataclass
class Tie:
    """A group's parameters, the index of its rate stage if it has one, and what it last showed."""

    names: list[str]
    rate: int | None
    shown: Any = None
    writes: int = 0

    def is_driven(self, rates: list[Rate]) -> bool:
        """Whether the group's "lr" is a setting. Otherwise it only reports."""
        return not self.names or (self.rate is not None and rates[self.rate].is_constant)

    def first_settings(self, rates: list[Rate]) -> Group:
        rate = None if self.rate is None else rates[self.rate]
        if not self.names:
            return {"lr": self.shown, "param_names": []}
        if rate is not None and rate.is_constant:
            return {"lr": rate.given}
        start = numerics.zero_count("cpu")
        self.shown = 1.0 if rate is None else float(value_at(rate.given, start))
        return {"lr": self.shown, "initial_lr": self.shown or _NEARLY_ZERO}

    def take_rate(self, group: Group, rates: list[Rate], leaves: list[Any]) -> None:
        """Hand the group's rate to its stage, or make sure that nobody has tried to change it."""
        if not SETTINGS.isdisjoint(group):
            raise ValueError(
                f"A parameter group was given {sorted(SETTINGS.intersection(group))}, but "
                "only its 'lr' reaches the chain. For live options, pass a factory, as in "
                "Optimizer(params, funcopt.adamw, lr=1e-3), or use inject_hyperparams."
            )
        rate, lr = None if self.rate is None else rates[self.rate], group["lr"]
        if self.is_driven(rates):
            if rate is not None:
                rate.write(lr, leaves)
        elif lr is not self.shown or (isinstance(lr, Tensor) and writes_to(lr) != self.writes):
            own = 1.0 if rate is None else float(rate.last_used(leaves))
            # A constant scheduler writes the first rate again and again, which asks for nothing.
            harmless = own, group.get("initial_lr", own)
            if not any(math.isclose(float(lr), x, rel_tol=1e-6) for x in harmless):
                raise _fight(rate, float(lr))

    def take_saved(self, group: Group, saved: Group, is_record: bool | None, binding: Any) -> None:
        """Take a checkpoint's settings, once its state is loaded. A report is no setting."""
        driven = self.is_driven(binding.rates)
        if is_record is None:
            is_record = self._was_record(group, saved, binding) if driven else True
        if is_record == driven:  # a constant rate on one side, and a schedule on the other
            saved.pop("initial_lr", None)
        if is_record or not driven:
            saved.pop("lr", None)
        group.update(saved)

    def _was_record(self, group: Group, saved: Group, binding: Any) -> bool:
        """Version 1 does not say. A schedule's "lr" is, to the bit, the state's last rate."""
        rate, lr = None if self.rate is None else binding.rates[self.rate], saved.get("lr")
        if lr is None or rate is None or rate.position is None:
            return False
        last = binding.leaves[rate.position]
        if last.is_meta or float(lr) != float(last) or float(lr) == float(group["lr"]):
            return False
        if "initial_lr" in saved:
            if float(saved["initial_lr"]) != float(group.get("initial_lr") or group["lr"]):
                return True
            if "initial_lr" in group:  # a scheduler that starts where the saved one did
                return False
        warnings.warn(
            f"The checkpoint sets the rate of {pytrees.some(self.names, 3)} to {float(lr):g}. If "
            "that is only where a schedule in its chain had got to, set param_groups[i]['lr'].",
            stacklevel=4,
        )
        return False

    def show_rate(self, group: Group, rates: list[Rate], leaves: list[Any]) -> None:
        """Report a schedule's last rate: as a number on the CPU, else as a tensor, with no sync."""
        if self.rate is not None and not rates[self.rate].is_constant:
            record = rates[self.rate].last_used(leaves)
            if compat.is_readable(record):
                group["lr"] = self.shown = record.item()
            else:
                group["lr"] = self.shown = record.clone()
                self.writes = writes_to(self.shown)


def _fight(rate: Rate | None, lr: float) -> RuntimeError:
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
    tx: GradientTransformation, names: list[str], rates: list[Rate], held: set[str]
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
    ties = [Tie([n for n in names if n in own], index) for index, own in members.items() if own]
    for stage in tx._walk():
        for index, rate in stage.rates.items() if isinstance(stage, WithEmptyGroups) else ():
            ties.insert(index, Tie([], None, rate))
    return ties
