"""Running a chain on a model: keeping the view current, and stepping.

A front end is a subclass. It supplies its chain, its split of the parameters and its keys.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees, secrecy
from funcopt._base.compat.optim import are_same
from funcopt._base.descriptions import fields_of
from funcopt._base.pytrees import Tree
from funcopt._checkpoint.keys import Place
from funcopt._core import GradientTransformation, per_element
from funcopt._core.sparse import tables_of
from funcopt._core.wrapper import Wrapper
from funcopt._distributed import flat_shards
from funcopt._distributed import layout as _layout
from funcopt._engine.runtime.interrupts import uninterrupted
from funcopt._engine.runtime.runner import Unseen
from funcopt._stages.clipping import clip_by_global_norm
from funcopt.optim import _checks, _view
from funcopt.optim._checks import Group
from funcopt.optim._filling import Filling
from funcopt.optim._in_backward import InBackward, Opened
from funcopt.optim._records import Records
from funcopt.optim._stepper import Closure, Stepper
from funcopt.optim._table import PLAIN, Table, numbers
from funcopt.optim._view import RUN, Layout, Members, Named, States, View, grad_of
from funcopt.optim._weights import Parts, Weights
from funcopt.optim._whole import Options, Whole, check_clip

Optimizer = torch.optim.Optimizer

_CLIP_EPS = 1e-6  # that of `clip_grad_norm_`


class Built(NamedTuple):
    """A step, the table that it reads, and for each entry there, its place among the options."""

    stepper: Stepper
    table: Table
    places: Any


class Runtime:
    """All that changes. Lightning calls an optimizer's methods on a proxy, so they set nothing.

    Attributes:
        counts_dtype: That of a parameter's own count in `optimizer.state`, if it is shown there.
        waits: Whether a parameter has no state until it has had a gradient.
        optional: The keys that a checkpoint may lack, besides records.
        Format: That of its checkpoints.
        known_keys: Those of the groups that have been accepted.
    """

    counts_dtype: torch.dtype | None = None
    waits: ClassVar[bool] = False
    optional: ClassVar[Collection[str]] = ()
    Format: ClassVar[Any]

    def __init__(self, options: Options, model: Any = None) -> None:
        self.options, self.view = options, object.__new__(View)
        self.weights, self.fed = Weights(model), dict[str, Any]()
        self.hooks: InBackward | None = None
        self.max_grad_norm: Any = None
        self.records = Records()
        self.known_keys: set[Any] = set()
        self._built: dict[bool, Built] = {}  # for this view, by whether the counts differ
        self._last: Built | None = None
        self.layouts: dict[Any, Layout] = {}
        self._are_shards = self.has_stepped = False
        self._joinings = 0
        self._fixed: list[Any] = []
        self._given: list[Any] = []
        self._is_watched = False  # whether the engine will notice a parameter that is cast
        self.first_ids: set[int] = set()  # of the parameters that it was built on

    # What a front end supplies. `setup` is what its `settle` returned.

    def settle(self, groups: list[Group]) -> Any:
        """Something hashable that says all that the groups decide, but for their live options."""
        raise NotImplementedError

    def fixed(self, groups: list[Group]) -> list[Any]:
        """Objects that stay the same for as long as `settle` and `check` need no new call."""
        return list(map(len, groups))

    def check(self, groups: list[Group]) -> None:
        """Refuse settings that would not act."""
        for number, group in enumerate(groups):
            _checks.check_keys(number, group, self.option_names(), self.known_keys, self.options)

    def option_names(self) -> Collection[str]:
        raise NotImplementedError

    def live(self, groups: list[Group], setup: Any) -> list[Any]:
        """The options that the step reads from its table."""
        raise NotImplementedError

    def live_name(self, setup: Any, position: int) -> tuple[int, str]:
        """The group and the key of one of those."""
        raise NotImplementedError

    def named(self, optimizer: Optimizer) -> tuple[Named, dict[Any, tuple[int, int]]]:
        """Each parameter by the name that the chain sees, and its group and position."""
        raise NotImplementedError

    def stages(self, setup: Any) -> list[GradientTransformation]:
        """The chains of the groups, for checks."""
        raise NotImplementedError

    def init(self, setup: Any, members: Members) -> tuple[Tree, Tree]:
        """The state of `before`, and that of the groups."""
        raise NotImplementedError

    def filed(self, state: Tree, members: Members) -> list[Any]:
        """The `Home` and the `Place` of each leaf."""
        raise NotImplementedError

    def build(self, view: View, table: Callable[[Any], Tensor]) -> GradientTransformation:
        """The groups' stage. `table(places)` is a vector with these of the live options."""
        raise NotImplementedError

    def holders(self, sharers: tuple[Any, ...], members: Members) -> Iterable[Any]:
        """The parameters under which an entry that they share is shown."""
        return sharers

    def tree(self, members: Members) -> Named:
        return {name: members.params[name] for name in members.trained}

    def keeps_dtype(self, value: Tensor, param: Tensor, is_loaded: bool) -> bool:
        return False

    # Keeping the view current.

    def all_stages(self, setup: Any) -> list[GradientTransformation]:
        return [*filter(None, [self.options.before]), *self.stages(setup)]

    def counts_apart(self, setup: Any, place: Place) -> bool:
        """Only bias corrections do. A rule on the whole tree, or a weight average, has none."""
        if not _view.ages_slots(place):
            return False
        kind = type(place.holders[-1].node)
        stages = [x for tx in self.all_stages(setup) for x in tx._walk() if not x._children()]
        stated = [x.properties for x in stages if getattr(x, "State", None) is kind]
        is_whole = bool(fields_of(kind, "shared"))
        return not any(x.tracks_params or (is_whole and not x.per_leaf) for x in stated)

    def may_copy(self, setup: Any) -> bool:
        """Whether `init` may read the weights' values."""
        return any(_may_copy(x) for tx in self.all_stages(setup) for x in tx._walk())

    def expects(self, setup: Any, p: Tensor, number: int) -> bool:
        """Whether a parameter gets its state as soon as it requires gradients."""
        return True

    def current(self, optimizer: Optimizer, anew: bool = False) -> View:
        """The view, with its copies of the weights up to date."""
        self._is_watched = False
        self._follow(optimizer, True, anew)
        if self.view.untouched:
            self.view.take_copies(self)
        return self.view

    def _follow(self, optimizer: Optimizer, settles: bool, anew: bool = False) -> None:
        view, groups = self.view, optimizer.param_groups
        is_same = not anew and view.is_current(optimizer, self._is_watched)
        if is_same and not (settles and self.settle(groups) != view.layout.setup):
            return
        if not self.waits:
            _checks.check_not_swapped(optimizer, view.shown_in)
        self._joinings += bool(view.members.trained) and view.has_newcomers()
        self.adopt(optimizer, self.refilled(optimizer))

    def refilled(self, optimizer: Optimizer, states: States | None = None) -> View:
        """The view of the optimizer's own entries, or of a pickle's."""
        states = self._carried(optimizer) if states is None else states
        return Filling(self, optimizer, self.settle(optimizer.param_groups), states).view()

    def _carried(self, optimizer: Optimizer) -> States:
        """The entries with the hidden ones, unless a parameter is to start afresh."""
        view, states = self.view, dict(optimizer.state)
        for p, own in view.hidden(view.leaves).items() if view.leaves else ():
            if states.get(p):
                states[p] = own | states[p]
        return states

    def members(self, optimizer: Optimizer, setup: Any, states: States) -> Members:
        (params, places), old = self.named(optimizer), self.view.members
        had = {id(old.params[name]) for name in old.trained}
        self._check_shards(setup, list(params.values()))
        trained = [
            name
            for name, p in params.items()
            if id(p) in had
            or p.grad is not None
            or (p.requires_grad and self.expects(setup, p, places[name][0]))
            or (numerics.is_inexact(p) and _view.has_state(states.get(p)))
        ]
        return Members(params, places, tuple(trained))

    def _check_shards(self, setup: Any, params: list[Tensor]) -> None:
        """ZeRO replaces all the parameters by this rank's vectors, and leaves no mark on those."""
        self._are_shards = self.first_ids.isdisjoint(map(id, params)) and all(
            p.ndim == 1 and not _layout.is_sharded(p) for p in params
        )
        for stage in self.all_stages(setup) if self._are_shards else ():
            per_element.check(stage, params, all_are_shards=True)

    def adopt(
        self, optimizer: Optimizer, view: View, groups: Sequence[Group] | None = None
    ) -> None:
        """Go on with this view. With `groups`, nothing is left of the old state or options."""

        def commit() -> None:
            if groups is not None:
                optimizer.state = defaultdict(dict)
            for group, new in zip(optimizer.param_groups, groups or ()):
                if new is not group:
                    group.clear()
                    group.update(new)
                    self.known_keys.update(new)
            for tally in view.tallies:
                tally.adopt()
                tally.follow()
            if list(map(id, view.tensors)) == list(map(id, self.view.tensors)):
                view.present = self.view.present
            else:
                self.records = self.records._replace(norms=Records().norms)
            self.view, self._built, self._fixed, self._is_watched = view, {}, [], False
            self._show(optimizer)

        with torch.no_grad():
            uninterrupted(commit)

    def _show(self, optimizer: Optimizer) -> None:
        vars(self).pop("_state", None)
        self.view.show(self, optimizer)

    @functools.cached_property
    def _state(self) -> Tree:
        """As the step takes it."""
        return self.view.chain_state, self.records, tuple([x.vectors for x in self.view.tallies])

    def loosen(self) -> None:
        """See `View.loosen`. Hooks in backward have the state for good."""
        if self.hooks is None:
            vars(self).pop("_state", None)
            self.view.loosen()

    def parts(self, optimizer: Optimizer) -> Parts:
        """Each state that a user's chain has, and the parameters that it is for."""
        return []

    # Steps.

    def set_bound(self, optimizer: Optimizer, bound: Any) -> None:
        if bound is not None:
            if isinstance(bound, int | float) and bound == 0:
                raise ValueError(
                    "`max_grad_norm` is 0, and must be above it. For no clip, pass None."
                )
            bound = checks.number("max_grad_norm", bound, above=0, allow_inf=True)
        if (bound is None) != (self.max_grad_norm is None):
            if bound is not None:
                self._check_bound(optimizer)
            self.records, self._built = self.records._replace(clip=Records().clip), {}
        self.max_grad_norm = bound

    def _check_bound(self, optimizer: Optimizer) -> None:
        if self.options.in_backward:
            raise ValueError(
                "`in_backward=True` steps one parameter at a time, but `max_grad_norm` needs all "
                "the gradients at once. Drop one of the two. To clip each leaf, use "
                "funcopt.Optimizer with before=funcopt.clip_by_block_rms(...)."
            )
        check_clip("`max_grad_norm`", self.stages(self.settle(optimizer.param_groups)))
        if flat_shards.may_be_here():
            params = [p for group in optimizer.param_groups for p in group["params"]]
            if params and (self._are_shards or flat_shards.among(params)):
                raise flat_shards.refusal(
                    "A tensor in `param_groups`",
                    "`max_grad_norm`",
                    "Drop it, and clip with FSDP1's model.clip_grad_norm_ or DeepSpeed's "
                    "`gradient_clipping`",
                )

    @property
    def unscales(self) -> bool:
        """Whether the step does a `GradScaler`'s part, so that the clip costs no wait.

        Only skipping keeps an overflow out of the state of `before`.
        """
        is_safe = self.options.before is None or self.options.skips
        return self.max_grad_norm is not None and is_safe

    def ready(self, optimizer: Optimizer) -> View:
        """The view, once the groups have been checked."""
        groups = optimizer.param_groups
        if is_changed := not are_same(fixed := self.fixed(groups), self._fixed):
            self.check(groups)
        self._is_watched &= not (self.weights.is_needed or self.view.untouched)
        self._follow(optimizer, is_changed)
        self._fixed = fixed
        if self.weights.is_needed:
            self.weights.begin(self)
        if self.view.untouched:
            self.view.take_copies(self)
        return self.view

    @torch.inference_mode(False)
    def _build(self, optimizer: Optimizer) -> Built:
        view, clips = self.view, self.max_grad_norm is not None
        steppers, device = view.layout.steppers, numerics.device_of(view.tensors)
        if clips:
            self._check_bound(optimizer)
        if (key := (view.is_apart, clips)) not in steppers:
            made: list[Any] = []

            def table(places: Any) -> Tensor:
                places = np.append(np.asarray(places, np.intp), -1)  # the last is the clip's bound
                made.extend([Table(places.shape, numerics.widest_dtype(device), device), places])
                return made[0].tensor[:-1]  # type: ignore[no-any-return]

            main = self.build(view, table)
            clip = clip_by_global_norm(made[0].tensor[-1], eps=_CLIP_EPS) if clips else None
            counters = tuple(view.layout.counters.values())
            tx = Whole.of(self.options, clip, main, counters, view.is_apart, view.may_fill)
            steppers[key] = Built(Stepper(tx, self.options.backend, tables_of(tx)), *made)
        self.records = self.records.carried_to(steppers[key].stepper.tx.first_records(view.tensors))
        vars(self).pop("_state", None)
        return steppers[key]  # type: ignore[no-any-return]

    def _upload(self, optimizer: Optimizer) -> Built:
        if (built := self._built.get(is_apart := self.view.is_apart)) is None:
            built = self._built[is_apart] = self._build(optimizer)
        given = self.live(optimizer.param_groups, setup := self.view.layout.setup)
        given.append(1.0 if self.max_grad_norm is None else self.max_grad_norm)
        if built is not self._last or not are_same(given, self._given):
            values, elsewhere = self.numbers(given, setup)
            built.table.write(values[built.places])
            for position, x in elsewhere.items():
                built.table.put(np.flatnonzero(built.places % len(given) == position), x)
            # A tensor may be filled in place.
            self._given, self._last = given if PLAIN.issuperset(map(type, given)) else [], built
        return built

    def numbers(self, given: list[Any], setup: Any) -> tuple[Any, dict[int, Tensor]]:
        def name_of(position: int) -> str:
            if position == len(given) - 1:
                return "max_grad_norm"
            return "param_groups[{}][{!r}]".format(*self.live_name(setup, position))

        return numbers(given, name_of)

    def opened(self, optimizer: Optimizer) -> Opened:
        view = self.ready(optimizer)
        if view.pattern != (pattern := b"\1" * len(view.tree)):
            view.expect(pattern, is_final=False)
        tx, view.untouched = self._upload(optimizer).stepper.tx, {}
        return Opened(tx, view.tree, self._state, dict(self.fed))

    def show_stepped(self, optimizer: Optimizer, ids: Collection[int]) -> None:
        """Backward has stepped these, and a new view would drop the state that is not shown."""
        if arrivals := {name for name in self.view.waiting if id(self.view.tree[name]) in ids}:
            self.view.waiting -= arrivals
            self._show(optimizer)

    def step(self, optimizer: Optimizer, extra: dict[str, Any], closure: Closure | None) -> None:
        try:
            return self._step(optimizer, extra, closure)
        except Unseen:
            pass
        self._step(optimizer, extra, closure)  # which looks at each parameter's form

    def _step(self, optimizer: Optimizer, extra: dict[str, Any], closure: Closure | None) -> None:
        view = self.ready(optimizer)
        was_watched, self._is_watched = self._is_watched, False
        if not view.tree:
            return
        grads = list(map(grad_of, view.tensors))
        pattern = bytes(map(operator.is_not, grads, itertools.repeat(None)))
        if self.hooks is not None:
            stepped = self.hooks.stepped
            pattern = bytes([has or id(p) in stepped for has, p in zip(pattern, view.tensors)])
        arrivals: Collection[Any] = ()
        if pattern != view.pattern:
            view.expect(pattern)
            arrivals = view.waiting.intersection(itertools.compress(view.tree, pattern))
        try:
            if was_watched and view.is_apart not in self._built:
                raise Unseen
            stepper = self._upload(optimizer).stepper
            if runner := stepper.fused and stepper.fused._runner:
                runner.is_watching = was_watched
            if arrivals:
                view.waiting.difference_update(arrivals)
                self._show(optimizer)
            self.run(stepper, optimizer, extra, closure, dict(zip(view.tree, grads)))
            self.report(optimizer)
        except BaseException as error:
            self.report(optimizer)  # an interrupt may come after the step
            if not isinstance(error, Exception):
                raise
            view.waiting.update(arrivals)
            view.pattern = None
            for name in arrivals:
                optimizer.state.pop(view.members.params[name], None)
            if isinstance(error, ValueError | RuntimeError):
                self.refilled(optimizer)  # which names a state that no longer fits
            raise
        view.untouched, self.has_stepped = {}, True
        self._is_watched = bool(runner and runner.last and self.hooks is None)

    def run(
        self, stepper: Stepper, optimizer: Optimizer, extra: Any, closure: Any, grads: Any
    ) -> None:
        keep = functools.partial(self._keep, optimizer)
        if self.weights.is_needed:
            self.weights.step(self, stepper, extra, closure, keep, grads)
        else:
            stepper.step(self.view.tree, self._state, extra, closure, keep, grads)

    def report(self, optimizer: Optimizer) -> None:
        """Bring the counts that are shown, and a group's entries that only report, up to date."""
        for tally in self.view.tallies:
            tally.follow()

    def _keep(self, optimizer: Optimizer, state: Tree) -> None:
        view = self.view
        (own, self.records, vectors), old = state, view.leaves
        view.hold(own, pytrees.leaves(own))
        if len(view.leaves) != len(old):  # a stage that is not traced may change its structure
            view.homes = [home for home, _ in self.filed(view.chain_state, view.members)]
        for tally, new in zip(view.tallies, vectors):
            tally.follow(new)
        self._show(optimizer)

    def explain(self) -> str:
        if self.hooks is not None and self.hooks.last is not None:
            return self.hooks.explain()
        if self.options.backend is None:
            return f"{self} runs eagerly."
        fused = self._last and self._last.stepper.fused
        return fused.explain() if fused else "It has not run yet."

    # State from elsewhere, and to elsewhere.

    def entries_of(self, state: Tree, members: Members) -> dict[Tensor, dict[Any, Any]]:
        """A state's leaves as a view takes them."""
        found: dict[Any, dict[Any, Any]] = {name: {} for name in members.trained}
        for (name, key, sharers), place in self.filed(state, members):
            for own in sharers if name is None else [name]:
                found.setdefault(own, {})[key if name is not None else RUN + key] = place.value
        return {members.params[name]: own for name, own in found.items()}

    def assign(self, optimizer: Optimizer, states: States) -> None:
        """Go on from the entries of a chain's state. Each parameter keeps its lags."""
        lags, found = self.view.hidden([]), {}
        for p, own in states.items():
            found[p] = _view.of_users(optimizer.state.get(p, {})) | lags.get(p, {}) | dict(own)
        view = Filling(self, optimizer, self.view.layout.setup, found, True, True).view()
        self.adopt(optimizer, view)

    def savable(self, optimizer: Optimizer) -> tuple[States, Sequence[Any]]:
        """`optimizer.state`, and the state's leaves, without what would undo a secret noise."""
        view = self.current(optimizer)
        if not (view.layout.has_secret and secrecy.must_withhold(view.chain_state)):
            return optimizer.state, view.leaves
        leaves, states = pytrees.leaves(secrecy.withheld(view.chain_state)), dict(optimizer.state)
        for name, own in view.entries(self, leaves).items():
            states[view.members.params[name]] = states.get(view.members.params[name], {}) | own
        return defaultdict(dict, states), leaves

    def settle_loaded(self, old: list[Group], new: list[Group]) -> Any:
        known, self.known_keys = self.known_keys, {key for group in new for key in group}
        try:
            self.check(new)
        finally:
            self.known_keys = known
        return self.settle(new)


def _may_copy(stage: Any) -> bool:
    if not type(stage).__module__.startswith("funcopt.") or not hasattr(stage, "State"):
        return True
    return (stage.needs_params or isinstance(stage, Wrapper)) and bool(
        fields_of(stage.State, "slot")
    )
