"""Adding annealed Gaussian noise to the updates."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from funcopt import tree
from funcopt._base import checks, numerics, pytrees
from funcopt._base.checks import NonNegative, Scalar, ScalarOrSchedule
from funcopt._base.pytrees import Params, Updates
from funcopt._core import GradientTransformation, Stage, chain, describe
from funcopt._core.recipes import factory, frozen
from funcopt._stages.common import CONTRACTS, each
from funcopt._stages.scaling import descend


@describe(count="counter", rng_key="key")
class AddNoiseState(NamedTuple):
    """The steps taken, and the key. Together they fix the next draw."""

    count: Tensor  # type: ignore[assignment]
    rng_key: Tensor


@frozen
class AnnealedNoise(Stage):
    eta: Scalar
    gamma: Scalar
    key: int | Tensor
    State = AddNoiseState
    properties = replace(CONTRACTS, per_leaf=True)

    def init(self, params: Params) -> Any:
        device = numerics.device_of(pytrees.leaves(params))
        return self.State(numerics.zero_count(device), numerics.as_key(self.key, device))

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        count = numerics.safe_increment(state.count)
        deviation = (self.eta / numerics.widen(count) ** self.gamma).sqrt()
        noise = tree.random_like(state.rng_key, updates, draw=state.count)
        noisy = each(lambda grad, draw: numerics.add_scaled(grad, deviation, draw), updates, noise)
        return noisy, self.State(count, state.rng_key)


@factory
def add_noise(
    eta: NonNegative,
    gamma: NonNegative,
    key: int | Tensor | None = None,
    *,
    seed: int | None = None,
) -> GradientTransformation:
    """Add Gaussian noise of variance eta / t^gamma at step t, which counts from 1.

    The noise is the same on any layout. It gives no privacy: for that, see `privacy.add_noise`.
    Neelakantan and others, "Adding Gradient Noise Improves Learning for Very Deep Networks", 2015.

    Args:
        eta: The variance at the first step.
        gamma: How fast the variance falls.
        key: An int, or a key from `tree.split_key_like`. None is 0.
        seed: Another name for `key`.

    >>> tx, grads = fo.add_noise(4.0, 0.55, key=0), [torch.zeros(10_000)]
    >>> tx.update(grads, tx.init(grads))[0][0].std().round(decimals=1)
    tensor(2.)
    """
    if key is not None and seed is not None:
        raise ValueError("`seed` is another name for `key`. Pass only `key`.")
    key = key if seed is None else seed
    return AnnealedNoise(eta, gamma, checks.random_key("key", 0 if key is None else key))


@factory
def noisy_sgd(
    learning_rate: ScalarOrSchedule,
    eta: Scalar = 0.01,
    gamma: Scalar = 0.55,
    key: int | Tensor | None = None,
    *,
    seed: int | None = None,
) -> GradientTransformation:
    """Noisy SGD: the update is -rate·(g + N(0, eta / t^gamma)). See `add_noise`.

    Neelakantan and others, "Adding Gradient Noise Improves Learning for Very Deep Networks", 2015.

    >>> tx, params = fo.noisy_sgd(0.1, key=0), [torch.ones(10_000)]
    >>> fo.step(tx, params, params, tx.init(params))[0][0].mean().round(decimals=2)
    tensor(0.9000)
    """
    return chain(add_noise(eta, gamma, key, seed=seed), descend(learning_rate))
