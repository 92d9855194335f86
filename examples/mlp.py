"""A multilayer perceptron as a dict of tensors, for the research examples."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor


def init(*widths: int, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    params = {}
    for i, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        params[f"{i}.weight"] = torch.randn(outputs, inputs, dtype=dtype) / inputs**0.5
        params[f"{i}.bias"] = torch.randn(outputs, dtype=dtype) / inputs**0.5
    return params


def predict(params: dict[str, Tensor], x: Tensor) -> Tensor:
    for i in range(len(params) // 2):
        x = F.linear(x.tanh() if i else x, params[f"{i}.weight"], params[f"{i}.bias"])
    return x


def loss(params: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
    return (predict(params, x) - y).square().mean()
