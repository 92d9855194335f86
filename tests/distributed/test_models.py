"""A transformer under each kind of parallelism follows torch.optim in one process."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import funcopt as fo
from funcopt._distributed import layout
from tests.support import ranks
from tests.support.parallel import WORLDS, Parallel, make_model, summed_loss
from tests.support.sharding import layouts, stepper, whole

pytestmark = pytest.mark.slow

STEPS, BOUND, BAD_STEP = 10, 0.05, 4
ADAMW = {"eps": 1e-4, "weight_decay": 0.1}


def batch(step, micro):
    """Four sequences, of which the later ones have more labels masked out."""
    generator = torch.Generator().manual_seed(10 * step + micro)
    inputs, targets = torch.randint(11, (2, 4, 6), generator=generator)
    return inputs, targets.masked_fill(torch.arange(6) < torch.arange(4)[:, None] + micro, -100)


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


def follows(kind, path, windows=False, precision=torch.float32, backend="aot_eager"):
    run = Parallel(kind, precision)
    clip = fo.clip_by_global_norm(BOUND, eps=1e-6, sharded_over=run.over, exclude=run.exclude)
    tx = fo.chain(clip, fo.adamw(0.01, **ADAMW))
    if windows:
        ranked = {"group": run.group, "synced": "mean"} if run.group else {"group": None}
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


@pytest.mark.full(kind="fsdp x tp")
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
