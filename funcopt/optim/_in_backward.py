"""Stepping parameters in buckets, as soon as autograd has finished their gradients.

A bucket's step leaves what the leaves share, such as counts, as it was. The optimizer's `step` then
advances those, with an ordinary step in which no gradient is left.
"""

import functools
import math
import numbers
import threading
import weakref
from collections import defaultdict
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import compat, numerics, pytrees
from funcopt._base.compat import autograd
from funcopt._base.compat.optim import writes_to
from funcopt._base.pytrees import MaskedNode, Tree
from funcopt._core import GradientTransformation, Rule, codes
from funcopt._core.protocol import Context
from funcopt._core.recipes import frozen
from funcopt._distributed import layout as _layout
from funcopt._engine.runtime.interrupts import uninterrupted
from funcopt._stages.averaging import averages_in
from funcopt.optim._stepper import Stepper
from funcopt.optim._whole import Outermost

BUCKET = 2**20  # elements
_MOST_BUCKETS = 128  # of a larger model they grow, since each one's trace sees the whole tree
_MOST_TRACES = 4  # of a bucket, before it steps new patterns of missing gradients leaf by leaf

# By a parameter's id, its newest optimizer's hooks. `swap_tensors` refuses a weak reference to it.
_owners: "weakref.WeakValueDictionary[int, InBackward]" = weakref.WeakValueDictionary()


class Opened(NamedTuple):
    """A step that is ready to be taken."""

    tx: GradientTransformation
    params: dict[Any, Any]
    state: Tree
    extra: dict[str, Any]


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
class OnBucket(Outermost):
    """`inner` on some leaves. Its state is a list: the leaves at `places` in the whole state."""

    keys: tuple[Any, ...]
    places: tuple[int, ...]
    own: int  # how many of them, which come first, it changes
    inner: GradientTransformation
    spec: pytrees.Spec
    packs: bool
    params: dict[Any, Any]
    shapes: str  # all that a trace reads of the other leaves
    _traced_fields = ("keys", "places", "own", "inner", "spec", "packs", "shapes")
    State = list

    def __repr__(self) -> str:
        return repr(self.inner)

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        leaves: list[Any] = [MaskedNode()] * self.spec.num_leaves
        for place, x in zip(self.places, state):
            leaves[place] = x
        whole = pytrees.unflatten(self.spec, leaves)
        whole = codes.map_slots(_unless_masked, whole) if self.packs else whole
        grads, weights = dict.fromkeys(self.params) | updates, self.params | params
        moves, new = ctx.run(self.inner, grads, whole, weights)
        found = dict(zip(sorted(self.places), pytrees.leaves(new), strict=True))
        kept = [found[place] for place in self.places[: self.own]] + state[self.own :]
        return {key: moves[key] for key in self.keys}, kept


def _unless_masked(path: codes.Path, slot: Any) -> Any:
    return MaskedNode() if codes.is_packed(slot) and pytrees.is_masked(slot[codes.SCALES]) else slot


class Bucket:
    """Leaves that step together. `grads` has those of their gradients that wait, by key.

    Where the engine needs a trace for each pattern of missing gradients, only a few get one, and
    the others go leaf by leaf. That would show in the bits of a batched product, and a resumed run
    has seen other patterns, so none gets one if the chain may have products.
    """

    def __init__(self, whole: tuple[Any, ...], *keys: Any) -> None:
        self.whole, self.keys, self.size, self.held = whole, list(keys), 0, 0
        self.grads: dict[Any, Tensor] = {}
        self.stepper: Any = None
        self._traced: set[frozenset[Any]] = set()
        self._alone = functools.cache(functools.partial(Bucket, whole))

    def step(self, grads: dict[Any, Any], leaves: list[Any], opened: Opened) -> Any:
        """Returns the last `Stepper` that ran."""
        backend, most, places, still, *fields = self.whole
        pattern = frozenset(grads if len(grads) < len(self.keys) else ())
        if pattern and pattern not in self._traced and len(self._traced) >= most:
            return [self._alone(k).step({k: x}, leaves, opened) for k, x in grads.items()][-1]
        if self.stepper is None:
            own = [i for key in self.keys for i in places[key] if i not in still]
            held = [i for key in (*self.keys, None) for i in places[key] if i in still]
            tx = OnBucket(tuple(self.keys), (*own, *held), len(own), *fields)
            self.stepper = Stepper(tx, backend)
            self._params = {key: opened.params[key] for key in self.keys}

        def keep(new: list[Any]) -> None:
            for old, x in zip(state, new):
                if x is not old:
                    old.copy_(x)

        fused, state = self.stepper.fused, [leaves[i] for i in self.stepper.tx.places]
        traces, grads = fused and fused._runner.needed, dict.fromkeys(self.keys) | grads
        self.stepper.step(self._params, state, opened.extra, None, keep, grads)
        if fused and fused._runner.needed > traces:
            self._traced.add(pattern)
        return self.stepper


def _in_buckets(run: Any, opened: Opened, size: int) -> dict[int, tuple[Any, Bucket, int]]:
    """By id, each leaf's key, bucket and size, smallest first. A resumed run gets the same."""
    params, places, (leaves, spec) = opened.params, defaultdict(list), pytrees.flatten(opened.state)
    for place in range(len(leaves)):
        places[run.view.homes[place].name if place < len(run.view.homes) else None].append(place)
    averages = set(map(id, pytrees.leaves(averages_in(opened.state))))  # which `step` moves
    still = {i for i, x in enumerate(leaves) if id(x) in averages}.union(places[None])
    packs = any(map(codes.is_packed, codes.slots_of(opened.state).values()))
    shapes = repr([(key, p.shape) for key, p in params.items()])
    most = _MOST_TRACES
    for stage in run.all_stages(run.view.layout.setup):
        check_per_leaf(stage)
        inmost = [x for x in stage._walk() if not x._children()]
        most *= all(x.elementwise if isinstance(x, Rule) else x._known.skips_none for x in inmost)
    whole = run.options.backend, most, places, still, opened.tx, spec, packs, params, shapes
    found, last = {}, dict[Any, Bucket]()
    for key, p in params.items():
        if numerics.is_inexact(p):  # as a frozen parameter's placeholder is not
            kind = p.device, _layout.is_sharded(p), p.numel() > size // 2
            if kind not in last or last[kind].size + p.numel() > size:
                last[kind] = Bucket(whole)
            last[kind].keys.append(key)
            last[kind].size += p.numel()
            found[id(p)] = key, last[kind], p.numel()
    return dict(sorted(found.items(), key=lambda x: x[1][2] or math.inf))


class InBackward:
    """The hooks of an optimizer that has `_open_step`. They do not keep it alive.

    Attributes:
        stepped: The ids of the parameters that have taken this step, or wait in a bucket.
        last: The `Stepper` that ran last, or None.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._lock = cast(Any, weakref.ref(optimizer)), threading.RLock()
        self._hooked: dict[int, tuple[Tensor, Any]] = {}
        self._opened = self._layout = self._stand_in = self.last = cast(Any, None)
        self._buckets: dict[int, tuple[Any, Bucket, int]] = {}
        self._waiting: dict[Bucket, None] = {}  # in order, since ranks must agree
        self._is_queued = self._has_closed = False
        self.stepped: set[int] = set()
        _check_alone(optimizer)
        self.watch()

    def __del__(self) -> None:
        self._drop_stand_in()

    def watch(self) -> None:
        """Hook the parameters that have none yet."""
        hook = functools.partial(_on_gradient, weakref.ref(self))
        for p in _parameters(self._optimizer()):
            if id(p) in self._hooked:
                autograd.reattach_hooks(p)
            elif p.requires_grad:
                _unhook(p)
                self._hooked[id(p)] = p, p.register_post_accumulate_grad_hook(hook)
                _owners[id(p)] = self

    @torch.no_grad()
    def _open(self, optimizer: Any) -> None:
        _check_alone(optimizer)
        last, opened = self._opened, optimizer._open_step()
        if last is None or last.state is not opened.state or last.tx is not opened.tx:
            (self._leaves, spec), params = pytrees.flatten(opened.state), opened.params.values()
            if (layout := (opened.tx, spec, [*map(id, params)])) != self._layout:
                total = sum(p.numel() for p in params if numerics.is_inexact(p))
                self._size = max(BUCKET, total // _MOST_BUCKETS)
                self._buckets = _in_buckets(optimizer._run, opened, self._size)
                self._layout = layout
        self._opened, self._options, self._held = opened, _options(optimizer), 0

    def take(self, p: Tensor, grad: Tensor) -> None:
        """Take the gradient of `p`, and step its bucket if that is complete."""
        p.grad = None
        if (p_id := id(p)) in self.stepped:
            self._drop_stand_in()
            raise RuntimeError(
                "With `in_backward=True`, a parameter got a second gradient before "
                "optimizer.step(), and has already stepped on the first. Call step() after "
                "each backward(), even one that failed, and pass use_reentrant=False to "
                "checkpoint(). To accumulate gradients, drop `in_backward`."
            )
        if not self.stepped:
            self._open(self._optimizer())
        if p_id not in self._buckets:  # it has left the groups
            p.grad = grad
            return
        key, bucket, size = self._buckets[p_id]
        is_last = len(bucket.grads) + 1 == len(bucket.keys)
        # FSDP2's gradient is a view, which keeps all those of its layer alive.
        bucket.grads[key] = grad if is_last or type(grad) is Tensor else grad.clone()
        bucket.held, self._held, self._waiting[bucket] = bucket.held + size, self._held + size, None
        self.stepped.add(p_id)
        if is_last:
            uninterrupted(self._step, bucket)
        while self._held > 2 * self._size:  # some gradients are late, or will not come
            uninterrupted(self._step, max(self._waiting, key=lambda x: x.held))
        if not self._is_queued:
            self._is_queued = True
            autograd.after_backward(self._end_backward)

    @torch.no_grad()
    def _step(self, bucket: Bucket) -> None:
        del self._waiting[bucket]
        grads, self._held, bucket.grads, bucket.held = bucket.grads, self._held - bucket.held, {}, 0
        self.stepped -= (ids := {id(self._opened.params[key]) for key in grads})
        # A scaler shows only in `step`, so until the first, leave it what may have overflowed.
        if self._has_closed or tree.norm(list(grads.values()), wide=True) < 1e18:
            self.last = bucket.step(grads, self._leaves, self._opened)
            self.stepped |= ids
        else:
            for key, grad in grads.items():
                self._opened.params[key].grad = grad

    @autograd.as_python
    def _end_backward(self) -> None:
        """Leave one gradient, which any clip changes. The Trainer "clips" at infinity, to log."""
        self._is_queued = False
        for bucket in list(self._waiting):
            uninterrupted(self._step, bucket)
        (optimizer := self._optimizer())._run.show_stepped(optimizer, self.stepped)
        if self.stepped and self._stand_in is None:
            p = self._hooked[next(filter(self.stepped.__contains__, self._buckets))][0]
            most = torch.finfo(dtype := p.grad_dtype or p.dtype).max / 2 / (p.numel() + 1) ** 0.5
            value = 2.0 ** min(30, int(math.log2(most)))  # so that its norm is finite
            p.grad = grad = torch.full_like(p, value, dtype=dtype)
            self._stand_in = p, grad, value, _stamp(grad)

    def _drop_stand_in(self) -> None:
        if self._stand_in is not None:
            self._stand_in[0].grad, self._stand_in = None, None

    def _is_clipped(self) -> bool:
        p, grad, value, stamp = self._stand_in
        grad = grad if p.grad is None else p.grad
        # A write through `.data` leaves the stamp alone, but reading would wait for a device.
        may_be = grad.is_cpu or not self._has_closed or _stamp(grad) != stamp
        return may_be and bool((_layout.gather(grad) != value).any())

    def check_closed(self, action: str) -> None:
        if self.stepped:
            raise RuntimeError(
                f"With `in_backward=True`, backward() has taken part of a step, so {action} "
                "must wait. Call optimizer.step() first."
            )

    def check_late(self) -> None:
        """Before the closing step: refuse, once, whatever has come too late for this step."""
        optimizer, late = self._optimizer(), None
        self._end_backward()  # if that failed
        if hasattr(optimizer, "found_inf"):
            del optimizer.found_inf, optimizer.grad_scale  # as the scaler would have
            optimizer.zero_grad()
            late = "GradScaler unscales after it. Use bfloat16 alone, or drop `in_backward`"
        elif self._stand_in is not None and self._is_clipped():
            late = (
                "the gradients were changed after it, as by clip_grad_norm_. Turn that clip off "
                "(for the Trainer, max_grad_norm=0) and clip each leaf, as with Optimizer's "
                "before=funcopt.clip_by_block_rms(1.0), or drop `in_backward`"
            )
        elif self.stepped and (now := _options(optimizer)) != self._options:
            old, self._options = self._options, now
            number, name = next(key for key in old | now if old.get(key) != now.get(key))
            late = (
                f"param_groups[{number}][{name!r}] was changed after it. Set it before backward() "
                "or after step()"
            )
        self._drop_stand_in()
        if late is not None:
            raise RuntimeError(
                f"With `in_backward=True`, the step is taken in backward(), but {late}. The "
                "weights may have moved. To end this step, call step() again."
            )

    def close(self) -> None:
        """After the step that has advanced the counts."""
        self._has_closed |= bool(self.stepped)
        for bucket in self._waiting:  # after a load
            bucket.grads, bucket.held = {}, 0
        self._stand_in, self._waiting, self._is_queued = None, {}, False
        self.stepped.clear()
        optimizer = self._optimizer()
        if self._opened is not None and self._opened.state is not optimizer._run._state:
            self._opened, self._leaves = None, []  # so that the old state is freed
        for p in _parameters(optimizer):
            p.grad = None
        self.watch()

    def explain(self) -> str:
        buckets = dict.fromkeys(x[1] for x in self._buckets.values())
        fused = self.last.fused
        return (
            f"{len(self._buckets)} parameters step in backward. Buckets: {len(buckets)}. The "
            f"last:\n{'It runs eagerly.' if fused is None else fused.explain()}"
        )


def unhook(optimizer: Any) -> None:
    """Take its parameters from any older optimizer that would step them in backward."""
    for p in _parameters(optimizer) if _owners else ():
        _unhook(p)


def _unhook(p: Tensor) -> None:
    if (older := _owners.pop(id(p), None)) is not None:
        older._drop_stand_in()
        older._hooked[id(p)][1].remove()


@autograd.as_python
def _on_gradient(hooks: "weakref.ref[InBackward]", p: Tensor) -> None:
    if (alive := hooks()) is not None and (grad := p.grad) is not None and alive._optimizer():
        with alive._lock:  # autograd has a thread for each device
            alive.take(p, grad)


def _stamp(x: Tensor) -> Any:
    return id(x), writes_to(x), writes_to(_layout.local(x))


def _parameters(optimizer: Any) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _options(optimizer: Any) -> dict[tuple[int, str], Any]:
    return {
        (number, name): _seen(dict.get(group, name))
        for number, group in enumerate(optimizer.param_groups)
        for name in optimizer._run.option_names()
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
