"""Trees that are like another but for their values, dtype or leading axes."""

import functools
from typing import Literal

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import Scalar
from funcopt._base.pytrees import Tree
from funcopt.tree._arithmetic import each
from funcopt.tree._map import flattened
from funcopt.tree._map import map as tree_map


def _checked(dtype: object) -> torch.dtype | None:
    dtype = checks.torch_dtype(dtype)
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"`dtype` is {dtype!r}. Pass None or one of torch's, as in torch.bfloat16.")
    return dtype


def zeros_like(tree: Tree, dtype: torch.dtype | None = None) -> Tree:
    """Zeros with each leaf's shape, device and placements.

    >>> fo.tree.zeros_like({"w": torch.ones(2), "b": None})
    {'w': tensor([0., 0.]), 'b': None}
    """
    return full_like(tree, 0, dtype)


def ones_like(tree: Tree, dtype: torch.dtype | None = None) -> Tree:
    """Ones with each leaf's shape, device and placements.

    >>> fo.tree.ones_like([torch.zeros(2)])
    [tensor([1., 1.])]
    """
    return full_like(tree, 1, dtype)


def full_like(tree: Tree, fill_value: Scalar, dtype: torch.dtype | None = None) -> Tree:
    """`fill_value`, a number or a 0-d tensor, with each leaf's shape, device and placements.

    >>> fo.tree.full_like([torch.zeros(2)], 7.0)
    [tensor([7., 7.])]
    """
    dtype = _checked(dtype)

    def full(x: Tensor) -> Tensor:
        x = x if isinstance(x, Tensor) else torch.tensor(x)
        if not isinstance(fill_value, Tensor):
            return torch.full_like(x, fill_value, dtype=dtype)
        zeros = torch.zeros_like(x, dtype=dtype)
        return zeros + numerics.moved(fill_value, zeros.device, zeros.dtype)

    return each(full, tree)


def batch_shape(tree: Tree, shape: tuple[int, ...] = ()) -> Tree:
    """Copies of each leaf along new leading axes, as for the members of an ensemble.

    >>> fo.tree.batch_shape([torch.zeros(3)], (2,))[0].shape
    torch.Size([2, 3])
    """
    return tree_map(lambda x: x.expand((*shape, *x.shape)).clone(), tree)


def cast(tree: Tree, dtype: torch.dtype | None) -> Tree:
    """Each leaf in `dtype`. None changes nothing.

    >>> fo.tree.cast([torch.ones(1)], torch.bfloat16)
    [tensor([1.], dtype=torch.bfloat16)]
    """
    dtype = _checked(dtype)
    return tree if dtype is None else tree_map(lambda x: x.to(dtype=dtype), tree)


def cast_like(tree: Tree, other_tree: Tree) -> Tree:
    """Each leaf in the dtype of its match in `other_tree`, where that is a tensor.

    >>> fo.tree.cast_like([torch.ones(1)], [torch.zeros(1, dtype=torch.float64)])
    [tensor([1.], dtype=torch.float64)]
    """
    return tree_map(lambda x, y: x.to(y.dtype) if isinstance(y, Tensor) else x, tree, other_tree)


def dtype(
    tree: Tree, mixed_dtype_handler: Literal["promote", "highest", "lowest"] | None = None
) -> torch.dtype:
    """The dtype of a tree's leaves, or torch's default dtype if it has none.

    Args:
        tree: Tensors and None.
        mixed_dtype_handler: What to give if they differ: the dtype that all `"promote"` to, or
            the `"highest"` or `"lowest"` among them. With None it is an error.

    >>> fo.tree.dtype([torch.ones(1), torch.ones(1).half()], "lowest")
    torch.float16
    """
    handlers = (None, "promote", "highest", "lowest")
    handler = checks.choice("mixed_dtype_handler", mixed_dtype_handler, handlers)
    leaves = [torch.as_tensor(x).dtype for x in flattened(tree)[0] if x is not None]
    found = [*dict.fromkeys(leaves)] or [torch.get_default_dtype()]
    if len(found) == 1 or handler == "promote":
        return functools.reduce(torch.promote_types, found)
    for a in found if handler else ():
        if all(torch.promote_types(a, b) == (a if handler == "highest" else b) for b in found):
            return a
    reason = f", of which none is the {handler}" if handler else ""
    raise ValueError(
        f"The leaves are of {pytrees.some(found)}{reason}. Pass mixed_dtype_handler='promote'."
    )
