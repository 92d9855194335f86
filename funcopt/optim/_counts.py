"""Each parameter's own count: the run's, less the steps that the parameter has missed."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from funcopt._base import compat, numerics, pytrees
from funcopt._base.compat.optim import aliases_of, writes_to
from funcopt._base.pytrees import Tree
from funcopt._core import Rule, describe
from funcopt._core.own_counts import Apart, Column
from funcopt._core.recipes import changed
from funcopt._core.reports import both
from funcopt.optim._table import Table
from funcopt.schedules._base import Schedule, value_at


class Counter(NamedTuple):
    """A count that bias corrections read: its path in the state, its key, and its parameters."""

    path: tuple[Any, ...]
    key: str
    names: tuple[Any, ...]


@describe(lags="counter", shown="counter", present="counter")
class Lags(NamedTuple):
    """A `Counter`'s vectors. `shown` has the counts that `optimizer.state` shows, if any."""

    lags: Tensor
    shown: Tensor | None
    present: Tensor


class Counts:
    """One counter during a step. Unless it `is_apart`, no leaf that steps has a lag."""

    def __init__(
        self,
        names: Sequence[Any],
        has: Sequence[bool],
        modes: Any,
        count: Tensor,
        *rest: Tensor,
    ) -> None:
        """`has` says which of the leaves `names` came with a gradient. `rest` is of `Lags`."""
        self._names, self._has, self.count = names, has, count
        self.is_apart, self._may_fill = modes
        self.is_needed = self.is_apart or (self._may_fill and not all(has))
        self._lags, self._present = rest
        self._stepped: dict[Any, Any] = {}

    def packed(self) -> tuple[Callable[..., "Counts"], Sequence[Tensor]]:
        make = functools.partial(Counts, self._names, self._has, (self.is_apart, self._may_fill))
        return make, (self._lags, self._present)

    def own(self) -> Tensor:
        """Before this step."""
        return (self.count - self._lags).clamp_min(0)

    def shared(self, rule: Rule, updates: Tree, named: Any) -> tuple[Apart, list[list[Any]]] | None:
        owners = _owners(updates)
        self._stepped |= dict.fromkeys(owners, False)
        self._stepped |= {n: True for n, x in zip(owners, pytrees.leaves(updates)) if x is not None}
        places = {name: i for i, name in enumerate(self._names)}
        if not (self.is_apart and places):
            return None
        own, run = numerics.safe_increment(self.own()), numerics.safe_increment(self.count)
        is_ours = type(rule).shared.__module__.startswith("funcopt.")
        if is_ours and not any(map(callable, compat.attributes(rule).values())):
            leaves, spec = pytrees.flatten(
                rule.shared(own, **named)
            )  # which works element by element
            rows = [list(x.unbind()) if isinstance(x, Tensor) and x.ndim else x for x in leaves]
        else:
            made = [_on_the_run(rule, run - x).shared(x, **named) for x in own.unbind()]
            each = list(map(pytrees.flatten, made))
            spec, columns = each[0][1], zip(*[leaves for leaves, _ in each])
            rows = [x[0] if _are_equal(x) else list(x) for x in columns]
        vectors = [x for x in rows if isinstance(x, list)]
        numbers = iter(range(len(vectors)))
        shared = [Column(next(numbers)) if isinstance(x, list) else x for x in rows]
        scalars = [[_tensor(x[places.get(name, 0)], own) for name in owners] for x in vectors]
        return Apart(pytrees.unflatten(spec, shared), len(vectors)), scalars

    def limit(self, tree: Tree, flags: Sequence[Any]) -> None:
        for name, flag in zip(_owners(tree), flags):
            if flag is not None and (was := self._stepped.get(name, True)) is not False:
                self._stepped[name] = flag if was is True else both(was, flag)

    def stepped(self, told: Tensor | None = None) -> Tensor:
        """Where a stage may fill in a gradient, only a rule can say that a leaf has not stepped."""
        if told is not None:
            self._present, self._stepped = told, dict(zip(self._names, self._has))
        rows = zip(self._names, self._has)
        flags = [self._stepped.get(name, has or self._may_fill) for name, has in rows]
        if all(map(operator.is_, flags, self._has)):
            return self._present
        triples = zip(flags, self._has, self._present.unbind())
        return torch.stack([x if flag is has else _like(flag, x) for flag, has, x in triples])

    def advanced(self, count: Tensor, old: Lags) -> Lags:
        """The vectors beside the new count. A wrapper may have started its stage afresh."""
        lags = self._lags + (count - self.count) * (1 - self.stepped())
        lags = torch.where(count < self.count, 0, lags)
        shown = None if old.shown is None else (count - lags).to(old.shown.dtype)
        return Lags(lags, shown, old.present)


def _owners(tree: Tree) -> list[Any]:
    return [path[0] if path else None for path in pytrees.key_paths(tree)]


def _are_equal(xs: Sequence[Any]) -> bool:
    return all([x is xs[0] or (not isinstance(x, Tensor) and x == xs[0]) for x in xs])


def _tensor(x: Any, like: Tensor) -> Tensor:
    wide = numerics.widest_dtype(like.device)
    return x if isinstance(x, Tensor) else numerics.as_scalar(x, wide, like.device)


def _like(flag: Any, x: Tensor) -> Tensor:
    return numerics.as_scalar(flag, x.dtype, x.device)


@dataclass(frozen=True)
class _Shifted(Schedule):
    schedule: Any
    lag: Tensor

    def __call__(self, count: Any, *rest: Any) -> Any:
        is_count = (
            isinstance(self.schedule, Schedule) or getattr(count, "dtype", None) == torch.int32
        )
        if rest or not is_count:
            return self.schedule(count, *rest)
        return value_at(self.schedule, count + self.lag)


def _on_the_run(rule: Rule, lag: Tensor) -> Rule:
    """A copy whose schedules read the run's count when they are given a leaf's.

    A function that is named `..._fn` is taken to be one of the slots' age.
    """
    schedules = {
        name: _Shifted(x, lag)
        for name, x in compat.attributes(rule).items()
        if isinstance(x, Schedule | functools.partial) or inspect.isfunction(x)
        if not name.endswith("_fn")
    }
    return changed(rule, **schedules) if schedules else rule  # type: ignore[no-any-return]


class Tally:
    """One counter between steps.

    Attributes:
        behind: For each parameter, whether it may have a lag. The host knows this with no wait.
        steps: The entries of `shown`, each as a tensor of its own.
    """

    def __init__(self, counter: Counter, lags: Tensor, count: Tensor, dtype: Any) -> None:
        self.counter, self.present = counter, Table(lags.shape, torch.int32, count.device)
        self.behind = (lags != 0).numpy() if lags.is_cpu else np.ones(len(lags), bool)
        lags = numerics.moved(lags, count.device, torch.int32)
        self._shown: Any = None if dtype is None else (count - lags).to(dtype)
        self.vectors = Lags(lags, None, self.present.tensor)
        self.steps: list[Tensor] = []
        self.given: Sequence[Any] = ()
        if (shown := self._shown) is not None:
            self.vectors = Lags(lags, shown.detach(), self.present.tensor)
            self._memory = shown.numpy() if shown.is_cpu else None
            # On the CPU each has its own storage, or pickle would save the vector for each.
            on_cpu = (from_dlpack(to_dlpack(x)) for x in shown.unbind())
            self.steps = list(on_cpu if shown.is_cpu else map(shown.__getitem__, range(len(shown))))

    def expect(self, present: Any, may_fill: bool, is_final: bool) -> bool:
        """Whether a leaf with a lag may step. Unless `is_final`, `present` is only a bound."""
        lags = self.vectors.lags
        behind = lags.numpy() != 0 if compat.is_readable(lags) else self.behind
        if is_final:
            self.present.write(present.copy())
            self.behind = behind | ~present
        return bool((behind & (present | may_fill)).any())

    def adopt(self) -> None:
        """torch counts in place, so whoever holds one of the `given` counts must see it advance."""
        free = {id(x) for x in self.given if type(x) is Tensor and not x.is_inference()}
        for i, (x, step) in enumerate(zip(self.given, self.steps)):
            if id(x) in free and (x.shape, x.dtype, x.device) == ((), step.dtype, step.device):
                free.remove(id(x))
                x.data, self.steps[i] = step, x
        self.given = ()

    def _values(self) -> Any:
        return writes_to(self._shown) if self._memory is None else self._memory.tobytes()

    def is_edited(self) -> bool:
        """Whether one of `steps` has been written to, or has been given other memory."""
        if self._shown is None:
            return False
        return self._values() != self._stamp[0] or aliases_of(self._shown) < self._stamp[1]

    def follow(self, new: Lags | None = None) -> None:
        """Go on from a step. One that cannot write in place gives the vectors new memory."""
        own: Any = self.vectors.shown
        latest: Any = own if new is None else new.shown
        if new is not None:
            self.vectors = Lags(new.lags, own, self.present.tensor)
        if own is not None:
            if latest.data_ptr() != self._shown.data_ptr():
                self._shown.copy_(latest)
                own.data = self._shown
            self._stamp = self._values(), aliases_of(self._shown)
