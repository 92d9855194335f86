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
from funcopt._engine.ir.graph import Call, Op, Reduction, Subgraph, TorchCall, Value, given
from funcopt._engine.ir.program import MAX, SUM, repeats
from funcopt._engine.schedule.layouts import unsupported
from funcopt._engine.schedule.scheduler import Scheduler
from funcopt._engine.trace import numbers
from funcopt._engine.trace.errors import culprit
from funcopt._engine.trace.failures import Failures
from funcopt._engine.trace.proxies import Proxy
from funcopt._engine.trace.subgraphs import SubgraphTrace, dtype_on

aten = torch.ops.aten

_CPU = torch.device("cpu")
_WHOLE_REDUCTIONS = {aten.sum.default: SUM, aten.amax.default: MAX}
_OPERANDS = Tensor, numbers.Symbol
_SAMPLE_AT_MOST = 2**14  # larger results are worked out for real, to learn their shapes


class Operations:
    """Makes the values of a trace. `for_real` is a context in which nothing is traced.

    Attributes:
        effects: The last collective or draw. Those keep their order, and none is left out.
        returned: What formulas have returned. Their other values are temporaries.
    """

    def __init__(
        self, scheduler: Scheduler, donated: set[Value], for_real: Callable[[], Any]
    ) -> None:
        self._scheduler, self.builder = scheduler, scheduler.builder
        self.donated, self._for_real = donated, for_real
        self.through_torch = False  # set in a rule that no kernel can hold
        self.effects: tuple[Value, ...] = ()
        self.returned: list[Value] = []
        self._failures = Failures()
        self._real: dict[int, Value] = {}
        self._known: dict[Any, Any] = {}

    @functools.cached_property
    def _donated_memory(self) -> set[int]:
        return {_hooks.storage_of(self.builder.slots[value.arg]) for value in self.donated}

    def realize(self, values: Sequence[Value]) -> list[int]:
        """Work these out now, in the first step. Returns their slots."""
        with self._for_real():
            self._scheduler.realize(values, self.returned)
        return list(map(self.builder.slot_of, values))

    def effect(self, call: TorchCall, sources: Sequence[Value], like: Value) -> Value:
        """A result like `like`, of a call that comes after all earlier effects."""
        call = call._replace(effect=True, after=self.effects)
        self.effects = (Value(Op.TORCH, sources, call, like.shape, like.dtype, like.device),)
        return self.effects[0]

    def fell_back(self, lack: Any) -> None:
        stage = culprit()[0] or "a rule"
        remark = f"fallback: {stage} fell back to torch's own code, as kernels lack {lack}."
        self.builder.report.remarks[remark] = 1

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
        value = given(Op.INPUT, self.builder.hold(x), x)
        if _hooks.storage_of(x) in self._donated_memory:  # the last pass overwrites it
            return value.derive(Op.TORCH, TorchCall("clone", torch.clone))
        self.builder.uncopied.append(value.arg)
        return value

    def fix(self, x: Tensor) -> Value:
        """The value of a tensor that only the executable has, and so needs no watching."""
        self._real[id(x)] = value = given(Op.FIXED, x, x)
        return value

    def _number(self, x: numbers.Symbol) -> Value:
        """A float of the chain's, which a torch call reads from a slot."""
        if (key := ("number", x.place)) not in self._known:
            slot = self.builder.bind(x.hint, numbers.recipe(x))
            self._known[key] = Value(Op.INPUT, (), slot, (), torch.float64, _CPU)
        return self._known[key]

    def on_device(self, value: Value, device: torch.device) -> Value:
        """`value` or a copy on `device`. The entries of a vector go there together."""
        if value.device == device:
            return value
        if value.op is Op.ENTRY:
            return entry(self.on_device(value.sources[0], device), value.arg)
        if (value, device) not in self._known:
            dtype = dtype_on(device, value.dtype)
            move = functools.partial(numerics.moved, device=device, dtype=dtype)
            self._known[value, device] = value.derive(
                Op.TORCH,
                TorchCall("a copy to a device", move),
                dtype=dtype,
                device=device,
                of_leaf=False,
            )
        return self._known[value, device]

    def readable(self, operand: Value, shape: torch.Size, of_leaf: bool) -> Value:
        """`operand`, stored if a kernel over `shape` can neither work it out nor load it."""
        if operand.op is Op.RESHAPE:
            fits = operand.of_leaf or operand.shape != shape
            fits = fits and repeats(operand.shape, shape) is not None
            stored = not (fits or operand.shape.numel() == 1)
        else:  # leaves share the step's scalars, even leaves of no axes
            shared = operand.shape != shape or (of_leaf and operand.is_step_scalar)
            stored = (shared and operand.op in (Op.MAP, Op.POSITIONS)) or bool(operand.packing)
        if stored and operand not in self._known:
            self._known[operand] = operand.derive(Op.LOAD, of_leaf=False)
        return self._known[operand] if stored else operand

    def call(
        self,
        subgraph: Subgraph,
        row: list[Value],
        shape: torch.Size,
        device: torch.device,
        of_leaf: bool,
    ) -> Call:
        moved = [self.on_device(value, device) for value in (*row, *subgraph.captured)]
        return Call(subgraph, [self.readable(x, shape, of_leaf) for x in moved], len(row), shape)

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
        values = [
            self.value_of(x) if isinstance(x, Tensor) else self._number(x)
            for x in leaves
            if isinstance(x, _OPERANDS)
        ]
        key = op, spec, *values, repr([x for x in leaves if not isinstance(x, _OPERANDS)])
        key += tuple([isinstance(x, _OPERANDS) for x in leaves])
        if not pure or key not in self._known:
            fn = _bound(op, args, kwargs)
            devices = [kwargs.get("device"), *(v.device for v in values if v.device != _CPU)]
            device = next((d for d in devices if d is not None), _CPU)
            whole = _is_whole(device)
            made = self._in_kernel(op, args, kwargs, fn, values, device) if whole else None
            if made is None:
                sample = _sample(op, args, kwargs, values) if pure else None
                if sample is None and pure and patient:
                    sample = _sample(op, args, kwargs, values, "meta")
                call = TorchCall(
                    str(op.overloadpacket),
                    functools.partial(compat.without_autocast, fn),
                    view=op.is_view,
                    may_raise=self._failures.may_raise(op, args, values),
                    effect=not pure,
                    patches=args[1] if op is aten.index_copy.default else None,
                )
                made = self._through_torch(call, sample, values, device)
                self._failures.note(op, _hooks.arguments_of(op, args, kwargs), made)
            self._known[key] = made
        return self._known[key]

    def _in_kernel(
        self, op: Any, args: Any, kwargs: Any, fn: Any, values: list[Value], device: torch.device
    ) -> Value | None:
        if op is aten.reshape.default and values[0].shape.numel() == 1:
            return reshaped(values[0], (1,) * len(args[1]), of_leaf=False)
        if op in _WHOLE_REDUCTIONS and len(args) == 1 and not kwargs:
            return self._over_all_leaves(values[0], _WHOLE_REDUCTIONS[op])
        if op is aten._to_copy.default and values[0].op is Op.FIXED and values[0].shape:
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
        subgraph = trace.finish([symbol], symbol.shape)
        of_leaf = any(value.of_leaf for value in subgraph.captured)
        call = self.call(subgraph, [], symbol.shape, device, of_leaf)
        call.recipe = fn, values
        return call.result(0, device, of_leaf)

    def _over_all_leaves(self, vector: Value, action: str) -> Value | None:
        """The reduction of the leaves' own, which their pass can take."""
        if not is_by_leaf(vector) or vector.arg.action != action or self.builder.has(vector):
            return None
        if (vector, action) not in self._known:
            whole = Reduction(action, (0,) * len(vector.sources))
            made = Value(Op.REDUCE, vector.sources, whole, (), vector.dtype, vector.device)
            self._known[vector, action] = made
        return self._known[vector, action]

    def _through_torch(
        self, call: TorchCall, sample: Any, values: list[Value], device: torch.device
    ) -> Any:
        small = isinstance(sample, Tensor) and sample.numel() <= _SAMPLE_AT_MOST
        if small and all(value.op is Op.FIXED for value in values):
            with self._for_real():
                constant = self.fix(call.fn(*[value.arg for value in values]))
            constant.device = device if _is_whole(device) else constant.device
            return constant
        of_leaf = any(x.of_leaf for x in values)
        whole = Value(Op.TORCH, values, call, (), torch.bool, device, of_leaf)
        if sample is None or not _is_whole(device):
            sample = self.builder.slots[self.realize([whole])[0]]
            device = whole.device = (sample if isinstance(sample, Tensor) else sample[0]).device
        if isinstance(sample, Tensor):
            whole.shape, whole.dtype = sample.shape, sample.dtype
            whole.arg = call._replace(strides=sample.stride())
            return whole
        return [item(whole, index, x) for index, x in enumerate(sample)]


def item(several: Value, index: int, like: Tensor) -> Value:
    """One result of a call that has several."""
    name, view = several.arg.name, several.arg.view
    call = TorchCall(name, operator.itemgetter(index), view=view, strides=like.stride())
    return several.derive(Op.TORCH, call, shape=like.shape, dtype=like.dtype)


def entry(vector: Value, index: int) -> Value:
    """`vector[index]`, which a kernel reads where it lies."""
    return vector.derive(Op.ENTRY, index, shape=(), of_leaf=False)


def reshaped(x: Value, shape: Sequence[int], of_leaf: bool) -> Value:
    """`x.reshape(shape)`, at no cost if only kernels read it."""
    whole = x.sources[0] if x.op is Op.RESHAPE else x
    return whole.derive(Op.RESHAPE, shape=shape, of_leaf=of_leaf)


def is_by_leaf(value: Value) -> bool:
    """Whether it holds reductions of whole leaves."""
    return value.op is Op.REDUCE and bool(value.arg.entries)


def _is_whole(device: torch.device) -> bool:
    """Whether it is a tensor's device, and not a name for the current one of its kind."""
    return device.index is not None or device.type in ("cpu", "meta")


def _bound(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """`op` as a function of its tensors and symbols alone."""
    call = _hooks.fast_call(op)
    leaves, spec = pytrees.flatten((args, kwargs))
    holes = [i for i, x in enumerate(leaves) if isinstance(x, _OPERANDS)]
    if all(isinstance(x, _OPERANDS) for x in args[: len(holes)]) and len(args) >= len(holes):
        rest = args[len(holes) :]
        return (lambda *tensors: call(*tensors, *rest, **kwargs)) if rest or kwargs else call
    fixed = [None if isinstance(x, _OPERANDS) else x for x in leaves]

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
    given = [x for x in pytrees.leaves((args, kwargs)) if isinstance(x, _OPERANDS)]
    zeros = [
        torch.zeros(value.shape, dtype=value.dtype, device=on) if isinstance(x, Tensor) else x.hint
        for x, value in zip(given, values)
    ]
    try:
        return _bound(op, args, there)(*zeros)
    except (RuntimeError, IndexError):  # zeros are no valid input, or the real call will say why
        return None
