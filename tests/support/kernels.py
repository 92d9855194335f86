"""A rule of any formula, and checks of what kernels make of one."""

import random
from dataclasses import dataclass
from typing import NamedTuple

import optree
import torch

import funcopt as fo
from tests.support.engine import assert_unchanged, clipped_adamw, copied, follow, tree
from tests.support.pure import eager_step


class Slots(NamedTuple):
    count: torch.Tensor
    average: object


@dataclass(frozen=True)
class Formula(fo.Rule):
    fn: object
    State = Slots
    needs_params = True

    def update_leaf(self, grad, param, shared, average):
        return self.fn(grad, param, shared, average)


def assert_within(found, wanted, ulps, name, floor=0.0):
    """Equal but for `ulps` of the last place, with the same NaNs and the same signs of zero."""
    assert found.dtype == wanted.dtype, name
    if not wanted.is_floating_point():
        assert torch.equal(found, wanted), name
        return
    info = torch.finfo(wanted.dtype)
    slack = {"rtol": ulps * info.eps, "atol": ulps * info.eps * max(info.tiny, floor)}
    torch.testing.assert_close(found, wanted, equal_nan=True, msg=lambda m: f"{name}: {m}", **slack)
    zeros = (wanted == 0) & (found == 0)
    if name not in ("maximum", "minimum", "clamp", "fmax", "fmin", "relu", "frac", "hardtanh"):
        assert torch.equal(found[zeros].signbit(), wanted[zeros].signbit()), name


STEPS = [
    lambda a, b, c: a + b,
    lambda a, b, c: a - b,
    lambda a, b, c: a * b,
    lambda a, b, c: a / (b * b + 1),
    lambda a, b, c: 0.7 - a,
    lambda a, b, c: a.add(b, alpha=0.3),
    lambda a, b, c: a.addcmul(b, c),
    lambda a, b, c: a.lerp(b, 0.8),
    lambda a, b, c: a.lerp(b, c.tanh()),
    lambda a, b, c: a.maximum(b),
    lambda a, b, c: a.clamp(-0.5, 0.5),
    lambda a, b, c: (a.view(torch.int32) ^ -(2**31)).view(torch.float32),
    lambda a, b, c: a.sin(),
    lambda a, b, c: a.clone(),
]


def follow_a_random_formula(backend, seed):
    """Any mixture of scalars and leaves, in which a result may be an input or another result."""

    def formula(grad, param, count, average):
        chance, values = random.Random(seed), [grad, param, average, 1 / count, torch.tensor(0.4)]
        for _ in range(seed + 1):
            values.append(chance.choice(STEPS)(*chance.choices(values, k=3)))
        leaves = [x for x in values if x.ndim]
        return chance.choice(leaves[-2:]), chance.choice(leaves[-3:])

    def leaves(_=None):
        return [torch.randn(n) for n in (3, 40, 9000)]

    fused = follow(
        Formula(formula), leaves(), leaves, steps=2, backend=backend, rtol=1e-4, atol=1e-4
    )
    assert "fallback" not in fused.explain()


# Chains whose kernels move whole vectors where a leaf's shape and address allow it.
LAID_OUT = {
    "4 bits": lambda: fo.compact(clipped_adamw(), 4, min_size=8),
    "8 bits": lambda: fo.compact(fo.chain(fo.add_noise(0.1, 0.5), fo.lamb(0.01)), 8, min_size=8),
    "axes": lambda: fo.adafactor(0.01, min_dim_size_to_factor=4),
    "maxima": lambda: fo.sm3(0.1),
}


def assert_layout_changes_no_bit(name, device):
    """Triton's steps on aligned tensors are the eager ones, and equal those on shifted tensors."""

    def shifted(x):
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)

    shapes = {"wide": (19, 200), "tall": (68, 12), "deep": (5, 20, 8), "odd": (6, 67)}
    tx, params, grads = LAID_OUT[name](), *[tree(device=device, shapes=shapes) for _ in range(2)]
    fused = fo.fuse(tx, donate=True, backend="triton")
    params, state = eager_step(tx, params, tree(device=device, shapes=shapes), tx.init(params))
    expected = copied(eager_step(tx, params, grads, state))
    found = fused(*optree.tree_map(shifted, (params, grads, state)))
    assert_unchanged(fused(params, grads, state), found)
    for x, y in zip(*map(optree.tree_leaves, (found, expected)), strict=True):
        if x.dtype == torch.uint8:  # a last place that differs may tip a rounding
            assert (x != y).sum() <= 1 + x.numel() // 1000
        else:
            torch.testing.assert_close(x, y, rtol=1e-4, atol=1e-6)
