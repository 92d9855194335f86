"""Formulas that between them use every operation that has a lowering, and a way to run them."""

import math
import operator
from collections import namedtuple
from dataclasses import dataclass

import torch

import funcopt as fo
from funcopt._engine.ir.nodes import DTYPES

F = torch.nn.functional


def _torch(names):
    return {name: getattr(torch, name) for name in names.split()}


FUNCTIONS = _torch(
    "neg abs sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan tanh erf atan "
    "asin acos atanh sigmoid sign sgn signbit floor ceil round trunc frac isnan isinf isfinite "
    "nan_to_num relu logical_not zeros_like"
) | {
    "silu": F.silu,
    "softplus": F.softplus,
    "elu": F.elu,
    "hardtanh": F.hardtanh,
    "clamp": lambda x: x.clamp(-1, 2.5).clamp_min(-0.5).clamp_max(2),
    "square": lambda x: x**2,
    "powers": lambda x: x.abs() ** 0.5 + x.abs() ** -2 + x**0,
    "rsub": lambda x: 1 - x,
    "masked_fill": lambda x: x.masked_fill(x > 1, 3),
    "bits": lambda x: x.nan_to_num().view(torch.int32 if x.element_size() == 4 else torch.int64),
}
OF_TWO = _torch(
    "add sub mul div pow atan2 maximum minimum fmax fmin copysign lt le gt ge eq ne"
) | {
    "lerp": lambda x, y: x.clamp(-9, 9).lerp(y.clamp(-9, 9), 0.75),
    "addcmul": lambda x, y: x.abs().addcmul(y, y, value=0.5),
    "addcdiv": lambda x, y: x.abs().addcdiv(x.abs(), y.abs(), value=0.5),
    "where": lambda x, y: torch.where(x < y, x, 2.0),
    "logical": lambda x, y: x.logical_and(y).logical_xor(x.logical_or(y)),
    "sigmoid_backward": torch.ops.aten.sigmoid_backward,
    "tanh_backward": lambda x, y: torch.ops.aten.tanh_backward(x, y.clamp(-0.5, 0.5)),
    "threshold_backward": lambda x, y: torch.ops.aten.threshold_backward(x, y, 0.5),
}
OF_INTEGERS = _torch(
    "add sub mul div maximum minimum lt eq bitwise_and bitwise_or bitwise_xor bitwise_left_shift "
    "bitwise_right_shift"
) | {
    "shifts": lambda x, y: (x << 3) ^ (y >> 2),
    "unary": lambda x, y: ~x + -y + x.abs() + y.sign() + x.round() + x**2,
    "floor_divide": lambda x, y: x // 3,
    "remainder": lambda x, y: x % 5,
    "fmod": lambda x, y: x.fmod(5),
    "trunc": lambda x, y: x.div(4, rounding_mode="trunc"),
    "promoted": lambda x, y: x * 0.5,
}
OF_FLAGS = _torch("add mul maximum minimum eq lt logical_xor") | {
    "and": operator.and_,
    "or": lambda x, y: x | ~y,
    "xor": lambda x, y: x ^ y ^ True,
    "where": lambda x, y: torch.where(x, y, ~y),
    "counted": lambda x, y: x * 3 + y,
    "weighted": lambda x, y: x * 0.5,
}


def edges(dtype):
    info = torch.finfo(dtype)
    sizes = [0, info.tiny / 8, info.tiny, 1e-9, 0.5, 1, 1.5, 2, 2.5, 3, 88, 104, 1e20, info.max]
    sizes.append(math.inf)
    return torch.tensor([*sizes, *[-float(x) for x in sizes], math.nan], dtype=dtype)


def samples(dtype):
    scales = torch.tensor([1e-4, 0.3, 1, 3, 30, 1e4, 1e7], dtype=dtype)
    return torch.cat([edges(dtype), (torch.randn(200, 1, dtype=dtype) * scales).flatten()])


def run_all(formulas, backend, *arguments, sources=None):
    """Each formula of the arguments, by name, from one fused rule that keeps them in its slots."""
    fields = [f"slot{k}" for k in range(len(arguments) + len(formulas))]

    @dataclass(frozen=True)
    class Everything(fo.Rule):
        State = namedtuple("State", fields)

        def slot_dtype(self, name):
            return state[fields.index(name)][0].dtype

        def _apply(self, shared, form, grad, param, *slots):  # with no casts to the grad's dtype
            given = slots[: len(arguments)]
            return [grad, *given, *[fn(*given) for fn in formulas.values()]]

    results = [torch.zeros_like(fn(*arguments)) for fn in formulas.values()]
    state = Everything.State(*[[x] for x in (*arguments, *results)])
    fused, zeros = (
        fo.fuse(Everything(), backend=backend),
        [torch.zeros_like(arguments[0], dtype=torch.float32)],
    )
    new = fused(zeros, zeros, state)[1]
    assert "fallback" not in fused.explain(), fused.explain()
    if sources is not None:
        sources.append(fused.source())
    return {name: x for name, (x,) in zip(formulas, new[len(arguments) :])}


def every_kind_of_kernel(backend):
    """The generated code of steps that use every primitive, dtype, reader and total."""
    sources, names = [], ["sqrt", "sin", "cos", "exp", "floor"]
    for dtype in (torch.float32, torch.float64):
        formulas = {name: lambda x, _, fn=FUNCTIONS[name]: fn(x) for name in names}
        formulas |= {name: OF_TWO[name] for name in ("pow", "lerp", "le", "ne", "logical")}
        run_all(formulas, backend, *torch.ones(2, 3, dtype=dtype), sources=sources)
    run_all(OF_INTEGERS, backend, *torch.ones(2, 3, dtype=torch.int64), sources=sources)
    casts = {dtype: lambda *xs, dtype=dtype: sum(xs).to(dtype) for dtype in DTYPES}
    run_all(casts, backend, *[torch.ones(3, dtype=dtype) for dtype in DTYPES], sources=sources)
    run_all(OF_FLAGS, backend, *torch.ones(2, 3, dtype=torch.bool), sources=sources)
    rate = fo.warmup_cosine_decay_schedule(0.0, 0.1, 2, 9)
    for tx in [
        fo.apply_if_finite(
            fo.chain(fo.clip_by_global_norm(1, norm_type="inf"), fo.noisy_sgd(rate, key=1))
        ),
        fo.adafactor(0.1, min_dim_size_to_factor=2),
        fo.sm3(0.1),
        fo.compact(fo.adam(0.1), 8, min_size=8),
        fo.compact(fo.lamb(0.1), 4, min_size=8),
    ]:
        fused, x = fo.fuse(tx, donate=True, backend=backend), [torch.ones(3, 20), torch.ones(())]
        fused(x, [p.clone() for p in x], tx.init(x))
        sources.append(fused.source())
    return sources
