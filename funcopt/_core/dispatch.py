"""Handing `step`, `update` and `apply_updates` to the engine, which lies above this layer."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from funcopt._base.pytrees import Tree

Trees = tuple[Tree, ...]  # params, grads, state and extra


class Function(NamedTuple):
    """A call as it is written.

    Attributes:
        run: `run(tx, params, grads, state, extra)` returns a tree and the new state.
        succeeds: The place among those four of the tree whose successor it returns.
        donates: Whether kernels under vmap may write the results into those trees.
    """

    run: Callable[..., tuple[Tree, Tree]]
    succeeds: int
    donates: bool = False


class _Mode(threading.local):
    def __init__(self) -> None:
        self.is_eager = False  # an older Dynamo would read a class attribute in place of this
        # By the id of some rows of a table, its shape. The chain treats any number of them alike.
        self.tables: dict[int, Any] = {}


mode = _Mode()
engine: Any = None  # `engine(function, tx, trees)`, which `_engine/runtime/pure` supplies


def call(function: Function, tx: Any, *trees: Tree) -> tuple[Tree, Tree]:
    return function.run(tx, *trees) if mode.is_eager else engine(function, tx, trees)


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """A context in which `step`, `update` and `apply_updates` run as written, on this thread.

    Use it to step through a rule in a debugger, or as an oracle. `fuse` keeps its kernels.

    >>> with fo.eager():
    ...     fo.step(fo.scale(-0.5), [torch.ones(1)], [torch.ones(1)], fo.EmptyState())[0]
    [tensor([0.5000])]
    """
    before, mode.is_eager = mode.is_eager, True
    try:
        yield
    finally:
        mode.is_eager = before
