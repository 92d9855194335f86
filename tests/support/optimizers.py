"""Building, saving and loading the optimizer classes."""

import io
import re

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import funcopt as fo


def decayed_groups(model):
    matrices = [p for p in model.parameters() if p.ndim >= 2]
    others = [p for p in model.parameters() if p.ndim < 2]
    return [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]


def torchs(params, **options):
    return torch.optim.AdamW(params, **{"lr": 0.05} | options)


def drop_in(params, **options):
    return fo.optim.AdamW(params, **{"lr": 0.05} | options)


def from_factory(params, **options):
    return fo.Optimizer(params, fo.adamw, **{"lr": 0.05, "weight_decay": 0.01} | options)


def traces(optimizer):
    return int(re.search(r"Traced (\d+)", optimizer.explain())[1])


def reloaded(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def save(model, optimizer, path, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)


def load(model, optimizer, path, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options
    )


class WithoutBfloat16(torch.overrides.TorchFunctionMode):
    """torch's Muon iterates in bfloat16. Here each way to cast to it makes a copy."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return args[0].clone() if getattr(result, "dtype", None) == torch.bfloat16 else result
