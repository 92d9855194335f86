"""Calls that run as written at every step, on real tensors."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._base.compat.engine import is_lazy_zero, storage_of
from funcopt._core.dispatch import eager
from funcopt._distributed import groups as _groups
from funcopt._distributed import layout as _layout
from funcopt._engine.ir.graph import Op, Value
from funcopt._engine.schedule.builder import Builder, Instruction
from funcopt._engine.schedule.executable import GuardFailure
from funcopt._engine.trace.bindings import Bindings
from funcopt._engine.trace.proxies import Boxed, Proxy, is_static, proxy
from funcopt.tree._validate import is_expanded


class _History(threading.local):
    """A user's schedule may close over a tensor that needs a derivative, as only a call shows.

    Attributes:
        is_wanted: Whether the step's caller has grad mode on, and can take the step as written.
        is_found: Whether a function of scalars has since given a result with a history.
    """

    is_wanted = is_found = False


history = _History()


def _shard(x: Any) -> Tensor:
    return _layout.stored(x) if type(x) is not Tensor and _layout.is_sharded(x) else x


def form_of(leaf: Any) -> Any:
    """What later instructions take for granted of a result."""
    if type(leaf) is Tensor:
        return leaf.shape, leaf.dtype, leaf.device, None
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device, getattr(leaf, "placements", None)
    return leaf if leaf is None or is_static(leaf) else Boxed


class Callback:
    """Records `fn(*args)`. The tensors in `args` must already be stored.

    Results that share memory with a `donated` input are copied, since that memory will change.
    """

    def __init__(
        self,
        builder: Builder,
        bindings: Bindings,
        fn: Callable[..., Any],
        args: Any,
        donated: set[Value],
        is_users: bool,
    ) -> None:
        self.branches = builder.branches
        leaves, self.spec = pytrees.flatten(args)
        own = fn, [None if isinstance(x, (Proxy, Boxed)) else x for x in leaves]
        recipe = bindings.recipe(own)
        # Another chain's code may return other kinds of results, and the step then starts again.
        cannot_restart = bindings.has_effects or _groups.job_size() > 1
        bindings.is_private |= is_users and recipe is not None and cannot_restart
        recipe = recipe or (lambda _: own)
        self.own = builder.bind(recipe(bindings.given), recipe)
        values = [x.value for x in leaves if isinstance(x, Proxy)]
        self.holes = [
            (i, x.slot, None) if isinstance(x, Boxed) else (i, builder.slot_of(x.value), x.sharding)
            for i, x in enumerate(leaves)
            if isinstance(x, (Proxy, Boxed))
        ]
        self.donated = [builder.slot_of(value) for value in values if value.base in donated]
        # A step may point a state's tensors elsewhere, which must not reach those that `fn` keeps.
        self.lent = {value.arg for value in values if value in donated and not value.of_leaf}
        self.is_watched = not is_users and not any(x.of_leaf or x.shape for x in values)
        builder.stored[Value(Op.CALLBACK, values, None, (), torch.bool, torch.device("cpu"))] = -1
        results, self.result_spec = self._call(builder.slots)
        self.kinds = [form_of(x) for x in results]
        self.outputs = [
            (i, builder.new_slot(), _shard(x).stride() if isinstance(x, Tensor) else None)
            for i, (x, kind) in enumerate(zip(results, self.kinds))
            if isinstance(x, Tensor) or kind is Boxed
        ]
        self._keep(results, builder.slots)
        builder.note(Instruction(self._replay, [slot for _, slot, _ in self.holes]))
        self.traced = self._proxies(results, builder, values)

    def _call(self, slots: list[Any]) -> tuple[list[Any], Any]:
        fn, fixed = slots[self.own]
        leaves = list(fixed)
        for i, slot, sharding in self.holes:
            x = slots[slot].detach() if slot in self.lent else slots[slot]
            leaves[i] = _layout.assemble(x, sharding) if sharding else x
        arguments = pytrees.unflatten(self.spec, leaves)
        with eager(), torch.set_grad_enabled(watches := self.is_watched and history.is_wanted):
            results, spec = pytrees.flatten(slots[self.branches].call(lambda: fn(*arguments)))
        history.is_found |= watches and any(getattr(x, "requires_grad", False) for x in results)
        return results, spec

    def _keep(self, results: list[Any], slots: list[Any]) -> None:
        changing = {storage_of(slots[slot]) for slot in self.donated}
        for i, slot, strides in self.outputs:
            x = results[i]
            if strides is not None:
                x = _shard(x)
                at_risk = bool(changing) and storage_of(x) in changing
                if at_risk or x.stride() != strides or x.is_neg() or x.is_conj() or is_lazy_zero(x):
                    x = _copy(x, strides)
            slots[slot] = x

    def _replay(self, slots: list[Any], _: Any) -> None:
        results, spec = self._call(slots)
        if spec != self.result_spec or [form_of(x) for x in results] != self.kinds:
            raise GuardFailure
        self._keep(results, slots)

    def _proxies(self, results: list[Any], builder: Builder, args: Sequence[Value]) -> Any:
        slots = builder.slots
        bases = {storage_of(slots[builder.slot_of(value)]): [value] for value in args}
        leaves = list(results)
        for k, (i, slot, strides) in enumerate(self.outputs):
            if strides is None:
                leaves[i] = Boxed(slot)
                continue
            x = slots[slot]
            if x.layout != torch.strided or not (compat.has_memory(x) or x.is_meta):
                raise TypeError(
                    f"A stage returned a {type(x).__name__} of layout {x.layout}, which `fuse` "
                    "cannot read. Return dense tensors, or use `step`."
                )
            self.outputs[k] = i, slot, x.stride()
            value = Value(
                Op.RETURNED, bases.get(storage_of(x), ()), slot, x.shape, x.dtype, x.device
            )
            leaves[i] = proxy(value, _layout.layout_of(results[i]), x.stride())
        return pytrees.unflatten(self.result_spec, leaves)


def _copy(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    if is_expanded(x.shape, strides):
        if x.stride() != strides:
            raise GuardFailure  # only an expanded tensor can have these strides
        return x.clone()
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)
