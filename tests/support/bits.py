import optree
import torch


def bits(tree):
    """The bytes of each leaf, which tell -0.0 from 0.0 and compare NaN."""
    return [
        (x.dtype, x.detach().reshape(-1).view(torch.uint8).tolist())
        for x in optree.tree_leaves(tree)
    ]
