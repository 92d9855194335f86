import functools
import importlib.util
import os

import pytest

import funcopt as fo
from funcopt._engine.backends import choice
from funcopt._engine.runtime import runner
from tests.support.pure import spying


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
def seen():
    """What the pure calls of a test have run, on the back end that compiles nothing."""
    with spying("torch") as found:
        yield found


@pytest.fixture
def traces(monkeypatch):
    """A list that grows at each trace."""
    calls, record = [], runner.record
    monkeypatch.setattr(runner, "record", lambda *args: calls.append(1) or record(*args))
    return calls


@pytest.fixture
def unwarned(monkeypatch):
    """As in a process that has not yet warned of a back end."""
    monkeypatch.setattr(choice, "_warned", set())
