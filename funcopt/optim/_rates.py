"""Finding a chain's learning rates, and making the constant ones changeable."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.descriptions import fields_of
from funcopt._base.pytrees import Tree
from funcopt._core.combine import SetToZero
from funcopt._core.protocol import BaseStage, GradientTransformation
from funcopt._core.recipes import changed, frozen
from funcopt._core.wrapper import Wrapper, rebuilt
from funcopt._engine.guards.origins import package
from funcopt._engine.runtime.donation import is_unchanged
from funcopt._stages.scaling import ScaleByRate
from funcopt._stages.wrappers.inject import Injected
from funcopt.optim._reports import Report, has_reports, reports_of
from funcopt.schedules._base import value_at


@dataclass
class Rate:
    """A rate stage, and where its rate is kept.

    Attributes:
        given: The user's number, tensor or schedule.
        live: The tensor from which the stage reads a constant rate, unless that is in the state.
        position: The leaf of the state that holds or records the rate, or else counts the steps.
            A rule with a constant rate may have none.
        names: The parameters that the stage sees.
        written: The number that the stage last got.
    """

    given: Any
    live: Tensor | None = None
    position: Any = None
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
            target.copy_(numerics.moved(value.reshape(()), target.device, target.dtype))
            self.written = None
        elif self.written is None or value != self.written:
            target.fill_(checks.non_negative("lr", value))
            self.written = value


def _rate_name(stage: Any) -> str | None:
    if isinstance(stage, Injected):
        names = "learning_rate", "lr", *[inner.properties.rate for inner in stage.inner._walk()]
        return next((name for name in names if name in stage.injected), None)
    return None if isinstance(stage, Wrapper) else stage.properties.rate


def _attribute(stage: Any, name: str) -> Any:
    if name not in vars(stage):
        raise ValueError(
            f"The properties of {stage!r} name the rate {name!r}, but it has no such attribute. "
            "Name one of its dataclass's fields."
        )
    return checks.rate(name, getattr(stage, name))


def with_tensor_rates(
    tx: GradientTransformation, device: Any
) -> tuple[GradientTransformation, list[Rate]]:
    """The chain with a tensor for each constant rate, and a `Rate` for each of its rate stages."""
    rates: list[Rate] = []

    def change(stage: Any) -> Any:
        name, repeat = _rate_name(stage), stage.properties.follows_rate
        if name is None:
            if repeat and rates and _repeats(_attribute(stage, repeat), rates[-1]):
                return changed(stage, **{repeat: rates[-1].live})
        elif isinstance(stage, Injected):
            rates.append(Rate(stage.injected[name]))
        elif not isinstance(stage, BaseStage):
            rates.append(Rate(None))  # it is in the state, which `init_and_locate` makes
        else:
            rates.append(rate := Rate(_attribute(stage, name)))
            if rate.is_constant:
                rate.live = numerics.as_scalar(rate.given, numerics.widest_dtype(device), device)
                return changed(stage, **{name: rate.live})
        return stage

    return rebuilt(tx, change), rates


class Copies:
    """The copies that hold the tensor rates of users' stages, whose attributes may yet change."""

    def __init__(self, given: GradientTransformation, made: GradientTransformation) -> None:
        pairs = [(a, b) for a, b in zip(given._walk(), made._walk()) if a is not b]
        self._pairs = [(a, b, dict(vars(a))) for a, b in pairs if not _is_frozen(a)]

    def follow(self) -> list[tuple[Tensor, Any]]:
        """Pass on what has been set since. Returns each rate's tensor that has a new value."""
        rates = []
        for stage, copy, seen in self._pairs:
            for name in seen.keys() - vars(stage).keys():
                del seen[name]
                vars(copy).pop(name, None)
            for name, x in vars(stage).items():
                if name in seen and is_unchanged(seen[name], x):
                    continue
                if name == stage.properties.rate and isinstance(vars(copy)[name], Tensor):
                    rates.append((vars(copy)[name], checks.rate(name, x)))
                else:
                    vars(copy)[name] = x
                seen[name] = x
        return rates


def _is_frozen(stage: Any) -> bool:
    is_ours = package(type(stage)) == "funcopt"
    return is_ours or getattr(vars(type(stage)).get("__dataclass_params__"), "frozen", False)


def _repeats(told: Any, rate: Rate) -> bool:
    both_numbers = isinstance(told, float) and isinstance(rate.given, float)
    return rate.live is not None and (told == rate.given if both_numbers else told is rate.given)


def _witness(stage: Any, name: str, state: Any, rate: Rate) -> Tensor | None:
    """The leaf of a stage's state for `Rate.position`."""
    if isinstance(stage, Injected):
        return state.hyperparams[name]
    if not isinstance(stage, BaseStage):
        held = state.get(name) if isinstance(state, dict) else getattr(state, name, None)
        scalar = isinstance(held, Tensor) and held.ndim == 0 and held.is_floating_point()
        if held is None or not scalar or name in fields_of(type(state), "record"):
            raise ValueError(
                f"The properties of {stage!r} name the rate {name!r}, but its state has no such "
                "floating 0-d tensor, or only a record of it. Keep the rate in the state, and read "
                "it from there."
            )
        rate.given = 1.0 if held.is_meta else held.item()
        return held
    if isinstance(stage, ScaleByRate):
        return state.learning_rate
    counters = fields_of(type(state), "counter")
    if not counters and not rate.is_constant:
        raise ValueError(f"{stage!r} has a schedule, but no count. Give its `State` a counter.")
    return getattr(state, counters[0]) if counters else None


@frozen
class _Watched(Wrapper):
    """Shows `look` what a stage's `init` gets and gives, through whatever masks surround it."""

    inner: GradientTransformation
    look: Callable[[Tree, Any], None]
    elementwise = True

    def __post_init__(self) -> None:
        pass  # the order was checked when the user built the chain

    def _init(self, params: Tree) -> Tree:
        state = self.inner._init(params)
        self.look(params, state)
        return state


def init_and_locate(
    tx: GradientTransformation, params: dict[str, Tensor], rates: list[Rate]
) -> tuple[Tree, set[str], list[Report]]:
    """`tx.init(params)`, the parameters that `tx` freezes, and its reports. It locates `rates`."""
    names = {id(p): name for name, p in params.items()}
    held: set[str] = set()
    records: list[tuple[Rate, Tensor]] = []
    reports: list[Report] = []
    waiting = iter(rates)

    def among(part: Tree) -> set[str]:
        # Below a wrapper that repacks the parameters they cannot be told apart.
        leaves = pytrees.leaves(part)
        return {names[id(p)] for p in leaves} if all(id(p) in names for p in leaves) else {*params}

    def watch(stage: Any) -> Any:
        if isinstance(stage, SetToZero):
            return _Watched(stage, lambda part, _: held.update(among(part)))
        watched = stage
        if has_reports(stage):
            watched = _Watched(
                stage, lambda part, own: reports.extend(reports_of(stage, own, among(part)))
            )
        if (name := _rate_name(stage)) is None:
            return watched
        rate = next(waiting)

        def look(part: Tree, state: Any) -> None:
            rate.names = among(part)
            if (leaf := _witness(stage, name, state, rate)) is not None:
                records.append((rate, leaf))

        return _Watched(watched, look)

    state = rebuilt(tx, watch).init(params)
    positions = {id(x): i for i, x in enumerate(pytrees.leaves(state))}
    for rate, record in records:
        rate.position = positions[id(record)]
    return (
        state,
        held,
        [x._replace(leaf=None if x.leaf is None else positions[id(x.leaf)]) for x in reports],
    )
