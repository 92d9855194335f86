"""The stage that an optimizer steps with: a front end's chain, and all that is put round it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import checks, numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core import GradientTransformation, chain, identity, own_counts, reports, sums
from funcopt._core.combine import Chain
from funcopt._core.properties import TRANSPARENT
from funcopt._core.protocol import Context, check_stage
from funcopt._core.recipes import changed, frozen
from funcopt._core.wrapper import Wrapper
from funcopt._engine.backends.choice import NAMES
from funcopt._stages.blocks import ClipByBlockRms
from funcopt._stages.clipping import Clip, ClipByGlobalNorm
from funcopt._stages.rounding import compensate_rounding, round_stochastically
from funcopt._stages.units import AdaptiveClip, ClipUnits
from funcopt._stages.wrappers.compact import check_bits, compact
from funcopt._stages.wrappers.norms import TrackNorms
from funcopt._stages.wrappers.spikes import SkipSpikes
from funcopt.optim._counts import Counter, Counts
from funcopt.optim._records import Records
from funcopt.optim._slow_weights import with_slow_weights

SCALER = "from GradScaler"  # an extra: the scale, and whether to skip
_CLIPS = (Clip, ClipByGlobalNorm, ClipByBlockRms, AdaptiveClip, ClipUnits)
_COMES_FIRST = {"unscales": "loss scale", "accumulates": "window", "needs_sum": "privacy noise"}


class Options(NamedTuple):
    """What every optimizer takes, and keeps for good. A `backend` of None steps eagerly."""

    before: GradientTransformation | None = None
    backend: str | None = "auto"
    state_bits: int = 32
    rounding: str = "nearest"
    in_backward: bool = False
    skip_nonfinite: bool = False
    skip_spikes: float | None = None
    track_norms: bool = False

    @property
    def skips(self) -> bool:
        return self.skip_nonfinite or self.skip_spikes is not None

    def checked(self) -> "Options":
        if isinstance(spikes := self.skip_spikes, bool | Tensor):
            raise TypeError(
                f"`skip_spikes` is {spikes}. Pass the deviations, such as 6.0, or None."
            )
        if self.in_backward and (self.skips or self.track_norms):
            raise ValueError(
                "`in_backward=True` steps one parameter at a time, but skipping and `track_norms` "
                "need all the gradients at once. Drop one of the two."
            )
        return Options(
            None if self.before is None else check_stage("before", self.before),
            self.backend and checks.choice("backend", self.backend, NAMES),
            check_bits("state_bits", self.state_bits, (32, 8, 4)),
            checks.choice("rounding", self.rounding, ("nearest", "stochastic", "compensated")),
            checks.flag("in_backward", self.in_backward),
            checks.flag("skip_nonfinite", self.skip_nonfinite),
            None if spikes is None else checks.number("skip_spikes", spikes, above=0),
            checks.flag("track_norms", self.track_norms),
        )

    def check_before(self, stages: list[GradientTransformation]) -> None:
        if has_clip(self.before):
            check_clip("`before`", stages)
        if self.skips:
            every = [*filter(None, [self.before]), *stages]
            check_clip("Skipping", every, "judge", "apply_if_finite or skip_spikes")
        if self.track_norms and any(map(sums.has_noise, [*filter(None, [self.before]), *stages])):
            raise ValueError(
                "`track_norms` would show the gradients before the privacy noise. Put "
                "track_norms into the chain, after the noise."
            )

    def applied(self, tx: GradientTransformation) -> GradientTransformation:
        """A user's chain as it runs on a model, with its state and weights stored as asked."""
        tx = with_slow_weights(tx)
        tx = tx if self.state_bits == 32 else compact(tx, self.state_bits)
        if self.rounding == "nearest":
            return tx
        carry = torch.float32 if self.state_bits == 32 else torch.int8
        is_random = self.rounding == "stochastic"
        return _rounded(
            tx, round_stochastically(0) if is_random else compensate_rounding(carry_dtype=carry)
        )


def _rounded(tx: Any, rounding: GradientTransformation) -> GradientTransformation:
    """An average of the weights follows where they land, so it stays last."""
    if not tx.properties.tracks_params or not tx._children():
        return chain(rounding, tx) if tx.properties.tracks_params else chain(tx, rounding)
    first = next(x for x in tx._children() if x.properties.tracks_params)
    is_chain = isinstance(tx, Chain)
    return tx._with_children(  # type: ignore[no-any-return]
        lambda x: _rounded(x, rounding) if x is first or not is_chain else x
    )


def check_clip(
    what: str,
    stages: list[GradientTransformation],
    verb: str = "clip",
    remedy: str = "clip_by_global_norm",
) -> None:
    """Refuse a clip in front of stages that must see the gradients as they are."""
    stated = [x for stage in stages for x in stage._stated()]
    for flag, name in _COMES_FIRST.items():
        if any(getattr(x, flag) for x in stated):
            raise ValueError(
                f"{what} would {verb} the gradients before the chain's {name} has had them. Put "
                f"{remedy} into the chain, inside or after the {name}."
            )


def has_clip(tx: GradientTransformation | None) -> bool:
    stages = [] if tx is None else tx._walk()
    return any(isinstance(x, _CLIPS) and not x.properties.keeps_updates for x in stages)


@frozen
class _Obeying(Wrapper):
    """`inner`, which stands still if a `GradScaler`, or a guard or window before it, says so."""

    inner: GradientTransformation
    State = object
    elementwise = True
    _before = TRANSPARENT

    def __post_init__(self) -> None:
        pass  # the chain round it checks the order

    def __repr__(self) -> str:
        return repr(self.inner)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        extra = dict(ctx.extra)
        keep = extra.pop(_Obeying, None)  # type: ignore[call-overload]
        if ctx.log:
            keep = reports.both(keep, reports.stepped(reports.outcome(ctx.log, updates)))
        return Context(extra, keep, present=ctx.present).run(self.inner, updates, state, params)


class Outermost(Wrapper):
    """It gets a model's gradients, by name, in whatever dtype autograd has made them."""

    _before = TRANSPARENT

    def __post_init__(self) -> None:
        pass

    def update(self, updates: Tree, state: Tree, params: Tree = None, **extra: Any) -> Any:
        grads = {name: _for_parameter(x, params[name]) for name, x in updates.items()}
        return super().update(grads, state, params, **extra)


@frozen
class Whole(Outermost):
    """Its state is `((before, main), Records, the vectors of each counter)`.

    Given the extra `SCALER`, it does a `GradScaler`'s part. That never skips the clip, which
    so records the norm that was not finite.
    """

    inner: GradientTransformation
    counters: tuple[Counter, ...]
    is_apart: bool
    may_fill: bool
    listens: bool
    State = tuple
    elementwise = True

    @classmethod
    def of(cls, options: Options, clip: Any, main: GradientTransformation, *rest: Any) -> "Whole":
        before = options.before
        listens = before is not None and (before._known.guards or before._known.accumulates)
        tx: Any = Chain((before or identity(), clip or identity(), _Obeying(main)))
        tx = SkipSpikes(tx, options.skip_spikes or math.inf, 128, None) if options.skips else tx
        return cls(TrackNorms(tx, True) if options.track_norms else tx, *rest, listens)  # type: ignore[call-arg]

    def _layers(self) -> tuple[dict[str, Any], Any]:
        """The wrappers by their names in `Records`, outermost first, and the chain within."""
        found, tx = {}, self.inner
        while not isinstance(tx, Chain):
            found["skip" if isinstance(tx, SkipSpikes) else "norms"], tx = tx, tx._children()[0]
        return found, tx

    def first_records(self, params: Tree) -> Records:
        wrappers, tx = self._layers()
        own = {name: changed(x, inner=Chain(()))._init(params) for name, x in wrappers.items()}
        return Records(tx.stages[1]._init(params), **own)

    def __repr__(self) -> str:
        wrappers, tx = self._layers()
        shown = [x for x in map(repr, tx.stages) if x != "identity()"]
        text = f"chain({', '.join(shown)})" if len(shown) != 1 else shown[0]
        for name in reversed(wrappers):
            text = f"{'skip_spikes' if name == 'skip' else 'track_norms'}({text})"
        return text

    def _check_extras(self, extra: dict[str, Any]) -> None:
        self.inner._check_extras({name: x for name, x in extra.items() if name != SCALER})

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        (old, records, vectors), extra = state, dict[Any, Any](ctx.extra)
        scale, found = extra.pop(SCALER, (None, None))
        grads = updates if scale is None else tree.scale(1 / _scalar(scale), updates)
        extra |= {} if found is None else {_Obeying: _scalar(found) == 0}
        counts = []
        for (path, _, names), own in zip(self.counters, vectors):
            has = [updates[name] is not None for name in names]
            modes = self.is_apart, self.may_fill
            counts.append(Counts(names, has, modes, pytrees.at(old, path), own.lags, own.present))
        layers, nested = list(self._layers()[0]), (old[0], records.clip, old[1])
        for own in [getattr(records, name) for name in reversed(layers)]:
            nested = type(own)(*own[:-1], nested)
        with own_counts.using(counts):
            context = Context(extra, log=[] if self.listens else None)
            moves, nested = context.run(self.inner, grads, nested, params)
        outer = {}
        for name in layers:
            outer[name], nested = type(nested)(*nested[:-1], ()), nested[-1]
        before, clip, main = nested
        new = before, main
        rows = zip(counts, self.counters, vectors)
        return moves, (
            new,
            Records(clip, **outer),
            tuple([x.advanced(pytrees.at(new, y.path), z) for x, y, z in rows]),
        )


def _for_parameter(grad: Any, p: Any) -> Any:
    """A parameter's `grad_dtype` may be any floating one."""
    if grad is None or grad.dtype == p.dtype or not grad.is_floating_point():
        return grad
    return numerics.cast(grad, numerics.working_dtype(p.dtype))


def _scalar(x: Any) -> Any:
    return numerics.widen(x.reshape(()))
