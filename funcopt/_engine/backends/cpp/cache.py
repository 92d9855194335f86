"""Shared libraries: from this process, from the disk, or built now.

A file's name holds three hashes: of the source and the processor, of the compiler and its flags,
and of its own bytes. So a damaged file is never loaded, and a machine with no compiler can still
find its kernels. The cache is only ever a saving: one that cannot be written is done without.
"""

import contextlib
import ctypes
import getpass
import hashlib
import os
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from funcopt._engine.backends.base import Unavailable
from funcopt._engine.backends.cpp import compiler as _compiler

_SUFFIX = ".dll" if os.name == "nt" else ".so"
_OTHERS = 0o077  # the permissions of all but the owner

_loaded: dict[tuple[tuple[str, str], str | None, str | None], Any] = {}


def _hash(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:24]


def _is_ours(status: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or status.st_uid == os.geteuid()


def folder() -> Path:
    """A folder in Inductor's cache. Asking Inductor where that is would take seconds."""
    root = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if not root:
        try:
            user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
        except (KeyError, OSError, ImportError):
            user = f"uid_{os.getuid()}"
        root = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    usual = Path(root).absolute() / "funcopt"
    with contextlib.suppress(OSError):
        if not _is_ours(usual.stat()):
            return usual.with_name(f"funcopt-{os.geteuid()}")
    return usual


def _cached(pattern: str) -> tuple[bytes, Path] | None:
    with contextlib.suppress(OSError):
        for path in folder().glob(pattern):
            with path.open("rb") as file:
                data, ours = file.read(), _is_ours(os.fstat(file.fileno()))
            if ours and path.stem.endswith(_hash(data)):
                return data, path
    return None


def _keep(data: bytes, path: Path) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.chmod(path.parent.stat().st_mode & ~_OTHERS)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.touch(0o600)
            draft.write_bytes(data)
            draft.replace(path)  # in one move, since other ranks may be doing the same


def _load(name: str, source: str, compiler: _compiler.Compiler | None) -> Any:
    key = _hash(source + _compiler.processor())
    stem = f"{key}-{'*' if compiler is None else _hash(compiler.identity())}"
    with tempfile.TemporaryDirectory(prefix="funcopt", ignore_cleanup_errors=True) as scratch:
        if (found := _cached(f"{stem}-*{_SUFFIX}")) is not None:
            data, path = found
        elif compiler is None:
            raise Unavailable("there is no C++ compiler", _compiler.REMEDY)
        else:
            data = compiler.build(source, Path(scratch))
            path = folder() / f"{stem}-{_hash(data)}{_SUFFIX}"
        # A mapped file that someone cuts short kills the process, so this one maps its own copy.
        own = Path(scratch, f"{key}{_SUFFIX}")
        own.write_bytes(data)
        try:
            function = ctypes.CDLL(str(own))[name]
        except OSError as error:  # the temporary folder may forbid code
            return _load_in_place(name, data, path, error)
    if found is None:
        _keep(data, path)
    return function


def _load_in_place(name: str, data: bytes, path: Path, error: OSError) -> Any:
    if _cached(path.name) is None:
        _keep(data, path)
    if _cached(path.name) is None:
        raise error
    try:
        return ctypes.CDLL(str(path))[name]
    except (OSError, AttributeError):
        path.unlink(missing_ok=True)
        raise


def functions(wanted: Sequence[tuple[str, str]]) -> list[Any]:
    """The function for each pair of a name and a source. Missing ones are built side by side."""
    settings = os.environ.get("CXX"), os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    missing = [pair for pair in dict.fromkeys(wanted) if (pair, *settings) not in _loaded]
    if missing:
        compiler, pool = _compiler.find(), ThreadPoolExecutor(min(torch.get_num_threads(), 8))
        try:
            for pair, function in zip(
                missing, pool.map(lambda x: _load(x[0], x[1], compiler), missing)
            ):
                _loaded[pair, *settings] = function
        except (OSError, AttributeError) as error:
            reason = "a C++ kernel could not be built or loaded"
            remedy = "Check CXX, and that TMPDIR has room and allows code to run"
            raise Unavailable(reason, remedy, str(error)) from error
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return [_loaded[pair, *settings] for pair in wanted]
