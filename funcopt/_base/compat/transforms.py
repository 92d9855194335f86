"""The levels of torch.func and of autograd, for an operator that has a rule for each."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch as _theirs  # type: ignore[attr-defined]
from torch.autograd.function import _SingleLevelFunction

from funcopt._base.compat.engine import under_forward_ad

_KNOWN = VMAP, GRAD = _theirs.TransformType.Vmap, _theirs.TransformType.Grad

# A level has a `key()`, which is one of those two or another, and its number is `level()`.
innermost: Callable[[], Any] = _theirs.peek_interpreter_stack
unbatched, batched = _theirs._unwrap_batched, _theirs._add_batch_dim
untracked, tracked = _theirs._unwrap_for_grad, _theirs._wrap_for_grad
level_of, alive = _theirs.maybe_get_level, _theirs.unwrap_if_dead
is_old_batch = _theirs.is_legacy_batchedtensor  # a cotangent of `is_grads_batched`
no_function_modes: Any = torch._C.DisableTorchFunction
no_levels: Any = torch._C._DisableFuncTorch

_TRACING = [getattr(torch._C._TorchDispatchModeKey, x) for x in ("PROXY", "FAKE", "FUNCTIONAL")]
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_OLD_VMAP = torch._C._dispatch_key_parse("VmapMode")  # which `is_grads_batched` uses


def is_recorded() -> bool:
    """Whether torch's own operations are being recorded, as by `make_fx` or `jit.trace`.

    A function mode that must see every operation says so with `is_recording`.
    """
    for index in range(torch._C._len_torch_function_stack()):
        if hasattr(torch._C._get_function_stack_at(index), "is_recording"):
            return True
    if torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACING)):
        return True
    is_early = torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    return is_early or torch._C._is_tracing()


def may_bypass() -> bool:
    """Whether nothing but `vmap` and reverse mode needs to see each operation."""
    is_known = all([level.key() in _KNOWN for level in _theirs.get_interpreter_stack() or ()])
    is_known &= not torch._C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP)
    return is_known and not (under_forward_ad() or is_recorded() or torch.is_anomaly_enabled())


def members() -> int:
    """Those of all the running vmaps together."""
    count = 1
    for level in _theirs.get_interpreter_stack() or ():
        count *= batch_size(level) if level.key() == VMAP else 1
    return count


def are_all(kind: Any) -> bool:
    return all(level.key() == kind for level in _theirs.get_interpreter_stack() or ())


def batch_levels(x: Tensor) -> set[int]:
    """The vmaps whose members each have their own."""
    return {level_of(x), *batch_levels(_theirs.get_unwrapped(x))} if level_of(x) > 0 else set()


def batch_size(level: Any) -> int:
    return _theirs.CVmapInterpreterPtr(level).batchSize()  # type: ignore[no-any-return]


def below(level: Any, fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)` with the innermost level set aside, in the grad mode from before that began."""
    was_on = torch.is_grad_enabled()
    is_on = was_on and (level.key() != GRAD or _theirs.CGradInterpreterPtr(level).prevGradMode())
    saved = _theirs.pop_dynamic_layer_stack()
    try:
        torch._C._set_grad_enabled(is_on)
        return fn(*args)
    finally:
        _theirs.push_dynamic_layer_stack(saved)
        torch._C._set_grad_enabled(was_on)


def bare(x: Tensor, batches_too: bool = True) -> Tensor:
    """The tensor within all of torch.func's wrappers."""
    while _theirs.is_gradtrackingtensor(x) or (batches_too and _theirs.is_batchedtensor(x)):
        x = _theirs.get_unwrapped(x)
    return x


def writes(x: Tensor) -> object:
    """How many writes to it autograd has seen; if it counts none, a value that equals no other."""
    return object() if bare(x).is_inference() else bare(x)._version


def has_history(x: Tensor) -> bool:
    """Whether any level of reverse mode, autograd's own included, follows this tensor."""
    x = alive(x)
    return x.requires_grad or (level_of(x) > 0 and has_history(_theirs.get_unwrapped(x)))


def is_differentiated(x: Tensor) -> bool:
    """Whether a derivative may be taken through this tensor, in either mode."""
    if torch.compiler.is_dynamo_compiling():
        return x.requires_grad
    return has_history(x) or is_forward_mode()


def is_forward_mode() -> bool:
    levels = _theirs.get_interpreter_stack() or ()
    return under_forward_ad() or any([x.key() == _theirs.TransformType.Jvp for x in levels])


@contextlib.contextmanager
def vmap_level(size: int, randomness: str = "error") -> Iterator[int]:
    level = _theirs._vmap_increment_nesting(size, randomness)
    try:
        yield level
    finally:
        _theirs._vmap_decrement_nesting()


@contextlib.contextmanager
def draws_allowed() -> Iterator[None]:
    """Each running `vmap` that refuses random draws, as `jacrev`'s does, shares them instead."""
    levels = _theirs.get_interpreter_stack() or ()
    vmaps = [_theirs.CVmapInterpreterPtr(x) if x.key() == VMAP else None for x in levels]
    refuses = [x is not None and x.randomness() == _theirs.RandomnessType.Error for x in vmaps]
    with contextlib.ExitStack() as stack:
        layers = [_theirs.pop_dynamic_layer_stack() for _ in levels if any(refuses)]
        for layer in layers:
            stack.callback(_theirs.push_dynamic_layer_stack, layer)
        for layer, level, is_swapped in zip(reversed(layers), levels, refuses):
            if is_swapped:
                stack.enter_context(vmap_level(batch_size(level), "same"))
            else:
                _theirs.push_dynamic_layer_stack(layer)
                stack.callback(_theirs.pop_dynamic_layer_stack)
        yield


@contextlib.contextmanager
def grad_level(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> Iterator[tuple[int, Any]]:
    """A new level, and the tensors as its leaves. All stays on this thread, and calls no hook."""
    level, allowed = _theirs._grad_increment_nesting(), _theirs.get_inplace_requires_grad_allowed()
    hooks = []
    try:
        while own := torch._C._autograd._top_saved_tensors_default_hooks(True):
            hooks.append(own)
            torch._C._autograd._pop_saved_tensors_default_hooks()
        _theirs.set_inplace_requires_grad_allowed(True)
        leaves = [tracked(x, level).requires_grad_(own) for x, own in zip(tensors, wanted)]
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            yield level, leaves
    finally:
        _theirs.set_inplace_requires_grad_allowed(allowed)
        _theirs._grad_decrement_nesting()
        for own in reversed(hooks):
            torch._C._autograd._push_saved_tensors_default_hooks(*own)


def gradients(
    outputs: Any, cotangents: Any, inputs: Any, records: bool, keeps: bool = False
) -> Any:
    """`torch.autograd.grad`, without the second that its checks take to import sympy."""
    trees = tuple(outputs), tuple(cotangents), records or keeps, records, tuple(inputs)
    return torch.autograd.graph._engine_run_backward(*trees, True, accumulate_grad=False)


def saved_for(outputs: Sequence[Tensor]) -> list[Tensor] | None:
    """What their backward pass will read; None if it runs Python, which may read anything."""
    found: list[Any] = []
    pending, seen = [x.grad_fn for x in outputs], set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction) or "Slices" in node.name():
            return None
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]
        for name in [name for name in vars(type(node)) if name.startswith("_raw_saved_")]:
            saved = getattr(node, name.removeprefix("_raw"))
            found += saved if isinstance(saved, tuple | list) else [saved]
    return [x for x in found if x is not None]


class OneLevel(_SingleLevelFunction):
    """An `autograd.Function` that only the innermost level sees."""

    @classmethod
    def record(cls, *args: Any) -> Any:
        before = _theirs.get_single_level_autograd_function_allowed()
        try:
            _theirs.set_single_level_autograd_function_allowed(True)
            return cls.apply(*args)  # type: ignore[attr-defined]
        finally:
            _theirs.set_single_level_autograd_function_allowed(before)
