"""Leaves in every kind of placement, on four ranks."""

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import funcopt as fo
from funcopt._distributed import layout
from tests.support import ranks

# Shapes, some uneven or with empty shards, and their placements on a mesh of 2 x 2.
LEAVES = {
    "both": ((7, 5), (Shard(0), Shard(1))),
    "twice": ((9, 3), (Shard(0), Shard(0))),
    "hybrid": ((3, 7), (Replicate(), Shard(1))),
    "strided": ((8, 6), (_StridedShard(0, split_factor=2), Shard(0))),
    "thin": ((1, 6), (Shard(0), Replicate())),
    "copies": ((4, 4), (Replicate(), Replicate())),
    "plain": ((4, 5), None),
}


def wholes(seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return {k: torch.randn(s, dtype=dtype, generator=generator) for k, (s, _) in LEAVES.items()}


def spread(tree):
    mesh = ranks.mesh(2, 2)

    def place(x, placements):
        if placements is None:
            return x.clone()
        copies = DTensor.from_local(x.clone(), mesh, [Replicate()] * 2)
        return copies.redistribute(mesh, placements)

    return {name: place(x, LEAVES[name][1]) for name, x in tree.items()}


def gathered(tree):
    return fo.tree.map(layout.gather, tree)
