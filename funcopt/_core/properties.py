"""What a stage says about itself, for the code that combines, checks and drives stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from funcopt._base import checks

_PROMISES = ("keeps_bound", "keeps_updates")
_FLAGS = (
    "needs_sum",
    "comes_last",
    "accumulates",
    "fills_none",
    "skips_none",
    "differs_by_rank",
    "per_leaf",
    "tracks_params",
)


@dataclass(frozen=True, kw_only=True)
class Properties:
    """What a stage is. Every stage has these as `properties`, and a wrapper passes its stages' on.

    A `Rule` states them in a class attribute of that name, and a `GradientTransformation` in an
    argument. They are taken on trust. Where a promise is needed, False is an error, and None,
    which says nothing, is a warning.

    Attributes:
        keeps_bound: It never moves two sums of gradients further apart in the 2-norm, and keeps
            nothing of them for a later step. So it may come before `privacy.add_noise`.
        keeps_updates: It passes each update on as it is, or replaces it by one that lands the
            parameter exactly, such as zero. So it may come after `compensate_rounding`.
        needs_sum: It adds noise to a sum of clipped gradients, so all before it must keep the
            bound.
        comes_last: It is only right on the final update, so all after it must keep the updates.
        tracks_params: It passes the updates on, and keeps in its `State` where they take the
            parameters, as `average_weights` does. No later stage may change or zero an update, and
            that state stands still when an earlier window stays open or an earlier guard skips.
        accumulates: It holds gradients back, and steps once in several calls.
        fills_none: It gives an update even to a leaf with no gradient.
        skips_none: All that a `Stage` does with such a leaf is leave it out, as a `Rule` does.
            `fuse` can then serve every pattern of None gradients from one trace.
        per_leaf: A `Stage` treats each leaf apart, as a `Rule` does, and no gradient changes what
            its leaves share. So it may run with `in_backward=True`.
        differs_by_rank: Ranks with equal gradients get different updates from it.
        rate: The name of its learning rate, which `Optimizer` shows in `param_groups` for torch's
            schedulers to drive. It is an attribute of a `Rule`, which then gets a 0-d tensor in
            place of a number. Of a `GradientTransformation`, it is a field of the state that
            holds a 0-d tensor.
        follows_rate: The name of an attribute that repeats the rate of the stage before or inside
            it. `Optimizer` keeps the two equal.
        replicas: A process group whose ranks hold equal plain tensors, as under DDP. They share
            out a `Rule`'s leaves, which pays if it multiplies or factorises matrices.

    >>> from dataclasses import dataclass
    >>> @dataclass(frozen=True)
    ... class Descend(fo.Rule):
    ...     lr: float
    ...     properties = fo.Properties(rate="lr")
    ...
    ...     def update_leaf(self, grad, param, shared):
    ...         return -self.lr * grad
    >>> fo.Optimizer(torch.nn.Linear(2, 1), Descend(0.1)).param_groups[0]["lr"]
    0.1
    >>> fo.chain(fo.clip(1.0), fo.scale(0.5)).properties.keeps_bound
    True
    """

    keeps_bound: bool | None = None
    keeps_updates: bool | None = None
    needs_sum: bool = False
    comes_last: bool = False
    accumulates: bool = False
    fills_none: bool = False
    skips_none: bool = False
    per_leaf: bool = False
    differs_by_rank: bool = False
    tracks_params: bool = False
    rate: str | None = None
    follows_rate: str | None = None
    replicas: Any = None

    def __post_init__(self) -> None:
        checks.process_group("replicas", self.replicas)
        for name in (*_PROMISES, *_FLAGS):
            if name in _FLAGS or getattr(self, name) is not None:
                object.__setattr__(self, name, checks.flag(name, getattr(self, name)))
        for name, value in (("rate", self.rate), ("follows_rate", self.follows_rate)):
            if value is not None and not isinstance(value, str):
                raise TypeError(f"`{name}` is {value!r}. Pass the name under which it is kept.")


UNSTATED = Properties()
RESHAPES = Properties(keeps_bound=False, keeps_updates=False)
PASSES = Properties(keeps_bound=True, keeps_updates=True)


def check_properties(name: str, value: object) -> Properties:
    if not isinstance(value, Properties):
        raise TypeError(f"`{name}` is {value!r}. Pass a funcopt.Properties(...).")
    return value


def combined(parts: Sequence[Properties], follows_rate: str | None = None) -> Properties:
    """The properties of stages that all run. A rate's name means nothing outside its stage."""
    return Properties(
        keeps_bound=_all([p.keeps_bound for p in parts]),
        keeps_updates=_all([p.keeps_updates for p in parts]),
        needs_sum=any([p.needs_sum for p in parts]),
        comes_last=any([p.comes_last for p in parts]),
        accumulates=any([p.accumulates for p in parts]),
        fills_none=any([p.fills_none for p in parts]),
        differs_by_rank=any([p.differs_by_rank for p in parts]),
        tracks_params=any([p.tracks_params for p in parts]),
        follows_rate=follows_rate,
    )


def _all(promises: list[bool | None]) -> bool | None:
    return False if False in promises else None if None in promises else True
