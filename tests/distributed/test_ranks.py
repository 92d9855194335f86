"""The pool of ranks itself: other tests prove nothing unless its failures come through."""

import os

import pytest
import torch
import torch.distributed as dist

from tests.support import ranks

pytestmark = pytest.mark.slow


def add_up(offset):
    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return total.item(), os.getpid()


def leave_the_other_waiting(how):
    if dist.get_rank() == 0:
        os.read(os.pipe()[0], 1)
    if how == "exit":
        os._exit(1)
    assert how == "hang", "the reason"


def test_ranks_talk_and_are_reused():
    first = ranks.run(2, add_up, 10)
    assert [total for total, _ in first] == [21, 21]
    assert ranks.run(2, add_up, offset=10) == first


@pytest.mark.parametrize(
    ("how", "message"), [("raise", "the reason"), ("exit", "Rank 1 died"), ("hang", "not finish")]
)
def test_a_failure_is_reported_and_the_pool_restarts(how, message, monkeypatch):
    monkeypatch.setattr(ranks, "_pools", {})  # leave the shared ranks running
    with monkeypatch.context() as patch, pytest.raises(ranks.RankError, match=message):
        patch.setattr(ranks, "TIMEOUT", 0.5 if how == "hang" else ranks.TIMEOUT)
        ranks.run(2, leave_the_other_waiting, how)
    assert ranks.run(2, add_up, 0)[0][0] == 1
    ranks._close_all()


@pytest.mark.parametrize("size", [2])
@ranks.on(2)
def test_a_decorated_test_runs_on_ranks(size, tmp_path):
    assert ranks.mesh().size() == size and tmp_path.is_dir()
