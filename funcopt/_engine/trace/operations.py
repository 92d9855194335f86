"""Ordinary torch operations on proxies: the arithmetic of a step outside its rules.

One that the IR has becomes a virtual value, so a step's scalars end up in one kernel. Any other is
replayed through torch.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat, numerics, pytrees
from funcopt._base.compat import engine as _hooks
from funcopt._distributed import layout as _layout
from funcopt._engine.ir import lowering
from funcopt._engine.ir.graph import Call, Proxy, Totals, Value
from funcopt._engine.ir.program import MAX, SUM, repeats
from funcopt._engine.runtime.signature import unsupported
from funcopt._engine.schedule.plan import Plan
from funcopt._engine.schedule.scheduler import Scheduler
from funcopt._engine.trace.errors import culprit
from funcopt._engine.trace.subgraphs import Subgraph, SubgraphTrace, dtype_on

aten = torch.ops.aten

_CPU = torch.device("cpu")
_WHOLE_REDUCTIONS = {aten.sum.default: SUM, aten.amax.default: MAX}
_SAMPLE_AT_MOST = 2**14  # larger results are worked out for real, to learn their shapes


class Operations:
    """Makes the values of a trace. `for_real` is a context in which nothing is traced."""

    def __init__(self, plan: Plan, donated: set[Value], for_real: Callable[[], Any]) -> None:
        self.plan, self.donated, self._for_real = plan, donated, for_real
        self.scheduler = Scheduler(plan)
        self.through_torch = False  # set in a rule that no kernel can hold
        self._real: dict[int, Value] = {}
        self._known: dict[Any, Any] = {}

    @functools.cached_property
    def _donated_memory(self) -> set[int]:
        return {_hooks.storage_of(self.plan.slots[value.slot]) for value in self.donated}

    def fell_back(self, lack: Any) -> None:
        stage = culprit()[0] or "a rule"
        remark = f"fallback: {stage} fell back to torch's own code, as kernels lack {lack}."
        self.plan.remarks[remark] = 1

    def value_of(self, x: Tensor) -> Value:
        """A real tensor, such as a hyperparameter, is kept by reference and read at each step."""
        if isinstance(x, Proxy):
            return x.value
        if id(x) not in self._real:
            self._real[id(x)] = self._hold(x)
        return self._real[id(x)]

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
            self.plan.uncopied.append(x)
            return value
        copy = self._derived("clone", torch.clone, value)  # the last pass overwrites the original
        copy.base = copy
        return copy

    def fix(self, x: Tensor) -> Value:
        """The value of a tensor that only the plan has, and so needs no watching."""
        self._real[id(x)] = value = Value(x.shape, x.dtype, x.device)
        value.slot, value.fixed = self.plan.new_slot(x), True
        return value

    def _derived(
        self, name: str, fn: Callable[..., Any], operand: Value, like: Value | None = None
    ) -> Value:
        value = like or Value(operand.shape, operand.dtype, operand.device)
        value.recipe = fn, [operand]
        job = functools.partial(self.scheduler.operation, name, fn, [operand])
        return self.scheduler.result_of(job, value)

    def on_device(self, value: Value, device: torch.device) -> Value:
        """`value` or a copy on `device`. The entries of a vector go there together."""
        if value.device == device:
            return value
        if value.vector is not None:
            return self.entry(self.on_device(value.vector, device), value.index)
        if (value, device) not in self._known:
            moved = Value(value.shape, dtype_on(device, value.dtype), device)
            move = functools.partial(numerics.moved, device=device, dtype=moved.dtype)
            self._known[value, device] = self._derived("a copy to a device", move, value, moved)
        return self._known[value, device]

    def entry(self, vector: Value, index: int) -> Value:
        """`vector[index]`, which a kernel reads where it lies."""
        value = Value((), vector.dtype, vector.device)
        value.vector, value.index, value.needs = vector, index, self.scheduler.stored(vector)
        value.recipe = operator.itemgetter(index), [vector]
        return value

    def reshaped(self, whole: Value, shape: Sequence[int]) -> Value:
        """`whole.reshape(shape)`, at no cost if only kernels read it."""
        whole = whole.reshaped or whole
        value = Value(shape, whole.dtype, whole.device)
        value.reshaped, value.base = whole, whole.base
        value.needs = self.scheduler.stored(whole)
        value.recipe = (lambda x: x.reshape(shape)), [whole]
        return value

    def in_memory(self, value: Value) -> Value:
        """`value` as an operand that a kernel loads, and does not work out."""
        if value not in self._known:
            self._known[value] = loaded = Value(value.shape, value.dtype, value.device)
            loaded.needs = self.scheduler.stored(value)
            loaded.slot, loaded.job, loaded.base = value.slot, value.job, value.base
            loaded.recipe, loaded.fixed = (torch.clone, [value]), value.fixed
        return self._known[value]

    def readable(self, operand: Value, shape: torch.Size, of_leaf: bool) -> Value:
        """`operand`, stored if a kernel over `shape` can neither work it out nor load it."""
        if operand.reshaped is not None:
            fits = (operand.of_leaf or operand.shape != shape) and repeats(
                operand.shape, shape
            ) is not None
            stored = not (fits or operand.shape.numel() == 1)
        else:  # leaves share the step's scalars, even leaves of no axes
            shared = operand.shape != shape or (of_leaf and operand.is_step_scalar)
            stored = shared and (operand.call is not None or operand.positions)
            stored |= operand.packing is not None
        return self.in_memory(operand) if stored else operand

    def call(
        self,
        body: Subgraph,
        row: list[Value],
        shape: torch.Size,
        device: torch.device,
        of_leaf: bool,
    ) -> Call:
        given = [self.on_device(value, device) for value in (*row, *body.captured)]
        operands = [self.readable(value, shape, of_leaf) for value in given]
        on_leaf = bool(row) and row[0].has_extent
        return Call(body, operands, len(row) or len(operands), shape, on_leaf)

    def apply(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        pure: bool,
        patient: bool = False,
    ) -> Any:
        """The value that `op` gives, or a list of them.

        A large operation that is left to torch runs at once, to show its shapes. If `patient`, they
        come from meta tensors, whose first use is slow, and it waits for the other leaves'.
        """
        leaves, spec = pytrees.flatten((args, kwargs))
        values = [self.value_of(x) for x in leaves if isinstance(x, Tensor)]
        key = op, spec, *values, repr([x for x in leaves if not isinstance(x, Tensor)])
        key += tuple([isinstance(x, Tensor) for x in leaves])
        if not pure or key not in self._known:
            fn = _bound(op, args, kwargs)
            devices = [kwargs.get("device"), *(v.device for v in values if v.device != _CPU)]
            device = next((d for d in devices if d is not None), _CPU)
            made = self._in_kernel(op, args, kwargs, values, device) if _is_whole(device) else None
            if made is not None:
                made.recipe = fn, values
            else:
                sample = _sample(op, args, kwargs, values) if pure else None
                if sample is None and pure and patient:
                    sample = _sample(op, args, kwargs, values, "meta")
                made = self._through_torch(op, fn, sample, values, device, pure)
            self._known[key] = made
        return self._known[key]

    def _in_kernel(
        self, op: Any, args: Any, kwargs: Any, values: list[Value], device: torch.device
    ) -> Value | None:
        if op is aten.reshape.default and values[0].shape.numel() == 1:
            return self.reshaped(values[0], (1,) * len(args[1]))
        if op in _WHOLE_REDUCTIONS and len(args) == 1 and not kwargs:
            return self._grand_total(values[0], _WHOLE_REDUCTIONS[op])
        if op is aten._to_copy.default and values[0].fixed and values[0].shape:
            return None  # a constant vector is copied once, by the trace
        if not lowering.is_known(op, args) or (self.through_torch and any(v.shape for v in values)):
            return None
        moves = op is aten._to_copy.default and values[0].device != device
        if moves and values[0].literal is None:
            return None
        trace = SubgraphTrace([], device, self.value_of)
        try:
            symbol = trace.record(op, args, kwargs)
        except lowering.Unsupported:
            return None
        body = trace.finish([symbol], symbol.shape)
        of_leaf = any(value.of_leaf for value in body.captured)
        value = self.call(body, [], symbol.shape, device, of_leaf).result(0, device)
        value.of_leaf = of_leaf
        if not value.shape and (node := body.nodes[body.results[0]]).op == "const":
            value.literal = node
        return value

    def _grand_total(self, vector: Value, op: str) -> Value | None:
        """The total of the leaves' totals, which their own pass can take."""
        job = vector.job
        if not isinstance(job, Totals) or job.op != op or job.done or not job.terms:
            return None
        if job not in self._known:
            total = Value((), vector.dtype, vector.device)
            self._known[job] = self.scheduler.result_of(
                lambda _: Totals(job.terms, op, total), total
            )
        return self._known[job]

    def _through_torch(
        self, op: Any, fn: Any, sample: Any, values: list[Value], device: torch.device, pure: bool
    ) -> Any:
        small = isinstance(sample, Tensor) and sample.numel() <= _SAMPLE_AT_MOST
        if small and all(value.fixed for value in values):
            with self._for_real():
                constant = self.fix(fn(*[self.plan.slots[value.slot] for value in values]))
            constant.device = device if _is_whole(device) else constant.device
            return constant
        slot, fn = self.plan.new_slot(), functools.partial(compat.without_autocast, fn)
        job = self.scheduler.operation(str(op.overloadpacket), fn, values, slot)
        if sample is None or not _is_whole(device):
            with self._for_real():
                self.scheduler.force([job])
            sample = self.plan.slots[slot]
            device = (sample if isinstance(sample, Tensor) else sample[0]).device
        single = isinstance(sample, Tensor)
        made = [Value(x.shape, x.dtype, device) for x in ([sample] if single else sample)]
        whole = made[0] if single else Value((), torch.bool, device)
        whole.slot, whole.job, whole.needs = slot, job, frozenset([job])
        whole.recipe = (fn, values) if pure else None
        for index, value in enumerate(made):
            value.of_leaf = any(x.of_leaf for x in values)
            if op.is_view:
                value.base = values[0].base or values[0]
            if not single:
                self._derived(job.name, operator.itemgetter(index), whole, value)
        return whole if single else made


def _is_whole(device: torch.device) -> bool:
    """Whether it is a tensor's device, and not a name for the current one of its kind."""
    return device.index is not None or device.type in ("cpu", "meta")


def _bound(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """`op` as a function of its tensor arguments alone."""
    call = _hooks.fast_call(op)
    leaves, spec = pytrees.flatten((args, kwargs))
    holes = [i for i, x in enumerate(leaves) if isinstance(x, Tensor)]
    if all(isinstance(x, Tensor) for x in args[: len(holes)]) and len(args) >= len(holes):
        rest = args[len(holes) :]
        return (lambda *tensors: call(*tensors, *rest, **kwargs)) if rest or kwargs else call
    fixed = [None if isinstance(x, Tensor) else x for x in leaves]

    def general(*tensors: Tensor) -> Any:
        filled = list(fixed)
        for i, x in zip(holes, tensors):
            filled[i] = x
        args, kwargs = pytrees.unflatten(spec, filled)
        return call(*args, **kwargs)

    return general


def _sample(op: Any, args: Any, kwargs: Any, values: Sequence[Value], on: str = "cpu") -> Any:
    """A result of the right shape and dtype, from small CPU or any meta tensors; or None."""
    if on == "cpu" and any(value.shape.numel() > _SAMPLE_AT_MOST for value in values):
        return None
    there = {**kwargs, "device": torch.device(on)} if "device" in kwargs else kwargs
    zeros = [torch.zeros(value.shape, dtype=value.dtype, device=on) for value in values]
    try:
        return _bound(op, args, there)(*zeros)
    except (RuntimeError, IndexError):  # zeros are no valid input, or the real call will say why
        return None
