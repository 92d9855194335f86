"""The state tree of a step, and the same tensors by parameter and key in `optimizer.state`.

`optimizer.state` is the truth. A view is made anew from it whenever anyone has changed it, and a
checkpoint or an assigned state is turned into such entries first. Two kinds of entry are never
shown: under `RUN + key` the value that all parameters share, and under `LAG + key` the number of a
count's steps that the parameter has missed.
"""

import functools
import gc
import itertools
import operator
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcopt._base import pytrees, secrecy
from funcopt._base.compat.optim import are_same, writes_to
from funcopt._base.descriptions import Added, fields_of, positions
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import keys as _keys
from funcopt._checkpoint import packed
from funcopt._checkpoint.windows import part_key, split_key
from funcopt._core import codes
from funcopt._core.lazy_fills import Copies
from funcopt._distributed import layout as _layout
from funcopt.optim._counts import Counter, Tally

if TYPE_CHECKING:
    from funcopt.optim._runtime import Optimizer, Runtime

RUN, LAG = "run's ", "lag of "
OWN_NAME = "*"  # stands for the parameter's name in the keys of its state
_STAGES_KEY = re.compile(r"\w\.\d+(/|$)")

Named = dict[Any, Tensor]
States = Mapping[Tensor, Mapping[Any, Any]]
_form = operator.attrgetter("shape", "dtype", "device")
grad_of = operator.attrgetter("grad")
_requires_grad = operator.attrgetter("requires_grad")


def kind_of(x: Any) -> Any:
    if type(x) in (Tensor, torch.nn.Parameter):
        return _form(x)
    placed = getattr(x, "placements", None), _layout.owner_of(x)
    return (*_form(x), type(x), *placed) if isinstance(x, Tensor) else None


class Filing:
    """For parameters of these names. `segments` has each as a checkpoint's keys spell it."""

    def __init__(self, names: Iterable[str]) -> None:
        self.segments = dict(zip(names := list(names), _keys.segments(names)))
        self._names = {segment: name for name, segment in self.segments.items()}

    def split(self, key: str) -> tuple[str | None, str]:
        """The parameter that a checkpoint's key names, if any, and the key without that name."""
        base, rank = split_key(key)
        parts = base.split("/")
        for i in range(len(parts) - 1, 1, -1):  # the first two are a stage and a field
            if (name := self._names.get(parts[i])) is not None:
                return name, part_key("/".join([*parts[:i], OWN_NAME, *parts[i + 1 :]]), rank)
        return None, key


class Home(NamedTuple):
    """Where a leaf of the state is filed: under one parameter, or else shared by `sharers`."""

    name: Any
    key: str
    sharers: tuple[Any, ...] = ()


def homes_of(state: Tree, names: Iterable[str], sharers: Any, prefix: str = "") -> list[Any]:
    """Each leaf's `Home` and `Place`, with the keys of `funcopt.state_dict`."""
    filing, places = Filing(names), _keys.places(state)
    filed = [(None, x.key) if x.is_in("setting") else filing.split(x.key) for x in places]
    return [(Home(n, prefix + key, sharers), x) for (n, key), x in zip(filed, places)]


def ages_slots(place: _keys.Place) -> bool:
    """Whether it is a count of how long slots have been filled."""
    if not (place.holders and place.holders[-1].description.kind == "counter"):
        return False
    holder = place.holders[-1]
    kind = type(holder.node)
    is_wrappers = positions(kind) or (fields_of(kind, "inner") and fields_of(kind, "shared"))
    return bool(fields_of(kind, "slot")) and not is_wrappers


class Members(NamedTuple):
    """All the parameters by name, each one's group and position, and the names with state."""

    params: Named
    places: dict[Any, tuple[int, int]]
    trained: tuple[Any, ...]


class Layout:
    """All that follows from the options and the parameters' names and kinds. It holds no state.

    Attributes:
        slots: The keys that it would have in floats, and `used`, those of each parameter.
        counters: By position among the leaves, each count that parameters keep apart.
        may_copy: Whether `init` may read the weights' values.
        steppers: What the runtime has built for it.
    """

    def __init__(self, run: "Runtime", setup: Any, state: Tree, filed: list[Any]) -> None:
        self.setup, self.spec = setup, pytrees.flatten(state)[1]
        self.homes: list[Home] = [home for home, _ in filed]
        self.kinds = [kind_of(place.value) for _, place in filed]
        self.steppers: dict[Any, Any] = {}
        slots = {key: packed.slot_of(key) or key for key in {home.key for home in self.homes}}
        self.slots, self.used = set(slots.values()), dict[Any, set[str]]()
        for name, key, _ in self.homes:
            self.used.setdefault(name, set()).add(slots[key])
        self.is_packed = self.slots != slots.keys()
        shared = [place for home, place in filed if home.name is None]
        self.added = {home.key for home, place in filed if _is_added(place)}
        self.has_secret = any(x.description.secret for place in shared for x in place.holders)
        self.may_copy = run.may_copy(setup)
        self.counters = {
            i: Counter(pytrees.path_to(self.spec, i), home.key, home.sharers)
            for i, (home, place) in enumerate(filed)
            if home.name is None and home.sharers and run.counts_apart(setup, place)
        }


class Entries(dict[Any, Any]):
    """Those of a parameter with packed slots. Under a slot's own name it lends that in floats."""

    lent: list[Any]

    def __missing__(self, key: Any) -> Tensor:
        for entries, name, floats, _ in self.lent:
            if entries is self and name == key:
                return floats  # type: ignore[no-any-return]
        with torch.inference_mode(False):
            floats = codes.as_floats(packed.by_slot(self)[key])
        self.lent.append((self, key, floats, writes_to(floats)))
        return floats

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)


def is_stages(key: Any) -> bool:
    """Whether a stage's state has given an entry this key."""
    return _STAGES_KEY.search(str(key)) is not None


def of_users(entries: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: x for key, x in entries.items() if not is_stages(key)}


def _is_added(place: _keys.Place) -> bool:
    return bool(place.holders) and isinstance(place.holders[0].description, Added)


def has_state(entries: Any) -> bool:
    return bool(entries) and not all(map(is_hidden, entries))


def is_hidden(key: Any) -> bool:
    return isinstance(key, str) and key.startswith((RUN, LAG))


class View:
    """A state, bound to parameters as they are at one time.

    Attributes:
        tree: The parameters as the chain sees them.
        chain_state: That of the stage before the groups, and theirs. `leaves` are its leaves.
        untouched: By identity, each leaf that is as `init` made it, or that is to be taken from the
            weights again, and its version.
        waiting: The parameters whose entries are shown from their first gradient.
        present: Which parameters had gradients last, and `pattern`, if the counters still know it.
        is_apart: Whether a leaf with a lag may step, and `may_fill`, whether one with no gradient.
        lent: The floats that `Entries` have lent.
        shown_in: The id of `optimizer.state`.
    """

    members = Members({}, {}, ())  # these serve before there is a view
    lent: Any = ()
    forms: Any = ()
    tensors: Any = ()
    present: Any = ()
    waiting: Any = ()
    shown_in: Any = None
    _snapshot: Any = ()
    _loose: Any = ()
    untouched: Any = MappingProxyType({})

    def __init__(
        self,
        run: "Runtime",
        layout: Layout,
        members: Members,
        leaves: list[Any],
        tallies: list[Tally],
        others: dict[Any, Any],
    ) -> None:
        self.layout, self.members, self.tallies, self._others = layout, members, tallies, others
        self.tree, self.homes, self.leaves = run.tree(members), layout.homes, leaves
        self.chain_state = pytrees.unflatten(layout.spec, leaves)
        self.lent, self.untouched, self.waiting = [], {}, set[Any]()
        self._shown: list[Tensor] = []
        self._dicts: list[Any] = []
        self.pattern: bytes | None = None
        self.is_apart = False
        stated = [x for tx in run.all_stages(layout.setup) for x in tx._stated()]
        self.may_fill = any(x.accumulates or x.fills_none for x in stated)
        self.tensors = list(self.tree.values())
        self.forms = dict(zip(map(id, self.tensors), map(_form, self.tensors)))
        outside = [
            (members.params[n], members.places[n][0])
            for n in members.params.keys() - members.trained
        ]
        self._outside = [p for p, _ in outside]
        self._expected = [p for p, number in outside if run.expects(layout.setup, p, number)]

    # Letting go of the state.

    def loosen(self) -> None:
        """Hold weakly what `optimizer.state` shows, since its reader may take tensors out."""
        if self._snapshot:
            self._ids = list(map(id, self._snapshot))
            shown = set(self._ids)
            self._loose = [
                weakref.ref(x)
                if name is not None and isinstance(x, Tensor) and id(x) in shown
                else x
                for (name, _, _), x in zip(self.homes, self.leaves)
            ]
            self._snapshot, self._dicts = (), []
        for name in ("leaves", "chain_state") if self._loose else ():
            vars(self).pop(name, None)

    @functools.cached_property
    def leaves(self) -> list[Any]:
        """One that has been freed is None."""
        return [x() if type(x) is weakref.ref else x for x in self._loose]

    @functools.cached_property
    def chain_state(self) -> Tree:
        return pytrees.unflatten(self.layout.spec, self.leaves)

    def _tighten(self, optimizer: "Optimizer") -> None:
        """Undo `loosen`, if nothing has changed. A new tensor may have a freed one's id."""
        if all([x() is not None for x in self._loose if type(x) is weakref.ref]):
            dicts = list(map(state_of(optimizer).get, self._shown))
            if list(map(id, seen := _seen(optimizer, dicts))) == self._ids:
                self.hold(self.chain_state, self.leaves)
                self._snapshot, self._dicts = seen, dicts

    def hold(self, state: Tree, leaves: list[Any]) -> None:
        self.chain_state, self.leaves, self._loose = state, leaves, ()

    # Noticing changes.

    def is_current(self, optimizer: "Optimizer", knows_forms: bool) -> bool:
        while self.lent:  # floats that were written to replace their codes
            entries, key, floats, version = self.lent.pop()
            entries.update({key: floats} if writes_to(floats) != version else {})
        if self._loose:
            self._tighten(optimizer)
        return (
            bool(self._snapshot)
            and are_same(_seen(optimizer, self._dicts), self._snapshot)
            and not (self._outside and self.has_newcomers())
            and not any([tally.is_edited() for tally in self.tallies])
            and (knows_forms or list(map(_form, self.tensors)) == [*self.forms.values()])
        )

    def has_newcomers(self) -> bool:
        has_gradients = map(operator.is_not, map(grad_of, self._outside), itertools.repeat(None))
        return any(has_gradients) or any(map(_requires_grad, self._expected))

    def expect(self, pattern: bytes, is_final: bool = True) -> None:
        """Tell the counters which parameters have gradients, and see whether their counts differ.

        On the CPU that follows from the state alone, so a resumed run rounds alike.
        """
        self.present = present = np.frombuffer(pattern, np.bool_)
        self.is_apart = False
        places = {name: i for i, name in enumerate(self.tree)}
        for tally in self.tallies:
            names = tally.counter.names
            own = present if len(names) == len(present) else present[[places[n] for n in names]]
            self.is_apart |= tally.expect(own, self.may_fill, is_final)
        is_settled = not (self.may_fill and any([x.behind.any() for x in self.tallies]))
        self.pattern = pattern if is_final and is_settled else None

    # Copies of the weights.

    def mark(self, leaves: Iterable[Any]) -> None:
        self.untouched |= {id(x): (x, _version(x)) for x in leaves if isinstance(x, Tensor)}

    def is_untouched(self, x: Any) -> bool:
        return id(x) in self.untouched and self.untouched[id(x)][1] == _version(x)

    def retake(self, params: Iterable[Tensor]) -> None:
        """Have the copies that stages keep of these weights taken again, before their next use."""
        ids = set(map(id, params))
        names = {name for name, p in self.members.params.items() if id(p) in ids}
        for (name, *_), x in zip(self.homes, self.leaves) if names and self.layout.may_copy else ():
            is_joint = name is None and isinstance(x, Tensor) and x.ndim > 0
            self.mark([x] if name in names or is_joint else ())

    @torch.inference_mode(False)
    @torch.no_grad()
    def take_copies(self, run: "Runtime") -> None:
        """Into the leaves that are `untouched`, which stay so."""
        with Copies(self.tensors) as copies:
            fresh = pytrees.leaves(state := run.init(self.layout.setup, self.members))
        anchored = set(map(id, _anchored(state, copies)))
        taken = [(x, new) for x, new in zip(self.leaves, fresh) if self.is_untouched(x)]
        self.untouched = {}
        self.mark([x.copy_(new) for x, new in taken if copies.has(new) or id(new) in anchored])

    # Entries.

    def entries(self, run: "Runtime", leaves: Sequence[Any]) -> dict[Any, dict[Any, Any]]:
        """What `optimizer.state` shows of these leaves, by name."""
        found: dict[Any, dict[Any, Any]] = {name: {} for name in self.members.trained}
        apart = {tally.counter.key for tally in self.tallies if tally.steps}
        for tally in self.tallies:
            for name, step in zip(tally.counter.names, tally.steps):
                found[name][tally.counter.key] = step
        for (name, key, sharers), x in zip(self.homes, leaves):
            if name is not None and x is not None:
                found.setdefault(name, {})[key] = x
            elif x is not None and key not in apart:
                for holder in run.holders(sharers, self.members):
                    found.setdefault(holder, {})[key] = x
        if run.waits:
            return {name: own for name, own in found.items() if own and name not in self.waiting}
        return found

    def redrawn(self) -> "View":
        """This view, with new secret keys, as a loaded state needs."""
        if self.layout.has_secret:
            self.chain_state = secrecy.redrawn(self.chain_state)
            self.leaves = pytrees.leaves(self.chain_state)
        return self

    def hidden(self, leaves: Sequence[Any]) -> dict[Tensor, dict[str, Any]]:
        """The entries that `optimizer.state` may not show."""
        found: dict[Any, dict[str, Any]] = {name: {} for name in self.members.params}
        for (name, key, sharers), x in zip(self.homes, leaves):
            for sharer in sharers if name is None and x is not None else ():
                found[sharer][RUN + key] = x
        for tally in self.tallies:
            lags = tally.vectors.lags.unbind() if tally.behind.any() else itertools.repeat(0)
            for name, lag in zip(tally.counter.names, lags):
                found[name][LAG + tally.counter.key] = lag
        return {self.members.params[name]: own for name, own in found.items() if own}

    def show(self, run: "Runtime", optimizer: "Optimizer") -> None:
        """Put the entries into `optimizer.state`, and take note of all that is there."""
        state, others = state_of(optimizer), self._others
        self.hold(self.chain_state, self.leaves)
        shown, self._shown = self.entries(run, self.leaves), []
        shared = {key for name, key, _ in self.homes if name is None}
        for name in dict.fromkeys([*shown, *others]):
            p, own = self.members.params[name], shown.get(name, {})
            entries = state.get(p)
            if name in others:
                own |= others[name]
            elif entries:  # it may have held the shared entries until it was frozen
                own = {k: x for k, x in entries.items() if k not in shared} | own
            if self.layout.is_packed and type(entries) is not Entries:
                entries = Entries() if any(map(packed.slot_of, own)) else entries
            entries = {} if entries is None else entries
            entries.clear()
            entries.update(own)
            if isinstance(entries, Entries):
                entries.lent = self.lent
            if own or name in shown or p in state:
                state[p] = entries
                self._shown.append(p)
        self._others, self.shown_in, self._dicts = {}, id(state), [state[p] for p in self._shown]
        self._snapshot = _seen(optimizer, self._dicts)


def state_of(optimizer: "Optimizer") -> Any:
    """`optimizer.state`, with no `loosen`. A proxy has none of its own."""
    state = vars(optimizer).get("state")
    return optimizer.state if state is None else state


def _seen(optimizer: "Optimizer", dicts: list[Any]) -> list[Any]:
    """Every object that someone may replace: if these are the same, nobody has."""
    found: list[Any] = []
    for group in optimizer.param_groups:
        found += group["params"]
        found.append(group)
    found += (state := state_of(optimizer))
    found += state.values()
    found += gc.get_referents(*dicts)  # their values, several times faster than a loop
    return found


def _anchored(state: Tree, copies: Copies) -> Iterable[Any]:
    """The slots of rules that keep a copy. From them, `cocob` would move as far again as it has."""
    for node in pytrees.named_tuples(state):
        slots = pytrees.leaves([getattr(node, name) for name in fields_of(type(node), "slot")])
        if not fields_of(type(node), "shared", "inner") and any(map(copies.has, slots)):
            yield from slots


def _version(x: Tensor) -> int:
    return writes_to(x) + (writes_to(_layout.local(x)) if _layout.is_sharded(x) else 0)
