"""A loop that ignores what a donated step returns trains rightly, or is refused."""

import gc
import weakref

import pytest
import torch

import funcopt as fo
from tests.registry import entries, tiered
from tests.support.donation import Trace, as_written, copied, gapped, ignoring, make
from tests.support.engine import assert_same, assert_unchanged
from tests.support.pure import eager_step


@pytest.mark.slow
@pytest.mark.parametrize("path", ["cpp", "torch", "compile"])
def test_a_warm_up_from_zero_trains(path):
    tx, params = fo.adamw(fo.linear_schedule(0, 0.1, 10), weight_decay=0.0), [torch.ones(1)]
    fused = fo.fuse(tx, donate=True, backend="auto" if path == "compile" else path)
    step = fused
    if path == "compile":
        step = torch.compile(lambda *args: fused(*args), fullgraph=True, backend="aot_eager")
    state, counts = tx.init(params), []
    for _ in range(20):
        counts.append(fo.tree.get(state, "count"))
        step(params, [torch.ones(1)], state)
    assert params[0].item() == pytest.approx(-0.45, abs=1e-4)
    assert counts == list(range(20))


@pytest.mark.parametrize("entry", tiered(entries("fuse")))
def test_entry(entry):
    tx, params = entry.make(), entry.params(torch.float64)
    state, step = tx.init(params), fo.fuse(tx, donate=True, backend="torch")
    expected = copied((params, state))
    for i in range(entry.steps):
        grads = entry.grads(params, i)
        extra = entry.extra(copied(params), grads, i)
        expected = eager_step(tx, expected[0], grads, expected[1], **extra)
        assert step(params, grads, state, **extra)[1] is state
        assert_same((params, state), expected, rtol=1e-6, atol=1e-7)


def _growing(updates, state, params):
    return updates, torch.cat([state, fo.global_norm(updates)[None]])


CHAINS = {
    "as written": as_written,
    "expanded": lambda: as_written(
        trace=lambda params: fo.tree.map(lambda p: torch.zeros(()).expand(p.shape), params)
    ),
    "in a window": lambda: fo.accumulate(as_written(), 2),
    "guarded": lambda: fo.apply_if_finite(as_written()),
    "flatten": lambda: fo.flatten(fo.adam(0.1)),
    "another shape": lambda: fo.GradientTransformation(lambda _: torch.zeros(0), _growing),
    "swapped": lambda: fo.GradientTransformation(
        lambda _: (torch.zeros(2), torch.ones(2)), lambda u, s, p: (u, s[::-1])
    ),
    "a number that stays": lambda: fo.GradientTransformation(
        lambda _: 0.5, lambda u, s, p: (u, s * 1.0)
    ),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_state_that_kernels_do_not_write(name, inference):
    tx, params = CHAINS[name](), make()
    state = tx.init(params)
    with torch.inference_mode(inference):
        ignoring(tx, params, state, fo.fuse(tx, donate=True, backend="torch"))


@pytest.mark.parametrize("kind", ["gaps", "complex", "subclass"])
def test_leaves_that_kernels_cannot_write(kind):
    from torch.testing._internal.two_tensor import TwoTensor

    tx, params = fo.adam(0.1), make()
    if kind == "complex":
        params = fo.tree.map(lambda p: p * 1j, params)
    if kind == "subclass":
        params = fo.tree.map(lambda p: TwoTensor(p, p.clone()), params)
    state = tx.init(params)
    if kind == "gaps":
        state = fo.tree.set(state, mu=gapped(params))
    ignoring(tx, params, state, fo.fuse(tx, donate=True))


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_what_tree_get_gave_keeps_its_value(compiled):
    tx = fo.chain(
        fo.clip_by_global_norm(100.0),
        fo.snapshot("size", fo.global_norm),
        fo.monitor({"mean": fo.measure_with_ema(fo.global_norm, 0.5)}),
        as_written(),
    )

    def logs(step, rebind):
        params, seen = [torch.zeros(1)], []
        state = tx.init(params)
        for i in range(4):
            seen += [fo.tree.get(state, key) for key in ("grad_norm", "size", "mean", "steps")]
            results = step(params, [torch.full((1,), i + 1.0)], state)
            params, state = results if rebind else (params, state)
            seen.append(fo.tree.get(state, "measurements"))
        return seen

    step = fused = fo.fuse(tx, donate=True, backend="torch")
    if compiled:
        step = torch.compile(lambda *args: fused(*args), fullgraph=True, backend="aot_eager")
    expected = logs(lambda *args: eager_step(tx, *args), True)
    assert_same(logs(step, True), expected)
    assert_same(logs(step, False), expected)


def _appending(updates, state, params):
    return updates, [*state, fo.global_norm(updates)]


def twice(params):
    return (fo.tree.zeros_like(params),) * 2


def _two_sums(updates, state, params):
    return state[1], (fo.tree.add(state[0], updates), fo.tree.sub(state[1], updates))


LEFT_BEHIND = {
    "a number": lambda: as_written(zero=int),
    "a bare number": lambda: fo.GradientTransformation(lambda _: 0, lambda u, s, p: (u, s + 1)),
    "a longer list": lambda: fo.GradientTransformation(lambda _: [], _appending),
    "a tensor in two places": lambda: fo.GradientTransformation(twice, _two_sums),
}


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize("name", LEFT_BEHIND)
def test_a_state_that_was_left_behind_is_refused_when_it_comes_back(name, chained):
    tx = fo.chain(fo.scale_by_adam(), LEFT_BEHIND[name]()) if chained else LEFT_BEHIND[name]()
    params, grads, step = make(), make(), fo.fuse(tx, donate=True, backend="torch")
    for _ in range(2):  # a run may start afresh
        state = tx.init(params)
        expected = copied((params, state))
        for i in range(3):
            expected = eager_step(tx, expected[0], grads, expected[1])
            last, state = state, step(params, grads, state)[1]
            step(other := make(), grads, tx.init(other))  # another model's step does not hide it
            before = copied((params, state))
            if not i or last is not state:
                with pytest.raises(ValueError, match="could not update state.*Go on with"):
                    step(params, grads, last)
            assert_unchanged((params, state), before)
            assert_same((params, state), expected)


def test_an_injected_rate_that_someone_holds_keeps_its_value():
    tx, params = fo.inject_hyperparams(fo.sgd)(fo.linear_schedule(1.0, 0.0, 4)), make()
    first, step = tx.init(params), fo.fuse(tx, donate=True, backend="torch")
    rate = fo.tree.get(first, "learning_rate")
    ignoring(tx, params, first, step)
    assert rate == 1


def test_a_number_may_be_set_back_or_come_round_again():
    cycle = fo.GradientTransformation(
        lambda _: Trace(0, ()), lambda u, s, p: (u, Trace(1 - s[0], ()))
    )
    tx, params, grads = fo.chain(fo.scale_by_adam(), cycle), make(), make()
    state, step = tx.init(params), fo.fuse(tx, donate=True, backend="torch")
    for i in range(8):
        state = step(params, grads, fo.tree.set(state, steps=0) if i > 4 else state)[1]
    assert fo.tree.get(state, "count") == 8


def test_a_state_that_was_left_behind_goes_with_its_model():
    tx, params = as_written(zero=int), make()
    step = fo.fuse(tx, donate=True, backend="torch")
    state = step(params, make(), tx.init(params))[1]
    watched = weakref.ref(state.trace["a"])
    del params, state
    gc.collect()
    assert watched() is None


def test_an_older_state_and_another_fused_step_go_on_from_the_newest():
    tx, params = fo.chain(fo.scale_by_adam(), as_written()), make()
    first = tx.init(params)
    fo.fuse(tx, donate=True, backend="torch")(params, make(), first)
    ignoring(tx, params, first, fo.fuse(tx, donate=True, backend="torch"))
    assert fo.tree.get(first, "count") == fo.tree.get(first, "steps") == 4


@pytest.mark.slow
def test_a_compiled_function_may_make_the_state_that_it_donates():
    tx, params, grads = fo.adam(0.1), make(), make()
    fused, expected = fo.fuse(tx, donate=True), eager_step(tx, params, grads, tx.init(params))
    step = torch.compile(lambda p, g: fused(p, g, tx.init(p)), fullgraph=True, backend="aot_eager")
    assert_same(step(params, grads), expected)


def test_what_a_loop_or_a_stage_has_logged_keeps_its_value():
    seen, rates = [], []

    def update(updates, total, params):
        seen.append(total)
        return updates, total + 1

    noting = fo.GradientTransformation(lambda params: torch.zeros(()), update)
    tx = fo.chain(noting, fo.inject_hyperparams(fo.sgd)(fo.linear_schedule(1.0, 0.0, 4), 0.0))
    step, params = fo.fuse(tx, donate=True), [torch.zeros(1)]
    state = tx.init(params)
    for _ in range(3):
        params, state = step(params, [torch.ones(1)], state)
        rates.append(fo.tree.get(state, "hyperparams")["learning_rate"])
    assert (seen, rates) == ([0, 1, 2], [1, 0.75, 0.5])
    fo.tree.get(state, "hyperparams")["momentum"] = 0.5
    assert state[1].hyperparams["momentum"] == 0.5
