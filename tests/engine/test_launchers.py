"""Each way of running a kernel: cached, without a compiler, by torch.compile, and on CUDA."""

import os
import subprocess
import sys

import pytest
import torch

import funcopt as fo
from funcopt._engine import launch, portable
from tests.engine.common import clipped_adamw, follow, tree

SCRIPT = """
import sys, torch, funcopt as fo
for rate in (0.1, 0.2):
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(rate, weight_decay=0.1))
    params, grads = [torch.ones(40), torch.ones(3, 3)], [torch.randn(40), torch.randn(3, 3)]
    fused = fo.fuse(tx)
    result = fused(params, grads, tx.init(params))
    print("inductor" if "torch._inductor.codecache" in sys.modules else "light", fused.explain())
    torch.testing.assert_close(result, fo.step(tx, params, grads, tx.init(params)))
"""
CHAINS = {
    "adamw": lambda: fo.apply_if_finite(clipped_adamw()),
    "per-leaf scalars": lambda: fo.lamb(0.01),
    "broadcasts": lambda: fo.adafactor(0.01, min_dim_size_to_factor=4),
    "positions": lambda: fo.noisy_sgd(0.1, key=1),
}
SHAPES = {"large": (400, 400), "a": (5, 7), "b": (33,), "c": (4, 2, 6)}


def run_script(**environment):
    command = [sys.executable, "-W", "always::RuntimeWarning", "-c", SCRIPT]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_kernels_are_cached_across_processes():
    follow(clipped_adamw(), tree(), lambda _: tree(), steps=1)
    done = run_script(CXX="no-such-compiler")
    assert done.stdout.count("C++ kernel") == 4 and done.stdout.count("light") == 2


def test_with_no_compiler_it_warns_once_and_gives_the_same_values(tmp_path):
    done = run_script(CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    assert done.stderr.count("Install g++") == 1
    assert done.stdout.count("fell back (there is no C++ compiler)") == 4


def follow_on(device, name, donate=True):
    def make(_=None):
        return tree(device=device, shapes=SHAPES)

    return follow(CHAINS[name](), make(), make, donate=donate, steps=3)


def use_portable(monkeypatch, compiled):
    def launcher(program, rows, device, inputs):
        return portable.launcher(program, rows, device, compiled), "portable"

    monkeypatch.setattr(launch, "launcher", launcher)


@pytest.mark.parametrize("name", CHAINS)
def test_the_launcher_for_other_devices_uncompiled(monkeypatch, name):
    use_portable(monkeypatch, compiled=False)
    assert "portable" in follow_on("cpu", name).explain()


def test_the_launcher_for_other_devices_through_torch_compile(monkeypatch):
    use_portable(monkeypatch, compiled=True)
    assert "portable" in follow_on("cpu", "adamw").explain()


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_cuda
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_cuda(name, donate):
    assert "torch.compile kernel on cuda" in follow_on("cuda", name, donate).explain()


@needs_cuda
def test_a_cuda_step_never_waits_for_the_device():
    tx = fo.accumulate(CHAINS["adamw"](), 2)
    params, grads = (tree(device="cuda", shapes=SHAPES) for _ in range(2))
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    try:
        for i in range(6):
            torch.cuda.set_sync_debug_mode("error" if i >= 2 else "default")
            params, state = fused(params, grads, state, count=3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert fo.tree.get(state, "count") == 3
