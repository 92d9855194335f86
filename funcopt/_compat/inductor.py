"""Inductor, torch.compile's back end, used without Dynamo. Importing this takes seconds."""

import re
import shutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import codecache, config, cpp_builder, exc
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

HEADER = "torch/csrc/inductor/cpp_prefix.h"
_ONE_BLOCK = {
    "cpp.threads": 1,
    "cpp_wrapper": False,
    "cpp.enable_kernel_profile": False,
    "emulate_precision_casts": True,  # or a cast to half precision and back is dropped
    "realize_reads_threshold": 0,  # or lowering takes exponential time in the reuse of values
}
_FUSED_MULTIPLY_ADD = {"cpp.enable_floating_point_contract_flag": "fast"}  # as in eager kernels
# Inductor spends seconds testing the compiler on each of the CPU's vector extensions. Where AVX2 is
# the only one, every compiler that can build torch's headers passes.
if torch.backends.cpu.get_cpu_capability() == "AVX2" and not torch.cpu._is_avx512_supported():
    _ONE_BLOCK["cpp.vec_isa_ok"] = config.cpp.vec_isa_ok is not False


class Generated(NamedTuple):
    """C++ functions to call in order, each with its arguments, and the tensors that result."""

    calls: list[tuple[str, tuple[Tensor, ...]]]
    results: Sequence[Tensor]


def has_compiler() -> bool:
    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, RuntimeError):
        return False
    return True


def generate(fn: Callable[..., Any], inputs: Sequence[Tensor]) -> Generated:
    """Single-threaded, vectorised C++ for `fn` on tensors like `inputs`.

    Each function is named `kernel`. Its arguments are `inputs`, or buffers that it fills.
    """
    shapes = ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes)
    fakes = [mode.from_tensor(x, static_shapes=True) for x in inputs]
    with config.patch(_ONE_BLOCK):
        module = make_fx(fn, select_decomp_table(), tracing_mode="fake")(*fakes)
        module.graph.eliminate_dead_code()
        with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()), V.set_real_inputs(fakes):
            graph = GraphLowering(module, fakes, shape_env=shapes, is_inference=True)
            with V.set_graph_handler(graph):
                graph.run(*fakes)
                wrapper = graph.codegen()[0].value
    if found := re.search(r"^\s+[^#\s].*torch\.ops\.(\w+\.\w+)\.\w+\(", wrapper, re.MULTILINE):
        raise NotImplementedError(f"Inductor generates no C++ for {found[1]}")

    # Inductor's Python wrapper allocates buffers and calls the kernels. Running it with the
    # kernels replaced by recorders shows which buffer goes where, however it is worded.
    calls: list[tuple[str, tuple[Tensor, ...]]] = []

    def recorder(_: Any, source: str) -> Callable[..., None]:
        return lambda *args: calls.append((_function_in(source), args))

    names: dict[str, Any] = {"__name__": "wrapper", "recorder": recorder}
    exec(wrapper.replace("async_compile.cpp_pybinding", "recorder"), names)
    return Generated(calls, names["call"](list(inputs)))


def _function_in(source: str) -> str:
    """The function alone. Its check for integer division goes too, as no kernel divides them."""
    lines = source[source.index("kernel(") :].splitlines()
    return "\n".join(line for line in lines if "integer_div_error" not in line)


class _Libraries(codecache.CppCodeCache):
    cache: dict[str, Any] = {}  # noqa: RUF012

    @classmethod
    def _get_uncompiled_header(cls, device: str) -> str | None:
        # Precompiling the header costs two builds and makes later ones three times as quick, so a
        # first chain does without. Inductor names the result by a hash that it gets from openssl.
        return HEADER if len(cls.cache) >= 3 and shutil.which("openssl") else None


def build(source: str) -> str:
    """Compile C++ with Inductor's compiler and flags, and return the shared library's path."""
    with config.patch(_FUSED_MULTIPLY_ADD):
        library: Any = _Libraries.load(source, device_type="cpu", extra_flags=("-w",))
    return library._name


def compile_dynamic(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, on a code object of its own so that kernels share no recompile limit."""
    function: Any = fn
    own = type(function)(
        function.__code__.replace(), function.__globals__, closure=function.__closure__
    )
    return torch.compile(own, dynamic=True, fullgraph=True)
