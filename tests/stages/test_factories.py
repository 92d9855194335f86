"""`@factory` checks an argument by its type, wherever the factory is called."""

import inspect
import pickle

import numpy as np
import pytest
import torch

import funcopt as fo
from funcopt._base.checks import Decay, PositiveInt, Scalar
from funcopt._core.recipes import factory
from tests.support.paths import compiled


@factory
def scaled(gain: Decay = 0.5, times: PositiveInt | None = None, *, other: int = 0):
    assert not isinstance(gain, int | np.generic)
    return fo.scale(gain * (times or 1))


def test_arguments_arrive_checked_and_the_call_is_kept_as_it_was():
    tx = scaled(np.float32(0.25), times=2.0, other="any")
    assert tx.update([torch.ones(1)], fo.EmptyState())[0] == [0.5]
    assert repr(pickle.loads(pickle.dumps(scaled(0, None)))) == "scaled(0, None)"
    with pytest.raises(ValueError, match="`gain` is 1.0, which is out of range"):
        scaled(1)
    with pytest.raises(ValueError, match="`times` is 0"):
        scaled(times=0)
    with pytest.raises(TypeError, match="positional arguments"):
        scaled(0.5, 1, 2)


def test_signatures_show_plain_types():
    shown = [p.annotation for p in inspect.signature(scaled).parameters.values()]
    assert shown == [Scalar, int | None, int]
    for module in (fo, fo.contrib):
        for value in map(vars(module).get, module.__all__):
            assert not inspect.isfunction(value) or "Annotated" not in str(inspect.signature(value))


def first_step(b1, eps):
    tx, params = fo.adamw(0.1, b1, eps=eps, nesterov=True), [torch.ones(2)]
    return fo.step(tx, params, params, tx.init(params))[0][0].sum()


@pytest.mark.torch_version
@pytest.mark.parametrize("way", ["vmap", pytest.param("compile", marks=pytest.mark.slow)])
def test_a_factory_takes_tensors_inside_a_transformation(way):
    b1, eps = torch.tensor(0.5), torch.tensor(0.25)
    if way == "compile":
        found = compiled(first_step, "eager")(b1, 0.25)
    else:
        found = torch.func.vmap(first_step)(b1[None], eps[None])[0]
    torch.testing.assert_close(found, first_step(0.5, 0.25))


def test_a_star_import_gives_the_public_names_and_no_others():
    for module in (fo, fo.contrib, fo.tree, fo.schedules, fo.optim, fo.tree_utils):
        assert not {"Any", "TYPE_CHECKING", "Callable", "importlib"} & set(module.__all__)
    names = {}
    exec("from funcopt import *", names)
    assert names["adam"] is fo.adam and names["privacy"] is fo.privacy
