"""Sums that no leaf waits for are taken in the pass that writes the leaves."""

from typing import Any, NamedTuple

import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from tests.support.donation import copied, make
from tests.support.engine import clipped_adamw
from tests.support.pure import eager_step


def agrees(tx, backend, donate):
    fused, params, grads = fo.fuse(tx, donate=donate, backend=backend), make(), make()
    expected = copied(params), tx.init(params)
    got = params, tx.init(params)
    for _ in range(2):
        expected = eager_step(tx, expected[0], grads, expected[1])
        got = fused(got[0], grads, got[1])
        assert_close(got, expected)
    return fused.explain()


@pytest.mark.parametrize("donate", [False, True])
def test_norms_take_no_pass_of_their_own(backend, donate):
    lines = agrees(fo.track_norms(fo.skip_spikes(clipped_adamw())), backend, donate).splitlines()
    assert len([line for line in lines if "(float32), " in line and "a sum" in line]) == 2


@fo.describe(total="shared", scales="shared")
class Running(NamedTuple):
    total: Any
    scales: Any


class ReadsWhatIsOverwritten(fo.Stage):
    State = Running

    def init(self, params):
        return Running(torch.zeros(()), torch.ones(3))

    def update(self, updates, state, params):
        total = state.total + fo.global_norm(updates) * state.scales.cumsum(0)[1] * state.scales[0]
        return updates, Running(total, state.scales * 2)


def test_what_follows_them_reads_the_state_from_before_the_step(backend):
    agrees(fo.chain(fo.adam(0.1), ReadsWhatIsOverwritten()), backend, True)
