"""For wrappers that work on each step of their stage: it is no window, and may skip a step."""

from typing import Any

from funcopt._base.pytrees import Tree
from funcopt._core import GradientTransformation, reports, skipping
from funcopt._core.protocol import Context, check_stage


def stepping_stage(name: str, value: Any, wrapper: str) -> GradientTransformation:
    stage = check_stage(name, value)
    if stage.properties.accumulates:
        raise ValueError(
            f"`{name}` is {stage!r}, which holds gradients back, but {wrapper} needs a step for "
            f"each gradient. Put the accumulation outside {wrapper}."
        )
    return stage


def first_state(stage: GradientTransformation, params: Tree, wrapper: str) -> Tree:
    """Of a stage whose wrapper keeps something of each gradient, and so must see it step."""
    state, known = stage._init(params), stage._known
    if known.accumulates or known.guards or any(reports.gates_in(state)):
        raise ValueError(
            f"{stage!r} may hold a gradient back or skip it, but {wrapper} has acted on it by "
            f"then. Put the window or the guard around {wrapper}."
        )
    return state


def if_stepped(
    ctx: Context, log: list[reports.Report], updates: Tree, new: Tree, old: Tree
) -> tuple[Tree, Tree]:
    """A wrapper's results, or no update and its `old` state if its stage reports no step."""
    ctx.report(*log)
    if (flag := reports.stepped(reports.outcome(log, updates))) is None:
        return updates, new
    return skipping.mask_updates(flag, updates), skipping.select(flag, new, old)
