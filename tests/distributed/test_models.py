"""A transformer under each kind of parallelism follows torch.optim in one process."""

import copy
import math

import gpt
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import funcopt as fo
from funcopt._distributed import layout
from tests.support import ranks
from tests.support.sharding import layouts, stepper, whole

STEPS, BOUND, BAD_STEP = 10, 0.05, 4
ADAMW = {"eps": 1e-4, "weight_decay": 0.1}
WORLDS = {"ddp": 2, "fsdp": 2, "tp": 2, "pipeline": 2, "hsdp": 4, "fsdp x tp": 4}


def make_model():
    torch.manual_seed(0)
    return gpt.GPT(tokens=11, width=8, layers=2, heads=2, context=6)


def batch(step, micro):
    """Four sequences, of which the later ones have more labels masked out."""
    generator = torch.Generator().manual_seed(10 * step + micro)
    inputs, targets = torch.randint(11, (2, 4, 6), generator=generator)
    return inputs, targets.masked_fill(torch.arange(6) < torch.arange(4)[:, None] + micro, -100)


def summed_loss(logits, targets):
    return gpt.loss_of(logits, targets, "sum")


def reference(windows, precision, parts):
    """The parameters and norms from torch's own clip and AdamW."""
    model, norms = make_model(), {}
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, **ADAMW)
    for step in range(STEPS):
        if windows and step == BAD_STEP:
            continue
        batches = [batch(step, micro) for micro in range(2 if windows else 1)]
        divisor = sum((y >= 0).sum() for _, y in batches) if windows else parts
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
        cast = copy.deepcopy(model).to(precision)
        for x, y in (pair for xs, ys in batches for pair in zip(xs.chunk(parts), ys.chunk(parts))):
            grads = torch.autograd.grad(summed_loss(cast(x), y), list(cast.parameters()))
            for p, grad in zip(model.parameters(), grads):
                p.grad += grad.float() / divisor
        norms[step] = nn.utils.clip_grad_norm_(model.parameters(), BOUND).item()
        optimizer.step()
    return dict(model.named_parameters()), norms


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


def follows(kind, path, windows=False, precision=torch.float32, backend="aot_eager"):
    run = Parallel(kind, precision)
    clip = fo.clip_by_global_norm(BOUND, eps=1e-6, sharded_over=run.over, exclude=run.exclude)
    tx = fo.chain(clip, fo.adamw(0.01, **ADAMW))
    if windows:
        ranked = {"group": run.group, "synced": "mean"} if run.group else {}
        tx = fo.apply_if_finite(tx, sharded_over=run.over)
        tx = fo.accumulate(tx, 2, loss="sum", target="mean", **ranked)
    params = dict(run.model.named_parameters())
    state, step, norms = tx.init(params), stepper(path, tx, backend), {}
    placed = layouts((params, state))
    for i in range(STEPS):
        for micro in range(2 if windows else 1):
            count = run.backward(*batch(i, micro))
            grads = {name: p.grad for name, p in params.items()}
            if windows and i == BAD_STEP and (dist.get_rank() == 1 or kind == "ddp"):
                name = "blocks.1.up.weight"
                grads[name] = layout.assemble(
                    layout.local(grads[name]) * math.nan, layout.layout_of(grads[name])
                )
            with torch.no_grad():
                new, state = step(params, grads, state, **({"count": count} if windows else {}))
                assert layouts((new, state)) == placed
                for name in params if path != "fuse" else ():
                    params[name].copy_(new[name])
        norms[i] = fo.tree.get(state, "grad_norm").item()

    expected, expected_norms = reference(windows, precision, run.size)
    assert min(expected_norms.values()) > 2 * BOUND
    # A last-bit difference in a float32 weight can round it to another bfloat16.
    rtol, atol = (1e-4, 1e-5) if precision == torch.float32 else (1e-2, 1e-3)
    torch.testing.assert_close(
        {i: norms[i] for i in expected_norms}, expected_norms, rtol=rtol, atol=0
    )
    torch.testing.assert_close(whole(params), {k: expected[k] for k in params}, rtol=0, atol=atol)
    if path == "fuse":
        assert "fell back" not in step.explain(), step.explain()


@pytest.mark.parametrize("kind", WORLDS)
def test_clip_and_adamw(kind):
    ranks.run(WORLDS[kind], follows, kind, "step")


@pytest.mark.parametrize("path", ["fuse", pytest.param("step", marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", WORLDS)
def test_with_accumulation_and_the_guard(kind, path):
    ranks.run(WORLDS[kind], follows, kind, path, windows=True)


@pytest.mark.parametrize("windows", [False, True])
def test_mixed_precision(windows):
    ranks.run(2, follows, "fsdp", "fuse", windows, torch.bfloat16)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "windows", "backend"),
    [
        *[(kind, False, "aot_eager") for kind in WORLDS],
        ("fsdp", True, "aot_eager"),
        ("fsdp", False, "inductor"),
    ],
)
def test_compiled(kind, windows, backend):
    ranks.run(WORLDS[kind], follows, kind, "compile", windows, backend=backend)
