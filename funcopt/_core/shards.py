"""Running a rule's formula on local shards, outside `fuse`.

The formula is first recorded on fake tensors of the logical shapes, once for each kind of leaf.
One that works element by element, and never asks for a size, then runs on each shard as it is. One
that also reduces is replayed in rounds, and the leaves' totals of a round share a collective. Any
other needs whole leaves.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, enable_reentrant_dispatch

from funcopt._base import compat, pytrees
from funcopt._base.compat.engine import FakeTensor, Interceptor, alone
from funcopt._core import reductions, samples
from funcopt._core.functionalize import Function, Functionalizer
from funcopt._core.samples import is_pointwise
from funcopt._distributed import derivatives, totals
from funcopt._distributed import groups as _groups
from funcopt._distributed import layout as _layout
from funcopt._distributed.cuts import own_part
from funcopt._distributed.totals import Axes
from funcopt.tree import _leafwise, _norms

_SIZES = (Tensor.shape.__get__, Tensor.size, Tensor.numel, torch.numel, Tensor.__len__)  # type: ignore[attr-defined]

# A record holds only literals, so that torch.compile can take it as a constant. A node is
# (name, arguments, is_shard, round). "%3" among arguments is node 3; the inputs come first.
Node: TypeAlias = tuple[str, Any, bool, int]
Record: TypeAlias = tuple[tuple[Node, ...], tuple[int, ...]]
PER_ELEMENT, WHOLE = "per element", "whole"


class _Recorder(TorchFunctionMode):
    def __init__(self, compiling: bool) -> None:
        super().__init__()
        self.compiling = compiling
        self.nodes: list[Node] = []
        self.per_element = self.replayable = True
        self.interceptor = Interceptor(self._intercept)
        self.functionalizer = Functionalizer(self._apply, self._resumed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.per_element &= not (func in _SIZES and args[0].ndim)
        return func(*args, **(kwargs or {}))

    def add(
        self, node: Node, shape: Any, dtype: torch.dtype, device: torch.device, strides: Any = None
    ) -> Tensor:
        x = FakeTensor.make(shape, dtype, device, strides)
        x.number, x.is_magnitude = len(self.nodes), node[0] == "abs.default"
        self.nodes.append(node)
        return x

    def _node(self, x: Any) -> Node:
        if not hasattr(x, "number"):  # from the formula's closure
            self.replayable &= not self.compiling
            self.per_element &= not x.ndim
            return "input", x, False, 0
        return self.nodes[x.number]

    def total(self, terms: Any, op: str, axes: Axes) -> Tensor:
        _, _, is_shard, after = self._node(terms)
        node = op, (terms.number, axes), False, after + is_shard
        return self.add(node, totals.kept_shape(terms.shape, axes), torch.float64, terms.device)

    def _intercept(self, op: Any, args: Any, kwargs: Any) -> Any:
        # A view that changes nothing of the whole leaf may still be wrong for a shard.
        self.per_element &= is_pointwise(op) or not (samples.is_view(op) and args[0].ndim)
        return self.functionalizer(op, args, kwargs)

    @contextlib.contextmanager
    def _resumed(self) -> Iterator[None]:
        try:
            self.interceptor.turn(True)
            yield
        finally:
            self.interceptor.turn(False)

    def _apply(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        if op is torch.ops.aten.lift_fresh.default:  # a constant, which may now be written
            op = torch.ops.aten.clone.default
        leaves, spec = pytrees.flatten((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        nodes = [self._node(x) for x in tensors]
        is_shard = any(node[2] for node in nodes)
        if samples.is_random(op):  # one rank draws for all, so that replicas stay equal
            raise NotImplementedError
        self.per_element &= is_pointwise(op) or not any(x.ndim for x in tensors)
        self.replayable &= not isinstance(op, Function)
        devices = [kwargs.get("device"), *(x.device for x in tensors if not x.is_cpu)]
        device = next((d for d in devices if d is not None), torch.device("cpu"))
        if is_pointwise(op):
            shape = np.broadcast_shapes(*[x.shape for x in tensors])
            dtype, strides = samples.tiny(op, args, kwargs).dtype, None
            if any(node[2] and x.shape != shape for node, x in zip(nodes, tensors)):
                raise NotImplementedError
        elif is_shard:
            with self._resumed(), enable_reentrant_dispatch():
                return reductions.reduce(self.total, op, args, kwargs)
        elif torch.Tag.dynamic_output_shape in op.tags:
            raise NotImplementedError
        else:
            result = samples.result(op, args, kwargs)
            shape, dtype, strides = result.shape, result.dtype, result.stride()
            self.per_element &= not shape
        named = [f"%{x.number}" if hasattr(x, "number") else x for x in leaves]
        args, kwargs = pytrees.unflatten(spec, named)
        given = tuple(tuple(x) if isinstance(x, list) else x for x in args), tuple(kwargs.items())
        node = op.__name__, given, is_shard, max((node[3] for node in nodes), default=0)
        return self.add(node, shape, dtype, device, strides)


@compat.constant_result
def _record(cls: Any, template: Any, kinds: Any, compiling: bool, /, **fields: Any) -> Record | str:
    """`template` is the rule's tensor fields and `_apply`'s arguments, less the tensors."""
    leaves, spec = pytrees.flatten(template)
    recorder = _Recorder(compiling)
    recorder.per_element = all(x[-1] if x[0] < len(template[0]) else not x[1] for x in kinds)
    with alone(), torch.no_grad(), torch.inference_mode(False):
        inputs = [recorder.add(("input", None, kind[-1], 0), *kind[1:4]) for kind in kinds]
        recorder.interceptor.turn(True)
        try:
            for (index, shape, dtype, _, is_shard), x in zip(kinds, inputs):
                if is_shard and shape != kinds[0][1]:  # a small slot, which is made whole
                    recorder.per_element, x = False, recorder.total(x, "sum", ()).to(dtype)
                leaves[index] = x
            row, form, shared, tensor_fields = pytrees.unflatten(spec, leaves)
            rule = object.__new__(cls)
            vars(rule).update(fields, **tensor_fields)
            recorder.functionalizer.since = FakeTensor.now()
            with recorder:
                made = rule._apply(shared, form, *row)
            recorder.interceptor.turn(False)
            for x in made:
                recorder.functionalizer.refresh(x)
            results = tuple(x.number for x in made)
        except Exception:  # The whole leaf is right for any rule, and shows any real fault.
            return WHOLE
        finally:
            recorder.interceptor.turn(False)
    if recorder.per_element:
        return PER_ELEMENT
    return (tuple(recorder.nodes), results) if recorder.replayable else WHOLE


def map_shards(rule: Any, shared: Callable[[int, Tensor], Any], forms: Any, rows: Any) -> list[Any]:
    """The results for each row of DTensors, or None where it needs whole leaves."""
    if compat.hides_attributes(rule) and hasattr(rule, "__post_init__"):  # which may set more
        return [None] * len(rows)
    given = compat.attributes(rule)
    tensor_fields = {k: x for k, x in given.items() if isinstance(x, Tensor)}
    fields = {k: x for k, x in given.items() if k not in tensor_fields and k != "_call"}
    records: dict[Any, Any] = {}
    found: list[Any] = [None] * len(rows)
    replays: dict[int, _Replay] = {}
    for index, (form, row) in enumerate(zip(forms, rows)):
        if row is None or not _layout.is_sharded(row[0]):
            continue
        leaves, spec = pytrees.flatten((row, form, shared(index, row[0]), tensor_fields))
        kinds = tuple(
            [
                (
                    i,
                    tuple([operator.index(n) for n in x.shape]),
                    x.dtype,
                    x.device,
                    _layout.is_sharded(x),
                )
                for i, x in enumerate(leaves)
                if isinstance(x, Tensor)
            ]
        )
        if (form, kinds) not in records:
            template = pytrees.unflatten(
                spec, [None if isinstance(x, Tensor) else x for x in leaves]
            )
            records[form, kinds] = _record(
                type(rule), template, kinds, compat.is_compiling(), **fields
            )
        record = records[form, kinds]
        if not isinstance(record, str):
            replays[index] = _Replay(record, [leaves[kind[0]] for kind in kinds])
        elif record == PER_ELEMENT:
            apply = functools.partial(rule._apply, shared(index, row[0]), form)
            found[index] = _leafwise.apply_locally(apply, row)
    for number in range(max([0, *[node[3] for run in replays.values() for node in run.nodes]])):
        _join([total for run in replays.values() for total in run.totals(number + 1)])
    for index, run in replays.items():
        found[index] = _leafwise.placed_like(run.results(), models(rows[index]))
    return found


def models(row: Sequence[Any]) -> list[Any]:
    """Of a row, the entries that its results are like: all but the parameter."""
    return [row[0], *row[2:]]


class _Replay:
    """One leaf's run. It keeps only inputs and totals between rounds, to save memory."""

    def __init__(self, record: Record, inputs: list[Tensor]) -> None:
        self.nodes, self.outputs, self.inputs = record[0], record[1], inputs
        self.layout = _layout.layout_of(inputs[0])
        self.kept = dict(enumerate([_layout.local(x) for x in inputs]))

    def totals(self, number: int) -> list[Any]:
        """This rank's part of the totals that are joined in a round."""
        known, due = dict(self.kept), []
        for index, (name, given, _, after) in enumerate(self.nodes):
            if name in ("sum", "max") and after == number and self.nodes[given[0]][2]:
                self.kept[index] = totals.local_total(self._value(given[0], known), name, given[1])
                leaf = self.inputs[given[0] if given[0] < len(self.inputs) else 0]
                due.append((self, index, name, leaf, given[1]))
        return due

    def results(self) -> list[Tensor]:
        known = dict(self.kept)
        layouts = [self.layout if self.nodes[index][2] else None for index in self.outputs]
        return [
            self.inputs[i]
            if i < len(self.inputs)
            else _layout.assemble(self._value(i, known), layout)
            for i, layout in zip(self.outputs, layouts)
        ]

    def _value(self, index: int, known: dict[int, Tensor]) -> Tensor:
        if index not in known:
            name, given, is_shard, _ = self.nodes[index]
            if name in ("sum", "max"):
                return totals.local_total(self._value(given[0], known), name, given[1])
            args = [self._argument(x, is_shard, known) for x in given[0]]
            kwargs = {key: self._argument(x, is_shard, known) for key, x in given[1]}
            packet, overload = name.split(".")
            known[index] = getattr(getattr(torch.ops.aten, packet), overload)(*args, **kwargs)
        return known[index]

    def _argument(self, x: Any, for_shard: bool, known: dict[int, Tensor]) -> Any:
        if isinstance(x, tuple):
            return [self._argument(part, for_shard, known) for part in x]
        if isinstance(x, str) and x.startswith("%"):
            for_shard = for_shard and not self.nodes[int(x[1:])][2]
            x = self._value(int(x[1:]), known)
        if not (for_shard and isinstance(x, Tensor)):
            return x
        if x.requires_grad:
            x = derivatives.for_shards(x, _groups.mesh_groups(self.inputs[0]))
        if not x.ndim:
            return x
        return own_part(
            x.reshape((1,) * (self.inputs[0].ndim - x.ndim) + tuple(x.shape)), self.layout
        )


def _join(due: list[Any]) -> None:
    kinds = [
        [(op, group, leaf.device) for group in _groups.mesh_groups(leaf)]
        for _, _, op, leaf, _ in due
    ]
    for kind in _norms.distinct(kinds):
        members = [total for total, own in zip(due, kinds) if kind in own]
        parts = [run.kept[index] for run, index, _, _, _ in members]
        sources: Any = [(_layout.layout_of(leaf), axes) for _, _, _, leaf, axes in members]
        for total, whole in zip(members, totals.joined(kind[0], kind[1], parts, sources)):
            total[0].kept[total[1]] = whole
