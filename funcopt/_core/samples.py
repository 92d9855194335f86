"""What an ATen operation gives, learnt by running it on small or meta tensors.

Most meta kernels are Python that imports Dynamo, which takes a second, so they come last. Those of
views are native.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._base.compat.engine import alone, undispatched

SMALL = 2**14  # elements
UNKNOWN: Any = object()
_BY_DEVICE = "batch_norm", "attention", "rnn", "lstm", "gru", "cudnn"  # what they save differs

# These work element by element, though torch does not tag them so in every release.
_UNTAGGED = {
    *("complex", "polar", "log_sigmoid_forward", "_to_copy", "detach", "alias", "clone", "_conj"),
    *("where", "masked_fill", "zeros_like", "ones_like", "full_like", "empty_like"),
}
# Each size of their results is one of an operand's, whatever those are, or else is a joined axis.
_SCALABLE = {
    *("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "cat", "stack", "flip", "roll"),
    *("index_select", "index_copy", "gather", "sort", "cumsum", "triu", "tril", "linalg_qr"),
    *("_linalg_eigh", "_linalg_svd", "linalg_inv_ex", "linalg_cholesky_ex", "_linalg_solve_ex"),
    *("linalg_solve_triangular", "cholesky_solve", "eigh_or_nan"),
}


def is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _UNTAGGED


def is_view(op: Any) -> bool:
    return op.is_view or op.overloadpacket.__name__.lstrip("_").startswith(
        ("unsafe_view", "unsafe_s")
    )


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def tensors_of(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    listed = [y for x in (*args, *kwargs.values()) for y in (x if type(x) is list else (x,))]
    return [x for x in listed if isinstance(x, Tensor)]


def strides_like(shape: Sequence[int], model: Tensor | None = None) -> tuple[int, ...]:
    """Dense strides, with the axes in the order of `model`'s, or else row-major."""
    steps = [0] * len(shape) if model is None else model.stride()
    strides, size = [1] * len(shape), 1
    for axis in sorted(reversed(range(len(shape))), key=lambda axis: steps[axis]):
        strides[axis], size = size, size * max(shape[axis], 1)
    return tuple(strides)


def is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all([n == 1 or a == b for n, a, b in zip(shape, strides, strides_like(shape))])


def on_meta(x: Tensor) -> Tensor:
    model = torch.empty(2**48, dtype=x.dtype, device="meta")
    model = model.as_strided(x.shape, x.stride(), x.storage_offset())
    model = model.conj() if x.is_conj() else model
    return torch.ops.aten._neg_view(model) if x.is_neg() else model


def view(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A view's results, as meta tensors."""
    with undispatched():
        return op(on_meta(args[0]), *args[1:], **kwargs)


def _run(op: Any, args: Any, kwargs: Any, make: Any, device: str = "cpu") -> Any:
    def given(x: Any) -> Any:
        if isinstance(x, torch.Generator):
            return torch.Generator()
        return torch.device(device) if isinstance(x, torch.device) else make(x)

    leaves, spec = pytrees.flatten((args, kwargs))
    with alone(), warnings.catch_warnings(action="ignore"):  # as of a variance of one element
        args, kwargs = pytrees.unflatten(spec, [given(x) for x in leaves])
        return op(*args, **kwargs)


def tiny(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A pointwise operation or a reduction on a few ones. It shows dtypes and the order of axes."""

    def ones(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return 1.0 if isinstance(x, float) else x
        shape = [min(n, 2) for n in x.shape]
        strides = [step * bool(own) for step, own in zip(strides_like(shape, x), x.stride())]
        return torch.ones(2**x.ndim, dtype=x.dtype, device="cpu").as_strided(shape, strides)

    return _run(op, args, kwargs, ones)


def _zeros(shape: Sequence[int], strides: Sequence[int], like: Tensor, device: str) -> Tensor:
    x = torch.empty_strided(shape, strides, dtype=like.dtype, device=device)
    # LAPACK's pivots are int32 and count from 1. With zeros, it writes out of bounds.
    return x if x.is_meta else x.fill_(x.dtype == torch.int32)


def _scaled(op: Any, args: Any, kwargs: Any) -> Any:
    """Its results, from operands whose sizes are replaced by their ranks."""
    name, tensors = op.overloadpacket.__name__, tensors_of(args, kwargs)
    sizes = dict(enumerate(sorted({0, 1, *[n for x in tensors for n in x.shape]})))
    ranks = {n: rank for rank, n in sizes.items()}

    def small(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return _zeros(shape := [ranks[n] for n in x.shape], strides_like(shape, x), x, "cpu")

    def large(x: Tensor) -> Tensor:
        shape = [sizes.get(rank, 0) for rank in x.shape]
        if name in ("cat", "stack"):
            axis = (*args, 0)[1]
            shape[axis] = sum(
                [y.shape[axis] if y.ndim == x.ndim else name == "stack" for y in tensors]
            )
        return torch.empty_strided(shape, strides_like(shape, x), dtype=x.dtype, device="meta")

    results = _run(op, args, kwargs, small)
    with undispatched():
        return large(results) if isinstance(results, Tensor) else tuple(map(large, results))


def result(op: Any, args: Sequence[Any], kwargs: dict[str, Any], meta: bool = True) -> Any:
    """Results with the right shapes, strides and dtypes, or `UNKNOWN`."""

    def on(device: str) -> Any:
        def zeros(x: Any) -> Any:
            return _zeros(x.shape, x.stride(), x, device) if isinstance(x, Tensor) else x

        return _run(op, args, kwargs, zeros, device)

    name, tensors = op.overloadpacket.__name__, tensors_of(args, kwargs)
    if any([part in name for part in _BY_DEVICE]) and not all([x.is_cpu for x in tensors]):
        return UNKNOWN
    ways: list[Callable[[], Any]] = [lambda: on("meta")] * (meta or is_view(op))
    if all([x.numel() <= SMALL for x in tensors]):
        ways.insert(0, lambda: on("cpu"))
    elif name in _SCALABLE or is_pointwise(op):
        ways.insert(0, lambda: _scaled(op, args, kwargs))
    for way in ways:
        state = torch.get_rng_state() if is_random(op) else None
        try:
            return way()
        except (RuntimeError, IndexError, ValueError, AssertionError):
            continue  # zeros are no valid input, or the real call will say why
        finally:
            if state is not None:
                torch.set_rng_state(state)
    return UNKNOWN
