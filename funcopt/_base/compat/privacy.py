"""The private torch APIs behind `funcopt.privacy`: looking underneath `vmap`, and at operators."""

import functools
import sys
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.utils._python_dispatch import TorchDispatchMode

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def transform_level() -> int | None:
    """How deep in `torch.func` transforms the caller is, or `None` outside them."""
    return _functorch.maybe_current_level()


def is_batched(value: object) -> bool:
    """Whether `value` is a tensor that has one value for each example of a `vmap`."""
    return isinstance(value, Tensor) and _functorch.is_batchedtensor(value)


def needs_gradient(tensor: Tensor) -> bool:
    """`requires_grad` of a batched tensor, which itself always says False."""
    while is_batched(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def stack_examples(tensor: Tensor, level: int, size: int) -> Tensor:
    """A view of every example's value of `tensor`, along a new first axis."""
    return _functorch._remove_batch_dim(tensor, level, size, 0)


def split_examples(tensor: Tensor, level: int) -> Tensor:
    """The inverse of `stack_examples`."""
    return _functorch._add_batch_dim(tensor, 0, level)


def outside_vmap() -> AbstractContextManager[None]:
    """Leave the innermost transform, to work on what `stack_examples` gave."""
    return temporarily_pop_interpreter_stack()


def without_override(function: Any) -> Callable[..., Any]:
    """A copy of a Python function of torch that does not hand itself to a mode.

    A `TorchFunctionMode` sees such a function as one call. Through the copy, it sees the calls
    that the body makes.
    """
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def backward(loss: Tensor, seed: Tensor, inputs: list[Tensor]) -> tuple[Any, ...]:
    """`torch.autograd.grad`, with None for an unused input. The modes that are on stay on."""
    run: Any = torch.autograd.graph._engine_run_backward
    return run((loss,), (seed,), False, False, tuple(inputs), True, accumulate_grad=False)


class OperatorMode(TorchDispatchMode):
    """Sees each operator that this thread runs, beneath `vmap` and autograd."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import Dynamo. Use `not_traced`.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Dynamo would otherwise give up, for good, on the functions that it meets.

    def unseen(self, func: Callable, *args: Any) -> Any:
        """Call `func` with this mode off, unless the caller has put another on top of it."""
        depth = torch._C._len_torch_dispatch_stack()
        if not depth or torch._C._get_dispatch_stack_at(depth - 1) is not self:
            return func(*args)
        torch._C._pop_torch_dispatch_stack(None)
        try:
            return func(*args)
        finally:
            torch._C._push_on_torch_dispatch_stack(self)


def not_traced(function: F) -> F:
    """Dynamo starts no graph in `function` or what it calls. This does not import Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def outside_dynamo(function: F) -> F:
    """`torch.compiler.disable`, without the second that importing Dynamo takes."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def is_compiled(node: Any) -> bool:
    """Whether a function or a module has been through `torch.compile`."""
    own = vars(node)
    return "_torchdynamo_orig_callable" in own or own.get("_compiled_call_impl") is not None


def needs_dynamo(func: Any, args: tuple) -> bool:
    """Whether this is `cond` or its like, on functions whose captures Dynamo has not found."""
    is_control = isinstance(func, torch._ops.HigherOrderOperator)
    return is_control and any(isinstance(x, types.FunctionType) for x in args)


def run_operator(operator: Any, args: tuple, kwargs: dict) -> Any:
    """A mode is given a traced graph's scalar tensors as numbers, which few operators take back."""
    try:
        return operator(*args, **kwargs)
    except RuntimeError as error:
        if "Expected a value of type 'Tensor'" not in str(error):
            raise
    wanted = [isinstance(x.type, torch.TensorType) for x in operator._schema.arguments]
    return operator(*(_as_tensor(x) if wants else x for x, wants in zip(args, wanted)), **kwargs)


def _as_tensor(value: Any) -> Any:
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def version(tensor: Tensor) -> int:
    """A count that most writes advance, whichever thread or kernel makes them."""
    return 0 if tensor.is_inference() else tensor._version


def no_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def dispatches_itself(kind: type) -> bool:
    """Whether a class of tensor turns each operator into others, on tensors that it holds."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def memory_id(tensor: Tensor) -> int:
    """One number for a tensor and all its views, in or out of `vmap`, while any of them lives."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if not torch._C._has_storage(tensor):
        return tensor._cdata
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined]


def memory_of(tensor: Tensor) -> Any:
    """An object that lives for as long as `memory_id(tensor)` stands for this memory."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else tensor


def is_wrapped(tensor: Tensor) -> bool:
    """Whether `tensor` belongs to a `torch.func` transform."""
    return _functorch.is_functorch_wrapped_tensor(tensor)


@functools.cache
def signature(operator: Any) -> tuple[tuple[str, bool], ...] | None:
    """Each argument's name and whether it is declared written, or None if not torch's own."""
    if getattr(operator, "namespace", None) not in ("aten", "prim", "prims", "profiler"):
        return None
    return tuple((x.name, x.is_write) for x in operator._schema.arguments)


def runs_python(node: Any) -> bool:
    """Whether a node of the backward graph is anything but one of torch's own formulas."""
    kind = type(node)
    return getattr(torch._C._functions, kind.__name__, None) is not kind


def module_tables(module: nn.Module) -> tuple[Any, Any, Any, Any]:
    """A module's own parameters, buffers and children, and the buffers that it does not save."""
    return module._parameters, module._buffers, module._modules, module._non_persistent_buffers_set


def module_hooks(module: nn.Module) -> list[Callable]:
    tables = module._forward_pre_hooks, module._forward_hooks
    tables += module._backward_pre_hooks, module._backward_hooks  # type: ignore[assignment]
    return [hook for table in tables for hook in table.values()]


SPECTRAL_VECTORS = ("_u", "weight_u")  # in the two forms of spectral_norm
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


def scripted_attributes(module: nn.Module) -> list[str]:
    """The names of a scripted module's parameters, buffers and other attributes."""
    if not isinstance(module, torch.jit.RecursiveScriptModule):
        return []
    kind: Any = torch._C.ConcreteModuleType.from_jit_type(module._c._type())
    return list(kind.get_attributes())
