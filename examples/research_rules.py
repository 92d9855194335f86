"""PSGD-Kron, Dion and APOLLO as rules of your own, beside Adam on a small regression.

Each is a formula on one matrix, and is fused, sharded and translated to JAX as it stands. On
sharded leaves, Dion and APOLLO send only thin matrices between the ranks.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import mlp
import options
import plots
import torch
from torch.linalg import qr, solve_triangular
from tqdm import trange

import funcopt as fo


@fo.describe(left=fo.Field("slot", spread=True), right=fo.Field("slot", spread=True))
class KronState(NamedTuple):
    count: torch.Tensor
    momentum: Any
    left: Any
    right: Any


@dataclass(frozen=True)
class Kron(fo.Rule):
    """Whitens the momentum with two triangular factors, which it fits with a random probe.

    Li, "Preconditioned Stochastic Gradient Descent", 2018.
    """

    decay: float = 0.9
    fit_rate: float = 0.3
    seed: int = 0
    State = KronState

    def init_slot(self, name, param):
        zeros = super().init_slot(name, param)
        size = param.shape[name == "right"]
        return zeros if name == "momentum" else torch.eye(size, dtype=zeros.dtype).to(zeros.device)

    def fitted(self, factor, a, b):
        seen, wanted = a @ a.T, b @ b.T
        return factor - self.fit_rate / (seen + wanted).norm() * (seen - wanted).triu() @ factor

    def update_leaf(self, grad, param, count, momentum, left, right, *, key):
        momentum = self.decay * momentum + (1 - self.decay) * grad
        probe = fo.tree.random_like(key, grad, draw=count)
        a = left @ momentum @ right.T
        b = solve_triangular(left.T, probe, upper=False)
        b = solve_triangular(right, b, upper=True, left=False)
        left, right = self.fitted(left, a, b), self.fitted(right, a.T, b.T)
        update = left.T @ (left @ momentum @ right.T) @ right
        return update / update.square().mean().sqrt().clamp(min=1), momentum, left, right


@fo.describe(basis=fo.Field("slot", whole=True))
class DionState(NamedTuple):
    momentum: Any
    basis: Any


@dataclass(frozen=True)
class Dion(fo.Rule):
    """An orthonormal update of low rank, from one power iteration a step, with error feedback.

    Ahn and others, "Dion: Distributed Orthonormalized Updates", 2025.
    """

    fraction: float = 1 / 16  # the rank, over the shorter side
    decay: float = 0.95
    seed: int = 0
    State = DionState

    def init_slot(self, name, param):
        zeros = super().init_slot(name, param)
        if name == "momentum":
            return zeros
        shape = param.shape[1], max(1, int(self.fraction * min(param.shape)))
        return fo.tree.random_like(self.seed, zeros.new_zeros(shape))

    def update_leaf(self, grad, param, shared, momentum, basis):
        buffer = momentum + grad
        p = qr(buffer @ basis).Q
        r = buffer.T @ p
        momentum = buffer - (1 - self.decay) * p @ r.T
        size = r.norm(dim=0)
        basis = torch.where(size > 0, r / (size + 1e-8), basis)  # it outlives a zero gradient
        update = (grad.shape[0] / grad.shape[1]) ** 0.5 * p @ (r / (size + 1e-8)).T
        return update, momentum, basis


class ApolloState(NamedTuple):
    count: torch.Tensor
    mu: Any
    nu: Any
    norm: Any


@dataclass(frozen=True)
class Apollo(fo.Rule):
    """Scales each channel of the gradient as Adam would scale a random projection of it.

    Zhu and others, "APOLLO: SGD-like Memory, AdamW-level Performance", 2024.
    """

    rank: int = 4
    every: int = 200  # steps between projections, which are drawn again and never stored
    b1: float = 0.9
    b2: float = 0.999
    growth: float = 1.01  # the most by which the update's norm may grow in a step
    seed: int = 0
    State = ApolloState

    def init_slot(self, name, param):
        shape = () if name == "norm" else (max(param.shape), self.rank)
        return super().init_slot(name, param).new_zeros(shape)

    def shared(self, count):
        steps = count.double()
        return (count - 1) // self.every, 1 - self.b1**steps, 1 - self.b2**steps

    def update_leaf(self, grad, param, shared, mu, nu, norm, *, key):
        period, first, second = shared
        is_wide = grad.shape[0] < grad.shape[1]
        tall = grad.T if is_wide else grad
        projection = fo.tree.random_like(key, grad.new_zeros(tall.shape[1], self.rank), draw=period)
        low = tall @ (projection / self.rank**0.5)
        mu = self.b1 * mu + (1 - self.b1) * low
        nu = self.b2 * nu + (1 - self.b2) * low * low
        adapted = (mu / first) / ((nu / second).sqrt() + 1e-8)
        gain = adapted.norm(dim=1, keepdim=True) / (low.norm(dim=1, keepdim=True) + 1e-8)
        update = grad * (gain.T if is_wide else gain)
        size = update.norm()
        norm = torch.where(norm > 0, size.minimum(self.growth * norm), size)
        return update * (norm / (size + 1e-8)), mu, nu, norm


def are_matrices(params):
    return fo.tree.map(lambda x: x.ndim == 2, params)


def on_matrices(rule, learning_rate):
    """The rule for the matrices, and Adam for the other leaves."""
    routed = fo.partition({True: rule, False: fo.scale_by_adam()}, are_matrices)
    return fo.chain(routed, fo.scale_by_learning_rate(learning_rate))


def main(argv=None):
    args = options.parser(__doc__, steps=300).parse_args(argv)

    torch.manual_seed(0)
    teacher, start, x = mlp.init(16, 32, 8), mlp.init(16, 32, 8), torch.randn(512, 16)
    y = mlp.predict(teacher, x)
    rate = fo.cosine_decay_schedule(0.03, args.steps)
    rules = {"Adam": fo.scale_by_adam(), "Kron": Kron(), "Dion": Dion(0.25), "APOLLO": Apollo()}
    curves = {name: [] for name in rules}
    for name, rule in rules.items():
        tx, params = on_matrices(rule, rate), start
        step, state = fo.fuse(tx), tx.init(params)
        for _ in trange(args.steps, desc=name, mininterval=0.5):
            grads, loss = torch.func.grad_and_value(mlp.loss)(params, x, y)
            params, state = step(params, grads, state)
            curves[name].append(loss.item())
        print(f"{name}: the loss goes from {curves[name][0]:.3f} to {curves[name][-1]:.5f}")

    figure, axes = plots.panels()
    for name, curve in curves.items():
        axes.semilogy(curve, label=name)
    axes.set(title="Training loss", xlabel="step")
    plots.save(figure, args.out / "research_rules.png")
    return curves


if __name__ == "__main__":
    main()
