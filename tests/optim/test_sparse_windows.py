"""Sparse gradients in accumulation windows."""

import copy
import functools
import math
import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.pure import eager_step
from tests.support.sparse import ROWS, WIDTH, lazily, lazy, sparse, stepper, tree


@pytest.mark.parametrize("way", ["step", "donated", "Optimizer"])
@pytest.mark.parametrize("last", ["sparse", "none", "flush"])
def test_a_window_steps_the_rows_of_all_its_gradients(way, last):
    inner, params = fo.chain(fo.clip_by_global_norm(0.5), fo.sparse_rows(fo.adam(0.1))), tree()
    step, state = stepper(way, fo.accumulate(inner, 2), params), inner.init(params)
    for first, second in (([1, 2, 2], [2, 5]), ([7], [1]), ([], [])):
        a, b = ({"dense": tree()["dense"], "table": sparse(ids)} for ids in (first, second))
        assert_close(step(a)[0], params)
        if last == "flush":
            mean, moved = a, step(dict.fromkeys(a), flush=True)[0]
        else:
            moved = step(b if last == "sparse" else b | {"table": None})[0]
            b = b if last == "sparse" else b | {"table": sparse([])}
            mean = {k: (a[k] + b[k]) / 2 for k in a}
        params, state = lazily(inner, params, mean, state)
        assert_close(moved, params)


@pytest.mark.parametrize("way", ["step", "donated"])
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_window_steps_a_row_whose_gradient_was_zero(way, is_copied):
    """Its momentum moves it, as in one big batch. A copy of the state knows the row too."""
    inner, params = lazy(), tree()
    tx, expected = fo.accumulate(inner, 2), (params, inner.init(params))
    now = copy.deepcopy(params), tx.init(params)
    run = fo.fuse(tx, donate=True) if way == "donated" else functools.partial(fo.step, tx)
    for factor in (1.0, 0.0):
        parts = [sparse([3, 4]) * factor, sparse([8])]
        for part in parts:
            now = copy.deepcopy(now) if is_copied else now
            now = run(now[0], {"dense": params["dense"], "table": part}, now[1])
        mean = {"dense": params["dense"], "table": (parts[0] + parts[1]) / 2}
        expected = lazily(inner, expected[0], mean, expected[1])
        assert_close(now[0], expected[0])


def test_a_copied_window_keeps_the_zero_rows_of_a_complex_table():
    tx, params = (
        fo.accumulate(fo.sparse_rows(fo.add_decayed_weights(1.0)), 2),
        [torch.ones(9, 8) * 1j],
    )
    state = fo.step(tx, params, [sparse([4], 9, 8, torch.complex64) * 0], tx.init(params))[1]
    moved = fo.step(tx, params, [None], copy.deepcopy(state))[0][0]
    assert moved[:, 0].imag.tolist() == [1, 1, 1, 1, 2, 1, 1, 1, 1]


def test_a_tables_own_count_follows_its_windows():
    """A gradient with no rows counts only in the call that closes, where no copy can lose it."""
    ours = [nn.Parameter(torch.randn(ROWS, WIDTH).double()) for _ in range(2)]
    theirs = copy.deepcopy(ours)
    tx = fo.accumulate(fo.sparse_rows(fo.adam(0.1, eps=1e-30)), 2, loss="sum")
    optimizer, twin = fo.Optimizer(ours, tx), torch.optim.SparseAdam(theirs, 0.1, eps=1e-30)
    for own in (([1], None), (None, []), ([], None), (None, None), ([1], None)):
        for is_last, ids in enumerate(own):
            for p, q, rows in zip(ours, theirs, ([2], ids)):
                p.grad = None if rows is None else sparse(rows)
                if rows or (is_last and rows is not None):
                    q.grad = p.grad if q.grad is None else q.grad + p.grad
            optimizer.step()
        twin.step()
        twin.zero_grad()
        assert_close(ours, theirs)


@pytest.mark.parametrize("counts", [(0, 1), (1, torch.tensor(0))])
def test_a_micro_step_that_counts_for_nothing_holds_no_rows(counts):
    tx, start = fo.accumulate(fo.sparse_rows(fo.adamw(0.1, weight_decay=0.1)), 2), tree()["table"]
    params, state = [start], tx.init([start])
    for row, count in enumerate(counts):
        params, state = fo.step(tx, params, [sparse([row])], state, count=count)
    assert (params[0] != start).any(1).nonzero().tolist() == [[counts.index(1)]]


@pytest.mark.parametrize("way", ["step", "Optimizer"])
@pytest.mark.parametrize("guard", [fo.apply_if_finite, fo.skip_spikes])
def test_a_guard_inside_a_window_skips_all_its_rows(way, guard):
    inner, params = fo.chain(fo.clip_by_global_norm(0.5), lazy()), tree()
    step, state = stepper(way, fo.accumulate(guard(inner), 2), params), inner.init(params)
    for factor in (1.0, math.inf, 1.0):
        a, b = ({"dense": tree()["dense"], "table": sparse(ids)} for ids in ([1, 2], [2, 5]))
        step(a | {"table": a["table"] * factor})
        if factor == 1:
            params, state = lazily(inner, params, {k: (a[k] + b[k]) / 2 for k in a}, state)
        assert_close(step(b)[0], params)


@pytest.mark.parametrize("last", [None, [5]])
def test_a_dense_gradient_in_a_window_holds_every_row(last):
    """The state alone tells, so each call may have a new chain."""
    inner, params = fo.sparse_rows(fo.sgd(0.1, momentum=0.9)), [tree()["table"]]
    tx = fo.accumulate(inner, 2, loss="sum")
    now, expected = (params, tx.init(params)), (params, inner.init(params))
    for ids in ([1, 2], [2]):
        first, second = sparse(ids).to_dense(), last and sparse(last)
        for grad in (first, second):
            now = fo.step(copy.deepcopy(tx), now[0], [grad], copy.deepcopy(now[1]))
        expected = eager_step(inner, expected[0], [first + second if last else first], expected[1])
        assert_close(now[0], expected[0])


def test_a_window_reads_nothing_as_large_as_the_table():
    tx, params = fo.accumulate(lazy(), 3), [torch.zeros(30_000, 8)]
    step, state = fo.fuse(tx, donate=True, backend="torch"), tx.init(params)
    fo.step(tx, params, [sparse([], 30_000, 8, torch.float32)], state)  # which tries the rule
    with torch.profiler.profile(record_shapes=True) as profile:
        for ids in ([1, 7], None, [2], None, [9], [7]):
            step(params, [ids and sparse(ids, 30_000, 8, torch.float32)], state)
    on_tables = {x.name for x in profile.events() if x.input_shapes[:1] == [[30_000, 8]]}
    assert "aten::index_select" in on_tables
    assert not [x for x in on_tables if re.search("amin|amax|norm|any|nonzero|::copy_", x)]
    assert params[0].any(1).nonzero()[:, 0].tolist() == [1, 2, 7, 9]


@pytest.mark.full
@ranks.on(2)
def test_a_window_under_ddp_steps_the_rows_of_every_rank():
    import torch.distributed as dist

    torch.manual_seed(0)
    ours = nn.Embedding(ROWS, WIDTH, sparse=True, dtype=torch.float64)
    theirs, ids = copy.deepcopy(ours), torch.randint(ROWS, (4, 2, 3))
    options = {"loss": "sum", "target": "mean", "group": dist.group.WORLD}
    optimizer = fo.Optimizer(ours, fo.accumulate(lazy(), 2, **options, synced="mean"))
    twin, model = fo.Optimizer(theirs, lazy()), nn.parallel.DistributedDataParallel(ours)
    for window in ids.split(2):
        for batch in window:
            optimizer.zero_grad()
            model(batch[dist.get_rank()]).square().sum().backward()
            optimizer.step(count=3)
        twin.zero_grad()
        theirs(window).square().sum().div(12).backward()
        twin.step()
        assert_close(ours.weight, theirs.weight)
    with pytest.raises(ValueError, match="synced='mean'"):
        fo.Optimizer(theirs, fo.accumulate(lazy(), 2, **options)).step(count=3)
