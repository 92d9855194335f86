"""Letting loggers read a finished chain's decay and momentum from its groups."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from funcopt._stages.decay import Decay
from funcopt._stages.sgd import Trace
from funcopt._stages.wrappers.inject import Injected
from funcopt.schedules._base import value_at

_NAMES = ("weight_decay", "momentum", "b1", "b2", "eps")
SETTINGS = frozenset(("weight_decay", "betas", "momentum", "eps"))


class Report(NamedTuple):
    """A hyperparameter of the stage that gets `names`.

    `leaf` is the leaf of the state that holds it or counts for its schedule, and later its
    position.
    """

    key: str
    names: set[str]
    given: Any
    leaf: Any


def has_reports(stage: Any) -> bool:
    return isinstance(stage, Injected | Trace) or not vars(stage).keys().isdisjoint(_NAMES)


def reports_of(stage: Any, state: Any, names: set[str]) -> list[Report]:
    if isinstance(stage, Injected):
        return [Report(k, names, None, x) for k, x in state.hyperparams.items() if k in _NAMES]
    given = {"momentum": stage.decay} if isinstance(stage, Trace) else vars(stage)
    if isinstance(stage, Decay) and callable(stage.weight_decay):
        return [Report("weight_decay", names, stage.weight_decay, state.count)]
    return [
        Report(k, names, given[k], None) for k in _NAMES if isinstance(given.get(k), float | Tensor)
    ]


def reported(key: str, names: list[str], reports: list[Report], leaves: list[Any]) -> Any:
    """The value in the first stage that gets any of `names`, or None."""

    def find(key: str) -> Any:
        found = next((x for x in reports if x.key == key and not x.names.isdisjoint(names)), None)
        if found is None or found.leaf is None:
            return found and found.given
        leaf = leaves[found.leaf]
        value = leaf if found.given is None else value_at(found.given, leaf.clamp_min(1) - 1)
        return value.item() if value.is_cpu else value.clone()

    if key == "betas":
        betas = find("b1"), find("b2")
        return None if any(x is None for x in betas) else betas
    choices = [find(key), find("b1") if key == "momentum" else None, None if key == "eps" else 0.0]
    return next((x for x in choices if x is not None), None)


class ReportingGroup(dict[str, Any]):
    """A group that answers for `SETTINGS` with no such keys, which old checkpoints lack."""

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
