"""The state tree of a step, and the same tensors by parameter and key in `optimizer.state`.

`optimizer.state` is the truth. A view is made anew from it whenever anyone has changed it, and a
checkpoint or an assigned state is turned into such entries first. Two kinds of entry are never
shown: under `RUN + key` the value that all parameters share, and under `LAG + key` the number of a
count's steps that the parameter has missed.
"""

import contextlib
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees, secrecy
from funcopt._base.compat.optim import writes_to
from funcopt._base.descriptions import Added, fields_of, positions
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import flat as _flat
from funcopt._checkpoint import keys as _keys
from funcopt._checkpoint import packed
from funcopt._checkpoint.windows import part_key, split_key
from funcopt._core import codes
from funcopt._core.lazy_fills import LazyFills, fill_of
from funcopt._distributed import layout as _layout
from funcopt.optim._counts import Counter, Tally

if TYPE_CHECKING:
    from funcopt.optim._runtime import Runtime

RUN, LAG = "run's ", "lag of "
OWN_NAME = "*"  # stands for the parameter's name in the keys of its state
LAZY_FROM = 2**22  # elements, from which a second state must not be allocated beside the first
_STAGES_KEY = re.compile(r"\w\.\d+(/|$)")

Named = dict[Any, Tensor]
States = Mapping[Tensor, Mapping[Any, Any]]
_form = operator.attrgetter("shape", "dtype", "device")


def kind_of(x: Any) -> Any:
    if type(x) in (Tensor, torch.nn.Parameter):
        return _form(x)
    return (*_form(x), type(x), getattr(x, "placements", None)) if isinstance(x, Tensor) else None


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
        counters: By position among the leaves, each count that parameters keep apart.
        steppers: What the runtime has built for it.
    """

    def __init__(self, run: "Runtime", setup: Any, state: Tree, filed: list[Any]) -> None:
        self.setup, self.spec = setup, pytrees.flatten(state)[1]
        self.homes: list[Home] = [home for home, _ in filed]
        self.kinds = [kind_of(place.value) for _, place in filed]
        self.steppers: dict[Any, Any] = {}
        self.slots = {packed.slot_of(home.key) or home.key for home in self.homes}
        self.is_packed = any(map(packed.slot_of, {home.key for home in self.homes}))
        shared = [place for home, place in filed if home.name is None]
        self.added = {home.key for home, place in filed if _is_added(place)}
        self.has_secret = any(x.description.secret for place in shared for x in place.holders)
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


class Filling:
    """Working out a view's leaves from entries. It changes nothing.

    `strict` is for a checkpoint, which must have all the entries that are needed, and no others.
    """

    def __init__(
        self, run: "Runtime", setup: Any, members: Members, refuse: Callable[[Any, str], Exception]
    ) -> None:
        self.run, self.setup, self.members, self.refuse = run, setup, members, refuse
        self.is_first = not run.view.leaves

    @functools.cached_property
    def first(self) -> tuple[Tree, list[Any]]:
        """A fresh state, and where each leaf is filed."""
        params = self.members.params
        is_large = sum([params[name].numel() for name in self.members.trained]) >= LAZY_FROM
        self._is_lazy = is_large and not (self.is_first and not self.run.waits_for_gradients)
        with LazyFills() if self._is_lazy else contextlib.nullcontext():
            state = self.run.init(self.setup, self.members)
        return state, self.run.filed(state, self.members)

    def place(self, position: int) -> _keys.Place:
        return self.first[1][position][1]  # type: ignore[no-any-return]

    def fresh(self, position: int) -> Any:
        home, place = self.first[1][position]
        if not self._is_lazy or fill_of(x := place.value) is None:
            return place.value
        p = self.members.params.get(home.name)
        is_alike = p is not None and (p.shape, kind_of(p)[4:]) == (x.shape, kind_of(x)[4:])
        if is_alike and x.dtype != torch.uint8:  # codes are in row-major order
            return torch.empty_like(p, dtype=x.dtype, device=x.device).copy_(x)  # type: ignore[arg-type]
        return x.clone(memory_format=torch.contiguous_format)

    def view(self, layout: Layout, states: States, strict: bool, copies: bool) -> "View":
        run, params, self.layout = self.run, self.members.params, layout
        self.strict, self.copies = strict, copies
        self.old = set(map(id, run.view.leaves))
        self.entries = {n: dict(states[p] or ()) for n, p in params.items() if p in states}
        self._convert()
        self.found = {n for n, own in self.entries.items() if strict or has_state(own)}
        self.with_slots: set[Any] = set()
        leaves, new, absent = [], [], set()
        for i, home in enumerate(layout.homes):
            if home.name is None:
                value = self._shared(home, i in layout.counters)
            else:
                value = self.entries.get(home.name, {}).get(home.key)
            if value is None or getattr(value, "is_meta", False):
                new.append(i)
                absent.add(i)
                leaves.append(self._missing(i, home, value is None))
            else:
                self.with_slots.add(home.name)
                leaves.append(self._taken(i, home, value))
                new += [i] * (leaves[i] is not value and run.view.is_untouched(value))
        tallies = [self._tally(i, leaves, i in absent) for i in layout.counters]
        self._drop_others()
        view = View(run, layout, self.members, leaves, tallies, self.entries)
        if run.may_copy(self.setup):
            view.mark([*filter(run.view.is_untouched, leaves), *map(leaves.__getitem__, new)])
        if run.waits_for_gradients:
            view.waiting = {*self.members.trained} - self.with_slots
        return view

    def _convert(self) -> None:
        """Give each slot the form that it has in the layout: floats, or codes of some kind."""
        keys = set[Any]().union(*self.entries.values())
        if not (keys and (self.layout.is_packed or any(map(packed.slot_of, keys)))):
            return
        likes: dict[Any, dict[str, int]] = {}
        for i, home in enumerate(self.layout.homes):
            likes.setdefault(home.name, {})[home.key] = i
        for name, own in self.entries.items():
            like = likes.get(name, {})
            own = {k: x for k, x in own.items() if packed.slot_of(k) not in own}  # floats win
            if any(k not in own for k in like):
                models = {k: self.place(i).value for k, i in like.items()}
                own = dict(packed.converted(models, own))
            self.entries[name] = own

    def _shared(self, home: Home, is_counter: bool) -> Any:
        """Where the parameters differ, a value that someone has put in wins."""
        keys = [RUN + home.key] + [home.key] * (not (is_counter and self.run.counts_dtype))
        owns = list(filter(None, map(self.entries.get, home.sharers)))
        values = (own[key] for key in keys for own in owns if key in own)
        first = next(values, None)
        if id(first) not in self.old:
            return first
        return next((x for x in values if id(x) not in self.old), first)

    def _missing(self, position: int, home: Home, is_absent: bool) -> Any:
        names = home.sharers if home.name is None else (home.name,)
        owner = next((n for n in names if n in self.found), None)
        is_counter = position in self.layout.counters
        if owner is not None and is_counter and self.run.counts_dtype:  # `_tally` works it out
            return numerics.zero_count(self.layout.kinds[position][2])
        like, place = self.fresh(position), self.place(position)
        if owner is not None and is_absent and like is not None:
            if home.key in self.layout.added:
                return torch.zeros_like(like)
            if self.strict and not (place.is_in("record") or home.key in self.run.optional):
                raise self.refuse(owner, f"lacks {home.key!r}")
        elif home.name is None and place.is_in("counter") and (is_counter or not ages_slots(place)):
            # A new group joins a schedule or a window where it stands.
            for own in self.entries.values():
                if isinstance(x := own.get(RUN + home.key, own.get(home.key)), Tensor):
                    return like if x.is_meta else x.to(like.device, like.dtype, copy=True)
        return like

    def _taken(self, position: int, home: Home, value: Any) -> Any:
        kind, wanted = kind_of(value), self.layout.kinds[position]
        if isinstance(value, int | float) and wanted and len(wanted) == 3 and not wanted[0]:
            return torch.full((), value, dtype=wanted[1], device=wanted[2])
        is_new = id(value) not in self.old
        if kind == wanted and not (is_new and home.name is None) and not _layout.is_sharded(value):
            return value.clone() if self.copies and is_new and kind else value
        name = home.sharers[0] if home.name is None and home.sharers else home.name
        if kind != wanted or not isinstance(value, Tensor):
            like, place = self.place(position).value, self.place(position)
            if not isinstance(like, Tensor):
                return value.item() if isinstance(value, Tensor) and like is not None else value
            if problem := _misfit(value, like, self.strict):
                is_flags = home.name is None and like.dtype == torch.bool and not self.strict
                if is_flags or place.is_in("record"):  # a window's, when the leaves have changed
                    return self.fresh(position)
                raise self.refuse(name, f"has an entry {home.key!r} that {problem}")
        if _layout.is_foreign(value):
            raise self.refuse(name, f"has only another rank's shard of {home.key!r}")
        if home.name is None and "key" in home.key and secrecy.is_blank(value):
            return self.fresh(position)
        if kind == wanted:
            is_shared = home.name is None and self.run.counts_dtype  # other groups may have it too
            return value.detach().clone() if is_new and (self.copies or is_shared) else value
        if self.run.keeps_dtype(value, self.members.params.get(home.name), self.strict):
            return value
        return _flat.loaded(self.fresh(position), [value])

    def _tally(self, position: int, leaves: list[Any], is_new: bool) -> Tally:
        """A parameter that has slots and no count of its own has taken all of the run's steps."""
        home, count, dtype = self.layout.homes[position], leaves[position], self.run.counts_dtype
        counter = self.layout.counters[position]
        if is_new and not self.entries:
            return Tally(
                counter,
                torch.zeros(len(home.sharers), dtype=torch.int32, device="cpu"),
                count,
                dtype,
            )
        owns = [self.entries.get(name, {}) for name in home.sharers]
        given, lag = [own.get(home.key) if dtype else None for own in owns], LAG + home.key
        lags = [own.get(lag, 0) for own in owns]
        has = [name in self.with_slots for name in home.sharers]
        for name, x, own, has_slots in zip(home.sharers, given, owns, has) if dtype else ():
            if _is_number(x):
                self.with_slots.add(name)
            elif x is not None or (self.strict and has_slots and lag not in own):
                raise self.refuse(name, f"lacks a number under {home.key!r}")
        # Nothing is read from an accelerator, except from a checkpoint.
        values = [0 if is_new and not self.found else count, *given, *lags]
        away = [x for x in values if isinstance(x, Tensor) and not x.is_cpu and not x.is_meta]
        device = count.device if away and not self.strict else torch.device("cpu")
        run = _vector(values[:1], device)
        steps = _vector([-1 if x is None else x for x in given], device)
        if is_new and any(name in self.found for name in home.sharers):
            run = steps.amax(0, keepdim=True).clamp_min(int(any(has) and not dtype))
            count.copy_(run[0])
        unshown = torch.where(_vector(has, device) > 0, _vector(lags, device).minimum(run), run)
        tally = Tally(counter, torch.where(steps < 0, unshown, run - steps), count, dtype)
        tally.given = () if self.strict or self.copies else given
        return tally

    def _drop_others(self) -> None:
        """Leave only the entries that no stage of ours would make, which are the user's own."""
        ours = {home.key for home in self.layout.homes} | self.layout.slots
        keys = set[Any]().union(*self.entries.values()) - ours
        staged = {k: str(k).removeprefix(RUN) for k in keys if is_stages(k)}
        foreign = {
            k: bare
            for k, bare in staged.items()
            if self.strict and not k.startswith(LAG) and (packed.slot_of(bare) or bare) not in ours
            if not _keys.names_a_record(bare)
        }
        gone = {k for k in keys if _is_hidden(k) or packed.slot_of(k)}
        gone |= {*ours, *staged, *self.run.optional}
        for name, own in self.entries.items():
            if foreign and (extra := [foreign[k] for k in own if k in foreign]):
                raise self.refuse(name, f"also has {pytrees.some(extra)}")
            self.entries[name] = {k: own[k] for k in itertools.filterfalse(gone.__contains__, own)}


def is_stages(key: Any) -> bool:
    """Whether a stage's state has given an entry this key."""
    return _STAGES_KEY.search(str(key)) is not None


def _is_added(place: _keys.Place) -> bool:
    return bool(place.holders) and isinstance(place.holders[0].description, Added)


def has_state(entries: Any) -> bool:
    return bool(entries) and not all(map(_is_hidden, entries))


def _is_hidden(key: Any) -> bool:
    return isinstance(key, str) and key.startswith((RUN, LAG))


def _is_number(x: Any) -> bool:
    return x.numel() == 1 if isinstance(x, Tensor) else isinstance(x, int | float)


def _vector(values: Sequence[Any], device: torch.device) -> Tensor:
    values = [0 if getattr(x, "is_meta", False) else x for x in values]
    if device.type == "cpu" or not any(isinstance(x, Tensor) for x in values):
        return numerics.constants(list(map(int, values)), torch.int32, device)
    return torch.stack([numerics.as_scalar(x, torch.int32, device).reshape(()) for x in values])


def _misfit(value: Any, like: Tensor, strict: bool) -> str | None:
    is_known = type(value) in (Tensor, torch.nn.Parameter, type(like)) or _layout.is_sharded(value)
    if not is_known or value.layout != torch.strided:
        return f"is a {type(value).__name__}, not a plain tensor"
    if value.shape != like.shape:
        return f"has shape {tuple(value.shape)}, not {tuple(like.shape)}"
    kinds = [(x.is_complex(), x.is_floating_point() and x.ndim > 0) for x in (value, like)]
    if kinds[0] != kinds[1] and (strict or value.is_complex()):
        return f"is {value.dtype}, not {like.dtype}"  # such as a carry, which counts other units
    return None


class View:
    """A state, bound to parameters as they are at one time.

    Attributes:
        tree: The parameters as the chain sees them.
        chain_state: That of the stage before the groups, and theirs. `leaves` are its leaves.
        untouched: By identity, each leaf that is as `init` made it, or that is to be taken from the
            weights again, and its version.
        waiting: The parameters whose entries are shown from their first gradient.
        lent: The floats that `Entries` have lent.
    """

    members = Members({}, {}, ())  # these serve before there is a view
    leaves: Any = ()
    lent: Any = ()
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
        self.pattern: bytes | None = None
        self.is_apart = self.may_fill = False

    def mark(self, leaves: Iterable[Any]) -> None:
        self.untouched |= {id(x): (x, _version(x)) for x in leaves if isinstance(x, Tensor)}

    def is_untouched(self, x: Any) -> bool:
        return id(x) in self.untouched and self.untouched[id(x)][1] == _version(x)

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
        if run.waits_for_gradients:
            return {name: own for name, own in found.items() if own and name not in self.waiting}
        return found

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

    def show(self, run: "Runtime", state: Any) -> list[dict[Any, Any]]:
        """Put the entries into `optimizer.state`, and return the dicts that hold them."""
        shown, dicts, others = self.entries(run, self.leaves), [], self._others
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
                dicts.append(entries)
        self._others = {}
        return dicts


def _version(x: Tensor) -> int:
    return writes_to(x) + (writes_to(_layout.local(x)) if _layout.is_sharded(x) else 0)
