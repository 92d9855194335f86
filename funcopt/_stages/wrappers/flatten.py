"""Running a stage on all the leaves as one vector."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.descriptions import fields_of, positions
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import vectors
from funcopt._core import GradientTransformation, narrow, reports
from funcopt._core.protocol import Context, check_stage
from funcopt._core.recipes import changed, factory, frozen
from funcopt._core.wrapper import Visit, Wrapper, repacked_visits
from funcopt._distributed import layout as _layout
from funcopt._stages.common import as_gradients
from funcopt._stages.rounding import with_carry
from funcopt.tree import _leafwise

_REASON = "flatten copies the leaves into one vector and back"


def _joined(column: Sequence[Any], like: Sequence[Any]) -> Tensor:
    """One vector of the leaves that can be trained, with zeros for those that are None."""
    parts = [
        torch.zeros(p.numel(), dtype=numerics.working_dtype(p.dtype), device=p.device)
        if x is None
        else numerics.promote(_layout.gather(x)).reshape(-1)
        for x, p in zip(column, like)
        if numerics.is_inexact(p)
    ]
    device = numerics.device_of(parts)
    return torch.cat([numerics.moved(x, device) for x in parts]) if parts else torch.zeros(0)


def _split(vector: Tensor, sizes: list[int], grads: Sequence[Any]) -> list[Any]:
    def leaf(part: Tensor, grad: Tensor) -> Tensor:
        part = numerics.moved(part if grad.is_complex() else part.real, grad.device, grad.dtype)
        return _layout.scatter(part.reshape(grad.shape), _layout.layout_of(grad))

    return [None if g is None else leaf(x, g) for x, g in zip(vector.split(sizes), grads)]


def _chosen(new: Tensor, old: Tensor, sizes: list[int], flags: list[Any]) -> Tensor:
    """Each leaf's part by its flag, a bool or a tensor."""
    parts = zip(flags, new.split(sizes, -1), old.split(sizes, -1))
    return torch.cat(
        [torch.where(x, a, b) if isinstance(x, Tensor) else a if x else b for x, a, b in parts], -1
    )


def _in_window(state: Tree, sizes: list[int], stepped: list[Any]) -> list[Any]:
    """`stepped`, but for a leaf with no gradient now, whether a window holds an earlier one."""
    nodes = [x for x in pytrees.named_tuples(state) if positions(type(x))]
    slots = pytrees.leaves([getattr(x, name) for x in nodes for name in fields_of(type(x), "slot")])
    sums = [x != 0 for x in slots if numerics.is_inexact(x) and x.shape == (sum(sizes),)]
    if not sums:
        return stepped
    parts = torch.stack(sums).split(sizes, -1)
    return [step is True or x.any() | step for step, x in zip(stepped, parts)]


def _restored(new: Any, old: Any, sizes: list[int], stepped: list[Any]) -> Any:
    """A state with the old values in the parts of its vectors whose leaves had no gradient."""
    if isinstance(new, Tensor) and new.shape[-1:] == (sum(sizes),):
        return _chosen(new, old, sizes, stepped)
    named = pytrees.is_named_tuple(new)
    whole = fields_of(type(new), "counter", "key", "setting", "shared") if named else ()
    return pytrees.map_fields(
        lambda key, x, y: x if key in whole else _restored(x, y, sizes, stepped), new, old
    )


@frozen
class _Shown(Wrapper):
    """A stage that tracks the parameters, which sees only what `landing` leaves of an update."""

    inner: GradientTransformation
    landing: Callable[[Any], Any]
    State = object

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        return updates, ctx.run(self.inner, self.landing(updates), state, params)[1]


def _tracking(stage: Any, landing: Callable[[Any], Any]) -> Any:
    if not any([stated.tracks_params for stated in stage._stated()]):
        return stage
    if hasattr(stage, "finishes"):  # it builds its stage at each step
        return changed(stage, finishes=(*stage.finishes, lambda x: _tracking(x, landing)))
    if stage._children():
        return stage._with_children(lambda child: _tracking(child, landing))
    return _Shown(stage, landing)


def _sizes(leaves: Sequence[Any]) -> list[int]:
    return [p.numel() if numerics.is_inexact(p) else 0 for p in leaves]


@frozen
class Flatten(Wrapper):
    inner: GradientTransformation
    State = object

    def _turns(self, params: Tree) -> list[list[Visit]]:
        return [repacked_visits(self.inner)]

    def _weights(self, leaves: list[Any]) -> Tensor:
        vector = _joined(leaves, leaves)
        return numerics.cast(vector, narrow.seen_as(self.inner, leaves) or vector.dtype)

    def _init(self, params: Tree) -> Tree:
        leaves = pytrees.leaves(params)
        state = self.inner._init(self._weights(leaves))
        return vectors.with_order(state, *vectors.contents_of(params, _sizes(leaves)))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = pytrees.flatten(updates)
        if params is None and any(grad is None for grad in grads):
            raise ValueError(
                f"{self!r} needs `params` to place a gradient that is None. "
                "Call update(grads, state, params)."
            )
        like = grads if params is None else pytrees.leaves(params)
        sizes = _sizes(like)
        order, names = vectors.contents_of(updates, sizes)
        if (known := vectors.known_leaves(state)) not in (None, names):
            raise ValueError(vectors.OTHER_LEAVES)
        if vectors.known_order(state) not in (None, order):
            raise ValueError(
                f"The state of {self!r} was made for leaves in another order. Keep that order, or "
                "move the state with load_state_dict(tx.init(params), state_dict(state))."
            )
        state = vectors.with_order(state, None)
        stated = self.inner.properties
        is_bare = stated.accumulates and all([g is None for g in grads])  # as in a last `flush`
        grad = None if is_bare else _leafwise.callback(_REASON, _joined, grads, like)
        param = None if params is None else _leafwise.callback(_REASON, self._weights, like)
        if known is None:
            state = with_carry(state, self.inner, param)
        stepped = [g is not None or size == 0 for g, size in zip(grads, sizes)]
        paths = pytrees.key_paths(updates) if ctx.present else []
        present = [(ctx.present or {}).get(path) for path in paths]

        def flags(old: Tree, present: Any) -> list[Any]:
            return _in_window(old, sizes, pytrees.overlay(present, stepped) if present else stepped)

        def cut(update: Any, old: Tree, present: Any) -> Tensor:
            return _chosen(update, torch.full_like(update, -0.0), sizes, flags(old, present))

        def landing(update: Any) -> Any:
            return None if update is None else _leafwise.callback("", cut, update, state, present)

        def without_absent(update: Any, new: Tree, old: Tree, present: Any) -> tuple[Any, Tree]:
            if stated.accumulates and update is not None:
                update = cut(update, old, present)
            restored = _restored(new, old, sizes, flags(old, present))
            return update, reports.with_followers_of(new, restored)

        has_gaps = (len(present) > 0 or not all(stepped)) and not stated.fills_none
        inner = _tracking(self.inner, landing) if has_gaps else self.inner
        update, new = ctx.with_present(None).run(inner, grad, state, param)
        if has_gaps:
            update, new = _leafwise.callback("", without_absent, update, new, state, present)
        if update is not None and (stated.fills_none or stated.accumulates):
            grads = [g if step else p for g, p, step in zip(grads, as_gradients(like), stepped)]
        leaves = grads
        if update is not None:
            leaves = _leafwise.callback(_REASON, lambda u, g: _split(u, sizes, g), update, grads)
        return pytrees.unflatten(spec, leaves), vectors.with_order(new, order, known)


@factory
def flatten(inner: GradientTransformation) -> GradientTransformation:
    """Run `inner` on one vector of all the leaves, so that a per-leaf rule sees them as one.

    It is no way to go faster; `fuse` is. DTensors are gathered, so each rank keeps the whole state.
    `inner` sees zeros for a None gradient, and that leaf's part of each state vector is put back,
    unless a window in `inner` holds an earlier gradient of that leaf.

    >>> tx, grads = fo.flatten(fo.clip_by_block_rms(1.0)), [torch.ones(1), torch.tensor([7.0])]
    >>> tx.update(grads, tx.init(grads))[0]
    [tensor([0.2000]), tensor([1.4000])]
    """
    return Flatten(check_stage("inner", inner))
