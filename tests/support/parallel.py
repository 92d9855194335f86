"""A small transformer under each kind of parallelism. It is built on a rank."""

import gpt
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import funcopt as fo
from tests.support import ranks

WORLDS = {"ddp": 2, "fsdp": 2, "tp": 2, "pipeline": 2, "hsdp": 4, "fsdp x tp": 4}


def make_model():
    torch.manual_seed(0)
    return gpt.GPT(tokens=11, width=8, layers=2, heads=2, context=6)


def summed_loss(logits, targets):
    return gpt.loss_of(logits, targets, "sum")


class First(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.tokens, self.positions = model.tokens, model.positions
        self.blocks = nn.ModuleDict({"0": model.blocks[0]})

    def forward(self, ids):
        return self.blocks["0"](self.tokens(ids) + self.positions.weight)


class Second(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.tokens, self.norm = model.tokens, model.norm
        self.blocks = nn.ModuleDict({"1": model.blocks[1]})

    def forward(self, x):
        return self.norm(self.blocks["1"](x)) @ self.tokens.weight.T


class Parallel:
    """A model under one kind of parallelism, and the group that shares out its data."""

    def __init__(self, kind, precision, dtype=torch.float32):
        self.model = self.forward = make_model().to(dtype)
        self.group, self.schedule, self.over, self.exclude = None, None, None, None
        if kind == "pipeline":
            self.as_pipeline()
        if kind == "ddp":
            self.forward = nn.parallel.DistributedDataParallel(self.model)
        if kind in ("ddp", "fsdp", "hsdp"):
            self.group = dist.group.WORLD
        mesh = ranks.mesh(2, 2, names=("dp", "tp")) if WORLDS[kind] == 4 else ranks.mesh()
        if kind == "tp":
            self.split_blocks(mesh)
        if kind == "fsdp x tp":
            self.split_blocks(mesh["tp"])
            mesh, self.group = mesh["dp"], mesh.get_group("dp")
        if "sdp" in kind:
            policy = MixedPrecisionPolicy(precision, reduce_dtype=dtype)
            for module in (*self.model.blocks, self.model):
                fully_shard(module, mesh=mesh, mp_policy=policy)
        self.rank, self.size = (self.group.rank(), self.group.size()) if self.group else (0, 1)

    def split_blocks(self, mesh):
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        plan["qkv"] = ColwiseParallel(output_layouts=Replicate())
        plan["out"] = RowwiseParallel(input_layouts=Replicate())
        for block in self.model.blocks:
            parallelize_module(block, mesh, plan)

    def as_pipeline(self):
        self.model, self.over = (First, Second)[dist.get_rank()](self.model), dist.group.WORLD
        self.exclude = fo.match("tokens.weight") if dist.get_rank() == 1 else None
        stage = PipelineStage(self.model, dist.get_rank(), 2, torch.device("cpu"))
        self.schedule = ScheduleGPipe(stage, 2, summed_loss, scale_grads=False)

    def backward(self, inputs, targets):
        """Fill each `.grad`, and return this rank's number of tokens."""
        x, y = inputs.chunk(self.size)[self.rank], targets.chunk(self.size)[self.rank]
        self.model.zero_grad()
        if self.schedule is None:
            summed_loss(self.forward(x), y).backward()
        else:
            self.schedule.step(x) if dist.get_rank() == 0 else self.schedule.step(target=y)
            dist.all_reduce(self.model.tokens.weight.grad)
        return (y >= 0).sum()
