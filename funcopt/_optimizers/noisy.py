"""Gradient descent with annealed noise."""

from torch import Tensor

from funcopt._checks import Scalar, ScalarOrSchedule
from funcopt._combine import chain
from funcopt._core import GradientTransformation, factory
from funcopt._transforms.noise import add_noise
from funcopt._transforms.scaling import descend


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
