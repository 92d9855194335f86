"""Functions on trees of tensors, and on the named fields of a state.

They are pure torch code, for use in your own stages too. A None leaf is a missing gradient: maps
keep it, and reductions leave it out. A DTensor counts as its whole logical tensor.
"""

from funcopt.tree._arithmetic import (
    add,
    add_scale,
    bias_correction,
    clip,
    conj,
    div,
    mul,
    real,
    scale,
    sub,
    update_infinity_moment,
    update_moment,
    update_moment_per_elem_norm,
    where,
)
from funcopt.tree._draws import random_like, split_key_like
from funcopt.tree._fields import get, get_all_with_path, set
from funcopt.tree._like import batch_shape, cast, cast_like, dtype, full_like, ones_like, zeros_like
from funcopt.tree._map import map, map_params
from funcopt.tree._reductions import allclose, max, min, nbytes, norm, size, sum, vdot

__all__ = [
    "add",
    "add_scale",
    "allclose",
    "batch_shape",
    "bias_correction",
    "cast",
    "cast_like",
    "clip",
    "conj",
    "div",
    "dtype",
    "full_like",
    "get",
    "get_all_with_path",
    "map",
    "map_params",
    "max",
    "min",
    "mul",
    "nbytes",
    "norm",
    "ones_like",
    "random_like",
    "real",
    "scale",
    "set",
    "size",
    "split_key_like",
    "sub",
    "sum",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
    "vdot",
    "where",
    "zeros_like",
]
