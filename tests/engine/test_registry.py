"""Every chain of the registry gives the eager values on every back end, with no fallback."""

import pytest

import funcopt as fo
from funcopt._engine.runtime import fused
from tests.registry import entries, tiered
from tests.support.contract import check

# What no trace can stand for, with the words of `explain()`. Nothing else may fall back.
AS_WRITTEN = {
    **dict.fromkeys(["stateless", "stateless_with_tree_map"], "is not declared `pure`"),
    **dict.fromkeys(["snapshot", "monitor", "measure_with_ema"], "a user's function"),
    **dict.fromkeys(
        ["scale_by_zoom_linesearch", "scale_by_backtracking_linesearch"], "a line search"
    ),
    "flatten": "copies the leaves",
}


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@pytest.mark.parametrize("entry", entries("fuse"), ids=str)
def test_entry(entry, backend, monkeypatch):
    assert_fused(entry, backend, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpp", "triton"], indirect=True)
@pytest.mark.parametrize("entry", tiered(entries("fuse")))
def test_entry_in_a_compiled_kernel(entry, backend, monkeypatch):
    assert_fused(entry, backend, monkeypatch)


def assert_fused(entry, backend, monkeypatch):
    steps, reports, call = [], [], fo.FusedStep.__call__

    def reporting(self, *args, **extra):
        result = call(self, *args, **extra)
        reports.append(self.explain())
        return result

    def fuse(tx, donate):
        steps.append(fo.fuse(tx, donate=donate))
        return steps[-1]

    monkeypatch.setattr(fused, "fuse", fuse)
    monkeypatch.setattr(fo.FusedStep, "__call__", reporting)
    check(entry, "fuse")
    assert len(steps) == 2 and all(f"backend={backend!r}" in step.explain() for step in steps)
    name = "scale_by_zoom_linesearch" if entry.name == "lbfgs" else entry.name.partition(":")[0]
    expected = AS_WRITTEN.get(name)
    assert reports
    for text in reports:
        fallbacks = [line for line in text.splitlines() if "fallback" in line]
        assert bool(fallbacks) == bool(expected) and all(expected in line for line in fallbacks)
