"""Signs that a loop does what a step in backward cannot follow: a late clip, or a loss scale."""

import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.compat import autograd
from funcopt._base.compat.optim import writes_to
from funcopt._distributed import groups as _groups
from funcopt._distributed import layout as _layout
from funcopt.tree._norms import Spread

_REST = 2.0**-8  # of a stand-in. It shows a mask, and adds little to a norm in float16.


class StandIn(NamedTuple):
    params: list[Tensor]
    grad: Tensor
    first: float
    stamp: Any
    is_smallest: bool


class StandIns:
    """A gradient for each parameter that has stepped, so that a clip of any of them shows.

    They are views of one buffer, as large as the largest gradient that backward has just freed. All
    begin at its first element, which is so large that any clip changes it.

    Attributes:
        holders: The ids of the parameters that have one.
    """

    def __init__(self) -> None:
        self.holders: set[int] = set()
        self._given: list[StandIn] = []

    def give(self, params: Iterable[Tensor], count: int) -> None:
        """To parameters that have none yet, of `count` in all."""
        forms: dict[Any, list[Tensor]] = defaultdict(list)
        for p in params:
            forms[p.grad_dtype or p.dtype, p.device, _layout.layout_of(p) or p.shape].append(p)
        kinds: dict[Any, list[list[Tensor]]] = defaultdict(list)
        for form, alike in forms.items():
            kinds[form[:2]].append(alike)
        for (dtype, device), alikes in kinds.items():
            most = torch.finfo(dtype).max / 2 / (count * _groups.job_size()) ** 0.5
            first = 2.0 ** min(30, int(math.log2(most)))  # so that the norm of all is finite
            alikes.sort(key=lambda x: x[0].numel() or math.inf)
            shapes = [_layout.local(x[0].detach()).shape for x in alikes]
            memory = torch.full([max(map(math.prod, shapes))], _REST, dtype=dtype, device=device)
            memory[:1].fill_(first)
            for alike, shape in zip(alikes, shapes):
                layout = _layout.contiguous(_layout.layout_of(alike[0]))
                grad = _layout.assemble(memory[: shape.numel()].view(shape), layout)
                self._given.append(StandIn(alike, grad, first, _stamp(grad), alike is alikes[0]))
                self.holders.update(map(id, alike))
                for p in alike:
                    p.grad = grad

    def drop(self) -> None:
        given, self._given, self.holders = self._given, [], set()
        for own in given:
            for p in own.params:
                p.grad = None

    def are_changed(self, may_wait: bool) -> bool:
        """The same on all ranks. A write through `.data` leaves the stamps alone, and is seen only
        on the CPU, or if it `may_wait` for a device."""
        suspects = []
        for params, grad, first, stamp, is_smallest in self._given:
            suspects += [(x, first) for p in params if (x := p.grad) is not grad and x is not None]
            if (is_smallest and (may_wait or grad.is_cpu)) or _stamp(grad) != stamp:
                suspects.append((grad, first))
        if not suspects:
            return False
        grads = [grad for grad, _ in suspects]
        flags = [numerics.moved(_differs(*x), numerics.device_of(grads)) for x in suspects]
        veto = functools.reduce(torch.logical_or, flags)
        if any(map(_layout.is_sharded, grads)):  # a rank may hold no part of what was clipped
            return not Spread(grads).all_finite([None] * len(grads), veto)
        return bool(veto)


def _differs(grad: Tensor, first: float) -> Tensor:
    flat = _layout.local(grad).reshape(-1)
    return (flat[:1] != first).any() | (flat[1:] != _REST).any()


def _stamp(x: Tensor) -> Any:
    return writes_to(x), writes_to(shard := _layout.local(x)), shard.data_ptr()


_scaled: deque[int] = deque(maxlen=16)  # the latest backward passes that began at a scaled loss


def is_scaled() -> bool:
    """Whether the running backward pass comes from a loss that a `GradScaler` has scaled."""
    return bool(_scaled) and autograd.current_pass() in _scaled


@functools.cache
def watch_scalers() -> None:
    """Have `GradScaler.scale` mark its results, whose values stay as they are.

    A scaler first meets an optimizer in `step`, which is too late, and to look for an overflow in
    each bucket would make the host wait.
    """
    scale: Callable[..., Any] = torch.amp.GradScaler.scale

    @functools.wraps(scale)
    def marking(self: Any, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        if not torch.compiler.is_compiling() and self.is_enabled():
            for x in pytrees.leaves(scaled):
                if isinstance(x, Tensor) and x.requires_grad:
                    x.register_hook(_note_pass)
        return scaled

    torch.amp.GradScaler.scale = marking  # type: ignore[method-assign]


@autograd.as_python
def _note_pass(_: Tensor) -> None:
    _scaled.append(autograd.current_pass())
