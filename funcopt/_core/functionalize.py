"""Functionalization: torch code with writes and views, as operations that only return new values.

Fake tensors have the strides that real ones would, so torch's own composite operations decide what
is a view. A tensor and its views share a `_Storage`. A write gives the storage a new content, and
each of the others is worked out from that when it is next used. torch has such a pass too, but it
imports sympy, which takes as long as a whole first step.
"""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.compat import engine as _hooks
from funcopt._base.compat.engine import FakeTensor
from funcopt._core import samples
from funcopt._core.samples import is_pointwise, is_random
from funcopt._distributed.layout import is_sharded

aten = torch.ops.aten

_RESHAPES = (aten.view, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze)
_READS_STRIDES = (aten.as_strided, aten.view_as_complex)


class WritesInput(Exception):
    """An operation would change a tensor that the code did not make. It is the argument."""


class Geometry(NamedTuple):
    """Where a tensor lies in its storage, and how it is read."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_conj: bool
    is_neg: bool


def _geometry(x: Tensor) -> Geometry:
    return Geometry(x.shape, x.stride(), int(x.storage_offset()), x.dtype, x.is_conj(), x.is_neg())


class WritesFrozen(Exception):
    """It would change a tensor of which a view was taken at a place that depends on values."""


class _Storage:
    is_frozen = False

    def __init__(self, base: Any) -> None:
        self.born: int = getattr(base, "born", -1)
        self.content = base.copy() if isinstance(base, FakeTensor) else base


def freeze(view: Any, copy: Any) -> None:
    """`copy` stands for a part of `view`, which is right for as long as neither is written."""
    view.storage_.is_frozen = copy.storage_.is_frozen = True
    copy.storage_.born = view.storage_.born


def is_stale(x: Any) -> bool:
    """Whether its storage has been written through another tensor."""
    return isinstance(x, FakeTensor) and x.storage_ is not None and x.seen is not x.storage_.content


class Function:
    """A pure function of whole tensors, which passes for an ATen operation."""

    def __init__(self, fn: Callable[..., Any], op: Any, writes: bool = False) -> None:
        self._fn, self.__name__ = fn, str(op)
        self.is_view, self.namespace = op.is_view, op.namespace
        self.tags = [
            x for x in op.tags if x != torch.Tag.pointwise or not (writes or is_random(op))
        ]
        name = op.overloadpacket.__name__ + "_" * writes  # so that no table takes it for a pure one
        self.overloadpacket: Any = _Name(__name__=name, text=str(op.overloadpacket))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._fn(*args, **kwargs)

    def __str__(self) -> str:
        return self.__name__


class _Name(SimpleNamespace):
    def __str__(self) -> str:
        return str(self.text)


class Functionalizer:
    """Answers any operation through `apply(op, args, kwargs)`, which gets none that writes.

    `apply` returns fake tensors, with their strides unless `op` is pointwise or a view. Only those
    made after the time `since` may be written. `resumed` is a context that intercepts again.
    """

    def __init__(self, apply: Callable[..., Any], resumed: Callable[[], Any]) -> None:
        self._apply, self._resumed, self.since = apply, resumed, FakeTensor.now()

    def __call__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.overloadpacket.__name__.startswith("_foreach_"):
            with self._resumed():
                return _hooks.tensor_by_tensor(op, args, kwargs)
        tensors = samples.tensors_of(args, kwargs)
        for x in tensors:
            self.refresh(x)
        if targets := _hooks.written(op, args, kwargs):
            return self._write(op, args, kwargs, targets)
        if op is aten.lift_fresh.default and args[0].untyped_storage().resizable():  # not NumPy's
            return self._apply(op, args, kwargs)
        if samples.is_view(op):
            return self._view(op, args, kwargs)
        if is_random(op) or op.namespace != "aten":
            return self._replay(op, args, kwargs, [])
        return self._new(op, args, kwargs, tensors)

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return self._apply(op, args, kwargs)

    def _new(self, op: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> Any:
        began, results = FakeTensor.now(), self._apply(op, args, kwargs)
        if isinstance(results, FakeTensor) and (results.born < began or results.storage_):
            results = results.copy()  # it came of operations that were intercepted in turn
        plain = kwargs.get("memory_format") not in (torch.channels_last, torch.channels_last_3d)
        if not (plain and all([x.is_contiguous() for x in tensors])) and is_pointwise(op):
            for x, tiny in zip(_listed(results), _listed(samples.tiny(op, args, kwargs))):
                x.lay_out(x.shape, samples.strides_like(x.shape, tiny))
        return results

    # Views.

    def _view(self, op: Any, args: Any, kwargs: Any) -> Any:
        base, name = args[0], op.overloadpacket
        storage = getattr(base, "storage_", None) or _Storage(base)
        if isinstance(base, FakeTensor) and base.storage_ is None:
            base.storage_, base.seen = storage, storage.content
        if name in (aten.detach, aten.alias, aten.lift_fresh):
            models = base
            results = self._call(op if name is aten.detach else aten.alias.default, base)
        elif isinstance(models := samples.view(op, args, kwargs), list):
            results = self._apply(op, args, kwargs)
        elif _geometry(models) == _geometry(base):
            results = self._call(aten.alias.default, base)
        elif name in _READS_STRIDES or (name is aten.view and models.itemsize != base.itemsize):
            results = self._read(storage.content, _geometry(models))
        elif name in _RESHAPES and models.dtype == base.dtype:
            results = self._call(aten.reshape.default, base, list(models.shape))
        else:
            results = self._apply(op, args, kwargs)
        for x, model in zip(_listed(results), _listed(models)):
            x.lay_out(*_geometry(model))
            x.storage_, x.seen = storage, storage.content
            _hooks.alias(x, base)
        return results

    def _as(self, x: Tensor, own: Geometry, other: Geometry) -> Any:
        """`x`, which lies as `own`, seen as `other`; or None if that takes more than a reshape."""
        if own._replace(dtype=other.dtype) == other and own.dtype.itemsize == other.dtype.itemsize:
            return x if own == other else self._call(aten.view.dtype, x, other.dtype)
        in_order = all([samples.is_row_major(y.shape, y.strides) for y in (own, other)])
        if in_order and own[2:] == other[2:] and x.numel() == torch.Size(other.shape).numel():
            return self._call(aten.reshape.default, x, list(other.shape))
        return None

    def _read(self, content: Tensor, view: Geometry) -> Any:
        if (found := self._as(content, base := _geometry(content), view)) is not None:
            return found if found is not content else self._call(aten.alias.default, content)
        read = functools.partial(_window, base, view)
        return self._call(Function(read, aten.as_strided.default), content)

    def refresh(self, x: Any) -> None:
        """Bring `x` up to date with what has been written to its storage."""
        if is_stale(x):
            x.become(self._read(x.storage_.content, _geometry(x)))
            x.seen = x.storage_.content

    # Writes.

    def _write(self, op: Any, args: Any, kwargs: Any, targets: list[Any]) -> Any:
        moves = torch.Tag.inplace_view in op.tags
        for x in targets:
            owner = x if moves else getattr(x, "storage_", None) or x
            if getattr(owner, "born", -1) < self.since:
                raise WritesInput(op)
            if getattr(owner, "is_frozen", False):
                raise WritesFrozen(op)
        if moves and (view := self._moved(op, args, kwargs)) is not None:
            return _point(args[0], view)
        results, values = None, self._out_of_place(op, args, kwargs, targets)
        if values is None:
            results, values = self._replay(op, args, kwargs, targets)
        for x, new in zip(targets, values):
            if new.shape == x.shape:
                self._store(x, new)
            else:
                _point(x, new)  # it was resized
        return _hooks.returned(op, args, kwargs, results)

    def _moved(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The view that an operation on metadata, such as `t_`, turns its tensor into."""
        x, name = args[0], op.overloadpacket
        if op is aten.set_.source_Tensor:
            return self._view(aten.alias.default, args[1:], {})
        if name in (aten.resize_, aten.resize_as_):
            model = torch.empty(getattr(args[1], "shape", args[1]), device="meta", **kwargs)
            layout = (x, model.shape, x.stride() if model.shape == x.shape else model.stride())
            fits = model.numel() <= x.numel()
            return self._view(aten.as_strided.default, layout, {}) if fits else None
        if (pure := _hooks.out_of_place(op)) is None or not pure.is_view:
            raise WritesInput(op)
        return self._view(pure, args, kwargs)

    def _out_of_place(self, op: Any, args: Any, kwargs: Any, targets: list[Any]) -> Any:
        """What `op` writes, from an operation that could fuse; or None."""
        x = targets[0]
        if op in (aten.copy_.default, aten.fill_.Tensor):
            new = self._call(aten._to_copy.default, args[1], dtype=x.dtype, device=x.device)
            if new.shape != x.shape:
                everywhere = self._call(aten.ones_like.default, x, dtype=torch.bool)
                new = self._call(aten.where.self, everywhere, new, new)
        elif op in (aten.zero_.default, aten.fill_.Scalar):
            new = self._call(aten.full_like.default, x, (*args, 0)[1])
        elif op is aten.index_put_.default and _fills_by_mask(*args):
            new = self._call(aten.where.self, args[1][0], args[2], x)
        elif is_random(op) or len(targets) > 1 or (pure := _hooks.out_of_place(op)) is None:
            return None
        else:
            kwargs = {name: y for name, y in kwargs.items() if name not in _hooks.outs(op)}
            new = self._new(pure, args, kwargs, samples.tensors_of(args, kwargs))
            if new.dtype != x.dtype and is_pointwise(pure) and torch.can_cast(new.dtype, x.dtype):
                new = self._call(aten._to_copy.default, new, dtype=x.dtype)
        fits = new.shape == x.shape or (_hooks.outs(op) and not x.numel())
        return [new] if fits and (new.dtype, new.device) == (x.dtype, x.device) else None

    def _replay(self, op: Any, args: Any, kwargs: Any, targets: list[Any]) -> Any:
        """Leave `op` to torch, on copies of its targets. Any copies follow its results."""
        leaves, spec = pytrees.flatten((args, kwargs))
        strides = [isinstance(x, Tensor) and x.stride() for x in leaves]
        places = [next(i for i, y in enumerate(leaves) if y is x) for x in targets]
        name = op.overloadpacket.__name__
        only_fills = is_random(op) and name.endswith(("_like", "_")) and "noise" not in name
        if only_fills and not is_sharded(x := leaves[0]):  # its values are not read
            layout = list(x.shape), list(samples.strides_like(x.shape, x))
            leaves[0] = self._call(
                aten.empty_strided.default, *layout, dtype=x.dtype, device=x.device
            )

        def run(*args: Any, **kwargs: Any) -> Any:
            given = pytrees.leaves((args, kwargs))
            for i, own in enumerate(strides):
                if own is not False:
                    given[i] = _laid_out(given[i], own, copy=i in places)
            args, kwargs = pytrees.unflatten(spec, given)
            results = op(*args, **kwargs)
            return (results, [given[i] for i in places]) if places else results

        return self._apply(Function(run, op, bool(places)), *pytrees.unflatten(spec, leaves))

    def _store(self, x: Any, new: Tensor) -> None:
        x.become(new)
        if (storage := x.storage_) is not None:
            base, view = _geometry(storage.content), _geometry(x)
            if (content := self._as(x, view, base)) is None:
                write = functools.partial(_scatter, base, view)
                function = Function(write, aten.as_strided_scatter.default)
                content = self._call(function, storage.content, x)
            storage.content = x.seen = content.copy()
            x.seen.lay_out(*base)


def _listed(results: Any) -> Any:
    return results if isinstance(results, (list, tuple)) else [results]


def _point(x: Any, view: Any) -> Any:
    x.become(view)
    x.lay_out(*_geometry(view))
    x.storage_, x.seen = view.storage_, view.seen
    return x


def _fills_by_mask(x: Tensor, indices: list[Any], value: Tensor, accumulate: bool = False) -> bool:
    mask = indices[0] if len(indices) == 1 else None
    is_mask = mask is not None and (mask.dtype, mask.shape) == (torch.bool, x.shape)
    return is_mask and not (accumulate or value.ndim) and value.dtype == x.dtype


# These run at each step, on real tensors whose strides may differ from the fake ones'.


def _laid_out(x: Tensor, strides: Any, copy: bool = False) -> Tensor:
    x = x.resolve_conj().resolve_neg()
    if (x.stride() == strides and not copy) or (0 in strides and x.numel() > 1) or is_sharded(x):
        return x.clone() if copy else x
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)


def _window(base: Geometry, view: Geometry, x: Tensor) -> Tensor:
    x = _laid_out(x, base.strides, copy=bool(x.storage_offset() * x.itemsize % view.dtype.itemsize))
    start = (x.storage_offset() - base.offset) * x.itemsize // view.dtype.itemsize + view.offset
    if x.dtype != view.dtype:
        x = x.new_empty(0, dtype=view.dtype).set_(x.untyped_storage())
    x = x.as_strided(view.shape, view.strides, start)
    x = x.conj() if view.is_conj != base.is_conj else x
    return aten._neg_view(x) if view.is_neg != base.is_neg else x


def _scatter(base: Geometry, view: Geometry, x: Tensor, new: Tensor) -> Tensor:
    _window(base, view, x := _laid_out(x, base.strides, copy=True)).copy_(new)
    return x
