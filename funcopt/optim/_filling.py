"""Making a view from entries by parameter and key, whatever form they are in."""

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from funcopt._base import numerics, secrecy
from funcopt._base.descriptions import Summed
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import flat as _flat
from funcopt._checkpoint import packed
from funcopt._checkpoint.keys import Place, names_a_record
from funcopt._core.lazy_fills import LazyFills, fill_of
from funcopt._distributed import layout as _layout
from funcopt.optim import _view
from funcopt.optim._checks import parameter_name
from funcopt.optim._counts import Tally
from funcopt.optim._view import LAG, RUN, Home, Layout, States, View, kind_of

if TYPE_CHECKING:
    from funcopt.optim._runtime import Optimizer, Runtime

LAZY_FROM = 2**22  # elements, from which a second state must not be allocated beside the first
_LAYOUTS_KEPT = 16  # DeepSpeed steps one group at a time


class Filling:
    """It changes nothing of the optimizer.

    Args:
        strict: For a checkpoint, which must have all the entries that are needed, and no others.
        copies: Share no tensor with `states`, apart from the optimizer's own.
    """

    def __init__(
        self,
        run: "Runtime",
        optimizer: "Optimizer",
        setup: Any,
        states: States,
        strict: bool = False,
        copies: bool = False,
    ) -> None:
        self.run, self.setup, self.groups = run, setup, optimizer.param_groups
        self.strict, self.copies = strict, copies
        self.members = members = run.members(optimizer, setup, states)
        self.entries = {n: dict(states[p] or ()) for n, p in members.params.items() if p in states}
        self.old = set(map(id, run.view.leaves))
        self.with_slots, self._ids = set[Any](), set[int]()
        kinds = tuple(map(kind_of, members.params.values()))
        key = setup, members.trained, tuple(members.places.items()), kinds
        self.layout = (
            run.layouts.pop(key) if key in run.layouts else Layout(run, setup, *self.first)
        )
        run.layouts = dict([*run.layouts.items()][1 - _LAYOUTS_KEPT :]) | {key: self.layout}

    def refuse(self, name: Any, problem: str) -> ValueError:
        where = parameter_name(self.groups, *self.members.places.get(name, (0, 0)))
        if self.strict:
            return ValueError(
                f"In the saved state, {where} {problem}. Load it with the model and the optimizer "
                "that were saved."
            )
        return ValueError(
            f"The state of {where} {problem}. Change it along with the parameter, or delete "
            "optimizer.state[p]."
        )

    @functools.cached_property
    def first(self) -> tuple[Tree, list[tuple[Home, Place]]]:
        """A fresh state, and where each leaf is filed. A load that fits needs none."""
        params, _, trained = self.members
        self._is_lazy = bool(self.entries) and sum(params[n].numel() for n in trained) >= LAZY_FROM
        mode = LazyFills() if self._is_lazy else contextlib.nullcontext()
        with torch.inference_mode(False), torch.no_grad(), mode:
            state = self.run.init(self.setup, self.members)
        return state, self.run.filed(state, self.members)

    def place(self, position: int) -> Place:
        return self.first[1][position][1]

    def fresh(self, position: int) -> Any:
        home, (_, x, _) = self.first[1][position]
        if not self._is_lazy or fill_of(x) is None:
            return x
        return _copy(x, self.members.params.get(home.name))

    @torch.inference_mode(False)
    @torch.no_grad()
    def view(self) -> View:
        run, layout, old = self.run, self.layout, self.run.view
        self._convert()
        self.found = {n for n, own in self.entries.items() if self.strict or _view.has_state(own)}
        leaves, absent, untouched = [], set(), []
        for i, home in enumerate(layout.homes):
            if home.name is None:
                value = self._shared(home, i in layout.counters)
            else:
                value = self.entries.get(home.name, {}).get(home.key)
            if value is None or (getattr(value, "is_meta", False) and self._is_blank(i, home)):
                absent.add(i)
                leaves.append(self._missing(i, home, value is None))
            else:
                self.with_slots.add(home.name)
                leaves.append(self._taken(i, home, value))
            if i in absent or (old.untouched and old.is_untouched(value)):
                untouched.append(leaves[i])
        tallies = [self._tally(i, leaves[i], i in absent) for i in layout.counters]
        view = View(run, layout, self.members, leaves, tallies, self._others())
        view.mark(untouched if layout.may_copy else ())
        view.waiting = {*self.members.trained} - self.with_slots if run.waits else set()
        return view

    def _is_blank(self, position: int, home: Home) -> bool:
        """An entry on the meta device is still to be made, but a checkpoint must have values."""
        if self.strict and self.layout.kinds[position][2].type != "meta":
            raise self.refuse(home.name, f"has {home.key!r} on the meta device, with no values")
        return True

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
        elif (
            home.name is None
            and place.is_in("counter")
            and (is_counter or not _view.ages_slots(place))
        ):
            # A new group joins a schedule or a window where it stands.
            for own in self.entries.values():
                if isinstance(x := own.get(RUN + home.key, own.get(home.key)), Tensor):
                    return like if x.is_meta else x.to(like.device, like.dtype, copy=True)
        return like

    def _taken(self, position: int, home: Home, value: Any) -> Any:
        kind, wanted = kind_of(value), self.layout.kinds[position]
        name, p = home.name, self.members.params.get(home.name)
        if isinstance(value, int | float) and wanted and len(wanted) == 3 and not wanted[0]:
            return torch.full((), value, dtype=wanted[1], device=wanted[2])
        if wanted is None:  # a Python number, or None
            is_number = isinstance(value, Tensor) and self.place(position).value is not None
            return value.item() if is_number else value
        if name is None:
            name = next(iter(home.sharers), None)
            if "key" in home.key and secrecy.is_blank(value):
                return self.fresh(position)
        is_alike = kind == wanted and value.layout == torch.strided
        if not is_alike and (problem := _misfit(value, self.place(position).value, self.strict)):
            if p is None and wanted[1] == getattr(value, "dtype", None) == torch.bool:
                return self._flags(position, value)
            if self.place(position).is_in("record"):
                return self.fresh(position)
            raise self.refuse(name, f"has an entry {home.key!r} that {problem}")
        if len(kind) > 3 and _layout.is_foreign(value):
            raise self.refuse(name, f"has only another rank's shard of {home.key!r}")
        if is_alike:  # what one group shares, another may have too
            is_copied = self.copies or (p is None and self.run.counts_dtype)
            is_copied = (is_copied and id(value) not in self.old) or id(value) in self._ids
            self._ids.add(id(value))
            return _copy(value, p) if is_copied else value
        if p is not None and self.run.keeps_dtype(value, p, self.strict):
            return value
        return _flat.loaded(self.fresh(position), [value])

    def _flags(self, position: int, old: Tensor) -> Tensor:
        """A window has a flag for each of its sums, and some parameters have joined."""
        window, flags = self.place(position).holders[-1].node, self.fresh(position).clone()
        had = [
            home.name in self.found
            for home, place in self.first[1]
            if any(x.node is window and isinstance(x.description, Summed) for x in place.holders)
        ]
        if len(had) != len(flags):
            return flags | old.any()
        flags[torch.tensor(had, device="cpu")] = old if old.shape == (sum(had),) else old.any()
        return flags

    def _tally(self, position: int, count: Tensor, is_new: bool) -> Tally:
        """A parameter that has slots and no count of its own has taken all of the run's steps."""
        counter, dtype = self.layout.counters[position], self.run.counts_dtype
        (_, key, names), device = counter, torch.device("cpu")
        if is_new and not self.entries:
            return Tally(counter, _vector([0] * len(names), device), count, dtype)
        owns = [self.entries.get(name, {}) for name in names]
        given = [own.get(key) if dtype else None for own in owns]
        lags = [own.get(LAG + key) for own in owns]
        has = [name in self.with_slots for name in names]
        for name, x, lag, has_slots in zip(names, given, lags, has) if dtype else ():
            if x.numel() == 1 if isinstance(x, Tensor) else isinstance(x, int | float):
                self.with_slots.add(name)
            elif x is not None or (self.strict and has_slots and lag is None):
                raise self.refuse(name, f"lacks a number under {key!r}")
        for name, x in zip(names, given if dtype else [count]) if self.strict else ():
            if x is not None and getattr(x, "is_cpu", True) and not 0 <= float(x) <= 2**31:
                raise self.refuse(name, f"has {float(x)} under {key!r}, which is no count of steps")
        if not (dtype or is_new) and all(has) and all([x is None for x in lags]):
            return Tally(counter, _vector([0] * len(names), device), count, dtype)
        # Nothing is read from an accelerator, except from a checkpoint.
        values = [0 if is_new and not self.found else count, *given, *lags]
        away = (x for x in values if isinstance(x, Tensor) and not (x.is_cpu or x.is_meta))
        device = device if self.strict or next(away, None) is None else count.device
        run, steps = _vector(values[:1], device), _vector(given, device, -1)
        if is_new and not self.found.isdisjoint(names):
            run = steps.amax(0, keepdim=True).clamp_min(int(any(has) and not dtype))
            count.copy_(run[0])
        unshown = torch.where(_vector(has, device) > 0, _vector(lags, device).minimum(run), run)
        tally = Tally(counter, torch.where(steps < 0, unshown, run - steps), count, dtype)
        tally.given = () if self.strict else given
        return tally

    def _others(self) -> dict[Any, dict[Any, Any]]:
        """The entries that the step does not use: the user's, or slots that are switched off."""
        layout = self.layout
        keys = set[Any]().union(*self.entries.values())
        staged = {k: str(k).removeprefix(RUN) for k in keys if _view.is_stages(k)}
        for key, bare in staged.items() if self.strict else ():
            is_known = (packed.slot_of(bare) or bare) in layout.slots or names_a_record(bare)
            if not (is_known or key.startswith(LAG)):
                name = next(name for name, own in self.entries.items() if key in own)
                raise self.refuse(name, f"also has {bare!r}")
        keys -= {*filter(_view.is_hidden, keys), *staged, *self.run.optional}
        if not keys:
            return {name: {} for name in self.entries}
        slots, none = {key: packed.slot_of(key) or key for key in keys}, set[Any]()
        return {
            name: {k: x for k, x in own.items() if k in keys and slots[k] not in used}
            for name, own in self.entries.items()
            for used in [layout.used.get(name, none)]
        }


def _copy(x: Tensor, p: Tensor | None) -> Tensor:
    """In its parameter's order in memory, if it has its shape. Codes are in row-major order."""
    if _layout.is_owned(x):
        return _layout.copied(x)
    if p is None or p.is_contiguous() or x.dtype == torch.uint8 or p.shape != x.shape:
        return x.clone(memory_format=torch.contiguous_format)
    is_alike = kind_of(p)[4:] == kind_of(x)[4:]
    return torch.empty_like(p if is_alike else x, dtype=x.dtype, device=x.device).copy_(x)


def _vector(values: Sequence[Any], device: torch.device, missing: int = 0) -> Tensor:
    values = [missing if x is None or getattr(x, "is_meta", False) else x for x in values]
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
