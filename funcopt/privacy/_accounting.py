"""The privacy that a run spends, as the `dp-accounting` package works it out."""

import functools
import math
from typing import Any

from funcopt._base import checks
from funcopt.privacy import _inputs

# Fractional orders add little here, and their series can fail to converge.
_RENYI_ORDERS = (*range(2, 64), *(2**n for n in range(6, 13)))
_LEAST_NOISE, _MOST_NOISE = 0.05, 1e6


def epsilon(noise_multiplier: float, sample_rate: float, steps: int, delta: float) -> float:
    """The ε of an (ε, `delta`) guarantee, after `steps` noisy steps on Poisson batches.

    Two data sets are neighbours if one has one more example. The result is an upper bound, from
    the privacy loss distribution, or from Rényi divergences in the rare case that they give less.
    It needs `pip install "funcopt[privacy]"`.

    Args:
        noise_multiplier: As given to `add_noise`. With 0, ε is infinite.
        sample_rate: As given to `PoissonSampler`.
        steps: Logical batches so far, empty and skipped ones included.
        delta: Usually well under one over the number of examples.

    Example:
        >>> round(fo.privacy.epsilon(1.0, sample_rate=0.01, steps=1000, delta=1e-5), 2)
        1.83
    """
    noise = checks.non_negative("noise_multiplier", _inputs.host_value(noise_multiplier))
    return _epsilon(noise, *_run(sample_rate, steps, delta, least_steps=0))


def calibrate_noise(target_epsilon: float, sample_rate: float, steps: int, delta: float) -> float:
    """The least noise multiplier, to about 0.1%, for which `epsilon` is within `target_epsilon`.

    Example:
        >>> round(fo.privacy.calibrate_noise(3.0, sample_rate=0.05, steps=200, delta=1e-5), 1)
        1.3
    """
    target = checks.number("target_epsilon", _inputs.host_value(target_epsilon), above=0)
    run = _run(sample_rate, steps, delta, least_steps=1)
    _dp_accounting()
    from scipy.optimize import brentq  # dp-accounting depends on SciPy.

    @functools.cache
    def excess(noise: float) -> float:
        return math.log(max(_epsilon(noise, *run), 1e-300) / target)

    low = high = 2.0
    while excess(high) > 0 and high < _MOST_NOISE:
        low, high = high, high * 2
    while excess(low) <= 0 and low > _LEAST_NOISE:
        low, high = low / 1.5, low
    if not excess(high) <= 0 < excess(low):
        raise ValueError(
            f"No noise multiplier from {_LEAST_NOISE} to {_MOST_NOISE:g} spends "
            f"target_epsilon={target:g}: choose a usual budget, such as 1 to 8, and a delta "
            "well under sample_rate."
        )
    noise = brentq(excess, low, high, rtol=5e-4)
    while excess(noise) > 0:
        noise *= 1.0005
    return noise


def _run(sample_rate: Any, steps: Any, delta: Any, least_steps: int) -> tuple[float, int, float]:
    meaning = "a value well under one over the number of examples, such as 1e-5"
    return (
        _inputs.sample_rate(sample_rate),
        checks.integer("steps", _inputs.host_value(steps), at_least=least_steps),
        _inputs.probability("delta", delta, meaning, below=1),
    )


def _epsilon(noise: float, sample_rate: float, steps: int, delta: float) -> float:
    dp = _dp_accounting()
    if steps == 0 or noise == 0:
        return math.inf if steps else 0.0
    step = dp.PoissonSampledDpEvent(sample_rate, dp.GaussianDpEvent(noise))
    renyi = dp.rdp.RdpAccountant(_RENYI_ORDERS).compose(step, steps).get_epsilon(delta)
    if noise < _LEAST_NOISE / 2:
        return float(renyi)
    # A coarser grid is still an upper bound, and keeps time and memory in check as ε grows.
    grid = min(max(1e-4, renyi * 5e-5), 1.0)
    losses = dp.pld.PLDAccountant(value_discretization_interval=grid).compose(step, steps)
    return float(min(renyi, losses.get_epsilon(delta)))


def _dp_accounting() -> Any:
    try:
        import dp_accounting
    except ImportError as error:
        raise ImportError(
            'Privacy accounting needs the dp-accounting package: pip install "funcopt[privacy]".'
        ) from error
    return dp_accounting
