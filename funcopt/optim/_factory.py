"""A factory's arguments as the options of parameter groups."""

import contextlib
import dataclasses
import inspect
import numbers
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import own_counts
from funcopt._core.combine import identity, partition
from funcopt._core.properties import TRANSPARENT
from funcopt._core.protocol import Context, GradientTransformation, check_stage
from funcopt._core.recipes import changed, frozen
from funcopt._core.wrapper import Visit, Wrapper, rebuilt, repacked_visits
from funcopt._stages.layouts import ByName
from funcopt._stages.wrappers.inject import Injected, Injector
from funcopt.optim._checks import Group, check_betas, check_known, unknown_option
from funcopt.optim._whole import Options
from funcopt.schedules._basic import constant_schedule
from funcopt.tree import _leafwise
from funcopt.tree._masks import Match

_TORCH_NAMES = {"lr": ("learning_rate",), "betas": ("b1", "b2")}
_FLOATS = ("lr", "learning_rate", "weight_decay", "momentum")


class Factory:
    """A function that makes a stage.

    Attributes:
        options: For each option of a group, the function's arguments that it gives.
        arguments: Their names, in the order of `values`.
    """

    _traced_fields = ("make", "_stored")

    def __init__(self, make: Callable[..., Any], given: Mapping[str, Any], stored: Options) -> None:
        self._stored = stored._replace(before=None)
        self.make, self._signature = make, inspect.signature(make)
        every = self._signature.parameters.values()
        own = {
            p.name: p.default for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
        if any(p.kind == p.VAR_KEYWORD for p in every):
            spelt = [x for k in given for x in ((k,) if k in own else _TORCH_NAMES.get(k, (k,)))]
            own = dict.fromkeys(spelt, inspect.Parameter.empty) | own
        renamed = {k: x for k, x in _TORCH_NAMES.items() if k not in own and own.keys() >= {*x}}
        self._folded = {name for names in renamed.values() for name in names}
        kept = {name: (name,) for name in own if name not in self._folded}
        self.options: dict[str, tuple[str, ...]] = {**renamed, **kept}
        single = [name for name, own in self.options.items() if len(own) == 1]
        self._pair = len(single) < len(self.options)
        self._single = operator.itemgetter("params", "params", *single)  # so always a tuple
        self.arguments = [self.options[name][0] for name in single] + ["b1", "b2"] * self._pair
        self.defaults: Group = {}
        self.defaults = self.folded(
            {k: x for k, x in own.items() if x is not inspect.Parameter.empty}
        )
        for key in given:
            if key not in self.options and key not in self._folded:
                raise TypeError(
                    unknown_option(f"Optimizer(params, {self}, ...)", key, self.options)
                )
        self.defaults |= self.folded(dict(given))

    def __str__(self) -> str:
        return str(getattr(self.make, "__name__", self.make))

    def folded(self, group: Group) -> Group:
        """The group, with torch's names for optax's."""
        for option, names in self.options.items():
            if names == (option,) or group.keys().isdisjoint(names):
                continue
            if option in group:
                raise ValueError(
                    f"Both `{option}` and {pytrees.some(names)} are given. Keep `{option}`."
                )
            known = self.defaults.get(option, (None, None)) if len(names) > 1 else (None,)
            values = tuple([group.pop(name, default) for name, default in zip(names, known)])
            group[option] = values if len(names) > 1 else values[0]
        return group

    def check(self, group: Group, where: str) -> None:
        """Of a new group."""
        check_known(where, group, self.options)
        if missing := [x for x in self.options if x not in group and x not in self.defaults]:
            raise TypeError(
                f"{where} needs {pytrees.some(missing)} for {self}. Write Optimizer(params, "
                f"{self}, {missing[0]}=...). Call it first, as in {self}(...), for a finished "
                f"chain."
            )

    def values(self, group: Group) -> tuple[Any, ...]:
        if not self._folded.isdisjoint(group):
            key = min(self._folded.intersection(group))
            raise ValueError(unknown_option("A parameter group", key, self.options))
        if not self._pair:
            return self._single(group)[2:]
        return *self._single(group)[2:], *check_betas(group["betas"])

    def option_of(self, argument: str) -> str:
        return next(option for option, names in self.options.items() if argument in names)

    def build(self, arguments: Mapping[str, Any]) -> GradientTransformation:
        """A group may have nothing that a `match` or a layout names, so the stage's allow that."""
        stage = self._made(arguments)
        return rebuilt(stage, _lenient) if any(map(_matches, stage._walk())) else stage

    def _made(self, arguments: Mapping[str, Any]) -> GradientTransformation:
        if _leafwise.tracer() is None:  # as with a float, `lr *= 2` must change only a local name
            arguments = {k: x.clone() if _is_scalar(x) else x for k, x in arguments.items()}
        return self._stored.applied(check_stage(f"{self}(...)", self.make(**arguments)))

    def settle(self, group: Group, static: Collection[str]) -> "Settings":
        """Check a group's values, and find those that may be tensors."""
        given = dict(zip(self.arguments, self.values(group)))
        numeric = [k for k, x in given.items() if self._is_number(k, x)]
        given |= {k: given[k].squeeze() for k in numeric if isinstance(given[k], Tensor)}
        plain, stage = self._made(given)._walk(), None
        live: dict[str, Tensor] = {}
        names = [k for k in numeric if k not in static]
        for more in [names, *[[name] for name in names]]:  # all at once, or else one by one
            tried = live | {k: torch.as_tensor(given[k], dtype=torch.float64) for k in more}
            with contextlib.suppress(TypeError, ValueError, AssertionError):
                # `if isinstance(decay, float)` would leave a stage out.
                if len((made := self.build(given | tried))._walk()) >= len(plain):
                    live, stage = tried, made
            if len(live) == len(names):
                break
        stage = stage or self.build(given)
        if any(
            isinstance(x, Injected) and not all(map(callable, x.injected.values()))
            for x in stage._walk()
        ):
            raise ValueError(
                f"{self} uses inject_hyperparams, whose state would override the groups' options. "
                "Pass the factory that it wraps, since options are live already."
            )
        masks = tuple([mask for x in plain for mask in _matches(x).values()])
        fixed = {k: x for k, x in given.items() if k not in live}
        calls = may_hold = stage._known.calls_user_code
        # A schedule that is given cannot hold an option, as a function that the factory makes can.
        if calls and (rates := [k for k, x in fixed.items() if k in _FLOATS and callable(x)]):
            constants = dict.fromkeys(rates, constant_schedule(1.0))
            with contextlib.suppress(TypeError, ValueError):
                may_hold = self._made(given | constants)._known.calls_user_code
        return Settings(fixed, tuple(live), stage, masks, calls, may_hold)

    def _is_number(self, name: str, value: Any) -> bool:
        """An int is a size or a period, unless something says that it may be a float."""
        if not isinstance(value, Tensor | numbers.Real) or not Injector(
            self.make, (), None
        )._injects(name, value, self._signature):
            return False
        if isinstance(value, Tensor):
            return value.numel() == 1 and value.is_floating_point()
        if not isinstance(value, numbers.Integral) or name in _FLOATS:
            return True
        known = self._signature.parameters.get(name)
        hints = "" if known is None else f"{known.annotation} {type(known.default)}"
        return "float" in hints or "Scalar" in hints


def _is_scalar(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.ndim


def _matches(stage: GradientTransformation) -> dict[str, Match | ByName]:
    fields = vars(stage).items() if isinstance(stage, Wrapper) else ()
    return {name: x for name, x in fields if isinstance(x, Match | ByName)}


def _lenient(stage: GradientTransformation) -> GradientTransformation:
    masks = {k: dataclasses.replace(x, allow_unused=True) for k, x in _matches(stage).items()}
    return changed(stage, **masks) if masks else stage


class Settings(NamedTuple):
    """A group's arguments that are fixed, the names of those that are live, and its first stage."""

    fixed: dict[str, Any]
    live: tuple[str, ...]
    stage: GradientTransformation
    masks: tuple[Match | ByName, ...]
    calls_user_code: bool
    may_hold_options: bool

    @property
    def _as_written(self) -> tuple[str, ...]:
        if not self.calls_user_code:
            return ()
        return self._fields if self.live and self.may_hold_options else ("fixed",)


class Share(NamedTuple):
    """A group's number, leaves and settings, and where its live values begin."""

    number: int
    names: tuple[str, ...]
    settings: Settings
    start: int


@frozen
class SideBySide(Wrapper):
    """Runs the factory's stage on each group's share of a dict of leaves.

    The stage is built within the step, so what the factory works out from an option is live too.
    """

    factory: Factory
    shares: tuple[Share, ...]
    values: Tensor
    State = dict
    elementwise = True
    _before = TRANSPARENT

    def __repr__(self) -> str:
        return f"{self.factory} on sets of {[len(share.names) for share in self.shares]} leaves"

    @property
    def _as_written(self) -> tuple[str, ...]:
        return ("factory",) * all([share.settings.may_hold_options for share in self.shares])

    def _children(self) -> tuple[GradientTransformation, ...]:
        return tuple([share.settings.stage for share in self.shares])

    def _turns(self, params: Tree) -> list[list[Visit]]:
        return [[visit for stage in self._children() for visit in repacked_visits(stage)]]

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        entries, moves, states = self.values.unbind(), dict.fromkeys(updates), {}
        for share in self.shares:
            grads, weights = ({name: x[name] for name in share.names} for x in (updates, params))
            live = entries[share.start : share.start + len(share.settings.live)]
            alone = ctx.logging(None if ctx.log is None else list(ctx.log))  # they share no leaf
            own, states[share.number] = self._on_share(
                share.settings, live, alone, grads, state[share.number], weights
            )
            moves.update(own)
        return moves, states

    def _as_built(self, state: Tree) -> GradientTransformation:
        """The stages that the next step will build."""
        stages, labels = [], dict[str, int]()
        for number, (_, names, settings, start) in enumerate(self.shares):
            live = dict(zip(settings.live, self.values[start : start + len(settings.live)]))
            stages.append(self.factory.build(settings.fixed | live))
            labels |= dict.fromkeys(names, number)
        return partition(
            {**dict(enumerate(stages)), -1: identity()},
            lambda tree: {name: labels.get(name, -1) for name in tree},
        )

    def _on_share(self, settings: Settings, *args: Any) -> tuple[Tree, Tree]:
        def run(live: Sequence[Tensor], ctx: Context, *trees: Tree) -> tuple[Tree, Tree]:
            return ctx.run(
                self.factory.build(settings.fixed | dict(zip(settings.live, live))), *trees
            )

        if not settings.may_hold_options:
            return run(*args)
        if not settings.live:
            return args[1].run(settings.stage, *args[2:])  # type: ignore[no-any-return]
        return own_counts.callback(
            "an option may be in the closure of a user's function", run, *args
        )
