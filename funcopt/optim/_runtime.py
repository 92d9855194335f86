"""Running a chain on a model: noticing changes, stepping, saving and loading.

A front end is a subclass. It supplies its chain, its split of the parameters and its keys.
"""

import functools
import gc
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees, secrecy
from funcopt._base.compat.optim import are_same, writes_to
from funcopt._base.descriptions import fields_of
from funcopt._base.pytrees import Tree
from funcopt._checkpoint.distributed import Checkpoint
from funcopt._checkpoint.flat import VERSION_KEY
from funcopt._checkpoint.keys import Place
from funcopt._core import EmptyState, GradientTransformation, per_element
from funcopt._core.lazy_fills import Copies
from funcopt._core.wrapper import Wrapper
from funcopt._distributed import flat_shards
from funcopt._distributed import layout as _layout
from funcopt._engine.runtime.interrupts import uninterrupted
from funcopt._engine.runtime.runner import Unseen
from funcopt._stages.clipping import ClipByGlobalNormState, clip_by_global_norm
from funcopt.optim import _checks, _saved
from funcopt.optim._checks import Group, parameter_name
from funcopt.optim._in_backward import InBackward, Opened
from funcopt.optim._saved import Saved
from funcopt.optim._stepper import Closure, Stepper
from funcopt.optim._table import Table, numbers
from funcopt.optim._view import (
    LAG,
    RUN,
    Filling,
    Layout,
    Members,
    Named,
    States,
    View,
    ages_slots,
    has_state,
    is_stages,
    kind_of,
)
from funcopt.optim._weights import TRAINING_WEIGHTS, Parts, Weights
from funcopt.optim._whole import Options, Whole, check_clip

Optimizer = torch.optim.Optimizer

_CLIP_EPS = 1e-6  # that of `clip_grad_norm_`
_LAYOUTS_KEPT = 16  # DeepSpeed steps one group at a time
grad_of = operator.attrgetter("grad")
_requires_grad = operator.attrgetter("requires_grad")
_form = operator.attrgetter("shape", "dtype", "device")


class Built(NamedTuple):
    """A step, the table that it reads, and for each entry there, its place among the options."""

    stepper: Stepper
    table: Table
    places: Any


class Runtime:
    """All that changes at a step. Lightning calls an optimizer's methods on a proxy, so they set
    attributes only here.

    Attributes:
        counts_dtype: That of a parameter's own count in `optimizer.state`, if it is shown there.
        waits_for_gradients: Whether a parameter has no state until it has had a gradient.
        optional: The keys that a checkpoint may lack, besides records.
        stamp: A key that each saved group has.
    """

    counts_dtype: torch.dtype | None = None
    waits_for_gradients: ClassVar[bool] = False
    optional: ClassVar[Collection[str]] = ()
    stamp: ClassVar[str] = VERSION_KEY

    def __init__(self, options: Options, model: Any = None) -> None:
        self.options, self.view = options, object.__new__(View)
        self.weights, self.fed = Weights(model), dict[str, Any]()
        self.hooks: InBackward | None = None
        self.max_grad_norm: Any = None
        self.record: Any = EmptyState()
        self.known_keys: set[Any] = set()
        self.built: Built | None = None
        self._last: Built | None = None
        self.layouts: dict[Any, Layout] = {}
        self._are_shards = self.has_stepped = False
        self._joinings = 0
        self._snapshot: list[Any] = [None]
        self._dicts: list[dict[Any, Any]] = []
        self._fixed: list[Any] = []
        self._given: list[Any] = []
        self._is_watched = False  # whether the engine will notice a parameter that is cast
        self._first: set[int] = set()
        self._shown_in: Any = None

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

    def keeps_dtype(self, value: Tensor, param: Tensor | None, is_loaded: bool) -> bool:
        return False

    def saved_groups(self, optimizer: Optimizer, states: Any, notes: Any) -> list[Group]:
        """The groups of a checkpoint, but for their "params". It may change `states`."""
        raise NotImplementedError

    def read(self, optimizer: Optimizer, saved: Saved) -> tuple[States, list[Group]]:
        """A checkpoint's entries as a view takes them, and what each group is to become."""
        raise NotImplementedError

    def check_layout(self, saved: list[Group]) -> None:
        """Refuse the groups of another kind of optimizer."""
        raise NotImplementedError

    # Keeping the view current.

    def all_stages(self, setup: Any) -> list[GradientTransformation]:
        return [*filter(None, [self.options.before]), *self.stages(setup)]

    def counts_apart(self, setup: Any, place: Place) -> bool:
        """Only bias corrections do. A rule on the whole tree, or a weight average, has none."""
        if not ages_slots(place):
            return False
        kind = type(place.holders[-1].node)
        stages = [x for tx in self.all_stages(setup) for x in tx._walk() if not x._children()]
        stated = [x.properties for x in stages if getattr(x, "State", None) is kind]
        is_whole = bool(fields_of(kind, "shared"))
        return not any(x.tracks_params or (is_whole and not x.per_leaf) for x in stated)

    def may_copy(self, setup: Any) -> bool:
        """Whether `init` may read the weights' values."""
        return any(_may_copy(x) for tx in self.all_stages(setup) for x in tx._walk())

    def _seen(self, optimizer: Optimizer) -> list[Any]:
        """Every object that someone may replace: if these are the same, nobody has."""
        found: list[Any] = []
        for group in optimizer.param_groups:
            found += group["params"]
            found.append(group)
        found += optimizer.state
        found += optimizer.state.values()
        found += gc.get_referents(*self._dicts)  # their values, several times faster than a loop
        return found

    def _is_as_shown(self, optimizer: Optimizer) -> bool:
        view = self.view
        while view.lent:  # floats that were written to replace their codes
            entries, key, floats, version = view.lent.pop()
            entries.update({key: floats} if writes_to(floats) != version else {})
        return (
            are_same(self._seen(optimizer), self._snapshot)
            and not (self._outside and self._has_newcomers())
            and not any([tally.is_edited() for tally in view.tallies])
        )

    def _has_newcomers(self) -> bool:
        has_gradients = map(operator.is_not, map(grad_of, self._outside), itertools.repeat(None))
        return any(has_gradients) or any(map(_requires_grad, self._expected))

    def expects(self, setup: Any, p: Tensor, number: int) -> bool:
        """Whether a parameter gets its state as soon as it requires gradients."""
        return True

    def current(self, optimizer: Optimizer, anew: bool = False) -> View:
        """The view, with its copies of the weights up to date."""
        self._follow(optimizer, True, anew)
        self._take_copies()
        return self.view

    def _follow(
        self, optimizer: Optimizer, settles: bool, anew: bool = False, is_watched: bool = False
    ) -> None:
        view, is_same = self.view, not anew and self._is_as_shown(optimizer)
        is_same = is_same and (is_watched or list(map(_form, self._tensors)) == self._forms)
        if is_same and not (settles and self.settle(optimizer.param_groups) != view.layout.setup):
            return
        if not self.waits_for_gradients:
            _checks.check_not_swapped(optimizer, self._shown_in)
        self._joinings += bool(view.leaves and view.members.trained) and self._has_newcomers()
        self.adopt(optimizer, self.arranged(optimizer, None))

    def _carried(self, optimizer: Optimizer) -> States:
        """The entries with the hidden ones, unless a parameter is to start afresh."""
        view, states = self.view, dict(optimizer.state)
        for p, own in view.hidden(view.leaves).items() if view.leaves else ():
            if states.get(p):
                states[p] = own | states[p]
        return states

    def members(self, optimizer: Optimizer, setup: Any, states: States | None) -> Members:
        (params, places), old = self.named(optimizer), self.view.members
        had = {id(old.params[name]) for name in old.trained}
        states = optimizer.state if states is None else states
        trained = [
            name
            for name, p in params.items()
            if id(p) in had
            or p.grad is not None
            or (p.requires_grad and self.expects(setup, p, places[name][0]))
            or (numerics.is_inexact(p) and has_state(states.get(p)))
        ]
        return Members(params, places, tuple(trained))

    @torch.inference_mode(False)
    @torch.no_grad()
    def arranged(
        self,
        optimizer: Optimizer,
        states: States | None,
        *,
        strict: bool = False,
        copies: bool = False,
        setup: Any = None,
    ) -> View:
        """The view of these entries, or of the optimizer's own. It changes nothing."""
        groups = optimizer.param_groups
        setup = self.settle(groups) if setup is None else setup
        members = self.members(optimizer, setup, states)
        self._check_shards(setup, list(members.params.values()))

        def refuse(name: Any, problem: str) -> ValueError:
            where = parameter_name(groups, *members.places.get(name, (0, 0)))
            if strict:
                return ValueError(
                    f"In the saved state, {where} {problem}. Load it with the model and the "
                    "optimizer that were saved."
                )
            return ValueError(
                f"The state of {where} {problem}. Change it along with the parameter, or delete "
                "optimizer.state[p]."
            )

        filling = Filling(self, setup, members, refuse)
        kinds = tuple(map(kind_of, members.params.values()))
        key = setup, members.trained, tuple(members.places.items()), kinds
        layout = self.layouts.pop(key, None) or Layout(self, setup, *filling.first)
        self.layouts = dict([*self.layouts.items()][1 - _LAYOUTS_KEPT :]) | {key: layout}
        return filling.view(
            layout, self._carried(optimizer) if states is None else states, strict, copies
        )

    def _check_shards(self, setup: Any, params: list[Tensor]) -> None:
        """ZeRO replaces all the parameters by this rank's vectors, and leaves no mark on those."""
        self._first = self._first or set(map(id, params))
        self._are_shards = self._first.isdisjoint(map(id, params)) and all(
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
            members, setup = view.members, view.layout.setup
            self.view, self.built, self._fixed, self._is_watched = view, None, [], False
            self._tensors = list(view.tree.values())
            self._forms = list(map(_form, self._tensors))
            others = members.params.keys() - set(members.trained)
            self._outside = [members.params[name] for name in others]
            self._expected = [
                p
                for n, p in zip(others, self._outside)
                if self.expects(setup, p, members.places[n][0])
            ]
            self._show(optimizer)

        with torch.no_grad():
            uninterrupted(commit)

    def _show(self, optimizer: Optimizer) -> None:
        view = self.view
        self._state = view.chain_state, self.record, tuple([x.vectors for x in view.tallies])
        self._dicts, self._shown_in = view.show(self, optimizer.state), optimizer.state
        self._snapshot = self._seen(optimizer)

    def retake(self, params: Iterable[Tensor]) -> None:
        """Have the copies that stages keep of these weights taken again, before their next use."""
        view, ids = self.view, set(map(id, params))
        names = {name for name, p in view.members.params.items() if id(p) in ids}
        if names and self.may_copy(view.layout.setup):
            rows = zip(view.homes, view.leaves)
            view.mark([x for (n, *_), x in rows if n in names or (n is None and _is_vector(x))])

    def _take_copies(self) -> None:
        if not (view := self.view).untouched:
            return
        with torch.inference_mode(False), torch.no_grad():
            with Copies(view.tree.values()) as copies:
                fresh = pytrees.leaves(state := self.init(view.layout.setup, view.members))
            anchored = set(map(id, _anchored(state, copies)))
            taken = [(x, new) for x, new in zip(view.leaves, fresh) if view.is_untouched(x)]
            taken = [(x, new) for x, new in taken if copies.has(new) or id(new) in anchored]
            for x, new in taken:
                x.copy_(new)
        view.untouched = {}
        view.mark([x for x, _ in taken])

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
            first = torch.zeros((), device="cpu")
            self.record = EmptyState() if bound is None else ClipByGlobalNormState(first)
            self.built = None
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
        """Whether the step does a `GradScaler`'s part, so that the clip costs no wait."""
        return self.max_grad_norm is not None and self.options.before is None

    def ready(self, optimizer: Optimizer) -> View:
        """The view, once the groups have been checked."""
        groups = optimizer.param_groups
        if is_changed := not are_same(fixed := self.fixed(groups), self._fixed):
            self.check(groups)
        self._is_watched &= not (self.weights.is_needed or self.view.untouched)
        self._follow(optimizer, is_changed, is_watched=self._is_watched)
        self._fixed = fixed
        if self.weights.is_needed:
            self.weights.begin(self)
        if self.view.untouched:
            self._take_copies()
        return self.view

    def _expect(self, pattern: bytes, is_final: bool = True) -> None:
        """Tell the counters which parameters have gradients, and see whether their counts differ.

        On the CPU that follows from the state alone, so a resumed run rounds alike.
        """
        view, present = self.view, np.frombuffer(pattern, np.bool_)
        stated = [x for tx in self.all_stages(view.layout.setup) for x in tx._stated()]
        # A window may step a leaf that has no gradient now, or on this rank.
        view.may_fill = any(x.accumulates or x.fills_none for x in stated)
        places, is_apart = {name: i for i, name in enumerate(view.tree)}, False
        for tally in view.tallies:
            names = tally.counter.names
            own = present if len(names) == len(present) else present[[places[n] for n in names]]
            is_apart |= tally.expect(own, view.may_fill, is_final)
        if is_apart != view.is_apart:
            view.is_apart, self.built = is_apart, None
        is_settled = not (view.may_fill and any([x.behind.any() for x in view.tallies]))
        view.pattern = pattern if is_final and is_settled else None

    @torch.inference_mode(False)
    def _build(self, optimizer: Optimizer) -> Built:
        view, clips = self.view, self.max_grad_norm is not None
        steppers, device = view.layout.steppers, numerics.device_of(self._tensors)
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
            tx = Whole.of(self.options.before, clip, main, counters, view.is_apart, view.may_fill)
            steppers[key] = Built(Stepper(tx, self.options.backend), *made)
        first = steppers[key].stepper.tx.inner.stages[1]._init(self._tensors)
        is_kept = list(map(kind_of, first)) == list(map(kind_of, self.record))
        self.record = self.record if is_kept else first
        self._state, self._given = (self._state[0], self.record, self._state[2]), []
        return steppers[key]  # type: ignore[no-any-return]

    def _upload(self, optimizer: Optimizer) -> Built:
        built = self.built = self._last = self.built or self._build(optimizer)
        given = self.live(optimizer.param_groups, setup := self.view.layout.setup)
        given.append(1.0 if self.max_grad_norm is None else self.max_grad_norm)
        if not are_same(given, self._given):
            values, elsewhere = self.numbers(given, setup)
            built.table.write(values[built.places])
            for position, x in elsewhere.items():
                built.table.put(np.flatnonzero(built.places % len(given) == position), x)
            # A tensor may be filled in place.
            self._given = [] if any([isinstance(x, Tensor) for x in given]) else given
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
            self._expect(pattern, is_final=False)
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
        grads = list(map(grad_of, self._tensors))
        pattern = bytes(map(operator.is_not, grads, itertools.repeat(None)))
        if self.hooks is not None:
            stepped = self.hooks.stepped
            pattern = bytes([has or id(p) in stepped for has, p in zip(pattern, self._tensors)])
        arrivals: Collection[Any] = ()
        if pattern != view.pattern:
            self._expect(pattern)
            arrivals = view.waiting.intersection(itertools.compress(view.tree, pattern))
        try:
            if was_watched and self.built is None:
                raise Unseen
            stepper = self._upload(optimizer).stepper
            if runner := stepper.fused and stepper.fused._runner:
                runner.is_watching = was_watched
            if arrivals:
                view.waiting.difference_update(arrivals)
                self._show(optimizer)
            self.run(stepper, optimizer, extra, closure, dict(zip(view.tree, grads)))
        except Exception as error:
            view.waiting.update(arrivals)
            view.pattern = None
            for name in arrivals:
                optimizer.state.pop(view.members.params[name], None)
            if isinstance(error, ValueError | RuntimeError):
                self.arranged(optimizer, None)  # which names a state that no longer fits
            raise
        finally:
            for tally in view.tallies:
                tally.follow()
            self.report(optimizer)  # an interrupt may come after the step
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
        """Bring the entries of the groups that only report up to date."""

    def _keep(self, optimizer: Optimizer, state: Tree) -> None:
        view = self.view
        (view.chain_state, self.record, vectors), old = state, view.leaves
        view.leaves = pytrees.leaves(view.chain_state)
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

    # Checkpoints.

    def entries_of(self, state: Tree, members: Members) -> dict[Tensor, dict[Any, Any]]:
        """A state's leaves as a view takes them."""
        found: dict[Any, dict[Any, Any]] = {name: {} for name in members.trained}
        for (name, key, sharers), place in self.filed(state, members):
            for own in sharers if name is None else [name]:
                found.setdefault(own, {})[key if name is not None else RUN + key] = place.value
        return {members.params[name]: own for name, own in found.items()}

    def assign(self, optimizer: Optimizer, states: States, copies: bool = True) -> None:
        """Go on from the entries of a chain's state. Each parameter keeps its lags."""
        lags, found = self.view.hidden([]), {}
        for p, own in states.items():
            users = {k: x for k, x in optimizer.state.get(p, {}).items() if not is_stages(k)}
            found[p] = users | lags.get(p, {}) | dict(own)
        self.adopt(optimizer, self.arranged(optimizer, found, strict=True, copies=copies), ())

    def savable(self, optimizer: Optimizer) -> tuple[States, Sequence[Any]]:
        """`optimizer.state`, and the state's leaves, without what would undo a secret noise."""
        view = self.current(optimizer)
        if not (view.layout.has_secret and secrecy.must_withhold(view.chain_state)):
            return optimizer.state, view.leaves
        leaves, states = pytrees.leaves(secrecy.withheld(view.chain_state)), dict(optimizer.state)
        for name, own in view.entries(self, leaves).items():
            states[view.members.params[name]] = states.get(view.members.params[name], {}) | own
        return defaultdict(dict, states), leaves

    def written(self, optimizer: Optimizer) -> dict[str, Any]:
        kept, notes = self.weights.saved(optimizer)
        states = {p: dict(own) for p, own in self.savable(optimizer)[0].items()}
        groups = self.saved_groups(optimizer, states, notes)
        for p, x in kept.items():
            states.setdefault(p, {})[TRAINING_WEIGHTS] = x
        # torch takes the numbers to run through the groups in order.
        numbers: dict[Any, Any] = {}
        places = itertools.count()
        for group, own in zip(groups, optimizer.param_groups):
            group["params"] = [numbers.setdefault(p, next(places)) for p in own["params"]]
        state = {n: states[p] for p, n in numbers.items() if p in states}
        others = {key: own for key, own in states.items() if not isinstance(key, Tensor)}
        return {"state": state | others, "param_groups": groups}

    def added(self, states: Any, params: Sequence[Tensor]) -> dict[str, Any]:
        """Take out the lags and the `Added` fields, and return the note that holds them."""
        keys = [*self.view.layout.added, *{LAG + x.counter.key for x in self.view.tallies}]
        found = [{k: int(states[p].pop(k)) for k in keys if k in states.get(p, ())} for p in params]
        return {"added": found} if any(found) else {}

    def matched(self, optimizer: Optimizer, state_dict: Mapping[str, Any], is_raw: bool) -> Saved:
        """`is_raw` says that the dict is just as it was saved."""
        saved, groups = _saved.saved_groups(state_dict), optimizer.param_groups
        full, own = ([x for x in side if x["params"]] for side in (saved, groups))
        in_order = not is_raw and _saved.is_from_set_state_dict(full, own)
        found = _saved.match(saved, state_dict["state"], groups, in_order)
        if len(saved) != len(groups):
            raise _saved.other_groups(len(saved), len(groups))
        self.check_layout(saved)
        return found

    def load(self, optimizer: Optimizer, saved: Saved, copies: bool = True, **how: Any) -> None:
        """If anything is refused, nothing has changed."""
        owns, resume = saved.states, self.weights.checked(optimizer, saved)
        for params, notes in zip(saved.listed, saved.notes):
            for p, added in zip(params, notes.get("added", ())):
                for key, x in added.items() if owns.get(p) else ():
                    owns[p][key] = torch.tensor(x, dtype=torch.int32, device="cpu")
        states, groups = self.read(optimizer, saved, **how)
        setup = self.settle_loaded(optimizer.param_groups, groups)
        self.numbers([*self.live(groups, setup), 1.0], setup)
        view = self.arranged(optimizer, states, strict=True, copies=copies, setup=setup)
        delivered = {name for name, p in view.members.params.items() if p in states}
        loaded = [
            x for (name, *_), x in zip(view.homes, view.leaves) if name in delivered or name is None
        ]
        for x in loaded if view.untouched and delivered else ():
            view.untouched.pop(id(x), None)
        self.redraw(view)
        self.adopt(optimizer, view, groups)
        resume()
        self.has_stepped = True  # or may have, before it was saved

    def settle_loaded(self, old: list[Group], new: list[Group]) -> Any:
        known, self.known_keys = self.known_keys, {key for group in new for key in group}
        try:
            self.check(new)
        finally:
            self.known_keys = known
        return self.settle(new)

    def redraw(self, view: View) -> None:
        if view.layout.has_secret:
            view.chain_state = secrecy.redrawn(view.chain_state)
            view.leaves = pytrees.leaves(view.chain_state)

    def load_distributed(self, optimizer: Optimizer, opened: Checkpoint) -> None:
        """A slot in its parameter's shape is read by shard, and all else whole."""
        saved, into = self.outlined(optimizer, opened), {}
        for p, own in saved.states.items():
            for name in [name for name in own.values() if name in opened.tensors]:
                x = opened.tensors[name]
                like, device = (p, None) if x.shape == p.shape else (x, "cpu")
                into[name] = torch.empty_like(like, dtype=x.dtype, device=device)
        read = opened.read({x: into.get(x) for own in saved.states.values() for x in own.values()})
        states = {p: {key: read[x] for key, x in own.items()} for p, own in saved.states.items()}
        with opened.together():
            self.load(optimizer, saved._replace(states=states), copies=False)

    def outlined(self, optimizer: Optimizer, opened: Checkpoint) -> Saved:
        """With each entry's name in the checkpoint in place of its value."""
        names = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
        outline = _saved.outline(opened, names, self.stamp)
        with opened.together():
            return self.matched(optimizer, outline, True)


def _may_copy(stage: Any) -> bool:
    if not type(stage).__module__.startswith("funcopt.") or not hasattr(stage, "State"):
        return True
    return (stage.needs_params or isinstance(stage, Wrapper)) and bool(
        fields_of(stage.State, "slot")
    )


def _anchored(state: Tree, copies: Copies) -> Iterable[Any]:
    """The slots of rules that keep a copy. From them, `cocob` would move as far again as it has."""
    for node in pytrees.named_tuples(state):
        slots = pytrees.leaves([getattr(node, name) for name in fields_of(type(node), "slot")])
        if not fields_of(type(node), "shared", "inner") and any(map(copies.has, slots)):
            yield from slots


def _is_vector(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim > 0
