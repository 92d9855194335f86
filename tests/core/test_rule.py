"""A `Rule` holds any pure code on one leaf, and `fuse` finds its passes."""

import math
from dataclasses import dataclass, replace

import pytest
import torch

import funcopt as fo
from tests.support.engine import assert_unchanged, copied, follow, tree
from tests.support.pure import eager_step
from tests.support.tracing import CLOSE, SHAPES, Counting
from tests.support.users_stages import REDUCING, SIGNED, WHOLE, Galore, Of, RowAdam, RowState


def run(tx, backend, shapes=SHAPES, dtype=torch.float32, **options):
    def draw(_=None):
        return tree(dtype, shapes=shapes)

    return follow(tx, draw(), draw, backend=backend, **CLOSE, **options).explain()


@pytest.mark.slow(backend="cpp")
@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize("name", REDUCING | SIGNED | WHOLE)
def test_a_formula_is_traced_once_and_gives_the_eager_values(name, backend):
    formula = (REDUCING | SIGNED | WHOLE)[name]
    told = run(fo.chain(Of(formula), fo.sgd(0.1, 0.5)), backend, steps=3)
    assert "Traced 1 time" in told and "fallback" not in told


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cautious", "both", "row extremes", "gram"])
def test_on_triton(name):
    pytest.importorskip("triton")
    shapes = {"matrix": (5, 7), "twin": (5, 7), "bias": (3,)}
    assert "fallback" not in run(Of((REDUCING | SIGNED | WHOLE)[name]), "triton", shapes, steps=2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", ["cautious", "extremes", "gram"])
def test_in_other_dtypes(name, dtype):
    tx = Of((REDUCING | SIGNED | WHOLE)[name])
    params, grads = tree(dtype, shapes=SHAPES), tree(dtype, shapes=SHAPES)
    torch.testing.assert_close(
        fo.fuse(tx)(params, grads, None), eager_step(tx, params, grads, None)
    )


@pytest.mark.parametrize("values", [[-3.0, -0.5], [0.0, -1.0], [math.nan, 1.0], [-math.inf] * 2])
def test_a_signed_maximum_is_exact(values):
    tx, zeros = Of(lambda g: torch.zeros_like(g) + g.max()), [torch.zeros(2)]
    got = fo.fuse(tx)(zeros, [torch.tensor(values)], None)[0]
    assert_unchanged(got, [torch.tensor(values).max().expand(2)])


@pytest.mark.parametrize(
    ("tx", "passes"),
    [
        (fo.chain(fo.scale_by_adam(), Of(REDUCING["cautious"]), fo.scale(-0.1)), 2),
        (Of(REDUCING["two levels"]), 3),
        (RowAdam(), 2),
        (RowAdam(keepdim=False), 2),
    ],
)
def test_all_leaves_share_each_pass_and_torch_runs_nothing(tx, passes):
    told = run(tx, "cpp", {str(i): (40 + i, 300) for i in range(8)})
    assert "torch runs" not in told and told.count("104,400 elements") == passes, told


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("keepdim", [False, True])
def test_a_slot_of_another_shape(keepdim, donate):
    assert "Traced 1 time" in run(RowAdam(keepdim), "cpp", donate=donate)


def test_leaves_with_no_gradient_keep_their_slots():
    def grads(step):
        found = tree(shapes=SHAPES)
        return found | {list(SHAPES)[step % 4]: None}

    follow(RowAdam(), tree(shapes=SHAPES), grads, steps=8, **CLOSE)


@pytest.mark.slow
def test_products_of_one_shape_are_batched():
    params, step = [torch.randn(4, 6) for _ in range(9)], fo.fuse(Of(WHOLE["gram"]))
    step(params, params, None)
    with Counting() as seen:
        step(params, params, None)
    assert (seen.names.count("bmm"), seen.names.count("mm")) == (2, 0)


@pytest.mark.parametrize("path", ["step", "fuse"])
def test_a_refresh_runs_only_when_it_is_due(path):
    tx, params = Galore(), [torch.randn(6, 4), torch.randn(5, 3)]
    assert (
        "Traced 2 times" in follow(tx, copied(params), lambda _: params, steps=7, **CLOSE).explain()
    )
    step = fo.fuse(tx) if path == "fuse" else lambda *args: eager_step(tx, *args)
    state = tx.init(params)
    for _ in range(3):
        state = step(params, params, state)[1]
    with Counting() as seen:
        for _ in range(6):
            state = step(params, params, state)[1]
    assert seen.names.count("_linalg_svd") == 2 * len(params)


def test_a_counter_on_the_cpu_branches_beside_leaves_that_are_elsewhere():
    tx, params = Galore(), [torch.empty(6, 4, device="meta")]
    state = tx.init(params)
    with Counting() as seen:
        for _ in range(6):
            state = fo.step(tx, params, params, state)[1]
    assert state.count == 6 and seen.names.count("_linalg_svd") == 2


@pytest.mark.slow
def test_a_compiled_refresh_is_a_branch():
    graphs, tx, params = [], Galore(), [torch.randn(6, 4)]

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return graph

    step = torch.compile(lambda *args: fo.step(tx, *args), backend=backend, fullgraph=True)
    state = expected = tx.init(params)
    for _ in range(4):
        grads = [torch.randn(6, 4)]
        state, expected = step(params, grads, state)[1], fo.step(tx, params, grads, expected)[1]
        torch.testing.assert_close(state, expected)
    assert len(graphs) == 1 and "higher_order.cond" in graphs[0]


def branches(g):
    return g if g.sum() > 0 else -g


def reads(g):
    return g / g.norm().item()


def writes(g):
    return g.sub_(g.mean())


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (branches, r"Of reads.*test_rule.py:\d+ \(`return g if g.sum.*funcopt.cond"),
        (reads, r"Of reads.*item\(\)`\).*funcopt.cond"),
        (writes, r"Of changes an input.*sub_.*must be pure"),
        (lambda g: g.sum(0), r"Of returns an update of shape \(2,\)"),
    ],
)
def test_what_cannot_be_traced_is_refused_before_anything_changes(fn, words):
    tx, params, grads = fo.chain(fo.adam(0.1), Of(fn)), [torch.ones(3, 2)], [torch.ones(3, 2)]
    before = copied((params, grads, state := tx.init(params)))
    with pytest.raises(ValueError, match=words):
        fo.fuse(tx, donate=True)(params, grads, state)
    assert_unchanged((params, grads, state), before)


@dataclass(frozen=True)
class Shrinks(fo.Rule):
    State = RowState

    def update_leaf(self, grad, param, shared, mu, nu):
        return grad, mu, grad.square().mean(-1)


@pytest.mark.parametrize("fused", [False, True])
def test_a_slot_may_not_change_its_shape(fused):
    tx, params = Shrinks(), [torch.ones(3, 2)]
    step = fo.fuse(tx) if fused else lambda *args: eager_step(tx, *args)
    with pytest.raises(ValueError, match=r"Shrinks.*`nu`.*\(3, 2\) to \(3,\).*py:\d+.*init_slot"):
        step(params, params, tx.init(params))


def test_a_rule_that_opts_out_is_named_and_runs_at_every_step():
    calls = []

    class Written(Of):
        elementwise = False

    told = run(Written(lambda g: calls.append(0) or g / g.norm().item()), "cpp", {"w": (3,)})
    assert "fallback" in told and "Written has `elementwise = False`" in told and len(calls) == 8


@pytest.mark.slow
@pytest.mark.parametrize("tx", [RowAdam(), Of(REDUCING["cautious"])], ids=["rows", "cautious"])
def test_it_passes_the_contract(tx):
    fo.testing.check_transform(tx, skip=("complex", "half"))


@dataclass(frozen=True)
class ByAxis(fo.Rule):
    """Centres each leaf along the axis that its name gives."""

    axis: int = 0

    def for_leaves(self, params):
        return {name: replace(self, axis=int(name[-1])) for name in params}

    def update_leaf(self, grad, param, shared):
        return grad - grad.mean(self.axis, keepdim=True)


@pytest.mark.parametrize("fused", [False, True])
def test_each_leaf_may_get_its_own_copy_of_a_rule(fused):
    x = torch.arange(6.0).view(2, 3)
    params, grads = {"a0": 0 * x, "b1": 0 * x, "c1": 0 * x}, {"a0": x, "b1": x.clone(), "c1": None}
    step = fo.fuse(ByAxis()) if fused else lambda *args: eager_step(ByAxis(), *args)
    wanted = {"a0": x - x.mean(0), "b1": x - x.mean(1, keepdim=True), "c1": 0 * x}
    torch.testing.assert_close(step(params, grads, fo.EmptyState())[0], wanted)


def test_a_copy_must_be_of_the_same_rule():
    class Other(ByAxis):
        def for_leaves(self, params):
            return {"a": ByAxis()}

    with pytest.raises(TypeError, match=r"params\['a'\].*use `partition`"):
        Other().init({"a": torch.ones(2)})
