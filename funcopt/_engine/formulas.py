"""Following a user's formula one operation at a time, on tensors of their logical shapes.

Per-element operations stay virtual and keep their operand's sharding. A reduction becomes a total
in some pass, and is then whole on every rank. All leaves' totals that are ready at one time share a
collective, and their matrix products of one shape share a call. Anything else is left to torch.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from funcopt import _leafwise, _numerics, _trees
from funcopt._compat.engine import arguments_of
from funcopt._engine import reductions
from funcopt._engine.bodies import is_pointwise
from funcopt._engine.ir import lowering
from funcopt._engine.ir.nodes import DTYPES
from funcopt._engine.ir.program import SUM, repeats
from funcopt._engine.plan import NoRehearsal
from funcopt._engine.reductions import Axes
from funcopt._engine.values import StandIn, TotalAlong, Totals, Value, stand_in
from funcopt._sharding import groups as _groups
from funcopt._sharding import layout as _layout
from funcopt._sharding import pieces as _pieces
from funcopt._sharding.cuts import own_part

if TYPE_CHECKING:
    from funcopt._engine.tracer import Tracer

aten = torch.ops.aten

_RESHAPES = ("reshape", "unsqueeze", "squeeze")


class NeedsWholeLeaves(Exception):
    """A formula does more with a sharded leaf than reduce it."""


class Formulas:
    """`gathers` says whether a sharded matrix may be gathered, or raises `NeedsWholeLeaves`."""

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer, self._operations = tracer, tracer.operations
        self._scheduler, self._plan = tracer.scheduler, tracer.plan
        self._wholes: dict[Value, Tensor] = {}
        self.gathers = True

    def apply(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], pure: bool) -> Any:
        tensors = [x for x in _trees.leaves((args, kwargs)) if isinstance(x, Tensor)]
        if pure and reductions.is_reduction(op) and not self._sums_totals(args[0]):
            try:
                return self._reduced(op, args, kwargs)
            except lowering.Unsupported:
                pass
        if any(map(_layout.is_sharded, tensors)):
            if pure and is_pointwise(op, args):
                return self._on_shards(op, args, kwargs, tensors)
            args, kwargs = _each(self.whole, (args, kwargs))
        name = op.overloadpacket.__name__
        if name in _RESHAPES and isinstance(args[0], StandIn):
            return self._reshaped(args[0], _shape_after(op, args, kwargs))
        if op is aten.mm.default and _can_multiply(*args):
            return self._product(*map(self._operations.value_of, args))
        made = self._operations.apply(op, args, kwargs, pure=pure, patient=True)
        return [stand_in(v) for v in made] if isinstance(made, list) else stand_in(made)

    def _sums_totals(self, x: Tensor) -> bool:
        """The leaves' totals are added up in the pass that takes them."""
        return isinstance(self._operations.value_of(x).job, Totals) and x.ndim == 1

    def _reshaped(self, x: Any, shape: Sequence[int]) -> Tensor:
        if tuple(shape) == x.shape:
            return stand_in(x.value)
        value = self._operations.reshaped(x.value, shape)
        value.of_leaf = x.value.of_leaf
        return stand_in(value)

    def _product(self, a: Value, b: Value) -> Tensor:
        result = Value((a.shape[0], b.shape[1]), a.dtype, a.device)
        result.of_leaf = True
        kind = "mm", a.shape, b.shape, a.dtype, a.device
        return stand_in(self._scheduler.batched("aten.mm", kind, _products, [a, b], result))

    # Reductions.

    def _reduced(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        if _numerics.widest_dtype(args[0].device) != torch.float64:
            raise lowering.Unsupported("totals on a device with no float64")
        with warnings.catch_warnings(action="ignore"):  # such as of a variance of one element
            small, options = _each(_small, (args, kwargs))
            dtype = op(*small, **options).dtype
        with self._tracer.resumed(), enable_reentrant_dispatch():
            result, dropped = reductions.reduce(self._total, op, arguments_of(op, args, kwargs))
            result = result.to(dtype)
        return self._reshaped(result, [n for a, n in enumerate(result.shape) if a not in dropped])

    def _total(self, terms: Any, op: str, axes: Axes) -> Tensor:
        value = self._operations.value_of(terms)
        shape = [1 if axis in axes else size for axis, size in enumerate(value.shape)]
        result = Value(shape, torch.float64, value.device)
        result.of_leaf = True
        pattern = repeats(shape, value.shape)
        if pattern is None or value.dtype not in DTYPES or value.shape.numel() < 2:
            local = functools.partial(_local_total, op=op, axes=axes, shape=shape)
            job: Any = functools.partial(self._scheduler.operation, f"aten.{op}", local, [value])
            self._scheduler.result_of(job, result)
        else:
            term = self._operations.readable(value, value.shape, of_leaf=False)
            along = math.prod(shape) > 1
            self._scheduler.result_of(
                lambda _: (
                    TotalAlong(term, op, pattern[0], result)
                    if along
                    else Totals([term], op, result)
                ),
                result,
            )
        return self._joined(result, op, terms, axes)

    def _joined(self, total: Value, op: str, leaf: Any, axes: Axes) -> Tensor:
        """From this rank's part of a total over `leaf`, all of it."""
        layout = _layout.layout_of(leaf)
        for number, group in enumerate(_groups.mesh_groups(leaf)):
            if self._plan.rehearsing:
                raise NoRehearsal
            shape = [1 if axis in axes else size for axis, size in enumerate(leaf.shape)]
            result = Value(shape, torch.float64, total.device)
            result.of_leaf = True
            total = self._scheduler.batched(
                "all_reduce",
                (op, group, total.device),
                functools.partial(_all_reduce, op, group),
                [total],
                result,
                setting=(None if number else layout, axes, shape),
                collective=True,
            )
        return stand_in(total)

    # Shards.

    def _on_shards(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        takes_shape = lowering.is_fill(op) and any(isinstance(x, list) for x in args)
        shape = torch.broadcast_shapes(*[x.shape for x in tensors])
        spanning = [x for x in tensors if _layout.is_sharded(x) and x.shape == shape]
        layout = _layout.layout_of(spanning[-1]) if spanning and not takes_shape else None

        def local(x: Any) -> Tensor:
            return x.to_local() if takes_shape else self.placed(x, layout)

        args, kwargs = _each(local, (args, kwargs))
        made = self._operations.apply(op, args, kwargs, pure=True, patient=True)
        if isinstance(made, list):
            return [stand_in(value, layout) for value in made]
        return stand_in(made, layout)

    def placed(self, x: Any, layout: _layout.Layout | None) -> Tensor:
        """Of a tensor that broadcasts against a leaf, the part that goes with this rank's shard."""
        own = _layout.layout_of(x)
        if own is not None and layout is not None and own[:3] == layout[:3]:
            return x.to_local()
        x = self.whole(x)
        if layout is None or not x.ndim:
            return x
        shape = (1,) * (len(layout.shape) - x.ndim) + tuple(x.shape)
        part = own_part(torch.empty(shape, device="meta"), layout).shape
        split = [p.dim for p in layout.placements if not p.is_replicate()]  # type: ignore[attr-defined]
        if all(shape[axis] != layout.shape[axis] for axis in split):
            return x
        value = self._operations.value_of(x)
        result = Value(part, value.dtype, value.device)
        result.of_leaf = True

        def cut(whole: Tensor) -> Tensor:
            return own_part(whole.reshape(shape), layout).clone()

        job = functools.partial(self._scheduler.operation, "a cut to the shard", cut, [value])
        return stand_in(self._scheduler.result_of(job, result))

    def whole(self, x: Any) -> Tensor:
        """The logical tensor, on every rank. Vectors travel with the totals."""
        if not _layout.is_sharded(x):
            return x
        if not _groups.mesh_groups(x):
            return x.to_local()
        if x.value not in self._wholes:
            if sum(size > 1 for size in x.shape) <= 1 and x.dtype.is_floating_point:
                with self._tracer.resumed(), enable_reentrant_dispatch():
                    self._wholes[x.value] = self._joined(x.value, SUM, x, ()).to(x.dtype)
            elif self.gathers:
                reason = "a stage gathers a sharded leaf, for more than a reduction"
                self._wholes[x.value] = self._tracer.as_written(reason, _layout.gather, (x,))
            else:
                raise NeedsWholeLeaves
        return self._wholes[x.value]


def _each(fn: Callable[[Any], Any], tree: Any) -> Any:
    leaves, spec = _trees.flatten(tree)
    return _trees.unflatten(spec, [fn(x) if isinstance(x, Tensor) else x for x in leaves])


def _small(x: Tensor) -> Tensor:
    return torch.ones([min(size, 2) for size in x.shape], dtype=x.dtype, device="cpu")


def _shape_after(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Size:
    return op(torch.empty(args[0].shape, device="meta"), *args[1:], **kwargs).shape


def _local_total(terms: Tensor, op: str, axes: Axes, shape: Sequence[int]) -> Tensor:
    if op == SUM or not terms.numel():
        return terms.sum(axes, keepdim=True, dtype=torch.float64).reshape(shape)
    return terms.double().abs().amax(axes, keepdim=True)


def _all_reduce(op: str, group: Any, rows: list[Any], settings: list[Any]) -> Sequence[Tensor]:
    parts = []
    for (total,), (layout, axes, _) in zip(rows, settings):
        part = total.squeeze(axes)
        parts.append((part if layout is None else _pieces.padded(part, layout, axes)).flatten())
    joined = _groups.all_reduce(torch.cat(parts).double(), op, group)
    each = joined.split([part.numel() for part in parts])
    return [x.view(shape) for x, (_, _, shape) in zip(each, settings)]


def _can_multiply(a: Tensor, b: Tensor) -> bool:
    """Otherwise torch says why not."""
    fits = a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0]
    return fits and (a.dtype, a.device) == (b.dtype, b.device)


def _products(rows: list[Any], _: list[Any]) -> list[Tensor]:
    """Small matrices in batches of a block. For large ones, stacking costs more than it saves."""
    a, b = rows[0]
    size = max(1, _leafwise.block_size(a) // max(a.numel(), b.numel(), 1))
    found: list[Tensor] = []
    for start in range(0, len(rows), size):
        left, right = zip(*rows[start : start + size])
        if len(left) == 1:
            found.append(left[0] @ right[0])
        else:
            found += torch.bmm(torch.stack(left), torch.stack(right)).unbind()
    return found
