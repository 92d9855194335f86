"""Following a user's formula one operation at a time, on tensors of their logical shapes.

Per-element operations stay virtual and keep their operand's sharding. A reduction is taken
in some pass, and is then whole on every rank. Reductions that are ready at one time share a
collective, and matrix products of one shape share a call. A rule's reshapes and thin products stay
on the shards, as `_core/shardwise` plans them. Anything else is left to torch.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from funcopt._base import pytrees
from funcopt._core import reductions, samples, shardwise
from funcopt._distributed import groups as _groups
from funcopt._distributed import hops, totals
from funcopt._distributed import layout as _layout
from funcopt._distributed.cuts import own_part
from funcopt._distributed.totals import Axes
from funcopt._engine.ir import lowering
from funcopt._engine.ir.graph import Op, Reduction, TorchCall, Value
from funcopt._engine.ir.nodes import DTYPES
from funcopt._engine.ir.program import SUM, repeats
from funcopt._engine.schedule.outputs import checked_index
from funcopt._engine.trace.errors import located
from funcopt._engine.trace.operations import Operations, is_by_leaf, reshaped
from funcopt._engine.trace.products import PRODUCTS, product
from funcopt._engine.trace.proxies import Proxy, proxy
from funcopt._engine.trace.subgraphs import is_pointwise
from funcopt._engine.trace.whole_leaves import gathered

aten = torch.ops.aten


class NeedsWholeLeaves(Exception):
    """A formula does more with a sharded leaf than its shards allow."""


class Formulas:
    """`gathers` says whether a sharded matrix may be gathered, or raises `NeedsWholeLeaves`.

    `leaf` is the shape of the sharded leaf that a rule is at, beside which a matrix may be thin.
    """

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._wholes: dict[Any, Tensor] = {}
        self._slices: dict[Any, Value] = {}  # and the checks of their indices
        self._waiting: dict[Value, Any] = {}  # how large plain tensors came of thin matrices
        self._parts: dict[Any, Value] = {}  # and the parts of them that were needed
        self.gathers = True
        self.leaf: torch.Size | None = None

    def apply(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors = samples.tensors_of(args, kwargs)
        if reductions.is_reduction(op) and not self._sums_leaves(args[0]):
            try:
                with self._operations.resumed(), enable_reentrant_dispatch():
                    return reductions.reduce(self._reduce, op, args, kwargs)
            except NotImplementedError:
                pass
        given, leaf = (args, kwargs), self.leaf
        if any(map(_layout.is_sharded, tensors)):
            if is_pointwise(op, args):
                return self._on_shards(op, args, kwargs, tensors)
            layouts = list(map(_layout.layout_of, tensors))
            if leaf is not None and (plan := shardwise.plan(op, args, layouts, leaf)):
                parts = map(self.placed, tensors, plan.operands)
                made = self._on_plain(op, (*parts, *plan.rest), kwargs)
                return proxy(self._hopped(made.value, plan.hops), plan.result)
            args, kwargs = pytrees.map_kind(self.whole, Tensor, given)
        made = self._on_plain(op, args, kwargs)
        if leaf is not None and isinstance(made, Proxy):
            waits = any(getattr(x, "value", None) in self._waiting for x in tensors)
            if (waits and samples.is_pointwise(op)) or shardwise.can_wait(op, args, leaf):
                given = pytrees.map_kind(Proxy.copy, Proxy, given)  # they may yet be written
                self._waiting.setdefault(made.value, (op, *given))
        return made

    def _on_plain(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.pointwise in op.tags and not lowering.is_known(op, args):
            self._operations.fell_back(op)
        if op is aten.reshape.default and isinstance(x := args[0], Proxy):
            return proxy(reshaped(x.value, args[1], of_leaf=x.value.of_leaf or x.ndim > 1))
        if op is aten.index_select.default and args[0].ndim and _is_one_index(args[2]):
            return self._slice(
                self._operations.value_of(args[0]), self._operations.value_of(args[2]), args[1]
            )
        if op in PRODUCTS:
            scales = {name: self._operations.scalar(x) for name, x in kwargs.items()}
            if made := product(PRODUCTS[op], list(map(self._operations.value_of, args)), scales):
                return proxy(made)
        return self._operations.apply(op, args, kwargs, patient=True)

    def _sums_leaves(self, x: Tensor) -> bool:
        """The leaves' sums are added up in the pass that takes them."""
        return is_by_leaf(self._operations.value_of(x)) and x.ndim == 1

    def _slice(self, whole: Value, index: Value, axis: int) -> Tensor:
        """One entry along an axis is a view, where reading its index is no wait."""

        def views(rows: list[Any], _: Any) -> list[Tensor]:
            place = int(rows[0][1])
            return [x.narrow(axis, place, 1) for x, _ in rows]

        if (key := (whole, index, axis)) not in self._slices:
            if (bounds := (index, whole.shape[axis])) not in self._slices:
                self._slices[bounds] = checked = checked_index(*bounds)
                checked.arg = checked.arg._replace(fn=located(checked.arg.fn))
            index = self._slices[bounds]
            shape = totals.kept_shape(whole.shape, (axis % len(whole.shape),))
            call = TorchCall(
                "aten.narrow", views, view=True, batch=(index.order, axis), keeps_strides=True
            )
            self._slices[key] = Value(
                Op.TORCH, (whole, index), call, shape, whole.dtype, whole.device, len(shape) > 1
            )
        return proxy(self._slices[key])

    # Reductions.

    def _reduce(self, terms: Any, op: str, axes: Axes) -> Tensor:
        value = self._operations.value_of(terms)
        shape = totals.kept_shape(value.shape, axes)
        # A stage's own vectors, such as the leaves' sums, add up to a scalar of the whole step.
        of_leaf = value.of_leaf or len(shape) > 1 or not self.gathers
        like: Any = {"shape": shape, "dtype": torch.float64, "of_leaf": of_leaf}
        pattern = repeats(shape, value.shape)
        if pattern is None or value.dtype not in DTYPES or value.shape.numel() < 2:
            local = functools.partial(totals.local_total, op=op, axes=axes)
            result = value.derive(Op.TORCH, TorchCall(f"aten.{op}", local), **like)
        else:
            term = self._operations.readable(value, value.shape, of_leaf=False)
            how = Reduction(op, None if math.prod(shape) > 1 else (0,), pattern[:1])
            result = term.derive(Op.REDUCE, how, **like)
        return self._joined(result, op, terms, axes)

    def _joined(self, total: Value, op: str, leaf: Any, axes: Axes) -> Tensor:
        """From this rank's part of a reduction over `leaf`, all of it."""
        for group in _groups.mesh_groups(leaf):
            self._operations.cannot_rehearse()
            call = TorchCall(
                "all_reduce",
                functools.partial(_all_reduce, op, group),
                effect=True,
                collective=True,
                batch=(op, group, total.device),
                setting=(_layout.layout_of(leaf), axes),
            )
            shape = totals.kept_shape(leaf.shape, axes)
            total = total.derive(Op.TORCH, call, shape=shape, dtype=torch.float64, of_leaf=True)
        return proxy(total)

    # Shards.

    def _on_shards(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        takes_shape = lowering.is_fill(op) and any(isinstance(x, list) for x in args)
        shape = torch.broadcast_shapes(*[x.shape for x in tensors])
        spanning = [x for x in tensors if _layout.is_sharded(x) and x.shape == shape]
        layout = _layout.layout_of(spanning[-1]) if spanning and not takes_shape else None

        def local(x: Any) -> Tensor:
            return x.to_local() if takes_shape else self.placed(x, layout)

        args, kwargs = pytrees.map_kind(local, Tensor, (args, kwargs))
        made = self._operations.apply(op, args, kwargs, patient=True)
        return pytrees.map_kind(lambda x: proxy(x.value, layout), Tensor, made)

    def placed(self, x: Any, layout: _layout.Layout | None) -> Tensor:
        """Of a tensor that broadcasts against a leaf, the part that goes with this rank's shard."""
        own = _layout.layout_of(x)
        if own is not None and layout is not None and own[:3] == layout[:3]:
            return x.to_local()
        x = self.whole(x)
        if layout is None or not x.ndim:
            return x
        if x.shape == layout.shape and getattr(x, "value", None) in self._waiting:
            return proxy(self._part(x.value, layout))
        shape = (1,) * (len(layout.shape) - x.ndim) + tuple(x.shape)
        part = own_part(torch.empty(shape, device="meta"), layout).shape
        split = [p.dim for p in layout.placements if not p.is_replicate()]  # type: ignore[attr-defined]
        if all(shape[axis] != layout.shape[axis] for axis in split):
            return x

        def cut(whole: Tensor) -> Tensor:
            return own_part(whole.reshape(shape), layout).clone()

        call, value = TorchCall("a cut to the shard", cut), self._operations.value_of(x)
        return proxy(value.derive(Op.TORCH, call, shape=part, of_leaf=True))

    def _part(self, value: Value, layout: _layout.Layout) -> Value:
        """Work out only this rank's part. The whole is never scheduled, unless it is read too."""
        if (key := (value, layout[:3])) not in self._parts:
            op, *given = self._waiting[value]
            layouts = iter(shardwise.backwards(op, given[0], given[1], layout))
            parts = pytrees.map_kind(lambda x: self.placed(x, next(layouts)), Tensor, given)
            self._parts[key] = self._on_plain(op, *parts).value
        return self._parts[key]

    def _hopped(self, value: Value, way: Sequence[hops.Hop]) -> Value:
        for hop in way:
            self._operations.cannot_rehearse()
            call = TorchCall(
                hop.name,
                functools.partial(_hop, hop.run, hop.group),
                effect=True,
                collective=True,
                batch=(hop.name, hop.group, value.dtype, value.device),
                setting=hop.setting,
            )
            value = value.derive(Op.TORCH, call, shape=hop.shape, of_leaf=True)
        return value

    def whole(self, x: Any) -> Tensor:
        """The logical tensor, on every rank. Vectors travel with the reductions."""
        if not _layout.is_sharded(x):
            return x
        leaf, is_vector = self.leaf, shardwise.is_vector(x.shape)
        is_thin = leaf is not None and shardwise.is_thin(x.shape, leaf)
        is_vector &= leaf is None or is_thin or shardwise.is_vector(leaf)  # no flattened matrix
        if not _groups.mesh_groups(x, replicas=not (self.gathers or is_vector or is_thin)):
            return x.to_local()  # but a rule's work on matrices is shared out among replicas too
        if (key := (x.value, x.sharding[:3])) not in self._wholes:
            if is_vector and x.dtype.is_floating_point:
                with self._operations.resumed(), enable_reentrant_dispatch():
                    self._wholes[key] = self._joined(x.value, SUM, x, ()).to(x.dtype)
            elif is_thin:
                self._wholes[key] = proxy(self._hopped(x.value, hops.gathering(x.sharding)))
            elif self.gathers:
                self._wholes[key] = gathered(self._operations, x)
            else:
                raise NeedsWholeLeaves
        return self._wholes[key]


def _is_one_index(x: Tensor) -> bool:
    return x.is_cpu and x.numel() == 1


def _hop(run: Any, group: Any, rows: list[Any], settings: list[Any]) -> Any:
    return run(group, [row[0] for row in rows], settings)


def _all_reduce(op: str, group: Any, rows: list[Any], sources: list[Any]) -> list[Tensor]:
    return totals.joined(op, group, [row[0] for row in rows], sources)
