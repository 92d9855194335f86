"""A step inside `torch.compile`: one operator if it can be, and else as written.

Dynamo follows this module, which must stay cheap to import.
"""

import logging
from typing import Any

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._base.compat.engine import point_at, under_forward_ad
from funcopt._base.pytrees import Tree
from funcopt._core import sums
from funcopt._core.dispatch import Function, Trees
from funcopt._core.protocol import RUN
from funcopt._core.step import STEP
from funcopt._engine.runtime.donation import same_form


@compat.constant_result
def _under_torch_func() -> bool:
    return compat.under_torch_func()  # which would otherwise be a node of the graph


def call(function: Function, tx: Any, trees: Trees, backend: str | None = None) -> Any:
    """A pure call. Only `fuse` gives a `backend`, and has kernels for a tree of any size."""
    return _node(function, tx, trees, False, backend) or function.run(tx, *trees)


def fused(tx: Any, trees: Trees, donate: bool, backend: str, keeps_params: bool) -> Any:
    """`fuse(tx)(...)`. A donated step that no operator can take in place is copied back."""
    params, grads, state, extra = trees
    records = not donate and torch.is_grad_enabled() and _needs_history(tx, trees)
    with torch.set_grad_enabled(records):
        if not donate:
            return call(STEP, tx, trees, backend)
        if results := _node(STEP, tx, trees, True, backend):
            return results
        moved, new = call(STEP, tx, trees, backend)
        # A user's stage may keep the parameters in its state, which writes must not reach.
        new = pytrees.map_kind(lambda x: x.clone(), Tensor, new) if keeps_params else new
        for param, value in zip(pytrees.leaves(params), pytrees.leaves(moved)):
            if value is not param:
                _writable(param).copy_(value)
        return params, _alias(state, new, (params, grads, extra))


def _needs_history(tx: Any, trees: Trees) -> bool:
    held = [x for stage in tx._walk() for x in compat.attributes(stage).values()]
    if _under_torch_func() or any([isinstance(x, Tensor) and x.requires_grad for x in held]):
        return True
    given = [x for x in pytrees.leaves(trees) if isinstance(x, Tensor) and x.requires_grad]
    return not all([isinstance(x, torch.nn.Parameter) or x.is_leaf for x in given])


def _node(function: Function, tx: Any, trees: Trees, donate: bool, backend: str | None) -> Any:
    """The results of an operator, or None."""
    results = has_noise = None
    if torch.compiler.is_dynamo_compiling() and not (_under_torch_func() or under_forward_ad()):
        _set_results(donate, backend)
    if has_noise and function is not RUN:
        sums.check(tx, trees[0], *pytrees.flatten(trees[1]), trees[2])  # a fake has no bound
    return results


@compat.constant_result
def _set_results(donate: bool, backend: str | None) -> bool:
    """It reads its caller's `function`, `tx` and `trees`, and sets `results` and `has_noise`."""
    from funcopt._base.compat import dynamo
    from funcopt._engine.runtime.compiled.node import add

    try:
        compat.aside.is_on = True
        if not (frame := dynamo.Frame()).is_portable:
            frame["results"], frame["has_noise"] = add(frame, donate, backend)
    except dynamo.RestartAnalysis:
        raise
    except Exception:  # The code as written is right for any call, and shows any real fault.
        logging.getLogger("funcopt.compile").debug("A call runs as written.", exc_info=True)
    finally:
        compat.aside.is_on = False
    return True


def _writable(x: Tensor) -> Tensor:
    """Up to torch 2.13, a write straight to a 0-d input of float64 is lost."""
    return x[None] if x.ndim == 0 and x.dtype == torch.float64 else x


def _alias(state: Tree, new: Tree, others: Tree) -> Tree:
    """`donation.alias`, for leaves that keep their form."""
    olds = dict(zip(pytrees.key_paths(state), pytrees.leaves(state)))
    leaves, spec = pytrees.flatten(new)
    seen: set[Tensor] = set()
    shared: set[Tensor] = set()
    for x in pytrees.leaves((state, others)):
        if isinstance(x, Tensor):
            (shared if x in seen else seen).add(x)
    moves = []
    for i, path in enumerate(pytrees.key_paths(new)):
        old: Any = olds.get(path)
        x = leaves[i]
        if same_form(old, x) and old is not x and old not in shared:
            moves.append((old, x.clone()))
            leaves[i] = old
    for old, x in moves:
        target = _writable(old)
        point_at(old, x) if type(old) is Tensor and target is old else target.copy_(x)
    return pytrees.unflatten(spec, leaves)
