"""State that a loss keeps where no operator shows it, found by running an example again."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from funcopt.privacy import clipped_grad

READS = {
    "item": lambda x: x.item(),
    "list": lambda x: x.tolist()[0],
    "numpy": lambda x: float(x.numpy()[0]),
    "branch": lambda x: 1e6 if x > 1 else 0.5,
}


@pytest.mark.parametrize("mode", ["auto", "loop"])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("store", [lambda: np.ones(1), lambda: {0: 1.0}], ids=["array", "dict"])
@pytest.mark.parametrize("first", [[], [0.0], [torch.nan]])
def test_a_running_mean_is_refused(mode, read, store, first):
    mean = store()

    def loss(w, x):
        value = read(x)
        mean[0] = 0.9 * mean[0] + 0.1 * (value if value == value else 0)
        return (w * x * float(mean[0])).sum()

    with pytest.raises(ValueError, match="run again.*keeps state.*public data"):
        clipped_grad(loss, mode=mode)(torch.ones(()), torch.tensor([*first, 1e6] + [0.5] * 5))


@pytest.mark.parametrize("place", [0, 3, 5])
@pytest.mark.parametrize(("keep", "extreme"), [(max, 1e6), (min, 1e-6)])
def test_a_running_peak_is_refused_wherever_it_comes(keep, extreme, place):
    peak, batch = [0.5], torch.full((6,), 0.5)
    batch[place] = extreme

    def loss(w, x):
        peak[0] = keep(peak[0], x.item())
        return (w * x * peak[0]).sum()

    with pytest.raises(ValueError, match="run again"):
        clipped_grad(loss)(torch.ones(()), batch)


def test_only_a_loss_that_reads_a_value_runs_again_and_its_draws_are_kept():
    def run(reads):
        calls = []

        def loss(w, x):
            calls.append(x.sum().item() if reads else None)
            return (F.dropout(w * x) * (random.random() + np.random.rand())).sum()

        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        result = clipped_grad(loss, mode="loop")(torch.ones(9), torch.ones(4, 9))
        return len(calls), (result, torch.rand(1), random.random(), np.random.rand())

    (plain, wanted), (reading, got) = run(False), run(True)
    assert (plain, reading) == (4, 5)
    assert_close(got, wanted, rtol=0, atol=0)
