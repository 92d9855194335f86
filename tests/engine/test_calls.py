"""What a fused call promises about memory, autograd and its own reports."""

import copy
import gc
import pickle
import weakref

import optree
import pytest
import torch

import funcopt as fo
from tests.support.engine import assert_same, assert_unchanged, clipped_adamw, copied, follow, tree
from tests.support.pure import eager_step


def test_a_donated_step_trains_a_module_in_place():
    model = torch.nn.Linear(4, 3)
    params, tx = dict(model.named_parameters()), clipped_adamw()
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    moment = fo.tree.get(state, "mu")["weight"]
    for _ in range(2):
        model(torch.randn(2, 4)).sum().backward()
        grads = {name: p.grad for name, p in params.items()}
        with torch.no_grad():
            expected = eager_step(tx, params, grads, state)[0]
        stale = model.weight.square().sum()
        new, state = fused(params, grads, state)
        assert new["weight"] is model.weight and fo.tree.get(state, "mu")["weight"] is moment
        assert_same(params, expected)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


def test_a_parameter_whose_data_is_swapped_is_followed():
    tx, params = clipped_adamw(), [torch.nn.Parameter(torch.ones(40))]
    fused = fo.fuse(tx, donate=True)
    _, state = fused(params, [torch.ones(40)], tx.init(params))
    old, params[0].data = params[0].data, torch.zeros(40)
    kept = old.clone()
    fused(params, [torch.ones(40)], state)
    assert torch.equal(old, kept) and (params[0] < 0).all()


@pytest.mark.parametrize("donate", [False, True])
def test_results_share_no_memory_and_have_no_history(donate):
    tx = fo.apply_if_finite(fo.accumulate(clipped_adamw(), 1))
    params, grads = {k: torch.nn.Parameter(v) for k, v in tree().items()}, tree()
    results = fo.fuse(tx, donate=donate)(params, grads, tx.init(params))
    leaves = [x for x in optree.tree_leaves((results, grads)) if x.numel()]
    assert len({x.untyped_storage().data_ptr() for x in leaves}) == len(leaves)
    assert all(x.grad_fn is None for x in leaves)


def test_a_step_keeps_no_tensor_of_its_caller_alive():
    tx, params, grads = clipped_adamw(), tree(), tree()
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    watched = [weakref.ref(x) for x in optree.tree_leaves((params, grads, state))]
    gc.disable()
    try:
        fused(params, grads, state)
        del params, grads, state
        assert not any(ref() is not None for ref in watched)
    finally:
        gc.enable()


def test_a_donated_step_refuses_history_unless_grad_mode_is_off():
    tx, params = clipped_adamw(), {"w": torch.ones(2, requires_grad=True)}
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    fused(params, {"w": torch.ones(2, requires_grad=True)}, state)
    with pytest.raises(RuntimeError, match=r"grads\['w'\] has a grad_fn.*no_grad.*donate"):
        fused(params, {"w": params["w"] * 2}, state)
    grads = {"w": params["w"] * 2}
    with torch.no_grad():
        assert fused(params, grads, state)[0]["w"].grad_fn is None


def test_history_is_recorded_only_if_an_input_has_some():
    tx, w = fo.sgd(0.1), torch.ones(2, requires_grad=True)
    fused, state = fo.fuse(tx), tx.init(w)
    assert fused(w, torch.ones(2, requires_grad=True), state)[0].grad_fn is None
    fused(w, w * 2, state)[0].sum().backward()
    assert_same(w.grad, torch.full((2,), 0.8))


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad])
def test_torch_func_sees_through_a_pure_step(transform):
    tx = fo.sgd(0.1)
    found = transform(lambda w: fo.fuse(tx)(w, w, tx.init(w))[0].sum())(torch.ones(2))
    assert_same(found, torch.full((2,), 0.9))


def test_grad_refuses_a_donated_step():
    tx = fo.sgd(0.1)
    with pytest.raises(RuntimeError, match="donated step has no derivative"):
        torch.func.grad(lambda w: fo.fuse(tx, donate=True)(w, w, tx.init(w))[0].sum())(
            torch.ones(2)
        )


def fails_late(updates, state, params):
    if state >= 1:
        raise ZeroDivisionError
    return updates, state + 1


def test_a_donated_step_that_raises_has_changed_nothing():
    late = fo.GradientTransformation(lambda _: torch.tensor(0), fails_late)
    tx, params = fo.chain(clipped_adamw(), late), tree()
    fused = fo.fuse(tx, donate=True)
    _, state = fused(params, tree(), tx.init(params))
    before = copied((params, state))
    for step in (fused, fo.fuse(tx, donate=True)):  # a replay, and a trace
        with pytest.raises(ZeroDivisionError):
            step(params, tree(), state)
        assert_unchanged((params, state), before)


def freed():
    x = torch.ones(8)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda p, s: p["a"], r"params\['a'\] and grads\['b'\] share memory"),
        (lambda p, s: fo.tree.get(s, "mu")["b"][:], r"grads\['b'\] and state.*mu.b.* share"),
        (lambda p, s: freed(), r"grads\['b'\] has no memory"),
        (lambda p, s: torch.ones(9), r"grads\['b'\] has shape"),
        (lambda p, s: torch.ones(8).double(), r"grads\['b'\] is torch.float64"),
        (lambda p, s: torch.ones(8).to_sparse(), r"grads\['b'\] is sparse"),
    ],
)
def test_unsafe_gradients_are_refused_before_any_write(warm, bad, message):
    tx, params = clipped_adamw(), {"a": torch.ones(8), "b": torch.ones(8)}
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    if warm:
        _, state = fused(params, copied(params), state)
    before = copied((params, state))
    with pytest.raises((TypeError, ValueError), match=message):
        fused(params, {"a": torch.ones(8), "b": bad(params, state)}, state)
    assert_unchanged((params, state), before)


def test_one_gradient_may_serve_two_leaves():
    tx, params, grad = clipped_adamw(), [torch.ones(8), torch.zeros(8)], torch.randn(8)
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    for _ in range(2):
        expected = eager_step(tx, params, [grad, grad], state)
        params, state = fused(params, [grad, grad], state)
        assert_same((params, state), expected)


def test_an_expanded_parameter_cannot_be_donated():
    tx, params = clipped_adamw(), {"w": torch.ones(1).expand(4)}
    with pytest.raises(ValueError, match=r"params\['w'\] is expanded.*donate=False"):
        fo.fuse(tx, donate=True)(params, {"w": torch.ones(4)}, tx.init(params))


def test_a_parameter_whose_elements_overlap_cannot_be_donated():
    tx, params = clipped_adamw(), [torch.ones(6).unfold(0, 3, 1)]
    with pytest.raises(ValueError, match="elements that share memory.*donate=False"):
        fo.fuse(tx, donate=True)(params, [torch.ones(4, 3)], tx.init(params))


def test_a_scalar_gradient_that_is_its_parameter_is_refused():
    tx, params = clipped_adamw(), [torch.ones(())]
    with pytest.raises(ValueError, match="share memory"):
        fo.fuse(tx, donate=True)(params, params, tx.init(params))


@pytest.mark.parametrize("traced_in_inference_mode", [False, True])
def test_a_replay_refuses_inference_tensors_before_any_write(traced_in_inference_mode):
    tx, params = clipped_adamw(), tree()
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    with torch.inference_mode(traced_in_inference_mode):
        fused(params, tree(), state)
    with torch.inference_mode():
        params = copied(params)
    before = copied((params, state))
    with pytest.raises(ValueError, match="made in inference mode"):
        fused(params, tree(), state)
    assert_unchanged((params, state), before)


def test_a_gradient_may_be_one_of_autograds_lazy_zeros():
    x = torch.randn(5, requires_grad=True)
    zero = torch.autograd.grad(x.sgn().sum(), x)[0]
    follow(clipped_adamw(), [torch.randn(5)], lambda i: [zero if i % 2 else torch.randn(5)])


@pytest.mark.slow
def test_parameters_kept_in_the_state_survive_donation_inside_torch_compile():
    tx = fo.GradientTransformation(copied, lambda updates, state, params: (updates, params))
    params, fused = [torch.zeros(3)], fo.fuse(tx, donate=True)
    compiled = torch.compile(lambda *args: fused(*args), fullgraph=True, backend="aot_eager")
    _, state = compiled(params, [torch.ones(3)], tx.init(params))
    assert params[0].tolist() == [1, 1, 1] and state[0].tolist() == [0, 0, 0]


def test_it_works_in_inference_mode():
    tx, params, grads = clipped_adamw(), tree(), tree()
    expected = eager_step(tx, params, grads, tx.init(params))
    with torch.inference_mode():
        assert_same(fo.fuse(tx, donate=True)(params, grads, tx.init(params)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("donate", [False, True])
def test_it_works_inside_torch_compile(donate):
    tx, params, grads = clipped_adamw(), [torch.randn(3)], [torch.randn(3)]
    state, fused = tx.init(params), fo.fuse(tx, donate=donate)
    expected, before = eager_step(tx, params, grads, state), copied(params)
    compiled = torch.compile(lambda *args: fused(*args), fullgraph=True, backend="aot_eager")
    assert_same(compiled(params, grads, state), expected)
    assert_same(params, expected[0] if donate else before)


def test_guard_and_clip_share_one_pass_and_a_micro_step_leaves_parameters_alone():
    tx, params = fo.apply_if_finite(clipped_adamw()), [torch.randn(9)]
    fused = fo.fuse(tx)
    assert "not run yet" in fused.explain()
    fused(params, [torch.randn(9)], tx.init(params))
    assert fused.explain().count("C++ kernel") == 2
    assert fused.explain().count("takes a") == 1

    tx = fo.accumulate(clipped_adamw(), 2)
    fused = fo.fuse(tx)
    assert fused(params, [torch.randn(9)], tx.init(params))[0][0] is params[0]
    assert fused.explain().count("C++ kernel") == 1 and "writes 1" in fused.explain()


def test_it_pickles_and_copies_as_its_chain_does():
    tx, params, grads = clipped_adamw(), tree(), tree()
    fused = fo.fuse(tx)
    expected = fused(params, grads, tx.init(params))
    for other in (pickle.loads(pickle.dumps(fused)), copy.deepcopy(fused)):
        assert repr(other) == repr(fused)
        assert_unchanged(other(params, grads, tx.init(params)), expected)


def test_a_reduction_that_is_returned_as_it_is_outlives_a_missing_leaf():
    tx = fo.chain(fo.clip_by_global_norm(1.0, norm_type="inf"), fo.sgd(0.1))
    params, fused = [torch.zeros(3, dtype=torch.float64) for _ in range(3)], fo.fuse(tx)
    state = tx.init(params)
    for size, missing in enumerate([(), (0,), (1,), (2,), (0, 1, 2)], 1):
        grads = [None if k in missing else p * 0 + size for k, p in enumerate(params)]
        params, state = fused(params, grads, state)
        assert fo.tree.get(state, "grad_norm") == size * (len(missing) < 3)
    assert "Traced 2 times" in fused.explain()  # so one trace served the last three
