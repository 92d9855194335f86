"""Stages that change no update, and keep measurements of them in the state."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import Scalar
from funcopt._base.pytrees import Tree
from funcopt._core import EmptyState, Field, GradientTransformation, MaskedNode, describe
from funcopt._core.properties import WATCHES
from funcopt._core.protocol import ANY_EXTRA, BaseStage, Context, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._distributed import layout as _layout
from funcopt._stages.averaging import ema
from funcopt._stages.common import as_gradients
from funcopt._stages.wrappers.functions import only
from funcopt.tree import _leafwise

_REASON = "a measure is a user's function"


def _map(fn: Callable[[Any], Any], tree: Tree) -> Tree:
    leaves, spec = pytrees.flatten(tree)
    return pytrees.unflatten(spec, [MaskedNode() if x is None else fn(x) for x in leaves])


def _copy(x: Any) -> Tensor:
    """A measurement for the state. Pending sums are done, so that its placements never change."""
    if _layout.is_partial(x):
        x = _layout.redistribute(x, _layout.summed_placements(x))
    return x.detach().clone() if isinstance(x, Tensor) else torch.tensor(x)


def _recorded(name: str, measurement: Tree, old: Tree) -> Tree:
    """A measurement in the form of the last. Where it is None, the last one stays."""
    leaves, spec = pytrees.flatten(measurement)
    olds = pytrees.line_up(spec, old, "the first measurement", f"the measurement {name!r}")
    news = [
        None if x is None else numerics.moved(_copy(x), o.device, o.dtype)
        for x, o in zip(leaves, olds)
    ]
    for new, last in zip(news, olds):
        if new is not None and new.shape != last.shape:
            raise ValueError(
                f"The measurement {name!r} has shape {tuple(new.shape)}, but at `init` it had "
                f"{tuple(last.shape)}. A state cannot change, so give it one shape at every step."
            )
    return pytrees.unflatten(spec, pytrees.overlay(news, olds))


class _Measuring(BaseStage):
    _as_written = ("measure", "stages")

    def _shown(self) -> dict[str, Any]:
        return {"calls_user_code": True}


@describe(measurement="record")
class SnapshotState(NamedTuple):
    """The last measurement, under its name."""

    measurement: dict[str, Any]


@frozen
class Snapshot(_Measuring):
    name: str
    measure: Callable[[Tree], Tree]
    State = SnapshotState
    properties = WATCHES

    def _init(self, params: Tree) -> Tree:
        return self.State({self.name: _map(_copy, self.measure(as_gradients(params)))})

    def _take(self, updates: Tree, old: Tree) -> Tree:
        return _recorded(self.name, self.measure(updates), old)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        new = _leafwise.callback(_REASON, self._take, updates, state.measurement[self.name])
        return updates, self.State({self.name: new})


def _check_name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` has the name {value!r}. Pass a string.")
    return value


@factory
def snapshot(
    measure_name: str, measure: Annotated[Callable[[Tree], Tree], checks.function]
) -> GradientTransformation:
    """Keep `measure(updates)` in the state, where `tree.get(state, measure_name)` finds it.

    Before the first step it holds the measure of the parameters.

    >>> tx, params = fo.chain(fo.sgd(0.1), fo.snapshot("size", fo.global_norm)), [torch.ones(2)]
    >>> _, state = tx.update([torch.tensor([30.0, 40.0])], tx.init(params))
    >>> fo.tree.get(state, "size")
    tensor(5.)
    """
    return Snapshot(_check_name("measure_name", measure_name), measure)


@frozen
class Measure(_Measuring):
    """A stage whose result is a measurement, smoothed by `average` if there is one."""

    measure: Callable[[Tree], Tree]
    average: GradientTransformation | None
    State = tuple

    def _taken(self, updates: Tree) -> Tree:
        leaves, spec = pytrees.flatten(self.measure(updates))
        leaves = [None if x is None else _copy(x) for x in leaves]
        if self.average is not None:
            leaves = [None if x is None else numerics.promote(x) for x in leaves]
        return pytrees.unflatten(spec, leaves)

    def _init(self, params: Tree) -> Tree:
        if self.average is None:
            return EmptyState()
        return EmptyState(), self.average._init(self._taken(as_gradients(params)))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        measurement = _leafwise.callback(_REASON, self._taken, updates)
        if self.average is None:
            return measurement, state
        measurement, new = ctx.run(self.average, measurement, state[1], None)
        return measurement, (EmptyState(), new)


@factory
def measure_with_ema(
    measure: Annotated[Callable[[Tree], Tree], checks.function],
    decay: Scalar,
    debias: bool = True,
    accumulator_dtype: torch.dtype | None = None,
) -> GradientTransformation:
    """A measure for `monitor`: the `ema`, with these arguments, of `measure(updates)`.

    >>> tx = fo.monitor({"size": fo.measure_with_ema(fo.global_norm, 0.5)})
    >>> state = tx.init([torch.ones(1)])
    >>> for size in (6.0, 3.0):
    ...     _, state = tx.update([torch.tensor([size])], state)
    >>> state.measurements
    {'size': tensor(4.)}
    """
    return Measure(measure, ema(decay, debias, accumulator_dtype))


@describe(measurements="record", measure_states=Field("inner", raw=True))
class MonitorState(NamedTuple):
    """The last measurements by name, which are zeros before the first step, and their states."""

    measurements: dict[str, Any]
    measure_states: tuple[Any, ...]


def _measured(
    stage: GradientTransformation, updates: Tree, state: Tree, params: Tree, extra: dict[str, Any]
) -> tuple[Tree, Tree]:
    """A stage's result, which here need not have the structure of the updates."""
    if isinstance(stage, BaseStage):
        return stage._run(updates, state, params, Context(extra))
    return stage._functions[1](updates, state, params, **only(stage._extras(), extra))


@frozen
class Monitor(_Measuring):
    stages: tuple[GradientTransformation, ...]
    measure_names: tuple[str, ...]
    State = MonitorState
    properties = WATCHES  # the results of its stages go only into the state

    def _own_extras(self) -> tuple[str, ...]:
        return tuple([name for stage in self.stages for name in stage._extras()])

    def _children(self) -> tuple[GradientTransformation, ...]:
        return self.stages

    def _init(self, params: Tree) -> Tree:
        states = tuple([stage._init(params) for stage in self.stages])
        # One trial step shows each measurement's form. It gets 0 for every extra that has a name.
        grads, zero = as_gradients(params), torch.zeros(())
        extra = {name: zero for name in self._extras() if name != ANY_EXTRA}
        zeros = {
            name: _map(
                lambda x: torch.zeros_like(_copy(x)),
                _measured(stage, grads, state, params, extra)[0],
            )
            for name, stage, state in zip(self.measure_names, self.stages, states)
        }
        return self.State(zeros, states)

    def _take(self, updates: Tree, state: Any, params: Tree, extra: dict[str, Any]) -> Any:
        measurements, states = {}, []
        for name, stage, old in zip(self.measure_names, self.stages, state.measure_states):
            measurement, new = _measured(stage, updates, old, params, extra)
            measurements[name] = _recorded(name, measurement, state.measurements[name])
            states.append(new)
        return self.State(measurements, tuple(states))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        return updates, _leafwise.callback(_REASON, self._take, updates, state, params, ctx.extra)


@factory
def monitor(measures: Mapping[str, Any]) -> GradientTransformation:
    """Keep several measurements of the updates in the state, by name.

    Args:
        measures: For each name, a function of the updates, or a stage whose result is the
            measurement, such as `measure_with_ema`. `init` calls each once, to learn its form.

    >>> tx = fo.monitor({"norm": fo.global_norm, "largest": lambda updates: updates[0].max()})
    >>> grads = [torch.tensor([3.0, 4.0])]
    >>> tx.update(grads, tx.init(grads))[1].measurements
    {'norm': tensor(5.), 'largest': tensor(4.)}
    """
    if not isinstance(measures, Mapping):
        raise TypeError(f"`measures` is {measures!r}. Pass a dict from names to functions.")
    stages = [
        Measure(m, None) if callable(m) else check_stage(f"measures[{name!r}]", m)
        for name, m in measures.items()
    ]
    return Monitor(tuple(stages), tuple([_check_name("measures", name) for name in measures]))
