"""What each field of a state is. Checkpoints, guards, `Optimizer` and `tree.set` all read this."""

import copy
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar, get_args

from funcopt._base import checks, compat, pytrees
from funcopt._base.compat import registry

T = TypeVar("T", bound=type)
Kind: TypeAlias = Literal["slot", "counter", "record", "key", "setting", "shared", "inner"]

# By `stage_name` and field, since a checkpoint may hold a record that the loading chain has not.
_RECORDS: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class Field:
    """What one field of a state is, for `describe`.

    Attributes:
        kind: "slot" for a tensor for each parameter, "counter" for a count, "record" for a report
            that no step reads, "key" for a random key, "setting" for hyperparameters, "shared" for
            anything else that all leaves share, or "inner" for the states of wrapped stages.
        rewinds: Whether a step that a guard skips leaves the field as it was. False lets it
            advance, as the source of a noise that must never repeat has to.
        on_cpu: Keep a `Rule`'s counter on the CPU wherever the leaves are, so that `cond` on it
            runs one branch. Such a step cannot be captured in a CUDA graph.
        whole: Keep a `Rule`'s slot as `init_slot` made it, so a plain one is whole on every rank.
            Otherwise it is sharded along the axes that it shares with its leaf.
        spread: Spread a `Rule`'s slot over the ranks leaf by leaf: each is kept whole by the rank
            that works on that leaf, and never travels in a step. It suits a large slot of a rule
            that needs whole leaves, such as a covariance.
        exact: Keep a slot in floats under `compact`, as one that holds weights or a sum needs.
        unbiased: Nothing is divided by this slot, so few bits may round it to zero. Any other is
            rounded up to the smallest value, as a second moment must be.
        secret: A key of int32 words that is never saved or pickled, and is drawn anew on loading.
        raw: Whether it holds something of the gradients as they come in. Before or around a stage
            with a secret key, such a field is saved as zeros, or stops the saving if it is a
            wrapper's slot and is not zero. By default, records and wrappers' slots are raw.
        position: Say that a counter is the place in a window, which is 0 between windows.
        follows: A slot of a stage that `tracks_params` moves at each step that its state's counter
            counts, even if its leaf's gradient is None. `skips_none` then speaks only for the rest.

    >>> fo.Field("key", rewinds=False).rewinds
    False
    """

    kind: Kind
    rewinds: bool = field(default=True, kw_only=True)
    on_cpu: bool = field(default=False, kw_only=True)
    whole: bool = field(default=False, kw_only=True)
    exact: bool = field(default=False, kw_only=True)
    spread: bool = field(default=False, kw_only=True)
    unbiased: bool = field(default=False, kw_only=True)
    secret: bool = field(default=False, kw_only=True)
    raw: bool | None = field(default=None, kw_only=True)
    position: bool = field(default=False, kw_only=True)
    follows: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        checks.choice("kind", self.kind, get_args(Kind))
        checks.flag("rewinds", self.rewinds)
        checks.flag("whole", self.whole)
        checks.flag("exact", self.exact)
        checks.flag("follows", self.follows)
        checks.flag("unbiased", self.unbiased)
        if checks.flag("spread", self.spread) and self.whole:
            raise ValueError("A slot cannot be both `whole` and `spread`. Leave one out.")
        for name in ("on_cpu", "position"):
            if checks.flag(name, getattr(self, name)) and self.kind != "counter":
                raise ValueError(f"`{name}` is for a counter, not a {self.kind}. Leave it out.")
        if checks.flag("secret", self.secret) and self.kind != "key":
            raise ValueError(f"`secret` is for a key, not a {self.kind}. Leave it out.")
        if self.raw is not None:
            checks.flag("raw", self.raw)


class Stacked(Field):
    """Each leaf has several tensors like itself here, along a new first axis."""


class Added(Field):
    """A saved state may lack this field, which then loads as zeros."""


class Owed(Field):
    """A saved state may lack this field's vector under `flatten`, which then loads as zeros."""


class Tally(Field):
    """Each rank of an accumulation window holds its own part of this field's sum."""


class Summed(Field):
    """The same, but only while the window's gradients are not synced."""


class Skips(Field):
    """It counts the steps that a guard has skipped."""


SLOT, COUNTER, RECORD, KEY, SETTING, SHARED, INNER = [Field(kind) for kind in get_args(Kind)]


def describe(**fields: Field | Kind) -> Callable[[T], T]:
    """Decorate the `NamedTuple` class of a state, to say what its fields are.

    Each argument is a `Field`, or just its kind. A field that is left out is a slot, unless it has
    one of optax's names: `count` is a counter, `hyperparams` are settings, `rng_key` is a key,
    `mu` and `trace` (and torch's `exp_avg` and `momentum_buffer`) are `unbiased`, and
    a name that ends in `state` or `states` is an inner state if it holds named tuples.

    >>> from typing import NamedTuple
    >>> @fo.describe(step="counter", last_norm="record", seed=fo.Field("key", rewinds=False))
    ... class JitterState(NamedTuple):
    ...     step: torch.Tensor
    ...     last_norm: torch.Tensor
    ...     seed: torch.Tensor
    """
    given = {name: x if isinstance(x, Field) else Field(x) for name, x in fields.items()}

    def decorate(cls: Any) -> Any:
        if not (isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")):
            raise TypeError(f"`describe` got {cls!r}. Put it on a NamedTuple class.")
        if unknown := [name for name in given if name not in cls._fields]:
            raise ValueError(
                f"{cls.__name__} has no field {pytrees.some(unknown)}. Pick from {cls._fields}."
            )
        cls._described = {**getattr(cls, "_described", {}), **given}  # type: ignore[attr-defined]
        if followers(cls) and not fields_of(cls, "counter"):
            raise ValueError(f"{cls.__name__} has a slot that `follows`. Give it a counter too.")
        registry.name_for_export(cls)
        _RECORDS.update((stage_name(cls), n) for n, x in given.items() if x.kind == "record")
        if any(x.secret or x.kind == "inner" for x in given.values()):
            for name, method in {"__reduce__": _reduce, **COPIES}.items():
                if name not in vars(cls):
                    setattr(cls, name, method)
        return cls

    return decorate


def last_optional(make: Callable[[Any], Any], like: str) -> Callable[[T], T]:
    """Let a state be unpickled without its last field, which is then made from the field `like`."""

    def decorate(cls: Any) -> Any:
        whole, size, place = cls.__new__, len(cls._fields), cls._fields.index(like)

        @functools.wraps(whole)
        def new(own: type, *fields: Any, **named: Any) -> Any:
            if len(fields) == size - 1 and not named:
                return whole(own, *fields, make(fields[place]))
            return whole(own, *fields, **named)

        cls.__new__ = staticmethod(new)
        return cls

    return decorate


def _reduce(state: Any) -> Any:
    from funcopt._base import secrecy  # which reads descriptions

    return secrecy.reduce(state)


# For a class whose pickles leave something out. Without these, its copies would too.
COPIES: dict[str, Any] = {
    "__copy__": lambda state: state._make(state),
    "__deepcopy__": lambda state, memo: state._make([copy.deepcopy(x, memo) for x in state]),
}


UNBIASED = Field("slot", unbiased=True)
_FIRST_MOMENTS = dict.fromkeys(("mu", "trace", "exp_avg", "momentum_buffer"), UNBIASED)
_OPTAX_NAMES = {"count": COUNTER, "hyperparams": SETTING, "rng_key": KEY, **_FIRST_MOMENTS}


def field_of(cls: type, name: str) -> Field:
    described = getattr(cls, "_described", {})
    if name in described:
        return described[name]
    return INNER if name.endswith(("state", "states")) else _OPTAX_NAMES.get(name, SLOT)


@compat.constant_result
def fields_of(cls: Any, *kinds: Kind) -> tuple[str, ...]:
    """The names of the fields of these kinds. Unlike `field_of`, it can be compiled."""
    return tuple(name for name in getattr(cls, "_fields", ()) if field_of(cls, name).kind in kinds)


@compat.constant_result
def never_rewound(cls: type) -> tuple[str, ...]:
    return tuple(name for name in getattr(cls, "_fields", ()) if not field_of(cls, name).rewinds)


@compat.constant_result
def secrets_of(cls: Any) -> tuple[str, ...]:
    return tuple(name for name, x in getattr(cls, "_described", {}).items() if x.secret)


@compat.constant_result
def positions(cls: type) -> tuple[str, ...]:
    return tuple(name for name in getattr(cls, "_fields", ()) if field_of(cls, name).position)


@compat.constant_result
def followers(cls: type) -> tuple[str, ...]:
    described = getattr(cls, "_described", {})
    return tuple(name for name, x in described.items() if x.follows)


@compat.constant_result
def is_of_guard(cls: type) -> bool:
    return any(isinstance(field_of(cls, name), Skips) for name in getattr(cls, "_fields", ()))


@compat.constant_result
def is_on_cpu(cls: type, name: str) -> bool:
    return field_of(cls, name).on_cpu


@compat.constant_result
def is_whole(cls: type, name: str) -> bool:
    return field_of(cls, name).whole


@compat.constant_result
def is_unbiased(cls: type, name: str) -> bool:
    return field_of(cls, name).unbiased


def stage_name(cls: type) -> str:
    """What checkpoints call the stage that has this class of state."""
    name = cls.__name__.removesuffix("State").strip("_") or "custom"
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def is_known_record(stage: str, name: str) -> bool:
    return (stage, name) in _RECORDS


def only_records(state: Any) -> bool:
    """Whether no step reads anything in this state."""
    below = pytrees.children(state)
    if below is None:
        return state is None
    records = fields_of(type(state), "record") if pytrees.is_named_tuple(state) else ()
    return all([key in records or only_records(child) for key, child in zip(below[0], below[1])])


def leaves_of_kind(state: Any, kind: Kind) -> list[Any]:
    """The leaves of all fields of this kind, in a state and the states within it."""
    nodes = pytrees.named_tuples(state)
    return pytrees.leaves([getattr(x, name) for x in nodes for name in fields_of(type(x), kind)])
