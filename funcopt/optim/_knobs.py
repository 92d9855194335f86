"""Finding the rates and other settings of a finished chain, and making them changeable."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from funcopt._base import checks, pytrees
from funcopt._base.descriptions import fields_of
from funcopt._base.pytrees import Tree
from funcopt._core import Rule
from funcopt._core.combine import SetToZero
from funcopt._core.protocol import BaseStage, GradientTransformation
from funcopt._core.recipes import changed, frozen
from funcopt._core.wrapper import Wrapper, rebuilt
from funcopt._stages.decay import Decay
from funcopt._stages.scaling import ScaleByRate
from funcopt._stages.sgd import Trace
from funcopt._stages.wrappers.inject import Injected
from funcopt.schedules._base import value_at

_SETTINGS = ("weight_decay", "momentum", "b1", "b2", "eps")


@dataclass(eq=False)
class Knob:
    """A stage's rate, whose `key` is "lr", or another of its hyperparameters.

    Attributes:
        stage: Its number, counting children first, and `name`, what it calls this.
        given: The user's number, tensor or schedule.
        in_state: Whether the stage reads it from its state, and not from an attribute.
        is_live: Whether a tensor in its place is all that a new value needs. A stage other than a
            rule may have worked more out from it.
        path: To the leaf of the state that holds or records it, or else counts for its schedule.
        names: The parameters that the stage sees.
    """

    key: str
    stage: int
    name: str
    given: Any
    in_state: bool = False
    is_live: bool = True
    path: Any = None
    names: set[str] = field(default_factory=set)

    @property
    def is_constant(self) -> bool:
        return not callable(self.given)

    def last_used(self, state: Tree) -> Any:
        if self.path is None:
            return self.given
        leaf = pytrees.at(state, self.path)
        return leaf if leaf.is_floating_point() else value_at(self.given, leaf.clamp_min(1) - 1)


def _knobs_of(stage: Any, number: int) -> list[Knob]:
    if isinstance(stage, Injected):
        names = "learning_rate", "lr", *[inner.properties.rate for inner in stage.inner._walk()]
        rate = next((name for name in names if name in stage.injected), None)
        own: Any = {name: "lr" if name == rate else name for name in (rate, *_SETTINGS)}
        return [Knob(own[k], number, k, x, True) for k, x in stage.injected.items() if k in own]
    found = []
    if (name := None if isinstance(stage, Wrapper) else stage.properties.rate) is not None:
        is_plain = not isinstance(stage, BaseStage)  # its rate is in the state
        found.append(Knob("lr", number, name, None if is_plain else _rate(stage, name), is_plain))
    if isinstance(stage, Decay) or fields_of(getattr(stage, "State", None), "slot"):
        for key, name in (
            [("momentum", "decay")] if isinstance(stage, Trace) else zip(*[_SETTINGS] * 2)
        ):
            x = vars(stage).get(name)
            if isinstance(x, float | Tensor) or (isinstance(stage, Decay) and x is not None):
                found.append(Knob(key, number, name, x, is_live=isinstance(stage, Rule)))
    return found


def _rate(stage: Any, name: str) -> Any:
    if name not in vars(stage):
        raise ValueError(
            f"The properties of {stage!r} name the rate {name!r}, but it has no such attribute. "
            "Name one of its dataclass's fields."
        )
    return checks.rate(name, getattr(stage, name))


def with_tensors(tx: GradientTransformation, live: Mapping[Knob, Tensor]) -> GradientTransformation:
    """The chain with these tensors for the attributes that the knobs stand for."""
    numbers = itertools.count()

    def change(stage: Any) -> Any:
        number, repeat = next(numbers), stage.properties.follows_rate
        own = {knob.name: x for knob, x in live.items() if knob.stage == number}
        rates = (
            [knob for knob in live if knob.key == "lr" and knob.stage < number] if repeat else ()
        )
        if rates and _repeats(_rate(stage, repeat), last := max(rates, key=lambda x: x.stage)):
            own[repeat] = live[last]
        return changed(stage, **own) if own else stage

    return rebuilt(tx, change)  # type: ignore[no-any-return]


def _repeats(told: Any, rate: Knob) -> bool:
    both_numbers = isinstance(told, float) and isinstance(rate.given, float)
    return bool(told == rate.given) if both_numbers else told is rate.given


def _witness(stage: Any, state: Any, knob: Knob) -> Tensor | None:
    """The leaf of a stage's state for `Knob.path`."""
    name = knob.name
    if isinstance(stage, Injected):
        return state.hyperparams[name]
    if knob.in_state:
        held = state.get(name) if isinstance(state, dict) else getattr(state, name, None)
        scalar = isinstance(held, Tensor) and held.ndim == 0 and held.is_floating_point()
        if held is None or not scalar or name in fields_of(type(state), "record"):
            raise ValueError(
                f"The properties of {stage!r} name the rate {name!r}, but its state has no such "
                "floating 0-d tensor, or only a record of it. Keep the rate in the state, and read "
                "it from there."
            )
        knob.given = 1.0 if held.is_meta else held.item()
        return held
    if isinstance(stage, ScaleByRate):
        return state.learning_rate
    if knob.is_constant:
        return None
    if not (counters := fields_of(type(state), "counter")):
        raise ValueError(f"{stage!r} has a schedule, but no count. Give its `State` a counter.")
    return getattr(state, counters[0])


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


def located(
    tx: GradientTransformation,
    params: dict[str, Tensor],
    init: Callable[[GradientTransformation], Tree],
) -> tuple[Tree, list[Knob], set[str]]:
    """`init(tx)`, the knobs of `tx`, and the parameters that it freezes."""
    names, numbers = {id(p): name for name, p in params.items()}, itertools.count()
    knobs: list[Knob] = []
    held: set[str] = set()

    def watch(stage: Any) -> Any:
        knobs.extend(own := _knobs_of(stage, next(numbers)))

        def look(part: Tree, state: Any) -> None:
            # Below a wrapper that repacks the parameters they cannot be told apart.
            found = [names.get(id(p)) for p in pytrees.leaves(part)]
            seen: Any = {*params} if None in found else set(found)
            held.update(seen if isinstance(stage, SetToZero) else ())
            for knob in own:
                knob.names, knob.path = seen, _witness(stage, state, knob)

        return _Watched(stage, look) if own or isinstance(stage, SetToZero) else stage

    state = init(rebuilt(tx, watch))
    leaves, spec = pytrees.flatten(state)
    positions = {id(x): i for i, x in enumerate(leaves)}
    for knob in [knob for knob in knobs if knob.path is not None]:
        knob.path = pytrees.path_to(spec, positions[id(knob.path)])
    return state, knobs, held
