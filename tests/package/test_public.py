"""What a user's program relies on: the names, a light import, and the type annotations."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.package import public_api

ROOT = Path(__file__).parents[2]


def test_public_names_and_signatures_are_as_pinned():
    pinned, current = set(public_api.PINNED.read_text().splitlines()), set(public_api.current())
    assert not pinned - current, "a released name or signature is gone"
    assert not current - pinned, "pin what is new: python -m tests.package.public_api"


@pytest.mark.slow
def test_importing_loads_nothing_heavy():
    script = (
        "import sys, torch; known = set(sys.modules); import funcopt; "
        "print(*set(sys.modules) - known)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    heavy = r"jax|optax|sympy|dp_accounting|torch\.(_dynamo|_inductor|distributed\.tensor)"
    loaded = done.stdout.split()
    assert "funcopt" in loaded and not [name for name in loaded if re.match(heavy, name)]
