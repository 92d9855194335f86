"""The generated C++: that it is portable and vectorised, and how it uses threads."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import funcopt as fo
from funcopt._engine.backends.cpp import compiler, source
from tests.support.engine import follow, run_python, tree
from tests.support.formulas import FUNCTIONS, OF_TWO, every_kind_of_kernel, run_all, samples
from tests.support.kernels import Formula, assert_within

pytestmark = pytest.mark.slow


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """One file with the runner, and kernels that use every primitive, reader and reduction."""
    kernels = re.findall(
        r"^EXPORT void work.*?^}\n", "".join(every_kind_of_kernel("cpp")), re.M | re.S
    )
    named = [x.replace("void work", f"void work{k}") for k, x in enumerate(dict.fromkeys(kernels))]
    path = tmp_path_factory.mktemp("cpp") / "all.cpp"
    path.write_text(source.prelude() + source._file("runner.cpp") + "".join(named))
    return path


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_the_source_needs_no_torch_openmp_or_intrinsics(everything):
    text = everything.read_text()
    assert set(re.findall(r"#include <(.*)>", text)) == {"stdint.h", "math.h", "string.h"}
    assert not re.search(r"\bomp\b|_mm\d*_|asm", text)
    assert not any("fast" in flag or "openmp" in flag for flag in compiler.find().flags())


@pytest.mark.full
@needs("clang++")
def test_clang_gives_the_bits_that_gcc_does(monkeypatch):
    found = []
    for name in ("g++", "clang++"):
        monkeypatch.setenv("CXX", name)
        torch.manual_seed(0)
        found.append(run_all(FUNCTIONS, "cpp", samples(torch.float32)))
        shapes = {"a": (300, 250), "b": (7,), "c": ()}
        tx = fo.chain(fo.clip_by_global_norm(1.0), fo.add_noise(0.1, 0.5), fo.adafactor(0.1))
        follow(tx, tree(shapes=shapes), lambda _: tree(shapes=shapes), backend="cpp")  # noqa: B023
    for name in FUNCTIONS:
        assert_within(found[1][name], found[0][name], 0, name)


@pytest.mark.full
@pytest.mark.parametrize(
    "command",
    [
        pytest.param(["aarch64-linux-gnu-g++"], marks=needs("aarch64-linux-gnu-g++")),
        pytest.param(
            ["clang++", "--target=arm64-apple-macos11", "-ffreestanding"], marks=needs("clang++")
        ),
    ],
    ids=["linux", "macos"],
)
def test_it_compiles_to_vector_code_for_aarch64(everything, command):
    assembly = output_of(*command, *compiler._GNU_FLAGS, "-S", "-o", "-", everything)
    assert re.search(r"fmla(\.4s|\s+v\d+\.4s)", assembly) and re.search(r"fsqrt.*4s", assembly)


@needs("clang++")
def test_a_compiler_with_msvcs_options_exports_the_functions(everything, tmp_path):
    flags = compiler.Compiler(("cl.exe",)).flags()
    command = (
        "clang++",
        "--driver-mode=cl",
        "--target=x86_64-pc-windows-msvc",
        "/clang:-ffreestanding",
    )
    told = output_of(*command, *flags, "/c", f"/Fo{tmp_path / 'all.obj'}", "--", everything)
    exported = re.findall(rb'/EXPORT:"?(\w+)', (tmp_path / "all.obj").read_bytes())
    assert {b"run", b"work0"} <= set(exported) and "unknown argument" not in told


REPORTS = {"g++": ["-fopt-info-vec-optimized"], "clang++": ["-Rpass=loop-vectorize"]}


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs(name)) for name in REPORTS])
@pytest.mark.parametrize(
    "dtype",
    [
        torch.bfloat16,
        *[pytest.param(x, marks=pytest.mark.full) for x in (torch.half, torch.double)],
    ],
)
def test_every_loop_is_vectorised(tmp_path, name, dtype):
    def formula(g, p, count, a):
        total = g.exp() + p.tanh().log1p() + g.log().cos() + g.erf().floor() + OF_TWO["pow"](g, p)
        return total + g.atan2(p), (a + g.to(dtype)).sqrt()

    tx, x = (
        fo.chain(Formula(formula), fo.add_noise(1.0, 1.0), fo.clip_by_global_norm(1.0)),
        [torch.ones(9, dtype=dtype)],
    )
    fused = fo.fuse(tx, backend="cpp")
    fused(x, x, tx.init(x))
    for kernel in fused.source().split("EXPORT void work")[1:]:
        if "done += BLOCK" not in kernel:
            continue
        text = f"{source.prelude()}EXPORT void work{kernel}"
        (tmp_path / "k.cpp").write_text(text)
        flags = [flag for flag in compiler.Compiler((name,)).flags() if flag != "-w"]
        report = output_of(
            name, *flags, *REPORTS[name], tmp_path / "k.cpp", "-o", tmp_path / "k.so"
        )
        done = {int(n) for n in re.findall(r"k\.cpp:(\d+):\d+: (?:optimized|remark)", report)}
        lines = enumerate(text.splitlines(), 1)
        sine, *own = [n for n, line in lines if "INDEPENDENT for (int k = 0; k < n;" in line]
        assert own and {*own, *[sine] * ("sines(" in kernel)} <= done


CONVERSIONS = """
template <class T> int wrong() {
  T given[77], back[77];
  alignas(64) int32_t wide[77];
  int count = 0;
  for (int k = 0; k < 77; ++k) given[k] = T(k * 40503 + 7);
  widen(given, wide, 77);
  for (int k = 0; k < 77; ++k) {
    count += wide[k] != (sizeof(T) == 2 ? given[k] * 65536 : int8_t(given[k]));
    wide[k] ^= sizeof(T) == 2 ? 0x1234 : 0x123400;
  }
  narrow(wide, back, 77);
  for (int k = 0; k < 77; ++k) count += given[k] != back[k];
  return count;
}
int main() { return wrong<uint8_t>() || wrong<int8_t>() || wrong<int16_t>(); }
"""


@needs("g++")
@pytest.mark.skipif(not compiler._is_x86(), reason="needs x86")
@pytest.mark.parametrize("flag", ["-march=native", "-mno-avx512f", "-mno-avx"])
def test_narrow_integers_go_to_words_and_back_with_any_vectors(tmp_path, flag):
    (tmp_path / "k.cpp").write_text(source.prelude() + CONVERSIONS)
    flags = [x for x in compiler._GNU_FLAGS if x != "-shared"]
    output_of("g++", *flags, "-march=native", flag, tmp_path / "k.cpp", "-o", tmp_path / "k")
    assert subprocess.run([tmp_path / "k"]).returncode == 0


THREADS = """
import os, signal, torch, funcopt as fo
tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(0.1))
torch.set_num_threads(1)
params, grads = [torch.zeros(2**20)], [torch.ones(2**20)]
state, step = tx.init(params), fo.fuse(tx, donate=True, backend="cpp")
counts = []
for threads in (1, 1, 3):
    torch.set_num_threads(threads)
    before = set(os.listdir("/proc/self/task"))
    step(params, grads, state)
    counts.append(len(set(os.listdir("/proc/self/task")) - before))
before = set(os.listdir("/proc/self/task"))
params[0].sum()
assert counts[1:] == [0, 2] and set(os.listdir("/proc/self/task")) <= before, counts

if (child := os.fork()) == 0:
    signal.alarm(60)
    step(params, grads, state)
    fo.fuse(tx, donate=True)(params, grads, state)
    os._exit(int(abs(params[0][-1] + 0.5) > 1e-3))
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux")
def test_it_uses_torchs_threads_and_goes_on_after_a_fork():
    assert "Error" not in run_python(THREADS, OMP_NUM_THREADS=None).stderr


@pytest.mark.full
def test_a_leaf_of_over_two_billion_elements():
    size, tx = 2**31 + 300, fo.chain(fo.clip_by_global_norm(1.0), fo.sgd(1.0))
    params, grads = ([torch.zeros(size, dtype=torch.bfloat16)] for _ in range(2))
    grads[0][5], grads[0][-1] = 3, 4
    fo.fuse(tx, donate=True)(params, grads, tx.init(params))
    assert params[0][[5, -1, -2]].tolist() == pytest.approx([-0.6, -0.8, 0], rel=0.01)
