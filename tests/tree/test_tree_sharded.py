"""The tree functions give the same values on DTensors as on whole tensors."""

import optree
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.trees import CASES, OTHERS


def spread(whole, rows):
    """Uneven shards, an empty shard, a replica, a pending sum, a plain tensor and None."""
    mesh = ranks.mesh()
    placed = {"rows": rows, "empty": Shard(0), "replica": Replicate()}
    leaves = {name: distribute_tensor(whole[name], mesh, [p]) for name, p in placed.items()}
    share = (0.25, 0.75)[mesh.get_rank()]
    return whole | leaves | {"sum": DTensor.from_local(whole["sum"] * share, mesh, [Partial()])}


@ranks.on(2)
def test_sharded_is_unsharded():
    torch.manual_seed(0)
    shapes = {"rows": (5, 3), "empty": (1, 2), "replica": (3,), "sum": (4,), "plain": (2,)}
    x, y = [{k: torch.randn(s) for k, s in shapes.items()} | {"none": None} for _ in range(2)]
    for name, case in (CASES | OTHERS).items():
        found = case(fo.tree, spread(x, Shard(0)), spread(y, Shard(1)))
        found = optree.tree_map(lambda v: v.full_tensor() if isinstance(v, DTensor) else v, found)
        assert_close({name: found}, {name: case(fo.tree, x, y)})
