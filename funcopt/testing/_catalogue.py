"""What the check of a machine runs: every optimizer, and all that kernels must get right."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt import contrib
from funcopt._core.combine import chain, freeze
from funcopt._core.protocol import GradientTransformation
from funcopt._engine.runtime.fused import FusedStep
from funcopt._stages.adafactor import adafactor
from funcopt._stages.adam import adam, adamw, nadam, nadamw
from funcopt._stages.adam_variants import adabelief, adamax, adamaxw, amsgrad, radam, yogi
from funcopt._stages.blocks import clip_by_block_rms
from funcopt._stages.clipping import clip_by_global_norm
from funcopt._stages.extrapolation import adan, optimistic_adam_v2, optimistic_gradient_descent
from funcopt._stages.layerwise import fromage, lamb, lars, scale_by_trust_ratio
from funcopt._stages.lbfgs import lbfgs
from funcopt._stages.noise import add_noise, noisy_sgd
from funcopt._stages.novograd import novograd
from funcopt._stages.polyak import polyak_sgd
from funcopt._stages.rms import adadelta, adagrad, rmsprop
from funcopt._stages.rounding import compensate_rounding, round_stochastically
from funcopt._stages.sgd import sgd
from funcopt._stages.signs import lion, rprop, sign_sgd, signum
from funcopt._stages.sm3 import sm3
from funcopt._stages.units import adaptive_grad_clip, centralize
from funcopt._stages.wrappers.accumulate import accumulate
from funcopt._stages.wrappers.compact import compact
from funcopt._stages.wrappers.guard import apply_if_finite
from funcopt.schedules._basic import warmup_cosine_decay_schedule
from funcopt.testing import _cuda
from funcopt.testing._eager import without
from funcopt.testing._trial import normal_like
from funcopt.tree._masks import match

Leaves = dict[str, Tensor]

RATE = 0.1  # large, so that a wrong update stands out from the rounding of its parameter
SHAPES = {"bias": (33,), "gain": (), "kernel": (3, 4, 5), "weight": (70, 75)}


def _leaves(*dtypes: torch.dtype, **shapes: tuple[int, ...]) -> Callable[[torch.device], Leaves]:
    """A leaf of each shape in each dtype."""
    return lambda device: {
        f"{name}.{str(dtype)[6:]}": torch.empty(shape, dtype=dtype, device=device)
        for dtype in dtypes or [torch.float32]
        for name, shape in (shapes or SHAPES).items()
    }


def _odd_strides(device: torch.device) -> Leaves:
    return {
        "channels last": torch.empty(6, 5, 3, 3, device=device, memory_format=torch.channels_last),
        "every other": torch.empty(40, 60, device=device)[::2, 1::2],
        "transposed": torch.empty(75, 70, device=device).T,
    }


def _unaligned(device: torch.device) -> Leaves:
    """Neighbours in one buffer, so that a store past the end of one shows in the next."""
    return dict(zip("abcd", torch.empty(6300, device=device).split([1, 5250, 1026, 23])))


def _normal(params: Leaves, step: int) -> Any:
    """Gradients, which are contiguous whatever the parameters are."""
    return normal_like(params, seed=100 + step)


def _bowl(params: Leaves) -> Any:
    return sum((p.square() / 2 + p.cosh().log()).sum() for p in params.values())


def _of_a_bowl(params: Leaves, step: int) -> Any:
    """Gradients of a convex loss. Random ones would make dot products cancel."""
    return {name: p + p.tanh() for name, p in params.items()}


def _coming_and_going(params: Leaves, step: int) -> Any:
    return without(_normal(params, step), [(), (0,), (3,), (1, 2), (0, 1, 2, 3), (0, 3), ()][step])


def _sometimes_not_finite(params: Leaves, step: int) -> Any:
    grads = _normal(params, step)
    if step % 2:
        grads["weight.float32"][-1, -1] = math.nan if step == 1 else math.inf
    return grads


class Case(NamedTuple):
    """A chain, and what to run it on.

    Attributes:
        empty: Makes the parameters, which are then filled with normal draws.
        grads: `grads(params, step)`, counting from 0.
        extra: The keyword arguments of each step.
        through: Wraps the fused step, which is then only run donated.
        quick: Whether `--quick` runs it.
    """

    tx: GradientTransformation
    empty: Callable[[torch.device], Leaves] = _leaves()
    grads: Callable[[Leaves, int], Any] = _normal
    extra: Mapping[str, Any] = {}
    steps: int = 3
    through: Callable[[FusedStep], Callable[..., Any]] | None = None
    quick: bool = False


def optimizers() -> dict[str, Case]:
    plain: list[Any] = [
        *(adabelief, adadelta, adagrad, adam, adamax, adamaxw, adamw, adan),
        *(amsgrad, fromage, lamb, lion, nadam, nadamw, novograd, rmsprop),
        *(optimistic_adam_v2, optimistic_gradient_descent, rprop, sign_sgd, signum),
        *(sm3, yogi),
    ]
    cases = {make.__name__: Case(make(RATE)) for make in plain} | {
        "adafactor": Case(adafactor(RATE, min_dim_size_to_factor=4)),
        "lars": Case(lars(RATE, trust_coefficient=1.0)),
        "lbfgs": Case(lbfgs(RATE, 2, linesearch=None), grads=_of_a_bowl, steps=4),
        "noisy_sgd": Case(noisy_sgd(RATE, key=0)),
        "polyak_sgd": Case(polyak_sgd(), extra={"value": 500.0}),
        "radam": Case(radam(RATE), steps=7),  # it rectifies from the sixth
        "sgd": Case(sgd(RATE, momentum=0.9, nesterov=True)),
        "contrib.acprop": Case(contrib.acprop(RATE), grads=_of_a_bowl),
        "contrib.cocob": Case(contrib.cocob(alpha=10.0), grads=_of_a_bowl),
        "contrib.dadapt_adamw": Case(contrib.dadapt_adamw(estim_lr0=RATE), grads=_of_a_bowl),
        "contrib.dog": Case(contrib.dog(init_step=("heuristic", RATE))),
        "contrib.rowwise_adagrad": Case(contrib.rowwise_adagrad(RATE)),
        "contrib.dowg": Case(contrib.dowg(init_estim_sq_dist=50.0)),
        "contrib.galore": Case(contrib.galore(RATE, 2, 2), _leaves(a=(9, 8), b=(33,))),
        "contrib.sophia": Case(contrib.sophia(RATE, gamma=1.0), extra={"obj_fn": _bowl}),
        "contrib.madgrad": Case(contrib.madgrad(RATE)),
        "contrib.momo": Case(contrib.momo(), grads=_of_a_bowl, extra={"value": 5000.0}),
        "contrib.momo_adam": Case(
            contrib.momo_adam(RATE), grads=_of_a_bowl, extra={"value": 5000.0}
        ),
        "contrib.simplified_ademamix": Case(contrib.simplified_ademamix(RATE)),
        "contrib.ademamix": Case(contrib.ademamix(RATE)),
        "contrib.adopt": Case(contrib.adopt(RATE)),
        "contrib.muon": Case(contrib.muon(RATE)),
        "contrib.normuon": Case(contrib.normuon(RATE)),
        "contrib.shampoo": Case(
            contrib.shampoo(RATE, precondition_every=2, matrix_eps=0.01), _leaves(a=(9, 8), b=(33,))
        ),
        "contrib.soap": Case(
            contrib.soap(RATE, precondition_every=2), _leaves(a=(4, 3), b=(33,)), steps=4
        ),
        "contrib.prodigy": Case(contrib.prodigy(estim_lr0=RATE), grads=_of_a_bowl),
        "contrib.schedule_free_adamw": Case(contrib.schedule_free_adamw(RATE)),
        "contrib.schedule_free_sgd": Case(contrib.schedule_free_sgd(RATE)),
    }
    return dict(sorted(cases.items()))


def mechanisms(device: torch.device) -> dict[str, Case]:
    """All that kernels must get right, as far as `device` can run it."""
    rate = warmup_cosine_decay_schedule(RATE / 2, RATE, 1, 5)
    usual = chain(clip_by_global_norm(1.0), adamw(rate, weight_decay=0.1))
    with_masks = chain(
        freeze(match("kernel.*")), adamw(RATE, weight_decay=0.5, mask=match("weight.*"))
    )
    per_leaf = chain(clip_by_block_rms(0.5), scale_by_trust_ratio(), sgd(RATE))
    per_axis = chain(adaptive_grad_clip(0.5), centralize(), sm3(RATE))
    # Its products are exact, so no rounding can tip a parameter to its other neighbour.
    compensated = chain(sgd(2**-7), compensate_rounding())
    doubles = [torch.float64] * (device.type != "mps")
    mixed = _leaves(torch.float32, torch.bfloat16, torch.float16, *doubles)
    rows = _leaves(whole=(9, 256), short=(9, 200), odd=(7, 301), vector=(333,))
    cases = {
        "clip with a schedule": Case(usual, quick=True),
        "masks": Case(with_masks),
        "mixed dtypes": Case(usual, mixed, quick=True),
        "odd strides": Case(usual, _odd_strides),
        "unaligned leaves": Case(usual, _unaligned, quick=True),
        "many blocks and a tail": Case(usual, _leaves(a=(521, 523), b=(4096,), c=(1025,))),
        "0-d and empty leaves": Case(usual, _leaves(a=(), b=(0, 2), c=(1,), d=(0,), e=(7,))),
        "None gradients": Case(usual, grads=_coming_and_going, steps=7),
        "a guard that meets NaN": Case(
            apply_if_finite(usual), grads=_sometimes_not_finite, steps=5, quick=True
        ),
        "an accumulation window": Case(accumulate(usual, 3), steps=7),
        "per-leaf sums": Case(per_leaf),
        "per-axis sums": Case(per_axis, _leaves(a=(33,), b=(6, 5, 3, 3), c=(70, 75)), quick=True),
        "noise": Case(chain(add_noise(1.0, 0.55, key=0), usual)),
        "compensated bfloat16": Case(compensated, _leaves(torch.bfloat16)),
        "stochastic rounding": Case(
            chain(usual, round_stochastically(0)), _leaves(torch.bfloat16, torch.float16)
        ),
        "8-bit state": Case(compact(usual, 8, min_size=8), rows),
        "4-bit state": Case(compact(usual, 4, min_size=8), rows),
    }
    if doubles:
        cases["float64"] = Case(usual, _leaves(torch.float64))
    if device.type == "cuda":
        cases["no wait for the device"] = Case(usual, steps=4, through=_cuda.unsynced, quick=True)
        cases["a replayed CUDA graph"] = Case(usual, steps=6, through=_cuda.replayed, quick=True)
    return cases
