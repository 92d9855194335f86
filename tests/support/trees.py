"""A call of each tree function, on two trees `x` and `y`, for funcopt's `tree` or optax's."""

import torch

import funcopt as fo

ON_ANY = {
    "add": lambda t, x, y: t.add(x, y, x),
    "add_scale": lambda t, x, y: t.add_scale(x, 0.3, y),
    "sub": lambda t, x, y: t.sub(x, y),
    "mul": lambda t, x, y: t.mul(x, y),
    "div": lambda t, x, y: t.div(x, y),
    "scale": lambda t, x, y: t.scale(t.norm(y), x),
    "where": lambda t, x, y: t.where(t.norm(x) < 0, x, y),
    "conj": lambda t, x, y: t.conj(x),
    "real": lambda t, x, y: t.real(x),
    "sum": lambda t, x, y: t.sum(x),
    "vdot": lambda t, x, y: t.vdot(x, y),
    "norm": lambda t, x, y: [t.norm(x, p, s) for p in (None, 1, "inf") for s in (False, True)],
    "size": lambda t, x, y: t.size(x),
    "allclose": lambda t, x, y: [t.allclose(x, x), t.allclose(x, y), t.allclose(x, y, atol=99.0)],
    "zeros_like": lambda t, x, y: t.zeros_like(x),
    "ones_like": lambda t, x, y: t.ones_like(x),
    "full_like": lambda t, x, y: t.full_like(x, t.norm(y)),
    "batch_shape": lambda t, x, y: t.batch_shape(x, (2, 3)),
    "cast_like": lambda t, x, y: t.cast_like(t.real(x), y),
    "update_moment": lambda t, x, y: t.update_moment(x, y, 0.9, 3),
    "per_elem_norm": lambda t, x, y: t.update_moment_per_elem_norm(x, t.real(y), 0.9, 2),
    "infinity_moment": lambda t, x, y: t.update_infinity_moment(x, t.real(y), 0.9, 0.1),
    "bias_correction": lambda t, x, y: t.bias_correction(x, 0.9, 3),
}
ON_REAL = {
    "clip": lambda t, x, y: [t.clip(x, -0.5, 0.2), t.clip(x, max_value=t.max(y) / 9), t.clip(x)],
    "max": lambda t, x, y: [t.max(x), t.max(t.clip(x, max_value=-9.0))],
    "min": lambda t, x, y: [t.min(x), t.min(t.clip(x, min_value=9.0))],
}
CASES = ON_ANY | ON_REAL

# These are not for optax.
OTHERS = {
    "random_like": lambda t, x, y: [t.random_like(3, x), t.random_like(3, x, "uniform")],
    "incremental_update": lambda t, x, y: fo.incremental_update(x, y, 0.3),
    "periodic_update": lambda t, x, y: fo.periodic_update(x, y, torch.tensor(4), 2),
}
