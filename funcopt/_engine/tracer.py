"""Following one step on stand-in tensors. Its methods mirror `_leafwise` and `_statistics`."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt import _leafwise, _numerics, _trees
from funcopt._compat import engine as _hooks
from funcopt._engine import scalars
from funcopt._engine.bodies import KERNEL_DTYPES, Body, BodyTrace, Symbol, Unfusible
from funcopt._engine.plan import NoRehearsal, Plan
from funcopt._engine.programs import repeats
from funcopt._engine.scheduler import Scheduler, ancestors
from funcopt._engine.signature import unsupported
from funcopt._engine.values import (
    NOTHING,
    Call,
    Job,
    Operation,
    StandIn,
    TotalAlong,
    Totals,
    Value,
    stand_in,
)
from funcopt._engine.written import WrittenCall
from funcopt._sharding import layout as _layout

aten = torch.ops.aten

_SAME = (aten.detach.default, aten.alias.default, aten.lift_fresh.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_MADE_LIKE = (aten.new_zeros, aten.new_ones, aten.new_full)
_SAMPLE_AT_MOST = 2**14  # larger results are worked out for real, to learn their shapes


class Tracer:
    def __init__(self, plan: Plan, donated: set[Value]) -> None:
        self.plan, self.donated = plan, donated
        self.scheduler = Scheduler(plan)
        self.effect: frozenset[Job] = NOTHING  # the last collective; they keep their order
        self._interceptor = _hooks.Interceptor(self._on_operation)
        self._body: BodyTrace | None = None
        self._constants: dict[int, Value] = {}
        self._known: dict[Any, Any] = {}

    @functools.cached_property
    def _donated_memory(self) -> set[int]:
        return {_hooks.storage_of(self.plan.slots[value.slot]) for value in self.donated}

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        # Inference mode would hide from us how composite operations decompose.
        with torch.inference_mode(False), torch.no_grad(), self._active(self), self._interceptor:
            yield

    @contextlib.contextmanager
    def _for_real(self) -> Iterator[None]:
        with self._active(None), self._interceptor.paused():
            yield

    @staticmethod
    @contextlib.contextmanager
    def _active(tracer: Any) -> Iterator[None]:
        before, _leafwise.active.tracer = _leafwise.active.tracer, tracer
        try:
            yield
        finally:
            _leafwise.active.tracer = before

    def value_of(self, x: Tensor) -> Value:
        """A real tensor, such as a hyperparameter, is kept by reference and read at each step."""
        if isinstance(x, StandIn):
            return x.value
        if id(x) not in self._constants:
            self._constants[id(x)] = self._hold(x)
        return self._constants[id(x)]

    def _hold(self, x: Tensor) -> Value:
        if _layout.is_sharded(x):
            raise TypeError("A stage holds a DTensor, which `fuse` needs in the state instead.")
        if unsupported([x]):
            raise TypeError(
                f"A stage holds a {type(x).__name__} with no dense memory of its own, which `fuse` "
                "cannot read. Give it a plain tensor, or use `step`."
            )
        value = Value(x.shape, x.dtype, x.device)
        value.slot, value.base = self.plan.hold(x), value
        if _hooks.storage_of(x) not in self._donated_memory:
            return value
        # The last pass would read it while writing it, so it gets a copy.
        copy = Value(x.shape, x.dtype, x.device)
        copy.base = copy
        job = functools.partial(self.scheduler.operation, torch.clone, [value])
        return self.scheduler.result_of(job, copy)

    def _constant(self, x: Tensor) -> Tensor:
        """The stand-in for a tensor that only the plan has, and so needs no watching."""
        value = Value(x.shape, x.dtype, x.device)
        value.slot, value.base = self.plan.new_slot(x), value
        return stand_in(value)

    # The operations of `_leafwise`.

    def map_rows(self, fn: Callable[..., Sequence[Tensor]], rows: Sequence[Any]) -> list[Any]:
        bodies: dict[Any, Body | None] = {}
        results: list[Any] = []
        for row in rows:
            if row is None:
                results.append(None)
                continue
            sharding = getattr(row[0], "sharding", None)
            values = [None if x is None else self.value_of(x) for x in row]
            made = self._map_row(fn, values, bodies)
            same = {x.value: x for x in row if isinstance(x, StandIn)}
            results.append([same[v] if v in same else stand_in(v, sharding) for v in made])
        return results

    def _map_row(
        self, fn: Callable[..., Sequence[Tensor]], row: list[Any], bodies: dict[Any, Body | None]
    ) -> list[Value]:
        shape = row[0].shape
        key = tuple([value and (value.shape, value.dtype, value.device) for value in row])
        if key not in bodies:
            bodies[key] = self._trace_body(fn, row) if shape and shape.numel() else None
        body = bodies[key]
        if body is None:
            return [self.value_of(x) for x in fn(*[value and stand_in(value) for value in row])]
        given = [value for value in row if value is not None]
        call = Call(body, given, NOTHING)
        for k, value in enumerate(call.operands):
            if _must_be_stored(value, shape):
                call.operands[k] = self._in_memory(value)
        call.needs = NOTHING.union(*{value.needs for value in call.operands})
        made = []
        for index, (ref, dtype) in enumerate(zip(body.results, body.dtypes)):
            if ref.is_operand:
                self.plan.allows_gaps &= ref.number < call.row_size  # or leaves would share it
                made.append(call.operands[ref.number])
                continue
            value = Value(shape, dtype, call.device)
            value.call, value.index, value.needs = call, index, call.needs
            made.append(value)
        return made

    def _in_memory(self, value: Value) -> Value:
        """`value` as an operand that a kernel loads, and does not work out."""
        loaded = Value(value.shape, value.dtype, value.device)
        loaded.needs = self.scheduler.stored(value)
        loaded.slot, loaded.job, loaded.base = value.slot, value.job, value.base
        return loaded

    def _trace_body(self, fn: Callable[..., Sequence[Tensor]], row: list[Any]) -> Body | None:
        try:
            given = [value for value in row if value is not None]
            self._body = trace = BodyTrace(given, self.value_of, self._constant)
            symbols = iter(trace.symbols)
            return trace.finish(fn(*[value and next(symbols) for value in row]))
        except Unfusible as reason:
            self.plan.remarks[f"A rule fell back to torch's own operations: {reason}."] = 1
            self.plan.allows_gaps = False
            return None
        finally:
            self._body = None

    def local_totals(
        self, fn: Callable[..., Tensor], op: str, rows: Sequence[Any], device: torch.device
    ) -> Tensor:
        values = [x if x is None else self.value_of(x) for row in rows for x in row or [None]]
        key = fn, op, device, *values
        if key not in self._known:
            self._known[key] = self.value_of(self._totals(fn, op, rows, device))
        return stand_in(self._known[key])

    def _totals(
        self, fn: Callable[..., Tensor], op: str, rows: Sequence[Any], device: torch.device
    ) -> Tensor:
        terms = [made and made[0].value for made in self.map_rows(lambda *x: (fn(*x),), rows)]
        fused = [
            term if term and term.call and term.device == device and device.type != "mps" else None
            for term in terms
        ]
        result = Value((len(rows),), _numerics.widest_dtype(device), device)
        totals = stand_in(self.scheduler.result_of(lambda _: Totals(fused, op, result), result))
        rest = [i for i, term in enumerate(terms) if term and not fused[i] and term.shape.numel()]
        if not rest:
            return totals
        others = [(stand_in(terms[i]),) for i in rest]
        parts = _leafwise.total_rows(lambda x: x, op, others, device)
        return totals.index_add(0, torch.tensor(rest, device=device), parts)

    def totals_along(
        self, fn: Callable[..., Tensor], op: str, ways: Sequence[Any], rows: Sequence[Any]
    ) -> list[Any]:
        """The local part of `_statistics.totals`, with None for rows that no kernel can take."""
        runs: list[Any] = [
            row and _runs(self.value_of(row[0]), way) for row, way in zip(rows, ways)
        ]
        taken = [row if found else None for row, found in zip(rows, runs)]
        terms = self.map_rows(lambda *row: (fn(*row).clone(),), taken)

        def total(term: Value, axes: Any, run: int) -> Tensor:
            shape = [size for axis, size in enumerate(term.shape) if axis not in axes]
            result = Value(shape, torch.float64, term.device)
            self.scheduler.result_of(lambda _: TotalAlong(term, op, run, result), result)
            return stand_in(result)

        return [
            made and [total(made[0].value, *pair) for pair in zip(way, found)]
            for made, way, found in zip(terms, ways, runs)
        ]

    def reshaped(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """`x.reshape(shape)`, at no cost if only kernels read it."""
        whole = self.value_of(x)
        whole = whole.reshaped or whole
        value = Value(shape, whole.dtype, whole.device)
        value.reshaped, value.needs, value.base = whole, self.scheduler.stored(whole), whole.base
        return stand_in(value)

    def per_leaf(self, vector: Tensor) -> list[Tensor]:
        whole = self.value_of(vector)
        needs = self.scheduler.stored(whole)
        entries: list[Tensor] = []
        for index in range(whole.shape[0]):
            value = Value((), whole.dtype, whole.device)
            value.vector, value.index, value.needs = whole, index, needs
            entries.append(stand_in(value))
        return entries

    def element_indices(self, column: Sequence[Any]) -> list[Any]:
        places = [(x.sharding, x.device) if _layout.is_sharded(x) else None for x in column]
        indices: list[Any] = [None] * len(column)
        if any(places):
            indices = self.as_written("", lambda: [p and _layout.positions(*p) for p in places], ())
        for i, x in enumerate(column):
            if x is not None and indices[i] is None:
                value = Value(x.shape, torch.int64, x.device)
                value.positions = True
                indices[i] = stand_in(value)
        return indices

    def mark_no_updates(self, column: Sequence[Any]) -> None:
        for x in column:
            if x is not None:
                x.value.no_update = True

    def is_no_update(self, x: Any) -> bool:
        return isinstance(x, StandIn) and x.value.no_update

    def read(self, flag: Tensor) -> bool | None:
        """Branch on a flag that a replay can work out before it does anything else."""
        value = self.value_of(flag)
        value = value.number or value
        jobs = ancestors(self.scheduler.stored(value), done_too=True)
        early = [job for job in jobs if isinstance(job, Operation) and job.pure]
        reads = [value.slot, *[slot for job in early for slot in job.instruction.reads]]
        made = {slot for slot in reads if self._made_as_written(slot)}
        if value.device.type != "cpu" or len(early) != len(jobs) or made:
            return None
        with self._for_real():
            self.scheduler.force(jobs)
            outcome = bool(self.plan.slots[value.slot])
        self.plan.conditions.append(([job.instruction for job in early], value.slot, outcome))
        return outcome

    def _made_as_written(self, slot: int) -> bool:
        return ("written", slot) in self._known

    def communicate(self, fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if self.plan.rehearsing:
            raise NoRehearsal
        value = self.value_of(x)
        result = self.scheduler.result_of(
            lambda slot: self.scheduler.operation(fn, [value], slot, after=self.effect, pure=False),
            Value(value.shape, value.dtype, value.device),
        )
        self.effect = result.needs
        self.plan.remarks["A small collective joins the ranks' totals."] += 1
        return stand_in(result)

    def as_written(self, reason: str, fn: Callable[..., Any], args: Any) -> Any:
        values = [x.value for x in _trees.leaves(args) if isinstance(x, StandIn)]
        if any(value.shape for value in values):
            self.plan.allows_gaps = False
        if reason:
            self.plan.remarks[f"Runs as written, between the kernels: {reason}."] += 1
        with self._for_real():
            self.scheduler.force(self.effect.union(*map(self.scheduler.stored, values)))
            call = WrittenCall(self.plan, fn, args, self.donated)
        self._known.update((("written", slot), True) for _, slot, _ in call.outputs)
        traced, call.traced = call.traced, None
        return traced

    # Ordinary torch operations.

    def _on_operation(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op in _SAME:
            x = args[0]
            if isinstance(x, StandIn) and x.requires_grad:
                return stand_in(x.value, x.sharding)
            return stand_in(self.value_of(x)) if x.requires_grad else x
        if _hooks.mutates(op):
            return self._in_place(op, args, kwargs)
        leaves, spec = _trees.flatten((args, kwargs))
        if op is aten._local_scalar_dense.default and args[0].dtype == torch.bool:
            outcome = None if isinstance(args[0], Symbol) else self.read(args[0])
            if outcome is not None:
                return outcome
        if torch.Tag.data_dependent_output in op.tags or _picks_by_value(op, leaves):
            raise ValueError(
                f"A rule reads a tensor's values in Python ({op}), which `fuse` cannot trace. "
                "Write it with torch.where and other tensor operations, or as a "
                "GradientTransformation, which runs as written."
            )
        random = torch.Tag.nondeterministic_seeded in op.tags
        if random and self.plan.rehearsing:
            raise NoRehearsal
        if self._body is not None:
            if op.overloadpacket in _MADE_LIKE and isinstance(args[0], Symbol):
                model = self._constant(torch.empty((), dtype=args[0].dtype, device=args[0].device))
                return self._on_operation(op, (model, *args[1:]), kwargs)
            if any(isinstance(x, Symbol) for x in leaves):
                return self._body.record(op, args, kwargs)
            if random:
                raise Unfusible(f"{op} draws from torch's generator")
        op = aten.reshape.default if op in _VIEWS else op  # real strides may differ from ours
        if any(_layout.is_sharded(x) for x in leaves):
            return self.as_written("", lambda a, k: op(*a, **k), (args, kwargs))
        values = [self.value_of(x) for x in leaves if isinstance(x, Tensor)]
        key = op, spec, *values, repr([x for x in leaves if not isinstance(x, Tensor)])
        key += tuple([isinstance(x, Tensor) for x in leaves])
        if random or key not in self._known:
            self._known[key] = self._operation(op, args, kwargs, values, pure=not random)
        made = self._known[key]
        return [stand_in(v) for v in made] if isinstance(made, list) else stand_in(made)

    def _in_place(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """An in-place operation on a temporary only renames it."""
        target, functional = args[0], _hooks.out_of_place(op)
        temporary = isinstance(target, Symbol) and not target.ref.is_operand
        temporary |= isinstance(target, StandIn) and target.value.base is None
        if functional is None or not temporary:
            raise ValueError(
                f"A rule changes one of its inputs in place ({op}). Rules must be pure: use the "
                "operation without the trailing underscore."
            )
        result = self._on_operation(functional, args, kwargs)
        if result.dtype != target.dtype:
            result = self._on_operation(aten._to_copy.default, [result], {"dtype": target.dtype})
        vars(target).update(vars(result))
        return target

    def _number(self, value: Value) -> Value:
        if value.number is None:
            value.number = self._derived(Tensor.item, [value], value.dtype)
        return value.number

    def _scalar(self, fn: Callable[..., Any], values: list[Value], dtype: torch.dtype) -> Value:
        """A result that is worked out on numbers, and becomes a tensor only if one is needed."""
        number = self._derived(fn, [self._number(value) for value in values], dtype)
        value = self._derived(scalars.to_tensor(dtype), [number], dtype)
        value.number = number
        return value

    def _derived(self, fn: Callable[..., Any], values: list[Value], dtype: torch.dtype) -> Value:
        job = functools.partial(self.scheduler.operation, fn, values)
        return self.scheduler.result_of(job, Value((), dtype, torch.device("cpu")))

    def _operation(self, op: Any, args: Any, kwargs: Any, values: list[Value], pure: bool) -> Any:
        fn, scheduler = _bound(op, args, kwargs), self.scheduler
        devices = [kwargs.get("device"), *(v.device for v in values if v.device.type != "cpu")]
        device = next((d for d in devices if d is not None), torch.device("cpu"))
        sample = _sample(op, args, kwargs, values) if pure else None
        if isinstance(sample, Tensor) and device.type == "cpu" and scalars.is_number(sample):
            on_numbers = scalars.translate(op, args, kwargs, sample.dtype, fn)
            if on_numbers is not None:
                return self._scalar(on_numbers, values, sample.dtype)
        slot = self.plan.new_slot()
        job = scheduler.operation(fn, values, slot, pure=pure)
        if sample is None or (device.index is None and device.type not in ("cpu", "meta")):
            with self._for_real():
                scheduler.force([job])
            sample = self.plan.slots[slot]
            device = (sample if isinstance(sample, Tensor) else sample[0]).device
        single = isinstance(sample, Tensor)
        made = [Value(x.shape, x.dtype, device) for x in ([sample] if single else sample)]
        whole = made[0] if single else Value((), torch.bool, device)
        whole.slot, whole.job, whole.needs = slot, job, frozenset([job])
        for index, value in enumerate(made):
            if op.is_view:
                value.base = values[0].base or values[0]
            if not single:
                pick = operator.itemgetter(index)
                scheduler.result_of(functools.partial(scheduler.operation, pick, [whole]), value)
        return whole if single else made


def _must_be_stored(operand: Value, shape: torch.Size) -> bool:
    """Whether a kernel over `shape` can neither work `operand` out nor read it where it lies."""
    if operand.reshaped is not None:
        return operand.shape == shape or repeats(operand.shape, shape) is None
    return operand.shape != shape and (operand.call is not None or operand.positions)


def _runs(leaf: Value, ways: Sequence[Any]) -> list[int] | None:
    """For each way, how many elements in a row share a total; None unless a CPU kernel fits."""
    shape = leaf.shape
    if leaf.device.type != "cpu" or leaf.dtype not in KERNEL_DTYPES or shape.numel() < 2:
        return None
    found = [repeats([1 if a in axes else n for a, n in enumerate(shape)], shape) for axes in ways]
    return None if None in found else [pattern[0] for pattern in found if pattern]


def _picks_by_value(op: Any, leaves: Sequence[Any]) -> bool:
    if op is aten.index.Tensor:
        return any(isinstance(x, Tensor) and x.dtype == torch.bool for x in leaves[1:])
    return torch.Tag.dynamic_output_shape in op.tags


def _bound(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """`op` as a function of its tensor arguments alone."""
    call = _hooks.fast_call(op)
    leaves, spec = _trees.flatten((args, kwargs))
    holes = [i for i, x in enumerate(leaves) if isinstance(x, Tensor)]
    if all(isinstance(x, Tensor) for x in args[: len(holes)]) and len(args) >= len(holes):
        rest = args[len(holes) :]
        return (lambda *tensors: call(*tensors, *rest, **kwargs)) if rest or kwargs else call
    fixed = [None if isinstance(x, Tensor) else x for x in leaves]

    def general(*tensors: Tensor) -> Any:
        filled = list(fixed)
        for i, x in zip(holes, tensors):
            filled[i] = x
        args, kwargs = _trees.unflatten(spec, filled)
        return call(*args, **kwargs)

    return general


def _sample(op: Any, args: Any, kwargs: Any, values: Sequence[Value]) -> Any:
    """A result of the right shape and dtype, from small CPU tensors; None if there is no such."""
    if any(value.shape.numel() > _SAMPLE_AT_MOST for value in values):
        return None
    on_cpu = {**kwargs, "device": torch.device("cpu")} if "device" in kwargs else kwargs
    zeros = [torch.zeros(value.shape, dtype=value.dtype, device="cpu") for value in values]
    try:
        return _bound(op, args, on_cpu)(*zeros)
    except (RuntimeError, IndexError):  # zeros are no valid input, or the real call will say why
        return None
