"""A fused step among other things: threads, interrupts, devices, and many models."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import funcopt as fo
from tests.support.engine import (
    assert_same,
    assert_unchanged,
    clipped_adamw,
    copied,
    follow,
    run_python,
    tree,
)
from tests.support.kernels import Formula
from tests.support.pure import eager_step

pytestmark = pytest.mark.slow

SMALL = {"a": (5, 7), "b": (3,)}


def small(_=None):
    return tree(shapes=SMALL)


def test_any_number_of_models_share_their_kernels(backend):
    sources = set()
    for rank in range(1, 13):
        shapes = {k: (2,) * (rank // 2) + (rank + k + 1,) for k in range(1 + rank % 3)}
        fused = follow(clipped_adamw(), tree(shapes=shapes), lambda _: tree(shapes=shapes), steps=1)  # noqa: B023
        sources.add(fused.source())
    assert len(sources) == 1


def test_no_text_of_the_users_reaches_generated_code(backend):
    name = 'secret"); system("x"); /* \n import os #'
    rule = type(name, (Formula,), {})(lambda g, p, count, a: (g * 2, a))
    tx = fo.named_chain((name, rule), ("secret", fo.adamw(0.1, mask=fo.match("secret*"))))
    shapes = {name: (3, 2), "b": (4,)}
    text = follow(tx, tree(shapes=shapes), lambda _: tree(shapes=shapes), steps=2).source()
    assert {"cpp": "EXPORT void", "triton": "@triton.jit", "torch": "_foreach_"}[backend] in text
    assert "secret" not in text


def test_there_is_no_source_before_a_call():
    assert fo.fuse(clipped_adamw()).source() == ""


def test_a_model_on_two_devices_takes_a_total_on_each():
    tx = clipped_adamw()
    params = {"a": torch.ones(70, device="meta"), "b": torch.ones(50), "c": torch.ones(3)}
    fused, moved = fo.fuse(tx), []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten._to_copy.default and "device" in kwargs:
                moved.append(args[0].numel())
                return torch.ones_like(args[0], device=kwargs["device"])  # meta has no values
            return op(*args, **kwargs or {})

    with Watch():
        new, _ = fused(params, copied(params), tx.init(params))
    sums = [line for line in fused.explain().splitlines() if "(float32), takes a sum" in line]
    assert len(sums) == 2 and "on meta: 1 leaf" in sums[0] and "on cpu: 2 leaves" in sums[1]
    assert max(moved) == len(params) and new["b"].is_cpu and new["a"].is_meta


@pytest.mark.parametrize(
    ("name", "device", "message"),
    [
        ("cpp", "meta", "runs on the CPU only"),
        ("triton", "meta", "Triton"),
        ("Cpp", "cpu", "`backend`.*'auto', 'cpp', 'triton'"),
    ],
)
def test_a_back_end_that_is_named_and_cannot_serve_is_an_error(name, device, message):
    tx, params = clipped_adamw(), [torch.ones(3, device=device)]
    with pytest.raises((RuntimeError, ValueError), match=message):
        fo.fuse(tx, backend=name)(params, params, tx.init(params))


def test_the_back_end_is_kept_by_pickles_and_by_an_optimizer():
    tx, model = clipped_adamw(), torch.nn.Linear(3, 2)
    assert "backend='torch'" in repr(pickle.loads(pickle.dumps(fo.fuse(tx, backend="torch"))))
    optimizer = copy.deepcopy(fo.Optimizer(model, tx, backend="torch"))
    for p in optimizer.param_groups[0]["params"]:
        p.grad = torch.ones_like(p)
    optimizer.step()
    assert (
        "torch operations on cpu" in optimizer.explain() and "fallback" not in optimizer.explain()
    )
    with pytest.raises(ValueError, match="Drop fused=False"):
        fo.Optimizer(model, tx, fused=False, backend="cpp")


def test_threads_may_share_a_step():
    tx = clipped_adamw()
    fused, calls = fo.fuse(tx), [(tree(), tree()) for _ in range(16)]
    expected = [fused(p, g, tx.init(p)) for p, g in calls]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda call: fused(*call, tx.init(call[0])), calls * 4))
    assert_unchanged(found, expected * 4)


def test_a_compiled_model_runs_and_compiles_while_another_thread_traces():
    graphs = []

    def count(graph, _):
        graphs.append(graph)
        return graph

    model = torch.compile(lambda x: x.sin() + 1, backend=count, fullgraph=True, dynamic=False)
    model(torch.zeros(2))

    def formula(g, p, count, a):
        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(lambda: [model(torch.zeros(n)).tolist() for n in (2, 3)]).result()
        assert found == [[1, 1], [1, 1, 1]]
        return g * 2, a

    tx, params = Formula(formula), [torch.ones(3)]
    assert fo.fuse(tx)(params, [torch.ones(3)], tx.init(params))[0][0].tolist() == [3, 3, 3]
    assert len(graphs) == 2


def test_a_step_is_fused_while_another_thread_compiles():
    compiling, stepped = threading.Event(), threading.Event()

    def slow(graph, _):
        compiling.set()
        stepped.wait(60)
        return graph

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(torch.compile(lambda x: x.cos(), backend=slow), torch.zeros(1))
        assert compiling.wait(60)
        try:
            assert "C++ kernel" in follow(clipped_adamw(), small(), small).explain()
        finally:
            stepped.set()
    assert result.result().item() == 1


@pytest.mark.parametrize("backend", ["cpp", "torch"], indirect=True)
def test_an_interrupt_anywhere_in_the_first_step_leaves_a_step_that_works(backend):
    tx, params, grads = clipped_adamw(), small(), small()
    expected = eager_step(tx, params, grads, tx.init(params))

    def interrupted(fused, at):
        calls = 0

        def trace(frame, event, argument):
            nonlocal calls
            calls += "funcopt" in frame.f_code.co_filename and frame.f_lasti <= 2
            if calls == at:
                raise KeyboardInterrupt

        state = tx.init(params)
        sys.settrace(trace)
        try:
            fused(params, grads, state)
        finally:
            sys.settrace(None)
        return calls

    interrupted(fo.fuse(tx), -1)
    total = interrupted(fo.fuse(tx), -1)
    for at in range(1, total, total // 60):
        fused = fo.fuse(tx)
        with pytest.raises(KeyboardInterrupt):
            interrupted(fused, at)
        assert_same(fused(params, grads, tx.init(params)), expected)


INTERRUPT = """
import os, signal, sys, threading, torch, funcopt as fo
tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(0.1, weight_decay=0.0))
params, grads = [torch.zeros(40)], [torch.ones(40)]
state, step = tx.init(params), fo.fuse(tx, donate=True, backend=sys.argv[1])

def interrupt(event, arguments, armed=[True]):
    importing = event == "import" and arguments[0] == "triton.language"
    if armed and (importing or event == "subprocess.Popen"):
        armed.clear()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
try:
    step(params, grads, state)
except KeyboardInterrupt:
    step(params, grads, state)
    print(round(params[0][0].item(), 3), fo.tree.get(state, "count").item())
"""


@pytest.mark.parametrize("backend", ["cpp", "triton"], indirect=True)
def test_ctrl_c_while_it_compiles_or_imports(backend, tmp_path):
    assert run_python(INTERRUPT, backend, TORCHINDUCTOR_CACHE_DIR=tmp_path).stdout == "-0.1 1\n"
