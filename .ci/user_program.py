"""A user's program, which must type-check against the installed package."""

from dataclasses import dataclass
from typing import Any, assert_type

import torch

import funcopt as fo


@dataclass(frozen=True)
class Halve(fo.Rule):
    def update_leaf(self, grad: torch.Tensor, param: Any, shared: Any, *slots: torch.Tensor) -> Any:
        return grad / 2


rate = fo.warmup_cosine_decay_schedule(0.0, 1e-3, warmup_steps=10, decay_steps=100)
tx = fo.chain(fo.clip_by_global_norm(1.0), Halve(), fo.adamw(rate, mask=~fo.match("bias")))
assert_type(tx, fo.GradientTransformation)

params = {"bias": torch.zeros(3)}
state = tx.init(params)
assert_type(fo.step(tx, params, params, state)[0], dict[str, torch.Tensor])
assert_type(fo.fuse(tx)(params, params, state)[0], dict[str, torch.Tensor])
assert_type(fo.global_norm(params), torch.Tensor)
assert_type(fo.state_dict(state), dict[str, torch.Tensor])
optimizer: torch.optim.Optimizer = fo.Optimizer(torch.nn.Linear(1, 1), tx)


def mistakes() -> None:
    fo.adam(lr=0.1)  # type: ignore[call-arg]
    fo.adam("0.1")  # type: ignore[arg-type]
