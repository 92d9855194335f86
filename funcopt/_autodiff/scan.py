"""A loop whose reverse derivative keeps the square root of its length in carries."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._autodiff import replay, reverse
from funcopt._autodiff.reverse import Tensors
from funcopt._base import checks, nodes, pytrees
from funcopt._base.compat import transforms
from funcopt._base.compat.optim import never_compiled
from funcopt._base.pytrees import Tree


def scan(
    f: Callable[..., tuple[Tree, Tree]],
    init: Tree,
    xs: Tree = None,
    length: int | None = None,
    *,
    args: Sequence[Any] = (),
) -> tuple[Tree, Tree]:
    """Run `carry, y = f(carry, x, *args)` for each `x` along the first axis of `xs`.

    It returns the last carry and the stacked `y`, as `jax.lax.scan` does. A reverse derivative of T
    steps keeps a carry for each √T of them, and runs those again when it reaches them, with the
    same draws and the same autocast. So `f` must use nothing that changes, and change nothing
    but its carry, which is a copy of `init`.

    Args:
        f: It must keep the carry's structure, shapes and dtypes. It may call `torch.func.grad`.
        init: The first carry, any tree. A Python number in it may become a 0-d tensor.
        xs: A tree of tensors with the same first axis, or None. A `TensorDict` loses the first axis
            of its batch size, and one in `y` gains one.
        length: The number of steps, if there is no `xs`.
        args: What `f` gets at every step. Any other tensor that it uses, and that needs a
            derivative, is refused.

    >>> def grow(total, x, gain):
    ...     return gain * total + x, total
    >>> fo.scan(grow, torch.tensor(0.0), torch.ones(3), args=[torch.tensor(2.0)])
    (tensor(7.), tensor([0., 1., 3.]))
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"`args` is a {type(args).__name__}. Pass a tuple, as in args=(rate,).")
    return _scan(checks.function("f", f), init, xs, _length(xs, length), args)


def _has_steps(x: Any) -> bool:
    return bool(nodes.batch_axes(x))


def _stacks_itself(x: Any) -> bool:
    return nodes.batch_axes(x) is not None


def _length(xs: Tree, length: Any) -> int:
    leaves, spec = pytrees.flatten(xs, "xs", _has_steps)
    name = functools.partial(pytrees.leaf_name, "xs", spec)
    found = None if length is None else checks.integer("length", length, at_least=0)
    given = [(index, x) for index, x in enumerate(leaves) if x is not None]
    for index, x in given:
        if not (_has_steps(x) or (isinstance(x, Tensor) and x.ndim)):
            raise TypeError(
                f"{name(index)} is no tensor with an axis. Stack its steps, or put it in `args`."
            )
        found = len(x) if found is None else found
        if len(x) != found:
            source = name(given[0][0]) if length is None else "`length`"
            raise ValueError(
                f"{name(index)} has {len(x)} steps, and {source} {found}. Make them equal."
            )
    if found is None:
        raise ValueError("There is no tensor in `xs`. Pass the number of steps as `length`.")
    return found


@never_compiled
def _scan(f: Any, carry: Tree, xs: Tree, length: int, args: Any) -> tuple[Tree, Tree]:
    if not length:
        return carry, None
    if not torch.is_grad_enabled() or transforms.is_forward_mode():
        return _loop(f, reverse.copied(carry), xs, args, range(length))
    size, (tensors, joined) = math.isqrt(length - 1) + 1, reverse.split(xs, _has_steps)
    parts, ys, generators = [x.split(size) for x in tensors], [], replay.Generators()
    for number, start in enumerate(range(0, length, size)):
        inputs, inputs_tree = reverse.split((carry, joined([x[number] for x in parts]), args))
        segment = _Segment(f, inputs_tree, range(start, min(start + size, length)), generators)
        results = reverse.rematerialized(segment, inputs)
        for new, old in segment.passed_on:  # batch norm refuses buffers that have a history
            if not transforms.has_history(inputs[old]):
                results[new] = results[new].detach()
        carry, y = segment.results_tree(results)
        ys.append(y)
    return carry, _joined(torch.cat, ys, range(0, length, size))


class _Segment:
    """Some steps, from the tensors of `(carry, xs, args)` to those of `(carry, ys)`."""

    def __init__(self, f: Any, inputs_tree: Any, steps: range, generators: Any) -> None:
        self.f, self.inputs_tree, self.steps, self.generators = f, inputs_tree, steps, generators
        self.moment: replay.Moment | None = None

    def __call__(self, inputs: Tensors) -> Tensors:
        (first, xs, args), is_first = self.inputs_tree(inputs), self.moment is None
        if self.moment is None:
            self.moment = replay.Moment({x.device for x in inputs}, self.generators.states)
        own = reverse.split(carry := reverse.copied(first))[0]
        places = {(id(x), transforms.writes(x)): i for i, x in enumerate(own)}
        with contextlib.nullcontext() if is_first else self.moment.again():
            carry, ys = _loop(
                self.f, carry, xs, args, self.steps, self.generators if is_first else None
            )
        results, tree = reverse.split((carry, ys))
        olds = pytrees.leaves(first) + [0] * len(pytrees.leaves(ys))
        moved = replay.fingerprint(olds, pytrees.leaves((carry, ys)))
        if is_first:
            reverse.check_closed_over(results, "f", "Pass it in `args`")
            self.results_tree, self.moved = tree, moved
            marks = [(id(x), transforms.writes(x)) for x in results]
            self.passed_on = [(i, places[x]) for i, x in enumerate(marks) if x in places]
            self.moment.states = self.generators.states | self.moment.states
        elif replay.differ(self.moved, moved):
            raise RuntimeError(
                f"Run again for the derivative, steps {self.steps[0]} to {self.steps[-1]} of `f` "
                "gave other results. Pass whatever changes, such as a batch, in `xs` or the carry, "
                "and change only the carry in place."
            )
        return results


def _loop(
    f: Any, carry: Tree, xs: Tree, args: Any, steps: range, first: Any = None
) -> tuple[Tree, Tree]:
    """`f` runs within the context `first`."""
    tensors, joined = reverse.split(xs, _has_steps)
    (olds, spec), ys = pytrees.flatten(carry, "init"), []
    for step, *row in zip(steps, *[x.unbind(0) for x in tensors]):
        with first or contextlib.nullcontext():
            result = f(carry, joined(row), *args)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError("`f` must return the pair (carry, y). With no y, return (carry, None).")
        news = pytrees.line_up(spec, result[0], "the new carry", "init")
        for index, (old, new) in enumerate(zip(olds, news)):
            if _kind(old) != _kind(new) and not (isinstance(old, int | float) and _is_scalar(new)):
                raise ValueError(
                    f"In step {step}, `f` changed {pytrees.leaf_name('carry', spec, index)} from "
                    f"{_shown(old)} to {_shown(new)}. Give it in `init` as `f` returns it."
                )
        carry, olds = pytrees.unflatten(spec, news), news
        ys.append(reverse.copied(result[1]))
    return carry, _joined(_stack, ys, steps)


def _kind(x: Any) -> Any:
    return (x.shape, x.dtype) if isinstance(x, Tensor) else type(x)


def _is_scalar(x: Any) -> bool:
    return isinstance(x, int | float) or (isinstance(x, Tensor) and not x.ndim)


def _shown(x: Any) -> str:
    return f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__


def _stack(column: Sequence[Any]) -> Tensor:
    return torch.stack(
        [x if isinstance(x, Tensor) or _stacks_itself(x) else torch.tensor(x) for x in column]
    )


def _joined(join: Callable[[Any], Tensor], ys: list[Tree], steps: range) -> Tree:
    spec = pytrees.flatten(ys[0], "y", _stacks_itself)[1]
    rows = [pytrees.line_up(spec, y, f"y of step {k}", "the first y") for k, y in zip(steps, ys)]
    found = []
    for index, column in enumerate(zip(*rows)):
        try:
            found.append(None if all([x is None for x in column]) else join(column))
        except (RuntimeError, TypeError, KeyError) as error:
            raise ValueError(
                f"The steps' {pytrees.leaf_name('y', spec, index)} cannot be stacked: {error}. "
                "Return a tensor of one shape at every step."
            ) from None
    return pytrees.unflatten(spec, found)
