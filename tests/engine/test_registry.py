"""Every chain of the registry gives the eager values on every back end."""

import pytest

import funcopt as fo
from funcopt._engine import fused
from tests.contract.test_stages import check
from tests.registry import entries


@pytest.mark.parametrize("entry", entries("fuse"), ids=str)
def test_entry(entry, backend, monkeypatch):
    steps = []

    def fuse(tx, donate):
        steps.append(fo.fuse(tx, donate=donate))
        return steps[-1]

    monkeypatch.setattr(fused, "fuse", fuse)
    check(entry, "fuse")
    assert len(steps) == 2 and all(f"backend={backend!r}" in step.explain() for step in steps)
    assert not any("kernels lack" in step.explain() for step in steps)
