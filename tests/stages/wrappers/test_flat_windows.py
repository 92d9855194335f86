"""`flatten` keeps leaves with no gradient apart, inside a window and around one."""

import pytest
import torch

import funcopt as fo
from tests.support.paths import Run, on_every_path, tensors

INNER = fo.chain(fo.add_decayed_weights(0.1), fo.sgd(1.0, momentum=0.5))
WINDOWS = {
    "accumulate": fo.accumulate(INNER, 2),
    "MultiSteps": fo.MultiSteps(INNER, 2),
    "apply_every": fo.apply_every(2),
}


def assert_same_steps(path, tx, calls):
    params, later = tensors(a=[1.0], b=[2.0, 3.0]), fo.add_decayed_weights(0.25)
    plain = Run("step", fo.chain(tx, later), params)
    flat = Run(path, fo.chain(fo.flatten(tx), later), params)
    for a, b, extra in calls:
        torch.testing.assert_close(*[run(tensors(a=a, b=b), **extra) for run in (flat, plain)])


@on_every_path
@pytest.mark.parametrize("name", WINDOWS)
def test_a_leaf_steps_if_any_micro_step_gave_it_a_gradient(path, name):
    given = [[4.0], None, None, [2.0], None, None, [1.0], [1.0]]
    assert_same_steps(path, WINDOWS[name], [(a, [1.0, 2.0], {}) for a in given])


@on_every_path
def test_a_bare_flush_closes_the_window(path):
    calls = [([4.0], None, {}), (None, None, {"flush": True}), (None, None, {"flush": True})]
    assert_same_steps(path, fo.accumulate(INNER, 3), calls)


@on_every_path
@pytest.mark.parametrize(
    "window",
    [
        lambda x: fo.accumulate(x, 2),
        lambda x: fo.chain(fo.accumulate(fo.identity(), 2), fo.masked(x, True)),
    ],
)
def test_a_leaf_that_a_window_never_saw_keeps_its_part_of_the_state(path, window):
    params = tensors(a=[1.0], b=[2.0], c=[3.0])
    plain, flat = Run("step", window(INNER), params), Run(path, window(fo.flatten(INNER)), params)
    for given in ("abc", "abc", "ac", "c", "abc", "abc"):
        grads = tensors(**{name: [1.0] if name in given else None for name in params})
        torch.testing.assert_close(flat(grads), plain(grads))
