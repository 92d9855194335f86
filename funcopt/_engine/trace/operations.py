"""Ordinary torch operations on proxies: the arithmetic of a step outside its rules.

One that the IR has becomes a virtual value, so a step's scalars end up in one kernel. Any other is
replayed through torch.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import compat, numerics, pytrees
from funcopt._base.compat import engine as _hooks
from funcopt._core import samples
from funcopt._distributed import layout as _layout
from funcopt._engine.ir import lowering
from funcopt._engine.ir.graph import Call, Op, Reduction, Subgraph, TorchCall, Value, given
from funcopt._engine.ir.program import MAX, SUM, repeats
from funcopt._engine.schedule.layouts import unsupported
from funcopt._engine.schedule.outputs import Output
from funcopt._engine.schedule.scheduler import Scheduler
from funcopt._engine.trace import numbers
from funcopt._engine.trace.bindings import Bindings
from funcopt._engine.trace.callbacks import Callback
from funcopt._engine.trace.conditions import Held
from funcopt._engine.trace.draws import Draws
from funcopt._engine.trace.errors import AsWritten, NoRehearsal, located, reads_values, stage_name
from funcopt._engine.trace.failures import Failures
from funcopt._engine.trace.proxies import Proxy, proxy
from funcopt._engine.trace.subgraphs import SubgraphTrace, dtype_on

aten = torch.ops.aten

_CPU = torch.device("cpu")
_FLOAT = Value(Op.INPUT, (), None, (), torch.float64, _CPU)
_WHOLE_REDUCTIONS = {aten.sum.default: SUM, aten.amax.default: MAX}
_OPERANDS = Tensor, numbers.Symbol


class _Use(NamedTuple):
    """A call of an operation, the values of its operands, and the device of its results."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    values: list[Value]
    device: torch.device


class Lowered(NamedTuple):
    """One operation: its subgraph, the places of its operands that this reads, and its function."""

    subgraph: Subgraph
    places: list[int]
    fn: Callable[..., Any]


class Operations:
    """Makes the values of a trace.

    `turned(on)` is a context that traces all or nothing. If it is `rehearsing`, the first step is
    taken only to be thrown away. If `first` is given, this trace repeats it, and runs nothing.

    Attributes:
        effects: The last collective or draw, and the checks since. None is left out.
        returned: What formulas have returned. Their other values are temporaries.
        outcomes: What came of all that has been run so far.
        has_failed: Whether something raised as it ran, which other values might not make it do.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        donated: set[Value],
        bindings: Bindings,
        turned: Callable[[bool], Any],
        rehearsing: bool,
        first: "Operations | None",
    ) -> None:
        self._scheduler, self.builder, self._bindings = scheduler, scheduler.builder, bindings
        self.donated, self._rehearsing = donated, rehearsing
        self.for_real = functools.partial(turned, False)
        self.resumed = functools.partial(turned, True)
        self.through_torch = False  # set in a rule that no kernel can hold
        self.effects: tuple[Value, ...] = ()
        self.returned: list[Value] = []
        self.outcomes: list[Any] = []
        self.has_failed = False
        self.draws: Draws = first.draws if first else Draws()
        self._earlier = first and iter(first.outcomes)
        self._failures = Failures()
        self._real: dict[int, Value] = first._real if first else {}
        self._known: dict[Any, Any] = {}

    @functools.cached_property
    def _donated_memory(self) -> set[int]:
        return {_hooks.storage_of(self.builder.slots[value.arg]) for value in self.donated}

    def once(self, run: Callable[[], Any]) -> Any:
        """`run()`, on real tensors. A trace that repeats another gets what that one got."""
        with self.for_real():
            self.has_failed = True
            self.outcomes.append(next(self._earlier) if self._earlier else run())
            self.has_failed = False
        return self.outcomes[-1]

    def realize(self, values: Sequence[Value]) -> list[int]:
        """Work these out now, in the first step, within `once`. Returns their slots."""
        self._scheduler.realize(values, self.returned)
        return list(map(self.builder.slot_of, values))

    def finish(self, outputs: list[Output]) -> None:
        self._scheduler.finish(self.effects, outputs)

    def cannot_rehearse(self, is_effect: bool = True) -> None:
        self._bindings.has_effects |= is_effect
        if self._rehearsing:
            raise NoRehearsal

    def callback(self, reason: str, fn: Callable[..., Any], args: Any) -> Any:
        def run() -> Any:
            values = [x.value for x in pytrees.leaves(args) if isinstance(x, Proxy)]
            self.realize([*values, *self.effects])
            call = Callback(self.builder, self._bindings, fn, args, self.donated, bool(reason))
            traced, call.traced = call.traced, None
            return traced

        if reason and self._bindings.is_implicit:
            raise AsWritten(reason)
        if reason:
            remark = f"fallback: Runs as written, between the kernels: {reason}."
            self.builder.report.remarks[remark] += 1
        return pytrees.map_kind(lambda x: x.copy(), Proxy, self.once(run))

    def effect(self, call: TorchCall, sources: Sequence[Value], like: Value) -> Value:
        """A result like `like`, of a call that comes after all earlier effects."""
        call = call._replace(effect=True, after=self.effects)
        self.effects = (Value(Op.TORCH, sources, call, like.shape, like.dtype, like.device),)
        return self.effects[0]

    def fell_back(self, lack: Any) -> None:
        remark = f"fallback: {stage_name()} fell back to torch's own code, as kernels lack {lack}."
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
        if x.requires_grad and self._bindings.is_implicit:
            raise AsWritten("a stage reads a tensor that needs a derivative, and is no field")
        value = Held(self.builder.hold(x), x, weakref.ref(x))
        if _hooks.storage_of(x) in self._donated_memory:  # the last pass overwrites it
            return value.derive(Op.TORCH, TorchCall("clone", torch.clone))
        self.builder.uncopied.append(value.arg)
        return value

    def fix(self, x: Tensor) -> Value:
        """The value of a tensor that only the executable has, and so needs no watching."""
        self._real[id(x)] = value = given(Op.FIXED, x, x)
        return value

    def scalar(self, x: Any) -> Any:
        """A number as it is; but for a float of the chain's, a value that holds it in a slot."""
        if not isinstance(x, numbers.Symbol):
            return x
        if (key := ("number", x.place)) not in self._known:
            slot = self.builder.bind(x.hint, numbers.recipe(x))
            self._known[key] = Held(slot, _FLOAT, functools.partial(float, x.hint))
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
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], patient: bool = False
    ) -> Any:
        """The results of `op`, as proxies.

        Where no sample shows its shapes, it runs at once. If `patient`, they may also come from
        meta kernels, whose first use is slow.
        """
        leaves, spec = pytrees.flatten((args, kwargs))
        values = [
            self.value_of(x) if isinstance(x, Tensor) else self.scalar(x)
            for x in leaves
            if isinstance(x, _OPERANDS)
        ]
        form: Any = op, spec, repr([x for x in leaves if not isinstance(x, _OPERANDS)])
        form += tuple([x.stride() if isinstance(x, Tensor) else type(x) for x in leaves])
        if (key := (form, *values)) not in self._known:  # each draw is an operation of its own
            devices = [kwargs.get("device"), *(v.device for v in values if v.device != _CPU)]
            device = next((d for d in devices if d is not None), _CPU)
            use = _Use(op, args, kwargs, values, device)
            made = self._in_kernel(use, form) if _is_whole(device) else None
            self._known[key] = made or self._through_torch(use, patient)
        if isinstance(made := self._known[key], Value):
            return proxy(made, None, made.arg.strides if made.op is Op.TORCH else None)
        whole, results, spec = made
        if not any(isinstance(x, Value) for x in results):
            self.effects += (whole,)  # all that it can do is raise
        found = [proxy(x, None, x.arg.strides) if isinstance(x, Value) else x for x in results]
        return pytrees.unflatten(spec, found)

    def _in_kernel(self, use: _Use, form: Any) -> Value | None:
        op, args, kwargs, values, device = use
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
        # Leaves of one shape share its lowering.
        kinds = [(v.shape, v.dtype, v.device, repr(v.literal), values.index(v)) for v in values]
        symbols = [x.place for x in (*args, *kwargs.values()) if type(x) is numbers.Symbol]
        if (key := ("lowered", form, *kinds, *symbols)) not in self._known:
            trace = SubgraphTrace([], device, self.value_of)
            try:
                result = trace.record(op, args, kwargs)
            except lowering.Unsupported:
                return None
            subgraph = trace.finish([result], result.shape)
            places = [values.index(x) for x in subgraph.captured]
            self._known[key] = Lowered(subgraph, places, _bound(op, args, kwargs)), result.shape
        lowered, shape = self._known[key]
        return self.lone(lowered, values, shape, device)

    def lone(
        self, lowered: Lowered, values: list[Value], shape: torch.Size, device: torch.device
    ) -> Value:
        subgraph = lowered.subgraph._replace(captured=[values[k] for k in lowered.places])
        of_leaf = any(value.of_leaf for value in subgraph.captured)
        call = self.call(subgraph, [], shape, device, of_leaf)
        call.recipe = lowered.fn, values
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

    def _through_torch(self, use: _Use, patient: bool) -> Any:
        """The one result; or else the call, with the leaves of its results and their treedef."""
        op, args, kwargs, values, device = use
        draws, hints = samples.is_random(op), numbers.each(lambda x: x.hint, (args, kwargs))
        may_raise = self._failures.may_raise(op, hints[0], hints[1], values)
        sample = samples.result(op, hints[0], hints[1], meta=patient or draws)
        fn = functools.partial(compat.without_autocast, _bound(op, args, kwargs))
        fn = self.draws.add(fn, pytrees.leaves(hints), device) if draws else fn
        is_small = isinstance(sample, Tensor) and sample.numel() <= samples.SMALL
        is_constant = not draws and all(x.op is Op.FIXED for x in values)
        if is_constant and is_small and sample.is_contiguous():
            with self.for_real():
                constant = self.fix(fn(*[value.arg for value in values]))
            constant.device = device if _is_whole(device) else constant.device
            return constant
        name, view = str(op.overloadpacket), samples.is_view(op)
        call = TorchCall(name, located(fn) if may_raise else fn, view=view, may_raise=may_raise)
        call = call._replace(patches=args[1] if op is aten.index_copy.default else None)
        whole = Value(Op.TORCH, values, call, (), torch.bool, device)
        whole = self.effect(call, values, whole) if draws else whole
        whole.of_leaf = any(x.of_leaf for x in values)
        if sample is samples.UNKNOWN or not _is_whole(device):
            sample, whole.device = self.once(lambda: self._run(whole))
        if isinstance(sample, Tensor):
            whole.shape, whole.dtype = sample.shape, sample.dtype
            whole.arg = whole.arg._replace(strides=sample.stride())
            return whole
        results, spec = pytrees.flatten(sample)
        if op.namespace != "aten" and not all(isinstance(x, Tensor | None) for x in results):
            raise reads_values(op)
        for k, x in [(k, x) for k, x in enumerate(results) if isinstance(x, Tensor)]:
            pick = operator.itemgetter(k) if spec.num_nodes == len(results) + 1 else _leaf(k)
            item = TorchCall(name, pick, view=view, strides=x.stride())
            results[k] = whole.derive(Op.TORCH, item, shape=x.shape, dtype=x.dtype)
        self._failures.note(op, args, kwargs, results)
        return whole, results, spec

    def _run(self, call: Value) -> tuple[Any, torch.device]:
        """Its results on the meta device, and the device that they are really on."""
        results = self.builder.slots[self.realize([call])[0]]
        first = next((x for x in pytrees.leaves(results) if isinstance(x, Tensor)), call)
        with _hooks.undispatched():
            return pytrees.map_kind(samples.on_meta, Tensor, results), first.device


def _leaf(index: int) -> Callable[[Any], Any]:
    return lambda tree: pytrees.leaves(tree)[index]


def entry(vector: Value, index: int) -> Value:
    """`vector[index]`, which a kernel reads where it lies."""
    return vector.derive(Op.ENTRY, index, shape=(), of_leaf=False)


def reshaped(x: Value, shape: Sequence[int], of_leaf: bool) -> Value:
    """`x.reshape(shape)`, at no cost if only kernels read it."""
    whole = x.sources[0] if x.op is Op.RESHAPE else x
    if whole.shape == tuple(shape) and whole.of_leaf == of_leaf:
        return whole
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
