"""Stages as users write them, with only public names."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import funcopt as fo


@dataclass(frozen=True)
class Of(fo.Rule):
    """The update is a function of the gradient."""

    fn: Any

    def update_leaf(self, grad, param, shared):
        return self.fn(grad)


def cautious(g):
    keep = (g > 0).to(g.dtype)
    return g * keep / keep.mean().clamp(min=1e-3)


def rows(g):
    return g.ndim > 1 and g.numel() > 0


REDUCING = {
    "cautious": cautious,
    "centred": lambda g: g - g.mean(),
    "unit": lambda g: g / (g.norm() + 1e-3),
    "one norm": lambda g: g / (1 + g.norm(p=1)) + g.norm(p=3) - g.norm(p=0),
    "size": lambda g: g / math.sqrt(g.numel() + 1),
    "two levels": lambda g: (g - g.mean()) / ((g - g.mean()).square().sum().sqrt() + 1),
    "variance": lambda g: g * g.var(correction=0) + g.std(unbiased=False) if g.numel() else g,
    "largest size": lambda g: g / (1 + g.abs().max()) + g.norm(p=math.inf) if g.numel() else g,
    "flags": lambda g: g * (g > 2).any() + (g > -9).all() + (g > 0).sum() + g.count_nonzero(),
    "rows": lambda g: g / g.norm(dim=-1, keepdim=True) if rows(g) else g,
    "columns": lambda g: g - g.mean(0) if rows(g) else g,
    "indexed": lambda g: g * g.sum(-1)[..., None] + g.abs().amax(0).unsqueeze(0) if rows(g) else g,
    "both": lambda g: g.sum(0, keepdim=True) * g.sum(-1, keepdim=True) * g if rows(g) else g,
    "middle": lambda g: g - g.mean(1, keepdim=True) if rows(g) else g,
    "transposed": lambda g: (g.mT / g.mT.norm(dim=0)).mT if rows(g) else g,
    "positions": lambda g: g * torch.arange(g.shape[-1]) if g.ndim else g,
}
SIGNED = {
    "extremes": lambda g: (g - 9).max() - g.min() * g if g.numel() else g,
    "row extremes": lambda g: g - (g - 9).amax(-1, keepdim=True) * g.amin(0) if rows(g) else g,
}


def polar(g):
    u, _, vh = torch.linalg.svd(g, full_matrices=False)
    return u @ vh


WHOLE = {
    "gram": lambda g: (g @ g.T) @ g / 10 + g if g.ndim == 2 else g,
    "polar": lambda g: polar(g) if g.ndim == 2 and g.numel() else g,
    "flat": lambda g: (g.reshape(-1) * g.flatten().cumsum(0)).view(g.shape),
    "sorted": lambda g: g.sort(-1).values - g.max(-1, keepdim=True).values if rows(g) else g,
    "sliced": lambda g: g - g[0] if rows(g) else g,
}


class RowState(NamedTuple):
    count: Any
    mu: Any
    nu: Any


@dataclass(frozen=True)
class RowAdam(fo.Rule):
    """Adam with one second moment for each row."""

    keepdim: bool = True
    State = RowState

    def init_slot(self, name, param):
        if name == "nu" and param.ndim > 1:
            return torch.zeros(
                param.shape[:-1] + (1,) * self.keepdim, dtype=param.dtype, device=param.device
            )
        return super().init_slot(name, param)

    def shared(self, count):
        return 1 - 0.99 ** count.double()

    def update_leaf(self, grad, param, shared, mu, nu):
        mu, square = mu.lerp(grad, 0.1), grad.square()
        nu = nu.lerp(square.mean(-1, keepdim=self.keepdim) if grad.ndim > 1 else square, 0.01)
        root = (nu / shared).sqrt() + 1e-8
        return mu / (root if self.keepdim or grad.ndim < 2 else root[..., None]), mu, nu


@fo.describe(count=fo.Field("counter", on_cpu=True))
class GaloreState(NamedTuple):
    count: Any
    basis: Any


@dataclass(frozen=True)
class Galore(fo.Rule):
    """Projects on a matrix's first two singular vectors, which it finds at every third step."""

    State = GaloreState

    def init_slot(self, name, param):
        return torch.zeros(param.shape[0], 2, dtype=param.dtype, device=param.device)

    def shared(self, count):
        return count % 3 == 1

    def update_leaf(self, grad, param, shared, basis):
        def refreshed():
            return torch.linalg.svd(grad, full_matrices=False)[0][:, :2]

        basis = fo.cond(shared, refreshed, lambda: basis)
        return basis @ (basis.T @ grad), basis


@fo.describe(size="shared")
class TrustState(NamedTuple):
    count: Any
    size: Any
    average: Any


@dataclass(frozen=True)
class Trust(fo.Stage):
    """Whole-tree sums, a mean of each leaf, and an extra."""

    decay: float = 0.5

    def init(self, params):
        size = torch.zeros_like(fo.tree.norm(params))
        return TrustState(size.int(), size, fo.tree.zeros_like(params))

    def update(self, updates, state, params, *, gain=1.0):
        average = fo.tree.update_moment(updates, state.average, self.decay, 1)
        size = self.decay * state.size + fo.tree.norm(updates) + fo.tree.vdot(updates, params).abs()
        count = state.count + 1
        smooth = fo.tree.bias_correction(average, self.decay, count)
        moves = fo.tree.map(lambda u, m: gain * (m - u.sum() / 100) / size, updates, smooth)
        return moves, TrustState(count, size, average)


@dataclass(frozen=True)
class Spikes(fo.Stage):
    """Takes signs in place of a gradient whose norm is above a bound."""

    bound: float

    def update(self, updates, state, params):
        def signs(updates):
            return fo.tree.map(torch.sign, updates)

        return fo.cond(fo.tree.norm(updates) > self.bound, signs, lambda u: u, updates), state


class Config:
    gain = 1.0

    def __init__(self):
        self.step = 0


def gain_of(config):
    return config.gain
