"""What a walk finds: the parts of a key, and the guards that keep it right."""

import operator
import weakref
from collections.abc import Callable
from types import NoneType
from typing import Any, NamedTuple

import torch

PLAIN = frozenset({NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device})


class Guard(NamedTuple):
    """`read()` gave `value`. `place` is how the code of `stage` spells it."""

    read: Callable[[], Any]
    value: Any
    place: str
    stage: Any

    def holds(self) -> bool:
        return (new := self.read()) is self.value or _same(new, self.value)


def _same(new: Any, old: Any) -> bool:
    kind = type(old)
    if new is old or kind is not type(new):
        return new is old
    if kind is tuple:
        is_as_long = len(new) == len(old)
        return is_as_long and (all(map(operator.is_, new, old)) or all(map(_same, new, old)))
    if kind is float:
        return bool(new.hex() == old.hex())
    return (kind in PLAIN or hasattr(kind, "__self__")) and bool(new == old)


class Identity:
    """Equal to another of the same object while that lives. It keeps it alive only if it must."""

    def __init__(self, x: Any) -> None:
        self._id, self.is_weak = id(x), type(x).__weakrefoffset__ != 0
        self._get: Any = weakref.ref(x) if self.is_weak else lambda: x

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        x = self._get()
        return x is not None and isinstance(other, Identity) and x is other._get()


class Findings:
    """What is known of a chain so far.

    Attributes:
        parts: Those of the key, in order.
        guards: What must hold for the key to stay right.
        draws: Guards on generators, from which others may draw, but not a trace.
        iterators: The place and stage of each from which traced code takes values.
        stale: By id, each stage whose trace can go stale, and the first reason found.
        attributes: Those that may be read of a leaf. Those in `optional` may be absent.
        shareable: Whether the key tells all, so that another chain may use the trace.
    """

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.guards: list[Guard] = []
        self.draws: list[Guard] = []
        self.iterators: list[tuple[str, Any]] = []
        self.stale: dict[int, tuple[Any, str]] = {}
        self.attributes: set[str] = set()
        self.optional: set[str] = set()
        self.shareable = True
        self._met: dict[int, tuple[int, Any]] = {}

    def meet(self, x: Any) -> None:
        """Put an object's class in the key, or its number if it has come before."""
        if id(x) in self._met:
            return self.parts.append(("again", self._met[id(x)][0]))
        self._met[id(x)] = len(self._met), x
        if not isinstance(x, type):
            self.meet(type(x))
        elif "<locals>" in x.__qualname__ and not issubclass(x, tuple):
            self.parts.append(x.__qualname__)  # made anew, it is known by what is read of it
            for base in x.__bases__:
                self.meet(base)
        else:
            self.by_identity(x)

    def by_identity(self, x: Any) -> None:
        self.parts.append(identity := Identity(x))
        self.shareable &= identity.is_weak or callable(x) or type(x) is object

    def watching(self, leaves: list[Any]) -> Callable[[list[Any]], bool] | None:
        """A test that other leaves have the attributes that may be read of these, if any may."""
        if not self.attributes:
            return None
        own = {name for x in leaves for name in getattr(x, "__dict__", ())}
        names = self.optional | (self.attributes & own)

        def read(leaves: list[Any]) -> tuple[Any, ...]:
            held = [(k, d) for k, x in enumerate(leaves) if (d := getattr(x, "__dict__", None))]
            return tuple([(k, name, d[name]) for k, d in held for name in names if name in d])

        found = read(leaves)
        return (lambda leaves: _same(read(leaves), found)) if names else None

    def lines(self) -> list[str]:
        """For `explain()`."""
        return [f"The trace of {x!r} can go stale: it {why}." for x, why in self.stale.values()]
