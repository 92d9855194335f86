"""The front end for torch's classes, whose groups, state and checkpoints stay as torch has them."""

import copy
import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.compat.optim import keeps_saved_dtypes
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import packed
from funcopt._checkpoint.keys import Holder, Place
from funcopt._core import EmptyState, GradientTransformation, codes
from funcopt._core.lazy_fills import LazyFills, fill_of
from funcopt._core.sparse import is_sparse
from funcopt._distributed import layout as _layout
from funcopt._stages.rounding import carry_as
from funcopt._stages.wrappers.compact import MIN_SIZE
from funcopt._stages.wrappers.sparse import LazyTables
from funcopt.optim._base import Base
from funcopt.optim._checks import (
    Group,
    each_once,
    from_config,
    meant,
    parameter_name,
    unknown_option,
)
from funcopt.optim._counted import Counted, CountedState, Stored
from funcopt.optim._format import Format
from funcopt.optim._formulas import Form, Formula, in_range
from funcopt.optim._runtime import Optimizer, Runtime
from funcopt.optim._saved import Saved
from funcopt.optim._stepper import Closure, Stepper
from funcopt.optim._view import Home, Members, Named, States, View
from funcopt.optim._whole import Options

# An int8 carry counts fractions of a last place. Its name says so, since torch casts what it loads.
CARRIES = {"carry": torch.float32, "carry in last places": torch.int8}
_DENSE = torch.strided


class TorchFormat(Format):
    """As in torch, a loaded state is the checkpoint's own tensors."""

    stamp, copies = "lr", False

    def saved_groups(self, states: Any, notes: Any) -> list[Group]:
        view, may_skip = self.run.view, self.run.unscales or self.run.options.skips
        for tally in view.tallies if may_skip and self.run.counts_dtype is None else ():
            # A buffer that only skipped steps have seen is none, and SGD has no count to say so.
            lags = (tally.vectors.lags == view.chain_state[1].step).tolist()
            for name in itertools.compress(tally.counter.names, lags):
                states.pop(view.members.params[name], None)
        return [{k: x for k, x in g.items() if k != "params"} for g in self.groups]

    def check(self, saved: list[Group]) -> None:
        for number, group in enumerate(saved):
            if self.run.formula.is_of_another(group):
                keys = [key for key in group if key not in ("params", "param_names")]
                raise ValueError(
                    f"Group {number} of the state_dict has the options {keys}, so it is not from "
                    f"{type(self.optimizer).__name__}. Load it into the optimizer that saved it."
                )

    def read(self, saved: Saved) -> tuple[States, list[Group]]:
        groups, states = [], {}
        for theirs, ours in zip(saved.groups, self.groups):
            own = {key: ours[key] for key in ("params", "param_names") if key in ours}
            groups.append(copy.deepcopy({k: x for k, x in theirs.items() if k not in own}) | own)
        blank: Any = object.__new__(type(self.optimizer))  # which fills in what older torchs lack
        Base.__setstate__(blank, {"state": {}, "param_groups": groups, "defaults": {}})
        for group in groups:
            for p in group["params"]:
                states[p] = self.run.fitted(p, saved.states.get(p, {}), group)
        return {p: own for p, own in states.items() if own}, groups


class Torchs(Runtime):
    """As in torch, a parameter joins with its first gradient. Each joining is a new trace, so from
    the third on all that require gradients join, and show their state once they have had one.
    """

    waits, optional, Format = True, ("step", *CARRIES), TorchFormat
    _has_complex = _has_sparse = False

    def __init__(self, formula: Formula, options: Options, optimizer: Optimizer) -> None:
        super().__init__(options)
        self.formula, self._defaults = formula, optimizer.defaults
        self._is_plain = (options.state_bits, options.rounding) == (32, "nearest")
        is_compensated = options.rounding == "compensated"
        self._carry = list(CARRIES)[options.state_bits < 32] if is_compensated else None
        if formula.shows_step or not self._is_plain:
            is_double = torch.get_default_dtype() == torch.float64
            self.counts_dtype = torch.float64 if is_double else torch.float32
        self._numbers = operator.itemgetter(*[x for x in formula.numbers if x not in ("b1", "b2")])
        self._keys = *formula.switches, *formula.settings, "differentiable"

    # Options.

    def add_group(self, optimizer: Optimizer, group: Any) -> None:
        Optimizer.add_param_group(optimizer, group)
        try:
            self.check(optimizer.param_groups)
        except Exception:
            optimizer.param_groups.pop()
            raise

    def option_names(self) -> Collection[str]:
        return self._defaults

    def settle(self, groups: list[Group]) -> tuple[Form, ...]:
        """A tensor may be anything, so it counts as on."""
        switches, settings, forms = self.formula.switches, self.formula.settings, []
        for group in groups:
            on = [key for key in switches if isinstance(x := group[key], Tensor) or x != 0]
            forms.append(frozenset([*on, *[(key, _hashable(group[key])) for key in settings]]))
        return tuple(forms)

    def fixed(self, groups: list[Group]) -> list[Any]:
        found: list[Any] = list(map(len, groups))
        for group in groups:
            found += map(group.get, self._keys)
        return found

    def check(self, groups: list[Group]) -> None:
        super().check(groups)
        for number, group in enumerate(groups):
            try:
                self.formula.check(group)
            except (TypeError, ValueError) as error:
                error.add_note(f"In group {number}.")
                raise
            if group.get("differentiable") and not self.is_as_torchs():
                raise ValueError(
                    "`differentiable=True` takes torch's own step, which has none of funcopt's "
                    "options. Drop those, or call funcopt.step with a chain, which has them all."
                )
            if (bits := self.options.state_bits) < 32 and group.get("centered"):
                raise ValueError(
                    f"Group {number} has `centered=True`, whose variance is a small difference of "
                    f"two moments and would be lost in {bits} bits. Drop it, or drop `state_bits`."
                )

    def is_as_torchs(self) -> bool:
        return self.max_grad_norm is None and self.options[2:] == Options()[2:]

    def live(self, groups: list[Group], setup: Any) -> list[Any]:
        found: list[Any] = []
        for group in groups:
            found += self._numbers(group)
            if "b1" in self.formula.numbers:
                b1, b2 = group["betas"]
                found += b1, b2
        return found

    def live_name(self, setup: Any, position: int) -> tuple[int, str]:
        number, column = divmod(position, len(self.formula.numbers))
        name = self.formula.numbers[column]
        return number, "betas" if name in ("b1", "b2") else name

    def build(self, view: View, table: Callable[[Any], Tensor]) -> GradientTransformation:
        """The vectors have an entry for each group, or for each leaf if their counts differ."""
        self._has_complex |= any(map(Tensor.is_complex, view.tree.values()))
        setup, width = view.layout.setup, len(self.formula.numbers)
        groups = {name: view.members.places[name][0] for name in view.tree}
        forms = tuple(dict.fromkeys(setup[number] for number in groups.values()))
        leaves = {
            name: (forms.index(setup[number]), i if view.is_apart else number)
            for i, (name, number) in enumerate(groups.items())
        }
        rows = np.array([*groups.values()] if view.is_apart else range(len(setup)))
        vectors = table(np.add.outer(np.arange(width), rows * width).ravel()).split(len(rows))
        tx, options = Counted(self.formula, forms, leaves, vectors), self.options
        return (
            tx if self._is_plain else Stored(tx, options.state_bits, options.rounding, self._carry)
        )

    def step(self, optimizer: Optimizer, extra: dict[str, Any], closure: Closure | None) -> None:
        if any([group.get("differentiable") for group in optimizer.param_groups]):
            self.check(optimizer.param_groups)
            theirs: Any = super(Base, optimizer).step.__func__  # type: ignore[misc]
            return (theirs.__wrapped__ if hasattr(theirs, "hooked") else theirs)(optimizer, **extra)  # type: ignore[no-any-return]
        if not self._has_sparse:  # a dense step looks at no layout
            try:
                return self._numbered(optimizer, extra, closure)
            except Exception:
                if not self._check_sparse(optimizer.param_groups):
                    raise
        self._has_sparse = self._check_sparse(optimizer.param_groups) or self._has_sparse
        self._numbered(optimizer, extra, closure)

    def _numbered(self, optimizer: Optimizer, extra: Any, closure: Closure | None) -> None:
        try:
            super().step(optimizer, extra, closure)
        except Exception as error:
            error.add_note("Leaves are numbered through all groups.")
            raise

    def _check_sparse(self, groups: list[Group]) -> bool:
        """Whether any gradient is sparse. It refuses what torch does, and what is not lazy."""
        found = [x for x in each_once(groups) if getattr(x[2].grad, "layout", _DENSE) != _DENSE]
        for number, position, p in found:
            (form,) = self.settle([groups[number]])
            if not (self.formula.takes_sparse and is_sparse(p.grad)):
                why = "which this class does not take. Use SparseAdam or funcopt.sparse_rows"
            elif "weight_decay" in form:
                why = "which `weight_decay` is not compatible with. Set that to 0 for its group"
            elif self.options.state_bits < 32 and self.formula.slots(form) and not _moves_all(form):
                why = "but compact state is not kept by rows. Drop `state_bits`"
            else:
                continue
            raise RuntimeError(
                f"{parameter_name(groups, number, position)} has a sparse gradient, {why}, or "
                "build its embedding with sparse=False."
            ) from None
        return bool(found)

    def run(
        self, stepper: Stepper, optimizer: Optimizer, extra: Any, closure: Any, grads: Any
    ) -> None:
        """Kernels take a complex tensor as a real one, with its two parts along a last axis."""
        if self._has_sparse:
            stepper.tables = stepper.tables or LazyTables(stepper.tx)
            for name, grad in grads.items():
                form = self.view.layout.setup[self.view.members.places[name][0]]
                if is_sparse(grad) and (_moves_all(form) or grad.is_complex() or not grad.ndim):
                    grads[name] = numerics.promote(grad).to_dense()
        if not self._has_complex:
            return super().run(stepper, optimizer, extra, closure, grads)
        params, grads, state = pytrees.map_kind(
            _as_real, Tensor, (self.view.tree, grads, self._state)
        )

        kept = [state]
        stepper.step(params, state, extra, closure, kept.append, grads)
        for old, x in zip(map(_as_real, pytrees.leaves(self._state)), pytrees.leaves(kept[-1])):
            if old is not None and old.data_ptr() != x.data_ptr():
                old.copy_(x)

    # State.

    def named(self, optimizer: Optimizer) -> tuple[Named, dict[Any, tuple[int, int]]]:
        for group in optimizer.param_groups:  # its parameters may have been replaced
            self.formula.check(group)
        rows = list(each_once(optimizer.param_groups))
        return {i: row[2] for i, row in enumerate(rows)}, {i: row[:2] for i, row in enumerate(rows)}

    def _carried(self, optimizer: Optimizer) -> States:
        """SGD's count only says whether a buffer has had a gradient, so it follows the buffer."""
        states, ours = dict(super()._carried(optimizer)), set(map(id, self.view.leaves))
        setup = self.settle(groups := optimizer.param_groups)
        for number, _, p in () if self.formula.shows_step else each_once(groups):
            own = dict(states.get(p) or ())
            held = [x for k, x in own.items() if "momentum_buffer" in str(k) and x is not None]
            if self.counts_dtype is None and not ours.issuperset(map(id, held)):
                return dict(optimizer.state)
            if self.counts_dtype and own and "momentum" in setup[number]:
                states[p] = {"step": 1} | own if held else own | {"step": 0}
        return states

    def expects(self, setup: Any, p: Tensor, number: int) -> bool:
        """Ranks whose gradients differ must still agree on the collectives."""
        is_free = not self.formula.slots(setup[number])
        return is_free or self._joinings > 1 or self.options.in_backward or _layout.is_sharded(p)

    def stages(self, setup: Any) -> list[GradientTransformation]:
        return []

    def counts_apart(self, setup: Any, place: Place) -> bool:
        """Of plain SGD, only dampening reads a count."""
        return self.counts_dtype is not None or any("dampening" in form for form in setup)

    def init(self, setup: Any, members: Members) -> tuple[Tree, Tree]:
        slots: dict[str, dict[int, Any]] = {}
        for name in members.trained:
            p = members.params[name]
            for key in self.formula.slots(setup[members.places[name][0]]):
                slots.setdefault(key, {})[name] = self._first_slot(p)
            if product := self.formula.product:
                one = torch.ones((), dtype=self.counts_dtype, device=p.device)
                slots.setdefault(product, {})[name] = one
            if self._carry is not None and numerics.is_narrow(p):
                carry = torch.zeros_like(p, dtype=CARRIES[self._carry])
                slots.setdefault(self._carry, {})[name] = carry
        device = numerics.device_of(self.tree(members).values())
        return EmptyState(), CountedState(numerics.zero_count(device), slots)

    def _first_slot(self, p: Tensor) -> Any:
        """In 16 bits, as torch keeps them, a slow average stands still and a square underflows."""
        dtype, bits = numerics.working_dtype(p.dtype), self.options.state_bits
        form = codes.form_for(p, bits, dtype) if bits < 32 and p.numel() >= MIN_SIZE else None
        if form is None:
            return self.formula.first_slot(p, self._defaults, dtype)
        with LazyFills():
            value: Any = fill_of(self.formula.first_slot(p, self._defaults, dtype))
        return codes.filled(form, p, value)

    def filed(self, state: Tree, members: Members) -> list[Any]:
        own: CountedState = state[1]
        step = Place("step", own.step, (Holder(own, "", "step"),))
        found = [(Home(None, "step", members.trained), step)]
        for key, column in sorted(own.slots.items()):
            for name, slot in column.items():
                parts = {key: slot} if isinstance(slot, Tensor) else packed.by_part({key: slot})
                found += [(Home(name, k), Place(k, parts[k])) for k in sorted(parts)]
        return found

    def holders(self, sharers: tuple[Any, ...], members: Members) -> Iterable[Any]:
        return ()

    def keeps_dtype(self, value: Tensor, param: Tensor, is_loaded: bool) -> bool:
        """A dtype that the user has chosen stays, unless it is a 16-bit parameter's own."""
        if (is_loaded and not keeps_saved_dtypes()) or not self._is_plain:
            return False
        was_cast = id(param) in self.view.forms and self.view.forms[id(param)][1] != param.dtype
        is_placed = value.device == param.device and _layout.is_sharded(
            value
        ) == _layout.is_sharded(param)
        is_other = value.is_floating_point() and value.dtype != param.dtype
        return is_placed and is_other and not was_cast

    def fitted(self, p: Tensor, entries: Any, group: Group) -> dict[Any, Any]:
        """Saved entries, in the range and with the carry that we keep."""
        own = {k: x for k, x in entries.items() if x is not None or k != "momentum_buffer"}
        if is_sparse(own.get("momentum_buffer")):  # as torch's SGD may keep it
            own["momentum_buffer"] = own["momentum_buffer"].to_dense()
        if own and not self.formula.shows_step and self.counts_dtype is not None:
            own.setdefault("step", 1)
        for name in CARRIES.keys() & own:
            held = own.pop(name)  # with no rounding it would go stale, and is under a last place
            if self._carry is not None and numerics.is_narrow(p) and held.shape == p.shape:
                held = held.to(p.device, CARRIES[name])
                own[self._carry] = carry_as(CARRIES[self._carry], held, p)
        return in_range(p, own, group) if p.dtype == torch.float16 or _has_halves(own) else own


def _moves_all(form: Form) -> bool:
    """As in torch, SGD's momentum goes on moving the rows that have no gradient."""
    return "momentum" in form


def _hashable(x: Any) -> Any:
    x = x.tolist() if isinstance(x, Tensor) else x
    return x if isinstance(x, str) or not isinstance(x, Iterable) else tuple(map(_hashable, x))


def _as_real(x: Any) -> Any:
    is_complex = x is not None and x.is_complex()
    return torch.view_as_real(x.detach().resolve_conj()) if is_complex else x


def _has_halves(entries: Any) -> bool:
    return any([getattr(x, "dtype", None) is torch.float16 for x in entries.values()])


class DropIn(Base):
    """Comes before one of torch's classes."""

    _formula: Formula

    def __init__(self, arguments: dict[str, Any], *ours: str) -> None:
        """From the `locals()` of a subclass, which has itself seen to those named `ours`."""
        theirs = {k: x for k, x in arguments.items() if k not in ("self", "__class__", *ours)}
        bound = theirs.pop("max_grad_norm")
        options = Options(**{k: theirs.pop(k) for k in Options._fields[1:]}).checked()
        super().__init__(**theirs | {"params": from_config(theirs["params"])})
        for p in filter(numerics.is_narrow, self.state):  # Adagrad has made its sums, and rounded
            self.state[p]["sum"] = self._formula.first_slot(p, self.defaults, torch.float32)
        self._run = Torchs(self._formula, options, self)
        self._start(bound)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch, a group may have keys of your own, but not misspelt options."""
        for key in param_group if isinstance(param_group, dict) else ():
            if meant(key, self.defaults):
                raise ValueError(
                    unknown_option(f"Group {len(self.param_groups)}", key, self.defaults)
                )
        super().add_param_group(param_group)

    def _pickled(self) -> dict[str, Any]:
        options = self._run.options
        return {"_backend": options.backend, "_stored_as": options[2:4]}

    def _unpickled(self, state: dict[str, Any], hooked: bool) -> States:
        bits, rounding = state.get("_stored_as", (32, "nearest"))
        options = Options(None, state["_backend"], bits, rounding, hooked)
        run = self._run = Torchs(self._formula, options, self)
        rows = each_once(groups := self.param_groups)
        return {p: run.fitted(p, self.state[p], groups[n]) for n, _, p in rows if self.state.get(p)}
