"""What `funcopt.optim`'s five classes put in place of torch's step."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.compat.optim import keeps_saved_dtypes, never_compiled, takes_scaled_gradients
from funcopt._checkpoint import packed
from funcopt._core import EmptyState, identity
from funcopt._core.properties import TRANSPARENT
from funcopt._core.recipes import frozen
from funcopt._core.wrapper import Wrapper
from funcopt._engine.backends.choice import NAMES
from funcopt._engine.runtime.fused import FusedStep, fuse
from funcopt._stages.clipping import clip_by_global_norm
from funcopt.optim import _group_checks
from funcopt.optim._counted import Counted, Scaled, Stored
from funcopt.optim._formulas import Form, Formula, in_range
from funcopt.optim._group_checks import Group, parameter_name
from funcopt.optim._in_backward import InBackward, Opened, unhook
from funcopt.optim._partitions import Partitions
from funcopt.optim._storage import CARRIES, Storage, Uncast, slots_in
from funcopt.optim._table import Numbers, Table
from funcopt.optim._torch_state import Members, each_once, grad_of, misfit

_CLIP_EPS = 1e-6  # that of `clip_grad_norm_`


@frozen
class _ByKey(Wrapper):
    """`inner` on lists, given dicts by position."""

    inner: Any
    State = tuple
    _before = TRANSPARENT

    def _update(self, updates: Any, state: Any, params: Any, ctx: Any) -> Any:
        moves, state = ctx.run(self.inner, list(updates.values()), state, list(params.values()))
        return dict(enumerate(moves)), state


class _Run:
    """All that changes at a step. Lightning calls our methods on a proxy, so they set nothing."""

    def __init__(self, formula: Formula, storage: Storage) -> None:
        self.formula, self.storage, self.numbers = formula, storage, Numbers()
        self.has_betas = "b1" in formula.numbers
        plain = [name for name in formula.numbers if name not in ("b1", "b2")]
        flags = [name for name in (*formula.switches, "differentiable") if name not in plain]
        self.getter = operator.itemgetter(*plain, *flags)
        self.columns = [*plain, *flags, *("b1", "b2") * self.has_betas]
        self.live = [self.columns.index(name) for name in formula.numbers]
        self.switches = [self.columns.index(x) for x in (*formula.switches, "differentiable")]
        self.switched, self.forms = b"", list[Form]()
        self.members: Members | None = None
        self.fused: FusedStep | None = None
        self.fused_for: Any = None
        self.record: Any = EmptyState()
        self.is_written, self.partitions = False, Partitions()

    def name_of(self, position: int) -> str:
        group, column = divmod(position, len(self.columns))
        return f"param_groups[{group}][{self.columns[column]!r}]"

    def read(self, groups: list[Group]) -> None:
        given: list[Any] = []
        for group in groups:
            given += self.getter(group)
            if self.has_betas:
                b1, b2 = group["betas"]
                given += b1, b2
        if self.numbers.read(given, self.name_of):
            self.is_written = False
        if not self.is_written:
            on = self.numbers.values.reshape(len(groups), -1)[:, self.switches] != 0
            if on.tobytes() != self.switched:
                if on[:, -1].any():
                    raise not_differentiable()
                self.forms = [frozenset(itertools.compress(self.formula.switches, x)) for x in on]
                self.switched, self.members_fit = on.tobytes(), False

    @torch.inference_mode(False)
    def regroup(self, optimizer: "DropIn") -> Members:
        optimizer._check_storage(optimizer._hooks is not None)
        members = Members(
            optimizer,
            self.formula,
            self.forms,
            self.storage,
            self.members,
            optimizer._hooks is not None,
        )
        size, counts = len(members.params), members.state.counts
        dtype = numerics.widest_dtype(counts.device)
        self.table = Table((len(self.live), size), dtype, counts.device)
        self.present, self.pattern = Table((size,), counts.dtype, counts.device), b""
        self.places = np.add.outer(self.live, members.groups * len(self.columns))
        rows = [self.table.tensor[row] for row in range(len(self.live))]
        self.extra = {
            "options": dict(zip(self.formula.numbers, rows)),
            "present": self.present.tensor,
        }
        self.is_written, self.fused_is_current = False, False
        held = [
            i
            for i in members.unshown
            if (entries := optimizer.state.get(members.params[i]))
            and _has_all(slots_in(entries), members.members[i].own)
        ]
        members.show(optimizer, held)
        self.members, self.members_fit = members, True
        return members

    def write(self, members: Members, pattern: bytes) -> None:
        if pattern != self.pattern:
            self.present.write(np.frombuffer(pattern, np.bool_).copy())
            self.pattern = pattern
        if not self.is_written:
            self.table.write(self.numbers.values[self.places])
            for position, value in self.numbers.elsewhere.items():
                group, column = divmod(position, len(self.columns))
                if column in self.live:
                    span = slice(*np.searchsorted(members.groups, (group, group + 1)).tolist())
                    self.table.put((self.live.index(column), span), value)
            self.is_written = True

    @torch.inference_mode(False)
    def compile(self, members: Members, max_norm: Any, backend: str) -> None:
        clip = (
            identity() if max_norm is None else clip_by_global_norm(_bound(max_norm), eps=_CLIP_EPS)
        )
        wanted = members.forms, id(max_norm) if isinstance(max_norm, Tensor) else max_norm, backend
        if wanted != self.fused_for:
            forms = tuple(dict.fromkeys(members.forms))
            counted = Counted(self.formula, forms, bytes(map(forms.index, members.forms)))
            self.tx = Scaled(
                (clip, counted if self.storage.is_torchs else Stored(counted, self.storage))
            )
            self.by_key = _ByKey(self.tx)
            self.fused, self.fused_for = fuse(self.tx, donate=True, backend=backend), wanted
        self.record = clip._init(members.params)
        self.max_norm, self.fused_is_current = max_norm, True

    def current(self, optimizer: "DropIn") -> Members:
        self.read(optimizer.param_groups)
        members = self.members
        if members is None or not (self.members_fit and members.fit(optimizer)):
            members = self.regroup(optimizer)
        if not self.fused_is_current or self.max_norm is not optimizer.max_grad_norm:
            self.partitions.check_clip(optimizer.param_groups, optimizer.max_grad_norm)
            self.compile(members, optimizer.max_grad_norm, optimizer._backend)
        return members

    def opened(self, optimizer: "DropIn") -> Opened:
        if optimizer.max_grad_norm is not None:
            raise _needs_all("`max_grad_norm`")
        members = self.current(optimizer)
        self.write(members, b"\1" * len(members.params))
        state = self.record, members.state
        # The paths of slots are (1, "slots", name, leaf). Complex leaves wait for `step`.
        owners = [path[3] if len(path) > 3 else None for path in pytrees.key_paths(state)]
        params = members.trees([None] * len(members.params))[0]
        return Opened(
            self.by_key, dict(enumerate(params)), state, owners, self.extra, optimizer._backend
        )

    def step(self, optimizer: "DropIn") -> None:
        if not (members := self.current(optimizer)).params:
            return
        grads = list(map(grad_of, members.params))
        pattern = bytes(map(operator.is_not, grads, itertools.repeat(None)))
        if (hooks := optimizer._hooks) is not None:
            pattern = bytes(
                [has or id(p) in hooks.stepped for has, p in zip(pattern, members.params)]
            )
        self.write(members, pattern)
        arrivals = [i for i in members.unshown if pattern[i]]
        if arrivals:
            members.show(optimizer, arrivals)
        scaling = {k: x for k in Scaled._takes if (x := getattr(optimizer, k, None)) is not None}
        try:
            assert self.fused is not None
            state = self.record, members.state
            self.fused._step((*members.trees(grads), state, self.extra | scaling), self.keep)
        except Exception as error:
            members.hide(optimizer, arrivals)
            members.check(optimizer.param_groups)
            error.add_note(
                "Leaves are numbered through all groups, among the parameters that step."
            )
            raise
        finally:
            members.follow(members.state)

    def keep(self, state: Any) -> None:
        assert self.members is not None
        self.record = state[0]
        self.members.follow(state[1])


def _has_all(held: Any, own: dict[str, Tensor]) -> bool:
    """Whether a parameter has had a step, so that its state shows at once."""
    return any(held.get(name) is not None for name in own)


def _needs_all(what: str) -> ValueError:
    return ValueError(
        f"`in_backward=True` steps one parameter at a time, but {what} needs all the gradients at "
        "once. Drop one of the two. To clip each leaf, use funcopt.Optimizer with "
        "before=funcopt.clip_by_block_rms(...)."
    )


def _bound(max_norm: Any) -> Any:
    if isinstance(max_norm, int | float) and max_norm == 0:
        raise ValueError("`max_grad_norm` is 0, and must be above it. For no clip, pass None.")
    return checks.number("max_grad_norm", max_norm, above=0, allow_inf=True)


def not_differentiable() -> ValueError:
    return ValueError(
        "`differentiable=True` is not supported, since a fused step records no history. To "
        "differentiate through steps, call funcopt.step with a chain such as funcopt.adam(lr)."
    )


class DropIn(torch.optim.Optimizer):
    """Comes before one of torch's classes, whose groups, state and checkpoints stay as they are.

    Attributes:
        max_grad_norm: The bound on the norm of all gradients, or None. It may be changed.
    """

    _formula: ClassVar[Formula]
    _storage = Storage()
    _hooks: InBackward | None = None

    def _set_up(
        self, max_grad_norm: Any, backend: str, state_bits: int, rounding: str, in_backward: bool
    ) -> None:
        self._storage = Storage.checked(state_bits, rounding)
        self.max_grad_norm = None if max_grad_norm is None else _bound(max_grad_norm)
        self._backend, self._run = (
            checks.choice("backend", backend, NAMES),
            _Run(self._formula, self._storage),
        )
        if any(group["differentiable"] for group in self.param_groups):
            raise not_differentiable()
        self._check_storage(in_backward := checks.flag("in_backward", in_backward))
        self._run.partitions.check_clip(self.param_groups, self.max_grad_norm)
        for p in filter(numerics.is_narrow, self.state):  # Adagrad has made its sums, and rounded
            self.state[p]["sum"] = self._formula.first_slot(p, self.defaults, torch.float32)
        self._fit_state()
        if in_backward:
            if max_grad_norm is not None:
                raise _needs_all("`max_grad_norm`")
            self._hooks = InBackward(self)
        else:
            unhook(self)

    def _check_storage(self, in_backward: bool) -> None:
        for number, group in enumerate(self.param_groups):
            self._storage.check_group(number, group, in_backward)

    def _open_step(self) -> Opened:
        return self._run.opened(self)

    def _fit_state(self) -> None:
        """Give each slot the form that `state_bits` asks for, and a loaded one our dtype."""
        names = self._formula.slots(frozenset(self._formula.switches))
        for number, _, p in each_once(self.param_groups):
            if not (entries := self.state.get(p)):
                continue
            for name in () if self._storage.carry else CARRIES:  # a step converts another kind
                entries.pop(name, None)  # it is under half a last place, and would go stale
            loaded = {k: x.tensor.to(p.device) for k, x in entries.items() if isinstance(x, Uncast)}
            own = slots_in(in_range(p, entries | loaded, self.param_groups[number]))
            for name in own.keys() & names:
                if name in loaded and p.is_floating_point() and not keeps_saved_dtypes():
                    own[name] = own[name].to(numerics.working_dtype(p.dtype))
                own[name] = self._storage.fitted(own[name], p, name)
            entries.clear()
            entries.update(packed.by_part(own))

    _step_supports_amp_scaling = takes_scaled_gradients

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of the last step's gradients before the clip. It needs a `max_grad_norm`."""
        norm = getattr(self._run.record, "grad_norm", None)
        return None if norm is None else norm.clone()

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step on the parameters' `.grad`, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        grad_mode = torch.is_grad_enabled()
        try:
            torch.set_grad_enabled(False)
            if self._hooks is None:
                self._run.step(self)
            else:
                self._hooks.check_rates()
                self._run.step(self)
                self._hooks.close()
        finally:
            torch.set_grad_enabled(grad_mode)
        return loss

    def explain(self) -> str:
        """How the last step ran, as `fuse(...).explain()` tells it."""
        if self._hooks is not None and self._hooks.has_run:
            return self._hooks.explain()
        return "It has not run yet." if self._run.fused is None else self._run.fused.explain()

    def train(self) -> None:
        """Does nothing, since the weights to train are those to evaluate."""

    def eval(self) -> None:
        """Does nothing, as `train` does."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch, a group may have keys of your own, but not misspelt options."""
        _group_checks.listed(param_group, self.param_groups)
        for key in param_group if isinstance(param_group, dict) else ():
            if _group_checks.meant(key, self.defaults):
                where = f"Group {len(self.param_groups)}"
                raise ValueError(_group_checks.unknown_option(where, key, self.defaults))
        super().add_param_group(param_group)
        if self._hooks is not None:
            self._hooks.watch()

    def state_dict(self) -> dict[str, Any]:
        """torch's, which its class of the same name loads unless the state is compact."""
        if self._hooks is not None:
            self._hooks.check_closed("state_dict()")
        if (members := self._run.members) is not None and not members.has_lost_a_step():
            members.relink()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from our checkpoint or torch's. If it does not fit, nothing changes."""
        with self.register_load_state_dict_pre_hook(_checked):  # after the user's hooks
            super().load_state_dict(state_dict)
        if self._hooks is not None:
            self._hooks.close()

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "max_grad_norm": self.max_grad_norm,
            "_backend": self._backend,
            "_stored_as": tuple(self._storage),
            "_hooked": self._hooks is not None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_run"):
            self._storage = Storage(*vars(self).pop("_stored_as", ()))
            self._run = _Run(self._formula, self._storage)
            if vars(self).pop("_hooked", False):
                self._hooks = InBackward(self)
        self._fit_state()


def _checked(optimizer: Any, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    formula, groups = optimizer._formula, optimizer.param_groups
    saved = _group_checks.aligned(state_dict, groups)
    state = dict(saved["state"])
    for number, (theirs, ours) in enumerate(zip(saved["param_groups"], groups)):
        if formula.is_of_another(theirs):
            raise ValueError(
                f"Group {number} of the state_dict has the options {_keys(theirs)}, so it is not "
                f"from {type(optimizer).__name__}. Load it into the optimizer that saved it."
            )
        for position, (key, p) in enumerate(zip(theirs["params"], ours["params"])):
            if problem := _problem(formula, saved["state"].get(key), p):
                raise ValueError(
                    f"In the state_dict, {parameter_name(groups, number, position)} {problem}. "
                    "Load it with the model and the optimizer that were saved."
                )
            if entries := saved["state"].get(key):
                state[key] = {k: _uncast(k, x) for k, x in entries.items()}
    return saved | {"state": state}


def _uncast(key: Any, x: Any) -> Any:
    """A step points each "step" at its own count, so it must not be the checkpoint's tensor."""
    if not isinstance(x, Tensor):
        return x
    return x.clone() if key == "step" else Uncast(x)


def _problem(formula: Formula, entries: Any, p: Tensor) -> str | None:
    if not entries:
        return None
    entries = slots_in(entries)
    needed = [*formula.slots(frozenset()), *["step"] * formula.shows_step]
    if missing := [name for name in needed if name not in entries]:
        return f"has {_keys(entries)} and lacks {missing}"
    for name in formula.slots(frozenset(formula.switches)):
        if entries.get(name) is not None and (problem := misfit(entries[name], p, placed=False)):
            return f"has an entry {name!r} that {problem}"
    return None


def _keys(entries: Iterable[Any]) -> list[Any]:
    return [key for key in entries if key not in ("params", "param_names")]
