"""Random trees."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from funcopt import _checks, _numerics, _random, _trees
from funcopt._sharding import layout as _layout
from funcopt._trees import Tree
from funcopt.tree._like import cast_like, zeros_like
from funcopt.tree._map import flattened
from funcopt.tree._map import map as tree_map


def _key(rng_key: Any, leaves: list[Any]) -> Tensor:
    return _random.as_key(_random.check_key("rng_key", rng_key), _numerics.device_of(leaves))


def split_key_like(rng_key: int | Tensor, target_tree: Tree) -> Tree:
    """An independent key for each leaf, from an int or a key. A key is four int32 words.

    >>> keys = fo.tree.split_key_like(0, {"a": torch.ones(2), "b": torch.ones(3)})
    >>> keys["a"].shape, torch.equal(keys["a"], keys["b"])
    (torch.Size([4]), False)
    """
    leaves, spec = flattened(target_tree, "target_tree")
    keys = _random.split(_key(rng_key, leaves), len(leaves))
    return _trees.unflatten(spec, [None if x is None else k.clone() for x, k in zip(leaves, keys)])


def random_like(
    rng_key: int | Tensor,
    target_tree: Tree,
    sampler: Literal["normal", "uniform"] | Callable[..., Tensor] = "normal",
    dtype: torch.dtype | None = None,
) -> Tree:
    """Random values like each leaf. They depend on the key alone, not on how a leaf is sharded.

    Args:
        rng_key: An int, or a key from `split_key_like`.
        target_tree: Gives the shapes, devices and placements.
        sampler: `"normal"`, `"uniform"` between 0 and 1, or a function `(key, shape, dtype)`
            that returns the whole leaf.
        dtype: By default, each leaf's.

    >>> fo.tree.random_like(0, [torch.empty(10_000)], "uniform")[0].mean().round(decimals=1)
    tensor(0.5000)
    """
    like = zeros_like(target_tree, dtype)
    if callable(sampler):

        def sample(x: Tensor, key: Tensor) -> Tensor:
            whole = _numerics.moved(sampler(key, x.shape, x.dtype), x.device)
            return _layout.scatter(whole, _layout.layout_of(x))

        return tree_map(sample, like, split_key_like(rng_key, like))
    leaves, spec = _trees.flatten(like)
    for index, x in enumerate(leaves):
        if x is not None and not _numerics.is_inexact(x):
            raise TypeError(
                f"{_trees.leaf_name('target_tree', spec, index)} would be drawn in {x.dtype}. "
                "Pass a floating `dtype`, or a `sampler` function of your own."
            )
    normal = _checks.choice("sampler", sampler, ("normal", "uniform")) == "normal"
    draws = (_random.normal if normal else _random.uniform)(_key(rng_key, leaves), 0, leaves)
    return cast_like(_trees.unflatten(spec, draws), like)
