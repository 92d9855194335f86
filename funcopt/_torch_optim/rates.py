"""Finding a chain's learning rates, and making the constant ones changeable.

A built-in stage that uses the learning rate keeps it in a field named `rate`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from funcopt import _checks, _numerics, _trees
from funcopt._combine import SetToZero
from funcopt._core import GradientTransformation, Stage, frozen
from funcopt._rule import Rule
from funcopt._trees import Tree
from funcopt._wrappers.inject import Injected
from funcopt.schedules._base import value_at


@dataclass
class Rate:
    """A rate stage, and where its rate is kept.

    Attributes:
        given: The user's number, tensor or schedule.
        live: The tensor from which the stage reads a constant rate, unless that is in the state.
        position: The leaf of the state that holds or records the rate, or else counts the steps.
        names: The parameters that the stage sees.
        written: The number that the stage last got.
    """

    given: Any
    live: Tensor | None = None
    position: int = -1
    names: set[str] = field(default_factory=set)
    written: Any = None

    @property
    def is_constant(self) -> bool:
        return not callable(self.given)

    def last_used(self, leaves: list[Any]) -> Tensor:
        leaf = leaves[self.position]
        return leaf if leaf.is_floating_point() else value_at(self.given, leaf.clamp_min(1) - 1)

    def write(self, value: Any, leaves: list[Any]) -> None:
        target = leaves[self.position] if self.live is None else self.live
        if isinstance(value, Tensor):
            target.copy_(_numerics.moved(value.reshape(()), target.device, target.dtype))
            self.written = None
        elif self.written is None or value != self.written:
            target.fill_(_checks.non_negative("lr", value))
            self.written = value


def _changed(stage: Any, **fields: Any) -> Any:
    """A copy that still prints as the user's call. `copy.copy` would repeat that call."""
    new = object.__new__(type(stage))
    vars(new).update(vars(stage), **fields)
    return new


def _rebuilt(stage: Any, change: Callable[[Any], Any]) -> Any:
    """The chain with `change` applied to each stage, children first."""
    if stage._children() and not isinstance(stage, Injected):  # which builds its inner at each step
        children = tuple(_rebuilt(child, change) for child in stage._children())
        fields = {"inner": children[0]} if hasattr(stage, "inner") else {"stages": children}
        stage = _changed(stage, **fields)
    return change(stage)


def _injected_rate(stage: Any) -> str | None:
    injected = stage.injected if isinstance(stage, Injected) else ()
    return next((name for name in ("learning_rate", "lr") if name in injected), None)


def enliven(tx: GradientTransformation, device: Any) -> tuple[GradientTransformation, list[Rate]]:
    """The chain with a tensor for each constant rate, and a `Rate` for each of its rate stages."""
    rates: list[Rate] = []

    def change(stage: Any) -> Any:
        if (name := _injected_rate(stage)) is not None:
            rates.append(Rate(stage.injected[name]))
        elif _applies_a_rate(stage):
            rates.append(rate := Rate(stage.rate))
            if rate.is_constant:
                rate.live = _numerics.as_scalar(rate.given, _numerics.widest_dtype(device), device)
                return _changed(stage, rate=rate.live)
        elif rates and rates[-1].live is not None and _repeats(stage, rates[-1].given):
            return _changed(stage, rate=rates[-1].live)
        return stage

    return _rebuilt(tx, change), rates


def _applies_a_rate(stage: Any) -> bool:
    own = isinstance(stage, Stage) and not isinstance(stage, Rule) and not hasattr(stage, "inner")
    return own and hasattr(stage, "rate")


def _repeats(stage: Any, rate: Any) -> bool:
    """Whether a built-in stage was told another's rate, as in `schedule_free` and `fromage`."""
    told = getattr(stage, "rate", None) if type(stage).__module__.startswith("funcopt.") else None
    return told is rate or (isinstance(told, float) and isinstance(rate, float) and told == rate)


@frozen
class _Watched(Stage):
    """Shows `look` what a stage's `init` gets and gives, through whatever masks surround it."""

    inner: GradientTransformation
    look: Callable[[Tree, Any], None]

    def _init(self, params: Tree) -> Tree:
        state = self.inner._init(params)
        self.look(params, state)
        return state


def init_and_locate(
    tx: GradientTransformation, params: dict[str, Tensor], rates: list[Rate]
) -> tuple[Tree, set[str]]:
    """`tx.init(params)`, and the parameters that `tx` freezes. Fills in where each rate is."""
    names = {id(p): name for name, p in params.items()}
    held: set[str] = set()
    records: list[tuple[Rate, Tensor]] = []
    waiting = iter(rates)

    def among(part: Tree) -> set[str]:
        # Below a wrapper that repacks the parameters they cannot be told apart.
        leaves = _trees.leaves(part)
        return {names[id(p)] for p in leaves} if all(id(p) in names for p in leaves) else {*params}

    def watch(stage: Any) -> Any:
        if isinstance(stage, SetToZero):
            return _Watched(stage, lambda part, _: held.update(among(part)))
        name = _injected_rate(stage)
        if name is None and not _applies_a_rate(stage):
            return stage
        rate = next(waiting)

        def look(part: Tree, state: Any) -> None:
            rate.names = among(part)
            own = getattr(state, "learning_rate", state.count)
            records.append((rate, own if name is None else state.hyperparams[name]))

        return _Watched(stage, look)

    state = _rebuilt(tx, watch).init(params)
    positions = {id(x): i for i, x in enumerate(_trees.leaves(state))}
    for rate, record in records:
        rate.position = positions[id(record)]
    return state, held
