"""A step on trees in which some rows stand for each table, and putting those rows back."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from funcopt._base import compat, pytrees
from funcopt._base.pytrees import Spec, Tree
from funcopt._base.rows import Mover
from funcopt._core.dispatch import Trees, mode
from funcopt._core.window_rows import Window, marked
from funcopt.tree import _validate

Fix: TypeAlias = Callable[[Tensor], Tensor]


class Gathered(NamedTuple):
    """Leaves are numbered through params and state.

    Attributes:
        trees: Those of the ordinary step.
        shapes: For the id of each of their leaves that stands for a larger one, that one's shape.
        given: The parameters and the state with whole tables, and `whole`, their leaves.
        moves: The rows that stand for a leaf, or None if it has no gradient and stays as it is.
        sums: For a table's sum in a window that stays open, the rows that it will hold.
        mover: None if autograd is to see the rows move.
        recycle: It hears that nothing holds the copies of the rows any more.
    """

    trees: Trees
    shapes: dict[int, torch.Size]
    given: tuple[Tree, Tree]
    whole: list[Any]
    moves: dict[int, Tensor | None]
    sums: dict[int, tuple[Window, Tensor | None]]
    fixes: dict[int, Fix]
    mover: Mover | None
    recycle: Callable[[], None]

    def _take(self, step: Callable[..., Any], *rest: Any) -> Any:
        before = mode.tables
        try:
            mode.tables = self.shapes
            return step(self.trees, *rest)
        finally:
            mode.tables = before

    def _results(self, params: Tree, state: Tree) -> tuple[list[Any], Spec, Any]:
        """The new leaves, and the place among them of each old one."""
        leaves, spec = pytrees.flatten((params, state))
        places: Any = range(len(leaves))
        if len(leaves) != len(self.whole):  # a stage that is not traced may change its state so
            by_path = {path: k for k, path in enumerate(pytrees.key_paths((params, state)))}
            places = list(map(by_path.get, pytrees.key_paths(self.given)))
        for k in self.sums:
            leaves[places[k]] = marked(leaves[places[k]])
        return leaves, spec, places

    def _note_rows(self, leaves: list[Any], places: Any) -> None:
        for k, (window, held) in self.sums.items():
            window.note(leaves[places[k]], held)

    def merged(self, step: Callable[[Trees], Any]) -> Any:
        """The results of a pure `step(trees)`, in which each table that steps is a new one."""
        leaves, spec, places = self._results(*self._take(step))
        for k, index in self.moves.items():
            if index is None:
                leaves[places[k]] = self.whole[k]
                continue
            table = self.whole[k].detach() if self.mover else self.whole[k]
            part = leaves[places[k]][: len(index)]
            leaves[places[k]] = table.index_copy(0, index, part)
        self._note_rows(leaves, places)
        for k, fix in self.fixes.items():
            leaves[places[k]] = fix(leaves[places[k]])
        return pytrees.unflatten(spec, leaves)

    def in_place(self, step: Callable[..., Any], keep: Callable[[Tree], None]) -> Any:
        """`step(trees, keep)` is donated, and so is this."""
        assert self.mover is not None
        _check_writable([self.whole[k] for k in self.moves])
        states = [self.trees[2]]
        self._take(step, states.append)
        leaves, spec, places = self._results(self.trees[0], states[-1])
        for k, index in self.moves.items():
            if index is not None:
                self.mover.put(self.whole[k], index, leaves[places[k]])
            leaves[places[k]] = self.whole[k]
        self.mover.finish()
        self._note_rows(leaves, places)
        for k, fix in self.fixes.items():
            leaves[places[k]].copy_(fix(leaves[places[k]]))
        if len(states) == 1:
            self.recycle()
            return self.given
        keep(state := pytrees.unflatten(spec, leaves)[1])
        return self.given[0], state


def _check_writable(tables: list[Tensor]) -> None:
    starts = [] if compat.under_torch_func() else [y for x in tables if (y := x.data_ptr())]
    if len(set(starts)) < len(starts):
        raise ValueError(
            "Two tables with sparse gradients, or two slots of their state, share memory, so they "
            "would be updated twice. List a tied weight once, or clone one of them."
        )
    for x in tables:
        is_expanded = _validate.is_expanded(x.shape, x.stride())
        if is_expanded or (x.is_inference() and not torch.is_inference_mode_enabled()):
            raise ValueError(
                "A table with a sparse gradient, or its state, is expanded or was made in "
                "inference mode, and cannot be updated in place. Clone it."
            )
