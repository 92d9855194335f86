"""Stepping only the rows that a sparse gradient holds, and which chains can do that."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._base.rows import as_matrix
from funcopt._core import GradientTransformation, MaskedNode
from funcopt._core.combine import Identity, SetToZero
from funcopt._core.dispatch import eager
from funcopt._core.gathered import Fix
from funcopt._core.properties import TRANSPARENT
from funcopt._core.protocol import Context, check_stage
from funcopt._core.recipes import factory, frozen
from funcopt._core.sparse import Tables
from funcopt._core.window_rows import Window
from funcopt._core.wrapper import Visit, Wrapper, rebuilt, visits
from funcopt._stages.clipping import Clip, ClipByGlobalNorm
from funcopt._stages.rounding import CompensateRounding, RoundStochastically
from funcopt._stages.scaling import Scale, ScaleByRate
from funcopt._stages.wrappers.accumulate import Accumulate, AccumulateState, flushed
from funcopt._stages.wrappers.compact import Compact
from funcopt._stages.wrappers.guard import ApplyIfFinite
from funcopt._stages.wrappers.inject import Injected
from funcopt._stages.wrappers.loss_scale import DynamicLossScale
from funcopt._stages.wrappers.norms import TrackNorms, TrackNormsState
from funcopt._stages.wrappers.spikes import SkipSpikes

_GUARDS = ApplyIfFinite, SkipSpikes
# To these, a row that is absent and a row of zeros are the same, so they may stand anywhere.
_ANYWHERE = (
    *(Clip, ClipByGlobalNorm, Scale, ScaleByRate, Identity, SetToZero),
    *(CompensateRounding, RoundStochastically),
    *(*_GUARDS, DynamicLossScale, Accumulate, TrackNorms, Injected),
)
_DENSE = "or build the embedding with sparse=False."
_TRIED, _AMONG = 3, 130  # rows; a rule may spare small matrices


class LazyTables(Tables):
    """It admits only what is known to be right, or passes a trial."""

    def __init__(self, tx: GradientTransformation) -> None:
        super().__init__(tx)
        stages = tx._walk()
        self._every = {x.every for x in stages if isinstance(x, Accumulate)}
        self._has_norms = any(isinstance(x, TrackNorms) for x in stages)

    def refusal(self, tx: Any, params: Tree, state: Tree, index: int) -> str | None:
        path, within, is_taken, has_guard = (
            pytrees.key_paths(params)[index],
            set[int](),
            False,
            False,
        )
        every = _visits(tx, params, state)
        own = [x for x in every if x.leaves is None or path in x.leaves]
        for visit in own:
            stage = visit.stage
            within ^= {id(stage)} if isinstance(stage, SparseRows) else set()
            has_guard |= isinstance(stage, _GUARDS)
            if isinstance(stage, SparseRows) or getattr(stage, "_takes_rows", False):
                is_taken = True
            elif isinstance(stage, Accumulate) and (why := self._window_refusal(stage, has_guard)):
                return f"{stage!r} {why}, or call backward() several times, which adds them up."
            elif isinstance(stage, TrackNorms) and not _sees_all(state, params):
                return "track_norms sees only some leaves. Put it round the whole chain."
            elif isinstance(stage, Compact):
                return f"compact state is not kept by rows. Give the table 32-bit state, {_DENSE}"
            elif isinstance(stage, _ANYWHERE) or _only_routes(stage):
                pass
            elif not (within or stage._children()):
                return f"{stage!r} is outside sparse_rows. Put it inside, {_DENSE}"
            elif stage._children() or not _is_per_row(stage, params, index):
                return (
                    f"{stage!r} cannot step some rows without the others. Use `partition` to give "
                    f"the table rules that work on each element or row, such as adam, {_DENSE}"
                )
            has_guard &= not isinstance(stage, Accumulate)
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

    def windows(self, state: Tree, extra: dict[str, Any]) -> dict[int, Window]:
        found: dict[int, Window] = {}
        for x in _states(state, AccumulateState) if self._every else ():
            closes = bool(flushed(x.mini_step >= min(self._every) - 1, extra.get("flush")))
            kinds = [Window(int(x.gradient_step), is_seen, closes) for is_seen in (False, True)]
            found |= {id(y): kinds[k] for y, k in zip(pytrees.leaves(x.acc_grads), x.seen.tolist())}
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


@torch.no_grad()
def _is_per_row(stage: Any, params: Tree, index: int) -> bool:
    """Whether rows get the same updates among others as beside a row of zeros, which gets none."""
    leaves, spec = pytrees.flatten(params)
    table, stated = leaves[index], stage._known
    shape, dtype = (_AMONG, *table.shape[1:]), numerics.working_dtype(table.dtype)

    def sample(step: int, length: int) -> Tree:
        x = torch.arange(math.prod(shape), device=table.device).add(step).square().cos().view(shape)
        x[_TRIED:] *= 0 if length < _AMONG else 100
        own = x[:length].to(dtype)
        return pytrees.unflatten(
            spec, [own if i == index else MaskedNode() for i in range(len(leaves))]
        )

    def run(length: int) -> Tensor:
        state, found = stage._init(weights := sample(0, length)), []
        for x in pytrees.leaves(state) if length < _AMONG else ():
            if isinstance(x, Tensor) and x.shape[:1] == (length,):
                x[_TRIED:] = 0
        extra = dict.fromkeys(stage._own_extras(), torch.ones((), device=table.device))
        for step in range(1, 4):
            moves, state = stage._run(sample(step, length), state, weights, Context(extra))
            found += pytrees.leaves(moves)
        return torch.stack(found)

    if stated.tracks_params or stated.fills_none or stated.accumulates:
        return False
    try:
        with torch.random.fork_rng(devices=[]), eager():
            alone, among = run(_TRIED + 1), run(_AMONG)
    except Exception:  # If it cannot be tried, it is not known.
        return False
    is_same = torch.allclose(alone[:, :_TRIED], among[:, :_TRIED], rtol=1e-4, atol=0)
    return is_same and not alone[:, _TRIED:].any()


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
            a guard, a loss scale, `accumulate` and `track_norms` may be inside it or outside.

    >>> tx, params = fo.sparse_rows(fo.adamw(0.1, weight_decay=1.0)), [torch.ones(3, 1)]
    >>> grads = [torch.tensor([[0.0], [5.0], [0.0]]).to_sparse(1)]
    >>> fo.step(tx, params, grads, tx.init(params))[0][0].T
    tensor([[1.0000, 0.8000, 1.0000]])
    """
    Tables.exist = True
    return SparseRows(check_stage("inner", inner))
