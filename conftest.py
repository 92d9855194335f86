"""What all tests share, the examples in docstrings too."""

import os

import pytest
import torch

import funcopt

if not torch.cuda.is_available():  # Triton reads this when it is imported
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the exhaustive tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: exhaustive and slow; runs only with --full")
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(torch=torch, fo=funcopt)
    torch.manual_seed(0)
