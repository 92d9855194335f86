"""How `funcopt.optim`'s classes hold a parameter's slots, given `state_bits` and `rounding`.

A packed slot stands in `optimizer.state[p]` as two tensors, such as "exp_avg/block scales".
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, numerics
from funcopt._checkpoint import packed
from funcopt._core import codes
from funcopt._core.lazy_fills import LazyFills, fill_of
from funcopt._stages.rounding import carry_as
from funcopt._stages.wrappers.compact import MIN_SIZE, check_bits
from funcopt.optim._formulas import Formula, Values

# An int8 carry counts fractions of a last place. Its name says so, since torch casts what it loads.
CARRIES = {"carry": torch.float32, "carry in last places": torch.int8}


class Storage(NamedTuple):
    bits: int = 32
    rounding: str = "nearest"

    @classmethod
    def checked(cls, state_bits: Any, rounding: Any) -> "Storage":
        return cls(
            check_bits("state_bits", state_bits, (32, 8, 4)),
            checks.choice("rounding", rounding, ("nearest", "stochastic", "compensated")),
        )

    @property
    def is_torchs(self) -> bool:
        return self == Storage()

    def _dtype(self, p: Tensor) -> torch.dtype:
        """In 16 bits, as torch keeps them, a slow average stands still and a square underflows."""
        return numerics.working_dtype(p.dtype)

    def _form(self, p: Tensor) -> codes.Form | None:
        wanted = self.bits < 32 and p.numel() >= MIN_SIZE
        return codes.form_for(p, self.bits, self._dtype(p)) if wanted else None

    def first(self, formula: Formula, p: Tensor, defaults: Values) -> Any:
        if (form := self._form(p)) is None:
            return formula.first_slot(p, defaults, self._dtype(p))
        with LazyFills():
            value = fill_of(formula.first_slot(p, defaults, self._dtype(p)))
        assert value is not None
        return codes.filled(form, p, value)

    @property
    def carry(self) -> str | None:
        """The name of the carry, if there is one."""
        return list(CARRIES)[self.bits < 32] if self.rounding == "compensated" else None

    def carry_of(self, p: Tensor, held: Mapping[str, Any]) -> dict[str, Tensor]:
        if self.carry is None or not numerics.is_narrow(p):
            return {}
        dtype = CARRIES[self.carry]
        for name in (self.carry, *CARRIES):
            if held.get(name) is not None:
                return {self.carry: carry_as(dtype, held[name].to(CARRIES[name]), p)}
        return {self.carry: torch.zeros_like(p, dtype=dtype)}

    def check_group(self, number: int, group: Mapping[str, Any], in_backward: bool) -> None:
        own = {"state_bits": self.bits, "rounding": self.rounding, "in_backward": in_backward}
        if differs := [name for name, x in own.items() if group.get(name, x) != x]:
            raise ValueError(
                f"Group {number} has its own `{differs[0]}`, which holds for all groups. Pass it "
                "to the optimizer, or use one optimizer for each value."
            )
        if self.bits < 32 and group.get("centered"):
            raise ValueError(
                f"Group {number} has `centered=True`, whose variance is a small difference of two "
                f"moments and would be lost in {self.bits} bits. Drop it, or drop `state_bits`."
            )

    def fitted(self, slot: Any, p: Tensor, name: str = "") -> Any:
        """A slot in any form, in ours. One that does not fit `p` is left for the checks."""
        if packed.logical_shape(slot) != tuple(p.shape) or p.is_complex():
            return slot
        form, has = self._form(p), codes.form_of(slot) if codes.is_packed(slot) else None
        if has == form:
            chosen = has or (self.is_torchs and slot.dtype != p.dtype)  # by the user
            return slot if chosen else numerics.cast(slot, self._dtype(p))
        if form is None:
            return codes.as_floats(slot).to(self._dtype(p))
        zero = torch.zeros((), device=p.device)
        like, use = codes.filled(form, p, zero), codes.use_of(dict, name)
        return codes.packed_like([like], [packed.in_floats(slot)], use)[0]


def slots_in(entries: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter's entries with each packed slot as one. Floats that a user has put in win."""
    if not any(map(packed.slot_of, entries)):
        return dict(entries)
    return {k: x for k, x in packed.by_slot(entries).items() if packed.slot_of(k) is None}


class Uncast:
    """Takes a tensor through torch's `load_state_dict`, which would cast it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
