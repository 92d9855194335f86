"""What all tests share, the examples in docstrings too.

The markers below choose the tiers. With arguments, as in `pytest.mark.full(backend="triton")`, one
marks only the cases that have those parameters.
"""

import collections
import gc
import os

import pytest
import torch

import funcopt
from funcopt._engine.runtime import cache

if not torch.cuda.is_available():  # Triton reads this when it is imported
    os.environ.setdefault("TRITON_INTERPRET", "1")
# JAX's programs here run a few times on a few numbers, so optimising them never pays.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

MARKERS = {
    "full": "one of a wide or costly sweep; runs only with --full",
    "slow": "starts processes, trains or compiles; not in --quick",
    "torch_version": "rests on what torch changes between releases; --quick runs every case",
}
STRIDE = 10  # of the cases of any other test, --quick runs one in so many


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests marked slow")
    parser.addoption("--full", action="store_true", help="also run the tests marked full")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
        os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
        torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and tests live to the end, so the garbage collector need never walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


def has(item, marker):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return any(
        all(name in params and params[name] == value for name, value in mark.kwargs.items())
        for mark in item.iter_markers(marker)
    )


def quick(items):
    cases = collections.defaultdict(list)
    for item in items:
        if not has(item, "slow"):
            cases[item.parent, getattr(item, "originalname", item.name)].append(item)
    thinned = {item for each in cases.values() for item in each[::STRIDE]}
    return thinned | {item for item in items if has(item, "torch_version")}


def pytest_collection_modifyitems(config, items):
    kept = [i for i in items if config.getoption("--full") or not has(i, "full")]
    kept = quick(kept) if config.getoption("--quick") else set(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(autouse=True)
def _fresh(doctest_namespace):
    cache.clear()  # a test may patch the engine or the compiler, or count traces
    doctest_namespace.update(torch=torch, fo=funcopt)
    torch.manual_seed(0)
