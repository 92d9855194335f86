"""The bound holds however a processor adds up or rounds its float32 products."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from funcopt.privacy import clipped_grad
from tests.support.privacy import MODES


class Products(TorchFunctionMode):
    def __init__(self, product):
        super().__init__()
        self.product = product

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.matmul, torch.Tensor.matmul) and args[0].dtype == torch.float32:
            return self.product(*args)
        return func(*args, **(kwargs or {}))


def in_bfloat16(a, b):
    return a.bfloat16().float() @ b.bfloat16().float()


def one_by_one(a, b):
    """With a single float32 accumulator. NumPy's running sum keeps its dtype."""
    terms = a[..., None] * (b if a.ndim == 1 else b[..., None, :, :])
    return torch.from_numpy(terms.numpy().cumsum(-2)[..., -1, :].copy())


@contextlib.contextmanager
def medium_precision():
    before = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        with Products(in_bfloat16):
            yield
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before


MACHINES = {
    "one-by-one": lambda: Products(one_by_one),
    "bfloat16-unasked": lambda: Products(in_bfloat16),
    "medium": medium_precision,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tokens_that_cancel(mode, machine, dtype):
    grad_fn = clipped_grad(lambda w, xg: (F.linear(xg[0], w) * xg[1]).sum(), mode=mode)
    largest = 0.0
    for spread in torch.logspace(-5, 0, 11):
        x = 1e3 * (torch.rand(1, 1, 4096) + spread * torch.randn(1, 2, 4096))
        g = 1e3 * torch.randn(1, 1, 8)
        batch = (x.to(dtype), torch.cat([g, -g], 1).to(dtype))
        with MACHINES[machine]():
            grad, _ = grad_fn(torch.zeros(8, 4096, dtype=dtype), batch)
        largest = max(largest, grad.double().norm().item())
    assert 0.999 < largest <= 1 + 1e-6


@pytest.mark.parametrize(("microbatch_size", "sizes"), [(2, [2, 2]), (1, [1, 1, 1])])
def test_no_example_runs_alone_unless_all_do(microbatch_size, sizes):
    seen = []

    class Sizes(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.linear:
                seen.append(len(args[0]))
            return func(*args, **(kwargs or {}))

    grad_fn = clipped_grad(lambda w, x: F.linear(x, w).sum(), 9.0, "ghost", microbatch_size)
    with Sizes():
        grad, aux = grad_fn(torch.ones(1, 1), torch.tensor([[1.0], [2.0], [4.0]]))
    assert seen == sizes and grad.item() == 7 and aux.norms.tolist() == [1, 2, 4]
