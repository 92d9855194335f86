"""Recent optimizers, as users' rules, take the same steps and draws in JAX."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import pytest
import torch
from research_rules import Apollo, Dion, Kron

import funcopt as fo
from funcopt.interop import to_jax, to_optax
from tests.support.interop import assert_close, jax_step

pytestmark = pytest.mark.slow


class MiniState(NamedTuple):
    count: torch.Tensor
    mu: Any
    nu: Any


@dataclass(frozen=True)
class NoisyMini(fo.Rule):
    """Adam-mini's second moment for each of two heads, and a noise that two extras scale."""

    seed: int = 7
    State = MiniState

    def init_slot(self, name, param):
        return param.new_zeros(2, 1) if name == "nu" else torch.zeros_like(param)

    def update_leaf(self, grad, param, count, mu, nu, *, key, value, heat=1.0):
        mu = mu.lerp(grad + heat * value * fo.tree.random_like(key, grad, draw=count), 0.1)
        nu = nu.lerp(grad.view(2, -1).square().mean(1, keepdim=True), 0.1)
        return (mu.view(2, -1) / nu.sqrt()).view_as(grad), mu, nu


RULES = {"kron": Kron(), "dion": Dion(1 / 2), "apollo": Apollo(2, every=2), "mini": NoisyMini()}


@pytest.mark.full(shapes=3)
@pytest.mark.parametrize("shapes", [1, 3])
@pytest.mark.parametrize("name", RULES)
def test_it_takes_torchs_steps(name, shapes):
    def drawn():
        return {"net": [torch.randn(x) for x in [(6, 4), (4, 6), (6, 4)][:shapes]]}

    torch.manual_seed(0)
    tx, params = RULES[name], drawn()
    theirs, state, arrays = to_optax(tx), tx.init(params), to_jax(params, copy=True)
    step, in_jax = jax_step(theirs), (arrays, jax.jit(theirs.init)(arrays))
    for i in range(3):
        grads, extra = drawn(), {"value": torch.rand(()), "heat": 1.0 + i} if name == "mini" else {}
        params, state = fo.step(tx, params, grads, state, **extra)
        in_jax = step(in_jax[0], to_jax(grads), in_jax[1], **to_jax(extra))
    assert_close(in_jax, (params, state), 2e-5)
