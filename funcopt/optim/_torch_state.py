"""Running `Counted` on `optimizer.state` in torch's layout, which anyone may read or change."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from funcopt._base import numerics, pytrees
from funcopt._base.compat.optim import aliases_of
from funcopt._checkpoint import packed
from funcopt._core import codes
from funcopt._distributed import layout as _layout
from funcopt.optim._counted import CountedState
from funcopt.optim._formulas import Form, Formula
from funcopt.optim._group_checks import Group, parameter_name
from funcopt.optim._storage import CARRIES, Storage, slots_in

grad_of = operator.attrgetter("grad")
_kind = operator.attrgetter("shape", "dtype", "device", "requires_grad")


class Member(NamedTuple):
    """A parameter that steps, where it is in the groups, and its entries for `optimizer.state`."""

    param: Tensor
    group: int
    position: int
    own: dict[str, Any]


def snapshot(optimizer: torch.optim.Optimizer, entries: Sequence[dict[str, Any]]) -> list[Any]:
    """Every object that someone may replace: if these are the same, nobody has."""
    found: list[Any] = []
    for group in optimizer.param_groups:
        found += group["params"]
        found.append(None)
    found += optimizer.state
    found += optimizer.state.values()
    found += itertools.chain.from_iterable(map(dict.values, entries))
    return found


def are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def each_once(groups: Sequence[Group]) -> Iterator[tuple[int, int, Tensor]]:
    """The group, position and tensor of each parameter. torch lets a group repeat one."""
    seen: dict[int, int] = {}
    for number, group in enumerate(groups):
        for position, p in enumerate(group["params"]):
            if id(p) not in seen:
                yield number, position, p
            if (first := seen.setdefault(id(p), number)) != number:
                raise ValueError(
                    f"{parameter_name(groups, number, position)} is also in group {first}. "
                    "Keep it in one group."
                )


def as_real(x: Any) -> Any:
    """torch treats the two parts of a complex number as two parameters."""
    return (
        x
        if not (isinstance(x, Tensor) and x.is_complex())
        else torch.view_as_real(x.detach().resolve_conj())
    )


class Members:
    """The parameters that step, and their state as `Counted` takes it.

    As in torch, a parameter joins with its first gradient. Each joining is a new trace, so from
    the third on all that require gradients join, and show their state once they have had one.

    Attributes:
        idle: The other parameters.
        unshown: The members that have nothing in `optimizer.state` yet.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        formula: Formula,
        forms: list[Form],
        storage: Storage,
        old: "Members | None",
        all_at_once: bool,
    ) -> None:
        self.idle, self.shows_step = [], formula.shows_step or not storage.is_torchs
        self._packs = storage.bits < 32
        self.joinings: int = 0 if old is None else old.joinings + old.has_newcomers()
        all_at_once |= self.joinings > 1
        before = {} if old is None else {id(m.param): m for m in old.members}
        self.members: list[Member] = []
        steps: list[Any] = []
        for number, position, p in each_once(optimizer.param_groups):
            held, names = slots_in(optimizer.state.get(p) or {}), formula.slots(forms[number])
            # Ranks whose gradients differ must still agree on the collectives.
            expected = p.requires_grad and (all_at_once or _layout.is_sharded(p))
            known = bool(held or not names) and (p.requires_grad or id(p) in before)
            if p.grad is None and not (numerics.is_inexact(p) and (expected or known)):
                self.idle.append(p)
                continue
            own = {name: held.get(name) for name in names}
            had_steps = float(any(x is not None for x in own.values()))
            unknown = 0.0 if formula.shows_step else had_steps
            steps.append(held.get("step", unknown) if self.shows_step else unknown)
            for name, x in own.items():
                own[name] = (
                    storage.first(formula, p, optimizer.defaults)
                    if x is None
                    else storage.fitted(x, p, name)
                )
            own |= storage.carry_of(p, held)
            self.members.append(Member(p, number, position, own))
        self.params = [member.param for member in self.members]
        self.groups = np.array([member.group for member in self.members], np.intp)
        self.forms = tuple([forms[member.group] for member in self.members])
        self.check(optimizer.param_groups, slots=bool(optimizer.state))
        self._complex = [i for i, p in enumerate(self.params) if p.is_complex()]
        keys = dict.fromkeys(name for member in self.members for name in member.own)
        slots = {name: [as_real(member.own.get(name)) for member in self.members] for name in keys}
        self.state = CountedState(_vector(steps, numerics.device_of(self.params)), slots)
        self._counts = self.state.counts.detach()
        # As torch counts in place, whoever holds a "step" sees it advance.
        free = {id(x) for x in steps if type(x) is Tensor and not x.is_inference()}
        counts = _entries(self._counts) if self.shows_step else ()
        for member, given, step in zip(self.members, steps, counts):
            if id(given) in free and _kind(given) == _kind(step):
                free.remove(id(given))
                given.data, step = step, given
            member.own["step"] = step
        self.unshown = {i for i, member in enumerate(self.members) if member.own}
        self._entries: list[dict[str, Any]] = []
        self._snapshot: list[Any] = []
        self._aliases = 0

    def has_lost_a_step(self) -> bool:
        """Whether a "step" may have other memory than its count's, as `.data = ...` gives it."""
        return aliases_of(self._counts) < self._aliases

    def has_newcomers(self) -> bool:
        return any([grad is not None for grad in map(grad_of, self.idle)])

    def fit(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether they are still those of the optimizer."""
        return (
            are_same(snapshot(optimizer, self._entries), self._snapshot)
            and not self.has_newcomers()
            and not self.has_lost_a_step()
        )

    def show(self, optimizer: torch.optim.Optimizer, chosen: Sequence[int]) -> None:
        """Put these members' entries in `optimizer.state`, and take note of all that is there."""
        for i in chosen:
            param, *_, own = self.members[i]
            first = {"step": None} if self.shows_step else {}  # torch's order
            entries, new = (
                optimizer.state[param],
                first | (packed.by_part(own) if self._packs else own),
            )
            for key in entries.keys() - new if entries else ():
                if (packed.slot_of(key) or key) in own.keys() | CARRIES.keys():
                    del entries[key]  # the same slot in another form
            entries.update(new)
            self.unshown.discard(i)
        self._entries = [x for x in map(optimizer.state.get, self.params) if x is not None]
        self._snapshot, self._aliases = snapshot(optimizer, self._entries), aliases_of(self._counts)

    def hide(self, optimizer: torch.optim.Optimizer, chosen: Sequence[int]) -> None:
        for param, *_, own in [self.members[i] for i in chosen]:
            for name in packed.by_part(own):
                del optimizer.state[param][name]
            if not optimizer.state[param]:
                del optimizer.state[param]

    def trees(self, grads: list[Any]) -> tuple[list[Any], list[Any]]:
        """The parameters and the gradients, all real."""
        params = list(self.params) if self._complex else self.params
        for i in self._complex:
            params[i], grads[i] = as_real(params[i]), as_real(grads[i])
        return params, grads

    def follow(self, state: CountedState) -> None:
        """Go on from `state`. A step that cannot write a tensor in place gives it new memory."""
        if state is not self.state:
            for name, column in state.slots.items():
                for member, x, old in zip(self.members, column, self.state.slots[name]):
                    if x is not old and not member.param.is_complex():
                        for own, new in zip(pytrees.leaves(member.own[name]), pytrees.leaves(x)):
                            own.data = new
            self.state = state
        if state.counts.data_ptr() != self._counts.data_ptr():
            self._counts = state.counts.detach()
            self.relink()
        self._aliases = aliases_of(self._counts)
        for i in self._complex:
            for name, column in state.slots.items():
                own = self.members[i].own
                if name in own and column[i].data_ptr() != own[name].data_ptr():
                    own[name].data = torch.view_as_complex(column[i].contiguous())
                    column[i].data = torch.view_as_real(own[name])

    @torch.inference_mode(False)
    def relink(self) -> None:
        """Point each "step" at its count."""
        for member, step in zip(self.members, _entries(self._counts)):
            if self.shows_step and member.own["step"].data_ptr() != step.data_ptr():
                member.own["step"].data = step

    def check(self, groups: Sequence[Group], slots: bool = True) -> None:
        """Raise if a parameter's gradient or state does not fit it."""
        for p, group, position, own in self.members:
            if p.grad is not None and p.grad.layout != torch.strided:
                raise RuntimeError(
                    f"{parameter_name(groups, group, position)} has a sparse gradient, which "
                    "funcopt does not take. Build its embedding with sparse=False, or give it to "
                    "an optimizer of torch's, such as SparseAdam."
                )
            for name, x in own.items() if slots else ():
                if name != "step" and (problem := misfit(x, p)):
                    raise ValueError(
                        f"The {name!r} of {parameter_name(groups, group, position)} {problem}. "
                        "Change the state along with the parameter, or delete optimizer.state[p]."
                    )


def misfit(slot: Any, p: Tensor, *, placed: bool = True) -> str | None:
    if isinstance(slot, dict) and (shape := packed.logical_shape(slot)) is not None:
        if shape != p.shape:
            return f"has shape {shape}, but the parameter has {tuple(p.shape)}"
        scales = slot[codes.SCALES]
        return (
            f"is on {scales.device}, not {p.device}"
            if placed and scales.device != p.device
            else None
        )
    if not isinstance(slot, Tensor):
        return f"is a {type(slot).__name__}, not a tensor"
    if slot.shape != p.shape:
        return f"has shape {tuple(slot.shape)}, but the parameter has {tuple(p.shape)}"
    if slot.is_complex() != p.is_complex():
        return f"is {slot.dtype}, but the parameter is {p.dtype}"
    if _layout.is_sharded(slot) != _layout.is_sharded(p):
        return f"is a {type(slot).__name__}, but the parameter is a {type(p).__name__}"
    if placed and slot.device != p.device:
        return f"is on {slot.device}, but the parameter is on {p.device}"
    return None


def _vector(steps: Sequence[Any], device: torch.device) -> Tensor:
    """In the dtype of torch's counts. Nothing is read from an accelerator."""
    dtype = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
    if all(not isinstance(x, Tensor) or x.is_cpu for x in steps):
        return numerics.constants([float(x) for x in steps], dtype, device)
    return torch.stack([numerics.as_scalar(x, dtype, device).reshape(()) for x in steps])


def _entries(vector: Tensor) -> list[Tensor]:
    """On the CPU each alias has its own storage, or pickle would save the vector for each."""
    if vector.is_cpu:
        return [from_dlpack(to_dlpack(x)) for x in vector.unbind()]
    return [vector[i] for i in range(len(vector))]
