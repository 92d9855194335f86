"""`compact`: its sizes, the traps of few bits, and what it leaves alone."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import optree
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import funcopt as fo
from tests.support.codes import BITS, SHAPES, small
from tests.support.pure import eager_step


def tree(shapes=SHAPES, dtype=torch.float32):
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def run(tx, params, grads):
    state = tx.init(params)
    for each in grads:
        params, state = eager_step(tx, params, each, state)
    return params, state


def assert_equal(a, b):
    assert_close(optree.tree_leaves(a), optree.tree_leaves(b), rtol=0, atol=0, equal_nan=True)


def stored(x, bits, steps=1):
    """`x` as a slot holds it, at each of some steps."""
    tx, found = small(fo.trace(0.0), bits), []
    state = tx.init([x])
    for _ in range(steps):
        state = tx.update([x], state)[1]
        found.append(fo.expand(state).trace[0])
    return torch.stack(found)


@pytest.mark.parametrize(("bits", "most"), [(8, 2.2), (4, 1.3)])
@pytest.mark.parametrize("shape", [(64, 128), (64, 129), (64, 768), (64, 64, 3, 3), (5001,)])
def test_adams_bytes_a_parameter(bits, most, shape):
    state = fo.compact(fo.adamw(0.1), bits).init([torch.zeros(shape)])
    assert bits / 4 < fo.tree.nbytes(state) / math.prod(shape) <= most


@pytest.mark.parametrize("make", [fo.adamw, fo.adagrad, fo.yogi, fo.lion, fo.contrib.muon])
def test_init_makes_no_float_copy_and_starts_at_the_inner_state(make):
    params, sizes = {"w": torch.zeros(128, 128)}, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not op.is_view:
                sizes.append(result.untyped_storage().nbytes())
            return result

    with Watch():
        state = fo.compact(make(0.1)).init(params)
    assert max(sizes) == 128 * 128
    assert_close(fo.state_dict(fo.expand(state)), fo.state_dict(make(0.1).init(params)))


@pytest.mark.parametrize(("bits", "error"), [(8, 0.04), (4, 0.3)])
def test_rounding_is_close_and_unbiased(bits, error):
    x = torch.randn(4, 256)
    for values in (x, x.abs() + 0.1, x * 1e-25, x * 1e30):
        draws = stored(values, bits, 200).double()
        scale = values.double().square().mean().sqrt()
        assert (draws - values).square().mean().sqrt() < error * scale
        assert (draws.mean(0) - values).square().mean().sqrt() < error * scale * 1.5 / 200**0.5


@BITS
def test_an_outlier_stays_in_its_block_and_zeroes_no_second_moment(bits):
    grad = torch.full((2, 256), 1e-3)
    grad[0, 0] = 1e3
    tx = small(fo.adam(1.0), bits)
    state = tx.init([grad])
    for _ in range(30):
        (update,), state = tx.update([grad], state)
        assert update.abs().max() < 2
    assert (fo.tree.get(fo.expand(state), "nu")[0] > 0).all()
    assert_close(update[:, 128:], -torch.ones(2, 128), rtol=0, atol=1e-3)


@BITS
def test_zeros_stay_zeros(bits):
    x = torch.randn(3, 128)
    x[0], x[1, ::2] = 0, 0
    for values in (x, x.abs()):
        assert not stored(values, bits, 20)[:, x == 0].any()


@BITS
def test_rows_that_rarely_get_a_gradient_move_as_in_floats(bits):
    grads = [
        [torch.randn(8, 128) * (torch.arange(8) < (8 if i % 50 == 0 else 1))[:, None]]
        for i in range(150)
    ]
    ours, theirs = (
        run(tx, [torch.zeros(8, 128)], grads)[0][0]
        for tx in (small(fo.adam(0.01), bits), fo.adam(0.01))
    )
    assert (ours - theirs)[1:].norm() < {8: 0.15, 4: 0.8}[bits] * theirs[1:].norm()
    assert ours.abs().max() < 3 * theirs.abs().max()


@BITS
def test_a_second_moment_decays_slowly_beside_one_that_does_not(bits):
    tx, grad = small(fo.scale_by_rms(0.999, initial_scale=1.0), bits), torch.zeros(64, 128)
    grad[:, 0] = 1
    nu = fo.expand(run(tx, [grad], [[grad]] * 500)[1]).nu[0]
    assert_close(nu[:, 1:].mean().item(), 0.999**500, rtol=0.03, atol=0)


@BITS
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_does_not_look_finite(bits, bad):
    grad = torch.randn(2, 256)
    grad[0, 5] = bad
    state = run(small(fo.scale_by_adam(), bits), [torch.zeros(2, 256)], [[grad]])[1]
    for slot in fo.expand(state)[1:]:
        assert not slot[0][0, 5].isfinite() and slot[0][1].isfinite().all()


@BITS
@pytest.mark.parametrize("inside", [False, True])
def test_a_skipped_step_leaves_the_codes_bit_equal(bits, inside):
    tx = (
        small(fo.apply_if_finite(fo.adam(0.1), 9), bits)
        if inside
        else fo.apply_if_finite(small(fo.adam(0.1), bits), 9)
    )
    params, state = run(tx, tree(), [tree()])
    moved, new = fo.step(tx, params, tree() | {"tiny": torch.full((3,), math.nan)}, state)
    assert_equal((moved, new.inner_state), (params, state.inner_state))


def test_a_leaf_with_no_gradient_keeps_its_codes():
    tx = small(fo.scale_by_adam())
    params, state = run(tx, tree(), [tree()])
    new = fo.step(tx, params, tree() | {"rows": None}, state)[1]
    assert_equal(new.inner_state.nu["rows"], state.inner_state.nu["rows"])


@fo.describe(total=fo.Field("slot", exact=True))
class Kept(NamedTuple):
    average: object
    total: object
    start: object


@dataclass(frozen=True)
class Keeps(fo.Rule):
    State = Kept

    def init_slot(self, name, param):
        return param.detach().clone() if name == "start" else torch.zeros_like(param)

    def update_leaf(self, grad, param, shared, average, total, start):
        return -grad, 0.9 * average + grad, total + grad, start


def test_sums_carries_and_weights_stay_exact():
    inner = fo.contrib.schedule_free(fo.chain(Keeps(), fo.scale(0.1)), 0.1)
    tx = fo.accumulate(fo.chain(inner, fo.compensate_rounding()), 2)
    params, grads = tree(dtype=torch.bfloat16), [tree() for _ in range(5)]
    (ours, state), (theirs, floats) = run(small(tx), params, grads), run(tx, params, grads)
    saved, expected = fo.state_dict(state), fo.state_dict(floats)
    packed = {key for key in expected if key not in saved}
    assert len(packed) == 4 and all("/average/" in key for key in packed)
    kept = [key for key in expected if key not in packed and key != "funcopt_format_version"]
    assert_equal((ours, [saved[k] for k in kept]), (theirs, [expected[k] for k in kept]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: fo.contrib.muon(0.02),
        lambda: fo.lion(0.01),
        lambda: fo.lamb(0.02),
        lambda: fo.inject_hyperparams(fo.adamw)(learning_rate=0.02),
        lambda: fo.partition({True: fo.sgd(0.02, 0.9), False: fo.adam(0.02)}, fo.match("rows")),
        lambda: fo.flatten(fo.adam(0.02)),
    ],
)
def test_any_chain_follows_its_float_twin(make):
    params, grads = tree(), [tree() for _ in range(6)]
    (ours, state), (theirs, floats) = run(small(make()), params, grads), run(make(), params, grads)
    assert fo.tree.nbytes(state) < 0.35 * fo.tree.nbytes(floats)
    assert fo.tree.norm(fo.tree.sub(ours, theirs)) < 0.15 * fo.tree.norm(
        fo.tree.sub(theirs, params)
    )


@pytest.mark.full(bits=4)
@pytest.mark.slow
@BITS
def test_compiled(bits):
    tx, params, grads = small(fo.adam(0.1), bits), tree({"w": (4, 131)}), tree({"w": (4, 131)})
    compiled = torch.compile(fo.step, backend="aot_eager", fullgraph=True)
    params, state = run(tx, params, [grads])
    assert_equal(compiled(tx, params, grads, state), eager_step(tx, params, grads, state))


@BITS
def test_checkpoints_load_bit_equal_and_to_and_from_floats(bits):
    tx, floats, params = small(fo.adam(0.1), bits), fo.adam(0.1), tree()
    state = run(tx, params, [tree(), tree()])[1]
    saved = fo.state_dict(state)
    assert saved["funcopt_format_version"] == 2
    assert_equal(fo.load_state_dict(tx.init(params), saved), state)
    widened = fo.load_state_dict(floats.init(params), saved)
    assert_equal(widened, fo.expand(state))
    again = fo.load_state_dict(tx.init(params), fo.state_dict(widened))
    assert_close(fo.state_dict(fo.expand(again)), fo.state_dict(widened))
    with pytest.raises(ValueError, match="rows"):
        fo.load_state_dict(tx.init(params | {"rows": torch.zeros(6, 127)}), saved)


@pytest.mark.parametrize("bits", [16, 32, 2, 0])
def test_other_widths_are_refused(bits):
    with pytest.raises(ValueError, match=r"`bits`.*8.*4"):
        fo.compact(fo.adam(0.1), bits)
