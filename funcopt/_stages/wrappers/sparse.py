"""Stepping only the rows that a sparse gradient holds, and which chains can do that."""

import functools
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._base.rows import as_matrix
from funcopt._core import GradientTransformation
from funcopt._core.combine import Identity, SetToZero
from funcopt._core.gathered import Fix
from funcopt._core.properties import TRANSPARENT
from funcopt._core.protocol import Context, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._core.sparse import Tables
from funcopt._core.window_rows import Window
from funcopt._core.wrapper import Visit, Wrapper, rebuilt, visits
from funcopt._stages.clipping import Clip, ClipByGlobalNorm
from funcopt._stages.constraints import ZeroNans
from funcopt._stages.rounding import CompensateRounding, RoundStochastically
from funcopt._stages.scaling import Scale, ScaleByRate
from funcopt._stages.wrappers.accumulate import Accumulate, AccumulateState, as_count, flushed
from funcopt._stages.wrappers.compact import Compact
from funcopt._stages.wrappers.guard import ApplyIfFinite
from funcopt._stages.wrappers.inject import Injected
from funcopt._stages.wrappers.loss_scale import DynamicLossScale
from funcopt._stages.wrappers.norms import TrackNorms, TrackNormsState
from funcopt._stages.wrappers.row_trial import why_not_by_rows
from funcopt._stages.wrappers.spikes import SkipSpikes

_GUARDS = ApplyIfFinite, SkipSpikes
# To these, a row that is absent and a row of zeros are the same, so they may stand anywhere.
_ANYWHERE = (
    *(Clip, ClipByGlobalNorm, Scale, ScaleByRate, Identity, SetToZero, ZeroNans),
    *(CompensateRounding, RoundStochastically),
    *(*_GUARDS, DynamicLossScale, Accumulate, TrackNorms, Injected),
)
_WHOLE = "Put it round the whole chain, or pass an optimizer track_norms=True."
_DENSE = "or build the embedding with sparse=False."


class LazyTables(Tables):
    """It admits only what is known to be right, or passes a trial."""

    def __init__(self, tx: GradientTransformation) -> None:
        super().__init__(tx)
        stages = tx._walk()
        self._windows = [x for x in stages if isinstance(x, Accumulate)]
        self._every = {x.every for x in self._windows}
        self._elementwise: set[Any] = set()  # such stages as have passed, for any table of a dtype
        self._has_norms = any(isinstance(x, TrackNorms) for x in stages)

    def refusal(self, tx: Any, params: Tree, state: Tree, index: int) -> str | None:
        path, table = pytrees.key_paths(params)[index], pytrees.leaves(params)[index]
        within: dict[int, Any] = {}  # a wrapper is visited before its stages, and after them
        is_taken = False
        for place, visit in enumerate(_visits(tx, params, state)):
            if visit.leaves is not None and path not in visit.leaves:
                continue
            if isinstance(stage := visit.stage, Wrapper) and within.pop(id(stage), None) is None:
                within[id(stage)] = stage
            has_guard, is_inside = (
                any(isinstance(x, kind) for x in within.values()) for kind in (_GUARDS, SparseRows)
            )
            if isinstance(stage, SparseRows) or getattr(stage, "_takes_rows", False):
                is_taken = True
            elif isinstance(stage, Accumulate) and (why := self._window_refusal(stage, has_guard)):
                return f"{stage!r} {why}, or call backward() several times, which adds them up."
            elif isinstance(stage, TrackNorms) and not _sees_all(state, params):
                return f"track_norms sees only some leaves. {_WHOLE}"
            elif isinstance(stage, Compact):
                return f"compact state is not kept by rows. Give the table 32-bit state, {_DENSE}"
            elif _has_row_factors(stage, table):
                return f"a factor has a value for each row. Scale the gradient by it, {_DENSE}"
            elif isinstance(stage, _ANYWHERE) or _only_routes(stage):
                pass
            elif not (is_inside or stage._children()):
                return f"{stage!r} is outside sparse_rows. Put it inside, {_DENSE}"
            elif (key := (place, type(stage), table.dtype)) in self._elementwise:
                pass
            elif why := why_not_by_rows(stage, params, index):
                return (
                    f"{stage!r} cannot step some rows without the others: {why}. Use `partition` "
                    f"to give the table rules on each element or row, such as adam, {_DENSE}"
                )
            elif getattr(stage, "elementwise", None):
                self._elementwise.add(key)
        if set(tx._known.reads or ()) - {"loss"}:
            return f"a stage calls the loss on all the parameters. Leave that out, {_DENSE}"
        return None if is_taken else f"no sparse_rows gets it. Put its stages into one, {_DENSE}"

    def _window_refusal(self, window: Accumulate, has_guard: bool) -> str | None:
        if has_guard:
            return "has a guard outside it. Put guards inside"
        if window.group is not None and window.synced is None:
            return "would add up whole tables over `group`. Let DDP join them, with synced='mean'"
        if len(self._every) > 1 or window.inner._windows():
            return "is one of several windows. Keep to one"
        return None

    def check_masks(self, tx: Any, params: Tree, parts: Tree, state: Tree) -> None:
        if [x.leaves for x in _visits(tx, params, state)] != [
            x.leaves for x in _visits(tx, parts, state)
        ]:
            raise ValueError(
                "A mask or a label depends on the size of a table with a sparse gradient, but a "
                "step shows it only some of the rows. Go by names or by `ndim`, as `match` does."
            )

    def windows(self, state: Tree, extra: dict[str, Any]) -> dict[int, tuple[Window, int]]:
        found: dict[int, tuple[Window, int]] = {}
        for x in _states(state, AccumulateState) if self._every else ():
            closes = bool(flushed(x.mini_step >= min(self._every) - 1, extra.get("flush")))
            count = extra.get("count")
            is_empty = count is not None and not as_count(count, x.window_count) > 0
            adds = not is_empty or any(x._may_be_synced() for x in self._windows)
            window = Window(
                int(x.gradient_step), not x.mini_step, closes, adds, x.seen, x.seen.tolist()
            )
            found |= {id(y): (window, k) for k, y in enumerate(pytrees.leaves(x.acc_grads))}
        return found

    def fixes(self, state: Tree, tables: dict[int, Tensor]) -> dict[int, Fix]:
        if not self._has_norms:
            return {}
        norms = {i: _norm(x) for i, x in tables.items()}
        records = [x.param_norms for x in _states(state, TrackNormsState)]
        return {id(x): functools.partial(_with_norms, norms, x.clone()) for x in records}


def _states(state: Tree, kind: type) -> list[Any]:
    """Those of one kind. It is quicker than `named_tuples`, for a walk at each step."""
    if isinstance(state, dict):
        state = [x for x in state.values() if not isinstance(x, Tensor)]
    below = state if isinstance(state, list | tuple) else ()
    return [state] * isinstance(state, kind) + [y for x in below for y in _states(x, kind)]


def _visits(tx: Any, params: Tree, state: Tree) -> list[Visit]:
    built = rebuilt(tx, lambda x: x._as_built(state) if hasattr(x, "_as_built") else x)
    return visits(built, params)


def _only_routes(stage: Any) -> bool:
    return isinstance(stage, Wrapper) and stage._before == stage._after == TRANSPARENT


def _has_row_factors(stage: Any, table: Tensor) -> bool:
    own = [x for x in vars(stage).values() if isinstance(x, Tensor)]
    return isinstance(stage, _ANYWHERE) and any(x.ndim >= table.ndim and len(x) > 1 for x in own)


def _sees_all(state: Tree, params: Tree) -> bool:
    count = len(pytrees.leaves(params))
    return all(len(x.param_norms) == count for x in _states(state, TrackNormsState))


def _norm(table: Tensor) -> Tensor:
    by_row = torch.linalg.vector_norm(as_matrix(table.detach()), dim=1)
    return torch.linalg.vector_norm(numerics.widen(by_row))


def _with_norms(of_tables: dict[int, Tensor], old: Tensor, new: Tensor) -> Tensor:
    """A step records the norm of the weights that it sees. One that was undone records nothing."""
    found = new.clone()
    for i, norm in of_tables.items():
        is_new = (new[i] != old[i]) | (old[i] == 0)
        found[i] = torch.where(is_new, numerics.moved(norm, old.device, old.dtype), old[i])
    return found


@frozen
class SparseRows(Wrapper):
    """It only says which stages may be lazy. Whoever takes the step gives them the rows."""

    inner: GradientTransformation
    State = object
    elementwise = True
    _before = TRANSPARENT
    _tables = LazyTables

    def _init(self, params: Tree) -> Tree:
        return self.inner._init(params)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        return ctx.run(self.inner, updates, state, params)


@factory
def sparse_rows(inner: GradientTransformation) -> GradientTransformation:
    """Let `inner` take sparse gradients, and step only the rows that they hold.

    The other rows and their state stay as they are: no momentum or decay moves them. A dense
    gradient steps as it would without this, and the state is `inner`'s own. It works through
    `step`, `fuse` and `Optimizer`, but not `update`. Only a step in place avoids copying the table.

    Args:
        inner: A chain whose rules work on each element or each row, such as `adam`. A global clip,
            a guard, a loss scale, `accumulate` and `track_norms` may be inside it or outside. With
            `accumulate`, a guard goes inside the window.

    >>> tx, params = fo.sparse_rows(fo.adamw(0.1, weight_decay=1.0)), [torch.ones(3, 1)]
    >>> grads = [torch.tensor([[0.0], [5.0], [0.0]]).to_sparse(1)]
    >>> fo.step(tx, params, grads, tx.init(params))[0][0].T
    tensor([[1.0000, 0.8000, 1.0000]])
    """
    Tables.exist = True
    return SparseRows(check_stage("inner", inner))
