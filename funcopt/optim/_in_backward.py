"""Stepping each parameter as soon as autograd has finished its gradient.

A hook steps one leaf, and leaves what the leaves share, such as counts, as it was. The optimizer's
`step` then advances those, with an ordinary step in which no gradient is left.
"""

import functools
import numbers
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from funcopt._base import compat, pytrees
from funcopt._base.compat.optim import writes_to
from funcopt._base.pytrees import MaskedNode, Tree
from funcopt._core import GradientTransformation, codes
from funcopt._core.protocol import Context
from funcopt._core.recipes import frozen
from funcopt._core.wrapper import Wrapper
from funcopt._distributed import layout as _layout
from funcopt._engine.runtime.interrupts import uninterrupted
from funcopt.optim._stepper import Stepper

_hooks = WeakTensorKeyDictionary()  # so that a parameter's newest optimizer is its only one


class Opened(NamedTuple):
    """A step that is ready to be taken. `owners` has each state leaf's key in `params`, or None."""

    tx: GradientTransformation
    params: Any
    state: Tree
    owners: list[Any]
    extra: dict[str, Any]
    backend: str | None


def check_per_leaf(tx: GradientTransformation) -> None:
    def culprit(stage: GradientTransformation) -> GradientTransformation | None:
        if stage._known.per_leaf:
            return None
        return next(filter(None, map(culprit, stage._children())), stage)

    if (stage := culprit(tx)) is not None:
        raise ValueError(
            f"`in_backward=True` steps one parameter at a time, but {stage!r} may need all the "
            "gradients at once. Use a stage for each leaf, such as clip_by_block_rms or "
            "adaptive_grad_clip in place of a global clip, or drop `in_backward`. A Stage of your "
            "own that treats leaves apart says so with Properties(per_leaf=True)."
        )


@frozen
class OneLeaf(Wrapper):
    """`inner` on the leaf `key`. Its state is a list: the leaves at `places` in the whole state."""

    inner: GradientTransformation
    key: Any
    params: dict[Any, Any] | list[Any]
    spec: pytrees.Spec
    places: tuple[int, ...]
    own: int  # how many of them, which come first, are the leaf's
    State = list

    def __post_init__(self) -> None:
        pass

    def __repr__(self) -> str:
        return f"{self.inner!r} on {self.key!r}"

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        leaves: list[Any] = [MaskedNode()] * self.spec.num_leaves
        for place, x in zip(self.places, state):
            leaves[place] = x
        whole = codes.map_slots(_unless_masked, pytrees.unflatten(self.spec, leaves))
        weights = self.params.copy()
        grads: Any = dict.fromkeys(weights) if isinstance(weights, dict) else [None] * len(weights)
        grads[self.key], weights[self.key] = updates["leaf"], params["leaf"]
        moves, new = ctx.run(self.inner, grads, whole, weights)
        found = dict(zip(sorted(self.places), pytrees.leaves(new), strict=True))
        kept = [found[place] for place in self.places[: self.own]] + state[self.own :]
        return {"leaf": moves[self.key]}, kept


def _unless_masked(path: codes.Path, slot: Any) -> Any:
    return MaskedNode() if codes.is_packed(slot) and pytrees.is_masked(slot[codes.SCALES]) else slot


class InBackward:
    """The hooks of an optimizer that has `_open_step`. They do not keep it alive.

    Attributes:
        stepped: The ids of the parameters that have taken this step.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._hooked: dict[int, Tensor] = {}
        self._opened: Opened | None = None
        self._layout: Any = None
        self._steppers: dict[Any, tuple[Stepper, OneLeaf]] = {}
        self.stepped: set[int] = set()
        _check_alone(optimizer)
        self.watch()

    def watch(self) -> None:
        """Hook the parameters that have none yet."""
        hook = functools.partial(_on_gradient, weakref.ref(self))
        for p in _parameters(self._optimizer()):
            if p.requires_grad and id(p) not in self._hooked:
                if p in _hooks:
                    _hooks[p].remove()
                _hooks[p], self._hooked[id(p)] = p.register_post_accumulate_grad_hook(hook), p

    def _open(self, optimizer: Any) -> Opened:
        _check_alone(optimizer)
        opened: Opened = optimizer._open_step()
        self._leaves, spec = pytrees.flatten(opened.state)
        params = opened.params
        self._keys = {
            id(params[k]): k for k in (params if isinstance(params, dict) else range(len(params)))
        }
        if (layout := (opened.tx, spec, self._keys)) != self._layout:
            check_per_leaf(opened.tx)
            self._layout, self._steppers = layout, {}
            self._places: dict[Any, list[int]] = {}
            for place, owner in enumerate(opened.owners):
                self._places.setdefault(owner, []).append(place)
        self._options = _options(optimizer)
        return opened

    @torch.no_grad()
    def step(self, p: Tensor) -> None:
        if (optimizer := self._optimizer()) is None:
            return
        try:
            if id(p) in self.stepped:
                raise RuntimeError(
                    "With `in_backward=True`, a parameter got a second gradient before "
                    "optimizer.step(), and has already stepped on the first. Call step() after "
                    "each backward(), even one that failed, and pass use_reentrant=False to "
                    "checkpoint(). To accumulate gradients, drop `in_backward`."
                )
            self._opened = self._opened or self._open(optimizer)
            if id(p) not in self._keys:  # it has left the groups, or is left to `step`
                return
            self._step(self._opened, self._keys[id(p)], p)
        except BaseException:
            p.grad = None
            raise

    def _step(self, opened: Opened, key: Any, p: Tensor) -> None:
        if key not in self._steppers:
            own, shared = self._places.get(key, []), self._places.get(None, [])
            tx = OneLeaf(opened.tx, key, opened.params, self._layout[1], (*own, *shared), len(own))
            self._steppers[key] = Stepper(tx, opened.backend), tx
        stepper, tx = self._steppers[key]
        state = [self._leaves[place] for place in tx.places]

        def keep(new: list[Any]) -> None:
            for old, x in zip(state[: tx.own], new):
                if x is not old:
                    old.copy_(x)

        def finish() -> None:
            stepper.step({"leaf": p}, state, opened.extra, None, keep)
            self.stepped.add(id(p))
            p.grad = None

        uninterrupted(finish)

    def check_closed(self, action: str) -> None:
        if self.stepped:
            raise RuntimeError(
                f"With `in_backward=True`, backward() has taken part of a step, so {action} "
                "must wait. Call optimizer.step() first."
            )

    def close(self) -> None:
        """After the step that has advanced the counts."""
        optimizer, self._opened = self._optimizer(), None
        self.stepped.clear()
        for p in _parameters(optimizer):
            p.grad = None
        self.watch()

    def check_rates(self) -> None:
        """Refuse an option that has changed since the step began."""
        if self.stepped and (now := _options(self._optimizer())) != self._options:
            old, self._options = self._options, now
            number, name = next(key for key in old | now if old.get(key) != now.get(key))
            raise RuntimeError(
                f"With `in_backward=True`, the step is taken in backward(), but "
                f"param_groups[{number}][{name!r}] was changed after it. Set it before backward() "
                "or after step(). To end this step, which used the old value, call step() again."
            )

    def explain(self) -> str:
        """Of the largest parameter that has stepped."""
        stepper, _ = max(self._steppers.values(), key=lambda x: x[1].params[x[1].key].numel())
        how = "It runs eagerly." if stepper.fused is None else stepper.fused.explain()
        return f"{len(self._steppers)} parameters step in backward, each like this:\n{how}"

    @property
    def has_run(self) -> bool:
        return bool(self._steppers)


def unhook(optimizer: Any) -> None:
    """Take its parameters from any older optimizer that would step them in backward."""
    for p in _parameters(optimizer) if len(_hooks) else ():
        if p in _hooks:
            _hooks.pop(p).remove()


def _on_gradient(hooks: "weakref.ref[InBackward]", p: Tensor) -> None:
    if (alive := hooks()) is not None and p.grad is not None:
        alive.step(p)


def _parameters(optimizer: Any) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _options(optimizer: Any) -> dict[tuple[int, str], Any]:
    return {
        (number, name): _seen(group.get(name))
        for number, group in enumerate(optimizer.param_groups)
        for name in optimizer.defaults
    }


def _seen(x: Any) -> Any:
    """What can be known of an option with no wait for a device. Only numbers are live."""
    if isinstance(x, Tensor):
        return x.tolist() if compat.is_readable(x) else (id(x), x.is_inference() or writes_to(x))
    if isinstance(x, tuple | list):
        return [_seen(item) for item in x]
    return x if isinstance(x, numbers.Real) else None


def _check_alone(optimizer: Any) -> None:
    """DDP averages gradients after their hooks have run, and cannot be seen from a parameter."""
    dist = torch.distributed
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if ranks > 1 and not any(map(_layout.is_sharded, _parameters(optimizer))):
        raise RuntimeError(
            f"`in_backward=True` would step on each rank's own gradients, since there are {ranks} "
            "ranks and the parameters are plain tensors, as under DDP. Shard the model with "
            "fully_shard before you build the optimizer, or drop `in_backward`."
        )
