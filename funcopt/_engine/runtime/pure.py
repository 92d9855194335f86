"""`step`, `update` and `apply_updates`: on the engine if it can take them, and else as written."""

from typing import Any

import optree
import torch
from torch import Tensor

from funcopt._base import compat, nodes
from funcopt._base.compat import transforms as _levels
from funcopt._base.compat.engine import is_intercepted
from funcopt._base.pytrees import Tree
from funcopt._core import dispatch, per_element, sums
from funcopt._core.combine import identity
from funcopt._core.dispatch import Function, Trees
from funcopt._core.protocol import RUN
from funcopt._engine.backends.cpp.recycling import lease
from funcopt._engine.runtime import transforms
from funcopt._engine.runtime.callers import Caller
from funcopt._engine.runtime.compiled import calls as compiled
from funcopt._engine.runtime.runner import HasHistory
from funcopt._engine.trace.callbacks import history
from funcopt._engine.trace.errors import AsWritten
from funcopt.tree import _leafwise

FEWEST = 4096  # elements, of all a vmap's members together, that are worth a kernel
_NO_STAGE = identity()


def call(function: Function, tx: Any, trees: Trees) -> Any:
    if compat.is_compiling():
        return compiled.call(function, tx, trees)
    has_parts, grad_mode = False, torch.is_grad_enabled()
    try:
        if is_large(trees) and not (is_intercepted() or _leafwise.active.tracer):
            return on_engine(function, Caller(_NO_STAGE if tx is None else tx, "auto"), trees)
    except AsWritten as refusal:
        has_parts = refusal.has_parts
    except RecursionError:  # the code as written names the tree that contains itself
        pass
    except BaseException:
        torch.set_grad_enabled(grad_mode)  # an interrupt can skip the exit of `no_grad`
        raise
    return as_written(function, tx, trees, has_parts)


dispatch.engine = call


def as_written(function: Function, tx: Any, trees: Trees, has_parts: bool) -> Any:
    """If it `has_parts` that the engine may take, each of the calls that it makes tries again."""
    mode = dispatch.mode
    before = mode.is_eager
    try:
        mode.is_eager = before or not has_parts
        return function.run(tx, *trees)
    finally:
        mode.is_eager = before


def is_large(trees: Trees) -> bool:
    tree: Tree = trees[1] if trees[0] is None else trees[0]
    members, count = _levels.members() if compat.under_torch_func() else 1, 0
    for part in tree.values() if type(tree) is dict else tree if type(tree) is list else [tree]:
        is_one = isinstance(part, Tensor)
        for x in [part] if is_one else optree.tree_iter(part, namespace=nodes.namespace()):
            if isinstance(x, Tensor) and (count := count + x.numel()) * members >= FEWEST:
                return True
    return False


def on_engine(function: Function, caller: Caller, trees: Trees) -> Any:
    """The results, under whatever transformations are running. It may raise `AsWritten`."""
    chain, tx = caller.chain, caller.tx
    if not _levels.may_bypass():
        raise AsWritten(transforms.WATCHED, has_parts=False)
    params, grads, state, extra = trees
    if function is RUN:
        trees = params, grads, state, tx._needed(extra)
    if chain.stale or chain.is_opaque:
        raise AsWritten(" ".join(chain.lines()) or "a stage calls code that is not declared pure")
    if function is not RUN:  # these read what no signature holds
        if chain.has_noise:
            sums.check_tree(tx, params, grads, state)
        per_element.check(tx, grads if params is None else params)
    lease.renew(grads if params is None else params)
    trees = *trees, chain.tensors
    if not compat.under_torch_func():
        try:
            return watching_history(caller.run, function, trees)
        except HasHistory:
            pass
    return transforms.call(function, caller, trees)


def watching_history(run: Any, *args: Any) -> Any:
    """`run(*args)`, unless a schedule's value turns out to need a derivative."""
    try:
        history.is_wanted, history.is_found = torch.is_grad_enabled(), False
        results = run(*args)
    finally:
        history.is_wanted = False
    if history.is_found:
        raise AsWritten("a schedule's value needs a derivative")
    return results
