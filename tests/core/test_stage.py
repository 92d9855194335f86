"""`Stage`, `pure` and `cond`."""

import pickle
from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from tests.support.engine import assert_unchanged, copied, follow, tree
from tests.support.pure import eager_step
from tests.support.tracing import CLOSE, SHAPES, Counting
from tests.support.users_stages import Of, Spikes, Trust, TrustState


def draw(_=None):
    return tree(shapes=SHAPES)


def stage(update, init=lambda params: fo.EmptyState()):
    return fo.pure(fo.GradientTransformation(init, update))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize("ported", [False, True])
def test_a_stage_is_fused_with_its_neighbours(backend, ported):
    own = stage(Trust()._own_update, Trust().init) if ported else Trust()
    tx = fo.chain(fo.clip_by_global_norm(1.0), own, fo.adam(0.1))
    fused = follow(tx, draw(), draw, backend=backend, extra=lambda i: {"gain": 1.5 + i}, **CLOSE)
    assert "fallback" not in fused.explain() and "Traced 1 time" in fused.explain()


TREE_FUNCTIONS = {
    "add": lambda u, p: fo.tree.sub(fo.tree.add(u, p, u), fo.tree.mul(u, p)),
    "div": lambda u, p: fo.tree.div(u, fo.tree.add_scale(fo.tree.ones_like(p), 0.1, p)),
    "clip": lambda u, p: fo.tree.clip(u, -0.5, fo.tree.sum(p).abs()),
    "where": lambda u, p: fo.tree.where(fo.tree.vdot(u, p) > 0, u, fo.tree.zeros_like(p)),
    "norms": lambda u, p: fo.tree.scale(fo.tree.norm(p, 1) / fo.global_norm(u), u),
    "extremes": lambda u, p: fo.tree.scale(fo.tree.max(u) - fo.tree.min(p), u),
    "moments": lambda u, p: fo.tree.update_infinity_moment(u, p, 0.9, 1e-3),
    "casts": lambda u, p: fo.tree.cast_like(fo.tree.cast(u, torch.bfloat16), p),
    "draws": lambda u, p: fo.tree.add(u, fo.tree.random_like(3, u)),
    "size": lambda u, p: fo.tree.scale(1 / fo.tree.size(u), u),
    "a loop": lambda u, p: {k: x * sum(y.square().sum() for y in p.values()) for k, x in u.items()},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TREE_FUNCTIONS)
def test_the_tree_functions_fuse(name):
    tx = fo.chain(stage(lambda u, s, p: (TREE_FUNCTIONS[name](u, p), s)), fo.scale(1e-3))
    told = follow(tx, draw(), draw, steps=3, **CLOSE).explain()
    assert "fallback" not in told and "Traced 1 time" in told


@pytest.mark.slow
def test_it_passes_the_contract_and_pickles():
    fo.testing.check_transform(
        Trust(), extras={"gain": torch.tensor(0.5)}, skip=("complex", "half")
    )
    assert pickle.loads(pickle.dumps(Trust(0.25))) == Trust(0.25)


def test_update_checks_its_arguments_as_any_stage_does():
    with pytest.raises(TypeError, match="takes the extra 'loss'.*'gain'"):
        Trust().update(params := draw(), Trust().init(params), params, loss=1.0)
    with pytest.raises(TypeError, match="named_parameters"):
        Trust().init(torch.nn.Linear(1, 1))
    halves = [torch.ones(2, dtype=torch.bfloat16)]
    assert Spikes(9.0).update(halves, None)[0][0].dtype == torch.float32


def test_a_subclass_may_call_its_parent():
    class Doubled(Trust):
        def init(self, params):
            return super().init(params)._replace(size=torch.ones(()))

        def update(self, updates, state, params):
            return super().update(updates, state, params, gain=2.0)

    params = draw()
    expected = Trust().update(params, Doubled().init(params), params, gain=2.0)
    assert_close(Doubled().update(params, Doubled().init(params), params), expected)
    follow(Doubled(), params, draw, **CLOSE)


def test_a_scheduler_drives_its_rate():
    @dataclass(frozen=True)
    class Descend(fo.Stage):
        lr: float
        properties = fo.Properties(rate="lr")

        def update(self, updates, state, params):
            return fo.tree.scale(-self.lr / fo.tree.norm(updates), updates), state

    optimizer = fo.Optimizer({"w": (w := torch.zeros(1))}, Descend(1.0))
    scheduler, w.grad = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), torch.ones(1)
    for _ in range(3):
        optimizer.step(), scheduler.step()
    assert w == -1.75 and "Traced 1 time" in optimizer.explain()


def test_a_state_may_be_made_of_its_inputs():
    def update(updates, state, params):
        return fo.tree.sub(state["last"], params), {"last": params, "steps": state["steps"] + 1}

    tx = stage(update, lambda params: {"last": params, "steps": torch.zeros(())})
    follow(fo.chain(tx, fo.add_decayed_weights(0.5)), draw(), draw, **CLOSE)


@pytest.mark.parametrize(
    ("update", "words"),
    [
        (lambda u, s, p: (u if fo.tree.norm(u) > 1 else p, s), r"pure\(.*reads.*py:\d+.*cond"),
        (lambda u, s, p: ([x.mul_(2) for x in p], s), "changes an input"),
        (lambda u, s, p: (u, s._replace(size=u[0])), r"state\['size'\] from the shape \(\)"),
        (lambda u, s, p: (u, s._replace(average=())), "structure of its state"),
        (lambda u, s, p: ([u[0].sum()], s), "Return the shape that came in"),
        (lambda u, s, p: u, "must return the pair"),
    ],
)
def test_a_bad_stage_changes_nothing(update, words):
    tx, params = stage(update, Trust().init), [torch.ones(3)]
    before = copied((params, state := tx.init(params)))
    with pytest.raises((TypeError, ValueError), match=words):
        fo.fuse(tx, donate=True)(params, [torch.ones(3)], state)
    assert_unchanged((params, state), before)
    assert isinstance(state, TrustState)


def test_pure_takes_only_functions():
    with pytest.raises(TypeError, match="traced already"):
        fo.pure(fo.adam(0.1))


@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_a_flag_that_takes_a_pass_has_a_plan_for_each_branch(backend):
    def grads(step):
        return fo.tree.scale(10.0 if step in (1, 2, 5, 7) else 0.1, draw())

    tx = fo.chain(Spikes(20.0), fo.adam(0.1))
    fused = follow(tx, draw(), grads, steps=9, backend=backend, **CLOSE)
    assert "Traced 2 times" in fused.explain() and "fallback" not in fused.explain()


@pytest.mark.slow
def test_one_branch_runs_on_the_cpu_and_both_where_the_flag_cannot_be_read():
    calls = []

    def choose(flag, x):
        return fo.cond(
            flag, lambda y: calls.append(1) or [y + 1], lambda y: calls.append(0) or [-y], x
        )

    x = torch.tensor(2.0)
    for flag in (True, torch.tensor(False), torch.tensor([3]), torch.tensor(0.0)):
        assert choose(flag, x) == [3 if flag else -2]
    assert calls == [1, 0, 1, 0]
    assert torch.vmap(choose, (0, None))(torch.tensor([True, False]), x)[0].tolist() == [3, -2]
    assert choose(torch.tensor(True, device="meta"), x.to("meta"))[0].is_meta
    compiled = torch.compile(lambda f, x: fo.cond(f, torch.square, lambda y: y, x), fullgraph=True)
    assert [compiled(torch.tensor(flag), x) for flag in (True, False)] == [4, 2]
    assert torch.func.grad(lambda x: choose(x > 0, x * x)[0])(x) == 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((torch.ones(2) > 0, torch.neg, torch.neg), r"shape \(2,\).*torch.where"),
        (("yes", torch.neg, torch.neg), "`predicate`"),
        ((True, torch.ones(1), torch.neg), "`if_true`"),
        ((torch.tensor(True, device="meta"), torch.neg, torch.sum), r"shape \(2,\).*shape \(\)"),
        ((torch.tensor(True, device="meta"), torch.neg, torch.Tensor.int), "float32.*int32"),
    ],
)
def test_a_bad_cond(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        fo.cond(*arguments, torch.ones(2, device="meta"))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: fo.conditionally_transform(inner, lambda step: step % 3 == 0),
        lambda inner: fo.conditionally_mask(inner, lambda step: int(step) % 3 == 0),
        lambda inner: fo.MultiSteps(inner, lambda closed: 3),
        lambda inner: fo.accumulate(inner, 3),
    ],
)
def test_an_idle_step_does_not_run_the_inner_stage(wrap):
    tx, params = wrap(fo.contrib.scale_by_muon(ns_steps=1)), [torch.randn(4, 4)]
    step = follow(tx, copied(params), lambda _: params, steps=6, **CLOSE)
    state, busy = tx.init(params), 0
    for _ in range(6):
        with Counting() as seen:
            state = step(copied(params), params, state)[1]
        busy += not {"mm", "bmm"}.isdisjoint(seen.names)
    assert busy == 2 and "Traced 2 times" in step.explain()


def test_code_that_runs_as_written_runs_once_a_step_whichever_branch_follows():
    answers, calls = iter([True, False, False, True, False, True]), []
    noted = fo.stateless(lambda updates, params: calls.append(0) or updates)
    tx = fo.chain(noted, fo.conditionally_transform(fo.scale(2.0), lambda step: next(answers)))
    step, params = fo.fuse(tx), [torch.zeros(1)]
    state, moves = tx.init(params), []
    for _ in range(6):
        moved, state = step(params, [torch.ones(1)], state)
        moves.append(moved[0].item())
    assert (moves, len(calls)) == ([2, 1, 1, 2, 1, 2], 6) and "Traced 2 times" in step.explain()


def assigns(x):
    x.data = 2 * x
    return x


@pytest.mark.parametrize("kind", ["rule", "stage"])
@pytest.mark.parametrize(
    "formula",
    [
        assigns,
        lambda x: x * x.sum().tolist(),
        lambda x: x * x.numpy().sum(),
        lambda x: x * float(f"{x.sum():.3f}"),
        lambda x: x * float(x.sum()),
    ],
)
def test_uses_of_a_tensor_that_reach_no_operator_are_refused(kind, formula):
    tx = Of(formula) if kind == "rule" else stage(lambda u, s, p: (fo.tree.map(formula, u), s))
    with pytest.raises(ValueError, match=r"(changes an input|reads).* at test_stage.py:\d+"):
        fo.fuse(tx)(params := draw(), draw(), tx.init(params))


def test_a_rule_may_call_the_tree_functions_and_read_data():
    tx = Of(lambda x: x.data / fo.tree.norm(x))
    assert "fallback" not in follow(tx, draw(), draw, **CLOSE).explain()


def test_explain_names_the_stage_whose_operation_kernels_lack():
    for formula in (torch.special.i1, lambda x: torch.special.i1(x / x.norm())):
        assert "Of fell back" in follow(Of(formula), draw(), draw, **CLOSE).explain()


def test_a_slot_that_a_map_over_missing_gradients_leaves_out_is_kept():
    def update(updates, state, params):
        return updates, fo.tree.map(torch.add, updates, state)

    tx, ones = stage(update, fo.tree.ones_like), [torch.ones(1), torch.ones(1)]
    for step in (fo.fuse(tx), lambda *args: eager_step(tx, *args)):
        assert step(ones, [torch.ones(1), None], tx.init(ones))[1] == [2, 1]


def test_a_result_or_a_slot_that_is_no_tensor():
    class Counts(fo.Rule):
        State = fo.TraceState

        def init_slot(self, name, param):
            return 0

    with pytest.raises(TypeError, match="init_slot returned a int for `trace`"):
        Counts().init(draw())
    with pytest.raises(TypeError, match="update_leaf returned a float"):
        fo.step(Of(lambda x: (1.0,)), draw(), draw(), fo.EmptyState())
