"""Every entry gives optax's updates at every step, alone and in random chains."""

import random

import pytest
import torch

from tests.registry import SHAPES, Entry, entries, tiered
from tests.support.oracle import follow_optax


@pytest.mark.parametrize("entry", entries("optax"), ids=str)
def test_alone_in_float64(entry):
    follow_optax(entry, torch.float64)


@pytest.mark.slow
@pytest.mark.parametrize("entry", tiered(entries("optax"), "adamw:masked", "chain", "contrib.muon"))
def test_alone_in_float32(entry):
    follow_optax(entry, torch.float32)


def random_chain(seed):
    """Three entries in a row, and then a bounded step."""
    plain = [e for e in entries("optax") if e.chains and not e.extras and e.slack == 1]
    rng = random.Random(seed)
    parts = rng.sample([entry for entry in plain if entry.shapes == SHAPES], 3)

    def build(lib):
        return lib.chain(*[part.make(lib) for part in parts], lib.clip(1.0), lib.scale(-0.05))

    # A later stage may divide by what is left of a cancellation in an earlier one.
    return Entry(f"chain {seed}", build, steps=max(part.steps for part in parts), slack=1e3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=pytest.mark.full if s >= 12 else ()) for s in range(100)]
)
def test_in_a_random_chain(seed):
    follow_optax(random_chain(seed), torch.float64)
