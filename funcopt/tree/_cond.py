"""Branching on a tensor, in a way that can be traced."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from funcopt._base import checks, compat, numerics, pytrees
from funcopt._distributed import layout as _layout
from funcopt.tree import _leafwise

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
        if_false: Another, whose result has the same structure, shapes and dtypes. Where both run,
            a None in just one of them counts as an update of zero.
        operands: What the branch is called with. It may use its closure as well.

    >>> fo.cond(torch.tensor(3) % 2 == 0, torch.neg, torch.sqrt, torch.tensor(4.0))
    tensor(2.)
    """
    branches = checks.function("if_true", if_true), checks.function("if_false", if_false)
    if not isinstance(predicate, Tensor):
        return branches[not checks.flag("predicate", predicate)](*operands)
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
    firsts, spec = pytrees.flatten(if_true(*operands))

    def lined_up(branch: Callable[..., Any], other: list[Any]) -> list[Any]:
        return _filled(
            pytrees.line_up(spec, branch(*operands), "if_false's result", "if_true's"), other
        )

    seconds = lined_up(if_false, firsts)
    firsts = _filled(firsts, seconds)
    differing = [index for index, (a, b) in enumerate(zip(firsts, seconds)) if a is not b]
    for index in differing:
        a, b = firsts[index], seconds[index]
        if not (isinstance(a, Tensor) and isinstance(b, Tensor) and _agree(a, b)):
            raise TypeError(
                f"At {pytrees.leaf_name('the result', spec, index)}, one branch gives {_form(a)} "
                f"and the other {_form(b)}. Return tensors of one shape and dtype from both, and "
                "keep only tensors in a state."
            )
    if not (compat.is_compiling() and flag.is_cpu and _can_branch([firsts[i] for i in differing])):
        return pytrees.unflatten(spec, select_leaves([flag] * len(firsts), firsts, seconds))

    # The results above only gave the structure, so the compiler drops them.
    def side(branch: Callable[..., Any]) -> tuple[Tensor, ...]:
        found = lined_up(branch, firsts)
        return tuple([found[i].to(firsts[i].dtype, copy=True).reshape(-1) for i in differing])

    chosen = list(firsts)
    for i, x in zip(differing, torch.cond(flag, lambda: side(if_true), lambda: side(if_false))):
        chosen[i] = x.view(firsts[i].shape)
    return pytrees.unflatten(spec, chosen)


def _filled(column: list[Any], other: list[Any]) -> list[Any]:
    """The column, with an update that changes nothing wherever only it has None."""
    lacking = [y if x is None and numerics.is_inexact(y) else None for x, y in zip(column, other)]
    return pytrees.overlay(column, _leafwise.no_updates(lacking))


def _agree(a: Tensor, b: Tensor) -> bool:
    both_floating = a.dtype.is_floating_point and b.dtype.is_floating_point
    return a.shape == b.shape and (a.dtype == b.dtype or both_floating)


def _can_branch(results: list[Tensor]) -> bool:
    """`torch.cond` takes no DTensors, and has no derivative in every release."""
    plain = not any([_layout.is_sharded(x) or x.requires_grad for x in results])
    return len(results) > 0 and plain and not compat.under_torch_func()


def _form(x: Any) -> str:
    return f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else repr(x)


def _chosen(new: Tensor, old: Tensor, flag: Tensor) -> Tensor:
    return torch.where(flag, new, old)


def with_leaves(flags: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
    """Each flag on its leaf's device. One that neighbours share is moved once."""
    found: list[Any] = []
    source: Any = None
    copy: Any = None
    for flag, x in zip(flags, leaves):
        if x is not None and flag.device != x.device:
            if flag is not source or copy.device != x.device:
                source, copy = flag, numerics.moved(flag, x.device)
            flag = copy
        found.append(flag)
    return found


def select_leaves(flags: Sequence[Any], new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """Each leaf of `new` where its flag holds or is None, and of `old` where it does not."""
    differing = []
    for flag, n, o in zip(flags, new, old):
        choose = flag is not None and n is not o
        if choose and not (isinstance(n, Tensor) and isinstance(o, Tensor)):
            raise TypeError(
                f"A stage that may be skipped has a {type(o).__name__} in its state, which cannot "
                "be restored on the device. Keep only tensors in a state."
            )
        differing.append(n if choose else None)
    chosen = _leafwise.map_elements(_chosen, differing, old, with_leaves(flags, differing))
    return pytrees.overlay(chosen, new)
