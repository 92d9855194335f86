"""The step as an operator: under vmap, under autograd, and under the two in any order."""

import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacrev, jvp, vjp, vmap
from torch.utils.checkpoint import checkpoint

import funcopt as fo
from tests.support.engine import assert_same, assert_unchanged, clipped_adamw, copied
from tests.support.memory import peak_bytes
from tests.support.pure import eager_step

SHAPES = {"w": (64, 65), "b": (65,), "gain": ()}
FORWARD, BACKWARD = "the step", "the backward of the step"


def tree(*members):
    return {k: torch.randn((*members, *shape), dtype=torch.float64) for k, shape in SHAPES.items()}


def tracked(values):
    return fo.tree.map(lambda x: x.clone().requires_grad_(), values)


def scalar(x):
    return torch.tensor(x, dtype=torch.float64)


def smooth(rate):
    return fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(rate, eps=0.01, weight_decay=0.1))


def loss_after(params, rate, make=smooth, steps=2):
    tx = make(rate)
    state = tx.init(params)
    for _ in range(steps):
        params, state = fo.step(tx, params, fo.tree.map(torch.sin, params), state)
    return sum([x.square().sum() for x in params.values()])


def agree(fn):
    found = fn()
    with fo.eager():
        torch.testing.assert_close(found, fn(), rtol=1e-9, atol=1e-9)
    return found


def by_autograd(params, rate, **options):
    params, rate = tracked((params, rate))
    return torch.autograd.grad(loss_after(params, rate, **options), [rate, *params.values()])


def twice_by_autograd(params, rate):
    rate = tracked(rate)
    (first,) = torch.autograd.grad(loss_after(params, rate, steps=1), rate, create_graph=True)
    return torch.autograd.grad(first, rate)


def with_batched_cotangents(params, rate):
    rate = tracked(rate)
    moved = fo.step(smooth(rate), params, params, smooth(0.1).init(params))[0]["b"]
    return torch.autograd.grad(moved, rate, torch.eye(65).double(), is_grads_batched=True)


def with_duals(params, rate):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss_after(params, forward_ad.make_dual(rate, rate))).tangent


def checkpointed(params, rate):
    rate = tracked(rate)
    return torch.autograd.grad(checkpoint(loss_after, params, rate, use_reentrant=False), rate)


def one_step(params, rate):
    return loss_after(params, rate, steps=1)


RATES = torch.tensor([0.1, 0.2, 0.3], dtype=torch.float64)
NESTINGS = {
    "autograd": (by_autograd, BACKWARD),
    "grad": (grad(loss_after, (0, 1)), BACKWARD),
    "vjp": (lambda p, r: vjp(one_step, p, r)[1](scalar(2.0)), BACKWARD),
    "jacrev": (lambda p, r: jacrev(one_step, 1)(p, r), f"vmap of {BACKWARD}"),
    "vmap of grad": (
        lambda p, _: vmap(grad(one_step, (0, 1)), (None, 0))(p, RATES),
        "vmap of the backward of the step",
    ),
    "grad of vmap": (
        lambda p, _: grad(lambda p: vmap(one_step, (None, 0))(p, RATES).prod())(p),
        "the backward of vmap of the step",
    ),
    "autograd of vmap": (
        lambda p, _: torch.autograd.grad(
            vmap(one_step, (None, 0))(p, rates := tracked(RATES)).sum(), rates
        ),
        "the backward of vmap of the step",
    ),
    "vmap of vmap": (
        lambda _, __: vmap(vmap(one_step, (0, None)), (None, 0))(
            fo.tree.map(lambda x: x.cos(), STACKED), RATES
        ),
        "vmap of vmap of the step",
    ),
    "grad of grad": (grad(grad(one_step, 1), 1), f"the backward of {BACKWARD}"),
    "autograd twice": (twice_by_autograd, f"the backward of {BACKWARD}"),
    "checkpoint": (checkpointed, BACKWARD),
    "batched cotangents": (with_batched_cotangents, FORWARD),
    "jvp of vjp": (
        lambda p, r: jvp(lambda c: vjp(lambda r: one_step(p, r), r)[1](c), (r,), (r,)),
        None,
    ),
    "jvp of a saved vjp": (lambda p, r: jvp(vjp(one_step, p, r)[1], (r,), (r,)), FORWARD),
    "hessian": (hessian(one_step, 1), None),
    "duals": (with_duals, None),
}
STACKED = tree(2)


@pytest.mark.torch_version
@pytest.mark.parametrize("name", NESTINGS)
def test_nestings(name, seen):
    (fn, plan), params = NESTINGS[name], tree()
    agree(lambda: fn(params, scalar(0.1)))
    assert plan in seen.finished if plan else not seen.finished


@pytest.mark.full(backend="triton")
def test_members_have_their_own_norms_counts_and_guards(backend):
    tx = fo.apply_if_finite(clipped_adamw(), 3)
    step, params, grads = fo.fuse(tx), tree(3), tree(3)
    grads["b"][1, 0] = torch.nan
    params, state = vmap(step)(params, grads, vmap(tx.init)(params))
    assert step.explain().splitlines()[1] == "For vmap of the step:"
    grads = tree(3)
    found = vmap(step)(params, grads, state)
    assert fo.tree.get(found[1], "count").tolist() == [2, 1, 2]
    for k in range(3):
        own = fo.tree.map(lambda x, k=k: x[k], (params, grads, state, found))
        assert_same(own[3], eager_step(tx, *own[:3]))


def test_fuse_has_a_fused_backward(backend):
    steps, params, grads = [], tree(), tree()

    def loss(params, grads, rate):
        steps.append(fo.fuse(tx := smooth(rate)))
        step = steps[0] if len(steps) == 1 else lambda *args: eager_step(tx, *args)
        return fo.tree.norm(step(params, grads, tx.init(params))[0])

    assert_same(*[grad(loss, (0, 1, 2))(params, grads, scalar(0.1)) for _ in range(2)])
    assert f"For {BACKWARD}:" in steps[0].explain()
    assert "Between the kernels" not in steps[0].explain()
    assert steps[0].source()


def test_explain_names_a_backward_that_ran_as_written():
    step, params = fo.fuse(tx := smooth(rate := tracked(scalar(0.1))), backend="torch"), tree()
    moved = step(params, params, tx.init(params))[0]["b"]
    torch.autograd.grad(moved, rate, torch.eye(65).double(), is_grads_batched=True)
    assert f"For {BACKWARD}:\nfallback: it ran as written, since torch must" in step.explain()


def test_members_along_another_axis(seen):
    tx = smooth(0.1)
    params, grads = tree(), fo.tree.map(lambda x: x.movedim(0, -1), tree(3))
    agree(lambda: vmap(lambda g: fo.step(tx, params, g, tx.init(params)), -1)(grads))
    assert seen.finished == ["vmap of the step"]


def test_a_shared_count_stays_shared_and_takes_one_branch(seen):
    tx = fo.accumulate(fo.sgd(1.0), 2)

    def run(params):
        state = tx.init(params)
        for _ in range(2):
            params, state = fo.step(tx, params, fo.tree.map(torch.sin, params), state)
        assert int(state.mini_step) == 0
        return params

    agree(lambda: vmap(run)(STACKED))
    assert seen.finished == ["vmap of the step"] * 2


def saved_copies(fn):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        fn()
    return len([x for x in saved if x.shape == SHAPES["w"]])


def test_it_saves_only_the_inputs_that_its_backward_reads(seen):
    tx = clipped_adamw(tracked(scalar(0.1)))
    params, grads = tracked((tree(), tree()))
    state = eager_step(tx, params, grads, tx.init(params))[1]
    assert saved_copies(lambda: fo.step(tx, params, grads, state)) == 4
    assert saved_copies(lambda: fo.apply_updates(params, tx.update(grads, state, params)[0])) == 4
    plain = fo.sgd(0.1)
    assert saved_copies(lambda: fo.step(plain, params, grads, plain.init(params))) == 0


def test_just_the_same_results_have_a_history(seen):
    params, grads = tree(), {**tree(), "b": None}
    for given in (
        (tracked(scalar(0.1)), params, grads),
        (0.1, tracked(params), grads),
        (0.1, params, tracked(grads)),
    ):
        tx = clipped_adamw(given[0])
        found, wanted = [f(tx, *given[1:], tx.init(params)) for f in (fo.step, eager_step)]
        assert found[0]["b"] is given[1]["b"]
        assert len({str(fo.tree.map(lambda x: x.requires_grad, x)) for x in (found, wanted)}) == 1
    assert seen.finished == [FORWARD] * 3


def test_a_loop_may_change_its_tensors_before_the_backward(seen):
    def run(params, grads):
        rate, params, grads = tracked(scalar(0.1)), copied(params), copied(grads)
        moved = fo.step(tx := smooth(rate), params, grads, tx.init(params))[0]
        with torch.no_grad():
            for name in params:
                params[name].copy_(moved[name])
                grads[name].zero_()
        return torch.autograd.grad(fo.tree.norm(moved), rate)

    given = tree(), tree()
    agree(lambda: run(*given))


def test_derivatives_are_finite_at_a_zero_gradient(seen):
    def loss(grads, rate):
        tx = clipped_adamw(rate)
        return fo.tree.sum(fo.step(tx, grads, grads, tx.init(grads))[0])

    found = agree(lambda: grad(loss, (0, 1))(fo.tree.zeros_like(tree()), scalar(0.1)))
    assert fo.tree.norm(found).isfinite()
    assert BACKWARD in seen.finished


def test_a_branch_that_is_not_taken_spoils_no_derivative(seen):
    @dataclass(frozen=True)
    class Rooted(fo.Stage):
        def update(self, updates, state, params):
            is_low = fo.tree.sum(params) < 0
            return fo.cond(is_low, lambda: updates, lambda: fo.tree.map(torch.sqrt, updates)), state

    def loss(grads, params):
        return fo.tree.sum(Rooted().update(grads, fo.EmptyState(), params)[0])

    for sign in (-1, 1, -1):
        grads = fo.tree.map(lambda x, sign=sign: sign * x.abs(), tree())
        assert fo.tree.norm(agree(lambda grads=grads: grad(loss)(grads, copied(grads)))).isfinite()
    assert not seen.refused


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: fo.chain(fo.scale_by_adam(eps=0.1), fo.sgd(lambda count: rate / (count + 1))),
        lambda rate: fo.chain(smooth(0.1), fo.stateless(lambda u, _: fo.tree.scale(rate, u))),
    ],
)
def test_a_function_that_closes_over_the_rate_runs_between_kernels(make, seen):
    params = tree()
    agree(lambda: vmap(grad(loss_after, 1), (None, 0, None))(params, RATES, make))
    agree(lambda: by_autograd(params, scalar(0.1), make=make))
    assert BACKWARD in seen.finished


def test_a_hook_on_an_unused_leaf_is_not_called(seen):
    params, tx = tracked(tree()), fo.sgd(0.5)
    for x in params.values():
        x.register_hook(lambda grad: 2 * grad)
    fo.step(tx, params, tree(), tx.init(params))[0]["gain"].backward()
    assert (params["gain"].grad, params["w"].grad) == (2, None)


def test_a_draw_is_the_same_in_the_backward(seen):
    @dataclass(frozen=True)
    class Drops(fo.Rule):
        def update_leaf(self, grad, param, shared):
            return grad * torch.rand_like(grad)

    grads = tracked(fo.tree.ones_like(tree()))
    updates = fo.chain(Drops(), fo.scale(2.0)).update(grads, (fo.EmptyState(),) * 2)[0]
    assert_same(torch.autograd.grad(fo.tree.sum(updates), grads["w"])[0], updates["w"].detach())


def test_a_mask_sees_the_same_leaves_in_the_backward(seen):
    params = {name: torch.nn.Parameter(x) for name, x in tree().items()}
    params["w"].decays, grads = True, tree()
    mask = lambda p: {name: getattr(x, "decays", False) for name, x in p.items()}  # noqa: E731
    tx = fo.adamw(0.1, weight_decay=0.5, mask=mask)

    def run():
        moved = fo.step(tx, params, grads, tx.init(params))[0]
        return torch.autograd.grad(fo.tree.sum(moved), list(params.values()))

    agree(run)


def test_other_floats_need_no_new_trace(seen, traces):
    for k in range(3):
        tx = fo.chain(fo.clip_by_global_norm(k + 0.5), fo.adamw(0.1 + k, 0.5 + k / 9, eps=k + 0.1))
        agree(
            lambda tx=tx: vmap(grad(loss_after), (0, None, None, None))(STACKED, 0, lambda _: tx, 1)
        )
    assert len(traces) == 2


def test_nothing_outlives_the_results(seen):
    gc.disable()
    try:
        for k in range(2):
            params, rate = tracked((tree(), scalar(0.1)))
            tx = smooth(rate)
            moved = fo.step(tx, params, params, tx.init(params))[0]
            held = [weakref.ref(x) for x in (tx, rate, params["w"], moved["w"])]
            del tx, rate, params, moved
            assert not k or all(x() is None for x in held)  # a trace leaves cycles
    finally:
        gc.enable()


def test_fuse_records_history_only_where_it_is_asked_for():
    params, grads = {k: torch.nn.Parameter(x) for k, x in tree().items()}, tree()
    state, computed = fo.sgd(0.1).init(params), fo.tree.scale(2, tracked(grads))
    for rate, given, records in (
        (0.1, grads, False),
        (0.1, computed, True),
        (tracked(scalar(0.1)), grads, True),
    ):
        step = fo.fuse(fo.sgd(rate), backend="torch")
        assert step(params, given, state)[0]["w"].requires_grad == records
        with torch.no_grad():
            assert not step(params, given, state)[0]["w"].requires_grad


@pytest.mark.full(backend="triton")
def test_donation_under_vmap(backend):
    tx = clipped_adamw()
    step, params, grads = fo.fuse(tx, donate=True), tree(3), tree(3)
    state = vmap(tx.init)(params)
    with pytest.raises(ValueError, match=r"params\['b'\] is shared.*donate=False"):
        vmap(step, (None, 0, 0))(shared := tree(), grads, state)
    with pytest.raises(RuntimeError, match="no derivative"):
        grad(lambda g: step(shared, g, tx.init(shared))[0]["gain"])(tree())
    wanted = copied((params, state))
    for _ in range(2):
        wanted = vmap(lambda *args: eager_step(tx, *args))(wanted[0], grads, wanted[1])
        returned = vmap(step)(params, grads, state)
        assert_same((params, state), wanted)
        assert_unchanged(returned, (params, state))
    assert "For vmap of the step:" in step.explain()
    assert (
        peak_bytes(lambda: vmap(step)(params, grads, state)) < params["w"].nbytes
        or backend == "torch"
    )


def test_a_donated_state_that_is_made_within_a_vmap():
    tx = clipped_adamw()

    def train(params, step):
        state = tx.init(params)
        for _ in range(3):
            params, state = step(params, fo.tree.map(torch.sin, params), state)
        return params

    params, fused = tree(2, 3), fo.fuse(tx, donate=True, backend="torch")
    wanted = vmap(vmap(lambda p: train(p, lambda *args: eager_step(tx, *args))), 1, 1)(params)
    vmap(vmap(lambda p: train(p, fused)), 1)(params)
    assert_same(params, wanted)
    assert "For vmap of vmap of the step:" in fused.explain()


def test_a_formula_may_make_a_scalar_tensor(seen):
    @dataclass(frozen=True)
    class Floored(fo.Rule):
        def update_leaf(self, grad, param, shared):
            return torch.maximum(grad, torch.tensor(0.25))

    def loss(params):
        return loss_after(params, 0.1, lambda _: Floored(), 1)

    params = tree(2)
    agree(lambda: vmap(grad(loss))(params))
    assert seen.finished and not seen.refused


@pytest.mark.parametrize("tx", [fo.sgd(0.1), smooth(0.1)], ids=repr)
def test_a_step_that_saves_only_scalars_takes_a_backward_for_each_leaf(tx, seen):
    given, grads = tree(), tree()

    def in_turn():
        params = tracked(given)
        for x in fo.step(tx, params, grads, tx.init(params))[0].values():
            x.sum().backward()
        return [x.grad for x in params.values()]

    agree(in_turn)
    assert seen.finished.count(BACKWARD) == 3


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,)], ids=["dict", "in a tuple"])
def test_the_backward_has_the_mask_of_its_forward(wrap, seen, traces):
    mask, params = dict.fromkeys(SHAPES, True), tracked(tree())
    tx = fo.add_decayed_weights(0.5, mask=wrap(mask))
    moved, _ = fo.step(tx, wrap(params), wrap(tree()), tx.init(wrap(params)))
    mask["gain"] = False
    (moved if type(moved) is dict else moved[0])["gain"].backward()
    assert (params["gain"].grad, seen.finished) == (1.5, [FORWARD, BACKWARD])


def test_batched_cotangents_never_reach_the_engine(seen, capfd):
    params, rate = tree(), scalar(0.1)
    agree(lambda: with_batched_cotangents(params, rate))
    assert (seen.finished, seen.refused, capfd.readouterr().err) == ([FORWARD], [], "")
