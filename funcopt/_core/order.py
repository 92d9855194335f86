"""The check of the order in which stages get the updates. It admits only what is known to be right.

A chain is laid out as a sequence of visits, and each pair that shares a leaf is held against what
the two say of themselves.
"""

from typing import Any, NamedTuple

from funcopt._core.properties import Properties

_READ = {
    "loss": "takes an extra that may come from the data",
    "objective": "calls the loss itself",
    "gradients": "takes gradients of its own",
    "curvature": "differentiates the loss itself",
}


class Visit(NamedTuple):
    """One piece of work on the updates.

    `leaves` is None if it gets all of them. Otherwise it holds their paths, and is empty while
    the parameters, and so the masks' values, are not known.
    """

    stage: Any
    properties: Properties
    leaves: Any = None


def is_demanding(stated: Properties) -> bool:
    """Whether a pair with this stage in it can be wrong."""
    needs = stated.needs_sum or stated.comes_last or stated.tracks_params or stated.unscales
    return needs or bool(stated.reads)


def check(wrapper: Any, turns: list[list[Visit]], knows_leaves: bool) -> None:
    """Check the pairs from different turns. Two masked stages wait until the leaves are known."""
    earlier: list[Visit] = []
    for turn in turns:
        own: list[Visit] = []
        for second in turn:
            for first in [x for x in earlier if _meet(x, second, knows_leaves)]:
                problem = (
                    _of_noise(first, second)
                    or _of_final_update(first, second, wrapper)
                    or _of_loss_scale(first, second)
                    or _of_own_gradients(first, second)
                )
                if problem:
                    raise ValueError(problem)
            earlier += _spread(earlier, second, knows_leaves)
            own += [*_spread(own, second, knows_leaves), second]
        earlier += own


def _meet(first: Visit, second: Visit, knows_leaves: bool) -> bool:
    if first.leaves is None or second.leaves is None:
        return not knows_leaves  # each pair is checked once
    return bool(set(first.leaves) & set(second.leaves))


def _spread(earlier: list[Visit], visit: Visit, knows_leaves: bool) -> list[Visit]:
    """A stage that combines leaves, as a global clip does, passes a lost bound on to all of its."""
    if visit.properties.per_leaf:
        return []
    lost = {
        id(x.stage): x
        for x in earlier
        if x.leaves is not None and not x.properties.keeps_bound and _meet(x, visit, knows_leaves)
    }
    return [
        Visit(x.stage, Properties(keeps_bound=x.properties.keeps_bound, read_only=True), visit[2])
        for x in lost.values()
    ]


def _or_declare(promise: str) -> str:
    return (
        "If it does, declare that: GradientTransformation(*stage, "
        f"properties=Properties({promise})), or `properties` in its class."
    )


def _of_noise(first: Visit, second: Visit) -> str | None:
    if second.properties.needs_sum and not first.properties.keeps_bound:
        need = f"{second.stage!r} needs a sum that one example moves by at most `max_norm`"
        if first.properties.keeps_bound is None:
            return (
                f"{need}, but {first.stage!r} comes first and does not say that it keeps that "
                f"bound. {_or_declare('keeps_bound=True')} Or put the noise first in the chain."
            )
        return (
            f"{need}, but it gets that sum through {first.stage!r}, which does not keep the bound. "
            "Put the noise first in the chain, and this stage after it."
        )
    looks = first.properties.read_only
    for noise, other, only_looks in ((first, second, False), (second, first, looks)):
        if noise.properties.needs_sum and other.properties.reads and not only_looks:
            return (
                f"{other.stage!r} {_READ[other.properties.reads[0]]}, so the data would move the "
                f"weights without passing {noise.stage!r}. With a noise, use stages that see only "
                "updates and parameters. One whose extras are public says Properties(reads=())."
            )
    return None


def _of_final_update(first: Visit, second: Visit, wrapper: Any) -> str | None:
    later, tracks = second.properties, first.properties.tracks_params
    if not (tracks or first.properties.comes_last):
        return None
    need = f"{first.stage!r} needs the final update"
    if later.keeps_updates is None:
        promise = "read_only=True" if tracks else "keeps_updates=True"
        return (
            f"{need}, but {second.stage!r} comes later and does not say that it leaves the updates "
            f"alone. {_or_declare(promise)} Or put the first stage last in the chain."
        )
    if not later.keeps_updates:
        return f"{need}, which {second.stage!r} changes. Put it last in the chain."
    holds_it_still = second.stage is wrapper and (later.guards or later.accumulates)
    if tracks and not later.read_only and not holds_it_still:
        return (
            f"{need}, which {second.stage!r} may replace. Put it last in the chain, after that "
            "stage."
        )
    return None


def _of_loss_scale(first: Visit, second: Visit) -> str | None:
    if second.properties.unscales and not first.properties.linear:
        return (
            f"{second.stage!r} must see the scaled gradients as they are, overflows and all, but "
            f"it gets them through {first.stage!r}. Put that stage inside the loss scale, which "
            "needs no guard around it. One that only scales them says Properties(linear=True)."
        )
    own = [x for x in second.properties.reads or () if x != "loss"]
    if first.properties.unscales and own:
        return (
            f"{second.stage!r} {_READ[own[0]]}, which {first.stage!r} can neither unscale nor "
            "check for overflow. Train in bfloat16 or float32, with no loss scale. `sam` also "
            "works here without `opaque_mode`."
        )
    return None


def _of_own_gradients(first: Visit, second: Visit) -> str | None:
    own = [x for x in second.properties.reads or () if x in ("objective", "gradients")]
    if own and first.properties.accumulates:
        return (
            f"{second.stage!r} {_READ[own[0]]}, on one call's batch, but gets the gradient of "
            f"several from {first.stage!r}. Drop that window, and add up the micro-batches in the "
            "closure or the function that you pass. `sam` also works here without `opaque_mode`."
        )
    if "gradients" in own and not first.properties.read_only:
        return (
            f"{second.stage!r} steps on gradients of its own, which would not pass "
            f"{first.stage!r}. Put that stage inside it, before its optimizer."
        )
    return None
