"""What the checkpoint tests share."""

import optree
import torch
import torch.distributed as dist

import funcopt as fo
from tests.support.pure import eager_step


def assert_same(got, expected):
    """The same structure, types, dtypes and bits."""
    (ours, spec), (theirs, other) = (optree.tree_flatten(t) for t in (got, expected))
    assert spec == other, (spec, other)
    for a, b in zip(ours, theirs):
        assert type(a) is type(b), (a, b)
        if hasattr(a, "placements"):
            assert (a.device_mesh, a.placements) == (b.device_mesh, b.placements)
            a, b = a.to_local(), b.to_local()
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def stepped(tx, params, steps=1):
    """The state after some steps in which each parameter is its own gradient."""
    state = tx.init(params)
    with torch.no_grad():
        for _ in range(steps):
            state = eager_step(tx, params, params, state)[1]
    return state


def uneven_window(flat=None):
    """Export a window that holds (8, 1) on rank 0 and (0, 3) on rank 1, or load and close one."""
    tx = fo.accumulate(fo.sgd(1.0), 4, loss="sum", target="mean", group=dist.group.WORLD)
    params = [torch.zeros(())]
    if flat is None:
        grad, count = [(8.0, 1), (0.0, 3)][dist.get_rank()]
        state = tx.update([torch.tensor(grad)], tx.init(params), params, count=count)[1]
        return fo.state_dict(state)
    state = fo.load_state_dict(tx.init(params), flat)
    return -tx.update([None], state, params, count=0, flush=True)[0][0].item()
