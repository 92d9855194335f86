"""Functions on trees of tensors, and on the named fields of a state.

They are pure torch code, for use in your own stages too. A None leaf is a missing gradient: maps
keep it, and reductions leave it out. A DTensor counts as its whole logical tensor.
"""

from funcopt._base import exports as _exports
from funcopt.tree._arithmetic import (
    add as add,
    add_scale as add_scale,
    bias_correction as bias_correction,
    clip as clip,
    conj as conj,
    div as div,
    mul as mul,
    real as real,
    scale as scale,
    sub as sub,
    update_infinity_moment as update_infinity_moment,
    update_moment as update_moment,
    update_moment_per_elem_norm as update_moment_per_elem_norm,
    where as where,
)
from funcopt.tree._draws import random_like as random_like, split_key_like as split_key_like
from funcopt.tree._fields import get as get, get_all_with_path as get_all_with_path, set as set
from funcopt.tree._like import (
    batch_shape as batch_shape,
    cast as cast,
    cast_like as cast_like,
    dtype as dtype,
    full_like as full_like,
    ones_like as ones_like,
    zeros_like as zeros_like,
)
from funcopt.tree._map import (
    flatten as flatten,
    leaves as leaves,
    map as map,
    map_params as map_params,
    map_with_path as map_with_path,
    unflatten as unflatten,
)
from funcopt.tree._reductions import (
    allclose as allclose,
    max as max,
    min as min,
    nbytes as nbytes,
    norm as norm,
    size as size,
    sum as sum,
    vdot as vdot,
)

_exports.list_exports(globals())
