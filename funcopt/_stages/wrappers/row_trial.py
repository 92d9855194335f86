"""Trying whether a stage gives some rows of a table what it would give them in the whole table."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.compat.engine import Interceptor
from funcopt._base.pytrees import Tree
from funcopt._core import MaskedNode
from funcopt._core.dispatch import eager
from funcopt._core.protocol import Context

_TRIED = [17, 64, 130]
_PRIMES = 131, 137, 139, 149  # numbers of rows; a rule may spare small matrices


@contextlib.contextmanager
def _operations() -> Iterator[list[tuple[Any, list[Any], list[Any]]]]:
    """Each ATen operation, with the leaves of its arguments and of its results."""
    log = []

    def handle(op: Any, args: Any, kwargs: Any) -> Any:
        results = op(*args, **kwargs)
        log.append((op, pytrees.leaves((args, dict(kwargs))), pytrees.leaves(results)))
        return results

    with Interceptor(handle):
        yield log


def _steps(stage: Any, params: Tree, index: int, values: Tensor, is_padded: bool = False) -> Tensor:
    """The updates for `values`, which are weights and then gradients. A last row may be padding."""
    spec, length = pytrees.flatten(params)[1], values.shape[1]
    weights, *grads = [
        pytrees.unflatten(spec, [x if i == index else MaskedNode() for i in range(spec.num_leaves)])
        for x in values
    ]
    state, found = stage._init(weights), []
    for x in pytrees.leaves(state) if is_padded else ():
        if isinstance(x, Tensor) and x.shape[:1] == (length,):
            x[-1] = 0
    extra = dict.fromkeys(stage._own_extras(), torch.ones((), device=values.device))
    for grad in grads:
        moves, state = stage._run(grad, state, weights, Context(extra))
        found += pytrees.leaves(moves)
    return torch.stack(found)


def _goes_by_length(stage: Any, params: Tree, index: int, like: Tensor, lengths: list[int]) -> bool:
    """Whether it takes other operations or constants. They are followed on the meta device."""
    found = []
    with contextlib.suppress(Exception):  # it needs values, and so cannot be followed
        for length in lengths:
            values = torch.empty(2, length, *like.shape[2:], dtype=like.dtype, device="meta")
            with _operations() as log:
                _steps(stage, params, index, values)
            found.append([(op, [x for x in args if type(x) is float]) for op, args, _ in log])
    return any(x != found[0] for x in found)


def _trial(stage: Any, params: Tree, index: int) -> str | None:
    table = pytrees.leaves(params)[index]
    count = next((n for n in _PRIMES if math.prod(table.shape[1:]) % n), _PRIMES[0])
    shape, dtype = (4, count, *table.shape[1:]), numerics.working_dtype(table.dtype)
    values = (
        torch.arange(math.prod(shape), device=table.device).square().cos().view(shape).to(dtype)
    )
    few = torch.cat([values[:, _TRIED], torch.zeros_like(values[:, :1])], 1)
    values = 100 * values
    values[:, _TRIED] = few[:, :-1]

    def have_rows(leaves: list[Any]) -> bool:
        return any(n and not n % count for x in leaves if isinstance(x, Tensor) for n in x.shape)

    with _operations() as log:
        among = _steps(stage, params, index, values)
    for op, args, results in log:
        if have_rows(args) and not have_rows(results) and not op.__name__.startswith("new_"):
            return "it reduces over them"
    alone = _steps(stage, params, index, few, is_padded=True)
    if not torch.allclose(alone[:, :-1], among[:, _TRIED], rtol=1e-4, atol=0):
        return "a row's update depends on its place or on other rows"
    if alone[:, -1].any():
        return "the rows of zeros that pad them must get zeros, for which a division needs an eps"
    if _goes_by_length(stage, params, index, values, [1, count, len(table)][len(table) > 1 :]):
        return "it goes by their number"
    return None


@torch.no_grad()
def why_not_by_rows(stage: Any, params: Tree, index: int) -> str | None:
    """None if nothing shows that the stage needs all the rows of that leaf."""
    stated = stage._known
    if stage._children() or stated.tracks_params or stated.fills_none or stated.accumulates:
        return "it needs them all"
    try:
        with torch.random.fork_rng(devices=[]), eager():
            return _trial(stage, params, index)
    except Exception as error:
        return f"a trial on a few raised {type(error).__name__}"
