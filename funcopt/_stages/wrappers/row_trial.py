"""Trying whether a stage gives some rows of a table what it would give them in the whole table."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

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
_COUNTING = "arange", "linspace", "logspace", "eye"


class _Operation(NamedTuple):
    """An ATen operation, the numbers that it was given, and the sizes that it read and made."""

    op: Any
    numbers: list[Any]
    read: set[int]
    made: set[int]


@contextlib.contextmanager
def _operations() -> Iterator[list[_Operation]]:
    log = []

    def sizes(leaves: list[Any]) -> set[int]:
        return {n for x in leaves if isinstance(x, Tensor) for n in x.shape if n}

    def handle(op: Any, args: Any, kwargs: Any) -> Any:
        results, given = op(*args, **kwargs), pytrees.leaves((args, dict(kwargs)))
        values = [
            x.item() if isinstance(x, Tensor) and x.is_cpu and not x.ndim else x for x in given
        ]
        numbers = [x for x in values if type(x) in (bool, int, float) and not math.isnan(x)]
        log.append(_Operation(op, numbers, sizes(given), sizes(pytrees.leaves(results))))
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


def _goes_by_length(stage: Any, params: Tree, index: int, like: Tensor, length: int) -> bool:
    """Whether it takes other operations or constants on `length` rows, on the meta device."""
    logs, count = [], like.shape[1]
    try:
        for n in (count, length):
            values = torch.empty(2, n, *like.shape[2:], dtype=like.dtype, device="meta")
            with _operations() as log:
                _steps(stage, params, index, values)
            logs.append(log)
    except Exception:  # It needs values, and so cannot be followed.
        return False
    if [(x.op, len(x.numbers)) for x in logs[0]] != [(x.op, len(x.numbers)) for x in logs[1]]:
        return True
    pairs = [pair for few, many in zip(*logs) for pair in zip(few.numbers, many.numbers)]
    return any(a != b and a * length != b * count for a, b in pairs)  # a size may grow with them


def _trial(stage: Any, params: Tree, index: int) -> str | None:
    """A stage that promises to be `elementwise` is tried on narrow rows, and is not watched."""
    table, is_promised = pytrees.leaves(params)[index], getattr(stage, "elementwise", None)
    tail = [min(n, 3) if is_promised else n for n in table.shape[1:]]
    count = next((n for n in _PRIMES if math.prod(tail) % n), _PRIMES[0])
    values = torch.arange(4 * count * math.prod(tail), dtype=torch.float32, device="cpu")
    values = values.square_().cos_().view(4, count, *tail)
    values[0].abs_().add_(0.1)  # a rule may need positive weights
    values = values.to(table.device, numerics.working_dtype(table.dtype))
    few = torch.cat([values[:, _TRIED], torch.zeros_like(values[:, :1])], 1)
    values.mul_(100)[:, _TRIED] = few[:, :-1]
    with contextlib.ExitStack() as stack:
        log = [] if is_promised else stack.enter_context(_operations())
        among = _steps(stage, params, index, values)
    for op, _, read, made in log:
        reads, makes = (any(not n % count for n in x) for x in (read, made))
        if reads and not (makes or op.is_view or op.__name__.startswith("new_")):
            return "it reduces over them"
        if makes and op.__name__.startswith(_COUNTING):
            return "a row's update depends on its place"
    alone = _steps(stage, params, index, few, is_padded=True)
    if not torch.allclose(alone[:, :-1], among[:, _TRIED], rtol=1e-4, atol=0, equal_nan=True):
        return "a row's update depends on its place or on other rows"
    if alone[:, -1].any():
        return "the rows of zeros that pad them must get zeros, for which a division needs an eps"
    if (
        not is_promised
        and len(table) > 1
        and _goes_by_length(stage, params, index, values, len(table))
    ):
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
