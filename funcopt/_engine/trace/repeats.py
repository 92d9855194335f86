"""A short way for a per-element operation that has been traced before, on another leaf."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from funcopt._base.compat.engine import mutates
from funcopt._core import samples
from funcopt._core.functionalize import is_stale
from funcopt._engine.ir.graph import Op, Value
from funcopt._engine.trace.operations import Lowered, Operations
from funcopt._engine.trace.proxies import Proxy, proxy

_PLAIN = bool, int, float, type(None), torch.dtype, torch.device, torch.layout

_broadcast = functools.lru_cache(maxsize=1024)(lambda *xs: torch.Size(np.broadcast_shapes(*xs)))


class Repeats:
    """`trace(op, args, kwargs)` is the long way, which all values that `is_special` must take."""

    def __init__(
        self, operations: Operations, trace: Callable[..., Any], is_special: Callable[..., Any]
    ) -> None:
        self._operations, self._trace, self._is_special = operations, trace, is_special
        self._lowered: dict[Any, tuple[Lowered, torch.device]] = {}
        self._done: dict[Any, Value] = {}

    def __call__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        key: Any = [op, *kwargs]
        values: list[Value] = []
        for x in (*args, *kwargs.values()):
            if type(x) in _PLAIN:
                key.append(repr(x))
            elif (
                type(x) is Proxy and x.is_contiguous() and not (is_stale(x) or self._is_special(x))
            ):
                values.append(value := x.value)
                key += (
                    value.dtype,
                    value.device,
                    not value.shape,
                    value.literal,
                    values.index(value),
                )
            else:
                return self._trace(op, args, kwargs)
        if (known := self._lowered.get(key := tuple(key))) is None:
            return self._learn(key, values, self._trace(op, args, kwargs))
        if (use := (key, *values)) not in self._done:
            shape = _broadcast(*[value.shape for value in values])
            self._done[use] = self._operations.lone(known[0], values, shape, known[1])
        return proxy(self._done[use])

    def _learn(self, key: Any, values: list[Value], made: Any) -> Any:
        is_new = type(made) is Proxy and made.storage_ is None and made.value.op is Op.MAP
        if is_new and values and made.is_contiguous() and samples.is_pointwise(key[0]):
            call = made.value.arg[0]
            if call.recipe and call.recipe[1] == values and not mutates(key[0]):
                places = [values.index(x) for x in call.subgraph.captured]
                self._lowered[key] = Lowered(call.subgraph, places, call.recipe[0]), made.device
                self._done[key, *values] = made.value
        return made
