import functools
import importlib.util
import os

import pytest

import funcopt as fo
from funcopt._engine.backends import choice


@pytest.fixture
def interpreter():
    if os.environ.get("TRITON_INTERPRET") != "1" or not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton, with TRITON_INTERPRET=1")


@pytest.fixture(params=["cpp", pytest.param("triton", marks=pytest.mark.slow), "torch"])
def backend(request, monkeypatch):
    """Each back end in turn, as the default of `fo.fuse`."""
    if request.param == "triton":
        request.getfixturevalue("interpreter")
    monkeypatch.setattr(fo, "fuse", functools.partial(fo.fuse, backend=request.param))
    return request.param


@pytest.fixture
def unwarned(monkeypatch):
    """As in a process that has not yet warned of a back end."""
    monkeypatch.setattr(choice, "_warned", set())
