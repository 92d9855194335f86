"""Random trees."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._distributed import layout as _layout
from funcopt.tree import _random
from funcopt.tree._arithmetic import summed
from funcopt.tree._like import cast_like, zeros_like
from funcopt.tree._map import flattened
from funcopt.tree._map import map as tree_map


def _key(rng_key: Any, leaves: list[Any]) -> Tensor:
    return numerics.as_key(checks.random_key("rng_key", rng_key), numerics.device_of(leaves))


def split_key_like(rng_key: int | Tensor, target_tree: Tree) -> Tree:
    """An independent key for each leaf, from an int or a key. A key is four int32 words.

    >>> keys = fo.tree.split_key_like(0, {"a": torch.ones(2), "b": torch.ones(3)})
    >>> keys["a"].shape, torch.equal(keys["a"], keys["b"])
    (torch.Size([4]), False)
    """
    leaves, spec = flattened(target_tree, "target_tree")
    keys = _random.split(_key(rng_key, leaves), len(leaves))
    return pytrees.unflatten(spec, [None if x is None else k.clone() for x, k in zip(leaves, keys)])


def random_like(
    rng_key: int | Tensor,
    target_tree: Tree,
    sampler: Literal["normal", "uniform", "hashed"] | Callable[..., Tensor] = "normal",
    dtype: torch.dtype | None = None,
    *,
    draw: int | Tensor = 0,
) -> Tree:
    """Random values like each leaf. They depend on the key alone, not on how a leaf is sharded.

    Args:
        rng_key: An int, or a key from `split_key_like`.
        target_tree: Gives the shapes, devices and placements.
        sampler: `"normal"`, `"uniform"` between 0 and 1, or a function `(key, shape, dtype)`
            that returns the whole leaf. `"hashed"` is uniform too, and far cheaper, but its
            elements are not fully independent: it suits rounding, and not privacy.
        dtype: By default, each leaf's.
        draw: A number, such as a step's count. Each gives other values from the same key.

    >>> fo.tree.random_like(0, [torch.empty(10_000)], "uniform")[0].mean().round(decimals=1)
    tensor(0.5000)
    """
    like = target_tree
    if dtype is not None or not all(
        [x is None or isinstance(x, Tensor) for x in flattened(like)[0]]
    ):
        like = zeros_like(like, dtype)
    leaves, spec = pytrees.flatten(like := summed(like))
    key = _key(rng_key, leaves)
    if callable(sampler):

        def sample(x: Tensor, own_key: Tensor) -> Tensor:
            whole = numerics.moved(sampler(own_key.clone(), x.shape, x.dtype), x.device)
            return _layout.scatter(whole, _layout.layout_of(x))

        keys = _random.split(key, len(leaves), draw)
        return tree_map(sample, like, pytrees.unflatten(spec, list(keys)))
    for index, x in enumerate(leaves):
        if x is not None and not numerics.is_inexact(x):
            raise TypeError(
                f"{pytrees.leaf_name('target_tree', spec, index)} would be drawn in {x.dtype}. "
                "Pass a floating `dtype`, or a `sampler` function of your own."
            )
    samplers = {"normal": _random.normal, "uniform": _random.uniform, "hashed": _random.hashed}
    draws = samplers[checks.choice("sampler", sampler, tuple(samplers))](key, draw, leaves)
    return cast_like(pytrees.unflatten(spec, draws), like)
