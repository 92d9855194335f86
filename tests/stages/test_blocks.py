"""Large leaves go through the shape machinery a block at a time, and small ones in batches."""

import optree
import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from funcopt.tree import _leafwise

SHAPES = [(9, 7), (9, 7), (2, 40, 3), (1, 50), (3, 2), (3, 2), (3, 2), (70,), (0, 4), (4, 0), ()]
STAGES = [
    fo.adafactor(0.1, 2),
    fo.sm3(0.1),
    fo.centralize(),
    fo.adaptive_grad_clip(0.9),
    fo.contrib.muon(0.1),
    fo.lamb(0.1),
    fo.lbfgs(0.1, 2, linesearch=None),
]


def normal(seed, shapes=SHAPES, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]


def run(tx, params, step=fo.step):
    state = tx.init(params)
    for seed in (1, 2):
        params, state = step(tx, params, normal(seed, [p.shape for p in params]), state)
    return params, state


@pytest.mark.parametrize("block", [1, 16, 130])
@pytest.mark.parametrize("tx", STAGES[:5], ids=repr)
def test_the_block_size_changes_no_value(tx, block, monkeypatch):
    wanted = run(tx, normal(0))
    monkeypatch.setattr(_leafwise, "CPU_BLOCK", block)
    assert_close(run(tx, normal(0)), wanted)


@pytest.mark.parametrize("tx", STAGES, ids=repr)
def test_each_state_leaf_has_a_storage_of_its_own_size(tx):
    for leaf in optree.tree_leaves(run(tx, normal(0))[1]):
        assert leaf.untyped_storage().nbytes() == leaf.nbytes
        assert leaf.isfinite().all()


@pytest.mark.parametrize("tx", [*STAGES, fo.novograd(0.1), fo.contrib.prodigy()], ids=repr)
def test_zero_gradients_give_finite_steps_and_derivatives(tx):
    params = normal(0, [(4, 3), (5,)], torch.float32)

    def moved(grads):
        return sum(p.sum() for p in fo.step(tx, params, grads, tx.init(params))[0])

    slopes, value = torch.func.grad_and_value(moved)([torch.zeros_like(p) for p in params])
    assert_close(value, sum(p.sum() for p in params))
    assert all(slope.isfinite().all() for slope in slopes)


@pytest.mark.parametrize("tx", STAGES, ids=repr)
def test_strides_change_no_value(tx):
    def transposed(tx, params, grads, state):
        return fo.step(tx, params, [g.mT.contiguous().mT for g in grads], state)

    params = normal(0, SHAPES[:3])
    assert_close(run(tx, params, transposed), run(tx, params))


@pytest.mark.parametrize("tx", STAGES, ids=repr)
def test_a_guard_skips_nan_without_an_error(tx):
    tx, params = fo.apply_if_finite(tx), normal(0, SHAPES[:3])
    state = tx.init(params)
    new, after = fo.step(tx, params, [p * torch.nan for p in params], state)
    assert_close((new, after.inner_state), (params, state.inner_state), rtol=0, atol=0)


def test_norms_of_large_values_do_not_overflow():
    grads, params = [torch.tensor([3e19, 4e19])], [torch.tensor([0.0, 1.0])]
    for tx in (
        fo.scale_by_trust_ratio(),
        fo.adaptive_grad_clip(1.0),
        fo.normalize_by_update_norm(),
    ):
        assert_close(tx.update(grads, tx.init(params), params)[0], [torch.tensor([0.6, 0.8])])


def test_units_are_the_first_axis():
    grads, params = [torch.ones(2, 2, 2)], [torch.ones(2, 2, 2)]
    params[0][1] = 0.25
    assert_close(fo.adaptive_grad_clip(1.0).update(grads, fo.EmptyState(), params)[0], params)


def test_adafactor_before_its_offset_takes_first_steps():
    tx, grads = fo.scale_by_factored_rms(step_offset=5), [torch.tensor([3.0, -4.0])]
    assert_close(tx.update(grads, tx.init(grads))[0], [torch.tensor([1.0, -1.0])])


def test_sm3_takes_a_scalar_leaf():
    tx, grads = fo.scale_by_sm3(b1=0.0), [torch.tensor(3.0)]
    _, state = tx.update(grads, tx.init(grads))
    assert_close(tx.update([torch.tensor(4.0)], state)[0], [torch.tensor(0.8)])


@pytest.mark.parametrize(
    "tx", [fo.scale_by_distance_over_gradients(), fo.contrib.prodigy()], ids=repr
)
def test_a_copy_of_a_modules_parameters_holds_no_graph(tx):
    state = tx.init([torch.nn.Parameter(torch.ones(2))])
    assert not any(leaf.requires_grad for leaf in optree.tree_leaves(state))


@pytest.mark.parametrize("tx", [fo.adafactor(0.1, 2), fo.sm3(0.1)], ids=repr)
@pytest.mark.parametrize("other", [torch.ones(2, 4), torch.ones(3, 4).double()], ids=["rows", "64"])
def test_statistics_of_other_parameters_are_refused(tx, other):
    params = {"w": torch.ones(3, 4)}
    state = tx.init({"w": other})
    with pytest.raises(ValueError, match=r"\['w'\].*Use the state"):
        tx.update(params, state, params)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fo.adafactor(eps=-1.0), "`eps`"),
        (lambda: fo.adafactor(momentum=1.0), "`momentum`"),
        (lambda: fo.adafactor(clipping_threshold=-1), "`clipping_threshold`"),
        (lambda: fo.lars(0.1, momentum=2), "`momentum`"),
        (lambda: fo.sm3("1e-3"), "`learning_rate`"),
        (lambda: fo.lbfgs(memory_size=0), "`memory_size`"),
        (lambda: fo.lbfgs(linesearch=fo.scale_by_zoom_linesearch), "Call it first"),
        (lambda: fo.polyak_sgd(variant="sps++"), "`variant`"),
        (lambda: fo.contrib.prodigy(betas=0.9), "`betas`"),
        (lambda: fo.contrib.muon(0.1, ns_coeffs=(1, 2)), "`ns_coeffs`"),
        (lambda: fo.contrib.muon(0.1, adam_b2=1), "`adam_b2`"),
        (lambda: fo.polyak_sgd().update([], fo.polyak_sgd().init([])), "value=..."),
        (
            lambda: fo.adaptive_grad_clip(1, axis=1).update(
                {"b": torch.ones(2)}, fo.EmptyState(), {"b": torch.ones(2)}
            ),
            r"\['b'\] has shape \(2,\).*an axis that it lacks",
        ),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("p", [1, 2, 3, float("inf")])
def test_a_norm_is_the_same_in_blocks(p, monkeypatch):
    monkeypatch.setattr(_leafwise, "CPU_BLOCK", 8)
    for x in normal(0, [(50,), (11, 7), (1, 40)]):
        x.requires_grad_()
        found, wanted = (
            fo.global_norm([x.T if x.ndim == 2 else x], norm_type=p),
            x.flatten().norm(p),
        )
        assert_close(*[(y, *torch.autograd.grad(y, x)) for y in (found, wanted)])
