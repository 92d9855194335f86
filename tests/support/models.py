import torch
from torch import nn
from torch.testing import assert_close

import funcopt as fo


def mlp(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(dtype)


def loss_at(model, step):
    inputs = torch.randn(5, 3, generator=torch.Generator().manual_seed(step), dtype=torch.float64)
    return (model(inputs.to(next(model.parameters()).dtype)) - 1).square().mean()


def train(model, optimizer, steps, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        loss_at(model, step).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


def assert_same_weights(a, b, tolerance=1e-11):
    assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=tolerance)


def adamw(rate=0.05):
    """torch.optim.AdamW's defaults."""
    return fo.adamw(rate, weight_decay=0.01)


def eager(model, tx=None):
    return fo.Optimizer(model, adamw() if tx is None else tx, fused=False)
