"""Tying each entry of `param_groups` to a rate stage."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from funcopt import _compat, _numerics
from funcopt._compat.optim import writes_to
from funcopt._torch_optim.rates import Rate
from funcopt.schedules._base import value_at

Group = dict[str, Any]

_OTHER_SETTINGS = frozenset(("weight_decay", "betas", "momentum", "eps"))

# Schedulers multiply "initial_lr". If it were 0, one that fights a warm-up could not be noticed.
_NEARLY_ZERO = 1e-30


@dataclass
class Tie:
    """A group's parameters, the index of its rate stage if it has one, and what it last showed."""

    names: list[str]
    rate: int | None
    shown: Any = None
    writes: int = 0

    def first_settings(self, rates: list[Rate]) -> Group:
        rate = None if self.rate is None else rates[self.rate]
        if rate is not None and rate.is_constant:
            return {"lr": rate.given}
        start = _numerics.zero_count("cpu")
        self.shown = 1.0 if rate is None else float(value_at(rate.given, start))
        return {"lr": self.shown, "initial_lr": self.shown or _NEARLY_ZERO}

    def take_rate(self, group: Group, rates: list[Rate], leaves: list[Any]) -> None:
        """Hand the group's rate to its stage, or make sure that nobody has tried to change it."""
        if not _OTHER_SETTINGS.isdisjoint(group):
            raise ValueError(
                f"A parameter group was given {sorted(_OTHER_SETTINGS.intersection(group))}, but "
                "only its 'lr' reaches the chain. Pass the others to the chain, as schedules, as "
                "0-d tensors that you fill, or through inject_hyperparams."
            )
        rate, lr = None if self.rate is None else rates[self.rate], group["lr"]
        if rate is not None and rate.is_constant:
            rate.write(lr, leaves)
        elif lr is not self.shown or (isinstance(lr, Tensor) and writes_to(lr) != self.writes):
            own = 1.0 if rate is None else float(rate.last_used(leaves))
            # A constant scheduler writes the first rate again and again, which asks for nothing.
            harmless = own, group.get("initial_lr", own)
            if not any(math.isclose(float(lr), x, rel_tol=1e-6) for x in harmless):
                raise _fight(rate, float(lr))

    def show_rate(self, group: Group, rates: list[Rate], leaves: list[Any]) -> None:
        """Report a schedule's last rate: as a number on the CPU, else as a tensor, with no sync."""
        if self.rate is not None and not rates[self.rate].is_constant:
            record = rates[self.rate].last_used(leaves)
            if _compat.is_readable(record):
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


def tie_groups(names: list[str], rates: list[Rate], held: set[str]) -> list[Tie]:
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
    return [Tie([n for n in names if n in own], index) for index, own in members.items() if own]
