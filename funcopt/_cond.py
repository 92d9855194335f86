"""Branching on a tensor, in a way that can be traced."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from funcopt import _checks, _compat, _leafwise, _numerics, _trees
from funcopt._sharding import layout as _layout

T = TypeVar("T")


def cond(
    predicate: Tensor | bool, if_true: Callable[..., T], if_false: Callable[..., T], *operands: Any
) -> T:
    """`if_true(*operands)` if the predicate holds, and else `if_false(*operands)`.

    A predicate on the CPU runs only its branch, so a stage that does costly work now and then keeps
    its counter there. With a predicate on an accelerator, or under `vmap`, both branches run and
    the device chooses, so nothing waits.

    Args:
        predicate: A bool, or a tensor of one element, which holds if it is not zero.
        if_true: A pure function that returns a tree of tensors.
        if_false: Another, whose result has the same structure, shapes and dtypes.
        operands: What the branch is called with. It may use its closure as well.

    >>> fo.cond(torch.tensor(3) % 2 == 0, torch.neg, torch.sqrt, torch.tensor(4.0))
    tensor(2.)
    """
    branches = _checks.function("if_true", if_true), _checks.function("if_false", if_false)
    if not isinstance(predicate, Tensor):
        return branches[not _checks.flag("predicate", predicate)](*operands)
    if predicate.numel() != 1:
        raise ValueError(
            f"`predicate` has shape {tuple(predicate.shape)}. Pass one flag, such as mask.any(), "
            "or choose each element with torch.where."
        )
    if _leafwise.tracer() is None:
        predicate = _layout.gather(predicate)
    flag = predicate if predicate.dtype == torch.bool else predicate != 0
    flag = flag.reshape(()) if flag.ndim else flag
    if (known := _leafwise.decide(flag)) is not None:
        return branches[not known](*operands)
    firsts, spec = _trees.flatten(if_true(*operands))

    def lined_up(branch: Callable[..., Any]) -> list[Any]:
        return _trees.line_up(spec, branch(*operands), "if_false's result", "if_true's")

    seconds = lined_up(if_false)
    differing = [index for index, (a, b) in enumerate(zip(firsts, seconds)) if a is not b]
    for index in differing:
        a, b = firsts[index], seconds[index]
        if not (isinstance(a, Tensor) and isinstance(b, Tensor) and _agree(a, b)):
            raise TypeError(
                f"At {_trees.leaf_name('the result', spec, index)}, `if_true` gives {_form(a)} and "
                f"`if_false` {_form(b)}. Return tensors of one shape and dtype from both."
            )
    if _compat.is_compiling() and flag.is_cpu and _can_branch([firsts[i] for i in differing]):
        # The results above only gave the structure, so the compiler drops them.
        def side(branch: Callable[..., Any]) -> tuple[Tensor, ...]:
            found = lined_up(branch)
            return tuple([found[i].reshape(-1).clone() for i in differing])

        flat = torch.cond(flag, lambda: side(if_true), lambda: side(if_false))
        chosen = [x.view(firsts[i].shape) for i, x in zip(differing, flat)]
    else:
        pairs = [(firsts[i], seconds[i]) for i in differing]
        chosen = [torch.where(_numerics.moved(flag, a.device), a, b) for a, b in pairs]
    for index, x in zip(differing, chosen):
        firsts[index] = x
    return _trees.unflatten(spec, firsts)


def _agree(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype


def _can_branch(results: list[Tensor]) -> bool:
    """`torch.cond` takes no DTensors, and has no derivative in every release."""
    return bool(results) and not any([_layout.is_sharded(x) or x.requires_grad for x in results])


def _form(x: Any) -> str:
    return f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else repr(x)
