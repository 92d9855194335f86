import math
import sys

import pytest

from funcopt.privacy import calibrate_noise, epsilon

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(
    ("noise", "rate", "steps", "delta"),
    [(1.0, 0.01, 1000, 1e-5), (0.7, 0.004, 300, 1e-6), (4.0, 0.2, 150, 1e-5)],
)
def test_epsilon_agrees_with_opacus(noise, rate, steps, delta):
    from opacus.accountants import PRVAccountant, RDPAccountant

    tight, loose = PRVAccountant(), RDPAccountant()
    tight.history = loose.history = [(noise, rate, steps)]
    spent = epsilon(noise, rate, steps, delta)
    # Opacus adds its allowance for error, 0.01, to its estimate.
    assert spent == pytest.approx(tight.get_epsilon(delta) - 0.01, abs=0.005)
    assert spent < loose.get_epsilon(delta)


def test_full_batches_match_the_gaussian_mechanisms_formula():
    def tail(x):
        return math.erfc(x / math.sqrt(2)) / 2

    spent, shift = epsilon(8.0, 1.0, 16, 1e-5), math.sqrt(16) / 8.0
    delta = tail(spent / shift - shift / 2) - math.exp(spent) * tail(spent / shift + shift / 2)
    assert 0.99e-5 < delta <= 1e-5


def test_extremes():
    assert epsilon(1.0, 0.1, 0, 1e-5) == 0
    assert epsilon(0.0, 0.1, 1, 1e-5) == math.inf
    assert 1e3 < epsilon(0.1, 0.1, 1000, 1e-5) < epsilon(0.01, 0.1, 1000, 1e-5) < math.inf
    assert epsilon(2.0, 0.01, 100, 1e-5) < epsilon(2.0, 0.01, 100, 1e-30) < math.inf


@pytest.mark.parametrize("target", [0.3, 8.0])
def test_calibrated_noise_is_enough_and_no_more(target):
    run = (0.05, 200, 1e-5)
    noise = calibrate_noise(target, *run)
    assert epsilon(noise, *run) <= target < epsilon(noise * 0.998, *run)


def test_a_budget_that_no_noise_spends_is_refused():
    with pytest.raises(ValueError, match="No noise multiplier.*such as 1 to 8"):
        calibrate_noise(1e9, 1.0, 1, 1e-5)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    with pytest.raises(ImportError, match=r"funcopt\[privacy\]"):
        epsilon(1.0, 0.1, 10, 1e-5)
