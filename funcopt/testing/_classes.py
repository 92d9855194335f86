"""Running an optimizer class beside torch's."""

import io
from typing import Any

import torch

from funcopt import optim
from funcopt.testing import _cuda
from funcopt.testing._compare import expect_sound, ways
from funcopt.testing._trial import copied, expect_same_move, normal_like

OPTIONS: dict[str, dict[str, Any]] = {
    "AdamW": {},
    "Muon": {},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Adagrad": {"lr_decay": 0.1},
}
SHAPES = [(70, 75), (32, 128), (32, 128), (33, 5)]
# The leaves with no gradient at each step. The first and the last fall behind the others.
MISSING = [(0,), (), (3,), (), (), (), ()]
RESUMED = 3  # the step before which both take the other's checkpoint


def compare(name: str, device: torch.device, backend: str, ran: list[str]) -> str:
    """With two groups, a scheduler, missing gradients and a checkpoint.

    On CUDA, the last step may not make the host wait.
    """
    start = normal_like([torch.empty(shape, device=device) for shape in SHAPES], seed=0)
    both = [[x.requires_grad_() for x in copied(start)] for _ in range(2)]
    ours, theirs = (
        getattr(module, name)(
            [{"params": own[:2]}, {"params": own[2:], "lr": 0.05}], lr=0.1, **OPTIONS[name], **more
        )
        for module, own, more in zip((optim, torch.optim), both, ({"backend": backend}, {}))
    )
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(x, 0.8) for x in (ours, theirs)]
    for index, missing in enumerate(MISSING):
        if index == RESUMED:
            for made, saved in zip((ours, theirs), [_saved(theirs), _saved(ours)]):
                made.load_state_dict(saved)
        for own in both:
            for k, (param, grad) in enumerate(zip(own, normal_like(start, seed=100 + index))):
                param.grad = None if k in missing else grad
        is_strict = device.type == "cuda" and index == len(MISSING) - 1
        (_cuda.strictly(ours.step) if is_strict else ours.step)()
        theirs.step()
        ran += ways(ours, device)
        expect_sound(ours)
        for scheduler in schedulers:
            scheduler.step()
    for mine, other, first in zip(both[0], both[1], start):
        # torch's Muon iterates in bfloat16.
        expect_same_move([mine], [other], [first], 0.1 if name == "Muon" else 1e-4)
    return "ok"


def _saved(optimizer: torch.optim.Optimizer) -> Any:
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
