"""Answering torch's operations during a trace: each is functionalized, and added to the graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.compat import engine as _hooks
from funcopt._core import equal_draws, samples
from funcopt._core.functionalize import Functionalizer, WritesFrozen, WritesInput, is_stale
from funcopt._core.protocol import stack
from funcopt._distributed import layout as _layout
from funcopt._engine.ir.graph import Value
from funcopt._engine.ir.lowering import Unsupported
from funcopt._engine.schedule.scheduler import Scheduler
from funcopt._engine.trace import conditions
from funcopt._engine.trace.bindings import Bindings
from funcopt._engine.trace.errors import (
    ShapeDependsOnValues,
    Untraceable,
    keeps_tensor,
    locate,
    reads_values,
    writes_input,
)
from funcopt._engine.trace.formulas import Formulas, NeedsWholeLeaves
from funcopt._engine.trace.operations import Operations, entry
from funcopt._engine.trace.proxies import BaseProxy, Proxy, proxy
from funcopt._engine.trace.subgraphs import ElementProxy, NotPerElement, SubgraphTrace
from funcopt.tree import _leafwise

aten = torch.ops.aten

_MADE_LIKE = (aten.new_zeros, aten.new_ones, aten.new_full)


class DrawsInFormula(Unsupported):
    """A formula draws, so it is no per-element program."""


class Dispatcher:
    """The part of the tracer that knows no tree."""

    def __init__(
        self,
        scheduler: Scheduler,
        donated: set[Value],
        rehearsing: bool,
        bindings: Bindings,
        first: Operations | None = None,
    ) -> None:
        self.builder, self._bindings = scheduler.builder, bindings
        self._again = functools.partial(type(self), scheduler, donated, rehearsing, bindings)
        turned = functools.partial(_Turned, self)
        self.operations = Operations(scheduler, donated, bindings, turned, rehearsing, first)
        self._interceptor = _hooks.Interceptor(self._intercept)
        self._functionalizer = Functionalizer(self._apply, self.operations.resumed)
        self._formulas, self._in_formula, self._on_shards = Formulas(self.operations), False, False
        self._subgraph: SubgraphTrace | None = None
        self._signal: Exception | None = None  # one of the trace's, which a formula may have caught

    def follow(self, step: Callable[[], Any]) -> Any:
        """Call `step` on proxies. However it ends, this thread is left as it was."""
        before = _leafwise.active.tracer, stack.stages
        # Inference mode would hide from us how composite operations decompose.
        with _hooks.inference_mode(False):
            torch.set_grad_enabled(False)
            try:
                stack.stages = []
                with self.operations.resumed():
                    results = self._pure(step)
                if self.operations.draws.made:
                    self.operations.draws.classify(lambda: self._repeat(step))
                stack.stages = before[1]
            except BaseException as error:  # unlike `finally`, it covers an interrupt just above
                self._turn(before[0], False)
                if isinstance(error, Exception):
                    locate(error)
                stack.stages = before[1]
                raise
        return results

    def _repeat(self, step: Callable[[], Any]) -> None:
        remarks, again = self.builder.report.remarks, self._again(self.operations)
        self.builder.report.remarks = remarks.copy()
        try:
            with again.operations.resumed():
                again._pure(step)
        finally:
            again._turn(None, False)
        self.builder.report.remarks = remarks

    def _turn(self, tracer: Any, on: bool) -> None:
        _leafwise.active.tracer = tracer
        self._interceptor.turn(on)

    def _pure(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(*args)`, which may write only to the tensors that it makes."""
        functionalizer, signal = self._functionalizer, self._signal
        since, functionalizer.since = functionalizer.since, _hooks.FakeTensor.now()
        try:
            results = fn(*args)
            if self._signal is not None:
                raise self._signal
            return self._current(results)
        except RuntimeError as error:
            if "its data is not allocated" in str(error):
                raise reads_values("through its address").with_traceback(
                    error.__traceback__
                ) from None
            raise
        finally:
            functionalizer.since, self._signal = since, signal

    def _current(self, tree: Any) -> Any:
        """The same tree, with its views up to date."""
        if stale := [x for x in pytrees.leaves(tree) if is_stale(x)]:
            with self.operations.for_real():
                for x in stale:
                    self._functionalizer.refresh(x)
        return tree

    def value_of(self, x: Tensor) -> Value:
        self._take_in(x)
        if type(x) is Proxy and x.storage_ is None:  # nearly all are
            return x.value
        return self.operations.value_of(self._current(x))

    def _take_in(self, x: Tensor) -> None:
        """A proxy that a memo has kept from another trace becomes a constant, if it can."""
        if isinstance(x, ElementProxy):
            if self._subgraph is None or x.expr.builder is not self._subgraph.builder:
                raise keeps_tensor()
        elif isinstance(x, BaseProxy) and 0 <= x.born < self._bindings.began:
            with self.operations.for_real():
                if x.outlived() is None:
                    raise keeps_tensor()

    def _read(self, flag: Tensor) -> bool | None:
        """Branch on a flag that a replay can work out before it does anything else."""
        if not (flag.is_cpu and (read := conditions.reader(self.value_of(flag)))):
            return None

        def branch() -> bool:
            outcome = bool(read(self.builder.slots))
            self.builder.conditions.append(lambda slots: bool(read(slots)) == outcome)
            return outcome

        return bool(self.operations.once(branch))

    def callback(self, reason: str, fn: Callable[..., Any], args: Any) -> Any:
        return self.operations.callback(reason, fn, self._current(args))

    def _intercept(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for x in samples.tensors_of(args, kwargs):
            self._take_in(x)
        if op is aten._to_copy.default and not isinstance(args[0], Tensor):  # a wrapped number
            op = aten.scalar_tensor.default
        try:
            return self._functionalizer(op, *self._bindings.arguments(op, args, kwargs))
        except WritesInput as error:
            self._signal = writes_input(error)
            raise self._signal from error
        except WritesFrozen:
            self._signal = reads_values("as the index of a view", ShapeDependsOnValues)
            raise self._signal from None
        except (NotPerElement, Unsupported, NeedsWholeLeaves, Untraceable) as error:
            self._signal = error
            raise

    def _apply(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The results of an operation that writes nothing."""
        tensors, x = samples.tensors_of(args, kwargs), args[0] if args else None
        if op is aten.lift_fresh.default:
            return proxy(self.operations.fix(tensors[0]), None, tensors[0].stride())
        if _keeps_value(op, x, kwargs):
            if isinstance(x, ElementProxy):
                return self._subgraph.same(x)  # type: ignore[union-attr]
            return proxy(self.operations.value_of(tensors[0]), getattr(x, "sharding", None))
        if op is aten._local_scalar_dense.default:
            return self._number(tensors[0])
        if torch.Tag.data_dependent_output in op.tags:
            raise reads_values(op)
        if _shape_depends_on_values(op, args, kwargs):
            raise reads_values(op, ShapeDependsOnValues)
        if samples.is_random(op):
            self.operations.cannot_rehearse()
            if self._subgraph is not None:
                raise DrawsInFormula(f"{op}, which draws from torch's generator")
            if self._on_shards:  # one rank draws for all, as in an eager step
                raise NeedsWholeLeaves
            equal_draws.count.draws += 1
            if any(map(_layout.is_sharded, tensors)):  # DTensor has its own way to draw
                given = pytrees.leaves((args, kwargs))
                draw = self.operations.draws.add(lambda a, k: op(*a, **k), given, tensors[0].device)
                return self.callback("", draw, (args, kwargs))
        if self._subgraph is not None and any(isinstance(y, ElementProxy) for y in tensors):
            if op.overloadpacket not in _MADE_LIKE:
                return self._subgraph.record(op, args, kwargs)
            model = torch.empty((), dtype=tensors[0].dtype, device=tensors[0].device)
            return self._apply(op, (proxy(self.operations.fix(model)), *args[1:]), kwargs)
        if op is aten.unbind.int and tensors[0].ndim == 1 and not _layout.is_sharded(x):
            return [proxy(entry(self.value_of(tensors[0]), k)) for k in range(len(tensors[0]))]
        if self._in_formula and self._subgraph is None:
            return self._formulas.apply(op, args, kwargs)
        if any(map(_layout.is_sharded, tensors)):
            return self.callback("", lambda a, k: op(*a, **k), (args, kwargs))
        return self.operations.apply(op, args, kwargs)

    def _number(self, x: Tensor) -> Any:
        """`x.item()`, for a flag that can be guarded or for a constant."""
        if not isinstance(x, ElementProxy):
            if x.dtype == torch.bool and (outcome := self._read(x)) is not None:
                return outcome
            if (known := conditions.constant(self.value_of(x))) is not None:
                return known.item()
        raise reads_values(aten._local_scalar_dense.default)


class _Turned:
    """A context that traces all or nothing. An interrupted generator would resume when freed."""

    def __init__(self, tracer: Dispatcher, on: bool) -> None:
        self._on = on
        self._tracer, self._before = tracer, (_leafwise.active.tracer, tracer._interceptor.is_on())

    def __enter__(self) -> None:
        self._tracer._turn(self._tracer if self._on else None, self._on)

    def __exit__(self, *_: Any) -> None:
        self._tracer._turn(*self._before)


def _keeps_value(op: Any, x: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it changes no more than where a tensor lies, which the graph does not say."""
    if op is aten.clone.default:
        return (
            kwargs.get("memory_format") == torch.contiguous_format
            and not x.is_contiguous()
            and not (x.is_conj() or x.is_neg())
        )
    return op in (aten.detach.default, aten.alias.default)


def _shape_depends_on_values(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if op is aten.index.Tensor:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    if op.overloadpacket.__name__.startswith("linalg_lstsq"):
        return kwargs.get("driver") in ("gelsd", "gelss")  # these give residuals only at full rank
    return torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
