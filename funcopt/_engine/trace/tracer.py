"""Following one step on proxy tensors. It is the engine's `_leafwise.Tracer`."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.compat import engine as _hooks
from funcopt._core.shards import models
from funcopt._core.sharing import teams
from funcopt._distributed import layout as _layout
from funcopt._engine.ir.graph import Op, Reduction, Subgraph, TorchCall, Value
from funcopt._engine.ir.lowering import Unsupported
from funcopt._engine.schedule.scheduler import Scheduler
from funcopt._engine.trace import conditions, packing, whole_leaves
from funcopt._engine.trace.bindings import Bindings
from funcopt._engine.trace.callbacks import Callback
from funcopt._engine.trace.errors import Untraceable, reads_values, untraceable
from funcopt._engine.trace.formulas import Formulas, NeedsWholeLeaves
from funcopt._engine.trace.operations import Operations, entry
from funcopt._engine.trace.proxies import Boxed, Proxy, proxy
from funcopt._engine.trace.subgraphs import ElementProxy, NotPerElement, SubgraphTrace
from funcopt.tree import _leafwise

aten = torch.ops.aten
Formula = Callable[..., Sequence[Tensor]]

_SAME = (aten.detach.default, aten.alias.default, aten.lift_fresh.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_MADE_LIKE = (aten.new_zeros, aten.new_ones, aten.new_full)
_SHARED_SCALARS = 32  # a column with more scalars has one for each leaf, and gets a row for each


class NoRehearsal(Exception):
    """The step communicates or draws random numbers, so one more of it would be noticed."""


class Tracer:
    """If it is `rehearsing`, the first step is taken only to be thrown away."""

    def __init__(
        self, scheduler: Scheduler, donated: set[Value], rehearsing: bool, bindings: Bindings
    ) -> None:
        self._bindings = bindings
        self.builder, self._donated, self._rehearsing = scheduler.builder, donated, rehearsing
        self.operations = Operations(scheduler, donated, self._for_real)
        self.value_of = self.operations.value_of
        self._no_updates: set[Value] = set()
        self._interceptor = _hooks.Interceptor(self._on_operation)
        self._body: SubgraphTrace | None = None
        self._totals: dict[Any, Value] = {}
        self._formulas, self._in_formula = Formulas(self), False
        self._decided: dict[Value, bool] = {}
        self._offsets: dict[Any, Tensor] = {}
        self._shared: set[Value] = set()  # inputs and views, which no formula may change in place

    def follow(self, step: Callable[[], Any]) -> Any:
        """Call `step` on proxies. However it ends, this thread is left as it was."""
        before = _leafwise.active.tracer
        # Inference mode would hide from us how composite operations decompose.
        with _hooks.inference_mode(False):
            torch.set_grad_enabled(False)
            try:
                self._turn(self, True)
                results = step()
                self._turn(before, False)
            except BaseException:  # unlike `finally`, it covers an interrupt in the line above
                self._turn(before, False)
                raise
        return results

    def _turn(self, tracer: Any, on: bool) -> None:
        _leafwise.active.tracer = tracer
        self._interceptor.turn(on)

    def _for_real(self) -> "_Turned":
        return _Turned(self, on=False)

    def resumed(self) -> "_Turned":
        """A context in which the answer to one operation may itself call traced ones."""
        return _Turned(self, on=True)

    def cannot_rehearse(self, is_effect: bool = True) -> None:
        self._bindings.has_effects |= is_effect
        if self._rehearsing:
            raise NoRehearsal

    # Users' formulas.

    def formula(self, fn: Callable[[], Any], inputs: Any, *, gathers: bool = True) -> Any:
        """Follow pure code that may reduce, reshape and multiply its `inputs`."""
        self._shared.update([x.value for x in pytrees.leaves(inputs) if isinstance(x, Proxy)])
        before = self._in_formula, self._formulas.gathers
        self._in_formula, self._formulas.gathers = True, gathers
        try:
            results = fn()
        finally:
            self._in_formula, self._formulas.gathers = before
        self.operations.returned += [
            x.value for x in pytrees.leaves(results) if isinstance(x, Proxy)
        ]
        return results

    def map_leaves(self, fn: Formula, forms: Sequence[Any], rows: Sequence[Any]) -> list[Any]:
        """`fn(form, *row)` for any formula of a rule, or None where it needs whole leaves."""
        bodies: dict[Any, dict[Any, Subgraph | None]] = {}
        return [
            row and self._map_leaf(functools.partial(fn, form), row, bodies.setdefault(form, {}))
            for form, row in zip(forms, rows)
        ]

    def map_whole(
        self, name: str, fn: Formula, forms: Any, rows: Sequence[Any], cost: Any, group: Any
    ) -> list[Any]:
        """`map_leaves` on whole leaves, shared out; None where it must run as written."""

        def follow(wholes: dict[int, Any]) -> dict[int, Any]:
            found = self.map_leaves(fn, [forms[i] for i in wholes], list(wholes.values()))
            if None in found:
                raise NeedsWholeLeaves
            return dict(zip(wholes, found))

        found: dict[int, Any] = {}
        for team, members in teams(rows, group):
            self.cannot_rehearse()
            effects = self.operations.effects
            try:
                found |= whole_leaves.share_out(self.operations, follow, cost, team, members)
                remark = f"fallback: {name} needs whole leaves, which go to one rank each."
                self.builder.report.remarks[remark] = 1
            except (Untraceable, NeedsWholeLeaves):
                self.operations.effects = effects
        return [found.get(i) for i in range(len(rows))]

    def _map_leaf(self, fn: Formula, row: Any, bodies: dict[Any, Any]) -> Any:
        values, layout = (
            [None if x is None else self.value_of(x) for x in row],
            _layout.layout_of(row[0]),
        )
        key = row[0].shape, _kinds(values)
        if key not in bodies:
            bodies[key] = self._whole_body(fn, row, values)
        if bodies[key] is not None:
            same = {x.value: x for x in row if isinstance(x, Proxy)}
            made = self._results(bodies[key], values)
            return [same[v] if v in same else proxy(v, layout) for v in made]
        try:
            results = self.formula(lambda: fn(*row), row, gathers=False)
        except NeedsWholeLeaves:
            return None
        if results[0].shape != row[0].shape:
            raise untraceable(
                f"returns an update of shape {tuple(results[0].shape)} for a leaf of shape "
                f"{tuple(row[0].shape)}",
                "Keep the leaf's shape.",
            )
        results = [self.placed(x, _layout.layout_of(y)) for x, y in zip(results, models(row))]
        return [proxy(_of_leaf(x.value), x.sharding) for x in results]

    def _whole_body(self, fn: Formula, row: Any, values: list[Any]) -> Subgraph | None:
        """The formula as one per-element program, if it is one, traced at the logical shape."""
        shape, given = row[0].shape, [value for value in values if value is not None]
        if any(x is not None and x.shape != shape for x in row):
            return None
        if any(value.shape != given[0].shape for value in given):
            return None
        try:
            self._body = trace = SubgraphTrace(given, given[0].device, self.value_of, shape)
            symbols = iter(trace.symbols)
            body = trace.finish(fn(*[value and next(symbols) for value in values]), shape)
        except Unsupported as lack:
            self.operations.fell_back(lack)
            return None
        except NotPerElement:
            return None
        finally:
            self._body = None
        needs_cut = _layout.is_sharded(row[0]) and any(value.shape for value in body.captured)
        return None if needs_cut else body

    def placed(self, x: Tensor, layout: _layout.Layout | None) -> Proxy:
        """`x`, whole or sharded in any way, with this layout."""
        with self._for_real():
            return proxy(self.value_of(self._formulas.placed(x, layout)), layout)

    def as_tensors(self, tree: Any, device: torch.device) -> Any:
        """The tree with a 0-d tensor for each Python number that may differ at the next step."""

        def tensor(x: Any) -> Any:
            if not isinstance(x, numbers.Real):
                return x
            if isinstance(x, numbers.Integral):
                return numerics.as_scalar(int(x), torch.int64, device)
            return numerics.as_scalar(float(x), numerics.widest_dtype(device), device)

        leaves, spec = pytrees.flatten(tree)
        found = [self.callback("", tensor, (x,)) if isinstance(x, Boxed) else x for x in leaves]
        return pytrees.unflatten(spec, found)

    # The operations of `_leafwise`.

    def map_rows(self, fn: Formula, rows: Sequence[Any]) -> list[Any]:
        if self._body is not None:  # called by a formula that is being traced
            return [row and fn(*row) for row in rows]
        bodies: dict[Any, Subgraph | None] = {}
        values = [row and [None if x is None else self.value_of(x) for x in row] for row in rows]
        scalars = [bool(row) and all(x.is_step_scalar for x in row if x) for row in values]
        few = sum(scalars) <= _SHARED_SCALARS
        results: list[Any] = []
        for row, given, is_scalar in zip(rows, values, scalars):
            if row is None:
                results.append(None)
                continue
            made = self._call(fn, given) if is_scalar and few else self._map_any(fn, given, bodies)
            sharding = getattr(row[0], "sharding", None)
            same = {x.value: x for x in row if isinstance(x, Proxy)}
            results.append([same[v] if v in same else proxy(v, sharding) for v in made])
        return results

    def _call(self, fn: Formula, row: list[Any], through_torch: bool = False) -> list[Value]:
        """Follow `fn` one operation at a time."""
        self.operations.through_torch, before = through_torch, self._in_formula
        self._in_formula = False
        try:
            return [self.value_of(x) for x in fn(*[value and proxy(value) for value in row])]
        finally:
            self.operations.through_torch, self._in_formula = False, before

    def _map_any(
        self, fn: Formula, row: list[Any], bodies: dict[Any, Subgraph | None]
    ) -> list[Value]:
        if (lifted := packing.lifted(row)) is None:
            return self._map_row(fn, row, bodies)
        leaves, first = lifted
        assert first.packing is not None
        made, kind, scales = (
            self._map_row(fn, leaves, bodies),
            first.packing,
            first.sources[1],
        )
        if any(x.dtype != first.dtype for x in made):  # so it is no choice between codes
            return self._map_row(fn, row, bodies)
        return [packing.on_blocks(self.operations, kind, x, scales, first.shape) for x in made]

    def spread(self, stored: Tensor, kind: str, grid: Any, shape: torch.Size) -> Tensor:
        return proxy(packing.spread(self.value_of(stored), kind, grid, shape))

    def on_blocks(self, op: str, x: Tensor, beside: Tensor, shape: torch.Size) -> Tensor:
        values = self.value_of(x), self.value_of(beside)
        return proxy(packing.on_blocks(self.operations, op, *values, shape))

    def _map_row(
        self, fn: Formula, row: list[Any], bodies: dict[Any, Subgraph | None]
    ) -> list[Value]:
        if (key := _kinds(row)) not in bodies:
            bodies[key] = self._trace_body(fn, row)
        if (body := bodies[key]) is None:
            return self._call(fn, row, through_torch=True)
        return self._results(body, row)

    def _results(self, body: Subgraph, row: list[Any]) -> list[Value]:
        shape, device = row[0].shape, row[0].device
        given = [value for value in row if value is not None]
        call = self.operations.call(body, given, shape, device, of_leaf=True)
        operands = (*given, *body.captured)
        return [
            call.result(index, device, of_leaf=True) if alias is None else operands[alias]
            for index, alias in enumerate(body.aliases)
        ]

    def _trace_body(self, fn: Formula, row: list[Any]) -> Subgraph | None:
        try:
            given = [value for value in row if value is not None]
            self._body = trace = SubgraphTrace(given, row[0].device, self.value_of)
            symbols = iter(trace.symbols)
            return trace.finish(fn(*[value and next(symbols) for value in row]), row[0].shape)
        except Unsupported as lack:
            self.operations.fell_back(lack)
            return None
        except ValueError:
            if row[0].has_extent:
                raise
            return None  # a leaf of no axes or no elements has no shards, so any code is right
        finally:
            self._body = None

    def local_totals(
        self, fn: Callable[..., Tensor], op: str, rows: Sequence[Any], device: torch.device
    ) -> Tensor:
        if self._body is not None:
            raise NotPerElement("A rule with `elementwise = True` reduces. Remove that attribute.")
        values = [x if x is None else self.value_of(x) for row in rows for x in row or [None]]
        key = fn, op, device, *values
        if key not in self._totals:
            made = self.map_rows(lambda *row: (fn(*row),), rows)
            terms = [row and self._term(row[0].value) for row in made]
            others = dict.fromkeys(x.device for x in terms if x and x.device != device)
            totals = self._totals_on(device, op, terms)
            for other in others:  # each leaf's entry is zero on all devices but its own
                totals = totals + numerics.moved(
                    self._totals_on(other, op, terms), device, totals.dtype
                )
            self._totals[key] = self.value_of(totals)
        return proxy(self._totals[key])

    def _term(self, value: Value) -> Value:
        return self.operations.readable(value, value.shape, of_leaf=False)

    def _totals_on(self, device: torch.device, op: str, terms: Sequence[Any]) -> Tensor:
        own = {k: term for k, term in enumerate(terms) if term and term.device == device}
        how, dtype = Reduction(op, tuple(own)), numerics.widest_dtype(device)
        return proxy(Value(Op.REDUCE, list(own.values()), how, (len(terms),), dtype, device))

    def _entries(self, vector: Tensor) -> list[Tensor]:
        whole = self.value_of(vector)
        return [proxy(entry(whole, k)) for k in range(whole.shape[0])]

    def element_indices(self, column: Sequence[Any]) -> list[Any]:
        """A kernel counts a shard's own positions, and adds an offset for each of its runs."""
        own: list[Any] = [None] * len(column)
        offsets = list(own)
        for i, x in [(i, x) for i, x in enumerate(column) if x is not None]:
            shape, layout = self.value_of(x).shape, _layout.layout_of(x)
            value = Value(Op.POSITIONS, (), None, shape, torch.int64, x.device, of_leaf=True)
            own[i] = proxy(value, layout)
            if layout is not None and (key := (layout[:3], x.device)) not in self._offsets:
                with self._for_real():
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

    def _read(self, flag: Tensor) -> bool | None:
        """Branch on a flag that a replay can work out before it does anything else."""
        read = conditions.reader(self.value_of(flag)) if flag.device.type == "cpu" else None
        if read is None:
            return None
        with self._for_real():
            outcome = read(self.builder.slots)
        self.builder.conditions.append(lambda slots: read(slots) == outcome)
        return outcome

    def decide(self, flag: Tensor) -> bool | None:
        """Branch on any CPU flag. A replay that finds it otherwise goes on with another plan."""
        if isinstance(flag, ElementProxy) or flag.device.type != "cpu":
            return None
        if (known := self._read(flag)) is not None:
            return known
        self.cannot_rehearse(is_effect=False)
        if (value := self.value_of(flag)) not in self._decided:
            if value.of_leaf:  # a plan for each combination of the leaves' branches would never end
                return None
            (slot,) = self.operations.realize([value])
            with self._for_real():
                self._decided[value] = self.builder.decide(slot)
        return self._decided[value]

    def communicate(self, fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        self.cannot_rehearse()
        value, call = self.value_of(x), TorchCall("all_reduce", fn, collective=True)
        self.builder.report.remarks["A small collective joins the ranks' totals."] += 1
        return proxy(self.operations.effect(call, [value], like=value))

    def callback(self, reason: str, fn: Callable[..., Any], args: Any) -> Any:
        values = [x.value for x in pytrees.leaves(args) if isinstance(x, Proxy)]
        if reason:
            remark = f"fallback: Runs as written, between the kernels: {reason}."
            self.builder.report.remarks[remark] += 1
        self.operations.realize([*values, *self.operations.effects])
        with self._for_real():
            call = Callback(self.builder, self._bindings, fn, args, self._donated, bool(reason))
        traced, call.traced = call.traced, None
        return traced

    # Ordinary torch operations.

    def _on_operation(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._bindings.arguments(op, args, kwargs)
        if op in _SAME:
            x = args[0]
            if op is aten.alias.default and isinstance(x, Proxy):  # as from x[:n], for all of x
                self._shared.add(x.value)
                return proxy(x.value, x.sharding)
            if isinstance(x, Proxy) and x.requires_grad:
                return proxy(x.value, x.sharding)
            if op is aten.lift_fresh.default and x.untyped_storage().resizable():  # not NumPy's
                self.operations.fix(x)
            return proxy(self.value_of(x)) if x.requires_grad else x
        if _hooks.mutates(op):
            return self._in_place(op, args, kwargs)
        leaves = pytrees.leaves((args, kwargs))
        if op is aten._local_scalar_dense.default and args[0].dtype == torch.bool:
            outcome = None if isinstance(args[0], ElementProxy) else self._read(args[0])
            if outcome is not None:
                return outcome
        if torch.Tag.data_dependent_output in op.tags or _picks_by_value(op, leaves):
            raise reads_values(op)
        random = torch.Tag.nondeterministic_seeded in op.tags
        if random:
            self.cannot_rehearse()
        if self._body is not None:
            if op.overloadpacket in _MADE_LIKE and isinstance(args[0], ElementProxy):
                model = torch.empty((), dtype=args[0].dtype, device=args[0].device)
                self.operations.fix(model)
                return self._on_operation(op, (model, *args[1:]), kwargs)
            if any(isinstance(x, ElementProxy) for x in leaves):
                return self._body.record(op, args, kwargs)
            if random:
                raise Unsupported(f"{op}, which draws from torch's generator")
        op = aten.reshape.default if op in _VIEWS else op  # real strides may differ from ours
        if op is aten.unbind.int and args[0].ndim == 1 and not _layout.is_sharded(args[0]):
            return self._entries(args[0])
        if self._in_formula and self._body is None:
            made = self._formulas.apply(op, args, kwargs, pure=not random)
            if op.is_view:
                self._shared.update([self.value_of(x) for x in pytrees.leaves((args[0], made))])
            return made
        if any(_layout.is_sharded(x) for x in leaves):
            return self.callback("", lambda a, k: op(*a, **k), (args, kwargs))
        made = self.operations.apply(op, args, kwargs, pure=not random)
        return [proxy(v) for v in made] if isinstance(made, list) else proxy(made)

    def _in_place(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """An in-place operation on a temporary only renames it."""
        target, functional = args[0], _hooks.out_of_place(op)
        temporary = isinstance(target, ElementProxy) and not target.is_operand
        temporary |= isinstance(target, Proxy) and _is_temporary(target.value)
        if functional is None or not temporary or getattr(target, "value", None) in self._shared:
            raise untraceable(
                f"changes an input or a view in place ({op})",
                "A stage must be pure: use the operation without the trailing underscore, or "
                "torch.where in place of an assignment.",
            )
        result = self._on_operation(functional, args, kwargs)
        if result.dtype != target.dtype:
            result = self._on_operation(aten._to_copy.default, [result], {"dtype": target.dtype})
        vars(target).update(vars(result))
        return target


def _of_leaf(value: Value) -> Value:
    """A rule's result is its leaf's, even if all leaves have it in common."""
    is_shared = value.is_step_scalar and value.op is not Op.INPUT
    return value.derive(Op.LOAD, of_leaf=True) if is_shared else value


def _kinds(row: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([value and (value.shape, value.dtype, value.device) for value in row])


class _Turned:
    """A context that traces all or nothing. An interrupted generator would resume when freed."""

    def __init__(self, tracer: Tracer, on: bool) -> None:
        self._on = on
        self._tracer, self._before = tracer, (_leafwise.active.tracer, tracer._interceptor.is_on())

    def __enter__(self) -> None:
        self._tracer._turn(self._tracer if self._on else None, self._on)

    def __exit__(self, *_: Any) -> None:
        self._tracer._turn(*self._before)


def _is_temporary(value: Value) -> bool:
    return value.base is value and value.op is not Op.INPUT


def _picks_by_value(op: Any, leaves: Sequence[Any]) -> bool:
    if op is aten.index.Tensor:
        return any(isinstance(x, Tensor) and x.dtype == torch.bool for x in leaves[1:])
    return torch.Tag.dynamic_output_shape in op.tags
