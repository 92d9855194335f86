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

import torch

from funcopt._engine.backends.base import Unavailable
from funcopt._engine.backends.cpp import compiler as _compiler

_SUFFIX = ".dll" if os.name == "nt" else ".so"
_OTHERS = 0o077  # the permissions of all but the owner

_loaded: dict[tuple[str, str | None, str | None], ctypes.CDLL] = {}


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


def _load(source: str, compiler: _compiler.Compiler | None) -> ctypes.CDLL:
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
        if found is None:
            _keep(data, path)
        try:
            return ctypes.CDLL(str(own))
        except OSError:
            if _cached(path.name) is None:
                raise
            return ctypes.CDLL(str(path))  # the temporary folder may forbid code


def libraries(sources: Sequence[str]) -> list[ctypes.CDLL]:
    """A library for each source. Those that are missing are built side by side."""
    settings = os.environ.get("CXX"), os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    missing = [source for source in dict.fromkeys(sources) if (source, *settings) not in _loaded]
    if missing:
        compiler, pool = _compiler.find(), ThreadPoolExecutor(min(torch.get_num_threads(), 8))
        try:
            for source, library in zip(missing, pool.map(lambda s: _load(s, compiler), missing)):
                _loaded[source, *settings] = library
        except OSError as error:
            remedy = "Check CXX, and that TMPDIR has room and allows code to run"
            raise Unavailable(
                "a C++ kernel could not be built or loaded", remedy, str(error)
            ) from error
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return [_loaded[source, *settings] for source in sources]
