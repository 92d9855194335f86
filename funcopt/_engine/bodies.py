"""Tracing a per-element formula into a list of ATen operations."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._compat.engine import Hollow
from funcopt._engine.values import Value

aten = torch.ops.aten

KERNEL_DTYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.bfloat16: "at::BFloat16",
    torch.float16: "at::Half",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "bool",
}


def _packets(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


# Per element, though torch does not tag them so in every release.
_ALSO_POINTWISE = _packets(
    "_to_copy clone full_like zeros_like ones_like empty_like fill where masked_fill rsub lerp "
    "complex polar floor_divide __lshift__ __rshift__ __and__ __or__ __xor__ hardtanh softplus"
)
_TAKE_TENSORS = _packets("add sub rsub mul div lerp clamp clamp_min clamp_max lt le gt ge eq ne")
_DIVIDE = _packets("div floor_divide remainder fmod")
# Inductor's formulas for these lose all digits somewhere: its expm1(x) is exp(x) - 1.
_INEXACT = _packets("expm1 elu celu erf atanh acosh remainder floor_divide")
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")


class Ref(NamedTuple):
    """An operand or an earlier result, by number."""

    is_operand: bool
    number: int


class Op(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


class Body(NamedTuple):
    """A traced formula. `text` is equal for two that differ only in shapes and constants."""

    ops: tuple[Op, ...]
    results: tuple[Ref, ...]
    dtypes: tuple[torch.dtype, ...]
    captured: list[Value]
    text: str


class Unfusible(Exception):
    """The formula is valid, but no kernel can hold it. The message says why."""


class Symbol(Hollow):
    """A leaf, or something worked out from one, inside a formula that is being traced."""

    ref: Ref


def _symbol(shape: Sequence[int], dtype: torch.dtype, device: torch.device, ref: Ref) -> Symbol:
    if dtype not in KERNEL_DTYPES:
        raise Unfusible(f"kernels have no {dtype}")
    x = Symbol.make(shape, dtype, device)
    x.ref = ref
    return x


class BodyTrace:
    """Collects the operations on the symbols of one row."""

    def __init__(
        self,
        row: Sequence[Value],
        value_of: Callable[[Tensor], Value],
        constant: Callable[[Tensor], Tensor],
    ) -> None:
        self.value_of, self.constant = value_of, constant
        self.shape, self.device = row[0].shape, row[0].device
        self.symbols = [
            _symbol(v.shape, v.dtype, v.device, Ref(True, i)) for i, v in enumerate(row)
        ]
        self.captured: list[Value] = []
        self.ops: list[Op] = []

    def _ref(self, x: Any) -> Any:
        if isinstance(x, Symbol):
            return x.ref
        if not isinstance(x, Tensor):
            return x
        value = self.value_of(x)
        if value.dtype not in KERNEL_DTYPES or (value.device != self.device and value.shape):
            raise Unfusible(
                f"a kernel on {self.device} cannot read {value.dtype} on {value.device}"
            )
        if value not in self.captured:
            self.captured.append(value)
        return Ref(True, len(self.symbols) + self.captured.index(value))

    def record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        packet = op.overloadpacket
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Unfusible(f"{op} draws from torch's generator")
        if not (
            torch.Tag.pointwise in op.tags or packet in _ALSO_POINTWISE or _is_bitcast(op, args)
        ):
            if op.namespace != "aten":
                raise Unfusible(f"{op} is a custom operation")
            raise ValueError(
                f"A per-element rule calls {op}, which does not work element by element, so it "
                "would be wrong on a shard. Set `elementwise = False` on the Rule."
            )
        if kwargs.get("device") not in (None, self.device):
            raise Unfusible("it moves a tensor between devices")
        kwargs = {name: value for name, value in kwargs.items() if name not in _PLACEMENT}
        if packet in (aten.add, aten.sub) and isinstance(kwargs.get("alpha"), float):
            if not isinstance(args[1], Tensor):
                return self.record(op, (args[0], args[1] * kwargs["alpha"]), {})
            product = self.record(aten.mul.Tensor, (args[1], kwargs["alpha"]), {})
            return self.record(op, (args[0], product), {})
        if op is aten.rsub.Scalar and len(args) > 2:
            return self.record(op, (self.record(aten.mul.Tensor, args[::2], {}), args[1]), {})
        if op is aten.lerp.Scalar and isinstance(args[2], float):
            # From the nearer end, as torch does; with the weight known, the choice is made here.
            near, weight = (args[0], args[2]) if abs(args[2]) < 0.5 else (args[1], args[2] - 1)
            gap = self.record(aten.sub.Tensor, (args[1], args[0]), {})
            return self.record(aten.add.Tensor, (near, gap), {"alpha": weight})
        sample = op(*map(_sample, args), **{k: _sample(v) for k, v in kwargs.items()})
        if not isinstance(sample, Tensor):
            raise Unfusible(f"{op} has several results")
        if packet in _DIVIDE and not sample.is_floating_point():
            raise Unfusible("it divides integers")
        if packet in _INEXACT or kwargs.get("rounding_mode") == "floor":
            raise Unfusible(f"a kernel's {op} would be less exact")
        if any(map(self._is_lone, args)):
            as_read = [_sample(x)[0] if self._is_lone(x) else _sample(x) for x in args]
            if op(*as_read, **{k: _sample(v) for k, v in kwargs.items()}).dtype != sample.dtype:
                raise Unfusible("a tensor of one element widens a result's dtype")
        shapes = {x.shape for x in args if isinstance(x, Tensor)}
        shape = shapes.pop() if len(shapes) == 1 else _broadcast(shapes)
        if packet in _TAKE_TENSORS and any(isinstance(x, float) for x in args):
            op, args = self._lifted(op, args, sample)
        refs = tuple(map(self._ref, args))
        self.ops.append(Op(op, refs, tuple((k, self._ref(v)) for k, v in kwargs.items())))
        return _symbol(shape, sample.dtype, self.device, Ref(False, len(self.ops) - 1))

    def _is_lone(self, x: Any) -> bool:
        """Whether a kernel reads `x` as 0-d, which promotes otherwise, though it is not."""
        return isinstance(x, Tensor) and x.ndim > 0 and x.numel() == 1 and x.shape != self.shape

    def _lifted(self, op: Any, args: Sequence[Any], sample: Tensor) -> tuple[Any, Sequence[Any]]:
        """Turn Python floats into operands, so that other hyperparameters reuse the kernel."""
        dtype = sample.dtype if sample.is_floating_point() else getattr(args[0], "dtype", None)
        if dtype not in (torch.float32, torch.float64) or not isinstance(args[0], Tensor):
            return op, args
        constants = [
            self.constant(
                torch.full((), x, dtype=torch.float64, device="cpu").to(self.device, dtype)
            )
            if isinstance(x, (float, int))
            else x
            for x in args
        ]
        return op.overloadpacket, constants

    def finish(self, results: Sequence[Tensor]) -> Body:
        for x in results:
            if x.shape != self.shape:
                raise ValueError(
                    f"A per-element rule returned shape {tuple(x.shape)} for a leaf of shape "
                    f"{tuple(self.shape)}. Keep the shape, or set `elementwise = False` on it."
                )
        refs, ops = tuple(map(self._ref, results)), tuple(self.ops)
        dtypes = tuple(x.dtype for x in results)
        return Body(ops, refs, dtypes, self.captured, repr((ops, refs)))


def _is_bitcast(op: Any, args: Sequence[Any]) -> bool:
    return op is aten.view.dtype and args[0].dtype.itemsize == args[1].itemsize


def _sample(x: Any) -> Any:
    """A small real tensor that promotes as `x` does."""
    if not isinstance(x, Tensor):
        return x
    return torch.ones((2,) if x.ndim else (), dtype=x.dtype, device="cpu")


def _broadcast(shapes: set[torch.Size]) -> list[int]:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return [max(sizes) if min(sizes) else 0 for sizes in zip(*padded)]
