"""Products that share a call, on operands as large as those that only a GPU batches."""

import pytest
import torch
from torch.testing import assert_close

from funcopt._engine.trace import products


def operands(arrangement, shape, generator):
    def new(*leading):
        return torch.randn(*leading, *shape, generator=generator, dtype=torch.float64)

    return {
        "side by side": lambda: list(new(6)),
        "transposed": lambda: list(new(6).mT),
        "every other": lambda: list(new(12)[::2]),
        "two runs": lambda: [x for pair in zip(new(3), new(3)) for x in pair],
        "uneven": lambda: [x for k, x in enumerate(new(7)) if k != 2],
        "backwards": lambda: list(new(6))[::-1],
        "apart": lambda: [new() for _ in range(6)],
    }[arrangement]()


@pytest.mark.parametrize("shape", [(4, 4), (2, 4, 4)], ids=str)
@pytest.mark.parametrize(
    ("arrangement", "calls"),
    [
        *[(name, [6]) for name in ("side by side", "transposed", "every other")],
        ("two runs", [3, 3]),
        *[(name, [5, 1]) for name in ("uneven", "backwards", "apart")],
    ],
)
def test_only_operands_that_must_be_copied_are_limited(monkeypatch, arrangement, calls, shape):
    generator = torch.Generator().manual_seed(0)
    left, right = [operands(arrangement, shape, generator) for _ in range(2)]
    common = torch.eye(4, dtype=torch.float64)
    monkeypatch.setattr(products, "_SMALL", 0)
    monkeypatch.setattr(products, "_STACK_BYTES", 5 * left[0].nbytes)
    rows = [(common, a, b) for a, b in zip(left, right)]
    assert [len(places) for places, _ in products._calls(rows)] == calls
    found = products._products(3, [], {"beta": 2.0, "alpha": 3.0}, rows, None)
    assert_close(found, [2 * c + 3 * a @ b for c, a, b in rows])
