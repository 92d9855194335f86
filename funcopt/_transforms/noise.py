"""Adding annealed Gaussian noise to the updates."""

from typing import Any, NamedTuple

from torch import Tensor

from funcopt import _checks, _leafwise, _numerics, _random, _trees
from funcopt._checks import Scalar
from funcopt._core import BaseStage, Context, GradientTransformation, factory, frozen
from funcopt._descriptions import describe
from funcopt._properties import CONTRACTS
from funcopt._trees import Tree


@describe(count="counter", rng_key="key")
class AddNoiseState(NamedTuple):
    """The steps taken, and the key. Together they fix the next draw."""

    count: Tensor  # type: ignore[assignment]
    rng_key: Tensor


@frozen
class AnnealedNoise(BaseStage):
    eta: Scalar
    gamma: Scalar
    key: int | Tensor
    State = AddNoiseState
    properties = CONTRACTS

    def _init(self, params: Tree) -> Tree:
        device = _numerics.device_of(_trees.leaves(params))
        return self.State(_numerics.zero_count(device), _random.as_key(self.key, device))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        grads, spec = _trees.flatten(updates)
        count = _numerics.safe_increment(state.count)
        deviation = (self.eta / _numerics.widen(count) ** self.gamma).sqrt()
        noise = _random.normal(state.rng_key, state.count, grads)
        noisy = _leafwise.map_elements(
            lambda grad, draw: _numerics.add_scaled(grad, deviation, draw), grads, noise
        )
        return _trees.unflatten(spec, noisy), self.State(count, state.rng_key)


@factory
def add_noise(
    eta: Scalar, gamma: Scalar, key: int | Tensor | None = None, *, seed: int | None = None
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
    return AnnealedNoise(
        _checks.non_negative("eta", eta),
        _checks.non_negative("gamma", gamma),
        _random.check_key("key", 0 if key is None else key),
    )
