"""`step`, `update` and `apply_updates` on the engine: pure, and never worse than as written."""

import copy
import gc
import math
import pickle
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import funcopt as fo
from funcopt._engine.backends import choice
from funcopt._engine.runtime import cache, callers
from tests.support.engine import assert_same, assert_unchanged, clipped_adamw, copied, tree
from tests.support.pure import eager_step, spying

SHAPES = {"w": (64, 65), "b": (65,), "gain": ()}


ENDLESS = {}
ENDLESS["w"] = ENDLESS


def large(**options):
    return tree(shapes=SHAPES, **options)


def follow(tx, steps=3, **extra):
    params = large()
    state = tx.init(params)
    for _ in range(steps):
        given = params, large(), state
        before = copied(given)
        params, state = fo.step(tx, *given, **extra)
        assert_unchanged(given, before)
        assert_same((params, state), eager_step(tx, *given, **extra))
    return params, state


@dataclass(frozen=True)
class Signs(fo.Rule):
    gain: float = 0.5

    def update_leaf(self, grad, param, shared):
        return self.gain * grad.sign()


@dataclass(frozen=True)
class ReadsValues(fo.Rule):
    def update_leaf(self, grad, param, shared):
        return grad / max(grad.abs().max().item(), 1)


@dataclass
class Changing(fo.Rule):
    gain: float = 1.0

    def update_leaf(self, grad, param, shared):
        return self.gain * grad


@pytest.mark.parametrize("tx", [clipped_adamw(), fo.chain(Signs(), fo.sgd(0.1, 0.9))], ids=repr)
def test_a_step_is_one_plan(tx, seen, traces):
    follow(tx)
    assert (seen.finished, seen.refused, len(traces)) == (["step"] * 3, [], 1)


def test_a_small_tree_and_eager_build_nothing(seen):
    tx, small, params = clipped_adamw(), {"w": torch.ones(4095)}, large()
    fo.step(tx, small, small, tx.init(small))
    with fo.eager():
        fo.apply_updates(params, tx.update(params, tx.init(params), params)[0])
        assert not seen.finished
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fo.apply_updates, params, params).result()
    assert seen.finished == ["apply"]


def test_update_needs_no_params_and_keeps_none(seen):
    grads = large()
    for missing in ("w", "b", "gain", "b", "w"):  # enough patterns for one trace to serve all
        given = {**grads, "other": None, missing: None}
        params = {**grads, "other": torch.ones(4096)}
        for tx in (fo.adam(0.1), fo.identity()):
            state = tx.init(params)
            updates, new = tx.update(given, state, params)
            with fo.eager():
                wanted = tx.update(given, state, params)
                moved = fo.apply_updates(params, updates)
            assert_same((updates, new, fo.apply_updates(params, updates)), (*wanted, moved))
            assert fo.apply_updates(params, updates)[missing] is params[missing]
    assert_same(fo.scale(2.0).update(grads, fo.EmptyState())[0], fo.tree.scale(2, grads))
    assert not seen.refused


@pytest.mark.parametrize(
    "odd", [ReadsValues(), Changing(), fo.stateless(lambda u, _: fo.tree.scale(2, u))], ids=repr
)
def test_an_odd_stage_runs_as_written_between_kernels(odd, seen, traces):
    tx = fo.chain(fo.clip_by_global_norm(1.0), odd, fo.adamw(0.1))
    follow(tx, 1)
    count = len(traces)
    follow(tx, 2)
    assert seen.finished == ["run", "run", "apply"] * 3
    assert len(traces) == count


def test_python_state_acts_at_every_step(seen):
    calls = []

    @dataclass(frozen=True)
    class Logs(fo.Rule):
        def update_leaf(self, grad, param, shared):
            calls.append(grad.sum())
            return grad * len(calls)

    rule, rates = Changing(), iter([1.0, 2.0, 3.0] * 4)
    tx = fo.chain(rule, Logs(), fo.sgd(lambda _: next(rates)))
    params = {"w": torch.zeros(4096)}
    state = tx.init(params)
    for n, rate in enumerate([2.0, 3.0, 1.0] * 3 + [2.0], 1):
        rule.gain = 1 / n
        moved, state = fo.step(tx, params, {"w": torch.ones(4096)}, state)
        assert moved["w"][0].item() == pytest.approx(-rate)


def ported(gain):
    def stage(update):
        return fo.pure(fo.GradientTransformation(lambda _: fo.EmptyState(), update))

    half, late, shared = gain / 2, 1.0, 1.0

    def rebind():
        nonlocal shared
        shared = 2.0

    stages = {
        "argument": stage(lambda u, s, _: (fo.tree.scale(gain * half, u), s)),
        "late": stage(lambda u, s, _: (fo.tree.scale(late, u), s)),
        "nonlocal": stage(lambda u, s, _: (fo.tree.scale(shared, u), s)),
    }
    for size in (1.0, 2.0):
        stages["loop"] = stage(lambda u, s, _: (fo.tree.scale(size, u), s))  # noqa: B023
    late = 3.0
    return stages


@pytest.mark.parametrize("kind", ["argument", "late", "nonlocal", "loop"])
def test_a_closure_is_fused_if_nothing_can_rebind_it(kind, seen):
    for gain in (0.5, 0.25):
        follow(ported(gain)[kind], 1)
    assert seen.finished == ["step" if kind == "argument" else "apply"] * 2


def test_an_injected_chain_may_have_a_mask(seen):
    follow(fo.inject_hyperparams(fo.adamw)(learning_rate=0.1, mask=dict.fromkeys(SHAPES, True)))
    assert not seen.refused


def test_a_mask_that_changes_acts_at_once(seen):
    mask = dict.fromkeys(SHAPES, True)
    tx = fo.adamw(0.1, weight_decay=0.5, mask=mask)
    for name in [*SHAPES] * 3:
        mask[name] = not mask[name]
        follow(tx, 1)
    assert seen.finished == ["step"] * 9


def test_a_failure_to_trace_holds_for_its_own_branch_and_floats(seen):
    class State(NamedTuple):
        count: torch.Tensor

    @dataclass(frozen=True)
    class Sometimes(fo.Rule):
        limit: float

        def update_leaf(self, grad, param, count):
            odd = self.limit > 1 and count % 2 == 1
            return fo.cond(odd, lambda: grad * grad.sum().item(), lambda: grad)

    Sometimes.State = State
    for limit, steps in ((2.0, 2), (0.5, 4)):
        seen.finished.clear()
        follow(Sometimes(limit), 4)
        assert seen.finished.count("step") == steps


def test_a_python_number_in_a_state_stays_one(seen):
    @dataclass(frozen=True)
    class Counts(fo.Stage):
        def init(self, params):
            return 0

        def update(self, updates, state, params):
            return fo.tree.scale(1 / math.sqrt(state + 1), updates), state + 1

    tx, params = fo.chain(Counts(), fo.sgd(0.1)), large()
    state = tx.init(params)
    for count in range(1, 4):
        moved, state = fo.step(tx, params, params, state)
        assert_same(moved, fo.tree.scale(1 - 0.1 / math.sqrt(count), params))
        assert (type(state[0]), state[0]) == (int, count)
    assert seen.finished.count("run") == 3


def test_a_subclass_sees_its_operations(seen):
    class Marked(torch.Tensor):
        pass

    params = {"w": torch.ones(4096).as_subclass(Marked)}
    assert type(fo.apply_updates(params, params)["w"]) is Marked


def test_a_schedule_that_closes_over_a_parameter_gets_its_derivative(seen):
    rates, params = torch.full((2,), 0.5, requires_grad=True), {"w": torch.ones(4096)}
    tx = fo.sgd(lambda count: rates[count])
    for step in (lambda *args: fo.step(tx, *args), fo.fuse(tx, backend="torch")) * 2:
        (found,) = torch.autograd.grad(step(params, params, tx.init(params))[0]["w"].sum(), rates)
        assert found.tolist() == [-4096, 0]


@pytest.mark.parametrize(
    "change",
    [
        {"grads": {"w": torch.ones(64, 65)}},
        {"grads": {**large(), "w": torch.ones(65, 64)}},
        {"grads": {**large(), "w": torch.ones(64, 65).double()}},
        {"grads": {**large(), "w": torch.ones(64, 65).to_sparse()}},
        {"grads": {**large(), "b": 1.0}},
        {"params": {**large(), "b": "text"}},
        {"state": fo.sgd(0.1).init(large())},
        {"state": clipped_adamw().init(large(dtype=torch.float64))},
        {"state": None},
        {"params": ENDLESS},
        {"grads": ENDLESS},
        {"loss": 1.0},
    ],
    ids=lambda change: next(iter(change)),
)
def test_bad_input_gets_the_error_of_the_code_as_written(change, seen):
    tx = clipped_adamw()
    given = {"params": large(), "grads": large(), "state": tx.init(large()), **change}
    errors = []
    for step in (eager_step, fo.step, fo.step):
        with pytest.raises((TypeError, ValueError)) as caught:
            step(tx, **given)
        errors.append((caught.type, str(caught.value), type(caught.value.__context__)))
    assert errors[1:] == errors[:1] * 2


def test_no_compiler_steps_in_silence(monkeypatch, tmp_path, unwarned, traces):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with spying() as seen, warnings.catch_warnings(action="error"):
        for rate in (0.1, 0.2):
            follow(fo.chain(Signs(), fo.yogi(rate), fo.clip(0.5)), 1)
    assert (seen.finished, len(traces), choice._warned) == (["step"] * 2, 1, set())
    assert any("fell back" in line for line in seen.fallbacks)


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_make_fx_records_plain_operations(mode):
    tx, params = fo.sgd(0.5), large()
    state = tx.init(params)
    for step in (lambda *args: fo.step(tx, *args), fo.fuse(tx)):
        graph = make_fx(lambda *args, step=step: step(*args)[0], tracing_mode=mode)
        grads = large()
        found = graph(params, large(), state)(params, grads, state)
        assert_same(found, eager_step(tx, params, grads, state)[0])


@pytest.mark.parametrize("rate", [float, torch.tensor, lambda x: lambda _: x])
def test_chains_that_are_built_anew_share_a_trace_and_are_freed(rate, seen, traces):
    gc.disable()
    try:
        for k in range(callers.RUNNERS_KEPT + 3):
            tx = fo.sgd(own := rate(1 / (k + 2)))
            params, state = follow(tx, 1)
            held = [weakref.ref(x) for x in (tx, own, params["w"]) if type(x) is not float]
            del tx, own, params, state
            assert not k or all(x() is None for x in held)  # a trace leaves cycles
    finally:
        gc.enable()
    assert len(traces) == 1
    assert len(cache.shared().runners) <= callers.RUNNERS_KEPT


def test_many_chains_take_turns_with_no_new_trace(seen, traces, monkeypatch):
    monkeypatch.setattr(cache, "SIZE", 2)
    monkeypatch.setattr(callers, "RUNNERS_KEPT", 2)
    chains = [fo.chain(*[fo.scale(0.5)] * n) for n in range(1, 6)]
    for tx in chains * 3:
        follow(tx, 1)
    assert len(traces) == 5


def test_a_stage_that_has_stepped_copies_and_pickles_as_before(seen):
    for tx in (Signs(), clipped_adamw()):
        before = pickle.dumps(tx)
        follow(tx, 1)
        assert pickle.dumps(tx) == before
        follow(copy.deepcopy(tx), 1)


def test_threads_may_share_a_chain():
    tx, params = clipped_adamw(), large()
    state, grads, barrier = tx.init(params), [large() for _ in range(3)], threading.Barrier(3)

    def work(own):
        barrier.wait()
        return [fo.step(tx, params, own, state) for _ in range(30)]

    with ThreadPoolExecutor(3) as pool:
        for own, found in zip(grads, pool.map(work, grads)):
            assert_same(found, [eager_step(tx, params, own, state)] * 30)


def test_a_resumed_run_is_equal_bit_for_bit(seen):
    tx = fo.chain(fo.accumulate(fo.adamw(lambda n: 0.1 / (n + 1)), 2), ReadsValues())
    params, grads = large(), [large() for _ in range(6)]
    runs = [(params, tx.init(params))]
    for own in grads:
        runs.append(fo.step(tx, runs[-1][0], own, runs[-1][1]))
    cache.clear()
    tx, (params, state) = copy.deepcopy(tx), copied(runs[3])
    for own in grads[3:]:
        params, state = fo.step(tx, params, own, state)
    assert_unchanged((params, state), runs[-1])


@dataclass(frozen=True)
class Catches(fo.Rule):
    def update_leaf(self, grad, param, shared):
        try:
            return grad / float(grad.norm())
        except Exception:
            return grad


@dataclass(frozen=True)
class ReadsGrad(fo.Stage):
    def update(self, updates, state, params):
        return {k: updates[k] if x.grad is None else x.grad for k, x in params.items()}, state


@dataclass(frozen=True)
class Debiases(fo.Stage):
    def update(self, updates, state, params, *, count):
        return fo.tree.scale(1 / (1 - 0.9999**count), updates), state


@pytest.mark.parametrize("odd", [Catches(), ReadsGrad(), Debiases()], ids=repr)
def test_a_stage_that_would_take_a_trace_for_real_runs_as_written(odd, seen, traces):
    tx, params, grads = fo.chain(odd, fo.sgd(0.1)), large(), large()
    params["w"].grad, extra = torch.ones(64, 65), {"count": 1} if type(odd) is Debiases else {}
    given = tx, params, grads, tx.init(params)
    torch.testing.assert_close(fo.step(*given, **extra), eager_step(*given, **extra))
    assert seen.finished == ["run", "apply"]
    count = len(traces)
    fo.step(*given, **extra)
    assert len(traces) == count


def test_fuse_lets_no_formula_catch_what_its_trace_raises():
    @dataclass(frozen=True)
    class Normalizes(fo.Rule):
        def update_leaf(self, grad, param, shared):
            try:
                return grad / grad.norm()
            except Exception:
                return grad

    given = large(), large(), fo.EmptyState()
    assert_same(fo.fuse(Normalizes(), backend="torch")(*given), eager_step(Normalizes(), *given))
    with pytest.raises(ValueError, match="Catches reads a tensor's values"):
        fo.fuse(Catches(), backend="torch")(*given)
