"""The memory that tensors take. torch's profiler misses what a collective's thread frees."""

import weakref

import optree
import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        made = op(*args, **kwargs or {})
        known = self.live.keys() | {id(x) for x in _storages((args, kwargs))}
        for storage in [x for x in _storages(made) if id(x) not in known]:
            self.live[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.live.pop, id(storage), None)
        self.peak = max(self.peak, sum(list(self.live.values())))
        return made


def _storages(tree):
    tensors = [x for x in optree.tree_leaves(tree) if isinstance(x, torch.Tensor)]
    return [x.untyped_storage() for x in tensors if x.is_cpu]


def peak_bytes(work):
    """The most that the CPU tensors which `work()` makes hold at once."""
    with _Allocations() as allocations:
        work()
    return allocations.peak
