import math

import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from tests.support.bits import bits

START = torch.tensor([1.0, -0.0])


def adamw():
    return fo.adamw(0.1, weight_decay=0.1, amsgrad=True)


def test_a_skipped_step_changes_no_bit(on_each_path, eagerly):
    run = on_each_path(fo.apply_if_finite(adamw()), START)
    before = bits((run.params, run.state.inner_state))
    for bad in ([math.nan, 1.0], [1.0, math.inf], [-math.inf, math.inf]):
        assert bits((run(bad).params, run.state.inner_state)) == before
    assert [x.item() for x in run.state[:3]] == [3, False, 3]
    fresh = eagerly(adamw(), START)(1.0)
    assert_close((run(1.0).w, run.state.inner_state), (fresh.w, fresh.state))
    assert [x.item() for x in run.state[:3]] == [0, True, 3]
    before = bits((run.params, run.state.inner_state))
    assert bits((run(math.nan).params, run.state.inner_state)) == before


@pytest.mark.parametrize(("dtype", "big"), [(torch.float32, 3e38), (torch.float64, 1e308)])
def test_large_gradients_are_finite_though_their_norm_is_not(eagerly, dtype, big):
    run = eagerly(fo.apply_if_finite(fo.sgd(1.0)), START.to(dtype))
    assert run(torch.tensor(big, dtype=dtype)).state.last_finite


def test_the_imaginary_part_is_tested_too(eagerly):
    run = eagerly(fo.apply_if_finite(fo.sgd(1.0)), START.to(torch.complex64))
    assert not run(complex(1, math.nan)).state.last_finite


def test_found_inf_forces_a_skip(eagerly):
    run = eagerly(fo.apply_if_finite(fo.sgd(1.0)), START)
    assert run(1.0, found_inf=torch.ones(1)).w[0] == 1
    assert run(1.0, found_inf=torch.zeros(())).w[0] == 0
    with pytest.raises(TypeError, match="a tensor of one element"):
        run(1.0, found_inf=True)


def test_it_gives_up_when_told_to(eagerly):
    run = eagerly(fo.apply_if_finite(fo.sgd(1.0), 2), START)
    assert [run(math.nan).w[0].isnan().item() for _ in range(3)] == [False, False, True]


def test_inside_a_window_it_skips_the_window(on_each_path):
    run = on_each_path(fo.accumulate(fo.apply_if_finite(fo.sgd(1.0)), 2), START)
    assert bits(run(math.nan)(2.0).w) == bits(START)
    assert run(2.0)(4.0).w[0] == 1 - 3
    assert fo.tree.get(run.state, "total_notfinite") == 1


def test_inside_a_window_found_inf_counts_at_any_micro_step(on_each_path):
    run = on_each_path(fo.accumulate(fo.apply_if_finite(fo.sgd(1.0)), 2), START)
    for found, count in [(1, 1), (0, 1), (0, 1), (1, 1), (1, 0), (0, 1)]:
        run(2.0, found_inf=torch.tensor([float(found)]), count=torch.tensor(count))
    assert (run.w[0], fo.tree.get(run.state, "total_notfinite")) == (1 - 2, 2)


def test_outside_a_window_it_drops_the_micro_batch_and_its_count(on_each_path):
    run, n = on_each_path(fo.apply_if_finite(fo.accumulate(fo.sgd(1.0), 2)), START), torch.tensor
    assert run(math.nan, count=n(5))(2.0, count=n(1)).w[0] == 1 - 2
    assert run(4.0, count=n(3))(math.inf, count=n(5)).w[0] == -1 - 4
    assert fo.tree.get(run.state, "total_notfinite") == 2


@pytest.mark.parametrize("loss", ["sum", "mean"])
def test_a_window_of_dropped_micro_batches_takes_no_step(eagerly, loss):
    run = eagerly(fo.apply_if_finite(fo.accumulate(adamw(), 2, loss=loss)), START)
    before = bits((run.params, run.state.inner_state.inner_opt_state))
    run(math.nan)(math.nan)
    assert bits((run.params, run.state.inner_state.inner_opt_state)) == before
    assert fo.tree.get(run.state, "gradient_step") == 1


def test_stages_before_a_guarded_window_skip_too(eagerly):
    tx = fo.apply_if_finite(fo.chain(fo.trace(0.5), fo.accumulate(fo.sgd(1.0), 2, loss="sum")))
    assert eagerly(tx, START)(2.0)(math.nan)(2.0)(0.0).w[0] == 1 - 2 - (3 + 1.5)
