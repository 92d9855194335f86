"""What the sharding tests share. All of it runs on a rank."""

import contextlib
import functools
from unittest import mock

import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import funcopt as fo
from funcopt._distributed import groups
from tests.support.pure import eager_step

PATHS = ("step", "compile", "fuse")


def stepper(path, tx, backend="aot_eager"):
    """`step(params, grads, state, **extra)` by one of `PATHS`, or by a back end of `fuse`."""
    if path in ("triton", "torch"):
        return fo.fuse(tx, donate=True, backend=path)
    if path == "fuse":
        return fo.fuse(tx, donate=True)
    if path == "compile":
        torch.compiler.reset()
        return torch.compile(functools.partial(fo.step, tx), fullgraph=True, backend=backend)
    return functools.partial(eager_step, tx)


def alone():
    """A block in which a rank works out what one process would get, with no `group` named."""
    return mock.patch.object(groups, "job_size", return_value=1)


def spread(x, mesh, *placements):
    """A copy of a tensor that every rank has, as a DTensor. It is replicated by default."""
    placements = placements or [Replicate()] * mesh.ndim
    return distribute_tensor(torch.as_tensor(x).clone(), mesh, placements, src_data_rank=None)


def whole(tree):
    return fo.tree.map(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, tree)


def layouts(tree):
    return fo.tree.map(
        lambda x: str((x.device_mesh, x.placements)) if isinstance(x, DTensor) else "plain", tree
    )


class _Collectives(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # see what it does on its shards instead
        name = op.overloadpacket.__name__
        if "c10d" in op.namespace and not name.startswith(("wait", "_wrap")):
            sent = args[name == "allgather_"]  # which takes its outputs first
            sent = sent if isinstance(sent, list) else [sent]
            self.calls.append((name, sum(x.nbytes for x in sent)))
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def collectives():
    """Gives a list that receives `(name, bytes)` for each collective in the block."""
    calls = []
    with _Collectives(calls):
        yield calls
