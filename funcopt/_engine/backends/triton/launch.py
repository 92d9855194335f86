"""Importing Triton, and building, checking and launching its kernels."""

import contextlib
import functools
import hashlib
import importlib
import linecache
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from funcopt._engine.backends import streams, verify
from funcopt._engine.backends.base import Launch, Run, Unavailable
from funcopt._engine.backends.triton import body, source
from funcopt._engine.backends.triton.addresses import Addresses
from funcopt._engine.backends.triton.tables import Tables, grids, shrunk
from funcopt._engine.ir.program import Pass

TITLE = "Triton kernel"
# Only a `muladd` is fused, so that the order of rounding is the formula's. Integers may wrap round.
OPTIONS = {"num_warps": body.WARPS, "enable_fp_fusion": False, "sanitize_overflow": False}
_REGISTERS = 128  # for packed state: left alone, the compiler takes more, and fewer warps fit
_REPORT = "Run `python -m funcopt.testing` and report what it prints"

_parsing = threading.Lock()  # some releases of Python fail if two threads parse at once
_kernels: dict[tuple[str, torch.device], Any] = {}
_verified: set[tuple[str, torch.device]] = set()


def _import() -> Any:
    """Triton, imported where Ctrl-C cannot leave it half done."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(importlib.import_module, "triton").result()


def require(device: torch.device) -> None:
    try:
        interprets = _import().knobs.runtime.interpret
    except Exception as error:
        remedy = "Install the triton package that your torch asks for (triton-windows on Windows)"
        raise Unavailable("Triton cannot be imported", remedy, repr(error)) from error
    if device.type == "cpu" and not interprets:
        remedy = "Move the leaves to a GPU, or set TRITON_INTERPRET=1 before Python starts"
        raise Unavailable("Triton takes CPU tensors only in its interpreter", remedy)
    if device.type != "cpu" and interprets:
        raise Unavailable("Triton's interpreter reads only CPU memory", "Unset TRITON_INTERPRET")
    if device.type not in ("cpu", "cuda", "xpu"):
        raise Unavailable(f"Triton has no kernels for {device.type}", "Move the leaves to a GPU")
    if not interprets:
        _start_up(device)


@functools.cache
def _start_up(device: torch.device) -> list[Future[Any]]:
    """Triton takes a second to find its target and hash its own files. The trace goes on beside."""
    runtime, pool = _import().runtime, ThreadPoolExecutor()

    def target() -> Any:
        with streams.selected(device):
            return runtime.driver.active.get_current_target()

    return [pool.submit(target), pool.submit(runtime.cache.triton_key)]


def _interpreted_fma(a: Any, b: Any, c: Any) -> Any:
    """`tl.fma` as a GPU rounds it in float32, whose products are exact in float64."""
    wide = importlib.import_module("triton.language").float64
    return (a.to(wide) * b.to(wide) + c.to(wide)).to(c.dtype)


@functools.cache
def kernel_of(text: str) -> Any:
    """The last definition of a module. Triton reads its source back, so `linecache` gets it."""
    name = f"funcopt_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    triton = _import()
    if triton.knobs.runtime.interpret and TorchVersion(triton.__version__) < "3.9":
        text = text.replace("tl.fma(", "fma(")  # that interpreter rounds the product too
    linecache.cache[f"{name}.py"] = len(text), None, text.splitlines(keepends=True), f"{name}.py"
    names: dict[str, Any] = {"__name__": name, "fma": _interpreted_fma}
    exec(compile(text, f"{name}.py", "exec"), names)
    return names.popitem()[1]


def compiled(text: str, target: Any) -> Any:
    """A module's kernel for a kind of GPU. Several threads may be in here at once."""
    triton = _import()

    class Source(triton.compiler.ASTSource):  # type: ignore[name-defined]
        def make_ir(self, *args: Any, **kwargs: Any) -> Any:
            with _parsing:
                return super().make_ir(*args, **kwargs)

    signature = {"pieces": "*i64", "rows": "*i64", "addresses": "*i64", "partials": "*fp64"}
    with _parsing:
        (module := Source(kernel_of(text), signature)).hash()
    capped = source.PACKED in module.name and target.backend == "cuda"
    return triton.compile(module, target, OPTIONS | ({"maxnreg": _REGISTERS} if capped else {}))


def _launchers(
    texts: Sequence[str], sizes: Sequence[int], device: torch.device
) -> list[Callable[..., None]]:
    """Functions that launch at once, without the dispatch on arguments that Triton would repeat."""
    triton = _import()
    if triton.knobs.runtime.interpret:
        return [kernel_of(text)[(size,)] for text, size in zip(texts, sizes)]
    target, _ = [future.result() for future in _start_up(device)]
    new = [text for text in dict.fromkeys(texts) if (text, device) not in _kernels]
    with streams.selected(device), ThreadPoolExecutor() as pool:
        for text, kernel in zip(new, pool.map(compiled, new, [target] * len(new))):
            kernel[1, 1, 1]  # loads it, while the others compile
            _kernels[text, device] = kernel
    return [_kernels[text, device][size, 1, 1] for text, size in zip(texts, sizes)]


def _launch(tables: Tables, small: Sequence[bool], huge: bool, device: torch.device) -> Launch:
    def words(values: Any) -> torch.Tensor:
        return torch.from_numpy(np.array(values, np.int64)).to(device, copy=True)

    planned = grids(tables.stages, small)
    texts = [source.module(grid.cases, grid.serial, huge) for grid in planned]
    sizes = [1 if grid.serial else len(grid.pieces) for grid in planned]
    launches = list(zip(_launchers(texts, sizes, device), [words(x.pieces) for x in planned]))
    rows = words(tables.rows)

    def start() -> Run:
        table = Addresses(tables.slots, device)
        partials = torch.empty(tables.partials + 1, dtype=torch.float64, device=device)

        def run(slots: list[Any], addresses: Any) -> None:
            # The interpreter is NumPy, which would warn of every infinity, even in a masked lane.
            with np.errstate(all="ignore") if device.type == "cpu" else streams.selected(device):
                on_device = table.on_device(addresses)
                for launcher, pieces in launches:
                    launcher(pieces, rows, on_device, partials)

        return run

    return Launch(start, texts)


@contextlib.contextmanager
def _building() -> Any:
    try:
        yield
    except (Unavailable, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unavailable("Triton failed to build a kernel", _REPORT, repr(error)[:1000]) from error


def build(passes: Sequence[Pass], device: torch.device, constants: Sequence[int]) -> Launch:
    tables = Tables(passes)
    small = [stage.small for stage in tables.stages]
    with _building():
        launch = _launch(tables, small, tables.huge, device)
        keys = {(text, device) for text in launch.sources}
        if not keys <= _verified:
            trial = verify.Trial(passes, constants, shrunk)
            twin = _launch(Tables(trial.passes), small, tables.huge, device)
            assert twin.sources == launch.sources
            if (problem := trial.mismatch(twin, device)) is not None:
                raise Unavailable(
                    "a Triton kernel gave wrong values on scratch data", _REPORT, problem
                )
            _verified.update(keys)
    return launch
