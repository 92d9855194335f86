"""The C++ of a CPU kernel: Inductor's code for one block of elements, and a loop round it.

Inductor's own loops cover one tensor a call, and a call from Python costs more than a small leaf
does. The loop here walks a table of all the leaves, so a pass is one call and nothing is gathered.
It holds no arithmetic of any rule.
"""

import functools
import re
from collections.abc import Sequence
from importlib import resources

import torch
from torch import Tensor

from funcopt._engine.bodies import KERNEL_DTYPES
from funcopt._engine.programs import ALONG, BROADCAST, ELEMENTS, SCALAR, STORE, Program

BLOCK = 32 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16  # one bfloat16 vector
PIECE = 2**15  # elements that one thread takes at a time


@functools.cache
def driver() -> str:
    return resources.files(__package__).joinpath("driver.h").read_text(encoding="utf-8")


def source(program: Program) -> str:
    from funcopt._compat import inductor

    samples = [
        torch.ones(() if kind == SCALAR else (BLOCK,), dtype=dtype, device="cpu")
        for kind, dtype in program.inputs
    ]
    generated = inductor.generate(
        lambda *inputs: [x.expand(BLOCK).clone() for x in program.evaluate(inputs)], samples
    )
    functions = [
        f"C10_ALWAYS_INLINE static void formula{number}_"
        + re.sub(r"at::vec::Vectorized<at::(BFloat16|Half)>::loadu\(", "load_narrow(", function)
        for number, (function, _) in enumerate(generated.calls)
    ]
    names = {x.data_ptr(): f"in{k}" for k, x in enumerate(samples)}
    block = []

    def name_of(x: Tensor) -> str:
        if x.data_ptr() not in names:
            names[x.data_ptr()] = name = f"buffer{len(names)}"
            block.append(f"alignas(64) {KERNEL_DTYPES[x.dtype]} {name}[BLOCK];")
        return f"({KERNEL_DTYPES[x.dtype]}*){names[x.data_ptr()]}"

    for number, (_, args) in enumerate(generated.calls):
        block.append(f"formula{number}_kernel({', '.join([name_of(x) for x in args])});")
    results = []
    for k, x in enumerate(generated.results):
        if x.shape != (BLOCK,) or x.stride() != (1,):
            raise NotImplementedError("Inductor gave a result in an unexpected layout")
        results.append(name_of(x))
        if names[x.data_ptr()].startswith("in"):  # read it before any result is written
            block.append(f"alignas(64) {KERNEL_DTYPES[x.dtype]} kept{k}[BLOCK];")
            block.append(f"copy_block(kept{k}, {results[k]});")
            results[k] = f"kept{k}"
    return "\n".join(
        [
            f"#include <{inductor.HEADER}>",
            f"constexpr int64_t BLOCK = {BLOCK}, PIECE = {PIECE};",
            f"constexpr int64_t INPUTS = {len(program.inputs)}, OUTPUTS = {len(program.outputs)};",
            driver(),
            *functions,
            _piece(program, block, results),
        ]
    )


def _streams(program: Program) -> int:
    """Into how many stretches to cut a piece. A core needs about four reads under way at once."""
    kinds = [kind for kind, _ in program.inputs]
    in_order = BROADCAST in kinds or any(action.endswith(ALONG) for action, *_ in program.outputs)
    return 1 if in_order else {1: 4, 2: 2}.get(kinds.count(ELEMENTS), 1)


def _piece(program: Program, block: Sequence[str], results: Sequence[str]) -> str:
    """The function that `driver.h` calls for elements [begin, end) of a row."""
    before, reads, writes, after, joins = [], [], [], [], []
    readers = {ELEMENTS: "Elements", SCALAR: "Scalar", BROADCAST: "Broadcast"}
    for k, (kind, dtype) in enumerate(program.inputs):
        reader, ctype = readers.get(kind, "Positions"), KERNEL_DTYPES[dtype]
        before.append(f"alignas(64) {ctype} room{k}[{1 if kind == SCALAR else 'BLOCK'}];")
        before.append(f"{reader}<{ctype}> reader{k}(row.inputs[{k}], addresses, begin, room{k});")
        reads.append(f"const {ctype}* in{k} = reader{k}.read(i, n, room{k});")
    for k, (action, dtype, _) in enumerate(program.outputs):
        ctype = KERNEL_DTYPES[dtype]
        if action == STORE:
            before.append(f"{ctype}* out{k} = ({ctype}*)addresses[row.outputs[{k}].slot];")
            writes.append(f"write(out{k} + i, {results[k]}, n);")
        else:
            op = action.removesuffix(ALONG).capitalize()
            total = f"{'Along' if action.endswith(ALONG) else 'Whole'}<{ctype}, {op}>"
            before.append(f"{total} total{k}(row.outputs[{k}], begin, end, parts[{k}]);")
            writes.append(f"total{k}.add({results[k]}, n);")
            after.append(f"total{k}.close();")
            joins.append(f"{total}::join(row.outputs[{k}], addresses, begin, parts[{k}]);")
    loop = [
        "for (int64_t done = 0; done < end - begin; done += BLOCK) {",
        f"const int64_t i = begin + place<{_streams(program)}>(done, end - begin);",
        "const int64_t n = end - i;",
        *reads,
        *block,
        *writes,
        "}",
    ]
    flags = [f"room{k}" for k, x in enumerate(program.inputs) if x == (SCALAR, torch.bool)]
    if flags:  # a guard's flag nearly always holds, so that case gets a loop with no choices in it
        holding = " && ".join(f"{flag}[0]" for flag in flags)
        constants = [f"bool {flag}[1] = {{true}};" for flag in flags]
        loop = [f"if ({holding}) {{", *constants, *loop, "} else {", *loop, "}"]
    return "\n".join(
        [
            "static void piece(const Row& row, void* const* addresses, int64_t begin, int64_t end,",
            "                  Part* parts) {",
            *before,
            *loop,
            *after,
            "}",
            "static void finish(const Row& row, void* const* addresses, int64_t begin,",
            "                   const Part* parts) {",
            *joins,
            "}",
        ]
    )
