"""The counter-based generator that every random stage uses."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from funcopt._base import checks, numerics
from funcopt.tree import _random

KEY = numerics.as_key(0, "cpu")


@pytest.mark.slow
def test_the_cipher_is_jaxs_threefry():
    from jax.extend.random import threefry_2x32

    words = np.random.default_rng(0).integers(2**32, size=202, dtype=np.uint32)
    own = torch.from_numpy(words.view(np.int32))
    got = torch.cat(_random.threefry(own[0], own[1], own[2:102], own[102:]))
    np.testing.assert_array_equal(got.numpy().view(np.uint32), threefry_2x32(words[:2], words[2:]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_distributions(dtype):
    like = [torch.empty(500, 1000, dtype=dtype)]
    (normal,), (uniform,) = _random.normal(KEY, 0, like), _random.uniform(KEY, 0, like)
    assert normal.dtype == uniform.dtype == dtype and normal.shape == (500, 1000)
    assert stats.kstest(normal.flatten(), "norm").pvalue > 0.01
    assert stats.kstest(uniform.flatten(), "uniform").pvalue > 0.01
    assert 15 < (normal.abs() > 4).sum() < 52  # 31.7 expected


def test_extreme_bits_give_finite_values_and_long_tails():
    a, b = torch.cartesian_prod(*[torch.tensor([0, -1, 2**31 - 1, -(2**31)]).int()] * 2).T
    assert 7.5 < _random._box_muller(a, b, torch.float32).abs().max() < 7.6
    assert all(_random._unit_interval(a, b, t).max() < 1 for t in (torch.float32, torch.float64))


def test_keys_draws_leaves_and_neighbours_are_independent():
    like = [torch.empty(20_001)] * 2
    keys = [numerics.as_key(seed, "cpu") for seed in (0, 1, 2**32, 2**70, 2**127)]
    rows = [
        x
        for key in (*keys, *_random.split(KEY, 2))
        for draw in (0, 1)
        for x in _random.normal(key, draw, like)
    ]
    rows = torch.stack([x[1:] for x in rows] + [x[:-1] for x in rows])
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 0.035


def test_a_draw_depends_on_position_and_not_on_strides_dtype_or_other_leaves():
    wanted = _random.normal(KEY, 3, [torch.empty(2), torch.empty(12)])[1].view(3, 4)
    for like in (torch.empty(4, 3).T, torch.empty(3, 4).bfloat16(), torch.empty(3, 4).double()):
        none, got = _random.normal(KEY, torch.tensor(3).int(), [None, like])
        assert none is None
        assert_close(got.float(), wanted)


def test_complex_values_have_variance_one():
    (z,) = _random.normal(KEY, 0, [torch.empty(100_000, dtype=torch.complex64)])
    assert_close(torch.view_as_real(z).T.cov(), torch.eye(2) / 2, atol=0.01, rtol=0)


def test_seeds_as_tensors_under_vmap():
    def draw(seed):
        return _random.normal(numerics.as_key(seed, "cpu"), 0, [torch.empty(3)])[0]

    seeds = [5, 2**31, 2**40 + 7]
    assert_close(torch.vmap(draw)(torch.tensor(seeds)), torch.stack([draw(s) for s in seeds]))


@pytest.mark.parametrize("key", [-12345, 12345 << 128, "12345", 12345.0, True, torch.ones(2), None])
def test_a_bad_key_is_refused_and_not_shown(key):
    with pytest.raises((TypeError, ValueError), match="`key`.*Pass an int") as caught:
        checks.random_key("key", key)
    assert "12345" not in str(caught.value)
