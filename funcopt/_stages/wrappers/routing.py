"""Giving the matrices one stage, and the other leaves another."""

from dataclasses import replace
from typing import Any

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import GradientTransformation
from funcopt._core.combine import Partition
from funcopt._core.protocol import Context
from funcopt._core.recipes import frozen
from funcopt._core.wrapper import Visit
from funcopt._stages.layouts import by_name, matrices_of


def _with_layout(stage: Any, layout: Any) -> Any:
    if hasattr(stage, "layout"):
        return replace(stage, layout=layout)
    if hasattr(stage, "inner"):  # such as `compact` puts round each stage
        inner = _with_layout(stage.inner, layout)
        return stage if inner is stage.inner else replace(stage, inner=inner)
    if hasattr(stage, "stages"):
        return replace(stage, stages=tuple([_with_layout(x, layout) for x in stage.stages]))
    return stage


@frozen
class Routed(Partition):
    """Its `labels` are the layout, which is worked out on the whole tree."""

    argument: str = "layout"

    def _for(self, tree: Tree) -> Partition:
        spec, found = pytrees.flatten(tree)[1], matrices_of(self.labels, tree, self.argument)
        layout = pytrees.unflatten(spec, found)
        labels = pytrees.unflatten(spec, [self.names[1 if x is None else 0] for x in found])
        # As functions, since torch.compile cannot ask whether a dict that it built is callable.
        stages = _with_layout(self.stages[0], lambda _: layout), self.stages[1]
        return Partition(stages, self.names, lambda _: labels)

    def _turns(self, params: Tree) -> list[list[Visit]]:
        return super()._turns(None) if params is None else self._for(params)._turns(params)

    def _init(self, params: Tree) -> Tree:
        return self._for(params)._init(params)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        return self._for(updates if params is None else params)._update(updates, state, params, ctx)


def routed(
    name: str,
    matrices: GradientTransformation,
    others: GradientTransformation,
    layout: Any,
    argument: str = "layout",
) -> GradientTransformation:
    """Each stage within `matrices` that has a `layout` is given this one."""
    return Routed((matrices, others), (name, "adam"), by_name(layout), argument=argument)
