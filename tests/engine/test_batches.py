"""A donated step's temporaries stay within a budget, which is made small here."""

import functools
import time
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import funcopt as fo
from funcopt._core import sharing
from funcopt._engine.schedule import batches, builder
from tests.registry import entries
from tests.support import ranks
from tests.support.contract import check
from tests.support.engine import assert_same, assert_unchanged, copied, follow
from tests.support.memory import peak_bytes
from tests.support.pure import eager_step
from tests.support.sharding import alone, spread, whole

BUDGET, LEAVES = 2**18, 16
LEAF = 64 * 96 * 4  # bytes
KEPT = "Every update is kept until all batches have run, since "


def shrink(patch, budget=BUDGET):
    patch.setattr(batches, "BUDGET", budget)
    patch.setattr(sharing, "ROUND_BYTES", budget // 8)
    patch.setattr(builder, "KEPT_IN_ALL", 2**10)


@pytest.fixture(autouse=True)
def _small_budget(monkeypatch):
    shrink(monkeypatch)


def matrices(_=None, count=LEAVES, dtype=torch.float32):
    return [torch.randn((64, 96) if i % 2 else (96, 64), dtype=dtype) for i in range(count)]


class Average(NamedTuple):
    average: object


@dataclass(frozen=True, eq=False)
class Learned(fo.Rule):
    """An MLP for each element, whose hidden layer is 16 times the leaf."""

    first: torch.Tensor
    second: torch.Tensor
    State = Average
    needs_params = True

    def update_leaf(self, grad, param, _, average):
        average = 0.9 * average + grad
        features = torch.stack([grad, average, param], -1).reshape(-1, 3)
        out = torch.tanh(features @ self.first.to(grad)) @ self.second.to(grad)
        return (out[:, 0] * out[:, 1].sigmoid()).reshape(grad.shape) / 100, average


def learned():
    generator = torch.Generator().manual_seed(0)
    return Learned(torch.randn(3, 16, generator=generator), torch.randn(16, 8, generator=generator))


class Lookup(fo.Rule):
    def update_leaf(self, grad, param, _):
        return (grad @ grad.T).take(grad.abs().amin().long()).cos() * grad


class Shake(fo.Rule):
    def update_leaf(self, grad, param, _):
        return grad + torch.randn_like(grad) * torch.rand(grad.shape)


class Loop(fo.Stage):
    def update(self, updates, state, params):
        return [u @ (u.T @ u) / u.norm() ** 3 for u in updates], state


def as_written():
    return fo.GradientTransformation(lambda _: (), lambda updates, state, _: (updates, state))


def muon():
    return fo.contrib.muon(0.02, weight_decay=0.1)


BOUNDED = {
    "muon": muon,
    "normuon": lambda: fo.contrib.normuon(0.02),
    "soap": lambda: fo.contrib.soap(0.02, precondition_every=2),
    "shampoo": lambda: fo.contrib.shampoo(0.02, precondition_every=2),
    "an MLP": learned,
    "draws": Shake,
    "a loop": Loop,
    "guarded": lambda: fo.apply_if_finite(fo.chain(fo.clip_by_global_norm(1.0), muon())),
    "averaged": lambda: fo.chain(muon(), fo.average_weights(0.9)),
}


def peak_of(tx, params, grads, steps=3):
    """Over the first steps, the traced ones too; and how the last ran."""
    step, state = fo.fuse(tx, donate=True), [tx.init(params)]

    def take():
        state[0] = step(params, grads, state[0])[1]

    return max(peak_bytes(take) for _ in range(steps)), step.explain()


def bound(tx):
    one = max(peak_of(tx, [x], [x.clone()])[0] for x in matrices(count=2))
    return max(1.6 * BUDGET, 1.1 * one)


@pytest.mark.full(name="normuon")
@pytest.mark.full(name="shampoo")
@pytest.mark.full(name="averaged")
@pytest.mark.parametrize("name", BOUNDED)
def test_temporaries_do_not_grow_with_the_leaves(name):
    peak, told = peak_of(BOUNDED[name](), matrices(), matrices())
    assert peak <= bound(BOUNDED[name]())
    assert "in batches" in told and KEPT not in told


def test_copies_of_gradients_with_other_strides_are_bounded():
    grads = [x.T.contiguous().T for x in matrices()]
    assert peak_of(fo.adam(0.1), matrices(), grads)[0] <= BUDGET


@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (fo.contrib.soap(0.02, [fo.contrib.MatrixAxes((1, 2), 0)] * 32, max_factor_size=8), float),
        (fo.adafactor(0.1, min_dim_size_to_factor=8, momentum=0.9), float),
        (fo.trace(0.9), complex),
    ],
    ids=["reshaped", "walked by position", "complex"],
)
def test_state_that_no_kernel_writes_in_place_is_bounded(tx, dtype):
    def make(_=None):
        return [torch.randn(8, 16, 24, dtype=dtype).mT for _ in range(32)]

    assert peak_of(tx, make(), make(), steps=1)[0] <= 1.6 * BUDGET
    follow(tx, make(), make, steps=2, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("tx", "reason"),
    [
        (fo.chain(learned(), fo.clip_by_global_norm(1.0)), "a later stage needs them all at once"),
        (fo.chain(learned(), Lookup()), "aten.take could raise"),
        (fo.chain(learned(), as_written()), "a later stage needs them all at once"),
    ],
    ids=["a clip", "an index", "a stage as written"],
)
def test_only_the_updates_are_kept_for_later_work(tx, reason):
    peak, told = peak_of(tx, matrices(), matrices(), steps=2)
    assert peak <= bound(tx) + LEAVES * LEAF
    assert KEPT + reason in told


@pytest.mark.parametrize("steps_before", [0, 1])
def test_an_error_in_the_last_batch_changes_nothing(steps_before):
    tx, params = fo.chain(fo.trace(0.9), Lookup()), matrices()
    step, state = fo.fuse(tx, donate=True), tx.init(params)
    for _ in range(steps_before):
        params, state = step(params, matrices(), state)
    before = copied((params, state))
    for bad in (0, -1):
        grads = matrices()
        grads[bad].fill_(1e9)
        with pytest.raises(IndexError):
            step(params, grads, state)
        assert_unchanged((params, state), before)


@torch.library.custom_op("test_batches::sort", mutates_args=())
def _named_like_a_safe_one(x: torch.Tensor) -> torch.Tensor:
    if x.dtype == torch.float64 and x.any():
        raise RuntimeError("Not this dtype.")
    return x.clone()


_named_like_a_safe_one.register_fake(torch.empty_like)
WEIGHT = torch.eye(200)


@pytest.mark.parametrize("fn", [_named_like_a_safe_one, lambda x: x @ WEIGHT], ids=["own", "mm"])
def test_a_dtype_that_only_the_last_leaf_fails_on_changes_nothing(fn):
    def update(updates, state, _):
        return [fn(u) @ (u.T @ u) for u in updates], state

    params = [*torch.randn(3, 400, 200), torch.randn(100, 200).double()]
    before, tx = copied(params), fo.pure(fo.GradientTransformation(lambda _: (), update))
    with pytest.raises(RuntimeError, match="dtype"):
        fo.fuse(tx, donate=True)(params, copied(params), ())
    assert_unchanged(params, before)


@pytest.mark.full(backend="triton")
@pytest.mark.parametrize("donate", [False, True])
def test_batches_give_the_eager_values(donate, backend):
    def make(_=None):
        return matrices(count=4, dtype=torch.float64)

    tx = fo.chain(fo.clip_by_global_norm(1.0), learned(), fo.trace(0.5))
    assert "in batches" in follow(tx, make(), make, donate=donate, steps=2).explain()


@pytest.mark.parametrize("size", [1, 3])
def test_a_missing_gradient_is_not_read_through_a_view(size):
    class Gain(fo.Stage):
        properties = fo.Properties(skips_none=True)

        def update(self, updates, state, params):
            def scaled(u):
                gain = 2 * (u.reshape(()) if size == 1 else u.unbind()[0])
                return fo.tree.map(lambda x: x * gain, u, elementwise=True)

            return [None if u is None else scaled(u) for u in updates], state

    def make(step):
        return [None if i == step - 1 else torch.randn(size) for i in range(4)]

    follow(Gain(), make(0), make, steps=5)


def test_a_branch_on_a_gradients_entry_is_not_read_on_the_host():
    class Branch(fo.Rule):
        def update_leaf(self, grad, param, _):
            return fo.cond(grad[0] > 0, lambda: 2 * grad, lambda: 3 * grad)

    def make(step):
        return [None if i == step - 4 else torch.randn(3) for i in range(6)]

    assert "Traced 1 time " in follow(Branch(), make(0), make, steps=4).explain()
    follow(Branch(), make(0), make, steps=8)


def test_draws_keep_their_order_across_batches():
    params, grads = ([torch.randn(n, 96) for n in (64, 640, 8, 320)] for _ in range(2))
    found = []
    for step in (functools.partial(eager_step, Shake()), fo.fuse(Shake())):
        torch.manual_seed(1)
        found.append(step(params, grads, fo.EmptyState())[0])
    assert_same(*found)
    assert "in batches" in step.explain()


def test_a_leaf_is_not_overwritten_while_another_must_read_it():
    def update(updates, state, params):
        shifted = [*params[1:], params[0]]
        return [u @ (p.T @ p) / 100 for u, p in zip(updates, shifted)], state

    def make(_=None):
        return [torch.randn(96, 96, dtype=torch.float64) for _ in range(8)]

    tx = fo.pure(fo.GradientTransformation(lambda _: (), update))
    assert "in batches" in follow(tx, make(), make, steps=2).explain()


@pytest.mark.full
@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@pytest.mark.parametrize("entry", entries("fuse"), ids=str)
def test_the_registry_with_a_batch_for_each_leaf(entry, backend, monkeypatch):
    shrink(monkeypatch, budget=0)
    check(entry, "fuse")


@pytest.mark.full(name="soap")
@pytest.mark.full(name="shampoo")
@pytest.mark.parametrize("name", ["muon", "soap", "shampoo", "an MLP", "a loop"])
@ranks.on(2)
def test_on_shards(name):
    mesh = init_device_mesh("cpu", (2,))

    def sharded(leaves):
        return [spread(x, mesh, Shard(0)) for x in leaves]

    def patient(*args, send=dist.all_to_all_single, **kwargs):
        work = send(*args, **kwargs)
        work.wait()
        time.sleep(0.005)  # gloo's thread lets go of the buffers once it gets the GIL
        return work

    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        patch.setattr(dist, "all_to_all_single", patient)
        few, many = (
            peak_of(BOUNDED[name](), sharded(matrices(count=n)), sharded(matrices(count=n)))[0]
            for n in (8, LEAVES)  # four rounds are under way at once
        )
        assert many <= max(1.6 * BUDGET, 1.1 * few), (many, few)

        # Uneven shards give the ranks other batches, so let only one of them have any.
        patch.setattr(batches, "BUDGET", 2**40 * dist.get_rank())
        tx = fo.chain(BOUNDED[name](), fo.scale_by_trust_ratio(), fo.clip_by_global_norm(1.0))
        params, grads = ([torch.randn(n, n).double() for n in (41, 3, 40, 1, 43)] for _ in range(2))
        with alone():
            expected = eager_step(tx, params, grads, tx.init(params))[0]
        params = sharded(params)
        fo.fuse(tx, donate=True)(params, sharded(grads), tx.init(params))
        assert_same(whole(params), expected)

        shrink(patch, budget=LEAF)
        for later in (fo.identity(), fo.clip_by_global_norm(1.0), fo.scale_by_trust_ratio()):
            trees = sharded(matrices(count=4)), sharded(matrices(count=4))
            told = peak_of(fo.chain(BOUNDED[name](), later), *trees, steps=1)[1]
            is_kept = "identity" not in repr(later) and (name != "a loop" or "clip" in repr(later))
            assert (KEPT + "a later stage" in told) == is_kept, later


@ranks.on(2)
def test_no_rank_writes_while_another_could_raise():
    """Only a leaf's owner runs its formula, and here one rank owns nothing in the last round."""
    mesh = init_device_mesh("cpu", (2,))
    params, grads = ([spread(torch.ones(96, 96), mesh, Shard(0)) for _ in range(3)] for _ in "pg")
    before, send, written = copied(whole(params)), dist.all_to_all_single, []

    def watched(*args, **kwargs):
        written.append(any((x.to_local() != 1).any() for x in params))
        return send(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, budget=0)
        patch.setattr(dist, "all_to_all_single", watched)
        (step := fo.fuse(Lookup(), donate=True))(params, grads, fo.EmptyState())
    assert written == [False] * 4
    assert_same(whole(params), eager_step(Lookup(), before, before, fo.EmptyState())[0])
    assert "in rounds" in step.explain() and KEPT + "aten.take" in step.explain()
