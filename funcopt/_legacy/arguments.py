"""Arguments that a factory gained after `Optimizer` had saved checkpoints of it.

A group's options are keys of the checkpoint, which can never gain one. So such an argument is an
option only where the user names it.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

from funcopt._stages.adam import adamw
from funcopt._stages.decay import add_decayed_weights
from funcopt._stages.muon import muon, scale_by_muon
from funcopt._stages.shampoo import shampoo
from funcopt._stages.soap import soap

_LATER: list[tuple[Any, tuple[str, ...]]] = [
    (adamw, ("cautious_decay",)),
    (add_decayed_weights, ("cautious",)),
    (soap, ("shard_state",)),
    (shampoo, ("shard_state",)),
    (muon, ("ns_dtype", "debias")),
    (scale_by_muon, ("ns_dtype", "debias")),
]


class Narrowed:
    """`whole`, with a signature that lacks some arguments."""

    _traced_fields = ("whole",)

    def __init__(self, whole: Callable[..., Any], hidden: Collection[str]) -> None:
        self.whole, self.__name__ = whole, getattr(whole, "__name__", str(whole))
        signature = inspect.signature(whole)
        kept = [p for p in signature.parameters.values() if p.name not in hidden]
        self.__signature__ = signature.replace(parameters=kept)

    def __call__(self, **arguments: Any) -> Any:
        return self.whole(**arguments)


def narrowed(make: Callable[..., Any], named: Collection[str]) -> Callable[..., Any]:
    """The factory without its later arguments, apart from those that are `named`."""
    base = make.func if isinstance(make, functools.partial) else make
    later = [
        name for fn, names in _LATER if inspect.unwrap(fn) is inspect.unwrap(base) for name in names
    ]
    hidden = [name for name in later if name not in named]
    return Narrowed(make, hidden) if hidden else make


def whole(make: Callable[..., Any]) -> Callable[..., Any]:
    return make.whole if isinstance(make, Narrowed) else make
