"""Tracing the primitives on trees. This is the engine's `_leafwise.Tracer`."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._core import equal_draws
from funcopt._core.functionalize import WritesInput
from funcopt._core.shards import models
from funcopt._core.sharing import teams
from funcopt._distributed import groups as _groups
from funcopt._distributed import layout as _layout
from funcopt._engine.ir.graph import Op, Reduction, Subgraph, TorchCall, Value
from funcopt._engine.ir.lowering import Unsupported
from funcopt._engine.trace import packing, whole_leaves
from funcopt._engine.trace.dispatcher import Dispatcher, DrawsInFormula
from funcopt._engine.trace.errors import AsWritten, ShapeDependsOnValues, Untraceable
from funcopt._engine.trace.formulas import NeedsWholeLeaves
from funcopt._engine.trace.proxies import Boxed, Proxy, proxy
from funcopt._engine.trace.subgraphs import ElementProxy, NotPerElement, SubgraphTrace

Formula = Callable[..., Sequence[Tensor]]

_SHARED_SCALARS = 32  # a column with more scalars has one for each leaf, and gets a row for each

# By kind of row, a formula as one per-element program and its results' strides; or None.
Subgraphs = dict[Any, tuple[Subgraph, list[Any]] | None]


class Tracer(Dispatcher):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._no_updates: set[Value] = set()
        self._reductions: dict[Any, Value] = {}
        self._decided: dict[Value, bool] = {}
        self._offsets: dict[Any, Tensor] = {}

    # Users' formulas.

    def formula(self, fn: Callable[[], Any], *, of_leaf: Any = None) -> Any:
        """Follow pure code that may reduce, reshape and multiply. None has it run as written."""
        operations, formulas = self.operations, self._formulas
        before = self._in_formula, self._on_shards, formulas.gathers
        effects, outcomes = operations.effects, len(operations.outcomes)
        self._in_formula, formulas.gathers = True, of_leaf is None
        self._on_shards = bool(_groups.mesh_groups(of_leaf, replicas=True))
        try:
            results = self._pure(fn)
        except (NeedsWholeLeaves, ShapeDependsOnValues) as error:
            if isinstance(error, Untraceable) and len(operations.outcomes) > outcomes:
                raise  # a part of it has run, which must not run again
            operations.effects = effects
            return None
        finally:
            self._in_formula, self._on_shards, formulas.gathers = before
        operations.returned += [x.value for x in pytrees.leaves(results) if isinstance(x, Proxy)]
        return results

    def map_leaves(self, fn: Formula, forms: Sequence[Any], rows: Sequence[Any]) -> list[Any]:
        """`fn(form, *row)` for any formula of a rule, or None where it needs whole leaves."""
        known: dict[Any, Subgraphs] = {}
        return [
            row and self._map_leaf(functools.partial(fn, form), row, known.setdefault(form, {}))
            for form, row in zip(forms, rows)
        ]

    def map_whole(
        self, name: str, fn: Formula, forms: Any, rows: Sequence[Any], terms: Any
    ) -> list[Any]:
        """`map_leaves` on whole leaves, shared out; None where it must run as written."""

        def follow(index: int, row: Any) -> Any:
            if (results := self.map_leaves(fn, [forms[index]], [row])[0]) is None:
                raise NeedsWholeLeaves
            return results

        found: dict[int, Any] = {}
        for team, members in teams(rows, terms.group):
            self.operations.cannot_rehearse()
            effects = self.operations.effects
            try:
                found |= equal_draws.for_all(
                    whole_leaves.share_out, self.operations, follow, terms, team, members
                )
                remark = f"fallback: {name} needs whole leaves, which go to one rank each."
                self.builder.report.remarks[remark] = 1
            except (Untraceable, NeedsWholeLeaves) as error:
                if isinstance(error.__cause__, WritesInput):
                    raise
                self.operations.effects = effects
        return [found.get(i) for i in range(len(rows))]

    def _map_leaf(self, fn: Formula, row: Any, known: Subgraphs) -> Any:
        values = [None if x is None else self.value_of(x) for x in row]
        if (key := (row[0].shape, _kinds(row, values))) not in known:
            known[key] = self._as_subgraph(fn, row, values)
        if (traced := known[key]) is not None:
            return self._results(traced, row, values)
        before = self._formulas.leaf
        try:
            self._formulas.leaf = row[0].shape if _layout.is_sharded(row[0]) else None
            return self._follow_leaf(fn, row)
        finally:
            self._formulas.leaf = before

    def _follow_leaf(self, fn: Formula, row: Any) -> Any:
        if (results := self.formula(lambda: fn(*row), of_leaf=row[0])) is None:
            return None
        if results[0].shape != row[0].shape:
            raise Untraceable(
                f"returns an update of shape {tuple(results[0].shape)} for a leaf of shape "
                f"{tuple(row[0].shape)}",
                "Keep the leaf's shape.",
            )
        results = [self.placed(x, _layout.layout_of(y)) for x, y in zip(results, models(row))]
        return [proxy(_of_leaf(x.value), x.sharding, x.stride()) for x in results]

    def _as_subgraph(self, fn: Formula, row: Any, values: list[Any]) -> Any:
        """A rule's formula as one per-element program at the logical shape, if it is one."""
        shapes = {(x.shape, value.shape) for x, value in zip(row, values) if value is not None}
        try:
            traced = self._trace_subgraph(fn, row, values) if len(shapes) == 1 else None
        except (NotPerElement, DrawsInFormula, ShapeDependsOnValues):
            return None
        except Unsupported as lack:
            self.operations.fell_back(lack)
            return None
        is_cut = traced and _layout.is_sharded(row[0]) and any(x.shape for x in traced[0].captured)
        return None if is_cut else traced

    def _trace_subgraph(self, fn: Formula, row: Any, values: list[Any]) -> Any:
        given, like = [x for x in values if x is not None], [x for x in row if x is not None]
        try:
            self._subgraph = trace = SubgraphTrace(given, given[0].device, self.value_of, like)
            operands = iter(trace.operands)
            results = self._pure(fn, *[value and next(operands) for value in values])
            return trace.finish(results, row[0].shape), [x.stride() for x in results]
        finally:
            self._subgraph = None

    def _results(self, traced: Any, row: Any, values: list[Any]) -> list[Any]:
        """A subgraph's, for one row. A result that is an operand is that very tensor."""
        (subgraph, strides), shape, device = traced, values[0].shape, values[0].device
        given, layout = [x for x in values if x is not None], _layout.layout_of(row[0])
        call = self.operations.call(subgraph, given, shape, device, of_leaf=True)
        same = {x.value: x for x in row if isinstance(x, Proxy)}
        made = [
            call.result(k, device, True) if alias is None else (*given, *subgraph.captured)[alias]
            for k, alias in enumerate(subgraph.aliases)
        ]
        return [same[x] if x in same else proxy(x, layout, own) for x, own in zip(made, strides)]

    def placed(self, x: Tensor, layout: _layout.Layout | None) -> Proxy:
        """`x`, whole or sharded in any way, with this layout."""
        with self.operations.for_real():
            value = self.value_of(self._formulas.placed(self._current(x), layout))
        return proxy(value, layout, x.stride())

    def as_tensors(self, tree: Any, device: torch.device) -> Any:
        """The tree with a 0-d tensor for each Python number that may differ at the next step."""
        given = [self.builder.slots[x.slot] for x in pytrees.leaves(tree) if type(x) is Boxed]
        if self._bindings.is_implicit and int in map(type, given):  # `0.999**x` would be float32
            raise AsWritten("a stage takes a Python integer as an extra")

        def tensor(x: Any) -> Any:
            if not isinstance(x, numbers.Real):
                return x
            if isinstance(x, numbers.Integral):
                return numerics.as_scalar(int(x), torch.int64, device)
            return numerics.as_scalar(float(x), numerics.widest_dtype(device), device)

        return pytrees.map_kind(lambda x: self.callback("", tensor, (x,)), Boxed, tree)

    # The operations of `_leafwise`.

    def map_rows(self, fn: Formula, rows: Sequence[Any]) -> list[Any]:
        if self._subgraph is not None:  # called by a formula that is being traced
            return [row and fn(*row) for row in rows]
        known: Subgraphs = {}
        values = [row and [None if x is None else self.value_of(x) for x in row] for row in rows]
        scalars = [bool(row) and all(x.is_step_scalar for x in row if x) for row in values]
        few = sum(scalars) <= _SHARED_SCALARS

        def on_row(row: Any, given: Any, is_scalar: bool) -> list[Any]:
            if (layout := _layout.layout_of(row[0])) is not None:
                shards = [x.to_local() if _layout.is_sharded(x) else x for x in row]
                same = {x.value: x for x in row if isinstance(x, Proxy)}
                made = on_row(shards, given, is_scalar)
                return [same[x.value] if x.value in same else x.assembled(layout) for x in made]
            if is_scalar and few:
                return self._step_by_step(fn, row)
            return self._map_packed(fn, given, known) or self._map_row(fn, row, given, known)

        return [entries[0] and on_row(*entries) for entries in zip(rows, values, scalars)]

    def _step_by_step(self, fn: Formula, row: list[Any], through_torch: bool = False) -> list[Any]:
        """Follow `fn` one operation at a time."""
        self.operations.through_torch, before = through_torch, self._in_formula
        self._in_formula = False
        try:
            results = self._pure(fn, *row)
            return [x if isinstance(x, Proxy) else proxy(self.value_of(x)) for x in results]
        finally:
            self.operations.through_torch, self._in_formula = False, before

    def _map_packed(self, fn: Formula, values: list[Any], known: Subgraphs) -> list[Any] | None:
        if (lifted := packing.lifted(values)) is None:
            return None
        leaves, first = lifted
        assert first.packing is not None
        made = self._map_row(fn, [x and proxy(x) for x in leaves], leaves, known)
        if any(x.dtype != first.dtype for x in made):  # so it is no choice between codes
            return None
        pack = functools.partial(packing.on_blocks, self.operations, first.packing)
        return [proxy(pack(x.value, first.sources[1], first.shape)) for x in made]

    def spread(self, stored: Tensor, kind: str, grid: Any, shape: torch.Size) -> Tensor:
        return proxy(packing.spread(self.value_of(stored), kind, grid, shape))

    def on_blocks(self, op: str, x: Tensor, beside: Tensor, shape: torch.Size) -> Tensor:
        values = self.value_of(x), self.value_of(beside)
        return proxy(packing.on_blocks(self.operations, op, *values, shape))

    def _map_row(self, fn: Formula, row: Any, values: list[Any], known: Subgraphs) -> list[Any]:
        if (key := _kinds(row, values)) not in known:
            known[key] = None
            try:
                known[key] = self._trace_subgraph(fn, row, values)
            except Unsupported as lack:
                self.operations.fell_back(lack)
            except ValueError:
                if values[0].has_extent:  # any other leaf has no shards, so any code is right
                    raise
        if (traced := known[key]) is None:
            return self._step_by_step(fn, row, through_torch=True)
        return self._results(traced, row, values)

    def local_totals(
        self, fn: Callable[..., Tensor], op: str, rows: Sequence[Any], device: torch.device
    ) -> Tensor:
        if self._subgraph is not None:
            raise NotPerElement("A rule with `elementwise = True` reduces. Remove that attribute.")
        values = [x if x is None else self.value_of(x) for row in rows for x in row or [None]]
        key = fn, op, device, *values
        if key not in self._reductions:
            made = self.map_rows(lambda *row: (fn(*row),), rows)
            terms = [row and self._term(row[0].value) for row in made]
            others = dict.fromkeys(x.device for x in terms if x and x.device != device)
            totals = self._reduce_on(device, op, terms)
            for other in others:  # each leaf's entry is zero on all devices but its own
                totals = totals + numerics.moved(
                    self._reduce_on(other, op, terms), device, totals.dtype
                )
            self._reductions[key] = self.value_of(totals)
        return proxy(self._reductions[key])

    def _term(self, value: Value) -> Value:
        return self.operations.readable(value, value.shape, of_leaf=False)

    def _reduce_on(self, device: torch.device, op: str, terms: Sequence[Any]) -> Tensor:
        own = {k: term for k, term in enumerate(terms) if term and term.device == device}
        how, dtype = Reduction(op, tuple(own)), numerics.widest_dtype(device)
        return proxy(Value(Op.REDUCE, list(own.values()), how, (len(terms),), dtype, device))

    def element_indices(self, column: Sequence[Any]) -> list[Any]:
        """A kernel counts a shard's own positions, and adds an offset for each of its runs."""
        if any(isinstance(x, ElementProxy) for x in column):
            raise NotPerElement(
                "A formula with `elementwise=True` calls tree.random_like, whose draws depend on "
                "an element's place in the whole leaf. Remove that promise."
            )
        own: list[Any] = [None] * len(column)
        offsets = list(own)
        for i, x in [(i, x) for i, x in enumerate(column) if x is not None]:
            shape, layout = self.value_of(x).shape, _layout.layout_of(x)
            value = Value(Op.POSITIONS, (), None, shape, torch.int64, x.device, of_leaf=True)
            own[i] = proxy(value, layout)
            if layout is not None and (key := (layout[:3], x.device)) not in self._offsets:
                with self.operations.for_real():
                    self._offsets[key] = proxy(
                        self.operations.fix(_layout.offsets(layout, x.device))
                    )
            offsets[i] = layout and self._offsets[key]
        rows = [None if offset is None else (x, offset) for x, offset in zip(own, offsets)]
        moved = self.map_rows(lambda x, offset: (x + offset,), rows)
        return pytrees.overlay([row and row[0] for row in moved], own)

    def mark_no_updates(self, column: Sequence[Any]) -> None:
        for x in column:
            if x is not None:
                self._no_updates.add(x.value)

    def is_no_update(self, x: Any) -> bool:
        return isinstance(x, Proxy) and x.value in self._no_updates

    def decide(self, flag: Tensor) -> bool | None:
        """Branch on any CPU flag. A replay that finds it otherwise takes another executable."""
        if isinstance(self._current(flag), ElementProxy) or not flag.is_cpu:
            return None
        if (known := self._read(flag)) is not None:
            return known
        (operations := self.operations).cannot_rehearse(is_effect=False)
        if (value := self.value_of(flag)) not in self._decided:
            if value.of_leaf:  # a trace for each combination of the leaves would never end
                return None
            outcome = operations.once(lambda: self.builder.decide(*operations.realize([value])))
            self._decided[value] = outcome
        return self._decided[value]

    def communicate(self, fn: Callable[[Tensor], Tensor], x: Tensor, may_raise: bool) -> Tensor:
        self.operations.cannot_rehearse()
        value = self.value_of(x)
        call = TorchCall("all_reduce", fn, may_raise=may_raise, collective=True)
        self.builder.report.remarks["A small collective joins the ranks' totals."] += 1
        return proxy(self.operations.effect(call, [value], like=value))


def _of_leaf(value: Value) -> Value:
    """A rule's result is its leaf's, even if all leaves have it in common."""
    is_shared = value.is_step_scalar and value.op is not Op.INPUT
    return value.derive(Op.LOAD, of_leaf=True) if is_shared else value


def _kinds(row: Sequence[Any], values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([v and (v.shape, v.dtype, v.device, x.stride()) for x, v in zip(row, values)])
