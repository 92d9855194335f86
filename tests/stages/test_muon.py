"""Muon against its definition on singular values, and its choice of axes."""

import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from funcopt.contrib import MuonDimensionNumbers, muon, scale_by_muon


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def direction(x, **options):
    tx = scale_by_muon(beta=0.0, eps=0.0, **options)
    return tx.update(x, tx.init(x))[0]


def by_singular_values(x):
    u, s, vh = torch.linalg.svd(x, full_matrices=False)
    s = s / s.norm()
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return u * s @ vh


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("shape", [(6, 6), (5, 6), (3, 20), (20, 3), (1, 4), (520, 257)], ids=str)
def test_it_is_a_polynomial_of_the_singular_values(shape, dtype):
    x = normal(*shape, dtype=dtype)
    assert_close(direction(x), by_singular_values(x), rtol=0, atol=1e-10)


@pytest.mark.parametrize("rank", [1, 4, 64])
def test_float32_keeps_its_digits_on_ill_conditioned_matrices(rank):
    u, _, vh = torch.linalg.svd(normal(64, 256), full_matrices=False)
    x = (u[:, :rank] * torch.logspace(0, -6, rank) @ vh[:rank]).float()
    wanted = by_singular_values(x.double())
    assert (direction(x) - wanted).norm() < 1e-3 * wanted.norm()


def test_outputs_come_first_by_default():
    params = {"up": normal(8, 2), "down": normal(2, 8)}
    tx = muon(1.0, beta=0.0, eps=0.0)
    updates, _ = tx.update(params, tx.init(params), params)
    wanted = {"up": -2 * direction(params["up"]), "down": -direction(params["down"])}
    assert_close(updates, wanted)


@pytest.mark.parametrize("method", ["frobenius", "aol"])
def test_the_layout_of_a_weight_does_not_matter(method):
    x = normal(4, 4)
    flax = direction(
        x.T, preconditioning=method, weight_dimension_numbers=MuonDimensionNumbers(0, 1)
    )
    assert_close(direction(x, preconditioning=method), flax.T)


def test_filters_and_experts():
    x = normal(4, 3, 5)
    filters = direction(x, weight_dimension_numbers=MuonDimensionNumbers((1, -1)))
    assert_close(filters, direction(x.flatten(1)).view_as(x))
    experts = direction(x, weight_dimension_numbers=MuonDimensionNumbers(2, 1))
    assert_close(experts, torch.stack([direction(matrix) for matrix in x]))


def hidden_matrices(params):
    hidden = {k: p.ndim == 2 and k != "embedding" for k, p in params.items()}
    return {k: MuonDimensionNumbers() if yes else None for k, yes in hidden.items()}


@pytest.mark.parametrize("numbers", [hidden_matrices, ~fo.match("embedding")])
def test_a_function_sees_all_the_parameters_and_leaves_some_to_adam(numbers):
    params = {"embedding": normal(5, 3), "weight": normal(3, 3), "bias": normal(3)}
    tx, adam = muon(0.1, muon_weight_dimension_numbers=numbers), fo.nadam(0.1)
    updates, _ = tx.update(params, tx.init(params), params)
    wanted, _ = adam.update(params, adam.init(params), params)
    assert_close(updates, wanted | {"weight": -0.1 * direction(params["weight"])})


def test_a_longer_table_of_coefficients_gives_its_last_rows():
    rows, x = [(9.0, 9.0, 9.0), (1.5, -0.5, 0.0)], normal(3, 4)
    assert_close(
        direction(x, ns_coeffs=rows, ns_steps=1), direction(x, ns_coeffs=rows[1], ns_steps=1)
    )


def test_spectral_scaling_leaves_nan_to_a_guard():
    assert direction(normal(3, 3) * torch.nan, preconditioning="spectral").isnan().all()


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        (None, r"\['bias'\] has shape \(3,\).*contrib.muon"),
        (MuonDimensionNumbers(), r"\['bias'\].*an axis that it lacks"),
        (MuonDimensionNumbers(0, -1), r"\['bias'\].*an axis twice"),
        ((1, 0), "Give each weight a MuonDimensionNumbers"),
    ],
)
def test_a_leaf_that_is_no_matrix_is_named(numbers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scale_by_muon(weight_dimension_numbers=numbers).init({"bias": normal(3)})
