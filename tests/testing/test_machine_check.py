"""`python -m funcopt.testing`: its table, its exit codes, and that it finds what is wrong."""

import contextlib
import functools
import inspect
import os
import platform
import subprocess
import sys
from unittest import mock

import pytest
import torch

import funcopt as fo
from funcopt._engine.backends import choice
from funcopt._engine.backends.cpp import source as cpp_source
from funcopt._engine.backends.triton import source as triton_source
from funcopt.testing import __main__ as command
from funcopt.testing import _classes, _cuda, _races, _timing
from funcopt.testing._catalogue import mechanisms, optimizers
from funcopt.testing._compare import compare

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
CASES = mechanisms(CPU) | optimizers()
USUAL, TIME = "clip with a schedule", "time of clip + AdamW, small (0.0M)"


def rows_of(text):
    """Each row's other cells by its first. Nothing but the table may be printed."""
    lines = [[cell.strip() for cell in line[1:-1].split(" | ")] for line in text.splitlines()]
    return {name: (ran, result) for name, ran, result in lines[2:]}


@pytest.fixture
def run(monkeypatch, capsys):
    """The command on the CPU, with only the named rows, and tiny trees to time."""
    monkeypatch.setattr(_races, "TREES", {name: [(64, 128)] for name in _races.TREES})
    monkeypatch.setattr(_timing, "bandwidth", lambda _: 1e9)
    monkeypatch.setattr(_timing, "ROUNDS", 1)
    monkeypatch.setattr(choice, "_warned", set())
    checks = command._checks

    def run(*options, cases=(USUAL, TIME)):
        def named(*arguments):
            return {k: x for k, x in checks(*arguments).items() if cases is None or k in cases}

        monkeypatch.setattr(command, "_checks", named)
        return command.main(["--device=cpu", *options]), rows_of(capsys.readouterr().out)

    return run


@pytest.fixture
def interpreter():
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs TRITON_INTERPRET=1")


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))


def test_a_quick_run_prints_one_table_and_needs_no_extras(tmp_path):
    script = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['jax', 'optax', 'tests', 'pytest']));"
        "runpy.run_module('funcopt.testing', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", script, "--quick"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = rows_of(done.stdout)
    assert rows["Python"][1] == platform.python_version() and rows["OS"][1] == platform.platform()
    assert rows["torch"][1].startswith(torch.__version__) and rows["funcopt"][1][0].isdigit()
    on_gpu = torch.cuda.is_available()
    assert rows["Device"][1].startswith("cuda:0: " if on_gpu else "cpu: ")
    assert ("Triton" if on_gpu else "C++ compiler") in rows
    quick = {name for name, case in CASES.items() if case.quick}
    assert set(CASES) & set(rows) == quick
    assert {rows[name] for name in quick} == {("Triton kernel" if on_gpu else "C++ kernel", "ok")}
    assert sum("ms; torch's clip and fused AdamW" in result for _, result in rows.values()) == 1


def test_the_catalogue_has_every_public_optimizer():
    public = {
        prefix + name
        for prefix, module in (("", fo), ("contrib.", fo.contrib))
        for name, value in inspect.getmembers(module, inspect.isfunction)
        if "learning_rate" in str(inspect.signature(value)) and not name.startswith("scale_by")
    }
    public.remove("contrib.schedule_free")  # a wrapper
    assert len(public) > 30 and not public - set(CASES)
    assert [name for name in public if name.split(".")[-1] not in repr(CASES[name].tx)] == []


@pytest.mark.full
@pytest.mark.parametrize("backend", ["torch", "cpp"])
def test_the_whole_catalogue_passes(run, backend):
    code, rows = run(f"--backend={backend}", "--minutes=inf", cases=None)
    assert rows["In all"][1].endswith("0 were skipped")
    assert {name: rows[name][1] for name in CASES} == dict.fromkeys(CASES, "ok") and code == 0


def test_the_catalogue_suits_the_device():
    def dtypes(device):
        cases = mechanisms(torch.device(device)).values()
        return {x.dtype for case in cases for x in case.empty(CPU).values()}

    assert dtypes("cpu") - dtypes("mps") == {torch.float64}
    only_cuda = [
        case for name, case in mechanisms(torch.device("cuda")).items() if name not in CASES
    ]
    assert {case.through for case in only_cuda} == {_cuda.unsynced, _cuda.replayed}


def test_a_sabotaged_cpp_kernel_fails_its_rows_only(run, monkeypatch, tmp_path):
    kernel = cpp_source.kernel
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpp_source, "kernel", lambda p: kernel(p).replace("root(", "0.01f + root("))
    code, rows = run(cases=["adam", "sgd"])
    assert code == 1 and rows["sgd"] == ("C++ kernel", "ok")
    assert rows["adam"][0] == "C++ kernel"
    assert rows["adam"][1].startswith("FAILED") and "is off by" in rows["adam"][1]
    assert rows["In all"][1].startswith("1 of ")


@pytest.mark.parametrize("backend", ["triton", "auto"])
def test_a_triton_kernel_that_fails_its_trial_fails_the_row(run, monkeypatch, interpreter, backend):
    module = triton_source.module
    monkeypatch.setitem(choice._BEST, "cpu", "triton")
    monkeypatch.setattr(triton_source, "module", lambda *a: module(*a).replace(" * v", " - v"))
    code, rows = run(f"--backend={backend}", cases=["sgd"])
    assert code == 1 and rows["sgd"][1].startswith("FAILED")
    assert "gave wrong values" in "".join(rows["sgd"])


def test_the_interpreter_is_checked_and_not_timed(run, interpreter):
    code, rows = run("--backend=triton", cases=["sgd", TIME])
    assert code == 0 and rows["sgd"] == ("Triton kernel", "ok")
    assert "TRITON_INTERPRET=1" in rows["Triton"][1]
    assert rows[TIME][1].startswith("skipped")


def test_an_error_fails_its_row_and_the_rest_go_on(run, monkeypatch):
    monkeypatch.setattr(_timing, "run", mock.Mock(side_effect=MemoryError("a | b\nc")))
    code, rows = run("--quick")
    assert code == 1 and ("", r"FAILED: MemoryError: a \| b c") in rows.values()
    assert rows[USUAL][1] == "ok"


def test_a_step_down_is_shown_with_its_reason(run, no_compiler):
    code, rows = run()
    assert code == 0 and rows["C++ compiler"][1] == "none found"
    fallback = "fallback: fell back (there is no C++ compiler) to torch operations"
    assert rows[USUAL][0] == rows[TIME][0] == fallback
    assert rows[USUAL][1].startswith("ok; RuntimeWarning: funcopt.fuse uses its torch back end")
    assert sum("Install g++" in result for _, result in rows.values()) == 1


def test_a_device_with_no_fused_adamw_is_timed_beside_foreach(monkeypatch):
    monkeypatch.setattr(torch, "_fused_adamw_", mock.Mock(side_effect=NotImplementedError))
    (race,) = _races.races(CPU, quick=True)[0].values()
    assert "foreach AdamW" in _timing.run(race._replace(shapes=[(8, 8)]), CPU, "torch", [])


def test_a_time_comes_with_its_share_of_the_bandwidth(run, monkeypatch):
    def a_step_each(steps, _):
        for step in steps:
            step()
        return [1e-3, 3e-3]

    monkeypatch.setattr(_timing, "_in_turn", a_step_each)
    code, rows = run("--backend=torch", "--only", "AdamW, small", cases=None)
    # 8,192 elements of 4 bytes: the gradient twice, and three tensors in and out
    wanted = "1.00 ms; torch's clip and fused AdamW: 3.00 ms (3.00x); 26% of a copy's 1 GB/s"
    timed = [row for name, row in rows.items() if name.startswith("time of")]
    assert code == 0 and timed == [("torch operations", wanted)] * 2


def test_a_class_that_differs_from_torchs_fails_its_rows(run, monkeypatch):
    names = ["optim.AdamW", "time of optim.AdamW, small (0.0M)"]
    assert run("--backend=torch", cases=names)[0] == 0
    monkeypatch.setattr(fo.optim, "AdamW", functools.partial(fo.optim.AdamW, eps=0.01))
    code, rows = run("--backend=torch", cases=names)
    assert code == 1 and all("from torch's, which has moved" in rows[name][1] for name in names)


def test_rows_that_find_no_time_or_memory_are_skipped(run, monkeypatch):
    clock = mock.Mock(**{"monotonic.side_effect": [0, 100, 400, 410]})
    monkeypatch.setattr(command, "time", clock)
    monkeypatch.setattr(_timing, "run", mock.Mock(side_effect=torch.OutOfMemoryError))
    code, rows = run("--backend=torch", cases=[USUAL, TIME, "sgd"])
    assert code == 0 and rows[USUAL][1] == "ok" and rows["In all"][1].endswith("2 were skipped")
    assert "memory" in rows[TIME][1] and "out of time" in rows["sgd"][1]


def test_a_large_gpu_gets_real_trees_and_its_graphs_come_late(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(total_memory=8e10))
    monkeypatch.setattr(_races, "_fastest", lambda _: "fused")
    names = list(command._checks(torch.device("cuda", 0), "auto", quick=False))
    order = [
        USUAL,
        "time of clip + AdamW, gpt2 (124.4M)",
        "time of optim.Muon, gpt2-hidden (84.9M)",
        *[f"optim.{name}" for name in _classes.OPTIONS],
        "time of Adafactor, llama (307.3M)",
        "a replayed CUDA graph",
        "time of a replayed graph, gpt2 (124.4M)",
        "adabelief",
    ]
    assert [name for name in names if name in order] == order


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--device=cuda:99", "cannot compute on --device 'cuda:99'"),
        ("--device=meta", "cannot compute on --device 'meta'"),
        ("--device=gpu", "cannot compute on --device 'gpu'"),
        ("--minutes=nan", "--minutes must be positive"),
        ("--only=nothing", "No row's name has"),
        ("--backend=cpp", "there is no C++ compiler"),
    ],
)
def test_what_cannot_be_used_is_refused_in_a_line(run, capsys, no_compiler, option, words):
    with pytest.raises(SystemExit) as stop:
        run(option)
    out, err = capsys.readouterr()
    assert stop.value.code == 2 and not out and words in err and err.count("\n") == 1


@pytest.mark.parametrize("replays", [True, False])
def test_the_graph_is_captured_once_and_its_replays_are_compared(monkeypatch, replays):
    """A stand-in for CUDA's graph keeps the captured call, and repeats it on the same tensors."""
    captured, capturing = [], []

    @contextlib.contextmanager
    def capture(graph):
        capturing.append(graph)
        yield
        capturing.clear()

    def through(fused):
        def step(params, grads, state):
            if not capturing:
                return fused(params, grads, state)
            captured.append(lambda: fused(params, grads, state))
            return params, state

        return _cuda.replayed(step)

    graph = mock.Mock(**{"replay.side_effect": lambda: replays and captured[0]()})
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    with contextlib.nullcontext() if replays else pytest.raises(AssertionError, match="At step 2"):
        compare(CASES[USUAL]._replace(steps=6, through=through), CPU, "auto", [])
    assert len(captured) == 1 and graph.replay.call_count == (5 if replays else 1)


def test_only_steady_steps_are_forbidden_to_wait(monkeypatch):
    modes = [0]
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    step = _cuda.unsynced(lambda: modes[-1])
    assert [step(), step(), step(), modes[-1]] == [0, "error", "error", 0]
