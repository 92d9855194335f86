"""SOAP, Shampoo, NorMuon and Muon's options: against their papers, and other implementations."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from funcopt.contrib import MatrixAxes, muon, normuon, scale_by_muon, shampoo, soap
from tests.support.optimizers import WithoutBfloat16
from tests.support.pure import eager_step

pytestmark = pytest.mark.slow(way="cpp")

RULES = [normuon, soap, shampoo]
WAYS = ["step", "cpp", "torch"]


def gradients(shape, count=12, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return list(torch.randn(count, *shape, dtype=torch.float64, generator=generator).to(dtype))


def run(tx, grads, way="step"):
    """The weights after each step from zero, and the last state."""
    step = functools.partial(eager_step, tx) if way == "step" else fo.fuse(tx, backend=way)
    params, seen = {"w": torch.zeros_like(grads[0])}, []
    state = tx.init(params)
    for grad in grads:
        params, state = step(params, {"w": grad}, state)
        seen.append(params["w"])
    return torch.stack(seen), state


def run_torch(make, grads):
    p, seen = torch.nn.Parameter(torch.zeros_like(grads[0])), []
    optimizer = make(p)
    for grad in grads:
        p.grad = grad.clone()
        optimizer.step()
        seen.append(p.detach().clone())
    return torch.stack(seen)


def walked(directions):
    return -torch.tensor(np.cumsum(list(directions), 0))


def assert_near(found, wanted, tolerance):
    assert (found - wanted).norm() <= tolerance * wanted.norm()


def failures(state):
    return fo.tree.get(state, "failures")["w"].item()


# The papers' algorithms, in NumPy.


def soap_by_paper(grads, every, rotate_rows=True, b1=0.95, b2=0.95, eps=1e-8):
    first, *rest = [g.numpy() for g in grads]
    left, right = (1 - b2) * first @ first.T, (1 - b2) * first.T @ first
    ql, qr = [np.linalg.eigh(x)[1][:, ::-1] for x in (left, right)]
    ql = ql if rotate_rows else np.eye(len(first))
    m = v = np.zeros_like(first)
    yield m
    for t, g in enumerate(rest, 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * (ql.T @ g @ qr) ** 2
        yield ql @ (ql.T @ m @ qr / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)) @ qr.T
        left, right = b2 * left + (1 - b2) * g @ g.T, b2 * right + (1 - b2) * g.T @ g
        if t % every == 0:
            rows, columns = [
                np.argsort(-np.diag(q.T @ x @ q)) for q, x in ((ql, left), (qr, right))
            ]
            qr, v = np.linalg.qr(right @ qr[:, columns])[0], v[:, columns]
            if rotate_rows:
                ql, v = np.linalg.qr(left @ ql[:, rows])[0], v[rows]


def inverse_root(x, p):
    values, vectors = np.linalg.eigh(x + 1e-6 * np.linalg.norm(x, 2) * np.eye(len(x)))
    return vectors @ np.diag(values ** (-1 / p)) @ vectors.T


def shampoo_by_paper(grads, every, graft, both=True, b1=0.9, b2=0.95, eps=1e-8):
    m = v = left = right = 0
    for t, g in enumerate([g.numpy() for g in grads], 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        left, right = b2 * left + (1 - b2) * g @ g.T, b2 * right + (1 - b2) * g.T @ g
        if (t - 1) % every == 0:
            a = inverse_root(left / (1 - b2**t), 4) if both else np.eye(len(g))
            b = inverse_root(right / (1 - b2**t), 4 if both else 2)
        mean = m / (1 - b1**t)
        direction = a @ mean @ b
        model = {"adam": mean / (np.sqrt(v / (1 - b2**t)) + eps), "sgd": mean, None: direction}
        yield direction * np.linalg.norm(model[graft]) / np.linalg.norm(direction)


def normuon_by_paper(grads, b1=0.95, b2=0.95, eps=1e-8):
    m = v = 0
    for g in [g.numpy() for g in grads]:
        m = b1 * m + (1 - b1) * g
        x = m / np.linalg.norm(m)
        for _ in range(5):
            a = x @ x.T
            x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
        v = b2 * v + (1 - b2) * (x * x).mean(1, keepdims=True)
        x = x / (np.sqrt(v) + eps)
        yield 0.2 * np.sqrt(g.size) * x / np.linalg.norm(x)


# With sides that differ by more than 1, the paper leaves SOAP's first basis open.
@pytest.mark.parametrize(("shape", "way"), [((5, 5), "cpp"), ((6, 5), "step"), ((4, 5), "torch")])
def test_soap_follows_its_paper(shape, way):
    grads = gradients(shape)
    found = run(soap(1.0, precondition_every=4), grads, way)[0]
    assert_near(found, walked(soap_by_paper(grads, 4)), 1e-5)


@pytest.mark.parametrize(("graft", "way"), list(zip(["adam", "sgd", None], WAYS)))
@pytest.mark.parametrize("shape", [(7, 3), (1, 6)], ids=str)
def test_shampoo_follows_its_paper(shape, graft, way):
    grads = gradients(shape)
    found = run(shampoo(1.0, precondition_every=4, graft=graft), grads, way)[0]
    assert_near(found, walked(shampoo_by_paper(grads, 4, graft)), 1e-8)


@pytest.mark.parametrize(("shape", "way"), list(zip([(7, 3), (1, 6), (4, 9)], WAYS)))
def test_normuon_follows_its_paper(shape, way):
    grads = gradients(shape)
    assert_near(run(normuon(1.0), grads, way)[0], walked(normuon_by_paper(grads)), 1e-7)


def test_a_side_past_the_cap_has_no_factor():
    grads, options = gradients((9, 4)), {"precondition_every": 4, "max_factor_size": 8}
    found, state = run(soap(1.0, **options), grads)
    assert [x.shape for x in fo.tree.get(state, "factors")["w"]] == [(4, 4)]
    assert_near(found, walked(soap_by_paper(grads, 4, rotate_rows=False)), 1e-5)
    wanted = walked(shampoo_by_paper(grads, 4, "adam", both=False))
    assert_near(run(shampoo(1.0, **options), grads)[0], wanted, 1e-8)


@pytest.mark.parametrize("way", ["step", "cpp"])
def test_with_both_sides_past_the_cap_it_is_adam(way):
    grads = gradients((4, 5))
    found = run(shampoo(1.0, max_factor_size=3, graft=None), grads, way)[0]
    assert_close(found, run(fo.adam(1.0, 0.9, 0.95), grads)[0])
    found = run(soap(1.0, max_factor_size=3), grads, way)[0]
    assert_close(found[1:], run(fo.adam(1.0, 0.95, 0.95), grads[1:])[0])


@pytest.mark.parametrize("make", RULES)
def test_other_leaves_take_adamw(make):
    grads, b1 = gradients((5,)), 0.95 if make is soap else 0.9
    wanted = run(fo.adamw(0.1, b1, 0.95, weight_decay=0.3), grads)[0]
    assert_close(run(make(0.1, weight_decay=0.3), grads)[0], wanted)


# Other implementations.


@pytest.fixture(scope="module")
def peers():
    return pytest.importorskip("pytorch_optimizer")


@pytest.mark.slow
def test_soap_beside_pytorch_optimizers(peers):
    grads = gradients((6, 5), 25)
    wanted = run_torch(lambda p: peers.SOAP([p], 1.0, weight_decay=0.0, eps=1e-12), grads)
    assert_near(run(soap(1.0, eps=1e-12), grads)[0], wanted, 1e-4)  # its QR is in float32


def test_shampoo_beside_pytorch_optimizers(peers):
    grads = gradients((5, 5), dtype=torch.float32)
    grads[0] += 5 * torch.eye(5)  # it takes its roots in float32, so keep the first well posed
    options = {"start_preconditioning_step": 1, "preconditioning_compute_steps": 1, "use_svd": True}
    options |= {"nesterov": False, "shape_interpretation": False, "matrix_eps": 1e-12}
    wanted = run_torch(lambda p: peers.ScalableShampoo([p], 1.0, (0.0, 0.95), **options), grads)
    found = run(shampoo(1.0, b1=0.0, precondition_every=1, graft="sgd", matrix_eps=1e-12), grads)[0]
    assert_near(found, wanted, 1e-4)


def test_normuon_beside_pytorch_optimizers(peers):
    grads = gradients((12, 20), dtype=torch.float32)
    wanted = run_torch(
        lambda p: peers.NorMuon([{"params": [p], "use_muon": True}], 1.0, update_scale="match_rms"),
        grads,
    )
    assert_near(run(normuon(1.0, nesterov=True), grads)[0], wanted, 0.03)  # it is in bfloat16


@pytest.mark.torch_version
@pytest.mark.parametrize(("scaling", "rms"), [("original", None), ("match_rms_adamw", 0.2)])
@pytest.mark.parametrize("shape", [(20, 8), (8, 20)], ids=str)
def test_muon_beside_torchs(shape, scaling, rms):
    grads = gradients(shape, dtype=torch.float32)
    ours = functools.partial(muon, 0.1, weight_decay=0.1, consistent_rms=rms, debias=False)

    def theirs():
        return run_torch(lambda p: torch.optim.Muon([p], 0.1, adjust_lr_fn=scaling), grads)

    assert_near(run(ours(ns_dtype=torch.bfloat16), grads, "cpp")[0], theirs(), 0.02)
    with WithoutBfloat16():
        assert_near(run(ours(), grads)[0], theirs(), 1e-5)


# Muon's options.


def direction(x, **options):
    tx = scale_by_muon(beta=0.0, **options)
    return tx.update(x, tx.init(x))[0]


@pytest.mark.parametrize(("steps", "error"), [(5, 0.16), (6, 0.007), (8, 1e-8), (12, 1e-12)])
def test_polar_express_converges(steps, error):
    values = torch.logspace(0, -2.5, 40, dtype=torch.float64)
    found = direction(values.diag(), ns_coeffs="polar_express", ns_steps=steps)
    assert (found.diag() - 1).abs().max() < error


@pytest.mark.parametrize("coefficients", ["standard", "polar_express"])
@pytest.mark.parametrize("rank", [1, 3, 16])
def test_the_iteration_in_bfloat16_stays_bounded(rank, coefficients):
    for a, b in zip(gradients((16, rank), 5), gradients((rank, 48), 5, seed=1)):
        found = direction((a @ b).float(), ns_coeffs=coefficients, ns_dtype=torch.bfloat16)
        assert found.dtype == torch.float32
        assert torch.equal(found, found.bfloat16().float())
        values = torch.linalg.svdvals(found)
        assert values[rank - 1] > 0.6 and values[0] < 1.3


@pytest.mark.parametrize("method", ["aol", "spectral", "schatten"])
@pytest.mark.parametrize("shape", [(6, 14), (14, 6)], ids=str)
def test_bfloat16_with_each_first_scaling(method, shape):
    x = gradients(shape, 1, torch.float32)[0]
    wanted = direction(x, preconditioning=method)
    assert_near(direction(x, preconditioning=method, ns_dtype=torch.bfloat16), wanted, 0.05)


def test_emulated_bfloat16_products_give_the_real_ones_values():
    x, found = gradients((8, 20), 1, torch.float32)[0], []
    for has in [(torch.bfloat16,), ()]:
        with mock.patch("funcopt._stages.orthogonal.narrow_products", return_value=has):
            found.append(direction(x, ns_dtype=torch.bfloat16, ns_steps=2))
    assert_near(*found, 2**-8)


def with_layout(learning_rate, layout=None):
    return muon(learning_rate, muon_weight_dimension_numbers=layout)


@pytest.mark.parametrize("make", [with_layout, *RULES])
def test_blocks_stacks_filters_and_transposes_are_plain_matrices(make):
    grads = gradients((8, 10))

    def alone(pick):
        return run(make(1.0), [pick(g).contiguous() for g in grads])[0]

    def laid_out(axes, arrange=lambda g: g):
        return run(make(1.0, {"w": axes}), [arrange(g) for g in grads])[0]

    corner, top, whole = alone(lambda g: g[4:, :5]), alone(lambda g: g[:4]), alone(lambda g: g)
    close = functools.partial(assert_close, rtol=0, atol=1e-4 if make is soap else 1e-7)
    close(laid_out(MatrixAxes(blocks=2))[:, :4], top)
    close(laid_out(MatrixAxes(blocks=(2, 2)))[:, 4:, :5], corner)
    close(laid_out(MatrixAxes(0, 1, (2, 2)), torch.t)[:, :5, 4:], corner.mT)
    close(laid_out(MatrixAxes(2, 1), lambda g: g.view(2, 4, 10))[:, 0], top)
    close(laid_out(MatrixAxes((1, 2)), lambda g: g.view(8, 2, 5)).flatten(2), whole)


# Hard inputs.


def rotated_bowl(rows, columns):
    """A quadratic of condition 10⁴, whose curvature lies along no coordinate."""
    left, right = [
        torch.linalg.qr(gradients((n, n), 1, seed=n)[0]).Q * torch.logspace(0, -1, n)
        for n in (rows, columns)
    ]
    target = gradients((rows, columns), 1, seed=1)[0]
    return lambda w: (left.T.float() @ (w - target.float()) @ right.float()).square().sum()


@pytest.mark.slow
def test_they_beat_adam_on_an_ill_conditioned_quadratic():
    loss, steps = rotated_bowl(12, 10), 150

    def best(make):
        ends = []
        for rate in (0.03, 0.1, 0.3):
            tx, w = make(fo.linear_schedule(rate, 0.0, steps)), torch.zeros(12, 10)
            state = tx.init(w)
            for _ in range(steps):
                w, state = fo.step(tx, w, torch.func.grad(loss)(w), state)
            ends.append(loss(w))
        return min(ends)

    assert max(best(soap), best(shampoo)) < best(fo.adam) / 3


@pytest.mark.parametrize("make", RULES)
@pytest.mark.parametrize("shape", [(6, 4), (1, 5), (5, 1), (1, 1), (0, 3)], ids=str)
def test_zero_and_rank_one_gradients(make, shape):
    one = torch.outer(torch.arange(1.0, shape[0] + 1), torch.arange(1.0, shape[1] + 1))
    found, state = run(make(0.1), [0 * one] * 3 + [one] * 20)
    assert not found[:3].any()
    assert found.isfinite().all() and found.abs().sum() < 23 * 2.3 * one.numel() + 1e-9
    assert one.numel() == 0 or (found[-1] * one).sum() < 0
    assert make is normuon or failures(state) == 0


@pytest.mark.parametrize("make", RULES)
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_gradients_scale_does_not_matter(make, scale):
    grads = gradients((5, 5), dtype=torch.float32)
    wanted = run(make(1.0, eps=0.0), grads)[0]
    assert_near(run(make(1.0, eps=0.0), [scale * g for g in grads])[0], wanted, 0.01)


def test_rounding_does_not_pick_soaps_first_basis():
    grads = gradients((12, 4), dtype=torch.float32)
    assert_near(run(soap(1.0), [g * 1.0001 for g in grads])[0], run(soap(1.0), grads)[0], 1e-3)


@pytest.mark.full(way="cpp", field="bases")
@pytest.mark.parametrize("way", ["step", "cpp"])
@pytest.mark.parametrize(("make", "field"), [(soap, "bases"), (shampoo, "roots")])
def test_a_factor_that_overflows_keeps_the_last_and_starts_again(make, field, way):
    tx, grads = make(0.1, precondition_every=2), gradients((3, 3), 7, torch.float32)
    grads[1] = torch.full((3, 3), 1.5e19)  # its squares fit, but not their sums
    before, after, later = [run(tx, grads[:n], way)[1] for n in (1, 3, 7)]
    assert_close(fo.tree.get(after, field), fo.tree.get(before, field), rtol=0, atol=0)
    assert [failures(x) for x in (before, after, later)] == [0, 2, 2]
    assert not torch.equal(fo.tree.get(later, field)["w"][0], fo.tree.get(after, field)["w"][0])
    assert run(tx, grads, way)[0].isfinite().all()


@pytest.mark.parametrize("way", ["step", "cpp"])
@pytest.mark.parametrize(("make", "field"), [(soap, "bases"), (shampoo, "roots")])
def test_a_solver_that_fails_is_counted(make, field, way):
    with mock.patch.object(torch.linalg, "eigh", side_effect=torch.linalg.LinAlgError):
        found, state = run(make(0.1), gradients((3, 4), 3), way)
    assert found.isfinite().all() and failures(state) == 2
    assert_close(fo.tree.get(state, field)["w"], [torch.eye(n).double() for n in (3, 4)])


@pytest.mark.parametrize("way", ["step", "cpp"])
@pytest.mark.parametrize("make", [soap, shampoo])
def test_a_guard_drops_a_bad_step_at_a_refresh(make, way):
    tx, grads = make(0.1, precondition_every=2), gradients((4, 4), 5)
    bad = torch.full_like(grads[0], torch.nan)
    found, state = run(fo.apply_if_finite(tx), [bad, *grads[:2], bad, *grads[2:]], way)
    assert_close(found[-1], run(tx, grads)[0][-1])
    assert failures(state) == 0


@pytest.mark.parametrize("way", ["step", "cpp"])
def test_only_a_refresh_factorises(way):
    tx = shampoo(0.1)
    step = functools.partial(eager_step, tx) if way == "step" else fo.fuse(tx)
    params, grad, due = torch.zeros(3, 4), gradients((3, 4), 1, torch.float32)[0], []
    state = tx.init(params)
    for number in range(1, 23):
        with mock.patch.object(torch.linalg, "eigh", wraps=torch.linalg.eigh) as solver:
            params, state = step(params, grad, state)
        due += [number] * solver.called
    assert due == [1, 11, 21]


@pytest.mark.parametrize("way", ["step", "torch"])
@pytest.mark.parametrize("make", RULES)
def test_autocast_does_not_reach_the_products(make, way):
    grads = gradients((4, 5), 3, torch.float32)
    with torch.autocast("cpu"):
        found = run(make(0.1), grads, way)[0]
    assert torch.equal(found, run(make(0.1), grads, way)[0])


@pytest.mark.slow
@pytest.mark.parametrize("make", RULES)
def test_compact_packs_the_moments_and_leaves_the_factors(make):
    grads = gradients((64, 64), dtype=torch.float32)
    (found, state), (wanted, floats) = (
        run(fo.compact(make(1.0)), grads, "cpp"),
        run(make(1.0), grads),
    )
    assert_near(found, wanted, 0.1)
    saved = fo.tree.nbytes(floats) - fo.tree.nbytes(state)
    assert saved / 64**2 == pytest.approx(3 if make is normuon else 6, rel=0.1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: soap(0.1, precondition_every=0), "`precondition_every` is 0"),
        (lambda: soap(0.1, 0.9).init([torch.ones(2, 2)]), "`layout` holds a float"),
        (lambda: soap(0.1, torch.nn.Linear(2, 2)), "Pass contrib.matrix_layout"),
        (lambda: muon(0.1, {"w": None}), "muon_weight_dimension_numbers="),
        (lambda: shampoo(0.1, graft="rms"), "`graft` is 'rms'"),
        (lambda: shampoo(0.1, matrix_eps=0), "`matrix_eps` is 0"),
        (lambda: normuon(0.1, ns_dtype=torch.float64), "`ns_dtype` is torch.float64"),
        (lambda: soap(0.1).init({"w": torch.ones(2, 2) * 1j}), r"params\['w'\] is complex"),
        (
            lambda: soap(0.1, {"w": MatrixAxes(blocks=3)}).init({"w": torch.ones(4, 6)}),
            r"params\['w'\].*3 blocks do not divide the 4 of its outputs",
        ),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
