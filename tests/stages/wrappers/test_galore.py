"""GaLore, beyond what the registry compares."""

import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import funcopt as fo
from funcopt.contrib import GaLoreDimensionNumbers, galore, scale_by_galore
from tests.registry import Entry
from tests.registry.shaped import MIXED
from tests.support.oracle import follow_optax, to_jax

PROBLEM = Entry("", None, shapes=MIXED)


@pytest.mark.full
def test_it_follows_optax_as_it_is_where_signs_do_not_matter():
    """With no momentum across a refresh, the signs of the singular vectors cancel."""

    def build(lib):
        numbers = lib.contrib.GaLoreDimensionNumbers(0, 1)
        return lib.contrib.galore(0.02, 2, 2, 1.0, lib.scale_by_rms(), 0.0, None, numbers)

    follow_optax(Entry("", build, shapes=MIXED, steps=4, slack=1e5), torch.float64)  # its SVD's


@pytest.mark.slow
def test_by_default_it_gives_a_torch_weight_what_optax_gives_its_transpose():
    grads = PROBLEM.params()
    flax = to_jax({name: x.t() for name, x in grads.items()})
    ours, theirs = [
        lib.contrib.scale_by_galore(2, 1, 1.0, lib.scale_by_rms()) for lib in (fo, optax)
    ]
    found, wanted = (
        ours.update(grads, ours.init(grads))[0],
        theirs.update(flax, theirs.init(flax))[0],
    )
    for name, x in found.items():
        np.testing.assert_allclose(x.t(), wanted[name], atol=1e-4)


def test_the_projector_does_not_depend_on_the_solvers_signs(monkeypatch):
    tx, grads, svd = scale_by_galore(2), PROBLEM.params(), torch.linalg.svd
    wanted = tx.update(grads, tx.init(grads))

    def flipped(*args, **kwargs):
        u, s, vh = parts = svd(*args, **kwargs)
        return type(parts)((-u, s, -vh))

    monkeypatch.setattr(torch.linalg, "svd", flipped)
    assert_close(tx.update(grads, tx.init(grads)), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("fused", [False, True])
def test_in_a_torch_loop_it_takes_an_svd_only_at_a_refresh(fused):
    torch.manual_seed(0)
    model, x = nn.Linear(6, 4), torch.randn(16, 6)
    optimizer, losses, solves = fo.Optimizer(model, galore(0.05, 2, 3), fused=fused), [], []
    for _ in range(9):
        optimizer.zero_grad()
        losses.append(model(x).square().mean())
        losses[-1].backward()
        with torch.profiler.profile() as profile:
            optimizer.step()
        solves.append(any("svd" in event.name for event in profile.events()))
    assert solves == [True, False, False] * 3
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("shape", [(1, 5), (5, 1), (0, 3), (3, 3)])
def test_a_rank_that_covers_the_gradient_loses_nothing(shape):
    tx = scale_by_galore(base_optimizer=fo.identity())
    step = fo.fuse(tx, backend="torch")
    for size in (0.0, 1.0):
        grads = [torch.full(shape, size)]
        assert_close(tx.update(grads, tx.init(grads))[0], grads)
        assert_close(step(grads, grads, tx.init(grads))[0], [2 * grads[0]])


def test_a_mask_picks_the_matrices_and_compact_packs_their_small_state():
    params = {"embed": torch.ones(64, 64), "hidden": torch.eye(256, 128), "steps": torch.tensor(1)}
    tx = fo.compact(galore(0.1, 32, weight_dimension_numbers=~fo.match("embed")))
    _, state = fo.step(tx, params, {**params, "steps": None}, tx.init(params))
    projector = fo.tree.get(state, "projector")
    assert (projector["embed"].shape, projector["hidden"].shape) == ((0, 0), (256, 32))
    assert fo.tree.get(fo.expand(state), "mu")["hidden"].shape == (128, 32)
    assert fo.tree.nbytes(state) < 4 * 256 * 32 + 2.2 * (64 * 64 + 32 * 128)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rank": 0}, "`rank` is 0"),
        ({"update_proj_gap": 0}, "`update_proj_gap` is 0"),
        ({"base_optimizer": fo.adamw(0.1)}, "`base_optimizer`.* reads the parameters"),
        ({"weight_dimension_numbers": (0, 1)}, "`weight_dimension_numbers` holds 0"),
        ({"weight_dimension_numbers": GaLoreDimensionNumbers()}, r"\['w'\].* only its axes"),
        ({"weight_dimension_numbers": GaLoreDimensionNumbers((0, 1), 1)}, r"\['w'\].* twice"),
        ({"weight_dimension_numbers": GaLoreDimensionNumbers((0, 1), 3)}, r"\['w'\].* lacks"),
        ({"weight_dimension_numbers": {"other": None}}, "lacks 'other'"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        galore(0.1, **options).init({"w": torch.ones(2, 3, 4)})


def test_a_complex_matrix_and_another_models_state_are_refused():
    tx = scale_by_galore(2)
    with pytest.raises(TypeError, match=r"params\['w'\] is complex"):
        tx.init({"w": torch.ones(2, 2, dtype=torch.complex64)})
    state = tx.init({"w": torch.ones(5, 3)})
    with pytest.raises(ValueError, match=r"The state's projector\['w'\]"):
        tx.update({"w": torch.ones(6, 3)}, state)
