"""The front end for a finished chain: one state for all parameters, and a group for each rate."""

import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import EmptyState, GradientTransformation, chain
from funcopt._engine.guards.origins import package
from funcopt._engine.runtime.donation import is_unchanged
from funcopt._stages.wrappers.inject import Injected
from funcopt.optim._chained_saving import ChainFormat
from funcopt.optim._checks import Group, check_betas, unknown_option
from funcopt.optim._groups import SETTINGS, ReportingGroup, Tie, as_shown, tie_groups
from funcopt.optim._knobs import Knob, located, with_tensors
from funcopt.optim._runtime import Optimizer, Runtime
from funcopt.optim._stepper import Closure
from funcopt.optim._view import Members, Named, States, View, homes_of
from funcopt.optim._weights import Parts
from funcopt.optim._whole import Options

_OF_PARAMS = ("obj_fn", "grad_fn", "value_fn")  # the extras that are functions of them

# For each live number: its knobs, and the group, key and item that set it, if it is one of a pair.
Setup = tuple[tuple[tuple[Knob, ...], int, str, int | None], ...]


class Chained(Runtime):
    """`owner` is the parameter under which the entries that belong to none are filed."""

    Format = ChainFormat

    def __init__(self, tx: GradientTransformation, params: Named, options: Options, model: Any):
        super().__init__(options, model)
        self.given, self.tx, self._params = tx, options.applied(tx), params
        trained = [n for n, p in params.items() if p.requires_grad or p.grad is not None]
        tree = self.tree(members := Members(params, {}, tuple(trained)))
        with torch.inference_mode(False), torch.no_grad():
            state, self._knobs, self._held = located(self.tx, tree, lambda x: self._init(x, tree))
        self._first_state = {members.trained: state}
        rates = [knob for knob in self._knobs if knob.key == "lr"]
        self.ties = tie_groups(self.tx, list(params), rates, self._held)
        self.written: dict[Knob, Any] = {}
        stages = _children_first(self.tx)
        self._mutable: dict[Knob, Any] = {
            x: (stages[x.stage], {}) for x in self._knobs if _is_mutable(stages[x.stage])
        }
        self._follow_stages([])

    def __str__(self) -> str:
        return repr(self.given)

    def first_groups(self) -> list[Group]:
        return [
            {"params": [(name, self._params[name]) for name in tie.names]} | tie.first_settings()
            for tie in self.ties
        ]

    def numbered_ties(self) -> list[Tie]:
        """For a pickle, since they depend on what was frozen at the start."""
        numbers = {x: i for i, x in enumerate(x for x in self._knobs if x.key == "lr")}
        return [Tie(tie.names, numbers.get(tie.rate), tie.shown) for tie in self.ties]

    def take_ties(self, numbered: list[Tie]) -> None:
        rates = dict(enumerate(x for x in self._knobs if x.key == "lr"))
        self.ties = [Tie(tie.names, rates.get(tie.rate), tie.shown) for tie in numbered]

    def attach(self, optimizer: Optimizer) -> None:
        optimizer.param_groups[:] = groups = list(map(ReportingGroup, optimizer.param_groups))
        for tie, group in zip(self.ties, groups):
            group.report = functools.partial(Chained._report, weakref.proxy(self), tie)
        for key in ("betas", "momentum"):  # which schedulers look for, to cycle one of them
            if not any(
                self._problem(t, key, x) for t in self.ties for x in t.knobs(key, self._knobs)
            ):
                optimizer.defaults.setdefault(key, self._report(self.ties[0], key))
                break

    def _report(self, tie: Tie, key: str) -> Any:
        """The value in the first stage that gets any of the group's parameters."""
        state = (
            self.view.chain_state
            if self.view.leaves
            else next(iter(self._first_state.values()), None)
        )
        own = [as_shown(x[0].last_used(state)) if x else None for x in tie.knobs(key, self._knobs)]
        if key == "betas":
            return None if any(x is None for x in own) else tuple(own)
        return 0.0 if own[0] is None and key != "eps" else own[0]

    def add_group(self, optimizer: Optimizer, group: Any) -> None:
        raise TypeError(
            "This funcopt.Optimizer takes its groups from the chain. To add groups, pass a "
            "factory, as in Optimizer(params, funcopt.adamw, lr=1e-3). Or give it all the "
            "parameters at the start, frozen ones too, and use partition(...) for their different "
            "settings."
        )

    # Options.

    def option_names(self) -> Collection[str]:
        return "lr", *SETTINGS

    def settle(self, groups: list[Group]) -> Setup:
        numbers = {tie.rate: number for number, tie in enumerate(self.ties)}
        rates = [knob for knob in self._knobs if knob.key == "lr" and knob.is_constant]
        setup: list[Any] = [((x,), numbers[x], "lr", None) for x in rates if x in numbers]
        for number, (tie, group) in enumerate(zip(self.ties, groups)):
            for key in filter(group.__contains__, SETTINGS):
                for item, own in enumerate(tie.knobs(key, self._knobs)):
                    setup.append((tuple(own), number, key, item if key == "betas" else None))
        return tuple(setup)

    def check(self, groups: list[Group]) -> None:
        super().check(groups)
        for number, group in enumerate(groups):  # the arguments that built the chain are for good
            for key in group.keys() - {*self.option_names()} - self.known_keys:
                calls = filter(None, [getattr(x, "_call", None) for x in self.given._walk()])
                if any(key in inspect.signature(make).parameters for make, *_ in calls):
                    raise ValueError(unknown_option(f"Group {number}", key, self.option_names()))
        for knobs, number, key, _ in [row for row in self.settle(groups) if row[2] != "lr"]:
            if problem := self._problem(self.ties[number], key, knobs):
                raise ValueError(
                    f"Group {number} was given {key!r}, but {problem}. Delete the key, or pass a "
                    "factory, as in Optimizer(params, funcopt.adamw, lr=1e-3)."
                )

    def _problem(self, tie: Tie, key: str, knobs: Sequence[Knob]) -> str | None:
        """Why a setting cannot act on these knobs. A decay may have a mask."""
        names, own = [n for x in knobs for n in x.names - self._held], {*tie.names} - self._held
        if not all(knob.is_constant for knob in knobs):
            return "the chain has its own schedule for it"
        is_whole = {*names} == own or (key == "weight_decay" and {*names} < own)
        if not (
            knobs and is_whole and len({*names}) == len(names) and all(x.is_live for x in knobs)
        ):
            return "the chain has no one rule that reads it for just this group"
        return None

    def live(self, groups: list[Group], setup: Any) -> list[Any]:
        rows = [(groups[number][key], item) for _, number, key, item in setup]
        return [x if item is None else check_betas(x)[item] for x, item in rows]

    def live_name(self, setup: Any, position: int) -> tuple[int, str]:
        return setup[position][1:3]  # type: ignore[no-any-return]

    def numbers(self, given: list[Any], setup: Any) -> tuple[Any, dict[int, Tensor]]:
        values, elsewhere = super().numbers(given, setup)
        for position in (values < 0).nonzero()[0]:
            checks.non_negative(setup[position][2], given[position])
        return values, elsewhere

    def build(self, view: View, table: Callable[[Any], Tensor]) -> GradientTransformation:
        entries = table(range(len(view.layout.setup)))
        rows = enumerate(view.layout.setup)
        return with_tensors(
            self.tx, {x: entries[i] for i, row in rows for x in row[0] if not x.in_state}
        )

    def _follow_stages(self, groups: list[Group]) -> None:
        """A step runs copies of the stages with knobs, so take them anew if one has changed."""
        for knob, (stage, seen) in self._mutable.items():
            now = vars(stage)
            if now.keys() != seen.keys() or not all(is_unchanged(seen[k], now[k]) for k in now):
                if seen and not is_unchanged(seen[knob.name], now[knob.name]):
                    knob.given = checks.rate(knob.name, now[knob.name])
                    for tie, group in zip(self.ties, groups):
                        group.update({"lr": knob.given} if tie.rate is knob else {})
                self._mutable[knob], self._built = (stage, dict(now)), {}
                for layout in self.layouts.values():
                    layout.steppers.clear()

    def ready(self, optimizer: Optimizer) -> View:
        groups = optimizer.param_groups
        self._follow_stages(groups)
        view = super().ready(optimizer)
        for tie, group in zip(self.ties, groups):
            if not tie.is_driven:
                tie.check_report(group, view.chain_state)
        for row in view.layout.setup:
            for knob in [knob for knob in row[0] if knob.in_state]:
                x, (value,) = pytrees.at(view.chain_state, knob.path), self.live(groups, [row])
                if isinstance(value, Tensor):
                    x.copy_(numerics.moved(value.reshape(()), x.device, x.dtype))
                elif self.written.get(knob) is not value:
                    x.fill_(checks.non_negative(row[2], value))
                self.written[knob] = value
        return view

    def step(self, optimizer: Optimizer, extra: dict[str, Any], closure: Closure | None) -> None:
        if extra:
            extra = extra | {k: self._on_trained(k, f) for k, f in extra.items() if k in _OF_PARAMS}
        super().step(optimizer, extra, closure)

    def take_settings(self, groups: list[Group]) -> None:
        """Show in the groups what a state that was assigned has for their settings."""
        for knobs, number, key, item in self.view.layout.setup:
            if knobs and knobs[0].in_state:
                x, old = knobs[0].last_used(self.view.chain_state).item(), groups[number][key]
                groups[number][key] = x if item is None else (*old[:item], x, *old[item + 1 :])

    def _on_trained(self, name: str, function: Any) -> Any:
        """A user's function of the parameters must not take a stand-in for a frozen one."""

        def call(params: Any, *args: Any, **kwargs: Any) -> Any:
            trained = set(self.view.members.trained)
            result = function({k: x for k, x in params.items() if k in trained}, *args, **kwargs)
            return dict.fromkeys(params) | result if name == "grad_fn" else result

        is_all_trained = len(self.view.members.trained) == len(self._params)
        return call if callable(function) and not is_all_trained else function

    def report(self, optimizer: Optimizer) -> None:
        super().report(optimizer)
        for tie, group in zip(self.ties, optimizer.param_groups):
            if not tie.is_driven:
                tie.report(group, self.view.chain_state)

    def adopt(self, optimizer: Optimizer, view: View, groups: Any = None) -> None:
        self._params, self.written = view.members.params, {}
        super().adopt(optimizer, view, groups)
        if groups is not None:
            self.report(optimizer)

    # State.

    def named(self, optimizer: Optimizer) -> tuple[Named, dict[Any, tuple[int, int]]]:
        groups, params, places = optimizer.param_groups, dict(self._params), dict[Any, Any]()
        if [len(g["params"]) for g in groups] != [len(t.names) for t in self.ties]:
            raise RuntimeError(
                "`param_groups` has gained or lost parameters. Build a new funcopt.Optimizer, or "
                "give it a factory in place of a finished chain."
            )
        for number, (tie, group) in enumerate(zip(self.ties, groups)):
            params.update(zip(tie.names, group["params"]))
            places |= {name: (number, position) for position, name in enumerate(tie.names)}
        return params, places

    def _carried(self, optimizer: Optimizer) -> States:
        """A parameter that has replaced another goes on with its state, unless it was given one."""
        states, heirs = dict(super()._carried(optimizer)), self.named(optimizer)[0]
        for name, p in self._params.items():
            if heirs[name] is not p and p in states and not states.get(heirs[name]):
                states[heirs[name]] = states[p]
        return states

    def current(self, optimizer: Optimizer, anew: bool = False) -> View:
        """Distributed checkpoints drop what lies under a frozen parameter."""
        return super().current(optimizer, anew or self.owner != _owner(self._params))

    def _show(self, optimizer: Optimizer) -> None:
        ids, self.owner = set(map(id, self._params.values())), _owner(self._params)
        for p in [p for p in optimizer.state if isinstance(p, Tensor) and id(p) not in ids]:
            del optimizer.state[p]
        super()._show(optimizer)

    def stages(self, setup: Any) -> list[GradientTransformation]:
        return [self.tx]

    def tree(self, members: Members) -> Named:
        """Masks can read the shape of a frozen parameter's stand-in, and it gets no state."""
        trained = set(members.trained)
        return {n: p if n in trained else _stand_in(p) for n, p in members.params.items()}

    def _init(self, tx: GradientTransformation, tree: Named) -> Tree:
        before = self.options.before
        return (EmptyState(), tx.init(tree)) if before is None else chain(before, tx).init(tree)

    def init(self, setup: Any, members: Members) -> Any:
        first, self._first_state = self._first_state.get(members.trained), {}
        return first or self._init(self.tx, self.tree(members))

    def filed(self, state: Tree, members: Members) -> list[Any]:
        return homes_of(state, members.params, members.trained or tuple(members.params))

    def holders(self, sharers: tuple[Any, ...], members: Members) -> Iterable[Any]:
        return [self.owner]

    def parts(self, optimizer: Optimizer) -> Parts:
        view = self.current(optimizer)
        state = view.chain_state
        return [(state[1] if self.options.before is None else state, view.members.params)]

    def chain_state(self, optimizer: Optimizer) -> Tree:
        return self.parts(optimizer)[0][0]

    def set_chain_state(self, optimizer: Optimizer, state: Tree) -> None:
        ChainFormat(optimizer).set_chain_state(state)


def _stand_in(p: Tensor) -> Tensor:
    return torch.zeros((), dtype=torch.int8, device=p.device).expand(p.shape)


def _owner(params: Named) -> str:
    return next((n for n, p in params.items() if p.requires_grad), next(iter(params)))  # type: ignore[no-any-return]


def _children_first(tx: GradientTransformation) -> list[Any]:
    below = () if isinstance(tx, Injected) else tx._children()
    return [*[x for child in below for x in _children_first(child)], tx]


def _is_mutable(stage: Any) -> bool:
    is_frozen = getattr(vars(type(stage)).get("__dataclass_params__"), "frozen", False)
    return package(type(stage)) != "funcopt" and not is_frozen
