"""The dispatcher hooks and fast checks on which the tuned path's tracer is built."""

import ctypes
import functools
import itertools
import operator
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch
from torch.utils import _python_dispatch

# A context in which no Python code answers an operation. It is quicker than `alone`.
undispatched: Any = torch._C._DisableTorchDispatch


class FakeTensor(Tensor):
    """A tensor with a shape, strides, a dtype and a device, but no elements.

    Its attributes say what value it stands for, but for these, which are for functionalization.

    Attributes:
        born: What `now()` gave when it was made.
        storage_: What it shares with its views, if it has any.
        seen: The content of that storage, when its value was last right.
    """

    now = itertools.count().__next__
    born: int
    storage_: Any = None
    seen: Any = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def make(cls, shape: Any, dtype: torch.dtype, device: torch.device, strides: Any = None) -> Any:
        x: Any = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        x.born = cls.now()
        return x

    def become(self, other: Any) -> None:
        """Stand for the value that `other` stands for."""
        own = {name: vars(self).get(name) for name in ("born", "storage_", "seen")}
        self.__class__, self.__dict__ = type(other), vars(other) | own

    def copy(self) -> Any:
        """The same value with the same strides, in a storage of its own."""
        x = self.make(self.shape, self.dtype, self.device, self.stride())
        x.become(self)
        return x

    def lay_out(self, shape: Any, strides: Any, offset: int = 0, *rest: Any) -> None:
        """`rest` is a dtype, and whether it is read conjugated and negated."""
        dtype, is_conj, is_neg = rest or (self.dtype, False, False)
        if (shape, strides, offset) != (self.shape, self.stride(), self.storage_offset()):
            like = Tensor._make_wrapper_subclass(
                FakeTensor, shape, strides, offset, dtype=dtype, device=self.device
            )
            with undispatched():
                Tensor.data.__set__(self, like)  # type: ignore[attr-defined]
        torch._C._set_conj(self, is_conj)
        torch._C._set_neg(self, is_neg)

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(
            "A fake tensor was used outside the trace that `fuse` made it for. A rule, mask or "
            "schedule must not keep its arguments between calls, and one that runs as written must "
            "have an injected hyperparameter as a field, and not in a closure."
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<{self.dtype} tensor of shape {tuple(self.shape)}, traced by fuse>"


def alias(view: FakeTensor, base: Tensor) -> None:
    """Have torch's composite operations see that the two share memory."""
    if isinstance(base, FakeTensor):
        torch._functionalize_unsafe_set(view, base)  # type: ignore[attr-defined]


def disguise(fake: FakeTensor, real: Tensor) -> None:
    """Make `fake` answer as `real` does when asked for its class, strides or attributes."""
    if fake.stride() != real.stride() and not hasattr(real, "placements"):
        fake.lay_out(real.shape, real.stride())
    fake.requires_grad_(real.requires_grad)
    attributes = {**vars(real), "_is_param": isinstance(real, torch.nn.Parameter)}
    vars(fake).update(attributes | vars(fake))


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports Dynamo, which takes seconds


class Interceptor(DispatchMode):
    """Hands every ATen operation to `handle(op, args, kwargs)`, while it is turned on."""

    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(op, args, kwargs or {})

    def is_on(self) -> bool:
        return _python_dispatch._get_current_dispatch_mode() is self

    def turn(self, on: bool) -> None:
        """On or off for this thread alone. A mode's own `with` sets flags that all threads read."""
        if self.is_on() != on:
            _python_dispatch._push_mode(self) if on else _python_dispatch._pop_mode()


def is_intercepted() -> bool:
    return isinstance(_python_dispatch._get_current_dispatch_mode(), Interceptor)


# `torch.inference_mode` in C++, so that no interrupt can skip its exit. It restores grad mode too.
inference_mode: Any = torch._C._InferenceMode
is_any_autocast_on = torch._C._is_any_autocast_enabled


def fast_call(op: Any) -> Callable[..., Any]:
    return getattr(op, "_op", op)


def mutates(op: Any) -> bool:
    return bool(op._schema.is_mutable)


@functools.cache
def _written(op: Any) -> list[str]:
    return [x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]


def written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that an operation changes. A batch norm's schema leaves out its statistics."""
    names = _written(op)
    name = op.__name__
    if "batch_norm" in name and not any(x in name for x in ("backward", "functional", "no_update")):
        trains = arguments_of(op, args, kwargs).get("training", "update" in name)
        names = ["running_mean", "running_var"] * trains + outs(op)
    given = [arguments_of(op, args, kwargs).get(name) for name in names]
    return [y for x in given for y in (x if isinstance(x, list) else [x]) if y is not None]


@functools.cache
def outs(op: Any) -> list[str]:
    return [x.name for x in op._schema.arguments if x.is_out]


def returned(op: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Any) -> Any:
    """An operation's results, with the very arguments that it wrote in place of their copies."""
    schema, given = op._schema, arguments_of(op, args, kwargs)
    found = list(results) if len(schema.returns) > 1 else [results] * len(schema.returns)
    for k, alias in [(k, x.alias_info) for k, x in enumerate(schema.returns) if x.alias_info]:
        for x in schema.arguments:
            if x.alias_info and x.alias_info.before_set == alias.before_set:
                found[k] = given[x.name]
    return tuple(found) if len(found) > 1 else found[0] if found else None


@functools.cache
def out_of_place(op: Any) -> Any:
    """The operation that returns what this one writes, from the same arguments; or None."""

    def signature(op: Any) -> list[Any]:
        given = [x for x in op._schema.arguments if not x.is_out]
        return [(str(x.type), x.kwarg_only and x.name, repr(x.default_value)) for x in given]

    name = op.overloadpacket.__name__
    name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None) if op.namespace == "aten" else None
    for other in [getattr(packet, overload) for overload in packet.overloads()] if packet else ():
        if not mutates(other) and signature(other) == signature(op):
            return other if len(other._schema.returns) == len(op._schema.returns) == 1 else None
    return None


def tensor_by_tensor(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A `_foreach_` operation, as one ordinary operation for each tensor."""
    with enable_reentrant_dispatch():
        return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


identity_of = operator.attrgetter("_cdata")  # of a generator, which may get a new Python object


def is_operator_or_placement(x: Any) -> bool:
    """Whether it is one of torch's operators, placements or settings of a collective."""
    homes = "torch._ops", "torch.distributed.tensor.placement_types", "torch._C._distributed"
    return type(x).__module__.startswith(homes)


def compiled_calls() -> list[str]:
    """The names of what the graph that Dynamo is building calls so far, in its branches too."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    modules = [x for x in output.nn_modules.values() if isinstance(x, torch.fx.GraphModule)]
    graphs = [output.current_tracer.graph, *[x.graph for x in modules]]
    calls = [x.target for graph in graphs for x in graph.nodes if x.op.startswith("call_")]
    return [getattr(x, "__name__", str(x)).partition(".")[0] for x in calls]


def under_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


has_hooks = operator.attrgetter("_backward_hooks")
sharding_spec = operator.attrgetter("_spec")
shard_as_stored = operator.attrgetter("_local_tensor")
# Equal for two tensors if one is a view of the other.
storage_of = torch._C._storage_address  # type: ignore[attr-defined]
is_lazy_zero = Tensor._is_zerotensor  # what autograd gives for a flat function; it has no memory


def settled_shard(x: Any) -> Tensor:
    """A DTensor's stored shard, once any collective that fills it has finished."""
    shard = x._local_tensor
    return shard.wait() if type(shard).__name__ == "AsyncCollectiveTensor" else shard


def wrapped(x: Any) -> tuple[list[Tensor], Any]:
    """The tensors inside a subclass, and all else that makes it up, if it tells."""
    names, rest = x.__tensor_flatten__() if hasattr(x, "__tensor_flatten__") else ([], None)
    return [getattr(x, name) for name in names], (names, rest)


def quick_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test in C++ that tensors have these types, shapes, strides, dtypes and devices.

    It may say no to tensors that do, for instance when one is listed twice.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(
        *tensors,
        dynamic_dims_sizes=[list(x.shape) for x in tensors],
        dynamic_dims_strides=[list(x.stride()) for x in tensors],
    ).check


def point_at(target: Tensor, source: Tensor) -> None:
    """`target.data = source`, as Dynamo takes it for both inputs and tensors made in the graph."""
    torch.ops.aten.set_.source_Tensor(target, source)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


@functools.cache
def parallel_for() -> int | None:
    """The address of `torch_parallel_for`, from torch's stable C interface."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform)
    bundled = Path(torch.__file__).with_name("lib") / (name or "libtorch_cpu.so")
    library = ctypes.CDLL(str(bundled) if bundled.exists() else bundled.name)
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value


_forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _forks.append(None))


def usable_threads() -> int:
    """torch's threads, but one in a forked process, where OpenMP would hang waiting for its own."""
    return 1 if _forks else torch.get_num_threads()


def arguments_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An ATen operation's arguments by name."""
    return {x.name: value for x, value in zip(op._schema.arguments, args)} | kwargs


def alone() -> Any:
    """A context in which whatever watches this thread's operations sees none."""
    return _python_dispatch._disable_current_modes()
