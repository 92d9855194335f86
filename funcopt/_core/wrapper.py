"""The base of stages that run other stages."""

from collections.abc import Callable
from typing import Any

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import order, sums
from funcopt._core.order import Visit
from funcopt._core.properties import TRANSPARENT, WATCHES, Properties, combined
from funcopt._core.protocol import BaseStage, GradientTransformation
from funcopt._core.recipes import frozen


@frozen
class Wrapper(BaseStage):
    """Subclasses keep their stages in a field named `inner` or `stages`, and call `ctx.run`.

    `_before` and `_after` say what the wrapper itself does to the updates on their way in and out.
    Its extras are optional, so what they read is not inferred from their names.
    """

    _before = WATCHES
    _after = TRANSPARENT

    def __post_init__(self) -> None:
        self._check_order(None)

    @property
    def properties(self) -> Properties:  # type: ignore[override]
        return combined([self._before, *[s._known for s in self._children()], self._after])

    @property
    def _known(self) -> Properties:
        return self.properties

    def _stated(self) -> list[Properties]:
        return [self._before, *[p for s in self._children() for p in s._stated()], self._after]

    def _children(self) -> tuple[GradientTransformation, ...]:
        inner = getattr(self, "inner", None)
        return getattr(self, "stages", ()) if inner is None else (inner,)

    def _turns(self, params: Tree) -> list[list[Visit]]:
        """The visits of each child, in order. `params` is None if they are not known."""
        return [visits(stage, params) for stage in self._children()]

    def _all_turns(self, params: Tree) -> list[list[Visit]]:
        return [[Visit(self, self._before)], *self._turns(params), [Visit(self, self._after)]]

    def _check_order(self, params: Tree) -> None:
        reads = any([len(s._own_extras()) > 0 for s in self._walk() if not isinstance(s, Wrapper)])
        if reads or any([order.is_demanding(p) for p in self._stated()]):
            order.check(self, self._all_turns(params), params is not None)

    def _check_unsaid_noise(self, state: Tree) -> None:
        raise ValueError(
            f"A stage in {self!r} calls privacy.add_noise and does not say so, so the stages "
            "before and around it cannot be checked. Give it `properties=inner.properties`, where "
            "`inner` is the chain that it calls, or Properties(needs_sum=True)."
        )

    def _check_extras(self, extra: dict[str, Any]) -> None:
        """Optional extras show only in a call, so that is where they are kept from the noise."""
        BaseStage._check_extras(self, extra)
        if not sums.has_noise(self):
            return
        path = visits(self, None)
        noise = [visit.properties.needs_sum for visit in path].index(True)
        earlier = [
            x for x in path[:noise] if not (x.properties.read_only or x.properties.accumulates)
        ]
        for visit in [x for x in (*earlier, *path[noise + 1 :]) if x.properties.reads is None]:
            named = visit.stage._own_extras()
            around = [x for x in self._windows() if any([y is visit.stage for y in x._walk()])]
            used_up = [name for window in around for name in window._own_extras()]
            taken = [x for x in visit.stage._taken(extra) if x in named or x not in used_up]
            if taken := [name for name in taken if name != "flush"]:
                raise ValueError(
                    f"{visit.stage!r} would get the extra {taken[0]!r}, which may come from the "
                    f"data and does not pass {path[noise].stage!r}. Leave it out. A stage whose "
                    "extras are public says Properties(reads=())."
                )


def rebuilt(stage: Any, change: Callable[[Any], Any]) -> Any:
    """The chain with `change` applied to each stage, children first."""
    return change(stage._with_children(lambda child: rebuilt(child, change)))


def visits(stage: GradientTransformation, params: Tree) -> list[Visit]:
    if not isinstance(stage, Wrapper):
        return [Visit(stage, stage._known)]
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
