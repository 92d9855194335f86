"""Every entry of the registry keeps the contract. tests/engine fuses each on every back end."""

import pytest

import funcopt as fo
from tests.registry import entries, sampled

pytestmark = pytest.mark.filterwarnings("ignore:.*estimates its rate")  # in half precision

SLOW = ("compile", "fuse")


def check(entry, *only):
    fo.testing.check_transform(
        entry.make(),
        entry.params(),
        grads=entry.grads,
        extras=entry.extra,
        steps=entry.steps,
        slack=entry.slack,
        only=only,
        skip=[name for name in entry.exempt if name in fo.testing.CHECKS],
    )


@pytest.mark.parametrize("entry", entries(), ids=str)
def test_eager_contract(entry):
    check(entry, *[name for name in fo.testing.CHECKS if name not in SLOW])


@pytest.mark.parametrize("entry", sampled(entries("compile"), 5, seed=1))
def test_compiled(entry):
    check(entry, "compile")
