"""Leaves and chains for the tests of compact state."""

import pytest

import funcopt as fo

BITS = pytest.mark.parametrize("bits", [8, 4])
SHAPES = {"conv": (5, 3, 3, 3), "odd": (3, 301), "rows": (6, 128), "vector": (333,), "tiny": (3,)}


def small(tx, bits=8):
    return fo.compact(tx, bits, min_size=8)
