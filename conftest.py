"""What all tests share, the examples in docstrings too."""

import collections
import os
import re
import zlib

import pytest
import torch

import funcopt

if not torch.cuda.is_available():  # Triton reads this when it is imported
    os.environ.setdefault("TRITON_INTERPRET", "1")


# Tests that start processes, train models or wait for a slow compiler.
SLOW = re.compile(
    r"^tests/(distributed|examples|interop)/|example|ranks|sharded|fsdp|distributed|trainers"
    r"|offloaded|big_batch|machine_check|test_(docs|process|cache|triton|cpp)|compil|inductor|dynamo"
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a sample of the fast tests")
    parser.addoption("--full", action="store_true", help="also run the exhaustive tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: exhaustive and slow; runs only with --full")
    config.addinivalue_line("markers", "slow: starts processes, trains or compiles; not in --quick")
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def sample(items):
    """A tenth of the cases of each fast test, and at least one; the same in every run."""
    cases = collections.defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        if not SLOW.search(item.nodeid):
            cases[item.nodeid.partition("[")[0]].append(item)
    return {item for each in cases.values() for item in each[: max(1, len(each) // 10)]}


def pytest_collection_modifyitems(config, items):
    kept = {i for i in items if config.getoption("--full") or not i.get_closest_marker("full")}
    if config.getoption("--quick"):
        kept = sample(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(torch=torch, fo=funcopt)
    torch.manual_seed(0)
