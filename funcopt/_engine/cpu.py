"""Building, caching and launching CPU kernels."""

import ctypes
import functools
import getpass
import hashlib
import itertools
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch

from funcopt._engine import cpu_source
from funcopt._engine.cpu_source import PIECE
from funcopt._engine.programs import ALONG, STORE, Program, Row

PIECE_OVERHEAD = 128  # what starting a piece costs, in elements
ELEMENTS_PER_TOTAL = 64
WORK_PER_THREAD = 2**14  # below this, waking a thread costs more than it saves
_PACKAGE = resources.files("funcopt")
_GENERATORS = ("_engine/cpu_source.py", "_compat/inductor.py")


class NoCompiler(Exception):
    pass


_loaded: dict[str, Callable[..., None]] = {}


def _cache_directory() -> Path:
    """A folder in Inductor's cache. Asking Inductor would import it, and a warm start need not."""
    root = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if root is None:
        try:
            user = getpass.getuser()
        except (KeyError, OSError, ImportError):
            user = f"uid_{os.getuid()}"
        user = re.sub(r'[\\/:*?"<>|]', "_", user)
        root = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    return Path(root) / "funcopt"


@functools.cache
def _toolchain() -> str:
    """All that a binary depends on but its program. It is built for this very CPU."""
    cpu = Path("/proc/cpuinfo")
    features = re.search(r"^(flags|Features).*", cpu.read_text(), re.M) if cpu.exists() else None
    parts = [
        str(torch.__version__),
        platform.machine(),
        features[0] if features else platform.processor(),
        torch.backends.cpu.get_cpu_capability(),
        cpu_source.driver(),
        *(_PACKAGE.joinpath(name).read_text(encoding="utf-8") for name in _GENERATORS),
    ]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def kernel(program: Program) -> Callable[..., None]:
    """The compiled program: from this process, from the disk, or built now."""
    key = hashlib.sha256((_toolchain() + program.text()).encode()).hexdigest()[:32]
    if key not in _loaded:
        path = _cache_directory() / f"{key}.so"
        try:
            library = ctypes.CDLL(str(path))
        except OSError:
            _build(program, path)
            library = ctypes.CDLL(str(path))
        pointer, integer = ctypes.c_void_p, ctypes.c_int64
        library.run.argtypes = [pointer, pointer, integer, pointer, integer, integer]
        library.run.restype = None
        _loaded[key] = library.run
    return _loaded[key]


def _build(program: Program, path: Path) -> None:
    from funcopt._compat import inductor

    if not inductor.has_compiler():
        raise NoCompiler
    built = inductor.build(cpu_source.source(program))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        os.replace(shutil.copy(built, folder), path)  # other ranks may be doing the same


def _piece_length(program: Program, row: Row) -> int:
    """A piece keeps totals of its own, so it is made far longer than they are many."""
    places = [x for (action, *_), x in zip(program.outputs, row.outputs) if action.endswith(ALONG)]
    met_again = [n for _, run, n in places if run < ELEMENTS_PER_TOTAL and run * n < row.size]
    entries = max(met_again, default=1)
    return PIECE * -(-entries * ELEMENTS_PER_TOTAL // PIECE)


def launcher(
    program: Program, rows: Sequence[Row], inputs: int
) -> Callable[[list[Any], Any], None]:
    """One call that runs `program` on all `rows`. Slots below `inputs` have their addresses."""
    run = kernel(program)
    table = np.array(
        [[row.gate, *itertools.chain(*row.inputs, *row.outputs)] for row in rows], dtype=np.int64
    )
    spans, work = [], 0
    for number, row in enumerate(rows):
        length = _piece_length(program, row)
        for begin in range(0, row.size, length):
            end = min(begin + length, row.size)
            spans.append((number, begin, end, work))
            work += end - begin + PIECE_OVERHEAD
    arrays = table, np.array([*spans, (0, 0, 0, work)], dtype=np.int64)
    fixed = arrays[0].ctypes.data, arrays[1].ctypes.data, len(spans)
    useful = max(1, work // WORK_PER_THREAD)
    made = {part[0] for row in rows for part in (*row.inputs, *row.outputs) if part[0] >= inputs}
    # A pass that writes starts where the reduction before it ended, in what is still cached.
    backwards = all(action == STORE for action, _, _ in program.outputs)

    def launch(slots: list[Any], addresses: Any, _alive: Any = arrays) -> None:
        for slot in made:
            addresses[slot] = slots[slot].data_ptr()
        run(*fixed, addresses.buffer_info()[0], min(useful, torch.get_num_threads()), backwards)

    return launch
