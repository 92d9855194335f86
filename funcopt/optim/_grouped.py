"""The front end for a factory: a stage for each group, built from the group's options."""

import copy
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees, secrecy
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import flat as _flat
from funcopt._checkpoint import keys as _keys
from funcopt._checkpoint.flat import VERSION_KEY
from funcopt._core import EmptyState, GradientTransformation
from funcopt._engine.trace.errors import Untraceable
from funcopt._legacy import heads
from funcopt._legacy.cohorts import STARTED, shared_of_eldest
from funcopt._stages.layouts import ByName
from funcopt.optim import _saved
from funcopt.optim._checks import Group, each_once, is_plain, names_in, parameter_name
from funcopt.optim._factory import Factory, Settings, Share, SideBySide
from funcopt.optim._format import Format
from funcopt.optim._routing import route
from funcopt.optim._runtime import Optimizer, Runtime
from funcopt.optim._saved import Saved, Stamp
from funcopt.optim._stepper import Closure
from funcopt.optim._view import RUN, Members, Named, States, View, homes_of
from funcopt.optim._weights import Parts
from funcopt.optim._whole import Options, check_clip

BEFORE = "before/"  # begins each key of that stage
_NOT_SAVED = "(not saved)"  # stands for a schedule or a mask, since torch needs every key
_ODD = 0x2545F491  # spreads the numbers of groups over a word of a key


class Settled:
    """A group's `Settings`, and the places of its live and fixed arguments among its values."""

    def __init__(self, factory: Factory, group: Group, static: Collection[str]) -> None:
        self.group = group  # so that its id stays its own
        self.settings: Settings = factory.settle(group, static)
        self.use_muon = group.get("use_muon")
        self.live = list(map(factory.arguments.index, self.settings.live))
        self.fixed = list(map(factory.arguments.index, self.settings.fixed))


class GroupedFormat(Format):
    """Each parameter has a copy of what it shares, with its own counts."""

    def saved_groups(self, states: Any, notes: Any) -> list[Group]:
        view, found = self.run.view, []
        shared = {key for name, key, _ in view.homes if name is None}
        for p in view.tensors:  # `dcp.load` fills them in place, and they may differ in a file
            own = states.setdefault(p, {})
            own |= {k: x.clone() for k, x in own.items() if k in shared and isinstance(x, Tensor)}
            own[STARTED] = torch.tensor(self.run.has_stepped, device="cpu")
        notes = notes | {"options": list(self.run.factory.options)}
        for number, group in enumerate(self.groups):
            counts = {
                counter.key: pytrees.at(view.chain_state, counter.path).clone()
                for counter in view.layout.counters.values()
                if counter.path[0] == 0 or counter.path[1] == number
            }
            options = {
                k: x if is_plain(x) else _NOT_SAVED for k, x in group.items() if k != "params"
            }
            stamp = Stamp.of(notes | self.added(states, group["params"]), counts)
            found.append(options | {VERSION_KEY: stamp})
        return found

    def check(self, saved: list[Group]) -> None:
        for number, group in enumerate(saved):
            notes = _saved.notes_of(group)
            if set(notes.get("options", [None])) != set(self.run.factory.options):
                listed = notes.get("options", [key for key in group if not key.startswith("param")])
                what = f"the options {pytrees.some(listed, 12)}" if listed else "no options"
                raise ValueError(
                    f"Group {number} of the state_dict has {what}, so it is not from "
                    f"Optimizer(params, {self.run}). Load it into the optimizer that saved it; "
                    "funcopt.optim's classes load torch's checkpoints."
                )

    def load(self, saved: Saved) -> None:
        found = [(x, x.get("layout"), heads.saved_layout(x, saved.states)) for x in self.groups]
        found, settled = [x for x in found if x[2] is not None], dict(self.run._settled)
        try:
            for group, _, layout in found:
                group["layout"] = layout
                self.run._settled.pop(id(group), None)
            super().load(saved)
        except BaseException:
            self.run._settled = settled
            for group, layout, _ in found:
                group["layout"] = layout
            raise

    def read(self, saved: Saved) -> tuple[States, list[Group]]:
        states, groups = {p: own for p, own in saved.states.items() if own}, []
        for theirs, notes, ours in zip(saved.groups, saved.notes, self.groups):
            merge(states, ours["params"], notes.get("shared"))
            own = {
                k: x for k, x in theirs.items() if k not in ("params", "param_names", VERSION_KEY)
            }
            own = {k: x for k, x in own.items() if not (isinstance(x, str) and x == _NOT_SAVED)}
            # A schedule or a mask is code. The loading program chooses it, and the products' dtype.
            own.pop("ns_dtype", None)
            groups.append(
                ours | copy.deepcopy({k: x for k, x in own.items() if is_plain(ours.get(k))})
            )
        return states, groups


def merge(states: Any, params: list[Tensor], shared: Mapping[str, Any] | None) -> None:
    """Give one group's entries the values that the group shares."""
    owns = [states[p] for p in params if p in states]
    held = {RUN + key: x for key, x in (shared or shared_of_eldest(owns)).items()}
    for own in owns:
        own.update(held)
        own.pop(STARTED, None)


class Grouped(Runtime):
    counts_dtype, Format = torch.int32, GroupedFormat

    def __init__(self, factory: Factory, options: Options, model: Any) -> None:
        super().__init__(options, model)
        self.factory = factory
        self._settled: dict[int, Settled] = {}
        self._static: set[str] = set()  # the arguments that a trace has needed as numbers

    def __str__(self) -> str:
        return str(self.factory)

    # Options.

    def add_group(self, optimizer: Optimizer, group: Any) -> None:
        groups = optimizer.param_groups
        if isinstance(group, dict):
            self.factory.check(self.factory.folded(group), f"Group {len(groups)}")
            if isinstance(group["params"], list):
                route(group, groups, self.factory.defaults, self.weights.model)
        Optimizer.add_param_group(optimizer, group)
        try:
            self.options.check_before(stages := self.stages(self.settle([group])))
            check_clip("`max_grad_norm`", [] if self.max_grad_norm is None else stages)
            for position, p in enumerate(group["params"]):
                if isinstance(p, torch.nn.UninitializedParameter):
                    where = parameter_name(groups, len(groups) - 1, position)
                    raise ValueError(
                        f"The {where} has no shape yet. Run a lazy module once before this."
                    )
        except Exception as error:
            groups.pop()
            error.add_note(f"In group {len(groups)}.")
            raise

    def check_patterns(self, optimizer: Optimizer) -> None:
        """A `match` need not pick anything in each group, but must in some."""
        setup, params = self.settle(optimizer.param_groups), self.named(optimizer)[0]
        for mask in dict.fromkeys(x for own in setup for x in own.settings.masks):
            known = mask.entries if isinstance(mask, ByName) else params  # groups check the rest
            mask({k: p for k, p in params.items() if k in known or pytrees.bare(k) in known})

    def option_names(self) -> Collection[str]:
        return self.factory.options

    def settle(self, groups: list[Group]) -> tuple[Settled, ...]:
        for group in groups:
            if id(group) not in self._settled:
                self._settled[id(group)] = Settled(self.factory, group, self._static)
        return tuple([self._settled[id(group)] for group in groups])

    def fixed(self, groups: list[Group]) -> list[Any]:
        found: list[Any] = list(map(len, groups))
        for own, group in zip(self.settle(groups), groups):
            found += map(self.factory.values(group).__getitem__, own.fixed)
            found.append(group.get("use_muon"))
        return found

    def _change(self, own: Settled, new: Group) -> str | None:
        """An option that is not live, and has another value in `new`."""
        values = dict(zip(self.factory.arguments, self.factory.values(new)))
        for name, old in own.settings.fixed.items():
            x = values[name]
            if x is not old and not (
                is_plain([x, old], tensors=False) and _listed(x) == _listed(old)
            ):
                return f"{self.factory.option_of(name)!r} from {old!r} to {x!r}"
        if new.get("use_muon") != own.use_muon:
            return f"'use_muon' from {own.use_muon} to {new.get('use_muon')}"
        unset = [self.factory.option_of(x) for x in own.settings.live if values[x] is None]
        return f"{unset[0]!r} to None" if unset else None

    def check(self, groups: list[Group]) -> None:
        super().check(groups)
        for number, (own, group) in enumerate(zip(self.settle(groups), groups)):
            if change := self._change(own, group):
                raise ValueError(
                    f"Group {number} has changed {change}, but that option is not live: it "
                    f"decides what {self} builds. Put it back, or build a new "
                    f"optimizer. A number is live if it starts as a float, as 0.0 and 1.0 are."
                )

    def live(self, groups: list[Group], setup: Any) -> list[Any]:
        found: list[Any] = []
        for own, group in zip(setup, groups):
            found += map(self.factory.values(group).__getitem__, own.live)
        return found

    def live_name(self, setup: Any, position: int) -> tuple[int, str]:
        number, name = [(n, x) for n, own in enumerate(setup) for x in own.settings.live][position]
        return number, self.factory.option_of(name)

    def build(self, view: View, table: Callable[[Any], Tensor]) -> GradientTransformation:
        shares, start, names = [], 0, _by_group(view.members)
        for number, own in enumerate(view.layout.setup):
            shares += [Share(number, names[number], own.settings, start)] if number in names else []
            start += len(own.live)
        return SideBySide(self.factory, tuple(shares), table(range(start)))

    def step(self, optimizer: Optimizer, extra: dict[str, Any], closure: Closure | None) -> None:
        """If the stage reads an option as a Python number, go on with it as one."""
        try:
            return super().step(optimizer, extra, closure)
        except Untraceable as error:
            before = self._static, self._settled
            live = {name for own in self._settled.values() for name in own.settings.live}
            for static in dict.fromkeys(map(frozenset, (live - {"lr", "learning_rate"}, live))):
                self._static, self._settled, self._fixed = before[0] | static, {}, []
                try:
                    super().step(optimizer, extra, closure)
                except Untraceable:
                    continue
                options = sorted({self.factory.option_of(name) for name in static})
                reason = str(error).replace(SideBySide.__name__, str(self), 1)
                return warnings.warn(
                    f"The options {options} are fixed from now on, since {reason}", stacklevel=6
                )
            (self._static, self._settled), self._fixed = before, []
            raise

    # State.

    def adopt(self, optimizer: Optimizer, view: View, groups: Any = None) -> None:
        self._settled = {id(x.group): x for own in self.layouts.values() for x in own.setup}
        super().adopt(optimizer, view, groups)

    def named(self, optimizer: Optimizer) -> tuple[Named, dict[Any, tuple[int, int]]]:
        """Parameters with no names are numbered."""
        groups, params, places = optimizer.param_groups, Named(), {}
        names = list(map(names_in, groups))
        for number, position, p in each_once(groups):
            name = str(own[position] if (own := names[number]) else len(params))
            name = f"{name}#{len(params)}" if name in params else name
            params[name], places[name] = p, (number, position)
        return params, places

    def stages(self, setup: Any) -> list[GradientTransformation]:
        return [own.settings.stage for own in setup]

    def init(self, setup: Any, members: Members) -> tuple[Tree, Tree]:
        before, states, stages = self.options.before, dict[int, Tree](), self.stages(setup)
        for number, names in _by_group(members).items():
            tx, params = stages[number], {name: members.params[name] for name in names}
            if states and "value_fn" in [x for s in self.all_stages(setup) for x in s._extras()]:
                raise ValueError(
                    f"{self} searches along one line, so it takes one group. Build a new "
                    "optimizer with all the parameters in it."
                )
            states[number] = _checked(tx, tx.init(params), number)
        if before is None or not members.trained:
            return EmptyState(), states
        first = _checked(before, before.init(self.tree(members)), 0)
        return tuple(secrecy.marked([first, states]))  # type: ignore[return-value]

    def filed(self, state: Tree, members: Members) -> list[Any]:
        found = (
            homes_of(state[0], members.trained, members.trained, BEFORE)
            if self.options.before
            else []
        )
        for number, names in sorted(_by_group(members).items()):
            found += homes_of(state[1][number], names, names)
        return found

    def parts(self, optimizer: Optimizer) -> Parts:
        view = self.current(optimizer)
        (before, states), names = view.chain_state, _by_group(view.members)
        parts = [(states[n], {name: view.tree[name] for name in names[n]}) for n in sorted(states)]
        return parts + [(before, view.tree)] * (self.options.before is not None and bool(states))

    def chain_state(self, optimizer: Optimizer) -> Tree:
        return tuple([state for state, _ in self.parts(optimizer)])

    def set_chain_state(self, optimizer: Optimizer, state: Tree) -> None:
        spec, (before, old) = pytrees.flatten(self.chain_state(optimizer))[1], self.view.chain_state
        states = pytrees.unflatten(spec, pytrees.line_up(spec, state, "state"))
        whole = states[len(old)] if before else before, dict(zip(sorted(old), states))
        self.assign(optimizer, self.entries_of(whole, self.view.members))

    def settle_loaded(self, old: list[Group], new: list[Group]) -> Any:
        for number, (own, group) in enumerate(zip(self.settle(old), new)):
            if change := self._change(own, group):
                raise ValueError(
                    f"Group {number} of the state_dict would change {change}, which is not live. "
                    "Build the optimizer with the options that were saved."
                )
        return self.settle(old)


def _listed(x: Any) -> Any:
    """torch's loaders of a full state dict turn tuples into lists."""
    return list(map(_listed, x)) if isinstance(x, (tuple, list)) else x


def _by_group(members: Members) -> dict[int, tuple[str, ...]]:
    found: dict[int, list[str]] = {}
    for name in members.trained:
        found.setdefault(members.places[name][0], []).append(name)
    return {number: tuple(names) for number, names in found.items()}


def _checked(tx: GradientTransformation, state: Tree, number: int) -> Tree:
    """A group's first state, with random keys of its own."""
    places = _keys.places(state)
    has_windows = any(x.description.position for place in places for x in place.holders)
    sums = (
        [x for x in _flat.entries(state, "state") if x.sum and x.sum.size > 1]
        if has_windows
        else []
    )
    for place in [x for x in places if x.is_nameless] + sums:
        raise ValueError(
            f"{tx!r} keeps {place.key!r} for all leaves or ranks together, so it cannot "
            "serve parameter groups. Pass Optimizer the finished chain."
        )
    for x in [place.value for place in places if place.is_in("key")] if number else ():
        if isinstance(x, Tensor) and x.dtype == torch.int32:
            x.bitwise_xor_(number * _ODD % 2**31)
    return state
