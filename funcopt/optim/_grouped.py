"""`Optimizer` with a factory: a stage for each group, with live options."""

import copy
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import packed
from funcopt._core import EmptyState, GradientTransformation, chain, identity
from funcopt._distributed import layout as _layout
from funcopt._engine.runtime.interrupts import uninterrupted
from funcopt._engine.schedule.executable import picker
from funcopt._engine.trace.errors import Untraceable
from funcopt.optim import _cohorts, _group_checks
from funcopt.optim._binding import wants_training
from funcopt.optim._cohorts import BEFORE, STARTED, Cohort, States
from funcopt.optim._factory import Factory, Settings, Share, SideBySide
from funcopt.optim._group_checks import Group, is_plain, parameter_name
from funcopt.optim._in_backward import Opened
from funcopt.optim._modes import Parts
from funcopt.optim._partitions import Partitions
from funcopt.optim._pauses import Pauses
from funcopt.optim._stepper import Closure, Named, Stepper
from funcopt.optim._table import Numbers, Table
from funcopt.optim._torch_state import are_same, each_once, grad_of, snapshot

_form_of = operator.attrgetter("dtype", "device")


class Arrangement(NamedTuple):
    """The parameters that have state, by name, and their cohorts, each with its group's number."""

    params: Named
    cohorts: list[tuple[int, Cohort]]
    before: Cohort | None

    def all(self) -> list[Cohort]:
        return [cohort for _, cohort in self.cohorts] + (
            [] if self.before is None else [self.before]
        )

    def started(self) -> list[tuple[int, Cohort]]:
        return [(number, cohort) for number, cohort in self.cohorts if cohort.started]


class Grouped:
    """A parameter has state from when it requires gradients, but waits for its first to start."""

    _state: tuple[Tree, tuple[Tree, ...]]
    _fixed: Sequence[Any]
    _numbers: Numbers
    _table: Table

    def __init__(
        self, factory: Factory, before: GradientTransformation | None, backend: str | None
    ) -> None:
        self.factory, self.before, self.backend = factory, before, backend
        self.arrangement = Arrangement({}, [], None)
        self._settings: dict[int, tuple[Group, Settings]] = {}
        self._static: set[str] = set()  # the arguments that a trace has needed as numbers
        self._stepper: Stepper | None = None
        self._stepper_for: Any = None
        self._is_hooked = self._needs_all = False
        self._pauses, self._partitions = Pauses(), Partitions()
        self._snapshot: list[Any] = []
        self._shown_in: Any = None
        self._entries: list[dict[str, Any]] = []
        self._forms: list[Any] = []
        self._outside: list[Tensor] = []  # the parameters that have not started

    # Groups.

    def add_group(self, optimizer: torch.optim.Optimizer, group: Any) -> None:
        groups = optimizer.param_groups
        _group_checks.listed(group, groups)
        if isinstance(group, dict):
            self.factory.check(self.factory.folded(group), f"Group {len(groups)}")
            given = group["params"] if isinstance(group["params"], list) else [()]
            if groups and "param_names" in groups[0] and tuple not in map(type, given):
                # torch wants names for all groups or none, and a trainer's callback gives none.
                group.setdefault("param_names", [f"{len(groups)}.{i}" for i in range(len(given))])
        torch.optim.Optimizer.add_param_group(optimizer, group)
        try:
            self.settings(group)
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

    def settings(self, group: Group) -> Settings:
        if id(group) not in self._settings:
            self._settings[id(group)] = group, self.factory.settle(group, self._static)
        return self._settings[id(group)][1]

    def check_patterns(self, optimizer: torch.optim.Optimizer) -> None:
        """A `match` need not pick anything in each group, but must in some."""
        groups, params = optimizer.param_groups, Named()
        for number, position, p in each_once(groups):
            params[_name(groups[number], position, params)] = p
        for mask in dict.fromkeys(x for group in groups for x in self.settings(group).masks):
            mask(params)

    def changed_option(self, group: Group, new: Group) -> str | None:
        """An option that is not live, and has another value in `new`."""
        values = dict(zip(self.factory.arguments, self.factory.values(new)))
        for name, old in self.settings(group).fixed.items():
            x = values[name]
            if x is not old and not (
                is_plain(x, tensors=False) and is_plain(old, tensors=False) and x == old
            ):
                return f"{self.factory.option_of(name)!r} from {old!r} to {x!r}"
        return None

    def stages(self, optimizer: torch.optim.Optimizer) -> list[GradientTransformation]:
        own = [self.settings(group).stage for group in optimizer.param_groups]
        return [self.before or identity(), *own]

    def takes(self, optimizer: torch.optim.Optimizer) -> tuple[str, ...]:
        stages = [self.settings(group).stage for group in optimizer.param_groups[:1]]
        return tuple([x for stage in (*stages, self.before or identity()) for x in stage._extras()])

    # State.

    def current(self, optimizer: torch.optim.Optimizer, stepping: bool = False) -> Arrangement:
        """The arrangement, made anew if parameters start, or someone has changed anything."""
        same = are_same(self._noted(optimizer), self._snapshot)
        same = same and list(map(_form_of, self.arrangement.params.values())) == self._forms
        if stepping:
            if same and not self._state[1] and self._all_start(optimizer):
                uninterrupted(self._start)
            same = same and not any(map(self._starts, self._outside))
        else:
            same = same and not any(
                wants_training(p) and not optimizer.state.get(p) for p in self._outside
            )
        if not same:
            _group_checks.check_not_swapped(optimizer, self._shown_in)
            self.adopt(optimizer, self.arranged(optimizer, optimizer.state, stepping=stepping))
        return self.arrangement

    def _noted(self, optimizer: torch.optim.Optimizer) -> list[Any]:
        return snapshot(optimizer, self._entries) + optimizer.param_groups

    def _all_start(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether this is a first step that leaves the cohorts as they are."""
        cohorts, params = self.arrangement.cohorts, self.arrangement.params
        if not cohorts or (len(cohorts) > 1 and "value_fn" in self.takes(optimizer)):
            return False
        return are_same(list(filter(self._starts, self._outside)), list(params.values()))

    def _start(self) -> None:
        cohorts = [cohort for _, cohort in self.arrangement.cohorts]
        for number, cohort in enumerate(cohorts):
            cohort.start(cohorts[:number])
        members = set(map(id, self.arrangement.params.values()))
        self._outside = [p for p in self._outside if id(p) not in members]
        self._state = self._state[0], tuple([cohort.state for cohort in cohorts])
        self._is_compiled = False

    def _starts(self, p: Tensor) -> bool:
        """Ranks must agree on the collectives, and hooks need all leaves at once."""
        return grad_of(p) is not None or (
            p.requires_grad and (self._needs_all or self._is_hooked or _layout.is_sharded(p))
        )

    @torch.inference_mode(False)
    @torch.no_grad()
    def arranged(
        self,
        optimizer: torch.optim.Optimizer,
        states: States,
        *,
        stepping: bool = False,
        loading: bool = False,
    ) -> Arrangement:
        """The cohorts of `states`. It changes nothing."""
        groups, params = optimizer.param_groups, Named()
        self._partitions.check_stages(groups, self.stages(optimizer))
        searches = "value_fn" in self.takes(optimizer)
        # If a noise waited for gradients, a weight that stood still would tell of the data.
        self._needs_all = searches or any(
            x.properties.fills_none or x.properties.needs_sum for x in self.stages(optimizer)
        )
        known = {
            tuple(map(id, x.shared().values())): x.started for _, x in self.arrangement.cohorts
        }
        classes: dict[tuple[int, bool, Hashable], Named] = defaultdict(dict)
        places = {}
        for number, position, p in each_once(groups):
            entries = states.get(p) or {}
            if numerics.is_inexact(p) and (entries or wants_training(p)):
                shared = _cohorts.shared_of(entries)
                mark: Hashable = tuple(map(id, shared.values()))
                started = known[mark] if mark in known else bool(shared.get(STARTED))  # type: ignore[index]
                if not started:
                    mark = stepping and self._starts(p)
                elif mark not in known:
                    mark = _cohorts.by_value(shared)
                name = _name(groups[number], position, params)
                classes[number, started, mark][name] = params[name] = p
                places[id(p)] = number, position

        def refuse(p: Tensor, problem: str) -> ValueError:
            where = parameter_name(groups, *places[id(p)])
            if loading:
                return ValueError(
                    f"In the state_dict, {where} {problem}. Load it with the model and the "
                    f"optimizer that were saved."
                )
            return ValueError(
                f"The state of {where} {problem}. Change it along with the parameter, or delete "
                f"optimizer.state[p]."
            )

        old = {cohort.identity: cohort for cohort in self.arrangement.all()}

        def cohort(
            tx: GradientTransformation, members: Named, started: bool, prefix: str = ""
        ) -> Cohort:
            like = old.get(_cohorts.identity(tx, members))
            if like is None or not like.is_all_in(states):
                like = Cohort(tx, members, prefix)
            return like.filled(states, started, refuse, loading)

        cohorts = [
            (number, cohort(self.settings(groups[number]).stage, members, started or mark is True))
            for (number, started, mark), members in classes.items()
        ]
        running = [x for (_, x), key in zip(cohorts, classes) if key[1]]
        for (_, new), (*_, mark) in zip(cohorts, classes):
            if mark is True:
                new.join(running)
                running.append(new)
        if searches and len(running) > 1:
            raise ValueError(
                f"{self.factory} searches along one line, so it takes one group, whose parameters "
                "start together. Build a new optimizer on all of them."
            )
        before = (
            cohort(self.before, params, True, BEFORE)
            if self.before is not None and params
            else None
        )
        arrangement = Arrangement(params, cohorts, before)
        if loading:
            keys = {STARTED, *[key for x in arrangement.all() for _, key in x.homes]}
            keys = {packed.slot_of(key) or key for key in keys}
            for p in params.values():
                if extra := _cohorts.foreign_keys(states.get(p, ()), keys):
                    raise refuse(p, f"also has {pytrees.some(extra)}")
        return arrangement

    def adopt(
        self,
        optimizer: torch.optim.Optimizer,
        arrangement: Arrangement,
        states: States | None = None,
    ) -> None:
        def show() -> None:
            if states is not None:
                optimizer.state.clear()
                optimizer.state.update(
                    {p: dict(entries) for p, entries in states.items() if entries}
                )
            self.arrangement, self._is_compiled = arrangement, False
            started = {id(p) for _, cohort in arrangement.started() for p in cohort.params.values()}
            self._outside = [
                p for *_, p in each_once(optimizer.param_groups) if id(p) not in started
            ]
            self._forms = list(map(_form_of, arrangement.params.values()))
            self._settings = {id(g): (g, self.settings(g)) for g in optimizer.param_groups}
            self._show(optimizer)

        uninterrupted(show)

    def _show(self, optimizer: torch.optim.Optimizer) -> None:
        for cohort in self.arrangement.all():
            cohort.show(optimizer.state)
        self._entries = [optimizer.state[p] for p in self.arrangement.params.values()]
        self._snapshot, self._shown_in = self._noted(optimizer), optimizer.state
        before = self.arrangement.before
        self._state = (
            EmptyState() if before is None else before.state,
            tuple([x.state for _, x in self.arrangement.started()]),
        )

    def parts(self, optimizer: torch.optim.Optimizer) -> Parts:
        return [(cohort.state, cohort.params) for cohort in self.current(optimizer).all()]

    def chain_state(self, optimizer: torch.optim.Optimizer) -> Tree:
        return tuple([state for state, _ in self.parts(optimizer)])

    def set_chain_state(self, optimizer: torch.optim.Optimizer, state: Tree) -> None:
        cohorts = self.current(optimizer).all()
        spec = pytrees.flatten(self.chain_state(optimizer))[1]
        states = defaultdict(dict, {p: dict(entries) for p, entries in optimizer.state.items()})
        for cohort, own in zip(
            cohorts, pytrees.unflatten(spec, pytrees.line_up(spec, state, "state"))
        ):
            (changed := copy.copy(cohort)).keep(own)
            changed.show(states)
        self.adopt(optimizer, self.arranged(optimizer, states, loading=True), states)

    # Steps.

    def explain(self) -> str:
        if self.backend is None:
            return f"{self.factory} runs eagerly."
        return "It has not run yet." if self._stepper is None else self._stepper.fused.explain()  # type: ignore[union-attr]

    def step(
        self, optimizer: torch.optim.Optimizer, extra: dict[str, Any], closure: Closure | None
    ) -> None:
        try:
            self._step(optimizer, extra, closure)
        except Untraceable as error:
            if not self._retry(optimizer, lambda: self._step(optimizer, extra, closure), error):
                raise
        except ValueError:
            self.arranged(optimizer, optimizer.state)  # which names a state that no longer fits
            raise

    def _retry(
        self, optimizer: torch.optim.Optimizer, step: Callable[[], None], error: Exception
    ) -> bool:
        """Step with options as Python numbers, in case the stage reads one as such."""
        before = self._static, self._settings
        live = {name for _, settings in self._settings.values() for name in settings.live}
        for static in dict.fromkeys(
            filter(None, map(frozenset, (live - {"lr", "learning_rate"}, live)))
        ):
            self._static, self._settings, self._snapshot = before[0] | static, {}, []
            try:
                step()
            except Untraceable:
                continue
            options = sorted({self.factory.option_of(name) for name in static})
            reason = str(error).replace(SideBySide.__name__, str(self.factory), 1)
            warnings.warn(
                f"The options {options} are fixed from now on, since {reason}", stacklevel=6
            )
            return True
        (self._static, self._settings), self._snapshot = before, []
        return False

    def opened(self, optimizer: torch.optim.Optimizer) -> Opened:
        self._is_hooked = True
        arrangement = self._with_options(optimizer)
        cohorts = [*filter(None, [arrangement.before]), *[x for _, x in arrangement.started()]]
        owners = [name for cohort in cohorts for name, _ in cohort.homes]
        assert self._stepper is not None
        return Opened(self._stepper.tx, arrangement.params, self._state, owners, {}, self.backend)

    def _with_options(self, optimizer: torch.optim.Optimizer) -> Arrangement:
        groups = optimizer.param_groups
        given = [x for group in groups for x in self.factory.values(group)]
        arrangement = self.current(optimizer, stepping=True)
        if not self._is_compiled:
            self.compile(groups, arrangement.started())
            self._is_compiled = True
        if not are_same(fixed := self._pick_fixed(given), self._fixed):
            for number, group in enumerate(groups):
                if change := self.changed_option(group, group):
                    raise ValueError(
                        f"Group {number} has changed {change}, but that option is not live: it "
                        f"decides what {self.factory} builds. Put it back, or build a new "
                        f"optimizer. A number is live if it starts as a float, as 0.0 and 1.0 are."
                    )
            self._fixed = fixed
        if self._numbers.read(self._pick_live(given), self._live_names.__getitem__):
            self._table.write(self._numbers.values)
            for position, value in self._numbers.elsewhere.items():
                self._table.put(position, value)
        return arrangement

    def _step(
        self, optimizer: torch.optim.Optimizer, extra: dict[str, Any], closure: Closure | None
    ) -> None:
        arrangement = self._with_options(optimizer)

        def keep(state: Tree) -> None:
            if arrangement.before is not None:
                arrangement.before.keep(state[0])
            for (_, cohort), own in zip(arrangement.started(), state[1]):
                cohort.keep(own)
            self._show(optimizer)

        if self._state[1]:
            assert self._stepper is not None
            self._pauses.note(arrangement.params, arrangement.started)
            self._stepper.step(arrangement.params, self._state, extra, closure, keep)

    @torch.inference_mode(False)
    def compile(self, groups: list[Group], cohorts: list[tuple[int, Cohort]]) -> None:
        """Build the chain for these cohorts, unless the last one will do."""
        names, starts, fixed = self.factory.arguments, [], []
        live: list[int] = []
        self._live_names = []
        for number, settings in enumerate(map(self.settings, groups)):
            starts.append(len(live))
            live += [number * len(names) + names.index(name) for name in settings.live]
            fixed += [number * len(names) + names.index(name) for name in settings.fixed]
            self._live_names += [
                f"param_groups[{number}][{self.factory.option_of(x)!r}]" for x in settings.live
            ]
        self._pick_live, self._pick_fixed, self._fixed = (
            picker(live),
            picker(fixed),
            [None] * (len(fixed) + 1),
        )
        shares = [Share(tuple(x.params), self.settings(groups[n]), starts[n]) for n, x in cohorts]
        device = numerics.device_of(self.arrangement.params.values())
        wanted = [(x.names, x.settings.stage, x.start) for x in shares], len(live), device
        if wanted != self._stepper_for:
            self._table, self._numbers = (
                Table((len(live),), numerics.widest_dtype(device), device),
                Numbers(),
            )
            tx = chain(
                self.before or identity(),
                SideBySide(self.factory, tuple(shares), self._table.tensor),
            )
            self._stepper, self._stepper_for = Stepper(tx, self.backend), wanted


def _name(group: Mapping[str, Any], position: int, taken: Named) -> str:
    """What masks see. Parameters with no names are numbered."""
    names = group.get("param_names", ())
    name = str(names[position]) if len(names) == len(group["params"]) else str(len(taken))
    return f"{name}#{len(taken)}" if name in taken else name
