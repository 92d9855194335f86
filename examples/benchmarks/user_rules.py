"""Rules as a user writes them, fused: beside the built-in ones, and beside `_foreach_` code.

python examples/benchmarks/user_rules.py [--trees small]
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import common
import torch

import funcopt as fo

RATE, DECAY, B1, B2, EPS = 1e-3, 0.1, 0.9, 0.999, 1e-8


class Moments(NamedTuple):
    count: Any
    mu: Any
    nu: Any


@dataclass(frozen=True)
class AdamLike(fo.Rule):
    State = Moments
    needs_params = True

    def shared(self, count):
        return 1 / (1 - B1 ** count.double()), 1 / (1 - B2 ** count.double())

    def direction(self, grad, shared, mu, nu):
        mu, nu = mu.lerp(grad, 1 - B1), nu.lerp(grad * grad, 1 - B2)
        return mu * shared[0] / ((nu * shared[1]).sqrt() + EPS), mu, nu


class Lamb(AdamLike):
    def update_leaf(self, grad, param, shared, mu, nu):
        update, mu, nu = self.direction(grad, shared, mu, nu)
        update = update + DECAY * param
        size, length = param.norm(), update.norm()
        return update * torch.where((size > 0) & (length > 0), size / length, 1.0), mu, nu


class CautiousAdamW(AdamLike):
    def update_leaf(self, grad, param, shared, mu, nu):
        update, mu, nu = self.direction(grad, shared, mu, nu)
        keep = (mu * grad > 0).to(grad.dtype)
        return update * keep / keep.mean().clamp(min=1e-3) + DECAY * param, mu, nu


class Factors(NamedTuple):
    count: Any
    rows: Any  # of a vector, its whole second moment
    columns: Any


@dataclass(frozen=True)
class Adafactor(fo.Rule):
    State = Factors
    needs_params = True

    def init_slot(self, name, param):
        if param.ndim < 2:
            return torch.zeros_like(param) if name == "rows" else param.new_zeros(())
        return param.new_zeros((len(param), 1) if name == "rows" else (1, param.shape[1]))

    def shared(self, count):
        return count.double() ** -0.8

    def update_leaf(self, grad, param, shared, rows, columns):
        square = grad * grad + 1e-30
        if grad.ndim < 2:
            rows = rows.lerp(square, shared)
            update = grad * rows.rsqrt()
        else:
            rows = rows.lerp(square.mean(1, keepdim=True), shared)
            columns = columns.lerp(square.mean(0, keepdim=True), shared)
            update = grad * (rows / rows.mean()).rsqrt() * columns.rsqrt()
        scale = param.square().mean().sqrt().clamp(min=1e-3)
        return update * (scale / update.square().mean().sqrt().clamp(min=1)), rows, columns


def fused(tx, values, grads):
    params, step = common.parameters(values), fo.fuse(tx, donate=True)
    state = tx.init(params)
    return lambda: step(params, grads, state), params


def cautious_foreach(values, grads):
    params = common.parameters(values)
    weights, gs, steps = list(params.values()), list(grads.values()), iter(range(1, 10**9))
    mus, nus = [[torch.zeros_like(p) for p in weights] for _ in range(2)]

    @torch.no_grad()
    def step():
        count = next(steps)
        torch._foreach_lerp_(mus, gs, 1 - B1)
        torch._foreach_mul_(nus, B2)
        torch._foreach_addcmul_(nus, gs, gs, 1 - B2)
        keeps = torch._foreach_mul(mus, gs)
        torch._foreach_sign_(keeps)
        torch._foreach_clamp_min_(keeps, 0)
        shares = [keep.mean() for keep in keeps]  # `_foreach_norm` stops counting at 2**25
        torch._foreach_clamp_min_(shares, 1e-3)
        torch._foreach_mul_(keeps, mus)
        torch._foreach_div_(keeps, shares)
        roots = torch._foreach_sqrt(nus)
        torch._foreach_div_(roots, (1 - B2**count) ** 0.5)
        torch._foreach_add_(roots, EPS)
        torch._foreach_mul_(weights, 1 - RATE * DECAY)
        torch._foreach_addcdiv_(weights, keeps, roots, -RATE / (1 - B1**count))

    return step, params


def contests(values, grads):
    def users(rule):
        return fused(fo.chain(rule, fo.scale_by_learning_rate(RATE)), values, grads)

    lamb = fo.lamb(RATE, eps=EPS, weight_decay=DECAY)
    yield "LAMB", "`lamb`", users(Lamb()), fused(lamb, values, grads)
    yield "Adafactor", "`adafactor`", users(Adafactor()), fused(fo.adafactor(RATE), values, grads)
    yield "Cautious AdamW", "`_foreach_`", users(CautiousAdamW()), cautious_foreach(values, grads)


def main() -> None:
    parser = common.parser(__doc__, ["small", "gpt2"])
    rows = []
    for tree in parser.parse_args().trees:
        values, grads = common.make_tree(tree, 0), common.make_tree(tree, 1)
        for name, peer, (ours, params), (theirs, expected) in contests(values, grads):
            steps = {"user": ours, "peer": theirs}
            times = common.time_in_turn(steps, 9, repeats=20 if tree in ("small", "many") else 1)
            torch.testing.assert_close(params, expected, rtol=1e-3, atol=1e-4)
            rows.append(
                [tree, name, peer, *times.values(), f"{times['peer'] / times['user']:.2f}x"]
            )
            del ours, theirs, steps, params, expected
    header = ["Tree", "A user's rule", "Peer", "User's, ms", "Peer, ms", "Speed-up"]
    common.write_table("user_rules", header, rows)


if __name__ == "__main__":
    main()
