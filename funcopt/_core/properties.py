"""What a stage says about itself, for the code that combines, checks and drives stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, get_args

from funcopt._base import checks

Source: TypeAlias = Literal["loss", "objective", "gradients", "curvature"]

PROMISES = ("keeps_bound", "keeps_updates", "read_only", "linear")  # None says nothing
_OF_ALL = ("skips_none", "per_leaf")  # a chain has it if all its stages do
_OF_ANY = (
    "needs_sum",
    "comes_last",
    "tracks_params",
    "accumulates",
    "guards",
    "unscales",
    "sees_rounding",
    "fills_none",
    "differs_by_rank",
    "calls_user_code",
)
_OPTAX_EXTRAS: dict[str, Source] = {
    "value_fn": "objective",
    "grad_fn": "gradients",
    "obj_fn": "curvature",
}


@dataclass(frozen=True, kw_only=True)
class Properties:
    """What a stage is. Every stage has these as `properties`, and a wrapper passes its stages' on.

    A `Rule` states them in a class attribute of that name, and a `GradientTransformation` in an
    argument. They are taken on trust. Where a promise is needed, a stage that does not make it is
    refused.

    Attributes:
        keeps_bound: It never moves two sums of gradients further apart in the 2-norm, and keeps
            nothing of them for a later step. So it may come before `privacy.add_noise`.
        keeps_updates: It passes each update on as it is, or replaces it by one that lands the
            parameter exactly, such as zero. So it may come after `compensate_rounding`.
        read_only: It passes each update on as it is. So it may come after `average_weights`. That
            implies `keeps_updates` and `linear`.
        linear: Its updates scale with its gradients, and it hides no overflow. So it may come
            before `dynamic_loss_scale`.
        reads: What it reads beyond the updates and parameters: "loss" for any value from the data,
            "objective" if it calls the loss at other points, "gradients" if it takes gradients of
            its own and steps on those, and "curvature" for second derivatives. None infers that
            from its extras: the last three from `value_fn`, `grad_fn` and `obj_fn`, and the first
            from any other. `()` says that its extras hold nothing of the data.
        needs_sum: It adds noise to a sum of clipped gradients, so all before it must keep the
            bound, and none after it may read the data.
        comes_last: It is only right on the final update, so all after it must keep the updates.
        tracks_params: It is `read_only`, and keeps in its state where the updates take the
            parameters, as `average_weights` does. All after it must be `read_only`, and its state
            stands still when a stage before it takes no step.
        accumulates: It is a window: it holds gradients back, and steps once in several calls.
        guards: It is a guard: it may skip a step.
        stepped: How a window or a guard reports a step: a function of its state before and after
            a call, which returns a 0-d bool tensor. If it has none, it has stepped when any update
            that it returns is not zero.
        unscales: It takes a loss scale off the gradients, so all before it must be `linear`.
        sees_rounding: It must see 16-bit weights in their own dtype, so `flatten` does not widen
            them. With `comes_last`, it is a rounding stage.
        rounds_while: The name of a flag under which it rounds 16-bit weights itself. A chain that
            ends in a rounding stage turns that off.
        squares: The slots that hold squares and are divided by under a root, which `compact` gives
            more range. None takes `nu`, `nu_max` and torch's names of second moments.
        fills_none: It gives an update even to a leaf with no gradient.
        skips_none: All that a `Stage` does with such a leaf is leave it out, as a `Rule` does.
            `fuse` can then serve every pattern of None gradients from one trace.
        per_leaf: A `Stage` treats each leaf apart, as a `Rule` does, and no gradient changes what
            its leaves share. So it may run with `in_backward=True`.
        differs_by_rank: Ranks with equal gradients get different updates from it.
        calls_user_code: Part of it runs as written under `fuse`. This is found out by itself.
        rate: The name of its learning rate, which `Optimizer` shows in `param_groups` for torch's
            schedulers to drive. It is an attribute of a `Rule`, which then gets a 0-d tensor in
            place of a number. Of a `GradientTransformation`, it is a field of the state that
            holds a 0-d tensor.
        follows_rate: The name of an attribute that repeats the rate of the stage before or inside
            it. `Optimizer` keeps the two equal.
        replicas: A process group whose ranks hold equal plain tensors, as under DDP. They share
            out a `Rule`'s leaves, which pays if it multiplies or factorises matrices.
        shards_state: With `replicas`, only a leaf's rank keeps its `spread` slots, as on DTensors.
            All the ranks must then call `state_dict`.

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
    read_only: bool | None = None
    linear: bool | None = None
    reads: tuple[Source, ...] | None = None
    needs_sum: bool = False
    comes_last: bool = False
    tracks_params: bool = False
    accumulates: bool = False
    guards: bool = False
    stepped: Callable[[Any, Any], Any] | None = None
    unscales: bool = False
    sees_rounding: bool = False
    rounds_while: str | None = None
    squares: tuple[str, ...] | None = None
    fills_none: bool = False
    skips_none: bool = False
    per_leaf: bool = False
    differs_by_rank: bool = False
    calls_user_code: bool = False
    rate: str | None = None
    follows_rate: str | None = None
    replicas: Any = None
    shards_state: bool = False

    def __post_init__(self) -> None:
        checks.process_group("replicas", self.replicas)
        checks.flag("shards_state", self.shards_state)
        for name in (*PROMISES, *_OF_ALL, *_OF_ANY):
            value = getattr(self, name)
            if not (isinstance(value, bool) or (value is None and name in PROMISES)):
                object.__setattr__(self, name, checks.flag(name, value))
        if self.squares is not None and not isinstance(self.squares, tuple):
            raise TypeError(f"`squares` is {self.squares!r}. Pass a tuple of slots' names.")
        for name in ("rate", "follows_rate", "rounds_while"):
            value = getattr(self, name)
            if value is not None and not isinstance(value, str):
                raise TypeError(f"`{name}` is {value!r}. Pass the name under which it is kept.")
        if self.stepped is not None:
            checks.function("stepped", self.stepped)
        if self.reads is not None:
            given = self.reads if isinstance(self.reads, (tuple, list)) else (self.reads,)
            sources = [checks.choice("reads", x, _SOURCES) for x in given]
            object.__setattr__(self, "reads", tuple(sources))
        if self.tracks_params and self.read_only is None:
            object.__setattr__(self, "read_only", True)
        for name in ("keeps_updates", "linear") if self.read_only else ():
            if getattr(self, name) is None:
                object.__setattr__(self, name, True)


_SOURCES = get_args(Source)

UNSTATED = Properties()
RESHAPES = Properties(keeps_bound=False, keeps_updates=False)
WATCHES = Properties(keeps_bound=True, read_only=True)
TRANSPARENT = Properties(keeps_bound=True, read_only=True, skips_none=True, per_leaf=True)


def check_properties(name: str, value: object) -> Properties:
    if not isinstance(value, Properties):
        raise TypeError(f"`{name}` is {value!r}. Pass a funcopt.Properties(...).")
    return value


def read_through(extras: Sequence[str]) -> tuple[Source, ...] | None:
    """What a stage with extras of these names is taken to read."""
    return tuple([_OPTAX_EXTRAS.get(name, "loss") for name in extras]) or None


def combined(parts: Sequence[Properties], follows_rate: str | None = None) -> Properties:
    """The properties of stages that all run. What names a stage's own parts is left out."""
    fields: dict[str, Any] = {name: _all([getattr(p, name) for p in parts]) for name in PROMISES}
    fields.update({name: all([getattr(p, name) for p in parts]) for name in _OF_ALL})
    fields.update({name: any([getattr(p, name) for p in parts]) for name in _OF_ANY})
    fields["read_only"] = bool(fields["read_only"])  # or one stage's tracking would imply it
    reads = tuple([x for x in _SOURCES if any([x in (p.reads or ()) for p in parts])])
    return Properties(**fields, reads=reads, follows_rate=follows_rate)


def amended(known: Properties, given: Properties) -> Properties:
    """`given`, and what is known where it says nothing. So no promise makes a need go away."""
    unsaid = [name for name in (*PROMISES, "reads", "stepped") if getattr(given, name) is None]
    needs = [name for name in _OF_ANY if getattr(known, name)]
    return replace(given, **{name: getattr(known, name) for name in (*unsaid, *needs)})


def _all(promises: list[bool | None]) -> bool | None:
    return False if False in promises else None if None in promises else True
