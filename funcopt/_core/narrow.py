"""What the core does about 16-bit slots and weights."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._core.recipes import changed
from funcopt._core.wrapper import rebuilt

# A sum of gradients whose squares underflow is less. Where all of an element's slots are, none is
# rounded up, since that could put a first moment over a second that is zero.
VANISHING = 2.0**-55
_FLOAT16 = torch.finfo(torch.float16)
_LEAST = _FLOAT16.tiny * _FLOAT16.eps
_GOLDEN = -0x61C88647  # 2^32 over the golden ratio


class Phased(NamedTuple):
    """A rule's shared values, and the `phase` by which its slow 16-bit slots are rounded."""

    shared: Any
    phase: Tensor


def is_slow(decay: Any) -> bool:
    """Whether an average that is rounded to the nearest may stop well short of its mean."""
    return not isinstance(decay, (int, float)) or decay > 0.9


def phase(count: Tensor) -> Tensor:
    """16 bits that fill their range evenly as `count` rises, so that errors of rounding cancel."""
    return ((count.to(torch.int32) * _GOLDEN) >> 16) & 0xFFFF


def neighbour(x: Tensor, dtype: Any, phase: Tensor) -> Tensor:
    """A value with the digits of `dtype` on either side of `x`. Over the phases, the mean is x."""
    x, places = numerics.cast(x, torch.float32), int(torch.finfo(dtype).eps * 2**23)
    cut = (x.detach().view(torch.int32) + (phase >> (17 - places.bit_length()))) & -places
    return torch.where(x.abs() < 2.0**127, x - (x.detach() - cut.view(torch.float32)), x)


def within_float16(new: Tensor, old: Tensor, unbiased: bool, peers: list[Tensor]) -> Tensor:
    """A slot's next value, such that the short range of float16 makes no step larger.

    What may be a divisor does not underflow to zero. A first moment does not overflow, and does not
    stop short of zero as it decays, while its divisor goes on. `peers` are all the new slots.
    """
    size, before = new.detach().abs(), old.detach().abs().to(new.dtype)
    if not unbiased:
        shows = [x.detach().abs() > VANISHING for x in peers if x.shape == new.shape]
        raised = (size > 0) & (size < _LEAST) & functools.reduce(torch.logical_or, shows)
        return torch.where(raised, new.detach().sign() * _LEAST, new)
    decays = (size < before) & (before < _FLOAT16.tiny)
    most = torch.where(decays, before - _LEAST, _FLOAT16.max)
    return torch.where((size > most) & (size < torch.inf), new.detach().sign() * most, new)


def rounded_once(stages: tuple[Any, ...]) -> tuple[Any, ...]:
    """A chain's stages, of which none rounds the weights if a later one is there to do so."""

    def rounds(stage: Any) -> bool:
        flag = stage.properties.rounds_while
        return flag is not None and getattr(stage, flag)

    def relieved(stage: Any) -> Any:
        return changed(stage, **{stage.properties.rounds_while: False}) if rounds(stage) else stage

    plain = [s.properties for s in stages if not s._children()]
    if not any([p.comes_last and p.sees_rounding for p in plain]):
        return stages
    return tuple(
        [rebuilt(s, relieved) if any([rounds(x) for x in s._walk()]) else s for s in stages]
    )


def seen_as(stage: Any, leaves: list[Any]) -> torch.dtype | None:
    """The dtype in which `stage` must get these weights as one vector, if it is not the widest."""
    if not (any([numerics.is_narrow(p) for p in leaves]) and stage.properties.sees_rounding):
        return None
    dtypes = {p.dtype for p in leaves if numerics.is_inexact(p)}
    if len(dtypes) > 1:
        found = [s for s in stage._walk() if s.properties.sees_rounding]
        raise ValueError(
            f"{found[-1]!r} must see how each parameter is rounded, but one vector cannot have the "
            f"dtypes {sorted(map(str, dtypes))}. Put that stage outside `flatten`."
        )
    return dtypes.pop()
