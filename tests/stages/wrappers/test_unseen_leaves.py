"""A leaf that a window never saw must not reach the others through a norm."""

import functools

import pytest
import torch

import funcopt as fo
from tests.support.pure import eager_step


@pytest.mark.parametrize("path", ["step", "fuse"])
@pytest.mark.parametrize("window", [fo.MultiSteps, fo.accumulate])
@pytest.mark.parametrize("last", [None, torch.ones(1)], ids=["missing", "given"])
def test_its_decay_is_no_part_of_a_later_norm(window, path, last):
    tx = window(fo.chain(fo.add_decayed_weights(1.0), fo.clip_by_global_norm(1.0)), 2)
    step = functools.partial(eager_step, tx) if path == "step" else fo.fuse(tx, backend="torch")
    params = {"seen": torch.ones(1), "unseen": torch.tensor([100.0])}
    state = tx.init(params)
    for grad in (torch.ones(1), last):
        params, state = step(params, {"seen": grad, "unseen": None}, state)
    torch.testing.assert_close(
        params, {"seen": torch.tensor([2.0]), "unseen": torch.tensor([100.0])}
    )
