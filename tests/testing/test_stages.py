"""Every entry of the registry keeps the contract. tests/engine fuses each."""

import pytest

import funcopt as fo
from tests.registry import entries, tiered
from tests.support.contract import check

SLOW = ("compile", "fuse")
BRANCHING = ("apply_if_finite", "lookahead")


@pytest.mark.parametrize("entry", entries(), ids=str)
def test_eager_contract(entry):
    check(entry, *[name for name in fo.testing.CHECKS if name not in SLOW])


@pytest.mark.slow
@pytest.mark.parametrize("entry", tiered(entries("compile"), *BRANCHING, "chain", "sm3"))
def test_compiled(entry):
    check(entry, "compile")
