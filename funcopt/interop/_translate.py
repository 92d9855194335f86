"""Running torch code on JAX arrays.

Each array, or tracer, is put inside a tensor that has no memory. Every ATen call on such tensors
is answered with JAX operations from `_ops`, so JAX sees an ordinary function of its own. Small
values that depend on no array are worked out by torch on the spot, and can be read.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch import Tensor

from funcopt._base.compat.jax_trace import Hollow, Intercept, not_intercepted, traits
from funcopt._core.dispatch import eager
from funcopt.interop import _ops
from funcopt.interop._arrays import jax_dtype, tensor_of, to_numpy, torch_dtype

_LARGEST_CONSTANT = 1024  # elements; larger ones are built by JAX, to keep the program small
# Of the primitives that decompositions may call, those that mean what `_ops` has by their name.
_PRIMS = {"broadcast_in_dim", "convert_element_type", *_ops.ARITHMETIC, *_ops.COMPARISONS} - {"div"}
_READS = "reads a value that JAX is tracing. Choose with torch.where, not with `if` or .item()"


class Untranslatable(NotImplementedError):
    """Its arguments are the operation, and what is wrong with the remedy."""


class Traced(Hollow):
    """A tensor whose value is a JAX array, or a real tensor if it is a constant.

    A view keeps its base and the way from it, so that each sees what is written to the other.
    """

    def __init__(self, like: Tensor, value: Any) -> None:
        self._value = value
        self._view: tuple[Traced, Callable[[Any], Any]] | None = None
        self._seen: Any = None

    @property
    def value(self) -> Any:
        if self._view is not None and (source := self._view[0].value) is not self._seen:
            self._value, self._seen = self._view[1](_array(source)), source
        return self._value

    def follow(self, base: "Traced", way: Callable[[Any], Any]) -> None:
        self._view, self._seen = (base, way), base.value

    def write(self, value: Any) -> None:
        if self._view is None:
            self._value = value
            return
        base, way = self._view
        if base.dtype != self.dtype or self.is_complex():
            raise Untranslatable("writing to a view", "cannot change its type. Use a pure form")
        spots = way(jnp.arange(base.numel()).reshape(base.shape))
        base.write(jnp.ravel(_array(base)).at[spots].set(_array(value)).reshape(base.shape))

    def concrete(self, operation: str) -> Tensor:
        if isinstance(self.value, jax.core.Tracer):
            raise Untranslatable(operation, _READS)
        return self.value if isinstance(self.value, Tensor) else tensor_of(jnp.asarray(self.value))

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with not_intercepted():
            return to_numpy(self.concrete("converting a tensor to Python or NumPy"))

    # `torch.tensor([x])` calls these with dispatch turned off.
    def __float__(self) -> float:
        return float(self.numpy().item())

    def __int__(self) -> int:
        return int(self.numpy().item())

    def __index__(self) -> int:
        return operator.index(self.numpy().item())

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Traced(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only by a tensor that outlived its translation, as in a stage's cache."""
        args, kwargs = _map(lambda x: _concrete(x, op), (args, kwargs or {}))
        return op(*args, **kwargs)


def wrap(array: Any) -> Traced:
    return Traced(torch.empty(array.shape, dtype=torch_dtype(array.dtype), device="meta"), array)


def value_of(x: Any) -> Any:
    """A JAX array or a real tensor."""
    return x.value if isinstance(x, Traced) else x


@contextmanager
def translating() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), eager(), Intercept(_dispatch):
        yield


def _array(x: Any) -> Any:
    x = value_of(x)
    return to_numpy(x) if isinstance(x, Tensor) else x


def _concrete(x: Tensor, op: Any) -> Tensor:
    return x.concrete(str(op)) if isinstance(x, Traced) else x


def _map(fn: Callable[[Tensor], Any], node: Any) -> Any:
    if isinstance(node, Tensor):
        return fn(node)
    if isinstance(node, dict):
        return {key: _map(fn, value) for key, value in node.items()}
    if isinstance(node, (list, tuple)):
        return (list if isinstance(node, list) else tuple)([_map(fn, x) for x in node])
    return node


def _tensors(node: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map(found.append, node)
    return found


class _Call:
    """A call on meta tensors, equal to any other that must give the same shapes and dtypes."""

    def __init__(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.op = op
        self.operands = _map(lambda x: _Form(tuple(x.shape), x.stride(), x.dtype), (args, kwargs))
        self.key = (op, repr(self.operands), torch.get_default_dtype())

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: Any) -> bool:
        return self.key == other.key


class _Form(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


def _on_meta(node: Any) -> Any:
    if isinstance(node, _Form):
        return torch.empty_strided(node.shape, node.stride, dtype=node.dtype, device="meta")
    return type(node)([_on_meta(x) for x in node]) if type(node) in (list, tuple) else node


@functools.lru_cache(maxsize=8192)
def _forms(call: _Call) -> Any:
    """The results as meta tensors. Leaves repeat their shapes, so few calls get this far."""
    args, kwargs = call.operands
    kwargs = {k: "meta" if k == "device" else _on_meta(v) for k, v in kwargs.items()}
    with torch.device("meta"):
        return call.op(*_on_meta(args), **kwargs)


def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    about = traits(op)
    if about.namespace not in ("aten", "prims", "funcopt"):
        raise Untranslatable(str(op), "is no ATen operation. Write it with plain torch functions")
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise Untranslatable(str(op), "draws from torch's generator. Use funcopt.tree.random_like")
    if about.composite:  # these arrive only from inside a decomposition
        return _decomposed(op, args, kwargs)
    if about.writes:
        return _in_place(op, args, kwargs)
    constant = all(isinstance(value_of(x), Tensor) for x in _tensors((args, kwargs)))
    if _reads_values(op, args):
        args, kwargs = _map(lambda x: _concrete(x, op), (args, kwargs))
        return _map(lambda x: Traced(x, x), op(*args, **kwargs))
    forms = _forms(_Call(op, args, kwargs))
    if constant and all(x.numel() <= _LARGEST_CONSTANT for x in _tensors(forms)):
        values = op(*_map(value_of, args), **_map(value_of, kwargs))
    elif (rule := _rule(op, forms, args, kwargs)) is not None:
        values = rule(*_map(_array, args))
    else:
        return _decomposed(op, args, kwargs)
    results: Any
    if isinstance(forms, Tensor):
        results = _result(forms, values)
    else:
        results = None if forms is None else type(forms)(list(map(_result, forms, values)))
    if about.is_view and isinstance(args[0], Traced) and about.name in _ops.PLAIN:
        for i, view in enumerate(_tensors(results)):
            view.follow(args[0], functools.partial(_redo_view, about.name, args[1:], kwargs, i))  # type: ignore[attr-defined]
    return results


def _reads_values(op: Any, args: Any) -> bool:
    if traits(op).name == "index":
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _redo_view(name: str, args: Any, kwargs: dict[str, Any], index: int, base: Any) -> Any:
    views = _ops.PLAIN[name](base, *args, **kwargs)
    return views[index] if isinstance(views, (list, tuple)) else views


def _result(form: Tensor, value: Any) -> Traced:
    if isinstance(value, Tensor):
        return Traced(form, value)
    assert value.shape == form.shape, f"JAX gave the shape {value.shape}, and torch {form.shape}"
    value = _ops.cast(value, jax_dtype(form.dtype))
    return Traced(form, value if torch.is_grad_enabled() else lax.stop_gradient(value))


def _rule(op: Any, forms: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """The operation as a function of its positional operands, if `_ops` has this overload."""
    namespace, name = traits(op)[:2]
    if namespace == "prims" and name not in _PRIMS:
        return None
    if name == "as_strided" and not args[0].is_contiguous():
        return None
    first, dtype = [], None
    if name in _ops.ARITHMETIC:
        fn, dtype = _ops.ARITHMETIC[name], _ops.arithmetic_dtype(jax_dtype(forms.dtype))
    elif name in _ops.COMPARISONS:
        common = _forms(_Call(torch.result_type, args, {}))
        fn, dtype = _ops.COMPARISONS[name], jax_dtype(common)
    elif name in _ops.SHAPED:
        fn, first = _ops.SHAPED[name], [jax.ShapeDtypeStruct(forms.shape, jax_dtype(forms.dtype))]
    elif name in _ops.PLAIN:
        fn = _ops.PLAIN[name]
    else:
        return None
    if not _accepts(fn, len(first) + len(args), tuple(kwargs)):
        return None
    return functools.partial(_apply, fn, first, dtype, _map(_array, kwargs))


def _apply(fn: Any, first: list[Any], dtype: Any, kwargs: dict[str, Any], *args: Any) -> Any:
    if dtype is not None:
        args = tuple([None if x is None else _ops.cast(x, dtype) for x in args])
    return fn(*first, *args, **kwargs)


@functools.cache
def _accepts(fn: Callable[..., Any], positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(fn).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _decomposed(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    missing = Untranslatable(str(op), "has no JAX translation. Write it with simpler operations")
    decomposition = traits(op).decomposition
    if decomposition is None:
        raise missing
    try:
        with Intercept(_dispatch):
            results = decomposition(*args, **kwargs)
    except Untranslatable as error:
        raise missing from error
    if results is NotImplemented:
        raise missing
    return results


def _in_place(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    target, twin = args[0], traits(op).pure_twin
    if twin is None or not isinstance(target, Traced):
        raise Untranslatable(str(op), "writes to memory that JAX cannot. Use its pure form")
    result = _dispatch(twin, args, kwargs)
    if torch.Tag.inplace_view in op.tags:
        value = result.value
        target.take_shape(result)
        target._view = None
    else:
        value = _dispatch(torch.ops.aten.copy.default, (target, result), {}).value
    target.write(value)
    return target
