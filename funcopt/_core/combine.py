"""Putting stages together: one after another, or side by side on different leaves."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, NamedTuple

from funcopt._base import pytrees, secrecy
from funcopt._base.checks import Flag
from funcopt._base.descriptions import describe
from funcopt._base.pytrees import MaskedNode, Tree
from funcopt._core import narrow, reports, skipping, sums
from funcopt._core.properties import TRANSPARENT, Properties
from funcopt._core.protocol import BaseStage, Context, GradientTransformation, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._core.reports import Report
from funcopt._core.wrapper import Visit, Wrapper, masked_visits
from funcopt.tree import _leafwise, _masks, _validate

_ROLES = (
    ("_trackers", "tracks_params"),
    ("_fillers", "fills_none"),
    ("_holders", "accumulates"),
    ("_noisy", "needs_sum"),
)


@frozen
class Chain(Wrapper):
    stages: tuple[GradientTransformation, ...]
    State: ClassVar[Any] = tuple
    _before = TRANSPARENT
    _trackers: ClassVar[Any] = ()  # the places of the stages that listen to reports
    _fillers: ClassVar[Any] = ()  # and of those that give a leaf with no gradient an update
    _holders: ClassVar[Any] = ()  # and of the windows, which give it one if it had any before
    _noisy: ClassVar[Any] = ()  # and of those that add a privacy noise

    def __post_init__(self) -> None:
        object.__setattr__(self, "stages", narrow.rounded_once(self.stages))
        self._check_order(None)
        stated = [stage._stated() for stage in self.stages]
        for name, flag in _ROLES:
            places = [i for i, own in enumerate(stated) if any([getattr(p, flag) for p in own])]
            object.__setattr__(self, name, tuple(places))

    def _init(self, params: Tree) -> Tree:
        self._check_order(params)
        states = [stage._init(params) for stage in self.stages]
        return self._pack(secrecy.marked(states) if any(self._noisy) else states)

    def _check_unsaid_noise(self, state: Tree) -> None:
        """At the front, and with no stage that reads the data, there is nothing to check."""
        states = self._unpack(state)
        if sums.shows_noise(states[1:]) or self.properties.reads:
            Wrapper._check_unsaid_noise(self, state)
        self.stages[0]._check_unsaid_noise(states[0])

    def _pack(self, states: list[Any]) -> Tree:
        return tuple(states)

    def _unpack(self, state: Any) -> list[Any]:
        if pytrees.is_named_tuple(state) or len(state) != len(self.stages):
            raise _other_chain(
                self, f"{len(self.stages)} stages", [type(s).__name__ for s in state]
            )
        return list(state)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        if pytrees.is_named_tuple(state) and not state:
            state = self._in_place_of(state, updates if params is None else params)
        if self._trackers and ctx.log is None:
            ctx = ctx.logging([])
        states = []
        for i, (stage, old) in enumerate(zip(self.stages, self._unpack(state))):
            moves, new = ctx.run(stage, updates, old, params)
            if i in self._fillers or i in self._holders:
                asked = i not in self._fillers and i + 1 < len(self.stages)
                ctx = ctx.with_present(reports.presence(updates, moves) if asked else None)
            elif ctx.present:
                moves, new = reports.where_present(ctx.present, moves, new, old)
            if ctx.keep is not None and stage._windows():
                ctx = ctx.guarded(None, None)  # what leaves a window holds no dropped gradients
            updates = moves
            states.append(new)
        return updates, self._pack(secrecy.marked(states) if any(self._noisy) else states)


@frozen
class NamedChain(Chain):
    names: tuple[str, ...]
    State = dict

    def _pack(self, states: list[Any]) -> Tree:
        return OrderedDict(zip(self.names, states))

    def _unpack(self, state: Any) -> list[Any]:
        return _by_name(self, self.names, state)


def _other_chain(stage: BaseStage, expected: str, found: list[Any]) -> ValueError:
    return ValueError(
        f"`state` is another chain's: {stage!r} has {expected}, but the state holds "
        f"[{pytrees.some(found)}]. {_validate.STATE_REMEDY}"
    )


def _by_name(stage: BaseStage, names: tuple[Any, ...], states: dict[Any, Any]) -> list[Any]:
    if len(states) != len(names) or any(name not in states for name in names):
        raise _other_chain(stage, f"the stages {pytrees.some(names)}", list(states))
    return [states[name] for name in names]


@factory
def chain(*args: GradientTransformation) -> GradientTransformation:
    """Run stages in order, each on the updates of the one before. The state is a tuple of theirs.

    >>> fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(3e-4, weight_decay=0.1))
    chain(clip_by_global_norm(1.0), adamw(0.0003, weight_decay=0.1))
    """
    return Chain(tuple([check_stage(f"stage {i}", stage) for i, stage in enumerate(args)]))


@factory
def named_chain(*args: tuple[str, GradientTransformation]) -> GradientTransformation:
    """`chain` of `(name, stage)` pairs. The state is a dict, and checkpoints use the names.

    >>> tx = fo.named_chain(("clip", fo.clip(1.0)), ("adam", fo.adam(1e-3)))
    >>> list(tx.init([torch.zeros(1)]))
    ['clip', 'adam']
    """
    for pair in args:
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(f"named_chain got {pair!r}. Pass pairs such as ('adam', adam(1e-3)).")
    names = tuple([name for name, _ in args])
    if len(set(names)) != len(names):
        raise ValueError(f"named_chain got the names {names}. Give each stage its own.")
    return NamedChain(tuple([check_stage(name, stage) for name, stage in args]), names)


@describe(inner_state="inner")
class MaskedState(NamedTuple):
    """The state of `masked`: the inner stage's, with `MaskedNode` for the leaves left out."""

    inner_state: Any


@describe(inner_states="inner")
class PartitionState(NamedTuple):
    """The state of `partition`: a `MaskedState` for each label."""

    inner_states: Any


def _only(tree: Tree, picked: list[bool]) -> Tree:
    if tree is None:
        return None
    leaves, spec = pytrees.flatten(tree)
    return pytrees.unflatten(spec, [x if pick else MaskedNode() for x, pick in zip(leaves, picked)])


def _is_like(value: Any, tree: Tree) -> bool:
    return pytrees.children(value) is not None and pytrees.mirrors(tree, value)


def _run_on(
    picked: list[bool],
    stage: GradientTransformation,
    updates: Tree,
    state: MaskedState,
    params: Tree,
    ctx: Context,
    mask_extras: bool,
) -> tuple[Tree, MaskedState]:
    """Run a stage on the picked leaves, and pass the others through."""
    leaves, spec = pytrees.flatten(updates)
    if mask_extras:
        extra = {
            name: _only(value, picked) if _is_like(value, updates) else value
            for name, value in ctx.extra.items()
        }
        ctx = ctx.with_extra(extra)
    given = _only(updates, picked), state.inner_state, _only(params, picked)
    if ctx.log is None:
        part, inner = ctx.run(stage, *given)
    else:
        part, inner, log = ctx.follow(stage, *given)
        ctx.report(*reports.limited(log, given[0]))
    results = pytrees.line_up(spec, part, "updates")
    merged = [new if pick else old for new, old, pick in zip(results, leaves, picked)]
    return pytrees.unflatten(spec, merged), MaskedState(inner)


def _passed_through(picked: list[bool], updates: Tree, ctx: Context) -> Tree:
    """Under a guard, leaves that no stage handles must not carry dropped gradients on."""
    if ctx.keep is None:
        return updates
    if ctx.log is not None:
        others = _only(updates, [not pick for pick in picked])
        ctx.report(*reports.limited([Report(None, ctx.keep)], others))
    return skipping.mask_updates([None if pick else ctx.keep for pick in picked], updates)


@frozen
class Masked(Wrapper):
    inner: GradientTransformation
    mask: Any
    mask_extras: bool = False
    State = MaskedState
    _before = TRANSPARENT

    def _turns(self, params: Tree) -> list[list[Visit]]:
        part = None if params is None else _only(params, _masks.picks(self.mask, params))
        return [masked_visits(self.inner, part)]

    def _init(self, params: Tree) -> Tree:
        return MaskedState(self.inner._init(_only(params, _masks.picks(self.mask, params))))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        picked = _masks.picks(self.mask, updates if params is None else params)
        updates, state = _run_on(picked, self.inner, updates, state, params, ctx, self.mask_extras)
        return _passed_through(picked, updates, ctx), state


@factory
def masked(
    inner: GradientTransformation, mask: Any, *, mask_compatible_extra_args: Flag = False
) -> GradientTransformation:
    """Run `inner` on the leaves that `mask` picks. The others' updates pass through unchanged.

    A masked optimizer therefore adds raw gradients to the other leaves. To hold them still, use
    `selective_transform`.

    Args:
        inner: The stage. It keeps no state for the leaves left out.
        mask: A tree of booleans, a prefix of one, or a function of the parameters that returns
            either, such as `match(...)`. It may look at names, shapes and dtypes, not values.
        mask_compatible_extra_args: Also mask the extras that have the parameters' structure.

    >>> tx = fo.masked(fo.scale(2.0), {"a": True, "b": False})
    >>> grads = {"a": torch.ones(1), "b": torch.ones(1)}
    >>> tx.update(grads, tx.init(grads))[0]
    {'a': tensor([2.]), 'b': tensor([1.])}
    """
    return Masked(check_stage("inner", inner), mask, mask_compatible_extra_args)


@frozen
class Partition(Wrapper):
    stages: tuple[GradientTransformation, ...]
    names: tuple[Hashable, ...]
    labels: Any
    mask_extras: bool = False
    State = PartitionState
    _before = TRANSPARENT

    def _labels(self, tree: Tree) -> list[Any]:
        return _masks.per_leaf(self.labels, tree, "param_labels")

    def _picks(self, tree: Tree) -> list[list[bool]]:
        labels = self._labels(tree)
        leaves, spec = pytrees.flatten(tree)
        for index, (label, leaf) in enumerate(zip(labels, leaves)):
            if label not in self.names and leaf is not None:
                raise ValueError(
                    f"{pytrees.leaf_name('param_labels', spec, index)} is {label!r}, but "
                    f"`transforms` has only {pytrees.some(self.names)}. Add a stage for it."
                )
        return [[label == name for label in labels] for name in self.names]

    def _turns(self, params: Tree) -> list[list[Visit]]:
        if params is None:
            return [masked_visits(stage, None) for stage in self.stages]
        parts = [_only(params, picked) for picked in self._picks(params)]
        return [masked_visits(stage, part) for stage, part in zip(self.stages, parts)]

    def _init(self, params: Tree) -> Tree:
        states = [
            MaskedState(stage._init(_only(params, picked)))
            for stage, picked in zip(self.stages, self._picks(params))
        ]
        return PartitionState(dict(zip(self.names, states)))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        olds = _by_name(self, self.names, state.inner_states)
        picks = self._picks(updates if params is None else params)
        states = {}
        for name, stage, picked, old in zip(self.names, self.stages, picks, olds):
            updates, states[name] = _run_on(
                picked, stage, updates, old, params, ctx, self.mask_extras
            )
        return updates, PartitionState(states)


@factory
def partition(
    transforms: Mapping[Any, GradientTransformation],
    param_labels: Any,
    *,
    mask_compatible_extra_args: Flag = False,
) -> GradientTransformation:
    """Give each leaf the stage that its label names, as parameter groups do in torch.optim.

    Args:
        transforms: A stage for each label.
        param_labels: A tree of labels, a prefix of one, or a function of the parameters that
            returns either. With the labels True and False, `match(...)` will do.
        mask_compatible_extra_args: Also split the extras that have the parameters' structure.

    >>> tx = fo.partition({"fast": fo.sgd(1.0), "slow": fo.sgd(0.1)}, {"a": "fast", "b": "slow"})
    >>> grads = {"a": torch.ones(1), "b": torch.ones(1)}
    >>> tx.update(grads, tx.init(grads))[0]
    {'a': tensor([-1.]), 'b': tensor([-0.1000])}
    """
    if not isinstance(transforms, Mapping):
        raise TypeError(f"`transforms` is {transforms!r}. Pass a dict from labels to stages.")
    stages = tuple([check_stage(f"transforms[{k!r}]", v) for k, v in transforms.items()])
    return Partition(stages, tuple(transforms), param_labels, mask_compatible_extra_args)


multi_transform = partition


@frozen
class SetToZero(BaseStage):
    properties = Properties(
        keeps_bound=True, keeps_updates=True, linear=True, skips_none=True, per_leaf=True
    )

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        leaves, spec = pytrees.flatten(updates)
        return pytrees.unflatten(spec, _leafwise.no_updates(leaves)), state


@factory
def set_to_zero() -> GradientTransformation:
    """Replace every update with zeros.

    >>> fo.set_to_zero().update([torch.ones(2)], fo.EmptyState())[0][0].any()
    tensor(False)
    """
    return SetToZero()


@factory
def identity() -> GradientTransformation:
    """Pass the updates on unchanged.

    >>> fo.identity().update([torch.ones(2)], fo.EmptyState())[0]
    [tensor([1., 1.])]
    """
    return Identity()


@frozen
class Identity(BaseStage):
    properties = TRANSPARENT

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        return updates, state


@factory
def freeze(mask: Any) -> GradientTransformation:
    """Zero the updates of the leaves that `mask` picks.

    Put it last in a chain: a later stage, such as weight decay, would move them again.

    >>> tx = fo.chain(fo.sgd(1.0), fo.freeze(fo.match("b")))
    >>> params = {"a": torch.ones(1), "b": torch.ones(1)}
    >>> fo.step(tx, params, params, tx.init(params))[0]
    {'a': tensor([0.]), 'b': tensor([1.])}
    """
    return Masked(SetToZero(), mask)


@frozen
class Selective(Partition):
    def _labels(self, tree: Tree) -> list[Any]:
        held = _masks.picks(self.labels, tree, "freeze_mask")
        return ["freeze" if hold else "train" for hold in held]


@factory
def selective_transform(
    optimizer: GradientTransformation, *, freeze_mask: Any
) -> GradientTransformation:
    """Train with `optimizer`, but hold still the leaves that `freeze_mask` picks.

    They get no state, no decay, and no share in a norm.

    >>> tx = fo.selective_transform(fo.sgd(1.0), freeze_mask={"a": False, "b": True})
    >>> params = {"a": torch.ones(1), "b": torch.ones(1)}
    >>> fo.step(tx, params, params, tx.init(params))[0]
    {'a': tensor([0.]), 'b': tensor([1.])}
    """
    stages = (check_stage("optimizer", optimizer), SetToZero())
    return Selective(stages, ("train", "freeze"), freeze_mask)
