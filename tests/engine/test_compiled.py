"""Under `torch.compile` a step is one operator, which runs the engine's plan."""

import functools
import gc
import math
import sys
import threading
import weakref
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.distributed.tensor import Shard
from torch.fx.experimental.proxy_tensor import make_fx

import funcopt as fo
from funcopt._engine.backends import streams
from funcopt._engine.runtime import pure
from funcopt._engine.runtime.compiled import node as compiled_node
from funcopt._engine.runtime.compiled import plan as compiled_plan
from tests import registry
from tests.support import ranks
from tests.support.compiling import Compiled
from tests.support.engine import assert_same, assert_unchanged, clipped_adamw, copied, run_python
from tests.support.sharding import layouts, spread, whole

pytestmark = pytest.mark.slow
RATE = 0.1


def make(rows=64):
    return {"w": torch.randn(rows, 80), "b": torch.randn(5)}


def follow(fn, tx, steps=3, grads=lambda i: make(), extra=lambda i: {}, params=None, **options):
    """Compile `fn(params, grads, state, **extra)`, and compare its steps with `fo.step`'s."""
    compiled, params = Compiled(fn, **options), params or make()
    state, expected = tx.init(params), (copied(params), tx.init(params))
    for i in range(steps):
        given = grads(i)
        with fo.eager(), torch.no_grad():
            expected = fo.step(tx, expected[0], given, expected[1], **extra(i))
        params, state = compiled(params, given, state, **extra(i))
        assert_same((params, state), expected)
    return compiled


def stepper(tx, donate):
    return fo.fuse(tx, donate=True) if donate else lambda *args, **x: fo.step(tx, *args, **x)


@dataclass(frozen=True)
class Damp(fo.Rule):
    gain: float = 0.5

    def update_leaf(self, grad, param, shared):
        return -self.gain * shape(grad)


def shape(grad):
    return grad.tanh()


donated_or_not = pytest.mark.parametrize("donate", [False, True])


@pytest.mark.torch_version
@donated_or_not
def test_a_step_is_one_node(donate):
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(RATE, mask=~fo.match("b")))
    compiled = follow(stepper(tx, donate), tx)
    assert compiled.names() == ["step_" if donate else "step"]
    assert list(map(len, compiled.graphs)) == [1]
    assert torch.Tag.cudagraph_unsafe in compiled.operators()[0].target.tags  # it reads the CPU


def test_update_and_apply_updates_are_a_node_each_and_change_no_input():
    tx, params, grads = clipped_adamw(), make(), make()

    def step(params, grads, state):
        updates, state = tx.update(grads, state, params)
        return fo.apply_updates(params, updates), state

    compiled, before = Compiled(step), copied(given := (params, grads, tx.init(params)))
    compiled.check(*given)
    assert compiled.names() == ["step", "step"]
    assert_unchanged(given, before)


def test_fuse_keeps_its_back_end_on_a_tree_of_any_size(backend):
    tx = clipped_adamw()
    compiled = follow(fo.fuse(tx, donate=True), tx, 2, lambda _: make(2), params=make(2))
    lines = compiled_plan.plans[compiled.operators()[0].args[0]].runner.last.report.lines()
    assert {"cpp": "C++", "triton": "Triton", "torch": "torch"}[backend] in "".join(lines)


@pytest.mark.torch_version
def test_inductor_writes_a_models_parameters_in_place_though_the_state_is_ignored():
    torch.compiler.reset()
    model, tx = torch.nn.Linear(8, 4), clipped_adamw()
    params = dict(model.named_parameters())
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    expected = fo.tree.map(lambda x: x.detach().clone(), params), tx.init(params)

    @torch.compile(fullgraph=True)
    def step():
        fused(params, {name: p.grad for name, p in params.items()}, state)

    for i in range(3):
        model(torch.randn(3, 8)).square().sum().backward()
        expected = fo.step(tx, expected[0], {k: p.grad for k, p in params.items()}, expected[1])
        if i == 0:
            call = run_and_get_code(step)[1][0].partition("def call(")[2].partition("return")[0]
        else:
            step()
        assert_same((params, state), expected)
    assert "funcopt.step_" in call
    assert not any(word in call for word in ("empty_strided", "cpp_fused", "copy_"))


@pytest.mark.torch_version
@pytest.mark.full(donate=False)
@donated_or_not
def test_a_training_step_with_accumulation_a_schedule_and_a_missing_gradient(donate):
    tx = fo.accumulate(clipped_adamw(fo.linear_schedule(0.1, 0.01, 4)), 2)
    step = stepper(tx, donate)

    def train(params, state, x, count):
        grads = torch.func.grad(lambda p: (x @ p["w"]).tanh().sum())(params)
        return step(params, {"w": grads["w"], "b": None}, state, count=count)

    compiled, params = Compiled(train), make()
    state = tx.init(params)
    for count in range(2, 8):
        with fo.eager():
            expected = train(*copied((params, state)), x := torch.randn(3, 64) / 8, count)
        assert_same(results := compiled(params, state, x, count), expected)
        params, state = results
    assert len(compiled.names()) == 1
    assert len(compiled.graphs) == 2  # the second takes any count


def test_numbers_and_tensors_as_extras():
    tx = fo.polyak_sgd()
    compiled = follow(stepper(tx, False), tx, 4, extra=lambda i: {"value": 100.5 + i})
    assert compiled.names() == ["step"]
    assert len(compiled.graphs) == 2
    extra = lambda i: {"value": torch.tensor(100.5 + i)}  # noqa: E731
    assert follow(stepper(tx, True), tx, extra=extra).names() == ["step_"]


@pytest.mark.torch_version
@pytest.mark.full(donate=True)
@donated_or_not
def test_a_chain_may_be_built_inside_from_a_tensor(donate):
    compiled = Compiled(lambda rate, *args: stepper(fo.adamw(2 * rate), donate)(*args))
    for rate in (0.1, 0.3):
        compiled.check(torch.tensor(rate), make(), make(), fo.adamw(RATE).init(make()))
    assert len(compiled.names()) == len(compiled.graphs) == 1


@pytest.mark.torch_version
def test_another_chain_never_runs_a_stale_plan():
    compiled = Compiled(lambda tx, *args: fo.step(tx, *args))
    injected = [fo.inject_hyperparams(make)(0.1) for make in (fo.sgd, fo.sign_sgd)]
    for tx in (Damp(0.5), Damp(0.25), fo.scale(torch.tensor(2.0)), fo.scale(torch.tensor(3.0))):
        compiled.check(tx, make(), make(), fo.EmptyState())
        assert compiled.names() == ["step"]
    assert len(compiled.graphs) == 3
    for tx in injected:
        compiled.check(tx, make(), make(), tx.init(make()))


@pytest.mark.torch_version
@pytest.mark.full(donate=True)
@donated_or_not
def test_a_chains_changing_numbers_become_inputs(monkeypatch, donate):
    def build(rate):
        decay = fo.add_decayed_weights(lambda step: RATE / (1 + step))
        return fo.chain(Damp(rate), decay, fo.adam(rate))

    compiled = Compiled(lambda *args, rate: stepper(build(rate), donate)(*args))
    for i, rate in enumerate([0.5, 0.25, 0.25, 1.0, 0.0, *(0.01 * k for k in range(1, 8))]):
        monkeypatch.setitem(globals(), "RATE", 1 / (1 + i))
        compiled.check(make(), make(), build(rate).init(make()), rate=rate)
    assert len(compiled.names()) == 1
    assert len(compiled.graphs) <= 3


@pytest.mark.torch_version
def test_explain_tells_of_the_last_call_compiled_or_not():
    compiled, tx = Compiled(lambda step, *args: step(*args)), fo.scale(-RATE)
    for step in [fo.fuse(tx, donate=True, backend="torch") for _ in range(2)]:
        compiled(step, make(), make(), fo.EmptyState())
        assert "as one node:\nPass 1" in step.explain()
    assert len(compiled.graphs) == 1
    compiled(step, list(torch.ones(2, 3)), list(torch.ones(2, 3).clone()), fo.EmptyState())
    assert "fallback: its results are copied into place, since inputs share" in step.explain()
    step(make(), make(), fo.EmptyState())
    assert "torch.compile" not in step.explain()
    step = fo.fuse(fo.GradientTransformation(lambda _: (), lambda u, s, p: (u, s)))
    compiled(step, make(), make(), ())
    assert "fallback: it ran stage by stage" in step.explain()


@pytest.mark.torch_version
def test_a_fused_step_may_be_a_branch_of_torch_cond():
    step = fo.fuse(fo.scale(-RATE))
    branches = lambda x: step(x, x.sin(), fo.EmptyState())[0], torch.clone
    Compiled(lambda x: torch.cond(x.sum() > 0, *branches, (x,))).check(torch.ones(3))


@pytest.mark.torch_version
def test_a_changed_rule_never_runs_a_stale_plan(monkeypatch):
    compiled = Compiled(stepper(Damp(), False))
    compiled.check(make(), make(), fo.EmptyState())
    monkeypatch.setitem(globals(), "shape", lambda grad: grad.sin())
    compiled.check(make(), make(), fo.EmptyState())
    monkeypatch.setattr(Damp, "update_leaf", lambda self, grad, param, shared: grad)
    compiled.check(make(), make(), fo.EmptyState())
    assert compiled.names() == ["step"]


@pytest.mark.torch_version
def test_a_users_schedule_and_mask_are_guarded_by_what_they_read(monkeypatch):
    def build(period, spared):
        mask = lambda tree: {name: name not in spared for name in tree}  # noqa: E731
        rate = lambda step, turn=math.pi: RATE * torch.cos(turn * (1 + step) / period)  # noqa: E731
        return fo.adamw(rate, weight_decay=0.5, mask=mask)

    compiled, state = Compiled(lambda tx, *args: fo.step(tx, *args)), build(5, []).init(make())
    for tx in (build(5, ["b"]), build(7, ["b"]), build(7, ["w"])):
        compiled.check(tx, make(), make(), state)
    monkeypatch.setitem(globals(), "RATE", 0.7)
    compiled.check(tx, make(), make(), state)
    assert compiled.names() == ["step"]
    inside = Compiled(lambda *args: fo.step(build(5, ["b"]), *args))
    inside.check(make(), make(), state)
    assert inside.names() == ["step"]


@pytest.mark.torch_version
@pytest.mark.full(donate=True)
@donated_or_not
def test_dynamic_sizes_compile_once(donate):
    tx = clipped_adamw()
    compiled, counts = Compiled(stepper(tx, donate), dynamic=True), []
    for rows in (64, 70, 99):
        compiled.check(make(rows), make(rows), tx.init(make(rows)))
        counts.append(len(compiled.graphs))
    assert len(set(counts)) == len(compiled.names()) == 1


def test_results_have_the_strides_that_were_promised_and_their_own_memory():
    tx = fo.accumulate(fo.adam(RATE), 2)
    given = lambda _: {"w": torch.randn(80, 64).T, "b": torch.randn(10)[::2]}  # noqa: E731
    compiled = follow(stepper(tx, False), tx, 1, given)
    (node,) = compiled.operators()
    inputs = [x.meta["example_value"] for x in node.args[1]]
    inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).zero_() for x in inputs]
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(node.target, (node.args[0], inputs), test_utils=checks)


def test_a_large_tree_gets_its_results_in_several_lists(monkeypatch):
    for module in (compiled_plan, compiled_node):
        monkeypatch.setattr(module, "WIDTH", 4)
    tx = clipped_adamw()
    compiled = follow(stepper(tx, False), tx, 2)
    assert len(compiled.operators()[0].target._schema.returns) == 3


@pytest.mark.torch_version
def test_the_neighbours_of_a_plain_stage_are_operators():
    plain = fo.GradientTransformation(lambda _: (), lambda u, s, p: (fo.tree.map(torch.sin, u), s))
    tx = fo.chain(fo.clip_by_global_norm(1.0), plain, fo.adam(RATE))
    assert follow(stepper(tx, False), tx, 2).names() == ["step"] * 3


def test_a_schedule_that_holds_a_tensor_runs_as_written_and_compiles_once():
    compiled = Compiled(lambda tx, grads: tx.update(grads, tx.init(grads)))
    for tx in map(lambda rate: fo.scale_by_schedule(lambda _: rate), torch.tensor([0.1, 0.2])):
        compiled.check(tx, make())
    assert len(compiled.graphs) == 1


def test_a_rule_that_reads_a_global_runs_as_written(monkeypatch):
    @dataclass(frozen=True)
    class Scaled(fo.Rule):
        def update_leaf(self, grad, param, shared):
            return RATE * grad

    compiled = Compiled(lambda grads: Scaled().update(grads, fo.EmptyState()))
    compiled.check(make())
    monkeypatch.setitem(globals(), "RATE", 0.7)
    compiled.check(make())
    assert not compiled.names()


@pytest.mark.torch_version
def test_scalars_of_float64_are_written_where_a_donated_step_is_copied_back():
    tx = fo.GradientTransformation(lambda p: p + 1, lambda u, s, p: (u, s * 3))
    param = torch.tensor(1.0, dtype=torch.float64)
    Compiled(fo.fuse(tx, donate=True))(param, param + 4, state := tx.init(param))
    assert (param.item(), state.item()) == (6.0, 6.0)


@pytest.mark.full
def test_a_donated_state_whose_number_changes_is_returned():
    counting = fo.GradientTransformation(lambda _: 0, lambda u, s, p: (u, s + 1))
    tx, params = fo.chain(counting, fo.sgd(RATE, 0.9)), make()
    compiled = Compiled(fo.fuse(tx, donate=True))
    expected = fo.step(tx, params, grads := make(), tx.init(params))
    assert_same(compiled(params, grads, tx.init(params)), expected)
    assert_same(params, expected[0])


@pytest.mark.torch_version
def test_small_trees_and_eager_blocks_run_as_written():
    step = stepper(fo.scale(RATE), False)

    def inside(*args):
        with fo.eager():
            return step(*args)

    compiled = Compiled(inside)
    compiled.check(make(), make(), ())
    assert not compiled.names()
    compiled = Compiled(step)
    compiled.check(make(), make(), ())
    assert compiled.names() == ["step"]
    with fo.eager():
        compiled.check(make(), make(), ())
    assert not compiled.names()
    compiled.check(make(2), make(2), ())
    assert not compiled.names()


@pytest.mark.torch_version
@pytest.mark.full(fused=False)
@pytest.mark.parametrize("fused", [False, True])
def test_derivatives_and_vmap_inside_stay_right(fused):
    params, grads = make(), make()
    call = (lambda tx, *args: fo.fuse(tx)(*args)) if fused else fo.step

    def loss(rate):
        return call(fo.scale(rate), params, grads, ())[0]["w"].square().mean()

    rate = torch.tensor(0.3, requires_grad=True)
    assert_same(
        torch.autograd.grad(Compiled(loss)(rate), rate), torch.autograd.grad(loss(rate), rate)
    )
    Compiled(torch.vmap(torch.func.grad(loss))).check(torch.tensor([0.1, 0.2]))


@pytest.mark.torch_version
@pytest.mark.parametrize("is_built_in", [False, True])
def test_a_fused_step_keeps_the_derivative_by_a_schedules_tensor(is_built_in):
    rate = torch.tensor(RATE, requires_grad=True)
    schedule = fo.cosine_decay_schedule(rate, 9) if is_built_in else lambda _: 1 * rate
    params, tx = torch.ones(3, requires_grad=is_built_in), fo.scale_by_schedule(schedule)
    moved, _ = Compiled(fo.fuse(tx))(params, torch.ones(3), tx.init(params))
    assert torch.autograd.grad(moved.sum(), rate)[0].item() == pytest.approx(3)


@pytest.mark.full
def test_bad_input_gets_its_own_error():
    torch.compiler.reset()
    tx = clipped_adamw()
    with pytest.raises(ValueError, match=r"grads\['w'\]"):
        torch.compile(stepper(tx, False), backend="eager")(make(), make(65), tx.init(make()))


@pytest.mark.torch_version
@pytest.mark.full(how="non-strict")
@pytest.mark.parametrize("how", ["strict", "non-strict", "make_fx"])
def test_an_exported_step_has_only_torchs_operations(how):
    tx, given = fo.chain(fo.clip_by_global_norm(1.0), fo.scale(-0.1)), (make(), make())

    class Step(torch.nn.Module):
        def forward(self, params, grads):
            return fo.step(tx, params, grads, tx.init(params))[0]

    if how == "make_fx":
        graph = make_fx(Step())(*given)
    else:
        graph = torch.export.export(Step(), given, strict=how == "strict").module()
    assert not any("funcopt" in str(x.target) for x in graph.graph.nodes)
    given = make(), make()
    assert_same(graph(*given), Step()(*given))


@pytest.mark.torch_version
def test_a_plan_keeps_no_tensor_and_goes_with_its_compiled_code():
    params, rate = make(), torch.tensor(0.123)
    scope = {"fo": fo}
    compiled = Compiled(eval("lambda tx, p: fo.step(tx, p, p, tx.init(p))", scope), "eager")
    compiled(fo.lion(rate), params)
    name, held = compiled.operators()[0].args[0], [weakref.ref(x) for x in (params["w"], rate)]
    compiled.graphs.clear()
    del params, rate
    gc.collect()
    assert name in compiled_plan.plans
    assert not any(x() is not None for x in held)
    del compiled
    torch.compiler.reset()
    gc.collect()
    assert name not in compiled_plan.plans


_PROCESS = """
import dataclasses, sys, torch, funcopt as fo
from torch._dynamo.utils import counters

@dataclasses.dataclass(frozen=True)
class Rule(fo.Rule):
    def update_leaf(self, grad, param, shared):
        return GAIN * grad

chains = {"rule": (Rule(), 1 + GAIN), "half": (fo.scale(0.5), 1.5), "twice": (fo.scale(2.0), 3.0)}
for name in sys.argv[1:]:
    torch.compiler.reset()
    tx, expected = chains[name]
    step = torch.compile(lambda p: fo.step(tx, p, p, fo.EmptyState())[0], fullgraph=True)
    assert (step([torch.ones(5000)])[0] == expected).all(), name
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.full
def test_a_new_process_finds_its_graphs_in_the_cache_and_runs_its_own_plans(tmp_path):
    def hits(gain, *names):
        script = _PROCESS.replace("GAIN", gain)
        return int(run_python(script, *names, TORCHINDUCTOR_CACHE_DIR=tmp_path).stdout)

    assert hits("4.0", "rule", "half") == 0
    assert hits("4.0", "twice", "half", "rule") == 2
    assert hits("8.0", "rule", "half") >= 1


@pytest.fixture
def stream(monkeypatch):
    """The CPU passes for a device with streams. Set `capturing` on what this gives."""
    stream = mock.MagicMock(capturing=False)
    monkeypatch.setattr(streams, "has_streams", lambda device: device.type == "cpu")
    monkeypatch.setattr(streams, "is_capturing", lambda _: stream.capturing)
    monkeypatch.setattr(streams, "current", lambda _: stream)
    return stream


@pytest.mark.parametrize(
    ("tx", "is_safe"),
    [
        (clipped_adamw(fo.cosine_decay_schedule(0.1, 9)), True),
        (fo.contrib.muon(RATE, preconditioning="spectral"), False),
    ],
    ids=["adamw", "a solver"],
)
def test_only_a_step_that_cannot_be_captured_is_tagged_unsafe(stream, tx, is_safe):
    params = make()
    compiled = Compiled(fo.fuse(tx, donate=True, backend="torch"), "eager")
    compiled(params, make(), tx.init(params))
    assert (torch.Tag.cudagraph_unsafe in compiled.operators()[0].target.tags) != is_safe


@pytest.mark.parametrize("backend", ["auto", "torch"])
@donated_or_not
def test_a_warm_up_makes_its_scratch_on_another_thread_and_a_capture_follows(
    monkeypatch, stream, donate, backend
):
    tx, threads, build = clipped_adamw(), [], compiled_plan.Runner._traced

    def traced(*args):
        threads.append(threading.current_thread())
        return build(*args)

    def grads(i):
        monkeypatch.setattr(compiled_plan, "is_warming_up", lambda _: i == 0)
        stream.capturing = i == 1
        return make()

    monkeypatch.setattr(compiled_plan.Runner, "_traced", traced)
    compiled = follow(fo.fuse(tx, donate=donate, backend=backend), tx, 3, grads)
    assert len(threads) == len(compiled.names()) == 1
    assert threads[0] is not threading.current_thread()
    stream.__enter__.assert_called_once()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@donated_or_not
def test_reduce_overhead_captures_a_step(donate):
    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["inductor"]
    tx, skipped = clipped_adamw(fo.cosine_decay_schedule(0.1, 9)), counts["cudagraph_skips"]
    params = fo.tree.map(torch.Tensor.cuda, make())
    state, expected = tx.init(params), (copied(params), tx.init(params))
    fo.tree.map(torch._dynamo.mark_static_address, (params, state))
    compiled = torch.compile(stepper(tx, donate), fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        grads = fo.tree.map(torch.Tensor.cuda, make())
        with fo.eager():
            expected = fo.step(tx, expected[0], grads, expected[1])
        results = compiled(params, grads, state)
        assert_same(results, expected)
        fo.tree.map(torch.Tensor.copy_, (params, state), results)
    assert counts["cudagraph_skips"] == skipped


def on_shards(donate, backend):
    torch.manual_seed(0)
    place = functools.partial(fo.tree.map, lambda x: spread(x, ranks.mesh(), Shard(0)))
    tx, params = fo.chain(fo.clip_by_global_norm(1.0), fo.lamb(RATE)), make(65)
    expected, params = (params, tx.init(params)), place(params)
    compiled, state = Compiled(stepper(tx, donate), backend), tx.init(params)
    before = layouts((params, state))
    for _ in range(3):
        with fo.eager():
            expected = fo.step(tx, expected[0], grads := make(65), expected[1])
        results = compiled(params, place(grads), state)
        params, state = (params, state) if donate else results
        assert_same(whole((params, state)), expected)
    assert layouts((params, state)) == before
    assert compiled.names() == ["step_" if donate else "step"]


@pytest.mark.torch_version
@pytest.mark.full(backend="inductor")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@donated_or_not
def test_dtensors_go_in_as_shards_and_meet_inside_the_operator(donate, backend):
    ranks.run(2, on_shards, donate, backend)


@pytest.mark.full
@donated_or_not
@pytest.mark.parametrize("entry", registry.entries("compile"), ids=str)
def test_every_stage_takes_its_eager_steps(monkeypatch, entry, donate):
    monkeypatch.setattr(pure, "FEWEST", 0)
    tx, params = entry.make(), entry.params(torch.float64)
    compiled, state = Compiled(stepper(tx, donate)), tx.init(params)
    for i in range(min(entry.steps, 4)):
        grads = entry.grads(params, i)
        extra = entry.extra(params, grads, i)
        with fo.eager():
            expected = fo.step(tx, *copied((params, grads, state)), **extra)
        params, state = compiled(params, grads, state, **extra)
        assert_same((params, state), expected, rtol=1e-7 * entry.slack, atol=1e-7 * entry.slack)
    assert compiled.operators()


@pytest.mark.torch_version
def test_deep_wrappers_that_run_as_written_fit_pythons_stack():
    tx, limit = fo.sgd(0.1), sys.getrecursionlimit()
    for _ in range(12):
        tx = fo.masked(tx, True)
    small = lambda *_: {"w": torch.randn(2)}  # noqa: E731
    assert not follow(stepper(tx, False), tx, 1, small, params=small(), backend="eager").operators()
    assert sys.getrecursionlimit() == limit


@pytest.mark.parametrize("donate", [True, pytest.param(False, marks=pytest.mark.full)])
@ranks.on(2)
def test_a_guarded_soap_on_shards(donate):
    tx, plain = fo.apply_if_finite(fo.contrib.soap(0.1)), [torch.randn(4, 4).double()]
    params, step = [spread(plain[0], ranks.mesh(), Shard(0))], Compiled(stepper(tx, donate))
    state, expected = tx.init(params), (plain, tx.init(plain))
    for gain in (1, math.nan, 1, 1):
        grad = gain * torch.randn(4, 4).double()
        expected = fo.step(tx, expected[0], [grad], expected[1])
        params, state = step(params, [spread(grad, ranks.mesh(), Shard(0))], state)
    torch.testing.assert_close(whole(params), expected[0])
    assert state.total_notfinite == 1 and bool(step.operators()) == donate
