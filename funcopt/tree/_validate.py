"""Checks of the trees that enter a step. Paths are worked out only when there is an error."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcopt._base import compat, numerics, pytrees
from funcopt._base.pytrees import Spec, Tree
from funcopt._distributed import layout as _layout
from funcopt.tree import _leafwise


def tensors(tree: Tree, name: str) -> tuple[list[Any], Spec]:
    """Flatten a tree whose leaves must be dense tensors or None."""
    leaves, spec = pytrees.flatten(tree, name)
    check_dense(leaves, spec, name)
    return leaves, spec


def check_dense(leaves: Sequence[Any], spec: Spec, name: str) -> None:
    for index, leaf in enumerate(leaves):
        if leaf is None or (isinstance(leaf, Tensor) and leaf.layout == torch.strided):
            continue
        where = pytrees.leaf_name(name, spec, index)
        if isinstance(leaf, Tensor):
            raise TypeError(
                f"{where} is sparse ({leaf.layout}), which is not supported here. Only a COO "
                "gradient is, by `step`, `fuse` or `Optimizer` with the chain in sparse_rows, "
                "outside torch.compile and backward. Otherwise call .to_dense() on it, or build "
                "the embedding with sparse=False."
            )
        raise no_tensor(leaf, where)


def no_tensor(leaf: Any, where: str) -> TypeError:
    kind = type(leaf).__name__
    if isinstance(leaf, torch.nn.Module | Iterator):
        remedy = "Pass dict(model.named_parameters()), or a list."
    elif type(leaf).__module__.startswith("jax"):
        remedy = "Convert the tree with funcopt.interop.from_jax, or the chain with to_optax."
    elif isinstance(leaf, set | frozenset):
        remedy = "A set has no order, so it is no tree. Pass a list or a dict."
    elif dataclasses.is_dataclass(leaf):
        remedy = f"To make it a tree, call torch.export.register_dataclass({kind})."
    elif hides_tensors(leaf):
        remedy = "Pass a dict or a list, or register it: torch.utils._pytree.register_pytree_node."
    else:
        remedy = "Each leaf must be a tensor or None; torch.as_tensor converts most values."
    return TypeError(f"{where} is a {kind}, not a tensor. {remedy}")


def hides_tensors(leaf: Any, depth: int = 3) -> bool:
    """Whether a leaf was surely meant for a tree, since there are tensors just inside it."""
    if leaf is None or isinstance(leaf, (Tensor, int, float, complex, str)):
        return False
    if isinstance(leaf, (torch.nn.Module, Iterator)):
        return True
    if not depth or callable(leaf) or hasattr(leaf, "dtype"):
        return False
    held: Any
    if isinstance(leaf, Collection):
        held = leaf.values() if isinstance(leaf, Mapping) else leaf
    elif dataclasses.is_dataclass(leaf):
        held = [getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)]
    else:
        held = getattr(leaf, "__dict__", {}).values()
    inside = pytrees.leaves(list(itertools.islice(held, 64)))
    return any([isinstance(x, Tensor) or hides_tensors(x, depth - 1) for x in inside])


def difference(x: Tensor, reference: Tensor, *, placements: bool = False) -> tuple[str, str] | None:
    """How each of two leaves is, in the first respect other than dtype in which they differ."""
    if x.shape != reference.shape:
        return f"has shape {tuple(x.shape)}", f"has shape {tuple(reference.shape)}"
    if x.device != reference.device:
        return f"is on {x.device}", f"is on {reference.device}"
    sharded = _layout.is_sharded(x)
    if sharded != _layout.is_sharded(reference):
        return ("is a DTensor", "is a plain tensor")[:: 1 if sharded else -1]  # type: ignore[return-value]
    a: Any = x
    b: Any = reference
    if sharded and a.device_mesh != b.device_mesh:
        return f"is on {a.device_mesh}", f"is on another mesh, {b.device_mesh}"
    if sharded and placements and tuple(a.placements) != tuple(b.placements):
        return f"is placed {a.placements}", f"is placed {b.placements}"
    return None


def alike(x: Any, reference: Any) -> bool:
    """The usual case, told quickly: ordinary tensors of one shape, dtype and device."""
    return (
        type(x) is Tensor
        and type(reference) in _ORDINARY
        and x.dtype == reference.dtype
        and x.shape == reference.shape
        and x.device == reference.device
    )


_ORDINARY = (Tensor, torch.nn.Parameter)


def gradients(
    grads: Tree, params: Tree, name: str, *, any_precision: bool = False
) -> tuple[list[Any], Spec]:
    """Checked gradients, in the order and with the placements of the parameters, if given."""
    if params is None:
        leaves, spec = tensors(grads, name)
        references = leaves
    else:
        references, spec = tensors(params, "params")
        leaves = pytrees.line_up(spec, grads, name)
        check_dense(leaves, spec, name)
    wanted: list[Any] = [None] * len(leaves)
    for index, (grad, param) in enumerate(zip(leaves, references)):
        if grad is None or (alike(grad, param) and grad.dtype.is_floating_point):
            continue
        if (problem := _problem(grad, param, any_precision)) is not None:
            here, there = (pytrees.leaf_name(n, spec, index) for n in (name, "params"))
            raise ValueError(problem.replace("<grad>", here).replace("<param>", there))
        if _layout.is_sharded(param):
            wanted[index] = _layout.summed_placements(param)
    return _leafwise.place(leaves, wanted), spec


def _problem(grad: Tensor, param: Tensor | None, any_precision: bool) -> str | None:
    if param is None:
        return "<grad> is a tensor, but <param> is None. Pass None there too."
    if not numerics.is_inexact(param):
        return f"<grad> is given for a {param.dtype} leaf, which cannot be trained. Pass None."
    if grad is param:
        return None
    if (differs := difference(grad, param)) is not None:
        return f"<grad> {differs[0]}, but <param> {differs[1]}. Make it match its parameter."
    if grad.dtype != param.dtype and grad.dtype != numerics.working_dtype(param.dtype):
        fits = numerics.is_inexact(grad) and (param.is_complex() or not grad.is_complex())
        if not (any_precision and fits):
            return f"<grad> is {grad.dtype}, but <param> is {param.dtype}. Cast it with .to()."
    return None


def parameters(params: Tree) -> None:
    """What `init` requires: dense tensors, none of them pending a sum or sharing memory."""
    leaves, spec = pytrees.flatten(params, "params")
    if not compat.is_compiling() and max(map(len, spec.paths()), default=0) > pytrees.DEEPEST:
        raise pytrees.too_deep("params")
    check_dense(leaves, spec, "params")
    for index, leaf in enumerate(leaves):
        if _layout.is_partial(leaf):
            raise ValueError(
                f"{pytrees.leaf_name('params', spec, index)} is placed {leaf.placements}, and a "
                "pending sum cannot be updated exactly. Redistribute it to Shard or Replicate."
            )
    if not compat.is_compiling() and (pair := shared_memory(leaves)) is not None:
        first, second = (pytrees.leaf_name("params", spec, index) for index in pair)
        raise ValueError(
            f"{first} and {second} share memory, so they would be updated twice. List a tied "
            "weight once, as dict(model.named_parameters()) does, or clone one of them."
        )


def shared_memory(leaves: Sequence[Any]) -> tuple[int, int] | None:
    """Two leaves that are one tensor, or have a byte in common."""
    seen: dict[int, int] = {}
    spans = []
    for index, leaf in enumerate(leaves):
        if leaf is None:
            continue
        if seen.setdefault(id(leaf), index) != index:
            return seen[id(leaf)], index
        x = compat.stored_shard(leaf) if _layout.is_sharded(leaf) else leaf
        if compat.has_memory(x) and x.numel() and x.data_ptr():
            spans.append((str(x.device), x.data_ptr(), x.data_ptr() + extent(x), index, x))
    reaching: list[Any] = []
    for span in sorted(spans, key=lambda span: span[:4]):
        reaching = [other for other in reaching if other[0] == span[0] and other[2] > span[1]]
        for other in reaching:
            if overlap(other[4], span[4]):
                return min(other[3], span[3]), max(other[3], span[3])
        reaching.append(span)
    return None


def extent(x: Tensor) -> int:
    """The bytes from a non-empty tensor's first element to the end of its last."""
    return (1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride()))) * x.element_size()


def is_expanded(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return 0 in strides and any(step == 0 and size > 1 for step, size in zip(strides, shape))


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two strided tensors have a byte in common; interleaved ones may not."""
    return bool(np.shares_memory(np.asarray(_Addresses(a)), np.asarray(_Addresses(b))))


class _Addresses:
    """Shows NumPy where a tensor's elements lie. They are never read, so any device will do."""

    def __init__(self, x: Tensor) -> None:
        size = x.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (x.data_ptr(), True),
            "typestr": f"|V{size}",
            "shape": tuple(x.shape),
            "strides": tuple(step * size for step in x.stride()),
        }


STATE_REMEDY = "Use the state that this chain's `init` made from these parameters."


def other_state(state: Any, expected: type, stage: Any) -> TypeError:
    if type(state).__module__.startswith("optax."):
        return TypeError(
            f"`state` holds optax's {type(state).__name__}, where {stage!r} needs funcopt's "
            "state. Convert it with funcopt.interop.state_from_optax."
        )
    return TypeError(
        f"`state` is another chain's: {stage!r} expects {expected.__name__}, but got "
        f"{type(state).__name__}. {STATE_REMEDY}"
    )


def slots(
    state: Any, field: str, grads: Sequence[Any], spec: Spec, *, same_shape: bool = True
) -> list[Any]:
    """The column of a per-leaf field of the state, checked against the gradients."""
    column = pytrees.line_up(spec, getattr(state, field), "state")
    for index, (slot, grad) in enumerate(zip(column, grads)):
        if grad is None or alike(slot, grad):
            continue
        differs: tuple[str, str] | None = None
        if not isinstance(slot, Tensor) and (same_shape or not isinstance(slot, list)):
            differs = f"is a {type(slot).__name__}", "is a tensor"
        elif same_shape and isinstance(slot, Tensor):
            differs = difference(slot, grad)
        if differs is not None:
            raise slot_error(field, spec, index, differs)
    return column


def slot_error(field: str, spec: Spec, index: int, differs: tuple[str, str]) -> ValueError:
    return ValueError(
        f"The state's {pytrees.leaf_name(field, spec, index)} {differs[0]}, but its gradient "
        f"{differs[1]}. {STATE_REMEDY}"
    )
