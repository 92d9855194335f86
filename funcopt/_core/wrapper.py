"""The base of stages that run other stages, and the check of the order in which they do.

The check admits only what is known to be right. A stage that `needs_sum` may follow only stages
that keep the bound, and one that `comes_last` may precede only stages that keep the updates.
One that `tracks_params` may precede only stages that do not even zero an update.
"""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from funcopt._base import compat, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import idle
from funcopt._core.properties import PASSES, Properties, combined
from funcopt._core.protocol import BaseStage, Context, GradientTransformation
from funcopt._core.recipes import changed, frozen

# These only look at the updates. Others that keep the updates, such as `freeze`, may zero them.
_ONLOOKERS = ("Identity", "Monitor", "Snapshot")


class Visit(NamedTuple):
    """One piece of work on the updates.

    `leaves` is None if it gets all of them. Otherwise it holds their paths, and is empty while
    the parameters, and so the masks' values, are not known.
    """

    stage: GradientTransformation
    properties: Properties
    leaves: Any = None


@frozen
class Wrapper(BaseStage):
    """Subclasses keep their stages in a field named `inner` or `stages`, and call `ctx.run`.

    `_before` and `_after` say what the wrapper itself does to the updates on their way in and out.
    """

    _before = PASSES
    _after = PASSES
    _builds_inner = False  # at each step, so that `inner` only describes what runs
    _trackers: ClassVar[tuple[type, ...]] = ()  # the `State` of each stage that `tracks_params`

    def __post_init__(self) -> None:
        self._check_order(None)
        if hasattr(self, "stages") and self.State in (tuple, dict):  # a chain
            found = [s for s in self._walk() if not s._children() and s.properties.tracks_params]
            if found:
                object.__setattr__(self, "_trackers", tuple([idle.state_of(s) for s in found]))

    def _run(self, updates: Tree, state: Tree, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        updates, new = BaseStage._run(self, updates, state, params, ctx)
        return updates, idle.held(self._trackers, new, state, ctx) if self._trackers else new

    @property
    def properties(self) -> Properties:  # type: ignore[override]
        return combined([self._before, *[s.properties for s in self._children()], self._after])

    def _children(self) -> tuple[GradientTransformation, ...]:
        inner = getattr(self, "inner", None)
        return getattr(self, "stages", ()) if inner is None else (inner,)

    def _turns(self, params: Tree) -> list[list[Visit]]:
        """The visits of each child, in order. `params` is None if they are not known."""
        return [visits(stage, params) for stage in self._children()]

    def _all_turns(self, params: Tree) -> list[list[Visit]]:
        return [[Visit(self, self._before)], *self._turns(params), [Visit(self, self._after)]]

    def _check_order(self, params: Tree) -> None:
        """Check the pairs from different turns. Two masked stages wait for `params`."""
        stages = self._walk()
        if not any([_is_demanding(s.properties) for s in stages if not isinstance(s, Wrapper)]):
            return
        earlier: list[Visit] = []
        doubts: list[str] = []
        for turn in self._all_turns(params):
            own: list[Visit] = []
            for second in turn:
                for first in [x for x in earlier if _meet(x, second, params)]:
                    doubts += _doubts(first, second)
                earlier += _spread(earlier, second, params)
                own += [*_spread(own, second, params), second]
            earlier += own
        if doubts and not compat.is_compiling():
            warnings.warn(" ".join(dict.fromkeys(doubts)), stacklevel=5)


def rebuilt(stage: Any, change: Callable[[Any], Any]) -> Any:
    """The chain with `change` applied to each stage, children first."""
    if stage._children() and not (isinstance(stage, Wrapper) and stage._builds_inner):
        children = tuple([rebuilt(child, change) for child in stage._children()])
        fields = {"inner": children[0]} if hasattr(stage, "inner") else {"stages": children}
        stage = changed(stage, **fields)
    return change(stage)


def visits(stage: GradientTransformation, params: Tree) -> list[Visit]:
    if not isinstance(stage, Wrapper):
        return [Visit(stage, stage.properties)]
    return [visit for turn in stage._all_turns(params) for visit in turn]


def masked_visits(stage: GradientTransformation, part: Tree) -> list[Visit]:
    """The visits of a stage that gets only the leaves of `part`, or unknown ones if it is None."""
    paths = [] if part is None else pytrees.key_paths(part)
    return [
        Visit(v.stage, v.properties, paths if v.leaves is None else v.leaves)
        for v in visits(stage, part)
    ]


def repacked_visits(stage: GradientTransformation) -> list[Visit]:
    """The visits of a stage that gets another tree, in which any leaf may be any of ours."""
    return [Visit(v.stage, v.properties) for v in visits(stage, None)]


def _is_demanding(properties: Properties) -> bool:
    return properties.needs_sum or properties.comes_last or properties.tracks_params


def _meet(first: Visit, second: Visit, params: Tree) -> bool:
    if first.leaves is None or second.leaves is None:
        return params is None  # each pair is checked once
    return bool(set(first.leaves) & set(second.leaves))


def _spread(earlier: list[Visit], visit: Visit, params: Tree) -> list[Visit]:
    """A stage that combines leaves, as a global clip does, passes a lost bound on to all of its."""
    if visit.stage._per_leaf or visit.properties.per_leaf:
        return []
    lost = {
        id(x.stage): x
        for x in earlier
        if x.leaves is not None and not x.properties.keeps_bound and _meet(x, visit, params)
    }
    return [
        Visit(x.stage, Properties(keeps_bound=x.properties.keeps_bound), visit.leaves)
        for x in lost.values()
    ]


def _may_replace(visit: Visit) -> bool:
    """Of one that keeps the updates, whether it may put a zero or the like in their place."""
    if isinstance(visit.stage, Wrapper):
        return visit.properties.fills_none  # as `lookahead` does
    return not (visit.properties.tracks_params or type(visit.stage).__name__ in _ONLOOKERS)


def _doubts(first: Visit, second: Visit) -> list[str]:
    """Raise if `first` must not come before `second`, and say so if that is not known."""
    doubts = []
    if second.properties.needs_sum and not first.properties.keeps_bound:
        need = f"{second.stage!r} needs a sum that one example moves by at most `max_norm`"
        if first.properties.keeps_bound is not None:
            raise ValueError(
                f"{need}, but it gets that sum through {first.stage!r}, which does not keep the "
                "bound. Put the noise first in the chain, and this stage after it."
            )
        doubts.append(
            f"{need}, but {first.stage!r} comes first and does not say that it keeps that bound, "
            "so the run may not be private. Put the noise first in the chain, or give that stage "
            "Properties(keeps_bound=True)."
        )
    tracks = first.properties.tracks_params
    if tracks and second.properties.keeps_updates and _may_replace(second):
        raise ValueError(
            f"{first.stage!r} needs the final update, which {second.stage!r} may replace. Put it "
            "last in the chain, after that stage."
        )
    if (tracks or first.properties.comes_last) and not second.properties.keeps_updates:
        need = f"{first.stage!r} needs the final update"
        if second.properties.keeps_updates is not None:
            raise ValueError(f"{need}, which {second.stage!r} changes. Put it last in the chain.")
        doubts.append(
            f"{need}, but {second.stage!r} comes later and does not say that it keeps the updates. "
            "Put it last in the chain, or give that stage Properties(keeps_updates=True)."
        )
    return doubts
