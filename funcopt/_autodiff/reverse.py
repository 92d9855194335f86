"""Giving results that have no history a reverse derivative of our own.

A function is run on detached inputs, at whatever levels of `torch.func` its caller is in, and the
derivative is attached afterwards. So it may close over tensors of those levels, and a result that
has a history all the same shows that it closed over one which needs a derivative.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.compat import transforms
from funcopt._base.pytrees import Tree

Tensors = list[Any]  # with None for a derivative that is zero
Flat = Callable[[Tensors], Tensors]
Pull = Callable[[Tensors, Tensors, Sequence[bool]], Tensors]


def is_recording(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and any(map(transforms.has_history, _given(tensors)))


def detached(tensors: Tensors) -> Tensors:
    return [x if x is None or transforms.is_old_batch(x) else x.detach() for x in tensors]


def _given(tensors: Tensors) -> Tensors:
    return [x for x in tensors if x is not None]


def _spread(values: Any, flags: Sequence[Any]) -> Tensors:
    rest = iter(values)
    return [next(rest) if flag else None for flag in flags]


def split(
    tree: Tree, is_whole: Callable[[Any], Any] | None = None
) -> tuple[Tensors, Callable[[Tensors], Tree]]:
    """A tree's tensors, and a function that makes it from others and holds none of these.

    A container that `is_whole` picks counts as one tensor.
    """
    leaves, spec = pytrees.flatten(tree, is_leaf=is_whole)
    flags = [isinstance(x, Tensor) or bool(is_whole and is_whole(x)) for x in leaves]
    rest = [None if flag else x for flag, x in zip(flags, leaves)]

    def joined(tensors: Tensors) -> Tree:
        return pytrees.unflatten(spec, pytrees.overlay(_spread(tensors, flags), rest))

    return [x for x, flag in zip(leaves, flags) if flag], joined


def copied(tree: Tree) -> Tree:
    """For a user's function, which may work in place."""
    return pytrees.map_kind(Tensor.clone, Tensor, tree)


def linearized(
    fn: Flat, inputs: Tensors, wanted: Sequence[bool], reuses: bool = False, in_level: bool = False
) -> Flat:
    """The function from cotangents of `fn(inputs)` to those of the `wanted` inputs."""
    had_history = is_recording(inputs)
    with contextlib.ExitStack() as stack:
        if transforms.innermost() is None and not in_level:  # quicker, and it takes any code
            stack.enter_context(torch.enable_grad())
            leaves = [x.view_as(x).requires_grad_() if w else x for x, w in zip(inputs, wanted)]
        else:
            leaves = stack.enter_context(transforms.grad_level(inputs, wanted))[1]
        outputs = fn(leaves)
    leaves = [x for x, w in zip(leaves, wanted) if w]

    def pull(cotangents: Tensors) -> Tensors:
        rows = zip(outputs, cotangents)
        pairs = [(y, c) for y, c in rows if c is not None and y is not None and y.requires_grad]
        if not (pairs and leaves):
            return [None] * len(wanted)
        records = torch.is_grad_enabled() and (had_history or is_recording(cotangents))
        ys, given = zip(*pairs)
        return _spread(transforms.gradients(ys, given, leaves, records, reuses), wanted)

    return pull


class _Attach(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(pull: Pull, count: int, keeps: bool, *tensors: Tensor) -> Any:
        return tuple([x.clone() for x in tensors[:count]])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.pull, ctx.count, keeps, *tensors = inputs
        ctx.save_for_backward(*tensors[ctx.count :], *output * keeps)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        wanted = ctx.needs_input_grad[3 + ctx.count :]
        found = ctx.pull(list(ctx.saved_tensors), list(cotangents), wanted)
        return *[None] * (3 + ctx.count), *found


def attached(results: Tensors, inputs: Tensors, pull: Pull, keeps: bool = False) -> Tensors:
    """`results`, whose derivative is `pull(inputs, cotangents, wanted)`.

    With `keeps`, the results follow the inputs there.
    """
    flags = list(map(numerics.is_inexact, results))
    if not (any(flags) and is_recording(inputs)):
        return results

    def of_all(saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return pull(saved, _spread(cotangents, flags), wanted)

    own = [x for x, flag in zip(results, flags) if flag]
    made = _Attach.apply(of_all, len(own), keeps, *own, *inputs)
    return pytrees.overlay(_spread(made, flags), results)


def rematerialized(fn: Flat, inputs: Tensors) -> Tensors:
    """`fn(inputs)`, which keeps only its inputs, and is run again for a derivative of any order.

    `torch.func.grad` always records its backward pass, so that must keep no more either.
    """
    in_level = transforms.innermost() is not None  # where dropout draws in another order

    def pull(saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        flags, count = [x is not None for x in cotangents], len(saved)

        def backward(both: Tensors) -> Tensors:
            pulled = linearized(fn, both[:count], wanted, in_level=in_level)
            return pulled(_spread(both[count:], flags))

        return rematerialized(backward, saved + _given(cotangents))

    return attached(fn(detached(inputs)), inputs, pull)


def check_closed_over(results: Tensors, name: str, remedy: str) -> None:
    """`results` were made from detached inputs."""
    if is_recording(results):
        raise ValueError(
            f"`{name}` uses a tensor that needs a derivative, and is not among its arguments. "
            f"{remedy}, and a module's parameters by torch.func.functional_call. If it needs "
            "none, detach it."
        )
